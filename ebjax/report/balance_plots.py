"""Plots of balance and of the weights."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.ticker import FuncFormatter, NullFormatter

from ebjax.report.axes import (
    BLUE,
    COLOURS,
    GREY,
    MOST_LABELS,
    ORANGE,
    Axes,
    label_rows,
    legend_above,
    list_height,
    plain,
    styled,
)

Weighted = tuple[Any, Any]  # values and their weights
_MOST_STEPS = 2000


def love(before: pd.Series, after: pd.Series, measure: str, ax: Axes | None) -> Axes:
    order = np.argsort(-before.abs().to_numpy(), kind="stable")[:MOST_LABELS]
    ax = styled(ax, measure, height=list_height(len(before)))
    ax.axvspan(-0.1, 0.1, color=GREY, alpha=0.12, linewidth=0)
    ax.axvline(0, color=GREY, linewidth=0.8)
    ax.plot(before.iloc[order], range(len(order)), "o", color=ORANGE, fillstyle="none", label="before")
    ax.plot(after.iloc[order], range(len(order)), "o", color=BLUE, label="after")
    label_rows(ax, before.index[order])
    if len(order) < len(before):
        ax.set_ylabel(f"the {len(order)} least balanced of {len(before)} terms")
    legend_above(ax, 2)
    return ax


def weight_distribution(weights: Mapping[str, Any], ax: Axes | None) -> Axes:
    ax = styled(ax, "weight, as a multiple of the group's mean", "rows")
    relative = {name: values / values.mean() for name, values in weights.items()}
    pooled = np.concatenate(list(relative.values()))
    low = max(pooled[pooled > 0].min(), 1e-4)
    edges = np.geomspace(low / 1.05, pooled.max() * 1.05, 41)
    for (name, values), colour in zip(relative.items(), cycle(COLOURS)):
        zeros = np.sum(values == 0)
        tiny = np.sum(values < low) - zeros
        unseen = {"at 0": zeros, f"below {low:.2g}": tiny}
        counts = ", ".join(f"{rows:,} more {where}" for where, rows in unseen.items() if rows)
        label = plain(name) + (f" ({counts})" if counts else "")
        ax.hist(values[values >= low], edges.tolist(), color=colour, alpha=0.65, label=label)
    ax.set_xscale("log", subs=[2, 5])
    ticks = FuncFormatter(lambda value, _: f"{value:g}")
    ax.xaxis.set_major_formatter(ticks)
    ax.xaxis.set_minor_formatter(ticks if edges[-1] < 300 * edges[0] else NullFormatter())
    ax.legend(frameon=False)
    return ax


def distributions(name: str, groups: Mapping[str, Weighted], levels: Any, ax: Axes | None) -> Axes:
    """Bars of shares if there are `levels` or just two values, else cumulative distributions.

    Unweighted groups are faint.
    """
    if levels is None:
        groups, levels = _as_two_levels(groups)
    ax = styled(ax, name, "cumulative share" if levels is None else "share")
    colours = cycle(COLOURS)
    colour = next(colours)
    for place, (label, (values, weights)) in enumerate(groups.items()):
        before = label.endswith("before")
        style: dict[str, Any] = {"label": plain(label), "color": colour, "alpha": 0.4 if before else 1.0}
        if levels is None:
            ax.step(*_cumulative(values, weights), where="post", linestyle="--" if before else "-", **style)
        else:
            width = 0.8 / len(groups)
            shares = np.bincount(values, weights, len(levels)) / weights.sum()
            ax.bar(np.arange(len(levels)) - 0.4 + (place + 0.5) * width, shares, width, **style)
            ax.set_xticks(range(len(levels)), [plain(level) for level in levels])
            ax.margins(y=0.3)
        colour = colour if before else next(colours)
    ax.legend(frameon=False)
    return ax


def _as_two_levels(groups: Mapping[str, Weighted]) -> tuple[Mapping[str, Weighted], list[Any] | None]:
    """If there are two values. Their cumulative distributions, once balanced, would hide each other."""
    distinct = np.sort(pd.unique(np.concatenate([values for values, _ in groups.values()])))
    if len(distinct) != 2:
        return groups, None
    coded = {label: (1 * (values == distinct[1]), weights) for label, (values, weights) in groups.items()}
    return coded, [f"{value:g}" if isinstance(value, float) else value for value in distinct.tolist()]


def _cumulative(values: Any, weights: Any) -> tuple[Any, Any]:
    """The corners of a distribution function, from 0."""
    if not len(values):
        return values, weights
    distinct, codes = np.unique(values, return_inverse=True)
    shares = np.cumsum(np.bincount(codes, weights)) / weights.sum()
    # Thinned evenly in share, so that a heavy row's jump stays where it is.
    shown = np.union1d(np.searchsorted(shares, np.arange(_MOST_STEPS) / _MOST_STEPS), [len(distinct) - 1])
    return np.append(distinct[0], distinct[shown]), np.append(0.0, shares[shown])


def frontier(table: pd.DataFrame, outcome: str, ax: Axes | None) -> Axes:
    ax = styled(ax, "largest imbalance left", f"effect on {outcome}")
    feasible = table.dropna(subset="estimate")
    ax.fill_between(
        feasible.imbalance, feasible.ci_low, feasible.ci_high, color=BLUE, alpha=0.15, linewidth=0
    )
    ax.plot(feasible.imbalance, feasible.estimate, "o-", color=BLUE, markersize=4)
    ax.yaxis.label.set_color(BLUE)
    right = ax.twinx()
    right.plot(feasible.imbalance, feasible.ess, "--", color=ORANGE)
    right.set_ylabel("effective sample size (dashed)", color=ORANGE)
    right.set_ylim(bottom=0)
    right.spines["top"].set_visible(False)
    return ax
