"""Many levels: raking beside leafblower and weightipy, and a large fit beside one without them. Times in ms."""

import warnings

import leafblower
import numpy as np
import pandas as pd
import weightipy

import ebjax
from bench.workloads import best, firms, show

MARGINS = {"816 + 2 + 6 levels": (816, 2, 6), "five margins of four": (4,) * 5, "3 x 40 levels": (40,) * 3}


def raking(name, rows=100_000):
    rng, data, targets = np.random.default_rng(0), {}, {}
    for j, size in enumerate(MARGINS[name]):
        levels, shares = [f"level {code}" for code in range(size)], rng.dirichlet(np.full(size, 20))
        data[f"m{j}"] = pd.Categorical.from_codes(rng.choice(size, rows, p=shares), levels)
        wanted = shares * rng.uniform(0.7, 1.3, size)
        targets[f"m{j}"] = dict(zip(levels, (wanted / wanted.sum()).tolist(), strict=True))
    data = pd.DataFrame(data)
    rakers = {
        "ebjax": lambda: ebjax.calibrate(data, targets).weights,
        "leafblower": lambda: leafblower.harvest(
            data, targets, max_weight=1e3, attach_weights=False, convergence={"absolute": 1e-10}
        )["weights"],
        "weightipy": lambda: weightipy.weight(
            data, weightipy.scheme_from_dict(targets, rim_params={"convcrit": 1e-3})
        ),
    }
    for rake in rakers.values():
        np.testing.assert_allclose(rake(), rakers["ebjax"](), rtol=1e-5)
    times = {peer: 1e3 * best(rake) for peer, rake in rakers.items()}
    return {
        "100,000 rows to": name,
        **times,
        "x": min(times["leafblower"], times["weightipy"]) / times["ebjax"],
    }


def large(rows, levels):
    data, *formulas = firms(rows, levels)
    plain, coded = (
        1e3 * best(lambda formula=formula: ebjax.balance(data, formula).effect("y")) for formula in formulas
    )
    return {"rows": rows, "levels": levels, "without": plain, "with": coded, "fits": coded / plain}


def main():
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # leafblower's, of rare levels
        show(list(map(raking, MARGINS)))
    show([large(10**6, 490), large(200_000, 3000), large(10**6, 100_000)])
