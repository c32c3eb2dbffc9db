"""A message is tested by following its advice."""

import ast
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ebjax
from ebjax import statistics
from ebjax.frames.cells import has_one_row_a_cell
from ebjax.runtime import programs
from tests.cases import SMALL, small


@pytest.fixture
def cal():
    data = small()
    death = np.random.default_rng(0).exponential(40, 240)
    data = data.assign(time=np.minimum(death, 60), died=death < 60, high=data.y > 5)
    return ebjax.calibrate(data, {"a": 43})


def test_tolerances_are_advised_only_for_the_targets_in_conflict():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({name: rng.integers(0, 3, 240) for name in "uvw"})
    targets = {name: {0: 0.31, 1: 0.33, 2: 0.36} for name in "uv"} | {"w": {0: 0.1, 1: 0.45, 2: 0.45}}
    with pytest.raises(ebjax.InfeasibleError) as caught:
        ebjax.calibrate(data, targets, ratio_bounds=(0.5, 2))
    advised = ast.literal_eval(re.search(r"tolerance=(\{.*?\})", str(caught.value))[1])
    assert advised == caught.value.tolerances
    gaps = ebjax.calibrate(data, targets, ratio_bounds=(0.5, 2), tolerance=advised).balance_table().smd_after
    assert gaps.filter(regex="^[uv]").abs().max() < 1e-7
    assert gaps["w[0]"] > 0.05


def test_kinds_of_event_are_not_to_be_censored():
    data = small().assign(time=np.arange(240.0), status=np.arange(240) % 3)
    fit = ebjax.balance(data, SMALL)
    with pytest.raises(ebjax.DataError, match=r"they compete.*overstate.*status != 0") as caught:
        fit.effect(statistics.survival("time", "status", 100))
    assert "status == 2" not in str(caught.value)
    # Nobody has left for another cause, so the treated's curve is their own Kaplan-Meier.
    means = fit.effect(statistics.survival("time", data.status != 0, 100)).means
    treated = data[data.d]
    at_risk = np.arange(len(treated), 0, -1)
    assert means[True] == pytest.approx(
        np.prod(1 - ((treated.status != 0) & (treated.time <= 100)) / at_risk)
    )


def test_a_published_interval_is_turned_into_an_se(cal):
    with pytest.raises(ebjax.DataError, match=r"log\(high / low\) / 3\.92"):
        cal.effect("high", "d", "ratio", versus=(0.8, (0.63, 1.01)))
    own = cal.effect("high", "d", "ratio")
    compared = cal.effect("high", "d", "ratio", versus=(0.8, np.log(1.01 / 0.63) / 3.92))
    published_se = np.sqrt(compared.se**2 - own.se**2)
    assert_allclose(0.8 * np.exp(np.array([-1.96, 1.96]) * published_se), [0.63, 1.01], atol=0.005)


def test_a_list_of_one_time_takes_a_comparator(cal):
    listed, single = (
        cal.effect(statistics.survival("time", "died", at), versus=(0.4, 0.05)) for at in ([30], 30)
    )
    assert_allclose([listed.estimate.item(), listed.se.item()], [single.estimate, single.se])
    with pytest.raises(ebjax.DataError, match="2 figures were asked for"):
        cal.effect(statistics.survival("time", "died", [20, 30]), versus=(0.4, 0.05))


def test_a_comparator_has_no_bootstrap(cal):
    for resampled in cal.bootstrap, cal.report:
        with pytest.raises(ebjax.DataError, match=r"cannot be resampled.*effect\(versus=\)"):
            resampled("y", replicates=10, versus=(5.0, 0.1))
    assert cal.effect("y", versus=(5.0, 0.1)).estimate == pytest.approx(cal.mean("y").estimate - 5)


@pytest.mark.parametrize("outcome", [{"y": small().y}, {"y", "b"}, small()[["y"]]], ids=type)
def test_other_containers_of_outcomes_are_named(cal, outcome):
    with pytest.raises(ebjax.DataError, match="a list of names"):
        cal.mean(outcome)


def test_a_report_is_not_written_under_another_formats_name(cal, tmp_path):
    for result in cal, ebjax.balance(small(), SMALL):
        with pytest.raises(ebjax.DataError, match=r"should end in \.html"):
            result.report("y", tmp_path / "r.docx")
    assert not list(tmp_path.iterdir())


