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
    as_variable,
    column,
    missing_rows,
    require_complete,
)
from ebjax.frames.formula import Factor, evaluate
from ebjax.frames.term import Term, Value, variable_terms

MISSING_LEVEL = "(missing)"


def read_columns(data: pd.DataFrame, factors: list[Factor]) -> dict[str, Variable]:
    forced = {factor.columns[0] for factor in factors if factor.categorical and factor.code is None}
    names = dict.fromkeys(name for factor in factors for name in factor.columns)
    return {name: (as_categories if name in forced else as_variable)(column(data, name)) for name in names}


@dataclass
class Encoding:
    """What the fitted rows taught about each covariate."""

    factors: list[Factor]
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
        self.levels = {
            name: found.levels for name, found in variables.items() if isinstance(found, Categories)
        }
        terms = {
            factor: [term for name in names for term in variable_terms(name, variables[name], factor.columns)]
            for factor, names in by_factor.items()
        }
        numeric = [name for name in incomplete if self.fills[name] != MISSING_LEVEL]
        return variables, terms, [Value(_indicator(name), (name,), _indicator(name)) for name in numeric]

    def apply(self, rows: pd.DataFrame) -> dict[str, Variable]:
        """The variables of new rows, with levels numbered as in the fit."""
        factors = [factor._replace(categorical=factor.label in self.levels) for factor in self.factors]
        columns = read_columns(rows, factors)
        for name in columns.keys() - self.fills.keys():
            require_complete(name, columns[name], "The fit has no rule for missing values in it.")
        variables, _ = self._variables(columns)
        for name, found in variables.items():
            if isinstance(found, Categories):
                variables[name] = recoded(name, found, self.levels.get(name, ()))
        return variables

    def _variables(self, columns: dict[str, Variable]) -> tuple[dict[str, Variable], dict[Factor, list[str]]]:
        filled = dict(columns)
        variables: dict[str, Variable] = {}
        for name, fill in self.fills.items():
            values = columns[name]
            if isinstance(values, Categories):
                codes = np.where(values.codes < 0, len(values.levels), values.codes)
                filled[name] = Categories(codes, (*values.levels, fill)).at(None)
            else:
                variables[_indicator(name)] = np.isnan(values)
                filled[name] = np.where(np.isnan(values), fill, values)
        by_factor = {}
        for factor in self.factors:
            made = evaluate(factor, filled, self.transforms)
            for name, values in made.items() if factor.code else ():
                if missing_rows(name, values) is not None:
                    require_complete(
                        name, values, "It is undefined there: change the formula, or drop those rows."
                    )
            variables.update(made)
            by_factor[factor] = list(made)
        return {**columns, **variables}, by_factor


def recoded(name: str, found: Categories, levels: tuple[Any, ...]) -> Categories:
    """`found`, numbered by `levels`, which must include all of its own."""
    known = Categories(found.codes, levels)
    positions = [known.find(level) for level in found.levels]
    if unseen := [level for level, position in zip(found.levels, positions, strict=True) if position is None]:
        raise DataError(f"{name!r} has the value {listing(unseen)}, which the fit never saw.")
    return Categories(np.array(positions)[found.codes], levels)


def _indicator(name: str) -> str:
    return f"{name}[{MISSING_LEVEL}]"
