"""How fragile an estimate is: to its targets, its covariates, its rows and hidden confounding."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ebjax.api.answer import Answer, effect_title, natural
from ebjax.api.bootstrap import Plan
from ebjax.api.confounding import MarginalModel, check_strengths
from ebjax.api.covariate_sensitivity import OmittedVariable, target_derivatives
from ebjax.api.effect import Effect
from ebjax.api.question import Question
from ebjax.api.removal import Removal, fewest_to_flip
from ebjax.api.sensitivity_summary import describe
from ebjax.errors import DataError, check_choice
from ebjax.frames.columns import Vector
from ebjax.frames.scales import standard_deviations
from ebjax.report import inference_plots
from ebjax.report.page import Picture
from ebjax.report.summary import Printable, Summary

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

    _answer: Answer
    _strengths: Vector
    _sharp: bool
    _plan: Plan | None

    @classmethod
    def _of(
        cls, question: Question, strengths: Sequence[float], sharp: bool, replicates: int, seed: int
    ) -> "Sensitivity":
        if not question.solved.method.smooth:
            raise DataError(
                "Sensitivity analysis differentiates the estimate, and matching has no derivative."
            )
        if question.index is not None:
            raise DataError(
                f"Sensitivity is of one effect: name one outcome, and one contrast= of {question.contrasts}."
            )
        plan = Plan(replicates, seed, "bayesian") if replicates else None
        answer = Answer.of(question)
        if answer.by_construction.any():
            raise DataError(*answer.construction_notes())
        return cls(answer, check_strengths(strengths), sharp, plan)

    @property
    def effect(self) -> Effect:
        return Effect(self._answer)

    @property
    def targets(self) -> pd.Series:
        """By term, the change in the estimate per unit of its target, with the other targets held.

        A level's share grows at the expense of the other levels, in proportion. NaN for a target that
        cannot move alone.
        """
        return self._targets.copy()

    @property
    def targets_per_sd(self) -> pd.Series:
        return (self._targets * standard_deviations(self._answer.question.solved.prepared)).rename("per_sd")

    @property
    def without(self) -> pd.Series:
        """By covariate, the estimate from a refit without any of its terms."""
        return self._natural(self._omitted.refits["estimate"]).copy()

    @property
    def rows(self) -> pd.Series:
        """Each row's influence: the derivative of the estimate in the log of its weight in the sample."""
        prepared = self._answer.question.solved.prepared
        return pd.Series(prepared.by_row(self._influence), prepared.rows.data.index, name="influence")

    @property
    def removal(self) -> pd.DataFrame:
        """The fewest rows found to flip the sign or the significance, and the refit without them; else NaN."""
        question = self._answer.question
        table = pd.DataFrame(np.nan, list(_CONCLUSIONS), ["rows", "share", "estimate", "se", "p_value"])
        for conclusion, found in self._removals.items():
            if found is not None:
                refit = found.figures.table(question.estimator.scale, question.level)
                size = len(found.rows)
                table.loc[conclusion] = [
                    size,
                    size / len(question.solved.prepared.rows),
                    *(refit[c][0] for c in table.columns[2:]),
                ]
        return table

    def rows_to_flip(self, conclusion: str = "sign") -> pd.Index | None:
        """The labels of those rows, for "sign" or "significance"."""
        check_choice("conclusion", conclusion, _CONCLUSIONS)
        found = self._removals[conclusion]
        return None if found is None else self._answer.question.solved.prepared.rows.labels(found.rows)

    def bounds(self, strength: float, sharp: bool = False) -> tuple[float, float]:
        """The lowest and highest effect, if hidden confounding moves the odds by up to this factor.

        Sharp bounds are narrower: they allow only errors in the weights that keep the terms balanced.
        """
        ((low, high),) = self._natural(MarginalModel(self._answer, sharp).bounds(_single(strength))).tolist()
        return low, high

    def interval(self, strength: float, sharp: bool = False) -> tuple[float, float]:
        """A bootstrap confidence interval around `bounds`, from 1,000 replicates unless set otherwise."""
        ((low, high),) = self._natural(
            MarginalModel(self._answer, sharp).intervals(_single(strength), self._any_plan)
        ).tolist()
        return low, high

    def breakdown(self, sharp: bool = False, interval: bool = False) -> float:
        """The least strength at which the bounds, or their interval, include no effect."""
        return MarginalModel(self._answer, sharp).breakdown(self._any_plan if interval else None)

    def grid(self, strengths: Sequence[float] | None = None, sharp: bool | None = None) -> pd.DataFrame:
        """Bounds by strength, with their interval if `replicates` was given."""
        grid = self._strengths if strengths is None else check_strengths(strengths)
        plain = MarginalModel(self._answer, False)
        columns = {"": plain.bounds(grid)}
        if self._sharp if sharp is None else sharp:
            columns["sharp_"] = MarginalModel(self._answer, True).bounds(grid)
        if self._plan is not None:
            columns["ci_"] = plain.intervals(grid, self._plan)
        names = [prefix + end for prefix in columns for end in ("low", "high")]
        return pd.DataFrame(
            self._natural(np.hstack(list(columns.values()))), pd.Index(grid, name="strength"), names
        )

    @property
    def robustness_value(self) -> float:
        """The share of residual variance in both treatment and outcome that a confounder needs to erase it."""
        return self._omitted.robustness_value

    @property
    def benchmarks(self) -> pd.DataFrame:
        """By covariate: the partial R^2s of a confounder as strong as it, and the estimate it could leave."""
        table = self._omitted.refits[["treatment_r2", "outcome_r2"]]
        return table.assign(adjusted=self._omitted.adjusted(table.treatment_r2, table.outcome_r2))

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

    def plot_bounds(self, ax: Any = None) -> Any:
        """Bounds against the strength of confounding; the sharp ones too, if they were asked for or are quick."""
        prepared = self._answer.question.solved.prepared
        sharp = self._sharp or len(prepared.rows) * len(prepared.terms) < 500_000
        table = self.grid(np.linspace(1, max(self._strengths.max(), 1.1), 9).tolist(), sharp)
        return inference_plots.bounds(table, self._natural(0.0), effect_title(self._answer.question), ax)

    def plot_contour(self, ax: Any = None) -> Any:
        """The adjusted estimate over a confounder's two partial R^2s, with the covariates as benchmarks."""
        benchmarks = self.benchmarks.dropna()
        reach = max(1.6 * self.robustness_value, 1.15 * benchmarks.iloc[:, :2].to_numpy().max(initial=0.02))
        axis = np.linspace(0, min(reach, 0.99), 101)
        return inference_plots.contour(axis, self._omitted.adjusted(axis, axis[:, None]), benchmarks, ax)

    def plot_rows(self, most: int = 15, ax: Any = None) -> Any:
        """The most influential rows."""
        return inference_plots.influential_rows(self.rows, most, ax)

    @property
    def _influence(self) -> Vector:
        return np.asarray(self._answer.analysis.influence[0])

    @property
    def _any_plan(self) -> Plan:
        return self._plan or Plan(1000, 0, "bayesian")

    @cached_property
    def _targets(self) -> pd.Series:
        return target_derivatives(self._answer.question)

    @cached_property
    def _omitted(self) -> OmittedVariable:
        return OmittedVariable(self._answer.question)

    @cached_property
    def _removals(self) -> dict[str, Removal | None]:
        prepared = self._answer.question.solved.prepared
        influence = prepared.layout.scatter(self._influence, len(prepared.rows))
        return {
            name: fewest_to_flip(self._answer, influence, name == "significance") for name in _CONCLUSIONS
        }

    def _natural(self, values: Any) -> Any:
        return natural(values, self._answer.question.estimator.scale)

    def _e_value(self, ratio: float) -> float:
        scale = self._answer.question.estimator.scale
        if scale == "difference":
            raise DataError('The E-value is for a ratio: pass scale="ratio".')
        if scale == "odds_ratio" and self._answer.analysis.means.max() > 0.15:
            ratio **= 0.5  # VanderWeele's approximation of the risk ratio, for a common outcome
        ratio = max(ratio, 1 / ratio)
        return float(ratio + np.sqrt(ratio * (ratio - 1)))

    def _describe(self) -> Summary:
        return describe(self, self._answer.question, self._sharp, self._plan is not None)

    def _page_contents(self) -> list[Summary | Picture]:
        contents: list[Summary | Picture] = [self._describe()]
        for figure, description, draw in (
            (lambda: self.bounds(1.0), "Bounds against the strength of confounding", self.plot_bounds),
            (lambda: self.benchmarks, "The estimate under a confounder of each strength", self.plot_contour),
        ):
            with suppress(DataError):  # the summary says why it does not apply
                figure()
                contents.append(Picture(description, draw))
        return contents
