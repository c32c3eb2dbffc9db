"""Weighting one sample to published figures: survey raking, and matching-adjusted indirect comparison."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ebjax.errors import DataError
from ebjax.fitting.balance import Limits, Tolerance, solve_constrained
from ebjax.frames.columns import count
from ebjax.frames.population import prepare_transport
from ebjax.frames.real_values import Outliers
from ebjax.frames.targets import population_sizes, prepare_calibration
from ebjax.results.calibration import Calibration
from ebjax.weights.entropy import Calibrate
from ebjax.weights.weigher import Weigher, Within


def calibrate(
    data: Any,
    targets: Any,
    *,
    total: float | Mapping[Any, float] | None = None,
    sampling_weights: Any = None,
    base_weights: Any = None,
    tolerance: Tolerance = 0.0,
    max_weight: float | None = None,
    missing: str = "raise",
    outliers: Outliers = "raise",
    solver: str = "newton",
    by: Any = None,
    formula: str | None = None,
    population_weights: Any = None,
    min_weight: float | None = None,
    ratio_bounds: tuple[float, float] | None = None,
    population_rows: str | None = None,
) -> Calibration:
    """Weight a sample, as evenly as possible, to published figures or to another table.

    Args:
        targets: By column: a mean; a dict of "mean" or "total", "sd", "median" and "quantiles" ({0.25: 40});
            or a dict from levels to their shares or counts. Shares may leave levels out. A tuple of columns
            takes a crossed margin. Or else, with `formula`, a table of the target population's rows.
        total: What the weights sum to. By default they average 1. With `by`, it may be a dict by level.
        by: Calibrate within each level: all to `targets`, or each to its own entry of them.
        formula: The terms on which to match a table, as in "~ age + C(sex)".
        population_weights: That table's sampling weights, or its cells' counts or shares.
        population_rows: "sample" if its rows were sampled, so that their error counts; "cells" if they are all of
            the population, as in a census table. By default a weighted table with one row a cell is the second.

    The other options are those of `balance`.
    """
    options = {
        "outliers": outliers,
        "sampling_weights": sampling_weights,
        "base_weights": base_weights,
        "by": by,
    }
    if formula is None:
        if population_weights is not None or population_rows is not None:
            raise DataError(
                "population_weights and population_rows are for a table as the target: add formula=."
            )
        prepared, size = prepare_calibration(data, targets, total, missing, **options)
    else:
        prepared = prepare_transport(
            data, targets, formula, population_weights, population_rows, missing, **options
        )
        size = (
            len(prepared.rows) if (sizes := population_sizes(total, None, [None])) is None else sizes.item()
        )
    figures = prepared.targets
    assert figures is not None
    sides = np.array([term.side for term in prepared.terms])
    weigher: Weigher = Calibrate(None, solver, prepared.sizes is not None)
    # A share of at least p is one within 1 of p + 1, so a one-sided target is a tolerance.
    weighting, notes = solve_constrained(
        replace(prepared, targets=figures + sides),
        weigher if by is None else Within(None, weigher),
        tolerance,
        Limits(max_weight, min_weight, ratio_bounds),
        solver,
        np.abs(sides),
        size,
    )
    if prepared.groups is not None:
        pooled = (
            "their sizes in the population" if prepared.sizes is not None else "their shares of the sample"
        )
        notes += (
            f"Calibrated within each of {count(len(prepared.groups.levels), 'subgroup')}, pooled by {pooled}.",
        )
    if prepared.target_rows is not None:
        notes += (
            "The targets are another table's means, and standard errors count their sampling error. If that table "
            'is the whole population, pass population_rows="cells".',
        )
    elif formula is not None:
        notes += (
            "The targets are the means of a table of the population's cells, which standard errors take as known. "
            'If its rows are a sample, pass population_rows="sample".',
        )
    return Calibration(weighting, "Calibration", notes, figures)
