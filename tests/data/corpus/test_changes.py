"""Token caches that are damaged or built twice at once, and data that changes under a run."""

import dataclasses
import json
import os
import threading
from unittest import mock

import numpy as np
import pytest

from MaxText import storage
from MaxText.data.corpus import cache, changes, checked_file
from MaxText.data.corpus.tokenize import Encoder
from MaxText.data.formats import files
from MaxText.errors import RunFailure
from tests import kit, mishaps
from tests.data import samples
from tests.data.samples import CACHED, STREAMED


@pytest.fixture(autouse=True)
def small_and_watchful(monkeypatch):
    monkeypatch.setattr(checked_file, "_BLOCK", 64)
    monkeypatch.setattr(changes.Watch.__init__, "__defaults__", (0.0,))
    monkeypatch.setattr(changes, "_SECONDS_BETWEEN_LOOKS", 0.0)


def epoch(folder, keys):
    return samples.pairs(samples.until_the_end(samples.data(folder, num_epoch=1, **keys).train))


def cached_file(folder, name):
    [path] = (folder / "runs" / "token_cache").glob(f"*/{name}")
    return path


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 4 * 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, mishaps.truncate, os.remove])
@pytest.mark.parametrize("name", ["tokens.bin", "tokens.sums", "bounds.bin", "ledger.json"])
def test_a_damaged_cache_is_built_again(tmp_path, capsys, name, damage):
    keys, documents = samples.write(tmp_path / "data", "jsonl")
    epoch(tmp_path, keys | CACHED)
    capsys.readouterr()
    damage(cached_file(tmp_path, name))
    assert epoch(tmp_path, keys | CACHED) == samples.pairs_of(documents)
    assert "data: tokenizing" in capsys.readouterr().out


@pytest.mark.parametrize("damage", [flip_a_bit, mishaps.truncate])
@pytest.mark.parametrize("name", ["tokens.bin", "bounds.bin"])
def test_damage_during_a_run_ends_it_and_the_restart_mends_it(tmp_path, name, damage):
    keys, documents = samples.write(tmp_path / "data", "jsonl")
    batches = samples.steps(samples.data(tmp_path, **keys, **CACHED).train)
    next(batches)
    damage(cached_file(tmp_path, name))
    with pytest.raises(RunFailure, match="is damaged"):
        for _ in range(20):
            next(batches)
    assert epoch(tmp_path, keys | CACHED) == samples.pairs_of(documents)


def test_a_large_cache_is_verified_as_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_VERIFIED_AT_ONCE", 1)
    keys, _ = samples.write(tmp_path / "data", "jsonl")
    epoch(tmp_path, keys | CACHED)
    flip_a_bit(cached_file(tmp_path, "tokens.bin"))
    with pytest.raises(RunFailure, match="tokens.bin does not match its checksum"):
        epoch(tmp_path, keys | CACHED)


def test_a_cache_without_checksums_opens_and_gross_damage_to_it_is_found(tmp_path, capsys):
    keys, documents = samples.write(tmp_path / "data", "jsonl")
    epoch(tmp_path, keys | CACHED)
    ledger = json.loads(cached_file(tmp_path, "ledger.json").read_text())
    del ledger["sums"], ledger["xxh3_64"]
    cached_file(tmp_path, "ledger.json").write_text(json.dumps(ledger))
    capsys.readouterr()
    assert epoch(tmp_path, keys | CACHED) == samples.pairs_of(documents) and "tokenizing" not in capsys.readouterr().out
    tokens = cached_file(tmp_path, "tokens.bin")
    tokens.write_bytes(b"\xff" * tokens.stat().st_size)
    assert epoch(tmp_path, keys | CACHED) == samples.pairs_of(documents)


def test_two_machines_whose_locks_do_not_meet_build_one_sound_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    monkeypatch.setattr(cache, "_COMMIT_TOKENS", 50)
    texts = kit.write_corpus(tmp_path / "corpus.jsonl", 300)
    keys = {"grain_train_files": str(tmp_path / "corpus.jsonl"), "tokenizer_type": "bytes", "grain_worker_count": 0}
    config = samples.config(tmp_path, **keys | CACHED)
    commit = cache.TokenCache._commit
    in_step = threading.Barrier(2)

    def commit_in_step(*arguments):
        in_step.wait(30)
        return commit(*arguments)

    monkeypatch.setattr(cache.TokenCache, "_commit", commit_in_step)
    for opened in storage.each(lambda _: samples.open_data(config.replace(num_epoch=1)), range(2)):
        wanted = samples.pairs_of([[samples.BOS, *text.encode(), samples.EOS] for text in texts])
        assert samples.pairs(samples.until_the_end(opened.train)) == wanted


@pytest.mark.parametrize(
    ("kind", "mode"), [("jsonl", STREAMED), ("csv", STREAMED), ("megatron", CACHED), ("nanogpt", CACHED)]
)
def test_a_file_that_is_cut_under_a_run_ends_it_as_a_failure(tmp_path, kind, mode):
    keys, _ = samples.write(tmp_path / "data", kind, 3)
    batches = samples.steps(samples.data(tmp_path, num_epoch=40, **keys, **mode).train)
    next(batches)
    path = mishaps.largest_file(tmp_path / "data")
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(RunFailure, match="bytes instead of .* since it was opened"):
        for _ in range(150):
            next(batches)


def test_a_shard_of_a_large_corpus_that_was_rewritten_is_found_on_resume(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(files, "_HASHED_WHOLE", 100)
    monkeypatch.setattr(changes, "_SAMPLE_BYTES", 1)
    for index in range(40):
        (tmp_path / f"{index:02d}.txt").write_text(f"shard {index:02d} of the corpus")
    run = mishaps.Run(tmp_path, f"{tmp_path}/*.txt").train(steps=2)
    os.utime(tmp_path / "01.txt", (0, 0))
    run.train(steps=2)
    assert not capsys.readouterr().err
    (tmp_path / "01.txt").write_text("sword 01 of the corpus")  # No sample has a changed byte.
    run.train(2, steps=2)
    assert "the content of grain_train_files has changed" in capsys.readouterr().err

    monkeypatch.setattr(changes, "_MOST_BYTES_COMPARED", 200)
    run.train(2, steps=2)
    assert "may have changed: its files have been written or copied since" in capsys.readouterr().err
    run.train(steps=2, allow_resume_changes=["grain_train_files"])


def test_a_streamed_evaluation_is_tokenized_once(tmp_path):
    keys, documents = samples.write(tmp_path / "data", "jsonl")
    source = samples.data(
        tmp_path, grain_eval_files=keys["grain_train_files"], eval_interval=1, **keys, **STREAMED
    ).evaluation
    first = samples.until_the_end(source, hosts=2)
    with mock.patch.object(Encoder, "encode", side_effect=AssertionError):
        np.testing.assert_array_equal(samples.until_the_end(source, hosts=2), first)
    assert samples.pairs(first) == samples.pairs_of(documents)


def test_a_remote_array_record_shard_is_fetched_once_for_each_version(tmp_path):
    keys, _ = samples.write(tmp_path / "data", "arrayrecord")
    (corpus,) = samples.data(tmp_path, **keys).corpora
    remote = mock.patch.object(files.File, "remote", True)
    with remote, mock.patch.object(storage, "open_bytes", wraps=storage.open_bytes) as fetches:
        assert list(corpus.records()) == list(corpus.records()) and fetches.call_count == 1
        newer = dataclasses.replace(corpus.files[0], version="newer")
        assert list(dataclasses.replace(corpus, files=(newer,)).records()) and fetches.call_count == 2
