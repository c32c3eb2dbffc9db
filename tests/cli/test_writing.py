"""`--weights` adds a column and changes nothing else; into another format it loses nothing, or refuses."""

import itertools
from datetime import date, datetime
from decimal import Decimal
from zipfile import ZipFile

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
from ebjax.cli.writing import write_weights


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def weigh(source, target, encoding=None):
    _, table = for_analysis(read_table(source, ["x"], encoding), Uses(numbers=["x"]))
    write_weights(table, np.arange(len(table.columns)) + 0.5, target)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('x,k\n1,1.10\n2," a\nb"', 'x,k,weight\n1,1.10,0.5\n2," a\nb",1.5'),
        ("\ufeffx;k\r\n1,5;1.100\r\n2;=1+1\r\n", "\ufeffx;k;weight\r\n1,5;1.100;0,5\r\n2;=1+1;1,5\r\n"),
        ('Title\n\nx,k\n"1,5",02139\n,\n2,NA\n', 'Title\n\nx,k,weight\n"1,5",02139,"0,5"\n,,\n2,NA,"1,5"\n'),
        ('"x" "Weight"\n"1" 3 70\n', '"x" "Weight" eb_weight\n"1" 3 70 0.5\n'),
    ],
)
def test_text_keeps_every_byte(tmp_path, before, after):
    (tmp_path / "in.csv").write_bytes(before.encode())
    weigh(tmp_path / "in.csv", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_bytes() == after.encode()


def test_a_workbook_keeps_its_formats_sheets_and_computed_values(tmp_path):
    book = openpyxl.Workbook()
    for row in ["Title"], ["x", "zip", "text", "twice"], [3, 2139, "1.10", "=A3*2"]:
        book.active.append(row)
    book.active["B3"].number_format = "00000"
    book.create_sheet("notes")["A1"] = "keep me"
    book.save("bare.xlsx")
    with ZipFile("bare.xlsx") as bare, ZipFile("in.xlsx", "w") as computed:
        for name in bare.namelist():
            computed.writestr(
                name,
                bare.read(name)
                .replace(b"</f><v />", b"</f><v>6</v>")
                .replace(b"</f><v></v>", b"</f><v>6</v>"),
            )
    weigh(tmp_path / "in.xlsx", tmp_path / "out.xlsx")
    written = openpyxl.load_workbook("out.xlsx")
    assert [cell.value for cell in written.active[3]] == [3, 2139, "1.10", "=A3*2", 0.5]
    assert written.active["B3"].number_format == "00000" and written["notes"]["A1"].value == "keep me"
    assert pd.read_excel("out.xlsx", header=1)[["twice", "weight"]].to_numpy().tolist() == [[6, 0.5]]
    with pytest.raises(DataError, match=r"would lose the formula =A3\*2"):
        weigh(tmp_path / "bare.xlsx", tmp_path / "out.csv")


@pytest.mark.parametrize(
    ("kind", "odd", "about"),
    [
        (
            "dta",
            ["a", 1.5, 2.0],
            {"variable_format": {"day": "%tm"}, "missing_user_values": {"odd": ["a"]}},
        ),
        (
            "sav",
            [9, 1.5, 2],
            {"variable_format": {"day": "MOYR8"}, "missing_ranges": {"odd": [9]}, "note": "Wave 2"},
        ),
    ],
)
def test_labelled_files_keep_labels_formats_and_missing_codes(tmp_path, kind, odd, about):
    read, write = (getattr(pyreadstat, f"{verb}_{kind}") for verb in ("read", "write"))
    frame = pd.DataFrame(
        {
            "x": [1, 2, 2],
            "day": [721.0, np.nan, 0],
            "odd": pd.Series(odd, dtype=object if kind == "dta" else float),
        }
    )
    write(frame, f"in.{kind}", "Survey", {"x": "Âge"}, variable_value_labels={"x": {1: "a", 2: "b"}}, **about)
    weigh(tmp_path / f"in.{kind}", tmp_path / f"out.{kind}")
    (before, old), (after, new) = (
        read(f"{name}.{kind}", user_missing=True, disable_datetime_conversion=True) for name in ("in", "out")
    )
    assert after.drop(columns="weight").to_csv(float_format="%g") == before.to_csv(float_format="%g")
    for name in "file_label", "notes", "variable_value_labels", "missing_ranges", "missing_user_values":
        assert getattr(new, name) == getattr(old, name)
    for name in "original_variable_types", "column_names_to_labels":
        assert getattr(new, name).items() > getattr(old, name).items()
    with pytest.raises(DataError, match=f"would lose.*Write a .{kind} file"):
        weigh(tmp_path / f"in.{kind}", tmp_path / "out.csv")


@pytest.mark.parametrize(
    ("version", "order"), [(114, "<"), (114, ">"), (117, "<"), (118, "<"), (118, ">"), (119, "<")]
)
def test_stata_files_keep_their_storage_types(tmp_path, version, order):
    frame = pd.DataFrame({"x": np.int8([1, 2]), "f": np.float32([0.1, 2]), "s": ["é", "long" * 50]})
    about = {"convert_strl": ["s"]} if version > 114 and order == "<" else {}
    frame.to_stata("in.dta", version=version, byteorder=order, value_labels={"x": {1: "a"}}, **about)
    weigh(tmp_path / "in.dta", tmp_path / "out.dta")
    for labelled in True, False:
        before, after = (pd.read_stata(name, convert_categoricals=labelled) for name in ("in.dta", "out.dta"))
        pd.testing.assert_frame_equal(after, before.assign(weight=[0.5, 1.5]), check_exact=True)


def test_spss_strings_keep_their_width(tmp_path):
    pyreadstat.write_sav(pd.DataFrame({"x": [1], "town": ["Łódź".ljust(37)]}), "in.sav")
    weigh(tmp_path / "in.sav", tmp_path / "out.sav")
    frame, about = pyreadstat.read_sav("out.sav")
    assert frame.town[0] == "Łódź" and about.original_variable_types["town"] == "A40"


def test_labels_pass_between_stata_and_spss(tmp_path):
    pyreadstat.write_dta(
        pd.DataFrame({"x": [1, 2]}), "in.dta", "", {"x": "Âge"}, variable_value_labels={"x": {1: "a"}}
    )
    weigh(tmp_path / "in.dta", tmp_path / "out.sav")
    about = pyreadstat.read_sav("out.sav")[1]
    assert about.variable_value_labels == {"x": {1: "a"}} and about.column_labels[0] == "Âge"


def test_parquet_keeps_its_schema(tmp_path):
    table = pa.table(
        {"x": [1, 2], "id": [2**60 + 1, None], "list": [[1], []], "cost": [Decimal("1.10"), None]}
    )
    parquet.write_table(table.replace_schema_metadata({"source": "registry"}), "in.parquet")
    weigh(tmp_path / "in.parquet", tmp_path / "out.parquet")
    assert (
        parquet.read_table("out.parquet")
        .drop_columns("weight")
        .equals(parquet.read_table("in.parquet"), True)
    )


def test_text_stays_text_in_spreadsheets(tmp_path):
    cells = ["=1+1", "@bob", "+A1", "-2+3", "-1.5e-3", "#N/A"]
    parquet.write_table(pa.table({"x": [1] * 6, "=k": cells}), "in.parquet")
    for kind in "csv", "xlsx":
        weigh(tmp_path / "in.parquet", tmp_path / f"out.{kind}")
    assert (
        pd.read_csv("out.csv", na_filter=False)["'=k"].tolist()
        == [f"'{cell}" for cell in cells[:4]] + cells[4:]
    )
    column = openpyxl.load_workbook("out.xlsx").active["B"]
    assert [(cell.value, cell.data_type) for cell in column] == [(cell, "s") for cell in ["=k", *cells]]


ORDINARY = [
    ["1.1", "1.10", "250.00", "1.100"],
    ["02139", "90210", "007"],
    ["12E3", "1E5", "1,234"],
    ["NA", "null", "1", "n/a"],
    ["Łódź", 'say "hi"', "a, b", "a;b\tc", "two\nlines", "🎨"],
    [2**53 + 1, 2**60 + 7, -(2**62), 5],
    [0.1 + 0.2, 1e-7, -123456.789, 1e22, 3.0],
    [0, -3, 2**31, 10**14],
    [date(2021, 3, 4), date(1959, 12, 31)],
    [datetime(2021, 3, 4, 5, 6, 7), datetime(1999, 12, 31, 23, 59, 59)],
]
AWKWARD = [[" a ", "b  "], ["a\0b", "c\rd"], ["é" * 40_000], [np.inf, 1e308, 1.0], [date(1850, 1, 2)]]
KINDS = ["csv", "tsv", "parquet", "xlsx", "dta", "sav", "xpt"]


def same(original, cell):
    """Text may become a number only if the number is spelt like it."""
    if original is None or cell in (None, ""):
        return cell in (None, "") and original in (None, "NA", "null", "n/a")
    if isinstance(original, str):
        return original in (str(cell), str(cell).removesuffix(".0"))
    if isinstance(original, date):
        return pd.Timestamp(cell) == pd.Timestamp(original)
    return original == (type(original)(cell) if isinstance(cell, str) else cell)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(KINDS, KINDS)))
