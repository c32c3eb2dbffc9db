import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebjax
from tests.cases import small


@pytest.fixture
def data():
    data = small()
    return data.assign(g=np.array(["x", "y", "z"])[np.arange(240) % 3], event=data.y > 4.5)


@pytest.mark.parametrize(
    ("margin", "shares"),
    [
        ({"x": 20, "y": 30, "z": 50}, [0.2, 0.3, 0.5]),
        ({"x": 0.33, "y": 0.33, "z": 0.33}, [1 / 3] * 3),
        ({"x": 0.5}, [0.5, 0.25, 0.25]),
        ({"x": 0.4, "y": 0.6, "z": 0}, [0.4, 0.6, 0]),
    ],
)
def test_margins(data, margin, shares):
    weights = ebjax.calibrate(data, {"g": margin}, total=1000).weights
    assert_allclose(weights.groupby(data.g).sum(), 1000 * np.array(shares), atol=1e-5)


@pytest.mark.parametrize("margin", [{"x": 0.4, "y": 0.6}, {"x": 0.41, "y": 0.6}, {"x": 40, "y": 60}])
def test_a_level_is_not_dropped_unasked(data, margin):
    with pytest.raises(ebjax.DataError, match=r"leave out 'z', in 80 rows.*'z': 0.*To keep"):
        ebjax.calibrate(data, {"g": margin})
    assert (ebjax.calibrate(data, {"g": margin | {"z": 0}}).weights[data.g == "z"] == 0).all()


def test_counts_must_have_one_total(data):
    counts = {"g": {"x": 10_000, "y": 10_000, "z": 11_000}, "c": {True: 14_000, False: 14_500}}
    with pytest.raises(ebjax.DataError, match=r"'g' sum to 31,000.*'c' to 28,500.*shares"):
        ebjax.calibrate(data, counts)
    for unit in 1, 100, 31_000:
        margin = {level: unit * n / 28_500 for level, n in counts["c"].items()}
        weights = ebjax.calibrate(data, counts | {"c": margin}).weights
        assert_allclose(weights @ data.c / 240, 14_000 / 28_500)


@pytest.mark.parametrize(
    ("target", "advice"), [(65, "0.65 for 65%"), ({"mean": 147}, "Give a count divided")]
)
def test_a_binary_column_takes_a_share(data, target, advice):
    with pytest.raises(ebjax.DataError, match=f"'c' is 0 or 1, so its target is a share.*{advice}"):
        ebjax.calibrate(data, {"c": target})
    assert_allclose(ebjax.calibrate(data, {"c": 0.65}).weights @ data.c / 240, 0.65)


def test_the_advice_on_gaps_works(data):
    data.loc[:2, "a"] = np.nan
    with pytest.raises(
        ebjax.DataError, match=r'Pass missing="drop" to leave those rows out, or fill them in\.$'
    ):
        ebjax.calibrate(data, {"a": 43})
    assert_allclose(ebjax.calibrate(data, {"a": 43}, missing="drop").weights[3:] @ data.a[3:] / 237, 43)


def test_a_mean_of_numbered_levels_predicts(data):
    data = data.astype({"b": "category"})
    cal = ebjax.calibrate(data, {"b": 9})
    assert_allclose(cal.predict(data), cal.weights)


def test_the_table_says_what_its_rows_are(data):
    cal = ebjax.calibrate(data, {"b": {"median": 10}, "a": {"mean": 43, "sd": 10}})
    table = cal.balance_table()
    assert table.smd_after.abs().max() < 1e-7 and table.mean_after["b<=10 (at least 0.5)"] > 0.55
    assert table.smd_before["b<10 (at most 0.5)"] > 0.1 and table.smd_before["b<=10 (at least 0.5)"] == 0
    assert_allclose(table.mean_before["a^2"], ((data.a - 43) ** 2).mean())
    assert "a^2 is (a - 43)^2" in " ".join(cal.summary().split())


def test_a_median_on_tied_data(data):
    assert_allclose(ebjax.calibrate(data, {"b": {"median": data.b.median()}}).weights, 1)
    weights = ebjax.calibrate(data, {"b": {"median": 10}, "a": {"quantiles": {0.25: 36}}}).weights / 240
    assert weights[data.b < 10].sum() == pytest.approx(0.5) and weights[data.b <= 10].sum() > 0.5
    assert weights[data.a <= 36].sum() == pytest.approx(0.25)


def test_targets_are_constants_in_the_standard_error(data):
    cal = ebjax.calibrate(data, {"a": 43})
    w, a = cal.weights.to_numpy() / 240, np.column_stack([np.ones(240), data.a])
    residuals = data.y - a @ np.linalg.solve((a.T * w) @ a, a.T @ (w * data.y))
    assert_allclose(cal.mean("y", variance="asymptotic").se, np.linalg.norm(w * residuals))
    assert_allclose(data.a @ cal.replicate_weights(5) / 240, 43)
    assert_allclose(cal.predict(data), cal.weights)


def test_a_small_arm_is_corrected_by_its_own_size(data):
    few = np.arange(240) < 5
    cal = ebjax.calibrate(data.assign(a=data.a.mask(few, 0) - data.a[~few].mean() * ~few), {"a": 0})
    corrected, asymptotic = (
        cal.effect(data.y * few, few, variance=name).se for name in ("corrected", "asymptotic")
    )
    assert_allclose(corrected / asymptotic, 5 / 4, rtol=1e-3)


def test_indirect_comparisons_count_the_comparator(data):
    cal = ebjax.calibrate(data, {"a": 43})
    risks = (cal.weights * data.event).groupby(data.d).sum() / cal.weights.groupby(data.d).sum()
    own = cal.effect("event", "d", "odds_ratio")
    anchored = cal.effect("event", "d", "odds_ratio", versus=(0.8, 0.15))
    assert_allclose(own.estimate, (risks / (1 - risks)).pct_change().iloc[1] + 1)
    assert_allclose([anchored.estimate, anchored.se], [own.estimate / 0.8, np.hypot(own.se, 0.15)])
    assert (
        cal.effect("event", scale="odds_ratio", versus=(0.4, 0.02))
        .summary()
        .startswith("Odds ratio of event")
    )
    mean, unanchored = cal.mean("event"), cal.effect("event", scale="ratio", versus=(0.4, 0.02))
    assert_allclose(
        [unanchored.estimate, unanchored.se], [mean.estimate / 0.4, np.hypot(mean.se / mean.estimate, 0.05)]
    )


@pytest.mark.parametrize(
    ("targets", "error", "message"),
    [
        ({"g": {"x": 0.5, "y": 0.3, "z": 0.1}}, ebjax.DataError, "sum to 0.9"),
        ({"g": {"x": 20, "y": 30}}, ebjax.DataError, "leave out 'z'"),
        ({"g": {"w": 0.1}}, ebjax.InfeasibleError, "No row has 'g' = 'w'"),
        ({"a": {"sd": 3}}, ebjax.DataError, "needs a mean"),
        ({"a": {"mean": 40, "var": 3}}, ebjax.DataError, "has 'var'"),
        ({"a": "forty"}, ebjax.DataError, "finite number"),
        ({"g": 0.5}, ebjax.DataError, "must be numbers"),
        ({"a": 400}, ebjax.InfeasibleError, "only span"),
    ],
)
def test_bad_targets_are_named(data, targets, error, message):
    with pytest.raises(error, match=message):
        ebjax.calibrate(data, targets)
