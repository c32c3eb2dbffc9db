"""A sensitivity analysis in plain words."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from ebjax.api.answer import effect_title
from ebjax.api.question import Question
from ebjax.errors import DataError
from ebjax.frames.columns import count
from ebjax.report.summary import Summary, number

_MOST_SHOWN = 12


def describe(analysis: Any, question: Question, sharp: bool, bootstrapped: bool) -> Summary:
    effect = analysis.effect
    sections: dict[str, Callable[[], Iterator[Any]]] = {
        "Hidden confounding: bounds": lambda: _bounds(analysis, sharp, bootstrapped),
        "Hidden confounding: an omitted variable": lambda: _omitted(analysis),
        "Influential rows": lambda: _rows(analysis, question.level),
        "Targets": lambda: _targets(analysis),
    }
    headline = (
        f"The estimate is {number(effect.estimate)}, with interval {' to '.join(map(number, effect.ci))}."
    )
    if question.estimator.scale != "difference":
        headline += (
            f" Its E-value is {analysis.e_value:.2f} ({analysis.e_value_ci:.2f} for the interval): the risk ratio "
            "that a confounder would need with both treatment and outcome to explain it away."
        )
    contrast = f" ({question.contrasts[0]})" if len(question.arms.levels) > 2 else ""
    parts = [Summary(title, _as_far_as_it_applies(section())) for title, section in sections.items()]
    return Summary(f"Sensitivity: {effect_title(question)}{contrast}", [headline, *parts])


def _as_far_as_it_applies(parts: Iterator[Any]) -> list[Any]:
    shown: list[Any] = []
    try:
        shown.extend(parts)
    except DataError as reason:
        shown.append(f"Not available. {reason}")
    return shown


def _bounds(analysis: Any, sharp: bool, bootstrapped: bool) -> Iterator[Any]:
    strength = analysis.breakdown()
    if np.isinf(strength):
        words = "No confounding of any plausible strength brings the bounds to no effect."
    else:
        words = f"Confounding that moves the odds of treatment by a factor of {strength:.2f} could erase the effect."
    if sharp:
        words += f" By the sharp bounds it takes {analysis.breakdown(sharp=True):.2f}."
    if bootstrapped:
        words += f" The interval includes no effect from {analysis.breakdown(interval=True):.2f}."
    yield words
    yield analysis.grid().rename(lambda value: f"strength {value:g}")


def _omitted(analysis: Any) -> Iterator[Any]:
    yield (
        f"A confounder would have to explain {analysis.robustness_value:.1%} of the remaining variance of both "
        "treatment and outcome to erase the effect (the robustness value)."
    )
    table = analysis.benchmarks.assign(estimate_without=analysis.without)
    yield (
        "For each covariate: the partial R² of a confounder as strong as it, the difference that such a "
        "confounder could leave, and the estimate when the covariate itself is left out."
    )
    yield table.loc[(table.treatment_r2 * table.outcome_r2).sort_values(ascending=False).index[:_MOST_SHOWN]]


def _rows(analysis: Any, level: float) -> Iterator[Any]:
    significant = analysis.effect.p_value < 1 - level
    changes = {"sign": "flip the sign", "significance": f"make it {'in' * significant}significant"}
    for conclusion, found in analysis.removal.iterrows():
        if np.isnan(found.rows):
            yield f"No removal of rows was found to {changes[conclusion]}."
        else:
            yield (
                f"Removing {count(int(found.rows), 'row')} ({found.share:.1%}) would {changes[conclusion]}: "
                f"a refit without them gives {number(found.estimate)} (se {number(found.se)})."
            )


def _targets(analysis: Any) -> Iterator[Any]:
    table = pd.concat([analysis.targets, analysis.targets_per_sd], axis=1).dropna()
    yield "The change in the estimate as each target rises, largest first."
    yield table.iloc[np.argsort(-table.per_sd.abs().to_numpy(), kind="stable")[:_MOST_SHOWN]]
