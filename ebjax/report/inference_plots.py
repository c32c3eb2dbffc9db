"""Plots of bootstraps, sensitivity analyses and simulation studies."""

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.ticker import MaxNLocator

from ebjax.report.axes import (
    BLUE,
    COLOURS,
    GREY,
    ORANGE,
    Axes,
    label_rows,
    legend_above,
    list_height,
    plain,
    styled,
)

_CONTOURS = 8


def replicates(
    estimates: Any, estimate: float, interval: tuple[float, float], label: str, ax: Axes | None
) -> Axes:
    ax = styled(ax, label, "replicates")
    ax.hist(estimates[np.isfinite(estimates)], 50, color=BLUE, alpha=0.6)
    ax.axvline(estimate, color="black", label="estimate")
    ax.vlines(interval, 0, 1, ORANGE, "--", label="interval", transform=ax.get_xaxis_transform())
    legend_above(ax, 2)
    return ax


def bounds(table: pd.DataFrame, null: float, label: str, ax: Axes | None) -> Axes:
    ax = styled(ax, "strength of hidden confounding (factor on the odds)", label)
    if np.isinf(table.to_numpy()).any():
        table = _beyond_the_axes(table, null, ax)
    ax.fill_between(table.index, table.low, table.high, color=BLUE, alpha=0.2, linewidth=0, label="bounds")
    if "sharp_low" in table:
        ax.fill_between(
            table.index,
            table.sharp_low,
            table.sharp_high,
            color=BLUE,
            alpha=0.4,
            linewidth=0,
            label="sharp bounds",
        )
    if "ci_low" in table:
        ax.plot(
            table.index, table[["ci_low", "ci_high"]], "--", color=BLUE, label=["bootstrap interval", "_"]
        )
    ax.axhline(null, color=ORANGE, label="no effect")
    legend_above(ax, 2)
    return ax


def _beyond_the_axes(table: pd.DataFrame, null: float, ax: Axes) -> pd.DataFrame:
    """Fit the axes to the finite figures, and put the others outside. matplotlib would leave them out."""
    values = np.append(table.to_numpy(), null)
    finite = values[np.isfinite(values)]
    span = np.ptp(finite) or 1.0
    ax.set_ylim(finite.min() - span / 10, finite.max() + span / 10)
    return table.clip(finite.min() - span, finite.max() + span)


def contour(axis: Any, adjusted: Any, null: float, benchmarks: pd.DataFrame, ax: Axes | None) -> Axes:
    ax = styled(ax, "confounder's partial R² with treatment", "confounder's partial R² with the outcome")
    levels = _contour_levels(adjusted, null)
    ax.clabel(
        ax.contour(axis, axis, adjusted, levels, colors=GREY, linewidths=0.7, linestyles="-"), fontsize=8
    )
    if np.nanmin(adjusted) < null < np.nanmax(adjusted):
        ax.clabel(
            ax.contour(axis, axis, adjusted, [null], colors=ORANGE, linewidths=2), fmt="no effect", fontsize=9
        )
    strongest = benchmarks.loc[(benchmarks.treatment_r2 * benchmarks.outcome_r2).nlargest(5).index]
    for (name, row), colour, marker in zip(strongest.iterrows(), cycle(COLOURS), "osD^v"):
        ax.plot(
            row.treatment_r2, row.outcome_r2, marker, color=colour, clip_on=False, label=f"like {plain(name)}"
        )
    if len(strongest):
        ax.legend(loc="upper right", framealpha=1, fontsize=9)
    return ax


def _contour_levels(adjusted: Any, null: float) -> Any:
    """Round figures over the bulk of the plot, but for `null`, which has its own line.

    The bias is unbounded as the R² with treatment nears 1, so levels over its whole range would crowd there.
    """
    low, high = np.quantile(adjusted[np.isfinite(adjusted)], [0.1, 0.9])
    levels = np.asarray(MaxNLocator(_CONTOURS).tick_values(low, high))
    return levels[np.abs(levels - null) > (levels[1] - levels[0]) / 100]


def influential_rows(influence: pd.Series, most: int, ax: Axes | None) -> Axes:
    largest = influence.iloc[np.argsort(-influence.abs().to_numpy())[:most]]
    ax = styled(ax, "influence: about how far the estimate falls without the row", "row", list_height(most))
    ax.barh(range(len(largest)), largest, color=np.where(largest > 0, BLUE, ORANGE))
    ax.axvline(0, color=GREY, linewidth=0.8)
    label_rows(ax, largest.index)
    return ax


def study(
    values: pd.DataFrame, errors: pd.DataFrame, measure: str, reference: float | None, ax: Axes | None
) -> Axes:
    """A row for each cell and outcome and a colour for each estimator, with 95% Monte Carlo intervals."""
    ax = styled(ax, measure, height=max(3.0, 1.5 + len(values) * (0.2 + 0.06 * values.shape[1])))
    for place, (name, colour, marker) in enumerate(zip(values, cycle(COLOURS), cycle("osD^v"))):
        rows = np.arange(len(values)) + 0.7 * ((place + 0.5) / values.shape[1] - 0.5)
        ax.errorbar(
            values[name],
            rows,
            xerr=1.96 * errors[name],
            fmt=marker,
            color=colour,
            markersize=4,
            label=plain(name),
        )
    if reference is None:
        ax.set_xscale("log")
    else:
        ax.axvline(reference, color=GREY, linewidth=0.8)
    for row in range(1, len(values), 2):
        ax.axhspan(row - 0.5, row + 0.5, color=GREY, alpha=0.08, linewidth=0)
    label_rows(ax, values.index)
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
