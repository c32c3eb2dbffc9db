"""Values from R's WeightIt 2.0.0 and cobalt 5.0.0, or, where marked, from independent NumPy code."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebjax
from bench.workloads import as_frame, lalonde
from ebjax.fitting.primer import worked_examples
from tests.cases import FORMULA, OUTCOME

SIX = "qsmk ~ sex + race + age + smokeintensity + smokeyrs + wt71"


def check(effect, estimate, se):
    assert_allclose(effect.estimate, estimate, rtol=1e-6)
    assert_allclose(effect.se, se, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "estimate", "se", "ess"),
    [
        ({}, 3.3413193201, 0.48142074223, [848.81458, 403]),
        ({"estimand": "ATUT"}, 3.2695851261, 0.51463365261, [1163, 287.80388]),
        ({"estimand": "ATE"}, 3.3338383394, 0.49231004139, [1138.72589, 334.89659]),
        ({"moments": 2}, 3.377694892, 0.48626883692, None),
        ({"moments": 3}, 3.3683142971, 0.48600681362, None),
        ({"formula": SIX, "interactions": True}, 3.4077795342, 0.47747408068, None),
        ({"sampling_weights": "s"}, 3.2628581359, 0.50736629657, None),
        ({"estimand": "ATE", "sampling_weights": "s"}, 3.1912926747, 0.50992910626, None),
        ({"base_weights": "s"}, 3.3418517183, 0.48400240158, None),
        (
            {"formula": f"{FORMULA} + cholesterol + income", "missing": "indicator"},
            3.331405194,
            0.48263575294,
            None,
        ),
        ({"by": "sex"}, 3.3168696147, 0.48238677426, None),
    ],
)
def test_nhefs(nhefs, options, estimate, se, ess):
    fit = ebjax.balance(nhefs, **{"formula": FORMULA, **options})
    check(fit.effect(OUTCOME, variance="asymptotic"), estimate, se)
    assert fit.balance_table().smd_after.abs().max() < 1e-8
    if ess:
        assert_allclose(fit.ess, ess, rtol=1e-6)


@pytest.mark.parametrize(
    ("outcome", "options", "estimate", "se"),
    [
        (OUTCOME, {"variance": "corrected"}, 3.3413193201, 0.485843529),  # NumPy
        (OUTCOME, {"cluster": "age"}, 3.3413193201, 0.5227454917),
        ("death", {}, 0.0088828847968, 0.022190602277),
        ("death", {"scale": "ratio"}, 1.0409493764, 0.099682276179),
        ("death", {"scale": "odds_ratio"}, 1.0528929446, 0.12822171797),
    ],
)
def test_nhefs_effects(fit, outcome, options, estimate, se):
    check(fit.effect(outcome, **{"variance": "asymptotic", **options}), estimate, se)


@pytest.mark.parametrize(
    ("estimand", "model", "estimate", "se"),
    [
        ("ATT", "logit", 3.3239235671, 0.48315468911),
        ("ATUT", "logit", 3.3452375274, 0.52498696335),
        ("ATE", "logit", 3.3386977272, 0.49574376015),
        ("ATT", "probit", 3.329097477, 0.4827792881),
    ],
)
def test_propensity_weighting(nhefs, estimand, model, estimate, se):
    check(
        ebjax.propensity(nhefs, FORMULA, estimand, model).effect(OUTCOME, variance="asymptotic"), estimate, se
    )


def test_tolerance(nhefs):
    fit = ebjax.balance(nhefs, "qsmk ~ age + smokeintensity + smokeyrs + wt71", tolerance=0.05)
    assert_allclose([fit.effect(OUTCOME).estimate, fit.ess[0]], [3.160247, 1063.118], rtol=1e-6)


def test_cap(nhefs):  # NumPy
    fit = ebjax.balance(nhefs, FORMULA, max_weight=2)
    assert_allclose([fit.effect(OUTCOME).estimate, fit.ess[0]], [3.349716299, 859.9038843], rtol=1e-6)
    assert np.isclose(fit.weights[nhefs.qsmk == 0], 2 * 403 / 1163, rtol=1e-12).sum() == 164


def test_regression_adjustment(nhefs):  # NumPy
    fit = ebjax.balance(nhefs, "qsmk ~ sex + race + age")
    check(fit.effect(OUTCOME, adjust=FORMULA, variance="asymptotic"), 3.313425306, 0.4787739684)


def test_calibration(nhefs):  # NumPy
    cal = ebjax.calibrate(nhefs, {"age": {"mean": 50, "sd": 10}, "wt71": 72, "sex": {"0": 0.4, "1": 0.6}})
    assert_allclose([cal.ess, cal.mean(OUTCOME).estimate], [1115.8592, 1.550598434], rtol=1e-6)


def test_bounds(fit):  # linear programs
    sens = fit.sensitivity(OUTCOME)
    assert_allclose(sens.bounds(1.5), [1.162150674, 5.597072876], rtol=1e-6)
    assert_allclose(sens.bounds(1.5, sharp=True), [1.287398204, 5.391513255], rtol=1e-6)
    assert_allclose(sens.bounds(2), [-0.3778182652, 7.299307285], rtol=1e-6)
    assert_allclose(sens.bounds(2, sharp=True), [-0.1634782573, 6.84223892], rtol=1e-6)


def test_three_arms(nhefs):
    fit = ebjax.balance(
        nhefs, "exercise ~ sex + race + age + education + smokeintensity + smokeyrs + wt71", "ATE"
    )
    effect = fit.effect(OUTCOME, variance="asymptotic")
    assert_allclose(effect.means, [2.7468296036, 2.6380005081, 2.8951886382], rtol=1e-6)
    assert_allclose(effect.means_se, [0.43623768345, 0.29187835698, 0.33453896389], rtol=1e-5)
    assert_allclose(effect.estimate["2 - 1"], 2.8951886382 - 2.6380005081, rtol=1e-6)


def test_dose(nhefs):
    fit = ebjax.balance(nhefs, "smkintensity82_71 ~ sex + race + age + education + smokeyrs + wt71", "dose")
    assert_allclose([fit.effect(OUTCOME).estimate, fit.ess.item()], [-0.063447787444, 1459.5134], rtol=1e-6)
    table = fit.balance_table()
    assert table.correlation_after.abs().max() < 1e-8
    assert_allclose(table.correlation_before["age"], nhefs.age.corr(nhefs.smkintensity82_71), rtol=1e-3)


def test_balance_table(fit):
    table = fit.balance_table()
    assert_allclose(table.smd_before[["age", "sex[1]", "wt71"]], [0.2771386938, -0.16041672141, 0.1312998873])
    shape = table.loc["age", ["variance_ratio_before", "variance_ratio_after", "ks_before", "ks_after"]]
    assert_allclose(shape, [1.0730751308, 0.96804746631, 0.12955925998, 0.029022740174], rtol=1e-6)


@pytest.mark.parametrize(
    ("terms", "estimate", "se", "corrected"),
    [(8, 1270.734894, 644.975082, 649.21117), (52, 1571.368052, 735.950423, 808.513294)],
)
def test_lalonde(terms, estimate, se, corrected):
    fit = ebjax.balance(*as_frame(*lalonde(terms)))
    check(fit.effect("y", variance="asymptotic"), estimate, se)
    check(fit.effect("y"), estimate, corrected)


@pytest.mark.slow
def test_lalonde_bootstrap_and_cap(
    optimised,
):
    data, formula = as_frame(*lalonde(8))
    assert_allclose(ebjax.balance(data, formula).bootstrap("y").se, 649.21117, rtol=0.05)
    weights = ebjax.balance(data, formula, max_weight=60).weights[~data.d]
    assert_allclose(weights.max(), 60 * weights.mean())


def test_the_seven_examples():
    seventh = [6.916667, 6.916667, 7.083333, 6.916667, 5.083333, 6]
    expected = [
        [1, 1, 1, 1, 1, 1, 1],
        [1, 1, 1, 0, 1, 1, 1],
        [1, np.nan, np.nan, 1, 1, 1, 1],
        [5.28, 5.28, 5.28, 5.28, 5.28, 5.22, 5.25],
        [4.94, 4.94, 4.94, 3.69, 4.94, 5.555, 5.2475],
        [5.5, 5.5, 5.5, 5.5, 5.56, 5.44, 5.5],
        [7.083333, *seventh],
        [7.025476, *seventh],
        [6.916667, *seventh],
    ]
    assert_allclose(worked_examples(), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("number", "moments", "weights"),
    [
        (2, 1, [0, 0.25, 0.5, 0.25]),
        (5, 1, [0.125, 0.125, 0.5, 0.25]),
        (7, 1, [0.0833] * 3),
        (7, 2, [0.0712, 0.0878, 0.0941]),
        (7, 4, [0.0833, 0.0556, 0.1667]),
    ],
)
def test_the_examples_weights(number, moments, weights):
    data = ebjax.datasets.example(number)
    found = ebjax.balance(data, "d ~ x1 + x2 + x3", moments=moments, interactions=moments > 1).weights[
        data.d == 0
    ]
    assert_allclose((found / found.sum())[: len(weights)], weights, atol=6e-5)


def test_example_seven_as_rounded_has_more_constraints():
    fit = ebjax.balance(ebjax.datasets.example(7).round(3), "d ~ x1 + x2 + x3", moments=2, interactions=True)
    assert_allclose(fit.effect("y").estimate, 6.916667, atol=1e-6)
