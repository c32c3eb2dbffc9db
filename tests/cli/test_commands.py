import gzip
import io
import json
import re
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ebjax
from ebjax.cli.main import main
from tests.cases import SMALL, small

DATA = small().round(4).astype({"d": int, "c": int})
CLEAN = DATA.to_csv(index=False, lineterminator="\n")
HEADER, BODY = CLEAN.split("\n", 1)


def expected():
    return pytest.approx(ebjax.balance(DATA, SMALL).effect("y").estimate, rel=1e-9)


def balance(formula):
    return "balance", "--formula", formula, "--outcome", "y"


def test_the_demo_runs_without_warnings():
    done = subprocess.run([sys.executable, "-m", "ebjax", "demo"], capture_output=True, text=True, check=True)
    assert re.search(r"3\.341 +0\.486", done.stdout) and "0.481" in done.stdout and "smd_after" in done.stdout
    assert done.stderr == ""


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        DATA.to_csv(index=False, decimal=","),
        DATA.to_csv(quoting=1),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "Trial of d, wave 2\n\n" + CLEAN,
        "Trial,,,,\n,,,,\n" + CLEAN + ",,,,\n  \n",
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n"),
        f"{HEADER.upper()}\n{BODY}",
        f"{HEADER},name\n" + BODY.replace(",", ", ").replace("\n", ', "Smith, J"\n'),
        DATA.rename(index=str).to_csv(sep=" ", quoting=2, index_label=False),
        DATA.rename(index=str).to_csv(quoting=2, index_label=False),
        DATA.assign(d=DATA.d.map({0: "FALSE", 1: "TRUE"}), c=DATA.c.map({0: "false", 1: "true"})).to_csv(),
        DATA.to_csv(float_format="%.10e").replace("\n0,", "\n0.0,"),
    ],
    ids=range(21),
)
def test_text_files_as_people_save_them(ebjax_on, content):
    assert ebjax_on("data.csv", content=content)["estimate"] == expected()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (BODY, "no header row"),
        (HEADER, "no rows"),
        (CLEAN + "1,2\n", "Expected 5 columns, got 2"),
        (CLEAN + "1,NA,3,1,2\n", "'a' has 1 missing value. Pass --missing \"drop\""),
        (CLEAN + "1,.a,3,1,2\n", "'a' has 1 missing value"),
        (CLEAN + '1,"$1,200",3,1,2\n', "'$1,200'"),
        (CLEAN + "Total,1,2,3,4\n", "'Total'"),
        (CLEAN + "1,#DIV/0!,3,1,2\n", "#DIV/0! in row 241"),
        (f'{HEADER}\n1,40,3,1,"2\n{BODY}', "line 2"),
        (f'{HEADER}\n1,40,3,1,"2\n{BODY}1,40,3,1,"2\n', "line 2"),
        (f"{HEADER}\n" + BODY.replace("\n", ",5\n"), "Expected 5 columns, got 6"),
        (CLEAN.encode("utf-16"), "--encoding"),
        (f"{HEADER}\n1;1.234;2;0;1\n".replace(",", ";"), "--decimal"),
        (CLEAN.replace(HEADER, "d,a,a,c,y"), "2 columns are named 'a'"),
    ],
    ids=range(15),
)
def test_unclear_files_get_one_message(ebjax_on, content, message):
    error = ebjax_on("data.csv", content=content)
    assert message in error and error.count("\n") == 1


@pytest.mark.parametrize(
    ("separator", "mark", "other"), [(";", ".", "01.02.2020"), ("\t", ".", "2.5"), (",", ",", "1,3")]
)
def test_an_unused_column_cannot_settle_what_a_mark_means(ebjax_on, separator, mark, other):
    whole = DATA.assign(a=(25 * DATA.a).round(), y=(100 * DATA.y).round().astype(int), other=other)
    content = whole.assign(a=[f"{x:,.0f}".replace(",", mark) for x in whole.a]).to_csv(
        index=False, sep=separator
    )
    assert "--decimal" in ebjax_on("data.csv", content=content)
    result = ebjax_on("data.csv", "--decimal", "," if mark == "." else ".")
    assert result["estimate"] == pytest.approx(ebjax.balance(whole, SMALL).effect("y").estimate)


