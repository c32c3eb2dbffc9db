"""Reading a data file, in the format that its extension names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from ebjax.cli.numbers import MISSING_MARKS, as_text, decimal_mark, with_numbers
from ebjax.cli.text_tables import header_matches, no_header, read_delimited, without_blanks
from ebjax.core.buffers import threaded
from ebjax.errors import DataError, Error, check_choice, listing
from ebjax.frames.columns import spelling

TEXT_FORMATS = (".csv", ".tsv", ".txt")
FORMATS = (*TEXT_FORMATS, ".parquet", ".dta", ".xlsx")
EVERY_COLUMN = "(every column)"  # what a dot in a formula wants


@dataclass(frozen=True)
class Table:
    """A file's rows and columns as they were stored, to be written back beside the weights."""

    frame: pd.DataFrame
    value_labels: dict[str, dict[Any, str]] = field(default_factory=dict)  # Stata's
    variable_labels: dict[str, str] = field(default_factory=dict)
    decimal: str | None = None  # the mark in cells of text, for the formats that keep numbers there
    texts: dict[int, Any] = field(default_factory=dict)  # of the columns wanted, by place

    def for_analysis(self, wanted: Sequence[str], numeric: Sequence[str]) -> pd.DataFrame:
        """The frame with the `wanted` columns read, and under those names whatever their case in the file.

        A column whose values all have Stata labels becomes categories, unless it has to be `numeric`.
        """
        frame, renamed = with_numbers(self.frame, self.texts, self.decimal or "."), {}
        for name in wanted:
            alike = [other for other in frame.columns if spelling(other) == spelling(name)]
            if name not in frame and len(alike) == 1 and alike[0] not in wanted:
                renamed[alike[0]] = name
        for name, labels in self.value_labels.items():
            if renamed.get(name, name) not in numeric and frame[name].dropna().isin(list(labels)).all():
                distinct = len(set(map(spelling, labels.values()))) == len(labels)
                names = {code: label if distinct else f"{code} {label}" for code, label in labels.items()}
                frame[name] = frame[name].astype("category").cat.rename_categories(names)
        for place in self.texts:
            if isinstance((values := frame.iloc[:, place]).dtype, pd.StringDtype):
                frame.isetitem(place, values.mask(values.isin(MISSING_MARKS)))
        # A column with no name is a row number, which a dot in the formula must not take in.
        return frame.rename(columns=renamed).drop(columns="", errors="ignore")

    def typed(self) -> pd.DataFrame:
        """The frame for a format that has types: columns that are all numbers in text become numbers."""
        frame = self.frame.infer_objects()
        places = [place for place, dtype in enumerate(frame.dtypes) if isinstance(dtype, pd.StringDtype)]
        if self.decimal is None:
            return frame
        return with_numbers(frame, {place: as_text(frame.iloc[:, place]) for place in places}, self.decimal)


def _of_text(cells: pd.DataFrame, separator: str, wanted: Sequence[str], decimal: str | None) -> Table:
    """Only the columns that are used may say what the decimal mark is."""
    used = set(map(spelling, wanted))
    places = [place for place, name in enumerate(cells) if EVERY_COLUMN in wanted or spelling(name) in used]
    texts = dict(
        zip(places, threaded(lambda place: as_text(cells.iloc[:, place]), places, cells.size), strict=True)
    )
    mark = decimal or decimal_mark({cells.columns[place]: text for place, text in texts.items()}, separator)
    return Table(cells, decimal=mark, texts=texts)


def format_of(path: Path) -> str:
    check_choice(f"The extension of {path}", path.suffix.lower(), FORMATS)
    return path.suffix.lower()


def read_table(
    path: Path,
    wanted: Sequence[str],
    encoding: str = "utf-8",
    decimal: str | None = None,
    sheet: str | None = None,
) -> Table:
    """`wanted` are the columns that the command names, which show where the header is."""
    kind = format_of(path)
    path.stat()  # so that every format reports an absent file alike
    if kind in TEXT_FORMATS:
        return _of_text(*read_delimited(path, wanted, encoding), wanted, decimal)
    try:
        if kind == ".xlsx":
            return _of_text(_read_workbook(path, wanted, sheet), ",", wanted, decimal)
        if kind == ".dta":
            return _read_stata(path)
        frame = pd.read_parquet(path)
        index = [name for name in frame.index.names if name is not None and name not in frame]
        return Table((frame.reset_index(index) if index else frame).reset_index(drop=True))
    except (Error, OSError):
        raise
    except Exception as error:  # each library has its own exceptions for a damaged file
        raise DataError(f"{path} is not a readable {kind} file: {error}") from None


def _read_stata(path: Path) -> Table:
    with pd.read_stata(path, iterator=True, convert_categoricals=False) as reader:
        frame, sets = reader.read(), reader.value_labels()
        # pandas does not publish which set of labels belongs to which column.
        used = {
            name: sets[label]
            for name, label in zip(frame.columns, reader._lbllist, strict=True)
            if label in sets
        }
        labels = {name: {int(code): text for code, text in one.items()} for name, one in used.items()}
        return Table(frame, labels, reader.variable_labels())


def _read_workbook(path: Path, wanted: Sequence[str], sheet: str | None) -> pd.DataFrame:
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    if sheet is not None:
        check_choice("--sheet", sheet, sheets)
        sheets = {sheet: sheets[sheet]}
    scores = {
        name: [header_matches(row, wanted) for row in cells.head(50).to_numpy()]
        for name, cells in sheets.items()
    }
    most = max(max(rows, default=0) for rows in scores.values())
    if not most:
        raise no_header(path, wanted, next(iter(sheets.values())).head(50).to_numpy().tolist())
    if len(found := [name for name, rows in scores.items() if most in rows]) > 1:
        raise DataError(
            f"The sheets {listing(found)} of {path} all have those columns. Pick one with --sheet."
        )
    cells, header = sheets[found[0]], scores[found[0]].index(most)
    body = cells.iloc[header + 1 :]
    return without_blanks(body.mask(body == ""), list(map(str, cells.iloc[header])))
