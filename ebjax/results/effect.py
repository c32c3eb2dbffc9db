"""Effects, with standard errors from the influence function."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError
from ebjax.frames.columns import count
from ebjax.inference.bootstrap import figures_and_parts
from ebjax.inference.influence import Analysis, Variance
from ebjax.inference.intervals import Evidence
from ebjax.report.summary import Printable, Summary
from ebjax.results.question import Question
from ebjax.results.resampling import Plan
from ebjax.runtime.machine import Vector

_RATIOS = {"difference": "Difference in", "ratio": "Ratio of", "odds_ratio": "Odds ratio of"}


@dataclass(frozen=True, eq=False, repr=False)
class Effect(Printable):
    """An estimate with its standard error, interval and p-value: floats, or Series if there are several.

    For a ratio or odds ratio, `se` and `vcov` are of its log.
    """

    _question: Question
    _analysis: Analysis
    _evidence: Evidence
    _compared: bool = False  # whether a published figure has been subtracted

    @classmethod
    def _of(cls, question: Question, replicates: Vector | None = None) -> "Effect":
        """A statistic with no useful gradient takes its variance from bootstrap `replicates`, or new ones."""
        analysis, measure = question.analyse(), question.measure
        if measure.adjustment is not None and np.isnan(analysis.parts).any():
            raise DataError(
                "A term of adjust does not vary in one arm, yet differs from the target population there, "
                "so the regression cannot reach that population. Drop or coarsen the term."
            )
        if not np.isfinite(analysis.values).all():
            raise DataError(question.statistic.undefined(measure, question.reading, analysis.parts))
        if not measure.smooth:
            if replicates is None:
                replicates = Plan().run(question.weighting, question.sampling, figures_and_parts, measure)
            analysis = _with_variance_of(replicates[np.isfinite(replicates[:, 0])], analysis)
        return cls(question, analysis, Evidence.of(analysis, question.variance))

    def _less(self, published: float, se: float) -> "Effect":
        """This effect less an independent one."""
        evidence = self._evidence._replace(
            value=self._evidence.value - published, se=np.hypot(self._evidence.se, se)
        )
        return replace(self, _evidence=evidence, _compared=True)

    @cached_property
    def _columns(self) -> dict[str, Vector]:
        table = self._evidence.table(self._question.measure.scale, self._question.level)
        return table | {"p_value": np.where(self._by_construction, np.nan, table["p_value"])}

    def _column(self, name: str) -> Any:
        return self._question.labelled(self._columns[name], name)

    @property
    def estimate(self) -> float | pd.Series:
        return self._column("estimate")

    @property
    def se(self) -> float | pd.Series:
        return self._column("se")

    @property
    def ci(self) -> tuple[float, float] | tuple[pd.Series, pd.Series]:
        return self._column("ci_low"), self._column("ci_high")

    @property
    def p_value(self) -> float | pd.Series:
        """NaN for an outcome that is balanced by construction."""
        return self._column("p_value")

    @property
    def vcov(self) -> pd.DataFrame:
        matrix = np.array(self._variance.figures)
        np.fill_diagonal(matrix, self._evidence.se**2)
        return pd.DataFrame(matrix, self._question.labels, self._question.labels)

    @property
    def means(self) -> pd.Series | pd.DataFrame:
        """Each arm's weighted mean, or other statistic: a Series, or a DataFrame with a column per outcome."""
        return self._by_arm(self._analysis.parts)

    @property
    def means_se(self) -> pd.Series | pd.DataFrame:
        """The standard errors of `means`."""
        return self._by_arm(np.sqrt(np.einsum("aam->am", self._variance.parts)))

    @cached_property
    def _subgroups(self) -> pd.DataFrame:
        question, prepared = self._question, self._question.weighting.prepared
        if prepared.groups is None:
            raise DataError("There are no subgroups: fit with by=.")
        evidence = Evidence.of(question.analyse_groups(), question.variance)
        if not question.measure.smooth:
            evidence = evidence._replace(se=np.full_like(evidence.se, np.nan))
        columns = evidence.table(question.measure.scale, question.level)
        table = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
        table["rows"] = np.repeat(np.bincount(prepared.groups.codes), len(self._evidence.value))
        levels = prepared.group_index
        if question.index is None:
            return table.set_axis(levels)
        crossed = levels.to_frame(index=False).merge(question.index.to_frame(index=False), how="cross")
        return table.set_axis(pd.MultiIndex.from_frame(crossed))

    @property
    def subgroups(self) -> pd.DataFrame:
        """With `by=`, the effects within each level."""
        return self._subgroups.copy()

    def table(self) -> pd.DataFrame:
        """A row per effect, with the rows, clusters and effective sample sizes that a paper reports."""
        question, weighting = self._question, self._question.weighting
        table = pd.DataFrame(self._columns, question.labels, copy=True)
        table["rows"] = len(weighting.prepared.rows)
        table["clusters"] = int(question.sampling.count) if question.sampling.clusters else np.nan
        for level, ess in zip(weighting.prepared.arms.levels, weighting.ess, strict=True):
            table["ess" if len(weighting.ess) == 1 else f"ess[{level}]"] = ess
        return table

    @property
    def _variance(self) -> Variance:
        return getattr(self._analysis, self._question.variance)

    def _by_arm(self, values: Vector | Any) -> pd.Series | pd.DataFrame:
        question = self._question
        if not question.statistic.by_arm:
            raise DataError(f"{question.title} is one figure of all rows, with no means by arm.")
        arms = pd.Index(question.arms.levels, name=question.arms.name)
        table = pd.DataFrame(values, arms, question.reading.labels, copy=True)
        return table if question.reading.several else table.iloc[:, 0]

    @cached_property
    def _by_construction(self) -> Vector:
        """Effects on outcomes that are a sum of balanced terms: zero with no error, whatever the truth."""
        question, evidence = self._question, self._evidence
        if not question.statistic.is_mean:
            return np.zeros(len(evidence.value), bool)
        spread = np.array([np.std(y[:: len(y) // 10_000 + 1]) for y in question.measure.columns])
        level = np.abs(self._analysis.parts).max(axis=0)
        dust = (1e-6 * spread + 1e-13 * level) / (1.0 if question.measure.scale == "difference" else level)
        return np.maximum(np.abs(evidence.value), evidence.se) <= np.tile(dust, len(question.contrasts))

    def _construction_notes(self) -> list[str]:
        note = "{} is balanced by construction, as a sum of balanced terms: it tests nothing."
        return [note.format(label) for label in self._question.labels[self._by_construction]]

    @property
    def _title(self) -> str:
        question = self._question
        if self._compared and len(question.arms.levels) == 1:
            what = question.title.removeprefix("Weighted ").removeprefix("mean of ")
            return f"{_RATIOS[question.measure.scale]} {what}, against the comparator"
        return question.title + ", against the comparator" * self._compared

    def _how(self) -> str:
        question = self._question
        variance = "leverage-corrected" if question.variance == "corrected" else "asymptotic"
        how = f"The standard error is {variance}, and counts the weights as estimated"
        if not question.weighting.weigher.smooth:
            how = "The standard error is Abadie and Imbens's, and takes any propensity score as known"
        if not question.measure.smooth:
            how = "The statistic has no useful gradient, so the standard error is from a bootstrap"
        if question.sampling.clusters:
            how += f", with {count(int(question.sampling.count), 'cluster')}"
        logged = " It is of the log." * (question.measure.scale != "difference")
        adjusted = " The means are adjusted by regression within each arm." * (question.adjusters is not None)
        return f"{100 * question.level:g}% interval. {how}.{logged}{adjusted}"

    def _describe(self) -> Summary:
        parts: list[str | pd.DataFrame] = [self.table().loc[:, :"p_value"], self._how()]
        if self._compared:
            parts.append("The published comparator is subtracted, and its variance added.")
        parts += self._construction_notes()
        if np.isnan(self._evidence.se).any():
            parts.append("One row carries all of an arm's weight, so there is no standard error.")
        if self._question.weighting.prepared.groups is not None:
            parts += ["Within subgroups:", self._subgroups]
            if self._subgroups["se"].isna().any():
                parts.append(
                    "A subgroup has no standard error without a gradient, or with one row or cluster in an arm."
                )
        return Summary(self._title, parts)


def _with_variance_of(replicates: Vector, analysis: Analysis) -> Analysis:
    centred, size = (
        (replicates - replicates.mean(axis=0)) / np.sqrt(len(replicates) - 1),
        len(analysis.values),
    )
    figures, parts = centred[:, :size], centred[:, size:].reshape(-1, *analysis.parts.shape)
    # The analysis has zeros, or NaN where there can be no standard error.
    variance = Variance(
        analysis.corrected.figures + figures.T @ figures, np.einsum("ram,rbm->abm", parts, parts)
    )
    return analysis._replace(corrected=variance, asymptotic=variance, plain=np.diag(variance.figures))
