"""Entropy balancing: of arms to a target population, of a sample to given figures, or across a dose."""

from dataclasses import dataclass, field

import jax.numpy as jnp
from jax import Array

from ebjax.runtime.programs import Program, constant
from ebjax.solver.dual import Problem
from ebjax.solver.search import Root, find_root, leverages_at, tilt_at, with_copies, with_hessian
from ebjax.weights.layout import ByArm
from ebjax.weights.weigher import Data, Fitted, Weigher, Weights, normalised, worst

INSIDE = (
    1 - 1e-8
)  # tolerances are met from inside by more than the solver's own error, so that they hold exactly
_MOST_COPIED = 2**26  # entries, whose copies take 1 GiB


@dataclass(frozen=True)
class Entropy(Weigher):
    """Balance every arm but the focal one to the target population's means."""

    solver: str = "newton"
    focal_too: bool = field(default=False, kw_only=True)  # as when some of its outcomes are missing

    def reweights(self, arm: int) -> bool:
        return self.focal_too or arm != self.focal

    @property
    def has_targets(self) -> bool:
        return True

    @property
    def reads_terms(self) -> bool:
        return True

    def problems(self, data: Data) -> dict[int, Problem]:
        return {
            arm: Problem(
                data.arms.blocks[arm], targets, base, data.origin, data.considered, data.tolerance, *bounds
            )
            for arm, (targets, base, *bounds) in _constraints(self, data).items()
        }

    def fit(self, data: Data, start: Fitted | None = None, thorough: bool = True) -> Fitted:
        roots = {}
        for arm, problem in constant(self.problems(data)).items():
            root = find_root(problem, None if start is None else start.detail[arm], self.solver, thorough)
            roots[arm] = with_hessian(problem, root)  # which compilation drops, if nothing uses it
        statuses = [root.status for root in roots.values()]
        return Fitted(worst(*statuses) if len(roots) > 1 else statuses[0], roots)

    def start_for_batches(self, data: Data, fitted: Fitted) -> Fitted:
        blocks, plain = (
            data.arms.blocks,
            data.tolerance is None and not data.bounded and data.arms.blocks[0].quasi_newton,
        )
        if not plain or self.solver != "newton" or sum(block.dense.size for block in blocks) > _MOST_COPIED:
            return fitted
        return fitted._replace(
            detail={arm: with_copies(root, blocks[arm]) for arm, root in fitted.detail.items()}
        )

    def roots(self, fitted: Fitted) -> list[dict[int, Root]]:
        return [fitted.detail]

    def weigh(self, data: Data, fitted: Fitted) -> Weights:
        found = {
            arm: tilt_at(fitted.detail[arm], problem)[1].weights
            for arm, problem in self.problems(data).items()
        }
        return Weights(_with_focal(found, data), self.population(data))

    def leverages(self, data: Data, fitted: Fitted) -> Array:
        found = {
            arm: leverages_at(fitted.detail[arm], problem) for arm, problem in self.problems(data).items()
        }
        return _with_focal(found, data)


def _with_focal(balanced: dict[int, Array], data: Data) -> Array:
    masses = enumerate(data.arms.split(data.mass))
    return jnp.concatenate([balanced[arm] if arm in balanced else normalised(mass) for arm, mass in masses])


@Program
def _constraints(weigher: Entropy, data: Data) -> dict[int, tuple[Array, ...]]:
    """The targets, base weights, and any caps and floors, of each arm to balance."""
    split, targets = data.arms.split, weigher.targets(data.arms, data.mass)
    targets += 0.0 if data.shift is None else data.shift
    vectors = map(split, [data.mass if data.base is None else data.mass * data.base, *_bounds(data)])
    return {
        arm: (targets, *own) for arm, own in enumerate(zip(*vectors, strict=True)) if weigher.reweights(arm)
    }


def _bounds(data: Data) -> list[Array]:
    def shares(mass: Array) -> Array:
        return jnp.concatenate(list(map(normalised, data.arms.split(mass))))

    if not data.bounded:
        return []
    by_rows, by_sampling = (1.0, 1.0) if data.limit_factors is None else data.limit_factors
    even = shares(data.counts) * by_rows
    cap, floor = (
        1 + even if data.max_weight is None else data.max_weight * even,
        even * (0.0 if data.min_weight is None else data.min_weight),
    )
    if data.ratio_bounds is not None:
        low, high = data.ratio_bounds[:, None] * shares(data.mass) * by_sampling
        return [jnp.minimum(cap, high), jnp.maximum(floor, low)]
    return [cap] if data.min_weight is None else [cap, floor]


@dataclass(frozen=True)
class Calibrate(Entropy):
    """One sample, balanced to given figures."""

    known_size: bool = False  # whether the population's size is given too, as the sum of the sampling weights

    def targets(self, terms: ByArm, population: Array) -> Array:
        assert terms.targets is not None
        return terms.targets

    def population(self, data: Data) -> Array:
        return normalised(data.mass) * jnp.sum(data.sampling) if self.known_size else data.mass


@dataclass(frozen=True)
class Dose(Entropy):
    """One sample, whose terms are the dose's powers, the covariates, and each power times each covariate.

    The means of powers and covariates are kept, and their covariances become zero.
    """

    covariates: int = 0
    powers: int = 1

    def targets(self, terms: ByArm, population: Array) -> Array:
        (block,), shares, first = terms.blocks, normalised(population), self.powers + self.covariates
        means = block.sums(shares)
        covariances = [
            block.sums(shares * (block.dense[j] - means[j]))[self.powers : first] for j in range(self.powers)
        ]
        return means.at[first : first + self.powers * self.covariates].add(-jnp.concatenate(covariances))
