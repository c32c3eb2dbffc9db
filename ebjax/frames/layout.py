"""Where each row sits in the padded blocks that JAX reads: by stratum, then by arm."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebjax.core.buffers import aligned_empty, padded_rows, padded_terms, threaded
from ebjax.core.limits import check_size
from ebjax.frames.columns import Vector
from ebjax.frames.term import Term, Variables


@dataclass(frozen=True)
class Layout:
    """Padding repeats a real row of the same block, so it is as finite as the data."""

    blocks: tuple[tuple[Vector, ...], ...]  # by bucket and arm: row numbers, (n,) or (strata, n)
    rows: Vector  # (N,), the row in each slot
    real: Vector  # (N,), False for padding
    arms: Vector  # (N,)
    strata: Vector | None  # the stratum codes, in the order that they are stacked

    def gather(self, values: Vector) -> Any:
        """Values by row, as a row vector."""
        return np.take(
            values.astype(float, copy=False), self.rows, out=aligned_empty(len(self.rows)), mode="clip"
        )

    def scatter(self, vector: Vector, size: int, positions: Vector | None = None) -> Vector:
        """A row vector (..., N) as values at the rows' `positions` among `size`, with 0 elsewhere."""
        result = np.zeros((*vector.shape[:-1], size + 1))
        places = self.rows if positions is None else positions[self.rows]
        result[..., np.where(self.real, places, size)] = vector
        return result[..., :size]

    def write_terms(self, terms: Sequence[Term], variables: Variables, probes: Vector) -> tuple[Any, Any]:
        """Each block's terms, and their origin: the median over a few `probes`, rows of the target population.

        An origin that is one of the values keeps whole numbers, and ties with the target, exact.
        """
        width = padded_terms(len(terms))
        check_size(len(self.rows), len(terms))
        origin = np.zeros(width)
        buffers = [
            [aligned_empty(*rows.shape[:-1], width, rows.shape[-1]) for rows in b] for b in self.blocks
        ]
        pairs = [pair for both in zip(self.blocks, buffers, strict=True) for pair in zip(*both, strict=True)]

        def write(j: int) -> None:
            values = terms[j].values(variables)
            origin[j] = sorted(values[probes].tolist())[len(probes) // 2]
            for rows, buffer in pairs:
                np.subtract(values.take(rows, mode="clip"), origin[j], out=buffer[..., j, :], dtype=float)

        threaded(write, range(len(terms)), len(terms) * len(self.rows))
        for _, buffer in pairs:
            buffer[..., len(terms) :, :] = 0.0
        nested = tuple(map(tuple, buffers))
        return (nested[0] if self.strata is None else nested), origin


def lay_out(arms: Vector, arm_count: int, strata: Vector | None = None) -> Layout:
    if strata is None:
        buckets, order = [[[np.flatnonzero(arms == arm) for arm in range(arm_count)]]], None
    else:
        buckets, order = _bucket_strata(arms, arm_count, strata)
    blocks, slots = [], []
    for bucket in buckets:
        counts = np.array([[len(rows) for rows in stratum] for stratum in bucket])
        sizes = padded_rows(counts.max(axis=0).tolist())
        edges = np.cumsum([0, *sizes])
        rows, real = np.empty((len(bucket), edges[-1]), np.intp), np.zeros((len(bucket), edges[-1]), bool)
        for place, stratum in enumerate(bucket):
            for first, last, members in zip(edges, edges[1:], stratum, strict=False):
                end = first + len(members)
                rows[place, first:end], rows[place, end:last], real[place, first:end] = (
                    members,
                    members[0],
                    True,
                )
        blocks.append(tuple(np.split(rows if strata is not None else rows[0], edges[1:-1], axis=-1)))
        labels = np.tile(np.repeat(np.arange(arm_count, dtype=np.int8), sizes), len(bucket))
        slots.append((rows.ravel(), real.ravel(), labels))
    vectors = slots[0] if len(slots) == 1 else map(np.concatenate, zip(*slots, strict=True))
    rows, real, labels = vectors
    return Layout(tuple(blocks), rows, real, labels, order)


def _bucket_strata(arms: Vector, arm_count: int, strata: Vector) -> tuple[list[Any], Vector]:
    """Group strata of like size. Each bucket is compiled apart, so small ones join a larger if that is cheap."""
    cells = strata * arm_count + arms
    counts = np.bincount(cells, minlength=(strata.max() + 1) * arm_count)
    members = np.split(
        np.argsort(cells.astype(np.min_scalar_type(len(counts))), kind="stable"), np.cumsum(counts)
    )
    sizes = counts.reshape(-1, arm_count).sum(axis=1)
    groups: list[list[int]] = []
    spare = 0
    for stratum in np.argsort(-sizes, kind="stable").tolist():
        if not groups or (spare := spare - (sizes[groups[-1][0]] - sizes[stratum])) < 0:
            groups.append([])
            spare = max(len(arms) // 2, 20_000)
        groups[-1].append(stratum)
    buckets = [
        [members[stratum * arm_count : (stratum + 1) * arm_count] for stratum in group] for group in groups
    ]
    return buckets, np.concatenate(groups)
