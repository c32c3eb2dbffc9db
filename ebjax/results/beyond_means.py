"""What balanced means can hide: arms whose distributions still differ."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ebjax.frames.columns import Categories, is_binary, quoted
from ebjax.frames.scales import arm_rows
from ebjax.frames.term import Value
from ebjax.results.balance_table import balance_table
from ebjax.results.weighting import Weighting

_LARGE = 0.1  # a KS distance, or a share of an arm's weight


def beyond_means(weighting: Weighting) -> list[pd.DataFrame | str]:
    """A table of the numeric covariates after weighting, and a caution if one differs by more than chance."""
    prepared = weighting.prepared
    variables = {
        name: x
        for name in prepared.covariates
        if not isinstance(x := prepared.variables[name], Categories)
        and not is_binary(x)
        and not np.isnan(x).any()
    }
    if len(prepared.arms.levels) == 1 or not variables:
        return []
    shown = replace(prepared, terms=[Value(name, (name,), name) for name in variables])
    table = balance_table(weighting, shown=shown)[["variance_ratio_after", "ks_after", "outside_after"]]
    noise = np.sqrt(np.sum(1 / np.sort(weighting.ess)[:2]))
    # Each is 1 at its limit: the larger of what matters, and what chance gives about one time in a thousand.
    outside = table.outside_after / max(_LARGE, 10 * noise**2)
    apart = table.ks_after / max(_LARGE, 1.95 * noise)
    with np.errstate(
        divide="ignore"
    ):  # an arm that is constant gives a ratio of 0, which is as far as can be
        doublings = np.abs(np.log2(table.variance_ratio_after))
    spread = np.minimum(doublings, table.ks_after / max(_LARGE / 2, 1.63 * noise))
    faults = pd.concat([outside, apart, spread], axis=1).fillna(0.0)
    worst = faults.max(axis=1).sort_values(ascending=False, kind="stable")
    cautions = []
    if worst.iloc[0] > 1:
        name = worst.index[0]
        cautions = [_caution(weighting, name, table.loc[name], (faults.loc[name] > 1).tolist())]
    return [
        table.loc[table.index.isin(worst.index[:12])].rename(
            columns=lambda name: name.removesuffix("_after")
        ),
        *cautions,
    ]


def _caution(weighting: Weighting, name: str, row: pd.Series, faults: list[bool]) -> str:
    prepared, weights = weighting.prepared, weighting.by_row
    values, members, focal = np.asarray(prepared.variables[name]), arm_rows(prepared), prepared.arms.focal
    if faults[0]:
        ranges = np.array(
            [
                (values[rows].min(), values[rows].max())
                for rows in (members if focal is None else [members[focal]])
            ]
        )
        low, high = ranges[:, 0].max(), ranges[:, 1].min()
        sides = {f">= {low:.10g}": values < low, f"<= {high:.10g}": values > high}
        test = max(sides, key=lambda side: weights[sides[side]].sum())
        whose = "the range that the arms share" if focal is None else "the target population's range"
        fault = f"{row.outside_after:.0%} of an arm's weight lies outside {low:g} to {high:g}, {whose}"
        mend = f"I({quoted(name)} {test})"
    elif faults[2]:
        fault, mend = (
            f"the arms' variances have a ratio of {row.variance_ratio_after:.2f}",
            f"I({quoted(name)}**2)",
        )
    else:
        distinct, codes = np.unique(values, return_inverse=True)
        below = [
            np.cumsum(np.bincount(codes[rows], weights[rows], len(distinct))) / weights[rows].sum()
            for rows in members
        ]
        cut = distinct[np.argmax(np.ptp(below, axis=0))]
        fault = f"the arms' shares up to {cut:g} differ by {row.ks_after:.0%}"
        mend = f"I({quoted(name)} <= {cut:.10g})"
    return f"Caution: {name} is not balanced beyond its mean: {fault}. Add {mend} to the formula."
