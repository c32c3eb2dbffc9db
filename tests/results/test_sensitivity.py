from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import ebjax
from tests.cases import FORMULA, OUTCOME, SMALL, small

FITS = {
    "ATT": lambda data, **more: ebjax.balance(data, SMALL, **more),
    "ATE": lambda data, **more: ebjax.balance(data, SMALL, "ATE", **more),
    "ATUT": lambda data, **more: ebjax.balance(data, SMALL, "ATUT", **more),
    "tolerance and cap": lambda data, **more: ebjax.balance(
        data, SMALL, tolerance=0.05, max_weight=2, **more
    ),
    "propensity": lambda data, **more: ebjax.propensity(data, SMALL, **more),
}
SAMPLING = np.linspace(1, 2, 240)


@pytest.mark.parametrize("name", ["ATT", "ATE", "ATUT", "propensity"])
def test_row_influences_equal_refits(name):
    rows = FITS[name](small(), sampling_weights=SAMPLING).sensitivity("y").rows
    for row in range(5):
        up, down = (
            FITS[name](small(), sampling_weights=SAMPLING * np.exp(h * (rows.index == row)))
            for h in (1e-3, -1e-3)
        )
        assert_allclose(rows[row], (up.effect("y").estimate - down.effect("y").estimate) / 2e-3, atol=1e-6)


