"""Which files of a folder are read, and as what."""

import gzip
import json
import lzma
import shutil

import pytest
import zstandard

from MaxText.errors import Refusal
from tests import kit
from tests.data import samples, writers

LINES = b'{"text": "one"}\n{"text": "two"}\n'


def line(text):
    return json.dumps({"text": text}) + "\n"


def write(folder, files):
    for name, content in files.items():
        (path := folder / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder / "data")


def read(folder, files, **keys):
    return samples.texts(folder, **{"grain_train_files": write(folder, files)} | keys)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl-00000-of-00002", LINES),
        ("a.json.gz-00000-of-00002", gzip.compress(LINES)),
        ("RC_2020-01.zst", zstandard.compress(LINES)),
        ("part-00000", LINES),
        ("part-00000", lzma.compress(LINES)),
        ("a.txt", b"\xef\xbb\xbf\n" + LINES),
        ("a.csv", LINES),
        ("a.bin", LINES),
        ("dump", b'[\n  {"text": "one"},\n  {"text": "two"}\n]'),
        ("a.tsv-00000-of-00001", b"id\ttext\n1\tone\n2\ttwo\n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_records_are_read_as_such_under_any_name(tmp_path, name, content):
    assert read(tmp_path, {name: content}) == ["one", "two"]


def test_json_under_another_name_is_text_where_the_key_or_its_content_says_so(tmp_path, capsys):
    assert read(tmp_path, {"a.txt": LINES}, grain_file_type="text") == [LINES.decode()]
    keys = {"grain_train_files": str(tmp_path / "data"), "tokenizer_type": "bytes"}
    assert samples.data(tmp_path, **keys).identity != samples.data(tmp_path, grain_file_type="text", **keys).identity
    with pytest.raises(Refusal, match="no column body.*\nSet train_data_columns; grain_file_type=text would"):
        read(tmp_path, {}, train_data_columns=["body"])
    assert read(tmp_path, {"a.txt": '{"a": 1} is an object.'}) == ['{"a": 1} is an object.']
    assert "though they begin like JSON: a.txt. grain_file_type" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_backups_scripts_and_metadata_are_named_and_left_out(tmp_path, capsys, name):
    data = line("one") if name == "a.jsonl" else "one"
    files = {name: data, f"{name}.bak": data, f"{name}~": data, "get.sh": "curl", "stats.json": '{"rows": 1}'}
    assert read(tmp_path, files) == ["one"]
    assert f"{name}.bak, {name}~, get.sh, stats.json. To read one, list it" in capsys.readouterr().out
    assert read(tmp_path, {}, grain_train_files=f"{tmp_path}/data,{tmp_path}/data/get.sh") == ["one", "curl"]


def test_scripts_are_the_data_of_a_folder_of_code(tmp_path, capsys):
    names = ["README.md", "a.py", "b.sh", "requirements.txt", "test_a.py"]
    assert read(tmp_path, {name: name for name in names}) == names
    assert not capsys.readouterr().err


def test_a_text_among_records_is_read_with_a_warning(tmp_path, capsys):
    assert read(tmp_path, {"a.jsonl": line("one"), "notes.txt": "two"}) == ["one", "two"]
    assert "among files of other formats: notes.txt. If they are no data, narrow" in capsys.readouterr().err


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "valid.jsonl", "test.jsonl"],
        ["train/0.jsonl", "val/train-0.jsonl", "test/0.jsonl"],
        ["en/c4-train.00000-of-01024.json", "en/c4-validation.00000-of-00008.json", "en/c4-test.json"],
        ["test_corpus_train1.jsonl", "test_corpus_dev1.jsonl", "test_corpus_test1.jsonl"],
    ],
)
def test_a_folder_with_splits_trains_on_its_training_split_alone(tmp_path, capsys, names):
    files = dict(zip(names, map(line, "abc"), strict=True))
    assert read(tmp_path, files) == ["a"]
    assert "has the splits test, train, validation. train_split=train leaves out" in capsys.readouterr().out
    assert read(tmp_path, {}, grain_train_files=f"{tmp_path}/data/**/*.json*") == ["a"]
    assert sorted(read(tmp_path, {}, train_split="all")) == ["a", "b", "c"]
    assert sorted(read(tmp_path, {}, train_split="train+val")) == ["a", "b"]
    keys = dict.fromkeys(["grain_train_files", "grain_eval_files"], str(tmp_path / "data"))
    for split, text in {"validation": "b", "test": "c"}.items():
        evaluated = samples.evaluated(tmp_path, tokenizer_type="bytes", eval_split=split, **keys)
        assert evaluated == samples.pairs_of([[samples.BOS, ord(text), samples.EOS]])
    assert not capsys.readouterr().err
    with pytest.raises(Refusal, match="has no split extra. Its splits: test, train, validation.\nSet train_split"):
        read(tmp_path, {}, train_split="extra")
    with pytest.raises(Refusal, match="is a slice, which only dataset_path takes"):
        read(tmp_path, {}, train_split="train[:5%]")


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("shard_0.jsonl", "val.jsonl"),
        ("a.jsonl", "a_val.jsonl"),
        ("en.00.json", "c4-validation.00000-of-00008.json"),
        ("0.jsonl", "dev_set/0.jsonl"),
        ("wiki.jsonl", "held-out-1.jsonl"),
        ("wiki_0.txt", "wiki.valid.txt"),
        ("book.txt", "Val.txt"),
    ],
)
def test_held_out_files_are_left_to_evaluation_though_none_is_named_for_training(tmp_path, trained, held_out):
    content = str if trained.endswith(".txt") else line
    assert read(tmp_path, {trained: content("a"), held_out: content("b")}) == ["a"]
    assert sorted(read(tmp_path, {}, train_split="all")) == ["a", "b"]
    keys = dict.fromkeys(["grain_train_files", "grain_eval_files"], str(tmp_path / "data"))
    evaluated = samples.evaluated(tmp_path, tokenizer_type="bytes", **keys)
    assert evaluated == samples.pairs_of([[samples.BOS, ord("b"), samples.EOS]])


