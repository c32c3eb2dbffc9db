"""Propensity scores, and Hirano, Imbens and Ridder's (2003) weights. Arm 0 is the controls, 1 the treated."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr

from ebjax.runtime.programs import Program, constant
from ebjax.solver.dual import Problem, Status
from ebjax.solver.geometry import measure
from ebjax.solver.implicit import minimiser
from ebjax.solver.linalg import Gram, Whitening
from ebjax.solver.terms import Terms
from ebjax.weights.weigher import Data, Fitted, Weigher, Weights, arm_of, normalised
lazy from ebjax.solver.optimisers import Newton

_LOG_CDF: dict[str, Callable[[Array], Array]] = {"logit": jax.nn.log_sigmoid, "probit": log_ndtr}


class Chances(NamedTuple):
    """Both are kept, since one less the other loses a small probability."""

    treated: Array  # (N,)
    control: Array  # (N,)


@dataclass(frozen=True)
class KnownScore:
    """The score as given. Other models override how it is found, and how a row moves its own score."""

    reads_terms: ClassVar[bool] = False

    def fit(self, data: Data, start: Fitted | None) -> Fitted:
        return Fitted(jnp.array(Status.CONVERGED))

    def chances(self, data: Data, fitted: Fitted) -> Chances:
        assert data.scores is not None
        return Chances(data.scores, 1 - data.scores)

    def own_pull(self, data: Data, fitted: Fitted) -> Array:
        """d score / d log(row weight), each row on itself."""
        return jnp.zeros_like(data.sampling)


@dataclass(frozen=True)
class Cells(KnownScore):
    """The treated share of each cell, whose numbers are the data's `scores`, or else found from the terms."""

    def fit(self, data: Data, start: Fitted | None) -> Fitted:
        if data.scores is not None:
            return Fitted(jnp.array(Status.CONVERGED), data.scores.astype(int))
        cells = jnp.unique(_joined(data).dense.T, axis=0, return_inverse=True, size=len(data.sampling))[1]
        return Fitted(jnp.array(Status.CONVERGED), cells.ravel())

    def _in_cell(self, fitted: Fitted, mass: Array) -> Array:
        return jax.ops.segment_sum(mass, fitted.detail, len(mass))[fitted.detail]

    def chances(self, data: Data, fitted: Fitted) -> Chances:
        zeros, ones = (self._in_cell(fitted, data.mass * (arm_of(data) == arm)) for arm in (0, 1))
        both = jnp.where(ones + zeros > 0, ones + zeros, 1.0)
        return Chances(ones / both, zeros / both)

    def own_pull(self, data: Data, fitted: Fitted) -> Array:
        residual = arm_of(data) - self.chances(data, fitted).treated
        return jnp.where(data.mass > 0, data.mass * residual / self._in_cell(fitted, data.mass), 0.0)


class _Observations(NamedTuple):
    terms: Terms  # of all N rows, with an intercept first
    signs: Array  # (N,), 1 for the treated and -1 for controls
    shares: Array  # (N,), sum 1


class _Coefficients(NamedTuple):
    values: Array
    centre: Array
    hessian: Whitening
    separated: Array  # (N,), rows whose arm the terms predict perfectly


@dataclass(frozen=True)
class BinaryRegression(KnownScore):
    """Logit or probit, by maximum likelihood with the Newton solver of entropy balancing."""

    link: str = "logit"
    reads_terms: ClassVar[bool] = True

    def _observations(self, data: Data, centre: Array) -> _Observations:
        return _Observations(
            _joined(data).with_intercept(centre), 2.0 * arm_of(data) - 1, normalised(data.mass)
        )

    def _loss_at(self, index: Array, seen: _Observations) -> Array:
        return -seen.shares @ _LOG_CDF[self.link](seen.signs * index)

    def _loss(self, coefficients: Array, seen: _Observations) -> Array:
        return self._loss_at(seen.terms.scores(coefficients), seen)

    def _hessian(self, coefficients: Array, seen: _Observations) -> Gram:
        return seen.terms.hessian(lambda index: self._loss_at(index, seen), coefficients)

    def fit(self, data: Data, start: Fitted | None) -> Fitted:
        terms, shares = _joined(data), normalised(data.mass)
        centre = terms.sums(shares) if start is None else start.detail.centre
        kept = measure(Problem(terms, centre, shares, data.origin, data.considered)).whitening.kept
        seen = self._observations(data, centre)
        metric = seen.terms.gram(shares, None)
        whitening = metric.factorised(jnp.append(True, kept))
        values, state = Newton(
            lambda at: jax.value_and_grad(self._loss)(at, seen),
            lambda _at, _value, gradient: jnp.max(jnp.abs(whitening.whiten(gradient))) / 1e-9,
            metric,
            hessian=lambda at: self._hessian(at, seen),
            movable=whitening.kept,
            tol=0.01,
        ).run((0.0 if start is None else start.detail.values) * whitening.kept, whitening, False)

        # At a finite maximum one more step moves nothing. Under separation it moves some rows as far as ever.
        hessian = self._hessian(values, seen).factorised(whitening.kept)
        drift = -seen.signs * seen.terms.scores(hessian.solve(state.gradient))
        separated = (drift > 0.01) & (seen.signs * seen.terms.scores(values) > 4)
        status = jnp.where(state.error <= 1, Status.CONVERGED, Status.MAX_STEPS)
        return Fitted(status, _Coefficients(values, centre, hessian, separated))

    def _index(self, data: Data, fitted: Fitted) -> tuple[Array, _Observations]:
        found = fitted.detail
        seen = self._observations(data, found.centre)
        return seen.terms.scores(minimiser(self._loss, seen, found.values, found.hessian)), seen

    def chances(self, data: Data, fitted: Fitted) -> Chances:
        (index, seen), separated = self._index(data, fitted), fitted.detail.separated
        cdf = _LOG_CDF[self.link]
        return Chances(
            *(jnp.where(separated, side * seen.signs > 0, jnp.exp(cdf(side * index))) for side in (1, -1))
        )

    def own_pull(self, data: Data, fitted: Fitted) -> Array:
        index, seen = self._index(data, fitted)
        move = -jax.grad(self._loss_at)(index, seen) * seen.terms.distances(fitted.detail.hessian, None)
        return jax.jvp(lambda at: jnp.exp(_LOG_CDF[self.link](at)), (index,), (move,))[1]


