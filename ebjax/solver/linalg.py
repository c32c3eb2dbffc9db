"""Covariances of terms, and their rank-revealing factorisation."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

EPSILON = float(np.finfo(np.float64).eps)
EPSILON_32 = float(np.finfo(np.float32).eps)
# A variance below this share of its ingredients' is lost in the round-off of a Gram matrix.
GRAM_RESOLUTION = 2e-14
_PIVOT_BLOCK = 64


class Whitening(NamedTuple):
    """Gram-Schmidt on terms, in order, skipping those that earlier ones explain."""

    mixes: Array  # (k, k): row j is term j less its regression on the earlier kept terms
    variances: Array  # (k,), of those residuals
    scale: Array  # (k,): one over a residual's SD, or 0 for a redundant term

    @property
    def kept(self) -> Array:
        return self.scale > 0

    @property
    def matrix(self) -> Array:
        """W, such that W'W inverts the covariance of the kept terms."""
        return self.scale[:, None] * self.mixes

    def residuals(self, vector: Array) -> Array:
        return self.mixes @ vector

    def inherited(self, variances: Array) -> Array:
        """The variance of each residual's error, from independent errors in the terms."""
        return self.mixes**2 @ variances

    def whiten(self, vector: Array) -> Array:
        return self.scale * (self.mixes @ vector)

    def colour(self, whitened: Array) -> Array:
        return (self.scale * whitened) @ self.mixes

    def solve(self, vector: Array) -> Array:
        return self.colour(self.whiten(vector))

    def updated(self, step: Array, change: Array, predicted: Array) -> Whitening:
        """BFGS in product form, given the `change` in the gradient and what the old Hessian `predicted`."""
        observed, expected = step @ change, step @ predicted
        mismatch = (change - jnp.sqrt(observed / expected) * predicted) / observed
        mismatch = jnp.where((observed > 0) & (expected > 0), mismatch, 0.0)
        return self._replace(mixes=self.mixes - jnp.outer(self.mixes @ mismatch, step))


class Gram(NamedTuple):
    """A weighted covariance of terms, or any other positive semi-definite matrix."""

    matrix: Array

    @property
    def diagonal(self) -> Array:
        return jnp.diag(self.matrix)

    def times(self, vector: Array) -> Array:
        return self.matrix @ vector

    def with_ridge(self, ridge: Array) -> Gram:
        return Gram(self.matrix + jnp.diag(ridge))

    def factorised(self, among: Array | None = None, noise: Array | None = None) -> Whitening:
        """Drops terms outside the mask `among`, and each whose residual is within the `noise` it inherits.

        The noise is an SD by term; by default, the round-off in the matrix.
        """
        gram, k = self.matrix, len(self.matrix)
        noise = jnp.sqrt(GRAM_RESOLUTION * self.diagonal) if noise is None else noise
        if among is not None:
            gram = jnp.where(among[:, None] & among[None, :], gram, 0.0)
        ceiling = noise**2 + 1e-7 * jnp.abs(self.diagonal)
        if k == 0:
            return Whitening(gram, noise, noise)
        if k <= _PIVOT_BLOCK:
            return _eliminate(gram, lambda mix: jnp.sum((mix * noise) ** 2), ceiling)
        return _eliminate_blocks(gram, noise, ceiling)


def _eliminate(gram: Array, noise_of: Callable[[Array], Array], ceiling: Array) -> Whitening:
    """One pivot at a time. `noise_of` gives the variance of the noise in a combination of terms.

    A residual variance above its `ceiling` is kept, however much noise it inherits.
    """
    size = len(gram)
    position = jnp.arange(size)

    def pivot(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        table, precision = state
        entry = partial(lax.dynamic_index_in_dim, index=j, keepdims=False)
        row = entry(table)
        real = entry(row) > jnp.minimum(noise_of(row[size:]), entry(ceiling))
        inverse = jnp.where(real, 1 / entry(row), 0.0)
        slopes = jnp.where(position > j, row[:size] * inverse, 0.0)
        return table - slopes[:, None] * row, jnp.where(position == j, inverse, precision)

    table, precision = lax.fori_loop(0, size, pivot, (jnp.hstack([gram, jnp.eye(size)]), jnp.zeros(size)))
    return Whitening(table[:, size:], jnp.diag(table[:, :size]), jnp.sqrt(precision))


def _eliminate_blocks(gram: Array, noise: Array, ceiling: Array) -> Whitening:
    """A block of pivots at a time, so that matrix products do the work of a wide problem."""
    k = len(gram)
    size = k + -k % _PIVOT_BLOCK
    noises, ceilings = jnp.pad(noise, (0, size - k)), jnp.pad(ceiling, (0, size - k))

    def eliminate(state: tuple[Array, Array], first: Array) -> tuple[tuple[Array, Array], Whitening]:
        schur, combinations = state
        rows, mixes, limits = (lax.dynamic_slice_in_dim(x, first, _PIVOT_BLOCK) for x in (*state, ceilings))
        corner = lax.dynamic_slice_in_dim(rows, first, _PIVOT_BLOCK, axis=1)
        inherited = (mixes * noises) @ (mixes * noises).T
        found = _eliminate(corner, lambda mix: mix @ inherited @ mix, limits)
        mixes, rows = found.mixes @ mixes, found.matrix @ rows
        rest = schur - rows.T @ rows, combinations - (rows.T * found.scale) @ mixes
        return rest, found._replace(mixes=mixes)

    start = jnp.pad(gram, (0, size - k)), jnp.eye(size)
    _, blocks = lax.scan(eliminate, start, jnp.arange(0, size, _PIVOT_BLOCK))
    mixes, variances, scale = blocks
    return Whitening(mixes.reshape(size, size)[:k, :k], variances.ravel()[:k], scale.ravel()[:k])
