"""The rows' terms, behind the few operations that solving and inference need."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from ebjax.errors import DataError
from ebjax.runtime.machine import check_memory
from ebjax.runtime.programs import Leaf, by_slices, constant, default_device, resident
from ebjax.solver.linalg import Gram, Whitening

MOST_TERMS = 5000
MOST_LEVELS = 100_000  # of the largest categorical, which are not counted among the terms
_FEW_TERMS = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Terms:
    """A matrix of terms by rows. Every array in it has the rows on its last axis."""

    dense: Leaf  # (k, n), less an origin, so that an offset costs no precision
    quasi_newton: ClassVar[bool] = True  # whether BFGS can stand in for Hessians

    @property
    def rows(self) -> int:
        return self.dense.shape[-1]

    @property
    def width(self) -> int:
        """The number of dense terms."""
        return self.dense.shape[-2]

    def scores(self, multipliers: Array) -> Array:
        return multipliers @ self.dense

    def sums(self, weights: Array) -> Array:
        return self.dense @ weights

    def gram(self, weights: Array, centre: Array | None) -> Gram:
        """The sum of w (c - centre)(c - centre)' over the rows c. The centre is a weighted mean, or none."""
        (k, n), size = self.dense.shape, self._block_size()

        def add_block(index: Array | int, total: Array) -> Array:
            # The last block slides back to fit, so it skips the rows that were already counted.
            first = jnp.minimum(index * size, n - size)
            fresh = first + jnp.arange(size) >= index * size
            roots = jnp.sqrt(lax.dynamic_slice_in_dim(weights, first, size)) * fresh
            block = _about(lax.dynamic_slice_in_dim(self.dense, first, size, axis=1), centre) * roots
            return total + block @ block.T

        zero = jnp.zeros((k, k))
        return Gram(add_block(0, zero) if size == n else lax.fori_loop(0, -(-n // size), add_block, zero))

    def hessian(self, loss: Callable[[Array], Array], multipliers: Array) -> Gram:
        """In the multipliers, of a convex `loss` of the scores that is a sum over the rows."""
        scores = self.scores(multipliers)
        # A row's slope depends on its own score alone, so moving them all gives each second derivative.
        _, bends = jax.jvp(jax.grad(loss), (scores,), (jnp.ones_like(scores),))
        return self.gram(jnp.maximum(bends, 0.0), None)

    def distances(self, whitening: Whitening, centre: Array | None) -> Array:
        """Each row's squared Mahalanobis distance from `centre`."""
        matrix = whitening.matrix
        return self._by_block(lambda rows: jnp.sum((matrix @ _about(rows.dense, centre)) ** 2, axis=0))

    def largest(self, function: Callable[..., Array], *vectors: Array) -> Array:
        """Each row's largest `function(value, *entries)` over the terms, of which `vectors` have one entry each."""
        if self.width <= _FEW_TERMS:  # XLA's reduction across terms is then several times slower
            return functools.reduce(
                jnp.maximum, map(function, self.dense, *vectors, strict=True), jnp.full(self.rows, -jnp.inf)
            )
        entries = [vector[:, None] for vector in vectors]
        return self._by_block(lambda rows: jnp.max(function(rows.dense, *entries), axis=0))

    def each[T](self, function: Callable[..., T], counts: Array, *vectors: Array) -> T:
        """`function(values, counts, *entries)` for each term, where `counts` says how often each value occurs."""

        def one(values: Array, *entries: Array) -> T:
            return function(values, counts, *entries)

        if self.dense.size <= 2**15 or not _on_cpu():
            return jax.vmap(one)(self.dense, *vectors)
        return lax.map(lambda parts: one(*parts), (self.dense, *vectors))  # all at once would copy the matrix

    def magnitudes(self) -> Array:
        """The size of an ordinary value of each term, as the first rows show it."""
        first = jnp.abs(self.dense[:, :6])
        a, b, c = (jnp.max(first[:, start::3], axis=1, initial=0.0) for start in range(3))
        return jnp.clip(a, jnp.minimum(b, c), jnp.maximum(b, c))

    def head_start(self, means: Array, wanted: Array) -> Array:
        """A change in the multipliers that takes the means toward those `wanted`, if one is known."""
        return jnp.zeros_like(means)

    def moments(self, weights: Array) -> tuple[Array, Gram]:
        """The weighted mean, and the Gram matrix about it."""
        mean = self.sums(weights) / jnp.sum(weights)
        return mean, self.gram(weights, mean)

    def basis(self, weights: Array, among: Array | None = None) -> Whitening:
        """A constant basis for the terms that vary under `weights`, which sum to 1."""
        mean, gram = constant(self).moments(constant(weights))
        return gram.factorised(among, 1e-6 * jnp.sqrt(gram.diagonal) + 1e-12 * jnp.abs(mean))

    def with_intercept(self, centre: Array) -> Self:
        """Centred, after a first term that is 1."""
        return replace(self, dense=jnp.pad(_about(self.dense, centre), ((1, 0), (0, 0)), constant_values=1.0))

    def _block_size(self) -> int:
        """Rows per block: a cache's worth on a CPU, where blocks also spare a copy of the matrix."""
        k, n = self.dense.shape
        return -(-n // -(-n // max((2**15 if _on_cpu() else 2**26) // max(k, 1), 2 * k, 512)))

    def _by_block(self, function: Callable[[Self], Array]) -> Array:
        return by_slices(function, self, self._block_size(), axis=-1)

    def __reduce__(self) -> tuple[Any, ...]:
        # A JAX array that is unpickled outside 64-bit mode silently becomes float32.
        on_host = jax.device_get(self)
        return _restore, (type(self), *(getattr(on_host, field.name) for field in fields(self)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BothWays(Terms):
    """With a transposed copy, from which a batch that shares the terms sums them faster."""

    transposed: Array

    def sums(self, weights: Array) -> Array:
        return weights @ self.transposed


def _about(dense: Array, centre: Array | None) -> Array:
    return dense if centre is None else dense - centre[: len(dense), None]


def _restore(kind: type[Terms], *parts: Any) -> Terms:
    return resident(kind(*parts))


def _on_cpu() -> bool:
    return bool(default_device().platform == "cpu")


def check_size(rows: int, dense: int, levels: Sequence[int] = (), hint: str = "") -> None:
    """Refuse so many dense terms, and categoricals of so many levels, before anything is allocated."""
    largest = max(levels, default=0)
    terms = dense + sum(levels) - largest
    if largest > MOST_LEVELS:
        raise DataError(f"That makes {largest:,} levels, and the limit is {MOST_LEVELS:,}. {hint}".strip())
    if terms > MOST_TERMS:
        beside = " beside the largest categorical's levels" * bool(levels)
        raise DataError(
            f"That makes {terms:,} terms{beside}, and the limit is {MOST_TERMS:,}. {hint}".strip()
        )
    # Beside the terms, a fit holds about 16 arrays with one entry a row, and as many the size of its Hessian.
    floats = rows * (dense + len(levels) + 16) + 16 * terms * (terms + largest)
    check_memory(floats, f"{rows:,} rows by {terms + largest:,} terms", hint)
