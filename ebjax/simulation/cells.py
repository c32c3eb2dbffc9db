"""The cells of a grid: their values, their random keys and their true effects."""

import hashlib
import itertools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ebjax.errors import DataError, listing
from ebjax.runtime.introspection import parameters_of
from ebjax.runtime.machine import Vector
from ebjax.simulation.study import RESERVED

Cell = dict[str, Any]


def read_grid(grid: Any) -> list[Cell]:
    """From a dict of lists, to be crossed, or a list of cells."""
    if isinstance(grid, Mapping):
        axes = [[values] if np.isscalar(values) or values is None else values for values in grid.values()]
        grid = [dict(zip(grid, values, strict=True)) for values in itertools.product(*axes)]
    if grid is not None and not all(isinstance(cell, Mapping) for cell in grid):
        raise DataError('grid must be a dict of lists, such as {"n": [300, 1500]}, or a list of dicts.')
    cells = [
        {name: _plain(name, value) for name, value in cell.items()}
        for cell in ([{}] if grid is None else grid)
    ]
    if not cells or any(cell.keys() != cells[0].keys() for cell in cells):
        raise DataError("The grid needs at least one cell, and the same names in every cell.")
    if taken := cells[0].keys() & RESERVED:
        raise DataError(f"The grid cannot use the name {listing(taken)}, which is a column of the results.")
    if len(set(map(spelt, cells))) < len(cells):
        raise DataError("The grid has the same cell twice.")
    return cells


def _plain(name: str, value: Any) -> Any:
    value = value.item() if hasattr(value, "item") and np.ndim(value) == 0 else value
    if not isinstance(value, int | float | str | None):
        raise DataError(f"Grid values must be numbers or strings, but {name!r} has {value!r}.")
    return value


def spelt(cell: Cell) -> str:
    same = {name: int(v) if isinstance(v, float) and v.is_integer() else v for name, v in cell.items()}
    return json.dumps(same, sort_keys=True)


def key_data(seed: int, cell: Cell) -> Vector:
    """From the seed and the cell's values, not its place, so that extending a grid keeps earlier results."""
    return np.frombuffer(hashlib.sha256(f"{seed} {spelt(cell)}".encode()).digest()[:8], "<u4").astype(
        np.uint32
    )


def true_effect(truth: Any, estimator: str, outcome: str) -> Any:
    """From a number, or a dict by outcome, by estimator, or by estimator and then outcome."""
    given = truth
    if isinstance(truth, Mapping) and outcome not in truth:
        truth = truth.get(estimator)
    if isinstance(truth, Mapping):
        truth = truth.get(outcome)
    if truth is None or isinstance(truth, str) or callable(truth) or np.ndim(truth) != 0:
        raise DataError(f"truth must give a number for {outcome!r} by {estimator!r}, not {given!r}.")
    return truth


def true_effects(
    truth: Any, cell: Cell, outcomes: list[tuple[str, str]], in_sample: bool
) -> list[float | None]:
    """A function takes the cell's values and `estimator` by name, or else the cell as one dict."""
    if in_sample == (truth is not None):
        raise DataError("Give the truth once: to simulate, or with each sample as Sample(..., truth=).")
    if in_sample:
        return [None] * len(outcomes)

    def by(estimator: str) -> Any:
        if not callable(truth):
            return truth
        parameters = parameters_of(truth)
        values = cell | {p.name: estimator for p in parameters if p.name == "estimator"}
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            return truth(**values)
        if all(p.name in values or p.default is not p.empty for p in parameters):
            return truth(**{p.name: values[p.name] for p in parameters if p.name in values})
        return truth(cell) if len(parameters) == 1 else truth

    found = {estimator: by(estimator) for estimator in dict(outcomes)}
    return [float(true_effect(found[estimator], estimator, outcome)) for estimator, outcome in outcomes]
