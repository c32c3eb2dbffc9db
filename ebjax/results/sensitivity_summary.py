"""A sensitivity analysis in plain words."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError
from ebjax.frames.columns import count
from ebjax.report.summary import Summary, number, probability

if TYPE_CHECKING:
    from ebjax.results.sensitivity import Sensitivity

_MOST_SHOWN = 12


def describe(analysis: Sensitivity, removal: bool, targets: bool) -> Summary:
    effect, question, sharp, bootstrapped = (
        analysis.effect,
        analysis._question,
        analysis._sharp,
        analysis._plan is not None,
    )
    sections: dict[str, Callable[[], Iterator[Any]]] = {
        "Hidden confounding: bounds": lambda: _bounds(analysis, sharp, bootstrapped),
        "Hidden confounding: an omitted variable": lambda: _omitted(analysis, question.measure.scale),
    }
    sections |= {"Influential rows": lambda: _rows(analysis, question.level)} if removal else {}
    sections |= {"Targets": lambda: _targets(analysis)} if targets else {}
    headline = (
        f"The estimate is {number(effect.estimate)}, with interval {' to '.join(map(number, effect.ci))}."
    )
    if question.measure.scale != "difference":
        headline += (
            f" Its E-value is {analysis.e_value:.2f} ({analysis.e_value_ci:.2f} for the interval): the risk ratio "
            "that a confounder would need with both treatment and outcome to explain it away."
        )
    contrast = (
        f" ({question.contrasts[0]})" if len(question.arms.levels) > 2 and question.statistic.by_arm else ""
    )
    parts = [Summary(title, _as_far_as_it_applies(section())) for title, section in sections.items()]
    return Summary(f"Sensitivity: {question.title}{contrast}", [headline, *parts])


def _as_far_as_it_applies(parts: Iterator[Any]) -> list[Any]:
    shown: list[Any] = []
    try:
        shown.extend(parts)
    except DataError as reason:
        shown.append(f"Not available. {reason}")
    return shown


def _bounds(analysis: Sensitivity, sharp: bool, bootstrapped: bool) -> Iterator[Any]:
    strength = analysis.breakdown()
    if np.isinf(strength):
        words = "No confounding of any plausible strength brings the bounds to no effect."
    else:
        words = f"Confounding that moves the odds of treatment by a factor of {strength:.2f} could erase the effect."
    if not analysis._model(False).exact:
        words += " Each bound is the most extreme figure from a search with many starts, and not a proof."
    if sharp:
        words += f" By the sharp bounds it takes {analysis.breakdown(sharp=True):.2f}."
    if bootstrapped:
        words += f" The interval includes no effect from {analysis.breakdown(interval=True):.2f}."
    yield words
    yield analysis.grid().rename(lambda value: f"strength {value:g}")


def _omitted(analysis: Sensitivity, scale: str) -> Iterator[Any]:
    yield (
        f"A confounder would have to explain {analysis.robustness_value:.1%} of the remaining variance of both "
        "treatment and outcome to erase the effect (the robustness value)"
        + (
            f", and {share:.1%} to make it insignificant."
            if (share := analysis.robustness_value_ci) > 0
            else "."
        )
    )
    table = analysis.benchmarks.assign(estimate_without=analysis.without)
    yield (
        "For each covariate: the partial R² of a confounder as strong as it, the estimate that such a "
        "confounder could leave, and the estimate when the covariate itself is left out. "
        f"Both are {scale.replace('_', ' ')}s."
    )
    yield table.loc[(table.treatment_r2 * table.outcome_r2).sort_values(ascending=False).index[:_MOST_SHOWN]]


def _rows(analysis: Sensitivity, level: float) -> Iterator[Any]:
    significant = analysis.effect.p_value < 1 - level
    changes = {"sign": "flip the sign", "significance": f"make it {'in' * significant}significant"}
    for conclusion, found in analysis.removal.iterrows():
        if np.isnan(found.rows):
            yield f"No removal of rows was found to {changes[conclusion]}."
        else:
            yield (
                f"Removing {count(int(found.rows), 'row')} ({found.share:.1%}) would {changes[conclusion]}: "
                f"a refit without them gives {number(found.estimate)} "
                f"(se {number(found.se)}, p-value {probability(found.p_value)})."
            )


def _targets(analysis: Sensitivity) -> Iterator[Any]:
    table = pd.concat([analysis.targets, analysis.targets_per_sd], axis=1).dropna()
    logged = "log of the " * (analysis._question.measure.scale != "difference")
    yield f"The change in the {logged}estimate as each target rises, largest first."
    yield table.iloc[np.argsort(-table.per_sd.abs().to_numpy(), kind="stable")[:_MOST_SHOWN]]
