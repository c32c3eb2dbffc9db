"""Hidden confounding of a given strength: bounds on the effect, and where they reach no effect."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ebjax.errors import DataError
from ebjax.inference import bounds
from ebjax.results.effect import Effect
from ebjax.results.resampling import Plan
from ebjax.runtime.machine import Vector
from ebjax.runtime.programs import Program

_STRONGEST = 1000.0
_STARTS = 4
_PROGRAMS = {False: Program(bounds.bounds), True: Program(bounds.sharp_bounds)}


def check_strengths(strengths: ArrayLike) -> Vector:
    values = np.atleast_1d(np.asarray(strengths, float))
    if not len(values) or not np.all((values >= 1) & np.isfinite(values)):
        raise DataError(
            f"A strength is a factor on the odds, of 1 (no confounding) or more, not {strengths!r}."
        )
    return values


@dataclass(frozen=True)
class MarginalModel:
    """Bounds are (strengths, 2), and on the log scale for ratios."""

    effect: Effect
    sharp: bool

    def __post_init__(self) -> None:
        question = self.effect._question
        if question.weighting.prepared.estimand == "dose":
            raise DataError("The bounds move the odds of being in an arm, so they do not cover a dose.")
        if not question.weighting.weigher.normalised:
            raise DataError(
                "The bounds renormalise the weights, so they do not cover Horvitz-Thompson weights."
            )
        if self.sharp and not self.exact:
            raise DataError("The sharp bounds are for means without adjust=. Use the plain ones.")

    @property
    def exact(self) -> bool:
        """Whether the search is sure to reach the bounds."""
        return self.effect._question.statistic.is_mean and self.effect._question.adjusters is None

    def _model(self, strengths: Vector) -> bounds.Confounding:
        question, prepared = self.effect._question, self.effect._question.weighting.prepared
        movable = prepared.layout.arms != prepared.arms.focal
        starts = 1 if self.exact else _STARTS
        return bounds.Confounding(question.measure, question.weighting.data.terms, movable, strengths, starts)

    def bounds(self, strengths: ArrayLike) -> Vector:
        weights = self.effect._question.weighting.weights
        one_by_one = check_strengths(strengths)[:, None]  # so that any grid shares one compilation
        return np.vstack([_PROGRAMS[self.sharp](self._model(one), weights) for one in one_by_one])

    def intervals(self, strengths: ArrayLike, plan: Plan) -> Vector:
        """Percentile intervals of the bounds, widened as the effect's own bootstrap would be."""
        question, found, function = (
            self.effect._question,
            self.bounds(strengths),
            _PROGRAMS[self.sharp].function,
        )
        results = plan.run(
            question.weighting, question.sampling, function, self._model(check_strengths(strengths))
        )
        tail = (1 - question.level) / 2
        low, high = (
            np.nanquantile(results[..., 0], tail, axis=0),
            np.nanquantile(results[..., 1], 1 - tail, axis=0),
        )
        margins = self.effect._evidence.protected(
            np.array([found[:, 0] - low, high - found[:, 1]]), question.level
        )
        return found + margins.T * [-1, 1]

    def breakdown(self, plan: Plan | None) -> float:
        """The least strength at which the bounds, or given a `plan` their interval, include no effect."""
        from scipy.optimize import brentq

        positive, known = bool(self.effect._evidence.value[0] > 0), {}

        def room(log_strength: float) -> float:
            if log_strength not in known:
                strength = np.exp(log_strength)
                ((low, high),) = self.bounds(strength) if plan is None else self.intervals(strength, plan)
                known[log_strength] = low if positive else -high
            return known[log_strength]

        low, high = 0.0, np.log(2.0)
        if room(low) <= 0:
            return 1.0
        while room(high) > 0:
            if high >= np.log(_STRONGEST):
                return np.inf
            low, high = high, 2 * high
        return float(np.exp(brentq(room, low, high, xtol=1e-8 if plan is None else 1e-3)))
