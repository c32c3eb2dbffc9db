"""The search for the multipliers, in phases. Each is a program, and on the host only those needed compile.

1. Rule out rows, if a target is at the end of a term's range.
2. Start from an earlier root, or from Newton's method on a pilot sample of the rows.
3. Take quasi-Newton steps on all rows, which can confirm balance.
4. Failing that, take exact Newton steps, to balance or to a proof that there is none.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ebjax.runtime.programs import Program, constant, only_if
from ebjax.solver.dual import (
    LARGEST_SCORE,
    Problem,
    Status,
    Tilt,
    curvature,
    dual,
    lowest_feasible_value,
    tilt,
)
from ebjax.solver.geometry import (
    BALANCE,
    Boundary,
    Geometry,
    find_boundary,
    measure,
    round_off,
    summing_error,
)
from ebjax.solver.implicit import minimiser
from ebjax.solver.linalg import EPSILON, EPSILON_32, Whitening
from ebjax.solver.terms import Terms

SOLVERS = ("newton", "lbfgs")
_PILOT_ROWS_PER_TERM = 250
_PILOT_RUN = 8  # neighbouring rows taken together: one cache line
_WILDEST_GUESS = 100.0  # as the SD of the log weights that it gives
_ROUGH_BALANCE = 1e-5  # whitened; below it, float32 steps go on only while they gain


class Root(NamedTuple):
    """Where a search ended. It can start the search for the same rows under other weights or targets."""

    multipliers: Array  # (k,); for an infeasible problem, the direction that proves it
    status: Array
    steps: Array
    boundary: Boundary
    geometry: Geometry  # under the final weights, on the binding terms
    rough: Terms | None = None  # for a start that a batch shares: the terms, whitened, in float32


def find_root(
    problem: Problem, start: Root | None = None, solver: str = "newton", thorough: bool = True
) -> Root:
    """Minimise the dual. A `start` changes the time that takes, never the verdict or the weights.

    Unless `thorough`, the search may give up with `MAX_STEPS`: a batch refits those few problems apart.
    """
    problem, start = constant((problem, start))
    measured = start is None and _pilot_stride(problem) == 1  # whether the geometry is this problem's own
    if start is None:
        sample, root, at_an_end = _survey(problem, None)
        if thorough:
            sample, root = only_if(
                at_an_end, lambda: _survey(problem, _boundary(problem))[:2], (sample, root)
            )
        if sample is not None:
            root = _pilot(sample, root)
    else:
        root = _adapt(start, problem)

    def exactly(root: Root) -> Root:
        return _newton(problem, _remeasure(problem, root))

    if problem.tolerance is not None or (measured and solver == "newton"):
        root = _newton(problem, root) if measured else exactly(root)
    else:
        root = (_lbfgs if solver == "lbfgs" else _bfgs)(problem, root)
        if thorough:
            root = only_if(root.status != int(Status.CONVERGED), partial(exactly, root), root)
    if start is None and not thorough:
        root = root._replace(status=jnp.where(_by_a_hair(problem, root), Status.MAX_STEPS, root.status))
    # Compilation drops this last Hessian unless a derivative, a leverage or a later search uses it.
    return root._replace(geometry=_geometry_at(problem, root), rough=None)


def _pilot_stride(problem: Problem) -> int:
    """One row in this many makes the pilot sample; 1 if the problem is too small to gain from one."""
    stride = min(problem.terms.rows // (_PILOT_ROWS_PER_TERM * len(problem.targets)), 24)
    return stride if stride >= 4 and problem.terms.rows >= 8192 else 1


@Program
def _survey(problem: Problem, boundary: Boundary | None) -> tuple[Problem | None, Root, Array]:
    """The pilot sample if there is one; a start with its geometry; and whether a target may be at an end."""
    boundary, stride = boundary or Boundary.none(problem), _pilot_stride(problem)
    sample = boundary.applied_to(problem)

    def thin(values: Array) -> Array:
        runs = values.shape[-1] // (stride * _PILOT_RUN)
        grouped = values[..., : runs * stride * _PILOT_RUN].reshape(
            *values.shape[:-1], runs, stride * _PILOT_RUN
        )
        return grouped[..., :_PILOT_RUN].reshape(*values.shape[:-1], runs * _PILOT_RUN)

    if stride > 1:
        terms, base = jax.tree.map(thin, (sample.terms, sample.base))
        sample = sample._replace(
            terms=terms, base=base, cap=jax.tree.map(lambda x: stride * thin(x), sample.cap)
        )
    geometry = measure(sample)
    root = Root(
        jnp.zeros_like(problem.targets), jnp.array(Status.MAX_STEPS), jnp.array(0), boundary, geometry
    )
    return (
        sample if stride > 1 else None,
        root,
        jnp.any(problem.exact & (geometry.depth <= summing_error(problem))),
    )


_boundary = Program(find_boundary)


def _by_a_hair(problem: Problem, root: Root) -> Array:
    """Whether a failure may be only for want of the boundary phase."""
    at_an_end = jnp.abs(root.geometry.depth) <= summing_error(problem)
    return (root.status == Status.INFEASIBLE) & jnp.any(problem.exact & at_an_end)


@Program
def _pilot(sample: Problem, root: Root) -> Root:
    found = _newton(sample, root._replace(boundary=Boundary.none(sample)), 1e5)
    return root._replace(multipliers=found.multipliers, geometry=_geometry_at(sample, found))


@Program
def _adapt(start: Root, problem: Problem) -> Root:
    """The start, with the work of any terms that are no longer considered handed to the others."""
    multipliers, geometry = start.multipliers * problem.considered, start.geometry
    if problem.tolerance is None:
        geometry = geometry.under(geometry.mean, geometry.gram, problem.considered)
        multipliers = geometry.whitening.solve(geometry.gram.times(start.multipliers))
    return start._replace(
        multipliers=multipliers, boundary=start.boundary.carried_to(problem), geometry=geometry
    )


@Program
def _remeasure(problem: Problem, root: Root) -> Root:
    """A borrowed start with this problem's geometry, or no start if it is a poor one."""
    problem, guess = root.boundary.applied_to(problem), root.multipliers
    geometry, value = measure(problem), dual(guess, problem) + _penalty(guess, problem)
    # A guess that has run far toward a boundary leaves too few digits for Newton's method to use.
    moderate = guess @ geometry.gram.times(guess) < _WILDEST_GUESS**2
    usable = moderate & (lowest_feasible_value(problem) <= value) & (value <= jnp.log(jnp.sum(problem.base)))
    return root._replace(multipliers=jnp.where(usable, guess, 0.0), geometry=geometry)


