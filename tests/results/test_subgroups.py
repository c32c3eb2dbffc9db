"""Each subgroup, or level, is what a fit of its own rows would give."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ebjax
from ebjax import statistics
from tests.cases import OUTCOME, small

FIGURES = ["estimate", "se", "ci_low", "ci_high"]


def words(result):
    return " ".join(result.summary().split())


def test_a_treatment_within_a_calibrations_subgroups(nhefs):
    cal = ebjax.calibrate(nhefs, {"age": 50}, by="sex")
    subgroups = cal.effect(OUTCOME, treatment="qsmk").subgroups
    assert_allclose(subgroups.estimate, [2.558604, 1.556996], rtol=1e-6)
    for level, rows in nhefs.groupby("sex", observed=True):
        alone = ebjax.calibrate(rows, {"age": 50}).effect(OUTCOME, treatment="qsmk").table()
        assert_allclose(subgroups.loc[level, FIGURES].astype(float), alone[FIGURES].iloc[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("by", "options", "reason"),
    [
        ("d", {"treatment": "d"}, "only one arm of 'd'"),
        ("c", {"versus": (5.0, 0.1)}, "comparator has no subgroups"),
    ],
)
def test_where_there_are_no_subgroups_none_are_shown(by, options, reason):
    effect = ebjax.calibrate(small(), {"a": 42}, by=by).effect("y", **options)
    assert "subgroups" not in effect.summary()
    with pytest.raises(ebjax.DataError, match=reason):
        _ = effect.subgroups


@pytest.mark.slow
@pytest.mark.parametrize("statistic", [statistics.survival, statistics.rmst])
def test_a_subgroup_whose_follow_up_is_too_short_has_no_figure(statistic):
    data = small()
    death = np.random.default_rng(0).exponential(40, 240)
    end = np.where(data.c, 20, 100)
    data = data.assign(time=np.minimum(death, end), died=death < end)
    effect = ebjax.balance(data, "d ~ a + b", by="c").effect(statistic("time", "died", 50))
    alone = ebjax.balance(data[~data.c], "d ~ a + b").effect(statistic("time", "died", 50))
    assert effect.subgroups.loc[True, FIGURES].isna().all()
    assert_allclose(
        effect.subgroups.loc[False, FIGURES].astype(float), alone.table()[FIGURES].iloc[0], rtol=1e-6
    )
    assert "In True: The time 50 is past follow-up" in words(effect)


def test_a_subgroup_with_no_events_has_no_ratio():
    data = small().assign(event=lambda rows: (rows.y > 4.5) & ~(rows.c & rows.d))
    effect = ebjax.balance(data, "d ~ a + b", by="c").effect("event", scale="ratio")
    assert effect.subgroups.estimate.isna().tolist() == [False, True]
    assert "an arm has no events" in words(effect)


def test_what_the_constraints_fix_has_no_p_value():
    data = small()
    model = ebjax.balance(data, "d ~ a + b").effect(statistics.regression("a ~ d"))
    assert model.p_value.isna().tolist() == [False, True]
    assert "by construction" in words(model)

    subgroups = ebjax.balance(data, "d ~ a + b", by="c").effect(["a", "y"]).subgroups
    assert subgroups.p_value.isna().tolist() == [True, False, True, False]

    at_tolerance = ebjax.balance(data, "d ~ a + b", tolerance=0.05).effect(["a", "y"], variance="asymptotic")
    assert at_tolerance.estimate["a"] == pytest.approx(0.05 * data.a[data.d].std())
    assert at_tolerance.p_value.isna().tolist() == [True, False]


def test_a_table_of_means_by_level_has_each_levels_sizes():
    data = small().assign(g=lambda rows: np.where(rows.c, np.arange(240) % 20, np.arange(240) % 30))
    cal = ebjax.calibrate(data, {"a": 43})
    table = cal.mean(["y", "b"], by="c", cluster="g").table()
    for level, rows in data.assign(w=cal.weights).groupby("c"):
        expected = [len(rows), rows.g.nunique(), rows.w.sum() ** 2 / (rows.w**2).sum()]
        assert_allclose(table.loc[level, ["rows", "clusters", "ess"]], [expected] * 2)


@pytest.mark.parametrize("labels", [["1", "2", "5"], [1, 2, 5]])
def test_a_categorical_outcome_gives_shares(labels):
    data = small().assign(grade=pd.Categorical(np.resize(labels, 240)))
    fit = ebjax.balance(data, "d ~ a + b")
    signed = fit.weights * np.where(data.d, 1, -1) / data.d.sum()
    expected = signed.groupby(data.grade, observed=True).sum()
    assert fit.effect("grade").estimate.index.tolist() == ["grade[1]", "grade[2]", "grade[5]"]
    assert_allclose(fit.effect("grade").estimate, expected)
    assert_allclose(fit.effect(data.grade).estimate, expected)
    assert_allclose(fit.effect(["y", "grade"]).estimate[1:], expected)
    assert ebjax.calibrate(data, {"a": 43}).mean("grade").estimate.sum() == pytest.approx(1)


def test_a_categorical_of_0_and_1_is_still_one_risk():
    data = small().assign(event=lambda rows: pd.Categorical(np.where(rows.y > 5, "1", "0")))
    fit = ebjax.balance(data, "d ~ a + b")
    assert fit.effect("event").estimate == pytest.approx(fit.effect(data.y > 5).estimate)


@pytest.mark.slow
def test_limits_are_about_the_whole_arm_and_follow_the_row_weights(nhefs):
    formula = "qsmk ~ age + wt71"
    controls = nhefs.qsmk == 0
    fit = ebjax.balance(nhefs, formula, by="sex", ratio_bounds=(0.5, 1.8))
    ratios = fit.weights[controls] / fit.weights[controls].mean()
    assert_allclose([ratios.min(), ratios.max()], [0.5, 1.8])
    assert_allclose(fit.predict(nhefs), fit.weights)

    function, inputs = ebjax.balance(nhefs, formula, by="sex", max_weight=1.7).estimator(OUTCOME)
    twice = controls & (nhefs.sex == "0")
    doubled = ebjax.balance(pd.concat([nhefs, nhefs[twice]]), formula, by="sex", max_weight=1.7)
    found = function(inputs._replace(row_weights=1.0 + twice.to_numpy()))
    assert float(found) == pytest.approx(doubled.effect(OUTCOME).estimate)


@pytest.mark.slow
def test_a_subgroup_that_lacks_an_arm_says_so():
    data = small().assign(time=np.arange(240.0), died=True, d=lambda rows: rows.d & rows.c)
    cal = ebjax.calibrate(data, {"a": 42}, by="c")
    curve = statistics.survival("time", "died", 100)
    assert "In False: It has no treated rows." in words(cal.effect(curve, treatment="d"))
    assert cal.mean(curve, by="d").subgroups.estimate.isna().tolist() == [False, True, False, False]


def test_one_level_of_a_categorical_can_be_named_wherever_one_outcome_is_needed():
    data = small().assign(size=np.resize(["large", "small", "tiny"], 240), grade=pd.Categorical([2, 3] * 120))
    fit = ebjax.balance(data, "d ~ a + b")
    for ask in fit.sensitivity, fit.frontier, lambda name: ebjax.compare(data, "d ~ a + b", name):
        with pytest.raises(ebjax.DataError, match=r"one .*'size\[large\]', 'size\[small\]'"):
            ask("size")
    assert fit.sensitivity("size[large]").bounds(2) == fit.sensitivity(data["size"] == "large").bounds(2)
    assert fit.report("grade").count("Sensitivity: ATT of d on grade[") == 2
    with pytest.raises(ebjax.DataError, match="take its labels"):
        fit.effect(ebjax.Statistic(lambda weights, arm, y: weights @ y, "grade"))
    for spelt in "C(d)", "C(`d`)":
        with pytest.raises(ebjax.DataError, match="is the treatment"):
            fit.effect(spelt)
    with pytest.raises(ebjax.DataError, match=r"no column 'y\[1\]'"):
        fit.effect("y[1]")


def test_arms_that_differ_in_every_row_are_not_called_balanced():
    data = small()
    fit = ebjax.balance(data, "d ~ a + b")
    for outcome in data.d.to_numpy(), np.where(data.d, 10.73, 1.0), np.where(data.d, 1e6 + 0.1, 1e6 + 0.3):
        assert fit.effect(outcome).p_value < 0.001


@pytest.mark.slow
@pytest.mark.parametrize("design", ["cluster", "strata"])
def test_a_domain_that_a_subgroup_lacks_leaves_the_others_their_intervals(design):
    data = small().assign(unit=np.arange(240) % 20, band=np.arange(240) % 3)
    data.loc[data.c & (data.band == 0), "band"] = 1
    options = {"by": "band", design: "unit"}
    targets = {"a": data.a.mean()}
    found = ebjax.calibrate(data, targets, by="c").mean("y", **options).subgroups.loc[True]
    alone = ebjax.calibrate(data[data.c], targets).mean("y", **options).table()
    assert found.loc[0, :"p_value"].isna().all()
    # In strata, a subgroup's size is random, which it is not in a sample of its own.
    assert_allclose(
        found.loc[[1, 2], :"ci_high"], alone.loc[:, :"ci_high"], rtol=1e-6 if design == "cluster" else 0.05
    )


def test_pooling_averages_the_rows_of_imputed_subgroups_and_refuses_opposite_contrasts():
    data = small()
    imputed = [data.assign(c=data.c | (data.index < rows)) for rows in (0, 20)]
    effects = [ebjax.balance(one, "d ~ a", by="c").effect("y") for one in imputed]
    assert ebjax.pool(effects).subgroups.rows[True] == np.mean([one.c.sum() for one in imputed])
    with pytest.raises(ebjax.DataError, match="same question"):
        ebjax.pool(ebjax.balance(data, "d ~ a", "ATE", treated=arm).effect("y") for arm in (True, False))


def test_a_models_outcome_may_be_a_categorical_of_0_and_1():
    data = small()
    fit = ebjax.balance(data.assign(label=pd.Categorical(1 * data.c, [1, 0])), "d ~ a")
    found, expected = (
        fit.effect(ebjax.statistics.regression(f"{y} ~ d", "binomial")) for y in ("label", "c")
    )
    assert_allclose(found.estimate, expected.estimate)
