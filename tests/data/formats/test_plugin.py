"""A format that a plug-in registers."""

from pathlib import Path
from unittest import mock

import pytest

from MaxText.data.formats import table
from MaxText.data.formats.table import register_format
from MaxText.errors import Refusal
from tests.data import samples
from tests.data.samples import CACHED, MODES

VERSES = [f"verse {number}\nof two lines" for number in range(12)]


@pytest.fixture(autouse=True)
def own_table():
    with mock.patch.dict(table._FILE_FORMATS):
        yield


@pytest.fixture
def poem(tmp_path):
    (tmp_path / "a.poem").write_text("\n\n".join(VERSES))
    return {"grain_train_files": str(tmp_path / "a.poem"), "tokenizer_type": "bytes"}


def verses(path):
    return Path(path).read_text().split("\n\n")


def test_a_format_is_chosen_by_its_name_or_its_suffix(tmp_path, poem):
    with pytest.raises(Refusal, match="grain_file_type=verses is not a known format. Use one of auto, text, jsonl"):
        samples.data(tmp_path, grain_file_type="verses", **poem)
    register_format("verses", verses)
    assert samples.texts(tmp_path, grain_file_type="verses", **poem) == VERSES
    assert samples.texts(tmp_path, **poem) == ["\n\n".join(VERSES)]
    register_format("verses", verses, suffixes=[".POEM"])
    assert samples.texts(tmp_path, **poem) == VERSES


@MODES
def test_its_documents_come_once_per_epoch_and_resume(tmp_path, poem, mode):
    documents = samples.documents()
    register_format("numbers", lambda path: ({"text": ids} for ids in documents))
    keys = poem | mode | {"grain_file_type": "numbers", "tokenize_train_data": False}
    batches = samples.until_the_end(samples.data(tmp_path, num_epoch=1, **keys).train, hosts=2)
    assert samples.pairs(batches) == samples.pairs_of(documents)
    samples.check_resumes(tmp_path, keys, seed=0, count=7)


def test_a_new_version_of_the_reader_is_other_data(tmp_path, poem):
    register_format("verses", verses, suffixes=[".poem"])
    identity = samples.data(tmp_path, **poem, **CACHED).identity
    register_format("verses", lambda path: map(str.upper, verses(path)), suffixes=[".poem"], version=2)
    assert samples.texts(tmp_path, **poem, **CACHED) == [verse.upper() for verse in VERSES]
    assert samples.data(tmp_path, **poem).identity["grain_train_files"] != identity["grain_train_files"]


def test_a_readers_error_names_the_file(tmp_path, poem):
    register_format("verses", lambda path: {}["title"], suffixes=[".poem"])
    with pytest.raises(Refusal, match="a.poem cannot be read: KeyError: 'title'"):
        samples.data(tmp_path, **poem)


@pytest.mark.parametrize(
    ("name", "read", "suffixes", "message"),
    [
        ("jsonl", verses, [], "cannot be named 'jsonl'"),
        ("verses", "verses.py", [], "Give a function"),
        ("verses", verses, ".poem", "Give a list of endings"),
    ],
)
def test_a_bad_registration_is_refused(name, read, suffixes, message):
    with pytest.raises(Refusal, match=message):
        register_format(name, read, suffixes=suffixes)
