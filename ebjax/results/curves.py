"""Survival and dose-response curves, with pointwise intervals."""

import math
from typing import Any

import numpy as np
import pandas as pd

from ebjax.frames.arms import Arms
from ebjax.report import effect_plots
from ebjax.report.axes import Axes
from ebjax.results.effect import Effect
from ebjax.results.question import ask
from ebjax.results.weighting import Weighting
from ebjax.runtime.machine import Vector
from ebjax.statistics import dose_response, survival
from ebjax.statistics.statistic import parts_of

_ENTRIES_AT_ONCE = 2**22  # rows times figures, each of which takes about 80 bytes


def _grid(weighting: Weighting, arms: int, first: float, last: float) -> list[Vector]:
    """The points of a band, in batches of one size. Each point takes a pass over the rows for each arm."""
    affordable = max(_ENTRIES_AT_ONCE // (len(weighting.shares) * arms), 1)
    points = int(np.clip(4 * affordable, 8, 48))
    batches = math.ceil(points / affordable)
    return np.split(np.linspace(first, last, batches * math.ceil(points / batches)), batches)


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
    batches = _grid(weighting, len(names), 0, end)
    domains = arms._replace(compared=False)
    tables = [
        Effect._of(ask(weighting, survival(time, event, at), groups=domains, **options)).table()
        for at in batches
    ]
    size = len(batches[0])
    bands = {
        name: pd.concat([table.iloc[arm * size : (arm + 1) * size] for table in tables]).set_axis(
            np.hstack(batches)
        )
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
    batches = _grid(weighting, 1, percentiles[0], percentiles[-1])
    questions = [ask(weighting, dose_response(outcome, at), **options) for at in batches]
    table = pd.concat([Effect._of(question).table() for question in questions])
    logistic = bool(questions[0].measure.shares)
    labels = prepared.arms.name, f"mean of {outcome if isinstance(outcome, str) else 'the outcome'}"
    return effect_plots.dose_response(table, percentiles, labels, prepared.dose_moments, logistic, ax)
