"""Where a search for a bound sets out from: random cuts of the rows, and changes to the peaks that it has found.

At a peak, the rows whose weight is high are those on one side of a smooth surface in the terms and the outcome.
Starts that toss a coin for each row all average out to the fitted weights. So starts are cut by random planes.
"""

from collections.abc import Iterator

import numpy as np

from ebjax.inference.wandering import Start
from ebjax.results.question import Question
from ebjax.runtime.machine import Vector

_ROWS_FLIPPED = 2  # in each cell of a start, on average: a small cell's peaks follow no plane
_MOST_HELD_LOW = 0.5  # as a share of a peak's rows


class Starts:
    """Each public method draws one start, given the positions of the highest known `peaks`."""

    def __init__(self, question: Question, cells: Vector, nearest: Vector) -> None:
        """`cells` has each slot's cell, and `nearest` is the peak above the weights as fitted."""
        self._rng = np.random.default_rng(0)
        self._cuts = _cuts(question, nearest, self._rng)
        rows = np.bincount(cells, question.weighting.prepared.layout.real)
        self._chances_of_a_flip = np.minimum(_ROWS_FLIPPED / rows[cells], 0.5)

    def cut(self, peaks: list[Vector]) -> Start:
        return self._near(next(self._cuts))

    def thinned(self, peaks: list[Vector]) -> Start:
        """A peak with some of its high rows held low, so that others can take their place."""
        peak = self._one_of(peaks)
        chosen = self._chosen(_MOST_HELD_LOW * self._rng.random())
        return self._near(peak)._replace(held_low=chosen & (peak > 0.5))

    def crossed(self, peaks: list[Vector]) -> Start:
        """Each row as it is at one or the other of two peaks."""
        return self._near(np.where(self._chosen(0.5), self._one_of(peaks), self._one_of(peaks)))

    def _near(self, position: Vector) -> Start:
        flipped = self._chosen(self._chances_of_a_flip)
        return Start.at(np.where(flipped, 1 - position, position), stream=int(self._rng.integers(2**63)))

    def _one_of(self, peaks: list[Vector]) -> Vector:
        return peaks[self._rng.integers(len(peaks))]

    def _chosen(self, chances: Vector | float) -> Vector:
        return self._rng.random(len(self._chances_of_a_flip)) < chances


def _cuts(question: Question, nearest: Vector, rng: np.random.Generator) -> Iterator[Vector]:
    """In turn: high on one side of a plane; the `nearest` peak, reversed on one side; and high in a slab."""
    prepared = question.weighting.prepared
    terms = question.regressors_with_adjusters
    rows = np.arange(len(prepared.rows))
    spreads = terms.describe(
        lambda x: np.array(_spread(x)), lambda one: np.ones(len(one.positions)), len(rows)
    )
    columns = [(column, _spread(column)) for column in question.measure.columns]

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


def _spread(values: Vector) -> float:
    return float(np.std(values)) or 1.0
