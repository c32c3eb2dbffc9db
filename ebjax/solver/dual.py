"""The entropy-balancing problem and its dual (Hainmueller 2012)."""

import enum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.scipy.special import logsumexp

from ebjax.runtime.programs import Leaf
from ebjax.solver.linalg import Gram
from ebjax.solver.terms import Terms

# exp() of this is finite, and far above anything a descent step can accept.
LARGEST_SCORE = 600.0


class Status(enum.IntEnum):
    """How a solve ended: a value, so that one failure does not stop a batch. Traced, it is an integer."""

    CONVERGED = 0
    MAX_STEPS = 1
    INFEASIBLE = 2
    INVALID_INPUT = 3
    NO_OVERLAP = 4  # propensity methods: a target row has no chance of being in the other arm


class Problem(NamedTuple):
    """Find the weights nearest to `base`, in relative entropy, under which `terms` average `targets`."""

    terms: Terms
    targets: Leaf  # (k,), less `origin`; apart from the terms, which replicates share
    base: Leaf  # (n,), 0 to drop a row
    origin: Leaf  # (k,), only says how much round-off the terms carry
    considered: Leaf  # (k,), False for a term to leave unbalanced
    tolerance: Leaf | None = None  # (k,), allowed distance from each target
    cap: Leaf | None = None  # (n,), largest weight of each row
    floor: Leaf | None = None  # (n,), the smallest; only with a cap, which may be 1

    @property
    def exact(self) -> Array:
        """The terms that must meet their targets exactly."""
        return self.considered if self.tolerance is None else self.considered & (self.tolerance == 0)


class Tilt(NamedTuple):
    """The base weights, tilted by some multipliers."""

    value: Array  # (), the dual there
    mass: Array  # (n,), proportional to the weights
    free: Array  # (n,), the same, but 0 for rows at a bound
    total: Array  # (), of the mass

    @property
    def weights(self) -> Array:
        return self.mass * (1 / self.total)


def tilt(multipliers: Array, problem: Problem) -> Tilt:
    """Weights proportional to q exp(-multipliers . (c - m)), and the log of their normaliser.

    No maximum is subtracted. Scores are centred on the targets, so for a feasible problem the sum stays
    between min q and sum q along any descent; overflow only marks a step as too long.
    """
    scores = multipliers @ problem.targets - problem.terms.scores(multipliers)
    if problem.cap is not None:
        return _tilt_within(scores, problem.base, problem.cap, problem.floor)
    mass = problem.base * jnp.exp(jnp.minimum(scores, LARGEST_SCORE))
    total = jnp.sum(mass)
    return Tilt(jnp.log(total), mass, mass, total)


@jax.custom_jvp
def dual(multipliers: Array, problem: Problem) -> Array:
    """The objective. Its gradient is the targets less the weighted means, so its minimiser balances."""
    return tilt(multipliers, problem).value


@partial(dual.defjvp, symbolic_zeros=True)
def _dual_jvp(primals: tuple[Array, Problem], tangents: tuple[Array, Problem]) -> tuple[Array, Array]:
    """Plain autodiff rescales every row before it sums them, which takes far longer."""
    if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents[1])):
        raise NotImplementedError("The dual is differentiated in its multipliers; its gradient, in anything.")
    (value, mass, _, total), problem = tilt(*primals), primals[1]
    return value, (problem.targets - problem.terms.sums(mass) / total) @ tangents[0]


def curvature(multipliers: Array, problem: Problem) -> tuple[Array, Gram]:
    """The mean of the free rows, and `jax.hessian(dual)`, which would need a copy of all the terms."""
    _, _, free, total = tilt(multipliers, problem)
    return problem.terms.moments(free * (1 / total))


def lowest_feasible_value(problem: Problem) -> Array:
    """The dual of a feasible problem never falls below this, minus the largest possible divergence."""
    ceiling = 1.0 if problem.cap is None else jnp.minimum(problem.cap, 1.0)
    return jnp.log(jnp.min(jnp.where(problem.base > 0, problem.base / ceiling, jnp.inf)))


def _tilt_within(scores: Array, base: Array, cap: Array, floor: Array | None) -> Tilt:
    """Rows that would pass a bound sit at it, and the others share what is left."""
    present = base > 0
    log_mass = scores + jnp.log(jnp.where(present, base, 1.0))

    def share_out(
        sides: Array, log_mass: Array, cap: Array, floor: Array | None
    ) -> tuple[Array, Array, Array]:
        """The weights of the rows at a bound, those of the others, and the log of what divides theirs."""
        held = jnp.where(sides > 0, cap, 0.0 if floor is None else jnp.where(sides < 0, floor, 0.0))
        level = logsumexp(log_mass, where=present & (sides == 0)) - jnp.log(1 - jnp.sum(held))
        return held, jnp.exp(jnp.where(present & (sides == 0), log_mass - level, -jnp.inf)), level

    fixed = lax.stop_gradient((log_mass, cap, floor))

    def settle(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Whichever side is overstepped by more in all stays so in the solution (Bitran and Hax 1981)."""
        sides, free = state[0], share_out(state[0], *fixed)[1]
        over = jnp.maximum(free - fixed[1] * (1 + 1e-13), 0.0)
        under = (
            0.0
            if fixed[2] is None
            else jnp.where(present & (sides == 0), jnp.maximum(fixed[2] * (1 - 1e-13) - free, 0.0), 0.0)
        )
        moves = jnp.where(jnp.sum(over) >= jnp.sum(under), 1 * (over > 0), -1 * (under > 0)).astype(jnp.int8)
        return sides + moves, jnp.any(moves != 0)

    sides, _ = lax.while_loop(
        lambda state: state[1], settle, (jnp.zeros(len(base), jnp.int8), jnp.array(True))
    )
    held, free, level = share_out(sides, log_mass, cap, floor)
    value = (1 - jnp.sum(held)) * level + held @ (log_mass - jnp.log(jnp.where(sides != 0, held, 1.0)))
    if floor is not None:
        value = jnp.where((present @ floor > 1) | jnp.any(present & (floor > cap)), -jnp.inf, value)
    return Tilt(value, held + free, free, jnp.ones(()))
