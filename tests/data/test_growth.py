"""Large inputs take other paths than small ones, so that time and memory stay flat. Both give the same batches."""

import functools
import gzip
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import zstandard

from MaxText.data.formats import decoding, parquet
from MaxText.data.formats.files import File
from MaxText.errors import Refusal
from tests.data import samples, writers

SOURCE = Path(__file__).read_text()
TEXTS = [f"{number} naïve {'word ' * (number % 7)}" for number in range(600)]


def whole_run(folder, **keys):
    data = samples.data(folder, **{"num_epoch": 1, "max_target_length": 64} | keys)
    steps = samples.take(data.train, 40)
    evaluation = samples.until_the_end(data.evaluation) if data.evaluation else []
    batches = [*(batch for batch, _, _ in steps), *evaluation]
    return np.array(batches).tolist(), [states for _, states, _ in steps]


@pytest.mark.parametrize(
    "keys",
    [
        {"token_cache": False, "shuffle_buffer_size": 5},
        {"token_cache": False, "mask_across_documents": False, "lowercase": True, "special_markers": ["DEF=<s>"]},
        {"token_cache": False, "packing": False, "eval_holdout_fraction": 0.3, "eval_interval": 1},
        {"token_cache": False, "tokenizer_dropout": 0.1},
        {"token_cache": True, "rebuild_token_cache": True},
    ],
    ids=str,
)
def test_a_long_text_in_blocks_gives_the_batches_and_positions_of_the_whole(tmp_path, monkeypatch, keys):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "long.txt").write_bytes(f"\ufeff{SOURCE}é€ DEF {SOURCE}".replace("\n", "\r\n").encode())
    for number in range(6):  # Each is small enough to be held out whole.
        (tmp_path / "data" / f"{number}.txt").write_text(SOURCE[number : 150 + number])
    keys |= {"grain_train_files": str(tmp_path / "data"), "tokenizer_path": "assets/tokenizer.demo", "vocab_size": 4096}
    whole = whole_run(tmp_path, **keys)
    monkeypatch.setattr("MaxText.data.formats.text._LONG_BYTES", 100)
    monkeypatch.setattr("MaxText.data.formats.decoding._BLOCK_BYTES", 37)
    monkeypatch.setattr("MaxText.tokenizer.long_text._PART", 600)
    monkeypatch.setattr("MaxText.data.corpus.cache._PART_TOKENS", 50)
    assert whole_run(tmp_path, **keys) == whole


