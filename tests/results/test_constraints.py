"""Tolerances, caps, trimming, and the advice given when balance is impossible."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import ebjax
from bench.reliability import least_imbalance
from tests.cases import FORMULA, OUTCOME, SMALL, small


def standardised(data):
    x = data[["a", "b", "c"]].astype(float)
    sd = x[data.d].std()
    sd["c"] = x.c[data.d].std(ddof=0)
    return ((x[~data.d] - x[data.d].mean()) / sd).to_numpy()


def primal(gaps, tolerance, cap):
    """Relative weights that minimise the entropy distance directly."""
    n = len(gaps)
    both, limits = np.vstack([gaps.T, -gaps.T]), n * np.tile(np.broadcast_to(tolerance, 3), 2)
    constraints = [
        {"type": "eq", "fun": lambda w: w.sum() - n, "jac": lambda w: np.ones(n)},
        {"type": "ineq", "fun": lambda w: limits + 1e-9 - both @ w, "jac": lambda w: -both},
    ]
    options = {
        "bounds": [(1e-9, cap)] * n,
        "constraints": constraints,
        "options": {"ftol": 1e-13, "maxiter": 300},
    }
    return minimize(
        lambda w: (w @ np.log(w), 1 + np.log(w)), np.ones(n), jac=True, method="SLSQP", **options
    ).x


@pytest.mark.filterwarnings("ignore:Values in x were outside bounds")  # SciPy 1.15's SLSQP
@pytest.mark.parametrize(("tolerance", "cap"), [(0.1, None), ([0.05, 0, 0.4], None), (0.0, 1.8), (0.05, 1.8)])
def test_constrained_weights_solve_the_primal_problem(tolerance, cap):
    data = small()
    fit = ebjax.balance(data, SMALL, tolerance=tolerance, max_weight=cap)
    relative = 2 * fit.weights[~data.d]
    assert_allclose(relative, primal(standardised(data), tolerance, cap), atol=2e-5)
    assert (fit.balance_table().smd_after.abs() <= np.maximum(tolerance, 1e-8)).all()
    assert cap is None or relative.max() == pytest.approx(cap, rel=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"tolerance": 0.05}, {"max_weight": 2.5}])
def test_standard_errors_under_constraints_agree_with_the_bootstrap(nhefs, options):
    fit = ebjax.balance(nhefs, FORMULA, **options)
    assert_allclose(fit.bootstrap(OUTCOME, 1000).se, fit.effect(OUTCOME).se, rtol=0.05)


def test_constraints_hold_whatever_the_units_or_level_order():
    data = small()
    data["g"] = np.select([data.b < 8, data.b < 11], ["low", "mid"], "high")
    renamed = data.assign(a=data.a * 1e6 + 5, g=data.g.map({"low": "a", "mid": "c", "high": "b"}))
    first, second = (
        ebjax.balance(one, "d ~ a + g", tolerance=0.05, max_weight=1.5) for one in (data, renamed)
    )
    assert_allclose(first.weights, second.weights, rtol=1e-6)
    assert first.balance_table().smd_after.abs().max() <= 0.05


def test_a_cap_is_of_the_whole_arm_under_subgroups():
    data = small()
    data["g"] = np.arange(240) % 5 < np.where(data.d, 3, 2)
    fit = ebjax.balance(data, "d ~ a", by="g", max_weight=2.6)
    assert fit.weights[~data.d].max() == pytest.approx(2.6 * fit.weights[~data.d].mean())
    assert_allclose(fit.predict(data), fit.weights)


def test_an_ate_tolerance_holds_between_the_arms():
    table = ebjax.balance(small(), SMALL, "ATE", tolerance={"a": 0.1}).balance_table()
    assert 0 < abs(table.smd_after["a"]) <= 0.1 and abs(table.smd_after["b"]) < 1e-8


def refusal(data, formula=SMALL, **options):
    with pytest.raises(ebjax.InfeasibleError) as caught:
        ebjax.balance(data, formula, **options)
    return pickle.loads(pickle.dumps(caught.value))


def test_a_target_out_of_range():
    data = small()
    data.loc[data.d, "a"] += 40
    error = refusal(data)
    assert error.terms == ["a"] and "only span" in str(error)
    assert (
        error.rows
        == data.index[data.d & ((data.a > data.a[~data.d].max()) | (data.b > data.b[~data.d].max()))].tolist()
    )
    assert 1 <= error.tolerance / least_imbalance(standardised(data), 0) <= 1.011
    assert error.tolerance > 0.5 and "pass tolerance" not in str(error)  # which would balance nothing
    assert ebjax.balance(data, SMALL, tolerance=error.tolerance).ess.min() >= 1


def test_targets_that_conflict_only_jointly():
    data = small()
    data["b"] = data.a + np.where(data.d, 1, -1) * (1 + data.b / 10)
    error = refusal(data)
    assert sorted(error.terms) == ["a", "b"]
    assert 1 <= error.tolerance / least_imbalance(standardised(data), 0) <= 1.011


def test_a_level_that_only_the_treated_have_can_be_trimmed():
    data = small()
    theirs = data.index[data.d][:3]
    data["g"] = np.where(data.index.isin(theirs), "new", np.where(data.c, "u", "v"))
    error = refusal(data, "d ~ g")
    assert "'g[new]' has 3 rows" in str(error) and "trim=True" in str(error) and error.rows == theirs.tolist()
    fit = ebjax.balance(data, "d ~ g", trim=True)
    assert (fit.weights[theirs] == 0).all()
    assert "3 of 80 treated rows" in fit.summary() and "estimand changed" in " ".join(fit.summary().split())


def test_a_cap_that_is_too_low():
    data = small()
    error = refusal(data, max_weight=1.05)
    assert least_imbalance(standardised(data), 0, cap=error.max_weight / 160) < 1e-9
    assert least_imbalance(standardised(data), 0, cap=(error.max_weight - 0.01) / 160) > 1e-9
    assert ebjax.balance(data, SMALL, max_weight=error.max_weight).ess.min() > 1
    assert ebjax.balance(data, SMALL, max_weight=1.05, tolerance=error.tolerance).ess.min() > 1


def test_more_terms_than_controls():
    assert refusal(small().groupby("d").head(3)).tolerance > 0


def test_the_frontier_equals_separate_fits():
    data = small()
    table = ebjax.balance(data, SMALL).frontier("y").table()
    assert table.ess.is_monotonic_increasing and table.ess.iloc[-1] == pytest.approx(160)
    for tolerance, row in table.iloc[::5].iterrows():
        fit = ebjax.balance(data, SMALL, tolerance=tolerance)
        expected = [fit.effect("y").estimate, fit.effect("y").se, fit.ess[False], tolerance]
        assert_allclose(row[["estimate", "se", "ess", "imbalance"]], expected, atol=1e-6)
