"""From raw columns to the variables that terms are made of, the same way for fitted and for new rows."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError, listing
from ebjax.frames.columns import (
    Categories,
    Variable,
    as_categories,
    as_numbers,
    as_variable,
    column,
    missing_rows,
    require_complete,
)
from ebjax.frames.dates import holds_dates, holds_days
from ebjax.frames.expression import evaluate
from ebjax.frames.factor import Factor
from ebjax.frames.term import Term, Value, variable_terms
from ebjax.frames.translations import our_spelling

MISSING_LEVEL = "(missing)"


def read_columns(data: pd.DataFrame, factors: list[Factor]) -> dict[str, Variable]:
    """As categories if the factors use a column only inside C(); otherwise as what it holds."""
    bare = {name for factor in factors for name in factor.numeric_columns}
    for factor in factors:
        if any(name not in data for name in factor.columns) and (
            hint := our_spelling(factor.label, data.columns)
        ):
            raise DataError(f"{factor.label} in the formula is not a column. {hint}")
    names = dict.fromkeys(name for factor in factors for name in factor.columns)
    return {
        name: as_variable(column(data, name))
        if name in bare
        else as_categories(column(data, name), declared=True)
        for name in names
    }


def read_as_fitted(
    rows: pd.DataFrame, data: pd.DataFrame, fitted: dict[str, Variable]
) -> dict[str, Variable]:
    """The columns of new `rows`, each with the meaning that it had when `fitted` was read from `data`."""
    columns: dict[str, Variable] = {}
    for name, known in fitted.items():
        values = column(rows, name)
        if isinstance(known, Categories):
            found = as_categories(values, declared=True)
            columns[name] = (recoded(name, found, known.order) if known.order else found)._replace(
                order=known.order
            )
            continue
        columns[name] = as_numbers(values, "covariate")
        if (dated := holds_days(data[name])) != holds_days(values) and values.notna().any():
            raise DataError(
                f"{name!r} held {'dates' if dated else 'numbers'} in the fit, so it must here too."
            )
    return columns


def read_treatment(
    data: pd.DataFrame, factor: Factor, dose: bool, rows: pd.DataFrame | None = None
) -> tuple[str, Variable]:
    """The left side of a formula, in the `data` of a fit or else in new `rows`."""
    if factor.code is None:
        values = column(data if rows is None else rows, factor.label)
        if dose:
            return factor.label, as_numbers(values, "dose")
        if factor.categorical:
            return factor.label, as_categories(values, declared=True)
        found = as_variable(values, convert=True)
        if not isinstance(found, Categories) and holds_dates(values):
            # An arm is called by its date, not by its number of days.
            found = as_categories(values.astype(str).where(~np.isnan(found)))
        return factor.label, found
    sources = [read_columns(data, [factor])]
    if rows is not None:
        sources.append(read_as_fitted(rows, data, sources[0]))
    state: dict[str, Any] = {}
    for columns in sources:
        for name, found in columns.items():
            if missing_rows(name, found) is not None:
                raise DataError(
                    f"{name!r} has missing values, so {factor.label} is undefined. Make it a column first."
                )
        made = evaluate(factor, columns, state)
    return next(iter(made.items()))


@dataclass
class Encoding:
    """What the fitted rows taught about each covariate."""

    factors: list[Factor]
    treatment: Factor | None = None
    fills: dict[str, Any] = field(default_factory=dict)  # stand-ins for missing values
    levels: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    transforms: dict[str, Any] = field(default_factory=dict)

    def learn(
        self, columns: dict[str, Variable], incomplete: list[str]
    ) -> tuple[dict[str, Variable], dict[Factor, list[Term]], list[Term]]:
        """The variables, each factor's terms, and the indicators for the `incomplete` columns."""
        for name in incomplete:
            values = columns[name]
            if not isinstance(values, Categories) and np.isnan(values).all():
                raise DataError(f"{name!r} is missing in every row. Leave it out of the formula.")
            self.fills[name] = (
                MISSING_LEVEL if isinstance(values, Categories) else float(np.nanmedian(values))
            )
        variables, by_factor = self._variables(columns)
        used = [(name, variables[name]) for names in by_factor.values() for name in names]
        self.levels = {name: found.levels for name, found in used if isinstance(found, Categories)}
        terms = {
            factor: [term for name in names for term in variable_terms(name, variables[name], factor.columns)]
            for factor, names in by_factor.items()
        }
        flagged = [name for name in incomplete if name not in self.levels]  # the others have a level for it
        return (
            variables,
            terms,
            [Value(indicator_name(name), (name,), indicator_name(name)) for name in flagged],
        )

    def apply(self, columns: dict[str, Variable]) -> dict[str, Variable]:
        """The variables of new rows, with levels numbered as in the fit."""
        for name in columns.keys() - self.fills.keys():
            require_complete(name, columns[name], "The fit has no rule for missing values in it.")
        variables, _ = self._variables(columns)
        for name, levels in self.levels.items():
            variables[name] = recoded(name, variables[name], levels)
        return variables

    def _variables(self, columns: dict[str, Variable]) -> tuple[dict[str, Variable], dict[Factor, list[str]]]:
        filled = dict(columns)
        variables: dict[str, Variable] = {}
        for name, fill in self.fills.items():
            values = columns[name]
            if isinstance(values, Categories):
                codes = np.where(values.codes < 0, len(values.levels), values.codes)
                filled[name] = Categories(codes, (*values.levels, fill), values.order).at(None)
                variables[indicator_name(name)] = values.codes < 0
            else:
                variables[indicator_name(name)] = np.isnan(values)
                filled[name] = np.where(np.isnan(values), fill, values)
        by_factor = {}
        for factor in self.factors:
            learnt = (
                factor._replace(categorical=True) if factor.code and factor.label in self.levels else factor
            )
            made = evaluate(learnt, filled, self.transforms)
            for name, values in made.items() if factor.code else ():
                if missing_rows(name, values) is not None:
                    require_complete(
                        name, values, "It is undefined there: change the formula, or drop those rows."
                    )
            variables.update(made)
            by_factor[factor] = list(made)
        return {**columns, **variables}, by_factor


def recoded(name: str, variable: Variable, levels: tuple[Any, ...]) -> Categories:
    """`variable`, numbered by `levels`, which must include all of its own."""
    found = variable if isinstance(variable, Categories) else as_categories(pd.Series(variable, name=name))
    known = Categories(found.codes, levels)
    positions = known.find_all(found.levels)
    if unseen := [level for level, position in zip(found.levels, positions, strict=True) if position is None]:
        raise DataError(f"{name!r} has the value {listing(unseen)}, which the fit never saw.")
    return Categories(np.array([*positions, -1])[found.codes], levels)


def indicator_name(name: str) -> str:
    return f"{name}[{MISSING_LEVEL}]"
