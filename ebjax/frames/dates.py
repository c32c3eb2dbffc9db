"""Dates and durations, as numbers of days."""

import re
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d.*)?")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE_LIKE = re.compile(
    rf"(\d\d?([-/.])\d\d?\2\d{{4}}|\d{{4}}([-/.])\d\d?\3\d\d?|\d\d?/\d\d?/\d\d"
    rf"|\d\d?[- ]?{_MONTH}[- ]?\d\d(\d\d)?|{_MONTH} \d\d?,? \d{{4}})([T ]\d.*)?",
    re.IGNORECASE,
)


def day_number(value: object) -> float:
    """The days since 1970 of a date or its ISO text, or the days in a duration; otherwise NaN."""
    if isinstance(value, timedelta):
        return value / timedelta(days=1)
    if not isinstance(value, str | date | np.datetime64) or not _ISO.fullmatch(text := str(value).strip()):
        return np.nan
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return np.nan
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) / timedelta(days=1)


def has_time_dtype(values: pd.Series) -> bool:
    return values.dtype.kind in "mM" or isinstance(values.dtype, pd.PeriodDtype)


def as_days(values: pd.Series) -> NDArray[np.float64]:
    """Of a column that `has_time_dtype`."""
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.to_timestamp()
    if isinstance(values.dtype, pd.ArrowDtype):
        values = values.array.__arrow_array__().to_pandas(date_as_object=False)
    unit = f"{values.dtype.kind}8[us]"
    times = values.to_numpy(unit, na_value=np.array("NaT", unit)[()])
    return (times - np.zeros((), unit)) / np.timedelta64(1, "D")


def holds_days(values: pd.Series) -> bool:
    """Whether a column that was read as numbers had dates or durations."""
    return has_time_dtype(values) or not np.isnan(day_number(_first_present(values)))


def holds_dates(values: pd.Series) -> bool:
    """The same, but for durations."""
    return holds_days(values) and not isinstance(_first_present(values), timedelta)


def _first_present(values: pd.Series) -> object:
    return next((value for value in values if pd.notna(value) and str(value).strip()), None)
