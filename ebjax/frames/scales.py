"""The standard deviations in which differences and tolerances are stated."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError, listing
from ebjax.frames.columns import Vector, is_binary
from ebjax.frames.prepare import Prepared
from ebjax.runtime.machine import threaded


def moments(values: Vector, shares: Vector, binary: bool) -> tuple[float, float]:
    """The mean and variance under weights that sum to 1: p (1 - p) if binary, else with Bessel's correction."""
    mean = np.einsum("i,i", values, shares)
    centred = values - mean
    variance = np.einsum("i,i,i", centred, centred, shares)
    spare = 1.0 if binary else 1 - np.einsum("i,i", shares, shares)
    return mean, variance / spare if spare > 1e-12 and variance > (1e-14 * mean) ** 2 else 0.0


def standard_deviation(variances: list[float], focal: int | None) -> float:
    """The focal arm's, or the root of the arms' mean variance. Where that is 0, the next that is not."""
    pooled = sum(variances) / len(variances)
    return float(np.sqrt((0.0 if focal is None else variances[focal]) or pooled or 1.0))


def arm_rows(prepared: Prepared) -> list[Vector]:
    return [np.flatnonzero(prepared.arms.codes == arm) for arm in range(len(prepared.arms.levels))]


def standard_deviations(prepared: Prepared) -> Vector:
    """Each term's, before weighting."""
    members = arm_rows(prepared)
    shares = [mass / mass.sum() for mass in (prepared.sampling[rows] for rows in members)]

    def of_term(j: int) -> float:
        values = prepared.values(j)
        binary = is_binary(values)
        variances = [
            moments(values[rows], part, binary)[1] for rows, part in zip(members, shares, strict=True)
        ]
        return standard_deviation(variances, prepared.arms.focal)

    return np.array(threaded(of_term, range(len(prepared.terms)), len(prepared.terms) * len(prepared.rows)))


def tolerance_units(prepared: Prepared) -> Vector:
    """How far from its target a tolerance of 1 lets each term's mean be."""
    deviations = standard_deviations(prepared)
    if prepared.estimand == "dose":  # only the covariances are loosened, and as correlations
        count = len(deviations) // 2
        return np.concatenate([np.zeros(1 + count), deviations[0] * deviations[1 : 1 + count]])
    both_move = prepared.arms.focal is None and len(prepared.arms.levels) > 1
    return deviations / 2 if both_move else deviations


def tolerance_by_term(prepared: Prepared, tolerance: Any) -> Vector:
    """From one number, one per covariate, or a mapping by covariate or term, in which the rest get 0."""
    covariates = prepared.covariates
    if isinstance(tolerance, Mapping | pd.Series):
        given = dict(tolerance)
        if unknown := given.keys() - {*covariates, *prepared.names}:
            raise DataError(
                f"tolerance names {listing(sorted(unknown))}; the covariates are {listing(covariates)}."
            )
    elif np.ndim(tolerance) == 0:
        given = dict.fromkeys(covariates, tolerance)
    elif len(tolerance) == len(covariates):
        given = dict(zip(covariates, tolerance, strict=True))
    else:
        raise DataError(
            f"tolerance has {len(tolerance)} values, for {len(covariates)} covariates. Pass a dict."
        )
    for value in given.values():
        if not isinstance(value, int | float | np.number) or not 0 <= value < np.inf:
            raise DataError(f"tolerance must be a finite number, 0 or more, not {value!r}.")
    strictest = [
        min((given.get(name, 0.0) for name in term.covariates), default=0.0) for term in prepared.terms
    ]
    return np.array(
        [given.get(name, other) for name, other in zip(prepared.names, strictest, strict=True)], float
    )
