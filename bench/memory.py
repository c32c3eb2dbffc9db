"""Peak resident memory in MiB, each in a fresh process, above what it held before the work began."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import ebjax
from bench.workloads import WORKLOADS, as_frame, firms, seconds, show


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def fit(rows):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({f"x{j}": rng.standard_normal(rows) for j in range(20)})
    formula = "d ~ " + " + ".join(data)
    data = data.assign(d=data.x0 + rng.logistic(size=rows) > 1.25, y=data.x1 + rng.standard_normal(rows))
    return lambda: ebjax.balance(data, formula).effect("y")


def levels(count):
    data, plain, coded = firms(10**6, count or 1)
    return lambda: ebjax.balance(data, coded if count else plain).effect("y")


def bootstrap(replicates):
    fitted = ebjax.balance(*as_frame(*WORKLOADS["NSW+CPS 8"]()))
    return lambda: fitted.bootstrap("y", replicates)


def study(replicates):
    return lambda: ebjax.studies.hainmueller([1], [1500], [1], ["EB"], replicates)


def _with_levels_and_times(rows):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(rows)
    columns = {"x": x, "d": 0.3 * x + rng.logistic(size=rows) > 0, "g": rng.integers(89, size=rows)}
    data = pd.DataFrame(columns).assign(time=rng.exponential(size=rows), event=rng.random(rows) < 0.6)
    return ebjax.balance(data, "d ~ x")


def model(rows):
    fitted = _with_levels_and_times(rows)
    return lambda: fitted.effect(ebjax.statistics.regression("event ~ d + x + C(g)", "binomial"))


def survival_plot(rows):
    fitted = _with_levels_and_times(rows)
    return lambda: fitted.plot_survival("time", "event")


def main():
    cases = [("fit", 10**6), ("fit", 10**7), ("levels", 0), ("levels", 490)]
    cases += [("model", 500_000), ("survival_plot", 500_000)]
    cases += [(job, n) for job in ("bootstrap", "study") for n in (1000, 100_000)]
    rows = []
    for job, size in cases:
        peak, time = map(
            float, subprocess.check_output([sys.executable, "-m", __name__, job, str(size)]).split()
        )
        relative = {"/ covariates": peak / (size * 20 * 8 / 2**20)} if job == "fit" else {}
        rows.append({"job": job, "size": size, "peak": peak, "warm s": time, **relative})
    show(rows)


if __name__ == "__main__":
    work = globals()[sys.argv[1]](int(sys.argv[2]))
    before = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Linux: start the peak afresh
    work()
    print(resident("VmHWM") - before, seconds(work))
