"""Pairs the documents that several runs have scored."""

import collections
import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from MaxText import console
from MaxText.errors import Refusal
from MaxText.evaluation.by_document import ScoredDocument, ScoredSet
from MaxText.experiments.significance import Paired

_FEWEST_PIECES = 20  # A set of fewer documents, such as one long text, is cut into about this many pieces.


def other_data(first: str, second: str, how: str) -> Refusal:
    """Returns the refusal of two runs that were not scored on the same data."""
    return Refusal(
        f"{first} and {second} were scored on other data: {how}.\n"
        "To score both anew on the same, add eval_sets or grain_eval_files to this command."
    )


def pair(scored: Sequence[tuple[str, Mapping[str, ScoredSet]]], split: int, by_bytes: bool) -> dict[str, Paired]:
    """Takes each run's name and sets. The first `split` runs are side A. With `by_bytes`, losses are in bits."""
    first_name, first_sets = scored[0]
    for run, sets in scored:
        if sets.keys() != first_sets.keys():
            raise other_data(first_name, run, f"the sets {', '.join(first_sets)} and {', '.join(sets)}")
        for name, own in sets.items():
            if own.content != first_sets[name].content:
                raise other_data(first_name, run, f"the files or the held-out documents of {name} differ")
            if not by_bytes and _tokens(own) != _tokens(first_sets[name]):
                raise other_data(first_name, run, f"eval_steps or max_eval_tokens take other parts of {name}")

    paired = {}
    for name in first_sets:
        documents = [sets[name].documents for _, sets in scored]
        if by_bytes:
            documents = _whole_in_all(name, documents)
        pieces = math.ceil(_FEWEST_PIECES / len(documents[0]))
        if by_bytes:
            sums = np.array([_sums([each.nats_of_text for each in own], pieces) for own in documents]) / math.log(2)
            sizes = np.repeat([(each.text_bytes or 0) / pieces for each in documents[0]], pieces)
        else:
            sums = np.array([_sums([each.nats for each in own], pieces) for own in documents])
            sizes = _sums([np.ones(len(each.nats)) for each in documents[0]], pieces)
        paired[name] = Paired(sums[:split, sizes > 0], sums[split:, sizes > 0], sizes[sizes > 0])
    return paired


def _tokens(scored: ScoredSet) -> list[tuple[int, int]]:
    return [(document.tokens_digest, len(document.nats)) for document in scored.documents]


def _sums(documents: Sequence[np.ndarray], pieces: int) -> np.ndarray:
    return np.array([piece.sum() for values in documents for piece in np.array_split(values, pieces)])


def _whole_in_all(name: str, runs: Sequence[Sequence[ScoredDocument]]) -> list[list[ScoredDocument]]:
    """A limit in tokens ends at another place with each tokenizer. Returns the documents that all have read whole."""
    sizes = [[document.text_bytes for document in documents] for documents in runs]
    if all(own == sizes[0] for own in sizes) and None not in sizes[0]:
        return [list(documents) for documents in runs]
    known = [_by_text(documents) for documents in runs]
    common = [text for text in known[0] if all(text in own for own in known)]
    if not common:
        raise Refusal(
            f"The runs have different tokenizers, and no document of {name} that all have read whole as text.\n"
            "Add max_eval_tokens=0 eval_steps=-1, or name files of text in eval_sets."
        )
    console.say(f"note: {len(common):,} of up to {max(map(len, runs)):,} documents of {name} are whole in all runs.")
    return [[own[text] for text in common] for own in known]


def _by_text(documents: Sequence[ScoredDocument]) -> dict[Hashable, ScoredDocument]:
    copies: collections.Counter[Hashable] = collections.Counter()
    known: dict[Hashable, ScoredDocument] = {}
    for document in documents:
        if document.text_bytes:
            text = document.text_bytes, document.opening
            copies[text] += 1
            known[text, copies[text]] = document
    return known
