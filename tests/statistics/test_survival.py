"""Against WeightIt 2.0.0 and survival 3.8 in R, and against lifelines."""

import itertools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ebjax
from ebjax import DataError, statistics
from ebjax.results import curves
from tests.cases import FORMULA, followed_up

HAZARD = statistics.hazard_ratio("months", "death")


@pytest.fixture(scope="module")
def data():
    return followed_up()


@pytest.fixture(scope="module")
def att(data):
    return ebjax.balance(data, FORMULA)


@pytest.mark.parametrize(
    ("estimand", "log", "se"), [("ATT", 0.03910033725, 0.10560388272), ("ATE", 0.02864706009, 0.11101157919)]
)
def test_hazard_ratio_is_weightits(data, estimand, log, se):
    effect = ebjax.balance(data, FORMULA, estimand).effect(HAZARD, variance="asymptotic")
    assert (np.log(effect.estimate), effect.se) == pytest.approx((log, se), abs=1e-7)
    assert effect.ci[0] == pytest.approx(np.exp(log - 1.959964 * se), rel=1e-6)


@pytest.mark.parametrize(
    ("statistic", "means", "se"),
    [
        (statistics.survival("months", "death", at=100), [0.8105549873, 0.7780373832], 0.02146153),
        (statistics.rmst("months", "death", up_to=100), [91.01600622, 89.39719626], 1.25686087),
    ],
)
def test_curves_are_survfits(att, statistic, means, se):
    effect = att.effect(statistic, variance="asymptotic")
    assert effect.means.tolist() == pytest.approx(means, rel=1e-8)
    assert (effect.estimate, effect.se) == pytest.approx((means[1] - means[0], se), rel=1e-6)


def test_times_without_ties_agree_with_lifelines(data):
    """The figures are lifelines 0.30.3's, under these weights. It is not installed, since it would hold pandas back."""
    data = data.assign(months=data.months * np.random.default_rng(0).uniform(0.5, 1, len(data)))
    fit = ebjax.balance(data, FORMULA, "ATE")
    assert fit.effect(HAZARD).estimate == pytest.approx(1.0360119559)
    assert fit.effect(statistics.survival("months", "death", 80)).means.iloc[0] == pytest.approx(0.8262772143)


def test_a_list_of_times_and_a_ratio(att):
    effect = att.effect(statistics.survival("months", "death", at=[0, 50, 100]), scale="ratio")
    assert effect.estimate.tolist()[::2] == pytest.approx([1, 0.7780373832 / 0.8105549873])
    assert "Events in death" in effect.summary()


def test_the_bootstrap_agrees_with_the_gradient(att):
    assert att.bootstrap(HAZARD, 600).se == pytest.approx(att.effect(HAZARD).se, rel=0.1)


@pytest.mark.slow
def test_three_arms_and_an_anchored_comparison(data):
    three = ebjax.balance(data, "exercise ~ age + sex", "ATE").effect(HAZARD).estimate
    assert three["2 - 0"] == pytest.approx(three["2 - 1"] * three["1 - 0"])
    calibration = ebjax.calibrate(data, {"age": 50})
    own = calibration.effect(HAZARD, treatment="qsmk")
    versus = calibration.effect(HAZARD, treatment="qsmk", versus=(0.8, 0.1))
    assert (versus.estimate, versus.se) == pytest.approx((own.estimate / 0.8, np.hypot(own.se, 0.1)))
    alone = calibration.mean(statistics.survival("months", "death", 119))
    assert alone.estimate == pytest.approx(np.average(data.months > 119, weights=calibration.weights))


@pytest.mark.parametrize(
    ("change", "statistic", "message"),
    [
        (lambda d: {"death": d.death * d.qsmk}, HAZARD, "controls have no events"),
        (lambda d: {"months": d.months - 5}, HAZARD, "cannot be negative"),
        (lambda d: {"death": d.death + 1}, HAZARD, "1 for an event and 0"),
        (lambda d: {"months": d.months + 200 * d.qsmk}, HAZARD, "0 or infinite"),
        (lambda d: {}, statistics.survival("months", "death", 121), "past follow-up"),
        (lambda d: {}, statistics.rmst("months", "death", 0.5), "no events before 0.5"),
    ],
)
def test_what_has_no_answer_is_refused(data, change, statistic, message):
    with pytest.raises(DataError, match=message):
        ebjax.balance(data.assign(**change(data)), FORMULA).effect(statistic)


