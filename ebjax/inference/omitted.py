"""Omitted-variable bias in the weighted regression of the outcome on treatment and terms.

The formulas are Cinelli and Hazlett's (2020), as Wainstein and Hazlett (2025) carry them to weights.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ebjax.runtime.programs import Leaf, Program
from ebjax.solver.linalg import Gram
from ebjax.weights.layout import ByArm, ByGroup, Membership


class Regression(NamedTuple):
    terms: ByArm | ByGroup
    treatment: Leaf  # (N,)
    outcome: Leaf  # (N,)
    arms: Membership
    involved: Leaf  # (arms,), which are compared


class Moments(NamedTuple):
    """Weighted covariances within each group of `by=`, stacked."""

    terms: Gram
    cross: Array  # (2, k), of treatment and outcome with the terms
    own: Array  # (2, 2)


@Program
def moments(regression: Regression, shares: Leaf) -> Moments:
    """Each arm counts by its effective sample size."""
    arms = regression.arms
    sizes = regression.involved / arms.concentration(shares)

    def of_group(terms: ByArm, rows: tuple[Array, Array], _: None) -> Moments:
        mass, pair = rows
        mean, centred = terms.mean(mass), pair - (pair @ mass / jnp.sum(mass))[:, None]
        parts = [
            (block.gram(part, mean), jnp.stack([block.sums(pull) for pull in pulls]))
            for block, part, pulls in zip(
                terms.blocks, terms.split(mass), terms.split(centred * mass), strict=True
            )
        ]
        return Moments._make([*jax.tree.map(lambda *arms: sum(arms), *parts), (centred * mass) @ centred.T])

    rows = (
        shares * (sizes / jnp.sum(sizes))[arms.codes],
        jnp.stack([regression.treatment, regression.outcome]),
    )
    return regression.terms.each(of_group, rows)


@Program
def residual_variances(found: Moments, included: Leaf) -> Array:
    """Of treatment given the `included` terms, and of the outcome given them and treatment."""

    def left_over(group: Moments) -> Array:
        whitening = group.terms.factorised(included, 1e-6 * jnp.sqrt(group.terms.diagonal))
        explained = jax.vmap(whitening.whiten)(group.cross)
        return group.own - explained @ explained.T

    left = jnp.sum(jax.vmap(left_over)(found), axis=0)
    return jnp.stack([left[0, 0], jnp.maximum(left[1, 1] - left[0, 1] ** 2 / left[0, 0], 0.0)])
