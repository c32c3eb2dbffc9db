"""Running a weighting method on prepared data."""

from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ebjax.batch import Job
from ebjax.core.precision import compiled
from ebjax.core.status import Status
from ebjax.estimators.balancing import Entropy
from ebjax.estimators.design import Design, Fitted, Weighting
from ebjax.estimators.stratified import Stratified
from ebjax.frames.columns import Vector
from ebjax.frames.prepare import Prepared


def widened(by_term: Vector, design: Design) -> Any:
    """Values (..., terms), padded with zeros to the design's width."""
    return np.pad(by_term, [(0, 0)] * (by_term.ndim - 1) + [(0, len(design.origin) - by_term.shape[-1])])


@compiled("method")
def _fit(method: Weighting, design: Design) -> tuple[Any, ...]:
    ones = jnp.ones_like(design.sampling)
    fitted = method.fit(design, ones)
    weights, population = method.row_vector(design, ones, fitted)
    return fitted, weights, method.leverages(design, ones, fitted), population


@compiled("method")
def _start_for_batches(method: Weighting, design: Design, fitted: Fitted) -> Fitted:
    return method.start_for_batches(design, fitted)


@dataclass(frozen=True, eq=False)
class Solved:
    """A fit as arrays, whether or not it succeeded."""

    prepared: Prepared
    method: Weighting
    design: Design
    fitted: Fitted
    shares: Vector  # (N,), the weights, summing to 1 in each arm
    leverages: Vector  # (N,)
    population: float  # the target population's total

    @classmethod
    def run(cls, prepared: Prepared, method: Weighting, design: Design) -> "Solved":
        return cls(prepared, method, design, *_fit(method, design))

    def again(self, **changes: Any) -> "Solved":
        """The same rows and method, with some of the design replaced."""
        return self.run(self.prepared, self.method, self.design._replace(**changes))

    def without(self, dropped: Vector) -> "Solved":
        """The refit that leaves out these rows. It keeps every shape, so nothing is compiled."""
        return self.again(sampling=np.where(dropped[self.prepared.layout.rows], 0.0, self.design.sampling))

    @property
    def converged(self) -> bool:
        return bool(self.fitted.status == Status.CONVERGED)

    @property
    def basic_method(self) -> Weighting:
        return self.method.within if isinstance(self.method, Stratified) else self.method

    @property
    def is_entropy(self) -> bool:
        return isinstance(self.basic_method, Entropy)

    @cached_property
    def weights(self) -> Vector:
        """For the rows used, in their order, with each arm's summing to 1."""
        return self.prepared.layout.scatter(self.shares, len(self.prepared.rows))

    @cached_property
    def ess(self) -> Vector:
        arms = (
            self.shares[self.prepared.layout.arms == arm] for arm in range(len(self.prepared.arms.levels))
        )
        return np.array([shares.sum() ** 2 / np.einsum("i,i", shares, shares) for shares in arms])

    def roots(self) -> list[tuple[int, int, Any]]:
        """Each entropy solve, with its stratum and arm."""
        if self.prepared.layout.strata is None:
            return [(0, arm, root) for arm, root in self.fitted.detail.items()]
        places = [(fit, place) for fit in self.fitted.detail for place in range(len(fit.status))]
        return sorted(
            (stratum, arm, jax.tree.map(itemgetter(place), root))
            for stratum, (fit, place) in zip(self.prepared.layout.strata.tolist(), places, strict=True)
            for arm, root in fit.detail.items()
        )

    def start_for_batches(self) -> Fitted:
        return _start_for_batches(self.method, self.design, self.fitted)

    def job(self, function: Any, arguments: Any, most: int | None = None) -> Job:
        return Job(function, arguments, len(self.design.sampling), len(self.design.origin), most=most)
