"""A column keeps its meaning from the file to the library."""

from datetime import date, datetime

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from pyarrow import parquet

from ebjax import DataError
from ebjax.cli.meanings import for_analysis
from ebjax.cli.reading import read_table
from ebjax.cli.uses import Uses

COVARIATE, NUMBER, CODE = Uses(covariates=["x"]), Uses(numbers=["x"]), Uses(codes=["x"])


@pytest.fixture
def read(tmp_path):
    """Writes a column x in a format, and gives it as the library gets it."""

    def run(kind, values, uses, keep=False, **about):
        path, frame = tmp_path / f"data.{kind}", pd.DataFrame({"x": values, "other": 1})
        if kind == "csv":
            frame.to_csv(path, index=False)
        elif kind == "xlsx":
            book = openpyxl.Workbook()
            for value in "x", *values:
                book.active.append([value, 1])
                book.active.cell(book.active.max_row, 1).number_format = about.get("shown", "General")
            book.save(path)
        elif kind == "parquet":
            parquet.write_table(pa.table({"x": values}), path)
        else:
            getattr(pyreadstat, f"write_{kind.replace('xpt', 'xport')}")(frame, str(path), **about)
        return for_analysis(read_table(path, ["x"]), uses, outliers="keep" if keep else "raise")[0].x

    return run


@pytest.mark.parametrize("kind", ["csv", "xlsx", "dta", "sav", "parquet"])
@pytest.mark.parametrize(
    "codes",
    [
        ["1.1", "1.10"],
        ["250", "250.0"],
        ["1.100", "1,100"],
        ["7", "007"],
        ["1E3", "10E2"],
        ["9" * 17, "9" * 16 + "8"],
    ],
)
def test_codes_stay_distinct(read, kind, codes):
    assert read(kind, codes, CODE).tolist() == codes


def test_text_is_numbers_where_it_is_used_as_numbers(read):
    assert read("csv", ["1.1", "1.10"], COVARIATE).tolist() == [1.1, 1.1]
    assert read("csv", ["01", "12"], NUMBER).tolist() == [1, 12]
    assert read("csv", ["01", "12"], COVARIATE).tolist() == ["01", "12"]
    assert read("csv", ["10", "2"], CODE).tolist() == [10, 2]
    assert read("csv", ["TRUE", "false", "NA"], NUMBER).tolist() == [True, False, pd.NA]


def test_an_accent_is_one_level_however_it_is_typed(read):
    assert read("csv", ["Zoë", "Zoe\u0308"], COVARIATE).tolist() == ["Zoë", "Zoë"]


def test_blank_text_is_missing(read):
    for values in pa.array(["a", "", " "]), pa.array(["a", "", " "]).dictionary_encode():
        assert read("parquet", values, NUMBER).isna().tolist() == [False, True, True]


def test_long_ids_with_gaps_stay_distinct(read):
    assert read("parquet", pa.array([2**60, 2**60 + 1, None]), CODE).nunique() == 2


def test_a_number_shown_with_leading_zeros_is_a_code(read):
    assert read("xlsx", [2139, "501", 90210], COVARIATE, shown="00000").tolist() == [
        "02139",
        "00501",
        "90210",
    ]


@pytest.mark.parametrize(
    ("kind", "shown", "stored", "day"),
    [
        ("dta", "%td", 21916, "2020-01-02"),
        ("dta", "%-tdCCYY-NN-DD", -1, "1959-12-31"),
        ("dta", "%tc", 21916 * 86_400_000 + 3_600_000, "2020-01-02 01:00"),
        ("dta", "%tw", 60 * 52 + 2, "2020-01-15"),
        ("dta", "%tm", 721, "2020-02-01"),
        ("dta", "%tq", 241, "2020-04-01"),
        ("dta", "%th", -1, "1959-07-01"),
        ("sav", "ADATE10", 86_400 * (date(2020, 1, 2) - date(1582, 10, 14)).days, "2020-01-02"),
        ("xpt", "DATE9.", 21916, "2020-01-02"),
        ("xpt", "DATETIME20.", 21916 * 86_400 + 60, "2020-01-02 00:01"),
    ],
)
def test_stored_dates_are_dates(read, kind, shown, stored, day):
    dates = read(kind, [stored, np.nan], COVARIATE, variable_format={"x": shown})
    assert dates[1] == pd.Timestamp(day) and dates[2] is pd.NaT


def test_workbook_and_arrow_dates_are_dates(read):
    assert read("xlsx", [datetime(2020, 1, 2)], COVARIATE, shown="yyyy-mm-dd")[1] == pd.Timestamp(
        "2020-01-02"
    )
    assert read("parquet", pa.array([date(2020, 1, 2)]), COVARIATE)[1] == pd.Timestamp("2020-01-02")


@pytest.mark.parametrize("day", ["01/02/2024", "1.2.24", "1 Feb 2024", "Feb 1, 2024", "2024/02/01"])
def test_local_dates_are_not_taken_for_levels_unasked(read, day):
    with pytest.raises(DataError, match=r"2024-01-31.*C\(x\)"):
        read("csv", [day], COVARIATE)
    assert read("csv", [day], CODE)[1] == day


