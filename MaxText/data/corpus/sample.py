"""Documents for evaluation, held in memory: all of a corpus, or a sample that draws evenly from its files."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from MaxText.data.corpus.corpus import Corpus
from MaxText.data.corpus.documents import Document
from MaxText.data.corpus.tokenize import Encoder
from MaxText.data.formats.files import File
from MaxText.data.formats.text import LongText


class Sampled(NamedTuple):
    """A document, or its beginning."""

    document: Document
    text_bytes: int | None  # Of its text in UTF-8. None for token ids, and for a document that was cut.

    @property
    def targets(self) -> int:
        return len(self.document.tokens) - 1

    def after(self, token: int) -> "Sampled":
        """Returns a text's document with this token before it."""
        return self._replace(document=Document(np.insert(self.document.tokens, 0, token)))


def sample(corpus: Corpus, encoder: Encoder | None, limit: int, length: int) -> list[Sampled]:
    """Returns documents with `limit` targets in all, or the whole corpus if it has fewer or `limit` is 0.

    Each file gives its first documents, in proportion to its size. A share that is shorter than `length` would leave
    its tokens little context, so of very many files only every so-many-th gives any.
    """
    if not limit:
        return [sampled for file in corpus.files for sampled in _documents(corpus, encoder, file)]
    taken: dict[int, list[Sampled]] = {}  # By the file's index.
    unfinished = [index for index, file in enumerate(corpus.files) if file.size]
    budget = limit
    while unfinished:
        files = [corpus.files[index] for index in unfinished]
        shares = dict(zip(unfinished, _draw(corpus, encoder, files, budget, length), strict=True))
        taken |= {index: documents for index, (documents, _) in shares.items()}
        if sum(_targets(documents) for documents in taken.values()) == limit:
            break
        # Some files had less than their share, so the others share what is left anew.
        budget -= sum(_targets(documents) for documents, is_whole in shares.values() if is_whole)
        unfinished = [index for index, (_, is_whole) in shares.items() if not is_whole]
    return [sampled for documents in taken.values() for sampled in documents]


def _draw(
    corpus: Corpus, encoder: Encoder | None, files: Sequence[File], budget: int, length: int
) -> Iterator[tuple[list[Sampled], bool]]:
    """Yields each file's share of `budget` targets, and whether that is all of the file."""
    total_size = sum(file.size for file in files)
    size_so_far = 0
    drawn = 0
    for file in files:
        size_so_far += file.size
        due = budget * size_so_far // total_size - drawn
        documents: list[Sampled] = []
        is_whole = False
        if due > 0:
            documents, is_whole = _first(_documents(corpus, encoder, file), due, min(max(due, length), budget - drawn))
        drawn += _targets(documents)
        yield documents, is_whole


def _first(documents: Iterator[Sampled], wanted: int, most: int) -> tuple[list[Sampled], bool]:
    """Returns the first documents, with `wanted` to `most` targets, and whether there were fewer than wanted."""
    taken = []
    targets = 0
    for sampled in documents:
        if targets + sampled.targets > most:
            sampled = Sampled(sampled.document.part(slice(0, most - targets + 1)), None)
        taken.append(sampled)
        targets += sampled.targets
        if targets >= wanted:
            return taken, False
    return taken, True


def _documents(corpus: Corpus, encoder: Encoder | None, file: File) -> Iterator[Sampled]:
    for entry in corpus.entries_of(file):
        if corpus.is_text and encoder:
            text = cast(str | LongText, entry.content)
            blocks = [text] if isinstance(text, str) else text.blocks()
            ids = encoder.encode(corpus, [entry])[0]
            found = [Sampled(Document(ids), sum(len(block.encode()) for block in blocks))]
        else:
            found = [Sampled(document, None) for document in cast(list[Document], entry.content)]
        for document, text_bytes in found:
            if len(document.tokens):
                yield Sampled(document._replace(tokens=np.asarray(document.tokens[:], np.int32)), text_bytes)


def _targets(documents: Sequence[Sampled]) -> int:
    return sum(sampled.targets for sampled in documents)
