"""The value of a record's cell, however its container holds it.

The refusals here begin in the middle of a sentence: the caller puts the record's place in front.
"""

import ast
import contextlib
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from MaxText.data.corpus.documents import as_text

_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
# The tokens of a list as NumPy prints it. The two that make it an array are left out.
_PRINTED_TOKEN = re.compile(
    r"""(?P<array>\barray(?=\()|,\s*dtype=['"]?[<\w]+['"]?)"""
    r"""|(?P<value>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[-+\w.]+)|(?P<mark>\S)"""
)


def plain(cell: Any, is_columnar: bool = False) -> Any:
    """Returns a cell as JSON would hold it. A tf.train.Example holds a lone text as a list of one."""
    if isinstance(cell, np.ndarray | np.generic):
        cell = cell.tolist()
    if isinstance(cell, list) and cell and all(isinstance(item, bytes) for item in cell):
        texts = [as_text(item) for item in cell]
        return texts[0] if len(texts) == 1 else texts
    if isinstance(cell, bytes):
        return as_text(cell)
    if isinstance(cell, float) and math.isnan(cell):  # Data frames write an empty cell as NaN.
        return None
    return _without_nulls(cell) if is_columnar else cell


def parsed(cell: Any) -> Any:
    """Returns the list or object that a text spells out, as JSON or as pandas writes it to CSV. Else the cell."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    for parse in (_from_json, _from_printed):
        with contextlib.suppress(*_PARSE_ERRORS):
            return parse(cell.strip())
    return cell


def is_json(text: str) -> bool:
    try:
        _from_json(text)
    except _PARSE_ERRORS:
        return False
    return True


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, list | tuple | Mapping) and not value)


def texts_in(value: Any) -> Iterator[str]:
    """Yields every text in a value that is not blank, without the space around it."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from texts_in(item)
    elif isinstance(value, bytes):
        yield value.decode(errors="replace")
    elif isinstance(value, str) and value.strip():
        yield value.strip()


def _from_json(text: str) -> Any:
    return json.loads(text, strict=False)


def _from_printed(text: str) -> Any:
    """Python prints a list with commas. NumPy prints one without, and those inside it as array([...], dtype=object)."""
    source = []
    is_from_arrays = False
    follows_value = False
    for token in _PRINTED_TOKEN.finditer(text):
        if token["array"]:
            is_from_arrays = True
            continue
        if token[0] == "...":
            raise ValueError("NumPy has left out the middle of a long list.")
        if follows_value and (token["value"] or token[0] in "([{"):
            is_from_arrays = True
            source.append(",")
        source.append(token[0])
        follows_value = bool(token["value"]) or token[0] in ")]}"
    with warnings.catch_warnings(action="ignore"):  # Of a backslash in a text that is no list after all.
        value = ast.literal_eval("".join(source))
    return _without_nulls(value) if is_from_arrays else value


def _without_nulls(value: Any) -> Any:
    """In Parquet and Arrow, an object has every field that any object of its column has. Those are dropped again."""
    if isinstance(value, dict):
        return {name: _without_nulls(field) for name, field in value.items() if field is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
