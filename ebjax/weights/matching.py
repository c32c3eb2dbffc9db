"""Nearest-neighbour matching with replacement, and Abadie and Imbens's (2006) variance."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ebjax.runtime.programs import Program, constant
from ebjax.solver.dual import Status
from ebjax.solver.linalg import Gram
from ebjax.solver.terms import Terms
from ebjax.weights.neighbours import Neighbours, nearest
from ebjax.weights.propensity import KnownScore, Propensity
from ebjax.weights.weigher import Data, Figures, Fitted, Influence, Weigher, Weights, normalised

DISTANCES = ("mahalanobis", "diagonal")


class _Matches(NamedTuple):
    score: Fitted | None
    features: list[Array]  # by arm, (features, n)
    neighbours: dict[int, Neighbours]  # by the arm that supplies them


@dataclass(frozen=True)
class Matching(Weigher):
    """Match on a score, on a distance between terms, or on a distance between a score and `features`.

    Row weights only say which rows are present.
    """

    model: KnownScore | None = None
    distance: str | None = None
    smooth: ClassVar[bool] = False

    @property
    def heavy(self) -> bool:
        return self.distance is not None

    @property
    def groundwork(self) -> Propensity | None:
        return None if self.model is None else Propensity(self.focal, self.model)

    def leaves_imbalance(self, data: Data) -> bool:
        return True

    def fit(self, data: Data, start: Fitted | None = None, thorough: bool = True) -> Fitted:
        if start is None and self.groundwork is not None:
            start = self.groundwork.fit(data)
        return _match(self, *constant((data, start)))

    def weigh(self, data: Data, fitted: Fitted) -> Weights:
        population, present = self.population(data), data.arms.split(data.mass > 0)
        uses = data.arms.split(population)
        for pool, matches in fitted.detail.neighbours.items():
            (used,) = matches.scatter(present[1 - pool][None] / matches.counts)
            uses[pool] += jnp.where(used > 1e-9, used, 0.0)  # a running sum leaves dust on unused rows
        return Weights(jnp.concatenate(list(map(normalised, uses))), population)

    def influence(self, data: Data, fitted: Fitted, figures: Figures) -> Influence:
        """Terms (..., 2, N), in which a figure's slope in the weights takes the place of the outcome.

        The first are the imputed outcomes' deviations. The second are the noise of rows that are used
        more than once, estimated from each row's nearest neighbours in its own arm.
        """
        weights, split = self.weigh(data, fitted), data.arms.split
        slopes, parts = jax.jacrev(figures, has_aux=True)(weights)
        shape = slopes.shares.shape[:-1]
        size, population, present = (
            jnp.sum(weights.population),
            split(weights.population),
            split(data.mass > 0),
        )
        ys = split(slopes.shares.reshape(math.prod(shape), -1))
        imputed, noise = list(ys), [jnp.zeros_like(y) for y in ys]
        for pool, matches in fitted.detail.neighbours.items():
            y, shares, features = ys[pool], present[1 - pool] / matches.counts, fitted.detail.features[pool]
            imputed[1 - pool] += matches.gather(y) / matches.counts
            uses, squares = matches.scatter(jnp.stack([shares, shares**2]))
            reuse = jnp.maximum(uses**2 + 2 * uses * population[pool] - squares, 0.0)
            twins = nearest(features, features, present[pool], skip_self=True)
            scale = jnp.where(
                present[pool] & (twins.counts > 1), jnp.sqrt(reuse * twins.counts / (twins.counts - 1)), 0.0
            )
            noise[pool] = scale * (y - twins.gather(y) / jnp.maximum(twins.counts, 1))
        filled = jnp.hstack(imputed) + size * slopes.population.reshape(math.prod(shape), -1)
        deviations = (filled - (filled @ weights.population / size)[:, None]) * weights.population
        terms = jnp.stack([deviations, jnp.hstack(noise)], axis=1) / size
        fixed_weights_se = jnp.linalg.norm(slopes.shares * weights.shares, axis=-1)
        return Influence(parts, terms.reshape(*shape, 2, -1), fixed_weights_se)


@Program
def _match(weigher: Matching, data: Data, score: Fitted | None) -> Fitted:
    parts = (
        [] if weigher.model is None or score is None else [weigher.model.chances(data, score).treated[None]]
    )
    if weigher.distance is not None:
        others = (
            jnp.hstack([block.dense for block in data.arms.blocks])
            if data.features is None
            else data.features.dense
        )
        x = jnp.vstack([*parts, others])
        mean, gram = Terms(x).moments(normalised(data.mass))
        gram = gram if weigher.distance == "mahalanobis" else Gram(jnp.diag(gram.diagonal))
        parts = [gram.factorised(None, 1e-6 * jnp.sqrt(gram.diagonal) + 1e-12 * jnp.abs(mean)).matrix @ x]
    features, present = data.arms.split(parts[0]), data.arms.split(data.mass > 0)
    pools = [pool for pool in (0, 1) if pool != weigher.focal]
    neighbours = {pool: nearest(features[1 - pool], features[pool], present[pool]) for pool in pools}
    return Fitted(
        jnp.array(Status.CONVERGED) if score is None else score.status, _Matches(score, features, neighbours)
    )
