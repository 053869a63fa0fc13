"""Every token is a target once per pass, whatever reads it."""

import collections
import itertools
import json
import re

import numpy as np
import pytest

from MaxText.data.order.permutation import shuffled
from MaxText.errors import Refusal
from tests.data import ledger

READERS = [*ledger.TEXT_FORMATS, *ledger.ID_FORMATS, pytest.param("hf", marks=pytest.mark.peer)]
CACHED, STREAMED = {"token_cache": True}, {"token_cache": False, "data_streams": 4, "shuffle_buffer_size": 12}
MODES = pytest.mark.parametrize("mode", [CACHED, STREAMED], ids=["cached", "streamed"])


@pytest.mark.parametrize("files", [1, 3, 7])
@pytest.mark.parametrize("kind", READERS)
def test_each_token_is_a_target_once_per_pass_on_any_hosts(tmp_path, kind, files):
    keys, documents = ledger.write(tmp_path / "data", kind, files)
    for mode in (CACHED, STREAMED):
        source = ledger.data(tmp_path, num_epoch=2, **keys, **mode).train
        alone, *shared = (ledger.until_the_end(source, hosts=hosts) for hosts in (1, 2, 4))
        assert ledger.pairs(alone) == ledger.pairs_of(documents, 2)
        for segment in ledger.segments(alone):
            assert any(ledger.as_text(segment) in ledger.as_text(ids) for ids in documents)
        for batches in shared:
            np.testing.assert_array_equal(batches, alone)


def test_a_large_file_is_read_in_shuffled_blocks_that_lose_no_line(tmp_path, monkeypatch):
    monkeypatch.setattr("MaxText.data.corpus.corpus._MIN_BLOCK", 37)
    for kind in ("jsonl", "ids.jsonl"):
        keys, documents = ledger.write(tmp_path / kind, kind)
        source = ledger.data(tmp_path, num_epoch=1, token_cache=False, shuffle_buffer_size=1, **keys).train
        batches = ledger.until_the_end(source)
        assert ledger.pairs(batches) == ledger.pairs_of(documents)
        assert list(ledger.pairs(batches)) != list(ledger.pairs_of(documents))


@MODES
def test_a_repeating_corpus_fills_every_row_and_tells_each_pass(tmp_path, mode, capsys):
    keys, documents = ledger.write(tmp_path / "data", "text", 3)
    (tmp_path / "data" / "empty.txt").touch()
    steps = ledger.take(ledger.data(tmp_path, **keys, **mode).train, 80)
    counts = ledger.pairs(batch for batch, _, _ in steps)
    assert counts.keys() == ledger.pairs_of(documents).keys()
    assert max(counts.values()) - min(counts.values()) <= (1 if mode is CACHED else 6)
    assert all(batch.loss_weights[:, 0].all() for batch, _, _ in steps)
    assert steps[-1][2]["data/tokens"] == counts.total()
    assert steps[-1][2]["data/passes"] == pytest.approx(counts.total() / len(counts), rel=0.1)
    told = re.findall(r"data: epoch (\d+) is read; the next one begins", capsys.readouterr().out)
    assert set(map(int, told)) == {int(metrics["data/passes"]) for _, _, metrics in steps} - {0}


