"""The data that every weigher reads, what a weigher is, and any weigher applied within groups."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ebjax.runtime.programs import Leaf, Program, Tree, in_batches
from ebjax.solver.dual import Status
from ebjax.solver.search import Root
from ebjax.solver.terms import Terms
from ebjax.weights.layout import ByArm, ByGroup

_FEW_FIGURES = 4
_ROW_FIELDS = ("sampling", "row_weights", "base", "scores", "emphasis", "features", "design", "limit_factors")


class Data(NamedTuple):
    """What is to be weighted, in the slots of a `Layout`."""

    terms: ByArm | ByGroup
    origin: Leaf  # (k,), already subtracted from the terms
    considered: Leaf  # (k,), False for padding and for terms to leave out
    sampling: Leaf  # (N,), 0 for padding
    row_weights: Leaf | None = None  # (N,), 2 to count a row twice: what inference varies
    base: Leaf | None = None  # (N,)
    scores: Leaf | None = None  # (N,), known propensity scores, or cell numbers
    emphasis: Leaf | None = None  # (N,), Hirano, Imbens and Ridder's g(X)
    features: Terms | None = None  # of all N rows: what to match on, if not the terms
    design: Leaf | None = (
        None  # (N,), the sampling weights as given, if `sampling` scales them to the groups' sizes
    )
    limit_factors: Leaf | None = None  # (2, N), in a group: see `Within.with_limit_factors`
    shift: Leaf | None = None  # (k,), added to the targets
    tolerance: Leaf | None = None  # (k,), in the terms' units
    max_weight: Leaf | None = None  # (), as a multiple of the arm's mean weight
    min_weight: Leaf | None = None
    ratio_bounds: Leaf | None = None  # (2,), on a row's share over its sampling share

    @property
    def mass(self) -> Array:
        return self.sampling if self.row_weights is None else self.sampling * self.row_weights

    @property
    def counts(self) -> Array:
        """How many times each row counts."""
        return (self.sampling > 0) * (1.0 if self.row_weights is None else self.row_weights)

    @property
    def arms(self) -> ByArm:
        """The terms, for a weigher that sees one group at a time."""
        assert isinstance(self.terms, ByArm)
        return self.terms

    @property
    def bounded(self) -> bool:
        return not (self.max_weight is None and self.min_weight is None and self.ratio_bounds is None)

    def rows(self) -> dict[str, Tree]:
        return {name: getattr(self, name) for name in _ROW_FIELDS}


class Fitted(NamedTuple):
    """All that a weigher found by iterating. It carries no gradient."""

    status: Array
    detail: Tree = None


class Weights(NamedTuple):
    shares: Leaf  # (N,), the weights, which sum to 1 in each arm
    population: Leaf  # (N,), each row's mass in the target population
    # (N,), the part of a share that stands for the row's own arm, if not the row's share of the population
    own: Leaf | None = None

    def times(self, factor: Array) -> Weights:
        return Weights(self.shares * factor, self.population, None if self.own is None else self.own * factor)


Figures = Callable[
    [Weights], tuple[Array, Array]
]  # those to differentiate, and the parts that they came from


class Influence(NamedTuple):
    parts: Array
    terms: Array  # (..., R, N), whose cross-products sum to the figures' covariance
    fixed_weights_se: Array  # their standard errors if the weights did not respond to the rows


@dataclass(frozen=True)
class Weigher:
    """A way to weight the arms. This one leaves them as they are: the difference of means.

    `fit` iterates and `weigh` is differentiable, so inference can find a solution once and
    differentiate it often, or start each refit from it.
    """

    focal: int | None = None  # the arm that is the target population; None for all rows
    smooth: ClassVar[bool] = True  # whether the weights are differentiable in the row weights

    @property
    def normalised(self) -> bool:
        """Whether each arm's shares sum to exactly 1."""
        return True

    @property
    def has_targets(self) -> bool:
        """Whether it balances terms to targets, and so has multipliers."""
        return False

    @property
    def reads_terms(self) -> bool:
        """Whether leaving a term out can change the weights."""
        return False

    @property
    def groundwork(self) -> Weigher | None:
        """A simpler weigher, whose fit this one's `fit` takes as its `start` instead of repeating it."""
        return None

    def reweights(self, arm: int) -> bool:
        return arm != self.focal

    def leaves_imbalance(self, data: Data) -> bool:
        """Whether it aims to balance the terms, but only roughly does."""
        return data.tolerance is not None

    def fit(self, data: Data, start: Fitted | None = None, thorough: bool = True) -> Fitted:
        """Unless `thorough`, it may give up early with `MAX_STEPS`."""
        return Fitted(np.array(Status.CONVERGED))  # type: ignore[arg-type]

    def start_for_batches(self, data: Data, fitted: Fitted) -> Fitted:
        """`fitted`, with whatever makes many refits from it faster."""
        return fitted

    def roots(self, fitted: Fitted) -> list[dict[int, Root]]:
        """On the host: for each group as stacked, the root of each arm that was balanced to targets."""
        return []

    def weigh(self, data: Data, fitted: Fitted) -> Weights:
        shares = jnp.concatenate([normalised(mass) for mass in data.arms.split(data.mass)])
        return Weights(shares, self.population(data))

    def population(self, data: Data) -> Array:
        return data.mass if self.focal is None else jnp.where(arm_of(data) == self.focal, data.mass, 0.0)

    def size(self, data: Data, fitted: Fitted | None) -> Array:
        """Of the target population, which is what each arm's final weights sum to. `fitted` may not be at hand."""
        return jnp.sum(self.population(data))

    def targets(self, terms: ByArm, population: Array) -> Array:
        return terms.mean(population, None if self.focal is None else [self.focal])

    def leverages(self, data: Data, fitted: Fitted) -> Array:
        """1 - d log(weight) / d log(row weight) for each row, at fixed targets."""
        return self.weigh(data, fitted).shares

    def influence(self, data: Data, fitted: Fitted, figures: Figures) -> Influence:
        """Here the terms are the figures' gradient in the log row weights."""

        def moved(row_weights: Array, factors: Array) -> tuple[Array, Array]:
            weights = self.weigh(data._replace(row_weights=row_weights), fitted)
            return figures(weights._replace(shares=weights.shares * factors))

        ones = jnp.ones_like(data.sampling)
        values, pull_back, parts = jax.vjp(moved, ones, ones, has_aux=True)

        def of_figure(unit: Array) -> tuple[Array, Array]:
            slopes, direct = pull_back(unit)
            return slopes, jnp.linalg.norm(direct)

        units = jnp.eye(values.size).reshape(-1, *values.shape)
        slopes, direct = each_figure(of_figure, units, len(ones))
        return Influence(parts, slopes.reshape(*values.shape, 1, -1), direct.reshape(values.shape))


