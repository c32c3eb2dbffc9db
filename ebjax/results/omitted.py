"""Sensitivity to the covariates: to their targets, to leaving some out, and to one that was never seen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from ebjax.errors import DataError
from ebjax.frames.term_values import Regressors
from ebjax.inference.omitted import Moments, Regression, moments, residual_variances
from ebjax.results.effect import Effect
from ebjax.results.question import Question
from ebjax.runtime.machine import Vector, threaded
from ebjax.runtime.programs import Program
from ebjax.solver.geometry import Geometry
from ebjax.statistics.statistic import Measure
from ebjax.weights.weigher import Data, Fitted, Weigher, unless_failed


@Program
def _gradient_in_targets(
    weigher: Weigher, data: Data, fitted: Fitted, measure: Measure
) -> tuple[Array, Array]:
    """In those of the weights, and in those at which the adjusting regression is evaluated."""
    adjustment = measure.adjustment

    def figure(shift: Array, of_adjusters: Array) -> Array:
        moved = replace(measure, adjustment=adjustment and replace(adjustment, shift=of_adjusters))
        return moved(weigher.weigh(data._replace(shift=shift), fitted))[0]

    adjusters = 0 if adjustment is None else len(adjustment.considered)
    return jax.grad(figure, (0, 1))(jnp.zeros_like(data.origin), jnp.zeros(adjusters))


def target_derivatives(question: Question) -> pd.Series:
    at, prepared = question.weighting, question.weighting.prepared
    if not at.weigher.has_targets:
        raise DataError("Propensity weights have no targets to move.")
    question.require_outcomes_everywhere("Moving a target")
    written = prepared.written
    through_weights, through_regression = _gradient_in_targets(
        at.weigher, at.data, at.fitted, question.measure
    )
    slopes = written.narrow(through_weights)
    if question.adjusters is not None:
        among_adjusters, among_own = question.shared_terms
        slopes[among_own] += question.adjusters.written.narrow(through_regression)[among_adjusters]
    shares = [(coded.positions, coded.sums(prepared.population)) for coded in prepared.regressors.coded]

    def along_moves(by_target: Vector) -> Vector:
        """A level's share grows at the expense of the other levels, in proportion."""
        moved = by_target.copy()
        for positions, share in shares:
            rest = share.sum() - share
            moved[positions] -= (by_target[positions] @ share - by_target[positions] * share) / np.where(
                rest > 0, rest, 1.0
            )
        return moved

    # A move is possible if it keeps every dependence among the terms, which a random sum of them shows.
    exact = written.considered & (True if at.data.tolerance is None else at.data.tolerance == 0)
    stuck, rng = np.zeros(len(slopes), bool), np.random.default_rng(0)
    for *_, root in at.roots():
        spread = written.narrow(root.geometry.spread)
        ties = written.narrow(_dependence(root.geometry, exact * rng.uniform(1, 3, len(exact))))
        stuck |= np.abs(along_moves(ties)) * np.where(spread > 0, spread, 1.0) > 1e-4
    return pd.Series(
        np.where(stuck, np.nan, along_moves(slopes)), pd.Index(prepared.names, name="term"), name="per_unit"
    )


@Program
def _dependence(geometry: Geometry, amounts: Vector) -> Array:
    whitening = geometry.whitening
    sizes = jnp.sqrt(whitening.inherited(geometry.spread**2))
    scaled = jnp.where(whitening.kept, 0.0, amounts / jnp.where(sizes > 0, sizes, 1e-6))
    return jax.linear_transpose(whitening.residuals, scaled)(scaled)[0]


@Program
def _figure_and_shares(weigher: Weigher, data: Data, fitted: Fitted, measure: Measure) -> tuple[Array, Array]:
    weights = weigher.weigh(data, fitted)
    return unless_failed(fitted, (measure(weights)[0], weights.shares))


class _Omission(NamedTuple):
    """The estimate without some covariates, and their partial R^2s."""

    estimate: float
    unbalanced: float = (
        np.nan
    )  # with treatment, under weights refitted without them: balancing hides that link
    treatment: float = np.nan
    outcome: float = np.nan


