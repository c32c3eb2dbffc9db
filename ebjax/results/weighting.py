"""A weigher, run on prepared rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ebjax.frames.prepare import Prepared
from ebjax.runtime.machine import Vector
from ebjax.runtime.programs import Program
from ebjax.solver.dual import Status
from ebjax.solver.search import Root
from ebjax.weights.weigher import Data, Fitted, Weigher, Weights


@Program
def _weigh(weigher: Weigher, data: Data, fitted: Fitted) -> tuple[Array, Array, Array]:
    weights = weigher.weigh(data, fitted)
    return weights.shares, weigher.leverages(data, fitted), jnp.sum(weights.population)


@Program
def _weights(weigher: Weigher, data: Data, fitted: Fitted) -> Weights:
    return weigher.weigh(data, fitted)


@dataclass(frozen=True, eq=False)
class Weighting:
    """A fit as arrays, whether or not it succeeded. All but the terms are on the host."""

    prepared: Prepared
    weigher: Weigher
    data: Data
    fitted: Fitted
    total: float | None = None  # what each arm's weights sum to, if not the target population's total

    @classmethod
    def run(cls, prepared: Prepared, weigher: Weigher, data: Data, total: float | None = None) -> Weighting:
        return cls(prepared, weigher, data, weigher.fit(data), total)

    def refit(self, **changes: Any) -> Weighting:
        """The same rows and weigher, with some of the data replaced. Shapes stay, so little is compiled."""
        data = self.data._replace(**changes)
        # A small problem solves afresh in less time than it takes to compile a start.
        start = self.fitted if self.converged and len(data.sampling) > 8192 else None
        return Weighting(self.prepared, self.weigher, data, self.weigher.fit(data, start), self.total)

    def without(self, dropped: Vector) -> Weighting:
        return self.refit(sampling=np.where(dropped[self.prepared.layout.rows], 0.0, self.data.sampling))

    @property
    def converged(self) -> bool:
        return bool(self.fitted.status == Status.CONVERGED)

    @cached_property
    def _weighed(self) -> tuple[Any, ...]:
        return _weigh(self.weigher, self.data, self.fitted)

    @property
    def shares(self) -> Vector:
        """A row vector of the weights, summing to 1 in each arm."""
        return self._weighed[0]

    @property
    def leverages(self) -> Vector:
        return self._weighed[1]

    @property
    def size(self) -> float:
        """What each arm's final weights sum to."""
        return float(self.total or self._weighed[2])

    @cached_property
    def weights(self) -> Weights:
        return _weights(self.weigher, self.data, self.fitted)

    @cached_property
    def by_row(self) -> Vector:
        """The shares of the rows used, in their order."""
        return self.prepared.layout.scatter(self.shares, len(self.prepared.rows))

    @cached_property
    def ess(self) -> Vector:
        return self.ess_by(self.prepared.layout.arms)

    def ess_by(self, codes: Vector) -> Vector:
        """Kish's effective sample size of each set of rows that a row vector of `codes` numbers."""
        return np.bincount(codes, self.shares) ** 2 / np.bincount(codes, self.shares**2)

    def roots(self) -> list[tuple[int, int, Root]]:
        """Each entropy solve, with its group and arm."""
        groups, found = self.prepared.layout.groups, self.weigher.roots(self.fitted)
        codes = [0] if groups is None else groups.tolist()
        return sorted(
            (code, arm, root)
            for code, roots in zip(codes, found, strict=False)
            for arm, root in roots.items()
        )
