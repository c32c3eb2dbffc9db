"""Weighting one sample to published figures: survey raking, and matching-adjusted indirect comparison."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from ebjax.api.answer import Answer
from ebjax.api.balance import Tolerance, solve_constrained
from ebjax.api.bootstrap import Bootstrap, Plan
from ebjax.api.effect import Effect
from ebjax.api.question import Question, ask
from ebjax.api.weighted import WeightedSample
from ebjax.errors import DataError
from ebjax.estimators import balancing
from ebjax.frames.arms import read_arms
from ebjax.frames.targets import prepare_calibration


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(WeightedSample):
    """A sample weighted to published figures, which its standard errors take as constants."""

    @property
    def ess(self) -> float:
        return float(self._solved.ess[0])

    def mean(
        self, outcome: Any, cluster: Any = None, level: float = 0.95, variance: str = "corrected"
    ) -> Effect:
        """The weighted mean of an outcome, or of a list of them."""
        return Effect(Answer.of(ask(self._solved, outcome, cluster, level=level, variance=variance)))

    def effect(
        self,
        outcome: Any,
        treatment: Any = None,
        scale: str = "difference",
        versus: tuple[float, float] | None = None,
        treated: Any = None,
        **options: Any,
    ) -> Effect:
        """An effect in the published population. `options` are `cluster`, `level` and `variance`.

        Args:
            treatment: The column of the sample's own arms, which were weighted together.
            versus: With a `treatment` (anchored), the comparator's published effect against the same
                control, and its se: of the log, for a ratio. Without one (unanchored), the comparator's
                mean outcome and its se, both in the outcome's own units.
        """
        if treatment is None and versus is None:
            raise DataError(
                "An effect needs a treatment column, or versus=, or both. For a mean, use mean()."
            )
        answer = Answer.of(self._ask(outcome, treatment, treated, scale=scale, **options))
        if versus is None:
            return Effect(answer)
        if (
            np.shape(versus) != (2,)
            or not all(isinstance(part, Real) and np.isfinite(part) for part in versus)
            or versus[1] < 0
            or answer.question.index is not None
        ):
            raise DataError(
                f"versus is one published estimate and its se, for one outcome and contrast; not {versus!r}."
            )
        value, se = versus
        odds = treatment is None and scale == "odds_ratio"
        if scale != "difference" and not 0 < value < (1 if odds else np.inf):
            raise DataError(
                f"On this scale versus starts with a {'proportion' if odds else 'positive number'}, not {value!r}."
            )
        if odds:
            value, se = value / (1 - value), se / (value * (1 - value))
        elif treatment is None and scale == "ratio":
            se /= value
        return Effect(answer.less(value if scale == "difference" else np.log(value), se), _compared=True)

    def bootstrap(
        self,
        outcome: Any,
        replicates: int = 2000,
        seed: int = 0,
        kind: str = "bayesian",
        client: Any = None,
        **options: Any,
    ) -> Bootstrap:
        """Of the mean, or of the effect of a `treatment=` within the sample."""
        return Bootstrap._of(self._ask(outcome, **options), Plan(replicates, seed, kind), client)

    def _ask(self, outcome: Any, treatment: Any = None, treated: Any = None, **options: Any) -> Question:
        if "adjust" in options:
            raise DataError("A calibration takes no adjust: the published population's rows are unknown.")
        if treatment is None:
            return ask(self._solved, outcome, **options)
        name, found = self._solved.prepared.rows.categories(treatment, "treatment")
        groups = read_arms(str(name), found, "ATE" if treated is None else "ATT", treated)
        return ask(self._solved, outcome, groups=groups, **options)


def calibrate(
    data: Any,
    targets: Mapping[str, Any],
    *,
    total: float | None = None,
    sampling_weights: Any = None,
    base_weights: Any = None,
    tolerance: Tolerance = 0.0,
    max_weight: float | None = None,
    missing: str = "raise",
    outliers: str = "raise",
    solver: str = "newton",
) -> Calibration:
    """Weight a sample, as evenly as possible, to published means, SDs, quantiles and margins.

    Args:
        targets: By column: a mean; a dict of "mean", "sd", "median" and "quantiles" ({0.25: 40}); or a
            dict from levels to their shares or counts. Shares may leave levels out.
        total: What the weights sum to. By default they average 1.

    The other options are those of `balance`.
    """
    if total is not None and not (isinstance(total, int | float | np.number) and 0 < total < np.inf):
        raise DataError(f"total must be a positive number, not {total!r}.")
    prepared, figures = prepare_calibration(
        data,
        targets,
        missing,
        outliers=outliers,
        sampling_weights=sampling_weights,
        base_weights=base_weights,
    )
    values, sides = np.array([(figure.value, figure.side) for figure in figures]).T
    # A share of at least p is one within 1 of p + 1, so a one-sided target is a tolerance.
    method = balancing.Calibration(None, solver)
    solved, notes = solve_constrained(
        prepared, method, tolerance, max_weight, outliers, solver, values + sides, np.abs(sides)
    )
    return Calibration(solved, "Calibration", float(total or len(prepared.rows)), notes, values)