def test_other_columns_are_written_back_unchanged(ebjax_on):
    data = DATA.assign(code=np.resize(["250.0", "250.00", "NA", "+4912345", "a, b"], 240))
    ebjax_on("in.csv", "--weights", "out.csv", content=data.to_csv(index=False))
    assert pd.read_csv("out.csv", dtype=str, keep_default_na=False).code.tolist() == data.code.tolist()
    data = DATA.assign(seen=pd.Timestamp("2020-01-02"), ok=True)
    data.to_excel("in.xlsx", index=False)
    ebjax_on("in.xlsx", "--weights", "out.xlsx")
    assert pd.read_excel("out.xlsx").drop(columns="weight").equals(pd.read_excel("in.xlsx"))


def test_a_dot_leaves_out_unnamed_row_numbers(ebjax_on):
    command = "balance", "--formula", "d ~ . - y", "--outcome", "y"
    assert ebjax_on("data.csv", content=DATA.to_csv(), command=command)["estimate"] == expected()


@pytest.mark.parametrize("kind", ["parquet", "dta", "sav", "xpt", "xlsx"])
def test_damaged_and_absent_files_get_one_message(ebjax_on, kind):
    assert "No such file" in ebjax_on(f"data.{kind}")
    assert f"data.{kind}" in ebjax_on(f"data.{kind}", content=b"not what it says")


@pytest.mark.parametrize("kind", ["csv", "tsv", "parquet", "dta", "sav", "xpt", "xlsx"])
def test_weights_round_trip_through_every_format(ebjax_on, kind):
    data = DATA.assign(id=[f"{i:05}" for i in range(240)], weight=70, note="=1+1")
    ebjax_on("in.csv", "--weights", f"out.{kind}", content=data.to_csv(index=False))
    assert ebjax_on(f"out.{kind}", "--weights", "back.parquet")["estimate"] == expected()
    back = pd.read_parquet("back.parquet")
    assert_allclose(back.eb_weight, ebjax.balance(DATA, SMALL).weights)
    assert back.id.tolist() == data.id.tolist() and (back.weight == 70).all()
    assert back.note[0] == ("'=1+1" if kind == "tsv" else "=1+1")
    if kind == "xlsx":
        assert openpyxl.load_workbook("out.xlsx").active["H2"].data_type == "s"


def test_outputs_never_replace_the_input(ebjax_on, tmp_path):
    ebjax_on("data.csv", content=CLEAN)
    (tmp_path / "link.csv").symlink_to("data.csv")
    for output in "data.csv", "./data.csv", "link.csv":
        assert "would overwrite" in ebjax_on("data.csv", "--weights", output)
    assert (tmp_path / "data.csv").read_text() == CLEAN


def test_stata_labels_make_categories_and_are_written_back(ebjax_on):
    labels = {"d": {0: "no", 1: "yes"}, "c": {0: "rural", 1: "urban"}, "b": {99: "refused"}}
    DATA.to_stata("data.dta", write_index=False, value_labels=labels)
    for more in [], ["--treated", "yes"], ["--treated", "1", "--weights", "out.dta"]:
        result = ebjax_on("data.dta", *more)
        assert result["estimate"] == expected() and result["categories"] == ["c"]
    assert set(pd.read_stata("out.dta").c) == {"rural", "urban"}


def test_stata_extended_missing_values_are_missing_even_if_labelled(ebjax_on, tmp_path):
    code = np.int8(77)
    data = DATA.assign(b=np.where(DATA.index == 0, code, DATA.b).astype("int8"))
    data.to_stata("data.dta", write_index=False, value_labels={"b": {2147483622: "refused"}}, version=118)
    head, tail = (tmp_path / "data.dta").read_bytes().split(b"<data>")
    assert tail[12] == code  # after d, of four bytes, and a, of eight
    assert "'b' has 1 missing value" in ebjax_on(
        "data.dta", content=head + b"<data>" + tail[:12] + b"\x66" + tail[13:]
    )


def test_workbooks_with_a_title_and_other_sheets(ebjax_on):
    with pd.ExcelWriter("data.xlsx") as book:
        pd.DataFrame({"About": ["A trial"]}).to_excel(book, sheet_name="notes")
        DATA.to_excel(book, sheet_name="rows", startrow=3, startcol=1, index=False)
    assert ebjax_on("data.xlsx")["estimate"] == expected()


