"""Why a fit failed, and what would work instead. Every remedy is confirmed by a refit."""

from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ebjax.errors import ConvergenceError, DataError, Error, InfeasibleError, listing
from ebjax.frames.columns import Vector, count
from ebjax.frames.scales import tolerance_units
from ebjax.frames.support import outside_support
from ebjax.frames.term import Value
from ebjax.results.weighting import Weighting
from ebjax.solver.dual import Status
from ebjax.solver.search import Root
from ebjax.weights.entropy import INSIDE

_LOOSEST_ADVISED = 0.5  # beyond it, a tolerance gives weights that balance nothing


def tolerance_vector(units: Vector, tolerance: Vector | float, slack: Vector | float) -> Vector:
    """In each term's own units. `slack` is what a one-sided target already allows."""
    return units * tolerance * INSIDE + slack


def explain(weighting: Weighting, slack: Vector | float = 0.0) -> Error:
    prepared = weighting.prepared
    if weighting.fitted.status == Status.INVALID_INPUT:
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
    def loosened(tolerance: float) -> Weighting:
        return weighting.refit(tolerance=prepared.written.widen(tolerance_vector(units, tolerance, slack)))

    tolerance = _smallest(
        lambda value: loosened(value).converged, max(_least_possible(weighting, units, slack), 1e-6), 1e6
    )
    terms, cause = conflict(weighting, None if tolerance is None else loosened(tolerance))
    remedies = []
    if tolerance is not None and tolerance <= _LOOSEST_ADVISED:
        remedies.append(f"pass tolerance={tolerance:g}, the smallest that works")
    elif tolerance is not None:
        cause += f" Even the closest weights leave a standardised difference of {tolerance:g}."

    cap = None
    if weighting.data.max_weight is not None:
        cap = _smallest(
            lambda value: weighting.refit(max_weight=np.float64(value)).converged,
            float(weighting.data.max_weight),
            1e9,
        )
    if cap is not None:
        cause = f"max_weight={float(weighting.data.max_weight):g} is too low to balance {listing(terms)}."  # type: ignore[arg-type]
        remedies.insert(0, f"pass max_weight={cap:g}, the smallest that works")

    outside = outside_support(prepared) if len(prepared.arms.levels) > 1 else np.zeros(0, bool)
    rows = prepared.rows.labels(np.flatnonzero(outside)).tolist()
    if rows:
        cause += f" Outside the other group's range: {count(len(rows), 'row')} ({listing(rows, 5)})."
        if weighting.without(outside).converged:
            remedies.append("pass trim=True to drop those rows, which changes the estimand")
    advice = "; or ".join([*remedies, "drop or coarsen those terms"])
    if weighting.fitted.status == Status.MAX_STEPS:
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
    group_code: int
    arm: int
    root: Root
    targets: Vector
    low: Vector
    high: Vector


def _first_failure(weighting: Weighting) -> _Failure:
    prepared, data, roots = weighting.prepared, weighting.data, weighting.roots()
    place = next(place for place, (*_, root) in enumerate(roots) if root.status != Status.CONVERGED)
    group_code, arm, root = roots[place]
    mass = np.asarray(data.mass if data.base is None else data.mass * data.base)
    usable = (prepared.arms.codes == arm) & (prepared.layout.scatter(mass, len(prepared.rows)) > 0)
    rows = np.flatnonzero(
        usable if prepared.groups is None else usable & (prepared.groups.codes == group_code)
    )
    columns = (prepared.values(j)[rows] for j in range(len(prepared.terms)))
    low, high = np.array([(x.min(), x.max()) if len(x) else (-np.inf, np.inf) for x in columns]).T
    return _Failure(
        place, group_code, arm, root, prepared.written.narrow(root.boundary.targets + data.origin), low, high
    )


def _least_possible(weighting: Weighting, units: Vector, slack: Vector | float) -> float:
    """The tolerance that the worst term needs by itself, which is often all that is needed."""
    *_, targets, low, high = _first_failure(weighting)
    beyond = np.maximum(low - targets, targets - high) - slack
    return min(float(np.max(beyond[units > 0] / units[units > 0])), 1e6)


def conflict(weighting: Weighting, barely: Weighting | None = None) -> tuple[list[str], str]:
    """The terms in conflict, and a sentence on them. `barely` is the fit at the least tolerance that works."""
    prepared, names, data = weighting.prepared, weighting.prepared.names, weighting.data
    place, group_code, arm, root, *ranges = _first_failure(weighting)
    group, population = prepared.arms.describe(arm), prepared.population > 0
    if prepared.groups is not None:
        group = f"{group} in by= level {prepared.groups.levels[group_code]!r}"
        population &= prepared.groups.codes == group_code

    alone = {}
    for j, (term, target, low, high) in enumerate(zip(prepared.terms, *ranges, strict=True)):
        allowed = 1e-12 * max(abs(low), abs(high)) + (
            0.0 if data.tolerance is None else data.tolerance[prepared.written.places[j]]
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
    pull = prepared.written.narrow(pull)
    terms = [names[j] for j in np.argsort(-pull) if pull[j] >= 0.05 * pull.max()]
    return (
        terms,
        f"No weights on the {group} balance {listing(terms)} at once, though each is within their range.",
    )
