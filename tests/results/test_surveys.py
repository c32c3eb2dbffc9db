"""Strata, and targets as survey users have them."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import ebjax
from ebjax import DataError, InfeasibleError
from tests.cases import OUTCOME, SMALL, followed_up, small


def survey():
    data = small()
    return data.assign(
        sex=np.where(data.c, "f", "m"), band=np.where(data.a > 42, "old", "young"), s=1.0 + data.b % 3
    )


def test_a_stratified_mean_matches_the_reference():
    data = (
        followed_up()
        .dropna(subset=OUTCOME)
        .assign(sex=lambda d: d.sex.astype(int), s=lambda d: 1 + d.seqn % 3, psu=lambda d: d.seqn % 8)
    )
    calibration = ebjax.calibrate(data, {"age": 50, "sex": 0.6}, sampling_weights="s")
    mean = calibration.mean(OUTCOME, cluster="psu", strata="education", variance="asymptotic")
    assert (mean.estimate, mean.se) == pytest.approx((1.3537838221, 0.34620003), abs=1e-7)
    assert "40 clusters in 5 strata" in " ".join(mean.summary().split())


@pytest.mark.parametrize("kind", ["bayesian", "multinomial"])
@pytest.mark.parametrize("size", [2, 5])
def test_replicate_weights_have_the_stratified_variance(kind, size):
    data = survey().assign(psu=np.arange(240) // 2 % size, stratum=np.arange(240) // (2 * size))
    data["y"] += 8 * data.stratum / data.stratum.max()
    calibration, design = ebjax.calibrate(data, {"a": 41}), {"cluster": "psu", "strata": "stratum"}
    se = calibration.mean("y", variance="asymptotic", **design).se
    assert se < calibration.mean("y").se / 1.5
    columns = calibration.replicate_weights(1500, kind=kind, **design)
    assert (data.y @ columns / 240).std() == pytest.approx(se, rel=0.07)


def test_a_subgroup_takes_its_variance_from_the_whole_design():
    data = survey().assign(psu=np.arange(240) // 2 % 4, stratum=np.arange(240) // 8)
    options = {"cluster": "psu", "strata": "stratum", "variance": "asymptotic"}
    calibration = ebjax.calibrate(data, {"b": 8.5}, by="sex")
    np.testing.assert_allclose(
        calibration.mean("y", **options).subgroups.se, calibration.mean("y", by="sex", **options).se
    )
    with pytest.raises(DataError, match="stratum 0 of 'stratum' has one cluster"):
        calibration.mean("y", cluster=data.psu * (data.stratum > 0), strata="stratum")


def test_totals_and_crossed_margins():
    data, cells = (
        survey(),
        {("f", "old"): 3000, ("f", "young"): 2000, ("m", "old"): 1500, ("m", "young"): 2500},
    )
    weights = ebjax.calibrate(data, {"b": {"total": 75_000}, ("sex", "band"): cells}).weights
    assert weights @ data.b == pytest.approx(75_000)
    assert weights.groupby([data.sex, data.band]).sum().to_dict() == pytest.approx(cells)
    nested = {"f": {"old": 3000, "young": 2000}, "m": {"old": 1500, "young": 2500}}
    for margin in nested, pd.Series(cells) / 9000, pd.Series(cells).unstack():
        np.testing.assert_allclose(
            ebjax.calibrate(data, {"b": {"total": 75_000}, "sex:band": margin}, total=9000).weights, weights
        )
    with pytest.raises(DataError, match="needs the size of the population"):
        ebjax.calibrate(data, {"b": {"total": 75_000}})


def test_each_group_meets_its_own_targets():
    data = survey()
    targets = {
        "f": {"a": {"mean": 43, "sd": 9}, "b": {"median": 8}},
        "m": {"a": {"mean": 40, "sd": 11}, "band": {"old": 0.4}},
    }
    calibration = ebjax.calibrate(data, targets, by="sex", total={"f": 300, "m": 100})
    for level, size in ("f", 300), ("m", 100):
        alone = ebjax.calibrate(data[data.sex == level], targets[level], total=size).weights
        np.testing.assert_allclose(calibration.weights[alone.index], alone, rtol=1e-6)
    parts = calibration.mean("y", variance="asymptotic")
    assert parts.se == pytest.approx(np.hypot(*parts.subgroups.se * [0.75, 0.25]))
    assert calibration.balance_table().smd_after.abs().max() < 1e-6
    with pytest.raises(DataError, match="nothing for the by= level 'm'"):
        ebjax.calibrate(data, {"f": {"a": 42}}, by="sex")


def test_a_table_as_the_target_counts_its_sampling_error():
    data = survey()
    sample, population = data[~data.d], data[data.d].drop(columns="y")
    calibration = ebjax.calibrate(sample, population, formula="~ a + b + sex")
    effect = ebjax.balance(data, "d ~ a + b + sex").effect("y", variance="asymptotic")
    mean = calibration.mean("y", variance="asymptotic")
    assert (mean.estimate, mean.se) == pytest.approx((effect.means.iloc[0], effect.means_se.iloc[0]))
    assert calibration.bootstrap("y", 1000, variance="asymptotic").se == pytest.approx(mean.se, rel=0.1)
    with pytest.raises(InfeasibleError, match=r"sex\[other\]"):
        ebjax.calibrate(
            sample, population.assign(sex=population.sex.mask(population.b > 11, "other")), formula="~ sex"
        )
    assert "Calibration" in calibration.report("y")


def test_shares_of_a_categorical_and_means_by_level():
    data = survey()
    calibration = ebjax.calibrate(data, {"b": 9})
    shares = calibration.mean("band", by="sex")
    women = data.sex == "f"
    assert shares.estimate["f", "band[old]"] == pytest.approx(
        np.average(data.band[women] == "old", weights=calibration.weights[women])
    )
    assert shares.estimate.sum() == pytest.approx(2)
    assert calibration.balance_table(also="a").mean_after["a"] == pytest.approx(
        calibration.mean("a").estimate
    )
    with pytest.raises(DataError, match="calibrate with by="):
        calibration.mean(ebjax.statistics.regression("y ~ a"), by="sex")
    assert calibration.mean("C(c)").ci[0].iloc[1] == pytest.approx(calibration.mean("c").ci[0])


@pytest.mark.parametrize(
    "limits",
    [
        {"min_weight": 0.5},
        {"ratio_bounds": (0.7, 1.5)},
        {"min_weight": 0.4, "max_weight": 2, "ratio_bounds": (0.5, 3)},
    ],
)
def test_bounded_weights_are_a_convex_solvers(limits):
    data = survey()[:60]
    calibration = ebjax.calibrate(
        data, {"a": data.a.mean() + 2.5, "b": data.b.mean()}, sampling_weights="s", **limits
    )
    base, x = (
        (data.s / data.s.mean()).to_numpy(),
        np.vstack([np.ones(60), data.a - data.a.mean() - 2.5, data.b - data.b.mean()]),
    )
    low, high = np.outer(limits.get("ratio_bounds", (1e-9, 99)), base)
    bounds = optimize.Bounds(
        np.maximum(low, limits.get("min_weight", 0)), np.minimum(high, limits.get("max_weight", 99))
    )
    expected = optimize.minimize(
        lambda w: (w @ np.log(w / base), 1 + np.log(w / base)),
        np.clip(base, bounds.lb, bounds.ub),
        jac=True,
        method="SLSQP",
        bounds=bounds,
        constraints=optimize.LinearConstraint(x, [60, 0, 0], [60, 0, 0]),
        options={"ftol": 1e-14, "maxiter": 500},
    ).x
    assert np.isclose(expected, bounds.lb).any()
    np.testing.assert_allclose(calibration.weights, expected, atol=1e-5)
    np.testing.assert_allclose(calibration.predict(data), calibration.weights, atol=1e-7)


@pytest.mark.parametrize(("name", "value"), [("min_weight", 0.97), ("ratio_bounds", (0.95, 1.05))])
def test_advice_on_limits_works_and_is_tight(name, value):
    with pytest.raises(InfeasibleError, match=f"{name}=.* is too") as caught:
        ebjax.balance(small(), SMALL, **{name: value})
    advised = getattr(caught.value, name)
    assert ebjax.balance(small(), SMALL, **{name: advised}).balance_table().smd_after.abs().max() < 1e-8
    with pytest.raises(InfeasibleError):
        ebjax.balance(
            small(),
            SMALL,
            **{name: advised + 0.01 if name == "min_weight" else (advised[0] + 0.02, advised[1] - 0.02)},
        )