@dataclass(frozen=True, eq=False)
class OmittedVariable:
    """What a confounder would do to the estimate, from the weighted regression on treatment and terms."""

    effect: Effect

    @cached_property
    def by_covariate(self) -> pd.DataFrame:
        names, size = (
            self.effect._question.weighting.prepared.covariates,
            self.effect._question.weighting.shares.size,
        )
        if self.effect._question.statistic.is_mean:
            _ = self._variances  # once, before the threads
        found = threaded(lambda name: self.leaving_out([name]), names, size * len(names) ** 2)
        return pd.DataFrame(found, pd.Index(names, name="covariate"))

    def leaving_out(self, names: Sequence[str]) -> _Omission:
        question, at, measure = (
            self.effect._question,
            self.effect._question.weighting,
            self.effect._question.measure,
        )
        if not at.weigher.reads_terms:
            raise DataError("Known scores and cells have no separate covariates to leave out.")
        question.require_outcomes_everywhere("Leaving out a covariate")
        if measure.adjustment is not None and question.adjusters is not None:
            measure = replace(
                measure, adjustment=replace(measure.adjustment, considered=question.adjusters.without(names))
            )
        refit = at.refit(considered=at.prepared.regressors.without(names))
        estimate, shares = _figure_and_shares(refit.weigher, refit.data, refit.fitted, measure)
        if not question.statistic.is_mean:
            return _Omission(float(estimate))
        others, semi = self._included & self._regressors.without(names), moments(self._regression, shares)
        with np.errstate(divide="ignore", invalid="ignore"):
            unbalanced = 1 - residual_variances(semi, self._included)[0] / residual_variances(semi, others)[0]
            partial = np.append(unbalanced, 1 - self._variances / residual_variances(self._moments, others))
        return _Omission(float(estimate), *np.maximum(partial, 0.0))

    def benchmark(
        self, found: _Omission | pd.DataFrame, kd: Vector | float, ky: Vector | float
    ) -> dict[str, Vector]:
        """For a confounder `kd` and `ky` times as strong; NaN where none can be that strong."""
        with np.errstate(divide="ignore", invalid="ignore"):
            unbalanced = kd * found.unbalanced
            overlap = unbalanced / (1 - unbalanced) * found.treatment / (1 - found.treatment)
            outcome = (
                (np.sqrt(ky) + np.sqrt(overlap)) ** 2 / (1 - overlap) * found.outcome / (1 - found.outcome)
            )
            treatment = unbalanced / (1 - found.treatment)
        treatment, outcome = np.where(treatment < 1, [treatment, np.minimum(outcome, 1.0)], np.nan)
        return {
            "treatment_r2": treatment,
            "outcome_r2": outcome,
            "adjusted": self.adjusted(treatment, outcome),
        }

    def robustness_value(self, erased: float) -> float:
        """The equal partial R^2s at which the bias in the difference reaches this size."""
        treatment, outcome = self._variances
        with np.errstate(divide="ignore", invalid="ignore"):
            return float(2 / (1 + np.sqrt(1 + 4 * outcome / (np.float64(erased) ** 2 * treatment))))

    def bias(self, treatment_r2: Vector | float, outcome_r2: Vector | float) -> Vector:
        treatment, outcome = self._variances
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.sqrt(np.divide(outcome_r2 * treatment_r2, 1 - treatment_r2) * outcome / treatment)

    @property
    def difference(self) -> float:
        return float(np.array(self.effect._question.measure.contrasts[0]) @ self.effect._analysis.parts[:, 0])

    def adjusted(self, treatment_r2: Vector | float, outcome_r2: Vector | float) -> Vector:
        """The estimate, on its own scale, once the bias has moved it toward no effect."""
        question, move = (
            self.effect._question,
            -np.sign(self.difference) * self.bias(treatment_r2, outcome_r2),
        )
        if question.measure.scale == "difference":
            return self.difference + move
        # Confounding biases an arm's mean as far as that mean stands for rows of the other arm.
        prepared, signs = question.weighting.prepared, np.array(question.measure.contrasts[0])
        pair = [int(np.argmax(signs)), int(np.argmin(signs))]
        sizes = np.bincount(prepared.arms.codes, prepared.population)[pair]
        first, second = self.effect._analysis.parts[pair, 0]
        means = np.maximum(
            [first + move * sizes[1] / sizes.sum(), second - move * sizes[0] / sizes.sum()], 0.0
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            means = means if question.measure.scale == "ratio" else means / np.maximum(1 - means, 0.0)
            return means[0] / means[1]

    @cached_property
    def _regressors(self) -> Regressors:
        if not (question := self.effect._question).statistic.is_mean:
            raise DataError(
                f"The omitted-variable figures are for means only, and this is {question.statistic.name}."
            )
        return question.regressors_with_adjusters

    @cached_property
    def _included(self) -> Vector:
        """Of a dose's terms, only the covariates: not the dose, or their products with it."""
        prepared, included = (
            self.effect._question.weighting.prepared,
            np.ones(len(self._regressors.terms), bool),
        )
        if prepared.dose_moments:
            included[: prepared.dose_moments], included[prepared.covariate_terms.stop :] = False, False
        return self._regressors.written.widen(included)

    @cached_property
    def _regression(self) -> Regression:
        question, measure = self.effect._question, self.effect._question.measure
        signs = np.array(measure.contrasts[0])
        treatment = 1.0 * (signs[measure.arms.codes] > 0) if measure.by_arm else measure.arms.codes
        return Regression(
            self._regressors.written.terms,
            treatment,
            measure.columns[0],
            question.sampling.arms,
            1.0 * (signs != 0),
        )

    @cached_property
    def _moments(self) -> Moments:
        return moments(self._regression, self.effect._question.weighting.shares)

    @cached_property
    def _variances(self) -> Vector:
        return np.asarray(residual_variances(self._moments, self._included))  # type: ignore[arg-type]
