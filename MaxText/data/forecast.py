"""How much of each source a run will read, as far as that can be told before it starts."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from MaxText.data.corpus.corpus import Corpus, Position
from MaxText.data.corpus.tokenize import Encoder
from MaxText.data.order.mixing import Interleaving
from MaxText.data.order.packing import Packing
from MaxText.errors import Refusal

_SAMPLE_ENTRIES = 256
_SAMPLE_CHARS = 2**18


class Size(NamedTuple):
    """One epoch of a source, and its weight in a phase."""

    name: str
    weight: float  # In sequences.
    targets: float
    sequences: float
    full_length: int = 0  # The targets in each sequence, if none but the last has padding.
    is_exact: bool = True
    is_known: bool = True  # False if nothing tells how large it is. The numbers then give only its proportions.


@dataclasses.dataclass
class Use:
    """What the phases so far take of one source."""

    size: Size
    targets: float = 0.0
    epochs: float = 0.0


def estimated_size(corpus: Corpus, encoder: Encoder | None, packing: Packing, by_token: bool, are_pairs: bool) -> Size:
    """Returns the size of a streamed corpus, from its first records and the share of its bytes that they are."""
    sizes, share = _first_sizes(corpus, encoder)
    length = packing.length
    targets = [max(min(size - 1, length) if packing.truncated else size - 1, 1) for size in sizes or [0]]
    sequences = sum(size / length if packing.packing else -(-size // length) for size in targets)
    if are_pairs:
        sequences = len(targets) / 2
    weight = corpus.weight * sequences / (sum(targets) if by_token else len(targets))
    scale = 1 / (share or 1)
    return Size(corpus.name, weight, sum(targets) * scale, sequences * scale, is_exact=False, is_known=share > 0)


def _first_sizes(corpus: Corpus, encoder: Encoder | None) -> tuple[list[float], float]:
    """Returns the tokens of each of a corpus's first documents, and their share of it. That is 0 if it is unknown."""
    sizes: list[float] = []
    chars = 0
    share = 0.0
    with contextlib.suppress(Refusal):  # The stream names a bad record when it gets there, after a save.
        for entry in corpus.entries(Position(), epochs=1, seed=0):
            if isinstance(entry.content, list):
                sizes += [len(document.tokens) for document in entry.content]
            elif encoder:
                text = str(entry.content[:_SAMPLE_CHARS])
                (ids,) = encoder.encode(corpus, [entry._replace(content=text)])
                sizes.append(len(ids) * len(entry.content) / len(text))
                chars += len(text)
            share = entry.progress
            if len(sizes) >= _SAMPLE_ENTRIES or chars >= _SAMPLE_CHARS:
                return sizes, share
        share = 1.0
    return sizes, share


def uses(phases: Sequence[tuple[Sequence[Size], int]], most_epochs: int) -> dict[str, Use]:
    """Returns what a run takes of each source. A phase is its sources and its rows. 0 epochs repeat for ever."""
    taken: dict[str, Use] = {}
    for sizes, rows in phases:
        own = [taken.setdefault(size.name, Use(size)) for size in sizes]
        limits = [
            max(round((most_epochs - use.epochs) * size.sequences), 0) if size.is_known else rows
            for size, use in zip(sizes, own, strict=True)
        ]
        mixture = Interleaving([size.weight for size in sizes], limits if most_epochs else None)
        for size, use, count in zip(sizes, own, mixture.counts(min(rows, mixture.total)), strict=True):
            use.epochs += count / size.sequences
            whole_epochs, rest = divmod(count, size.sequences)
            use.targets += whole_epochs * size.targets + rest * (size.full_length or size.targets / size.sequences)
    return taken


def lines(phases: Sequence[tuple[Sequence[Size], int]], most_epochs: int) -> Iterator[str]:
    """Yields a line on each source's `uses`."""
    taken = uses(phases, most_epochs)
    total = sum(use.targets for use in taken.values())
    for name, use in taken.items():
        about = "" if use.size.is_exact else "about "
        line = f"the run reads {about}{use.targets:,.0f} tokens"
        if name:
            line += f" of {name}, {use.targets / (total or 1):.1%} of all"
        epochs = f"{use.epochs:,.0f}" if use.epochs >= 100 else f"{use.epochs:.3g}"
        yield f"{line}, in {about}{epochs} epochs" if use.size.is_known else line
