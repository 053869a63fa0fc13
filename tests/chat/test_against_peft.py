"""Twenty steps of SFT and of LoRA beside a plain loop of `transformers` and PEFT, which makes its own batches."""

import numpy as np
import pytest

from tests import kit
from tests.chat import material
from tests.interop import test_peft
from tests.interop.test_against_transformers import their_logits, their_model

pytestmark = pytest.mark.peer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 20
ROWS = 2
WORDS = ["warp", "weft", "loom", "thread", "shuttle", "naïve", "reed", "12"]


def conversations():
    rng = np.random.default_rng(0)

    def text():
        return " ".join(rng.choice(WORDS, rng.integers(1, 5)))

    return [[turn for _ in range(1 + n % 2) for turn in material.exchange(text(), text())] for n in range(STEPS * ROWS)]


def small_model(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 36, "intermediate_size": 52, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.AutoConfig.from_pretrained(
        SMOL, num_hidden_layers=2, head_dim=6, initializer_range=0.2, **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    transformers.PreTrainedTokenizerFast.from_pretrained(SMOL).save_pretrained(folder)
    return folder


def their_losses(model, source, rate):
    import torch
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)

    def ids_of(messages, **options):
        return tokenizer.apply_chat_template(messages, **options)["input_ids"]

    def example(messages):
        ids = ids_of(messages)
        labels = [-100] * len(ids)
        for answer in range(1, len(messages), 2):
            span = slice(
                len(ids_of(messages[:answer], add_generation_prompt=True)), len(ids_of(messages[: answer + 1])) - 1
            )
            labels[span] = ids[span]
        return {"input_ids": ids, "labels": labels}

    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    examples = list(map(example, conversations()))
    trainable = [tensor for tensor in model.parameters() if tensor.requires_grad]
    optimizer = torch.optim.AdamW(trainable, rate, betas=(0.9, 0.95), weight_decay=0.1)
    losses = []
    for first in range(0, len(examples), ROWS):
        loss = model(**collate(examples[first : first + ROWS])).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("has_adapters", [False, True], ids=["sft", "lora"])
@pytest.mark.parametrize("size", ["small", pytest.param("published", marks=pytest.mark.exhaustive)])
def test_losses_follow_theirs(size, has_adapters, tmp_path):
    import peft
    import torch

    source = small_model(tmp_path / "base") if size == "small" else SMOL
    rate = (3e-3 if size == "small" else 2e-5) * (10 if has_adapters and size != "small" else 1)
    files = material.write(tmp_path / "chat.jsonl", [{"messages": messages} for messages in conversations()])
    keys = {"grain_train_files": files, "enable_data_shuffling": False, "packing": False, "max_target_length": 96}
    keys |= {"lr_schedule_type": "constant", "warmup_steps": 0, "learning_rate": rate, "adam_weight_decay": 0.1}
    theirs = their_model(source, dtype=torch.float32)
    if has_adapters:
        theirs = peft.get_peft_model(theirs, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
        theirs.save_pretrained(tmp_path / "first")
        keys |= {"enable_lora": True, "hf_lora_adapter_path": str(tmp_path / "first")}
    run = material.tune(tmp_path, source, steps=STEPS, per_device_batch_size=ROWS, **keys).folder
    expected = their_losses(theirs, source, rate)
    ours = [loss for _, loss in kit.metric(run)]
    print(f"largest difference {np.abs(np.subtract(ours, expected)).max():.1e}; {expected[0]} to {expected[-1]}")
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3)
    assert np.mean(expected[-4:]) < expected[0] - 0.3
    if has_adapters:
        tokens = np.arange(1000, 1040)[None]
        adapter = test_peft.export(run, tmp_path / "adapter", "export_adapter=true")
        test_peft.assert_same(their_logits(test_peft.in_peft(adapter), tokens), kit.load(run).logits(tokens))
