"""Weights for rows that were not in the fit."""

from typing import Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError
from ebjax.frames.columns import (
    Categories,
    Variable,
    Vector,
    as_frame,
    column,
    read_groups,
    require_complete,
    subset,
)
from ebjax.frames.covariates import read_as_fitted, read_treatment, recoded
from ebjax.frames.prepare import Prepared
from ebjax.frames.rows import read_role
from ebjax.frames.term_values import TermValues
from ebjax.results.weighting import Weighting
from ebjax.weights.weigher import Data

_FILL_IN = "Fill them in to get weights for those rows."


def predict(weighting: Weighting, data: Any) -> pd.Series:
    """As shares of an arm. Each is a fitted row's weight, times the tilt from that row to the new one."""
    if not weighting.weigher.has_targets:
        raise DataError("predict needs an entropy-balancing fit, whose weights are a function of the terms.")
    prepared, frame = weighting.prepared, as_frame(data)
    _require_row_wise(prepared)
    variables = prepared.encoding.apply(read_as_fitted(frame, prepared.rows.data, prepared.rows.covariates))
    if prepared.estimand == "dose":
        variables[prepared.arms.name] = _treatment(prepared, frame)
    terms, arms = TermValues(prepared.terms, variables), _arms(prepared, frame)
    sampling, base = _role(prepared, frame, "sampling_weights"), _role(prepared, frame, "base_weights")
    base = sampling * np.where(arms == prepared.arms.focal, 1.0, base)
    fitted_base = prepared.sampling * (1.0 if prepared.base is None else prepared.base)
    groups = fitted_groups = np.zeros(1, int)
    if prepared.groups is not None:
        groups, fitted_groups = _role(prepared, frame, "by"), prepared.groups.codes

    weights, fitted = sampling / prepared.population.sum(), weighting.by_row  # the focal arm's stay so
    for group, arm, root in weighting.roots():
        new = np.flatnonzero((groups == group) & (arms == arm))
        old = np.flatnonzero((fitted_groups == group) & (prepared.arms.codes == arm))
        whole_arm = prepared.arms.codes == arm
        units = fitted[whole_arm].mean(), 1 / prepared.sampling[whole_arm].sum()
        floor, cap = _limits(weighting.data, units[0], units[1] * prepared.sampling[old])
        free = (fitted[old] < cap * (1 - 1e-9)) & (fitted[old] > floor * (1 + 1e-9))
        anchor = old[np.argmax(np.where(free, fitted[old], 0.0))]
        origin = prepared.regressors.ranges(np.array([anchor]))[0]
        tilts, edges = map(prepared.written.narrow, (root.multipliers, root.boundary.multipliers))
        with np.errstate(over="ignore"):
            tilted = (
                np.exp(-terms.scores(tilts, origin, new)) * base[new] / fitted_base[anchor] * fitted[anchor]
            )
        off_boundary = terms.scores(1.0 * (edges != 0), origin, new, np.abs) > 0
        weights[new] = np.where(
            off_boundary, 0.0, np.clip(tilted, *_limits(weighting.data, units[0], units[1] * sampling[new]))
        )
    return pd.Series(weights, frame.index, name="weight")


def _limits(data: Data, mean: float, unweighted: Vector) -> tuple[Vector | float, Vector | float]:
    low, high = (0.0, np.inf) if data.ratio_bounds is None else np.outer(data.ratio_bounds, unweighted)
    return np.maximum(low, (data.min_weight or 0.0) * mean), np.minimum(
        high, (data.max_weight or np.inf) * mean
    )


def _require_row_wise(prepared: Prepared) -> None:
    """A term such as x.rank() depends on the other rows, which shows when a few fitted ones are taken alone."""
    if not any(factor.code for factor in prepared.encoding.factors):
        return
    few = np.arange(len(prepared.rows))[:: -2 - len(prepared.rows) // 100]
    alone = prepared.encoding.apply({name: subset(x, few) for name, x in prepared.rows.covariates.items()})
    for name, found in alone.items():
        fitted = prepared.variables[name]
        if name not in prepared.rows.covariates and not np.allclose(_numbers(found), _numbers(fitted)[few]):
            raise DataError(f"{name} depends on the other rows, so predict needs it as a column of the data.")


def _numbers(variable: Variable) -> Vector:
    return variable.codes if isinstance(variable, Categories) else variable


def _treatment(prepared: Prepared, frame: pd.DataFrame) -> Variable:
    assert prepared.encoding.treatment is not None
    name, found = read_treatment(
        prepared.rows.data, prepared.encoding.treatment, prepared.estimand == "dose", frame
    )
    require_complete(name, found, _FILL_IN)
    return found


def _arms(prepared: Prepared, frame: pd.DataFrame) -> Vector:
    """Without the treatment's columns, rows belong to the arm that was reweighted, if there is just one."""
    arms, treatment = prepared.arms, prepared.encoding.treatment
    reweighted = [arm for arm in range(len(arms.levels)) if arm != arms.focal]
    given = treatment is not None and any(name in frame for name in treatment.columns)
    if len(arms.levels) == 1 or (len(reweighted) == 1 and not given):
        return np.full(len(frame), reweighted[0])
    return recoded(arms.name, _treatment(prepared, frame), arms.levels).codes


def _role(prepared: Prepared, frame: pd.DataFrame, role: str) -> Vector:
    if role not in prepared.rows.roles:
        return np.ones(len(frame))
    if role not in prepared.rows.named:
        raise DataError(f"predict needs {role} for the new rows, so fit with {role} as the name of a column.")
    name = prepared.rows.named[role]
    if role == "by":
        found = read_groups(frame, list(name) if isinstance(name, tuple) else name)[1]
        require_complete(name, found, _FILL_IN)
        return recoded(str(name), found, prepared.rows.roles[role].levels).codes
    require_complete(name, values := read_role(column(frame, name), role), _FILL_IN)
    return values
