"""Sensitivity to the covariates: to their targets, to leaving one out, and to one that was never seen."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from ebjax import batch
from ebjax.api.question import Question
from ebjax.api.solved import widened
from ebjax.core.precision import compiled
from ebjax.errors import DataError
from ebjax.estimators.design import Design, Fitted, Outcomes
from ebjax.estimators.estimator import Estimator
from ebjax.estimators.scores import BinaryRegression
from ebjax.frames.term import Value
from ebjax.inference.omitted import Moments, WithoutCovariate, regress


@compiled("estimator")
def _gradient_in_targets(estimator: Estimator, design: Design, outcomes: Outcomes, fitted: Fitted) -> Any:
    def effect(shift: Any) -> Any:
        means = estimator.means(
            design._replace(shift=shift), outcomes, jnp.ones_like(design.sampling), fitted
        )
        return estimator.contrast(means)[0, 0]

    return jax.grad(effect)(jnp.zeros_like(design.origin))


@compiled("estimator")
def _regression(
    estimator: Estimator, design: Design, outcomes: Outcomes, fitted: Fitted, regressors: Any
) -> Any:
    ones = jnp.ones_like(design.sampling)
    moments = estimator.method.summarise(Moments(estimator.contrasts[0]), design, outcomes, ones, fitted)
    return moments, regress(moments, regressors)


def target_derivatives(question: Question) -> pd.Series:
    solved, prepared = question.solved, question.solved.prepared
    if not solved.is_entropy:
        raise DataError("Propensity weights have no targets to move.")
    k = len(prepared.terms)
    slopes = _gradient_in_targets(question.estimator, solved.design, question.outcomes, solved.fitted)[:k]
    moves = np.eye(k)  # column j is how all targets move with target j
    levels = [
        (j, term.variable)
        for j, term in enumerate(prepared.terms)
        if isinstance(term, Value) and term.level is not None
    ]
    for variable in {variable for _, variable in levels}:
        group = [j for j, other in levels if other == variable]
        shares = np.bincount(prepared.variables[variable].codes, prepared.population, len(group))  # type: ignore[union-attr]
        rest = shares.sum() - shares
        moves[np.ix_(group, group)] = np.where(
            np.eye(len(group)), 1.0, -shares[:, None] / np.where(rest > 0, rest, 1.0)
        )

    stuck = np.zeros(k, bool)
    exact = np.ones(k, bool) if solved.design.tolerance is None else solved.design.tolerance[:k] == 0
    for *_, root in solved.roots():
        residuals, scale = root.geometry.whitening
        # A move is possible if it keeps every dependence among the terms.
        ties, spread = residuals[:k, :k][exact & (scale[:k] == 0)], root.geometry.spread[:k]
        size = np.abs(ties) @ spread
        stuck |= (np.abs(ties @ moves) * np.where(spread > 0, spread, 1.0) > 1e-4 * size[:, None]).any(axis=0)
    return pd.Series(
        np.where(stuck, np.nan, slopes @ moves), pd.Index(prepared.names, name="term"), name="per_unit"
    )


@dataclass(frozen=True, eq=False)
class OmittedVariable:
    """The weighted regression of the outcome on treatment and the terms, and what a confounder would do to it."""

    question: Question

    @cached_property
    def _regressors(self) -> Any:
        solved = self.question.solved
        included = np.ones(len(solved.prepared.terms), bool)
        if solved.prepared.estimand == "dose":
            included[0], included[1 + len(included) // 2 :] = False, False
        return widened(included, solved.design)

    @cached_property
    def _fitted(self) -> Any:
        question, solved = self.question, self.question.solved
        return _regression(
            question.estimator, solved.design, question.outcomes, solved.fitted, self._regressors
        )

    @cached_property
    def refits(self) -> pd.DataFrame:
        """By covariate left out: the estimate, and the covariate's strength as a benchmark."""
        question, solved, prepared = self.question, self.question.solved, self.question.solved.prepared
        if not solved.is_entropy and not isinstance(getattr(solved.method, "model", None), BinaryRegression):
            raise DataError("Known scores and cells have no separate covariates to leave out.")
        masks = np.array(
            [[name in term.covariates for term in prepared.terms] for name in prepared.covariates]
        )
        arguments = (
            solved.design,
            question.outcomes,
            solved.start_for_batches(),
            widened(masks, solved.design),
            self._fitted[0],
            self._regressors,
        )
        found = batch.run(
            solved.job(WithoutCovariate(question.estimator), arguments, len(masks)), len(masks), "Refits"
        )
        return pd.DataFrame(found._asdict(), pd.Index(prepared.covariates, name="covariate"))

    @property
    def robustness_value(self) -> float:
        slope, treatment_variance, outcome_variance = self._fitted[1]
        with np.errstate(divide="ignore", invalid="ignore"):
            return float(2 / (1 + np.sqrt(1 + 4 * outcome_variance / (slope**2 * treatment_variance))))

    def bias(self, treatment_r2: Any, outcome_r2: Any) -> Any:
        _, treatment_variance, outcome_variance = self._fitted[1]
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.sqrt(
                np.divide(outcome_r2 * treatment_r2, 1 - treatment_r2) * outcome_variance / treatment_variance
            )

    def adjusted(self, treatment_r2: Any, outcome_r2: Any) -> Any:
        """The regression's slope, moved toward zero by the bias."""
        slope = self._fitted[1].slope
        return slope - np.sign(slope) * self.bias(treatment_r2, outcome_r2)