def test_target_derivatives_equal_refits():
    data = small()
    sens = ebjax.balance(data, "d ~ a + b + C(c)").sensitivity("y")
    rows, targets = (
        data.loc[~data.d, ["a", "b", "c"]].to_numpy(float),
        data.loc[data.d, ["a", "b", "c"]].mean(),
    )
    means = [
        [ebjax.solve(rows, targets + h * move).weights @ data.y[~data.d] for h in (1e-4, -1e-4)]
        for move in np.eye(3)
    ]
    assert_allclose(sens.targets[["a", "b", "c[True]"]], np.diff(means).ravel() / 2e-4, rtol=1e-5)
    assert_allclose(sens.targets_per_sd["a"], sens.targets["a"] * data.a[data.d].std())
    tied = ebjax.balance(data.assign(e=2 * data.a), f"{SMALL} + e").sensitivity("y").targets
    assert tied.isna().tolist() == [True, False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ATT", "tolerance and cap"])
def test_the_pure_function_has_the_derivatives_of_its_refits(x64, name):
    fit = FITS[name](small())
    effect, inputs = fit.estimator("y")
    assert_allclose(effect(inputs), fit.effect("y").estimate)
    gradients, rng = jax.jit(jax.grad(effect))(inputs), np.random.default_rng(0)
    for field, value in inputs._asdict().items():
        move = 1e-5 * rng.standard_normal(value.shape)
        up, down = (effect(inputs._replace(**{field: value + sign * move})) for sign in (1, -1))
        assert_allclose(np.sum(getattr(gradients, field) * move), (up - down) / 2, rtol=1e-3)


@pytest.mark.parametrize("method", [ebjax.balance, ebjax.propensity])
def test_leaving_out_each_covariate_equals_refits(method):
    data = small()
    without = method(data, "d ~ a + b + I(a + b) + c").sensitivity("y").without
    for name, formula in {"a": "d ~ b + c", "b": "d ~ a + c", "c": "d ~ a + b"}.items():
        assert_allclose(without[name], method(data, formula).effect("y").estimate, rtol=1e-7)


def test_the_rows_to_remove_do_flip_the_conclusion(nhefs, fit):
    sens = fit.sensitivity(OUTCOME)
    for conclusion, flipped in (
        ("sign", lambda e: e.estimate < 0),
        ("significance", lambda e: e.p_value > 0.05),
    ):
        rows = sens.rows_to_flip(conclusion)
        enough, fewer = (
            ebjax.balance(nhefs.drop(gone), FORMULA).effect(OUTCOME) for gone in (rows, rows[:-1])
        )
        assert flipped(enough) and not flipped(fewer)
        assert_allclose(sens.removal.loc[conclusion, ["rows", "estimate"]], [len(rows), enough.estimate])


def extreme_mean(y, weights, own, x, strength, sign):
    """A linear program in the new weights and their common scale, which is 1 if the means of x must hold."""
    n, w = len(y), weights / weights.sum()
    own = own / weights.sum()
    low, high = np.sort(np.maximum([own + (w - own) / strength, own + (w - own) * strength], 0), axis=0)
    limits = np.block([[np.eye(n), -high[:, None]], [-np.eye(n), low[:, None]]])
    kept = np.ones((1, n)) if x is None else np.vstack([np.ones(n), x.T])
    bounds = [(0, None)] * n + [(0, None) if x is None else (1, 1)]
    found = linprog(
        np.append(-sign * y, 0), limits, np.zeros(2 * n), np.pad(kept, ((0, 0), (0, 1))), kept @ w, bounds
    )
    return -sign * found.fun


@pytest.mark.parametrize("name", ["ATT", "ATE", "ATUT", "propensity"])
@pytest.mark.parametrize("sharp", [False, True])
def test_bounds_equal_a_linear_program(name, sharp):
    data = small().round({"y": 0})
    fit = FITS[name](data, sampling_weights=SAMPLING)

    def arm(treated, sign):
        rows, strength = (
            data[data.d == treated],
            1 if treated == {"ATUT": False, "ATE": None}.get(name, True) else 2.5,
        )
        x = rows[["a", "b", "c"]].to_numpy(float) if sharp else None
        return extreme_mean(
            rows.y.to_numpy(),
            fit.weights[rows.index].to_numpy(),
            SAMPLING[rows.index] * (name == "ATE"),
            x,
            strength,
            sign,
        )

    expected = arm(True, -1) - arm(False, 1), arm(True, 1) - arm(False, -1)
    assert_allclose(fit.sensitivity("y").bounds(2.5, sharp), expected, atol=1e-7)


def test_breakdown_and_intervals():
    fit = ebjax.balance(small(), SMALL)
    sens = fit.sensitivity("y", replicates=300)
    assert_allclose([sens.bounds(sens.breakdown(sharp), sharp)[0] for sharp in (False, True)], 0, atol=1e-6)
    assert_allclose(sens.interval(1), fit.bootstrap("y", 300).ci, rtol=1e-6)
    assert sens.interval(sens.breakdown(interval=True))[0] == pytest.approx(0, abs=2e-3)
    assert 1 < sens.breakdown(interval=True) < sens.breakdown() < sens.breakdown(sharp=True)


def residual(data, weights, target, columns):
    x, root = np.column_stack([np.ones(len(data)), data[columns].astype(float)]), np.sqrt(weights.to_numpy())
    y = data[target].to_numpy(float) * root
    return np.sum((y - (x * root[:, None]) @ np.linalg.lstsq(x * root[:, None], y)[0]) ** 2)


def partial_r2(data, weights, target, added, given):
    return 1 - residual(data, weights, target, [*given, added]) / residual(data, weights, target, given)


def by_ess(fit, data):
    """As sensewls does, give each arm a total weight of its effective sample size."""
    return fit.weights * data.d.map(fit.ess)


def test_robustness_value_and_benchmarks_equal_weighted_regressions():
    fit = ebjax.balance(data := small(), SMALL)
    sens, share = fit.sensitivity("y"), partial_r2(data, by_ess(fit, data), "y", "d", ["a", "b", "c"])
    f2 = share / (1 - share)
    assert_allclose(sens.robustness_value, (np.sqrt(f2**2 + 4 * f2) - f2) / 2)
    assert_allclose(sens.bias(sens.robustness_value, sens.robustness_value), sens.effect.estimate)
    semi = partial_r2(data, by_ess(ebjax.balance(data, "d ~ a + b"), data), "d", "c", ["a", "b"])
    outcome = partial_r2(data, by_ess(fit, data), "y", "c", ["d", "a", "b"])
    assert_allclose(sens.benchmarks.loc["c"].iloc[:2], [semi, outcome / (1 - outcome)], rtol=1e-6)


def test_nhefs_against_the_papers(nhefs, fit):
    assert fit.sensitivity(OUTCOME).robustness_value == pytest.approx(0.1889, abs=5e-5)
    bounds = ebjax.propensity(nhefs, FORMULA, "ATE").sensitivity(OUTCOME).bounds(1.5)
    assert_allclose(bounds, [0.880976, 5.920645], atol=1e-6)


def confounded(effect):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.standard_normal((2000, 4)), columns=list("abcz"))
    data["d"] = rng.logistic(size=2000) < (data.a + data.b + data.z) / 2
    return data.assign(y=data.a + data.b + data.c + data.z + effect * data.d + rng.standard_normal(2000))


