"""The search for a bound on a statistic that is not a plain mean, and so may have several peaks.

At a peak, the rows whose weight is high are those on one side of a smooth surface in the terms and the outcome.
Starts that toss a coin for each row all average out to the fitted weights. So starts are cut by random planes.

A peak on which a few rows hold most of the weight is narrow, and few starts lead to it. It is wider under stronger
confounding, so most starts first climb there.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from ebjax.inference.bounds import AT_A_POLE, Cells, Confounding, Peak, climb
from ebjax.results.question import Question
from ebjax.runtime.machine import Vector
from ebjax.weights.weigher import Weights

_LEAST_PATIENCE = 32  # climbs
# A cell of few rows has many peaks, some of them narrow, so climbs times its rows should come to this.
_CELL_ROWS_CLIMBED = 2**15
_MOST_ROWS_CLIMBED = 2**22  # in all cells, which limits that patience on a large sample
_MOST_EXAGGERATION = 2.5  # a first climb is under the strength to a random power, from 1 to this
_STRONGEST_EXAGGERATED = 1e6  # beyond which the low weights already count for nothing
_PEAKS_REMEMBERED = 6
_MOST_STARTS = 10_000
_ROWS_FLIPPED = 2  # in each cell of a start, on average: a small cell's peaks follow no plane
_NO_GAIN = 1e-6  # of the distance from the estimate to the bound
STARTS_KEPT = 3


class _Start(NamedTuple):
    from_a_peak: bool  # or else from a random cut
    exaggerated: bool  # whether it climbs under a greater strength first


_KINDS_OF_START = (
    _Start(from_a_peak=False, exaggerated=False),
    _Start(from_a_peak=False, exaggerated=True),
    _Start(from_a_peak=True, exaggerated=True),
)


class Found(NamedTuple):
    value: float  # the figure times the sign
    starts: Vector  # (STARTS_KEPT, N): the highest distinct peaks, from which to climb in a nearby problem


@dataclass(frozen=True)
class Search:
    question: Question
    model: Confounding
    weights: Weights
    estimate: float

    def climb(self, strength: float, sign: float, position: Vector) -> Peak:
        case = np.float64(strength), np.float64(sign), position.astype(float, copy=False)
        return climb(self.model, self.weights, *case)

    def highest(self, strength: float, sign: float) -> Found:
        """Of the figure times `sign`. It goes on until many climbs in a row have found nothing higher."""
        rng = np.random.default_rng(0)
        fitted = np.full(len(self.weights.shares), 1 / (1 + strength))
        best = self.climb(strength, sign, fitted)
        peaks = [best]
        cuts = self._cuts(best.position, rng)
        idle = 0
        for kind in islice(cycle(_KINDS_OF_START), _MOST_STARTS if strength > 1 else 0):
            if peaks[0].value >= AT_A_POLE:
                break
            start = peaks[rng.integers(len(peaks))].position if kind.from_a_peak else next(cuts)
            start = self._shaken(start, rng)
            if kind.exaggerated and strength < _STRONGEST_EXAGGERATED:
                stronger = strength ** rng.uniform(1, _MOST_EXAGGERATION)
                start = self.climb(stronger, sign, start).position
                idle += 1
            peak = self.climb(strength, sign, start)
            idle += 1

            before = best.value
            best = self._joined(best, peak, strength, sign)
            peaks = _highest_distinct([best, peak, *peaks]) or [best]
            if best.value - before > _NO_GAIN * abs(best.value - sign * self.estimate):
                idle = 0
            if idle >= self._patience:
                break
        starts = [peak.position for peak in peaks] + [fitted] * STARTS_KEPT
        return Found(float(peaks[0].value), np.array(starts[:STARTS_KEPT], np.float32))

    def _joined(self, best: Peak, other: Peak, strength: float, sign: float) -> Peak:
        """The figure rises with each cell's score, so each cell can take the better of its two positions."""
        better = other.scores > best.scores + 1e-10 * np.abs(best.scores)
        if not better.any():
            return best
        position = np.asarray(np.where(better[self._cells], other.position, best.position))
        joined = self.climb(strength, sign, position)
        return joined if joined.value > best.value else best

    @cached_property
    def _cells(self) -> Vector:
        cells = self.model.cells
        return np.zeros(len(self.model.movable), int) if cells is None else cells.codes

    @cached_property
    def _patience(self) -> int:
        """How many climbs in a row may find nothing higher."""
        rows = np.bincount(self._cells, self.model.movable & (self.weights.shares > 0))
        wanted = _CELL_ROWS_CLIMBED // rows[rows > 0].min()
        return int(max(_LEAST_PATIENCE, min(wanted, _MOST_ROWS_CLIMBED // len(self._cells))))

    @cached_property
    def _chances_of_a_flip(self) -> Vector:
        rows = np.bincount(self._cells, self.question.weighting.prepared.layout.real)
        return np.minimum(_ROWS_FLIPPED / rows[self._cells], 0.5)

    def _shaken(self, position: Vector, rng: np.random.Generator) -> Vector:
        flipped = rng.random(len(position)) < self._chances_of_a_flip
        return np.where(flipped, 1 - position, position)

    def _cuts(self, nearest: Vector, rng: np.random.Generator) -> Iterator[Vector]:
        """In turn: high on one side of a plane; the `nearest` peak, reversed on one side; and high in a slab."""
        prepared = self.question.weighting.prepared
        terms = self.question.regressors_with_adjusters
        rows = np.arange(len(prepared.rows))
        spreads = terms.describe(
            lambda x: np.array(_spread(x)), lambda one: np.ones(len(one.positions)), len(rows)
        )
        columns = [(column, _spread(column)) for column in self.question.measure.columns]

        def ranks(with_columns: bool) -> Vector:
            slopes = rng.standard_normal(len(spreads)) / spreads
            heights = prepared.layout.gather(terms.scores(slopes, np.zeros(len(slopes)), rows))
            for column, spread in columns if with_columns else ():
                heights += rng.standard_normal() / spread * column
            # Roughly even from 0 to 1, which is all that a start needs, and much quicker than a sort.
            return (1 + np.tanh(0.8 * (heights - heights.mean()) / _spread(heights))) / 2

        while True:
            yield 1.0 * (ranks(with_columns=True) > rng.random())
            yield np.where(ranks(with_columns=False) > rng.random(), nearest, 1 - nearest)
            yield 1.0 * (np.abs(ranks(with_columns=True) - rng.random()) < rng.random() ** 2 / 2)


def separate_cells(question: Question) -> Cells | None:
    prepared = question.weighting.prepared
    if not question.measure.by_arm:
        return None
    arms = Cells(prepared.layout.arms.astype(int), len(prepared.arms.levels))
    if prepared.groups is None or question.adjusters is None:
        return arms
    groups = prepared.groups.codes[prepared.layout.rows]
    return Cells(groups * arms.number + arms.codes, len(prepared.groups.levels) * arms.number)


def _spread(values: Vector) -> float:
    return float(np.std(values)) or 1.0


def _highest_distinct(peaks: list[Peak]) -> list[Peak]:
    by_value = {float(f"{peak.value:.8g}"): peak for peak in reversed(peaks) if np.isfinite(peak.value)}
    return [by_value[value] for value in sorted(by_value, reverse=True)[:_PEAKS_REMEMBERED]]
