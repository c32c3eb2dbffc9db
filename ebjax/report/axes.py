"""What all plots share. matplotlib is imported only when one is drawn."""

from typing import Any

lazy import matplotlib.axes
lazy import matplotlib.pyplot as plt

type Axes = matplotlib.axes.Axes

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#7f8794"
COLOURS = (BLUE, ORANGE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MOST_LABELS = 40


def styled(ax: Axes | None, x: object, y: object = "", height: float = 4.2) -> Axes:
    """`ax`, or new axes, labelled."""
    if ax is None:
        _, ax = plt.subplots(figsize=(6.4, height), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set(xlabel=plain(x), ylabel=plain(y))
    return ax


def plain(text: object) -> str:
    """A user's text, which matplotlib must not read as a formula."""
    return str(text).replace("$", r"\$")


def legend_above(ax: Axes, columns: int) -> None:
    """For a plot that has no corner which is sure to be empty."""
    ax.legend(frameon=False, ncols=columns, loc="lower center", bbox_to_anchor=(0.5, 1))


def list_height(items: int) -> float:
    return max(2.5, 1.2 + 0.22 * min(items, MOST_LABELS))


def label_rows(ax: Axes, labels: Any) -> None:
    """One label per unit of the y axis, from the top down."""
    ax.set_yticks(range(len(labels)), [plain(label) for label in labels])
    ax.set_ylim(len(labels) - 0.5, -0.5)
