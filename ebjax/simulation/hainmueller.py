"""The Monte Carlo study of Hainmueller (2012), Political Analysis 20(1)."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ebjax.errors import DataError, check_choice, check_count
from ebjax.inference import streams
from ebjax.simulation.engine import chosen, simulate
from ebjax.simulation.estimators import Estimator, entropy, matching, propensity, regression
from ebjax.simulation.sample import Sample
from ebjax.simulation.study import Study

# The columns of x are X1 to X6, then X1^2, X2^2, X4^2, X5^2 and X1 X3.
_SIX = range(6)
_SCORES = {1: _SIX, 2: [6, 7, 2, 8, 9, 5], 3: [10, 7, 3, 4, 5]}

# X1 to X3 from three standard normals, of which the first is (X1 + 2 X2 - 2 X3) / sqrt(22). Their
# variances are 2, 1 and 1, and their covariances 1, -1 and -0.5.
_MIXING = np.array(
    [[6, math.sqrt(8), 0], [4, -math.sqrt(0.5), math.sqrt(5.5)], [-4, math.sqrt(0.5), math.sqrt(5.5)]]
) / math.sqrt(22)


def draw(key: Array, design: Array, n: int, ratio: int) -> Sample:
    """Both group sizes are fixed, so each group is the first rows of its kind in a larger pool.

    Treatment depends on X1 to X3 only through X1 + 2 X2 - 2 X3, so the pool needs just that one normal.
    The two that are independent of it are drawn for the chosen rows alone.
    """
    controls = n - round(n / (1 + ratio))
    pool = math.ceil((controls + 5 * math.sqrt(controls)) / 0.485)
    names, everyone = streams.bits(jax.random.bits(key, dtype=jnp.uint64), jnp.arange(10)), jnp.arange(pool)

    def candidates(skewed: bool) -> tuple[Array, ...]:
        along, z5, z = streams.normals(names[:3], everyone)
        x4, x5, x6 = (
            6 * streams.uniform(names[3], everyone) - 3,
            z5**2,
            jnp.round(streams.uniform(names[4], everyone)),
        )
        error = jnp.where(design == 1, math.sqrt(30), 10.0).astype(z.dtype) * z
        if skewed:  # a chi-squared on 5 degrees of freedom is a squared normal and two doubled exponentials
            error = 0.5 + 2.6 * (
                z**2 + 2 * sum(streams.exponential(name, everyone) for name in names[5:7]) - 5
            )
        return along, x4, x5, x6, math.sqrt(22) * along - x4 - 0.5 * x5 + x6 + error > 0

    *drawn, treated = lax.cond(design == 3, partial(candidates, True), partial(candidates, False))
    rank, position = jnp.cumsum(treated, dtype=jnp.int32), everyone.astype(jnp.int32)
    place = jnp.where(treated, controls + rank - 1, jnp.where(position - rank < controls, position - rank, n))
    rows = jnp.zeros(n, jnp.int32).at[place].set(position, mode="drop")
    along, x4, x5, x6 = (values.at[rows].get(mode="promise_in_bounds").astype(float) for values in drawn)
    across, third, noise = streams.normals(names[7:], jnp.arange(n)).astype(float)
    x1, x2, x3 = (a * along + b * across + c * third for a, b, c in _MIXING.tolist())
    # The pool falls short less than once in ten million draws. Such a replicate counts as failed.
    noise += jnp.where((rank[-1] >= n - controls) & (pool - rank[-1] >= controls), 0.0, jnp.nan)
    outcomes = {
        "Y1": x1 + x2 + x3 - x4 + x5 + x6 + noise,
        "Y2": x1 + x2 + 0.2 * x3 * x4 - jnp.sqrt(x5) + noise,
        "Y3": (x1 + x2 + x5) ** 2 + noise,
    }
    x = jnp.stack([x1, x2, x3, x4, x5, x6, x1**2, x2**2, x4**2, x5**2, x1 * x3], axis=1)
    return Sample(x, np.arange(n) >= controls, outcomes)


def _estimators(variance: str) -> dict[str, Estimator]:
    match = partial(matching, variance="asymptotic") if variance == "asymptotic" else matching
    return {
        "RAW": regression(variance=variance),
        "MD": match(columns=_SIX, distance="diagonal"),
        **{f"PSM{i}": match(model="probit", columns=columns) for i, columns in _SCORES.items()},
        **{
            f"PSMD{i}": match(
                model="probit", columns=columns, distance="mahalanobis", distance_columns=columns
            )
            for i, columns in _SCORES.items()
        },
        **{
            f"PSW{i}": propensity(model="probit", columns=columns, variance=variance)
            for i, columns in _SCORES.items()
        },
        "EB": entropy(columns=_SIX, variance=variance),
    }


def hainmueller(
    designs: Sequence[int] = (1, 2, 3),
    sizes: Sequence[int] = (300, 600, 1500),
    ratios: Sequence[int] = (1, 3, 5),
    estimators: Sequence[str] | None = None,
    replicates: int = 1000,
    seed: int = 0,
    variance: str = "corrected",
    **options: Any,
) -> Study:
    """The ATT, which is 0, on outcomes Y1 to Y3, by every estimator in the paper but genetic matching.

    Args:
        designs: The error in the treatment rule: 1 and 2 are normal, with strong and weak separation; 3 is skewed.
        sizes: Rows in both groups together.
        ratios: Controls per treated row.
        estimators: Some of RAW, MD, PSM1-3, PSMD1-3, PSW1-3 and EB. The digit is the probit's specification.
    """
    for design in designs:
        check_choice("a design", design, (1, 2, 3))
    for number in (*sizes, *ratios):
        check_count("a size or ratio", number, 1)
    if any(size < 2 * (1 + ratio) for size in sizes for ratio in ratios):
        raise DataError("Every size must leave at least two treated rows at every ratio.")
    grid = {"design": designs, "n": sizes, "ratio": ratios}
    return simulate(
        draw,
        chosen(_estimators(variance), estimators),
        0.0,
        grid,
        replicates,
        seed,
        traced=["design"],
        **options,
    )
