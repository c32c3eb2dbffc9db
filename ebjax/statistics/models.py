"""Weighted outcome models: generalised linear coefficients, and a dose-response curve."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from ebjax.errors import DataError, check_choice, listing
from ebjax.runtime.machine import Vector
from ebjax.runtime.programs import constant
from ebjax.solver.implicit import minimum_of
from ebjax.solver.linalg import Gram
from ebjax.solver.terms import Terms
from ebjax.statistics.statistic import Contrasts, Measure, Reading, Source, Statistic

_Rows = tuple[Array, Array, Array]  # shares, the outcome, and the regressors (p, N)
_Loss = Callable[[Array, Array, Array], Array]  # of each row's linear predictor, share and outcome
_ROWS_AT_ONCE = 2**14  # in the check for collinearity


def _squares(scores: Array, shares: Array, y: Array) -> Array:
    return shares @ (y - scores) ** 2 / 2


def _logistic_loss(scores: Array, shares: Array, y: Array) -> Array:
    return shares @ (jnp.logaddexp(scores, 0.0) - y * scores)


def _poisson_loss(scores: Array, shares: Array, y: Array) -> Array:
    scores = jnp.where(shares > 0, scores, 0.0)
    return shares @ (jnp.exp(scores) - y * scores)


def _coefficients(loss: _Loss, weights: Array, y: Array, columns: Sequence[Array]) -> Array:
    """The intercept first. They are found on whitened regressors, so that units and offsets cost nothing."""

    def objective(params: Array, rows: _Rows) -> Array:
        shares, y, design = rows
        return loss(params @ design, shares, y)

    def curvature(params: Array, rows: _Rows) -> Gram:
        shares, y, design = rows
        return Terms(design).hessian(lambda scores: loss(scores, shares, y), params)

    shares = weights / jnp.sum(weights)
    means = constant(jnp.stack([shares @ x for x in columns]))
    centred = Terms(jnp.stack([jnp.ones_like(y), *columns]) - jnp.append(0.0, means)[:, None])
    whitening = constant(centred).gram(constant(shares), None).factorised().matrix
    rows = shares, y, whitening @ centred.dense
    found = minimum_of(objective, rows, jnp.zeros(len(columns) + 1), curvature) @ whitening
    return found.at[0].add(-found[1:] @ means)


def _gaussian(weights: Array, _arm: Array, y: Array, *columns: Array) -> Array:
    mean = constant(jnp.average(y, weights=weights))
    unit = constant(jnp.sqrt(jnp.average((y - mean) ** 2, weights=weights))) + 1e-300
    return (unit * _coefficients(_squares, weights, (y - mean) / unit, columns)).at[0].add(mean)


def _binomial(weights: Array, _arm: Array, y: Array, *columns: Array) -> Array:
    return _coefficients(_logistic_loss, weights, y, columns)


def _poisson(weights: Array, _arm: Array, y: Array, *columns: Array) -> Array:
    mean = constant(jnp.average(y, weights=weights))
    return _coefficients(_poisson_loss, weights, y / mean, columns).at[0].add(jnp.log(mean))


_FAMILIES = {
    "gaussian": (_gaussian, -np.inf, np.inf),
    "binomial": (_binomial, 0, 1),
    "poisson": (_poisson, 0, np.inf),
}


class Regression(Statistic):
    scales, skewed = ("difference",), False

    def __init__(self, formula: str, family: str) -> None:
        check_choice("family", family, _FAMILIES)
        super().__init__(_FAMILIES[family][0])
        self.formula, self.family = formula, family
        self.note = {
            "binomial": "Coefficients are log odds ratios.",
            "poisson": "Coefficients are log rate ratios.",
        }.get(family, "")

    @property
    def name(self) -> str:
        return "a regression"

    def title(self, labels: str, treatment: str) -> str:
        return f"{self.family.capitalize()} regression {self.formula}"

    def read(self, source: Source) -> Reading:
        y, regressors = source.design(self.formula)
        return Reading((y, *regressors.values()), ["Intercept", *regressors], True)

    def check(
        self, measure: Measure, reading: Reading, shares: Vector, describe: Callable[[int], str]
    ) -> None:
        y = np.asarray(reading.columns[0])[shares > 0]
        _, low, high = _FAMILIES[self.family]
        if y.min() < low or y.max() > high:
            raise DataError(
                f"A {self.family} outcome is from {low} to {high}, but this one spans {y.min():g} to {y.max():g}."
            )
        if (implied := _implied_by_earlier(reading.columns[1:], shares)).any():
            raise DataError(
                f"In {self.formula!r}, {reading.labels[1 + int(np.argmax(implied))]!r} is constant, or a sum of "
                "earlier terms, among the rows with weight. The terms are collinear: leave one out."
            )

    def undefined(self, measure: Measure, reading: Reading, parts: Array) -> str:
        (y, *columns), ends = map(np.asarray, reading.columns), _FAMILIES[self.family][1:]
        sides = (
            (label, y[rows])
            for label, x in zip(reading.labels[1:], columns, strict=True)
            for rows in (x > x.min(), x < x.max())
        )
        blamed = dict.fromkeys(label for label, part in sides if any((part == end).all() for end in ends))
        return (
            f"In {self.formula!r} there is separation: {listing(blamed) or 'a sum of the terms'} predicts some "
            "outcomes perfectly, so a coefficient is infinite. Drop the term, or merge its levels."
        )


def _implied_by_earlier(columns: Sequence[Vector], shares: Vector) -> Vector:
    """Which columns are constant, or a sum of earlier ones, among the rows with weight."""
    rows = np.flatnonzero(shares > 0)
    shares = shares / shares.sum()
    # About one of its own values first, so that a constant column comes out as exactly 0.
    origins = np.array([x[rows[0]] for x in columns])
    means = np.array([shares @ (x - origin) for x, origin in zip(columns, origins, strict=True)])
    triangle = np.zeros((len(columns), len(columns)))
    for block in np.array_split(rows, math.ceil(len(rows) / _ROWS_AT_ONCE)):
        centred = np.transpose([x[block] for x in columns]) - origins - means
        triangle = np.asarray(
            np.linalg.qr(np.vstack([triangle, centred * np.sqrt(shares[block, None])]), "r")
        )
    return np.abs(np.diag(triangle)) <= 1e-6 * np.linalg.norm(triangle, axis=0)


def _dose_response(weights: Array, dose: Array, y: Array, *, at: Array, powers: Array) -> Array:
    return _polynomial(_gaussian, weights, dose, y, at, len(powers))


def _risk_by_dose(weights: Array, dose: Array, y: Array, *, at: Array, powers: Array) -> Array:
    return jax.nn.sigmoid(_polynomial(_binomial, weights, dose, y, at, len(powers)))


def _polynomial(
    family: Callable[..., Array], weights: Array, dose: Array, y: Array, at: Array, degree: int
) -> Array:
    """The linear predictor of a model on the dose's powers, `at` some doses."""
    centre = constant(jnp.average(dose, weights=weights))
    coefficients = family(weights, dose, y, *((dose - centre) ** power for power in range(1, degree + 1)))
    return jnp.polyval(coefficients[::-1], at - centre)


