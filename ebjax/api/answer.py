"""The numbers that answer a question, from which effects, bootstraps and sensitivity are all made."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ebjax.api.question import Question
from ebjax.errors import DataError
from ebjax.estimators.summaries import adjusted_means
from ebjax.frames.columns import Vector
from ebjax.inference.influence import Analysis
from ebjax.inference.intervals import critical_value, two_sided_p

_SCALE_NAMES = {"difference": "", "ratio": ", as a ratio", "odds_ratio": ", as an odds ratio"}


@dataclass(frozen=True)
class Figures:
    """Effects on the scale where they are near normal: logs, for ratios."""

    values: Vector
    vcov: Vector
    freedom: Vector

    @classmethod
    def of(cls, analysis: Any, variance: str) -> "Figures":
        values, corrected = analysis.effects.ravel(), variance == "corrected"
        vcov = (analysis.corrected if corrected else analysis.asymptotic)[: len(values), : len(values)]
        freedom = np.repeat(analysis.freedom, analysis.effects.shape[1])
        return cls(values, vcov, freedom if corrected else np.full(len(values), np.inf))

    @property
    def se(self) -> Vector:
        return np.sqrt(np.diag(self.vcov))

    def margin(self, level: float) -> Vector:
        return critical_value(level, self.freedom) * self.se

    def table(self, scale: str, level: float) -> dict[str, Vector]:
        return {
            "estimate": natural(self.values, scale),
            "se": self.se,
            "ci_low": natural(self.values - self.margin(level), scale),
            "ci_high": natural(self.values + self.margin(level), scale),
            "p_value": two_sided_p(self.values, self.se, self.freedom),
        }


def natural(values: Any, scale: str) -> Any:
    return values if scale == "difference" else np.exp(values)


def labelled(values: Vector, index: pd.Index | None, name: str) -> Any:
    return float(values[0]) if index is None else pd.Series(values, index, name=name, copy=True)


def effect_title(question: Question) -> str:
    prepared, outcomes = question.solved.prepared, ", ".join(map(str, question.names))
    if prepared.estimand == "dose":
        return f"Slope of {outcomes} on {prepared.arms.name}"
    if len(question.arms.levels) == 1:
        return f"Weighted mean of {outcomes}"
    estimand = "Effect" if prepared.estimand == "calibration" else prepared.estimand
    return f"{estimand} of {question.arms.name} on {outcomes}{_SCALE_NAMES[question.estimator.scale]}"


@dataclass(frozen=True, eq=False)
class Answer:
    question: Question
    analysis: Analysis
    figures: Figures

    @classmethod
    def of(cls, question: Question) -> "Answer":
        analysis = question.analyse()
        if question.estimator.summary is adjusted_means and np.isnan(analysis.means).any():
            raise DataError(
                "A term of adjust does not vary in one arm, yet differs from the target population there, "
                "so the regression cannot reach that population. Drop or coarsen the term."
            )
        if not np.isfinite(analysis.effects).all():
            raise DataError(
                f"The {question.estimator.scale} for {question.names} is undefined: the arms' means are "
                f'{np.round(analysis.means.T, 6).tolist()}. Use scale="difference".'
            )
        return cls(question, analysis, Figures.of(analysis, question.variance))

    @cached_property
    def by_construction(self) -> Vector:
        """Effects on outcomes that are a sum of balanced terms: zero with no error, whatever the truth."""
        spread = np.tile(np.std(self.question.outcomes.values, axis=1), len(self.question.contrasts))
        level = np.tile(np.abs(self.analysis.means).max(axis=0), len(self.question.contrasts))
        if self.question.estimator.scale != "difference":
            spread, level = spread / level, np.ones_like(level)
        dust = 1e-6 * spread + 1e-13 * level
        return (np.abs(self.figures.values) <= dust) & (self.figures.se <= dust)

    def construction_notes(self) -> list[str]:
        note = "{} is balanced by construction, as a sum of balanced terms: it tests nothing."
        return [note.format(label) for label in self.question.labels[self.by_construction]]

    def less(self, published: float, se: float) -> "Answer":
        """This effect less an independent one."""
        values, vcov = self.figures.values - published, self.figures.vcov + se**2
        return replace(self, figures=replace(self.figures, values=values, vcov=vcov))

    def widening(self) -> tuple[Vector, Vector]:
        """The factors on a bootstrap's se and on its interval, which share the asymptotic variance's shortfall."""
        question, figures = self.question, self.figures
        if np.isnan(figures.se).any():
            raise DataError(
                "One row carries all of an arm's weight, so there is no standard error, by bootstrap either."
            )
        plain = np.sqrt(self.analysis.plain)
        if question.variance == "asymptotic":
            return np.ones_like(plain), np.ones_like(plain)
        factor = np.divide(figures.se, plain, out=np.ones_like(plain), where=plain > 0)
        return factor, factor * critical_value(question.level, figures.freedom) / critical_value(
            question.level, np.inf
        )
