"""Why a fit failed, and what would work instead. Every remedy is confirmed by a refit."""

from bisect import bisect_left
from collections.abc import Callable
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from ebjax.errors import ConvergenceError, DataError, Error, InfeasibleError, listing
from ebjax.frames.columns import Vector, count
from ebjax.frames.prepare import Prepared
from ebjax.frames.scales import tolerance_by_term, tolerance_units
from ebjax.frames.support import outside_support
from ebjax.frames.term import Level
from ebjax.results.weighting import Weighting
from ebjax.solver.dual import Status
from ebjax.solver.search import Root
from ebjax.weights.entropy import INSIDE

_LOOSEST_ADVISED = 0.5  # beyond it, a tolerance gives weights that balance nothing
_MOST_LOOSENED = 32  # terms, in advice by term
_LIMITS = {
    "max_weight": ("low", "smallest"),
    "min_weight": ("high", "largest"),
    "ratio_bounds": ("narrow", "least widening"),
}


def tolerance_vector(units: Vector, tolerance: Vector | float, slack: Vector | float) -> Vector:
    """In each term's own units. `slack` is what a one-sided target already allows."""
    return units * tolerance * INSIDE + slack


def explain(weighting: Weighting, slack: Vector | float = 0.0) -> Error:
    prepared = weighting.prepared
    if weighting.fitted.status == Status.INVALID_INPUT:
        largest = np.nan_to_num(
            np.abs(prepared.regressors.ranges(np.arange(len(prepared.rows)))), nan=np.inf
        ).max(axis=0)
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
    few = None
    if tolerance is not None and tolerance <= _LOOSEST_ADVISED:
        few = _few_tolerances(weighting, units, slack)
        remedies.append(_tolerance_advice(prepared, units, tolerance, few))
    elif tolerance is not None:
        cause += f" Even the closest weights leave a standardised difference of {tolerance:g}."

    limits = _wider_limits(weighting)
    for name, value in limits.items():
        given = np.asarray(getattr(weighting.data, name)).tolist()
        fault, best = _LIMITS[name]
        cause = f"{name}={_written(given)} is too {fault} to balance {listing(terms)}."
        remedies.insert(0, f"pass {name}={_written(value)}, the {best} that works")
    if weighting.data.bounded and not limits and weighting.refit(**dict.fromkeys(_LIMITS)).converged:
        remedies.insert(0, "drop the limits on the weights")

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
    return InfeasibleError(
        f"{cause} To go on, {advice}.", terms, tolerance, rows=rows, tolerances=few, **limits
    )


def _tolerance_advice(prepared: Prepared, units: Vector, overall: float, few: dict[str, float] | None) -> str:
    """One tolerance for all terms lets the weights give up on targets that were never in conflict."""
    terms = np.count_nonzero(units)
    if few is not None:
        exact = np.count_nonzero(units * (tolerance_by_term(prepared, few) == 0))
        return f"pass tolerance={few}, which keeps the other {count(exact, 'term')} exact"
    return f"pass tolerance={overall:g}, the smallest that works" + (
        f", though all {terms:,} terms may then miss their targets by that much" * bool(terms > 1)
    )


def _few_tolerances(weighting: Weighting, units: Vector, slack: Vector | float) -> dict[str, float] | None:
    """Tolerances that work and leave most terms exact. The user's own are kept."""
    prepared, given = weighting.prepared, weighting.data.tolerance
    loose = units > 0  # the terms that can take a tolerance
    allowed = np.zeros(len(units))
    if given is not None:
        allowed[loose] = (prepared.written.narrow(given) - slack)[loose] / (units[loose] * INSIDE)
    own = {
        name: float(f"{value:.6g}") for name, value in zip(prepared.names, allowed, strict=True) if value > 0
    }
    candidates = set(compress(prepared.names, loose))

    def tolerances(chosen: list[str], value: float) -> dict[str, float]:
        return own | {name: max(value, own.get(name, 0.0)) for name in chosen}

    def refit(chosen: list[str], value: float = _LOOSEST_ADVISED) -> Weighting:
        by_term = tolerance_by_term(prepared, tolerances(chosen, value))
        return weighting.refit(tolerance=prepared.written.widen(tolerance_vector(units, by_term, slack)))

    # Each failure points to the terms that caused it.
    chosen: list[str] = []
    attempt = weighting
    while not attempt.converged:
        blamed = [name for name in conflict(attempt)[0] if name in candidates and name not in chosen]
        blamed = blamed or [name for name in _neighbours(prepared, chosen) if name in candidates]
        chosen += blamed[: max(len(chosen), 1)]
        if not blamed or len(own.keys() | chosen) > _MOST_LOOSENED:
            return None
        attempt = refit(chosen)
    for name in chosen[::-1]:
        if (others := [other for other in chosen if other != name]) and refit(others).converged:
            chosen = others
    least = _smallest(lambda value: refit(chosen, value).converged, 1e-6, _LOOSEST_ADVISED)
    found = tolerances(chosen, least or _LOOSEST_ADVISED)
    return None if tolerance_by_term(prepared, found)[loose].all() else found


