import os
import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ebjax
from ebjax.inference.bootstrap import _draw
from ebjax.inference.sampling import Sampling
from ebjax.runtime import batch
from tests.cases import FORMULA, OUTCOME, SMALL, small


def row_weights(units, replicate, kind="bayesian", seed=0):
    return _draw(Sampling(units, np.int64(units.max() + 1), None), kind, np.uint64(seed), np.int64(replicate))


@pytest.mark.parametrize("kind", ["bayesian", "multinomial"])
def test_each_replicate_equals_a_separate_fit(nhefs, fit, kind):
    boot = fit.bootstrap(OUTCOME, 5, kind=kind)
    for replicate, estimate in enumerate(boot.estimates):
        refit = ebjax.balance(nhefs, FORMULA, sampling_weights=row_weights(np.arange(1566), replicate, kind))
        assert_allclose(estimate, refit.effect(OUTCOME).estimate, rtol=1e-6)


@pytest.mark.parametrize("size", [1e45, 1e-50])
def test_weights_beyond_float32_give_the_same_replicates(size):
    usual, extreme = (ebjax.balance(small(), SMALL, base_weights=np.full(240, one)) for one in (1.0, size))
    assert_allclose(extreme.bootstrap("y", 50).estimates, usual.bootstrap("y", 50).estimates, rtol=1e-6)


def test_clusters_share_one_draw_and_sampling_weights_count_once():
    data, clusters, sampling = small(), np.arange(240) // 4, np.linspace(1, 3, 240)
    fit = ebjax.balance(data, SMALL, sampling_weights=sampling)
    refit = ebjax.balance(data, SMALL, sampling_weights=sampling * row_weights(clusters, 3, seed=7))
    assert_allclose(
        fit.bootstrap("y", 4, 7, cluster=clusters).estimates[3], refit.effect("y").estimate, rtol=1e-6
    )
    rescaled = refit.weights * fit.weights.sum() / refit.weights.sum()
    assert_allclose(fit.replicate_weights(4, 7, cluster=clusters)[3], rescaled, rtol=1e-6)


def test_row_weights_have_their_distributions():
    units = np.arange(20_000)
    first, second = row_weights(units, 0), row_weights(units, 1)
    assert stats.kstest(first, "expon").pvalue > 0.01
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02 > abs(np.corrcoef(first[1:], first[:-1])[0, 1])
    counts = row_weights(units, 0, "multinomial")
    assert counts.sum() == 20_000 and abs(counts.var() - 1) < 0.03


def test_a_replicate_depends_only_on_the_seed_and_its_number(monkeypatch):
    fit = ebjax.balance(small(), SMALL)
    many = fit.bootstrap("y", 300).estimates
    assert_array_equal(fit.bootstrap("y", 7).estimates, many[:7])
    assert not np.isin(fit.bootstrap("y", 7, seed=1).estimates, many).any()
    monkeypatch.setattr(batch.Job, "sizes", lambda *_: (2, 4))
    monkeypatch.setattr(batch, "cores", lambda: 1)
    assert_allclose(fit.bootstrap("y", 20).estimates, many[:20], rtol=1e-7)


def test_the_default_is_widened_to_the_corrected_se(fit):
    plain, widened = fit.bootstrap(OUTCOME, variance="asymptotic"), fit.bootstrap(OUTCOME)
    factor = 0.485843529 / 0.48142074223
    assert_allclose(plain.se, 0.48142074223, rtol=0.05)
    assert_allclose(plain.ci, np.quantile(plain.estimates, [0.025, 0.975]))
    assert_allclose(widened.se, factor * plain.se, rtol=1e-6)
    analytic = np.subtract(fit.effect(OUTCOME).ci, plain.estimate) / [-1.959964, 1.959964] / 0.48142074223
    assert_allclose(
        np.subtract(widened.ci, plain.estimate), analytic * np.subtract(plain.ci, plain.estimate), rtol=1e-6
    )
    assert_allclose(
        np.subtract(widened.normal_ci, plain.estimate), analytic * plain.se * [-1.959964, 1.959964], rtol=1e-6
    )
    assert widened.failed == 0 and widened.device in widened.summary()


def test_several_outcomes_share_refits_and_ratios_use_logs():
    data = small()
    fit = ebjax.balance(data.assign(y=data.y.abs(), square=data.y**2), SMALL)
    boot = fit.bootstrap(["y", "square"], scale="ratio")
    assert boot.estimates.shape == (2000, 2) and np.corrcoef(boot.estimates.T)[0, 1] > 0.9
    assert_allclose(boot.se, fit.effect(["y", "square"], scale="ratio").se, rtol=0.06)


@pytest.mark.parametrize(
    "make",
    [lambda data: ebjax.propensity(data, SMALL), lambda data: ebjax.balance(data, "d ~ a + b", by="c")],
    ids=["propensity", "by"],
)
def test_other_estimators_get_the_bootstrap(make):
    fit = make(small())
    assert_allclose(fit.bootstrap("y", 1000).se, fit.effect("y").se, rtol=0.1)


def with_rare_level(controls):
    data = small()
    return data.assign(rare=data.index.isin([*data.index[~data.d][:controls], *data.index[data.d][:3]]))


def test_a_replicate_that_loses_a_level_fails_alone():
    data = with_rare_level(4)
    boot = ebjax.balance(data, "d ~ a + rare").bootstrap("y", 400, kind="multinomial")
    draws = np.array([row_weights(np.arange(240), i, "multinomial") for i in range(400)])
    lost = (draws[:, data.rare & ~data.d].sum(axis=1) == 0) & (draws[:, data.rare & data.d].sum(axis=1) > 0)
    assert_array_equal(np.isnan(boot.estimates), lost)
    assert boot.failed == lost.sum() > 0 and f"{boot.failed} replicates could not" in boot.summary()


def test_frequent_failures_give_no_interval():
    with pytest.raises(ebjax.InfeasibleError, match=r"could not balance 'rare'.*bayesian"):
        ebjax.balance(with_rare_level(1), "d ~ a + rare").bootstrap("y", 200, kind="multinomial")


def test_ctrl_c_stops_a_long_run(monkeypatch, request):
    fit, started, run_span = ebjax.balance(small(), SMALL), [], batch._run_span

    def interrupting(job, span, device):
        started.append(span)
        if len(started) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return run_span(job, span, device)

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    # A shell starts background jobs with this signal ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    monkeypatch.setattr(batch, "_run_span", interrupting)
    with pytest.raises(KeyboardInterrupt):
        fit.bootstrap("y", 10_000_000)
    assert len(started) <= 3 + 2 * batch.cores()


def test_failures_under_a_cap_are_diagnosed_under_that_cap():
    with pytest.raises(ebjax.InfeasibleError) as caught:
        ebjax.balance(small(), SMALL, max_weight=1.05)
    with pytest.raises(ebjax.InfeasibleError, match="within the limits on the weights") as failed:
        ebjax.balance(small(), SMALL, max_weight=caught.value.max_weight).bootstrap("y", 40)
    assert failed.value.terms
    assert ebjax.balance(small(), SMALL, max_weight=4).bootstrap("y", 40).failed == 0


def test_an_absurd_number_of_replicates_is_refused_at_once():
    with pytest.raises(ebjax.DataError, match="limit is 100,000,000"):
        ebjax.balance(small(), SMALL).bootstrap("y", 10**11)
