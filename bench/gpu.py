"""On a GPU: its answers beside the CPU's, and three jobs against their targets in seconds, once compiled."""

import jax
import numpy as np

import ebjax
from bench.workloads import WORKLOADS, as_frame, seconds, show
from ebjax.runtime.batch import device_name


def bootstrap(name):
    fit = ebjax.balance(*as_frame(*WORKLOADS[name]()))

    def run(replicates):
        found = fit.bootstrap("y", replicates)
        return lambda: found.estimates[:64]

    return run


def study(_):
    def run(replicates):
        found = ebjax.studies.hainmueller([1], [300], [1], ["EB"], replicates)
        return lambda: found.estimates.query("replicate < 64").estimate.to_numpy()

    return run


JOBS = [
    (bootstrap, "NSW+CPS 8", 100_000, 1),
    (bootstrap, "1e5 x 20", 10_000, 1),
    (study, "Hainmueller, n = 300", 1_000_000, 2),
]


def measure(job, name, replicates, target):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = job(name)(64)()
    run = job(name)
    found = []
    first = seconds(lambda: found.append(run(replicates)))
    gap = np.max(np.abs(found[0]() - expected)) / np.std(expected)
    assert gap < 1e-4, f"{name}: the replicates differ from the CPU's by {gap:.2g} standard deviations"
    again = min(seconds(lambda: run(replicates)) for _ in range(2))
    return {
        "job": name,
        "replicates": replicates,
        "first s": first,
        "again s": again,
        "target s": target,
        "gap / sd": gap,
    }


def main():
    fewer = 100 if jax.default_backend() == "cpu" else 1
    print(f"On {device_name()}." + " With no GPU, a hundredth of the work runs, as a check." * (fewer > 1))
    show([measure(job, name, replicates // fewer, target) for job, name, replicates, target in JOBS])
