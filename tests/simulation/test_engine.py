import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ebjax
from bench.hainmueller import beside_published
from ebjax import estimators
from tests.cases import SMALL, small
from tests.simulation.model import difference, draw, run


def test_the_summary_is_of_the_estimates():
    study = run(1000)
    rows = study.estimates.query("shift == 0.5 and estimator == 'EB'").dropna()
    errors, summary = rows.estimate - 0.5, study.summary().set_index(["shift", "estimator"])
    expected = [
        errors.mean(),
        (errors**2).mean(),
        errors.std(),
        ((rows.ci_low < 0.5) & (rows.ci_high > 0.5)).mean(),
        errors.sem(),
    ]
    assert_allclose(
        summary.loc[(0.5, "EB"), ["bias", "mse", "sd", "coverage", "bias_mcse"]].astype(float), expected
    )
    assert abs(errors.mean()) < 3 * errors.sem() and summary.bias[0.5, "mine"] > 0.5
    assert study.plot("coverage").has_data() and "Variance for EB: corrected" in repr(study)


def test_floats_share_a_compilation_and_a_longer_grid_keeps_its_results(compilations):
    first = run(50, [0.5]).estimates
    compilations.clear()
    more = run(80, [0.1, 0.5, 0.9]).estimates.query("shift == 0.5 and replicate < 50")
    assert more.reset_index(drop=True).equals(first)
    assert set(compilations) <= {"call"}


@pytest.mark.slow
def test_our_estimators_equal_the_data_frame_interface():
    data = small().assign(g=np.arange(240) % 30)
    x, y = data[["a", "b", "c"]].to_numpy(float), data.y.to_numpy()

    def fixed(key):
        return ebjax.Sample(x, jnp.asarray(data.d.to_numpy()), {"y": y, "twice": 2 * y})

    ours = {
        "EBW": estimators.entropy(),
        "PSW": estimators.propensity(),
        "PSM": estimators.matching(),
        "DVR": estimators.regression(),
    }
    found = ebjax.simulate(fixed, ours, 1.0, replicates=1).estimates.set_index(["outcome", "estimator"])
    expected = ebjax.compare(data, SMALL, "y")[["estimate", "se"]]
    assert_allclose(found.loc["y"][["estimate", "se"]], expected, rtol=1e-7)
    assert_allclose(found.loc["twice"][["estimate", "se"]], 2 * expected, rtol=1e-7)

    def clustered(key):
        return ebjax.Sample(x, data.d.to_numpy(), y, data.g.to_numpy())

    found = ebjax.simulate(clustered, {"EB": estimators.entropy()}, 1.0, replicates=1).estimates
    assert_allclose(found.se, ebjax.balance(data, SMALL).effect("y", cluster="g").se, rtol=1e-7)
    assert_allclose(estimators.regression()(clustered(None)), expected.estimate["DVR"])


def test_a_users_estimator_gets_a_standard_error_only_if_it_earns_one():
    entries = {
        "ours": estimators.regression(variance="asymptotic"),
        "sound": difference,
        "ignores": lambda sample, weights: difference(sample, jnp.ones_like(weights)),
        "squares": lambda sample, weights: difference(sample, weights**2),
        "own": lambda sample, weights: ebjax.Estimate(difference(sample, weights), 0.25),
        "gaps": lambda sample, weights: ebjax.Estimate(sample.y[1], 9 * jnp.sqrt(jnp.sign(sample.y[0]))),
        "fails": lambda sample, weights: ebjax.Estimate(jnp.log(sample.y[0]), 1.0),
    }
    summary = run(100, [0.5], estimators=entries).summary().set_index("estimator")
    assert_allclose(summary.mean_se[["sound", "own"]], [summary.mean_se["ours"], 0.25])
    assert summary.coverage[["ignores", "squares"]].isna().all() and 20 < summary.failed["fails"] < 80
    assert summary.no_interval["gaps"] == summary.failed["fails"] and summary.failed["gaps"] == 0
    assert "is zero" in summary.variance["ignores"] and "doubled row" in summary.variance["squares"]


