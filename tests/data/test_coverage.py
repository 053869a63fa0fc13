"""Every token is a target once per epoch, whatever reads it."""

import itertools
import re

import numpy as np
import pytest

from MaxText.data.batch import HostShard
from MaxText.errors import Refusal
from tests.data import samples
from tests.data.samples import CACHED, MODES, READERS, STREAMED


@pytest.mark.parametrize("files", [1, 3, 7])
@pytest.mark.parametrize("kind", READERS)
def test_each_token_is_a_target_once_per_epoch_on_any_hosts(tmp_path, kind, files):
    keys, documents = samples.write(tmp_path / "data", kind, files)
    for mode in (CACHED, STREAMED):
        source = samples.data(tmp_path, num_epoch=2, **keys, **mode).train
        alone, *shared = (samples.until_the_end(source, hosts=hosts) for hosts in (1, 2, 4))
        assert samples.pairs(alone) == samples.pairs_of(documents, 2)
        for segment in samples.segments(alone):
            assert any(samples.as_text(segment) in samples.as_text(ids) for ids in documents)
        for batches in shared:
            np.testing.assert_array_equal(batches, alone)


def test_a_large_file_is_read_in_shuffled_blocks_that_lose_no_line(tmp_path, monkeypatch):
    monkeypatch.setattr("MaxText.data.corpus.corpus._MIN_BLOCK", 37)
    for kind in ("jsonl", "ids.jsonl"):
        keys, documents = samples.write(tmp_path / kind, kind)
        source = samples.data(tmp_path, num_epoch=1, token_cache=False, shuffle_buffer_size=1, **keys).train
        batches = samples.until_the_end(source)
        assert samples.pairs(batches) == samples.pairs_of(documents)
        assert list(samples.pairs(batches)) != list(samples.pairs_of(documents))


@MODES
def test_a_repeating_corpus_fills_every_row_and_tells_each_epoch(tmp_path, mode, capsys):
    keys, documents = samples.write(tmp_path / "data", "text", 3)
    (tmp_path / "data" / "empty.txt").touch()
    steps = samples.take(samples.data(tmp_path, **keys, **mode).train, 80)
    counts = samples.pairs(batch for batch, _, _ in steps)
    assert counts.keys() == samples.pairs_of(documents).keys()
    assert max(counts.values()) - min(counts.values()) <= (1 if mode is CACHED else 6)
    assert all(batch.loss_weights[:, 0].all() for batch, _, _ in steps)
    assert steps[-1][2]["data/tokens"] == counts.total()
    assert steps[-1][2]["data/passes"] == pytest.approx(counts.total() / len(counts), rel=0.1)
    told = re.findall(r"data: epoch (\d+) is read; the next one begins", capsys.readouterr().out)
    assert set(map(int, told)) == {int(metrics["data/passes"]) for _, _, metrics in steps} - {0}


@pytest.mark.parametrize("cache", [True, False])
def test_the_seed_and_the_shuffling_keys_decide_the_order(tmp_path, cache):
    keys, documents = samples.write(tmp_path / "data", "jsonl")

    def order(**changed):
        source = samples.data(tmp_path, **{"num_epoch": 1, "token_cache": cache} | keys | changed).train
        return list(samples.pairs(samples.until_the_end(source)))

    assert (
        order(enable_data_shuffling=False) == list(samples.pairs_of(documents)) != order() != order(data_shuffle_seed=1)
    )
    assert order() == order(grain_worker_count=0) == order(grain_worker_count=3)
    assert (order() == order(shuffle_buffer_size=4) and order() == order(data_streams=2)) == cache
    assert set(order(add_bos=False, add_eos=False)) == set(samples.pairs_of([ids[1:-1] for ids in documents]))


@MODES
@pytest.mark.parametrize("limit", [0, 21])
def test_evaluation_has_the_same_rows_for_any_batch_size_and_hosts(tmp_path, mode, limit):
    keys, documents = samples.write(tmp_path / "data", "jsonl", 3)
    (tmp_path / "data" / "empty.jsonl").touch()
    source = samples.data(
        tmp_path, grain_eval_files=keys["grain_train_files"], eval_interval=1, max_eval_tokens=limit, **keys, **mode
    ).evaluation
    seen = []
    for rows, hosts in [(1, 1), (4, 4), (6, 2), (200, 4)]:
        batches = samples.until_the_end(source, rows=rows, hosts=hosts)
        assert samples.pairs(batches).total() == (limit or samples.pairs_of(documents).total())
        seen.append(
            [
                array[batch.loss_weights > 0].tolist()
                for array in zip(*batches, strict=True)
                for array, batch in zip(array, batches, strict=True)
            ]
        )
    flat = [list(itertools.chain(*arrays)) for arrays in seen]
    assert flat[1:] == flat[:-1]


@pytest.mark.parametrize("kind", ["ids.jsonl", "megatron", "litdata"])
def test_an_id_outside_the_vocabulary_is_refused_with_both_numbers(tmp_path, kind):
    keys, _ = samples.write(tmp_path / "data", kind, docs=[[1, 2, 3], [4, 300, 5]])
    with pytest.raises(Refusal, match=r"data/.* has the token id 300, but vocab_size=264"):
        samples.data(tmp_path, **keys)


@MODES
def test_a_host_that_reads_no_row_does_not_take_repeating_data_to_have_ended(tmp_path, mode):
    keys, _ = samples.write(tmp_path / "data", "jsonl")
    batches = samples.data(tmp_path, **keys, **mode).train.batches(HostShard(samples.ROWS, ()))
    assert not any(loaded.ended for loaded in itertools.islice(batches, 3))
