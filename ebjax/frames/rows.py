"""Which rows a fit uses, and their columns. No row is left out unasked."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
    lists_columns,
    missing_rows,
    read_groups,
    require_complete,
    subset,
)
from ebjax.frames.dates import holds_days
from ebjax.frames.factor import Factor
from ebjax.frames.missing_codes import as_written, find_codes
from ebjax.frames.real_values import Kept, Outliers, SingledOut, how_to_keep, read_outliers, singled_out
from ebjax.runtime.machine import threaded

MISSING = ("raise", "drop", "indicator")
DROPPING = "Dropping those rows before fitting leaves an answer about the other rows alone."
_FILL_IN = {
    "by": "Give those rows a level of their own. Dropping them before fitting would change the others' weights.",
    "cluster": "Fill them in. A row that was sampled by itself is a cluster of its own.",
    "strata": "Fill them in with the stratum from which each row was sampled.",
    "treatment": "Fill them in, or drop those rows before fitting, so that the weights are for the rows with an arm.",
}


@dataclass(frozen=True)
class Rows:
    data: pd.DataFrame  # all of it
    kept: Vector | None  # positions in `data`; None for all
    covariates: dict[str, Variable]
    roles: dict[str, Any]  # the treatment, weights and strata, by option name
    named: dict[str, Hashable]  # the column of each role that was given by name
    incomplete: list[str]  # covariates with missing values left in them
    notes: tuple[str, ...] = ()
    outliers: Kept = field(default_factory=Kept)
    treatment_name: str = ""
    singled_out: SingledOut = field(default_factory=dict)  # by the formula, in its covariates

    def __len__(self) -> int:
        return len(self.data if self.kept is None else self.kept)

    def labels(self, rows: Any) -> pd.Index:
        return self.data.index[rows if self.kept is None else self.kept[rows]]

    def without(self, dropped: Vector, note: str) -> Rows:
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

    def weighable(self) -> Vector | None:
        """The rows that may get weight in an arm that is reweighted; None if all may."""
        factors = [self.roles[role] for role in ("base_weights", "observed") if role in self.roles]
        if all(factor.all() for factor in factors):
            return None
        return np.logical_and.reduce(factors)

    def refuse_codes(
        self,
        columns: Mapping[Any, Variable],
        remedy: str,
        counted: Vector | None = None,
        named: SingledOut | None = None,
    ) -> dict[Any, Vector]:
        """No code for a missing value may be averaged, unless its column is kept or a formula has `named` it.

        Returns, for each column whose codes all lie outside the `counted` rows, the rows that hold them.
        """
        suspects = {
            name: values
            for name, values in columns.items()
            if not isinstance(values, Categories) and not self.outliers.covers(name)
        }

        def search(values: Vector) -> list[float]:
            codes = find_codes(values)
            if counted is not None:  # a stranger value in another row could hide a code in these
                codes = list(dict.fromkeys(codes + find_codes(values[counted])))
            return codes

        found = threaded(search, suspects.values(), len(suspects) * len(self))
        harmless = {}
        for (name, values), codes in zip(suspects.items(), found, strict=True):
            if codes := [code for code in codes if code not in (named or {}).get(name, ())]:
                holders = np.isin(values, codes)
                averaged = np.flatnonzero(holders if counted is None else holders & counted)
                if len(averaged):
                    raise self._code_error(name, values, averaged, remedy)
                harmless[name] = holders
        return harmless

    def refuse_covariate_codes(self, counted: Vector | None) -> None:
        """In the covariates and a dose."""
        treatment = self.roles.get("treatment")
        columns = self.covariates | ({} if treatment is None else {self.treatment_name: treatment})
        self.refuse_codes(columns, 'set it to NaN and pass missing="drop".', counted, self.singled_out)

    def _code_error(self, name: Hashable, values: Vector, holders: Vector, remedy: str) -> DataError:
        codes = " or ".join(map(as_written, np.unique(values[holders]).tolist()))
        more = f" (and {len(holders) - 1:,} more with {codes})" if len(holders) > 1 else ""
        return DataError(
            f"Row {listing(self.labels(holders[:1]))} has {name!r} = {as_written(values[holders[0]])}{more}, "
            f"apart from all its other values. If that is a code for a missing value, {remedy} "
            f"If it is real, fit with {how_to_keep(name, self.data)}."
        )

    def categories(self, given: Any, role: str) -> tuple[Hashable, Categories]:
        """`role` is by, cluster, strata or treatment."""
        if role == "cluster" and lists_columns(self.data, given) and len(set(given)) > 1:
            raise DataError(
                f"Clustering takes one column, not {listing(given)}: there is no two-way clustering. If one is "
                "nested in the other, as classes are in schools, name the larger unit. If each combination was "
                "sampled independently of the others, make a column of them, as "
                f"data.groupby({list(given)!r}).ngroup() does."
            )
        name, found = read_groups(self.data, given, role)
        values = found.at(self.kept)
        require_complete(name, values, _FILL_IN.get(role, "Fill them in."))
        return name, values


def select_rows(
    data: pd.DataFrame,
    covariates: dict[str, Variable],
    treatment: tuple[str, Variable] | None,
    missing: str,
    outliers: Outliers | Kept = "raise",
    factors: Sequence[Factor] = (),
    **options: Any,
) -> Rows:
    """Read the columns that `options` name (`by` as categories, the rest as numbers), and apply `missing`.

    `factors` are those of the formula that the `covariates` were read for, if there is one.
    """
    check_choice("missing", missing, MISSING)
    kept = read_outliers(outliers, data)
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
    treatment_name = treatment[0] if treatment else ""
    rows = Rows(
        data, None, covariates, roles, named, list(gaps), notes, kept, treatment_name, singled_out(factors)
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
    # The other rows count only if they are in the target population, which `prepare` knows.
    rows.refuse_covariate_codes(rows.weighable())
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
