"""How the rows were sampled: which sets the variance of a sum of influences, and how a bootstrap draws."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ebjax.inference import streams
from ebjax.weights.layout import Membership

KINDS = ("bayesian", "multinomial")
ALONE = 1 - 1e-6  # a leverage or share above this is one row or cluster carrying something by itself


class Spread(NamedTuple):
    """Influences as terms (..., units) whose cross-products sum to a covariance."""

    corrected: Array
    asymptotic: Array  # as R and Stata report it
    plain: Array  # what a bootstrap estimates
    concentration: Array  # (arms,), one over each arm's effective number of units
    freedom: Array  # (contrasts,), of a t interval


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampling:
    units: Array  # (N,), the number of each row's sampling unit: the row itself, or its cluster
    count: Array  # (), of units
    arms: Membership
    clusters: int = field(default=0, metadata={"static": True})  # room for this many; 0 if the units are rows

    def spread(
        self, influence: Array, corrected: Array, shares: Array, present: Array, involved: Array
    ) -> Spread:
        """From influences (..., N) without and with leverage. `involved` (contrasts, arms) marks who is compared."""
        if not self.clusters:
            concentration = self.arms.concentration(shares)
            return Spread(corrected, influence, influence, concentration, jnp.full(len(involved), jnp.inf))

        def by_cell(values: Array) -> Array:
            sums = jax.ops.segment_sum(
                values.T, self.units * self.arms.count + self.arms.codes, self.clusters * self.arms.count
            )
            return sums.reshape(self.clusters, self.arms.count, *sums.shape[1:]).T

        held = by_cell(shares)
        held /= jnp.sum(held, axis=1, keepdims=True)
        concentration, plain = jnp.sum(held**2, axis=1), jnp.sum(by_cell(influence), axis=-2)
        count = jnp.sum(jnp.any(by_cell(1.0 * present) > 0, axis=0))
        # Satterthwaite's degrees of freedom. Arms that share their clusters do not each bring their own.
        separate = (involved @ concentration) ** 2 / (involved @ (concentration**2 / (1 / concentration - 1)))
        pooled = involved @ held / jnp.sum(involved, axis=1, keepdims=True)
        freedom = jnp.minimum(separate, 1 / jnp.sum(pooled**2, axis=1) - 1)
        corrected = jnp.sum(by_cell(corrected) / jnp.sqrt(1 - held), axis=-2)
        return Spread(corrected, plain * jnp.sqrt(count / (count - 1)), plain, concentration, freedom)

    def draw(self, kind: str, seed: Array, replicate: Array) -> Array:
        """Row weights: a function of the seed, the replicate and each row's unit, and of nothing else."""
        stream = streams.bits(streams.bits(seed, jnp.array(0)), replicate)
        if kind == "bayesian":
            return streams.exponential(stream, self.units).astype(float)
        draws = jnp.arange(len(self.units))
        picks = ((streams.bits(stream, draws) >> np.uint64(11)) * 2.0**-53 * self.count).astype(int)
        return jnp.zeros(len(draws)).at[picks].add(draws < self.count)[self.units]
