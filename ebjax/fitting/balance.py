"""Entropy balancing from a data frame."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ebjax.errors import DataError, check_choice, listing
from ebjax.frames.columns import Vector, count
from ebjax.frames.outliers import refuse_far_values
from ebjax.frames.prepare import Prepared, prepare, read_rows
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
    outliers: str = "raise",
    solver: str = "newton",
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
        by: A column within whose levels to balance.
        trim: Drop the target population's rows that lie outside another arm's range.
        missing: "raise", "drop" the rows, or balance an "indicator" of missing covariates.
        outliers: "raise" if a far-out value, such as an age of 9999, would balance a term alone; or "keep".
        solver: "newton" or "lbfgs". Both give the same weights.

    Raises:
        InfeasibleError: No weights balance the terms. It names them, and says what would work.
        DataError: The data or an option cannot be used.
    """
    estimand = read_estimand(estimand, ["ATT", "ATUT", "ATE", "dose"])
    check_choice("trim", trim, (False, True))
    if estimand == "dose" and (trim or by is not None or treated is not None):
        raise DataError("A dose has no arms, so it takes no treated, trim or by.")
    parsed, rows = read_rows(
        data,
        formula,
        missing,
        estimand == "dose",
        sampling_weights=sampling_weights,
        base_weights=base_weights,
        by=by,
        outliers=outliers,
    )
    options = estimand, treated, moments, interactions, quantiles
    prepared = prepare(parsed, rows, *options)
    if trim:
        prepared = prepare(
            parsed, trimmed(prepared, outside_support(prepared), "outside common support"), *options
        )
    weigher: Weigher = Entropy(prepared.arms.focal, solver)
    if estimand == "dose":
        weigher = Dose(None, solver, len(prepared.terms) // 2)
    if by is not None:
        weigher = Within(weigher.focal, weigher)
    weighting, notes = solve_constrained(prepared, weigher, tolerance, max_weight, solver)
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
    max_weight: float | None,
    solver: str,
    targets: Vector | None = None,
    slack: Vector | float = 0.0,
    total: float | None = None,
) -> tuple[Weighting, tuple[str, ...]]:
    """A fit that balances, and notes on its constraints; or the error that explains why there is none."""
    check_choice("solver", solver, SOLVERS)
    if max_weight is not None and not (
        isinstance(max_weight, int | float | np.number) and 1 < max_weight < np.inf
    ):
        raise DataError(
            f"max_weight is a multiple of the mean weight, so it must exceed 1, not {max_weight!r}."
        )
    allowed = (
        0.0 if isinstance(tolerance, float) and tolerance == 0 else tolerance_by_term(prepared, tolerance)
    )
    written, notes = prepared.written, []
    changes: dict[str, Any] = {} if targets is None else {"shift": written.widen(targets) - written.origin}
    if np.any(allowed) or np.any(slack):
        changes["tolerance"] = written.widen(tolerance_vector(tolerance_units(prepared), allowed, slack))
    if np.any(allowed):
        notes.append(f"Standardised differences of up to {np.max(allowed):g} are allowed.")
    if max_weight is not None:
        changes |= {"max_weight": np.float64(max_weight), "cap_factors": prepared.cap_factors()}
        notes.append(f"Weights are capped at {max_weight:g} times their group's mean.")
    weighting = Weighting.run(prepared, weigher, prepared.data()._replace(**changes), total)
    if prepared.rows.outliers == "raise":
        leverages = (
            prepared.layout.scatter(weighting.leverages, len(prepared.rows)) if weighting.converged else None
        )
        in_target = None if targets is not None else prepared.population > 0
        refuse_far_values(prepared.rows, prepared.arms.codes, in_target, weighting.by_row, leverages)
    if not weighting.converged:
        raise explain(weighting, slack)
    return weighting, tuple(notes)
