"""The result of `balance`, `propensity` and `match`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from ebjax.errors import DataError
from ebjax.frames.columns import Vector
from ebjax.report.axes import Axes
from ebjax.results import curves
from ebjax.results.appendix import check_page_path, resampling_options, sensitivity_contents, write_report
from ebjax.results.bootstrap import Bootstrap
from ebjax.results.effect import Effect
from ebjax.results.frontier import Frontier
from ebjax.results.function import Inputs, as_function
from ebjax.results.question import ask
from ebjax.results.resampling import Plan
from ebjax.results.sample import WeightedSample
from ebjax.results.sensitivity import Sensitivity


@dataclass(frozen=True, eq=False, repr=False)
class Fit(WeightedSample):
    """Weights for a treatment's arms. Each arm's sum to the target population's total."""

    _scores: Vector | None = None

    @property
    def ess(self) -> pd.Series:
        """Each arm's effective sample size, (sum w)^2 / sum w^2."""
        arms = self._weighting.prepared.arms
        return pd.Series(self._weighting.ess, pd.Index(arms.levels, name=arms.name), name="ess", copy=True)

    @property
    def scores(self) -> pd.Series:
        """The propensity scores of the rows used."""
        if self._scores is None:
            raise DataError("This fit has no propensity score.")
        return pd.Series(
            self._scores, self._weighting.prepared.rows.labels(slice(None)), name="score", copy=True
        )

    def effect(
        self,
        outcome: Any,
        cluster: Any = None,
        scale: str | None = None,
        adjust: Any = None,
        level: float = 0.95,
        variance: str = "corrected",
        strata: Any = None,
    ) -> Effect:
        """The effect on an outcome, with a standard error that counts the weights as estimated.

        Args:
            outcome: A column name, a list of them, an array, or a `Statistic`. A categorical stands for
                each level's share.
            cluster: The column, or array, that says which rows were sampled together.
            strata: The same for strata, within which the rows or clusters were sampled.
            scale: "difference" (the default), "ratio" or "odds_ratio".
            adjust: Covariates for a weighted regression in each arm: the right side of a formula,
                a list of columns, or True for the fit's own terms.
            level: Of the confidence interval.
            variance: "corrected" for leverage, or "asymptotic", which R reports and which is
                too small when the effective sample size is.
        """
        return Effect._of(
            ask(self._weighting, outcome, cluster, scale, adjust, level, variance, strata=strata)
        )

    def bootstrap(
        self,
        outcome: Any,
        replicates: int = 2000,
        seed: int = 0,
        kind: str = "bayesian",
        client: Any = None,
        **options: Any,
    ) -> Bootstrap:
        """Refit the targets and weights under random row weights. `options` are those of `effect`.

        Args:
            replicates: Replicate i depends only on the seed and i.
            kind: "bayesian", which gives every row some weight, or "multinomial", which resamples rows.
            client: A Dask client to spread the work over.
        """
        return Bootstrap._of(ask(self._weighting, outcome, **options), Plan(replicates, seed, kind), client)

    def sensitivity(
        self,
        outcome: Any,
        strengths: Sequence[float] = (1.0, 1.25, 1.5, 2.0, 3.0),
        sharp: bool = False,
        replicates: int = 0,
        seed: int = 0,
        **options: Any,
    ) -> Sensitivity:
        """How fragile one effect is. `options` are those of `effect`, and `contrast` picks one of several.

        Args:
            strengths: The factors on the odds of treatment at which the summary shows bounds.
            sharp: Whether the summary also shows the sharp bounds, which cost more.
            replicates: Bootstrap replicates for intervals around the bounds, if any.
        """
        return Sensitivity._of(ask(self._weighting, outcome, **options), strengths, sharp, replicates, seed)

    def frontier(self, outcome: Any, tolerances: Sequence[float] | None = None, **options: Any) -> Frontier:
        """Imbalance, ESS and estimate at each tolerance; by default from 0 to the unweighted imbalance."""
        return Frontier._of(ask(self._weighting, outcome, **options), tolerances)

    def estimator(self, outcome: Any, **options: Any) -> tuple[Callable[[Inputs], Any], Inputs]:
        """The effect as a pure JAX function of its inputs, and those inputs as they were in this fit."""
        return as_function(ask(self._weighting, outcome, **options))

    def plot_survival(self, time: Any, event: Any, ax: Axes | None = None, **options: Any) -> Axes:
        """Each arm's weighted Kaplan-Meier curve, with a pointwise band and the numbers at risk.

        `options` are `cluster`, `strata`, `level` and `variance`.
        """
        return curves.plot_survival(
            self._weighting, self._weighting.prepared.arms, time, event, ax, **options
        )

    def plot_dose_response(self, outcome: Any, ax: Axes | None = None, **options: Any) -> Axes:
        """The mean outcome against the dose, with a pointwise band. `options` are as in `plot_survival`."""
        return curves.plot_dose_response(self._weighting, outcome, ax, **options)

    def report(
        self,
        outcome: Any,
        path: str | os.PathLike[str] | None = None,
        *,
        removal: bool = False,
        targets: bool = False,
        **options: Any,
    ) -> str:
        """One self-contained HTML page of effect, balance, weights and sensitivity, saved if given a `path`.

        `options` are those of `effect`, and `replicates`, `seed` and `kind` to add a bootstrap. `removal` and
        `targets` add those parts of the sensitivity analysis. The page names no row of the data, except the
        first few that were trimmed.
        """
        check_page_path(path)
        resampling = resampling_options(options)
        question = ask(self._weighting, outcome, **options)
        bootstrap = self.bootstrap(outcome, **resampling, **options) if resampling else None
        effect = Effect._of(question)
        analyses = (
            partial(self.sensitivity, one, **{"contrast": contrast, **options})
            for one in question.each_outcome
            for contrast in question.contrasts
        )
        return write_report(
            self, effect, bootstrap, sensitivity_contents(analyses, removal, targets), path, options
        )
