"""Cells of text that could mean two things."""

import shlex
from datetime import time, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import ebjax
from ebjax import DataError
from ebjax.cli.meanings import for_analysis
from ebjax.cli.reading import read_table
from ebjax.cli.uses import Uses
from tests.cli.test_commands import DATA, balance

PEOPLE = DATA[:60]


@pytest.fixture
def read(tmp_path):
    def run(content, uses, **options):
        (tmp_path / "data.csv").write_text(content, encoding="utf-8")
        return for_analysis(read_table(tmp_path / "data.csv", uses.names), uses, **options)[0]

    return run


def unquoted(frame, separator=","):
    rows = [frame.columns, *frame.astype(str).to_numpy()]
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize("place", [0, 2, 5])
@pytest.mark.parametrize("rows", [(10, 30), (10, 11)])
@pytest.mark.parametrize(("marks", "separator"), [('""', ","), ('""', "\t"), (['"so-so', '5"'], ";")])
def test_stray_quotes_never_swallow_rows(read, place, rows, marks, separator):
    frame = PEOPLE.copy()
    frame.insert(place, "note", "fine")
    frame.loc[list(rows), "note"] = list(marks)
    content = unquoted(frame, separator)
    with pytest.raises(DataError, match=f"Line 12 .* up to line {rows[1] + 2}") as error:
        read(content, Uses(numbers=["a", "y"]))
    assert repr(content.splitlines()[11]) in str(error.value)


@pytest.mark.parametrize("place", [0, 2, 5])
@pytest.mark.parametrize(
    "note",
    ["12 High St, Flat 2\nLondon, N1, UK", "\nlisted:\n1, 2, 3\n", "so, well, um, er, no, yes, OK\n" * 3],
)
def test_a_cell_may_have_several_lines(read, place, note):
    frame = PEOPLE.copy()
    frame.insert(place, "note", note)
    assert read(frame.to_csv(index=False), Uses(numbers=["a"])).a.tolist() == PEOPLE.a.tolist()


@pytest.mark.parametrize("uses", [Uses(codes=["k"]), Uses(covariates=["k"]), Uses(computed=["k"])])
def test_na_among_codes_in_capitals_is_a_code(read, uses):
    assert read("k,z\nNA,1\nEMEA,2\nEU,3\n,4\n", uses).k.fillna("").tolist() == ["NA", "EMEA", "EU", ""]


@pytest.mark.parametrize(
    "content", ["k,z\nNA,1\nmale,2\n", "k,z\nNA,1\nM,2\n", "k,z\nNA,1\nTRUE,2\n", "k,z\nNA,1\nNY,NA\n"]
)
def test_na_is_otherwise_missing(read, content):
    assert read(content, Uses(codes=["k"])).k.isna().tolist() == [True, False]


def test_the_advice_on_na_works(ebjax_on):
    command = balance("d ~ a + C(level)")
    for other in "EU", "Europe":
        data = DATA.assign(level=DATA.c.map({0: "NA", 1: other}))
        right = pytest.approx(ebjax.balance(data, "d ~ a + C(level)").effect("y").estimate)
        more = ["--missing", "drop"] if other == "EU" else []
        assert "--na level=code" in ebjax_on("data.csv", *more, content=data.to_csv(), command=command)
        assert ebjax_on("data.csv", *more, "--na", "level=code", command=command)["estimate"] == right
    content = DATA.assign(level=DATA.c.map({0: "NA", 1: "EU"})).to_csv()
    assert ebjax_on("data.csv", content=content, command=command)["estimate"] == right
    more = shlex.split("--missing drop --na level=missing")
    assert ebjax_on("data.csv", *more, command=command)["rows"] == DATA.c.sum()
    assert "not 'lvl'" in ebjax_on("data.csv", "--na", "lvl=code", command=command)


@pytest.mark.parametrize("row", [0, 59])
@pytest.mark.parametrize("word", ["Average", "Total"])
@pytest.mark.parametrize(("place", "others"), [(5, "fine"), (5, ""), (0, "")])
def test_a_word_in_a_comment_is_not_a_total(read, row, word, place, others):
    frame = PEOPLE.copy()
    frame.insert(place, "comment", np.where(frame.index == row, word, others))
    assert len(read(frame.to_csv(), Uses(numbers=["a", "b", "y"]))) == 60


@pytest.mark.parametrize("place", [0, 5])
def test_a_row_of_averages_is_refused_wherever_its_label_is(read, place):
    frame = pd.concat([PEOPLE, PEOPLE.mean().round(1).to_frame().T], ignore_index=True)
    frame.insert(place, "comment", [""] * 60 + ["Average"])
    with pytest.raises(DataError, match="Row 61 looks like a total"):
        read(frame.to_csv(index=False), Uses(numbers=["a", "b", "y"]))


def test_a_row_named_as_an_average_is_refused_whatever_it_holds(read):
    frame = PEOPLE.set_axis([*(f"town {i}" for i in range(59)), "Average"])
    with pytest.raises(DataError, match="Row 60 looks like a total"):
        read(frame.to_csv(), Uses(numbers=["a", "b", "y"]))


def test_a_trailing_minus_does_not_make_levels(read):
    with pytest.raises(DataError, match=r"has 0\.32-\..*C\(x\)"):
        read("x\n1.5\n0.32-\n7.25-\n", Uses(covariates=["x"]))
    assert read("x\n1\n2-\n", Uses(codes=["x"])).x.tolist() == ["1", "2-"]


def test_times_are_durations_unless_they_are_unclear(read, tmp_path):
    covariate = Uses(covariates=["t"])
    assert read("t\n25:30:00\n-0:00:01.5\n", covariate).t.tolist() == [
        timedelta(hours=25.5),
        timedelta(seconds=-1.5),
    ]
    with pytest.raises(DataError, match=r"'1:30'.*C\(t\)"):
        read("t\n1:30\n2:45\n", covariate)
    assert read("t\n1:30\n2:45\n", Uses(codes=["t"])).t.tolist() == ["1:30", "2:45"]
    parquet.write_table(pa.table({"t": [time(1, 30)]}), tmp_path / "t.parquet")
    assert for_analysis(read_table(tmp_path / "t.parquet", ["t"]), covariate)[0].t[1] == timedelta(hours=1.5)
