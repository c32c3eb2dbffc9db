"""A statistic that ebjax has never seen gets all of the inference."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebjax
from tests.cases import FORMULA, SMALL, followed_up, small


def kaplan_meier(weights, arm, time, event, at=100):
    order = jnp.argsort(time)
    time, event = time[order], event[order]
    first = jnp.searchsorted(time, time)  # of the rows that tie

    def surviving(mass):
        at_risk = jnp.cumsum(mass[::-1])[::-1]
        deaths = jax.ops.segment_sum(mass * event * (time <= at), first, len(time))
        return jnp.prod(1 - deaths / jnp.where(at_risk > 0, at_risk, 1.0))

    control, treated = (surviving((weights * (arm == one))[order]) for one in (0, 1))
    return {"control": control, "treated": treated, "difference": treated - control}


def survival_gap(weights, arm, time, event):
    return kaplan_meier(weights, arm, time, event)["difference"]


def gap(weights, arm, y):
    return jnp.average(y, weights=weights * (arm == 1)) - jnp.average(y, weights=weights * (arm == 0))


def median(weights, arm, y):
    order = jnp.argsort(y)
    return y[order][jnp.argmax(jnp.cumsum(weights[order]) >= jnp.sum(weights) / 2)]


@pytest.mark.slow
def test_kaplan_meier_matches_r_and_gets_a_bootstrap_and_row_sensitivity():
    data = followed_up()
    fit, statistic = ebjax.balance(data, FORMULA), ebjax.Statistic(survival_gap, "months", "death")
    effect = fit.effect(ebjax.Statistic(kaplan_meier, "months", "death"), variance="asymptotic")
    assert_allclose(effect.estimate[["control", "treated"]], [0.8105549873, 0.7780373832], rtol=1e-6)
    assert_allclose(effect.se["difference"], 0.02146153, rtol=1e-5)
    assert_allclose(fit.bootstrap(statistic, variance="asymptotic").se, 0.02146153, rtol=0.05)
    sens = fit.sensitivity(statistic)
    row = sens.rows.abs().idxmax()
    up, down = (
        ebjax.balance(data, FORMULA, sampling_weights=np.exp(h * (data.index == row)))
        .effect(statistic)
        .estimate
        for h in (1e-3, -1e-3)
    )
    assert_allclose(sens.rows[row], (up - down) / 2e-3, rtol=1e-4)
    assert "for means only, and this is survival_gap" in " ".join(sens.summary().split())


def test_kaplan_meier_in_a_study():
    def draw(key):
        x, luck, wait, leave = jax.random.normal(key, (4, 300))
        death, censoring = 120 * jnp.exp(0.5 * x + wait), 200 * jnp.exp(leave)
        return ebjax.Sample(
            x[:, None],
            luck < x / 2 - 0.3,
            {"time": jnp.minimum(death, censoring), "event": death < censoring},
        )

    estimator = ebjax.estimators.entropy(statistic=ebjax.Statistic(survival_gap, "time", "event"))
    (row,) = ebjax.simulate(draw, {"EB": estimator}, 0.0, replicates=600).summary().itertuples()
    assert (
        row.outcome == "survival_gap" and abs(row.bias) < 3 * row.bias_mcse and 0.925 < row.coverage < 0.975
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda data: ebjax.balance(data, SMALL), {"cluster": "g"}),
        (lambda data: ebjax.balance(data, "d ~ a + b", by="c"), {}),
        (lambda data: ebjax.propensity(data, SMALL), {"variance": "asymptotic"}),
        (lambda data: ebjax.match(data, SMALL), {"variance": "asymptotic"}),
    ],
    ids=["clusters", "by", "propensity", "matching"],
)
def test_a_users_difference_of_means_equals_ours(make, options):
    fit = make(small().assign(g=np.arange(240) % 30))
    ours, theirs = (fit.effect(one, **options) for one in ("y", ebjax.Statistic(gap, "y")))
    assert_allclose([theirs.estimate, theirs.se], [ours.estimate, ours.se], rtol=1e-9)
    assert pickle.loads(pickle.dumps(theirs)).se == theirs.se
    if "subgroups" in ours.summary():
        assert_allclose(theirs.subgroups[["estimate", "se"]], ours.subgroups[["estimate", "se"]], rtol=1e-9)


def test_its_bootstrap_and_sensitivity_equal_ours():
    fit, statistic = ebjax.balance(small(), SMALL), ebjax.Statistic(gap, "y")
    assert_allclose(fit.bootstrap(statistic, 50).estimates, fit.bootstrap("y", 50).estimates)
    ours, theirs = fit.sensitivity("y"), fit.sensitivity(statistic)
    for figure in "targets", "rows", "without":
        assert_allclose(getattr(theirs, figure), getattr(ours, figure), atol=1e-12)
    for refused in (
        lambda: theirs.robustness_value,
        lambda: theirs.benchmarks,
        lambda: theirs.bounds(2, sharp=True),
    ):
        with pytest.raises(ebjax.DataError, match="for means"):
            refused()


def test_weights_are_scaled_as_the_fits_own():
    cal = ebjax.calibrate(small(), {"a": 43}, total=9000)
    total = cal.mean(ebjax.Statistic(lambda weights, arm, y: weights @ y, "y"))
    assert_allclose([total.estimate, total.se], 9000 * np.array([cal.mean("y").estimate, cal.mean("y").se]))


@pytest.mark.parametrize("smoothed", [False, True])
def test_a_median_gets_the_bootstrap_and_says_so(smoothed):
    def interpolated(weights, arm, y):
        order = jnp.argsort(jnp.where(weights > 0, y, jnp.inf))
        return jnp.interp(jnp.sum(weights) / 2, jnp.cumsum(weights[order]), y[order])

    fit = ebjax.balance(small(), SMALL)
    statistic = ebjax.Statistic(interpolated if smoothed else median, "y", by_arm=True)
    effect = fit.effect(statistic)
    assert "no useful gradient" in effect.summary() and (effect.means_se > 0).all()
    assert (
        effect.se == pytest.approx(fit.bootstrap(statistic).se) and 1 < effect.se / fit.effect("y").se < 2.5
    )
    with pytest.raises(ebjax.DataError, match="needs a gradient"):
        fit.sensitivity(statistic)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda weights, arm, y: jnp.mean(weights * y), {}, "reacts to rows of weight 0"),
        (
            lambda weights, arm, y: jnp.average(y, weights=weights) - jnp.max(y),
            {},
            "reacts to rows of weight 0",
        ),
        (lambda weights, arm, y: weights @ y / jnp.sum(arm), {}, "reacts to rows of weight 0"),
        (lambda weights, arm, y: weights * y, {}, "must return a number"),
        (lambda weights, arm, y: (weights @ y, 1.0), {}, "must return a number"),
        (lambda weights, y: weights @ y, {}, "must take weights, arm and 1 column"),
        (lambda weights, arm, y: y[arm == 1].mean(), {}, "with masks"),
        (lambda weights, arm, y: jnp.log(-jnp.sum(weights)), {}, "not finite"),
        (gap, {"scale": "ratio"}, "one figure of them all"),
        (gap, {"adjust": True}, "regression for means"),
    ],
)
def test_what_cannot_work_is_named(function, options, message):
    with pytest.raises(ebjax.DataError, match=message):
        ebjax.balance(small(), SMALL).effect(ebjax.Statistic(function, "y"), **options)


def test_a_changed_global_is_never_served_stale():
    fit, factors = ebjax.balance(small(), SMALL), np.ones(500)
    statistic = ebjax.Statistic(lambda weights, arm, y: jnp.asarray(factors)[250] * gap(weights, arm, y), "y")
    before = fit.effect(statistic).estimate
    factors = np.where(np.arange(500) == 250, 2.0, 1.0)
    assert fit.effect(statistic).estimate == pytest.approx(2 * before)


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_counting_weightless_rows_is_refused_in_any_units(unit):
    fit = ebjax.balance(small().assign(revenue=small().y * unit), SMALL)
    with pytest.raises(ebjax.DataError, match="reacts to rows of weight 0"):
        fit.effect(ebjax.Statistic(lambda weights, arm, y: jnp.mean(y > 5 * unit), "revenue", by_arm=True))


def test_round_off_in_a_figure_that_cancels_is_not_taken_for_that():
    def residual(weights, arm, y):
        return {"mean": (mean := jnp.average(y, weights=weights)), "zero": weights @ (y - mean)}

    found = ebjax.balance(small(), SMALL).effect(ebjax.Statistic(residual, "y", smooth=True))
    assert abs(found.estimate["zero"]) < 1e-9 < found.se["mean"]


def skewness(weights, arm, y):
    centred = y - jnp.average(y, weights=weights)
    return jnp.average(centred**3, weights=weights) / jnp.average(centred**2, weights=weights) ** 1.5


def test_a_curved_statistic_is_smooth():
    fit = ebjax.balance(small(), SMALL)
    for seed in range(12):
        outcome = np.random.default_rng(seed).lognormal(size=240)
        assert (
            "no useful gradient" not in fit.effect(ebjax.Statistic(skewness, outcome, by_arm=True)).summary()
        )


def test_the_user_can_say_whether_it_is_smooth():
    fit = ebjax.balance(small(), SMALL)
    rough = ebjax.Statistic(gap, "y", smooth=False)
    assert fit.effect(rough).se == pytest.approx(fit.bootstrap("y", variance="asymptotic").se)
    for outcome in "y", small().y > 3:  # the second's median never moves
        with pytest.raises(ebjax.DataError, match=r"zero or undefined.*Leave out smooth=True"):
            fit.effect(ebjax.Statistic(median, outcome, by_arm=True, smooth=True))


def test_a_domain_that_a_replicate_lacks_has_a_total_of_zero_but_no_share():
    def total(weights, arm, y):
        return weights @ y

    def guarded_mean(weights, arm, y):
        return weights @ y / jnp.maximum(jnp.sum(weights), 1e-9)

    data = small().assign(domain=np.arange(240) < 2)
    cal = ebjax.calibrate(data, {"a": data.a.mean()})
    options = {"replicates": 4000, "kind": "multinomial", "by": "domain"}
    totals = cal.bootstrap(ebjax.Statistic(total, "a", by_arm=True), **options)
    assert totals.failed == 0
    assert (totals.estimates[:, 1] == 0).mean() == pytest.approx(np.exp(-2), abs=0.02)
    with pytest.raises(ebjax.InfeasibleError):
        cal.bootstrap(ebjax.Statistic(guarded_mean, "a", by_arm=True), **options)