@dataclass(frozen=True)
class Within(Weigher):
    """Another weigher applied in each group, pooled by the groups' shares of the target population."""

    inner: Weigher = field(default_factory=Weigher)

    @property
    def has_targets(self) -> bool:
        return self.inner.has_targets

    @property
    def reads_terms(self) -> bool:
        return self.inner.reads_terms

    def reweights(self, arm: int) -> bool:
        return self.inner.reweights(arm)

    def fit(self, data: Data, start: Fitted | None = None, thorough: bool = True) -> Fitted:
        return _fit_groups(self, data, start, thorough)

    def roots(self, fitted: Fitted) -> list[dict[int, Root]]:
        places = [(bucket, place) for bucket in fitted.detail for place in range(len(bucket.status))]
        return [
            self.inner.roots(jax.tree.map(lambda x, i=place: x[i], bucket))[0] for bucket, place in places
        ]

    def targets(self, terms: ByArm, population: Array) -> Array:
        return self.inner.targets(terms, population)

    def weigh(self, data: Data, fitted: Fitted) -> Weights:
        def scaled(data: Data, fitted: Fitted) -> Weights:
            weights = self.inner.weigh(data, fitted)
            return weights.times(jnp.sum(weights.population))

        data = self.with_limit_factors(data)
        masses = data.terms.rowwise(_on_group(scaled, data), data.rows(), fitted.detail)
        return masses.times(1 / jnp.sum(masses.population))

    def leverages(self, data: Data, fitted: Fitted) -> Array:
        data = self.with_limit_factors(data)
        return data.terms.rowwise(_on_group(self.inner.leverages, data), data.rows(), fitted.detail)

    def with_limit_factors(self, data: Data) -> Data:
        """Limits on the weights are about a whole arm. Multiplied by these, they are about its rows in one group.

        Each is the group's share of the arm, over its share of the target population. The first, for `max_weight`
        and `min_weight`, is a share of the rows. The second, for `ratio_bounds`, is of their sampling weights.
        """
        if not data.bounded:
            return data

        def sizes(group: Data, _: None) -> tuple[Array, Array]:
            """(2, arms), and the population."""
            sampling = group.sampling if group.design is None else group.design
            counted = group.counts * jnp.stack([jnp.ones_like(sampling), sampling])
            by_arm = jnp.stack([jnp.sum(part, axis=1) for part in group.arms.split(counted)], axis=1)
            return by_arm, jnp.sum(self.inner.population(group))

        arms, population = (
            jnp.sum(part, axis=0) for part in data.terms.each(_on_group(sizes, data), data.rows())
        )

        def factors(group: Data, _: None) -> tuple[Array, ...]:
            own_arms, own_population = sizes(group, None)
            # A replicate may lose a group's whole population, whose weights then count for nothing.
            ratios = (own_arms / arms) / jnp.maximum(own_population / population, 1e-12)
            return tuple(ratios[:, arm_of(group)])

        return data._replace(
            limit_factors=jnp.stack(data.terms.rowwise(_on_group(factors, data), data.rows()))
        )


