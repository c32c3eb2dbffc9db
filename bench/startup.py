"""Whole processes on NHEFS, beside importing JAX, pandas and formulaic. Times in s, the best of five."""

import os
import subprocess
import sys
import tempfile

from bench.workloads import seconds, show

FIT = """
import ebjax
fit = ebjax.balance(ebjax.datasets.nhefs(), ebjax.datasets.NHEFS_FORMULA)
print(fit.effect("wt82_71"))
"""
JOBS = {
    "balance and effect": ["-c", FIT],
    "whole analysis": ["-c", FIT + 'print(fit.bootstrap("wt82_71", 2000), fit.sensitivity("wt82_71"))'],
    "ebjax demo": ["-m", "ebjax", "demo"],
}


def python(arguments, cache="off"):
    environment = os.environ | {"EBJAX_CACHE": cache}
    return seconds(
        lambda: subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)
    )


def measure(name):
    runs = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            imports = python(["-c", "import jax, pandas, formulaic"])
            runs.append([imports, python(JOBS[name], cache), python(JOBS[name], cache)])
    imports, first, again = map(min, zip(*runs, strict=True))
    return {
        "job": name,
        "imports": imports,
        "first run": first,
        "x": first / imports,
        "run again": again,
        "x ": again / imports,
    }


def main():
    show([measure(name) for name in JOBS])
