"""Effects, with standard errors from the influence function."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError, listing
from ebjax.frames.prepare import crossed_index
from ebjax.inference.bootstrap import figures_and_parts
from ebjax.inference.influence import Analysis, Variance
from ebjax.inference.intervals import Evidence, natural
from ebjax.report import effect_plots
from ebjax.report.axes import Axes
from ebjax.report.summary import Printable, Summary, number
from ebjax.results.question import Question
from ebjax.results.resampling import Plan
from ebjax.results.subgroups import Subgroups, rows_in_subgroups, sizes_of_arms, why_no_subgroups
from ebjax.runtime.machine import Vector
from ebjax.runtime.programs import Program
from ebjax.statistics.adjustment import Adjustment

_RATIOS = {"difference": "Difference in", "ratio": "Ratio of", "odds_ratio": "Odds ratio of"}
_unreached = Program(Adjustment.unreached)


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
    def _of(cls, question: Question, replicates: Vector | None = None) -> Effect:
        """A statistic with no useful gradient takes its variance from bootstrap `replicates`, or new ones."""
        measure = question.measure
        # Code that could not be captured is run now for all that may be asked later.
        analysis = question.analyse(by_part=question.calls_python)
        if not np.isfinite(analysis.evidence[:, 0]).all():
            raise DataError(question.why_undefined(measure, question.reading, analysis.parts))
        if not measure.smooth:
            if replicates is None:
                replicates = Plan().run(question.weighting, question.sampling, figures_and_parts, measure)
            analysis = _with_variance_of(replicates[np.isfinite(replicates[:, 0])], analysis)
        effect = cls(question, analysis, analysis.evidence_for(question.variance))
        if question.calls_python and effect._has_subgroups:
            _ = effect._within
        return effect

    def _less(self, published: float, se: float) -> Effect:
        """This effect less an independent one."""
        return replace(self, _evidence=self._evidence.less(published, se), _compared=True)

    @cached_property
    def _columns(self) -> dict[str, Vector]:
        return self._question.columns(self._evidence, self._by_construction)

    @property
    def estimate(self) -> float | pd.Series:
        return self._question.labelled(
            natural(self._evidence.value, self._question.measure.scale), "estimate"
        )

    @property
    def se(self) -> float | pd.Series:
        return self._question.labelled(self._evidence.se, "se")

    @property
    def ci(self) -> tuple[float, float] | tuple[pd.Series, pd.Series]:
        low, high = natural(self._evidence.limits(self._question.level), self._question.measure.scale)
        return self._question.labelled(low, "ci_low"), self._question.labelled(high, "ci_high")

    @property
    def p_value(self) -> float | pd.Series:
        """NaN for an outcome that is balanced by construction."""
        return self._question.labelled(self._columns["p_value"], "p_value")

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
        parts = self._variance.parts
        if parts is None:
            parts = getattr(self._question.analyse(by_part=True), self._question.variance).parts
        return self._by_arm(np.sqrt(np.einsum("aam->am", parts)))

    def _why_no_subgroups(self) -> str | None:
        if self._compared:
            return "A published comparator has no subgroups. For the sample's own, leave out versus=."
        return why_no_subgroups(self._question)

    @property
    def _has_subgroups(self) -> bool:
        return self._why_no_subgroups() is None

    @cached_property
    def _within(self) -> Subgroups:
        if (reason := self._why_no_subgroups()) is not None:
            raise DataError(reason)
        return Subgroups.of(self._question)

    @property
    def subgroups(self) -> pd.DataFrame:
        """With `by=`, the effects within each level; NaN where a level's own rows cannot give one."""
        return self._subgroups.copy()

    @cached_property
    def _subgroups(self) -> pd.DataFrame:
        question = self._question
        prepared = question.weighting.prepared
        columns = question.columns(self._within.evidence, self._within.by_construction)
        table = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
        table["rows"] = rows_in_subgroups(question).ravel()
        levels = prepared.group_index
        return table.set_axis(levels if question.index is None else crossed_index(levels, question.index))

    def table(self) -> pd.DataFrame:
        """A row per effect, with the rows, clusters and effective sample sizes that a paper reports."""
        question = self._question
        table = pd.DataFrame(self._columns, question.labels, copy=True)
        if not question.arms.compared:
            sizes = sizes_of_arms(question).iloc[question.reported_arms]
            repeats = len(question.reading.labels)
            return table.assign(**{name: np.repeat(sizes[name].to_numpy(), repeats) for name in sizes})
        weighting = question.weighting
        table["rows"] = len(weighting.prepared.rows)
        table["clusters"] = int(question.sampling.count) if question.clustered else np.nan
        if len(weighting.ess) == 1:
            table["ess"] = weighting.ess[0]
        if len(question.arms.levels) > 1:
            by_arm = weighting.ess_by(question.sampling.arms.codes)
            for level, ess in zip(question.arms.levels, by_arm, strict=True):
                table[f"ess[{level}]"] = ess
        return table

    def plot(self, ax: Axes | None = None) -> Axes:
        """Each estimate with its interval: a list of outcomes from left to right, and else from the top down."""
        question, table = self._question, self.table()
        across = question.reading.several and len(question.contrasts) == 1 and question.statistic.by_arm
        if self._has_subgroups and question.index is None:
            subgroups = self.subgroups
            table = pd.concat([subgroups, table.set_axis(["all"])])
            table = table.rename_axis(", ".join(map(str, subgroups.index.names)))
        scale = question.measure.scale
        compares = self._compared or (question.arms.compared and len(question.arms.levels) > 1)
        null = float(natural(np.zeros(()), scale)) if compares else None
        label = (
            self._title
            if len(self._title) < 60
            else f"effect of {question.arms.name}"
            if compares
            else "estimate"
        )
        return effect_plots.intervals(table, null, label, across, ax)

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
        return self._question.by_construction(self._analysis, self._evidence)

    def _construction_notes(self) -> list[str]:
        labels = self._question.labels[self._by_construction]
        if not len(labels):
            return []
        subject = ", ".join(map(str, labels)) + ": each" * (len(labels) > 1)
        return [
            f"{subject} is balanced by construction, as a constant or a sum of balanced terms: it tests nothing."
        ]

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
            how += f", with {question.units}"
        if question.sampling.target is not None:
            how += ", and the target's table as a sample"
        logged = " It is of the log." * (question.measure.scale != "difference")
        adjusted = " The means are adjusted by regression within each arm." * (question.adjusters is not None)
        return f"{100 * question.level:g}% {self._kind()}. {how}.{logged}{adjusted}"

    def _kind(self) -> str:
        evidence, shares = self._evidence, ~np.isnan(self._evidence.share)
        kinds = ["interval from Wilson's for each share"] if shares.any() else []
        if not shares.all():
            least, several = (
                evidence.freedom[~shares].min(),
                " or more" * (len(set(evidence.freedom[~shares])) > 1),
            )
            kind = (
                "normal interval"
                if least > 1e9
                else f"t interval on {least:,.0f}{several} degrees of freedom"
            )
            skewed = np.fmax(evidence.skew_down, evidence.skew_up).max() > 0.005
            kinds.append(kind + ", lengthened for skewness" * bool(skewed))
        return "; otherwise a ".join(kinds)

    def _interval_notes(self) -> list[str]:
        """The events of each binary outcome, and what imbalance has added to the interval."""
        question, weighting, notes = self._question, self._question.weighting, []
        events_of = question.statistic.events(question.reading)
        for label, y in events_of if len(events_of) * len(question.arms.levels) <= 12 else ():
            arms, events = question.sampling.arms.codes[weighting.shares > 0], y[weighting.shares > 0]
            counts = enumerate(zip(np.bincount(arms, events), np.bincount(arms), strict=True))
            by_arm = (
                f"{ones:,.0f} of {rows:,} {question.arms.describe(arm)}" for arm, (ones, rows) in counts
            )
            notes.append(f"Events in {label}, unweighted: {'; '.join(by_arm)}.")
        adjusted, value = natural(
            np.array([self._evidence.adjusted, self._evidence.value]), question.measure.scale
        )
        if np.isfinite(adjusted).any() and (guard := question.guard(weighting)) is not None:
            regressors = question.regressors_with_adjusters
            missed = np.flatnonzero(regressors.written.narrow(_unreached(guard, weighting.weights)))
            advice = ""
            if len(missed):
                advice = f" It cannot reach {listing(regressors.terms[j].name for j in missed)}, which an arm lacks."
            elif question.statistic.is_mean and len(weighting.prepared.arms.levels) > 1:
                advice = " Pass adjust=True to remove the gap."
            notes.append(
                "The weights leave imbalance. Regression on the terms moves the estimate by "
                f"{', '.join(map(number, adjusted - value))}, so the interval spans that estimate's too.{advice}"
            )
        return notes

    def _describe(self) -> Summary:
        parts: list[str | pd.DataFrame] = [self.table().loc[:, :"p_value"], self._how()]
        if self._compared:
            parts.append("The published comparator is subtracted, and its variance added.")
        parts += (
            self._interval_notes()
            + self._construction_notes()
            + list(filter(None, [self._question.statistic.note]))
        )
        if np.isnan(self._evidence.se).any():
            parts.append("One row carries all of an arm's weight, so there is no standard error.")
        if self._has_subgroups:
            parts += ["Within subgroups:", self.subgroups, *self._within.notes()]
        return Summary(self._title, parts)


def _with_variance_of(replicates: Vector, analysis: Analysis) -> Analysis:
    centred, size = (
        (replicates - replicates.mean(axis=0)) / np.sqrt(len(replicates) - 1),
        len(analysis.evidence),
    )
    figures, parts = centred[:, :size], centred[:, size:].reshape(-1, *analysis.parts.shape)
    # The analysis has zeros, or NaN where there can be no standard error.
    variance = Variance(
        analysis.corrected.figures + figures.T @ figures, np.einsum("ram,rbm->abm", parts, parts)
    )
    known = analysis.evidence_for("corrected")
    evidence = Evidence.normal(known.value, np.sqrt(np.diag(variance.figures)))
    evidence = evidence._replace(freedom=known.freedom, adjusted=known.adjusted, adjusted_se=evidence.se)
    return analysis._replace(corrected=variance, asymptotic=variance, evidence=np.stack(evidence, axis=-1))