def test_a_changed_global_is_not_served_from_an_old_compilation():
    settings = {"effect": 0.0}

    def moved(key, n, shift):
        sample = draw(key, n, shift)
        return sample._replace(y=sample.y + settings["effect"] * sample.treated)

    options = {"draw": moved, "estimators": {"raw": estimators.regression()}}
    before = run(4, [0.5], **options).estimates.estimate
    settings["effect"] = 1e-7
    assert_allclose(run(4, [0.5], **options).estimates.estimate - before, 1e-7, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draw": lambda key, n, shift: jax.random.normal(key, (n,))}, "must return an ebjax.Sample"),
        ({"estimators": {"all": lambda sample, weights: sample.y}}, "must return a number"),
        ({"estimators": {"EB": estimators.entropy(columns=[5])}}, "out of range"),
        ({"draw": lambda key, n, shift: draw(key, n, np.random.default_rng().random())}, "with jax.random"),
        ({"estimators": {"EB": estimators.entropy}}, "are called"),
        ({"estimators": {"NumPy": lambda sample, weights: np.asarray(sample.y).mean()}}, "not NumPy"),
        ({"shifts": [0.5, 0.5]}, "same cell twice"),
        ({"replicates": 0}, "at least 1"),
    ],
)
def test_bad_studies_are_named(options, message):
    with pytest.raises(ebjax.DataError, match=message):
        run(**options)


@pytest.mark.slow
def test_hainmuellers_table():
    eb = ebjax.studies.hainmueller(sizes=[300], ratios=[1], estimators=["RAW", "MD", "PSM1", "PSW2", "EB"])
    table = beside_published(eb.summary())
    assert len(table) == 3 * 11 and table[["bias_z", "mse_z"]].abs().max(axis=None) < 3.5
    coverage = eb.summary().query("estimator == 'EB' and outcome == 'Y1'").coverage
    assert coverage.between(0.93, 0.975).all()


def test_kang_and_schafer():
    summary = ebjax.studies.kang_schafer([1000], ["EB-Z", "EB-X"], 400).summary()
    expected = pd.DataFrame({"bias": [0.001, -4.41], "mse": [0.087**2, 4.53**2]})  # independent NumPy code
    for name in expected:
        assert ((summary[name] - expected[name]).abs() < 4 * summary[f"{name}_mcse"]).all()


@pytest.mark.slow
def test_matching_on_the_score_and_its_columns_has_hainmuellers_bias():
    summary = ebjax.studies.hainmueller([1], [300], [1], ["PSMD2", "PSMD3"], 300).summary()
    assert_allclose(summary.bias, [1.92, 1.34, 4.28, 1.38, 2.08, 4.72], rtol=0.06)


def test_a_trimmed_mean_gets_no_standard_error_from_its_gradient():
    def trimmed(sample, weights):
        order = jnp.argsort(sample.y)
        ranks = jnp.cumsum(weights[order]) / jnp.sum(weights)
        low, high = sample.y[order][jnp.searchsorted(ranks, jnp.array([0.1003, 0.9003]))]
        return jnp.average(sample.y, weights=weights * (sample.y > low) * (sample.y < high))

    (row,) = run(8, [0.5], estimators={"trimmed": trimmed}).summary().itertuples()
    assert np.isnan(row.coverage)
    assert "which its gradient misses" in row.variance


def test_matching_takes_the_variance_asked_for():
    data = small()

    def fixed(key):
        return ebjax.Sample(data[["a", "b", "c"]].to_numpy(float), data.d.to_numpy(), data.y.to_numpy())

    methods = {variance: estimators.matching(variance=variance) for variance in ("corrected", "asymptotic")}
    found = ebjax.simulate(fixed, methods, 1.0, replicates=1).estimates
    expected = [ebjax.match(data, SMALL).effect("y", variance=variance).ci for variance in methods]
    assert_allclose(found[["ci_low", "ci_high"]], expected, rtol=1e-7)
    assert not np.allclose(*expected)


def test_a_regression_does_not_ignore_its_columns():
    with pytest.raises(ebjax.DataError, match="only with adjust=True"):
        estimators.regression(columns=[0])


def test_smooth_outcomes_do_not_hide_one_that_jumps():
    def with_ten_outcomes(key, n, shift):
        sample = draw(key, n, shift)
        return sample._replace(y={f"y{place}": sample.y + 100 * (place == 9) for place in range(10)})

    def trimmed_if_large(sample, weights):
        order = jnp.argsort(sample.y)
        ranks = jnp.cumsum(weights[order]) / jnp.sum(weights)
        low, high = sample.y[order][jnp.searchsorted(ranks, jnp.array([0.1003, 0.9003]))]
        kept = (sample.y < 50) | ((sample.y > low) & (sample.y < high))
        return jnp.average(sample.y, weights=weights * kept)

    summary = run(8, [0.5], with_ten_outcomes, {"trimmed": trimmed_if_large}).summary()
    assert summary.coverage.isna().all()
    assert summary.variance.str.contains("which its gradient misses").all()
