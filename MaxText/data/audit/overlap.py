"""Finds evaluation texts inside training documents, by the runs of words that they share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from MaxText.data.audit.words import Hashes, ngrams, words_of
from MaxText.errors import Refusal

SHINGLE_WORDS = 5
_RUN_WORDS = 8
_ENOUGH_RUNS = 43  # Fifty words in a row have this many.
_FEW_RUNS = 3  # A text with no more has to be there whole.
_MOST_TEXTS_WITH_A_RUN = 10  # A run in more evaluation texts is their template's, and tells nothing.
_MOST_CHARACTERS = 200_000_000
_TEXTS_AT_ONCE = 1024
_FILTER_BITS = 24


class EvalText(NamedTuple):
    """One evaluation document."""

    text: str
    file: str  # Or the name of a benchmark.
    record: int


class Overlap:
    """An index of evaluation texts. Equal ones have one number among its distinct texts."""

    def __init__(self, sets: Mapping[str, Iterable[EvalText]]) -> None:
        numbers: dict[str, int] = {}
        self.texts: list[EvalText] = []
        self.members: dict[str, list[int]] = {}  # The number of each document of each set.
        characters = 0
        for name, documents in sets.items():
            self.members[name] = []
            for document in documents:
                if document.text not in numbers:
                    numbers[document.text] = len(self.texts)
                    self.texts.append(document)
                    characters += len(document.text)
                self.members[name].append(numbers[document.text])
                if characters > _MOST_CHARACTERS:
                    raise Refusal(
                        f"The evaluation data has over {_MOST_CHARACTERS:,} characters, which is too much "
                        f"to compare in memory. Make {name} smaller, or lower eval_holdout_fraction."
                    )
        self._index([document.text for document in self.texts])

    def found_in(self, words: Hashes, shingles: Hashes) -> tuple[np.ndarray, np.ndarray]:
        """Returns pairs: the index of one of these documents, and the number of an evaluation text that it holds."""
        documents = []
        entries = []
        for runs in (ngrams(words, _RUN_WORDS), shingles):
            places = np.flatnonzero(self._filter[runs.values >> np.uint64(64 - _FILTER_BITS)])
            firsts = np.searchsorted(self._runs, runs.values[places], "left")
            counts = np.searchsorted(self._runs, runs.values[places], "right") - firsts
            documents.append(np.repeat(np.searchsorted(runs.bounds, places, "right") - 1, counts))
            entries.append(np.arange(counts.sum()) + np.repeat(firsts - (counts.cumsum() - counts), counts))
        size = max(len(self._runs), len(self.texts), 1)
        # A run counts once, however often a document repeats it.
        document, entry = np.divmod(np.unique(np.concatenate(documents) * size + np.concatenate(entries)), size)
        pairs, shared = np.unique(document * size + self._owners[entry], return_counts=True)
        document, text = np.divmod(pairs, size)
        is_held = shared >= self._needed[text]
        return document[is_held], text[is_held]

    def _index(self, texts: Sequence[str]) -> None:
        all_runs = [np.empty(0, np.uint64)]
        all_owners = [np.empty(0, np.int64)]
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            words = words_of(texts[first : first + _TEXTS_AT_ONCE])
            is_short = words.counts < _RUN_WORDS
            for size, takes in ((_RUN_WORDS, ~is_short), (SHINGLE_WORDS, is_short)):
                runs = ngrams(words, size)
                owners = runs.owners
                all_runs.append(runs.values[takes[owners]])
                all_owners.append(first + owners[takes[owners]])
        values = np.concatenate(all_runs)
        owners = np.concatenate(all_owners)
        order = np.argsort(values, kind="stable")
        values, owners = values[order], owners[order]
        is_new = np.ones(len(values), bool)
        is_new[1:] = (values[1:] != values[:-1]) | (owners[1:] != owners[:-1])
        values, owners = values[is_new], owners[is_new]

        _, texts_with_run = np.unique(values, return_counts=True)
        is_telling = np.repeat(texts_with_run <= _MOST_TEXTS_WITH_A_RUN, texts_with_run)
        has_only_template = np.bincount(owners[is_telling], minlength=len(texts)) == 0
        is_kept = is_telling | has_only_template[owners]
        self._runs = values[is_kept]
        self._owners = owners[is_kept]
        counts = np.bincount(self._owners, minlength=len(texts))
        must_be_whole = has_only_template | (counts <= _FEW_RUNS)
        self._needed = np.where(must_be_whole, counts, np.minimum((counts + 1) // 2, _ENOUGH_RUNS))
        self._filter = np.zeros(2**_FILTER_BITS, bool)  # It spares most runs the search.
        self._filter[self._runs >> np.uint64(64 - _FILTER_BITS)] = True
