import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy.stats import ks_2samp

import ebjax
from tests.cases import FORMULA, OUTCOME, SMALL, small


def estimate(data, formula=SMALL, **options):
    return ebjax.balance(data, formula, **options).effect("y").estimate


def test_four_rows():
    fit = ebjax.balance(pd.DataFrame({"d": [False, False, True, True], "x": [1, 3, 2, 3]}), "d ~ x")
    assert_allclose(fit.weights, [0.5, 1.5, 1, 1])
    assert_allclose(fit.multipliers["x"], -np.log(3) / 2)


@pytest.mark.parametrize("seed", range(5))
def test_units_dtypes_and_redundant_terms_change_nothing(seed):
    data = small(seed).round({"a": 0})
    expected = ebjax.balance(data, "d ~ a + I(a**2) + a:b + b").weights
    for changed in (
        data.astype({"a": "int8", "b": "int8"}),
        data.astype({"a": "float32", "b": "Int64"}),
        data.astype({"a": object, "b": object}),
        data.assign(a=1000 * data.a + 2019, b=data.b / 1e6),
    ):
        assert_allclose(ebjax.balance(changed, "d ~ a + I(a**2) + a:b + b").weights, expected, rtol=1e-6)
    repeated = ebjax.balance(data.assign(k=7, e=data.a), f"{SMALL} + k + e + I(a - 2 * b)")
    assert_allclose(repeated.weights, ebjax.balance(data, SMALL).weights, rtol=1e-7)
    assert "implied by earlier terms" in repeated.summary()


@pytest.mark.parametrize("seed", range(5))
def test_sampling_weights_count_rows(seed):
    data, counts = small(seed), np.ones(240, int)
    counts[:10], counts[10:20] = 2, 0
    expected = estimate(data.loc[data.index.repeat(counts)])
    assert_allclose(
        [estimate(data, sampling_weights=counts * scale) for scale in (1, 1000)], expected, rtol=1e-8
    )
    totals = ebjax.balance(data, SMALL, sampling_weights=counts).weights.groupby(data.d).sum()
    assert_allclose(totals, counts[data.d].sum())


@pytest.mark.parametrize("seed", range(3))
def test_rows_are_aligned_by_index(seed):
    data = small(seed).set_axis([f"row {i}" for i in range(240)])
    weights = pd.Series(np.linspace(1, 2, 240), data.index)
    expected = ebjax.balance(data, SMALL, sampling_weights=weights).weights
    shuffled = data.sample(frac=1, random_state=seed)
    assert_allclose(ebjax.balance(shuffled, SMALL, sampling_weights=weights).weights[data.index], expected)
    twins = data.set_axis([0] * 240)
    assert_allclose(
        ebjax.balance(twins, SMALL, sampling_weights=weights.set_axis(twins.index)).weights, expected
    )
    with pytest.raises(ebjax.DataError, match="index of sampling_weights"):
        ebjax.balance(data, SMALL, sampling_weights=weights.reset_index(drop=True))


def test_levels_that_only_controls_have_get_exactly_zero():
    data = small()
    controls = data.index[~data.d]
    data["g"] = pd.Categorical(np.where(data.c, "u", "v"), ["u", "v", "lonely", "unused", "theirs"])
    data.loc[controls[:5], "g"], data.loc[controls[5], "g"] = "theirs", "lonely"
    fit = ebjax.balance(data, "d ~ a + b + g")
    effect, without = fit.effect("y"), ebjax.balance(data.drop(controls[:6]), SMALL).effect("y")
    assert (fit.weights[controls[:6]] == 0).all()
    assert_allclose([effect.estimate, effect.se], [without.estimate, without.se], rtol=1e-7)


def test_a_row_that_alone_carries_a_level_has_a_finite_se():
    data = small()
    data["rare"] = data.index.isin([data.d.idxmax(), data.d.idxmin()])
    effect = ebjax.balance(data, f"{SMALL} + rare").effect("y")
    assert_allclose(effect.se, ebjax.balance(data, SMALL).effect("y").se, rtol=0.1)


def test_treatment_labels():
    data, expected = small(), estimate(small())
    assert_allclose(estimate(data.assign(d=np.where(data.d, "a yes", "no")), treated="a yes"), expected)
    assert_allclose(estimate(data.assign(d=data.d + 1), treated=2), expected)
    assert_allclose(estimate(data.assign(d=pd.Categorical(data.d * 1, [1, 0]))), expected)
    with pytest.raises(ebjax.DataError, match=r"values 1, 2.*treated="):
        estimate(data.assign(d=data.d + 1))


def test_three_arms_with_one_as_the_treated():
    data = small()
    data["arm"] = np.where(data.d, "b", np.where(np.arange(240) % 2, "a", "c"))
    effect = ebjax.balance(data, "arm ~ a + b + c", treated="b").effect(["y"])
    alone = estimate(data[data.arm != "a"])
    assert_allclose(effect.estimate["b - c", "y"], alone, rtol=1e-8)


