"""Regression adjustment, as a change of weights.

An arm's weighted regression of any outcome on some terms, evaluated at their targets, is a mean under
weights that are tilted linearly until they meet those targets.
"""

import itertools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from ebjax.runtime.programs import Leaf, constant
from ebjax.solver.implicit import minimiser
from ebjax.solver.terms import Terms
from ebjax.weights.layout import ByArm, ByGroup
from ebjax.weights.weigher import Weigher, Weights, normalised


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Adjustment:
    weigher: Weigher = field(metadata={"static": True})  # which says what the targets are
    terms: ByArm | ByGroup
    considered: Leaf  # (k,)
    # A guard leaves the target population's own arm alone, and adjusts for what terms it can.
    guard: bool = field(default=False, metadata={"static": True})
    shift: Leaf | None = None  # (k,), added to the targets of each arm that is reweighted

    def __call__(self, weights: Weights) -> Array:
        """The tilted shares; NaN for an arm that does not vary in a direction in which it misses the targets."""

        def tilted(terms: ByArm, weights: Weights, _: None) -> Array:
            arms = [
                jnp.where(self.guard | ~jnp.any(missed), shares, jnp.nan)
                for shares, missed in self._arms(terms, weights)
            ]
            return jnp.concatenate(arms) * jnp.sum(weights.population)

        return self.terms.rowwise(tilted, weights) / jnp.sum(weights.population)

    def unreached(self, weights: Weights) -> Array:
        """(k,): the terms that miss their targets even so."""
        by_group = self.terms.each(
            lambda terms, rows, _: jnp.stack([one[1] for one in self._arms(terms, rows)]), weights
        )
        return jnp.any(by_group, axis=(0, 1))

    def hat_values(self, weights: Weights) -> Array:
        def of_arm(arm: int, block: Terms, shares: Array) -> Array:
            if self._skips(arm):
                return shares
            return shares * (1 + block.distances(block.basis(shares, self.considered), block.sums(shares)))

        def of_group(terms: ByArm, shares: Array, _: None) -> Array:
            return jnp.concatenate(
                list(map(of_arm, itertools.count(), terms.blocks, map(normalised, terms.split(shares))))
            )

        return self.terms.rowwise(of_group, weights.shares)

    def _skips(self, arm: int) -> bool:
        return self.guard and not self.weigher.reweights(arm)

    def _shift_of(self, arm: int) -> Array | float:
        return self.shift if self.shift is not None and self.weigher.reweights(arm) else 0.0

    def _arms(self, terms: ByArm, weights: Weights) -> list[tuple[Array, Array]]:
        targets = self.weigher.targets(terms, weights.population)
        return [
            (shares, jnp.zeros_like(self.considered))
            if self._skips(arm)
            else _tilt(block, shares, targets + self._shift_of(arm), self.considered)
            for arm, (block, shares) in enumerate(
                zip(terms.blocks, map(normalised, terms.split(weights.shares)), strict=True)
            )
        ]


def _tilt(terms: Terms, shares: Array, targets: Array, considered: Array) -> tuple[Array, Array]:
    """The tilted shares, and which terms still miss their targets."""
    basis, gaps = terms.basis(shares, considered), targets - terms.sums(shares)
    inputs = terms, shares, gaps
    slopes = minimiser(_distance, inputs, constant(basis.solve(gaps)), basis)
    size = jnp.sqrt(basis.inherited(gaps**2 + jnp.abs(basis.variances)))
    missed = considered & ~basis.kept & (jnp.abs(basis.residuals(gaps)) > 1e-5 * size + 1e-12)
    return shares * (1 + _centred(slopes, terms, shares)), missed


def _centred(slopes: Array, terms: Terms, shares: Array) -> Array:
    scores = terms.scores(slopes)
    return scores - shares @ scores


def _distance(slopes: Array, inputs: tuple[Terms, Array, Array]) -> Array:
    terms, shares, gaps = inputs
    return shares @ _centred(slopes, terms, shares) ** 2 / 2 - slopes @ gaps
