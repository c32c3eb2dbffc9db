"""The primer's seven worked examples, computed."""

import pandas as pd

from ebjax.datasets import example
from ebjax.fitting.rivals import compare

_CASES: dict[str, tuple[int, dict]] = {
    "1 already balanced": (1, {}),
    "2 on the boundary": (2, {}),
    "3 no common support": (3, {}),
    "4 heterogeneous effect": (4, {}),
    "5 redundant constraints": (5, {}),
    "6 not ignorable": (6, {}),
    "7 means": (7, {}),
    "7 second moments": (7, {"moments": 2, "interactions": True}),
    "7 fourth moments": (7, {"moments": 4, "interactions": True}),
}


def worked_examples() -> pd.DataFrame:
    """Each estimator's ATT, beside the true effects from the potential outcomes."""
    rows = {}
    for name, (number, options) in _CASES.items():
        data = example(number)
        effects = data.y1 - data.y0
        truth = {
            "ATT": effects[data.d == 1].mean(),
            "ATUT": effects[data.d == 0].mean(),
            "ATE": effects.mean(),
        }
        estimates = compare(data, "d ~ x1 + x2 + x3", "y", model="cells", **options)["estimate"]
        rows[name] = {**estimates, **{f"true {estimand}": value for estimand, value in truth.items()}}
    return pd.DataFrame.from_dict(rows, orient="index")
