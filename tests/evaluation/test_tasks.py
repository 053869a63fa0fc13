"""Tasks of lm-evaluation-harness, against its own `hf` back end."""

import json
import subprocess
import sys

import numpy as np
import pytest
import yaml

from MaxText import api, cli
from tests import kit, mishaps
from tests.interop import folders

pytestmark = pytest.mark.peer
NAMES = ["own_choice", "own_text", "own_writing"]
FACTS = [
    ("A loom holds the threads that are called the", ["warp", "wharf of the harbour", "soup"]),
    ("The capital of France is", ["Paris", "Lyon", "a large piece of cheese"]),
    ("Two and two make", ["four", "five", "4"]),
    ("Water freezes at zero degrees", ["Celsius", "Kelvin", "naïvely"]),
    ("The opposite of cold is ", ["hot", "colder", "ice"]),
    ("Bees make", ["honey", "money", "bread and butter"]),
    ("A week has seven", ["days", "months", "hours"]),
]
WITHOUT_PYTORCH = """
import sys
from importlib.machinery import PathFinder

find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in ("torch", "transformers") else find(name, *rest)
from MaxText import cli

sys.exit(cli.main())
"""


def write_tasks(folder, long_text):
    """Writes a multiple-choice task, a rolling perplexity and a generation."""
    rng = np.random.default_rng(0)
    records = []
    for number, (question, choices) in enumerate(FACTS):
        order = rng.permutation(3).tolist()
        text = long_text if number == 0 else f"{question} {choices[0]}."
        records.append({"q": question, "choices": [choices[i] for i in order], "a": order.index(0), "text": text})
    folder.mkdir()
    (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    files = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder.parent / "datasets")}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "doc_to_text": "q"}
    tasks = {
        "own_choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "a"},
        "own_text": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
        "own_writing": {
            "output_type": "generate_until",
            "doc_to_target": " {{choices[a]}}",
            "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 3, "do_sample": False},
            "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
        },
    }
    # Unlike an accuracy, the Brier score moves with every probability.
    tasks["own_choice"]["metric_list"] = [{"metric": name} for name in ("acc", "acc_norm", "brier_score")]
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | common | task))
    return {"eval_tasks": NAMES, "eval_tasks_dir": str(folder)}


def by_the_harness(model, keys, **options):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager
    from transformers import PreTrainedTokenizerFast

    manager = TaskManager(include_path=keys["eval_tasks_dir"], include_defaults=False)
    settings = {"pretrained": str(model), "dtype": "float32", "max_length": keys["max_target_length"]}
    # The class that SmolLM2 names leaves out its tokenizer.json's rule for digits, since transformers 5.
    settings["tokenizer"] = PreTrainedTokenizerFast.from_pretrained(str(model))
    found = simple_evaluate("hf", settings, NAMES, device="cpu", task_manager=manager, bootstrap_iters=0, **options)
    return {
        f"eval/tasks/{task}/{label.removesuffix(',none')}": value
        for task, results in found["results"].items()
        for label, value in results.items()
        if label.endswith(",none") and "stderr" not in label
    }


@pytest.mark.exhaustive
def test_smollm2_scores_as_in_the_harness(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    keys = write_tasks(tmp_path / "tasks", (kit.ROOT / "LICENSE").read_text()[:1500]) | {"max_target_length": 128}
    sets = [{"name": "same", "files": str(tmp_path / "tasks" / "data.jsonl")}]
    with kit.on_devices(1):
        ours = api.evaluate(
            f"hf://{name}", dtype="float32", jax_cache_dir=kit.JAX_CACHE, eval_sets=sets, add_eos=False, **keys
        )
    theirs = by_the_harness(name, keys)
    assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-3)
    assert ours["eval/same/bits_per_byte"] == pytest.approx(theirs["eval/tasks/own_text/bits_per_byte"], rel=1e-3)
    assert 0 < theirs["eval/tasks/own_writing/exact_match"] < 1 and len(theirs) == 7


def test_training_scores_tasks_as_the_harness_scores_its_export(tmp_path):
    kit.write_corpus(tmp_path / "corpus.jsonl")
    keys = write_tasks(tmp_path / "tasks", "warp weft loom " * 20) | {"max_target_length": 48}
    fewshot = {"eval_tasks_num_fewshot": 1, "eval_tasks_limit": 5}
    run = mishaps.Run(tmp_path, tmp_path / "corpus.jsonl")
    run.train(devices=8, ici_tensor_parallelism=2, eval_tasks_interval=4, add_bos=False, **keys, **fewshot)
    with kit.on_devices(1):
        assert cli.main(["export", f"load_parameters_path={run.path}", f"export_path={tmp_path / 'hf'}"]) == 0
    for name, value in by_the_harness(tmp_path / "hf", keys, num_fewshot=1, limit=5).items():
        [(early, _), (last, ours)] = run.metric(name)
        assert (early, last, ours) == (3, 5, pytest.approx(value, rel=1e-3))


