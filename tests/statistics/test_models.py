"""Regressions against WeightIt 2.0.0's glm_weightit, and dose-response curves."""

import formulaic
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import ebjax
from ebjax import DataError, statistics
from ebjax.runtime import programs
from ebjax.statistics import dose_response, models, regression
from tests.cases import FORMULA, OUTCOME, followed_up


@pytest.mark.parametrize(
    ("estimand", "model", "estimates", "errors"),
    [
        (
            "ATT",
            regression("death ~ qsmk + age", "binomial"),
            [-7.594212478, 0.036321826, 0.125565888],
            [0.482371068, 0.163195507, 0.009100145],
        ),
        (
            "ATE",
            regression("death ~ qsmk * sex", "poisson"),
            [-1.436748694, 0.070500155, -0.452357803, -0.144039419],
            [0.075116583, 0.124363688, 0.124485525, 0.250481971],
        ),
    ],
)
def test_coefficients_are_weightits(estimand, model, estimates, errors):
    effect = ebjax.balance(followed_up(), FORMULA, estimand).effect(model, variance="asymptotic")
    assert effect.estimate.tolist() == pytest.approx(estimates, abs=1e-6)
    assert effect.se.tolist() == pytest.approx(errors, rel=1e-5)


@pytest.mark.slow
def test_a_regression_on_the_treatment_is_the_difference_of_means(nhefs):
    data = nhefs.assign(arm=np.where(nhefs.qsmk == 1, "quit", "smoker"), big=nhefs[OUTCOME] * 1e9 + 1e12)
    fit = ebjax.balance(data, "arm ~ age + wt71", treated="quit")
    model, means = fit.effect(regression("big ~ arm")), fit.effect("big")
    assert (model.estimate["arm[quit]"], model.se["arm[quit]"]) == pytest.approx((means.estimate, means.se))
    analysis = fit.sensitivity(regression("big ~ arm"))
    assert analysis.bounds(1.5) == pytest.approx(fit.sensitivity("big").bounds(1.5))
    assert fit.sensitivity(regression("big ~ arm"), contrast="Intercept").effect.estimate == pytest.approx(
        means.means.iloc[0]
    )


def test_categoricals_are_coded_as_in_r(fit, nhefs):
    formula = f"{OUTCOME} ~ qsmk + C(exercise) + C(exercise):age"
    y, x = map(np.asarray, formulaic.model_matrix(formula, nhefs))
    roots = np.sqrt(fit.weights.to_numpy())[:, None]
    expected = np.linalg.lstsq(x * roots, y * roots)[0].ravel()
    assert fit.effect(regression(formula)).estimate.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("heavy ~ qsmk + wt71", "binomial", "separation"),
        ("heavy ~ qsmk + young", "binomial", "separation: 'young'"),
        ("heavy ~ qsmk + young", "poisson", "separation: 'young'"),
        ("wt82_71 ~ age + I(2 * age)", "gaussian", "collinear"),
        ("wt82_71 ~ age", "binomial", "from 0 to 1"),
        ("wt82_71 ~ 0 + age", "gaussian", "intercept"),
    ],
)
def test_a_model_with_no_answer_is_refused(nhefs, formula, family, message):
    data = nhefs.assign(heavy=nhefs.wt71 > 90, young=(nhefs.age < 30) & (nhefs.wt71 < 70))
    with pytest.raises(DataError, match=message):
        ebjax.balance(data, FORMULA).effect(regression(formula, family))


def test_a_u_shape_is_seen():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1500)
    dose = 10 + 0.3 * x + rng.normal(size=1500)
    data = pd.DataFrame({"x": x, "dose": dose, "y": (dose - 10) ** 2 + 2 * x + 0.3 * rng.normal(size=1500)})
    fit = ebjax.balance(data, "dose ~ x", "dose", dose_moments=2)
    for power in (1, 2):
        assert np.cov(dose**power, x, aweights=fit.weights)[0, 1] == pytest.approx(0, abs=1e-7)
        assert np.average(dose**power, weights=fit.weights) == pytest.approx(np.mean(dose**power))
    curve = fit.effect(dose_response("y", at=[8, 10, 12]))
    assert curve.estimate.tolist() == pytest.approx(
        np.polyval(np.polyfit(dose, data.y, 2, w=fit.weights**0.5), [8, 10, 12])
    )
    assert curve.estimate.tolist() == pytest.approx([4, 0, 4], abs=0.15)
    ax = fit.plot_dose_response("y")
    assert ax.lines[0].get_ydata().min() == pytest.approx(0, abs=0.15)
    plt.close(ax.figure)
    with pytest.raises(DataError, match="outside those seen"):
        fit.effect(dose_response("y", at=20))


def test_the_dose_response_of_a_risk_is_logistic(nhefs):
    fit = ebjax.balance(nhefs, "age ~ sex + race", "dose")
    effect = fit.effect(statistics.dose_response("death", [25, 60]))
    design, weights = np.column_stack([np.ones(len(nhefs)), nhefs.age]), fit.weights.to_numpy()
    coefficients = np.zeros(2)
    for _ in range(20):
        risks = expit(design @ coefficients)
        information = design.T * (weights * risks * (1 - risks)) @ design
        coefficients += np.linalg.solve(information, design.T @ (weights * (nhefs.death - risks)))
    assert_allclose(effect.estimate, expit(coefficients[0] + coefficients[1] * np.array([25, 60])))
    assert (effect.ci[0] > 0).all()
    curve = fit.plot_dose_response("death").lines[0]
    assert_allclose(curve.get_ydata(), expit(coefficients[0] + coefficients[1] * curve.get_xdata()))
    assert "logistic" in curve.get_label()
    plt.close("all")


def test_figures_taken_a_few_at_a_time_are_the_same(nhefs, fit, monkeypatch):
    model = statistics.regression("wt82_71 ~ qsmk + age + education")
    together = fit.effect(model)
    monkeypatch.setenv("EBJAX_CACHE", "off")
    monkeypatch.setattr(programs, "_kept", programs._Kept())
    monkeypatch.setattr(programs, "_ENTRIES_AT_ONCE", 6000)
    monkeypatch.setattr(models, "_ROWS_AT_ONCE", 100)
    apart = fit.effect(model)
    assert_allclose(apart.table(), together.table())
    assert_allclose(apart.vcov, together.vcov)


def test_the_treatments_coefficient_has_the_effects_sign_whatever_its_codes(nhefs):
    fit = ebjax.balance(nhefs.assign(arm=2 - nhefs.qsmk), "arm ~ age + wt71", treated=1)
    model = fit.effect(statistics.regression("wt82_71 ~ arm"))
    assert model.estimate["arm[1]"] == pytest.approx(fit.effect("wt82_71").estimate)