def test_an_order_stays_an_order(read):
    labels = {"x": {1: "young", 2: "middle", 3: "old"}}
    band = pd.Categorical.from_codes([2, 0, 1], list(labels["x"].values()), ordered=True)
    by_label = Uses(computed=["x"], quoted=[("x", "middle")])
    for values in (
        read("parquet", pa.array(band), by_label),
        read("sav", [3, 1, 2], by_label, variable_value_labels=labels),
    ):
        assert (values >= "middle").tolist() == [True, False, True]
    assert read("dta", [3, 1, 2], Uses(computed=["x"]), variable_value_labels=labels).tolist() == [3, 1, 2]


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([1, 2, 9], {1: "yes", 2: "no", 9: "Don't know"}),
        ([1, 2, 9], {1: "ja", 2: "nein", 9: "weiß nicht"}),
        ([1, 2, 3], {1: "yes", 2: "no", 3: "Refused"}),
        ([20, 35, 98], {98: "keine Angabe"}),
        ([0, 35, -1], {-1: "entfällt"}),
    ],
)
@pytest.mark.parametrize("kind", ["dta", "sav"])
def test_no_answer_is_never_averaged(read, kind, values, labels):
    for uses in NUMBER, Uses(computed=["x"]):
        with pytest.raises(DataError, match=f"'x'.*{labels[values[-1]]}"):
            read(kind, values, uses, variable_value_labels={"x": labels})
    assert read(kind, values, CODE, variable_value_labels={"x": labels}).nunique() == 3


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([0, 1], {0: "no", 1: "yes"}),
        ([0, 1, 5, 9, 10], {0: "never", 10: "always"}),
        ([20, 35, 89], {89: "89 or older", 99: "no answer"}),
        ([-1, 0, 1], {-1: "worse", 0: "same", 1: "better"}),
        ([1, 5, 9], dict(enumerate("abcdefghij"))),
    ],
)
def test_labelled_scales_are_numbers(read, values, labels):
    assert read("dta", values, NUMBER, variable_value_labels={"x": labels}).tolist() == values


def test_keeping_outliers_accepts_only_what_may_be_real(read):
    assert read("dta", [1, 2, 50], NUMBER, True, variable_value_labels={"x": {50: "top"}}).max() == 50
    with pytest.raises(DataError, match="Refused"):
        read("dta", [1, 2, 50], NUMBER, True, variable_value_labels={"x": {50: "Refused"}})


def test_spss_user_missing_values_are_missing(read):
    values = read("sav", [1, -9, 97, 99], NUMBER, missing_ranges={"x": [{"lo": 97, "hi": 99}, -9]})
    assert values.isna().tolist() == [False, True, True, True]
    assert read("sav", ["a", "zz"], CODE, missing_ranges={"x": ["zz"]}).isna().tolist() == [False, True]


@pytest.mark.parametrize("cell", ["#DIV/0!", "#REF!", "=B2*2"])
def test_broken_cells_are_shown(read, cell):
    with pytest.raises(DataError) as error:
        read("xlsx", [1, cell, 3], NUMBER)
    assert cell in str(error.value)


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
@pytest.mark.parametrize(
    "values", [[1, 2, 3, 4, 5, 15], [15, 1, 2, 3, 4, 5], ["a", "b", "a", "Grand Total:", "Source: census"]]
)
def test_a_total_row_is_quoted(read, kind, values):
    with pytest.raises(DataError, match=r"looks like a total.*(15|Grand Total)"):
        read(kind, values, COVARIATE)
    total = 15 if 15 in values else "Grand Total:"
    moved = [value for value in values if value != total]
    moved.insert(1, total)
    assert read(kind, moved, COVARIATE).tolist() == moved


def test_a_level_may_be_called_total(read):
    assert read("csv", ["Total", "Partial", "Total"], COVARIATE).nunique() == 2


@pytest.mark.parametrize("label", ["No income", "None", "Never smoked", "Did not work", "Less than a year"])
def test_a_zero_that_means_none_is_an_amount(read, label):
    values = [0, 12_000, 45_000]
    assert read("dta", values, COVARIATE, variable_value_labels={"x": {0: label}}).tolist() == values


@pytest.mark.parametrize("label", ["No answer", "No data", "Non-response", "Not in universe", "IAP"])
def test_a_zero_that_means_no_answer_is_refused(read, label):
    with pytest.raises(DataError, match=label):
        read("dta", [0, 12_000, 45_000], COVARIATE, variable_value_labels={"x": {0: label}})


def test_outliers_may_be_kept_in_one_labelled_column(tmp_path):
    frame = pd.DataFrame({"x": [1, 2, 50], "z": [1, 2, 98]})
    pyreadstat.write_dta(
        frame, str(tmp_path / "d.dta"), variable_value_labels={"x": {50: "top"}, "z": {98: "?"}}
    )
    table = read_table(tmp_path / "d.dta", ["x"])
    assert for_analysis(table, NUMBER, outliers={"x": "keep"})[0].x.max() == 50
    with pytest.raises(DataError, match="--outliers z=keep"):
        for_analysis(table, Uses(numbers=["x", "z"]), outliers={"x": "keep"})