def _on_group[T](function: Callable[[Data, Tree], T], data: Data) -> Callable[[ByArm, Tree, Tree], T]:
    return lambda terms, rows, extras: function(data._replace(terms=terms, **rows), extras)


@Program
def _fit_groups(within: Within, data: Data, start: Fitted | None, thorough: bool) -> Fitted:
    data = within.with_limit_factors(data)
    assert isinstance(data.terms, ByGroup)
    fit = _on_group(lambda one, start: within.inner.fit(one, start, thorough), data)
    fits = data.terms.by_bucket(fit, data.rows(), None if start is None else start.detail)
    return Fitted(worst(*(bucket.status for bucket in fits)), fits)


@Program
def worst(*statuses: Array) -> Array:
    """A proof of failure outranks having given up."""
    return jnp.max(jnp.concatenate([jnp.ravel(status) for status in statuses]))


def each_figure[T](function: Callable[[Tree], T], stacked: Tree, rows: int) -> T:
    """`vmap`, of a function that works on vectors of so many `rows`."""
    count = len(jax.tree.leaves(stacked)[0])
    if count > _FEW_FIGURES:
        return in_batches(function, stacked, rows)
    # XLA multiplies a matrix by a few vectors several times faster one at a time.
    results = [function(jax.tree.map(itemgetter(place), stacked)) for place in range(count)]
    return jax.tree.map(lambda *parts: jnp.stack(parts), *results)


def arm_of(data: Data) -> Array:
    return jnp.concatenate([jnp.full(block.rows, arm) for arm, block in enumerate(data.arms.blocks)])


def normalised(mass: Array) -> Array:
    return mass * (1 / jnp.sum(mass))


def unless_failed[T](fitted: Fitted, values: T) -> T:
    return jax.tree.map(lambda leaf: jnp.where(fitted.status == Status.CONVERGED, leaf, jnp.nan), values)
