"""A calibration weights every row, even where the outcome was asked only of some."""

import numpy as np
import pytest

import ebjax
from ebjax.cli.main import main
from tests.cli.test_commands import DATA

WORKS = DATA.a < 45
SURVEY = DATA.assign(
    pay=DATA.y.where(WORKS),
    hours=DATA.b.where(WORKS),
    job=DATA.c.map({0: "shop", 1: "farm"}).where(WORKS),
    band=np.select([DATA.a < 35, WORKS], ["young", "middle"], "old"),
)
COMMAND = "calibrate", "--targets", "targets.toml"


@pytest.fixture
def calibrate(ebjax_on, tmp_path):
    (tmp_path / "targets.toml").write_text("a = 40")

    def run(more, data=SURVEY):
        return ebjax_on("data.csv", *more.split(), content=data.to_csv(), command=COMMAND)

    return run


@pytest.fixture
def everyone():
    return ebjax.calibrate(SURVEY, {"a": 40})


def mean(everyone, values, rows=WORKS):
    return pytest.approx(np.average(values[rows], weights=everyone.weights[rows]))


def test_the_advice_leads_to_the_mean_among_those_who_answered(calibrate, everyone):
    message = calibrate("--outcome pay")
    assert "--missing drop" in message and "--respondents-only" in message and "fillna" not in message
    result = calibrate("--outcome pay --missing drop --bootstrap 50 --weights out.csv")
    in_python = everyone.mean(SURVEY.pay.fillna(0), by=WORKS)
    assert result["rows"] == 240 and result["estimate"] == mean(everyone, SURVEY.pay)
    assert result["se"] == pytest.approx(in_python.se[True])
    assert result["ci"] == pytest.approx([limit[True] for limit in in_python.ci])
    assert result["bootstrap"]["se"] == pytest.approx(
        everyone.bootstrap(SURVEY.pay.fillna(0), 50, by=WORKS).se[True]
    )
    assert list(result["means"]) == ["answered"]


def test_respondents_may_stand_for_everyone(calibrate):
    right = ebjax.calibrate(SURVEY[WORKS], {"a": 40}).mean("pay").estimate
    assert calibrate("--outcome pay --respondents-only")["estimate"] == pytest.approx(right)


def test_several_outcomes_shares_and_levels(calibrate, everyone):
    found = calibrate("--outcome pay hours --missing drop")
    assert found["estimate"] == {"pay": mean(everyone, SURVEY.pay), "hours": mean(everyone, SURVEY.hours)}
    assert list(found["ci"]) == ["pay", "hours"]
    shares = calibrate("--outcome job --missing drop")["estimate"]
    assert shares == {"job[farm]": mean(everyone, DATA.c), "job[shop]": mean(everyone, 1 - DATA.c)}
    by_band = calibrate("--outcome pay --missing drop --mean-by band")["estimate"]
    assert by_band == {band: mean(everyone, SURVEY.pay, SURVEY.band == band) for band in ("middle", "young")}


def test_one_gap_leaves_a_standard_error(calibrate, tmp_path, capsys):
    one_gap = SURVEY.assign(pay=DATA.y.mask(DATA.index == 7))
    assert calibrate("--outcome pay --missing drop", one_gap)["se"] > 0
    more = "--outcome pay --missing drop --report out.html"
    assert main([*COMMAND, "data.csv", *more.split()]) == 0
    for output in capsys.readouterr().out, (tmp_path / "out.html").read_text("utf-8"):
        assert "is missing in 1 row." in output and "no answer" not in output


@pytest.mark.parametrize("more", ["--outcome pay --treatment d", "--outcome pay --versus 5 0.1"])
def test_a_comparison_drops_no_rows_unasked(calibrate, more):
    assert "--respondents-only" in calibrate(f"{more} --missing drop")
    assert calibrate(f"{more} --respondents-only")["rows"] == WORKS.sum()


def test_a_cluster_known_only_for_those_who_answered(calibrate, everyone):
    data = SURVEY.assign(firm=(SURVEY.b % 7).where(WORKS))
    assert "a cluster of its own" in calibrate("--outcome pay --missing drop --cluster firm", data)
    data = data.assign(firm=data.firm.fillna(data.index.to_series() + 7))
    assert calibrate("--outcome pay --missing drop --cluster firm", data)["estimate"] == mean(
        everyone, SURVEY.pay
    )


def test_the_advice_on_bootstrapping_a_comparator_works(calibrate, everyone):
    comparison = "--outcome b --versus 5 0.1 --scale ratio"
    assert "Leave out --bootstrap" in calibrate(f"{comparison} --bootstrap 50")
    assert calibrate(comparison)["se"] == pytest.approx(everyone.effect("b", None, "ratio", (5, 0.1)).se)
