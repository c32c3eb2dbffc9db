"""Entropy balancing: of arms to a target population, of a sample to given figures, or across a dose."""

from dataclasses import dataclass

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

    @property
    def has_targets(self) -> bool:
        return True

    @property
    def reads_terms(self) -> bool:
        return True

    def problems(self, data: Data) -> dict[int, Problem]:
        return {
            arm: Problem(
                data.arms.blocks[arm], targets, base, data.origin, data.considered, data.tolerance, cap
            )
            for arm, (targets, base, cap) in _constraints(self, data).items()
        }

    def fit(self, data: Data, start: Fitted | None = None, thorough: bool = True) -> Fitted:
        roots = {}
        for arm, problem in constant(self.problems(data)).items():
            root = find_root(problem, None if start is None else start.detail[arm], self.solver, thorough)
            roots[arm] = with_hessian(problem, root)  # which compilation drops, if nothing uses it
        statuses = [root.status for root in roots.values()]
        return Fitted(worst(*statuses) if len(roots) > 1 else statuses[0], roots)

    def start_for_batches(self, data: Data, fitted: Fitted) -> Fitted:
        blocks, plain = data.arms.blocks, data.tolerance is None and data.max_weight is None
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
def _constraints(weigher: Entropy, data: Data) -> dict[int, tuple[Array, Array, Array | None]]:
    """The targets, base weights and caps of each arm to balance."""
    split, targets = data.arms.split, weigher.targets(data.arms, data.mass)
    targets += 0.0 if data.shift is None else data.shift
    bases = split(data.mass if data.base is None else data.mass * data.base)
    caps: list[Array | None] = [None] * len(bases)
    if data.max_weight is not None:
        counts = split((data.sampling > 0) * (1.0 if data.row_weights is None else data.row_weights))
        even = jnp.concatenate(list(map(normalised, counts))) * (
            1.0 if data.cap_factors is None else data.cap_factors
        )
        caps = [*split(data.max_weight * even)]
    return {arm: (targets, bases[arm], caps[arm]) for arm in range(len(bases)) if weigher.reweights(arm)}


@dataclass(frozen=True)
class Calibrate(Entropy):
    """One sample, balanced to constants, which are the data's `shift`."""

    def targets(self, terms: ByArm, population: Array) -> Array:
        return jnp.zeros(())


@dataclass(frozen=True)
class Dose(Entropy):
    """One sample, whose terms are the dose, the covariates, and the dose times each covariate.

    The means of dose and covariates are kept, and their covariances become zero.
    """

    covariates: int = 0

    def targets(self, terms: ByArm, population: Array) -> Array:
        (block,), shares, p = terms.blocks, normalised(population), self.covariates
        means = block.sums(shares)
        covariances = block.sums(shares * (block.dense[0] - means[0]))
        return means.at[1 + p : 1 + 2 * p].add(-covariances[1 : 1 + p])
