"""Durations and times of day, as spreadsheets show them: 25:30:00."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ebjax.cli.numbers import all_match, most_match
from ebjax.errors import DataError
from ebjax.frames.columns import quoted

_CLOCK = r"(?P<sign>-?)(?P<hours>\d+):(?P<minutes>[0-5]\d):(?P<seconds>[0-5]\d(?:\.\d+)?)"
_CLOCK_LIKE = r"(?i)-?\d+:[0-5]\d(:[0-5]\d)?([.,]\d+)?( ?[ap]m)?"
_MILLISECONDS_IN_A_DAY = 86_400_000  # a spreadsheet keeps nothing finer


def clock_text(days: float) -> str:
    seconds, milliseconds = divmod(round(abs(days) * _MILLISECONDS_IN_A_DAY), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    sign = "-" if days < 0 else ""
    return f"{sign}{hours:02}:{minutes:02}:{seconds:02}.{milliseconds:03}".removesuffix(".000")


def as_durations(name: str, text: pa.Array) -> pa.Array | None:
    """None unless most cells look like times. 1:30 is refused, since it may be hours or minutes."""
    cells = text.drop_null()
    if not most_match(cells, _CLOCK_LIKE):
        return None
    if not all_match(cells, _CLOCK):
        odd = next(cell for cell in cells.to_pylist() if not re.fullmatch(_CLOCK, cell))
        raise DataError(
            f"Column {name!r} looks like times, but has {odd!r}. Write hours, minutes and seconds, as in "
            f"13:30:00, or write C({quoted(name)}) if they are categories."
        )
    parts = pc.extract_regex(text, _CLOCK)
    hours, minutes, seconds = (
        pc.struct_field(parts, unit).cast(pa.float64()).to_numpy() for unit in ("hours", "minutes", "seconds")
    )
    sign = np.where(pc.struct_field(parts, "sign").to_numpy() == "-", -1, 1)
    microseconds = np.round(1e6 * sign * (3600 * hours + 60 * minutes + seconds))
    return pa.array(microseconds, from_pandas=True).cast(pa.int64()).cast(pa.duration("us"))