def test_cut_prompts_and_a_second_bos_show_beside_the_harnesss_figures(evaluated, tmp_path):
    keys = write_tasks(tmp_path / "tasks", "warp weft") | {"max_target_length": 32}
    sets = [{"name": "same", "files": str(tmp_path / "tasks" / "data.jsonl")}]
    with kit.on_devices(1):
        assert cli.main(["export", f"load_parameters_path={evaluated.path}", f"export_path={tmp_path / 'hf'}"]) == 0
        ours = api.evaluate(evaluated.path, jax_cache_dir=kit.JAX_CACHE, eval_sets=sets, add_eos=False, **keys)
    theirs = by_the_harness(tmp_path / "hf", keys)
    assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-3)

    rolling = "eval/tasks/own_text/bits_per_byte"
    assert ours[f"{rolling}/one_bos"] == pytest.approx(ours["eval/same/bits_per_byte"], rel=1e-5)
    assert ours[f"{rolling}/one_bos"] != pytest.approx(ours[rolling], rel=1e-5)
    # A token is a byte, and BOS comes first.
    is_cut = [1 + len(f"{question} {choice}".encode()) > 33 for question, choices in FACTS for choice in choices]
    assert ours["eval/tasks/own_choice/truncated_fraction"] == np.mean(is_cut) < 1
    is_cut = [1 + len(question) > 32 - 3 for question, _ in FACTS]
    assert ours["eval/tasks/own_writing/truncated_fraction"] == np.mean(is_cut)


def test_tasks_under_a_chat_template_score_as_in_the_harness(evaluated, tmp_path):
    template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}{{ '> ' if add_generation_prompt }}"
    keys = write_tasks(tmp_path / "tasks", "warp") | {"max_target_length": 256}
    chat = {"use_chat_template": True, "system_prompt": "Weave.", "eval_tasks_num_fewshot": 1}
    model = folders.export(evaluated.path, tmp_path / "hf", chat_template=template)
    with kit.on_devices(1):
        ours = api.evaluate(model, jax_cache_dir=kit.JAX_CACHE, **keys, **chat)
    theirs = by_the_harness(model, keys, apply_chat_template=True, system_instruction="Weave.", num_fewshot=1)
    assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("task: own_choice", "task: own_choices", "Did you mean own_choices?"),
        ("doc_to_text: q", "doc_to_text: '{{question}}'", "'question' is undefined"),
        (
            "output_type: multiple_choice",
            "output_type: generate_until\ngeneration_kwargs: {num_beams: 4, max_gen_toks: 2}",
            "num_beams=4",
        ),
        ("data.jsonl", "absent.jsonl", "eval_tasks cannot be loaded"),
        ("test_split: test", "test_split: [test", "is not valid YAML"),
    ],
)
def test_a_bad_task_is_refused_before_training(tmp_path, capsys, old, new, message):
    kit.write_corpus(tmp_path / "corpus.jsonl")
    keys = write_tasks(tmp_path / "tasks", "warp")
    task = tmp_path / "tasks" / "own_choice.yaml"
    task.write_text(task.read_text().replace(old, new))
    mishaps.Run(tmp_path, tmp_path / "corpus.jsonl").train(2, eval_interval=2, **keys)
    output, errors = capsys.readouterr()
    assert message in errors and "completed step" not in output


def test_tasks_need_no_pytorch(evaluated, tmp_path):
    keys = write_tasks(tmp_path / "tasks", "warp") | {"load_parameters_path": evaluated.path}
    command = [sys.executable, "-c", WITHOUT_PYTORCH, "eval", *kit.arguments(keys), f"jax_cache_dir={kit.JAX_CACHE}"]
    result = subprocess.run(command, cwd=kit.ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "eval/tasks/own_choice/acc" in result.stdout, result.stderr


def test_the_audit_finds_a_benchmarks_questions_in_the_training_data(tmp_path):
    keys = write_tasks(tmp_path / "tasks", "warp") | {"eval_tasks": ["own_choice"]}
    texts = kit.write_corpus(tmp_path / "corpus.jsonl")
    texts.insert(3, "Weavers know this. A loom holds the threads that are called the warp.")
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    result = api.audit_data(**kit.run_keys(tmp_path, grain_train_files=str(tmp_path / "corpus.jsonl"), **keys))
    [example] = result["evaluation_sets"]["own_choice"]["examples"]
    assert result["contaminated"] == {"own_choice": 1} and example["in"]["record"] == 4
