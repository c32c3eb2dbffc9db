"""Every public function, first call / second call in s, on heavy tails, many levels and poor overlap."""

import contextlib
import io
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import ebjax
from bench.workloads import seconds
from ebjax.cli.main import main as command

SHAPES = [(500, 5), (30_000, 5), (1_000_000, 500)]


def awkward(rows, terms):
    """Narrow data is all numeric. Wide data has ten numeric columns, and levels for the rest."""
    rng, numeric = np.random.default_rng(7), min(terms, 10)
    x = np.column_stack(
        [rng.standard_t(4, rows) if j % 2 else rng.lognormal(0, 1, rows) for j in range(numeric)]
    )
    x = np.clip(x, -8, 20)
    data = pd.DataFrame(x).add_prefix("x")
    treated = rng.logistic(size=rows) < 1.2 * np.tanh(x[:, 1]) + 0.8 * np.log(x[:, 0]) - 1
    if terms > numeric:
        data["level"] = pd.Categorical(rng.integers(terms - numeric, size=rows)).rename_categories(
            "L{}".format
        )
    return data.assign(d=treated, y=x[:, 0] + treated + rng.standard_normal(rows)), "d ~ " + " + ".join(data)


def calls(data, formula, file):
    fit = None

    def balance():
        nonlocal fit
        fit = ebjax.balance(data, formula)

    def solve():
        x = pd.get_dummies(data.drop(columns=["d", "y"])).to_numpy(float)
        rows, targets = x[~data.d], x[data.d].mean(axis=0)
        return lambda: ebjax.solve(rows, targets)

    def infeasible():
        with contextlib.suppress(ebjax.InfeasibleError):
            ebjax.balance(data.assign(x0=data.x0 + 30 * data.d), formula)

    def from_csv():
        with contextlib.redirect_stdout(io.StringIO()):
            assert command(["balance", str(file), "--formula", formula, "--outcome", "y"]) == 0

    margins = {"level": dict.fromkeys(data.level.cat.categories, 2)} if "level" in data else {}
    return {
        "solve": solve() if len(data) * data.shape[1] < 10**7 else None,
        "balance": balance,
        "effect": lambda: fit.effect("y"),
        "balance_table": lambda: fit.balance_table(),
        "predict": lambda: fit.predict(data),
        "bootstrap, 100": lambda: fit.bootstrap("y", 100),
        "replicate_weights, 20": lambda: fit.replicate_weights(20),
        "sensitivity": lambda: fit.sensitivity("y").summary(),
        "frontier": lambda: fit.frontier("y"),
        "report": lambda: fit.report("y"),
        "tolerance": lambda: ebjax.balance(data, formula, tolerance=0.02),
        "infeasible": infeasible,
        "calibrate": lambda: ebjax.calibrate(data, {"x0": {"mean": 2, "sd": 2}, "x1": 0.2, **margins}).mean(
            "y"
        ),
        "propensity": lambda: ebjax.propensity(data, formula).effect("y"),
        "match": lambda: ebjax.match(data, formula).effect("y"),
        "ebjax balance, CSV": from_csv,
    }


def main(shapes=SHAPES):
    os.environ["EBJAX_CACHE"] = "off"
    table = {}
    for rows, terms in shapes:
        data, formula = awkward(rows, terms)
        with tempfile.TemporaryDirectory() as folder:
            data.round(6).to_csv(file := Path(folder) / "data.csv", index=False)
            table[f"{rows:,} x {terms}"] = {
                name: f"{seconds(call):.2g} / {seconds(call):.2g}"
                for name, call in calls(data, formula, file).items()
                if call
            }
    print(pd.DataFrame(table).fillna("").to_string(), end="\n\n")
