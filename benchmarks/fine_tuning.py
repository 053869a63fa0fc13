"""One side of the `tune` suite: prints the real tokens a second of SFT or LoRA on SmolLM2-135M-Instruct.

python fine_tuning.py maxloom|padded|sorted sft|lora FOLDER DTYPE

`padded` is the usual loop of transformers and PEFT, which pads a batch to its longest conversation. `sorted` is that
loop on batches of like lengths, which have almost no padding. All compute in DTYPE on float32 weights.
"""

import ast
import json
import random
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 8
WARM_UP_STEPS = 2
LENGTH = 512
ROWS = 2  # Of packed tokens.
CONVERSATIONS_PER_BATCH = 8  # They have about as many tokens.
RATE = 2e-5


def conversations() -> list[list[dict[str, str]]]:
    """Returns questions on Python's standard library, with its docstrings as answers."""
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:60]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            text = ast.get_docstring(node) if isinstance(node, ast.FunctionDef | ast.ClassDef) else None
            if text and 100 < len(text) < 1200:
                question = f"What does {node.name} in {path.stem} do?"
                found.append([{"role": "user", "content": question}, {"role": "assistant", "content": text}])
    random.Random(0).shuffle(found)
    return found


def maxloom(has_adapters: bool, folder: Path, dtype: str) -> float:
    from MaxText import api

    (folder / "chat.jsonl").write_text("".join(json.dumps({"messages": own}) + "\n" for own in conversations()))
    run = api.train(
        "sft",
        run_name="x",
        base_output_directory=str(folder),
        load_parameters_path=f"hf://{MODEL}",
        grain_train_files=str(folder / "chat.jsonl"),
        max_target_length=LENGTH,
        per_device_batch_size=ROWS,
        steps=STEPS + 1,
        dtype=dtype,
        enable_lora=has_adapters,
        enable_checkpointing=False,
        jax_cache_dir="",
    )
    records = [json.loads(line) for line in Path(run.folder, "metrics.jsonl").read_text().splitlines()]
    records = [record for record in records if "perf/step_time_seconds" in record]
    tokens = records[STEPS - 1]["data/tokens"] - records[WARM_UP_STEPS - 1]["data/tokens"]
    return tokens / sum(record["perf/step_time_seconds"] for record in records[WARM_UP_STEPS:STEPS])


def peer(has_adapters: bool, is_sorted: bool, dtype: str) -> float:
    import peft
    import torch
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False).train()
    if has_adapters:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=8, target_modules="all-linear"))
    trainable = [tensor for tensor in model.parameters() if tensor.requires_grad]
    optimizer = torch.optim.AdamW(trainable, RATE, fused=True)

    def example(messages: list[dict[str, str]]) -> dict[str, Any]:
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        prompt = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])
        return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:-1] + [-100]}

    examples = list(map(example, conversations()[: STEPS * CONVERSATIONS_PER_BATCH]))
    if is_sorted:
        examples.sort(key=lambda own: len(own["input_ids"]))
    groups = [examples[step * CONVERSATIONS_PER_BATCH :][:CONVERSATIONS_PER_BATCH] for step in range(STEPS)]
    random.Random(0).shuffle(groups)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    tokens = 0
    for step, batch in enumerate(map(collate, groups)):
        if step == WARM_UP_STEPS:
            started = time.perf_counter()
            tokens = 0
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tokens += int(batch["attention_mask"].sum()) - CONVERSATIONS_PER_BATCH  # A first token is no target.
    return tokens / (time.perf_counter() - started)


if __name__ == "__main__":
    side, method, folder, dtype = sys.argv[1:]
    is_lora = method == "lora"
    print(
        "rate", maxloom(is_lora, Path(folder), dtype) if side == "maxloom" else peer(is_lora, side == "sorted", dtype)
    )