def test_a_large_removal_is_narrowed_down_and_does_what_it_says():
    data = confounded(1.0)
    sens = ebjax.balance(data, SMALL).sensitivity("y")
    sign, significance = (
        ebjax.balance(data.drop(sens.rows_to_flip(one)), SMALL).effect("y") for one in sens.removal.index
    )
    assert 500 <= sens.removal.rows["sign"] <= 650 and -0.01 < sign.estimate < 0
    assert 0.05 < significance.p_value < 0.07
    assert_allclose(sens.removal.p_value, [sign.p_value, significance.p_value], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options"),
    [(ebjax.balance, {"adjust": "z"}), (partial(ebjax.balance, tolerance=0.1), {}), (ebjax.propensity, {})],
)
def test_omitted_variable_figures_are_of_the_printed_estimate(make, options):
    sens = make(confounded(0.0), SMALL).sensitivity("y", **options)
    assert_allclose(sens.bias(sens.robustness_value, sens.robustness_value), abs(sens.effect.estimate))
    strengths = sens.benchmarks.loc["c"]
    assert_allclose(abs(sens.effect.estimate - strengths.adjusted), sens.bias(*strengths[:2]))


@pytest.mark.parametrize("scale", ["ratio", "odds_ratio"])
def test_a_ratios_benchmarks_are_ratios(scale):
    fit = ebjax.balance(small().assign(y=small().y > 5), SMALL)
    sens, (control, treated) = fit.sensitivity("y", scale=scale), fit.effect("y").means
    control += treated - control - fit.sensitivity("y").benchmarks.adjusted
    odds = 1 if scale == "ratio" else (1 - control) / (1 - treated)
    assert_allclose(sens.benchmarks.adjusted, treated / control * odds)
    assert f"Both are {scale.replace('_', ' ')}s" in " ".join(sens.summary().split())


def test_a_planted_confounder_is_bounded_and_its_bias_recovered():
    rng, n = np.random.default_rng(0), 40_000
    a, u = rng.standard_normal(n), rng.choice([-1.0, 1.0], n)
    d = rng.logistic(size=n) < 0.5 * a + np.log(1.5) * u - 0.5
    data = pd.DataFrame({"d": d, "a": a, "u": u, "y": d + a + u + rng.standard_normal(n)})
    fit = ebjax.balance(data, "d ~ a")
    sens = fit.sensitivity("y")
    assert sens.effect.ci[0] > 1.3
    assert all(low < 1 < high for low, high in (sens.bounds(1.5**2), sens.bounds(1.5**2, sharp=True)))
    strengths = (
        partial_r2(data, by_ess(fit, data), "d", "u", ["a"]),
        partial_r2(data, by_ess(fit, data), "y", "u", ["a", "d"]),
    )
    assert sens.effect.estimate - sens.bias(*strengths) == pytest.approx(1, abs=0.03)


def test_e_value():
    data = small()
    sens = ebjax.balance(data.assign(y=np.where(data.d, 10.73, 1.0)), SMALL).sensitivity("y", scale="ratio")
    assert sens.e_value == pytest.approx(20.94777)


def test_what_does_not_apply_says_why():
    with pytest.raises(ebjax.DataError, match="by construction"):
        ebjax.balance(small(), SMALL).sensitivity(small().a + small().b)
    with pytest.raises(ebjax.DataError, match="no targets"):
        _ = ebjax.propensity(small(), SMALL).sensitivity("y").targets
    with pytest.raises(ebjax.DataError, match="for a ratio"):
        _ = ebjax.balance(small(), SMALL).sensitivity("y").e_value
    summary = ebjax.balance(small(), "b ~ a + c", "dose").sensitivity("y").summary()
    assert "do not cover a dose" in " ".join(summary.split()) and "robustness value" in " ".join(
        summary.split()
    )


def test_benchmarks_take_multiples_and_groups(fit):
    analysis = fit.sensitivity(OUTCOME)
    table = analysis.benchmark("age", kd=[1, 2, 3])
    assert table.iloc[0].tolist() == pytest.approx(analysis.benchmarks.loc["age"].tolist())
    assert table.treatment_r2.tolist() == pytest.approx(table.treatment_r2.iloc[0] * np.arange(1, 4))
    assert analysis.benchmark(["age", "smokeyrs"]).outcome_r2.iloc[0] > table.outcome_r2.iloc[0]
    assert analysis.benchmark("age", 1000, 1).isna().all(axis=None)
    with pytest.raises(ebjax.DataError, match="covariate must be one of"):
        analysis.benchmark("height")


def test_the_robustness_value_for_significance_moves_the_interval_to_zero(fit):
    analysis = fit.sensitivity(OUTCOME)
    share = analysis.robustness_value_ci
    assert 0 < share < analysis.robustness_value
    assert analysis.bias(share, share) == pytest.approx(analysis.effect.ci[0])
    assert fit.sensitivity("death").robustness_value_ci == 0