def test_long_masked_documents_are_packed_without_a_copy_as_with_one(tmp_path, monkeypatch):
    rows = [{"text": list(range(200)), "loss_mask": [0, 1] * 100}, {"text": list(range(90))}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    keys = {"grain_train_files": str(tmp_path / "a.jsonl"), "tokenize_train_data": False, "token_cache": False}
    copied = whole_run(tmp_path, **keys)
    monkeypatch.setattr("MaxText.data.order.corpus_streams._LONG_DOCUMENT", 100)
    assert whole_run(tmp_path, **keys) == copied


@pytest.mark.parametrize("name", ["a.txt", "a.json"])
def test_a_large_text_or_array_is_never_in_memory(tmp_path, name):
    path = tmp_path / name
    path.write_text("some words " * 2**21 if name == "a.txt" else json.dumps([{"text": "some words " * 2**9}] * 2**12))
    keys = {"grain_train_files": str(path), "tokenizer_type": "bytes", "token_cache": False, "grain_worker_count": 0}
    source = samples.data(tmp_path, **keys).train
    tracemalloc.start()
    try:
        samples.take(source, 2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_an_array_is_parsed_across_blocks_of_any_size(tmp_path, monkeypatch, encoding):
    rows = [{"text": text, "score": float("-inf"), "ok": True, "other": "\ud83d"} for text in TEXTS[:9]]
    content = json.dumps(rows, indent=1).replace("\\u00ef", "ï")
    keys = {"grain_train_files": str(tmp_path / "a.json")}
    for size in (1, 7, 64):
        monkeypatch.setattr("MaxText.data.formats.decoding._BLOCK_BYTES", size)
        (tmp_path / "a.json").write_bytes(content.encode(encoding))
        assert samples.texts(tmp_path, **keys) == TEXTS[:9]
        (tmp_path / "a.json").write_bytes(content.replace('"8 na', "8 na").encode(encoding))
        with pytest.raises(Refusal, match="a.json, line 51 is not JSON"):
            samples.texts(tmp_path, token_cache=True, **keys)


def test_the_streams_share_an_array_that_is_over_the_limit_for_one_record(tmp_path, monkeypatch):
    for module in ("corpus.listing", "formats.jsonl"):
        monkeypatch.setattr(f"MaxText.data.{module}.MAX_RECORD_BYTES", 200)
    monkeypatch.setattr("MaxText.data.formats.decoding._BLOCK_BYTES", 50)
    keys, documents = samples.write(tmp_path / "data", "json", docs=samples.documents([3] * 30, first=32))
    batches = samples.until_the_end(samples.data(tmp_path, num_epoch=1, **keys, **samples.STREAMED).train)
    assert samples.pairs(batches) == samples.pairs_of(documents)
    assert batches[0].loss_weights.all()
    (tmp_path / "data" / "part0.json").write_text(json.dumps([{"text": "x" * 500}]))
    with pytest.raises(Refusal, match="part0.json, line 1 is over the limit"):
        samples.data(tmp_path, **keys)


def test_streams_that_enter_a_row_group_midway_decode_it_once(tmp_path, monkeypatch):
    column = pyarrow.array(TEXTS * 3).dictionary_encode()
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), tmp_path / "a.parquet")
    keys = {"grain_train_files": str(tmp_path / "a.parquet"), "tokenizer_type": "bytes", "grain_worker_count": 3}
    keys |= samples.STREAMED | {"max_target_length": 512}
    decoded = []
    iter_batches = pyarrow.parquet.ParquetFile.iter_batches

    def counted(*arguments, **options):
        for batch in iter_batches(*arguments, **options):
            decoded.append(len(batch))
            yield batch

    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", counted)
    monkeypatch.setattr(parquet, "_ROWS_PER_READ", 16)
    apart = whole_run(tmp_path, **keys)
    assert sum(decoded) > 2.5 * len(column)
    decoded.clear()
    monkeypatch.setattr(parquet, "_LARGE_GROUP_BYTES", 0)
    assert whole_run(tmp_path, **keys) == apart
    assert sum(decoded) < 1.3 * len(column)  # The first stream reads its quarter by itself.


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.gz", "a.json", "utf16.jsonl", "a.tfrecord", "a.tar.gz"])
def test_epochs_rise_through_a_file_that_allows_no_jumps(tmp_path, name):
    texts = [np.random.default_rng(number).bytes(16).hex() for number in range(300)]
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    path = tmp_path / name
    if name == "a.tfrecord":
        samples.write_file(path, "tfrecord", texts)
    elif name == "a.tar.gz":
        writers.tar(path, [(f"{number}.txt", text.encode()) for number, text in enumerate(texts)])
    else:
        content = {
            "a.jsonl.gz": gzip.compress(lines.encode()),
            "a.csv.gz": gzip.compress("\n".join(["text", *texts]).encode()),
            "a.json": json.dumps([{"text": text} for text in texts]).encode(),
            "utf16.jsonl": lines.encode("utf-16"),
        }
        path.write_bytes(content[name])
    keys = {"tokenizer_type": "bytes", "token_cache": False, "shuffle_buffer_size": 4, "max_target_length": 330}
    steps = samples.take(samples.data(tmp_path, grain_train_files=str(path), **keys).train, 7)
    passes = [metrics["data/passes"] for _, _, metrics in steps]
    np.testing.assert_allclose(passes, np.arange(1, 8) * 40 / 300, rtol=0.04)


@pytest.mark.parametrize("compress", [functools.partial(gzip.compress, compresslevel=1), zstandard.compress])
def test_the_size_of_a_large_compressed_file_is_told_by_its_start(tmp_path, compress):
    content = np.random.default_rng(0).bytes(2**22).hex().encode()
    (tmp_path / "a").write_bytes(compress(content))
    assert decoding.unpacked_size(File.at(str(tmp_path / "a"))) == pytest.approx(len(content), rel=0.04)
