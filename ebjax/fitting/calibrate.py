"""Weighting one sample to published figures: survey raking, and matching-adjusted indirect comparison."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ebjax.errors import DataError
from ebjax.fitting.balance import Tolerance, solve_constrained
from ebjax.frames.targets import prepare_calibration
from ebjax.results.calibration import Calibration
from ebjax.weights.entropy import Calibrate


def calibrate(
    data: Any,
    targets: Mapping[str, Any],
    *,
    total: float | None = None,
    sampling_weights: Any = None,
    base_weights: Any = None,
    tolerance: Tolerance = 0.0,
    max_weight: float | None = None,
    missing: str = "raise",
    outliers: str = "raise",
    solver: str = "newton",
) -> Calibration:
    """Weight a sample, as evenly as possible, to published means, SDs, quantiles and margins.

    Args:
        targets: By column: a mean; a dict of "mean", "sd", "median" and "quantiles" ({0.25: 40}); or a
            dict from levels to their shares or counts. Shares may leave levels out.
        total: What the weights sum to. By default they average 1.

    The other options are those of `balance`.
    """
    if total is not None and not (isinstance(total, int | float | np.number) and 0 < total < np.inf):
        raise DataError(f"total must be a positive number, not {total!r}.")
    prepared, figures = prepare_calibration(
        data,
        targets,
        missing,
        outliers=outliers,
        sampling_weights=sampling_weights,
        base_weights=base_weights,
    )
    values, sides = np.array([(figure.value, figure.side) for figure in figures]).T
    # A share of at least p is one within 1 of p + 1, so a one-sided target is a tolerance.
    weighting, notes = solve_constrained(
        prepared,
        Calibrate(None, solver),
        tolerance,
        max_weight,
        solver,
        values + sides,
        np.abs(sides),
        total or len(prepared.rows),
    )
    return Calibration(weighting, "Calibration", notes, values)