def test_bounds_and_e_value_of_a_hazard_ratio(att):
    analysis = att.sensitivity(HAZARD)
    assert np.log(analysis.bounds(1.5)) == pytest.approx([-0.6187193, 0.7687487], abs=1e-6)
    ratio = analysis.effect.estimate
    risk = (1 - 0.5**ratio**0.5) / (1 - 0.5 ** (1 / ratio) ** 0.5)
    assert (analysis.e_value, analysis.e_value_ci) == pytest.approx((risk + np.sqrt(risk * (risk - 1)), 1))
    assert "from a search" in analysis.summary()


def test_bounds_on_a_restricted_mean_are_the_best_corners():
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"d": np.arange(14) < 5, "x": rng.normal(size=14), "t": rng.permutation(14) + 1.0})
    data["e"] = np.arange(14) % 4 > 0
    fit = ebjax.balance(data, "d ~ x")
    analysis, controls = fit.sensitivity(statistics.rmst("t", "e", 9)), data[~data.d].sort_values("t")
    corners = np.array(list(itertools.product([0.5, 2], repeat=9))) * fit.weights[controls.index].to_numpy()
    curve = np.cumprod(
        1 - corners * controls.e.to_numpy() / np.cumsum(corners[:, ::-1], axis=1)[:, ::-1], axis=1
    )
    edges = np.minimum([*controls.t, np.inf], 9)
    effects = analysis.effect.means.iloc[1] - edges[0] - curve @ np.diff(edges)
    assert analysis.bounds(2) == pytest.approx((effects.min(), effects.max()))


def test_a_study_of_a_hazard_ratio():
    def draw(key):
        x, u, t = jax.random.normal(key, (3, 300))
        treated, time = 0.5 * x + u > 0.5, -jnp.log(jax.scipy.stats.norm.cdf(t))
        time /= jnp.where(treated, 2, 1)
        return ebjax.Sample(x[:, None], treated, {"t": jnp.minimum(time, 1.5), "e": 1.0 * (time < 1.5)})

    estimator = ebjax.estimators.entropy(statistic=statistics.hazard_ratio("t", "e"))
    row = ebjax.simulate(draw, {"cox": estimator}, replicates=400, truth=2.0).summary().iloc[0]
    assert abs(row.bias) < 0.04
    assert 0.92 < row.coverage < 0.98


def test_the_plot_has_the_curves_and_the_numbers_at_risk(att, data):
    ax = att.plot_survival("months", "death")
    times, curve = ax.lines[1].get_data()
    assert curve[np.searchsorted(times, 100, "right") - 1] == pytest.approx(0.7780373832)
    assert f"{data.qsmk.sum():,.0f}" in [text.get_text() for text in ax.texts]
    plt.close(ax.figure)
    html = att.report(HAZARD)
    assert all(
        part in html
        for part in ("Survival curves", f"ebjax {ebjax.__version__}", "qsmk ~ ", "Events in death")
    )
    assert "Influential rows" not in html


def test_an_odds_ratios_e_value_asks_whether_the_event_is_rare(att):
    sens = att.sensitivity(statistics.survival("months", "death", 40), scale="odds_ratio")
    assert sens.effect.means.min() > 0.85
    ratio = max(sens.effect.estimate, 1 / sens.effect.estimate)
    assert sens.e_value == pytest.approx(ratio + np.sqrt(ratio * (ratio - 1)))


def test_a_band_made_in_batches_is_the_same(att, monkeypatch):
    monkeypatch.setattr(curves, "_ENTRIES_AT_ONCE", 12_000)
    ax = att.plot_survival("months", "death")
    corners = ax.collections[1].get_paths()[0].vertices
    times = np.unique(corners[:, 0])
    assert len(times) == 12
    whole = curves.ask(
        att._weighting,
        statistics.survival("months", "death", times),
        groups=att._weighting.prepared.arms._replace(compared=False),
    )
    expected = ebjax.Effect._of(whole).table().loc[1]
    assert_allclose([corners[corners[:, 0] == time, 1].min() for time in times], expected.ci_low)
