"""What the user asked for, before any file is read."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from MaxText.errors import Refusal
from MaxText.pyconfig.extensions import Extensions
from MaxText.pyconfig.files import defaults, parse_yaml


@dataclasses.dataclass(frozen=True)
class Request:
    """The name of a YAML file, and the keys that override it."""

    config: str = "base.yml"
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    extensions: Extensions = dataclasses.field(default_factory=Extensions)
    # The keys that a resumed run keeps, although a default or a packaged config now says otherwise.
    kept: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> "Request":
        """Reads `[CONFIG] key=value...`. The last of a repeated key wins, so scripts can append."""
        config = cls.config
        pairs = list(arguments)
        if pairs and ("=" not in pairs[0] or os.path.isfile(pairs[0])):
            config = pairs.pop(0)
        overrides = {}
        for pair in pairs:
            key, equals, text = pair.partition("=")
            if not equals:
                raise Refusal(f"The argument {pair!r} is not key=value. Only the first argument may name a config.")
            overrides[key] = value_from_text(key, text)
        return cls(config, overrides)


def value_from_text(key: str, text: str) -> Any:
    """Returns the value of `key=text`. Only lists are parsed here: the key's type reads numbers and booleans later."""
    if isinstance(defaults().get(key), list):
        return list_from_text(key, text)
    return "" if text in ('""', "''") else text


def list_from_text(key: str, text: str) -> Any:
    """Returns the list that is written as `[a,b]` or as `a,b`."""
    if text.lstrip().startswith("["):
        return parse_yaml(text, f"The value of {key}", keeps_text=True, key=key)
    return text.split(",") if text else []
