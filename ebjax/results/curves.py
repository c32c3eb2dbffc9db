"""Survival and dose-response curves, with pointwise intervals."""

from typing import Any

import numpy as np
import pandas as pd

from ebjax.frames.arms import Arms
from ebjax.report import effect_plots
from ebjax.report.axes import Axes
from ebjax.results.effect import Effect
from ebjax.results.question import ask
from ebjax.results.weighting import Weighting
from ebjax.statistics import dose_response, survival
from ebjax.statistics.statistic import parts_of


def _points(weighting: Weighting, arms: int) -> int:
    """Each point of a band holds a few vectors with an entry a row."""
    return int(np.clip(2**24 // (len(weighting.shares) * arms), 8, 48))


def plot_survival(
    weighting: Weighting, arms: Arms, time: Any, event: Any, ax: Axes | None, **options: Any
) -> Axes:
    first = ask(weighting, survival(time, event, 0), groups=arms)
    (times, events), codes = map(np.asarray, first.reading.columns), first.sampling.arms.codes
    names = [f"{arms.name} = {level}" for level in arms.levels] if len(arms.levels) > 1 else ["all"]
    followed = {name: times[(codes == arm) & (weighting.shares > 0)] for arm, name in enumerate(names)}
    end = min(own.max() for own in followed.values())
    steps = np.union1d(times[(events > 0) & (times < end)], [0, end])
    steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), 2000)).astype(int)]
    curves = parts_of(ask(weighting, survival(time, event, steps), groups=arms).measure, weighting.weights)
    grid = np.linspace(0, end, _points(weighting, len(names)))
    table = Effect._of(
        ask(weighting, survival(time, event, grid), groups=arms._replace(compared=False), **options)
    ).table()
    bands = {
        name: table.iloc[arm * len(grid) : (arm + 1) * len(grid)].set_axis(grid)
        for arm, name in enumerate(names)
    }
    return effect_plots.survival(
        pd.DataFrame(curves.T, steps, names), bands, followed, time if isinstance(time, str) else "time", ax
    )


def plot_dose_response(weighting: Weighting, outcome: Any, ax: Axes | None, **options: Any) -> Axes:
    """From the dose's first percentile to its last."""
    prepared = weighting.prepared
    doses = (
        np.asarray(prepared.variables[prepared.arms.name])[weighting.by_row > 0]
        if prepared.dose_moments
        else np.arange(2)
    )
    percentiles = np.quantile(doses, np.arange(1, 100) / 100)
    grid = np.linspace(percentiles[0], percentiles[-1], _points(weighting, 1))
    table = Effect._of(ask(weighting, dose_response(outcome, grid), **options)).table()
    labels = prepared.arms.name, f"mean of {outcome if isinstance(outcome, str) else 'the outcome'}"
    return effect_plots.dose_response(table, percentiles, labels, prepared.dose_moments, ax)
