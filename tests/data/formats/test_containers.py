"""Arrow, MDS and WebDataset, beyond what every reader is tested for."""

import gzip
import io
import json

import numpy as np
import pytest

from MaxText.errors import Refusal
from tests.data import samples, writers

TEXTS = ["one", "naïve", "three\nlines\nhere", "four", "five"]
ENCODED = [text.encode() for text in TEXTS]
DOCS = [[5, 6, 7], [200, 0, 9, 1]]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def texts(folder, **keys):
    return samples.texts(folder.parent, **{"grain_train_files": str(folder)} | keys)


def pairs(folder, **keys):
    keys |= {"grain_train_files": str(folder), "tokenize_train_data": False, "num_epoch": 1}
    return samples.pairs(samples.until_the_end(samples.data(folder.parent, **keys).train))


@pytest.mark.parametrize("compression", ["gz", "zstd", "br", "snappy"])
def test_compressed_mds_is_read_once_though_an_unpacked_copy_lies_beside_it(folder, compression):
    writers.mds(folder, [ENCODED[:2]])
    writers.mds(folder, [ENCODED[:2], ENCODED[2:]], compression=compression)
    assert texts(folder) == TEXTS
    (folder / f"shard.00000.mds.{compression}").unlink()
    assert texts(folder, grain_file_type="mds") == TEXTS
    assert texts(folder, grain_train_files=f"{folder}/shard.00001.*") == TEXTS[2:]
    (folder / "shard.00000.mds").unlink()
    with pytest.raises(Refusal, match="shard.00000.mds.* is in .*index.json, but is missing"):
        texts(folder)


def test_mds_folders_with_and_without_a_merged_index(folder):
    entries = []
    for name, cells in {"0": ENCODED[:2], "1": ENCODED[2:]}.items():
        writers.mds(folder / name, [cells])
        (entry,) = json.loads((folder / name / "index.json").read_text())["shards"]
        entries.append(entry | {"raw_data": entry["raw_data"] | {"basename": f"{name}/shard.00000.mds"}})
    assert texts(folder) == TEXTS
    (folder / "index.json").write_text(json.dumps({"shards": entries}))
    assert texts(folder) == TEXTS
    (folder / "0" / "index.json").unlink()
    assert texts(folder) == TEXTS


@pytest.mark.parametrize(
    ("encoding", "encode", "keys"),
    [
        ("ndarray", lambda ids: bytes([33]) + writers.mds_array(ids), {}),
        ("json", lambda ids: json.dumps(ids).encode(), {}),
        ("bytes", lambda ids: writers.flat([ids], "<i8"), {}),
        ("bytes", lambda ids: writers.flat([ids], "<u2"), {"token_file_dtype": "uint16"}),
        ("bytes", lambda ids: writers.flat([ids], "<u2"), {}),
        ("bytes", lambda ids: writers.flat([ids], "<i4"), {}),
    ],
)
def test_mds_columns_of_ids(folder, encoding, encode, keys):
    writers.mds(folder, [list(map(encode, DOCS))], encoding)
    assert pairs(folder, **keys) == samples.pairs_of(DOCS)
    with pytest.raises(Refusal, match="For token ids, set tokenize_train_data"):
        texts(folder)


def test_mds_refuses_pickles_and_ids_of_another_width(folder):
    writers.mds(folder, [ENCODED], "pkl")
    with pytest.raises(Refusal, match="has the column text as pkl"):
        texts(folder)
    writers.mds(folder, [[writers.flat([[1, 2, 3, 4]], "<i4")]], "bytes")
    with pytest.raises(Refusal, match="No vocabulary is that large.* token_file_dtype"):
        pairs(folder, token_file_dtype="int64")


@pytest.mark.parametrize(
    "members_of",
    [
        lambda text: {"json": json.dumps({"text": text}).encode(), "jpg": b"\xff\xd8"},
        lambda text: {"json": b'{"url": "none"}', "TXT": text.encode()},
        lambda text: {"txt.gz": gzip.compress(text.encode())},
    ],
)
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "nameless"])
def test_webdataset_members(folder, members_of, name):
    members = [
        (f"v1.0/{key}.{kind}", body) for key, text in enumerate(TEXTS) for kind, body in members_of(text).items()
    ]
    writers.tar(folder / name, [("__meta__/about.txt", b"about"), *members])
    assert texts(folder) == TEXTS


def test_webdataset_ids_and_joined_archives(folder):
    def saved(ids):
        np.save(stream := io.BytesIO(), ids)
        return stream.getvalue()

    for kind, encode in {"npy": saved, "json": lambda ids: json.dumps(ids).encode()}.items():
        writers.tar(folder / "a.tar", [(f"{key}.{kind}", encode(ids)) for key, ids in enumerate(DOCS)])
        (folder / "a.tar").write_bytes((folder / "a.tar").read_bytes() * 2)
        assert pairs(folder, train_data_columns=[kind]) == samples.pairs_of(DOCS, 2)


@pytest.mark.parametrize("damage", [lambda old: old[:2048], lambda old: old[:2048] + b"?" + old[2049:]])
def test_a_tar_file_that_is_cut_or_damaged_at_a_header_is_refused(folder, damage):
    writers.tar(folder / "a.tar", [(f"{key}.txt", text) for key, text in enumerate(ENCODED)])
    (folder / "a.tar").write_bytes(damage((folder / "a.tar").read_bytes()))
    with pytest.raises(Refusal, match="a.tar is damaged"):
        texts(folder, token_cache=True)


def test_an_archive_of_other_files_is_to_be_unpacked(folder):
    writers.tar(folder / "a.tgz", [("corpus/a.jsonl", b'{"text": "a"}')])
    with pytest.raises(Refusal, match="Its columns: jsonl.\n.* unpack the archive"):
        texts(folder)


def test_an_arrow_stream_that_is_cut_between_batches_is_refused(folder):
    writers.arrow(folder / "a.arrow", {"text": TEXTS})
    (folder / "a.arrow").write_bytes((folder / "a.arrow").read_bytes()[:-8])
    with pytest.raises(Refusal, match="a.arrow is damaged"):
        texts(folder)


def test_attention_mask_and_labels_count_in_arrow(folder):
    row = {"text": [5, 6, 7, 1, 0, 0], "attention_mask": [1, 1, 1, 1, 0, 0], "labels": [-100, -100, 7, 1, -100, -100]}
    writers.arrow(folder / "a.feather", {name: [cell] for name, cell in row.items()}, footer=True)
    assert pairs(folder) == samples.pairs_of([[6, 7, 1]])


@pytest.mark.peer
def test_a_folder_that_datasets_saved_and_then_mapped(folder, capsys):
    import datasets

    splits = {"train": TEXTS, "held_out": ["held"]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": own}) for name, own in splits.items()})
    saved.save_to_disk(folder, num_shards={"train": 2, "held_out": 1})
    datasets.load_from_disk(folder)["train"].map(lambda row: {"text": row["text"].upper()})
    assert list(folder.glob("train/cache-*.arrow"))
    assert texts(folder) == TEXTS
    assert "leaves out held_out/data-00000-of-00001.arrow" in capsys.readouterr().out
    assert texts(folder, train_split="held_out") == ["held"]
    (folder / "train" / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(Refusal, match="data-00001-of-00002.arrow is in .*state.json, but is missing"):
        texts(folder)
