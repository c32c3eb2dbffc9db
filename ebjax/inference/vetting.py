"""Checks of a user's statistic: that rows of weight 0 do not matter, and that its gradient is of use."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ebjax.errors import DataError
from ebjax.inference import streams
from ebjax.runtime.programs import Program, is_ours
from ebjax.statistics.statistic import Measure, parts_of
from ebjax.weights.layout import Membership
from ebjax.weights.weigher import Weights

_MOST_MISSED = 0.15  # of a change in the statistic, by its gradient


def vetted(measure: Measure, weights: Weights, name: str) -> Measure:
    """The measure, marked as not `smooth` if it needs the bootstrap. All arrays are on the host."""
    if is_ours(measure.code.function):
        return measure
    _refuse_reading_weightless_rows(measure, weights, name)
    try:
        return replace(measure, smooth=bool(_gradient_misses(measure, weights) < _MOST_MISSED))
    except (TypeError, ValueError, NotImplementedError):  # JAX cannot differentiate it
        return replace(measure, smooth=False)


def _refuse_reading_weightless_rows(measure: Measure, weights: Weights, name: str) -> None:
    # Uneven weights keep a quantile off the exact ties that round-off would tip either way.
    shares = weights.shares * np.random.default_rng(0).uniform(0.9, 1.1, len(weights.shares))
    shares[::7] = 0
    for column in measure.columns:
        shares[[np.argmin(column), np.argmax(column)]] = 0
    arm, columns, fewer = jax.tree.map(
        lambda vector: vector[shares > 0], (measure.arms.codes, measure.columns, shares)
    )
    with_them = parts_of(measure, Weights(shares, shares))
    without = parts_of(
        replace(measure, arms=Membership(arm, measure.arms.count), columns=columns), Weights(fewer, fewer)
    )
    size = max((np.abs(column).max() for column in measure.columns), default=1.0)
    if not np.allclose(with_them, without, 1e-7, 1e-10 * size, equal_nan=True):
        raise DataError(
            f"The statistic {name} reacts to rows of weight 0: it gives {np.squeeze(with_them).round(6)} with some, "
            f"and {np.squeeze(without).round(6)} without them. Such rows stand for padding and for rows that a "
            "bootstrap leaves out. Take every count, mean and extreme under the weights, and avoid 0 / 0."
        )


@Program
def _gradient_misses(measure: Measure, weights: Weights) -> Array:
    """How badly the gradient predicts changes in the weights of the size that sampling makes; 0 is exactly.

    A median's gradient is zero, or as noisy as the gap between two neighbouring values.
    """

    def moved(factors: Array) -> Array:
        return measure.parts(weights._replace(shares=weights.shares * factors))

    ones = jnp.ones_like(weights.shares)
    names = streams.bits(jnp.uint64(0), jnp.arange(12))[:, None]
    moves = jnp.round(streams.uniform(names, jnp.arange(len(ones)))).astype(float) - 0.5
    changes = jax.lax.map(lambda move: (moved(1 + move) - moved(1 - move)) / 2, moves)
    misses = changes - jnp.einsum("amn,rn->ram", jax.jacrev(moved)(ones), moves)
    scale = jnp.linalg.norm(changes, axis=0)
    return jnp.max(jnp.where(scale > 0, jnp.linalg.norm(misses, axis=0) / scale, jnp.inf))