def test_random_tables_survive_every_pair_of_formats(tmp_path, first, second):
    rng = np.random.default_rng([KINDS.index(first), KINDS.index(second)])
    paths = [tmp_path / name for name in ("start.parquet", f"first.{first}", f"second.{second}")]
    for pools in ORDINARY, [AWKWARD[rng.integers(len(AWKWARD))]]:
        columns = {
            f"c{place}": [[*pool, None][pick] for pick in [0, *rng.integers(len(pool) + 1, size=5)]]
            for place, pool in enumerate(pools)
        }
        parquet.write_table(pa.table({"x": [1] * 6, **columns}), paths[0])
        try:
            for source, target in itertools.pairwise(paths):
                target.unlink(missing_ok=True)
                weigh(source, target)
        except DataError as error:
            assert (pools is not ORDINARY or "xpt" in (first, second)) and "Cannot write" in str(error), error
            assert not target.exists()
            continue
        written = read_table(paths[2], ["x"]).columns.to_pydict()
        assert list(map(float, written["eb_weight"])) == [0.5, 1.5, 2.5, 3.5, 4.5, 5.5]
        for name, cells in columns.items():
            assert all(map(same, cells, written[name], strict=True)), (cells, written[name])


def test_only_empty_columns_without_a_name_are_left_behind(tmp_path):
    (tmp_path / "in.csv").write_text(",x,\n0,1,\n")
    weigh(tmp_path / "in.csv", tmp_path / "out.xlsx")
    assert list(openpyxl.load_workbook("out.xlsx").active.values)[1] == (0, 1, 0.5)
