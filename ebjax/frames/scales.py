"""The standard deviations in which differences and tolerances are stated."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError, listing
from ebjax.frames.columns import Vector, is_binary
from ebjax.frames.prepare import Prepared
from ebjax.frames.term_values import Coded


def moments(values: Vector, shares: Vector, bessel: bool) -> tuple[float, float]:
    """The mean and variance under weights that sum to 1. Without Bessel's correction, a 0/1 term's is p (1 - p)."""
    mean = np.einsum("i,i", values, shares)
    centred = values - mean
    variance = np.einsum("i,i,i", centred, centred, shares)
    spare = 1 - np.einsum("i,i", shares, shares) if bessel else 1.0
    return mean, variance / spare if spare > 1e-12 and variance > (1e-14 * mean) ** 2 else 0.0


def arm_rows(prepared: Prepared) -> list[Vector]:
    return [np.flatnonzero(prepared.arms.codes == arm) for arm in range(len(prepared.arms.levels))]


def deviations_from(variances: Vector, focal: int | None) -> Vector:
    """From (arms, terms): the focal arm's, or the root of the arms' mean. Where that is 0, the next that is not."""
    pooled = variances.mean(axis=0)
    chosen = pooled if focal is None else np.where(variances[focal] > 0, variances[focal], pooled)
    return np.sqrt(np.where(chosen > 0, chosen, 1.0))


def share_variance(shares: Vector) -> Vector:
    return np.where(shares < 1 - 1e-11, shares * (1 - shares), 0.0)


def standard_deviations(prepared: Prepared, members: list[Vector] | None = None) -> Vector:
    """Each term's, before weighting: in each arm's rows, or these `members` of each."""
    arms = [
        (rows, prepared.sampling[rows] / prepared.sampling[rows].sum())
        for rows in members or arm_rows(prepared)
    ]

    def of_column(values: Vector) -> Vector:
        binary = is_binary(values)
        return np.array([moments(values[rows], shares, bessel=not binary)[1] for rows, shares in arms])

    def of_levels(coded: Coded) -> Vector:
        return share_variance(np.array([coded.sums(shares, rows) for rows, shares in arms]))

    return deviations_from(
        prepared.regressors.describe(of_column, of_levels, len(prepared.rows)), prepared.arms.focal
    )


def plain_deviations(prepared: Prepared, rows: Vector, shares: Vector) -> Vector:
    """Each term's in these rows, without Bessel's correction, as in a correlation. A constant's is 0."""
    variances = prepared.regressors.describe(
        lambda values: np.array(moments(values[rows], shares, bessel=False)[1]),
        lambda coded: share_variance(coded.sums(shares, rows)),
        len(rows),
    )
    return np.sqrt(variances)


def tolerance_units(prepared: Prepared) -> Vector:
    """How far from its target a tolerance of 1 lets each term's mean be."""
    if prepared.estimand == "dose":  # only the covariances are loosened, and as correlations
        everyone = np.arange(len(prepared.rows))
        deviations = plain_deviations(prepared, everyone, prepared.sampling / prepared.sampling.sum())
        deviations = np.where(deviations > 0, deviations, 1.0)
        own = prepared.covariate_terms
        return np.append(np.zeros(own.stop), np.outer(deviations[: own.start], deviations[own]))
    deviations = standard_deviations(prepared)
    both_move = (prepared.arms.focal is None or "observed" in prepared.rows.roles) and len(
        prepared.arms.levels
    ) > 1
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
