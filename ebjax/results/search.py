"""The search for a bound on a statistic that is not a plain mean, and so may have several peaks.

It climbs from one round of starts after another. Its patience is how many starts in a row may lead to nothing higher.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from typing import NamedTuple

import jax
import numpy as np

from ebjax.inference.bounds import AT_A_POLE, Cells, Confounding, Peak
from ebjax.inference.scan import turning_points
from ebjax.inference.wandering import Route, Start, wander_and_climb
from ebjax.results.question import Question
from ebjax.results.starts import Starts
from ebjax.runtime import batch
from ebjax.runtime.machine import Vector
from ebjax.runtime.programs import default_device
from ebjax.weights.weigher import Weights

_LEAST_PATIENCE = 12
# A cell of few rows has narrow peaks that few starts lead to, so patience times its rows should come to this.
_CELL_ROWS_CLIMBED = 2**15
# Where many peaks were seen, more are hidden. So patience is also this for each but the first, up to a limit.
_PATIENCE_FOR_A_PEAK = 10
_MOST_PEAKS_COUNTED = 50
_CLIMBS_COUNTED = 1000  # the latest, among which peaks are counted
_MOST_SLOTS_CLIMBED = 2**22  # patience times all the slots, which limits it on a large sample
_PATIENCE_AT_ANY_SIZE = 64  # below which that limit never takes it
_MOST_STARTS = 20_000
_SAME_PEAK = 1e-4  # of the furthest that any cell's score has risen
_NO_GAIN = 1e-6  # of the distance from the estimate to the bound
_PEAKS_REMEMBERED = 6
_ROWS_IN_A_CHUNK = 2**9  # Starts that climb at once all wait for the slowest, which pays only on few rows.
STARTS_KEPT = 3


class _Round(NamedTuple):
    draw: Callable[[Starts, list[Vector]], Start]
    steps: int  # that each start wanders before it climbs


_KINDS_OF_ROUND = (
    _Round(Starts.cut, steps=0),
    _Round(Starts.cut, steps=24),
    _Round(Starts.thinned, steps=12),
    _Round(Starts.crossed, steps=0),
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
        (peak,) = self._peaks_from([Start.at(position)], strength, sign, steps=0)
        return peak

    def highest(self, strength: float, sign: float) -> Found:
        """Of the figure times `sign`."""
        fitted = np.full(len(self.weights.shares), 1 / (1 + strength))
        nearest = self.climb(strength, sign, fitted)
        suspects = self._near_poles_and_turns(strength, sign, fitted)
        hidden = [self.climb(strength, sign, position) for position in suspects]
        best = self._joined([nearest, *hidden], strength, sign)
        peaks = _highest_distinct([best, *hidden]) or [best]
        starts = Starts(self.question, self._cells, nearest.position)
        unmoved = sign * self._scores_as_fitted
        rises = deque([best.scores - unmoved], maxlen=_CLIMBS_COUNTED)
        idle = 0
        most_rounds = _MOST_STARTS // self._round_size if strength > 1 else 0
        for kind in islice(cycle(_KINDS_OF_ROUND), most_rounds):
            if peaks[0].value >= AT_A_POLE or self._has_lost_patience(idle, rises):
                break
            known = [peak.position for peak in peaks]
            drawn = [kind.draw(starts, known) for _ in range(self._round_size)]
            reached = self._peaks_from(drawn, strength, sign, kind.steps)
            rises.extend(peak.scores - unmoved for peak in reached)

            before = best.value
            best = self._joined([best, *reached], strength, sign)
            peaks = _highest_distinct([best, *reached, *peaks]) or [best]
            has_gained = best.value - before > _NO_GAIN * abs(best.value - sign * self.estimate)
            idle = 0 if has_gained else idle + len(drawn)
        kept = [peak.position for peak in peaks] + [fitted] * STARTS_KEPT
        return Found(float(peaks[0].value), np.array(kept[:STARTS_KEPT], np.float32))

    def _near_poles_and_turns(self, strength: float, sign: float, fitted: Vector) -> list[Vector]:
        """Positions that random starts seldom lead to, which only a user's statistic has."""
        if not self.model.of_a_users_statistic or strength == 1:
            return []
        positions, are_real = turning_points(self.model, self.weights, np.float64(strength), np.float64(sign))
        opposite = self.climb(strength, -sign, fitted)
        # That climb may have come at the pole from either side, so both its corner and the reverse are tried.
        past_a_pole = [opposite.position, 1 - opposite.position] if opposite.value == AT_A_POLE else []
        return [*np.asarray(positions)[are_real], *past_a_pole]

    def _peaks_from(self, starts: list[Start], strength: float, sign: float, steps: int) -> list[Peak]:
        """One for each start. Few or many, they fill a round, so that one program serves them all."""
        chunk = min(self._round_size, batch.power_of_two(_ROWS_IN_A_CHUNK // len(self._cells)))
        together = batch.Batch.padded(0, len(starts), self._round_size, chunk, default_device())
        route = Route(self.model, self.weights, np.float64(strength), np.float64(sign), np.int64(steps))
        stacked = Start(*(np.array(field)[together.indices] for field in zip(*starts, strict=True)))
        with jax.enable_x64(True):
            found = together.fetch(together.map(wander_and_climb, route, stacked))
        return [Peak(*one) for one in zip(*found, strict=True)]

    def _joined(self, peaks: list[Peak], strength: float, sign: float) -> Peak:
        """The figure rises with each cell's score, so each cell can take its best position among the `peaks`."""
        best = peaks[0]
        scores = np.array([peak.scores for peak in peaks])
        better = scores > best.scores + 1e-10 * np.abs(best.scores)
        if not better.any():
            return best
        winners = np.argmax(np.where(better, scores, -np.inf), axis=0)  # 0 where none is better
        positions = np.array([peak.position for peak in peaks])
        joined = self.climb(strength, sign, positions[winners[self._cells], np.arange(len(self._cells))])
        return joined if joined.value > best.value else best

    def _has_lost_patience(self, idle: int, rises: deque[Vector]) -> bool:
        """`rises` has, for each recent climb, how far it took each cell's score."""
        if idle < self._least_patience:
            return False
        wanted = _PATIENCE_FOR_A_PEAK * min(_most_peaks_in_a_cell(np.array(rises)) - 1, _MOST_PEAKS_COUNTED)
        return idle >= min(wanted, self._most_patience)

    @cached_property
    def _scores_as_fitted(self) -> Vector:
        """At a strength of 1 no weight can move, whatever the position."""
        return self.climb(1.0, 1.0, np.zeros(len(self._cells))).scores

    @cached_property
    def _least_patience(self) -> int:
        rows = np.bincount(self._cells, self.model.movable & (self.weights.shares > 0))
        wanted = int(_CELL_ROWS_CLIMBED // rows[rows > 0].min())
        return max(_LEAST_PATIENCE, min(wanted, self._most_patience))

    @cached_property
    def _most_patience(self) -> int:
        return max(_MOST_SLOTS_CLIMBED // len(self._cells), _PATIENCE_AT_ANY_SIZE)

    @cached_property
    def _round_size(self) -> int:
        """Starts in one call: a power of two, so that samples of like size share a program."""
        return batch.power_of_two(self._least_patience // _LEAST_PATIENCE)

    @cached_property
    def _cells(self) -> Vector:
        cells = self.model.cells
        return np.zeros(len(self.model.movable), int) if cells is None else cells.codes


def separate_cells(question: Question) -> Cells | None:
    prepared = question.weighting.prepared
    if not question.measure.by_arm:
        return None
    arms = Cells(prepared.layout.arms.astype(int), len(prepared.arms.levels))
    if prepared.groups is None or question.adjusters is None:
        return arms
    groups = prepared.groups.codes[prepared.layout.rows]
    return Cells(groups * arms.number + arms.codes, len(prepared.groups.levels) * arms.number)


def _most_peaks_in_a_cell(rises: Vector) -> int:
    """From the rise of each cell's score in each climb, (climbs, cells)."""
    ordered = np.sort(np.where(np.isfinite(rises), rises, np.nan), axis=0)
    # Against the highest cell's rise, so that round-off in a cell that cannot move makes no peaks.
    apart = np.diff(ordered, axis=0) > _SAME_PEAK * np.fmax.reduce(ordered, axis=None)
    return 1 + int(apart.sum(axis=0).max())


def _highest_distinct(peaks: list[Peak]) -> list[Peak]:
    by_value = {float(f"{peak.value:.8g}"): peak for peak in reversed(peaks) if peak.value > -np.inf}
    return [by_value[value] for value in sorted(by_value, reverse=True)[:_PEAKS_REMEMBERED]]
