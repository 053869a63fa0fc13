"""With default keys, five steps on a Hugging Face model have the losses of a plain PyTorch loop at the same rate.

The keys that are set choose the data and its order, the rate, and float32. The loop makes its own batches.
"""

import copy
import math

import numpy as np
import pytest

from tests import kit
from tests.chat import material
from tests.chat.test_against_peft import small_model
from tests.interop.test_against_transformers import their_model

pytestmark = pytest.mark.peer

BASE = "HuggingFaceTB/SmolLM2-135M"
STEPS = 5
ROWS = 2
RATES = {"base": 3e-4, "sft": 1e-4, "dpo": 1e-5}
WEIGHT_DECAY = {"base": 0.1, "sft": 0.0, "dpo": 0.1}
THINGS = ["warp", "weft", "shuttle", "reed", "heddle", "bobbin", "treadle", "batten", "spindle", "selvedge"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def records(config):
    questions = [f"What is the {thing}?" for thing in THINGS]
    answers = [f" The {thing} is part of a loom." for thing in THINGS]
    if config == "base":
        return [{"text": question + answer} for question, answer in zip(questions, answers, strict=True)]
    if config == "sft":
        return [{"messages": material.exchange(*pair)} for pair in zip(questions, map(str.strip, answers), strict=True)]
    return [{"prompt": q, "chosen": a, "rejected": " I do not know."} for q, a in zip(questions, answers, strict=True)]


def rate_factor(step):
    """The default schedule, which in five steps has no warmup: a cosine from the peak to a tenth of it."""
    return 0.1 + 0.9 * (1 + math.cos(math.pi * step / STEPS)) / 2


def their_losses(source, config, rate):
    import torch
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    model = their_model(source, dtype=torch.float32)
    reference = copy.deepcopy(model) if config == "dpo" else None

    def logprobs(model, prompt, answer):
        """Of each token of the answer. The first token of all has nothing to be predicted from."""
        ids = torch.tensor(tokenizer.encode(prompt + answer))
        each = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        return each[max(len(tokenizer.encode(prompt)) - 1, 0) :]

    def losses_of(record):
        if config == "base":
            return -logprobs(model, "", record["text"] + tokenizer.eos_token)
        if config == "sft":
            question, answer = record["messages"]
            options = {"chat_template": CHATML, "add_generation_prompt": True, "tokenize": False}
            return -logprobs(
                model, tokenizer.apply_chat_template([question], **options), answer["content"] + "<|im_end|>"
            )
        ratios = []
        for answer in (record["chosen"] + tokenizer.eos_token, record["rejected"] + tokenizer.eos_token):
            with torch.no_grad():
                before = logprobs(reference, record["prompt"], answer).sum()
            ratios.append(logprobs(model, record["prompt"], answer).sum() - before)
        return -torch.nn.functional.logsigmoid(0.1 * (ratios[0] - ratios[1]))[None]

    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95), weight_decay=WEIGHT_DECAY[config])
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
    losses = []
    for step in range(STEPS):
        loss = torch.cat([losses_of(record) for record in records(config)[step * ROWS : (step + 1) * ROWS]]).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("size", "config"),
    [
        ("small", "base"),
        *(pytest.param("small", config, marks=pytest.mark.exhaustive) for config in ("sft", "dpo")),
        *(pytest.param("published", config, marks=pytest.mark.exhaustive) for config in RATES),
    ],
)
def test_losses_are_those_of_a_plain_loop(size, config, tmp_path):
    source = small_model(tmp_path / "small") if size == "small" else BASE
    rate = RATES[config] * (30 if size == "small" else 1)
    keys = {"grain_train_files": material.write(tmp_path / "records.jsonl", records(config)), "steps": STEPS}
    keys |= {"enable_data_shuffling": False, "per_device_batch_size": ROWS, "max_target_length": 32}
    keys |= {"learning_rate": rate, "enable_checkpointing": False}
    keys |= {"base": {"packing": False}, "sft": {"packing": False, "chat_template": CHATML}, "dpo": {}}[config]
    ours = [loss for _, loss in kit.metric(material.tune(tmp_path, source, config, **keys).folder)]
    expected = their_losses(source, config, rate)
    print(f"ours {np.round(ours, 5)}, theirs {np.round(expected, 5)}")
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3)
