"""Derivatives of a minimiser by the implicit function theorem, in either mode and to any order."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from ebjax.runtime.programs import Tree, constant
from ebjax.solver.linalg import Gram, Whitening

Objective = Callable[[Array, Tree], Array]  # of parameters and inputs


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def minimiser(objective: Objective, inputs: Tree, found: Array, hessian: Whitening) -> Array:
    """`found`, which minimises `objective(., inputs)`, as a differentiable function of `inputs`.

    Parameters that the factorised `hessian` drops, being redundant or not binding, stay where they are.
    """
    return found


@partial(minimiser.defjvp, symbolic_zeros=True)
def _minimiser_jvp(objective: Objective, primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    inputs, found, hessian = primals
    params, gradient = minimiser(objective, inputs, found, hessian), jax.grad(objective)

    # Only inputs that move get a tangent: a zero one for the terms would be a whole matrix.
    leaves, structure = jax.tree.flatten(inputs)
    moves = {
        i: move for i, move in enumerate(jax.tree.leaves(tangents[0])) if not isinstance(move, SymbolicZero)
    }

    def gradient_at(moved: dict[int, Array]) -> Array:
        return gradient(
            params, jax.tree.unflatten(structure, [moved.get(i, leaf) for i, leaf in enumerate(leaves)])
        )

    def hessian_times(vector: Array) -> Array:
        product = jax.jvp(lambda at: gradient(at, inputs), (params,), (vector * hessian.kept,))[1]
        return product * hessian.kept

    _, push = jax.jvp(gradient_at, ({i: leaves[i] for i in moves},), (moves,))
    push = jnp.where(hessian.kept, -push, 0.0)
    return params, lax.custom_linear_solve(hessian_times, push, lambda _, b: hessian.solve(b), symmetric=True)


def minimum_of(
    objective: Objective, inputs: Tree, start: Array, curvature: Callable[[Array, Tree], Gram] | None = None
) -> Array:
    """The minimiser of a small convex problem, by damped Newton steps; NaN unless it is finite and unique.

    `curvature` is the objective's Hessian, where that takes less memory than autodiff would.
    """
    fixed = constant(inputs)

    def step(state: tuple[Array, Array, Whitening, Array]) -> tuple[Array, Array, Whitening, Array]:
        at, _, _, steps = state
        (value, slopes), curve = jax.linearize(
            lambda params: jax.value_and_grad(objective)(params, fixed), at
        )
        gram = Gram(jax.vmap(curve)(jnp.eye(len(at)))[1]) if curvature is None else curvature(at, fixed)
        hessian = gram.factorised()
        move, ceiling = -hessian.solve(slopes), value + 1e-12 * (1 + jnp.abs(value))
        size = lax.while_loop(
            lambda size: ~(objective(at + size * move, fixed) <= ceiling) & (size > 1e-9),
            lambda size: size / 2,
            1.0,
        )
        return at + size * move, jnp.max(jnp.abs(move)), hessian, steps + 1

    # Toward an infinite minimiser the steps never shrink. They stop before round-off can hide that.
    first = (
        constant(start),
        jnp.full((), jnp.inf),
        Whitening(jnp.eye(len(start)), *jnp.ones((2, len(start)))),
        jnp.array(0),
    )
    found, last, hessian, _ = lax.while_loop(lambda state: (state[1] > 1e-9) & (state[3] < 28), step, first)
    return minimiser(objective, inputs, found, hessian) * jnp.where(
        (last <= 1e-7) & jnp.all(hessian.kept), 1.0, jnp.nan
    )
