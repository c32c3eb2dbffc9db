"""Entropy balancing from a data frame."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ebjax.errors import DataError, check_choice, listing
from ebjax.frames.columns import Vector, count
from ebjax.frames.outliers import refuse_far_values
from ebjax.frames.prepare import Prepared, prepare, read_rows
from ebjax.frames.real_values import Outliers
from ebjax.frames.rows import Rows
from ebjax.frames.scales import tolerance_by_term, tolerance_units
from ebjax.frames.support import outside_support
from ebjax.results.diagnosis import explain, tolerance_vector
from ebjax.results.fit import Fit
from ebjax.results.weighting import Weighting
from ebjax.solver.search import SOLVERS
from ebjax.weights.entropy import Dose, Entropy
from ebjax.weights.weigher import Weigher, Within

Tolerance = float | Mapping[str, float] | Sequence[float]


class Limits(NamedTuple):
    max_weight: Any
    min_weight: Any
    ratio_bounds: Any

    def checked(self) -> dict[str, tuple[Vector, str]]:
        """Those given, each with its note."""
        cap, floor, ratios = self
        found = {}
        if cap is not None:
            if not (isinstance(cap, Real) and 1 < float(cap) < np.inf):
                raise DataError(
                    f"max_weight is a multiple of the mean weight, so it must exceed 1, not {cap!r}."
                )
            found["max_weight"] = cap, f"Weights are capped at {cap:g} times their group's mean."
        if floor is not None:
            if not (isinstance(floor, Real) and 0 <= float(floor) < 1):
                raise DataError(
                    f"min_weight is a multiple of the mean weight, so it must be from 0 to below 1, not {floor!r}."
                )
            found["min_weight"] = floor, f"Weights are at least {floor:g} times their group's mean."
        if ratios is not None:
            if (
                np.shape(ratios) != (2,)
                or not all(isinstance(end, Real) for end in ratios)
                or not 0 <= ratios[0] < 1 < ratios[1]
            ):
                raise DataError(f"ratio_bounds must be a pair around 1, such as (0.5, 2), not {ratios!r}.")
            found["ratio_bounds"] = (
                np.minimum(ratios, 1e100),
                f"Each row's share is {ratios[0]:g} to {ratios[1]:g} times its sampling share.",
            )
        return {name: (np.asarray(value, float)[()], note) for name, (value, note) in found.items()}


def balance(
    data: Any,
    formula: str,
    estimand: str = "ATT",
    *,
    treated: Any = None,
    moments: int | Mapping[str, int] = 1,
    interactions: bool = False,
    quantiles: Mapping[str, Sequence[float]] | Sequence[float] | None = None,
    sampling_weights: Any = None,
    base_weights: Any = None,
    tolerance: Tolerance = 0.0,
    max_weight: float | None = None,
    by: Any = None,
    trim: bool = False,
    missing: str = "raise",
    outliers: Outliers = "raise",
    solver: str = "newton",
    min_weight: float | None = None,
    ratio_bounds: tuple[float, float] | None = None,
    observed: Any = None,
    dose_moments: int = 1,
) -> Fit:
    """Weight each arm, as evenly as possible, so that its covariate moments equal the target population's.

    Args:
        data: A pandas, Polars or Arrow table.
        formula: As in "treat ~ age + C(race)". It is run as Python code, so it must be trusted.
        estimand: "ATT", "ATUT" (or "ATC"), "ATE", or "dose" for a continuous treatment.
        treated: The treated arm's label, unless the treatment is boolean or 0/1.
        moments: Balance all powers up to this, or up to a number for each term named.
        interactions: Also balance all pairwise products.
        quantiles: Also balance the share up to these quantiles of the target population.
        sampling_weights: A column or array. They shape the targets and the base measure.
        base_weights: A column or array. They shape only the base measure.
        tolerance: The standardised difference to allow, overall or for each covariate.
        max_weight: The largest final weight, as a multiple of its arm's mean weight.
        min_weight: The smallest, likewise.
        ratio_bounds: The least and greatest ratio of a row's final share to its sampling share.
        by: A column, or a list of them, within whose levels to balance.
        observed: A column or array, false where the outcome is missing. Those rows count in the target
            population and get weight 0, and every arm is balanced on the rest.
        dose_moments: How many powers of a dose to make uncorrelated with the terms.
        trim: Drop the target population's rows that lie outside another arm's range.
        missing: "raise", "drop" the rows, or balance an "indicator" of missing covariates.
        outliers: "raise" if a far-out value, such as an age of 9999, would balance a term alone; or "keep".
            A dict such as {"pdays": "keep"} keeps only the columns that it names.
        solver: "newton" or "lbfgs". Both give the same weights.

    Raises:
        InfeasibleError: No weights balance the terms. It names them, and says what would work.
        DataError: The data or an option cannot be used.
    """
    estimand = read_estimand(estimand, ["ATT", "ATUT", "ATE", "dose"])
    check_choice("trim", trim, (False, True))
    if estimand == "dose" and (trim or by is not None or treated is not None):
        raise DataError("A dose has no arms, so it takes no treated, trim or by.")
    if estimand != "dose" and dose_moments != 1:
        raise DataError('dose_moments needs estimand="dose". For the covariates, use moments.')
    parsed, rows = read_rows(
        data,
        formula,
        missing,
        estimand == "dose",
        sampling_weights=sampling_weights,
        base_weights=base_weights,
        by=by,
        observed=observed,
        outliers=outliers,
    )
    options = estimand, treated, moments, interactions, quantiles, dose_moments
    prepared = prepare(parsed, rows, *options)
    if trim:
        prepared = prepare(
            parsed, trimmed(prepared, outside_support(prepared), "outside common support"), *options
        )
    weigher: Weigher = Entropy(prepared.arms.focal, solver, focal_too=observed is not None)
    if estimand == "dose":
        weigher = Dose(None, solver, prepared.covariate_terms.stop - dose_moments, dose_moments)
    if by is not None:
        weigher = Within(weigher.focal, weigher)
    weighting, notes = solve_constrained(
        prepared, weigher, tolerance, Limits(max_weight, min_weight, ratio_bounds), solver
    )
    if observed is not None:
        unseen = count(np.sum(rows.roles["observed"] == 0), "unobserved row")
        notes += (
            f"The {unseen} count in the target and get weight 0. That assumes "
            f"they are missing at random, given the terms and the arm.",
        )
    if prepared.groups is not None:
        notes += (f"Balanced within each of {count(len(prepared.groups.levels), 'subgroup')}; shown pooled.",)
    return Fit(weighting, f"Entropy balancing, {estimand}", notes)


def read_estimand(estimand: Any, choices: list[str]) -> str:
    spellings = {choice.upper(): choice for choice in choices} | {"ATC": "ATUT"}
    estimand = spellings.get(str(estimand).upper(), estimand)
    check_choice("estimand", estimand, choices)
    return estimand


def trimmed(prepared: Prepared, dropped: Vector, reason: str) -> Rows:
    arms, labels = prepared.arms, prepared.rows.labels(np.flatnonzero(dropped))
    sizes, lost = (
        np.bincount(codes, minlength=len(arms.levels)) for codes in (arms.codes, arms.codes[dropped])
    )
    who = " and ".join(
        f"{lost[arm]:,} of {sizes[arm]:,} {arms.describe(arm)}" for arm in np.flatnonzero(lost).tolist()
    )
    if (lost == sizes).any():
        raise DataError(f"Trimming would drop {who} as {reason}, which leaves a group empty.")
    return prepared.rows.without(
        dropped,
        f"Trimmed {who} as {reason} ({listing(labels)}). The estimand changed: it is the "
        f"{prepared.estimand} among the rows that remain.",
    )


def solve_constrained(
    prepared: Prepared,
    weigher: Weigher,
    tolerance: Tolerance,
    limits: Limits,
    solver: str,
    slack: Vector | float = 0.0,
    total: float | None = None,
) -> tuple[Weighting, tuple[str, ...]]:
    """A fit that balances, and notes on its constraints; or the error that explains why there is none."""
    check_choice("solver", solver, SOLVERS)
    bounds = limits.checked()
    allowed = (
        0.0 if isinstance(tolerance, float) and tolerance == 0 else tolerance_by_term(prepared, tolerance)
    )
    written, notes = prepared.written, []
    changes: dict[str, Any] = {name: value for name, (value, _) in bounds.items()}
    if np.any(allowed) or np.any(slack):
        changes["tolerance"] = written.widen(tolerance_vector(tolerance_units(prepared), allowed, slack))
    if np.any(allowed):
        if prepared.targets is not None and prepared.counted is not None:
            # A calibration's tolerance is in standard deviations of all its rows, with weight or without.
            prepared.rows.refuse_covariate_codes(None)
        notes.append(f"Standardised differences of up to {np.max(allowed):g} are allowed.")
    notes += [note for _, note in bounds.values()]
    if "ratio_bounds" in bounds and prepared.sizes is not None:
        changes["design"] = prepared.layout.gather(prepared.sampling)
    weighting = Weighting.run(prepared, weigher, prepared.data()._replace(**changes), total)
    if not prepared.rows.outliers.everywhere and prepared.regressors.numeric:
        leverages = (
            prepared.layout.scatter(weighting.leverages, len(prepared.rows)) if weighting.converged else None
        )
        in_target = None if prepared.targets is not None else prepared.population > 0
        refuse_far_values(prepared.rows, prepared.arms.codes, in_target, weighting.by_row, leverages)
    if not weighting.converged:
        raise explain(weighting, slack)
    return weighting, tuple(notes)
