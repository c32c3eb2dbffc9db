"""The default interval: against independent formulas, the same through every interface, and its coverage."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ebjax
from bench import coverage
from ebjax.inference.intervals import critical_value
from tests.cases import SMALL, small


def unweighted(events, rows):
    """Two arms that are balanced already, with these many events."""
    y = np.concatenate([np.arange(n) < k for k, n in zip(events, rows, strict=True)])
    return ebjax.balance(pd.DataFrame({"d": np.repeat([1, 0], rows), "a": 1.0, "y": y}), "d ~ a")


def wilson(events, rows):
    """On the size that the corrected variance implies, which is a little below the number of rows."""
    share, size = events / rows, (rows - 1) ** 2 / rows if 0 < events < rows else rows
    roots = np.roots([size + 1.959964**2, -(2 * size * share + 1.959964**2), size * share**2])
    return share, *np.sort(roots)


@pytest.mark.parametrize("events", [(3, 9), (0, 9), (0, 0), (80, 150)])
def test_a_risk_difference_has_newcombes_interval(events):
    (p, low, high), (q, below, above) = map(wilson, events, (80, 160), strict=True)
    effect = unweighted(events, (80, 160)).effect("y")
    expected = p - q - np.hypot(p - low, above - q), p - q + np.hypot(high - p, q - below)
    assert_allclose(effect.ci, expected, rtol=1e-6)
    assert f"{events[1]} of 160 controls; {events[0]} of 80 treated rows" in " ".join(
        effect.summary().split()
    )


def test_an_arm_with_no_events_proves_little_and_has_no_ratio():
    fit = unweighted((0, 9), (30, 160))
    assert fit.effect("y", variance="asymptotic").p_value < 0.005 and fit.effect("y").p_value > 0.15
    with pytest.raises(ebjax.DataError, match="undefined: an arm has no events") as caught:
        fit.effect("y", scale="ratio")
    assert "difference" not in str(caught.value)


def test_small_arms_get_satterthwaites_degrees_of_freedom():
    data = pd.DataFrame({"d": np.arange(40) < 5, "a": 1.0, "y": np.resize([-2.0, -1, 0, 1, 2], 40)})
    effect, parts = ebjax.balance(data, "d ~ a").effect("y"), np.array([10 / 4**2, 70 / 34**2])
    freedom = parts.sum() ** 2 / np.sum(parts**2 / [4, 34])
    assert_allclose(effect.ci[1], np.sqrt(parts.sum()) * stats.t.ppf(0.975, freedom))


@pytest.mark.parametrize("level", [0.5, 0.95, 0.9999])
def test_critical_values_are_students(level):
    freedom = np.array([1, 2.5, 30, 40, 77, 80, 220, 1e4, np.inf])
    assert_allclose(critical_value(level, freedom), stats.t.ppf((1 + level) / 2, freedom), rtol=1e-8)


def outcomes():
    data = small()
    return data.assign(event=data.y > 6, cost=np.exp(data.y - 0.8 * data.d), faint=data.y - 0.8 * data.d)


FITS = {
    "exact": ebjax.balance,
    "tolerance": lambda *given: ebjax.balance(*given, tolerance=0.1),
    "matching": ebjax.match,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize(
    ("outcome", "scale"), [("faint", None), ("cost", None), ("event", None), ("event", "ratio")]
)
def test_the_p_value_is_the_level_at_which_the_interval_reaches_no_effect(name, outcome, scale):
    fit = FITS[name](outcomes(), SMALL)
    limits = fit.effect(outcome, scale=scale, level=1 - fit.effect(outcome, scale=scale).p_value).ci
    assert np.abs(np.subtract(limits, scale == "ratio")).min() < 1e-6 * (limits[1] - limits[0])


@pytest.mark.parametrize("name", ["tolerance", "matching"])
def test_imbalance_makes_the_interval_span_the_adjusted_one(name):
    fit = FITS[name](small(), SMALL)
    effect, adjusted = fit.effect("y"), fit.effect("y", adjust=True)
    assert effect.ci[0] < adjusted.ci[0] + 0.01 and effect.ci[1] > effect.estimate + 1.96 * effect.se
    assert f"by {adjusted.estimate - effect.estimate:.3f}" in " ".join(effect.summary().split())
    assert "adjust=True" in effect.summary() and "imbalance" not in adjusted.summary()


def test_a_term_that_the_regression_cannot_reach_is_named():
    data = small().assign(theirs=lambda data: data.index.isin(data.index[data.d][:2]))
    effect = ebjax.balance(data, f"{SMALL} + theirs", tolerance=0.2).effect("y")
    assert "cannot reach 'theirs'" in " ".join(effect.summary().split()) and np.isfinite(effect.ci).all()


@pytest.mark.slow
def test_every_interface_gives_the_same_interval():
    data = outcomes()
    ys = {name: data[name].to_numpy(float) for name in ("event", "cost")}
    sample = ebjax.Sample(data[["a", "b", "c"]].to_numpy(float), jnp.asarray(data.d.to_numpy()), ys)
    ours = {
        "exact": ebjax.estimators.entropy(),
        "tolerance": ebjax.estimators.entropy(tolerance=0.1),
        "matching": ebjax.estimators.matching(),
    }
    study = ebjax.simulate(lambda key: sample, ours, 0.0, replicates=1).estimates
    for name, rows in study.groupby("estimator"):
        assert_allclose(rows[["ci_low", "ci_high"]].T, FITS[name](data, SMALL).effect(list(ys)).ci, rtol=1e-6)
    fit = ebjax.balance(data, SMALL)
    assert_allclose(
        ebjax.compare(data, SMALL, "event").loc["EBW", ["ci_low", "ci_high"]].tolist(), fit.effect("event").ci
    )
    grouped = ebjax.balance(data, "d ~ a + b", by="c").effect("event").subgroups
    assert_allclose(
        grouped.loc[True, ["ci_low", "ci_high"]],
        ebjax.balance(data[data.c], "d ~ a + b").effect("event").ci,
        rtol=1e-6,
    )
    for one, outcome in (fit, "event"), (FITS["tolerance"](data, SMALL), "y"):
        analytic, resampled = one.effect(outcome).ci, one.bootstrap(outcome, 1000).ci
        assert_allclose(resampled, analytic, atol=0.08 * (analytic[1] - analytic[0]))


def test_a_share_stays_in_its_range():
    cal = ebjax.calibrate(small().assign(y=np.arange(240) == small().a.argmax()), {"a": 47})
    assert cal.mean("y", variance="asymptotic").ci[0] < 0 < cal.mean("y").ci[0]
    assert cal.bootstrap("y", 200).ci[0] >= 0 and cal.effect("y", versus=(0.99, 0.05)).ci[0] == -1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "risk 5%, 30 + 300",
        "5 treated + 300",
        "tolerance=0.1, 200 + 400",
        "lognormal costs, 200 + 400, poor overlap",
    ],
)
def test_the_default_covers_where_the_usual_interval_does_not(name):
    usual, _, default, _ = coverage.by_study(name, 1500)
    assert usual < 0.93 < default < 0.985
