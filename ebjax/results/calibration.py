"""The result of `calibrate`."""

import os
from dataclasses import dataclass
from itertools import compress
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError, check_count, listing
from ebjax.frames.arms import Arms, read_arms
from ebjax.report.axes import Axes
from ebjax.results import curves
from ebjax.results.appendix import check_page_path, resampling_options, write_report
from ebjax.results.bootstrap import Bootstrap
from ebjax.results.effect import Effect
from ebjax.results.outcomes import MOST_LEVELS
from ebjax.results.question import Question, ask
from ebjax.results.resampling import Plan
from ebjax.results.sample import WeightedSample


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(WeightedSample):
    """A sample weighted to published figures, which its standard errors take as constants, or to another table."""

    @property
    def ess(self) -> float:
        return float(self._weighting.ess[0])

    def mean(
        self,
        outcome: Any,
        cluster: Any = None,
        level: float = 0.95,
        variance: str = "corrected",
        *,
        strata: Any = None,
        by: Any = None,
    ) -> Effect:
        """The weighted mean of an outcome, or of a list of them; for a categorical, each level's share.

        `by` is a column, or a list of them, within whose levels to take the means.
        """
        return Effect._of(
            self._ask(outcome, cluster=cluster, level=level, variance=variance, strata=strata, by=by)
        )

    def effect(
        self,
        outcome: Any,
        treatment: Any = None,
        scale: str | None = None,
        versus: tuple[float, float] | None = None,
        treated: Any = None,
        **options: Any,
    ) -> Effect:
        """An effect in the published population. `options` are `cluster`, `strata`, `level` and `variance`.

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
        if versus is not None:
            _check_comparator(versus)
        own = Effect._of(self._ask(outcome, treatment, treated, scale=scale, **options))
        if versus is None:
            return own
        if len(own._question.labels) > 1:
            raise DataError(
                f"versus is one published estimate, for one outcome and contrast, but {len(own._question.labels)} "
                f"figures were asked for: {listing(own._question.labels)}. Ask for one at a time; "
                "for a level's share, by that label."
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

    def plot_survival(
        self,
        time: Any,
        event: Any,
        treatment: Any = None,
        treated: Any = None,
        ax: Axes | None = None,
        **options: Any,
    ) -> Axes:
        """The weighted Kaplan-Meier curve, of all rows or in each arm of a `treatment`."""
        return curves.plot_survival(
            self._weighting, self._arms(treatment, treated), time, event, ax, **options
        )

    def report(self, outcome: Any = None, path: str | os.PathLike[str] | None = None, **options: Any) -> str:
        """One self-contained HTML page of targets and weights, saved if given a `path`.

        With an outcome, `options` are those of `mean` or `effect`, and `replicates`, `seed` and `kind` to add
        a bootstrap.
        """
        check_page_path(path)
        resampling, effect = resampling_options(options), None
        if outcome is not None:
            compares = options.get("treatment") is not None or options.get("versus") is not None
            effect = (
                self.effect(outcome, **options) if compares else Effect._of(self._ask(outcome, **options))
            )
        bootstrap = self.bootstrap(outcome, **resampling, **options) if resampling else None
        return write_report(self, effect, bootstrap, [], path, options)

    def _arms(self, treatment: Any, treated: Any) -> Arms:
        if treatment is None:
            return self._weighting.prepared.arms
        name, found = self._weighting.prepared.rows.categories(treatment, "treatment")
        return read_arms(str(name), found, "ATE" if treated is None else "ATT", treated)

    def _ask(
        self, outcome: Any, treatment: Any = None, treated: Any = None, by: Any = None, **options: Any
    ) -> Question:
        if "adjust" in options:
            raise DataError("A calibration takes no adjust: the published population's rows are unknown.")
        if options.pop("versus", None) is not None:
            raise DataError(
                "A published comparator cannot be resampled, so versus= has no bootstrap. effect(versus=) gives its "
                "interval, and report(versus=) does without replicates=."
            )
        if by is not None:
            if treatment is not None:
                raise DataError("by= is for means. For effects within subgroups, calibrate with by=.")
            name, (codes, levels, _) = self._weighting.prepared.rows.categories(by, "by")
            check_count(f"The number of levels of {name!r}", len(levels), 1, MOST_LEVELS)
            if empty := list(compress(levels, np.bincount(codes, self._weighting.by_row) == 0)):
                raise DataError(
                    f"The by= level {listing(empty)} has no weight, and so no mean. Drop or merge it."
                )
            return ask(self._weighting, outcome, groups=Arms(name, codes, levels, compared=False), **options)
        return ask(self._weighting, outcome, groups=self._arms(treatment, treated), **options)


def _check_comparator(versus: Any) -> None:
    pair = isinstance(versus, list | tuple | np.ndarray | pd.Series) and len(versus) == 2
    value, se = versus if pair else (np.nan, np.nan)
    if isinstance(se, list | tuple | np.ndarray):
        raise DataError(
            "versus is one published estimate and its se, not its interval. From a 95% interval, the se is "
            "(high - low) / 3.92; for an anchored ratio, whose se is of its log, it is log(high / low) / 3.92."
        )
    if not all(isinstance(part, Real) and np.isfinite(float(part)) for part in (value, se)) or se < 0:
        raise DataError(f"versus is one published estimate and its se, as in (0.8, 0.15); not {versus!r}.")
