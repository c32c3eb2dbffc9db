"""Rows of totals or averages, which would be weighted as if they were people."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ebjax.errors import DataError, listing
from ebjax.frames.columns import spelling

_TOTAL = re.compile(r"(grand |sub-?)?totals?\b\W*(\(.*)?|sum\W*")
_AVERAGE = re.compile(r"(mean|average|overall)\W*")
_LAST_ROWS = 3  # notes may follow a total
_FEWEST_ADDED = 5  # among fewer values, one may be the sum of the rest by chance
_SUM_WITHIN = 1e-3  # of itself
_MEAN_WITHIN = 0.1  # standard deviations, for rounding


def refuse_totals(cells: pa.Table, data: pd.DataFrame, used: dict[int, str]) -> None:
    """A row at either end that holds the sum of a column, or that alone calls itself a total.

    `cells` is the whole table, and `data` the columns `used`, whose names are by place in it.
    """
    numeric = data.select_dtypes("number").columns
    numbers = {
        place: data[name].to_numpy(float, na_value=np.nan) for place, name in used.items() if name in numeric
    }
    for row in *reversed(range(len(data))[-_LAST_ROWS:]), 0:
        shown = [values[row].as_py() for values in cells.columns]
        is_total = any(_is_sum(values, row) for values in numbers.values())
        for place, cell in enumerate(shown):
            is_label = _TOTAL.fullmatch(spelling(cell)) or _AVERAGE.fullmatch(spelling(cell))
            if is_label and pc.sum(pc.equal(cells[place], cell)).as_py() == 1:
                # In a column of comments the word proves nothing, and the numbers must bear it out.
                leads = place < min(numbers, default=cells.num_columns)
                names_the_row = place in used or (leads and _names_rows(cells[place], cell))
                summaries = sum(_is_mean_or_blank(values, row) for values in numbers.values())
                is_total |= names_the_row or 2 * summaries > len(numbers)
        if is_total:
            raise DataError(
                f"Row {row + 1} looks like a total: {listing(shown, 20)}. Delete it, and any subtotals. "
                "If it is a real row, move it to the middle of the table."
            )


def _names_rows(values: pa.Array, label: str) -> bool:
    """Names fill their column. An "Average" is also a rating, unless the other cells differ as names do."""
    text = values.cast(pa.string())
    filled = text.filter(pc.not_equal(pc.utf8_trim_whitespace(text), ""))
    if _AVERAGE.fullmatch(spelling(label)):
        filled = filled.unique()
    return 2 * len(filled) > len(values)


def _is_sum(values: np.ndarray, row: int) -> bool:
    if not 0 < values[row] < np.inf or values[row] < np.nanmax(values):
        return False
    others = np.nan_to_num(np.delete(values, row))
    if np.count_nonzero(others) < _FEWEST_ADDED or values[row] == others.max():
        return False
    return bool(abs(values[row] - others.sum()) <= _SUM_WITHIN * values[row])


def _is_mean_or_blank(values: np.ndarray, row: int) -> bool:
    others = np.delete(values, row)
    others = others[np.isfinite(others)]
    if np.isnan(values[row]) or not len(others):
        return True
    return bool(abs(values[row] - others.mean()) <= _MEAN_WITHIN * others.std())
