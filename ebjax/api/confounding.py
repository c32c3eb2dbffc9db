"""Hidden confounding of a given strength: bounds on the effect, and where they reach no effect."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy.optimize import brentq

from ebjax.api.answer import Answer
from ebjax.api.bootstrap import Plan
from ebjax.core.precision import compiled
from ebjax.errors import DataError
from ebjax.estimators.design import Design, Fitted, Outcomes
from ebjax.estimators.summaries import arm_means
from ebjax.frames.columns import Vector
from ebjax.inference.bounds import Bounds

_STRONGEST = 1000.0


@compiled("bounds")
def _bounds(bounds: Bounds, design: Design, data: tuple[Outcomes, Any], fitted: Fitted) -> Any:
    return bounds.at(design, data, jnp.ones_like(design.sampling), fitted)


def check_strengths(strengths: Any) -> Vector:
    values = np.atleast_1d(np.asarray(strengths, float))
    if not len(values) or not np.all((values >= 1) & np.isfinite(values)):
        raise DataError(
            f"A strength is a factor on the odds, of 1 (no confounding) or more, not {strengths!r}."
        )
    return values


@dataclass(frozen=True)
class MarginalModel:
    """Bounds are (strengths, 2), and on the log scale for ratios."""

    answer: Answer
    sharp: bool

    def __post_init__(self) -> None:
        estimator = self.answer.question.estimator
        if estimator.summary is not arm_means:
            raise DataError(
                "The bounds are on weighted means of arms, so they do not cover a dose or adjust=."
            )
        if not getattr(estimator.method, "normalise", True):
            raise DataError(
                "The bounds renormalise the weights, so they do not cover Horvitz-Thompson weights."
            )

    def bounds(self, strengths: Any) -> Vector:
        question, solved = self.answer.question, self.answer.question.solved
        statistic = Bounds(question.estimator, self.sharp)
        one_by_one = check_strengths(strengths)[:, None]  # so that any grid shares one compilation
        return np.vstack(
            [_bounds(statistic, solved.design, (question.outcomes, one), solved.fitted) for one in one_by_one]
        )

    def intervals(self, strengths: Any, plan: Plan) -> Vector:
        """Percentile intervals of the bounds, widened as the effect's own bootstrap would be."""
        question, bounds = self.answer.question, self.bounds(strengths)
        data = question.outcomes, check_strengths(strengths)
        results = plan.refit(question.solved, Bounds(question.estimator, self.sharp), data, question.clusters)
        tail = (1 - question.level) / 2
        ends = [
            np.nanquantile(results[..., side], share, axis=0) for side, share in enumerate([tail, 1 - tail])
        ]
        return bounds + (np.stack(ends, axis=1) - bounds) * self.answer.widening()[1]

    def breakdown(self, plan: Plan | None) -> float:
        """The least strength at which the bounds, or given a `plan` their interval, include no effect."""
        positive, known = bool(self.answer.figures.values[0] > 0), {}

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
