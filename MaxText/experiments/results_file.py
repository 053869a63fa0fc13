"""Reads `forecast_results_file`: a table of runs, as a sweep writes it or as a spreadsheet saves it."""

import dataclasses
import math
import re
import unicodedata

from MaxText import console, storage
from MaxText.data.formats import csv, decoding
from MaxText.data.formats.files import File
from MaxText.data.formats.records import Columns, Cursor, Part, naming_faults
from MaxText.errors import Refusal
from MaxText.experiments.law import Rung
from MaxText.experiments.runner import DIVERGED, TOO_LARGE, UNFINISHED
from MaxText.pyconfig.sections.data import DataKeys

_KEY = "forecast_results_file"
_COLUMNS = Columns(Rung._fields, _KEY, ("status",), " to a CSV file with the columns parameters, tokens and loss")
_MOST_BYTES = 2**22
_MOST_RUNS = 5000
# 1,234 may be a thousand or a little over one. Only one of the two lies in a column's range.
_RANGES = {"parameters": (1000, 1e15), "tokens": (1000, 1e18), "loss": (1e-6, 100)}
_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_NUMBER = re.compile(r"\+?(?P<digits>[\d.,'’_ ]*\d[.,]?)(?P<exponent>e[-+]?\d{1,2})? ?(?P<suffix>[kmbgt]?)", re.ASCII)


def read_rungs(path: str, keys: DataKeys) -> list[Rung]:
    """Returns the runs that have a loss, and says which are left out."""
    path = str(storage.as_named(path).expanduser())
    if not storage.is_file(path):
        raise Refusal(f"{_KEY}={path} is not a file. Check the path.")
    dialect = csv.Dialect(keys.csv_header_line, keys.csv_quoting)
    file = dataclasses.replace(File.at(path), format="csv", detail=dialect, encoding=keys.text_encoding)
    if file.size > _MOST_BYTES:
        raise Refusal(f"{_KEY}={path} has more than {_MOST_BYTES:,} bytes. It should have one row for each run.")
    rungs = []
    with naming_faults(path):
        for record in csv.read(Part(file, 0, file.size), _COLUMNS, Cursor()) if file.size else ():
            *cells, status = map(_plain, record.cells)
            try:
                if status in (DIVERGED, TOO_LARGE, UNFINISHED) or cells[-1] in ("nan", "inf"):
                    console.warn(
                        f"{decoding.place(file, record.after.offset)} is left out: that run has no final loss."
                    )
                else:
                    rungs.append(Rung(*map(_number, Rung._fields, cells)))
            except Refusal as refusal:
                raise Refusal(f"{decoding.place(file, record.after.offset)}: {refusal}") from None
            if len(rungs) > _MOST_RUNS:
                raise Refusal(f"{_KEY}={path} has more than {_MOST_RUNS:,} rows. It should have one for each run.")
    return rungs


def _plain(cell: str | None) -> str:
    """Full-width digits become plain ones, and so does any kind of space."""
    return " ".join(unicodedata.normalize("NFKC", cell or "").lower().split())


def _number(column: str, cell: str) -> float:
    found = _NUMBER.fullmatch(cell)
    if not found:
        raise Refusal(f"{column} is {cell[:40]!r}, which is no positive number. Mend it, or remove the row.")
    factor = float(f"1{found['exponent'] or ''}") * _SUFFIXES[found["suffix"]]
    # Before an exponent, nobody groups digits.
    digits = found["digits"].replace(",", ".") if found["exponent"] else found["digits"]
    readings = {factor * _reading(digits, decimal_mark) for decimal_mark in ("." if found["exponent"] else ".,")}
    lowest, highest = _RANGES[column]
    possible = [value for value in readings if lowest <= value <= highest]
    if len(possible) > 1:
        raise Refusal(f"{column} is {cell!r}, which may be {min(possible):g} or {max(possible):g}. Write it in full.")
    if not possible:
        raise Refusal(
            f"{column} is {cell[:40]!r}, but should lie between {lowest:g} and {highest:g}. Write it in full."
        )
    return possible[0]


def _reading(digits: str, decimal_mark: str) -> float:
    """Returns the number with this decimal mark, or NaN if the other marks do not group its digits."""
    whole, _, fraction = digits.partition(decimal_mark)
    if not re.fullmatch(r"\d*|[1-9]\d{0,2}(\D\d{2,3})*\D\d{3}", whole) or not re.fullmatch(r"\d*", fraction):
        return math.nan
    return float("{}.{}".format(re.sub(r"\D", "", whole), fraction))
