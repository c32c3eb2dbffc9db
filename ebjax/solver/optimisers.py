"""Newton's method as a jaxopt solver, and jaxopt's L-BFGS.

No other module imports jaxopt, and this one is imported only to trace a program.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ebjax.runtime.programs import choose, only_if
from ebjax.solver.linalg import EPSILON, GRAM_RESOLUTION, Gram, Whitening

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", message="JAXopt is no longer maintained")
    import jaxopt
    import jaxopt.base

_RIDGE = 5 * GRAM_RESOLUTION
_PATIENCE = 50  # a problem that takes more iterations is hard, and gets every Hessian exact

Error = Callable[[Array, Array, Array], Array]  # of params, value and gradient; up to 1 is good enough


class NewtonState(NamedTuple):
    iter_num: Array
    value: Array  # with the penalty
    gradient: Array  # without it
    error: Array
    whitening: Whitening  # of the Hessian, or of an approximation to it
    direction: Array
    size: Array  # the share of `direction` to try next
    age: Array  # steps taken since the Hessian was exact
    stalled: Array


@dataclass(eq=False)
class Newton(jaxopt.base.IterativeSolver):
    """Damped Newton for a convex function, with BFGS updates between exact Hessians.

    An iteration is one evaluation, after which the step is taken or shortened. With no inner line
    search, one hard problem in a batch does not make the others wait.
    """

    value_and_grad: Callable[[Array], tuple[Array, Array]]
    error: Error
    metric: Gram  # says how long a step is
    hessian: Callable[[Array], Gram] | None = None  # without it, BFGS alone
    movable: Array | None = None  # (k,), the parameters that exact steps may change
    penalty: Array | None = None  # (k,), weights of an L1 penalty
    period: int = 1  # steps per exact Hessian
    epsilon: Array | float = EPSILON  # of the objective's arithmetic
    tol: Array | float = 1.0
    maxiter: int = 1000
    jit: bool = False  # the caller compiles the whole search

    def init_state(self, params: Array, whitening: Whitening, exact: Array | bool) -> NewtonState:
        """`exact` says that `whitening` belongs to the Hessian at `params`.

        The first iteration takes no step, and evaluates `params`: so the objective is compiled once.
        """
        zeros, infinity = jnp.zeros_like(params), jnp.array(jnp.inf, float)
        age = jnp.where(exact & (self.penalty is None), 0, self.period) - 1
        return NewtonState(
            jnp.array(0), infinity, zeros, infinity, whitening, zeros, jnp.zeros(()), age, jnp.array(False)
        )

    def update(self, params: Array, state: NewtonState) -> jaxopt.OptStep:
        if self.hessian is not None:
            period = jnp.where(state.iter_num < _PATIENCE, self.period, 1)
            due = (state.age >= period) & self._unfinished(state)
            state = only_if(due, lambda: self._with_exact_hessian(params, state), state)
        step = state.size * state.direction
        trial = params + step
        value, gradient = self.value_and_grad(trial)
        value += self._penalty(trial)
        error = self.error(trial, value, gradient)

        promised = state.gradient @ step + self._penalty(trial) - self._penalty(params)
        size_of_scores = jnp.abs(trial) @ jnp.sqrt(self.metric.diagonal)
        round_off = 64 * self.epsilon * (1 + jnp.abs(state.value) + size_of_scores)
        descends = (value <= state.value + 1e-4 * promised + round_off) & jnp.isfinite(error)
        # Once good enough, a step that gains nothing has met round-off.
        spent = (state.error <= 1) & ~(error < 0.7 * state.error)

        whitening = state.whitening
        if self.hessian is None or self.period > 1:
            whitening = whitening.updated(step, gradient - state.gradient, -state.size * state.gradient)
        direction = -whitening.solve(gradient)
        size = self._trusted_size(trial, direction)
        taken = NewtonState(
            state.iter_num + 1, value, gradient, error, whitening, direction, size, state.age + 1, spent
        )
        shortened = state._replace(
            iter_num=state.iter_num + 1,
            size=state.size * jnp.where(value < state.value + 10, 0.5, 0.2),
            age=jnp.where((state.age > 1) | (state.iter_num == 1), self.period, state.age),
            stalled=spent | (state.size < 1e-40),
        )
        accepted = (descends & ~spent) | (state.iter_num == 0)
        return jaxopt.OptStep(*choose(accepted, (trial, taken), (params, shortened)))

    def run(self, init_params: Array, *args: Any) -> jaxopt.OptStep:
        return _iterate(
            self, jaxopt.OptStep(init_params, self.init_state(init_params, *args)), self._unfinished
        )

    def _unfinished(self, state: NewtonState) -> Array:
        return (state.error > self.tol) & (state.iter_num < self.maxiter) & ~state.stalled

    def _penalty(self, params: Array) -> Array | float:
        return 0.0 if self.penalty is None else self.penalty @ jnp.abs(params)

    def _trusted_size(self, params: Array, direction: Array) -> Array:
        """Where the Hessian is nearly singular, let the parameters grow only geometrically."""
        here, ahead = (
            jnp.sqrt(jnp.abs(vector @ self.metric.times(vector))) for vector in (params, direction)
        )
        return jnp.minimum(1.0, (8 + 2 * here) / ahead)

    def _with_exact_hessian(self, params: Array, state: NewtonState) -> NewtonState:
        assert self.hessian is not None and self.movable is not None
        hessian = self.hessian(params)
        hessian = hessian.with_ridge(_RIDGE * (hessian.diagonal + self.metric.diagonal))
        if self.penalty is None:
            whitening = hessian.factorised(self.movable, jnp.zeros_like(params))
            direction = -whitening.solve(state.gradient)
        else:
            whitening = state.whitening
            direction = _penalised_step(params, state.gradient, hessian, self.penalty, self.movable)
        size = self._trusted_size(params, direction)
        return state._replace(whitening=whitening, direction=direction, size=size, age=jnp.array(0))


def _iterate(solver: Any, first: jaxopt.OptStep, unfinished: Callable[[Any], Array]) -> jaxopt.OptStep:
    """jaxopt's own loop traces `update` twice, which doubles the time to compile."""
    return lax.while_loop(lambda at: unfinished(at.state), lambda at: solver.update(*at), first)


