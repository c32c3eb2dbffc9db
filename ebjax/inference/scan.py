"""A close look along one path through the weights, for the poles and peaks that a climb's long steps pass over.

The path runs from the corner that lowers the figure fastest, through the weights as fitted, to the one that raises it.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ebjax.inference.bounds import Confounding, position_of, slopes_and_scores, weight_range
from ebjax.runtime.programs import Leaf, Program
from ebjax.weights.weigher import Weights

_POINTS = 128  # an even number, so that none is at the bend in the middle
_MOST_TURNS = 8  # the highest are returned


@Program
def turning_points(model: Confounding, weights: Weights, strength: Leaf, sign: Leaf) -> tuple[Array, Array]:
    """Positions (_MOST_TURNS, N) on either side of where the figure turns or jumps, and which of them are real."""
    slopes_as_fitted, _ = slopes_and_scores(model, weights, sign, weights.shares)

    def shares_at(point: Array) -> Array:
        """From -1 to 1, evenly in the log of the strength."""
        low, high = weight_range(model, weights, strength ** jnp.abs(point))
        return jnp.where(point * slopes_as_fitted > 0, high, low)

    def score_and_slope(point: Array) -> tuple[Array, Array]:
        shares, heading = jax.jvp(shares_at, (point,), (jnp.ones_like(point),))
        slopes, scores = slopes_and_scores(model, weights, sign, shares)
        return jnp.sum(scores), slopes @ heading

    points = jnp.linspace(-1.0, 1.0, _POINTS)
    scores, slopes = lax.map(score_and_slope, points)
    # Between neighbours, a figure that runs one way has a change and two slopes that agree in sign.
    change = jnp.sign(jnp.diff(scores))
    turns = (jnp.sign(slopes[:-1]) != change) | (jnp.sign(slopes[1:]) != change)
    beside_a_turn = jnp.isfinite(scores) & (jnp.pad(turns, (0, 1)) | jnp.pad(turns, (1, 0)))
    _, chosen = lax.top_k(jnp.where(beside_a_turn, scores, -jnp.inf), _MOST_TURNS)

    low, high = weight_range(model, weights, strength)
    positions = position_of(jax.vmap(shares_at)(points[chosen]), low, high)
    return positions, beside_a_turn[chosen]
