"""Folders that other projects' writers made give the documents that went into them, through `inspect_data`."""

import json

import numpy as np
import pytest

from MaxText import cli
from tests import kit
from tests.data import samples

IDS = ["datatrove-ds", "dolma-npy", "llmc", "megatron-core", "nanogpt"]
TEXTS = ["datasets-disk", "jsonl-xz-bz2", "mds", "tfds-parquet", "tfds-tfrecord", "webdataset", "zstd-pushshift-name"]


def answer_and_keys(reference_data, name):
    folder = reference_data / "data" / "formats" / name
    answer = json.loads((folder / "answer.json").read_text())
    documents = answer.get("ids") or [[samples.BOS, *text.encode(), samples.EOS] for text in answer["texts"]]
    return documents, {"grain_train_files": str(folder / "data"), "tokenizer_type": "bytes", "vocab_size": 50304}


@pytest.mark.parametrize("name", IDS + TEXTS)
def test_inspect_data_writes_each_document_once(tmp_path, reference_data, name):
    documents, keys = answer_and_keys(reference_data, name)
    keys |= {"num_epoch": 1, "packing": False, "max_target_length": 256, "batches_file": tmp_path / "rows.jsonl"}
    with kit.on_devices(1):
        assert cli.main(["inspect_data", *kit.arguments(kit.run_keys(tmp_path, **keys))]) == 0
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    written = [[row["inputs"][0], *row["targets"][: sum(row["segment_ids"])]] for row in rows if row["segment_ids"][0]]
    assert sorted(written) == sorted(documents)


@pytest.mark.parametrize("name", IDS + TEXTS)
def test_an_epoch_is_whole_across_a_resume_on_other_hosts(tmp_path, reference_data, name):
    documents, keys = answer_and_keys(reference_data, name)
    for mode in (samples.CACHED, samples.STREAMED):
        straight = samples.until_the_end(samples.data(tmp_path, num_epoch=1, **keys, **mode).train)
        assert samples.pairs(straight) == samples.pairs_of(documents)
        states = samples.take(samples.data(tmp_path, num_epoch=1, **keys, **mode).train, 3, hosts=2)[-1][1]
        resumed = samples.data(tmp_path, num_epoch=1, **keys, **mode).train
        np.testing.assert_array_equal(samples.until_the_end(resumed, hosts=4, states=states), straight[3:])
