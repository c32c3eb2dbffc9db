"""Stata, SPSS and SAS files, whose columns carry labels, display formats and codes for missing values."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat

from ebjax.cli.stata import with_variable
from ebjax.cli.table import Table

READERS: dict[str, Callable[..., tuple[pd.DataFrame, Any]]] = {
    ".dta": partial(pyreadstat.read_dta, user_missing=True),
    ".sav": partial(pyreadstat.read_sav, user_missing=True),
    ".sas7bdat": partial(pyreadstat.read_sas7bdat, user_missing=True),
    ".xpt": pyreadstat.read_xport,
}
WRITERS: dict[str, Callable[..., None]] = {
    ".dta": pyreadstat.write_dta,
    ".sav": pyreadstat.write_sav,
    ".xpt": pyreadstat.write_xport,
}
_SPSS_METADATA = "variable_value_labels", "missing_ranges", "variable_display_width", "variable_measure"
# By display format: what a date counts from, and how many of which unit make one step.
_SAS_DATES = [
    (r"DATETIME|DATEAMPM|(E|B|IS)8601DT", "1960-01-01", 1000, "ms"),
    (r"DATE|YYM|YYQ|MMDDYY|DDMMYY|MMYY|MONYY|W\w+DAT[EX]|JULIAN|(E|B|IS)8601DA", "1960-01-01", 1, "D"),
]
_DATES = {
    ".dta": [
        (r"%-?t[cC]", "1960-01-01", 1, "ms"),
        (r"%-?t?d", "1960-01-01", 1, "D"),
        (r"%-?tw", "1960", 1, "W"),
        *((f"%-?t{unit}", "1960-01", months, "M") for unit, months in zip("mqh", (1, 3, 6), strict=True)),
    ],
    ".sav": [(r"[AEJS]?DATE|QYR|MOYR|WKYR|YMDHMS", "1582-10-14", 1000, "ms")],
}


def read_labelled(path: Path, kind: str, encoding: str | None = None) -> Table:
    stored, about = READERS[kind](str(path), disable_datetime_conversion=True, encoding=encoding)
    formats = {name: shown for name, shown in about.original_variable_types.items() if shown}
    columns, unportable = {}, []
    for name, values in stored.items():
        declared = values.isin(about.missing_user_values.get(name, []))
        for bounds in about.missing_ranges.get(name, []):
            declared |= values.between(bounds["lo"], bounds["hi"])
        unportable += [f"the codes for missing values in {name!r}"] * bool(declared.any())
        if about.readstat_variable_types[name] == "string":
            columns[name] = pa.array(values.mask(declared | (values == "")), pa.string(), from_pandas=True)
        else:
            columns[name] = _dated(values.mask(declared).to_numpy(float), kind, formats.get(name, ""))
    described = {name: label for name, label in about.column_names_to_labels.items() if label}
    title = about.file_label or ""

    def append(out: Path, name: str, weights: pa.Array) -> None:
        if kind == ".dta":
            out.write_bytes(with_variable(path.read_bytes(), name, weights.to_numpy()))
            return
        if kind == ".sav":
            own: dict[str, object] = {key: getattr(about, key) for key in _SPSS_METADATA} | {
                "note": about.notes or None
            }
        else:
            newer = len(name) > 8 or b"LIBV8" in path.read_bytes()[:80]
            own = {"table_name": about.table_name, "file_format_version": 8 if newer else 5}
        frame = stored.assign(**{name: weights.to_numpy()})
        for text, shown in formats.items():  # pyreadstat makes a string as wide as its longest value
            if kind == ".sav" and (width := re.fullmatch(r"A(\d+)", shown)):
                frame.loc[0, text] = frame.loc[0, text].encode().ljust(int(width[1])).decode()
        WRITERS[kind](frame, str(out), title, described, variable_format=formats, **own)

    return Table(
        kind,
        pa.table(columns),
        append,
        value_labels=about.variable_value_labels,
        variable_labels=described,
        file_label=title,
        unportable=unportable,
    )


def _dated(numbers: np.ndarray, kind: str, shown: str) -> pa.Array:
    """Dates, if the display format says that the numbers are."""
    for pattern, origin, step, unit in _DATES.get(kind, _SAS_DATES):
        if re.match(pattern, shown):
            steps = (np.round if unit == "ms" else np.floor)(np.nan_to_num(numbers) * step).astype(np.int64)
            if unit == "W":  # Stata's years have 52 weeks, and each starts on 1 January
                dates = (np.datetime64(origin) + steps // 52).astype("M8[D]") + 7 * (steps % 52)
            else:
                dates = np.datetime64(origin, unit) + steps  # type: ignore[call-overload]
            timed = (dates != dates.astype("M8[D]")).any(where=~np.isnan(numbers))
            return pa.array(dates.astype("M8[ms]" if timed else "M8[D]"), mask=np.isnan(numbers))
    whole = not (np.abs(numbers) > 2**53).any() and not (numbers % 1 > 0).any()
    return pa.array(numbers, from_pandas=True).cast(pa.int64() if whole else pa.float64())


def write_labelled(columns: pa.Table, source: Table, path: Path, kind: str) -> None:
    frame = pd.DataFrame(
        {name: columns[name].to_pandas(timestamp_as_object=True) for name in columns.column_names}
    )
    labels = {"variable_value_labels": dict(source.value_labels)} if source.value_labels else {}
    WRITERS[kind](frame, str(path), source.file_label, dict(source.variable_labels), **labels)
