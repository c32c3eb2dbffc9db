"""Columns as the treatment, the sampling design, groups and outcomes. A refusal is tested by following its advice."""

import datetime
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ebjax
from tests.cases import SMALL, small


@pytest.fixture(scope="module")
def plain():
    return ebjax.balance(small(), SMALL)


def labelled(treated, control):
    return small().assign(d=[treated if arm else control for arm in small().d])


@pytest.mark.parametrize(
    ("labels", "treated"),
    [
        (("2021-01-01", "2022-01-01"), "2021-01-01"),
        (("2021-01-01", "2020-01-01"), datetime.date(2021, 1, 1)),
        (("2021-01-01", "2020-01-01"), 18628),
        ((pd.Timestamp("2021-01-01"), pd.Timestamp("2022-01-01")), "2021-01-01"),
        ((pd.Timestamp("2021-01-01", tz="UTC"), pd.Timestamp("2022-01-01", tz="UTC")), "2021-01-01"),
        ((datetime.timedelta(days=7), datetime.timedelta(days=14)), 7),
        (("TRUE", "FALSE"), "TRUE"),
        (("FALSE", "TRUE"), "FALSE"),
        (("TRUE", "FALSE"), None),
        (("1.50", "2.50"), "1.50"),
    ],
)
def test_the_treated_arm_is_named_as_the_data_has_it(plain, labels, treated):
    data = labelled(*labels)
    fit = ebjax.balance(data, SMALL, treated=treated)
    assert_allclose(fit.weights, plain.weights)
    assert_allclose(fit.predict(data.head(20)), plain.weights.head(20))


@pytest.mark.parametrize("labels", [("drug", "placebo"), (1, 2), ("2021-01-01", "2022-01-01")])
def test_no_arm_is_suggested_over_another(plain, labels):
    with pytest.raises(ebjax.DataError) as error:
        ebjax.balance(labelled(*labels), SMALL)
    assert str(error.value).endswith(f"with treated={labels[0]!r} or treated={labels[1]!r}.")
    assert_allclose(ebjax.balance(labelled(*labels), SMALL, treated=labels[0]).weights, plain.weights)


def test_three_arms_get_no_advice_that_is_refused_in_turn():
    data = small().assign(d=np.resize(["p", "q", "r"], 240))
    with pytest.raises(ebjax.DataError, match="has 3 arms: use the ATE, or the ATT"):
        ebjax.balance(data, SMALL, "ATUT")
    for method in ebjax.propensity, ebjax.match:
        with pytest.raises(ebjax.DataError, match="needs two arms"):
            method(data, SMALL)


def with_ids():
    number = np.arange(240) % 40
    return small().assign(number=number, id=[f"{n // 2:03}{'Aa'[n % 2]}0" for n in number])


@pytest.mark.parametrize("role", ["cluster", "strata"])
def test_ids_that_differ_in_case_are_distinct(role):
    fit = ebjax.balance(with_ids(), SMALL)
    assert_allclose(fit.effect("y", **{role: "id"}).se, fit.effect("y", **{role: "number"}).se)


def test_words_and_reported_groups_that_differ_in_case_are_still_refused():
    data = with_ids().assign(town=np.resize(["Boston", "boston", "Salem"], 240))
    data["padded"] = np.resize(["001A0", "001A0 ", "002A0"], 240)
    fit = ebjax.balance(data, SMALL)
    for ask in (
        lambda: fit.effect("y", cluster="town"),
        lambda: fit.effect("y", strata="town"),
        lambda: fit.effect("y", cluster="padded"),
        lambda: fit.balance_table(by="id"),
        lambda: ebjax.balance(data, SMALL, by="id"),
        lambda: ebjax.balance(data, "d ~ id"),
    ):
        with pytest.raises(ebjax.DataError, match="differ only in case"):
            ask()


def test_strata_are_crossed_but_two_clusterings_are_refused():
    data = small().assign(firm=np.arange(240) % 8, year=np.arange(240) // 48)
    pairs = data.firm * 10 + data.year
    fit = ebjax.balance(data, SMALL)
    assert_allclose(fit.effect("y", strata=["firm", "year"]).se, fit.effect("y", strata=pairs).se)
    assert fit.effect("y", cluster=["firm"]).se == fit.effect("y", cluster="firm").se
    for ask in lambda **design: fit.effect("y", **design), fit.replicate_weights:
        with pytest.raises(ebjax.DataError, match="no two-way clustering") as error:
            ask(cluster=["firm", "year"])
    advised = eval(re.search(r"data\.groupby\S+ \S+", str(error.value))[0], {"data": data})
    assert_allclose(fit.effect("y", cluster=advised).se, fit.effect("y", cluster=pairs).se)


def survey():
    """Pay and sector are asked only of workers, who are mostly young."""
    data = small()
    works = data.a + 4 * data.b < 75
    return data.assign(
        pay=(data.a + data.y).where(works), sector=data.c.map({True: "u", False: "v"}).where(works)
    )


def mean_of_workers(data, weights):
    return np.average(data.pay.dropna(), weights=weights[data.pay.notna()])


@pytest.mark.parametrize("gap", [np.nan, -999], ids=["missing", "code"])
def test_an_outcome_of_some_rows_is_averaged_under_everyones_weights(gap):
    data = survey()
    with pytest.raises(ebjax.DataError) as error:
        ebjax.calibrate(data.fillna({"pay": gap}), {"a": 43}).mean("pay")
    cal = ebjax.calibrate(data, {"a": 43})
    advised = eval(re.search(r"mean\(.*notna\(\)\)", str(error.value))[0], {"mean": cal.mean, "data": data})
    assert advised.estimate[True] == pytest.approx(mean_of_workers(data, cal.weights))
    raked_alone = ebjax.calibrate(data.dropna(), {"a": 43}).mean("pay").estimate
    assert abs(raked_alone - advised.estimate[True]) > 3


def test_other_gaps_on_a_calibration_keep_everyones_weights_too():
    data = survey()
    cal = ebjax.calibrate(data, {"a": 43})
    with pytest.raises(ebjax.DataError, match="Give those rows a level of their own"):
        cal.mean("y", by="sector")
    for ask in lambda: cal.mean("pay", by="c"), lambda: cal.mean("sector"):
        with pytest.raises(ebjax.DataError, match="keep these weights, and fill the gaps with 0"):
            ask()
    means = cal.mean(data.pay.fillna(0), by=data.sector.fillna("none")).estimate
    assert means["u"] == pytest.approx(mean_of_workers(data[data.c], cal.weights[data.c]))


def test_a_rival_says_what_dropping_outcomes_does():
    with pytest.raises(ebjax.DataError, match=r"balance, whose observed=.*about the other rows alone"):
        ebjax.propensity(survey(), SMALL).effect("pay")
