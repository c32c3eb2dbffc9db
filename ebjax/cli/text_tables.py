"""Tables of text, as people save them: finding the header and the separator."""

import csv
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from ebjax.errors import DataError, listing
from ebjax.frames.columns import spelling

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # lines


def header_matches(cells: Iterable[Any], wanted: Sequence[str]) -> int:
    return len({spelling(cell) for cell in cells} & set(map(spelling, wanted)))


def no_header(path: Path, wanted: Sequence[str], rows: Iterable[Sequence[Any]]) -> DataError:
    first = next((row for row in rows if any(str(cell).strip() for cell in row)), None)
    if first is None:
        return DataError(f"{path} is empty.")
    return DataError(f"{path} has no header row with {listing(wanted)}. It starts with {listing(first, 20)}.")


def read_delimited(path: Path, wanted: Sequence[str], encoding: str) -> tuple[pd.DataFrame, str]:
    """The cells, as text, and the separator: the one that shows most of the `wanted` names in one line."""
    try:
        with path.open(encoding=encoding, newline="") as file:
            lines = [line.lstrip("\ufeff") for line in islice(file, _HEADER_WITHIN)]
        candidates = [
            (separator, first, next(csv.reader(lines[first:], delimiter=separator, skipinitialspace=True)))
            for first in range(len(lines))
            for separator in _SEPARATORS
        ]
        if not any(header_matches(cells, wanted) for *_, cells in candidates):
            raise no_header(path, wanted, (cells for *_, cells in candidates))
        separator, first, names = max(
            candidates, key=lambda one: (header_matches(one[2], wanted), len(one[2]))
        )
        if first + 1 == len(lines) < _HEADER_WITHIN:
            raise DataError(f"{path} has a header and no rows.")
        places = list(map(str, range(len(names))))
        table = arrow_csv.read_csv(
            path,
            arrow_csv.ReadOptions(
                column_names=places, skip_rows=first, skip_rows_after_names=1, encoding=encoding
            ),
            arrow_csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(f" \t\x1a{separator}") else "skip",
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
        )
    except (UnicodeError, LookupError, pa.ArrowInvalid, csv.Error) as error:
        if isinstance(error, UnicodeError | LookupError) or "UTF8" in str(error):
            raise DataError(
                f"{path} is not {encoding} text. Save it as UTF-8, or give its --encoding."
            ) from None
        raise DataError(f"Cannot read {path}: {error}") from None
    return without_blanks(table.to_pandas(), names), separator


def without_blanks(cells: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """The cells under these names, less the blank rows, and the blank columns that have no name."""
    candidates = cells
    for place in cells:
        candidates = candidates[_blank(candidates[place])]
    kept = [
        place
        for place, name in zip(cells, names, strict=True)
        if name.strip() or not _blank(cells[place]).all()
    ]
    labels = {place: name.strip() for place, name in zip(cells, names, strict=True)}
    rows = cells.drop(candidates.index) if len(candidates) else cells
    return rows[kept].rename(columns=labels).reset_index(drop=True)


def _blank(cells: pd.Series) -> pd.Series:
    return cells.isna() | (cells.astype(str).str.strip() == "")
