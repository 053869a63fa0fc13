"""A run's JSON side files are read as they were written, or refused by the true cause."""

import json
from typing import Any

import pytest
from etils import epath
from pydantic import Field

from MaxText.errors import Refusal
from MaxText.store.run_store import Record


class Note(Record):
    FILE = "note.json"
    IF_REMOVED = "nothing is noted"

    purpose: str = Field(alias="for")
    keys: dict[str, Any] = {}


NOTE = Note(purpose="warp", keys={"rate": 1e-5, "sizes": [1, 2]})


@pytest.fixture
def folder(tmp_path):
    return epath.Path(tmp_path)


def test_a_record_is_read_as_it_was_written(folder):
    assert Note.read(folder) is None
    NOTE.write(folder)
    assert Note.read(folder) == NOTE


def test_any_changed_letter_and_any_cut_is_refused_as_damage(folder):
    NOTE.write(folder)
    text = (folder / Note.FILE).read_text()
    changed = [text[:i] + "Q" + text[i + 1 :] for i, letter in enumerate(text) if letter.isalnum()]
    for damaged in [*changed, "", text[:20], "[]", "3"]:
        (folder / Note.FILE).write_text(damaged)
        with pytest.raises(Refusal, match=r"(?s)note.json is damaged: .*remove it, and nothing is noted"):
            Note.read(folder)


def test_format_1_has_no_checksum_but_its_keys_are_checked(folder):
    (folder / Note.FILE).write_text(json.dumps({"format": 1, "for": "weft"}))
    assert Note.read(folder) == Note(purpose="weft")
    (folder / Note.FILE).write_text(json.dumps({"format": 1, "for": "weft", "keyz": {}}))
    with pytest.raises(Refusal, match="is damaged: keyz"):
        Note.read(folder)


def test_a_newer_format_is_refused(folder):
    (folder / Note.FILE).write_text(json.dumps({"format": 3}))
    with pytest.raises(Refusal, match="format 3, which a newer maxloom wrote"):
        Note.read(folder)
