"""Effects, with standard errors from the influence function."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ebjax.api.answer import Answer, Figures, effect_title, labelled
from ebjax.api.question import Question
from ebjax.errors import DataError
from ebjax.estimators.summaries import adjusted_means
from ebjax.frames.columns import Vector, count
from ebjax.report.summary import Printable, Summary


@dataclass(frozen=True, eq=False, repr=False)
class Effect(Printable):
    """An estimate with its standard error, interval and p-value: floats, or Series if there are several.

    For a ratio or odds ratio, `se` and `vcov` are of its log.
    """

    _answer: Answer
    _compared: bool = False  # whether a published figure has been subtracted

    @property
    def _question(self) -> Question:
        return self._answer.question

    @cached_property
    def _columns(self) -> dict[str, Vector]:
        return self._answer.figures.table(self._question.estimator.scale, self._question.level)

    def _column(self, name: str) -> Any:
        return labelled(self._columns[name], self._question.index, name)

    @property
    def estimate(self) -> Any:
        return self._column("estimate")

    @property
    def se(self) -> Any:
        return self._column("se")

    @property
    def ci(self) -> tuple[Any, Any]:
        return self._column("ci_low"), self._column("ci_high")

    @property
    def p_value(self) -> Any:
        """NaN for an outcome that is balanced by construction."""
        return labelled(
            np.where(self._answer.by_construction, np.nan, self._columns["p_value"]),
            self._question.index,
            "p_value",
        )

    @property
    def vcov(self) -> pd.DataFrame:
        return pd.DataFrame(
            self._answer.figures.vcov, self._question.labels, self._question.labels, copy=True
        )

    @property
    def means(self) -> Any:
        """Each arm's weighted mean: a Series, or a DataFrame with a column per outcome."""
        return self._by_arm(self._answer.analysis.means)

    @property
    def means_se(self) -> Any:
        """The standard errors of `means`."""
        analysis = self._question.analyse(with_means=True)
        vcov = analysis.corrected if self._question.variance == "corrected" else analysis.asymptotic
        return self._by_arm(np.sqrt(np.diag(vcov))[analysis.effects.size :].reshape(analysis.means.shape))

    def _by_arm(self, values: Any) -> Any:
        question = self._question
        if question.solved.prepared.estimand == "dose":
            raise DataError("A dose has a slope, and no arms to take means of.")
        table = pd.DataFrame(
            values, pd.Index(question.arms.levels, name=question.arms.name), question.names, copy=True
        )
        return table if question.several else table.iloc[:, 0]

    @property
    def subgroups(self) -> pd.DataFrame:
        """With `by=`, the effects within each level."""
        question, prepared = self._question, self._question.solved.prepared
        if prepared.strata is None or prepared.layout.strata is None:
            raise DataError("There are no subgroups: fit with by=.")
        stacked = question.analyse_strata().unstacked()
        figures = [
            Figures.of(stacked[place], question.variance) for place in np.argsort(prepared.layout.strata)
        ]
        tables = [one.table(question.estimator.scale, question.level) for one in figures]
        table = pd.DataFrame({name: np.concatenate([one[name] for one in tables]) for name in tables[0]})
        table["rows"] = np.repeat(np.bincount(prepared.strata.codes), len(figures[0].values))
        levels = pd.Index(prepared.strata.levels, name=prepared.rows.named.get("by", "by"))
        if question.index is None:
            return table.set_axis(levels)
        return table.set_axis(
            pd.MultiIndex.from_frame(levels.to_frame().merge(question.index.to_frame(), how="cross"))
        )

    def table(self) -> pd.DataFrame:
        """A row per effect, with the rows, clusters and effective sample sizes that a paper reports."""
        question, solved = self._question, self._question.solved
        table = pd.DataFrame(self._columns, self._question.labels, copy=True)
        table["p_value"] = table["p_value"].mask(self._answer.by_construction)
        table["rows"] = len(solved.prepared.rows)
        table["clusters"] = np.nan if question.clusters is None else len(question.clusters.levels)
        for level, ess in zip(solved.prepared.arms.levels, solved.ess, strict=True):
            table["ess" if len(solved.ess) == 1 else f"ess[{level}]"] = ess
        return table

    def _describe(self) -> Summary:
        question = self._question
        variance = {"corrected": "leverage-corrected", "asymptotic": "asymptotic"}[question.variance]
        how = f"The standard error is {variance}, and counts the weights as estimated"
        if not question.solved.method.smooth:
            how = "The standard error is Abadie and Imbens's, and takes any propensity score as known"
        if question.clusters is not None:
            how += f", with {count(len(question.clusters.levels), 'cluster')}"
        notes = [f"{100 * question.level:g}% interval. {how}."]
        if question.estimator.scale != "difference":
            notes[0] += " It is of the log."
        if question.estimator.summary is adjusted_means:
            notes[0] += " The means are adjusted by regression within each arm."
        if self._compared:
            notes.append("The published comparator is subtracted, and its variance added.")
        notes += self._answer.construction_notes()
        if np.isnan(self._answer.figures.se).any():
            notes.append("One row carries all of an arm's weight, so there is no standard error.")
        subgroups: list[Any] = (
            [] if question.solved.prepared.strata is None else ["Within subgroups:", self.subgroups]
        )
        if subgroups and subgroups[1]["se"].isna().any():
            subgroups.append("A subgroup with one row or cluster in an arm has no standard error.")
        title = effect_title(question) + ", against the comparator" * self._compared
        return Summary(title, [self.table().loc[:, :"p_value"], *notes, *subgroups])
