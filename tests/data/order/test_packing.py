import numpy as np
import pytest

from MaxText.data.batch import Batch
from MaxText.data.formats.records import TokenShard
from MaxText.data.order.packing import PackedSequences, Packing
from MaxText.training.job import rows_are_packed
from tests.data import samples
from tests.data.samples import MODES


@pytest.mark.parametrize(
    ("rules", "inputs", "targets"),
    [
        ({}, "ABde fg..", "BCef gh.."),
        ({"separate": False}, "ABCd efg.", "BCde fgh."),
        ({"packing": False}, "AB.. defg", "BC.. efgh"),
    ],
)
def test_the_example_in_the_packers_docstring(rules, inputs, targets):
    shard = TokenShard(np.frombuffer(b"ABCdefgh", np.uint8), np.array([0, 3, 8]))
    sequences = PackedSequences([shard], Packing(4, **rules))
    batch = Batch.padding(len(sequences), 4)
    for number in range(len(sequences)):
        sequences.write(number, batch, number)
    shown = [" ".join(map(samples.as_text, array)).replace("\0", ".") for array in (batch.inputs, batch.targets)]
    assert shown == [inputs, targets]


@pytest.mark.parametrize("cache", [True, False])
def test_unmasked_documents_run_into_each_other(tmp_path, cache):
    keys, documents = samples.write(tmp_path / "data", "jsonl")
    source = samples.data(
        tmp_path, mask_across_documents=False, num_epoch=1, token_cache=cache, shuffle_buffer_size=3, **keys
    ).train
    batches = samples.until_the_end(source)
    assert samples.pairs(batches) == samples.pairs_of([sum(documents, [])])
    assert max(batch.segment_ids.max() for batch in batches) == 1
    assert len(list(samples.segments(batches))) == -(-(sum(map(len, documents)) - 1) // samples.LENGTH)
    assert not rows_are_packed(samples.config(tmp_path, mask_across_documents=False, **keys))


@MODES
@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("packing", [False, True])
def test_packing_and_truncation(tmp_path, mode, packing, truncated):
    keys, documents = samples.write(tmp_path / "data", "jsonl", 3)
    source = samples.data(tmp_path, packing=packing, use_truncation=truncated, num_epoch=1, **keys, **mode).train
    batches = samples.until_the_end(source)
    assert samples.pairs(batches) == samples.pairs_of(
        [ids[: samples.LENGTH + 1] if truncated else ids for ids in documents]
    )
    assert (
        (max(batch.segment_ids.max() for batch in batches) > 1)
        == packing
        == rows_are_packed(samples.config(tmp_path, packing=packing, **keys))
    )
