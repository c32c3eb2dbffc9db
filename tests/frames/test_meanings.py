"""A column keeps its meaning: an order stays an order, a code a code, and a date is a number of days."""

import datetime
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import ebjax
from tests.cases import OUTCOME, SMALL, small

BANDS = ["young", "middle", "old"]
TABLES = {
    "pandas": lambda data: data,
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "pandas on arrow": lambda data: pa.Table.from_pandas(data).to_pandas(types_mapper=pd.ArrowDtype),
}
every_table = pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)


def weights(data, formula):
    return ebjax.balance(data, formula).weights.to_numpy()


def cycle(*values):
    return np.resize(np.array(values, object), 240)


def banded():
    data = small()
    return data.assign(band=pd.cut(data.a, [-99, 35, 50, 999], labels=BANDS))


def test_the_estimates_on_nhefs(nhefs):
    data = nhefs.assign(band=pd.cut(nhefs.age, [0, 35, 50, 99], labels=BANDS), n=nhefs.education.astype(int))
    for formula, expected in ("qsmk ~ sex + I(band >= 'old')", 2.967), ("qsmk ~ C(n) + n:age", 2.876):
        assert ebjax.balance(data, formula).effect(OUTCOME).estimate == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(
    "table",
    [
        *(table for name, table in TABLES.items() if name != "polars"),
        lambda data: pl.from_pandas(data).cast({"band": pl.Enum(BANDS)}),
    ],
)
def test_an_order_is_kept(table):
    data = banded()
    fit, expected = (ebjax.balance(table(data), f"d ~ b + I({x})") for x in ("band >= 'old'", "a > 50"))
    assert_allclose(fit.weights, expected.weights)
    rest = data[data.band != "old"].astype({"band": str})
    assert_allclose(fit.predict(rest), fit.weights[rest.index])
    assert_allclose(*(fit.effect("y", adjust=f"I({x})").estimate for x in ("band < 'middle'", "a <= 35")))


def test_numbered_levels_keep_their_order_too():
    data = banded()
    data["band"] = data.band.cat.rename_categories([3, 2, 1])
    assert_allclose(weights(data, "d ~ b + I(band > 2)"), weights(data, "d ~ b + I(a > 50)"))


@pytest.mark.parametrize("term", ["I(band >= 'old')", "I('old' <= band)", "band.between('middle', 'old')"])
def test_text_has_no_order(term):
    data = banded().astype({"band": str})
    with pytest.raises(ebjax.DataError, match=r"'band' has levels with no order.*ordered Categorical.*isin"):
        ebjax.balance(data, f"d ~ {term}")
    assert_allclose(weights(data, "d ~ band.isin(['old'])"), weights(data, "d ~ I(a > 50)"))


def test_a_gap_in_levels_that_are_only_compared_has_its_indicator():
    data = banded()
    data.loc[:19, "band"] = np.nan
    fit = ebjax.balance(data, "d ~ I(band >= 'old')", missing="indicator")
    assert list(fit.balance_table().index) == ["I(band >= 'old')", "band[(missing)]"]
    assert_allclose(fit.predict(data), fit.weights)


def test_c_applies_to_its_own_term_alone():
    data = small().assign(n=np.arange(240) % 3)
    fit, twin = ebjax.balance(data, "d ~ C(n) + n:a"), ebjax.balance(data.assign(m=data.n), "d ~ C(n) + m:a")
    assert list(fit.balance_table().index) == ["C(n)[0]", "C(n)[1]", "C(n)[2]", "n:a"]
    assert_allclose(fit.weights, twin.weights)
    assert_allclose(fit.predict(data.tail(2)), fit.weights.tail(2))
    assert_allclose(fit.effect("y", adjust="C(n) + n:b").se, twin.effect("y", adjust="C(n) + m:b").se)


@every_table
def test_codes_with_a_leading_zero_are_levels(table):
    data = small().assign(z=cycle("0100", "2834", "02139"))
    fit = ebjax.balance(table(data), "d ~ a + z")
    assert list(fit.balance_table().index) == ["a", "z[0100]", "z[02139]", "z[2834]"]
    assert_allclose(fit.predict(table(data[1::3].reset_index(drop=True))), fit.weights[1::3])
    with pytest.raises(ebjax.DataError, match="must be numbers"):
        ebjax.calibrate(table(data), {"z": 1500})


