import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import ebjax
from ebjax import DataError
from tests.cases import FORMULA, OUTCOME, SMALL, followed_up, small


@pytest.mark.parametrize(
    ("estimand", "estimate", "se"), [("ATT", 3.323967140, 0.48538889), ("ATE", 3.326538346, 0.49321947)]
)
def test_observed_matches_calibrating_each_arm_in_r(estimand, estimate, se):
    data = followed_up()
    fit = ebjax.balance(data, FORMULA, estimand, observed=data[OUTCOME].notna())
    effect = fit.effect(OUTCOME, variance="asymptotic")
    assert (effect.estimate, effect.se) == pytest.approx((estimate, se), abs=1e-7)
    assert not fit.weights[data[OUTCOME].isna()].any()
    seen = data[OUTCOME].notna()
    assert fit.predict(data[seen]).to_numpy() == pytest.approx(fit.weights[seen].to_numpy())


def test_unobserved_outcomes_never_matter():
    data, seen = small(), np.arange(240) % 9 > 0

    def figures(unseen):
        fit = ebjax.balance(data.assign(y=data.y.where(seen, unseen)), SMALL, "ATE", observed=seen)
        analysis = fit.sensitivity("y")
        return [
            *fit.effect("y").ci,
            *fit.bootstrap("y", 100).ci,
            *analysis.bounds(2),
            analysis.robustness_value,
        ]

    assert figures(np.nan) == pytest.approx(figures(30.0))


def test_a_missing_outcome_with_weight_offers_observed():
    with pytest.raises(DataError, match=r"Fit with observed=data\['wt82_71'\].notna\(\)"):
        ebjax.balance(followed_up(), FORMULA).effect(OUTCOME)


def test_an_outcome_may_be_missing_where_the_weight_is_zero():
    data = small()
    data["only"] = ~data.d & (np.arange(240) < 20)
    fit = ebjax.balance(data.assign(gappy=data.y.mask(data.only)), SMALL + " + only")
    assert fit.effect("gappy").ci == pytest.approx(fit.effect("y").ci)
    with pytest.raises(DataError, match="would give weight to rows whose outcome is missing"):
        fit.frontier("gappy")


def test_pool_follows_rubins_rules():
    fits = [
        ebjax.balance(small().assign(y=lambda d, seed=seed: np.exp((d.y + small(seed).y / 2) / 5)), SMALL)
        for seed in (1, 2, 3)
    ]
    effects = [fit.effect("y", scale="ratio", variance="asymptotic") for fit in fits]
    logs, within = np.log([one.estimate for one in effects]), np.mean([one.se**2 for one in effects])
    between, pooled = 4 / 3 * logs.var(ddof=1), ebjax.pool(effects)
    margin = stats.t.ppf(0.975, 2 * (1 + within / between) ** 2) * np.sqrt(within + between)
    assert np.log(pooled.ci) == pytest.approx([logs.mean() - margin, logs.mean() + margin])
    assert pooled.vcov.iloc[0, 0] == pytest.approx(within + between)
    assert "3 imputations" in pooled.summary()
    with pytest.raises(DataError, match="same question"):
        ebjax.pool([effects[0], fits[1].effect("y")])


def test_an_event_study_shows_its_balanced_periods():
    fit = ebjax.balance(small(), SMALL)
    effect = fit.effect(["a", "b", "y"])
    assert effect.p_value.isna().tolist() == [True, True, False]
    assert effect.estimate["y"] == pytest.approx(fit.effect("y").estimate)
    ax = effect.plot()
    assert [label.get_text() for label in ax.get_xticklabels()] == ["a", "b", "y"]
    plt.close(ax.figure)
    with pytest.raises(DataError, match="one of the covariates"):
        fit.effect(["a", "b"])
