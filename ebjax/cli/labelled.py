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

from ebjax.cli import sas, spss
from ebjax.cli.stata import with_variable
from ebjax.cli.stored_dates import as_dates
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

# pyreadstat names a .dta format by the Stata that brought it. Only Stata/MP opens 119, which is for wide tables.
_FORMAT_118 = 14
_FORMAT_119 = 15
_MOST_COLUMNS_IN_118 = 32_767


def read_labelled(path: Path, kind: str, encoding: str | None = None) -> Table:
    if kind == ".xpt":
        sas.require_one_member(path)
    stored, about = READERS[kind](str(path), disable_datetime_conversion=True, encoding=encoding)
    formats = {name: shown for name, shown in about.original_variable_types.items() if shown}
    numeric = [name for name in stored if about.readstat_variable_types[name] != "string"]
    columns = {}
    unportable = []
    for name, values in stored.items():
        declared = _declared_missing(values, about)
        if declared.any():
            unportable.append(f"the codes for missing values in {name!r}")
        if name in numeric:
            numbers = values.mask(declared).to_numpy(float)
            dates = as_dates(numbers, kind, formats.get(name, ""))
            columns[name] = _whole_if_all_are(numbers) if dates is None else dates
        else:
            columns[name] = pa.array(values.mask(declared | (values == "")), pa.string(), from_pandas=True)
    described = {name: label for name, label in about.column_names_to_labels.items() if label}
    title = about.file_label or ""
    weighted_by = spss.weighted_by(path, numeric) if kind == ".sav" else None
    if weighted_by:
        unportable.append(f"WEIGHT BY {weighted_by}")

    def append(out: Path, name: str, weights: pa.Array) -> None:
        if kind == ".dta":
            out.write_bytes(with_variable(path.read_bytes(), name, weights.to_numpy()))
            return
        frame = stored.assign(**{name: weights.to_numpy()})
        if kind == ".sav":
            _pad_text(frame, formats)
            own = {key: getattr(about, key) for key in _SPSS_METADATA}
            own["note"] = about.notes or None
        else:
            version = 8 if sas.is_version_8(path) else sas.transport_version(frame, described, formats)
            own = {"table_name": about.table_name, "file_format_version": version}
        WRITERS[kind](frame, str(out), title, described, variable_format=formats, **own)
        if weighted_by:
            spss.set_weighted_by(out, numeric.index(weighted_by))

    return Table(
        kind,
        pa.table(columns),
        append,
        value_labels=about.variable_value_labels,
        variable_labels=described,
        file_label=title,
        users_formats=sas.users_formats(formats) if kind in (".sas7bdat", ".xpt") else {},
        weighted_by=weighted_by,
        unportable=unportable,
    )


def _declared_missing(values: pd.Series, about: Any) -> pd.Series:
    declared = values.isin(about.missing_user_values.get(values.name, []))
    for bounds in about.missing_ranges.get(values.name, []):
        declared |= values.between(bounds["lo"], bounds["hi"])
    return declared


def _whole_if_all_are(numbers: np.ndarray) -> pa.Array:
    whole = not (np.abs(numbers) > 2**53).any() and not (numbers % 1 > 0).any()
    return pa.array(numbers, from_pandas=True).cast(pa.int64() if whole else pa.float64())


def _pad_text(frame: pd.DataFrame, formats: dict[str, str]) -> None:
    """To its width in SPSS, since pyreadstat makes a column of text as wide as its longest value."""
    for name, shown in formats.items():
        if width := re.fullmatch(r"A(\d+)", shown):
            frame.loc[0, name] = frame.loc[0, name].encode().ljust(int(width[1])).decode()


def write_labelled(columns: pa.Table, source: Table, path: Path, kind: str) -> None:
    frame = pd.DataFrame(
        {name: columns[name].to_pandas(timestamp_as_object=True) for name in columns.column_names}
    )
    own: dict[str, Any] = {}
    if source.value_labels:
        own["variable_value_labels"] = dict(source.value_labels)
    if kind == ".dta":
        own["version"] = _FORMAT_118 if columns.num_columns <= _MOST_COLUMNS_IN_118 else _FORMAT_119
    if kind == ".xpt":
        own["variable_format"] = dict(source.users_formats)  # all that ties a column to its labels
        own["file_format_version"] = sas.transport_version(
            frame, source.variable_labels, source.users_formats
        )
    WRITERS[kind](frame, str(path), source.file_label, dict(source.variable_labels), **own)
