"""Balance tables of a dose and of columns with gaps, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebjax
from tests.cases import SMALL, small


def pearson(x, y, weights):
    covariance = np.cov(x, y, aweights=weights)
    return covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])


@pytest.mark.parametrize("sampling", [np.ones(240), 1.0 + np.arange(240) % 3], ids=["plain", "sampled"])
def test_a_doses_correlations_are_pearsons(sampling):
    data = small().assign(k=0.1)
    fit = ebjax.balance(data, "y ~ a + C(c)", "dose", sampling_weights=sampling)
    table = fit.balance_table(also="b + d + k")
    for term, x in {"a": data.a, "c[True]": data.c, "b": data.b, "d": data.d}.items():
        expected = [pearson(x, data.y, weights) for weights in (sampling, fit.weights)]
        assert_allclose(table.loc[term, ["correlation_before", "correlation_after"]], expected, atol=1e-8)
    assert table.correlation_before["k"] == 0


def test_a_doses_tolerance_is_a_correlation_in_the_unweighted_deviations():
    data = small()
    weights = ebjax.balance(data, "y ~ a + c", "dose", tolerance=0.1).weights
    for x in data.a, data.c:
        covariance = np.cov(x, data.y, aweights=weights, ddof=0)[0, 1]
        assert covariance / (np.std(x) * np.std(data.y)) == pytest.approx(0.1)


def with_gaps():
    data = small()
    known = data.index % 4 > 0
    return data.assign(x=data.y.where(known), g=data.c.map({True: "u", False: "v"}).where(known))


def test_a_column_with_gaps_is_described_where_it_is_known():
    data = with_gaps()
    fit = ebjax.balance(data, SMALL)
    table = fit.balance_table(also="x + x:a + I(g == 'u') + g")
    assert table.loc[["a", "b", "c"]].equals(fit.balance_table())
    controls = data[~data.d]
    terms = {
        "x": controls.x,
        "x:a": controls.x * controls.a,
        "I(g == 'u')": controls.c.astype(float).where(controls.g.notna()),
        "x[(missing)]": controls.x.isna(),
        "g[(missing)]": controls.g.isna(),
        "g[u]": controls.g == "u",
    }
    for term, values in terms.items():
        known = values.dropna()
        expected = [known.mean(), np.average(known, weights=fit.weights[known.index])]
        assert_allclose(table.loc[term, ["mean_control_before", "mean_control_after"]], expected)
    treated = data.x[data.d]
    assert table.smd_before["x"] == pytest.approx((treated.mean() - controls.x.mean()) / treated.std())


def test_gaps_in_subgroups_calibrations_and_doses():
    data = with_gaps()
    data["z"] = data.x.where(data.c | data.d)
    by_level = ebjax.balance(data, SMALL).balance_table(also=["z"], by="c")
    assert by_level.loc[(False, "z")].isna().all()
    assert by_level.mean_control_before[True, "z"] == pytest.approx(data.z[~data.d].mean())
    calibrated = ebjax.calibrate(data, {"a": 43}).balance_table(also="x")
    assert calibrated.mean_before["x"] == pytest.approx(data.x.mean()) and np.isnan(calibrated.target["x"])
    dosed = ebjax.balance(data, "a ~ b + c", "dose").balance_table(also="x")
    assert dosed.correlation_before["x"] == pytest.approx(data.x.corr(data.a))


def test_a_covariate_that_is_constant_among_the_treated_prints_without_a_warning():
    data = small()
    data.loc[data.d, "b"] = 8
    assert "b is not balanced beyond its mean" in repr(ebjax.balance(data, SMALL))
