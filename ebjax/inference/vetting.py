"""Taking over a user's statistic: it is captured, rows of weight 0 must not matter, and its gradient is tried."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ebjax.errors import DataError
from ebjax.inference import streams
from ebjax.runtime.capture import NOT_DIFFERENTIABLE, Capture
from ebjax.runtime.machine import Vector
from ebjax.runtime.names import is_ours
from ebjax.runtime.programs import Program
from ebjax.statistics.statistic import Measure, Statistic, parts_of
from ebjax.weights.weigher import Weights

# Of a change in the statistic, by its gradient. Kinks, as in a mean absolute deviation, miss a few hundredths.
# An interpolated median misses 0.2 to 1, and a 10% trimmed mean about 0.7.
MOST_MISSED = 0.1
_PATHS = 8
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(4)


@dataclass(frozen=True)
class _AsArray:
    """A user's function, with a dict's numbers in its own order. JAX would sort them by name."""

    function: Callable[..., Any]

    def __call__(self, *rows: Array) -> Array:
        found = self.function(*rows)
        return jnp.array(list(found.values()) if isinstance(found, Mapping) else found, float)


def vetted(statistic: Statistic, measure: Measure, shares: Vector, sizes: Collection[int] = ()) -> Measure:
    """The measure with its function captured, and marked as not `smooth` if it needs the bootstrap.

    All arrays are on the host. `sizes` are numbers of rows on which it will run, beside the measure's own.
    """
    if is_ours(statistic.function):
        return measure
    measure = _captured(statistic, measure, sizes)
    _refuse_reading_weightless_rows(statistic, measure, shares)
    if measure.by_arm and measure.arms.edges is None:  # only then may an arm be left without weight
        measure = replace(measure, totals=_are_totals(measure, shares))
    if statistic.smooth is False:
        return replace(measure, smooth=False)
    try:
        missed = _missed_by_gradient(measure, Weights(shares, shares))
    except NOT_DIFFERENTIABLE as error:
        if statistic.smooth:
            raise DataError(
                f"JAX cannot differentiate the statistic {statistic.name}: {str(error).splitlines()[0]} "
                "Leave out smooth=True, and its standard error comes from a bootstrap."
            ) from error
        return replace(measure, smooth=False)
    if statistic.smooth and ((missed == 1) | np.isnan(np.asarray(missed))).any():
        raise DataError(
            f"The gradient of the statistic {statistic.name} is zero or undefined, so it gives no standard error. "
            "Leave out smooth=True, and that comes from a bootstrap."
        )
    return replace(measure, smooth=bool(statistic.smooth or (missed < MOST_MISSED).all()))


def _captured(statistic: Statistic, measure: Measure, sizes: Collection[int] = ()) -> Measure:
    def rows(size: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        numbers = jax.ShapeDtypeStruct((size,), np.float64)
        arm = jax.ShapeDtypeStruct((size,), measure.arms.codes.dtype)
        return numbers, arm, *[numbers] * len(measure.columns)

    own = measure.arms.sizes if measure.by_arm else [len(measure.arms.codes)]
    examples = [rows(size) for size in sorted({*own, *sizes})]
    return replace(measure, function=Capture(_AsArray(statistic.function), examples, with_derivatives=True))


def _are_totals(measure: Measure, shares: Vector) -> bool:
    once, twice = (parts_of(measure, Weights(times * shares, shares)) for times in (1, 2))
    return bool(once.any() and np.allclose(twice, 2 * once, rtol=1e-9, atol=0))


def _refuse_reading_weightless_rows(statistic: Statistic, measure: Measure, shares: Vector) -> None:
    rng = np.random.default_rng(0)
    # Uneven weights keep a quantile off the exact ties that round-off would tip either way.
    shares = shares * rng.uniform(0.9, 1.1, len(shares))
    shares[::7] = 0
    for column in measure.columns:
        shares[[np.argmin(column), np.argmax(column)]] = 0

    def parts(measure: Measure, shares: Vector) -> Array:
        return parts_of(measure, Weights(shares, shares))

    with_them = parts(measure, shares)
    without = parts(_captured(statistic, measure.of_rows(shares > 0)), shares[shares > 0])
    if np.allclose(with_them, without, rtol=1e-7, atol=0, equal_nan=True):
        return
    # Where terms cancel, round-off is large beside the result. Shaking the weights shows its size, in any units.
    shaken = [parts(measure, shares * (1 + 1e-12 * rng.standard_normal(len(shares)))) for _ in range(4)]
    round_off = 1000 * np.ptp([with_them, *shaken], axis=0)
    if not np.allclose(with_them, without, rtol=1e-7, atol=np.nan_to_num(round_off), equal_nan=True):
        raise DataError(
            f"The statistic {statistic.name} reacts to rows of weight 0: it gives {np.squeeze(with_them).round(6)} "
            f"with some, and {np.squeeze(without).round(6)} without them. Such rows stand for padding and for rows "
            "that a bootstrap leaves out. Take every count, mean and extreme under the weights, and avoid 0 / 0."
        )


@Program
def _missed_by_gradient(measure: Measure, weights: Weights) -> Array:
    def parts(factors: Array) -> Array:
        return measure.parts(weights._replace(shares=weights.shares * factors))

    return missed_by_gradient(parts, len(weights.shares))


def missed_by_gradient(function: Callable[[Array], Array], rows: int) -> Array:
    """The share of a function's changes that its gradient fails to add up to, by figure; 1 if that is zero.

    `function` takes a factor on each row's weight. The factors move along random paths, about as far as
    sampling moves them. However curved a smooth function is, its change is the integral of its slope. A
    median's slope is zero or noise, and a trimmed mean's misses the jumps as rows cross its cut points.
    """

    def along(path: Array) -> tuple[Array, Array]:
        coins = streams.uniform(streams.bits(jnp.uint64(0), path), jnp.arange(rows))
        move = jnp.round(coins).astype(float) - 0.5
        first, last = lax.map(lambda end: function(1 + end * move), jnp.array([-1.0, 1.0]))
        slopes = lax.map(lambda node: jax.jacrev(function)(1 + node * move) @ move, jnp.asarray(_NODES))
        return last - first, jnp.tensordot(_NODE_WEIGHTS, slopes, 1)

    changes, integrals = lax.map(along, jnp.arange(_PATHS))
    missed = jnp.linalg.norm(changes - integrals, axis=0) / jnp.linalg.norm(changes, axis=0)
    return jnp.where(jnp.all(integrals == 0, axis=0), 1.0, missed)
