"""The result of `calibrate`."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from ebjax.errors import DataError
from ebjax.frames.arms import read_arms
from ebjax.results.bootstrap import Bootstrap
from ebjax.results.effect import Effect
from ebjax.results.question import Question, ask
from ebjax.results.resampling import Plan
from ebjax.results.sample import WeightedSample


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(WeightedSample):
    """A sample weighted to published figures, which its standard errors take as constants."""

    @property
    def ess(self) -> float:
        return float(self._weighting.ess[0])

    def mean(
        self, outcome: Any, cluster: Any = None, level: float = 0.95, variance: str = "corrected"
    ) -> Effect:
        """The weighted mean of an outcome, or of a list of them."""
        return Effect._of(ask(self._weighting, outcome, cluster, level=level, variance=variance))

    def effect(
        self,
        outcome: Any,
        treatment: Any = None,
        scale: str | None = None,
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
        own = Effect._of(self._ask(outcome, treatment, treated, scale=scale, **options))
        if versus is None:
            return own
        if (
            np.shape(versus) != (2,)
            or not all(isinstance(part, Real) and np.isfinite(part) for part in versus)
            or versus[1] < 0
            or own._question.index is not None
        ):
            raise DataError(
                f"versus is one published estimate and its se, for one outcome and contrast; not {versus!r}."
            )
        (value, se), scale = versus, own._question.measure.scale
        odds = treatment is None and scale == "odds_ratio"
        if scale != "difference" and not 0 < value < (1 if odds else np.inf):
            raise DataError(
                f"On this scale versus starts with a {'proportion' if odds else 'positive number'}, not {value!r}."
            )
        if odds:
            value, se = value / (1 - value), se / (value * (1 - value))
        elif treatment is None and scale == "ratio":
            se /= value
        return own._less(value if scale == "difference" else np.log(value), se)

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
            return ask(self._weighting, outcome, **options)
        name, found = self._weighting.prepared.rows.categories(treatment, "treatment")
        groups = read_arms(str(name), found, "ATE" if treated is None else "ATT", treated)
        return ask(self._weighting, outcome, groups=groups, **options)
