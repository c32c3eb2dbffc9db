"""Rows of the target population that lie beyond common support."""

import numpy as np

from ebjax.frames.columns import Vector
from ebjax.frames.prepare import Prepared


def outside_support(prepared: Prepared) -> Vector:
    """The target population's rows that fall outside another arm's range of one of the formula's terms."""
    arms, strata = prepared.arms, prepared.groups
    stratum = np.zeros(len(arms.codes), np.intp) if strata is None else strata.codes
    usable = prepared.rows.roles.get("base_weights", 1.0) > 0
    outside = np.zeros(len(stratum), bool)
    donors = [
        np.flatnonzero((arms.codes == arm) & usable) for arm in range(len(arms.levels)) if arm != arms.focal
    ]
    for j in range(prepared.own_terms):
        values = prepared.values(j)
        for rows in donors:
            low, high = np.full(stratum.max() + 1, np.inf), np.full(stratum.max() + 1, -np.inf)
            np.minimum.at(low, stratum[rows], values[rows])
            np.maximum.at(high, stratum[rows], values[rows])
            outside |= (values < low[stratum]) | (values > high[stratum])
    return outside & (prepared.population > 0)
