"""Data that several test files share. Shapes repeat, so that programs compile once."""

import numpy as np
import pandas as pd

from ebjax.datasets import NHEFS_FORMULA as FORMULA

OUTCOME = "wt82_71"
SMALL = "d ~ a + b + c"
__all__ = ["FORMULA", "OUTCOME", "SMALL", "followed_up", "small"]


def small(seed=0):
    """80 treated rows and 160 controls, with a normal, a count and a binary covariate; the effect is 1."""
    rng = np.random.default_rng(seed)
    d = rng.permutation(240) < 80
    a, b, c = rng.normal(40 + 3 * d, 10), rng.poisson(8 + d), rng.random(240) < 0.4 + 0.1 * d
    return pd.DataFrame({"d": d, "a": a, "b": b, "c": c, "y": 0.1 * a + c + d + rng.standard_normal(240)})


def followed_up():
    """All 1,629 rows of NHEFS, with the months to death or to the end of follow-up."""
    from causaldata import nhefs

    data = nhefs.load_pandas().data
    return data.assign(months=np.where(data.death == 1, (data.yrdth - 83) * 12 + data.modth, 120))
