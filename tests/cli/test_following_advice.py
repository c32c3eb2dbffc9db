"""Advice from the library, as the command line words it."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest

import ebjax
from tests.cases import small


def test_tolerances_by_term_can_be_pasted(ebjax_on, tmp_path):
    data = small().rename(columns={"a": "level"})  # which is an option's name too
    (tmp_path / "targets.toml").write_text(f"level = {data.level.max() + 1}\nb = 8")
    command = ("calibrate", "--targets", "targets.toml")
    message = ebjax_on("rows.csv", content=data.to_csv(index=False), command=command)
    advice = shlex.split(re.search(r"--tolerance level=[\d.]*\d", message)[0])
    balance = ebjax_on("rows.csv", *advice, command=command)["balance"]
    assert balance["b"]["mean_after"] == pytest.approx(8)


def test_a_census_table_is_known_by_columns_that_the_formula_does_not_use(ebjax_on, tmp_path):
    cells = pd.DataFrame({"c": np.tile([0, 1], 20), "region": np.repeat(np.arange(20), 2), "n": 500})
    cells.to_csv(tmp_path / "census.csv", index=False)
    command = shlex.split("calibrate --population census.csv --population-weights n --formula ~c --outcome y")
    found = ebjax_on("rows.csv", content=small().astype({"c": int}).to_csv(index=False), command=command)
    assert found["se"] == pytest.approx(ebjax.calibrate(small(), {"c": 0.5}).mean("y").se)
    assert ebjax_on("rows.csv", "--population-rows", "sample", command=command)["se"] > 1.1 * found["se"]
