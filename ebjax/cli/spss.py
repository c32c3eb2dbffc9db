"""A .sav file's WEIGHT BY, which pyreadstat neither reports nor writes.

The header points to one of the variable records that follow it. A column of text takes several records and
a column of numbers takes one, so the weight is known here by its place among the columns of numbers.
"""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

# Offsets in the header, in bytes.
_LAYOUT_CODE_AT = 64
_WEIGHT_AT = 76
_RECORDS_AT = 176

_LAYOUT_CODES = (2, 3)
_VARIABLE_RECORD = 2
_FORMATS_AND_NAME = 16  # bytes


def weighted_by(path: Path, numeric: Sequence[str]) -> str | None:
    """`numeric` are the file's columns of numbers, in order."""
    with path.open("rb") as file:
        order = _byte_order(file)
        file.seek(_WEIGHT_AT)
        (record,) = struct.unpack(f"{order}i", file.read(4))
        if record <= 0:
            return None
        return dict(zip(_numeric_records(file, order), numeric, strict=True)).get(record)


def set_weighted_by(path: Path, place: int) -> None:
    """`place` is the weight's among the columns of numbers, from 0."""
    with path.open("rb+") as file:
        order = _byte_order(file)
        record = _numeric_records(file, order)[place]
        file.seek(_WEIGHT_AT)
        file.write(struct.pack(f"{order}i", record))


def _byte_order(file: BinaryIO) -> str:
    file.seek(_LAYOUT_CODE_AT)
    return "<" if int.from_bytes(file.read(4), "little") in _LAYOUT_CODES else ">"


def _numeric_records(file: BinaryIO, order: str) -> list[int]:
    """Their numbers among all the variable records, from 1."""
    file.seek(_RECORDS_AT)
    text_widths: list[int] = []
    while True:
        kind, text_width, has_label, missing_values = struct.unpack(f"{order}4i", file.read(16))
        if kind != _VARIABLE_RECORD:
            return [number for number, width in enumerate(text_widths, 1) if width == 0]
        text_widths.append(text_width)
        file.read(_FORMATS_AND_NAME)
        if has_label:
            (length,) = struct.unpack(f"{order}i", file.read(4))
            file.read(length + -length % 4)  # padded to a multiple of 4
        file.read(8 * abs(missing_values))  # negative for a range
