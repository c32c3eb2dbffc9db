import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import t

import ebjax
from tests.cases import SMALL, small


def closed_form(data, weights):
    """The ATT's influence and leverage, from the weighted regression of y on the terms among controls."""
    a, w = np.column_stack([np.ones(240), data[["a", "b", "c"]].astype(float)]), weights.to_numpy() / 80
    inverse = np.linalg.inv((a.T * w * ~data.d.to_numpy()) @ a)
    residuals = data.y - a @ inverse @ a.T @ (w * ~data.d * data.y)
    influence = np.where(data.d, (residuals - residuals[data.d].mean()) / 80, -w * residuals)
    return influence, np.where(data.d, 1 / 80, w * np.einsum("ij,jk,ik->i", a, inverse, a))


@pytest.mark.parametrize("seed", range(3))
def test_standard_errors_equal_the_closed_form(seed):
    fit = ebjax.balance(data := small(seed), SMALL)
    influence, leverages = closed_form(data, fit.weights)
    assert_allclose(fit.effect("y", variance="asymptotic").se, np.linalg.norm(influence))
    assert_allclose(fit.effect("y").se, np.linalg.norm(influence / (1 - leverages)))


def test_corrected_clusters_equal_the_closed_form():
    data = small()
    data["g"] = np.arange(240) % np.where(data.d, 4, 20) + 100 * data.d
    fit = ebjax.balance(data, SMALL)
    influence, leverages = closed_form(data, fit.weights)
    sums = data.assign(psi=influence / (1 - leverages), share=fit.weights / 80).groupby("g").sum()
    v = (sums.share**2).groupby(sums.d > 0).sum()
    se, freedom = np.sqrt(np.sum(sums.psi**2 / (1 - sums.share))), v.sum() ** 2 / np.sum(v**2 / (1 / v - 1))
    effect = fit.effect("y", cluster="g")
    assert_allclose(
        [effect.se, np.abs(np.subtract(effect.ci, effect.estimate)).min()], [se, se * t.ppf(0.975, freedom)]
    )
    assert effect.table().clusters.item() == 24


def test_copied_rows_clustered_by_their_original():
    data = small()
    copies = data.loc[data.index.repeat(5)].reset_index()
    se = ebjax.balance(copies, SMALL).effect("y", cluster="index", variance="asymptotic").se
    assert_allclose(se, ebjax.balance(data, SMALL).effect("y", variance="asymptotic").se * np.sqrt(240 / 239))


def test_an_arm_in_one_cluster_has_no_standard_error():
    data = small()
    fit = ebjax.balance(data.assign(g=np.where(data.d, -1, np.arange(240) % 9)), SMALL)
    for infer in fit.effect, fit.bootstrap:
        with pytest.raises(ebjax.DataError, match="treated rows are in one cluster"):
            infer("y", cluster="g")


def test_an_arm_of_one_row_has_no_standard_error():
    data = small().head(30).assign(d=np.arange(30) == 0)
    data.loc[0, "a"] = 41
    fit = ebjax.balance(data, "d ~ a")
    assert np.isnan(fit.effect("y").se) and "no standard error" in fit.effect("y").summary()


def test_several_outcomes_have_a_covariance():
    data = small()
    data["z"] = data.a**2 / 100
    fit = ebjax.balance(data, SMALL)
    both, difference = fit.effect(["y", "z"]), fit.effect(data.y - data.z)
    assert_allclose(both.estimate["y"] - both.estimate["z"], difference.estimate)
    assert_allclose(np.array([1, -1]) @ both.vcov.to_numpy() @ [1, -1], difference.se**2)
    assert both.means.shape == (2, 2) and list(both.table().index) == ["y", "z"]


def test_a_sum_of_balanced_terms_tests_nothing():
    data = small()
    effect = ebjax.balance(data.assign(placebo=2 * data.a - data.b), SMALL).effect(["placebo", "y"])
    assert np.isnan(effect.p_value["placebo"]) and effect.p_value["y"] < 0.001
    assert "placebo is balanced by construction" in effect.summary()


@pytest.mark.parametrize("seed", range(6))
def test_odds_are_undefined_when_every_control_has_the_event(seed):
    data = small(seed)
    with pytest.raises(ebjax.DataError, match="undefined"):
        ebjax.balance(data, SMALL).effect((data.y > 5) | ~data.d, scale="odds_ratio")


def test_adjusting_for_balanced_terms_changes_nothing():
    fit = ebjax.balance(small(), SMALL)
    plain, adjusted = fit.effect("y"), fit.effect("y", adjust=True)
    assert_allclose(adjusted.estimate, plain.estimate)
    assert_allclose(adjusted.se, plain.se, rtol=0.05)


def test_adjustment_refuses_to_extrapolate_to_an_unseen_level():
    data = small()
    with pytest.raises(ebjax.DataError, match="does not vary in one arm"):
        ebjax.balance(data.assign(theirs=data.d & data.c), SMALL).effect("y", adjust=["a", "b", "theirs"])


@pytest.mark.parametrize(
    ("outcome", "options", "message"),
    [
        ("a", {}, "one of the covariates"),
        ("d", {}, "is the treatment"),
        ("why", {}, "no column 'why'"),
        ("gappy", {}, "'gappy' has 1 missing value"),
        ("y", {"cluster": "gappy"}, "'gappy' has 1 missing value"),
        ("y", {"scale": "odds_ratio"}, "between 0 and 1"),
        ("never", {"scale": "ratio"}, "undefined"),
        ("y", {"level": 95}, "such as 0.95"),
        ("y", {"variance": "robust"}, "variance must be one of"),
    ],
)
def test_bad_questions_are_named(outcome, options, message):
    fit = ebjax.balance(small().assign(gappy=[np.nan, *range(239)], never=0), SMALL)
    with pytest.raises(ebjax.DataError, match=message):
        fit.effect(outcome, **options)
