"""Excel workbooks."""

import math
import re
import warnings
from collections.abc import Sequence
from datetime import datetime, time, timedelta
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
import pyarrow as pa
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils.datetime import to_excel

from ebjax.cli.durations import clock_text
from ebjax.cli.sheet_layout import Layout
from ebjax.cli.table import HEADER_WITHIN, Table, header_matches, no_header
from ebjax.errors import DataError, check_choice, listing

_LITERAL = re.compile(r'"[^"]*"|\\.|\[[^]]*]')  # in a number format
_LONGEST_DURATION = 366  # days; a larger number that shows only its time of day is a date


def read_workbook(path: Path, wanted: Sequence[str], sheet: str | None) -> Table:
    content = BytesIO(path.read_bytes())
    rows: dict[int, list[object]] = {}
    uncomputed: dict[int, str] = {}
    occupied = set()  # the columns that hold something: an empty cell may be stored for its style
    with warnings.catch_warnings(action="ignore"):  # about features that openpyxl would not save
        book = openpyxl.load_workbook(content, read_only=True, data_only=True)
        formulas = openpyxl.load_workbook(content, read_only=True, data_only=False)
        for one in (*book.worksheets, *formulas.worksheets):
            one.reset_dimensions()  # some programs declare too few
        sheet, first = _find_header(path, book, wanted, sheet)
        for number, (cells, written) in enumerate(zip(book[sheet], formulas[sheet], strict=True), 1):
            if number < first:
                continue
            rows[number] = [_value(cell, book.epoch) for cell in cells]
            for place, (cell, formula) in enumerate(zip(cells, written, strict=True)):
                if formula.value not in (None, ""):
                    occupied.add(place + 1)
                if (
                    formula.data_type == "f"
                    and cell.value is None
                    and cell.data_type == "n"
                    and number > first
                ):
                    fault = f"the formula {formula.value} in {formula.coordinate}, with no stored value"
                    uncomputed.setdefault(place, fault)
    width = max(occupied)
    part = book[sheet]._worksheet_path  # openpyxl does not publish where a sheet is stored
    used = [column for column, name in enumerate(rows[first], 1) if header_matches([name], wanted)]
    layout = Layout(content, part, book.sheetnames.index(sheet), first, used, occupied)
    left_out = {first, *layout.totals_rows()}
    filled = [number for number, row in rows.items() if number not in left_out and not _is_blank(row)]
    padded = ((rows[number] + [None] * width)[:width] for number in (first, *filled))
    by_column = list(zip(*padded, strict=True))
    names = ["" if cells[0] is None else str(cells[0]).strip() for cells in by_column]

    def append(out: Path, name: str, weights: pa.Array) -> None:
        layout.write_with_column(out, name, dict(zip(filled, weights.to_pylist(), strict=True)))

    faults = {names[place]: fault for place, fault in uncomputed.items()}
    columns = pa.table([_column(cells[1:]) for cells in by_column], names)
    return Table(".xlsx", columns, append, ",", faults=faults, unportable=list(faults.values()))


def _is_blank(row: Sequence[object]) -> bool:
    return not any(str(value).strip() for value in row if value is not None)


def _find_header(
    path: Path, book: openpyxl.Workbook, wanted: Sequence[str], sheet: str | None
) -> tuple[str, int]:
    """The sheet and the row that show most of the `wanted` names."""
    heads = {one.title: list(islice(one.values, HEADER_WITHIN)) for one in book.worksheets}
    if sheet is not None:
        check_choice("--sheet", sheet, heads)
        heads = {sheet: heads[sheet]}
    scores = {name: [header_matches(row, wanted) for row in rows] for name, rows in heads.items()}
    if not (most := max(max(rows, default=0) for rows in scores.values())):
        raise no_header(path, wanted, next(iter(heads.values())))
    if len(found := [name for name, rows in scores.items() if most in rows]) > 1:
        raise DataError(
            f"The sheets {listing(found)} of {path} all have those columns. Pick one with --sheet."
        )
    return found[0], scores[found[0]].index(most) + 1


def _value(cell: ReadOnlyCell, epoch: datetime) -> object:
    """A number that is shown with leading zeros is a code, and one that is shown as a time is a duration."""
    if isinstance(cell.value, time | timedelta | datetime):
        days = to_excel(cell.value, epoch)
        shows_a_date = re.search("(?i)[dy]", _LITERAL.sub("", cell.number_format))
        # Under the format h:mm, openpyxl gives 25 hours as a moment in January 1900.
        if not isinstance(cell.value, datetime) or (not shows_a_date and 0 <= days < _LONGEST_DURATION):
            return clock_text(days)
    elif cell.value is not None and re.fullmatch(r"00[-0\\ ]*", cell.number_format):
        digits = str(cell.value).removesuffix(".0")
        return digits.zfill(cell.number_format.count("0")) if digits.isdigit() else cell.value
    return cell.value


def _column(values: Sequence[Any]) -> pa.Array:
    """Numbers, dates or truth values if all are; else text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds in ({bool}, {datetime}) or (kinds == {int} and all(abs(x or 0) < 2**63 for x in values)):
        return pa.array(values)
    if kinds <= {int, float}:
        return pa.array([x if x is None else float(x) for x in values], pa.float64())
    return pa.array([x if x is None else str(x) for x in values], pa.string())


def write_workbook(columns: pa.Table, path: Path) -> None:
    if len(columns) >= 2**20 or columns.num_columns > 2**14:
        raise ValueError("a sheet holds 1,048,576 rows of 16,384 columns")
    book = openpyxl.Workbook()
    for place, (name, values) in enumerate(zip(columns.column_names, columns.columns, strict=True), 1):
        for number, value in enumerate([name, *values.to_pylist()], 1):
            if value in (math.inf, -math.inf):
                raise ValueError(f"a sheet cannot hold the infinity in column {name!r}")
            # openpyxl would round a float to 16 digits, and take text that starts with = for a formula.
            if value == value:
                cell = book.active.cell(number, place, repr(value) if isinstance(value, float) else value)
                if isinstance(value, float | str):
                    cell.data_type = "n" if isinstance(value, float) else "s"
    book.save(path)