def test_figures_that_need_more_memory_than_is_free_are_refused_before_they_run(cal, monkeypatch):
    monkeypatch.setattr(programs, "working_bytes", lambda executable: 2**50)
    with pytest.raises(ebjax.DataError, match=r"These figures need about.*fewer at a time"):
        cal.mean("y")


@pytest.mark.parametrize("sizes", [[49_000_000, 51_000_000], [0.49, 0.51]])
def test_a_table_of_cells_is_known_figures(nhefs, sizes):
    cells = pd.DataFrame({"sex": pd.Categorical(["0", "1"]), "n": sizes})
    found = ebjax.calibrate(nhefs, cells, formula="~ sex", population_weights="n").mean("wt71")
    expected = ebjax.calibrate(nhefs, {"sex": {"0": 0.49, "1": 0.51}}).mean("wt71")
    assert_allclose([found.estimate, found.se], [expected.estimate, expected.se])
    assert found.se == pytest.approx(0.353, abs=5e-4)


def test_a_small_weighted_table_must_say_what_it_is():
    table = pd.DataFrame({"a": [30, 38, 47, 60], "n": [5, 9, 8, 4]})
    options = {"formula": "~ a", "population_weights": "n"}
    with pytest.raises(ebjax.DataError, match=r'population_rows="cells".*population_rows="sample"'):
        ebjax.calibrate(small(), table, **options)
    cells, sample = (
        ebjax.calibrate(small(), table, population_rows=kind, **options).mean("y")
        for kind in ("cells", "sample")
    )
    assert cells.se == pytest.approx(
        ebjax.calibrate(small(), {"a": np.average(table.a, weights=table.n)}).mean("y").se
    )
    assert sample.se > 3 * cells.se


def test_cells_are_told_from_samples(nhefs):
    def are_cells(table, covariates):
        return has_one_row_a_cell(table, covariates, table.n)

    def counted(*names):
        return nhefs.groupby(list(names), observed=True).size().reset_index(name="n")

    by_region = counted("sex", "education", "exercise", "active")
    by_region = by_region.assign(
        label=by_region.sex.map({"0": "men", "1": "women"}), share=by_region.n / 1566
    )
    for table, covariates in (counted("age", "sex"), ["age", "sex"]), (by_region, ["sex"]):
        assert are_cells(table, covariates)
    assert are_cells(pd.DataFrame({"age": range(25, 75), "n": 9}), ["age"])
    by_age = pd.DataFrame({"age": np.repeat(range(25, 75), 2), "sex": ["f", "m"] * 50, "n": 9})
    assert are_cells(by_age.drop([3, 96, 98]), ["age", "sex"])  # its empty cells left out
    for unclear in (
        counted("age").assign(old=lambda rows: rows.age > 40),
        counted("age").drop(7).assign(old=1),
    ):
        with pytest.raises(ebjax.DataError, match="population_rows"):
            are_cells(unclear, ["age", "old"])
    for size in 30, 100, 1000:
        for seed in range(10):
            sample = nhefs.sample(size, random_state=seed).assign(n=1)
            for covariates in ["sex"], ["wt71"], ["age", "sex"], ["age", "wt71", "education"]:
                assert not are_cells(sample, covariates)
                assert not are_cells(sample[[*covariates, "n"]], covariates)


def test_a_household_survey_is_not_taken_for_a_census():
    rng = np.random.default_rng(0)
    sizes = rng.choice([1, 2, 3, 4], 200)
    survey = pd.DataFrame({"household": np.repeat(range(200), sizes)})
    survey["person"] = survey.groupby("household").cumcount()
    survey["sex"] = rng.choice(["f", "m"], len(survey))
    weights = pd.Series(rng.lognormal(5, 0.5, len(survey)), name="n")
    assert not has_one_row_a_cell(survey, ["sex"], weights)
    with pytest.raises(ebjax.DataError, match="population_rows"):  # or are they counties, and counts?
        has_one_row_a_cell(survey, ["sex"], weights.round())


def test_a_table_as_the_target_takes_a_formula_as_a_fit_does():
    data = small().assign(b=lambda rows: rows.b.mask(rows.index % 9 == 0, 999))
    table = data[data.d]
    cal = ebjax.calibrate(data[~data.d], table, formula="~ I(b == 999) + I(~c)")
    assert_allclose(cal.balance_table().mean_after, [(table.b == 999).mean(), (~table.c).mean()])
