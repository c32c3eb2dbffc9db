"""Whether a weighted table has a row for each cell of a population, as a census does, or is a sample of it.

Taken for a sample, a table of two sexes would be two people. Rows of a sample repeat each other's values;
the cells of a table never do.
"""

import math
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from ebjax.errors import DataError
from ebjax.frames.columns import Vector

_FEWEST_SAMPLED = 30  # rows, below which a weighted table is not taken for a sample unasked
# Values a row, in a column that divides a table. Age by sex has a half, or a little more.
_MOST_DISTINCT = 2 / 3
_FEWEST_IDS = 30  # values, from which a column outside the formula may number a survey's households
_TIES_EXPECTED = 10  # among a sample's rows, at which none at all would be a chance of 1 in 20,000


def has_one_row_a_cell(table: pd.DataFrame, covariates: Sequence[Hashable], weights: pd.Series) -> bool:
    """`covariates` are the formula's columns. It is an error if the table could be either."""
    if len(table) == 1 or (len(covariates) == 1 and _lists_its_values(table[covariates[0]])):
        return True
    dimensions = _dimensions(table, covariates, weights.name)
    # Households by their members are crossed as neatly as counties by sex.
    may_be_ids = any(len(rows) >= _FEWEST_IDS for name, rows in dimensions.items() if name not in covariates)
    if dimensions and not may_be_ids:
        return True
    # Cells need not be a neat crossing: a column may follow from another, or hold the cells' means.
    rows_differ = bool(dimensions) or not table.duplicated(covariates).any()
    counts = (weights.dropna() % 1 == 0).all()
    shares = np.isclose(weights.sum(), [1, 100], rtol=0.005).any()
    could_be_cells = rows_differ and (counts or shares) and weights.nunique() > 1
    if could_be_cells or len(table) < _FEWEST_SAMPLED:
        raise DataError(
            f"The target population has {len(table):,} weighted rows. If they are all of its cells, as in a census, "
            'pass population_rows="cells". If they are a sample, whose error counts, pass population_rows="sample".'
        )
    return False


def _dimensions(
    table: pd.DataFrame, covariates: Sequence[Hashable], weights: Hashable
) -> dict[Hashable, Vector]:
    """The columns that it has one row for each combination of, if any do that, with the rows of each value.

    They are the `covariates`, and perhaps others too.
    """
    others = [
        name for name in table.columns.drop_duplicates(keep=False) if name not in (*covariates, weights)
    ]
    cells = np.zeros(len(table), int)
    dimensions = {}
    for name in (*covariates, *others):
        codes = _codes(table[name])
        if codes.max() >= _MOST_DISTINCT * len(table):  # a measurement or an ID, and no way to divide a table
            if name in covariates:
                break
            continue
        finer = pd.factorize(cells * (codes.max() + 1) + codes)[0]
        if finer.max() > cells.max():  # and so not a second spelling of an earlier column
            cells = finer
            dimensions[name] = np.bincount(codes)
        if cells.max() + 1 == len(table):
            return dimensions if _is_no_accident(list(dimensions.values()), len(table)) else {}
    return {}


def _lists_its_values(values: pd.Series) -> bool:
    """Each level once, or numbers at even steps, such as single years of age."""
    if not values.is_unique:
        return False
    if not pd.api.types.is_numeric_dtype(values):
        return True
    steps = np.diff(np.sort(values.to_numpy(float)))
    return bool(np.allclose(steps, steps[0]))


def _is_no_accident(dimensions: list[Vector], rows: int) -> bool:
    """That no two rows are alike. `dimensions` has the counts of the rows by each column's values."""
    fills_the_table = 2 * rows >= math.prod(map(len, dimensions))
    chances_of_a_tie = [counts @ (counts - 1) / (rows * (rows - 1)) for counts in dimensions]
    ties_expected = math.comb(rows, 2) * math.prod(chances_of_a_tie)
    return fills_the_table or ties_expected >= _TIES_EXPECTED


def _codes(values: pd.Series) -> Vector:
    return pd.factorize(values.astype(str) if values.dtype == object else values, use_na_sentinel=False)[0]
