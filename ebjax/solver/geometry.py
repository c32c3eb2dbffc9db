"""What counts as balanced: each term's scale, its round-off, its range, and whether others explain it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ebjax.solver.dual import Problem
from ebjax.solver.linalg import EPSILON, EPSILON_32, GRAM_RESOLUTION, Gram, Whitening

BALANCE = 1e-8  # allowed imbalance, in spreads
_WHITENED_BALANCE = 1e-7  # the same for what is left of a term after regression on the others
_MOST_ROUNDING = 1e-4  # in spreads: a larger residual is a constraint, however large the values
_FAR_OUT = 1e3  # in spreads
_VANISHING_SCORE = 60.0


def round_off(problem: Problem) -> Array:
    """Per term, the gap to the target that float64 cannot tell from none."""
    # A value near zero may be a difference of ordinary ones.
    stored = jnp.abs(problem.origin) + problem.terms.magnitudes()
    return EPSILON * (16 * stored + 64 * jnp.abs(problem.targets))


def summing_error(problem: Problem) -> Array:
    """The mean of many equal values can miss that value by far more than one rounding."""
    return 1e-10 * jnp.abs(problem.origin + problem.targets) + round_off(problem)


class Geometry(NamedTuple):
    spread: Array  # (k,), a scale that one outlier cannot inflate
    rounding: Array  # (k,), the error that storing the term may have left in it
    mean: Array  # (k,)
    gram: Gram  # about `mean`
    whitening: Whitening  # of `gram`

    def under(self, mean: Array, gram: Gram, among: Array) -> Geometry:
        """With these moments, factorised `among` some terms."""
        return self._replace(
            mean=mean, gram=gram, whitening=gram.factorised(among, _noise(self.rounding, gram))
        )

    def redundant(self, problem: Problem) -> Array:
        return problem.exact & ~self.whitening.kept

    def unexplained(self, imbalance: Array, problem: Problem) -> Array:
        """The part of each redundant term's imbalance that no multipliers can move."""
        return jnp.where(self.redundant(problem), self.whitening.residuals(imbalance), 0.0)

    def error(self, imbalance: Array, problem: Problem) -> Array:
        """The imbalance that multipliers can still remove; 1 is the most that counts as balance."""
        movable = jnp.where(problem.considered, imbalance - self.unexplained(imbalance, problem), 0.0)
        allowed = BALANCE * self.spread + 64 * EPSILON * jnp.abs(problem.targets)
        by_term = jnp.abs(movable) / (allowed + 1e-200)  # finite for a constant term too
        return jnp.max(jnp.append(by_term, jnp.abs(self.whitening.whiten(imbalance)) / _WHITENED_BALANCE))

    def allowance(self, problem: Problem) -> Array:
        """The imbalance that each term may keep in returned weights."""
        whitening = self.whitening
        inherited = jnp.sqrt(whitening.inherited(_noise(self.rounding, self.gram) ** 2))
        # Rounding excuses only what the rows show of it: an exact dependence must hold for the targets too.
        seen = jnp.abs(whitening.variances) + GRAM_RESOLUTION * whitening.inherited(self.gram.diagonal)
        excused = jnp.minimum(jnp.minimum(inherited, 10 * jnp.sqrt(seen)), _MOST_ROUNDING * self.spread)
        extra = jnp.where(self.redundant(problem), excused, 0.0)
        return jnp.where(problem.considered, BALANCE * self.spread + round_off(problem) + extra, jnp.inf)


def _noise(rounding: Array, gram: Gram) -> Array:
    return jnp.sqrt(rounding**2 + GRAM_RESOLUTION * gram.diagonal)


def measure(problem: Problem) -> Geometry:
    """The geometry under the base weights."""

    def describe(
        values: Array, counts: Array, target: Array, origin: Array, negligible: Array
    ) -> tuple[Array, ...]:
        gaps = jnp.abs(values - target)
        counted = jnp.where(gaps > negligible, counts, 0.0)
        usual = jnp.where(gaps <= _mean(gaps, counted) * (1 + 1e-9), counted, 0.0)
        rounded = jnp.any((counts > 0) & _may_be_rounded(values + origin))
        return _mean(gaps, usual), rounded

    terms, targets, negligible = problem.terms, problem.targets, round_off(problem)
    typical_gap, rounded = terms.each(describe, 1.0 * (problem.base > 0), targets, problem.origin, negligible)

    # A far-out row would make every term it touches look collinear. Shrinking its weight changes no
    # linear dependence, and keeps it from inflating the SD.
    reach = jnp.where(
        (typical_gap > 0) & (jnp.arange(len(targets)) < terms.width), 1 / (_FAR_OUT * typical_gap), 0.0
    )
    far = terms.largest(lambda value, target, reach: jnp.abs(value - target) * reach, targets, reach)
    weights = problem.base / jnp.maximum(far, 1.0) ** 2
    mean, gram = terms.moments(weights / jnp.sum(weights))

    spread = jnp.minimum(typical_gap, jnp.sqrt(gram.diagonal))
    size = jnp.abs(problem.origin + targets) + 2 * typical_gap
    single = jnp.where(rounded, jnp.minimum(4 * EPSILON_32 * size, _MOST_ROUNDING * spread), 0.0)
    rounding = single + negligible + 64 * EPSILON * jnp.abs(mean)
    return Geometry(spread, rounding, mean, gram, gram.factorised(problem.exact, _noise(rounding, gram)))