@Program
def _geometry_at(problem: Problem, root: Root) -> Geometry:
    binding = problem.exact | (problem.considered & (root.multipliers != 0))
    return root.geometry.under(*curvature(root.multipliers, root.boundary.applied_to(problem)), binding)


def with_rough_terms(root: Root, terms: Terms) -> Root:
    """A start for a batch, which takes its first steps in float32.

    The copy is whitened, so that collinearity does not use up its few digits.
    """
    return root._replace(rough=_whitened.on_device(terms, root.geometry))


@Program
def _whitened(terms: Terms, geometry: Geometry) -> Terms:
    return Terms((geometry.whitening.matrix @ (terms.dense - geometry.mean[:, None])).astype(jnp.float32))


def _confirmed(problem: Problem, root: Root, multipliers: Array, gradient: Array, steps: Array) -> Root:
    """Without exact Hessians, a search may confirm balance but never claims infeasibility."""
    balanced = root.geometry.error(gradient, problem) <= 1
    balanced &= jnp.all(jnp.abs(gradient) <= root.geometry.allowance(problem))
    status = jnp.where(balanced, Status.CONVERGED, Status.MAX_STEPS)
    return root._replace(multipliers=multipliers, status=status, steps=steps)


@Program
def _bfgs(problem: Problem, root: Root) -> Root:
    from ebjax.solver.optimisers import Newton, NewtonState

    problem, geometry = root.boundary.applied_to(problem), root.geometry
    exact = jax.value_and_grad(partial(dual, problem=problem))

    def rough(multipliers: Array) -> tuple[Array, Array]:
        targets = geometry.whitening.whiten(problem.targets - geometry.mean)
        copy = Problem(
            root.rough,
            targets.astype(jnp.float32),
            problem.base.astype(jnp.float32),
            targets,
            problem.considered,
        )  # type: ignore[arg-type]
        to_whitened = geometry.whitening.matrix @ geometry.gram.matrix
        with jax.default_matmul_precision("highest"):  # a GPU would otherwise keep only three digits
            value, gradient = jax.value_and_grad(dual)((to_whitened @ multipliers).astype(jnp.float32), copy)
        return value.astype(float), gradient.astype(float) @ to_whitened

    def stage(
        start: tuple[Array, Whitening], roughly: Array | bool
    ) -> tuple[tuple[Array, Whitening], NewtonState]:
        def error(_multipliers: Array, _value: Array, gradient: Array) -> Array:
            whitened = jnp.max(jnp.abs(geometry.whitening.whiten(gradient)))
            return jnp.where(roughly, whitened / _ROUGH_BALANCE, geometry.error(gradient, problem))

        multipliers, state = Newton(
            exact if roughly is False else partial(lax.cond, roughly, rough, exact),
            error,
            geometry.gram,
            epsilon=jnp.where(roughly, EPSILON_32, EPSILON),
            tol=jnp.where(roughly, 0.05, 1.0),
            maxiter=30 + min(len(problem.targets), 50),
        ).run(*start, True)
        return (multipliers, state.whitening), state

    start = root.multipliers, geometry.whitening
    if root.rough is None:
        (multipliers, _), state = stage(start, False)
    else:  # as a loop, so that the solver is compiled once
        (multipliers, _), states = lax.scan(stage, start, jnp.array([True, False]))
        state = jax.tree.map(lambda by_stage: by_stage[-1], states)
    return _confirmed(problem, root, multipliers, state.gradient, state.iter_num)


