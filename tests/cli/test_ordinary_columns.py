"""Ordinary columns are read from the command line as they are in Python."""

import re
import shlex

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import ebjax
from tests.cases import SMALL
from tests.cli.test_commands import DATA, balance, expected


def test_clusters_may_differ_only_in_case(ebjax_on):
    ids = np.resize(["001A0", "001a0", "002B0", "002b0"], 240)
    right = ebjax.balance(DATA, SMALL).effect("y", cluster=np.resize([1, 2, 3, 4], 240)).se
    found = ebjax_on("data.csv", "--cluster", "k", content=DATA.assign(k=ids).to_csv())
    assert found["se"] == pytest.approx(right)


@pytest.mark.parametrize(
    ("treated", "control", "given"),
    [
        ("2021-01-01", "2022-01-01", "2021-01-01"),
        ("TRUE", "FALSE", "TRUE"),
        ("FALSE", "TRUE", "FALSE"),
        (True, False, "TRUE"),
        (pd.Timestamp("2021-01-01"), pd.Timestamp("2022-01-01"), "2021-01-01"),
    ],
)
@pytest.mark.parametrize("kind", ["csv", "xlsx"])
def test_the_treated_may_be_a_date_or_a_truth_value(ebjax_on, kind, treated, control, given):
    data = DATA.assign(d=DATA.d.map({1: treated, 0: control}))
    write = data.to_csv if kind == "csv" else data.to_excel
    write(f"data.{kind}")
    assert ebjax_on(f"data.{kind}", "--treated", given)["estimate"] == expected()


@pytest.mark.parametrize("term", ["`class`", "C(`class`)", "I(`class` == 1)"])
def test_a_column_named_class(ebjax_on, term):
    content = DATA.rename(columns={"c": "class"}).to_csv()
    assert (
        ebjax_on("data.csv", content=content, command=balance(f"d ~ a + b + {term}"))["estimate"]
        == expected()
    )


@pytest.mark.parametrize("labels", [{}, {"level": {999: "never called"}}])
def test_outliers_may_be_kept_in_one_column(ebjax_on, labels):
    data = DATA.assign(level=DATA.b.mask(DATA.index % 10 == 0, 999))
    command = balance("d ~ a + level")
    pyreadstat.write_sav(data, "data.sav", variable_value_labels=labels)
    remedy = shlex.split(re.search(r"--outliers \S+", ebjax_on("data.sav", command=command))[0])
    assert remedy == ["--outliers", "level=keep"]
    right = ebjax.balance(data, "d ~ a + level", outliers="keep").effect("y").estimate
    assert ebjax_on("data.sav", *remedy, command=command)["estimate"] == pytest.approx(right)
    pyreadstat.write_sav(data.assign(a=DATA.a.mask(DATA.index < 5, 999)), "data.sav")
    assert "--outliers a=keep" in ebjax_on("data.sav", *remedy, command=command)
