"""Converts between the tensors that a family's files hold and those that its class has: see `families/files.py`."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from MaxText.interop.hf_links import Link
from MaxText.interop.hf_tensors import Tensors
from MaxText.model.families.files import FileNames, Pieces


class ClassTensors:
    """The tensors of some files, by their names in the class. `stored_names` has the files' name for each."""

    def __init__(self, files: Tensors, stored_names: dict[str, str], layout: FileNames) -> None:
        self._files = files
        self._whole = dict(stored_names)
        self._cut: dict[str, list[list[str]]] = {}  # The pieces of each expert, or one list of pieces.
        self._stacks: set[str] = set()
        for pieces, name in itertools.product(layout.pieces, stored_names):
            module = name.removesuffix(pieces.names[0].format(0))
            if module == name or module + pieces.whole in stored_names:
                continue
            if entries := list(self._take(module, pieces)):
                self._cut[module + pieces.whole] = entries
            if pieces.are_experts:
                self._stacks.add(module + pieces.whole)
        self.names = self._whole.keys() | self._cut.keys()

    def fault(self, name: str) -> str | None:
        """Returns why a tensor cannot be read, or None if it can."""
        if name not in self.names:
            return "not stored"
        if name in self._whole:
            return self._files.fault(self._whole[name])
        pieces = list(itertools.chain(*self._cut[name]))
        if fault := next(filter(None, map(self._files.fault, pieces)), None):
            return fault
        shapes = {tuple(map(self._files.shape, entry)) for entry in self._cut[name]}
        if len(shapes) > 1 or len({shape[1:] for shape in min(shapes)}) > 1 or () in min(shapes):
            return "stored in pieces that do not fit together"
        return None

    def shape(self, name: str) -> tuple[int, ...]:
        if name in self._whole:
            return self._files.shape(self._whole[name])
        shapes = [self._files.shape(piece) for piece in self._cut[name][0]]
        stack = (len(self._cut[name]),) if name in self._stacks else ()
        return (*stack, sum(shape[0] for shape in shapes), *shapes[0][1:])

    def read(self, name: str, entry: int | None = None) -> np.ndarray:
        """Returns a tensor that has no `fault`, or one `entry` of a stack of experts."""
        if name in self._whole:
            return self._files.read(self._whole[name], entry)
        return np.concatenate([self._files.read(piece) for piece in self._cut[name][entry or 0]])

    def _take(self, module: str, pieces: Pieces) -> Iterator[list[str]]:
        """Yields the stored names of each complete entry, which then no longer count as whole tensors."""
        for expert in itertools.count():
            names = [module + name.format(expert) for name in pieces.names]
            if not all(name in self._whole for name in names):
                return
            yield [self._whole.pop(name) for name in names]


def for_files(links: Sequence[Link], layout: FileNames) -> list[Link]:
    """Returns the links to the tensors of an export."""
    starts = collections.defaultdict(set)
    for link in links:
        starts[link.name].add(link.share.start if link.share else 0)

    def in_file(link: Link) -> Link:
        pieces = next((each for each in layout.pieces if link.name.endswith(each.whole)), None)
        if pieces and layout.exports_pieces:
            place = sorted(starts[link.name]).index(link.share.start if link.share else 0)
            name = link.name.removesuffix(pieces.whole) + pieces.names[place].format(link.entry)
            link = dataclasses.replace(link, name=name, share=None, entry=None, entries=0)
        return dataclasses.replace(link, name=layout.in_file(link.name))

    return list(map(in_file, links))