@every_table
@pytest.mark.parametrize("term", ["e", "I(e == '5')", "C(e) + e:a"])
def test_other_digits_as_text_are_ambiguous(table, term):
    data = table(small().assign(e=cycle("1", "2", "5")))
    with pytest.raises(ebjax.DataError, match=r"'e' has numbers typed as text.*C\(e\).*pd.to_numeric"):
        ebjax.balance(data, f"d ~ {term}")
    with pytest.raises(ebjax.DataError, match="typed as text"):
        ebjax.balance(data, SMALL).effect("y", adjust=term)


def test_both_ways_out_of_digits_as_text_work():
    data = small().assign(e=cycle("1", "2", "5"), five=np.arange(240) % 3 == 2)
    converted, expected = data.assign(e=pd.to_numeric(data.e)), weights(data, "d ~ a + five")
    assert_allclose(weights(data, "d ~ a + C(e)"), weights(converted, "d ~ a + e + five"))
    for rows, term in (data, "C(e)"), (converted, "e"), (data.astype({"e": "category"}), "e"):
        for five in "== 5", "== '5'", ".isin([5])", ".isin(['5'])":
            assert_allclose(weights(rows, f"d ~ a + I({term}{five})"), expected)


@every_table
@pytest.mark.parametrize(
    "written",
    [
        lambda dates: dates,
        lambda dates: dates.dt.date,
        lambda dates: dates.dt.strftime("%Y-%m-%d"),
        lambda dates: dates.dt.strftime("%Y-%m-%dT01:00:00+01:00"),
        lambda dates: dates.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        lambda dates: dates - pd.Timestamp(0),
    ],
)
def test_a_date_is_a_number_of_days(table, written):
    numbered = small().assign(b=small().b + 18_000.0)
    numbered.loc[5, "b"] = np.nan
    data = numbered.assign(b=written(pd.to_datetime(numbered.b, unit="D")))
    fit, expected = (ebjax.balance(rows, SMALL, missing="indicator") for rows in (table(data), numbered))
    assert_allclose(fit.balance_table(), expected.balance_table(), atol=1e-8)
    assert re.search("number of days.*: b", fit.summary()) and "days" not in expected.summary()
    assert_allclose(fit.predict(table(data)), fit.weights)
    with pytest.raises(ebjax.DataError, match="'b' held dates"):
        fit.predict(numbered)


def test_dates_in_comparisons_and_targets():
    data = small().assign(t=pd.to_datetime(small().b, unit="D"))
    assert_allclose(weights(data, "d ~ a + I(t > '1970-01-09')"), weights(data, "d ~ a + I(b > 8)"))
    for mean in "1970-01-10", datetime.date(1970, 1, 10), pd.Timestamp("1970-01-10"):
        assert_allclose(ebjax.calibrate(data, {"t": mean}).weights @ data.b / 240, 9)


@pytest.mark.parametrize("style", ["%d/%m/%Y", "%d.%m.%Y", "%d%b%Y", "%B %d, %Y", "%Y/%m/%d"])
def test_other_dates_as_text_are_ambiguous(style):
    data = small().assign(b=pd.to_datetime(small().b, unit="D").dt.strftime(style))
    with pytest.raises(ebjax.DataError, match=r"'b' looks like dates.*pd.to_datetime.*C\(b\)"):
        ebjax.balance(data, SMALL)
    assert_allclose(
        weights(data.assign(b=pd.to_datetime(data.b, format=style)), SMALL), weights(small(), SMALL)
    )


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(c & (a > 40))", lambda x: x.c & (x.a > 40)),
        ("I(~c)", lambda x: ~x.c),
        ("I(~(k | (a > 40)))", lambda x: ~x.c & (x.a <= 40)),
        ("I((a > 40) + (b > 8))", lambda x: 1 * (x.a > 40) + (x.b > 8)),
        ("I(c - (b > 8))", lambda x: 1 * x.c - (x.b > 8)),
        ("exp10(a / 50)", lambda x: 10 ** (x.a / 50)),
        ("sqrt(b)", lambda x: x.b**0.5),
        ("I(a > a.median())", lambda x: x.a > x.a.median()),
        ("I((a - np.mean(a))**2)", lambda x: (x.a - x.a.mean()) ** 2),
        ("scale(b + c)", lambda x: (x.b + x.c - (x.b + x.c).mean()) / (x.b + x.c).std()),
    ],
)
def test_code_means_what_it_says_in_new_rows_too(term, expected):
    data = small().assign(k=small().c * 1)
    fit = ebjax.balance(data, f"d ~ b + {term}")
    assert_allclose(fit.balance_table().mean_treated_before.iloc[1], expected(data)[data.d].mean())
    assert_allclose(fit.predict(data.head(7)), fit.weights.head(7))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("hashed(b, levels=3)", "Write C"),
        ("C(b, levels=[7, 8])", "no levels"),
        ("C(c, [[1], [0]])", "no levels or contrasts"),
        ("I(c & b == 0)", "parentheses"),
        ("I(c & b)", "true or false"),
        ("I(c and 30 < a < 50)", "with &"),
        ("I(b == 'many')", "'b' holds numbers"),
    ],
)
def test_what_would_mean_something_else_is_refused(term, message):
    with pytest.raises(ebjax.DataError, match=message):
        ebjax.balance(small(), f"d ~ {term}")


