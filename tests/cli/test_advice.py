"""Each remedy that an error offers works when it is pasted into the command."""

import re
import shlex

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from tests.cli.test_commands import DATA, balance, expected

_REMEDY = re.compile(r"""--trim|--[a-z-]+[ =](?:"[^"]*"|'[^']*'|True|\d[\d.e-]*\d|-?\d|keep|[.,](?= ))""")


def first(column, value):
    return DATA.assign(**{column: DATA[column].mask(DATA.index == 0, value)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "more", "flags"),
    [
        (first("a", np.nan), [], {"--missing"}),
        (first("d", np.nan), [], {"--missing"}),
        (first("a", 9999), [], {"--outliers"}),
        (DATA.assign(d=DATA.d.map({0: "none", 1: "women's group"})), [], {"--treated"}),
        (DATA.assign(d=DATA.d.map({0: "+ve", 1: "-ve"})), [], {"--treated"}),
        (DATA.assign(d=DATA.d - 2), [], {"--treated"}),
        (DATA.assign(d=np.resize(["p", "q", "r"], 240)), [], {"--treated", "--estimand"}),
        (DATA.assign(d=DATA.y, y=DATA.d), [], {"--estimand"}),
        (DATA, ["--max-weight", "1.1"], {"--max-weight", "--tolerance"}),
        (DATA.assign(a=DATA.a + 30 * DATA.d), [], {"--trim"}),
    ],
    ids=range(10),
)
def test_flags(ebjax_on, data, more, flags):
    message = ebjax_on("data.csv", *more, content=data.to_csv())
    remedies = _REMEDY.findall(re.split("To go on|If it is real", message)[-1])
    assert {re.split("[ =]", remedy)[0] for remedy in remedies} >= flags
    for remedy in remedies:
        pasted = shlex.split(remedy)
        kept = [] if pasted[0] in more else more  # a new value takes the place of the old one
        result = ebjax_on("data.csv", *kept, *pasted)
        assert isinstance(result, dict), (remedy, result)


@pytest.mark.parametrize(("term", "remedy"), [("a^2", "--moments 2"), ("I(a^2)", "--moments 2")])
def test_powers(ebjax_on, term, remedy):
    assert remedy in ebjax_on("data.csv", content=DATA.to_csv(), command=balance(f"d ~ {term} + b + c"))
    assert "a^2" in ebjax_on("data.csv", *remedy.split())["balance"]


def test_encoding(ebjax_on):
    content = DATA.assign(town="Besançon").to_csv().encode("cp1252")
    assert "--encoding" in ebjax_on("data.csv", content=content)
    assert ebjax_on("data.csv", "--encoding", "cp1252")["estimate"] == expected()


def test_sheet(ebjax_on):
    with pd.ExcelWriter("data.xlsx") as book:
        DATA[:9].to_excel(book, sheet_name="pilot")
        DATA.to_excel(book, sheet_name="main")
    assert "--sheet" in ebjax_on("data.xlsx")
    assert ebjax_on("data.xlsx", "--sheet", "main")["estimate"] == expected()


def test_labelled_codes(ebjax_on):
    pyreadstat.write_sav(DATA.assign(c=5 * DATA.c), "data.sav", variable_value_labels={"c": {5: "town"}})
    message = ebjax_on("data.sav")
    assert "--outliers keep" in message and "C(c)" in message
    assert ebjax_on("data.sav", "--outliers", "keep")["estimate"] == expected()
    assert ebjax_on("data.sav", command=balance("d ~ a + b + C(c)"))["estimate"] == expected()


def test_digits_stored_as_text(ebjax_on):
    DATA.assign(c=DATA.c.map({0: "10", 1: "20"}), b=DATA.b.astype(str)).to_stata("data.dta")
    message = ebjax_on("data.dta")
    assert "C(b)" in message and "to numbers in the file" in message and "pd." not in message
    DATA.assign(c=DATA.c.map({0: "10", 1: "20"})).to_stata("data.dta")
    assert ebjax_on("data.dta", command=balance("d ~ a + b + C(c)"))["estimate"] == expected()


def test_a_code_for_a_missing_value(ebjax_on):
    assert 'empty it in the file and pass --missing "drop"' in ebjax_on(
        "data.csv", content=first("a", 9999).to_csv()
    )
    assert ebjax_on("data.csv", "--missing", "drop", content=first("a", np.nan).to_csv())["rows"] == 239


def test_the_format_offered_holds_the_table(ebjax_on):
    DATA.assign(**{"my notes": "x"}).to_parquet("data.parquet")
    offered = re.search(r"Write a (\S+) file", ebjax_on("data.parquet", "--weights", "out.dta"))[1]
    assert ebjax_on("data.parquet", "--weights", f"out{offered}")["estimate"] == expected()


def test_a_missing_outcome(ebjax_on):
    assert "Pass --observed, " in ebjax_on("data.csv", content=first("y", np.nan).to_csv())
    assert ebjax_on("data.csv", "--observed")["rows"] == 240
