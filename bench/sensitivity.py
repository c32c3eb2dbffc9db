"""Gradients and the default sensitivity analysis, in fits. A fit is `balance(...).effect(...)`."""

import jax
import jax.numpy as jnp

import ebjax
from bench.workloads import WORKLOADS, as_frame, best, show


def measure(name):
    data, formula = as_frame(*WORKLOADS[name]())
    one_fit = best(lambda: ebjax.balance(data, formula).effect("y"))
    fit = ebjax.balance(data, formula)

    def reported():
        analysis = fit.sensitivity("y")
        return analysis.targets, analysis.rows

    with jax.enable_x64(True):
        effect, inputs = fit.estimator("y")
        inputs, gradient = jax.tree.map(jnp.asarray, inputs), jax.jit(jax.grad(effect))
        everything = best(lambda: jax.block_until_ready(gradient(inputs)))
    return {
        "workload": name,
        "fit ms": 1e3 * one_fit,
        "targets and rows": best(reported) / one_fit,
        "solve and gradient in all inputs": everything / one_fit,
        "default analysis": best(lambda: fit.sensitivity("y").summary()) / one_fit,
        "bounds by search": best(lambda: fit.sensitivity("y", adjust=True).bounds(2)) / one_fit,
    }


def main():
    show([measure(name) for name in ("NSW+CPS 8", "1e6 x 20")])
