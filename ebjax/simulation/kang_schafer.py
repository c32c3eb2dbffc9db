"""The simulation of Kang and Schafer (2007), Statistical Science 22(4)."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ebjax.simulation.engine import chosen, simulate
from ebjax.simulation.estimators import entropy, matching, propensity, regression
from ebjax.simulation.sample import Sample
from ebjax.simulation.study import Study


def draw(key: Array, n: int) -> Sample:
    """The first four columns are the true covariates Z, and the rest what a misled analyst sees, X."""
    normals, assignment = jax.random.split(key)
    z1, z2, z3, z4, noise = jax.random.normal(normals, (5, n), jnp.float32).astype(float)
    treated = jax.random.uniform(assignment, (n,), jnp.float32) < jax.nn.sigmoid(
        -z1 + 0.5 * z2 - 0.25 * z3 - 0.1 * z4
    )
    seen = jnp.exp(z1 / 2), z2 / (1 + jnp.exp(z1)) + 10, (z1 * z3 / 25 + 0.6) ** 3, (z2 + z4 + 20) ** 2
    return Sample(
        jnp.stack([z1, z2, z3, z4, *seen]).T, treated, 210 + 27.4 * z1 + 13.7 * (z2 + z3 + z4) + noise
    )


def kang_schafer(
    sizes: Sequence[int] = (200, 1000),
    estimators: Sequence[str] | None = None,
    replicates: int = 1000,
    seed: int = 0,
    variance: str = "corrected",
    **options: Any,
) -> Study:
    """The ATT, which is 0. `estimators` are some of RAW, and EB, PSW and PSM with "-Z" or "-X" appended."""
    available = {"RAW": regression(variance=variance)}
    for name, make in ("EB", entropy), ("PSW", propensity), ("PSM", matching):
        available[f"{name}-Z"] = make(columns=range(4), variance=variance)
        available[f"{name}-X"] = make(columns=range(4, 8), variance=variance)
    return simulate(draw, chosen(available, estimators), 0.0, {"n": sizes}, replicates, seed, **options)
