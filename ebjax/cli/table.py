"""A file's table, whatever its format."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from ebjax.errors import DataError, listing
from ebjax.frames.columns import spelling

HEADER_WITHIN = 50  # rows
Labels = Mapping[float | str, str]  # a column's value labels, by code


@dataclass(frozen=True)
class Table:
    kind: str  # the extension that names its format
    columns: pa.Table
    # Writes the file as it came, with one more column of this name.
    append: Callable[[Path, str, pa.Array], None]
    # In text and in workbooks, text may be numbers: what separates the cells, and the decimal mark.
    separator: str | None = None
    decimal: str = "."
    numbers: Mapping[int, pa.Array] = field(default_factory=dict)  # the text that was used as numbers
    notices: Sequence[str] = ()  # how text that could mean two things was read
    value_labels: Mapping[str, Labels] = field(default_factory=dict)
    variable_labels: Mapping[str, str] = field(default_factory=dict)
    file_label: str = ""
    users_formats: Mapping[str, str] = field(default_factory=dict)  # SAS's: labels that are in another file
    weighted_by: str | None = None  # SPSS's WEIGHT BY
    faults: Mapping[str, str] = field(default_factory=dict)  # why a column cannot be used
    unportable: Sequence[str] = ()  # what no other format would keep


def header_matches(cells: Iterable[object], wanted: Sequence[str]) -> int:
    return len(set(map(spelling, cells)) & set(map(spelling, wanted)))


def no_header(path: Path, wanted: Sequence[str], rows: Iterable[Sequence[object]]) -> DataError:
    first = next((row for row in rows if any(cell and str(cell).strip() for cell in row)), None)
    if first is None:
        return DataError(f"{path} is empty.")
    return DataError(f"{path} has no header row with {listing(wanted)}. It starts with {listing(first, 20)}.")
