"""Far-out values that would decide a fit, such as a weight typed in grams among kilograms.

A speck of weight on such a row balances the mean by itself, with a high ESS and a wrong estimate; in the
target population it moves the target. Honest heavy tails reach high leverage too, so a value is refused only
if it also stands far apart from a column that is otherwise tame, or is a round million or more.
"""

import re

import numpy as np

from ebjax.errors import DataError, listing
from ebjax.frames.columns import Categories, Vector
from ebjax.frames.real_values import how_to_keep
from ebjax.frames.rows import Rows
from ebjax.runtime.machine import threaded

_FILLER = re.compile(r"-?10{6,}\.0")


def refuse_far_values(
    rows: Rows, arms: Vector, in_target: Vector | None, shares: Vector, leverages: Vector | None
) -> None:
    """Each array has one value for each of `rows`.

    `in_target` marks the target population, which a calibration lacks. A fit that failed has no `leverages`.
    """
    if len(rows) < 10:
        return
    columns = {
        name: values
        for name, values in rows.covariates.items()
        if not isinstance(values, Categories) and values.dtype.kind != "b" and not rows.outliers.covers(name)
    }
    # Only a row that shapes a target or has high leverage matters. Most fits have few of the second kind.
    matters = np.ones(len(rows), bool) if leverages is None else leverages > 0.01
    if in_target is not None:
        matters |= in_target
    if not matters.any():
        return
    positions = None if matters.all() else np.flatnonzero(matters)

    def check(name: str) -> None:
        values = columns[name]
        if (extreme := _extreme(values, positions)) is None:
            return
        value, centre = extreme
        if value in rows.singled_out.get(name, ()):
            return
        holders = values == value
        distances = np.abs(values[~holders] - centre)
        if (
            not len(distances := distances[distances > 0])
            or (apart := abs(value - centre) / distances.max()) <= 5
        ):
            return
        tame, filler = distances.max() < 20 * np.median(distances), _FILLER.fullmatch(str(value))
        if leverages is None or (in_target is not None and in_target[holders].any()):
            refused = filler or apart > (1e3 if tame else 1e6)
        else:
            leverage, arm = leverages[holders].sum(), arms == arms[holders].min()
            speck = leverage > 0.99 and shares[holders].mean() < shares[arm].mean()
            refused = (filler and leverage > 0.5) or (speck and apart > (20 if tame else 1e4))
        if refused:
            raise DataError(
                f"Row {listing(rows.labels([np.argmax(holders)]))} has {name!r} = {value:.15g}, {apart:,.0f} times "
                "further out than any other value, and would decide that column's balance almost alone. If it is "
                'a code for a missing value, set it to NaN and pass missing="drop". If it is real, replace the '
                f"column by its ranks or logarithm, or pass {how_to_keep(name, rows.data)}."
            )

    threaded(check, columns, len(columns) * len(matters if positions is None else positions))


def _extreme(values: Vector, positions: Vector | None) -> tuple[float, float] | None:
    """The furthest value at these positions and the column's centre, if a small sample makes it look far."""
    sample = sorted(value for value in values[:: len(values) // 50 + 1].tolist() if value == value)
    if not sample:
        return None
    suspects = values if positions is None else values.take(positions, mode="clip")
    centre, width = float(sample[len(sample) // 2]), sample[len(sample) * 9 // 10] - sample[len(sample) // 10]
    low, high = float(np.fmin.reduce(suspects)), float(np.fmax.reduce(suspects))
    value = low if centre - low > high - centre else high
    return (value, centre) if (abs(value - centre) > 20 * width if width else abs(value) > 90) else None
