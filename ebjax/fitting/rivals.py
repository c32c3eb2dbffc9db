"""Propensity weighting and matching from a data frame, and all the estimators side by side."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from ebjax.errors import ConvergenceError, DataError, InfeasibleError, check_choice, listing
from ebjax.fitting.balance import balance, read_estimand, trimmed
from ebjax.frames.columns import Categories, Vector, as_frame, count, incomplete_rows, is_binary
from ebjax.frames.formula import Formula
from ebjax.frames.prepare import Prepared, prepare, read_rows
from ebjax.frames.real_values import Outliers
from ebjax.frames.rows import Rows
from ebjax.results.fit import Fit
from ebjax.results.weighting import Weighting
from ebjax.runtime.programs import Program
from ebjax.solver.dual import Status
from ebjax.weights.matching import DISTANCES, Matching
from ebjax.weights.propensity import MODELS, Propensity
from ebjax.weights.weigher import Data, Fitted, Weigher

_ESTIMANDS = ["ATT", "ATUT", "ATE"]


def propensity(
    data: Any,
    formula: str,
    estimand: str = "ATT",
    model: str = "logit",
    *,
    treated: Any = None,
    score: Any = None,
    g: Any = None,
    normalise: bool = True,
    trim: Any = None,
    sampling_weights: Any = None,
    missing: str = "raise",
    outliers: Outliers = "raise",
) -> Fit:
    """Inverse propensity weights, with the same results and inference as `balance`.

    Args:
        estimand: "ATT", "ATUT", "ATE", or "ATO" for the overlap effect.
        model: "logit", "probit", or "cells" for the treated share of each distinct row of covariates.
        score: A column or array of known scores, used instead of a model.
        g: With the ATE, a column or array of g(X), for Hirano, Imbens and Ridder's weighted effect.
        normalise: False for Horvitz-Thompson weights, which need not sum to the population's total.
        trim: Drop rows whose score is outside (low, high), or (a, 1 - a), and refit on the rest.

    Raises:
        InfeasibleError: A row of the target population has no chance of being in the other arm.
    """
    estimand = read_estimand(estimand, [*_ESTIMANDS, "ATO"])
    if g is not None and estimand != "ATE":
        raise DataError(
            f'g reweights the whole population, so it needs estimand="ATE"; the {estimand} has its own.'
        )
    parsed, rows = read_rows(
        data, formula, missing, outliers=outliers, sampling_weights=sampling_weights, score=score, g=g
    )
    model = _read_model(model, score)

    def attempt(prepared: Prepared) -> Weighting:
        return _run(
            prepared, Propensity(prepared.arms.focal, MODELS[model], estimand == "ATO", normalise), model
        )

    weighting = attempt(_prepare_two_arms(parsed, rows, estimand, treated))
    if trim is not None:
        low, high = (trim, 1 - trim) if np.ndim(trim) == 0 else trim
        if not 0 <= low < high <= 1:
            raise DataError(f"trim must be a score below 0.5, or a rising pair of scores, not {trim!r}.")
        scores, _ = _scores(weighting)
        rows = trimmed(
            weighting.prepared,
            (scores < low) | (scores > high),
            f"having a score outside {low:g} to {high:g}",
        )
        weighting = attempt(_prepare_two_arms(parsed, rows, estimand, treated))
    form = "" if normalise else ", Horvitz-Thompson"
    return _with_overlap(
        weighting, f"Propensity weighting ({model}{form}), {estimand if g is None else 'weighted ATE'}"
    )


def match(
    data: Any,
    formula: str,
    estimand: str = "ATT",
    model: str = "logit",
    *,
    treated: Any = None,
    score: Any = None,
    distance: str | None = None,
    missing: str = "raise",
    outliers: Outliers = "raise",
) -> Fit:
    """Nearest-neighbour matching with replacement and ties averaged, with Abadie-Imbens standard errors.

    It is on the propensity score, as in `propensity`, unless `distance` is "mahalanobis" or "diagonal"
    (each term divided by its standard deviation). Those compare every pair of rows.
    """
    estimand = read_estimand(estimand, _ESTIMANDS)
    check_choice("distance", distance, (None, *DISTANCES))
    if distance is not None and score is not None:
        raise DataError("Match on a score or on a distance, not on both.")
    prepared = _prepare_two_arms(
        *read_rows(data, formula, missing, outliers=outliers, score=score), estimand, treated
    )
    model = _read_model(model, score)
    if distance is not None:
        weighting = _run(replace(prepared, dense=True), Matching(prepared.arms.focal, None, distance))
        return Fit(weighting, f"Matching on {distance} distance, {estimand}")
    weighting = _run(prepared, Matching(prepared.arms.focal, MODELS[model]), model)
    return _with_overlap(weighting, f"Matching on the propensity score ({model}), {estimand}")


def compare(
    data: Any,
    formula: str,
    outcome: str,
    estimand: str = "ATT",
    model: str = "logit",
    *,
    treated: Any = None,
    missing: str = "raise",
    variance: str = "corrected",
    **balancing: Any,
) -> pd.DataFrame:
    """Entropy balancing (EBW), propensity weighting (PSW), matching (PSM) and the difference of means (DVR).

    A method that does not apply has NaN, and the reason in `note`. `balancing` may hold the `moments`,
    `interactions`, `quantiles`, `tolerance`, `max_weight` and `outliers` of `balance`.
    """
    for option in balancing:
        check_choice(
            "an option of compare",
            option,
            ("moments", "interactions", "quantiles", "tolerance", "max_weight", "outliers"),
        )
    estimand, shared = read_estimand(estimand, _ESTIMANDS), {"treated": treated, "missing": missing}
    shared["outliers"] = balancing.pop("outliers", "raise")
    if not isinstance(outcome, str):
        raise DataError("compare takes the name of one outcome.")
    if missing == "drop":
        data = as_frame(data)
        data = data[~incomplete_rows(data, [outcome])]
    prepared = _prepare_two_arms(
        *read_rows(data, formula, missing, outliers=shared["outliers"]), estimand, treated
    )
    unweighted = _run(prepared, Weigher(prepared.arms.focal))
    fits: dict[str, Callable[[], Fit]] = {
        "EBW": lambda: balance(data, formula, estimand, **shared, **balancing),
        "PSW": lambda: propensity(data, formula, estimand, model, **shared),
        "PSM": lambda: match(data, formula, estimand, model, **shared),
        "DVR": lambda: Fit(unweighted, "Difference of means"),
    }

    def row(fit: Callable[[], Fit]) -> tuple[Any, ...]:
        try:
            effect = fit().effect(outcome, variance=variance)
        except (InfeasibleError, ConvergenceError) as error:
            return np.nan, np.nan, np.nan, np.nan, str(error)
        if isinstance(effect.estimate, pd.Series):
            raise DataError(
                f"compare takes one outcome. Name one level of it: {listing(effect.estimate.index)}."
            )
        return effect.estimate, effect.se, *effect.ci, ""

    return pd.DataFrame(
        map(row, fits.values()),
        pd.Index(list(fits), name="estimator"),
        ["estimate", "se", "ci_low", "ci_high", "note"],
    )


def _read_model(model: str, score: Any) -> str:
    check_choice("model", model, [name for name in MODELS if name != "known" or score is not None])
    return model if score is None else "known"


def _prepare_two_arms(formula: Formula, rows: Rows, estimand: str, treated: Any) -> Prepared:
    """More arms are refused first, since what `prepare` would advise for them is for entropy balancing."""
    treatment = rows.roles["treatment"]
    at_most_two = len(treatment.levels) <= 2 if isinstance(treatment, Categories) else is_binary(treatment)
    if not at_most_two:
        raise DataError(
            f"This needs two arms, and {formula.treatment.label!r} has more. Entropy balancing takes any number."
        )
    return prepare(formula, rows, estimand, treated)


def _run(prepared: Prepared, weigher: Weigher, model: str | None = None) -> Weighting:
    if model == "known" and (largest := prepared.rows.roles["score"].max()) > 1:
        raise DataError(f"A score is a probability, but the largest is {largest:g}.")
    data = prepared.data()
    if model == "cells":
        columns = [
            *map(prepared.values, prepared.regressors.numeric),
            *(one.codes for one in prepared.regressors.coded),
        ]
        terms = pd.DataFrame(dict(enumerate(columns)))
        data = data._replace(scores=prepared.layout.gather(terms.groupby(list(terms)).ngroup().to_numpy()))
    return Weighting.run(prepared, weigher, data)


@Program
def _scores_and_stranded(weigher: Propensity, data: Data, fitted: Fitted) -> Array:
    return jnp.stack([weigher.model.chances(data, fitted).treated, weigher.stranded(data, fitted)])


def _scores(weighting: Weighting) -> tuple[Vector, Vector]:
    own = weighting.weigher, weighting.data, weighting.fitted
    groundwork = weighting.weigher.groundwork
    both = _scores_and_stranded(*own if groundwork is None else (groundwork, own[1], own[2].detail.score))
    scores, stranded = weighting.prepared.layout.scatter(both, len(weighting.prepared.rows))
    return scores, stranded > 0


def _with_overlap(weighting: Weighting, title: str) -> Fit:
    (scores, stranded), prepared = _scores(weighting), weighting.prepared
    if weighting.fitted.status == Status.NO_OVERLAP:
        rows = prepared.rows.labels(np.flatnonzero(stranded)).tolist()
        raise InfeasibleError(
            f"No common support: the covariates separate the arms, leaving {count(len(rows), 'row')} "
            f"({listing(rows, 5)}) with no chance of being in the other arm. Drop those rows, or coarsen the terms.",
            rows=rows,
        )
    if not weighting.converged or not np.isfinite(weighting.shares).all():
        raise ConvergenceError(
            f"The propensity model on {listing(prepared.names)} did not converge. Use fewer terms."
        )
    return Fit(weighting, title, _scores=scores)