class _ActiveSet(NamedTuple):
    point: Array
    signs: Array  # 0 for a term that is held at zero, or has no penalty
    changed: Array
    rounds: Array


def _penalised_step(params: Array, gradient: Array, hessian: Gram, penalty: Array, movable: Array) -> Array:
    """Minimise the quadratic model plus the penalty exactly, by an active set.

    Each round solves on the active terms with their signs fixed, and stops at the first that reaches
    zero, unless zeroing all that cross does better. From the minimum of a set, every term that violates
    its bound enters.
    """
    smooth = penalty == 0

    def model(point: Array) -> Array:
        return (gradient + hessian.times(point - params) / 2) @ (point - params) + penalty @ jnp.abs(point)

    def improve(state: _ActiveSet) -> _ActiveSet:
        point, signs, _, rounds = state
        slope = gradient + hessian.times(point - params)
        active = movable & (smooth | (signs != 0))
        move = -hessian.factorised(active, jnp.zeros_like(point)).solve(slope + penalty * signs)
        to_zero = jnp.where(signs * move < 0, -point / move, jnp.inf)
        size = jnp.minimum(jnp.min(to_zero), 1.0)
        first = jnp.where(to_zero <= size, 0.0, point + size * move)
        all_at_once = jnp.where(to_zero <= 1, 0.0, point + move)
        leap = model(all_at_once) < model(first)
        point, leaving = jnp.where(leap, all_at_once, first), to_zero <= jnp.where(leap, 1.0, size)
        slope = gradient + hessian.times(point - params)
        entering = ~jnp.any(leaving) & movable & ~active & (jnp.abs(slope) > penalty * (1 + 1e-11))
        signs = jnp.where(entering, -jnp.sign(slope), jnp.where(leaving, 0.0, signs))
        return _ActiveSet(point, signs, jnp.any(leaving | entering), rounds + 1)

    start = _ActiveSet(params, jnp.where(smooth, 0.0, jnp.sign(params)), jnp.array(True), jnp.array(0))
    most = 20 + 4 * min(len(params), 500)
    return lax.while_loop(lambda state: state.changed & (state.rounds < most), improve, start).point - params


def lbfgs(
    fun: Callable[[Array], Array], error: Error, start: Array, whitening: Whitening
) -> tuple[Array, ...]:
    """The minimiser by `jaxopt.LBFGS`, in whitened coordinates; the gradient there; and the evaluations."""

    def evaluate(whitened: Array) -> tuple[tuple[Array, tuple[Array, Array]], Array]:
        params = start + whitening.colour(whitened)
        value, gradient = jax.value_and_grad(fun)(params)
        return (value, (gradient, error(params, value, gradient))), whitening.whiten(gradient)

    options = {"value_and_grad": True, "has_aux": True, "unroll": False}
    # The last steps gain less than the value's round-off, which an exact test of descent would refuse.
    search = jaxopt.BacktrackingLineSearch(
        evaluate, condition="wolfe", c2=1.0, decrease_factor=0.3, tol=1e-13, **options
    )
    solver = jaxopt.LBFGS(evaluate, linesearch=search, linesearch_init="max", history_size=20, **options)

    def unfinished(state: Any) -> Array:
        return (
            (state.aux[1] > 0.1)
            & (state.iter_num < 100 + 5 * min(len(start), 100))
            & ~state.failed_linesearch
        )

    zeros = jnp.zeros_like(whitening.whiten(start))
    whitened, state = _iterate(solver, jaxopt.OptStep(zeros, solver.init_state(zeros)), unfinished)
    return start + whitening.colour(whitened), state.aux[0], state.num_fun_eval.astype(int)