def test_a_name_that_may_mean_held_out_data_is_asked_about_and_a_title_is_not(tmp_path):
    files = {"a.jsonl": line("a"), "dev_blog.jsonl": line("b")}
    with pytest.raises(Refusal, match="may not mean held-out data: dev_blog.jsonl.\nSet train_split=train"):
        read(tmp_path, files)
    assert read(tmp_path, {}, train_split="train") == ["a"]
    assert read(tmp_path / "books", {"emma.txt": "a", "the_acid_test.txt": "b"}) == ["a", "b"]


def test_a_file_that_is_named_for_evaluation_is_not_trained_on_too(tmp_path):
    files = {"a.jsonl": line("a"), "b.jsonl": line("b")}
    with pytest.raises(Refusal, match="grain_eval_files names b.jsonl, which grain_train_files would train on too"):
        read(tmp_path, files, grain_eval_files=str(tmp_path / "data" / "b.jsonl"), eval_interval=1)


def test_an_array_of_records_under_the_name_of_a_text_is_not_trained_on_as_text(tmp_path):
    with pytest.raises(Refusal, match="has no column text. Its columns: body"):
        read(tmp_path, {"a.txt": '[{"body": "one"}, {"body": "two"}]'})


def test_splits_of_containers(tmp_path):
    for split in ("train", "val"):
        writers.mds(tmp_path / "data" / split, [[split.encode()]])
    assert read(tmp_path, {}) == ["train"]


def test_a_tfds_folder_as_files_gives_its_training_split(tmp_path):
    root = str(kit.ROOT / "tests/data/golden/inputs/tfds_tfrecord")
    by_name = samples.texts(tmp_path, dataset_path=root, dataset_name="web/en")
    assert samples.texts(tmp_path, grain_train_files=root) == by_name
    assert len(samples.texts(tmp_path, grain_train_files=root, train_split="all")) > len(by_name)


def test_a_tfds_folder_as_files_gives_its_newest_version_in_one_format(tmp_path):
    inputs = kit.ROOT / "tests/data/golden/inputs"
    expected = samples.texts(tmp_path, grain_train_files=str(inputs / "tfds_array_record"))
    for version, kind in [("1.9.0", "tfrecord"), ("1.10.0", "tfrecord"), ("1.10.0", "array_record")]:
        shutil.copytree(inputs / f"tfds_{kind}/web/en/1.0.0", tmp_path / "data/web/en" / version, dirs_exist_ok=True)
    assert read(tmp_path, {}) == expected


def test_keys_of_formats_that_the_data_lacks_are_warned_of(tmp_path, capsys):
    assert read(tmp_path, {"a.jsonl": LINES}, token_file_dtype="uint8", csv_quoting=False, train_split="test")
    warned = capsys.readouterr().err
    assert "token_file_dtype has no effect" in warned and "csv_quoting has no effect" in warned
    assert "train_split has no effect" in warned
