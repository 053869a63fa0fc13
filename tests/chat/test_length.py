"""The length that SFT and DPO choose from their data and their model."""

import pytest

from MaxText import pyconfig
from MaxText.errors import Refusal
from MaxText.run.config import config_for_training
from MaxText.store import origin
from tests import kit
from tests.chat import material, test_records

ANSWERS = {"sft": ["completion"], "dpo": ["chosen", "rejected"]}


def keys_for(folder, kind, size):
    """Returns keys for a short record and one of `size` targets."""
    records = [{"prompt": "q"} | dict.fromkeys(ANSWERS[kind], "x" * own) for own in (1, size - 6)]
    files = material.write(folder / "records.jsonl", records)
    return {"grain_train_files": files, "chat_template": test_records.SHORT, "base_output_directory": str(folder)}


def length(monkeypatch, folder, kind, size, context, **keys):
    monkeypatch.setattr(origin, "of_weights", lambda *_: origin.Origin(context_length=context))
    request = pyconfig.Request(kind, keys_for(folder, kind, size) | {"tokenizer_type": "bytes"} | keys)
    return config_for_training(request).batch.max_target_length


@pytest.mark.parametrize(
    ("kind", "size", "context", "keys", "expected"),
    [
        ("sft", 1024, 8192, {}, 1024),
        ("sft", 1025, 8192, {}, 1536),
        ("sft", 3000, 8192, {"token_cache": False}, 3072),
        ("sft", 1900, 2000, {}, 2000),
        ("sft", 100, 128, {}, 128),
        ("sft", 200, 128, {}, 1024),
        ("sft", 3000, 2048, {"skip_records": ["too_long"]}, 2048),
        ("sft", 3000, 8192, {"max_target_length": 4000}, 4000),
        ("dpo", 100, 8192, {}, 512),
        ("dpo", 600, 8192, {}, 1024),
    ],
)
def test_the_length_holds_the_longest_record_within_the_context(
    monkeypatch, tmp_path, kind, size, context, keys, expected
):
    assert length(monkeypatch, tmp_path, kind, size, context, **keys) == expected


def test_a_record_beyond_the_context_is_refused(monkeypatch, tmp_path):
    with pytest.raises(
        Refusal, match="has 3,000 tokens, but the model's context is 2,048.\nSet max_target_length=3000"
    ):
        length(monkeypatch, tmp_path, "sft", 3000, 2048)


@pytest.mark.slow
def test_a_run_trains_on_its_long_conversation_and_keeps_its_length(tmp_path):
    keys = kit.run_keys(tmp_path, **keys_for(tmp_path, "sft", 1100), per_device_batch_size=1, steps=1)
    del keys["max_target_length"]
    with kit.on_devices(1):
        run = kit.api.train("sft", **keys).folder
    assert kit.metric(run, "learning/total_weights") == [(0, 2 + 1095)]
    assert config_for_training(pyconfig.Request("sft", keys)).batch.max_target_length == 1536
