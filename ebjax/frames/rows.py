"""Which rows a fit uses, and their columns. No row is left out unasked."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError, check_choice, listing
from ebjax.frames.columns import (
    Categories,
    Variable,
    Vector,
    aligned,
    as_numbers,
    count,
    missing_rows,
    read_groups,
    require_complete,
    subset,
)
from ebjax.frames.dates import holds_days
from ebjax.frames.missing_codes import as_written, find_codes
from ebjax.runtime.machine import threaded

MISSING = ("raise", "drop", "indicator")
BEFORE_FITTING = "Drop or fill those rows before fitting, so that the weights balance the rows that count."


@dataclass(frozen=True)
class Rows:
    data: pd.DataFrame  # all of it
    kept: Vector | None  # positions in `data`; None for all
    covariates: dict[str, Variable]
    roles: dict[str, Any]  # the treatment, weights and strata, by option name
    named: dict[str, Hashable]  # the column of each role that was given by name
    incomplete: list[str]  # covariates with missing values left in them
    notes: tuple[str, ...] = ()
    outliers: str = "raise"

    def __len__(self) -> int:
        return len(self.data if self.kept is None else self.kept)

    def labels(self, rows: Any) -> pd.Index:
        return self.data.index[rows if self.kept is None else self.kept[rows]]

    def without(self, dropped: Vector, note: str) -> "Rows":
        if not dropped.any():
            return self
        if dropped.all():
            raise DataError(f"No rows are left. {note}")
        stay = np.flatnonzero(~dropped)
        covariates, roles = (
            {k: subset(v, stay) for k, v in part.items()} for part in (self.covariates, self.roles)
        )
        incomplete = [name for name in self.incomplete if missing_rows(name, covariates[name]) is not None]
        kept = stay if self.kept is None else self.kept[stay]
        return replace(
            self,
            kept=kept,
            covariates=covariates,
            roles=roles,
            incomplete=incomplete,
            notes=(*self.notes, note),
        )

    def series(self, given: Any, role: str) -> pd.Series:
        """Another column, in these rows."""
        series = aligned(self.data, given, role)
        return series if self.kept is None else series.iloc[self.kept]

    def refuse_codes(
        self, columns: Mapping[Any, Variable], remedy: str = "drop or fill those rows before fitting"
    ) -> None:
        """Unless the fit keeps outliers, no code for a missing value may be averaged."""
        numeric = {name: x for name, x in columns.items() if not isinstance(x, Categories)}
        if self.outliers == "keep":
            return
        found = threaded(find_codes, numeric.values(), len(numeric) * len(self))
        for (name, values), codes in zip(numeric.items(), found, strict=True):
            if codes:
                holders = np.flatnonzero(np.isin(values, codes))
                more = f" (and {len(holders) - 1:,} more with {' or '.join(map(as_written, codes))})"
                raise DataError(
                    f"Row {listing(self.labels(holders[:1]))} has {name!r} = {as_written(values[holders[0]])}"
                    f"{more * (len(holders) > 1)}, apart from all its other values. If that is a code for a "
                    f'missing value, {remedy}. If it is real, fit with outliers="keep".'
                )

    def categories(self, given: Any, role: str) -> tuple[Hashable, Categories]:
        name, found = read_groups(self.data, given, role)
        require_complete(name, values := found.at(self.kept), BEFORE_FITTING)
        return name, values


def select_rows(
    data: pd.DataFrame,
    covariates: dict[str, Variable],
    treatment: tuple[str, Variable] | None,
    missing: str,
    outliers: str = "raise",
    **options: Any,
) -> Rows:
    """Read the columns that `options` name (`by` as categories, the rest as numbers), and apply `missing`."""
    check_choice("missing", missing, MISSING)
    check_choice("outliers", outliers, ("raise", "keep"))
    given = {
        role: aligned(data, value, role)
        for role, value in options.items()
        if value is not None and role != "by"
    }
    labelled: dict[str, tuple[Hashable, Variable]] = {"treatment": treatment} if treatment else {}
    for role, series in given.items():
        labelled[role] = series.name, read_role(series, role)
    if options.get("by") is not None:
        labelled["by"] = read_groups(data, options["by"])

    gaps = {
        name: gap for name, values in covariates.items() if (gap := missing_rows(name, values)) is not None
    }
    if missing != "drop":
        for name, values in labelled.values():
            require_complete(name, values, 'Fill them in, or pass missing="drop".')
    if missing == "raise" and gaps:
        counts = "; ".join(
            f"{name!r} has {count(rows.sum(), 'missing value')}" for name, rows in gaps.items()
        )
        otherwise = 'missing="indicator"' if treatment else "fill them in"  # no figure is published for a gap
        raise DataError(f'{counts}. Pass missing="drop" to leave those rows out, or {otherwise}.')

    named = {role: options[role] for role in given if np.ndim(options[role]) == 0}
    if "by" in labelled and (np.ndim(options["by"]) == 0 or len(options["by"]) != len(data)):
        named["by"] = labelled["by"][0]
    plain = {name for name, dtype in data.dtypes.items() if dtype.kind in "biuf"}  # cheaper than each column
    dated = [
        name
        for name, values in covariates.items()
        if name not in plain and not isinstance(values, Categories) and holds_days(data[name])
    ]
    notes = (
        (f"Taken as a number of days (dates count from 1970-01-01): {', '.join(map(str, dated))}.",)
        if dated
        else ()
    )
    roles = {role: values for role, (_, values) in labelled.items()}
    rows = Rows(data, None, covariates, roles, named, list(gaps), notes, outliers)
    if missing == "drop":
        masks = [*gaps.values(), *(missing_rows(*pair) for pair in labelled.values())]
        dropped = np.logical_or.reduce(
            [np.zeros(len(data), bool), *(mask for mask in masks if mask is not None)]
        )
        rows = rows.without(dropped, f"Dropped {count(dropped.sum(), 'row')} with missing values.")
    if "sampling_weights" in rows.roles:
        weightless = rows.roles["sampling_weights"] == 0
        rows = rows.without(weightless, f"Left out {count(weightless.sum(), 'row')} with sampling weight 0.")
    doses = {treatment[0]: rows.roles["treatment"]} if treatment else {}
    rows.refuse_codes(rows.covariates | doses, 'set it to NaN and pass missing="drop"')
    return rows


def read_role(series: pd.Series, role: str) -> Vector:
    values = as_numbers(series, role)
    if role == "observed" and ((values != 0) & (values != 1) & ~np.isnan(values)).any():
        raise DataError("observed must be true or false for each row, as data.y.notna() is.")
    if negative := (values < 0).sum():
        raise DataError(
            f"{role} {series.name!r} has {count(negative, 'negative value')}; it must be 0 or more."
        )
    return values
