"""Each query's nearest rows in a pool, all ties included, so that row order cannot matter.

Neighbours are a 0/1 matrix of queries by pool rows. `gather` takes (m, pool) to (m, queries) by summing
over each query's neighbours, and `scatter` is its transpose.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ebjax.runtime.programs import only_if

_TIE = 1e-14  # probabilities closer than this differ only by round-off


class _OnLine(NamedTuple):
    """Found by sorting, in O(n log n): a query's neighbours are a run of the sorted pool."""

    order: Array
    first: Array
    last: Array

    @property
    def counts(self) -> Array:
        return 1.0 * (self.last - self.first)

    def gather(self, values: Array) -> Array:
        sums = jnp.pad(jnp.cumsum(values[:, self.order], axis=1), ((0, 0), (1, 0)))
        return sums[:, self.last] - sums[:, self.first]

    def scatter(self, values: Array) -> Array:
        jumps = (
            jnp.zeros((len(values), len(self.order) + 1))
            .at[:, self.first]
            .add(values)
            .at[:, self.last]
            .add(-values)
        )
        return jnp.zeros_like(jumps[:, :-1]).at[:, self.order].set(jnp.cumsum(jumps, axis=1)[:, :-1])


class _InSpace(NamedTuple):
    """Found by comparing all pairs, which is done again only if there are ties."""

    queries: Array
    pool: Array
    present: Array
    reach: Array  # (queries,), the squared distance within which rows are neighbours
    counts: Array
    only: Array  # (1 or 2, queries), the neighbours, where there are no ties

    def gather(self, values: Array) -> Array:
        def of_query(point: Array, reach: Array) -> Array:
            return values @ (self.present & (_distances(point, self.pool) <= reach))

        tied = jnp.any(self.counts > len(self.only))
        return only_if(
            tied, lambda: _over(of_query, self.queries, self.reach, self.pool), values[:, self.only].sum(1)
        )

    def scatter(self, values: Array) -> Array:
        def of_row(point: Array, present: Array) -> Array:
            return values @ (present & (_distances(point, self.queries) <= self.reach))

        untied = jnp.zeros((len(values), len(self.present))).at[:, self.only].add(values[:, None])
        tied = jnp.any(self.counts > len(self.only))
        return only_if(tied, lambda: _over(of_row, self.pool, self.present, self.queries), untied)


Neighbours = _OnLine | _InSpace


def nearest(queries: Array, pool: Array, present: Array, skip_self: bool = False) -> Neighbours:
    """Neighbours among the `present` rows of `pool`. Both have shape (features, rows).

    With `skip_self` the queries are the pool. Each then gets its nearest other rows, and itself.
    """
    positions = jnp.arange(len(present))
    if len(pool) == 1:
        query, (line, order) = queries[0], lax.sort_key_val(jnp.where(present, pool[0], jnp.inf), positions)
        fenced, place = (
            jnp.pad(line, (1, 2), constant_values=(-jnp.inf, jnp.inf)),
            jnp.searchsorted(line, query),
        )
        reach = jnp.minimum(query - fenced[place], fenced[place + 1 + skip_self] - query)
        reach = jnp.minimum(reach, 1e300) + _TIE * jnp.maximum(jnp.abs(query), 1.0)
        return _OnLine(
            order, jnp.searchsorted(line, query - reach), jnp.searchsorted(line, query + reach, "right")
        )

    def search(point: Array, own: Array) -> Array:
        distances = jnp.where(present & ~(skip_self & (positions == own)), _distances(point, pool), jnp.inf)
        reach = jnp.min(distances) * (1 + 1e-10) + 1e-20
        # One sum counts the neighbours and, if there is just one, names it.
        return jnp.stack([reach, jnp.sum(jnp.where(distances <= reach, 1 + positions * 2.0**-26, 0.0))])

    own = jnp.arange(queries.shape[1])
    reach, tally = _over(search, queries, own, pool)
    found = jnp.round((tally - 1) * 2.0**26).astype(int) % len(present)
    untied = _InSpace(
        queries, pool, present, reach, jnp.floor(tally) + skip_self, jnp.stack([found, own][: 1 + skip_self])
    )
    return untied._replace(counts=untied.gather(jnp.ones((1, len(present))))[0])


def _distances(point: Array, others: Array) -> Array:
    if len(point) > 32:
        return jnp.sum((others - point[:, None]) ** 2, axis=0)
    # Written out, the sum is one vector loop, where a reduction would store every gap.
    return sum(((others[j] - point[j]) ** 2 for j in range(len(point))), jnp.zeros(()))


def _over(function: Callable[[Array, Array], Array], points: Array, extra: Array, others: Array) -> Array:
    block = min(max(2**17 // others.size, 1), points.shape[1])
    return lax.map(lambda one: function(*one), (points.T, extra), batch_size=block).T
