import json
import os
import threading
from unittest import mock

import numpy as np
import pytest

from MaxText.data.batch import Batch
from MaxText.data.corpus.tokenize import Encoder
from MaxText.errors import Refusal
from tests.data import samples


def caches(folder):
    return sorted((folder / "runs" / "token_cache").glob("v1-*"))


def counting(stop_after=None):
    """Records the texts that are tokenized, and stops as Ctrl-C would."""
    seen = []
    encode = Encoder.encode

    def counted(self, corpus, entries):
        if stop_after and len(seen) >= stop_after:
            raise KeyboardInterrupt
        seen.extend(entries)
        return encode(self, corpus, entries)

    return seen, mock.patch.object(Encoder, "encode", counted)


def test_the_cache_has_the_documented_format_and_is_built_once(tmp_path):
    keys, documents = samples.write(tmp_path / "data", "jsonl")
    seen, patch = counting()
    with patch:
        for options, builds in [
            ({}, 1),
            ({"max_target_length": 5, "packing": False}, 1),
            ({"rebuild_token_cache": True}, 2),
        ]:
            samples.data(tmp_path, **keys, **options)
            assert len(seen) == builds * len(documents)
    (folder,) = caches(tmp_path)
    stated = json.loads((folder / "ledger.json").read_text())
    tokens = np.fromfile(folder / "tokens.bin", stated["dtype"])
    bounds = np.fromfile(folder / "bounds.bin", "<i8")
    assert [ids.tolist() for ids in np.split(tokens, bounds[1:-1])] == documents
    assert (stated["format"], stated["tokens"], stated["complete"]) == (1, bounds[-1], True)


def test_a_change_of_data_tokenizer_or_option_gets_its_own_cache(tmp_path):
    file = tmp_path / "a.jsonl"
    file.write_text('{"text": "Old <m>", "other": "x"}')
    keys = {"grain_train_files": str(file), "tokenizer_type": "bytes", "token_cache": True}
    changes = [{}, {"lowercase": True}, {"add_bos": False}, {"add_eos": False}, {"special_markers": ["<m>=<s>"]}]
    changes += [
        {"train_data_columns": ["other"]},
        {"tokenizer_type": "auto", "tokenizer_path": "assets/tokenizer.demo"},
    ]
    batches = [
        samples.take(samples.data(tmp_path, vocab_size=4096, **keys | change).train, 1)[0][0] for change in changes
    ]
    assert len({batch.targets.tobytes() for batch in batches}) == len(caches(tmp_path)) == len(changes)
    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    file.write_text(file.read_text().replace("Old", "New"))
    os.utime(file, ns=times)
    assert samples.texts(tmp_path, **keys) == ["New <m>"]


@pytest.mark.parametrize("kind", ["jsonl.gz", "parquet"])
def test_an_interrupted_build_goes_on_where_it_stopped(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("MaxText.data.corpus.cache._COMMIT_TOKENS", 20)
    monkeypatch.setattr("MaxText.data.corpus.tokenize._CHUNK_ENTRIES", 2)
    keys, documents = samples.write(tmp_path / "data", kind, 3)
    with counting(stop_after=8)[1], pytest.raises(KeyboardInterrupt):
        samples.data(tmp_path, grain_worker_count=0, **keys)
    with open(caches(tmp_path)[0] / "tokens.bin", "ab") as file:
        file.write(b"torn write")
    seen, patch = counting()
    with patch:
        source = samples.data(tmp_path, grain_worker_count=3, num_epoch=1, **keys).train
    assert samples.pairs(samples.until_the_end(source)) == samples.pairs_of(documents)
    assert 0 < len(seen) < len(documents) - 4


@pytest.mark.parametrize(("workers", "uses_threads"), [(0, False), (3, True)])
def test_the_workers_load_batches_in_threads_of_their_own(tmp_path, monkeypatch, workers, uses_threads):
    keys, _ = samples.write(tmp_path / "data", "jsonl", 3)
    source = samples.data(tmp_path, grain_worker_count=workers, token_cache=True, **keys).train
    threads = set()
    padding = Batch.padding
    monkeypatch.setattr(Batch, "padding", lambda *shape: (threads.add(threading.current_thread()), padding(*shape))[1])
    samples.take(source, 4)
    assert threads and (threading.main_thread() not in threads) == uses_threads


def test_a_cache_that_was_cut_short_is_built_again(tmp_path, capsys):
    keys, documents = samples.write(tmp_path / "data", "jsonl")
    samples.data(tmp_path, **keys)
    os.truncate(caches(tmp_path)[0] / "tokens.bin", 10)
    assert samples.pairs(samples.until_the_end(samples.data(tmp_path, num_epoch=1, **keys).train)) == samples.pairs_of(
        documents
    )
    assert "was cut short" in capsys.readouterr().err


def test_a_large_corpus_streams_until_it_has_a_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("MaxText.data.build.split._SMALL_BYTES", 10)
    keys = samples.write(tmp_path / "data", "jsonl")[0] | {"token_cache_dir": str(tmp_path / "elsewhere")}
    states = [
        samples.take(samples.data(tmp_path, token_cache=mode, **keys).train, 1)[0][1][0]
        for mode in ("auto", True, "auto")
    ]
    assert ["streams" in state for state in states] == [True, False, False]
    assert list((tmp_path / "elsewhere").glob("v1-*/tokens.bin"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"token_cache_dir": "gs://bucket/cache"}, "cannot be mapped"),
        ({"token_cache_dir": f"{__file__}/cache"}, "cannot be written"),
        ({"token_cache": True, "tokenizer_dropout": 0.1}, "a cache cannot hold that"),
    ],
)
def test_a_cache_that_cannot_work_is_refused(tmp_path, keys, message):
    with pytest.raises(Refusal, match=message):
        samples.data(
            tmp_path, grain_train_files=__file__, tokenizer_path="assets/tokenizer.demo", vocab_size=4096, **keys
        )
