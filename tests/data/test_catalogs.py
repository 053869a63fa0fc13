"""Data that TFDS prepared, that `datasets` streams, or that lies in a bucket."""

import json
import os
import socket
import subprocess
import sys

import pytest

from MaxText.errors import Refusal
from tests import kit
from tests.data import ledger


def evaluated(folder, **keys):
    return ledger.pairs(ledger.until_the_end(ledger.data(folder, eval_interval=1, **keys).evaluation))


def test_tfds_versions_splits_and_missing_shards(tmp_path):
    keys, documents = ledger.write(tmp_path / "data", "tfds", 3)
    assert evaluated(tmp_path, eval_split="train", **keys) == ledger.pairs_of(documents)
    (folder := tmp_path / "data" / "web" / "en" / "1.0.0").with_name("0.9.0").mkdir()
    (folder.with_name("0.9.0") / "web-train.tfrecord-00000-of-00001").write_text("an older version")
    assert evaluated(tmp_path, eval_split="train", eval_dataset_name="web/en", **keys) == ledger.pairs_of(documents)
    with pytest.raises(Refusal, match="has no split validation. Its splits: train"):
        evaluated(tmp_path, **keys)
    max(folder.iterdir()).unlink()
    with pytest.raises(Refusal, match="has 2 of the 3 shards of train"):
        ledger.data(tmp_path, **keys)


@pytest.mark.peer
@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_features_that_tfds_serialized(tmp_path, file_format):
    import tensorflow_datasets as tfds
    from array_record.python.array_record_module import ArrayRecordWriter
    from tensorboardX.record_writer import RecordWriter

    features = tfds.features.FeaturesDict({"text": tfds.features.Text(), "url": tfds.features.Text()})
    (folder := tmp_path / "c4" / "en" / "3.0.1").mkdir(parents=True)
    path, texts = str(folder / f"c4-train.{file_format}-00000-of-00001"), ["naïve", "two\nlines"]
    writer = RecordWriter(path) if file_format == "tfrecord" else ArrayRecordWriter(path, "group_size:1")
    for text in texts:
        writer.write(features.serialize_example({"text": text, "url": "none"}))
    writer.close()
    assert ledger.texts(tmp_path, dataset_type="tfds", dataset_path=str(tmp_path)) == texts


@pytest.mark.peer
def test_hf_folders_splits_and_the_token(tmp_path, capsys):
    for name in ("en/train", "en/test", "de/train"):
        (file := tmp_path / "set" / f"{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"text": name}))
    keys = {"hf_path": str(tmp_path / "set"), "tokenizer_type": "bytes", "hf_access_token": "hf_secret"}
    assert ledger.texts(tmp_path, hf_data_dir="de", **keys) == ["de/train"]
    assert evaluated(tmp_path, hf_data_dir="en", hf_eval_split="test", **keys).total() == len("en/test") + 1
    assert evaluated(tmp_path, hf_eval_files="de/train.jsonl", **keys).total() == len("de/train") + 1
    result = kit.train(tmp_path, dataset_type="hf", steps=1, enable_tensorboard=True, token_cache=True, **keys)
    assert result.steps == 1
    assert not any(b"hf_secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    with pytest.raises(Refusal, match="cannot be opened") as refusal:
        ledger.data(tmp_path, hf_train_files="hf_secret.jsonl", **keys)
    assert "hf_secret" not in f"{refusal.value}{capsys.readouterr()}"


@pytest.mark.peer
def test_the_token_is_handed_to_the_library(tmp_path, monkeypatch):
    def denied(path, token, **_):
        raise PermissionError(f"got a token of {len(token)} letters")

    monkeypatch.setattr("datasets.load_dataset_builder", denied)
    with pytest.raises(Refusal, match="a token of 9 letters"):
        ledger.data(tmp_path, hf_path="owner/name", hf_access_token="hf_secret")


_IN_BUCKET = """
import pathlib, sys
import fsspec
from gcp_storage_emulator.server import create_server
from tests.data import ledger

folder, server = pathlib.Path(sys.argv[1]), create_server("127.0.0.1", int(sys.argv[2]), True, "corpus")
server.start()
try:
    for kind in [*ledger.TEXT_FORMATS, "megatron", "litdata", "litdata.zstd"]:
        keys, documents = ledger.write(folder / kind, kind, 3)
        for path in filter(pathlib.Path.is_file, (folder / kind).rglob("*")):
            fsspec.filesystem("gcs").pipe_file(f"corpus/{path.relative_to(folder)}", path.read_bytes())
        remote = {key: value.replace(str(folder), "gs://corpus") for key, value in keys.items()}
        here, there = (ledger.data(folder, num_epoch=1, token_cache=False, **each) for each in (keys, remote))
        assert ledger.pairs(ledger.until_the_end(there.train)) == ledger.pairs_of(documents), kind
        straight = ledger.take(here.train, 3)
        assert (ledger.take(there.train, 1, states=straight[1][1])[0][0].inputs == straight[2][0].inputs).all(), kind
        assert here.identity == there.identity, kind
        print("read", kind)
finally:
    server.stop()
"""


@pytest.mark.peer
def test_every_format_in_a_bucket(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
        "FSSPEC_GCS": '{"token": "anon"}',
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }
    command = [sys.executable, "-c", _IN_BUCKET, tmp_path, str(port)]
    done = subprocess.run(
        command, cwd=kit.ROOT, env=os.environ | variables, text=True, capture_output=True, timeout=200
    )
    assert (done.returncode, done.stdout.count("read ")) == (0, 12), done.stderr[-3000:]