@pytest.mark.parametrize("cache", [True, False])
def test_unmasked_documents_run_into_each_other(tmp_path, cache):
    keys, documents = ledger.write(tmp_path / "data", "jsonl")
    source = ledger.data(
        tmp_path, mask_across_documents=False, num_epoch=1, token_cache=cache, shuffle_buffer_size=3, **keys
    ).train
    batches = ledger.until_the_end(source)
    assert ledger.pairs(batches) == ledger.pairs_of([sum(documents, [])])
    assert max(batch.segment_ids.max() for batch in batches) == 1
    assert len(list(ledger.segments(batches))) == -(-(sum(map(len, documents)) - 1) // ledger.LENGTH)
    assert not source.packed


@MODES
@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("packing", [False, True])
def test_packing_and_truncation(tmp_path, mode, packing, truncated):
    keys, documents = ledger.write(tmp_path / "data", "jsonl", 3)
    source = ledger.data(tmp_path, packing=packing, use_truncation=truncated, num_epoch=1, **keys, **mode).train
    batches = ledger.until_the_end(source)
    assert ledger.pairs(batches) == ledger.pairs_of(
        [ids[: ledger.LENGTH + 1] if truncated else ids for ids in documents]
    )
    assert (max(batch.segment_ids.max() for batch in batches) > 1) == packing == source.packed


@pytest.mark.parametrize("cache", [True, False])
def test_the_seed_and_the_shuffling_keys_decide_the_order(tmp_path, cache):
    keys, documents = ledger.write(tmp_path / "data", "jsonl")

    def order(**changed):
        source = ledger.data(tmp_path, **{"num_epoch": 1, "token_cache": cache} | keys | changed).train
        return list(ledger.pairs(ledger.until_the_end(source)))

    assert (
        order(enable_data_shuffling=False) == list(ledger.pairs_of(documents)) != order() != order(data_shuffle_seed=1)
    )
    assert order() == order(grain_worker_count=0) == order(grain_worker_count=3)
    assert (order() == order(shuffle_buffer_size=4) and order() == order(data_streams=2)) == cache
    assert set(order(add_bos=False, add_eos=False)) == set(ledger.pairs_of([ids[1:-1] for ids in documents]))


def test_orders_are_permutations_that_no_release_may_change():
    for count in (1, 2, 5, 64, 1000):
        assert sorted(shuffled(index, count, 7) for index in range(count)) == list(range(count))
    firsts = collections.Counter(shuffled(0, 10, key * 0x9E3779B97F4A7C15 % 2**64) for key in range(5000))
    assert min(firsts.values()) > 420
    assert [shuffled(index, 1000, 7) for index in range(5)] == [961, 18, 968, 939, 506]


@MODES
@pytest.mark.parametrize("kind", ["jsonl", "ids.parquet", "megatron"])
def test_the_held_out_share_never_overlaps_training(tmp_path, kind, mode):
    docs = [[1 + n // 100, 20 + n % 100, 5] for n in range(400)]
    keys, documents = ledger.write(tmp_path / "data", kind, 3, docs * (1 if kind == "megatron" else 2))

    def sides(seed):
        data = ledger.data(
            tmp_path, eval_holdout_fraction=0.25, eval_interval=1, num_epoch=1, data_shuffle_seed=seed, **keys, **mode
        )
        return [ledger.pairs(ledger.until_the_end(source)) for source in (data.train, data.evaluation)]

    train, held = sides(0)
    names = {tuple(ids[:2]) for ids in docs}
    assert train + held == ledger.pairs_of(documents)
    assert not train.keys() & held.keys() & names
    assert 70 < len(held.keys() & names) < 130
    assert sides(1)[1] != held


def test_one_text_file_holds_out_its_end(tmp_path):
    (tmp_path / "book.txt").write_text("a" * 90 + "b" * 10)
    data = ledger.data(
        tmp_path,
        grain_train_files=str(tmp_path / "book.txt"),
        tokenizer_type="bytes",
        eval_holdout_fraction=0.1,
        eval_interval=1,
        num_epoch=1,
    )
    train, held = (ledger.pairs(ledger.until_the_end(source)) for source in (data.train, data.evaluation))
    assert (train.total(), train[97, 97], held.total(), held[98, 98]) == (91, 89, 11, 9)


@MODES
@pytest.mark.parametrize("limit", [0, 21])
def test_evaluation_has_the_same_rows_for_any_batch_size_and_hosts(tmp_path, mode, limit):
    keys, documents = ledger.write(tmp_path / "data", "jsonl", 3)
    (tmp_path / "data" / "empty.jsonl").touch()
    source = ledger.data(
        tmp_path, grain_eval_files=keys["grain_train_files"], eval_interval=1, max_eval_tokens=limit, **keys, **mode
    ).evaluation
    seen = []
    for rows, hosts in [(1, 1), (4, 4), (6, 2), (200, 4)]:
        batches = ledger.until_the_end(source, rows=rows, hosts=hosts)
        assert ledger.pairs(batches).total() == (limit or ledger.pairs_of(documents).total())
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
    keys, _ = ledger.write(tmp_path / "data", kind, docs=[[1, 2, 3], [4, 300, 5]])
    with pytest.raises(Refusal, match=r"data/.* has the token id 300, but vocab_size=264"):
        ledger.data(tmp_path, **keys)


def test_litdata_gives_the_librarys_blocks_and_the_tails_that_it_drops(tmp_path, reference_data):
    folder = reference_data / "data" / "litdata"
    keys = {"mask_across_documents": False, "enable_data_shuffling": False, "num_epoch": 1, "vocab_size": 2048}
    batches = ledger.until_the_end(ledger.data(tmp_path, grain_train_files=str(folder), **keys).train)
    tokens = np.concatenate([batches[0].inputs[0, :1], *(batch.targets[batch.loss_weights > 0] for batch in batches)])
    sizes = [chunk["dim"] for chunk in json.loads((folder / "index.json").read_text())["chunks"]]
    chunks = np.split(tokens, np.cumsum(sizes)[:-1])
    blocks = np.load(next(folder.parent.rglob("litdata_blocks_of_17.npy")))
    np.testing.assert_array_equal(np.concatenate([chunk[: len(chunk) // 17 * 17] for chunk in chunks]), blocks.ravel())
    assert len(tokens) == sum(sizes) > blocks.size
    for number, chunk in enumerate(chunks):
        assert (folder / f"chunk-0-{number}.bin").read_bytes().endswith(chunk.astype("<i4").tobytes())
