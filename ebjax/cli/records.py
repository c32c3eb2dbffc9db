"""Results as the values that `--json` prints."""

import math
from contextlib import suppress
from typing import Any, cast

import numpy as np
import pandas as pd

from ebjax import Bootstrap, DataError, Effect, Sensitivity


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
