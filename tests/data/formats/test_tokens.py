"""Flat token files: where the width and the documents come from, and what is said about it."""

import numpy as np
import pytest

from MaxText.errors import Refusal
from tests.data import samples, writers

EOT = 50256
DOCS = [[5, 6, 7, EOT], [300, 0, 9, 40000, EOT], [11, 12, EOT]]
LED = [[EOT, *ids[:-1]] for ids in DOCS]
IDS = sum(DOCS, [])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def opened(folder, **keys):
    usual = {"grain_train_files": str(folder), "vocab_size": 50304, "num_epoch": 1, "enable_data_shuffling": False}
    return samples.data(folder.parent, **usual | {"max_target_length": 32, "packing": False} | keys)


def documents(folder, **keys):
    return list(samples.segments(samples.until_the_end(opened(folder, **keys).train)))


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
@pytest.mark.parametrize("name", ["train.bin", "part-0.npy", "0.ds"])
@pytest.mark.parametrize("vocab_size", [50304, 128256])
def test_without_a_header_the_type_and_the_separator_are_assumed_aloud(folder, capsys, name, dtype, vocab_size):
    (folder / name).write_bytes(writers.flat(DOCS, dtype))
    assert documents(folder, vocab_size=vocab_size) == DOCS
    said = capsys.readouterr().out
    assert f"assumed {dtype} ids, as no header tells their type. token_file_dtype" in said
    assert "each document ends with id 50256, the end of text of GPT-2. token_file_separator" in said


def test_the_keys_settle_the_type_and_the_separator(folder, capsys):
    (folder / "ids.raw").write_bytes(bytes([3, 4, 0, 5, 6, 0, 7, 8]))
    keys = {"grain_file_type": "tokens", "token_file_dtype": "uint8"}
    assert documents(folder, token_file_separator=0, **keys) == [[3, 4, 0], [5, 6, 0], [7, 8]]
    assert documents(folder, token_file_separator=3, **keys) == [[3, 4, 0, 5, 6, 0, 7, 8]]
    assert "each document begins with id 3" in capsys.readouterr().out
    assert documents(folder, **keys) == [[3, 4, 0, 5, 6, 0, 7, 8]]
    assert "assumed that each file is one document" in capsys.readouterr().out
    identities = [opened(folder, token_file_separator=each, **keys).identity for each in (0, -1, "auto")]
    assert identities[0] != identities[1] == identities[2]


@pytest.mark.parametrize(("dtype", "first"), [("<u2", EOT), ("<u4", 128000)])
def test_both_headers_of_llmc_and_a_shard_that_begins_in_a_document(folder, dtype, first):
    writers.llmc(folder / "fineweb_train_000001.bin", [1, 2, first, 3, 4, first, 5], dtype)
    writers.llmc(folder / "fineweb_train_000002.bin", [6, 7, first, 8], dtype)
    expected = [[1, 2], [first, 3, 4], [first, 5], [6, 7], [first, 8]]
    assert documents(folder, vocab_size=128256) == documents(folder, vocab_size=128256, token_file_separator=first)
    assert documents(folder, vocab_size=128256) == expected


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i4", "<u8"])
def test_numpy_files_of_one_and_two_dimensions(folder, dtype):
    np.save(folder / "a.npy", np.array(sum(LED, []), dtype))
    assert documents(folder) == LED
    np.save(folder / "a.npy", np.array(IDS, dtype).reshape(2, 6))
    assert documents(folder) == [IDS[:6], IDS[6:]]
    assert documents(folder, token_file_separator=EOT) == [IDS[:4], IDS[4:6], IDS[6:9], IDS[9:]]


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
@pytest.mark.parametrize(("write", "name"), [(writers.dolma, "a.npy"), (writers.datatrove, "a.ds")])
def test_a_side_file_beats_the_keys_and_is_found_beside_a_glob(folder, capsys, write, name, dtype):
    docs = [[1, 0, EOT, 0], [2, 0]]
    write(folder / name, docs, dtype)
    assert documents(folder) == documents(folder, grain_train_files=str(folder / name)) == docs
    assert "assumed" not in capsys.readouterr().out
    assert documents(folder, token_file_dtype="uint8", token_file_separator=EOT) == docs
    assert capsys.readouterr().out.count("has no effect on grain_train_files") == 2


def test_bounds_are_found_across_blocks_once_and_again_after_a_change(folder, monkeypatch):
    monkeypatch.setattr("MaxText.data.formats.token_layout._IDS_PER_READ", 4)
    for docs in (DOCS, LED):
        (folder / "a.bin").write_bytes(writers.flat(docs))
        assert documents(folder) == docs
    kept = {path: path.stat().st_mtime_ns for path in folder.parent.glob("runs/token_cache/bounds/*")}
    assert documents(folder) == LED
    assert {path: path.stat().st_mtime_ns for path in folder.parent.glob("runs/token_cache/bounds/v1-*")} == kept


