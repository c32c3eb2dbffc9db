"""What each `python` block of the manual must give, in the order of its page.

A figure marked R is WeightIt's, and one marked NumPy is from a separate program. The other printed figures pin
results whose methods are tested elsewhere, so that no page changes unseen.
"""

import re
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from numpy.testing import assert_allclose


class Run(NamedTuple):
    names: dict  # the page's variables so far
    printed: str


def prints(*phrases):
    """In this order. A space stands for any white space, and a number must not go on to the left."""
    pattern = "(?s:.*)".join(r"(?<![-\d])" + r"\s+".join(map(re.escape, one.split())) for one in phrases)

    def check(run):
        assert re.search(pattern, run.printed), run.printed

    return check


def solves(run):
    solution, rows = run.names["solution"], run.names["rows"]
    tilted = np.exp(-rows @ solution.multipliers)
    assert_allclose(solution.weights, tilted / tilted.sum())
    assert_allclose(solution.weights @ rows, [0.2, 0, -0.1], atol=1e-8)


def is_normal(run):
    assert_allclose(run.names["density"][[80, 90]], [0.3989423, 0.2419707], rtol=1e-6)


def saves_its_table(run):
    prints("848.8145", "403.0")(run)  # R
    assert_allclose(pd.read_csv("balance.csv", index_col="term").smd_before["age"], 0.2771386938)  # R


def follows_its_advice(run):
    prints("pass max_weight=1.56")(run)
    weights = run.names["capped"].weights[run.names["data"].qsmk == 0]
    assert_allclose(weights.max() / weights.mean(), 1.56)


def has_the_shares_by_sex(run):
    rows = run.names["data"].assign(weight=run.names["cal"].weights)
    shares = pd.crosstab(rows.sex, rows.exercise, rows.weight, aggfunc="sum", normalize="index")
    prints(*(f"{share:.6f}" for share in shares.to_numpy().ravel()))(run)


def compares_odds(run):
    rows = run.names["data"].assign(weight=run.names["cal"].weights)

    def odds(rows):
        return rows.weight @ rows.death / (rows.weight @ (1 - rows.death))

    anchored = odds(rows[rows.qsmk == 1]) / odds(rows[rows.qsmk == 0]) / 0.8
    assert_allclose(np.array(run.printed.split(), float), [anchored, odds(rows) / (0.25 / 0.75)])


def saves_its_report(run):
    assert re.search(r"<td>1\.041</td>", Path("report.html").read_text(encoding="utf-8"))  # R


def draws_an_event_study(run):
    estimated, balanced = (line.get_ydata() for line in plt.gca().lines[:2])
    assert_allclose([*balanced, *estimated], [0, 3.3413193201], atol=1e-6)  # R


def has_the_gradients(run):
    gradients = run.names["gradients"]
    assert gradients.terms.shape == (1566, 19)
    assert_allclose(np.linalg.norm(gradients.row_weights), 0.48142074223, rtol=1e-5)  # R's standard error


def has_the_biases(run):
    # The treated's mean x less the controls', from the moments of a truncated normal.
    summary = run.names["study"].summary()
    assert (np.abs(summary.bias - [0, 0.31666, 0, 0.82844]) < 3 * summary.bias_mcse).all()
    assert summary.coverage[summary.estimator == "EB"].between(0.93, 0.97).all()


CHECKS = {
    "README": [prints("wt82_71 3.331 0.481 2.383 4.291", "wt82_71 3.331 0.480 2.400 4.299 10,000 0")],
    "arrays": [solves, prints("[0 2]"), is_normal],
    "balancing": [
        prints(
            "1,163 848.815", "age 46.174 42.788 0.277 0.000", "wt82_71 3.341 0.486 2.382 4.312"
        ),  # R, NumPy
        saves_its_table,
        prints("3.341319 0.528875", "0.008883 0.017664", "(0.8167", "1.3573"),  # the estimates are R's
        follows_its_advice,
    ],
    "bootstrap": [prints("0.4872", "2.386", "4.321", "2.379", "4.314"), prints("1.47826", "0.2856")],
    "calibration": [
        prints("1,115.859", "wt82_71 1.551 0.247"),  # NumPy
        has_the_shares_by_sex,
        prints("age 46.530 43.660 46.530"),  # 0.49 * 45 + 0.51 * 48
        prints("wt82_71 1.140 0.313"),
        compares_odds,
    ],
    "diagnostics": [
        prints("age 0.968 0.029", "I(age > 50) 0.400000", "I(age > 50) 0.371585"),
        saves_its_report,
    ],
    "dose": [prints("-20 3.405 1.120", "0 2.145 0.247", "10 1.621 0.533")],
    "missing-outcomes": [prints("gain 3.147 0.555"), prints("gain 2.702 0.549", "20% of the variance")],
    "own-statistic": [prints("spread 1.154 0.064", "(-0.7756", "2.7606"), prints("(-0.0303", "0.3407")],
    "regression": [
        prints("qsmk 0.101 0.176", "qsmk:sex[1] -0.129 0.308"),
        prints("qsmk 3.154 0.486", "exercise[S.0] 0.728"),
        draws_an_event_study,
    ],
    "rivals": [prints("EBW 3.341319 0.485844", "PSW 3.323924", "PSM 2.909115", "DVR 2.540581")],  # R
    "sensitivity": [
        prints(
            "strength 1.5 1.162 5.597", "18.9%", "(-0.377818", "7.299307", "(-0.163478", "6.842238"
        ),  # NumPy
        has_the_gradients,
    ],
    "simulation": [has_the_biases, prints("0.000 EB y 0.008", "0.050 EB y 0.053", "0.100 EB y 0.098")],
    "survival": [prints("hazard ratio 0.969 0.131", "0.892662 0.807878", "0.870968 0.811414", "0.994 0.018")],
}

# For each line of the command line's first block.
COMMANDS = [
    r"wt82_71 +3\.341 +0\.486",
    r"wt82_71 +3\.211 +0\.473",
    r'"estimate": 1\.54965\d+,\s+"se": 0\.24587',
    r"qsmk +-0\.00806 +0\.166",
    r"5 redundant constraints +4\.940 +4\.940 +4\.940 +3\.690",  # the primer's
    r"EB +Y1 +-0\.00\d+ +0\.006\d+ +0\.04\d",  # Hainmueller's MSE is 0.04
]
