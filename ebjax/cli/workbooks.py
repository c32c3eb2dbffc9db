"""Excel workbooks."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from copy import copy
from datetime import datetime
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import openpyxl
import pyarrow as pa
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils import get_column_letter

from ebjax.cli.table import HEADER_WITHIN, Table, header_matches, no_header
from ebjax.errors import DataError, check_choice, listing

_ROW = re.compile(r"<(\w+:|)row\b([^>]*?)(?:/>|>(.*?)</\1row>)", re.DOTALL)


def read_workbook(path: Path, wanted: Sequence[str], sheet: str | None) -> Table:
    content = BytesIO(path.read_bytes())
    with warnings.catch_warnings(action="ignore"):  # about features that openpyxl would not save
        book, formulas = (openpyxl.load_workbook(content, True, data_only=stored) for stored in (True, False))
        for one in (*book.worksheets, *formulas.worksheets):
            one.reset_dimensions()  # some programs declare too few
        sheet, first = _find_header(path, book, wanted, sheet)
        rows, uncomputed = {}, dict[int, str]()
        for number, (cells, written) in enumerate(zip(book[sheet], formulas[sheet], strict=True), 1):
            rows[number] = list(map(_value, cells))
            for place, (cell, formula) in enumerate(zip(cells, written, strict=True)):
                if (
                    formula.data_type == "f"
                    and cell.value is None
                    and cell.data_type == "n"
                    and number > first
                ):
                    uncomputed.setdefault(
                        place, f"{formula.value} in {formula.coordinate}, with no stored value"
                    )
    filled = [n for n, row in rows.items() if n > first and any(str(x).strip() for x in row if x is not None)]
    width = max(map(len, rows.values()))
    padded = (rows[number] + [None] * (width - len(rows[number])) for number in (first, *filled))
    by_column = list(zip(*padded, strict=True))
    names = ["" if cells[0] is None else str(cells[0]).strip() for cells in by_column]
    part = book[sheet]._worksheet_path  # openpyxl does not publish where a sheet is stored

    def append(out: Path, name: str, weights: pa.Array) -> None:
        added = {first: name, **dict(zip(filled, weights.to_pylist(), strict=True))}
        with ZipFile(content) as source, ZipFile(out, "w") as target:
            for item in source.infolist():
                stored = source.read(item)
                if item.filename == part:
                    stored = _with_cells(stored.decode(), get_column_letter(width + 1), added).encode()
                target.writestr(copy(item), stored)

    faults = {names[place]: f"the formula {formula}" for place, formula in uncomputed.items()}
    columns = pa.table([_column(cells[1:]) for cells in by_column], names)
    return Table(".xlsx", columns, append, ",", faults=faults, unportable=list(faults.values()))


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


def _value(cell: ReadOnlyCell) -> object:
    """A number that is shown with leading zeros is a code."""
    if cell.value is not None and re.fullmatch(r"00[-0\\ ]*", cell.number_format):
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


def _with_cells(xml: str, column: str, values: Mapping[int, str | float]) -> str:
    """A sheet with a cell added to these rows. Saving it with openpyxl would drop charts and formulas' values."""
    number = 0

    def extended(row: re.Match[str]) -> str:
        nonlocal number
        prefix, attributes, cells = row.groups()
        number = int(given[1]) if (given := re.search(r"\sr=.(\d+)", attributes)) else number + 1
        if (value := values.get(number)) is None:
            return row[0]
        rest = (
            f' t="inlineStr"><@is><@t>{value}</@t></@is>' if isinstance(value, str) else f"><@v>{value}</@v>"
        )
        cell = f'<@c r="{column}{number}"{rest}</@c>'.replace("@", prefix)
        return f"<{prefix}row{re.sub(r' spans=.[0-9: ]*.', '', attributes)}>{cells}{cell}</{prefix}row>"

    return _ROW.sub(extended, re.sub(r'(dimension ref="[A-Z]+\d+:)[A-Z]+', rf"\g<1>{column}", xml, count=1))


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
