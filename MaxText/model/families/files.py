"""Where a family's files hold its tensors otherwise than its class in `transformers` does.

The links and PEFT's adapters follow the class. `transformers` loads either form, and so do we. An export has the form
of the family's published files, which other programs expect.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple


class Pieces(NamedTuple):
    """A tensor that files may hold as several, one after the other along its outputs. These are the names' ends."""

    whole: str
    names: tuple[str, ...]  # Those of a stack of experts have `{}` for the expert.

    @property
    def are_experts(self) -> bool:
        return "{}" in self.names[0]

    @classmethod
    def of_experts(cls, *matrices: str) -> tuple["Pieces", "Pieces"]:
        """Takes the names of an expert's one or two input matrices, and then that of its output matrix."""
        *inward, down = (f".experts.{{}}.{matrix}.weight" for matrix in matrices)
        whole = ".experts.gate_up_proj" if len(inward) == 2 else ".experts.up_proj"
        return cls(whole, tuple(inward)), cls(".experts.down_proj", (down,))


@dataclasses.dataclass(frozen=True)
class FileNames:
    """The two tables map a regular expression to its replacement in a tensor's name."""

    read_as: Mapping[str, str] = dataclasses.field(default_factory=dict)
    written_as: Mapping[str, str] = dataclasses.field(default_factory=dict)
    pieces: tuple[Pieces, ...] = ()
    exports_pieces: bool = True

    def in_class(self, name: str) -> str:
        return _replaced(name, self.read_as)

    def in_file(self, name: str) -> str:
        return _replaced(name, self.written_as)


def _replaced(name: str, table: Mapping[str, str]) -> str:
    for pattern, replacement in table.items():
        name = re.sub(pattern, replacement, name)
    return name
