"""Missing-value codes that pose as data, such as an age of 9999.

A speck of weight on such a row balances the mean by itself, with a high ESS and a wrong estimate; in the
target population it moves the target. Honest heavy tails reach high leverage too, so a value is refused only
if it also stands far apart from a column that is otherwise tame, or is spelt like a code.
"""

import re

import numpy as np

from ebjax.core.buffers import threaded
from ebjax.errors import DataError
from ebjax.frames.columns import Categories, Vector
from ebjax.frames.prepare import Prepared

_CODE = re.compile(r"-?(9+[6789]|8{3,}|7{3,}|10{6,})")


def refuse_coded_values(prepared: Prepared, shares: Vector, leverages: Vector | None) -> None:
    """`shares` and `leverages` are row vectors. A fit that failed has no leverages."""
    columns = {
        name: values
        for name, values in prepared.rows.covariates.items()
        if not isinstance(values, Categories) and values.dtype.kind != "b" and len(values) >= 10
    }
    # Only a row that shapes a target or has high leverage matters. Most fits have few of the second kind.
    matters = np.ones(len(prepared.rows), bool)
    if leverages is not None:
        matters = prepared.population > 0 if prepared.estimand != "calibration" else ~matters
        matters[prepared.layout.rows[np.flatnonzero(leverages > 0.01)]] = True
    rows = None if matters.all() else np.flatnonzero(matters)
    if rows is not None and not len(rows):
        return

    def check(name: str) -> None:
        values = columns[name]
        suspects = values if rows is None else values.take(rows, mode="clip")
        sample = sorted(value for value in values[:: len(values) // 50 + 1].tolist() if value == value)
        if sample:
            centre, width = (
                sample[len(sample) // 2],
                sample[len(sample) * 9 // 10] - sample[len(sample) // 10],
            )
            low, high = float(np.fmin.reduce(suspects)), float(np.fmax.reduce(suspects))
            value = low if centre - low > high - centre else high
            if abs(value - centre) > (5 if _is_code(value) else 20) * width > 0 or (
                width == 0 and abs(value) > 90
            ):
                _judge(prepared, name, value, float(centre), shares, leverages)

    threaded(check, columns, len(columns) * len(matters if rows is None else rows))


def _is_code(value: float) -> bool:
    return value.is_integer() and bool(_CODE.fullmatch(str(int(value))))


def _judge(
    prepared: Prepared, name: str, value: float, centre: float, shares: Vector, leverages: Vector | None
) -> None:
    values, layout = np.asarray(prepared.rows.covariates[name], float), prepared.layout
    holders = values == value
    others = values[~holders]
    reach = max(
        np.fmax.reduce(others, initial=centre) - centre, centre - np.fmin.reduce(others, initial=centre)
    )
    if not reach or (apart := abs(value - centre) / reach) <= 5:
        return
    others = np.abs(others - centre)
    others = others[others > 0]
    tame = others.max() < 20 * np.median(others)
    slots = layout.real & holders[layout.rows]
    if leverages is None or (prepared.estimand != "calibration" and prepared.population[holders].any()):
        refused = _is_code(value) or apart > (1e3 if tame else 1e6)
    else:
        leverage, arm = leverages[slots].sum(), layout.real & (layout.arms == layout.arms[slots][0])
        speck = leverage > 0.99 and shares[slots].mean() < shares[arm].mean()
        refused = (_is_code(value) and leverage > 0.5) or (speck and apart > (20 if tame else 1e4))
    if refused:
        (label,) = prepared.rows.labels([np.argmax(holders)]).tolist()
        raise DataError(
            f"Row {label!r} has {name!r} = {value:.15g}, {apart:,.0f} times further out than any other "
            "value, and would decide that column's balance almost alone. If it is a code for a missing "
            'value, set it to NaN. If it is real, transform the column, or pass outliers="keep".'
        )
