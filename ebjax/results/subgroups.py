"""An effect within each level of `by=`, which must pass every check that it would in a fit of its own."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jax import Array

from ebjax.errors import DataError, listing
from ebjax.inference.intervals import Evidence
from ebjax.results.question import Question
from ebjax.runtime.machine import Vector
from ebjax.weights.layout import Membership


class Subgroups(NamedTuple):
    evidence: Evidence  # each field is (levels, figures)
    by_construction: Vector
    undefined: list[tuple[object, str]]  # levels that lack a figure, each with the reason

    @classmethod
    def of(cls, question: Question) -> Subgroups:
        groups = question.weighting.prepared.groups
        assert groups is not None
        analysis = question.analyse_groups()
        evidence = analysis.evidence_for(question.variance)
        if not question.measure.smooth:
            evidence = evidence._replace(se=np.full_like(evidence.se, np.nan))

        lacking = ~np.isfinite(evidence.value)
        undefined = []
        for code, rows in enumerate(_slots_by_level(question)):
            arms = question.sampling.arms.codes[rows]
            present = np.unique(arms[question.weighting.shares[rows] > 0])
            reason = _refusal(question, rows, present, analysis.parts[code], bool(lacking[code].any()))
            if reason is not None:
                lacking[code] = True
            # Without an arm, a fit of its own would give the figures of the other arms.
            if absent := np.setdiff1d(np.arange(len(question.arms.levels)), present).tolist():
                reason = f"It has no {question.arms.describe(absent[0])}."
                lacking[code] |= not question.measure.by_arm
            if reason is not None and lacking[code].any():
                undefined.append((groups.levels[code], reason))
        evidence = Evidence(*np.where(lacking, np.nan, evidence))
        return cls(evidence, question.by_construction(analysis, evidence), undefined)

    def notes(self) -> list[str]:
        notes = []
        if self.undefined:
            levels = list(dict.fromkeys(level for level, _ in self.undefined))
            first, reason = self.undefined[0]
            notes.append(f"A figure is NaN in the subgroup {listing(levels)}. In {first!r}: {reason}")
        if self.by_construction.any():
            notes.append("A subgroup's figure with no p-value is fixed by construction: it tests nothing.")
        if (np.isnan(self.evidence.se) & ~np.isnan(self.evidence.value)).any():
            notes.append(
                "A subgroup has no standard error without a gradient, or with one row or cluster in an arm."
            )
        return notes


def _refusal(question: Question, rows: Vector, present: Vector, parts: Array, not_finite: bool) -> str | None:
    """What a fit of these slots alone would say, in which only the `present` arms exist."""
    measure = question.measure.of_rows(rows)
    reading = question.reading._replace(columns=measure.columns)
    complete = len(present) == len(question.arms.levels)
    if not complete:
        measure = replace(
            measure, arms=Membership(np.searchsorted(present, measure.arms.codes), len(present))
        )
    shares = question.weighting.shares[rows]
    try:
        question.statistic.check(measure, reading, shares, lambda arm: question.arms.describe(present[arm]))
    except DataError as reason:
        return str(reason)
    return question.why_undefined(measure, reading, parts) if complete and not_finite else None


def why_no_subgroups(question: Question) -> str | None:
    prepared = question.weighting.prepared
    arms = question.arms
    if prepared.groups is None:
        return "There are no subgroups: fit with by=."
    if arms is not prepared.arms and arms.compared:
        cells = np.unique(prepared.groups.codes * len(arms.levels) + arms.codes)
        if len(cells) == len(prepared.groups.levels):
            return (
                f"Each level of by= has only one arm of {arms.name!r}, so there are no effects within them."
            )
    return None


def rows_in_subgroups(question: Question) -> Vector:
    """(levels, figures): all of a level's rows; or for a mean within a domain, that domain's."""
    groups = question.weighting.prepared.groups
    arms = question.arms
    assert groups is not None
    if arms.compared:
        return np.repeat(np.bincount(groups.codes)[:, None], len(question.labels), axis=1)
    counts = np.zeros((len(groups.levels), len(arms.levels)), int)
    np.add.at(counts, (groups.codes, arms.codes), 1)
    return np.repeat(counts[:, question.reported_arms], len(question.reading.labels), axis=1)


def sizes_of_arms(question: Question) -> pd.DataFrame:
    """The rows, clusters and effective sample size of each arm or domain."""
    clusters: Vector | float = np.nan
    if question.clustered:
        count = len(question.arms.levels)
        cells = np.unique(question.sampling.units * count + question.sampling.arms.codes)
        clusters = np.bincount(cells % count)
    ess = question.weighting.ess_by(question.sampling.arms.codes)
    return pd.DataFrame({"rows": np.bincount(question.arms.codes), "clusters": clusters, "ess": ess})


def _slots_by_level(question: Question) -> list[Vector]:
    prepared = question.weighting.prepared
    assert prepared.groups is not None
    codes = prepared.groups.codes[prepared.layout.rows]
    ends = np.cumsum(np.bincount(codes))
    return np.split(np.argsort(codes, kind="stable"), ends[:-1])
