"""Bounds under the marginal sensitivity model: hidden confounding moves each row's odds by a bounded factor.

A weight is the part that stands for the row itself, and its odds of being in another arm. Only the odds
move (Zhao, Small and Bhattacharya 2019).
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ebjax.runtime.names import is_ours
from ebjax.runtime.programs import Leaf
from ebjax.statistics.statistic import Measure
from ebjax.weights.layout import ByArm, ByGroup
from ebjax.weights.weigher import Weights, normalised

_MOST_STEPS = 200
_SHORTEST_STEP = 1e-3
_UNBOUNDED = 1000.0  # a log ratio whose exponential is infinite, but which can be compared and ranked
AT_A_POLE = 1e150  # stands for infinity in the same way, on any scale
# Likewise, if past the pole the figure returns from the other infinity or is undefined. Neither bound is then finite.
ACROSS_A_POLE = 2 * AT_A_POLE
_BISECTIONS = 52  # as many as a float can tell apart
_STEEPENING = 1e4  # bisection multiplies the slope by more toward a pole, and by less toward a peak or a kink
_LATE_GAIN = 0.05  # toward a pole, but not a cusp, this share of the gain comes after the early bisections
_EARLY_BISECTIONS = 32
_JUST_PAST = 2.0**-30  # of the way: clear of round-off, but where a pole still outweighs all else
_FLAT = 1e-3  # of the score: a slope too slight to lead to a pole, and mostly round-off


class Cells(NamedTuple):
    """Sets of slots that act on the figure separately: arms, or with an adjustment, arms within groups."""

    codes: Leaf  # (N,)
    number: int


class Confounding(NamedTuple):
    """A position is a row vector that is 0 where a weight is as low as the strength allows, and 1 where as high."""

    measure: Measure  # of one figure
    terms: ByArm | ByGroup
    movable: Leaf  # (N,), False in the arm that is the target population
    cells: Cells | None = None  # if not one for all slots
    strengths: Leaf | None = None
    # (strengths, 2, S, N), positions to climb from. A mean has one peak, and needs none.
    starts: Leaf | None = None

    @property
    def of_a_users_statistic(self) -> bool:
        """Which may have poles. Our own statistics are finite at any positive weights."""
        return not is_ours(self.measure.function)


class Peak(NamedTuple):
    value: Leaf  # (), the figure times the sign
    position: Leaf  # (N,). With a value of `AT_A_POLE` it is the corner that lies beyond the pole
    scores: Leaf  # (cells,): the value rises with each


def bounds(model: Confounding, weights: Weights) -> Array:
    """The lowest and highest figure (strengths, 2), with the weights only renormalised."""

    def extreme(case: tuple[Array, Array, Array | None]) -> Array:
        strength, sign, starts = case
        if starts is None:
            return sign * climb(model, weights, strength, sign, None).value
        return sign * jnp.nanmax(
            lax.map(lambda one: climb(model, weights, strength, sign, one).value, starts)
        )

    assert model.strengths is not None
    signs = jnp.tile(jnp.array([-1.0, 1.0]), len(model.strengths))
    starts = None if model.starts is None else model.starts.reshape(len(signs), *model.starts.shape[2:])
    found = lax.map(extreme, (jnp.repeat(model.strengths, 2), signs, starts)).reshape(-1, 2)
    crosses_pole = jnp.any(jnp.abs(found) >= ACROSS_A_POLE, axis=1, keepdims=True)
    return jnp.where(crosses_pole, jnp.array([-AT_A_POLE, AT_A_POLE]), found)


class _Ascent(NamedTuple):
    at: Array  # (N,), the best weights so far
    corner: Array  # (N,), that the gradient points to from there
    scores: Array  # (cells,)
    sizes: Array  # (cells,), the share of the way to the corner to try next
    steps: Array


def climb(model: Confounding, weights: Weights, strength: Leaf, sign: Leaf, position: Leaf | None) -> Peak:
    """The peak above a position, or above the weights as fitted.

    Each cell moves toward the corner that the gradient points to, by shorter steps if need be, until that
    gains nothing.
    """
    cells = model.cells
    low, high = weight_range(model, weights, strength)

    def by_slot(by_cell: Array) -> Array:
        return by_cell[0] if cells is None else by_cell[cells.codes]

    def by_cell(by_slot: Array) -> Array:
        return (
            jnp.sum(by_slot)[None]
            if cells is None
            else jax.ops.segment_sum(by_slot, cells.codes, cells.number)
        )

    def step(state: _Ascent) -> _Ascent:
        trial = state.at + by_slot(state.sizes) * (state.corner - state.at)
        slopes, scores = slopes_and_scores(model, weights, sign, trial)
        gained = (scores > state.scores + 1e-15 * jnp.abs(scores)) | (state.steps == 0)
        corner = jnp.where(slopes > 0, high, low)
        promising = by_cell(slopes * (corner - trial)) > 1e-13 * jnp.abs(scores)
        return _Ascent(
            at=jnp.where(by_slot(gained), trial, state.at),
            corner=jnp.where(by_slot(gained), corner, state.corner),
            scores=jnp.where(gained, scores, state.scores),
            sizes=jnp.where(gained, 1.0 * promising, state.sizes / 4),
            steps=state.steps + 1,
        )

    def toward_corner(top: _Ascent, sizes: Array) -> tuple[Array, Array]:
        """Each cell's score and its slope, these shares of the way there."""
        way = top.corner - top.at
        slopes, scores = slopes_and_scores(model, weights, sign, top.at + by_slot(sizes) * way)
        return scores, by_cell(slopes * way)

    def goes_on(state: _Ascent) -> Array:
        return jnp.any(state.sizes > _SHORTEST_STEP) & (state.steps < _MOST_STEPS)

    first = weights.shares if position is None else low + position * (high - low)
    ones = jnp.ones(1 if cells is None else cells.number)
    top = lax.while_loop(goes_on, step, _Ascent(first, first, -jnp.inf * ones, ones, jnp.array(0)))
    pole = jnp.array(0.0)
    if model.of_a_users_statistic:
        summit, pole = _summit(partial(toward_corner, top), unfinished=top.sizes > 0)
        top = top._replace(at=top.at + by_slot(summit.near) * (top.corner - top.at), scores=summit.scores)
    value = (
        top.scores[0]
        if cells is None
        else sign * figure_of(model.measure, model.measure.parts(_moved(model, weights, top.at)))
    )
    value = jnp.where(pole > 0, pole, value)
    end = jnp.where(pole == AT_A_POLE, top.corner, top.at)
    return Peak(value, position_of(end, low, high), top.scores)


