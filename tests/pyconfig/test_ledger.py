"""No key is accepted and ignored: each works and is tested, or is a hint that says so, or is refused."""

import re

import pytest

from MaxText.errors import Refusal
from MaxText.pyconfig.config import OWNERS
from tests import kit

HINTS = {key for key, section in OWNERS.items() if key in section.hints}
REFUSED = {key for key, section in OWNERS.items() if key in section.refused}
WORKING = OWNERS.keys() - HINTS - REFUSED


def changed(key):
    usual = kit.config().flat()[key]
    if isinstance(usual, bool):
        return {key: not usual}
    return {key: 1 if isinstance(usual, int) else "other"}


def text_of(folder):
    files = (path for path in (kit.ROOT / folder).rglob("*.py") if "sections" not in path.parts)
    return "".join(path.read_text() for path in files)


def test_only_google_hosted_services_are_refused_and_each_names_an_alternative():
    assert len(REFUSED) == 7
    for key in REFUSED:
        assert re.search("vertex|pathways|replicator|single_controller", key)
        with pytest.raises(Refusal, match=f"{key} cannot be changed.*; (use|point|start) "):
            kit.config(**changed(key))


def test_each_of_the_few_hints_is_announced():
    assert len(HINTS) <= 15
    for key in HINTS:
        assert [hint.split()[0] for hint in kit.config(**changed(key)).hints()] == [key]


def test_every_working_key_is_named_by_a_test():
    """Those of the mesh and of splash are built from their parts, in tests that cover each."""
    named = set(re.findall(r"\w+", text_of("tests")))
    assert not {key for key in WORKING - named if not re.fullmatch(r"(ici|dcn)_\w+_parallelism|sa_\w+", key)}