def _neighbours(prepared: Prepared, names: list[str]) -> list[str]:
    """Other terms of the same covariates. One level's share cannot fall unless another's may rise."""
    covariates = {one for term in prepared.terms if term.name in names for one in term.covariates}
    return [
        term.name for term in prepared.terms if term.name not in names and covariates & set(term.covariates)
    ]


def _written(limit: Any) -> str:
    return f"{limit:g}" if np.ndim(limit) == 0 else f"({limit[0]:g}, {limit[1]:g})"


def _wider_limits(weighting: Weighting) -> dict[str, Any]:
    """For each limit on the weights, the nearest value at which the fit succeeds, if one does."""
    data = weighting.data

    def rounded(value: float, rounding: str) -> float:
        return float(Context(3, rounding).create_decimal(f"{value:.12g}"))

    def ratios(factor: float) -> tuple[float, float]:
        low, high = np.asarray(data.ratio_bounds).tolist()
        return rounded(low / factor, ROUND_FLOOR), rounded(high * factor, ROUND_CEILING)

    searches: dict[str, tuple[Callable[[float], Any], Any]] = {
        "max_weight": (float, data.max_weight),
        "min_weight": (lambda inverse: rounded(1 / inverse, ROUND_FLOOR), 1 / (data.min_weight or 1)),
        "ratio_bounds": (ratios, 1.0),
    }

    def nearest(name: str) -> Any:
        limit, lowest = searches[name]
        step = _smallest(
            lambda step: weighting.refit(**{name: np.float64(limit(step))}).converged,
            float(lowest),
            1e9 if name == "max_weight" else 1e3,
        )
        return step and limit(step)

    return {name: value for name in searches if getattr(data, name) is not None and (value := nearest(name))}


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
    low, high = (
        prepared.regressors.ranges(rows)
        if len(rows)
        else np.outer([-np.inf, np.inf], np.ones(len(prepared.terms)))
    )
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
    place, group_code, arm, root, targets, low, high = _first_failure(weighting)
    group, population = (
        "observed " * ("observed" in prepared.rows.roles) + prepared.arms.describe(arm),
        prepared.population > 0,
    )
    if prepared.groups is not None:
        group = f"{group} in by= level {prepared.groups.levels[group_code]!r}"
        population &= prepared.groups.codes == group_code

    allowed = 1e-12 * np.maximum(np.abs(low), np.abs(high))
    allowed += 0.0 if data.tolerance is None else prepared.written.narrow(data.tolerance)

    def out_of_range(j: int) -> str:
        if isinstance(prepared.terms[j], Level) and high[j] == 0 and len(prepared.arms.levels) > 1:
            rows = count(int(prepared.values(j)[population].sum()), "row")
            return f"The level {names[j]!r} has {rows} in the target population but none among the {group}."
        return (
            f"Cannot balance {names[j]!r}: its target is {targets[j]:.6g}, but the {group} only span "
            f"{low[j]:.6g} to {high[j]:.6g}."
        )

    if alone := np.flatnonzero((targets < low - allowed) | (targets > high + allowed)).tolist():
        more = f" So it is for {count(len(alone) - 3, 'more term')}." if len(alone) > 3 else ""
        return [names[j] for j in alone], " ".join(map(out_of_range, alone[:3])) + more

    # The multipliers that diverge point from the target to the rows. A tolerance makes them sparse.
    pulled = root if barely is None else barely.roots()[place][2]
    pull = np.nan_to_num(np.abs(pulled.multipliers + pulled.boundary.multipliers) * pulled.geometry.spread)
    pull = prepared.written.narrow(pull)
    terms = [names[j] for j in np.argsort(-pull) if pull[j] >= 0.05 * pull.max()]
    return (
        terms,
        f"No weights on the {group} balance {listing(terms)} at once, though each is within their range.",
    )
