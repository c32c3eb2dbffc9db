"""A hazard ratio's bootstrap, beside a loop over the baseline and lifelines. Times in ms per replicate."""

import warnings

import numpy as np
import pandas as pd
from lifelines import CoxPHFitter

import ebjax
from bench import baseline
from bench.workloads import WORKLOADS, as_frame, best, show


def loop(x, treated, follow_up, draws):
    ratios = []
    for weights in draws:
        weights[~treated] = (
            baseline.newton(x[~treated], np.average(x[treated], 0, weights[treated]), weights[~treated])
            * weights[treated].sum()
        )
        model = CoxPHFitter().fit(
            follow_up.assign(w=weights), "time", "event", weights_col="w", show_progress=False
        )
        ratios.append(model.hazard_ratios_.iloc[0])
    return ratios


def measure(name, ours, theirs):
    x, treated, y = WORKLOADS[name]()
    rng = np.random.default_rng(0)
    time = rng.exponential(np.exp(0.3 * treated + (y - y.mean()) / y.std() / 2))
    follow_up = pd.DataFrame({"time": np.minimum(time, 0.5), "event": time < 0.5, "d": treated})
    data, formula = as_frame(x, treated, y)
    fit, statistic = (
        ebjax.balance(data.assign(**follow_up), formula),
        ebjax.statistics.hazard_ratio("time", "event"),
    )
    np.testing.assert_allclose(
        fit.effect(statistic).estimate, loop(x, treated, follow_up, np.ones((1, len(y)))), rtol=1e-3
    )
    fast = best(lambda: fit.bootstrap(statistic, ours).se) / ours
    slow = best(lambda: loop(x, treated, follow_up, rng.exponential(size=(theirs, len(y))))) / theirs
    return {"workload": name, "ebjax": 1e3 * fast, "loop": 1e3 * slow, "x": slow / fast}


def main():
    with warnings.catch_warnings(action="ignore"):  # lifelines warns of weights that are not whole numbers
        show([measure("NHEFS", 4000, 10), measure("NSW+CPS 8", 1000, 2)])
