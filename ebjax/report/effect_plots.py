"""Plots of effects, and of survival and dose-response curves."""

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from ebjax.report.axes import BLUE, COLOURS, GREY, Axes, label_rows, list_height, plain, styled


def intervals(table: pd.DataFrame, null: float | None, label: str, across: bool, ax: Axes | None) -> Axes:
    """An estimate with no p-value is balanced by construction, and is drawn hollow."""
    places, fixed = np.arange(len(table)), (table.p_value.isna() & table.se.notna()).to_numpy()
    names = [", ".join(map(str, name)) if isinstance(name, tuple) else name for name in table.index]
    if across:
        ax = styled(ax, "", label)
    else:
        # A table calls any figures outcomes, a model's coefficients too.
        rows_are = "" if table.index.name in (None, "outcome") else table.index.name
        ax = styled(ax, label, rows_are, height=list_height(len(table)))
    (ax.vlines if across else ax.hlines)(places, table.ci_low, table.ci_high, BLUE)
    for rows, face, legend in ((~fixed, BLUE, "_"), (fixed, "white", "balanced")):
        points = places[rows], table.estimate[rows]
        ax.plot(*(points if across else points[::-1]), "o", color=BLUE, markerfacecolor=face, label=legend)
    if fixed.any():
        ax.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1))
    if null is not None:
        (ax.axhline if across else ax.axvline)(null, color=GREY, linewidth=0.8, zorder=0)
    if across:
        crowded = sum(len(str(name)) + 2 for name in names) > 60
        ax.set_xticks(
            places, list(map(plain, names)), rotation=45 * crowded, ha="right" if crowded else "center"
        )
        ax.set_xlim(-0.5, len(table) - 0.5)
    else:
        label_rows(ax, names)
    return ax


def survival(
    curves: pd.DataFrame, bands: dict[str, pd.DataFrame], times: dict[str, Any], label: str, ax: Axes | None
) -> Axes:
    """`curves` has a column for each arm. `times` are each arm's follow-up times, for the numbers at risk."""
    ax = styled(ax, label, "share without the event", 4.4 + 0.2 * len(bands))
    ax.set_xlim(0, curves.index[-1])
    ticks = [tick for tick in ax.get_xticks() if 0 <= tick <= curves.index[-1]]

    def write(text: str, x: float, line: int, colour: str, **style: Any) -> None:
        place: dict[str, Any] = {
            "xycoords": ax.get_xaxis_transform(),
            "textcoords": "offset points",
            "annotation_clip": False,
        }
        ax.annotate(text, (x, 0), (0, -48 - 13 * line), color=colour, fontsize=9, **place, **style)

    write("Rows at risk, unweighted", 0, 0, "black")
    for line, ((name, band), colour) in enumerate(zip(bands.items(), cycle(COLOURS)), 1):
        ax.step(curves.index, curves[name], where="post", color=colour, label=plain(name))
        ax.fill_between(band.index, band.ci_low, band.ci_high, color=colour, alpha=0.15, linewidth=0)
        for tick in ticks:
            write(f"{np.sum(times[name] >= tick):,}", tick, line, colour, ha="center")
    ax.set_ylim(top=1 + 0.02 * (1 - ax.get_ylim()[0]))
    ax.legend(frameon=False, loc="lower left")
    return ax


def dose_response(
    table: pd.DataFrame, doses: Any, labels: tuple[str, str], degree: int, logistic: bool, ax: Axes | None
) -> Axes:
    ax = styled(ax, *labels)
    shape = "a line: raise dose_moments for a curve" if degree == 1 else f"a polynomial of degree {degree}"
    if logistic:
        shape = f"a logistic curve of degree {degree}"
    ax.plot(table.index, table.estimate, color=BLUE, label=shape)
    ax.fill_between(table.index, table.ci_low, table.ci_high, color=BLUE, alpha=0.15, linewidth=0)
    ax.plot(
        doses,
        np.full(len(doses), 0.02),
        "|",
        color=GREY,
        alpha=0.5,
        transform=ax.get_xaxis_transform(),
        label="percentiles of the dose",
    )
    ax.legend(frameon=False)
    return ax
