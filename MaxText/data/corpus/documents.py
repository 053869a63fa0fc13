"""From the cells of a record to a text, or to documents of token ids with their loss masks.

The refusals here begin in the middle of a sentence: the caller puts the record's place in front.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from MaxText import console
from MaxText.data.formats.records import MAX_RECORD_BYTES, too_large
from MaxText.errors import Refusal

MASK_COLUMNS = ("attention_mask", "labels", "loss_mask")
ID_COLUMNS = ("cu_seqlens", *MASK_COLUMNS)  # The columns that may stand beside one of token ids.
_NO_LABEL = -100  # In `labels`, a token that has no loss.


class Document(NamedTuple):
    """The tokens of one document."""

    tokens: Any  # Integers, [size]: an array, or for a long text anything with a length and slices.
    loss_mask: np.ndarray | None = None  # bool [size], true where a token has a loss as a target. None: all have.

    def part(self, span: slice) -> "Document":
        return Document(self.tokens[span], None if self.loss_mask is None else self.loss_mask[span])


def joined_loss_mask(documents: Sequence[Document]) -> np.ndarray:
    """Returns the loss masks of the documents end to end, as bool [tokens]."""
    masks = [np.ones(len(tokens), bool) if mask is None else mask for tokens, mask in documents]
    return np.concatenate([np.empty(0, bool), *masks])


def as_text(cell: Any, is_in_list: bool = False) -> str:
    """Returns a cell's text. A list of texts is joined by line breaks."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):  # Data frames write an empty cell as NaN.
        return ""
    try:
        if isinstance(cell, list):
            cell = "\n".join(as_text(item, is_in_list=True) for item in cell if item is not None)
        elif isinstance(cell, bytes):
            cell = cell.decode()
        elif not isinstance(cell, str):
            raise _not_text(cell, is_in_list)
        elif not cell.isascii():
            cell.encode()
    except UnicodeDecodeError:
        raise Refusal(" is not UTF-8 text. Mend or remove it.") from None
    except UnicodeEncodeError:
        raise Refusal(" has half of a surrogate pair. Mend or remove it.") from None
    if len(cell) > MAX_RECORD_BYTES:
        raise too_large("")
    return cell


def _not_text(cell: Any, is_in_list: bool) -> Refusal:
    if isinstance(cell, np.ndarray) or (is_in_list and isinstance(cell, int)):
        fix = "For token ids, set tokenize_train_data (or _eval_) to false."
    elif isinstance(cell, dict):
        fix = "Nested objects are not read: give each document a record, with its text in a column."
    else:
        fix = "Write it as a string, or set train_data_columns (or eval_) to another column."
    return Refusal(f" holds {cell!r:.40}, not text. {fix}")


def as_documents(cells: Sequence[Any]) -> list[Document]:
    """Returns the documents of a record of token ids. Its cells are the ids, and then the `ID_COLUMNS`."""
    ids_cell, cu_seqlens, attention_mask, labels, loss_mask = cells
    ids = _integers(ids_cell)
    if ids is None:
        is_text = isinstance(ids_cell, str | bytes) or (isinstance(ids_cell, list) and isinstance(ids_cell[0], str))
        fix = "For text, set tokenize_train_data (or _eval_) to true." if is_text else "Write a flat list of integers."
        raise Refusal(f" holds {ids_cell!r:.40}, not token ids. {fix}")
    is_real = _flags(attention_mask, "attention_mask", len(ids))
    has_loss = _both(_labelled(labels, ids), _flags(loss_mask, "loss_mask", len(ids)))

    documents = []
    for span in _spans(ids, cu_seqlens):
        tokens = ids[span]
        mask = None if has_loss is None else has_loss[span]
        if is_real is not None:
            tokens = tokens[is_real[span]]
            mask = None if mask is None else mask[is_real[span]]
        if len(tokens):
            documents.append(Document(tokens, None if mask is None or mask.all() else mask))
    return documents


def _spans(ids: np.ndarray, cu_seqlens: Any) -> list[slice]:
    """Returns where a packed row's documents lie. Its bounds end at the first -1, and may repeat."""
    if cu_seqlens is None:
        return [slice(None)]
    stated = _integers(cu_seqlens)
    bounds = [] if stated is None else list(itertools.takewhile(lambda bound: bound != -1, stated.tolist()))
    if bounds[:1] != [0] or bounds != sorted(bounds) or bounds[-1] > len(ids):
        raise Refusal(f" has cu_seqlens={cu_seqlens!s:.80}, which should rise from 0 to at most its {len(ids)} tokens.")
    spans = [slice(start, stop) for start, stop in itertools.pairwise([*bounds, len(ids)]) if start < stop]
    # Writers add the padding as one more segment, or leave it after the last bound.
    if len(spans) > 1 and len(ids[spans[-1]]) > 1 and (ids[spans[-1]] == ids[-1]).all():
        console.warn_once(f"Packed rows that end in a segment of only id {ids[-1]} have that left out, as padding.")
        spans.pop()
    return spans


def _flags(cell: Any, column: str, size: int) -> np.ndarray | None:
    """Returns a column with a flag for each token as bool [size], or None if the cell is empty."""
    if cell is None:
        return None
    values = _numbers(cell)
    if values is not None and not len(values):
        return None
    # Some writers number a packed row's documents in attention_mask. A loss has no weights but 0 and 1.
    largest = size if column == "attention_mask" else 1
    if values is None or len(values) != size or values.min() < 0 or values.max() > largest or (values % 1).any():
        raise Refusal(f" has {column}={cell!s:.60}, which should be a 0 or a 1 for each of its {size} tokens. Mend it.")
    return values != 0


def _labelled(cell: Any, ids: np.ndarray) -> np.ndarray | None:
    """Returns which tokens have a label, as bool [size]. It is None where `labels` leaves none out, as a class does."""
    labels = None if cell is None else _numbers(cell)
    if labels is None or _NO_LABEL not in labels:
        return None
    has_label = labels != _NO_LABEL
    if len(labels) == len(ids):
        if (labels == ids)[has_label].all():
            return has_label
        if (labels[:-1] == ids[1:])[has_label[:-1]].all():  # They are shifted already: each is the next token.
            return np.concatenate([[True], has_label[:-1]])
    raise Refusal(
        f" has labels={cell!s:.60}, which should repeat its {len(ids)} tokens, with {_NO_LABEL} for those that have "
        "no loss. Mend or remove that column."
    )


def _both(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    if first is None or second is None:
        return second if first is None else first
    return first & second


def _integers(cell: Any) -> np.ndarray | None:
    values = _numbers(cell)
    if values is None or (len(values) and values.dtype.kind not in "iu"):
        return None
    return values.astype(np.int64, copy=False)


def _numbers(cell: Any) -> np.ndarray | None:
    """Returns a list of numbers, or one that is written out as in a CSV cell, as an array. None if it is neither."""
    try:
        if isinstance(cell, str):
            cell = [int(word) for word in cell.strip("[] \n").replace(",", " ").split()]
        values = np.asarray([] if cell is None else cell)
    except ValueError:
        return None
    return values if values.ndim == 1 and values.dtype.kind in "biuf" else None
