"""Bounds under the marginal sensitivity model: hidden confounding moves each row's odds by a bounded factor.

A weight is the part that stands for the row itself, and its odds of being in another arm. Only the odds
move (Zhao, Small and Bhattacharya 2019).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ebjax.runtime.programs import Leaf, Program
from ebjax.statistics.statistic import Measure
from ebjax.weights.layout import ByArm, ByGroup
from ebjax.weights.weigher import Weights, normalised

_MOST_STEPS = 200


class Confounding(NamedTuple):
    """A position is a row vector that is 0 where a weight is as low as the strength allows, and 1 where as high."""

    measure: Measure  # of one figure
    terms: ByArm | ByGroup
    movable: Leaf  # (N,), False in the arm that is the target population
    strengths: Leaf | None = None
    starts: Leaf | None = (
        None  # (strengths, 2, S, N), positions to climb from. A mean has one peak, and needs none
    )


class Peak(NamedTuple):
    value: Leaf  # (), the figure times the sign
    position: Leaf  # (N,)
    scores: Leaf  # (N,), by cell: the value rises with each


def bounds(model: Confounding, weights: Weights) -> Array:
    """The lowest and highest figure (strengths, 2), with the weights only renormalised."""

    def extreme(case: tuple[Array, Array, Array | None]) -> Array:
        strength, sign, starts = case
        low, high = weight_range(model, weights, strength)

        def height_from(first: Array) -> Array:
            return _climb(lambda raw: sign * model.measure(_moved(model, weights, raw))[0], first, low, high)[
                0
            ]

        if starts is None:
            return sign * height_from(weights.shares)
        return sign * jnp.nanmax(lax.map(lambda position: height_from(low + position * (high - low)), starts))

    assert model.strengths is not None
    signs = jnp.tile(jnp.array([-1.0, 1.0]), len(model.strengths))
    starts = None if model.starts is None else model.starts.reshape(len(signs), *model.starts.shape[2:])
    return lax.map(extreme, (jnp.repeat(model.strengths, 2), signs, starts)).reshape(-1, 2)


@Program
def climb(
    model: Confounding, weights: Weights, strength: Leaf, sign: Leaf, position: Leaf, cells: Leaf
) -> Peak:
    """The peak above a position. `cells` (N,) are arms; with an adjustment, they may be arms within groups."""
    measure = model.measure
    low, high = weight_range(model, weights, strength)
    first = low + position * (high - low)
    value, raw = _climb(lambda raw: sign * measure(_moved(model, weights, raw))[0], first, low, high)

    moved = _moved(model, weights, raw)
    directions = sign * jnp.array(measure.contrasts[0], float)
    if measure.adjustment is None:
        scores = jnp.zeros(len(raw)).at[: len(directions)].set(directions * measure.parts(moved)[:, 0])
    else:
        contributions = directions[measure.arms.codes] * measure.adjustment(moved) * measure.columns[0]
        scores = jax.ops.segment_sum(contributions, cells, len(raw))
    return Peak(value, jnp.where(high > low, (raw - low) / (high - low), position), scores)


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


def _climb(function: Callable[[Array], Array], first: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """Move toward the corner that the gradient points to, until that gains nothing. Gives the height, and where."""

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        at, best, corner, size, steps = state
        trial = at + size * (corner - at)
        value, slopes = jax.value_and_grad(function)(trial)
        gained = (value > best + 1e-15 * jnp.abs(value)) | (steps == 0)
        ahead = jnp.where(slopes > 0, high, low)
        size = jnp.where(gained, 1.0 * (slopes @ (ahead - trial) > 1e-13 * jnp.abs(value)), size / 4)
        return (
            jnp.where(gained, trial, at),
            jnp.where(gained, value, best),
            jnp.where(gained, ahead, corner),
            size,
            steps + 1,
        )

    start: tuple[Array, ...] = first, jnp.array(-jnp.inf, float), first, jnp.ones(()), jnp.array(0)
    at, best, *_ = lax.while_loop(lambda state: (state[3] > 1e-3) & (state[4] < _MOST_STEPS), step, start)
    return best, at