def test_inference_options(ebjax_on, tmp_path):
    result = ebjax_on(
        "data.csv", "--bootstrap", "100", "--sensitivity", "--report", "page.html", content=CLEAN
    )
    fit = ebjax.balance(DATA, SMALL)
    assert result["ci"] == pytest.approx(fit.effect("y").ci)
    assert result["bootstrap"]["se"] == pytest.approx(fit.bootstrap("y", 100).se)
    assert result["sensitivity"]["breakdown"] > 1 and "Sensitivity" in (tmp_path / "page.html").read_text(
        "utf-8"
    )


def test_dropping_covers_missing_outcomes(ebjax_on):
    result = ebjax_on(
        "data.csv", "--missing", "drop", "--weights", "out.csv", content=f"{HEADER}\n1,40,3,1,\n{BODY}"
    )
    assert result["estimate"] == expected() and pd.read_csv("out.csv").weight[:2].gt(0).tolist() == [
        False,
        True,
    ]


def test_calibrate(ebjax_on, tmp_path):
    (tmp_path / "targets.toml").write_text('[a]\nmean = 43\nquantiles = { "0.5" = 42.5 }\n[c]\n"1" = 0.5\n')
    result = ebjax_on(
        "data.csv", content=CLEAN, command=("calibrate", "--targets", "targets.toml", "--outcome", "y")
    )
    cal = ebjax.calibrate(DATA, {"a": {"mean": 43, "median": 42.5}, "c": 0.5})
    assert result["estimate"] == pytest.approx(cal.mean("y").estimate)


@pytest.mark.slow
def test_examples_and_simulate(capsys):
    assert main(["examples"]) == 0 and "7.025" in capsys.readouterr().out
    cell = ["--designs", "1", "--sizes", "300", "--ratios", "1", "--estimators", "EB"]
    assert main(["simulate", "hainmueller", *cell, "--replicates", "20", "--json"]) == 0
    assert [row["outcome"] for row in json.loads(capsys.readouterr().out)["summary"]] == ["Y1", "Y2", "Y3"]


@pytest.mark.parametrize("option", ["--cluster", "--by"])
def test_clusters_and_strata_are_codes(ebjax_on, option):
    def result(codes):
        found = ebjax_on("data.csv", option, "k", content=DATA.assign(k=np.resize(codes, 240)).to_csv())
        return found["estimate"], found["se"]

    assert result(["1.1", "1.10", "2.5"]) == pytest.approx(result(["p", "q", "r"]))


def test_a_stata_date_is_balanced_as_days(ebjax_on):
    days = DATA.assign(b=pd.to_datetime(DATA.b, unit="D", origin="2020-01-01"))
    days.to_stata("data.dta", convert_dates={"b": "td"})
    assert ebjax_on("data.dta")["estimate"] == expected()


def test_compressed_text(ebjax_on):
    result = ebjax_on("data.csv.gz", "--weights", "out.csv.gz", content=gzip.compress(CLEAN.encode()))
    assert result["estimate"] == expected() and list(pd.read_csv("out.csv.gz")) == [*DATA, "weight"]


def test_a_level_that_the_terminal_cannot_show(tmp_path, monkeypatch):
    DATA.assign(c=DATA.c.map({0: "Kraków", 1: "Łódź"})).to_csv(tmp_path / "data.csv")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["balance", str(tmp_path / "data.csv"), "--formula", SMALL]) == 0
    assert "\\u0141ód\\u017a" in terminal.buffer.getvalue().decode("cp1252")


def test_one_outcomes_gaps_never_move_another(ebjax_on):
    content = DATA.assign(z=DATA.y.mask(DATA.index < 9)).to_csv()
    assert "once for each --outcome" in ebjax_on(
        "data.csv", "--missing", "drop", "--outcome", "z", content=content
    )
    assert ebjax_on("data.csv", "--missing", "drop")["estimate"] == expected()


def test_margins_name_codes_as_the_file_spells_them(ebjax_on, tmp_path):
    (tmp_path / "targets.toml").write_text('c = { "1.1" = 0.3, "1.10" = 0.7 }')
    content = DATA.assign(c=DATA.c.map({0: "1.1", 1: "1.10"}), y=DATA.c).to_csv()
    command = "calibrate", "--targets", "targets.toml", "--outcome", "y"
    assert ebjax_on("data.csv", content=content, command=command)["estimate"] == pytest.approx(0.7)
