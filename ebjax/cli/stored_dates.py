"""Stata, SPSS and SAS store a date as a number, which only its display format tells from any other."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ebjax.cli.sas import DATE_FORMATS, DATETIME_FORMATS

_WEEKS_IN_A_YEAR = 52  # in Stata, where each year's first week starts on 1 January


class _Calendar(NamedTuple):
    formats: str  # a pattern for the display formats that use it
    origin: str
    step: int  # how many of `unit` a stored 1 stands for
    unit: str


_SAS = [
    _Calendar(rf"({DATETIME_FORMATS})[\d.]*$", "1960-01-01", 1000, "ms"),
    _Calendar(rf"({DATE_FORMATS})[\d.]*$", "1960-01-01", 1, "D"),
]
_CALENDARS = {
    ".dta": [
        _Calendar(r"%-?t[cC]", "1960-01-01", 1, "ms"),
        _Calendar(r"%-?t?d", "1960-01-01", 1, "D"),
        _Calendar(r"%-?tw", "1960", 1, "W"),
        _Calendar(r"%-?tm", "1960-01", 1, "M"),
        _Calendar(r"%-?tq", "1960-01", 3, "M"),
        _Calendar(r"%-?th", "1960-01", 6, "M"),
    ],
    ".sav": [_Calendar(r"[AEJS]?DATE|QYR|MOYR|WKYR|YMDHMS", "1582-10-14", 1000, "ms")],
    ".sas7bdat": _SAS,
    ".xpt": _SAS,
}


def as_dates(numbers: np.ndarray, kind: str, shown: str) -> pa.Array | None:
    """None unless the display format `shown` says that the numbers are dates."""
    calendar = next((one for one in _CALENDARS[kind] if re.match(one.formats, shown)), None)
    if calendar is None:
        return None
    missing = np.isnan(numbers)
    to_whole = np.round if calendar.unit == "ms" else np.floor
    steps = to_whole(np.nan_to_num(numbers) * calendar.step).astype(np.int64)
    origin = np.datetime64(calendar.origin)
    if calendar.unit == "W":
        years, weeks = np.divmod(steps, _WEEKS_IN_A_YEAR)
        new_years_days = (origin + years.astype("m8[Y]")).astype("M8[D]")
        dates = new_years_days + weeks.astype("m8[W]")
    else:
        dates = origin + steps.astype(f"m8[{calendar.unit}]")
    has_times = (dates != dates.astype("M8[D]")).any(where=~missing)
    return pa.array(dates.astype("M8[ms]" if has_times else "M8[D]"), mask=missing)