@Program
def _lbfgs(problem: Problem, root: Root) -> Root:
    from ebjax.solver.optimisers import lbfgs

    problem, geometry = root.boundary.applied_to(problem), root.geometry
    floor = lowest_feasible_value(problem)

    def error(_multipliers: Array, value: Array, gradient: Array) -> Array:
        return jnp.where(value < floor, 0.0, geometry.error(gradient, problem))

    return _confirmed(
        problem, root, *lbfgs(partial(dual, problem=problem), error, root.multipliers, geometry.whitening)
    )


def _penalty(multipliers: Array, problem: Problem) -> Array | float:
    return 0.0 if problem.tolerance is None else jnp.abs(multipliers) @ problem.tolerance


def _least_subgradient(multipliers: Array, gradient: Array, tolerance: Array | None) -> Array:
    """How far the penalised dual is from stationary."""
    if tolerance is None:
        return gradient
    at_zero = -jnp.clip(gradient, -tolerance, tolerance)
    return gradient + jnp.where(multipliers == 0, at_zero, tolerance * jnp.sign(multipliers))


@Program
def _newton(problem: Problem, root: Root, tol: float = 0.01) -> Root:
    """To balance, or to a proof that there is none. The geometry must be this problem's."""
    from ebjax.solver.optimisers import Newton

    problem, geometry = root.boundary.applied_to(problem), root.geometry
    floor, margin = lowest_feasible_value(problem), BALANCE * geometry.spread + round_off(problem)

    def proves_infeasible(multipliers: Array, value: Array) -> Array:
        if problem.cap is None:  # a sum that underflowed is only known to be small
            value = jnp.maximum(value, _penalty(multipliers, problem) - LARGEST_SCORE)
        return value + jnp.abs(multipliers) @ margin < floor - 1e-9

    def error(multipliers: Array, value: Array, gradient: Array) -> Array:
        residual = _least_subgradient(multipliers, gradient, problem.tolerance)
        return jnp.where(proves_infeasible(multipliers, value), 0.0, geometry.error(residual, problem))

    k, n = problem.terms.width, problem.terms.rows
    multipliers, state = Newton(
        jax.value_and_grad(partial(dual, problem=problem)),
        error,
        geometry.gram.with_ridge(jnp.where(geometry.spread > 0, 0.0, (geometry.mean - problem.targets) ** 2)),
        hessian=lambda multipliers: curvature(multipliers, problem)[1],
        movable=problem.considered & ~geometry.redundant(problem),
        penalty=problem.tolerance,
        # As many steps between Hessians as cost about the same as one.
        period=1 if problem.tolerance is not None or k * n < 2**15 else min(2 + k // 10, 8),
        tol=tol,
    ).run(root.multipliers, geometry.whitening, jnp.all(root.multipliers == 0))

    residual = _least_subgradient(multipliers, state.gradient, problem.tolerance)
    allowance = geometry.allowance(problem)
    # A redundant term whose target breaks its dependence on the others is out of reach at any weights.
    broken = jnp.any(jnp.abs(geometry.unexplained(residual, problem)) > allowance)
    valid = jnp.all(jnp.isfinite(geometry.gram.diagonal + problem.targets))
    status = jnp.select(
        [
            ~valid,
            broken | proves_infeasible(multipliers, state.value),
            jnp.all(jnp.abs(residual) <= allowance),
        ],
        [Status.INVALID_INPUT, Status.INFEASIBLE, Status.CONVERGED],
        Status.MAX_STEPS,
    )
    return root._replace(multipliers=multipliers, status=status, steps=state.iter_num)


def tilt_at(root: Root, problem: Problem) -> tuple[Array, Tilt]:
    """The multipliers and their weights, as differentiable functions of the `problem` that `root` solves."""
    problem = problem._replace(base=problem.base * root.boundary.support)
    multipliers = minimiser(dual, problem, root.multipliers, root.geometry.whitening)
    return multipliers, tilt(multipliers, problem)


def leverages_at(root: Root, problem: Problem) -> Array:
    """1 - d log(weight) / d log(base weight) for each row, at fixed targets."""
    _, mass, free, total = tilt_at(root, problem)[1]
    distances = problem.terms.distances(root.geometry.whitening, root.geometry.mean)
    return jnp.where(free > 0, free * (1 / jnp.sum(free) + distances / total), mass / total)
