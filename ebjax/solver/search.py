"""The search for the multipliers, in phases. On the host, only those that are needed compile.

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
    depth,
    find_boundary,
    measure,
    round_off,
    summing_error,
)
from ebjax.solver.implicit import minimiser
from ebjax.solver.linalg import EPSILON, EPSILON_32, Whitening
from ebjax.solver.terms import BothWays, Terms
lazy from ebjax.solver.optimisers import Newton, NewtonState, lbfgs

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
    geometry: Geometry
    copies: tuple[Terms, Terms] | None = None  # of the terms, for a start that a batch shares


def find_root(
    problem: Problem, start: Root | None = None, solver: str = "newton", thorough: bool = True
) -> Root:
    """Minimise the dual. A `start` changes the time that takes, never the verdict or the weights.

    Unless `thorough`, the search may give up with `MAX_STEPS`: a batch refits those few problems apart.
    """
    problem, start = constant((problem, start))
    if start is not None:
        root = _resume(problem, start, solver)
    else:
        boundary, at_an_end, beyond = _inspect_ends(problem)
        boundary = only_if(at_an_end, partial(_boundary, problem), boundary) if thorough else boundary
        root = _begin(problem, boundary, solver)
        if not thorough:  # a failure may then be only for want of the boundary phase
            doubtful = (root.status == Status.INFEASIBLE) & at_an_end & ~beyond
            root = root._replace(status=jnp.where(doubtful, Status.MAX_STEPS, root.status))
    if thorough and not _starts_exactly(problem, start is None, solver):
        root = only_if(root.status != int(Status.CONVERGED), partial(_settle, problem, root), root)
    return root


def _starts_exactly(problem: Problem, cold: bool, solver: str) -> bool:
    """Quasi-Newton steps need a smooth dual, and BFGS a start that is near."""
    stepwise = solver == "newton" and (
        not problem.terms.quasi_newton or (cold and _pilot_stride(problem) == 1)
    )
    return problem.tolerance is not None or stepwise


def _pilot_stride(problem: Problem) -> int:
    """One row in this many makes the pilot sample; 1 if the problem is too small to gain from one."""
    stride = min(problem.terms.rows // (_PILOT_ROWS_PER_TERM * len(problem.targets)), 24)
    return stride if stride >= 4 and problem.terms.rows >= 8192 else 1


def _sample(problem: Problem) -> Problem:
    if (stride := _pilot_stride(problem)) == 1:
        return problem
    run = stride * _PILOT_RUN

    def thin(values: Array) -> Array:
        leading, runs = values.shape[:-1], values.shape[-1] // run
        return (
            values[..., : runs * run]
            .reshape(*leading, runs, run)[..., :_PILOT_RUN]
            .reshape(*leading, runs * _PILOT_RUN)
        )

    terms, base = jax.tree.map(thin, (problem.terms, problem.base))
    cap, floor = jax.tree.map(lambda bound: stride * thin(bound), (problem.cap, problem.floor))
    return problem._replace(terms=terms, base=base, cap=cap, floor=floor)


@Program
def _inspect_ends(problem: Problem) -> tuple[Boundary, Array, Array]:
    """No boundary; whether the pilot sample leaves room for one; and whether a target is past its range."""
    depths, margin = depth(_sample(problem)), summing_error(problem)
    beyond = jnp.any(problem.exact & (depths < -margin)) & (_pilot_stride(problem) == 1)
    return Boundary.none(problem), jnp.any(problem.exact & (depths <= margin)), beyond


_boundary = Program(find_boundary)


@Program
def _begin(problem: Problem, boundary: Boundary, solver: str) -> Root:
    if _pilot_stride(problem) > 1:
        return _descend(problem, _pilot(problem, boundary), solver)
    root = _at_zero(boundary.applied_to(problem), boundary)
    return _newton(problem, root) if _starts_exactly(problem, True, solver) else _lbfgs(problem, root)


def _at_zero(problem: Problem, boundary: Boundary) -> Root:
    return Root(
        jnp.zeros_like(problem.targets), jnp.array(Status.MAX_STEPS), jnp.array(0), boundary, measure(problem)
    )


def _pilot(problem: Problem, boundary: Boundary) -> Root:
    sample = _sample(boundary.applied_to(problem))
    found = _newton(sample, _at_zero(sample, Boundary.none(sample)), 1e5)
    return with_hessian(sample, found)._replace(boundary=boundary)


@Program
def _resume(problem: Problem, start: Root, solver: str) -> Root:
    """From another root, with the work of any terms that are no longer considered handed to the others."""
    multipliers, geometry = start.multipliers * problem.considered, start.geometry
    if not _starts_exactly(problem, False, solver) and start.copies is None:  # a batch keeps its terms
        geometry = geometry.under(geometry.mean, geometry.gram, problem.considered)
        multipliers = geometry.whitening.solve(geometry.gram.times(start.multipliers))
    root = start._replace(
        multipliers=multipliers, boundary=start.boundary.carried_to(problem), geometry=geometry
    )
    return _descend(problem, root, solver)._replace(copies=None)


def _descend(problem: Problem, root: Root, solver: str) -> Root:
    if _starts_exactly(problem, False, solver):
        return _settle(problem, root)
    return (_lbfgs if solver == "lbfgs" else _bfgs)(problem, root)


@Program
def _settle(problem: Problem, root: Root) -> Root:
    """Exact Newton from a borrowed start, unless that is a poor one."""
    bounded, guess = root.boundary.applied_to(problem), root.multipliers
    geometry, value = measure(bounded), dual(guess, bounded) + _penalty(guess, bounded)
    # A guess that has run far toward a boundary leaves too few digits for Newton's method to use.
    moderate = guess @ geometry.gram.times(guess) < _WILDEST_GUESS**2
    usable = moderate & (lowest_feasible_value(bounded) <= value) & (value <= jnp.log(jnp.sum(bounded.base)))
    return _newton(problem, root._replace(multipliers=jnp.where(usable, guess, 0.0), geometry=geometry))


@Program
def with_hessian(problem: Problem, root: Root) -> Root:
    """With the geometry under the final weights, which derivatives, leverages and later searches need."""
    binding = problem.exact | (problem.considered & (root.multipliers != 0))
    return root._replace(
        geometry=root.geometry.under(*curvature(root.multipliers, root.boundary.applied_to(problem)), binding)
    )


def with_copies(root: Root, terms: Terms) -> Root:
    """A start for a batch, with the terms transposed, and in float32 for its first steps.

    That copy is whitened, so that collinearity does not use up its few digits.
    """
    return root._replace(copies=_copies.on_device(terms, root.geometry))


@Program
def _copies(terms: Terms, geometry: Geometry) -> tuple[Terms, Terms]:
    rough = (geometry.whitening.matrix @ (terms.dense - geometry.mean[:, None])).astype(jnp.float32)
    return BothWays(rough, rough.T), Terms(terms.dense.T)


def _confirmed(problem: Problem, root: Root, multipliers: Array, gradient: Array, steps: Array) -> Root:
    """Without exact Hessians, a search may confirm balance but never claims infeasibility."""
    balanced = root.geometry.error(gradient, problem) <= 1
    balanced &= jnp.all(jnp.abs(gradient) <= root.geometry.allowance(problem))
    status = jnp.where(balanced, Status.CONVERGED, Status.MAX_STEPS)
    return root._replace(multipliers=multipliers, status=status, steps=steps)


def _bfgs(problem: Problem, root: Root) -> Root:
    problem, geometry = root.boundary.applied_to(problem), root.geometry
    if root.copies is not None:
        problem = problem._replace(terms=BothWays(problem.terms.dense, root.copies[1].dense))
    exact = jax.value_and_grad(partial(dual, problem=problem))

    def rough(multipliers: Array) -> tuple[Array, Array]:
        assert root.copies is not None
        targets = geometry.whitening.whiten(problem.targets - geometry.mean)
        copy = Problem(
            root.copies[0],
            targets.astype(jnp.float32),
            problem.base.astype(jnp.float32),
            targets,
            problem.considered,
        )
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
    if root.copies is None:
        (multipliers, _), state = stage(start, False)
    else:  # as a loop, so that the solver is compiled once
        (multipliers, _), states = lax.scan(stage, start, jnp.array([True, False]))
        state = jax.tree.map(lambda by_stage: by_stage[-1], states)
    return _confirmed(problem, root, multipliers, state.gradient, state.iter_num)


def _lbfgs(problem: Problem, root: Root) -> Root:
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


def _newton(problem: Problem, root: Root, tol: float = 0.01) -> Root:
    """To balance, or to a proof that there is none. The geometry must be this problem's."""
    problem, geometry = root.boundary.applied_to(problem), root.geometry
    floor, margin = lowest_feasible_value(problem), BALANCE * geometry.spread + round_off(problem)

    def proves_infeasible(multipliers: Array, value: Array) -> Array:
        if problem.cap is None:  # a sum that underflowed is only known to be small
            value = jnp.maximum(value, _penalty(multipliers, problem) - LARGEST_SCORE)
        return value + jnp.abs(multipliers) @ margin < floor - 1e-9

    def error(multipliers: Array, value: Array, gradient: Array) -> Array:
        residual = _least_subgradient(multipliers, gradient, problem.tolerance)
        return jnp.where(proves_infeasible(multipliers, value), 0.0, geometry.error(residual, problem))

    k, start = problem.terms.width, root.multipliers
    means, slack = (
        problem.targets - jax.grad(dual)(start, problem),
        0.0 if problem.tolerance is None else problem.tolerance,
    )
    start += problem.considered * problem.terms.head_start(
        means, jnp.clip(means, problem.targets - slack, problem.targets + slack)
    )
    multipliers, state = Newton(
        jax.value_and_grad(partial(dual, problem=problem)),
        error,
        geometry.gram.with_ridge(jnp.where(geometry.spread > 0, 0.0, (geometry.mean - problem.targets) ** 2)),
        hessian=lambda multipliers: curvature(multipliers, problem)[1],
        movable=problem.considered & ~geometry.redundant(problem),
        penalty=problem.tolerance,
        # As many steps between Hessians as cost about the same as one.
        period=1 if problem.tolerance is not None else min(1 + k // 4, 3 + k // 12, 8),
        tol=tol,
    ).run(start, geometry.whitening, jnp.all(start == 0))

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
