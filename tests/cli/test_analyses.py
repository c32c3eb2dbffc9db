"""Surveys, survival and regression give from the command line what they give in Python."""

import numpy as np
import pytest

import ebjax
from ebjax import statistics
from tests.cases import SMALL, small

DATA = (
    small()
    .astype({"d": int, "c": int})
    .assign(
        sex=lambda d: np.where(d.c, "f", "m"),
        band=lambda d: np.where(d.a > 42, "old", "young"),
        t=lambda d: np.exp(d.y / 3),
        e=lambda d: 1 * (d.b > 6),
        psu=np.arange(240) % 30,
        stratum=np.arange(240) % 3,
        gappy=lambda d: d.y.mask(d.index % 9 == 0),
    )
)
TEXT = DATA.to_csv(index=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "options", "outcome"),
    [
        ("--survival t e --sensitivity --report out.html", {}, statistics.hazard_ratio("t", "e")),
        ("--survival t e --at 5", {}, statistics.survival("t", "e", 5)),
        ("--survival t e --up-to 5", {}, statistics.rmst("t", "e", 5)),
        ("--regression e~d*sex --family binomial", {}, statistics.regression("e ~ d * sex", "binomial")),
        ("--outcome gappy --observed", {"observed": DATA.gappy.notna()}, "gappy"),
        (
            "--outcome y --min-weight 0.5 --ratio-bounds 0.1 3",
            {"min_weight": 0.5, "ratio_bounds": (0.1, 3)},
            "y",
        ),
    ],
)
def test_balance(ebjax_on, more, options, outcome):
    found = ebjax_on("data.csv", *more.split(), content=TEXT, command=("balance", "--formula", SMALL))
    expected = ebjax.balance(DATA, SMALL, **options).effect(outcome).se
    assert found["se"] == pytest.approx(expected if np.ndim(expected) == 0 else expected.to_dict())


def test_a_dose_curve_and_a_list_of_groups(ebjax_on):
    found = ebjax_on(
        "data.csv",
        content=TEXT,
        command=[
            "balance",
            "--formula",
            "a~b",
            "--estimand",
            "dose",
            "--dose-moments",
            "2",
            "--outcome",
            "y",
            "--at",
            "45",
        ],
    )
    assert found["se"] == pytest.approx(
        ebjax.balance(DATA, "a ~ b", "dose", dose_moments=2).effect(statistics.dose_response("y", 45)).se
    )
    found = ebjax_on(
        "data.csv", command=["balance", "--formula", "d~b", "--by", "sex", "--by", "band", "--outcome", "y"]
    )
    assert found["se"] == pytest.approx(ebjax.balance(DATA, "d ~ b", by=["sex", "band"]).effect("y").se)


@pytest.mark.parametrize(
    ("toml", "more", "targets", "options"),
    [
        (
            'b = {total = 8500}\n["sex:band"]\nf = {old = 300, young = 200}\nm = {old = 200, young = 300}',
            "",
            {"b": 8.5, ("sex", "band"): {"f": {"old": 3, "young": 2}, "m": {"old": 2, "young": 3}}},
            {},
        ),
        (
            "[f]\na = 42\n[m]\nband = {old = 0.5}",
            "--by sex --total f=3,m=1",
            {"f": {"a": 42}, "m": {"band": {"old": 0.5}}},
            {"by": "sex", "total": {"f": 3, "m": 1}},
        ),
        ("a = 42", "--by sex", {"a": 42}, {"by": "sex"}),
    ],
)
def test_calibrate(ebjax_on, tmp_path, toml, more, targets, options):
    (tmp_path / "targets.toml").write_text(toml)
    command = [
        "calibrate",
        "--targets",
        "targets.toml",
        "--outcome",
        "y",
        "--cluster",
        "psu",
        "--strata",
        "stratum",
    ]
    found = ebjax_on("data.csv", *more.split(), content=TEXT, command=command)
    assert found["se"] == pytest.approx(
        ebjax.calibrate(DATA, targets, **options).mean("y", "psu", strata="stratum").se
    )


def test_a_table_as_the_target_and_shares_by_level(ebjax_on, tmp_path):
    DATA[DATA.d == 1][["a", "sex"]].to_parquet(tmp_path / "census.parquet")
    command = [
        "calibrate",
        "--population",
        "census.parquet",
        "--formula",
        "~a+sex",
        "--outcome",
        "band",
        "--mean-by",
        "sex",
        "--report",
        "out.html",
    ]
    found = ebjax_on("data.csv", content=TEXT, command=command)
    expected = ebjax.calibrate(DATA, DATA[DATA.d == 1], formula="~ a + sex").mean("band", by="sex").se
    assert list(found["se"].values()) == pytest.approx(expected.tolist())
    assert "band[old]" in (tmp_path / "out.html").read_text(encoding="utf-8")