def position_of(shares: Array, low: Array, high: Array) -> Array:
    return jnp.where(high > low, (shares - low) / (high - low), 0.0)


class _Bracket(NamedTuple):
    """Around where each cell's score stops rising. All but the count are (cells,)."""

    near: Array
    far: Array
    scores: Array  # at `near`
    slopes: Array  # likewise
    early_scores: Array  # as they stood after the early bisections
    bisections: Array


def _summit(along: Callable[[Array], tuple[Array, Array]], unfinished: Array) -> tuple[_Bracket, Array]:
    """What stopped a climb short of its corner. `along` gives each cell's score and slope at a share of the way there.

    With it comes `AT_A_POLE` for a pole like that of 1 / z², `ACROSS_A_POLE` for one like that of 1 / z or log z,
    and 0 for a peak, a kink or a cusp.
    """

    def bisect(state: _Bracket) -> _Bracket:
        middle = (state.near + state.far) / 2
        scores, slopes = along(middle)
        rising = (scores >= state.scores) & (slopes > 0) & jnp.isfinite(slopes)
        return _Bracket(
            near=jnp.where(rising, middle, state.near),
            far=jnp.where(rising, state.far, middle),
            scores=jnp.where(rising, scores, state.scores),
            slopes=jnp.where(rising, slopes, state.slopes),
            early_scores=jnp.where(state.bisections <= _EARLY_BISECTIONS, state.scores, state.early_scores),
            bisections=state.bisections + 1,
        )

    start = jnp.zeros(len(unfinished))
    scores, slopes = along(start)
    suspect = unfinished & (slopes > _FLAT * jnp.abs(scores))
    closest = lax.while_loop(
        lambda state: jnp.any(suspect) & (state.bisections < _BISECTIONS),
        bisect,
        _Bracket(start, start + 1, scores, slopes, scores, jnp.array(0)),
    )
    steepens = closest.slopes > _STEEPENING * slopes
    keeps_rising = closest.scores - closest.early_scores > _LATE_GAIN * (closest.scores - scores)
    is_pole = suspect & steepens & keeps_rising
    scores_past, slopes_past = along(closest.near + _JUST_PAST)
    comes_back_down = jnp.isfinite(scores_past) & (slopes_past <= 0)
    kind = jnp.where(comes_back_down, AT_A_POLE, ACROSS_A_POLE)
    return closest, jnp.max(jnp.where(is_pole, kind, 0.0))


def figure_of(measure: Measure, parts: Array) -> Array:
    """An adjusted mean can pass 0 on the way to a bound, and a ratio is then unbounded."""
    if measure.scale == "difference":
        return measure.figures(parts)[0]
    return jnp.clip(measure.figures(jnp.maximum(parts, 0.0))[0], -_UNBOUNDED, _UNBOUNDED)


def slopes_and_scores(model: Confounding, weights: Weights, sign: Array, raw: Array) -> tuple[Array, Array]:
    """At these `raw` shares: the slope of each slot's cell's score (N,), and the scores times the sign (cells,)."""

    def total(raw: Array) -> tuple[Array, Array]:
        scores = sign * _scores(model, _moved(model, weights, raw))
        return jnp.sum(scores), scores

    return jax.grad(total, has_aux=True)(raw)


def _scores(model: Confounding, weights: Weights) -> Array:
    """(cells,): what each adds to its arm's part, with the sign that the arm has in the contrast."""
    measure, cells = model.measure, model.cells
    if cells is None:
        return measure(weights)[:1]
    signs = jnp.array(measure.contrasts[0], float)
    if measure.adjustment is None:
        return signs * measure.parts(weights)[:, 0]
    contributions = signs[measure.arms.codes] * measure.adjustment(weights) * measure.columns[0]
    return jax.ops.segment_sum(contributions, cells.codes, cells.number)


def weight_range(model: Confounding, weights: Weights, strength: Array) -> tuple[Array, Array]:
    own = normalised(weights.population) if weights.own is None else weights.own
    odds = jnp.where(model.movable & (weights.shares > 0), weights.shares - own, 0.0)  # may be negative
    up = weights.shares + odds * (strength - 1)
    down = weights.shares + odds * (1 / strength - 1)
    return jnp.maximum(jnp.minimum(up, down), 0.0), jnp.maximum(up, down)


def _moved(model: Confounding, weights: Weights, raw: Array) -> Weights:
    """With `raw` for the shares, scaled back to each arm's total in each group."""

    def rescaled(terms: ByArm, rows: tuple[Array, Array], _: None) -> Array:
        pairs = zip(*map(terms.split, rows), strict=True)
        return jnp.concatenate(
            [new * (jnp.sum(old) / jnp.maximum(jnp.sum(new), 1e-300)) for new, old in pairs]
        )

    return weights._replace(shares=model.terms.rowwise(rescaled, (raw, weights.shares)))