def depth(problem: Problem) -> Array:
    """From each target to the nearer end of its term's range; negative beyond it."""
    low, high = problem.terms.each(_range, 1.0 * (problem.base > 0))
    return jnp.minimum(problem.targets - low, high - problem.targets)


def _mean(values: Array, counts: Array) -> Array:
    return jnp.sum(jnp.where(counts > 0, values * counts, 0.0)) / jnp.maximum(jnp.sum(counts), 1.0)


def _range(values: Array, counts: Array) -> tuple[Array, Array]:
    return jnp.min(jnp.where(counts > 0, values, jnp.inf)), jnp.max(jnp.where(counts > 0, values, -jnp.inf))


def _may_be_rounded(values: Array) -> Array:
    """Whether values may have been through float32. Whole numbers, such as cubed years, are exact."""
    return jnp.abs(values - jnp.round(values)) > 4 * EPSILON * jnp.maximum(jnp.abs(values), 1e-290)


class Boundary(NamedTuple):
    """Where a target is at the very end of a term's range, the rows away from that end must get weight 0."""

    support: Array  # (n,), the rows that may have weight
    multipliers: Array  # (k,), finite stand-ins for infinite ones; 0 for a term that is not at an end
    targets: Array  # (k,), each moved onto the end that it misses only by round-off

    @classmethod
    def none(cls, problem: Problem) -> Boundary:
        return cls(jnp.ones(problem.terms.rows, bool), jnp.zeros_like(problem.targets), problem.targets)

    def carried_to(self, problem: Problem) -> Boundary:
        """For a problem on the same rows: this boundary if its targets have not moved, else none."""
        unmoved = problem.exact & (jnp.abs(problem.targets - self.targets) <= round_off(problem))
        holds = jnp.all(unmoved | (self.multipliers == 0))
        return Boundary(self.support | ~holds, self.multipliers * holds, problem.targets)

    def applied_to(self, problem: Problem) -> Problem:
        return problem._replace(base=problem.base * self.support, targets=self.targets)


def find_boundary(problem: Problem) -> Boundary:
    """Newton's method would rule these rows out too, but slowly and never to exactly 0.

    It is left the boundaries that only several terms together reveal.
    """
    negligible, present = round_off(problem), problem.base > 0
    ends, steps = problem.terms.each(
        _end_reached, 1.0 * present, problem.targets, negligible, summing_error(problem)
    )
    ends, pinned = jnp.where(problem.exact, ends, problem.targets), problem.exact & jnp.isfinite(steps)
    limits = jnp.where(pinned, negligible, jnp.inf)
    on_ends = problem.terms.largest(lambda value, end, limit: jnp.abs(value - end) - limit, ends, limits) <= 0
    shared = jnp.any(
        on_ends & present
    )  # ends that no row reaches at once are for the solver to prove infeasible
    shared &= problem.floor is None  # which no row may go below
    return Boundary(on_ends | ~shared, jnp.where(pinned & shared, _VANISHING_SCORE / steps, 0.0), ends)


def _end_reached(
    values: Array, counts: Array, target: Array, negligible: Array, summing: Array
) -> tuple[Array, Array]:
    """The end of the range that the target is at, and the step from it to the next value.

    Away from the ends, the target itself and an infinite step.
    """
    low, high = _range(values, counts)
    end, span = jnp.where(target - low < high - target, low, high), high - low
    near = jnp.where(span <= negligible, summing, jnp.minimum(summing, negligible + BALANCE * span / 10))
    inside = (target > low + negligible) & (target < high - negligible)  # which is feasible as it is
    gaps, reached = jnp.abs(values - end), (jnp.abs(target - end) <= near) & ~inside
    step = jnp.min(jnp.where((counts > 0) & (gaps > negligible), gaps, jnp.inf))
    return jnp.where(reached, end, target), jnp.where(reached, jnp.where(end == low, step, -step), jnp.inf)
