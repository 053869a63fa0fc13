"""A user's data set is read as a file is."""

import json

import grain
import numpy as np
import pytest

from MaxText.errors import Refusal
from tests.data import samples
from tests.data.samples import CACHED, MODES

DOCUMENTS = samples.documents()
TEXTS = [samples.as_text(ids) for ids in DOCUMENTS]


@pytest.mark.parametrize(
    ("kind", "dataset"),
    [
        ("jsonl", TEXTS),
        ("jsonl", grain.MapDataset.source(DOCUMENTS).map(samples.as_text)),
        ("jsonl", [{"text": text, "other": 1} for text in TEXTS]),
        ("jsonl", grain.MapDataset.source(["dropped", *TEXTS]).filter(lambda text: text != "dropped")),
        ("ids.jsonl", DOCUMENTS),
        ("ids.jsonl", tuple(np.array(ids, np.uint16) for ids in DOCUMENTS)),
    ],
    ids=["texts", "grain", "mappings", "filtered", "ids", "arrays"],
)
@pytest.mark.parametrize("mode", [CACHED, {"token_cache": False, "shuffle_buffer_size": 6}], ids=["cached", "streamed"])
def test_a_data_set_gives_the_batches_of_a_file_with_the_same_documents(tmp_path, kind, dataset, mode):
    keys, _ = samples.write(tmp_path / "data", kind)
    from_file = samples.until_the_end(samples.data(tmp_path, num_epoch=2, **keys, **mode).train)
    tokenizer = {"tokenizer_type": "bytes"} if kind == "jsonl" else {}
    source = samples.data(tmp_path, dataset, num_epoch=2, **tokenizer, **mode).train
    np.testing.assert_array_equal(samples.until_the_end(source, hosts=2), from_file)


@MODES
def test_a_data_set_resumes_from_every_step_and_is_read_once_per_epoch(tmp_path, monkeypatch, mode):
    monkeypatch.setattr("MaxText.data.corpus.corpus._MIN_BLOCK", 37)
    keys = {"dataset": grain.MapDataset.source(DOCUMENTS)} | mode
    samples.check_resumes(tmp_path, keys, seed=0, count=8)
    data = samples.data(tmp_path, num_epoch=1, eval_holdout_fraction=0.3, eval_interval=1, **keys)
    train, held_out = (samples.pairs(samples.until_the_end(source)) for source in (data.train, data.evaluation))
    assert held_out
    assert train + held_out == samples.pairs_of(DOCUMENTS)


@MODES
def test_an_item_may_carry_a_loss_mask(tmp_path, mode):
    dataset = [
        {"input_ids": np.array([5, 6, 7, 8]), "loss_mask": np.array([False, False, True, True])},
        {"input_ids": [1, 2]},
    ]
    source = samples.data(tmp_path, dataset, train_data_columns=["input_ids"], num_epoch=1, **mode).train
    assert samples.pairs(samples.until_the_end(source)) == samples.pairs_of([[6, 7, 8], [1, 2]])


def test_the_identity_follows_the_content_and_not_the_container(tmp_path):
    def identity(dataset):
        return samples.data(tmp_path, dataset).identity["dataset"]

    assert identity([[1, 2], [3, 4]]) == identity(np.array([[1, 2], [3, 4]], np.int16))
    changed = [[[1, 2], [3, 4]], [[3, 4], [1, 2]], [[1], [2, 3, 4]], [[1, 2], {"text": [3, 4], "loss_mask": [1, 0]}]]
    assert len(set(map(identity, changed))) == len(changed)


def test_a_change_between_the_samples_of_a_large_data_set_gets_a_new_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("MaxText.data.formats.dataset._HASHED_WHOLE", 10)
    monkeypatch.setattr("MaxText.data.formats.dataset._SAMPLES", 1)
    for last in ("old", "new"):
        assert samples.texts(tmp_path, dataset=["first", last], **CACHED) == ["first", last]


def test_preference_pairs_may_come_from_a_data_set(tmp_path):
    pairs = [{"chosen": f"{number}ab", "rejected": f"{number}c"} for number in range(6)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    keys = {"use_dpo": True, "train_data_columns": ["chosen", "rejected"], "tokenizer_type": "bytes", "num_epoch": 1}
    from_file = samples.data(tmp_path, grain_train_files=str(tmp_path / "a.jsonl"), **keys)
    given = samples.data(tmp_path, pairs, **keys)
    np.testing.assert_array_equal(samples.until_the_end(given.train), samples.until_the_end(from_file.train))
    assert samples.data(tmp_path, pairs[::-1], **keys).identity["dataset"] != given.identity["dataset"]


@pytest.mark.parametrize(
    ("dataset", "keys", "message"),
    [
        ("corpus.txt", {}, "dataset is a str.* grain_train_files"),
        (iter(TEXTS), {}, "dataset is a list_iterator"),
        (grain.MapDataset.source(TEXTS).repeat(), {}, "has no end"),
        ([], {}, "is empty"),
        (["a", [1, 2]], {}, r"dataset\[1\] holds 1, not text"),
        ([[1, 2], [1.5, 2]], {}, r"dataset\[1\] holds \[1.5, 2\], not token ids"),
        ([1, 2, 3], {}, r"dataset\[0\] holds 1, not token ids"),
        ([[1, 300]], {}, r"dataset\[0\] has the token id 300"),
        ([{"body": "a"}], {}, r"dataset\[0\] has no column text. Its columns: body"),
        (TEXTS, {"grain_train_files": "x"}, "grain_train_files and dataset both name"),
        (TEXTS, {"dataset_type": "synthetic"}, "dataset and dataset_type=synthetic both name"),
    ],
)
def test_what_is_no_data_set_is_refused(tmp_path, dataset, keys, message):
    with pytest.raises(Refusal, match=message):
        samples.data(tmp_path, dataset, tokenizer_type="bytes", **keys)