def test_subgroups_equal_separate_fits(nhefs):
    effect = ebjax.balance(nhefs, FORMULA, by="sex").effect(OUTCOME)
    for level, rows in nhefs.groupby("sex", observed=True):
        y = ebjax.balance(rows, FORMULA).effect(OUTCOME)
        assert_allclose(effect.subgroups.loc[level, ["estimate", "se"]], [y.estimate, y.se], rtol=1e-7)


@pytest.mark.slow
def test_subgroups_of_very_different_sizes():
    rng = np.random.default_rng(0)
    group = rng.permutation(np.repeat([3, 0, 1, 2], [15_000, 200, 220, 150]))
    data = pd.DataFrame({"g": group, "d": rng.random(len(group)) < 0.4, "a": rng.normal(size=len(group))})
    fit = ebjax.balance(data.assign(y=data.a + data.d * group), "d ~ a", by="g")
    assert len(fit._weighting.data.terms.buckets) > 1
    assert_allclose(fit.effect("y").subgroups.estimate, [0, 1, 2, 3], atol=1e-7)
    assert_allclose(fit.effect("y").estimate, group[data.d].mean())
    assert_allclose(fit.predict(data), fit.weights)


def test_quantiles_are_balanced():
    data = small()
    weights = ebjax.balance(data, "d ~ a + b", quantiles={"a": [0.25, 0.5]}).weights[~data.d]
    for level in 0.25, 0.5:
        below = data.a[~data.d] <= np.quantile(data.a[data.d], level, method="inverted_cdf")
        assert_allclose(np.average(below, weights=weights), level)


def test_dropping_missing_rows_is_reported():
    data = small()
    data.loc[:4, "a"] = np.nan
    fit = ebjax.balance(data, SMALL, missing="drop")
    assert (fit.weights[:5] == 0).all() and "Dropped 5 rows" in fit.summary()
    assert_allclose(fit.effect("y").estimate, estimate(data.dropna()))


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_polars_and_arrow(convert):
    assert estimate(convert(small())) == estimate(small())


def test_results_are_immutable_and_picklable():
    data = small()
    fit = ebjax.balance(data, "d ~ scale(a) + b + c")
    effect, weights = fit.effect("y"), fit.weights.to_numpy().copy()
    data.loc[:, ["a", "y"]] = 0.0
    edited = fit.weights
    edited.iloc[0] = 99
    copy, same = pickle.loads(pickle.dumps((fit, effect)))
    assert copy.effect("y").se == fit.effect("y").se == same.se
    assert (fit.weights == weights).all() and copy.balance_table().equals(fit.balance_table())
    with pytest.raises(AttributeError):
        fit.weights = edited


def test_dropping_a_few_rows_or_changing_the_seed_compiles_nothing(nhefs, compilations):
    ebjax.balance(nhefs, FORMULA).bootstrap(OUTCOME, 10)
    compilations.clear()
    ebjax.balance(nhefs.iloc[40:], FORMULA).bootstrap(OUTCOME, 300, seed=5)
    assert not compilations
    ebjax.solve(np.eye(45), np.full(45, 1 / 45))
    assert compilations


def test_the_summary_warns_of_concentrated_weights():
    data = small()
    assert "Caution" not in ebjax.balance(data, SMALL).summary()
    assert "ESS is 10.9 of 160" in ebjax.balance(data.assign(a=data.a + 16 * data.d), SMALL).summary()


@pytest.mark.parametrize("seed", range(4))
def test_ks_distances_equal_a_full_sort(seed):
    data = small(seed)
    data["a"] = np.random.default_rng(seed).standard_t(3, 240)
    fit = ebjax.balance(data, SMALL)
    for name in "ab":
        steps = (fit.weights * np.where(data.d, 1, -1) / 80).groupby(data[name]).sum()
        expected = ks_2samp(data[name][data.d], data[name][~data.d]).statistic, steps.cumsum().abs().max()
        assert_allclose(fit.balance_table().loc[name, ["ks_before", "ks_after"]], expected)


def test_predict(nhefs):
    fit = ebjax.balance(nhefs, FORMULA, max_weight=2)
    assert_allclose(fit.predict(nhefs.iloc[::-3]), fit.weights.iloc[::-3])
    controls = nhefs[nhefs.qsmk == 0].drop(columns="qsmk").astype({"sex": int}).head(2)
    assert_allclose(fit.predict(controls), fit.weights[controls.index])
    with pytest.raises(ebjax.DataError, match="'race' has the value 'other'"):
        fit.predict(controls.assign(race="other"))
    spline = ebjax.balance(small(), "d ~ bs(a, df=4)")
    assert_allclose(spline.predict(small().head(9)), spline.weights.head(9))
