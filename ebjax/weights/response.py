"""Weights for missing outcomes, split into the chance of being observed and the odds of treatment.

With `observed=`, an ATE's weight is (1 + odds of another arm) / (chance of being observed). Hidden confounding
moves only the odds, so the bounds need the other part: each arm's observed rows, balanced to that arm's own means.
"""

from dataclasses import dataclass, field

import jax.numpy as jnp

from ebjax.weights.entropy import Entropy
from ebjax.weights.weigher import Data, Fitted, Weigher, Weights, worst


@dataclass(frozen=True)
class _ToOwnMeans(Entropy):
    def reweights(self, arm: int) -> bool:
        return arm == self.focal


@dataclass(frozen=True)
class WithResponse(Weigher):
    """The weights of `balancing`, with the part of each that stands for the row's own arm."""

    balancing: Weigher = field(default_factory=Entropy)

    def fit(self, data: Data, start: Fitted | None = None, thorough: bool = True) -> Fitted:
        problems = self._problems(data)
        starts = [None] * len(problems) if start is None else start.detail
        fits = [
            weigher.fit(rows, first, thorough)
            for (weigher, rows), first in zip(problems, starts, strict=True)
        ]
        return Fitted(worst(*(fit.status for fit in fits)), fits)

    def weigh(self, data: Data, fitted: Fitted) -> Weights:
        problems = zip(self._problems(data), fitted.detail, strict=True)
        final, *responses = (weigher.weigh(rows, fit) for (weigher, rows), fit in problems)
        split = data.arms.split
        arm_shares = [jnp.sum(mass) / jnp.sum(data.mass) for mass in split(data.mass)]
        own = [arm_shares[arm] * split(response.shares)[arm] for arm, response in enumerate(responses)]
        return final._replace(own=jnp.concatenate(own))

    def _problems(self, data: Data) -> list[tuple[Weigher, Data]]:
        assert data.base is not None
        # Base weights and limits are about the final weights.
        observed = data._replace(
            base=1.0 * (data.base > 0), max_weight=None, min_weight=None, ratio_bounds=None
        )
        return [
            (self.balancing, data),
            *((_ToOwnMeans(arm), observed) for arm in range(len(data.arms.blocks))),
        ]
