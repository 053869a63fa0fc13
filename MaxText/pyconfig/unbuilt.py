"""Answers for the keys of today's MaxText that maxloom does not build. The table is unbuilt.yml."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from MaxText.errors import Refusal
from MaxText.pyconfig.files import parse_yaml, read_keys


@dataclasses.dataclass(frozen=True)
class UnbuiltKey:
    """A key that MaxText has and maxloom lacks."""

    default: Any
    already_done: list[Any]  # The values that ask for nothing but what maxloom does anyway.
    refused: bool  # Other values would change the results. If not, they only get a note.
    reason: str


@functools.cache
def table() -> dict[str, UnbuiltKey]:
    """Returns the table by key. It is read only when a key is not one of ours."""
    content = read_keys(Path(__file__).with_suffix(".yml"))
    keys = {}
    for group in content["groups"]:
        for name, default in group["defaults"].items():
            already_done = content["already_done"].get(name, [default])
            keys[name] = UnbuiltKey(default, already_done, group["verdict"] == "refused", group["reason"])
    return keys


def notes_on(keys: Mapping[str, Any]) -> list[str]:
    """Returns a note for each key that will have no effect. Raises `Refusal` for those that would change results."""
    notes = []
    refusals = []
    for name, value in keys.items():
        key = table()[name]
        plain = _comparable(value)
        if plain in [_comparable(done) for done in key.already_done]:
            continue
        if key.refused and plain != _comparable(key.default):
            refusals.append(f"{name}={value!s:.120} is a MaxText setting that is not built: {key.reason}.")
        else:
            notes.append(f"{name} is a MaxText key that has no effect here: {key.reason}.")
    if refusals:
        raise Refusal("\n".join([*refusals[:5], "Leave it out." if len(refusals) == 1 else "Leave them out."]))
    return notes


def _comparable(value: Any) -> Any:
    """Returns a value so that YAML, Python and the command line agree on it: "True" is true, and "1e-6" a number."""
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    if not isinstance(value, str):
        return value
    text = value.strip("'\"").lower()
    if text.startswith(("[", "{")):
        return _comparable(parse_yaml(text, f"The value {value}"))
    with contextlib.suppress(ValueError):
        return float(text)
    return {"true": True, "false": False, "none": None, "null": None, "": None}.get(text, text)
