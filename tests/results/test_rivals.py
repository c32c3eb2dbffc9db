import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebjax
from tests.cases import SMALL, small

SCORE = np.random.default_rng(1).choice(np.arange(2, 30) / 32, 240)  # with ties, and neighbours equally far


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimand", "g", "normalise"),
    [
        ("ATT", SCORE, False),
        ("ATUT", 1 - SCORE, False),
        ("ATE", 1, False),
        ("ATO", SCORE * (1 - SCORE), True),
        ("ATE", SCORE**2, True),
    ],
)
def test_weighted_effects_with_a_known_score(estimand, g, normalise):
    data = small()
    custom = g if estimand == "ATE" and normalise else None
    fit = ebjax.propensity(data, SMALL, estimand, score=SCORE, g=custom, normalise=normalise)
    ones, zeros = g * data.d / SCORE, g * ~data.d / (1 - SCORE)
    size = {"ATT": 80, "ATUT": 160}.get(estimand, 240)
    expected = data.y @ (ones / ones.sum() - zeros / zeros.sum() if normalise else (ones - zeros) / size)
    assert_allclose(fit.effect("y").estimate, expected)


@pytest.mark.parametrize(("model", "formula"), [("logit", SMALL), ("cells", "d ~ c")])
def test_propensity_leverages_equal_finite_differences(model, formula):
    def shares(sampling):
        weighting = ebjax.propensity(small(), formula, "ATT", model, sampling_weights=sampling)._weighting
        return weighting.by_row, weighting.prepared.layout.scatter(weighting.leverages, 240)

    before, leverages = shares(np.ones(240))
    for row in range(6):
        after, _ = shares(np.exp(1e-5 * (np.arange(240) == row)))
        assert_allclose(leverages[row], 1 - np.log(after[row] / before[row]) / 1e-5, rtol=1e-3)


def abadie_imbens(data, features, estimand):
    """By comparing every pair of rows."""
    d, y = data.d.to_numpy(), data.y.to_numpy()
    distances = np.sum((features[:, None] - features) ** 2, axis=-1) + np.diag(np.full(240, np.inf))

    def nearest(allowed):
        masked = np.where(allowed, distances, np.inf)
        ties = np.isclose(masked, masked.min(axis=1, keepdims=True), 1e-10, 0)
        return ties / ties.sum(axis=1, keepdims=True)

    target = d if estimand == "ATT" else np.ones(240, bool)
    matches, twins = nearest(d[:, None] != d) * target[:, None], nearest(d[:, None] == d)
    effects = (np.where(d, 1, -1) * (y - matches @ y))[target]
    noise, uses = (y - twins @ y) ** 2 / (1 + twins.max(axis=1)), matches.sum(axis=0)
    reuse = uses**2 + 2 * uses * target - np.sum(matches**2, axis=0)
    return effects.mean(), np.sqrt(np.sum((effects - effects.mean()) ** 2) + reuse @ noise) / target.sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimand", "distance"), [("ATT", None), ("ATE", None), ("ATT", "mahalanobis"), ("ATT", "diagonal")]
)
def test_matching_equals_a_search_of_all_pairs_in_any_row_order(estimand, distance):
    data = small().round({"a": -1}).assign(p=SCORE)
    x = data[["a", "b", "c"]].to_numpy(float)
    features = {
        None: SCORE[:, None],
        "diagonal": x / x.std(axis=0),
        "mahalanobis": x @ np.linalg.cholesky(np.linalg.inv(np.cov(x.T))),
    }
    for rows in data, data.sample(frac=1, random_state=0):
        effect = ebjax.match(
            rows, SMALL, estimand, distance=distance, score=None if distance else "p"
        ).effect("y")
        assert_allclose([effect.estimate, effect.se], abadie_imbens(data, features[distance], estimand))


def test_matching_refuses_what_needs_a_derivative():
    fit = ebjax.match(small(), SMALL)
    for refused in fit.bootstrap, fit.sensitivity, fit.estimator:
        with pytest.raises(ebjax.DataError, match=r"[Mm]atching"):
            refused("y")


@pytest.mark.parametrize("method", [ebjax.propensity, ebjax.match])
def test_separation_is_refused_unless_it_is_outside_the_target(method):
    data = small()
    some = np.arange(240) < 20
    for separated in data.assign(a=data.a + 100 * data.d), data.assign(c=data.d & some):
        with pytest.raises(ebjax.InfeasibleError, match="No common support"):
            method(separated, SMALL)
    assert (method(data.assign(c=~data.d & some), SMALL).weights[~data.d & some] == 0).all()


def test_trimming_by_score_refits_on_the_rest():
    data = small()
    inside = ebjax.propensity(data, SMALL).scores.between(0.2, 0.8)
    fit = ebjax.propensity(data, SMALL, trim=0.2)
    assert (fit.weights[~inside] == 0).all() and "Trimmed" in fit.summary()
    assert_allclose(fit.weights[inside], ebjax.propensity(data[inside], SMALL).weights)


def test_compare():
    data = small()
    table = ebjax.compare(data, SMALL, "y")
    assert list(table.index) == ["EBW", "PSW", "PSM", "DVR"] and list(table) == [
        "estimate",
        "se",
        "ci_low",
        "ci_high",
        "note",
    ]
    assert_allclose(table.estimate["DVR"], data.y[data.d].mean() - data.y[~data.d].mean())
    assert (
        "common support"
        in ebjax.compare(ebjax.datasets.example(3), "d ~ x1 + x2 + x3", "y", model="cells").note["PSW"]
    )
