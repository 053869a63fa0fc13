"""The tasks of the `evaluate` suite, from Python's own manual, and each side's command for them."""

import json
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

MODEL = "HuggingFaceTB/SmolLM2-135M"
CONTEXT = 1024
DOCUMENTS = 12
QUESTIONS = 100
CHOICES = 4
_HARNESS_BATCH = 8


def write_tasks(folder: Path) -> None:
    """Writes a rolling perplexity, and a task that asks which of four endings a sentence has."""
    # transformers 5 splits a run of spaces before a digit otherwise than the model's own tokenizer.json does.
    texts = [" ".join(text.split()) for text in topics.values()]
    sentences = [words for text in texts for part in text.split(". ") if 24 <= len(words := part.split()) <= 60]
    rng = random.Random(0)
    questions = []
    for _ in range(QUESTIONS):
        drawn = rng.sample(sentences, CHOICES)
        answer = rng.randrange(CHOICES)
        endings = [" ".join(words[-8:]) for words in drawn]
        questions.append({"question": " ".join(drawn[answer][:-8]), "endings": endings, "answer": answer})
    _write_task(
        folder / "endings",
        questions,
        {
            "output_type": "multiple_choice",
            "doc_to_text": "question",
            "doc_to_choice": "endings",
            "doc_to_target": "answer",
        },
    )
    _write_task(
        folder / "manual",
        [{"text": text[:6000]} for text in texts[:DOCUMENTS]],
        {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    )


def maxloom_words(folder: str) -> list[str]:
    keys = [f"load_parameters_path=hf://{MODEL}", "dtype=float32", f"max_target_length={CONTEXT}"]
    return ["-m", "MaxText", "eval", *keys, "eval_tasks=endings,manual", f"eval_tasks_dir={folder}", "jax_cache_dir="]


def harness_words(folder: str) -> list[str]:
    model = ["--model=hf", f"--model_args=pretrained={MODEL},dtype=float32,max_length={CONTEXT}", "--device=cpu"]
    tasks = ["--tasks=endings,manual", f"--include_path={folder}"]
    return ["-m", "lm_eval", *model, *tasks, f"--batch_size={_HARNESS_BATCH}"]


def scores(output: str) -> dict[str, str]:
    """Returns the scores in either side's table."""
    return dict(re.findall(r"\b(acc|acc_norm|bits_per_byte)\b[^\d\n]*(\d+\.\d+)", output))


def _write_task(stem: Path, records: list[dict], task: dict) -> None:
    data = stem.with_suffix(".jsonl")
    data.write_text("".join(json.dumps(record) + "\n" for record in records))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    stem.with_suffix(".yaml").write_text(json.dumps({"task": stem.name} | source | task))