class DoseResponse(Statistic):
    scales, skewed = ("difference",), False
    note = (
        "The curve is a polynomial in the powers of the dose that were balanced, and for a 0/1 outcome a logistic "
        "one: see dose_moments."
    )

    def __init__(self, outcome: Any, at: Any) -> None:
        super().__init__(_dose_response, outcome)
        self.several, self.at = np.ndim(at) > 0, np.atleast_1d(at).tolist()
        if not self.at or not all(isinstance(dose, Real) and np.isfinite(float(dose)) for dose in self.at):
            raise DataError(f"at is a dose or a list of them, not {at!r}.")

    @property
    def name(self) -> str:
        return "a dose-response curve"

    def title(self, labels: str, treatment: str) -> str:
        return f"Mean of {self.columns[0] if isinstance(self.columns[0], str) else 'the outcome'} at each {treatment}"

    def read(self, source: Source) -> Reading:
        if not source.dose_moments:
            raise DataError('A dose-response curve needs a fit with estimand="dose".')
        constants = {"at": np.array(self.at, float), "powers": np.arange(source.dose_moments)}
        labels: list[Hashable] = list(self.at)
        return Reading((source.numbers(self.columns[0])[1],), labels, self.several, constants)

    def bind(
        self, source: Source, contrasts: Contrasts, scale: str | None, total: float
    ) -> tuple[Measure, Reading]:
        measure, reading = super().bind(source, contrasts, scale, total)
        if np.isin(reading.columns[0], (0, 1)).all():  # a line would leave the range of a risk
            measure = replace(measure, function=_risk_by_dose, shares=True)
        return measure, reading

    def check(
        self, measure: Measure, reading: Reading, shares: Vector, describe: Callable[[int], str]
    ) -> None:
        doses = measure.arms.codes[shares > 0]
        if beyond := [dose for dose in self.at if not doses.min() <= dose <= doses.max()]:
            raise DataError(
                f"The dose {listing(beyond)} is outside those seen, which span {doses.min():g} to {doses.max():g}."
            )

    def undefined(self, measure: Measure, reading: Reading, parts: Array) -> str:
        if measure.function is _risk_by_dose:
            return (
                "A curve of this degree predicts the 0/1 outcome perfectly, or there are too few events or distinct "
                "doses for one. Lower dose_moments."
            )
        return "The dose has too few distinct values for a curve of this degree. Lower dose_moments."


def regression(formula: str, family: str = "gaussian") -> Statistic:
    """The coefficients of a weighted outcome model. A categorical's first level is its reference.

    Args:
        formula: As in "y ~ treat * sex". There is always an intercept.
        family: "gaussian", "binomial" (logit link) or "poisson" (log link).
    """
    return Regression(formula, family)


def dose_response(outcome: Any, at: ArrayLike) -> Statistic:
    """The mean outcome at these doses, from a weighted polynomial of the fit's `dose_moments` degree.

    For a 0/1 outcome the polynomial is of the log odds.
    """
    return DoseResponse(outcome, at)
