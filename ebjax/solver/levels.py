"""Categoricals as codes, whose cost does not grow with their levels.

Scores are a gather, and sums a segment sum. The largest categorical's block of the Hessian is diagonal,
so it is eliminated first, and only its Schur complement is factorised.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ebjax.runtime.programs import Leaf
from ebjax.solver.linalg import Gram, Whitening
from ebjax.solver.terms import Terms

# A segment sum adds its rows in turn, and so loses more digits than a matrix product.
_RESOLUTION = 1e-11


class LevelWhitening(NamedTuple):
    """`Whitening` for vectors that end in the L levels. Levels that are not kept count as one pool."""

    rest: Whitening  # of what the levels leave of the other terms
    means: Array  # (L, r), of the other terms in each kept level
    precisions: Array  # (L,), one over a kept level's mass, or 0
    pulls: Array  # (L,), what the pool loses as each level gains
    pool_mean: Array  # (r,)
    pool_precision: Array
    offset: Array  # one over the total mass, for a covariance

    @property
    def kept(self) -> Array:
        return jnp.append(self.rest.kept, self.precisions > 0)

    @property
    def variances(self) -> Array:
        return jnp.append(self.rest.variances, jnp.where(self.precisions > 0, 1 / self.precisions, 0.0))

    def _within(self, vector: Array) -> tuple[Array, Array, Array]:
        others, levels = jnp.split(vector, [len(self.pool_mean)])
        pool = -self.pulls @ levels
        return others - levels @ self.means - pool * self.pool_mean, levels, pool

    def residuals(self, vector: Array) -> Array:
        others, levels, _ = self._within(vector)
        return jnp.append(self.rest.residuals(others), levels)

    def inherited(self, variances: Array) -> Array:
        others, levels = jnp.split(variances, [len(self.pool_mean)])
        return jnp.append(self.rest.inherited(others + levels @ self.means**2), levels)

    def whiten(self, vector: Array) -> Array:
        others, levels, pool = self._within(vector)
        return jnp.hstack(
            [
                self.rest.whiten(others),
                levels * jnp.sqrt(self.precisions),
                pool * jnp.sqrt(self.pool_precision),
            ]
        )

    def colour(self, whitened: Array) -> Array:
        return jax.linear_transpose(self.whiten, jnp.zeros(len(whitened) - 1))(whitened)[0]

    def solve(self, vector: Array) -> Array:
        return self.colour(self.whiten(vector))

    def updated(self, step: Array, change: Array, predicted: Array) -> LevelWhitening:
        """A BFGS update would fill in the diagonal block."""
        return self


class LevelGram(NamedTuple):
    """`Gram` for vectors that end in the L levels. Like it, it is linear in the rows' weights."""

    rest: Array  # (r, r)
    cross: Array  # (L, r)
    masses: Array  # (L,)
    total: Array | None  # of the masses, for a covariance; None for moments about zero
    ridge: Array  # (L,)

    @property
    def _offset(self) -> Array:
        return jnp.zeros(()) if self.total is None else 1 / self.total

    @property
    def diagonal(self) -> Array:
        own = self.masses * jnp.maximum(1 - self.masses * self._offset, 0.0) + self.ridge
        return jnp.append(jnp.maximum(jnp.diag(self.rest), 0.0), own)

    def times(self, vector: Array) -> Array:
        others, levels = jnp.split(vector, [len(self.rest)])
        own = self.masses * (levels - self.masses @ levels * self._offset) + self.ridge * levels
        return jnp.append(self.rest @ others + levels @ self.cross, own + self.cross @ others)

    def with_ridge(self, ridge: Array) -> LevelGram:
        others, levels = jnp.split(ridge, [len(self.rest)])
        return self._replace(rest=self.rest + jnp.diag(others), ridge=self.ridge + levels)

    def factorised(self, among: Array | None = None, noise: Array | None = None) -> LevelWhitening:
        r, pivots = len(self.rest), self.masses + self.ridge
        among = jnp.ones(r + len(pivots), bool) if among is None else among
        noise = jnp.zeros(len(among)) if noise is None else noise
        kept = among[r:] & (pivots > noise[r:] ** 2 + 1e-200)
        precisions = jnp.where(kept, 1 / pivots, 0.0)
        pulls = self.masses * precisions * (self.total is not None)
        pool = jnp.sum(jnp.where(kept, pulls * self.ridge, self.masses)) * (self.total is not None)
        pool_precision = jnp.where(pool > 1e-15 * jnp.sum(self.masses), 1 / pool, 0.0)
        means, pool_sum = self.cross * precisions[:, None], -pulls @ self.cross
        left = self.rest - self.cross.T @ means - pool_precision * jnp.outer(pool_sum, pool_sum)
        # A ridge already makes every pivot positive.
        blur = jnp.where(jnp.any(self.ridge > 0), 0.0, _RESOLUTION) * jnp.abs(jnp.diag(self.rest))
        left += jnp.diag(_RESOLUTION * jnp.abs(jnp.diag(self.rest)) - blur)
        rest = Gram(left).factorised(among[:r], jnp.sqrt(noise[:r] ** 2 + blur))
        return LevelWhitening(
            rest, means, precisions, pulls, pool_sum * pool_precision, pool_precision, self._offset
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CodedTerms(Terms):
    """The dense terms, and then every level of each categorical, the largest last."""

    codes: tuple[Leaf, ...]  # (n,) for each categorical; or, where they cross in few cells, just the cell's
    sizes: tuple[int, ...] = field(metadata={"static": True})
    quasi_newton: ClassVar[bool] = False

    def scores(self, multipliers: Array) -> Array:
        dense, *tables = self._parts(multipliers)
        by_cell = functools.reduce(jnp.add, map(_look_up, tables, self._cells(), strict=True))
        return dense @ self.dense + self._spread(by_cell)

    def sums(self, weights: Array) -> Array:
        return jnp.concatenate([self.dense @ weights, *self._level_sums(self._pooled(weights))])

    def gram(self, weights: Array, centre: Array | None) -> LevelGram:  # type: ignore[override]
        k, pooled, cells, sizes = self.width, self._pooled(weights), self._cells(), self.sizes
        masses = self._level_sums(pooled)
        middle, *shares, _ = self._parts(jnp.zeros(k + sum(sizes)) if centre is None else centre)

        def with_levels(term: tuple[Array, Array]) -> list[Array]:
            return self._level_sums(self._pooled((term[0] - term[1]) * weights))

        def counts(first: int, second: int) -> Array:
            pairs = cells[first] * sizes[second] + cells[second]
            return _add_up(pooled, pairs, sizes[first] * sizes[second]).reshape(sizes[first], -1)

        # Each level's sums of the other terms, which are then taken about the centre.
        tables = {pair: counts(*pair) for pair in itertools.combinations(range(len(sizes)), 2)}
        tables |= {pair[::-1]: table.T for pair, table in tables.items()}
        tables |= {(one, one): jnp.diag(mass) for one, mass in enumerate(masses[:-1])}
        numeric = jax.lax.map(with_levels, (self.dense, middle))
        *smaller, cross = (
            jnp.hstack(
                [
                    numeric[one].T,
                    *(tables[one, other] - jnp.outer(mass, share) for other, share in enumerate(shares)),
                ]
            )
            for one, mass in enumerate(masses)
        )
        totals = jnp.sum(cross, axis=0)
        below = jnp.vstack(
            [
                cross[:0],
                *(sums - jnp.outer(share, totals) for sums, share in zip(smaller, shares, strict=True)),
            ]
        )
        above = jnp.hstack([Terms(self.dense).gram(weights, middle).matrix, below[:, :k].T])
        total = None if centre is None else jnp.sum(masses[-1])
        return LevelGram(jnp.vstack([above, below]), cross, masses[-1], total, jnp.zeros(sizes[-1]))

    def distances(self, whitening: LevelWhitening, centre: Array | None) -> Array:  # type: ignore[override]
        """The quadratic form is multiplied out, so that a row costs look-ups and not a vector of levels."""
        k, r, kept = self.width, len(whitening.pool_mean), whitening.precisions > 0
        middle, inverse = (
            jnp.zeros(r) if centre is None else centre[:r],
            whitening.rest.matrix.T @ whitening.rest.matrix,
        )
        means = jnp.where(kept[:, None], whitening.means, whitening.pool_mean) + middle.at[:k].set(0.0)
        pulled = means @ inverse
        own = (
            jnp.where(kept, whitening.precisions, whitening.pool_precision)
            - whitening.offset
            + jnp.sum(pulled * means, axis=1)
        )

        def of_cells(cells: Sequence[Array]) -> tuple[Array, Array]:
            """What multiplies the dense terms, and what does not."""
            last, places = (
                cells[-1],
                [first + codes for first, codes in zip(self._edges(), cells[:-1], strict=False)],
            )
            slopes = sum(inverse[:k, place] for place in places) - pulled[last, :k].T
            pairs = sum(inverse[one, other] for one in places for other in places)
            return slopes, own[last] + pairs - 2 * sum(pulled[last, place] for place in places)

        by_cell = of_cells(self._cells()) if self._merged else None

        def of_rows(rows: CodedTerms) -> Array:
            slopes, fixed = (
                of_cells(rows.codes) if by_cell is None else (part[..., rows.codes[0]] for part in by_cell)
            )
            gaps = rows.dense - middle[:k, None]
            return fixed + jnp.sum(gaps * (inverse[:k, :k] @ gaps + 2 * slopes), axis=0)

        return self._by_block(of_rows)

    def largest(self, function: Callable[..., Array], *vectors: Array) -> Array:
        dense, *by_categorical = zip(*map(self._parts, vectors), strict=True)
        found = []
        for entries, codes in zip(by_categorical, self._cells(), strict=True):
            # A row is 1 in its own level and 0 in the others, of which only the two largest can matter.
            ones, zeros = function(1.0, *entries), function(0.0, *entries)
            top = jnp.arange(len(zeros)) == jnp.argmax(zeros)
            others = jnp.where(top, jnp.max(jnp.where(top, -jnp.inf, zeros)), jnp.max(zeros))
            found.append(_look_up(jnp.maximum(ones, others), codes))
        return jnp.maximum(
            Terms(self.dense).largest(function, *dense), self._spread(jnp.max(jnp.stack(found), axis=0))
        )

    def each[T](self, function: Callable[..., T], counts: Array, *vectors: Array) -> T:
        ones = jnp.concatenate(self._level_sums(self._pooled(counts)))

        def of_level(count: Array, *entries: Array) -> T:
            return function(jnp.arange(2.0), jnp.stack([jnp.sum(counts) - count, count]), *entries)

        dense = Terms(self.dense).each(function, counts, *(vector[: self.width] for vector in vectors))
        return jax.tree.map(
            jnp.append, dense, jax.vmap(of_level)(ones, *(vector[self.width :] for vector in vectors))
        )

    def magnitudes(self) -> Array:
        return jnp.append(super().magnitudes(), jnp.zeros(sum(self.sizes)))

    def head_start(self, means: Array, wanted: Array) -> Array:
        """One step of raking. From afar, Newton's method would overshoot a rare level by far."""
        raked = (jnp.arange(len(means)) >= len(means) - self.sizes[-1]) & (means > 0) & (wanted > 0)
        return jnp.where(raked, jnp.log(means / wanted), 0.0)

    def _edges(self) -> list[int]:
        return list(itertools.accumulate(self.sizes[:-1], initial=self.width))

    def _parts(self, vector: Array) -> list[Array]:
        return jnp.split(vector, self._edges())

    @property
    def _merged(self) -> bool:
        return len(self.codes) < len(self.sizes)

    def _cells(self) -> Sequence[Array]:
        """Each categorical's code in each cell, which is a row unless they are merged."""
        return (
            jnp.unravel_index(jnp.arange(math.prod(self.sizes)), self.sizes) if self._merged else self.codes
        )

    def _pooled(self, weights: Array) -> Array:
        return _add_up(weights, self.codes[0], math.prod(self.sizes)) if self._merged else weights

    def _spread(self, by_cell: Array) -> Array:
        return _look_up(by_cell, self.codes[0]) if self._merged else by_cell

    def _level_sums(self, pooled: Array) -> list[Array]:
        return [_add_up(pooled, codes, size) for codes, size in zip(self._cells(), self.sizes, strict=True)]


def _look_up(table: Array, codes: Array) -> Array:
    return table.at[codes].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _add_up(values: Array, codes: Array, size: int) -> Array:
    return jnp.zeros(size).at[codes].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
