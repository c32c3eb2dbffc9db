"""Why a fit failed, and what would work instead. Every remedy is confirmed by a refit."""

from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ebjax.api.solved import Solved, widened
from ebjax.core.status import Status
from ebjax.errors import ConvergenceError, DataError, Error, InfeasibleError, listing
from ebjax.frames.columns import Vector, count
from ebjax.frames.scales import tolerance_units
from ebjax.frames.support import outside_support
from ebjax.frames.term import Value

# Tolerances are met from inside by more than the solver's own error, so that they hold exactly.
_INSIDE = 1 - 1e-8


def tolerance_vector(units: Vector, tolerance: Vector | float, slack: Vector | float) -> Vector:
    """In each term's own units. `slack` is what a one-sided target already allows."""
    return units * tolerance * _INSIDE + slack


def explain(solved: Solved, slack: Vector | float = 0.0) -> Error:
    prepared = solved.prepared
    if solved.fitted.status == Status.INVALID_INPUT:
        largest = [
            np.nan_to_num(np.abs(prepared.values(j)), nan=np.inf).max() for j in range(len(prepared.terms))
        ]
        if max(largest) < 1e100:
            return DataError("base_weights is 0 for every row of a group that has to be weighted.")
        return DataError(
            f"The term {prepared.names[int(np.argmax(largest))]!r} overflows. Rescale its columns."
        )

    units = tolerance_units(prepared)

    @lru_cache(maxsize=2)
    def loosened(tolerance: float) -> Solved:
        return solved.again(tolerance=widened(tolerance_vector(units, tolerance, slack), solved.design))

    tolerance = _smallest(
        lambda value: loosened(value).converged, max(_least_possible(solved, units, slack), 1e-6), 1e6
    )
    terms, cause = conflict(solved, None if tolerance is None else loosened(tolerance))
    remedies = [] if tolerance is None else [f"pass tolerance={tolerance:g}, the smallest that works"]

    cap = None
    if solved.design.max_weight is not None:
        cap = _smallest(
            lambda value: solved.again(max_weight=np.float64(value)).converged,
            float(solved.design.max_weight),
            1e9,
        )
    if cap is not None:
        cause = f"max_weight={float(solved.design.max_weight):g} is too low to balance {listing(terms)}."  # type: ignore[arg-type]
        remedies.insert(0, f"pass max_weight={cap:g}, the smallest that works")

    outside = outside_support(prepared) if len(prepared.arms.levels) > 1 else np.zeros(0, bool)
    rows = prepared.rows.labels(np.flatnonzero(outside)).tolist()
    if rows:
        cause += f" Outside the other group's range: {count(len(rows), 'row')} ({listing(rows, 5)})."
        if solved.without(outside).converged:
            remedies.append("pass trim=True to drop those rows, which changes the estimand")
    advice = "; or ".join([*remedies, "drop or coarsen those terms"])
    if solved.fitted.status == Status.MAX_STEPS:
        return ConvergenceError(
            f"The solver reached neither balance on {listing(terms)} nor a proof that there is none: the "
            f"targets are at the very edge of what the rows allow. To go on, {advice}."
        )
    return InfeasibleError(f"{cause} To go on, {advice}.", terms, tolerance, cap, rows)


def _smallest(works: Callable[[float], bool], lowest: float, highest: float) -> float | None:
    """The least number of three digits in this range that works: `lowest` itself, or else by bisection."""

    def number(step: int) -> float:
        decade, digits = divmod(step, 900)
        return float(f"{100 + digits}e{decade - 2}")

    steps = range(-900 * 7, 900 * 10)
    first, last = (steps[bisect_left(steps, end, key=number)] for end in (lowest, highest))
    if works(number(first)):
        return number(first)
    if not works(number(last)):
        return None
    return number(first + 1 + bisect_left(range(first + 1, last), True, key=lambda step: works(number(step))))


class _Failure(NamedTuple):
    """The first solve that failed, with each term's target and its range in the rows that could have weight."""

    place: int
    stratum: int
    arm: int
    root: Any
    targets: Vector
    low: Vector
    high: Vector


def _first_failure(solved: Solved) -> _Failure:
    prepared, design, roots = solved.prepared, solved.design, solved.roots()
    place = next(place for place, (*_, root) in enumerate(roots) if root.status != Status.CONVERGED)
    stratum, arm, root = roots[place]
    mass = np.asarray(design.sampling if design.base is None else design.sampling * design.base)
    usable = (prepared.arms.codes == arm) & (prepared.layout.scatter(mass, len(prepared.rows)) > 0)
    rows = np.flatnonzero(usable if prepared.strata is None else usable & (prepared.strata.codes == stratum))
    columns = (prepared.values(j)[rows] for j in range(len(prepared.terms)))
    low, high = np.array([(x.min(), x.max()) if len(x) else (-np.inf, np.inf) for x in columns]).T
    return _Failure(place, stratum, arm, root, (root.boundary.targets + design.origin)[: len(low)], low, high)


def _least_possible(solved: Solved, units: Vector, slack: Vector | float) -> float:
    """The tolerance that the worst term needs by itself, which is often all that is needed."""
    *_, targets, low, high = _first_failure(solved)
    beyond = np.maximum(low - targets, targets - high) - slack
    return min(float(np.max(beyond[units > 0] / units[units > 0])), 1e6)


def conflict(solved: Solved, barely: Solved | None = None) -> tuple[list[str], str]:
    """The terms in conflict, and a sentence on them. `barely` is the fit at the least tolerance that works."""
    prepared, names, design = solved.prepared, solved.prepared.names, solved.design
    place, stratum, arm, root, *ranges = _first_failure(solved)
    group, population = prepared.arms.describe(arm), prepared.population > 0
    if prepared.strata is not None:
        group = f"{group} in by= level {prepared.strata.levels[stratum]!r}"
        population &= prepared.strata.codes == stratum

    alone = {}
    for j, (term, target, low, high) in enumerate(zip(prepared.terms, *ranges, strict=True)):
        allowed = 1e-12 * max(abs(low), abs(high)) + (
            0.0 if design.tolerance is None else design.tolerance[j]
        )
        if low - allowed <= target <= high + allowed:
            continue
        if isinstance(term, Value) and term.level is not None and high == 0 and len(prepared.arms.levels) > 1:
            rows = count(int(prepared.values(j)[population].sum()), "row")
            alone[term.name] = (
                f"The level {term.name!r} has {rows} in the target population but none among the {group}."
            )
        else:
            alone[term.name] = (
                f"Cannot balance {term.name!r}: its target is {target:.6g}, but the {group} only span "
                f"{low:.6g} to {high:.6g}."
            )
    if alone:
        more = f" So it is for {count(len(alone) - 3, 'more term')}." if len(alone) > 3 else ""
        return list(alone), " ".join(list(alone.values())[:3]) + more

    # The multipliers that diverge point from the target to the rows. A tolerance makes them sparse.
    pulled = root if barely is None else barely.roots()[place][2]
    pull = np.nan_to_num(np.abs(pulled.multipliers + pulled.boundary.multipliers) * pulled.geometry.spread)
    pull = pull[: len(names)]
    terms = [names[j] for j in np.argsort(-pull) if pull[j] >= 0.05 * pull.max()]
    return (
        terms,
        f"No weights on the {group} balance {listing(terms)} at once, though each is within their range.",
    )
