"""The one place that knows row order and padding.

Rows sit in slots: by group of `by=`, then by arm. A row vector has one entry for each of the N slots.
Padding repeats a real row of the same block, so it is as finite as the data, and has sampling weight 0.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ebjax.runtime.machine import Vector, aligned_empty, padded_rows, padded_terms, threaded
from ebjax.runtime.programs import Leaf, Tree, default_device, resident
from ebjax.solver.levels import CodedTerms
from ebjax.solver.terms import Terms, check_size


class ByArm(NamedTuple):
    """The terms of one group, in a block for each arm."""

    blocks: tuple[Terms, ...]
    targets: Leaf | None = None  # (k,), if they are given figures

    @property
    def edges(self) -> tuple[int, ...]:
        return (0, *itertools.accumulate(block.rows for block in self.blocks))

    def split(self, rows: Array) -> list[Array]:
        return [rows[..., first:last] for first, last in itertools.pairwise(self.edges)]

    def mean(self, mass: Array, arms: Sequence[int] | None = None) -> Array:
        """Of the terms, over these arms or all."""
        pairs = [
            pair
            for arm, pair in enumerate(zip(self.blocks, self.split(mass), strict=True))
            if arms is None or arm in arms
        ]
        return jnp.divide(
            sum(block.sums(part) for block, part in pairs), sum(jnp.sum(part) for _, part in pairs)
        )

    def each[T](self, function: Callable[[ByArm, Tree, Tree], T], rows: Tree, extras: Tree = None) -> T:
        """`function(terms, rows, extras)` of every group, stacked. The leaves of `rows` are row vectors."""
        return jax.tree.map(lambda leaf: leaf[None], function(self, rows, extras))

    def rowwise[T](self, function: Callable[[ByArm, Tree, Tree], T], rows: Tree, extras: Tree = None) -> T:
        """The same for a function that gives row vectors, which are joined."""
        return function(self, rows, extras)


class ByGroup(NamedTuple):
    """Groups of like size form a bucket, whose arrays have a leading axis over them. `extras` are by bucket."""

    buckets: tuple[ByArm, ...]

    def by_bucket[T](
        self, function: Callable[[ByArm, Tree, Tree], T], rows: Tree, extras: Tree = None
    ) -> list[T]:
        results, first = [], 0
        for place, terms in enumerate(self.buckets):
            count, size = len(terms.blocks[0].dense), sum(block.rows for block in terms.blocks)

            def cut(vector: Array, first: int = first, count: int = count, size: int = size) -> Array:
                part = vector[..., first : first + count * size]
                return jnp.moveaxis(part.reshape(*vector.shape[:-1], count, size), -2, 0)

            stacked = terms, jax.tree.map(cut, rows), None if extras is None else extras[place]
            # One at a time, each group stays in a CPU's cache and takes only the steps that it needs.
            serial = default_device().platform == "cpu"
            results.append(
                lax.map(lambda one: function(*one), stacked) if serial else jax.vmap(function)(*stacked)
            )
            first += count * size
        return results

    def each[T](self, function: Callable[[ByArm, Tree, Tree], T], rows: Tree, extras: Tree = None) -> T:
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *self.by_bucket(function, rows, extras))

    def rowwise[T](self, function: Callable[[ByArm, Tree, Tree], T], rows: Tree, extras: Tree = None) -> T:
        buckets = self.by_bucket(function, rows, extras)
        return jax.tree.map(lambda *parts: jnp.concatenate([part.ravel() for part in parts]), *buckets)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Membership:
    """The arm that each slot is compared in."""

    codes: Leaf  # (N,); for a dose, the dose
    count: int = field(metadata={"static": True})
    edges: tuple[int, ...] | None = field(default=None, metadata={"static": True})  # if each arm is one run

    @property
    def sizes(self) -> list[int]:
        """The lengths of the vectors that `each` gives."""
        return [len(self.codes)] if self.edges is None else np.diff(self.edges).tolist()

    def each(self, weights: Array, *vectors: Array) -> list[tuple[Array, ...]]:
        """For each arm, row vectors in which only its rows have weight."""
        if self.edges is None:
            return [(jnp.where(self.codes == arm, weights, 0.0), *vectors) for arm in range(self.count)]
        runs = itertools.starmap(slice, itertools.pairwise(self.edges))
        return [tuple(vector[..., run] for vector in (weights, *vectors)) for run in runs]

    def concentration(self, shares: Array) -> Array:
        """One over each arm's effective sample size."""
        return jnp.stack([part @ part / jnp.sum(part) ** 2 for (part,) in self.each(shares)])


