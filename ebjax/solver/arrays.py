"""Entropy balancing on arrays, and Jaynes's maximum-entropy distributions by the same solver."""

from collections.abc import Sequence
from functools import partial
from math import comb
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ebjax.errors import DataError, check_choice
from ebjax.runtime.machine import Vector, aligned_empty, padded_rows, padded_terms, threaded
from ebjax.runtime.programs import Leaf, Program, choose, is_traced, owned, placed, resident
from ebjax.solver.dual import Problem, Status
from ebjax.solver.search import SOLVERS, Root, find_root, tilt_at, with_hessian
from ebjax.solver.terms import Terms, check_size


class Solution(NamedTuple):
    """The result of `solve`: NumPy arrays for NumPy input, JAX arrays for JAX input."""

    weights: Array | Vector  # (n,), sum 1, proportional to base_weights * exp(-rows @ multipliers); or NaN
    multipliers: Array | Vector  # (k,), in the units of `rows`; 0 for a redundant term; NaN unless converged
    status: Array | Status
    steps: Array | int  # evaluations of the dual in the last phase

    @property
    def converged(self) -> Array | bool:
        return self.status == Status.CONVERGED


def solve(
    rows: ArrayLike, targets: ArrayLike, base_weights: ArrayLike | None = None, *, solver: str = "newton"
) -> Solution:
    """The weights nearest to `base_weights` under which the columns of `rows` average `targets`.

    Composes with `jit`, `vmap`, `grad`, `jacfwd` and `hessian` in all three arguments, given 64-bit
    mode. A problem that fails gets NaN and a status, and leaves the rest of its batch alone.

    Args:
        rows: Each row's terms, shape (n, k).
        targets: The means to reach, shape (k,).
        base_weights: Non-negative, shape (n,); 0 drops a row. Equal by default.
        solver: "newton" or "lbfgs". Both give the same weights.
    """
    check_choice("solver", solver, SOLVERS)
    given = rows, targets, base_weights
    traced = is_traced(given)
    with jax.enable_x64(True):
        arrays = [_as_array(argument, traced) for argument in given]
        _check_shapes(*arrays)
        if traced:
            return _solve_traced(*owned(arrays), solver)
    found = _solve_on_host(arrays[0], arrays[1], arrays[2], solver)
    if any(isinstance(argument, Array) for argument in given):
        return placed(Solution._make(map(np.asarray, found)))
    return found


def _as_array(argument: Any, traced: bool) -> Any:
    if argument is None or (traced and isinstance(argument, Array)):
        return argument
    if traced and isinstance(argument, list | tuple) and any(isinstance(part, Array) for part in argument):
        return jnp.asarray(argument)
    try:
        return np.asarray(argument, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"solve takes arrays of numbers: {error}") from None


def _check_shapes(rows: Vector, targets: Vector, base: Vector | None) -> None:
    if rows.ndim != 2 or 0 in rows.shape:
        raise DataError(f"rows must have shape (n, k), with at least one row and term, not {rows.shape}.")
    if targets.shape != rows.shape[1:]:
        raise DataError(f"targets must have shape {rows.shape[1:]}, one per column, not {targets.shape}.")
    if base is not None and base.shape != rows.shape[:1]:
        raise DataError(f"base_weights must have shape {rows.shape[:1]}, one per row, not {base.shape}.")
    check_size(*rows.shape)


@Program
def _usable(base: Leaf) -> Leaf:
    """Base weights with a largest of 1; all NaN, which the search reports, if they cannot be used."""
    largest = lax.stop_gradient(jnp.max(base))
    usable = jnp.all(base >= 0) & (largest > 0) & jnp.isfinite(largest)
    return jnp.where(usable, base / jnp.where(usable, largest, 1.0), jnp.nan)


@Program
def _solution(problem: Problem, root: Root) -> Solution:
    multipliers, tilt = tilt_at(root, problem)
    found = tilt.weights, multipliers + root.boundary.multipliers
    return Solution._make(
        [*choose(root.status == Status.CONVERGED, found, (jnp.nan, jnp.nan)), root.status, root.steps]
    )


@partial(jax.jit, static_argnames="solver")
def _solve_traced(rows: Array, targets: Array, base: Array | None, solver: str) -> Solution:
    rows, targets = rows.astype(float), targets.astype(float)
    origin, base = (
        lax.stop_gradient(targets),
        jnp.ones(len(rows)) if base is None else _usable(base.astype(float)),
    )
    problem = Problem(Terms((rows - origin).T), targets - origin, base, origin, jnp.ones(len(origin), bool))
    root = with_hessian(lax.stop_gradient(problem), find_root(problem, solver=solver))
    # A harmless problem stands in for a failed one, whose NaN would reach every shared gradient.
    blank, nothing = jax.tree.map(jnp.zeros_like, (problem, root))
    nothing = nothing._replace(status=root.status, steps=root.steps, boundary=root.boundary.none(blank))
    harmless = blank._replace(base=jnp.ones_like(base)), nothing
    return _solution(*choose(root.status == Status.CONVERGED, (problem, root), harmless))


def _solve_on_host(rows: Vector, targets: Vector, base_weights: Vector | None, solver: str) -> Solution:
    n, k = rows.shape
    size, width = padded_rows(n), padded_terms(k)
    terms, base = aligned_empty(width, size), aligned_empty(size)
    terms[k:], terms[:, n:], base[n:] = 0.0, 0.0, 0.0
    base[:n] = 1.0 if base_weights is None else base_weights
    block = max(2**16 // k, 256)

    def transpose(first: int) -> None:
        last = min(first + block, n)
        with np.errstate(invalid="ignore", over="ignore"):
            np.subtract(rows[first:last].T, targets[:, None], out=terms[:k, first:last])

    threaded(transpose, range(0, n, block), rows.size)
    origin, base = np.append(targets, np.zeros(width - k)), base if base_weights is None else _usable(base)
    problem = resident(Problem(Terms(terms), np.zeros(width), base, origin, np.arange(width) < k))
    found = _solution(problem, find_root(problem, solver=solver))
    return Solution(
        found.weights[:n].copy(), found.multipliers[:k].copy(), Status(int(found.status)), int(found.steps)
    )


def maxent(support: ArrayLike, moments: Sequence[float], base_weights: ArrayLike | None = None) -> Solution:
    """The distribution of most entropy on the grid `support` that has the given raw moments.

    A mean on a half-line gives the exponential distribution, and a mean and a second moment the normal.

    Args:
        support: The points that may have probability, shape (n,).
        moments: E[x], E[x^2], and so on. For a variance v, the second is v + mean^2.
        base_weights: A prior, or the cell widths of an uneven grid.

    Returns:
        `weights` are the probabilities; divide by the grid's spacing for a density.
    """
    points, raw = np.asarray(support, dtype=float), np.append(1.0, np.asarray(moments, dtype=float))
    if points.ndim != 1 or len(raw) < 2:
        raise DataError("maxent takes a one-dimensional support and at least one moment.")
    # Powers about the mean span the same constraints, and stay distinct far from zero.
    orders = range(len(raw))
    centring = np.array([[comb(p, j) * (-raw[1]) ** max(p - j, 0) for j in orders] for p in orders])[1:]
    found = solve((points[:, None] - raw[1]) ** np.arange(1, len(raw)), centring @ raw, base_weights)
    return found._replace(multipliers=found.multipliers @ centring[:, 1:])
