"""Results as the values that `--json` prints."""

import math
from contextlib import suppress
from datetime import date
from typing import Any, cast

import numpy as np
import pandas as pd

from ebjax import Bootstrap, DataError, Effect, Sensitivity
from ebjax.cli.answered import ANSWERED, NO_ANSWER


def plain(value: Any) -> Any:
    """Only what strict JSON can hold: tables become objects by row, and NaN becomes null."""
    if isinstance(value, pd.DataFrame):
        return plain(value.to_dict("index"))
    if isinstance(value, pd.Series | dict):
        return {
            ", ".join(map(str, k)) if isinstance(k, tuple) else str(k): plain(v) for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, float | np.floating):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, date):  # a level
        return str(value)
    return value.item() if isinstance(value, np.generic) else value


def of_effect(effect: Effect) -> dict[str, Any]:
    return _estimate(effect) | _whichever_apply(effect, "p_value", "means", "subgroups")


def of_bootstrap(bootstrap: Bootstrap) -> dict[str, Any]:
    return _estimate(bootstrap) | {
        "replicates": len(bootstrap.estimates),
        "failed": bootstrap.failed,
        "device": bootstrap.device,
    }


def of_sensitivity(analysis: Sensitivity) -> dict[str, Any]:
    names = "breakdown", "grid", "robustness_value", "benchmarks", "e_value", "without", "removal", "targets"
    return _whichever_apply(analysis, *names)


def among_answered(record: dict[str, Any], by_level: bool) -> dict[str, Any]:
    """Without the rows that have no outcome. Unless it is `by_level`, a mean is then one number, as usual."""
    found = record | {"means": record["means"].drop(NO_ANSWER)}
    if by_level:
        return found

    def unwrapped(part: dict[str, Any]) -> dict[str, Any]:
        figures = {name: part[name][ANSWERED] for name in ("estimate", "se", "p_value") if name in part}
        intervals = part["ci"]
        if ANSWERED in intervals:
            return part | figures | {"ci": intervals[ANSWERED]}
        return part | figures | {"ci": {outcome: limits for (_, outcome), limits in intervals.items()}}

    if "bootstrap" in found:
        found["bootstrap"] = unwrapped(found["bootstrap"])
    return unwrapped(found)


def _estimate(result: Effect | Bootstrap) -> dict[str, Any]:
    low, high = cast("tuple[Any, Any]", result.ci)
    interval = (
        {label: [low[label], high[label]] for label in low.index}
        if isinstance(low, pd.Series)
        else [low, high]
    )
    return {"estimate": result.estimate, "se": result.se, "ci": interval}


def _whichever_apply(result: Any, *names: str) -> dict[str, Any]:
    found = {}
    for name in names:
        with suppress(DataError):
            value = getattr(result, name)
            found[name] = value() if callable(value) else value
    return found
