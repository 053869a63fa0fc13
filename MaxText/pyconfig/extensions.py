"""The code that plug-ins and `api.train` add to a command. It travels with the command's `Request` and `Config`."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from MaxText.errors import Refusal

Keys = Mapping[str, Any]  # Every key of the run, with its final value.


class Replacement(NamedTuple):
    """What takes the place of the optimizer, the objective or the data set."""

    origin: str  # Names it in a message.
    make: Callable[..., Any]


@dataclasses.dataclass
class Extensions:
    """Functions that make the user's parts. The package that uses a part calls its function, with a `KeyView`."""

    mixers: dict[str, Callable[[Keys, int], Any]] = dataclasses.field(default_factory=dict)
    callbacks: list[Callable[[Keys], Any]] = dataclasses.field(default_factory=list)
    replacements: dict[str, Replacement] = dataclasses.field(default_factory=dict)  # By the part that is replaced.

    def replace(self, part: str, origin: str, make: Callable[..., Any]) -> None:
        if part in self.replacements:
            raise Refusal(f"The {part} is set by both {self.replacements[part].origin} and {origin}. Keep one.")
        self.replacements[part] = Replacement(origin, make)

    def copy(self) -> "Extensions":
        return Extensions(dict(self.mixers), list(self.callbacks), dict(self.replacements))


class KeyView(Mapping[str, Any]):
    """A run's keys, as a plug-in sees them. It notes which ones have been read."""

    def __init__(self, values: Keys) -> None:
        self._values = values
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return copy.deepcopy(self._values[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def name_of(source: str) -> str:
    """Returns what a plug-in is known by. That is neither its folder nor its package, since those may change."""
    return Path(source).stem if source.endswith(".py") else source.rpartition(".")[2]
