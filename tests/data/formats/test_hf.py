"""Data that the `datasets` library streams."""

import json

import pytest

from MaxText.errors import Refusal
from tests import kit
from tests.data import samples
from tests.data.samples import evaluated


@pytest.mark.peer
def test_hf_folders_splits_and_the_token(tmp_path, capsys):
    for name in ("en/train", "en/test", "de/train"):
        (file := tmp_path / "set" / f"{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"text": name}))
    keys = {"hf_path": str(tmp_path / "set"), "tokenizer_type": "bytes", "hf_access_token": "hf_secret"}
    assert samples.texts(tmp_path, hf_data_dir="de", **keys) == ["de/train"]
    assert samples.texts(tmp_path, hf_data_dir="en", train_split="test", **keys) == ["en/test"]
    assert evaluated(tmp_path, hf_data_dir="en", hf_eval_split="test", **keys).total() == len("en/test") + 1
    assert evaluated(tmp_path, hf_eval_files="de/train.jsonl", **keys).total() == len("de/train") + 1
    result = kit.train(tmp_path, dataset_type="hf", steps=1, enable_tensorboard=True, token_cache=True, **keys)
    assert result.steps == 1
    assert not any(b"hf_secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    with pytest.raises(Refusal, match="cannot be opened") as refusal:
        samples.data(tmp_path, hf_train_files="hf_secret.jsonl", **keys)
    assert "hf_secret" not in f"{refusal.value}{capsys.readouterr()}"


@pytest.mark.peer
def test_the_token_is_handed_to_the_library(tmp_path, monkeypatch):
    def denied(path, token, **_):
        raise PermissionError(f"got a token of {len(token)} letters")

    monkeypatch.setattr("datasets.load_dataset_builder", denied)
    with pytest.raises(Refusal, match="a token of 9 letters"):
        samples.data(tmp_path, hf_path="owner/name", hf_access_token="hf_secret")
