"""What the user asked for, before any file is read."""

import dataclasses
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from MaxText.errors import Refusal
from MaxText.pyconfig.extensions import Extensions
from MaxText.pyconfig.files import defaults, parse_yaml

Found = TypeVar("Found")


class Once:
    """Remembers what one command has looked up, such as a config file, the model at a path, or a tokenizer."""

    def __init__(self) -> None:
        self._found: dict[Hashable, Any] = {}

    def __call__(self, find: Callable[..., Found], *arguments: Hashable) -> Found:
        """Returns `find(*arguments)`, which is called only the first time."""
        if (find, arguments) not in self._found:
            self._found[find, arguments] = find(*arguments)
        return self._found[find, arguments]


@dataclasses.dataclass(frozen=True)
class Request:
    """The name of a YAML file, and the keys that override it."""

    config: str = "base.yml"
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    extensions: Extensions = dataclasses.field(default_factory=Extensions)
    # The keys that a resumed run keeps, although a default or a packaged config now says otherwise.
    kept: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    once: Once = dataclasses.field(default_factory=Once, compare=False)
    # The keys that a command sets for one of its runs. They win over the user's, however those are given or spelt.
    imposed: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def imposing(self, keys: Mapping[str, Any]) -> "Request":
        return dataclasses.replace(self, imposed={**self.imposed, **keys})

    def overriding(self, keys: Mapping[str, Any]) -> "Request":
        """Returns the request with further overrides, which win over its own."""
        return dataclasses.replace(self, overrides={**self.overrides, **keys})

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
    """Returns the value of `key=text`. Only collections are parsed here: the key's type reads the others later."""
    if isinstance(defaults().get(key), dict):
        return parse_yaml(text, f"The value of {key}", keeps_text=True, key=key) or {}
    if isinstance(defaults().get(key), list):
        return list_from_text(key, text)
    return "" if text in ('""', "''") else text


def list_from_text(key: str, text: str) -> Any:
    """Returns the list that is written as `[a,b]` or as `a,b`."""
    if text.lstrip().startswith("["):
        return parse_yaml(text, f"The value of {key}", keeps_text=True, key=key)
    return text.split(",") if text else []
