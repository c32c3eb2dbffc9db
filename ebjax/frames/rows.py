"""Which rows a fit uses, and their columns. No row is left out unasked."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError, check_choice
from ebjax.frames.columns import (
    Categories,
    Variable,
    Vector,
    aligned,
    as_categories,
    as_numbers,
    count,
    missing_rows,
    require_complete,
    subset,
)

MISSING = ("raise", "drop", "indicator")
_BEFORE_FITTING = "Drop or fill those rows before fitting, so that the weights balance the rows that count."


@dataclass(frozen=True)
class Rows:
    data: pd.DataFrame  # all of it
    kept: Vector | None  # positions in `data`; None for all
    covariates: dict[str, Variable]
    roles: dict[str, Any]  # the treatment, weights and strata, by option name
    named: dict[str, Hashable]  # the column of each role that was given by name
    incomplete: list[str]  # covariates with missing values left in them
    notes: tuple[str, ...] = ()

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

    def numbers(self, given: Any, role: str) -> tuple[Hashable, Vector]:
        """The name and values of another column, which must be complete in these rows."""
        series = self._series(given, role)
        values = as_numbers(series, role)
        require_complete(series.name, values, _BEFORE_FITTING)
        return series.name, values

    def categories(self, given: Any, role: str) -> tuple[Hashable, Categories]:
        series = self._series(given, role)
        values = as_categories(series)
        require_complete(series.name, values, _BEFORE_FITTING)
        return series.name, values

    def _series(self, given: Any, role: str) -> pd.Series:
        series = aligned(self.data, given, role)
        return series if self.kept is None else series.iloc[self.kept]


def select_rows(
    data: pd.DataFrame,
    covariates: dict[str, Variable],
    treatment: tuple[str, Variable] | None,
    missing: str,
    **options: Any,
) -> Rows:
    """Read the columns that `options` name (`by` as categories, the rest as numbers), and apply `missing`."""
    check_choice("missing", missing, MISSING)
    given = {role: aligned(data, value, role) for role, value in options.items() if value is not None}
    labelled: dict[str, tuple[Hashable, Variable]] = {"treatment": treatment} if treatment else {}
    for role, series in given.items():
        labelled[role] = series.name, read_role(series, role)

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
        raise DataError(f'{counts}. Pass missing="drop" to leave those rows out, or missing="indicator".')

    named = {role: options[role] for role in given if np.ndim(options[role]) == 0}
    rows = Rows(
        data, None, covariates, {role: values for role, (_, values) in labelled.items()}, named, list(gaps)
    )
    if missing == "drop":
        masks = [*gaps.values(), *(missing_rows(*pair) for pair in labelled.values())]
        dropped = np.logical_or.reduce(
            [np.zeros(len(data), bool), *(mask for mask in masks if mask is not None)]
        )
        rows = rows.without(dropped, f"Dropped {count(dropped.sum(), 'row')} with missing values.")
    if "sampling_weights" in rows.roles:
        weightless = rows.roles["sampling_weights"] == 0
        rows = rows.without(weightless, f"Left out {count(weightless.sum(), 'row')} with sampling weight 0.")
    return rows


def read_role(series: pd.Series, role: str) -> Variable:
    if role == "by":
        return as_categories(series)
    values = as_numbers(series, role)
    if negative := (values < 0).sum():
        raise DataError(
            f"{role} {series.name!r} has {count(negative, 'negative value')}; it must be 0 or more."
        )
    return values
