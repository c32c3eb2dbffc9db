"""What a methods paper needs of a study."""

import json
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ebjax
from ebjax import estimators, statistics
from tests.simulation.model import difference, draw, run


@pytest.mark.slow
def test_options_equal_the_data_frame_interface(x64):
    sample = draw(jax.random.key(0), 100, 0.5)
    sample = sample._replace(y={"y": jnp.exp(sample.y / 4)})
    data = pd.DataFrame(np.array(sample.x), columns=["a", "b"]).assign(
        treated=np.array(sample.treated), y=np.array(sample.y["y"])
    )
    fit = ebjax.balance(data, "treated ~ a + b", tolerance=0.1, max_weight=2.5)
    ours = estimators.entropy(tolerance=0.1, max_weight=2.5, adjust=[0], scale="ratio")
    assert ours(sample)["y"] == pytest.approx(fit.effect("y", scale="ratio", adjust="a").estimate)
    model = statistics.regression("y ~ treated", "poisson")
    found = estimators.entropy(tolerance=0.1, max_weight=2.5, statistic=model)(sample)
    assert found["treated"] == pytest.approx(fit.effect(model).estimate["treated"])


def test_an_option_can_be_an_axis_that_shares_draws_and_a_compilation(compilations):
    def study(tolerances):
        methods = {"EB": estimators.entropy(tolerance="tol"), "plain": difference}
        return ebjax.simulate(draw, methods, 0.5, {"n": [100], "shift": [0.5], "tol": tolerances}, 64)

    study([0.05])
    compilations.clear()
    table = study([0.0, 0.1, 9.0]).estimates.pivot(
        index="replicate", columns=["estimator", "tol"], values="estimate"
    )
    assert compilations == []
    assert table["plain", 0.0].equals(table["plain", 0.1])
    assert_allclose(table["EB", 9.0], table["plain", 9.0], atol=1e-9)
    assert (table["EB", 0.1] - table["EB", 0.0]).mean() > 0.05


@pytest.mark.slow
def test_the_bootstraps_interval_can_be_studied():
    methods = {
        "gradient": estimators.entropy(),
        "bootstrap": estimators.entropy(variance="bootstrap", replicates=200),
    }
    gradient, bootstrap = run(150, [0.5], estimators=methods).summary().itertuples()
    assert bootstrap.bias == pytest.approx(gradient.bias)
    assert bootstrap.mean_se == pytest.approx(gradient.mean_se, rel=0.05)
    assert bootstrap.mean_se != gradient.mean_se
    assert bootstrap.coverage > 0.9


def test_an_estimator_gets_what_it_names_and_gives_its_own_limits():
    def mine(sample, row_weights, *, key, shift):
        value = shift + 0.25 + jax.random.normal(key)
        return ebjax.Estimate(value, 1.2 + 0 * value, value - 1, value + 2)

    study = run(2000, [0.5], estimators={"mine": mine})
    found, row = study.estimates, study.summary().iloc[0]
    assert_allclose(found.ci_high - found.estimate, 2)
    power = ((found.ci_low > 0) | (found.ci_high < 0)).mean()
    assert (row.width, row.power, row.no_interval) == pytest.approx((3, power, 0))
    assert row.power_mcse == pytest.approx(np.sqrt(power * (1 - power) / 1999))
    assert row.se_error == pytest.approx(1.2 / found.estimate.std() - 1)
    assert abs(row.bias - 0.25) < 3 * row.bias_mcse


def test_the_truth_may_come_with_the_sample_or_differ_by_estimator():
    def with_truth(key):
        sample = draw(key, 100, 0.5)
        return sample._replace(truth=difference(sample, jnp.ones(100)))

    assert ebjax.simulate(with_truth, {"mine": difference}, replicates=20).summary().mse[0] < 1e-10
    both = ebjax.simulate(
        lambda key: draw(key, 100, 0.5), {"a": difference, "b": difference}, {"a": 0, "b": 1}, replicates=20
    )
    assert np.diff(both.summary().bias) == pytest.approx(-1)


def test_a_checkpoint_grows_and_computes_only_what_is_new(tmp_path):
    run(100, [0.2], checkpoint=tmp_path)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.npy")}
    grown = run(200, [0.5, 0.2], checkpoint=tmp_path)
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert sum(int(re.split(r"[-.]", path.name)[2]) for path in tmp_path.glob("*.npy")) == 400
    assert grown.estimates.equals(run(200, [0.5, 0.2]).estimates)


def test_a_stored_checkpoint_of_format_2_opens_whole_and_resumes(tmp_path):
    """The folder was written by version 0.2.0. Never regenerate it."""
    folder = shutil.copytree(Path(__file__).with_name("format_2"), tmp_path / "study")
    assert json.loads((folder / "study.json").read_text())["format"] == 2
    stored = ebjax.load_study(folder).estimates
    assert len(stored) == 24
    assert not stored.isna().any(axis=None)
    again = ebjax.studies.hainmueller([1, 3], [300], [1], ["EB"], replicates=5, checkpoint=folder).estimates
    columns = ["estimate", "se", "ci_low", "ci_high"]
    assert_allclose(stored[columns], again[again.replicate < 4][columns], atol=1e-4)