def _joined(data: Data) -> Terms:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=-1), *data.arms.blocks)


MODELS: dict[str, KnownScore] = {
    "logit": BinaryRegression("logit"),
    "probit": BinaryRegression("probit"),
    "cells": Cells(),
    "known": KnownScore(),
}


@dataclass(frozen=True)
class Propensity(Weigher):
    """Weight the treated by g / p and the controls by g / (1 - p).

    g is p when the treated are focal, 1 - p when the controls are, p (1 - p) for the overlap effect,
    and otherwise the data's `emphasis`, or 1.
    """

    model: KnownScore = field(default_factory=KnownScore)
    overlap: bool = False
    normalise: bool = True  # else Horvitz-Thompson: divide by the target population's size

    @property
    def normalised(self) -> bool:
        return self.normalise

    @property
    def reads_terms(self) -> bool:
        return self.model.reads_terms

    def leaves_imbalance(self, data: Data) -> bool:
        return True

    def fit(self, data: Data, start: Fitted | None = None, thorough: bool = True) -> Fitted:
        return _fit_score(self, *constant((data, start)))

    def size(self, data: Data, fitted: Fitted | None) -> Array:
        if not self.overlap and data.emphasis is None:
            return super().size(data, fitted)
        return jnp.sum(self.weigh(data, self.fit(data) if fitted is None else fitted).population)

    def stranded(self, data: Data, fitted: Fitted) -> Array:
        """The rows of the target population that are certain of their arm."""
        chances = self.model.chances(data, fitted)
        counted = (data.mass > 0) & (self._emphasis(data, chances) > 0)
        certain = (chances.treated == 0) | (chances.control == 0)
        return jnp.where(jnp.any(counted), counted & certain, data.mass > 0)

    def _emphasis(self, data: Data, chances: Chances) -> Array:
        if self.focal is not None:
            return chances.treated if self.focal == 1 else chances.control
        if self.overlap:
            return chances.treated * chances.control
        return jnp.ones_like(data.sampling) if data.emphasis is None else data.emphasis

    def _factors(self, data: Data, chances: Chances) -> Array:
        own = _of_own_arm(data, chances.control, chances.treated)
        return self._emphasis(data, chances) / jnp.where((own > 0) & (data.sampling > 0), own, 1.0)

    def _undivided(self, data: Data, fitted: Fitted) -> tuple[Weights, Array]:
        """The weights before division, and what to divide each arm's by."""
        chances = self.model.chances(data, fitted)
        masses = data.mass * self._factors(data, chances)
        population = (
            data.mass * self._emphasis(data, chances) if self.focal is None else self.population(data)
        )
        divisors = [jnp.sum(part if self.normalise else population) for part in data.arms.split(masses)]
        return Weights(masses, population), jnp.stack(divisors)

    def weigh(self, data: Data, fitted: Fitted) -> Weights:
        (masses, population, _), divisors = self._undivided(data, fitted)
        divisor = _of_own_arm(data, *divisors)
        return Weights(masses / divisor, population, population / divisor if self.focal is None else None)

    def leverages(self, data: Data, fitted: Fitted) -> Array:
        def log_divisors(factors: Array) -> Array:
            return jnp.log(self._undivided(data._replace(sampling=data.sampling * factors), fitted)[1])

        through_divisor = jax.jacrev(log_divisors)(jnp.ones_like(data.sampling))
        chances, pull = self.model.chances(data, fitted), self.model.own_pull(data, fitted)
        factors, moves = jax.jvp(lambda at: self._factors(data, at), (chances,), (Chances(pull, -pull),))
        return _of_own_arm(data, *through_divisor) - jnp.where(factors > 0, moves / factors, 0.0)


def _of_own_arm(data: Data, controls: Array, treated: Array) -> Array:
    return jnp.where(arm_of(data) == 1, treated, controls)


@Program
def _fit_score(weigher: Propensity, data: Data, start: Fitted | None) -> Fitted:
    fitted = weigher.model.fit(data, start)
    return fitted._replace(
        status=jnp.where(jnp.any(weigher.stranded(data, fitted)), Status.NO_OVERLAP, fitted.status)
    )