@pytest.mark.parametrize("term", ["factor(n)", "C(n, contr.treatment(base=1))", "I(C(n))"])
def test_other_spellings_of_c(term):
    data = small().assign(n=np.arange(240) % 3)
    assert_allclose(weights(data, f"d ~ a + {term}"), weights(data, "d ~ a + C(n)"))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("i.c", "C(c)"),
        ("c.a#i.c", "a:C(c)"),
        ("ns(a, 2)", "cr(a, knots=np.quantile(a, [1/2]), constraints=[[1, 0, 0]])"),
        ("as.factor(c)", "C(c)"),
        ("ifelse(a > 40, 1, 0)", "np.where(a > 40, 1, 0)"),
        ("cut(a, c(35, 50))", "C(np.digitize(a, [35, 50], right=True))"),
        ("I(b %in% c(7, 8))", "I(b.isin([7, 8]))"),
        ("poly(a, 2, raw=TRUE)", "poly(a, 2, raw=True)"),
    ],
)
def test_r_and_stata_are_translated(theirs, ours):
    with pytest.raises(ebjax.DataError, match=f"write: (d ~ )?{re.escape(ours)}$"):
        ebjax.balance(small(), f"d ~ {theirs}")
    assert ebjax.balance(small(), f"d ~ {ours}").balance_table().smd_after.abs().max() < 1e-7


def test_declared_levels_may_differ_in_case():
    data = small().assign(g=cycle("AA", "Aa", "aa"), n=np.arange(240) % 3)
    for rows, term in (data, "C(g)"), (data.astype({"g": "category"}), "g"):
        fit = ebjax.balance(rows, f"d ~ a + {term}")
        assert_allclose(fit.weights, weights(data, "d ~ a + C(n)"))
        assert_allclose(fit.predict(data), fit.weights)
        with pytest.raises(ebjax.DataError, match="'aA', which the fit never saw"):
            fit.predict(data.assign(g="aA"))
    cal = ebjax.calibrate(data, {"g": {"AA": 0.5, "Aa": 0.3, "aa": 0.2}})
    assert_allclose(cal.weights.groupby(data.g).sum() / 240, [0.5, 0.3, 0.2])


@pytest.mark.parametrize(
    ("left", "options"),
    [
        ("I(arm == 'quit')", {}),
        ("I(arm == 'quit')", {"estimand": "ATE"}),
        ("I(y > y.median())", {}),
        ("np.log(y + 9)", {"estimand": "dose"}),
    ],
)
def test_predict_computes_the_treatment(left, options):
    data = small().assign(arm=np.where(small().d, "quit", "stayed"))
    fit = ebjax.balance(data, f"{left} ~ b + c", **options)
    assert_allclose(fit.predict(data.head(30)), fit.weights.head(30))


def test_predict_refuses_a_term_that_depends_on_other_rows():
    data = small().assign(r=small().a.rank())
    with pytest.raises(ebjax.DataError, match="as a column"):
        ebjax.balance(data, "d ~ a.rank()").predict(data.head())
    assert_allclose(ebjax.balance(data, "d ~ r").predict(data.head()), weights(data, "d ~ a.rank()")[:5])


def test_later_edits_do_not_reach_a_fit():
    data, series, array = small(), pd.Series(np.linspace(1, 2, 240)), np.linspace(1, 2, 240)
    fit = ebjax.balance(data, SMALL, sampling_weights=series, base_weights=array)
    estimate, table = fit.effect("y").estimate, fit.balance_table()
    data.loc[data.d, ["a", "y"]] += 100
    series.iloc[:100], array[:100] = 9.0, 9.0
    assert fit.effect("y").estimate == estimate and fit.balance_table().equals(table)
