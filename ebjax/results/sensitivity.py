"""How fragile an estimate is: to its targets, its covariates, its rows and hidden confounding."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError, check_choice
from ebjax.frames.columns import Vector
from ebjax.frames.scales import standard_deviations
from ebjax.inference.intervals import natural
from ebjax.report import inference_plots
from ebjax.report.axes import Axes
from ebjax.report.page import Picture
from ebjax.report.summary import Printable, Summary
from ebjax.results.confounding import MarginalModel, check_strengths
from ebjax.results.effect import Effect
from ebjax.results.omitted import OmittedVariable, target_derivatives
from ebjax.results.question import Question
from ebjax.results.removal import Removal, fewest_to_flip
from ebjax.results.resampling import Plan
from ebjax.results.sensitivity_summary import describe

_CONCLUSIONS = ("sign", "significance")


def _single(strength: Any) -> Any:
    if np.ndim(strength):
        raise DataError("This takes one strength. For several, use grid().")
    return strength


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Printable):
    """Each figure is computed when first asked for. For a ratio, derivatives and influences are of its log.

    A figure that does not apply to this fit raises a `DataError` that says why.
    """

    effect: Effect
    _strengths: Vector
    _sharp: bool
    _plan: Plan | None
    _models: dict[bool, MarginalModel] = field(default_factory=dict)  # by `sharp`; they keep their searches

    @classmethod
    def _of(
        cls, question: Question, strengths: Sequence[float], sharp: bool, replicates: int, seed: int
    ) -> Sensitivity:
        if not question.weighting.weigher.smooth:
            raise DataError(
                "Sensitivity analysis differentiates the estimate, and matching has no derivative."
            )
        if not question.measure.smooth:
            raise DataError(
                f"Sensitivity analysis needs a gradient, and {question.statistic.name} has no useful one."
            )
        question.require_captured("Sensitivity analysis")
        plan = Plan(replicates, seed, "bayesian") if replicates else None
        effect = Effect._of(question.single("Sensitivity"))
        if effect._by_construction.any():
            raise DataError(*effect._construction_notes())
        return cls(effect, check_strengths(strengths), sharp, plan)

    @property
    def targets(self) -> pd.Series:
        """By term, the change in the estimate per unit of its target, with the other targets held.

        A level's share grows at the expense of the other levels, in proportion. NaN for a target that
        cannot move alone.
        """
        return self._targets.copy()

    @property
    def targets_per_sd(self) -> pd.Series:
        return (self._targets * standard_deviations(self._question.weighting.prepared)).rename("per_sd")

    @property
    def without(self) -> pd.Series:
        """By covariate, the estimate from a refit without any of its terms."""
        return self._natural(self._omitted.by_covariate["estimate"]).copy()

    @property
    def rows(self) -> pd.Series:
        """Each row's influence: the derivative of the estimate in the log of its weight in the sample."""
        prepared = self._question.weighting.prepared
        return pd.Series(prepared.by_row(self._influence), prepared.rows.data.index, name="influence")

    @property
    def removal(self) -> pd.DataFrame:
        """The fewest rows found to flip the sign or the significance, and the refit without them; else NaN."""
        question = self._question
        table = pd.DataFrame(np.nan, list(_CONCLUSIONS), ["rows", "share", "estimate", "se", "p_value"])
        for conclusion, found in self._removals.items():
            if found is not None:
                refit = found.evidence.table(question.measure.scale, question.level)
                size = len(found.rows)
                table.loc[conclusion] = [
                    size,
                    size / len(question.weighting.prepared.rows),
                    *(refit[c][0] for c in table.columns[2:]),
                ]
        return table

    def rows_to_flip(self, conclusion: str = "sign") -> pd.Index | None:
        """The labels of those rows, for "sign" or "significance"."""
        check_choice("conclusion", conclusion, _CONCLUSIONS)
        found = self._removals[conclusion]
        return None if found is None else self._question.weighting.prepared.rows.labels(found.rows)

    def bounds(self, strength: float, sharp: bool = False) -> tuple[float, float]:
        """The lowest and highest effect, if hidden confounding moves the odds by up to this factor.

        Sharp bounds are narrower: they allow only errors in the weights that keep the terms balanced.
        """
        ((low, high),) = self._natural(self._model(sharp).bounds(_single(strength))).tolist()
        return low, high

    def interval(self, strength: float, sharp: bool = False) -> tuple[float, float]:
        """A bootstrap confidence interval around `bounds`, from 1,000 replicates unless set otherwise."""
        ((low, high),) = self._natural(
            self._model(sharp).intervals(_single(strength), self._any_plan)
        ).tolist()
        return low, high

    def breakdown(self, sharp: bool = False, interval: bool = False) -> float:
        """The least strength at which the bounds, or their interval, include no effect."""
        return self._model(sharp).breakdown(self._any_plan if interval else None)

    def grid(self, strengths: Sequence[float] | None = None, sharp: bool | None = None) -> pd.DataFrame:
        """Bounds by strength, with their interval if `replicates` was given."""
        grid = self._strengths if strengths is None else check_strengths(strengths)
        plain = self._model(False)
        columns = {"": plain.bounds(grid)}
        if self._sharp if sharp is None else sharp:
            columns["sharp_"] = self._model(True).bounds(grid)
        if self._plan is not None:
            columns["ci_"] = plain.intervals(grid, self._plan)
        names = [prefix + end for prefix in columns for end in ("low", "high")]
        return pd.DataFrame(
            self._natural(np.hstack(list(columns.values()))), pd.Index(grid, name="strength"), names
        )

    @property
    def robustness_value(self) -> float:
        """The share of residual variance in both treatment and outcome that a confounder needs to erase it."""
        return self._omitted.robustness_value(self._omitted.difference)

    @property
    def robustness_value_ci(self) -> float:
        """The same, to make the effect insignificant: 0 if it already is. For a ratio, that of the difference."""
        _, question = self.robustness_value, self._question
        difference = question.measure.scale == "difference"
        effect = (
            self.effect
            if difference
            else Effect._of(replace(question, measure=replace(question.measure, scale="difference")))
        )
        return self._omitted.robustness_value(float(np.clip(0.0, *effect.ci)))

    def benchmark(
        self,
        covariates: str | Sequence[str],
        kd: float | Sequence[float] = 1.0,
        ky: float | Sequence[float] | None = None,
    ) -> pd.DataFrame:
        """A confounder some times as strong as a covariate, or as a list of them taken together.

        Args:
            kd: Its multiples of their link with treatment. A row is NaN if none can be that strong.
            ky: Its multiples of their link with the outcome; by default `kd`.
        """
        _, names = self.robustness_value, np.atleast_1d(covariates).tolist()
        for name in names or [None]:
            check_choice("A benchmark's covariate", name, self._question.weighting.prepared.covariates)
        multiples = [np.atleast_1d(np.asarray(k, float)) for k in (kd, kd if ky is None else ky)]
        if len({len(k) for k in multiples} - {1}) > 1 or not all(
            ((k > 0) & (k < np.inf)).all() for k in multiples
        ):
            raise DataError(f"kd and ky are positive numbers, or lists of one length; not {kd!r} and {ky!r}.")
        multiples = list(np.broadcast_arrays(*multiples))
        found = self._omitted.benchmark(self._omitted.leaving_out(names), *multiples)
        return pd.DataFrame(found, pd.MultiIndex.from_arrays(multiples, names=["kd", "ky"]))

    @property
    def benchmarks(self) -> pd.DataFrame:
        """By covariate: the partial R^2s of a confounder as strong as it, and the estimate it could leave."""
        _ = self.robustness_value  # which says if they do not apply
        found = self._omitted.by_covariate
        return pd.DataFrame(self._omitted.benchmark(found, 1.0, 1.0), found.index)

    def bias(self, treatment_r2: Any, outcome_r2: Any) -> Any:
        """The size of the bias in the difference, from a confounder with these weighted partial R^2s."""
        if not np.all(
            (np.minimum(treatment_r2, outcome_r2) >= 0) & (np.maximum(treatment_r2, outcome_r2) <= 1)
        ):
            raise DataError("A partial R^2 is between 0 and 1.")
        return self._omitted.bias(treatment_r2, outcome_r2)

    @property
    def e_value(self) -> float:
        """The risk ratio that a confounder needs with both treatment and outcome to erase the effect."""
        return self._e_value(self.effect.estimate)

    @property
    def e_value_ci(self) -> float:
        """The same, to bring the confidence interval to 1."""
        return self._e_value(float(np.clip(1.0, *self.effect.ci)))

    def plot_bounds(self, ax: Axes | None = None) -> Axes:
        """Bounds against the strength of confounding; the sharp ones too, if they were asked for or are quick."""
        prepared = self._question.weighting.prepared
        quick = self._model(False).exact and len(prepared.rows) * len(prepared.terms) < 500_000
        sharp = self._sharp or quick
        null = self._natural(0.0)
        strongest = max(self._strengths.max(), 1.1)
        strengths = np.geomspace(1, strongest, 9)
        low, high = self.bounds(strongest)
        if low <= null <= high:  # so that the band meets no effect where `breakdown` says
            strengths = np.union1d(strengths, min(self.breakdown(), strongest))
        table = self.grid(strengths.tolist(), sharp)
        return inference_plots.bounds(table, null, self._question.title, ax)

    def plot_contour(self, ax: Axes | None = None) -> Axes:
        """The adjusted estimate over a confounder's two partial R^2s, with the covariates as benchmarks."""
        benchmarks = self.benchmarks.dropna()
        reach = max(1.6 * self.robustness_value, 1.15 * benchmarks.iloc[:, :2].to_numpy().max(initial=0.02))
        axis = np.linspace(0, min(reach, 0.99), 101)
        adjusted = self._omitted.adjusted(axis, axis[:, None])
        return inference_plots.contour(axis, adjusted, self._natural(0.0), benchmarks, ax)

    def plot_rows(self, most: int = 15, ax: Axes | None = None) -> Axes:
        """The most influential rows."""
        return inference_plots.influential_rows(self.rows, most, ax)

    @property
    def _question(self) -> Question:
        return self.effect._question

    @property
    def _influence(self) -> Vector:
        return np.asarray(self.effect._analysis.influence)

    @property
    def _any_plan(self) -> Plan:
        return self._plan or Plan(1000, 0, "bayesian")

    @cached_property
    def _targets(self) -> pd.Series:
        return target_derivatives(self._question)

    @cached_property
    def _omitted(self) -> OmittedVariable:
        return OmittedVariable(self.effect)

    @cached_property
    def _removals(self) -> dict[str, Removal | None]:
        prepared = self._question.weighting.prepared
        influence = prepared.layout.scatter(self._influence, len(prepared.rows))
        return {name: fewest_to_flip(self.effect, influence, name == "significance") for name in _CONCLUSIONS}

    def _model(self, sharp: bool) -> MarginalModel:
        return self._models.setdefault(bool(sharp), MarginalModel(self.effect, bool(sharp)))

    def _natural(self, values: Any) -> Any:
        return natural(values, self._question.measure.scale)

    def _e_value(self, ratio: float) -> float:
        scale = self._question.measure.scale
        if scale == "difference":
            raise DataError('The E-value is for a ratio: pass scale="ratio".')
        question = self._question
        ratio = (
            question.statistic.risk_ratio(
                ratio, question.measure, self.effect._analysis.parts, question.weighting.shares
            )
            if ratio != 1
            else 1
        )
        ratio = max(ratio, 1 / ratio)
        return float(ratio + np.sqrt(ratio * (ratio - 1)))

    def _describe(self) -> Summary:
        return describe(self, removal=True, targets=True)

    def _page_contents(self, removal: bool, targets: bool) -> list[Summary | Picture]:
        contents: list[Summary | Picture] = [describe(self, removal, targets)]
        for figure, description, draw in (
            (lambda: self.bounds(1.0), "Bounds against the strength of confounding", self.plot_bounds),
            (lambda: self.benchmarks, "The estimate under a confounder of each strength", self.plot_contour),
        ):
            with suppress(DataError):  # the summary says why it does not apply
                figure()
                contents.append(Picture(description, draw))
        return contents
