"""Rows of the target population that lie beyond common support."""

import numpy as np

from ebjax.frames.prepare import Prepared
from ebjax.frames.term_values import TermValues
from ebjax.runtime.machine import Vector


def outside_support(prepared: Prepared) -> Vector:
    """The target population's rows that fall outside another arm's range of one of the formula's terms."""
    arms, own = prepared.arms, TermValues(prepared.terms[: prepared.own_terms], prepared.variables)
    group = np.zeros(len(arms.codes), np.intp) if prepared.groups is None else prepared.groups.codes
    outside = np.zeros(len(group), bool)
    for arm in filter(lambda arm: arm != arms.focal, range(len(arms.levels))):
        donors = np.flatnonzero((arms.codes == arm) & (prepared.rows.roles.get("base_weights", 1.0) > 0))
        for values in map(own.column, own.numeric):
            low, high = np.full(group.max() + 1, np.inf), np.full(group.max() + 1, -np.inf)
            np.minimum.at(low, group[donors], values[donors])
            np.maximum.at(high, group[donors], values[donors])
            outside |= (values < low[group]) | (values > high[group])
        for positions, codes in own.coded:
            cells = group * (len(positions) + 1) + codes
            outside |= ~np.isin(cells, cells[donors])
    return outside & (prepared.population > 0)