class Written(NamedTuple):
    """Terms as JAX reads them, with padding among them that is never `considered`."""

    terms: ByArm | ByGroup
    origin: Vector
    places: Vector  # of the terms that were asked for

    @property
    def considered(self) -> Vector:
        return self.widen(np.ones(len(self.places), bool))

    def widen(self, by_term: Vector) -> Vector:
        """Values (..., terms) in their places, with zeros between."""
        widened = np.zeros((*by_term.shape[:-1], len(self.origin)), by_term.dtype)
        widened[..., self.places] = by_term
        return widened

    def narrow(self, vector: Vector | Array) -> Vector:
        return np.asarray(vector)[..., self.places]


class Layout(NamedTuple):
    blocks: tuple[tuple[Vector, ...], ...]  # by bucket and arm: row numbers, (n,) or (groups, n)
    rows: Vector  # (N,), the row in each slot
    real: Vector  # (N,), False for padding
    arms: Vector  # (N,)
    groups: Vector | None = None  # the groups' codes, in the order that they are stacked

    @property
    def membership(self) -> Membership:
        sizes = [rows.shape[-1] for rows in self.blocks[0]]
        return Membership(
            self.arms, len(sizes), (0, *itertools.accumulate(sizes)) if self.groups is None else None
        )

    def sizes_in_groups(self) -> list[list[int]]:
        """For each bucket of groups, the slots of each arm in one of them."""
        return [] if self.groups is None else [[rows.shape[-1] for rows in bucket] for bucket in self.blocks]

    def gather(self, values: Vector) -> Vector:
        """Values by row, on the host, as a row vector of floats."""
        return np.take(
            values.astype(float, copy=False), self.rows, out=aligned_empty(len(self.rows)), mode="clip"
        )

    def scatter(self, vector: Vector | Array, size: int, positions: Vector | None = None) -> Vector:
        """A row vector (..., N) as values at the rows' `positions` among `size`, with 0 elsewhere."""
        result = np.zeros((*vector.shape[:-1], size + 1))
        places = self.rows if positions is None else positions[self.rows]
        result[..., np.where(self.real, places, size)] = vector
        return result[..., :size]

    def take(self, values: Array) -> Array:
        """Traced values (..., n), as a row vector."""
        if self.groups is not None:
            return values[..., self.rows]
        return jnp.concatenate([_take(values, rows) for rows in self.blocks[0]], axis=-1)

    def arrange(self, matrix: Array) -> ByArm | ByGroup:
        """Traced terms (k, n), in blocks."""
        return self._nested(
            [[Terms(jnp.moveaxis(_take(matrix, rows), 0, -2)) for rows in b] for b in self.blocks]
        )

    def write(
        self,
        columns: Sequence[Callable[[], Vector]],
        categoricals: Sequence[tuple[Vector, int]],
        probes: Vector,
    ) -> Written:
        """The same from the host: dense columns, then categoricals as codes with their numbers of terms.

        A column's origin is its median over a few `probes`. Being one of its values, that keeps whole
        numbers, and ties with the target, exact.
        """
        check_size(len(self.rows), len(columns), [count for _, count in categoricals])
        width = padded_terms(len(columns)) if columns else 0
        sizes = [max(count, codes.max().item() + 1) for codes, count in categoricals]
        sizes[-1:] = [padded_rows(size) if size > 512 else padded_terms(size) for size in sizes[-1:]]
        origin, blocks = np.zeros(width + sum(sizes)), [rows for bucket in self.blocks for rows in bucket]
        buffers = [aligned_empty(*rows.shape[:-1], width, rows.shape[-1]) for rows in blocks]

        def write(j: int) -> None:
            values = columns[j]()
            origin[j] = sorted(values[probes].tolist())[len(probes) // 2]
            for rows, buffer in zip(blocks, buffers, strict=True):
                np.subtract(values.take(rows, mode="clip"), origin[j], out=buffer[..., j, :], dtype=float)

        threaded(write, range(len(columns)), len(columns) * len(self.rows))
        codes = [codes for codes, _ in categoricals]
        if len(codes) > 1 and 4 * math.prod(sizes) <= max(rows.shape[-1] for rows in blocks):
            codes = [np.ravel_multi_index(codes, sizes)]

        def block(rows: Vector, dense: Vector) -> Terms:
            dense[..., len(columns) :, :] = 0.0
            own = tuple(
                np.take(
                    one.astype(np.int32), rows, out=aligned_empty(*rows.shape, dtype=np.int32), mode="clip"
                )
                for one in codes
            )
            return CodedTerms(dense, own, tuple(sizes)) if codes else Terms(dense)

        made = map(block, blocks, buffers, strict=True)
        terms = self._nested([[next(made) for _ in bucket] for bucket in self.blocks])
        runs = zip(itertools.accumulate(sizes, initial=width), categoricals, strict=False)
        places = [np.arange(len(columns)), *(first + np.arange(count) for first, (_, count) in runs)]
        return Written(resident(terms), origin, np.concatenate(places))

    def given(self, terms: ByArm | ByGroup, targets: Vector) -> ByArm | ByGroup:
        """With these targets (groups, k), less the origin."""
        if isinstance(terms, ByArm):
            return terms._replace(targets=targets[0])
        stacked = np.split(targets[self.groups], np.cumsum([len(bucket[0]) for bucket in self.blocks]))
        return ByGroup(
            tuple(one._replace(targets=own) for one, own in zip(terms.buckets, stacked, strict=False))
        )

    def _nested(self, buckets: list[list[Terms]]) -> ByArm | ByGroup:
        by_arm = tuple(ByArm(tuple(bucket)) for bucket in buckets)
        return by_arm[0] if self.groups is None else ByGroup(by_arm)


def _take(values: Array, rows: Vector) -> Array:
    """A run of rows that is known when tracing is a slice, which costs nothing."""
    if isinstance(rows, np.ndarray) and rows.ndim == 1 and (np.diff(rows) == 1).all():
        return values[..., rows[0] : rows[-1] + 1]
    return values[..., rows]


def lay_out_sample(treated: Any) -> Layout:
    """Without padding. Where treatment is traced, both arms get all the rows, and `real` says whose they are."""
    known, everyone = isinstance(treated, np.ndarray), np.arange(len(treated))
    blocks = tuple(np.flatnonzero(treated == arm) if known else everyone for arm in (0, 1))
    real = np.ones(len(treated), bool) if known else jnp.concatenate([~treated, treated])
    return Layout((blocks,), np.concatenate(blocks), real, np.repeat([0, 1], list(map(len, blocks))))  # type: ignore[arg-type]


def lay_out(arms: Vector, arm_count: int, groups: Vector | None = None) -> Layout:
    if groups is None:
        buckets, order = [[[np.flatnonzero(arms == arm) for arm in range(arm_count)]]], None
    else:
        buckets, order = _bucket_groups(arms, arm_count, groups)
    blocks, slots = [], []
    for bucket in buckets:
        sizes = [padded_rows(max(len(group[arm]) for group in bucket)) for arm in range(arm_count)]
        edges = np.cumsum([0, *sizes])
        rows, real = (
            aligned_empty(len(bucket), edges[-1], dtype=np.intp),
            np.zeros((len(bucket), edges[-1]), bool),
        )
        for place, group in enumerate(bucket):
            for first, last, members in zip(edges, edges[1:], group, strict=False):
                end = first + len(members)
                rows[place, first:end], rows[place, end:last], real[place, first:end] = (
                    members,
                    members[0],
                    True,
                )
        blocks.append(tuple(np.split(rows if groups is not None else rows[0], edges[1:-1], axis=-1)))
        slots.append(
            (
                rows.ravel(),
                real.ravel(),
                np.tile(np.repeat(np.arange(arm_count, dtype=np.int8), sizes), len(bucket)),
            )
        )
    rows, real, labels = slots[0] if len(slots) == 1 else map(np.concatenate, zip(*slots, strict=True))
    return Layout(tuple(blocks), rows, real, labels, order)


def _bucket_groups(arms: Vector, arm_count: int, groups: Vector) -> tuple[list[list[list[Vector]]], Vector]:
    """Each bucket is compiled apart, so small groups join a bucket of larger ones if that is cheap."""
    cells = groups * arm_count + arms
    counts = np.bincount(cells, minlength=(groups.max() + 1) * arm_count)
    members = np.split(
        np.argsort(cells.astype(np.min_scalar_type(len(counts))), kind="stable"), np.cumsum(counts)
    )
    sizes = counts.reshape(-1, arm_count).sum(axis=1)
    buckets: list[list[int]] = []
    spare = 0
    for group in np.argsort(-sizes, kind="stable").tolist():
        if not buckets or (spare := spare - int(sizes[buckets[-1][0]] - sizes[group])) < 0:
            buckets.append([])
            spare = max(len(arms) // 2, 20_000)
        buckets[-1].append(group)
    return [
        [members[group * arm_count : (group + 1) * arm_count] for group in b] for b in buckets
    ], np.concatenate(buckets)