@pytest.mark.parametrize("cached", [True, False])
def test_loss_masks_of_datatrove_and_olmo_count_also_in_a_mixture(folder, cached):
    mask = bytes([1, 0, 1, 1, 0, 0, 0, 1, 1, 1, 1, 0])
    writers.datatrove(folder / "a.ds", DOCS)
    (folder / "a.ds.loss").write_bytes(mask)
    (folder / "token_ids_part_0000.npy").write_bytes(writers.flat(DOCS, "<u4"))
    (folder / "labels_mask_part_0000.npy").write_bytes(mask)
    (folder.parent / "b.jsonl").write_text('{"text": [1, 2]}')
    sources = [{"name": "a", "files": folder}, {"name": "b", "files": folder.parent / "b.jsonl"}]
    keys = {"grain_train_files": "", "data_mixture": sources, "tokenize_train_data": False, "token_cache": cached}
    trained = samples.pairs(samples.until_the_end(opened(folder, **keys).train))
    assert trained == samples.pairs_of([[6, 7, EOT], [9, 40000, EOT], [11, 12]], 2) + samples.pairs_of([[1, 2]])


@pytest.mark.parametrize("cached", [True, False])
def test_a_file_of_one_document_gives_its_end_to_a_holdout(folder, cached):
    (folder / "a.bin").write_bytes(writers.flat([range(100, 120)]))
    (folder.parent / "b.txt").write_text("abcd")
    sources = [{"name": "a", "files": folder}, {"name": "b", "files": folder.parent / "b.txt"}]
    keys = {"grain_train_files": "", "data_mixture": sources, "tokenizer_type": "bytes", "token_cache": cached}
    data = opened(folder, eval_holdout_fraction=0.25, eval_interval=1, **keys)
    assert list(range(100, 115)) in samples.segments(samples.until_the_end(data.train))
    assert list(range(115, 120)) in samples.segments(samples.until_the_end(data.evaluation))


def test_a_folder_as_nanogpt_leaves_it(folder, capsys):
    (folder / "train.bin").write_bytes(writers.flat(DOCS))
    (folder / "val.bin").write_bytes(writers.flat([[1, 2, EOT]]))
    for name in ("input.txt", "prepare.py", "meta.pkl", "readme.md"):
        (folder / name).write_text("other")
    data = opened(folder, grain_eval_files=str(folder), eval_interval=1)
    assert list(samples.segments(samples.until_the_end(data.train))) == DOCS
    assert list(samples.segments(samples.until_the_end(data.evaluation))) == [[1, 2, EOT]]
    assert "input.txt, meta.pkl, prepare.py, readme.md" in capsys.readouterr().out


def test_a_type_that_would_put_zeros_between_the_ids_is_refused(folder):
    (folder / "a.bin").write_bytes(writers.flat([[1, 2]], "<u4"))
    with pytest.raises(Refusal, match="holds uint32 ids, so token_file_dtype=uint16 would put zeros"):
        documents(folder, token_file_dtype="uint16")
    (folder / "a.bin").write_bytes(writers.flat([[1, 2, 3, 1]], "<u2"))
    assert documents(folder, token_file_dtype="uint16", vocab_size=4) == [[1, 2, 3, 1]]


@pytest.mark.parametrize("docs", [[[5, 6, 2], [4000, 7, 8, 2]], [[5, 6], [1, 4000, 7], [1, 8]]], ids=["eos", "bos"])
def test_the_documents_of_a_flat_file_are_found_by_the_runs_own_tokenizer(folder, docs):
    (folder / "a.bin").write_bytes(writers.flat(docs))
    assert documents(folder, tokenizer_path="assets/tokenizer.demo") == docs


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.bin": b"\1\2\3"}, "3 bytes, which is no whole number of uint16 ids"),
        ({"a.bin": b""}, "no two tokens"),
        ({"a.bin": writers.flat([[7, 100257]], "<u4")}, "Read as uint32, it has the token id 100257, but vocab_size"),
        ({"a.bin": writers.flat(DOCS), "b.bin": writers.flat(DOCS, "<u4")}, "look unlike.* Set token_file_dtype"),
        ({"a_text_document.bin": writers.flat(DOCS)}, "idx is missing.* grain_file_type=tokens"),
        ({"a.bin.zst": b"\1\2"}, "is compressed.* Decompress it"),
        ({"a.bin": writers.flat([[20240520, 1, 9]], "<i4").ljust(1030, b"\0")}, "its header describes 1,042"),
        ({"a.bin": writers.flat([[20240520, 3, 0]], "<i4")}, "version 3 is not known"),
        ({"a.ds": writers.flat(DOCS), "a.ds.index": writers.flat([[4, 11]], "<u8")}, "index does not describe"),
        ({"a.ds": writers.flat(DOCS), "a.ds.index": writers.flat([[9, 4, 12]], "<u8")}, "index is damaged"),
        ({"a.npy": writers.flat(DOCS), "a.csv.gz": b"id,text\n"}, "is not Dolma's list of documents"),
        ({"a.bin": writers.flat(DOCS), "b.jsonl": b"{}"}, "both token files, such as a.bin, and .*b.jsonl"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_refusals(folder, files, message):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    with pytest.raises(Refusal, match=message):
        documents(folder)


def test_an_array_that_is_not_ids_is_refused(folder):
    for array, message in [(np.ones(4), "holds float64"), (np.ones((2, 3), int, order="F"), "stored by columns")]:
        np.save(folder / "a.npy", array)
        with pytest.raises(Refusal, match=message):
            documents(folder)
