"""How the rows were sampled: which sets the variance of a sum of influences, and how a bootstrap draws."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ebjax.inference import streams
from ebjax.runtime.programs import Leaf
from ebjax.solver.terms import Terms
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


class Strata(NamedTuple):
    """Units are numbered stratum by stratum."""

    codes: Leaf  # (N,)
    sizes: Leaf  # each one's number of units; 2 for padding


class TargetRows(NamedTuple):
    """An independent sample, whose means are the targets."""

    terms: Terms
    shares: Leaf

    def influence(self, slopes: Array) -> Array:
        """Of each row, on a figure with these slopes in the targets."""
        scores = self.terms.scores(slopes)
        return self.shares * (scores - self.shares @ scores)

    def shift(self, seed: Array, replicate: Array) -> Array:
        """Of the targets, in a Bayesian bootstrap of the rows."""
        stream = streams.bits(streams.bits(seed, jnp.array(1)), replicate)
        drawn = self.shares * streams.exponential(stream, jnp.arange(len(self.shares)))
        return self.terms.sums(drawn / jnp.sum(drawn) - self.shares)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampling:
    units: Leaf  # (N,), the number of each row's sampling unit: the row itself, or its cluster
    count: Leaf  # (), of units
    arms: Membership
    clusters: int = field(default=0, metadata={"static": True})  # room for this many; 0 if the units are rows
    strata: Strata | None = None
    target: TargetRows | None = None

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
        totals = jnp.sum(held, axis=1)
        # A subgroup may lack an arm, which must not touch the figures that do not involve it.
        held /= jnp.where(totals == 0, 1.0, totals)[:, None]
        concentration = jnp.sum(held**2, axis=1)
        plain = jnp.sum(by_cell(influence), axis=-2)
        used = jnp.any(by_cell(1.0 * present) > 0, axis=0)
        # Satterthwaite's degrees of freedom. Arms that share their clusters do not each bring their own.
        separate = (involved @ concentration) ** 2 / (
            involved @ (concentration**2 / jnp.maximum(1 / concentration - 1, 1e-9))
        )
        pooled = involved @ held / jnp.sum(involved, axis=1, keepdims=True)
        freedom = jnp.minimum(separate, 1 / jnp.sum(pooled**2, axis=1) - 1)
        concentration = jnp.where(totals == 0, jnp.nan, concentration)
        corrected = jnp.sum(
            by_cell(corrected) * jnp.where(held < ALONE, 1 / jnp.sqrt(1 - held), 1.0), axis=-2
        )
        if self.strata is None:
            return Spread(
                corrected, plain * jnp.sqrt(used.sum() / (used.sum() - 1)), plain, concentration, freedom
            )

        sizes, own = self.strata.sizes, self._strata_of_units()

        def by_stratum(terms: Array) -> Array:
            return jax.ops.segment_sum(terms.T, own, len(sizes)).T

        # This is the stratum's mean, unless a subgroup lacks some of its units. Those count as zeros.
        seen = by_stratum(1.0 * used)
        pull = (1 - jnp.sqrt(1 - seen / sizes)) / jnp.maximum(seen, 1)
        corrected, plain = (
            used * (terms - (pull * by_stratum(terms))[..., own]) * jnp.sqrt(sizes / (sizes - 1))[own]
            for terms in (corrected, plain)
        )
        parts = by_stratum(pooled**2)
        freedom = jnp.minimum(freedom, jnp.sum(parts, axis=1) ** 2 / jnp.sum(parts**2 / (sizes - 1), axis=1))
        return Spread(corrected, plain, plain, concentration, freedom)

    def draw(self, kind: str, seed: Array, replicate: Array) -> Array:
        """Row weights: a function of the seed, the replicate and each row's unit, and of nothing else."""
        stream = streams.bits(streams.bits(seed, jnp.array(0)), replicate)
        if self.strata is not None:
            return self._draw_in_strata(self.strata.sizes, kind, stream)[self.units]
        if kind == "bayesian":
            return streams.exponential(stream, self.units).astype(float)
        draws = jnp.arange(len(self.units))
        return jnp.zeros(len(draws)).at[_picks(stream, draws, self.count)].add(draws < self.count)[self.units]

    def _draw_in_strata(self, sizes: Array, kind: str, stream: Array) -> Array:
        """Weights of variance 1 that average 1 in each stratum, so that even a stratum of two has no bias."""
        units, own = jnp.arange(self.clusters), self._strata_of_units()
        size, first, real = sizes[own], (jnp.cumsum(sizes) - sizes).astype(int)[own], units < self.count
        if kind == "multinomial":  # Rao and Wu's: one draw fewer than there are units
            return (
                jnp.zeros(len(units))
                .at[first + _picks(stream, units, size)]
                .add(real * (units > first) * size / (size - 1))
            )
        # Dirichlet weights vary too little, so a part of each stratum's weight goes to one unit.
        draws, variance = real * streams.exponential(stream, units).astype(float), (size - 1) / (size + 1)
        part = (variance + jnp.sqrt(variance**2 + (variance + size - 1) * (1 - variance))) / (
            variance + size - 1
        )
        chosen = units == first + _picks(streams.bits(stream, jnp.array(2**40)), own, size)
        return size * (
            jnp.maximum(1 - part, 1e-3) * draws / jax.ops.segment_sum(draws, own, len(sizes))[own]
            + jnp.minimum(part, 1 - 1e-3) * chosen
        )

    def _strata_of_units(self) -> Array:
        assert self.strata is not None
        return jnp.zeros(self.clusters, int).at[self.units].set(self.strata.codes)


def _picks(stream: Array, draws: Array, choices: Array) -> Array:
    return ((streams.bits(stream, draws) >> np.uint64(11)) * 2.0**-53 * choices).astype(int)
