"""The data sets that the benchmarks run on, and how they are timed."""

import itertools
import time

import numpy as np
import pandas as pd

from bench import baseline

EIGHT = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]


def lalonde(terms):
    """NSW's treated and the CPS controls, with 8 terms or Hainmueller's 52."""
    from causaldata import cps_mixtape, nsw_mixtape

    nsw = nsw_mixtape.load_pandas().data
    data = pd.concat([nsw[nsw.treat == 1], cps_mixtape.load_pandas().data], ignore_index=True)
    x = data[EIGHT].astype(float)
    if terms == 52:
        x = x.assign(u74=1.0 * (x.re74 == 0), u75=1.0 * (x.re75 == 0))
        skipped = {"black hisp", "educ nodegree", "re74 re75", "re74 u74", "re75 u75"}
        pairs = [pair for pair in itertools.combinations(x, 2) if " ".join(pair) not in skipped]
        x = x.assign(**{f"{a}_{b}": x[a] * x[b] for a, b in [("age", "age"), ("educ", "educ"), *pairs]})
    return x.to_numpy(), data.treat.to_numpy() == 1, data.re78.to_numpy(float)


def nhefs():
    import ebjax

    data = ebjax.datasets.nhefs()
    columns = ["sex", "race", "age", "education", "smokeintensity", "smokeyrs", "exercise", "active", "wt71"]
    x = pd.get_dummies(data[columns], drop_first=True)
    return x.to_numpy(float), data.qsmk.to_numpy() == 1, data.wt82_71.to_numpy()


WORKLOADS = {
    "NHEFS": nhefs,
    "NSW+CPS 8": lambda: lalonde(8),
    "NSW+CPS 52": lambda: lalonde(52),
    "1e5 x 20": lambda: baseline.synthetic(100_000, 20),
    "1e6 x 20": lambda: baseline.synthetic(1_000_000, 20),
    "1e6 x 50": lambda: baseline.synthetic(1_000_000, 50),
}


def as_frame(x, treated, y):
    names = [f"x{j}" for j in range(x.shape[1])]
    data = pd.DataFrame(np.asfortranarray(x), columns=names).assign(d=treated, y=y)
    return data, "d ~ " + " + ".join(names)


def firms(rows, levels):
    """Data with ten numeric terms, and the formula without and with the levels."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({f"x{j}": rng.standard_normal(rows) for j in range(10)})
    plain, codes = "d ~ " + " + ".join(data), rng.integers(levels, size=rows)
    d = 0.5 * data.x0 + 0.3 * np.sin(codes) + rng.logistic(size=rows) > 1
    d[: 4 * levels], codes[: 4 * levels] = np.arange(4 * levels) < levels, np.arange(4 * levels) % levels
    return (
        data.assign(d=d, y=data.x1 + rng.standard_normal(rows), g=pd.Categorical(codes)),
        plain,
        plain + " + g",
    )


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def best(work, budget=1.0):
    """The best of at least three runs after a first, which compiles."""
    work()
    time.sleep(0.3)  # the last library's threads spin for a while, on the cores that this one needs
    runs = [seconds(work) for _ in range(3)]
    while sum(runs) < budget and len(runs) < 200:
        runs.append(seconds(work))
    return min(runs)


def show(rows):
    print(pd.DataFrame(rows).to_string(index=False, float_format=lambda value: f"{value:.4g}"), end="\n\n")
