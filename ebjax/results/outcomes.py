"""What a user may name as an outcome, and the statistic that each stands for."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError, check_choice
from ebjax.frames.columns import (
    Categories,
    aligned,
    as_categories,
    as_indicators,
    as_variable,
    column,
)
from ebjax.frames.prepare import Prepared
from ebjax.results.weighting import Weighting
from ebjax.statistics.means import Means, Slopes
from ebjax.statistics.statistic import Statistic

MOST_LEVELS = 100  # of a column whose shares, or means by level, are asked for


def as_statistic(weighting: Weighting, outcome: Any) -> Statistic:
    if isinstance(outcome, Statistic):
        return outcome
    prepared = weighting.prepared
    listed = isinstance(outcome, list | tuple | pd.Index)
    if callable(outcome) or (listed and any(isinstance(one, Statistic) for one in outcome)):
        raise DataError(
            'Ask for one statistic at a time, as in ebjax.Statistic(function, "y"). It may return a dict.'
        )
    if isinstance(outcome, Mapping | set | pd.DataFrame):
        raise DataError(
            "An outcome is a column's name, a list of names, an array or a Statistic, and not a "
            f'{type(outcome).__name__}. For several, make each a column of the data and pass ["y", "z"].'
        )
    several = listed and all(isinstance(name, str) for name in outcome)
    given = list(outcome) if several else [outcome]
    if not given:
        raise DataError("Name at least one outcome.")

    names = [name for name in given if np.ndim(name) == 0]
    if prepared.arms.name in [*names, *(_inside_c(prepared, name) for name in names)]:
        raise DataError(f"{prepared.arms.name!r} is the treatment, so it cannot be the outcome too.")
    given = [_one_level(prepared, one) for one in given]
    indicators = [_indicators(prepared, one) for one in given]
    # A list may show balanced periods beside the others, as an event study does. Shares may show a margin.
    if names and set(names) <= set(prepared.covariates) and not any(indicators):
        raise DataError(
            f"The outcome {names[0]!r} is one of the covariates, so the weights were made to remove its difference. "
            f"Refit without it; after a dot in the formula, write `. - {names[0]}`."
        )
    outcomes = [part for one, levels in zip(given, indicators, strict=True) for part in levels or [one]]
    several = several or any(indicators)
    if prepared.estimand == "dose":
        return Slopes(outcomes, several)
    return Means(outcomes, several, weighting.weigher.normalised)


def _one_level(prepared: Prepared, outcome: Any) -> Any:
    """A label such as "size[large]" stands for that level's indicator. Any other outcome stands for itself."""
    data = prepared.rows.data
    label = isinstance(outcome, str) and outcome not in data and re.fullmatch(r"(.+?)\[.*\]", outcome)
    if not label or label[1] not in data or label[1] == prepared.arms.name:
        return outcome
    if column(data, label[1]).nunique() > MOST_LEVELS:
        return outcome  # it is no level, and reading it will say that it is no column
    levels = {one.name: one for one in _indicators(prepared, f"C({label[1]})")}
    check_choice("The level", outcome, levels)
    return levels[outcome]


def _inside_c(prepared: Prepared, outcome: Any) -> str | None:
    """The name in "C(name)"."""
    if not isinstance(outcome, str) or outcome in prepared.rows.data:
        return None
    wrapped = re.fullmatch(r"C\((.+)\)", outcome)
    return wrapped[1].strip("`") if wrapped else None


def _indicators(prepared: Prepared, outcome: Any) -> list[pd.Series]:
    """One for each level of a Categorical, of text, or of C(name). None for numbers: labels are never averaged."""
    rows = prepared.rows
    wrapped = _inside_c(prepared, outcome)
    values = column(rows.data, wrapped) if wrapped else aligned(rows.data, outcome, "outcome")
    found = as_categories(values) if wrapped else as_variable(values, convert=True)
    if not isinstance(found, Categories) or not found.levels:
        return []
    # The mean of 0 and 1 is a share already. A calibration lists both, if they are text.
    lists_both = prepared.estimand == "calibration" and isinstance(found.levels[0], str)
    if as_indicators(found.levels) is not None and not (wrapped or lists_both):
        return []
    if len(found.levels) > MOST_LEVELS:
        raise DataError(
            f"The outcome {values.name!r} is categories, with {len(found.levels):,} levels, and the limit is "
            f"{MOST_LEVELS}. If they are amounts, convert it with pd.to_numeric."
        )
    used = set(found.at(rows.kept).levels)
    known = np.where(found.codes < 0, np.nan, 1.0)
    return [
        pd.Series(known * (found.codes == code), values.index, name=f"{values.name}[{level}]")
        for code, level in enumerate(found.levels)
        if level in used
    ]
