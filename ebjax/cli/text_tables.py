"""Tables of text, as people save them."""

import csv
import gzip
import re
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ebjax.cli.table import HEADER_WITHIN, Table, header_matches, no_header
from ebjax.errors import DataError

_FORMULA = r"^([=@\t\r]|[-+].*[^\d.,eE+-]|[-+].*\d[-+])"  # what a spreadsheet would run
_LINE_BREAK = re.compile(r"\r\n?|\n")
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")
_BATCH = 4096  # rows held as Python strings at a time


def _open(path: Path, mode: str, encoding: str) -> IO[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, f"{mode}t", encoding=encoding, newline="")  # type: ignore[return-value]


def read_text(path: Path, kind: str, wanted: Sequence[str], encoding: str) -> Table:
    try:
        with _open(path, "r", encoding) as file:
            lines = file.readlines()
    except UnicodeError, LookupError:
        raise DataError(f"{path} is not {encoding} text. Save it as UTF-8, or give its --encoding.") from None
    csv.field_size_limit(2**31 - 1)
    bare = [line.lstrip("\ufeff") for line in lines[:1]] + lines[1:]
    separator, first = _find_header(path, bare[:HEADER_WITHIN], wanted)
    padded = f"{separator} " in bare[first] or any(f'{separator} "' in line for line in lines)
    reader = csv.reader(bare[first:], delimiter=separator, skipinitialspace=padded, strict=True)
    batches, batch, ends, blanks, done = [], [], list[int](), [], first
    try:
        names = [name.strip() for name in next(reader)]
        done = header_end = first + reader.line_num
        for row in reader:
            if not "".join(row).strip(" \t\x1a"):
                blanks += [done + 1] * (len(row) == len(names) > 1)
            else:
                # R's write.table gives the row names no header. Between commas, a split number looks alike.
                if not ends and len(row) == len(names) + 1 and row[-1]:
                    names = [""] * (separator != "," or lines[done].startswith('"')) + names
                if len(row) != len(names):
                    raise csv.Error(f"Expected {len(names)} columns, got {len(row)}")
                if first + reader.line_num > done + 1 and _swallowed_rows(row, separator):
                    raise DataError(
                        f"Line {done + 1} of {path}, {lines[done].strip()[:200]!r}, has a quote mark that would "
                        f"join it to every row up to line {first + reader.line_num}. Replace both marks with what "
                        "they stand for. If it really is one cell, remove its line breaks."
                    )
                batch.append(row)
                ends.append(first + reader.line_num)
            if len(batch) == _BATCH:
                batches.append(_by_column(batch, names))
                batch = []
            done = first + reader.line_num
    except csv.Error as error:
        raise DataError(
            f"Cannot read line {done + 1} of {path}, {lines[done].strip()[:200]!r}: {error}. "
            "Check its separators, and that every quote is closed."
        ) from None

    def append(out: Path, name: str, weights: pa.Array) -> None:
        cells = [f'"{cell}"' if separator in cell else cell for cell in weights.to_pylist()]
        added = {header_end: name, **dict.fromkeys(blanks, ""), **dict(zip(ends, cells, strict=True))}
        with _open(out, "w", encoding) as file:
            for number, line in enumerate(lines, 1):
                text = line.rstrip("\r\n")
                file.write(
                    f"{text}{separator}{added[number]}{line[len(text) :]}" if number in added else line
                )

    return Table(kind, pa.Table.from_batches([*batches, _by_column(batch, names)]), append, separator)


def _swallowed_rows(row: list[str], separator: str) -> bool:
    """Whether a cell of several lines is really the rows between two stray quotes, such as ditto marks.

    Its first line would then be the rest of one row, and its last line the start of another.
    """
    for place, cell in enumerate(row):
        lines = [line.split(separator) for line in _LINE_BREAK.split(cell)]
        if len(lines) == 1 or len(lines[0]) < len(row) - place or len(lines[-1]) < place + 1:
            continue
        quotes_stand_alone = not lines[0][0].strip() and not lines[-1][-1].strip()
        if quotes_stand_alone and len(row) > 1:
            return True
        # Prose has commas too, but rarely just a row's worth, with a bare number between them.
        exact = len(lines[0]) + len(lines[-1]) == len(row) + 1
        has_numbers = any(_NUMBER.fullmatch(part) for part in (*lines[0][1:], *lines[-1][:-1]))
        whole_rows_between = len(lines) > 2 and all(len(line) == len(row) > 2 for line in lines[1:-1])
        if exact and (has_numbers or whole_rows_between):
            return True
    return False


def _find_header(path: Path, lines: Sequence[str], wanted: Sequence[str]) -> tuple[str, int]:
    """The separator and the line that show most of the `wanted` names."""
    rows = {
        (separator, first): next(csv.reader(lines[first:], delimiter=separator, skipinitialspace=True))
        for first in range(len(lines))
        for separator in ",;\t| "
    }
    if not any(header_matches(cells, wanted) for cells in rows.values()):
        raise no_header(path, wanted, rows.values())
    return max(rows, key=lambda key: (header_matches(rows[key], wanted), key[0] != " ", len(rows[key])))


def _by_column(rows: list[list[str]], names: list[str]) -> pa.RecordBatch:
    cells = pa.array(rows, pa.list_(pa.string())).flatten()
    return pa.record_batch(
        [cells.take(np.arange(j, len(cells), len(names))) for j in range(len(names))], names
    )


def write_text(columns: pa.Table, path: Path, separator: str) -> None:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""

    def inert(values: pa.Array) -> list[str | None]:
        text = values.cast(pa.string())
        if values.type == pa.string():
            text = pc.replace_substring_regex(text, f"(?s){_FORMULA}", r"'\1", max_replacements=1)
        return text.to_pylist()

    with _open(path, "w", "utf-8") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(inert(pa.array(columns.column_names)))
        for batch in columns.to_batches(_BATCH):
            writer.writerows(zip(*map(inert, batch.columns), strict=True))
