"""A document's loss mask reaches the batch through the cache, mixing and packing."""

import collections
import itertools
import json

import numpy as np
import pyarrow.parquet
import pytest

from MaxText.errors import Refusal
from tests.data import samples
from tests.data.samples import CACHED, MODES

IDS = {"tokenize_train_data": False, "num_epoch": 1}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def has_loss(token):
    return token % 3 != 0


def labelled(documents):
    return [{"text": ids, "labels": [token if has_loss(token) else -100 for token in ids]} for ids in documents]


def only_row(folder, row, **keys):
    """The inputs, targets and loss weights that one record gives, without padding."""
    files = write(folder / "a.jsonl", [row])
    (batch,) = samples.until_the_end(samples.data(folder, grain_train_files=files, **IDS, **keys).train)
    return [array[batch.segment_ids > 0].tolist() for array in (batch.inputs, batch.targets, batch.loss_weights)]


@MODES
@pytest.mark.parametrize(
    ("row", "weights"),
    [
        ({"text": [5, 6, 7, 1, 0, 0], "attention_mask": [1, 1, 1, 1, 0, 0]}, [1, 1, 1]),
        ({"text": [0, 0, 5, 6, 7, 1], "attention_mask": [False, False, True, True, True, True]}, [1, 1, 1]),
        ({"text": [5, 6, 7, 1], "labels": [-100, -100, 7, 1]}, [0, 1, 1]),
        ({"text": [5, 6, 7, 1], "labels": [-100, 7, 1, -100]}, [0, 1, 1]),  # Shifted already.
        ({"text": [5, 6, 7, 1], "loss_mask": [1.0, 1.0, 0.0, 1.0], "labels": [5, 6, 7, -100]}, [1, 0, 0]),
        ({"text": [0, 5, 6, 7, 1], "attention_mask": [0, 1, 1, 1, 1], "labels": [-100, 5, 6, -100, 1]}, [1, 0, 1]),
        ({"text": [5, 6, 7, 1], "labels": 3, "attention_mask": None}, [1, 1, 1]),  # A class is no mask.
        ({"text": [5, 6, 7, 1], "labels": [-100] * 4}, [0, 0, 0]),  # Such a batch is not the end of the data.
    ],
    ids=str,
)
def test_padding_is_left_out_and_ignored_labels_have_no_loss(tmp_path, mode, row, weights):
    assert only_row(tmp_path, row, **mode) == [[5, 6, 7], [6, 7, 1], weights]


def test_a_packed_row_splits_its_masks_with_its_tokens(tmp_path):
    row = {"text": [1, 2, 3, 4, 5, 0], "cu_seqlens": [0, 2, 6], "attention_mask": [1] * 5 + [0]}
    assert only_row(tmp_path, row | {"loss_mask": [0, 1, 1, 0, 1, 0]}) == [[1, 3, 4], [2, 4, 5], [1, 0, 1]]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"attention_mask": [1, 1]}, r"line 1 has attention_mask=\[1, 1\], which should be .* its 3 tokens"),
        ({"loss_mask": [1, 0.5, 1]}, "line 1 has loss_mask=.* a 0 or a 1"),
        ({"labels": [-100, 9, 9]}, "line 1 has labels=.* should repeat its 3 tokens"),
        ({"labels": [-100, 6]}, "line 1 has labels="),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(tmp_path, columns, message):
    with pytest.raises(Refusal, match=message):
        only_row(tmp_path, {"text": [5, 6, 7]} | columns)


@MODES
@pytest.mark.parametrize(
    "options", [{}, {"mask_across_documents": False}, {"packing": False}, {"use_truncation": True}], ids=str
)
def test_a_mask_changes_the_weights_of_a_mixture_and_nothing_else(tmp_path, mode, options):
    masked = samples.documents()
    plain = samples.documents([9] * 6, first=150)

    def batches(name, rows):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / f"{name}.parquet")
        other = write(tmp_path / "plain.jsonl", [{"text": ids} for ids in plain])
        mixture = [{"name": "a", "files": str(tmp_path / f"{name}.parquet")}, {"name": "b", "files": other}]
        keys = IDS | mode | options | {"data_mixture": mixture} | ({} if mode is CACHED else {"data_streams": 1})
        return samples.until_the_end(samples.data(tmp_path, **keys).train, hosts=2)

    with_mask = batches("with", labelled(masked))
    without = batches("without", [{"text": ids} for ids in masked])
    for batch, reference in zip(with_mask, without, strict=True):
        np.testing.assert_array_equal(batch[:4], reference[:4])
        expected = reference.loss_weights * (has_loss(batch.targets) | (batch.targets >= 150))
        np.testing.assert_array_equal(batch.loss_weights, expected)


@MODES
def test_masked_data_resumes_from_every_step(tmp_path, mode):
    files = write(tmp_path / "a.jsonl", labelled(samples.documents()))
    samples.check_resumes(tmp_path, {"grain_train_files": files, "tokenize_train_data": False} | mode, 0, count=7)


def test_a_cache_gets_a_mask_when_its_first_masked_document_comes(tmp_path, monkeypatch):
    monkeypatch.setattr("MaxText.data.corpus.cache._COMMIT_TOKENS", 10)
    documents = samples.documents()
    files = write(tmp_path / "a.jsonl", [{"text": ids} for ids in documents[:5]] + labelled(documents[5:]))
    source = samples.data(tmp_path, grain_train_files=files, **IDS, **CACHED).train
    expected = [token <= documents[4][-1] or has_loss(token) for token in itertools.chain(*documents)]
    (cache,) = tmp_path.glob("runs/token_cache/v*")
    assert np.fromfile(cache / "loss_mask.bin", bool).tolist() == expected
    assert json.loads((cache / "ledger.json").read_text())["format"] == 2
    kept = {token for token, flag in zip(itertools.chain(*documents), expected, strict=True) if flag}
    pairs = collections.Counter(pair for pair in samples.pairs_of(documents) if pair[1] in kept)
    assert samples.pairs(samples.until_the_end(source)) == pairs


def test_what_was_saved_before_masks_were_read_is_not_taken_for_masked(tmp_path, capsys):
    files = write(tmp_path / "a.jsonl", labelled(samples.documents()))
    source = samples.data(tmp_path, grain_train_files=files, **IDS, **CACHED).train
    assert [path.name[:3] for path in tmp_path.glob("runs/token_cache/v*")] == ["v2-"]
    first, second = samples.take(source, 2)
    samples.take(source, 1, states=first[1])
    assert not capsys.readouterr().err
    earlier = {"format": 1, "rows": samples.ROWS, "passes": 1, "before": []}
    np.testing.assert_array_equal(samples.take(source, 1, states=[earlier])[0][0], second[0])
    assert "began before attention_mask and labels were read" in capsys.readouterr().err
