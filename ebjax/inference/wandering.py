"""A random walk uphill among the corners, which reaches peaks that a climb steps over.

On a narrow peak a few rows hold most of the weight. A climb raises at once every row that would gain, and so leaves
it behind. The walk lowers rows readily and raises them rarely. It begins under stronger confounding, where such a
peak is wider, and eases back to the strength that was asked for.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ebjax.inference import streams
from ebjax.inference.bounds import Confounding, Peak, climb, slopes_and_scores, weight_range
from ebjax.runtime.programs import Leaf
from ebjax.weights.weigher import Weights

_CHANCE_TO_FALL = 0.7  # at each step, for a row that would gain by it
_CHANCES_TO_RISE = (0.02, 0.5)  # likewise. Each walk draws its own, evenly on the log scale
_MOST_EXAGGERATION = 2.5  # a walk begins under the strength to a random power, from 1 to this
_STRONGEST_EXAGGERATED = 1e6  # beyond which the low weights already count for nothing


class Route(NamedTuple):
    """What a batch of starts has in common."""

    model: Confounding
    weights: Weights
    strength: Leaf
    sign: Leaf
    steps: Leaf  # of the walk; with none, a start only climbs


class Start(NamedTuple):
    position: Leaf  # (N,)
    held_low: Leaf  # (N,), True for the rows that stay low for the first half of the walk
    stream: Leaf  # (), of random numbers

    @staticmethod
    def at(position: Leaf, stream: int = 0) -> Start:
        return Start(np.asarray(position, float), np.zeros(len(position), bool), np.uint64(stream))


def wander_and_climb(route: Route, start: Start) -> Peak:
    return climb(route.model, route.weights, route.strength, route.sign, _wander(route, start))


def _wander(route: Route, start: Start) -> Array:
    """The position where the walk ends."""
    model, weights, strength, sign, steps = route
    slots = jnp.arange(len(start.position))
    for_rise, for_power = streams.uniform(start.stream, jnp.arange(2)).astype(float)
    rarest, commonest = _CHANCES_TO_RISE
    chance_to_rise = rarest * (commonest / rarest) ** for_rise
    extra_power = (_MOST_EXAGGERATION - 1) * for_power
    strongest = jnp.maximum(strength, _STRONGEST_EXAGGERATED)

    def step(number: Array, position: Array) -> Array:
        share_left = 1 - (number + 1) / steps
        exaggerated = jnp.minimum(strength ** (1 + share_left * extra_power), strongest)
        low, high = weight_range(model, weights, exaggerated)
        slopes, _ = slopes_and_scores(model, weights, sign, low + position * (high - low))
        draws = streams.uniform(streams.bits(start.stream, number), slots)
        falls = (slopes < 0) & (draws < _CHANCE_TO_FALL)
        rises = (slopes > 0) & (draws < chance_to_rise)
        held = start.held_low & (2 * number < steps)
        return jnp.select([falls | held, rises], [0.0, 1.0], position)

    return lax.fori_loop(0, steps, step, jnp.where(start.held_low, 0.0, start.position))
