"""Draw a combination of options from a case's number."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import numpy as np

from bench.options_oracle.options import Case, Fitting, Question
from bench.options_oracle.refusals import fitting_refusals, question_refusals

QUESTIONS_A_FIT = 5  # consecutive cases share their weights, which are the dearest part to compile

# Each option's values, and how often each is drawn relative to the others.
FITTING = {
    "entry": {
        "balance": 44,
        "calibrate": 20,
        "calibrate to a table": 8,
        "propensity": 13,
        "match": 4,
        "estimators.entropy": 5,
        "estimators.propensity": 3,
        "estimators.matching": 1.5,
        "estimators.regression": 1.5,
    },
    "estimand": {"ATT": 3, "ATUT": 2, "ATE": 3, "ATO": 2, "dose": 2.5},
    "arms": {2: 2, 3: 1},
    "dose_moments": {1: 1, 2: 1},
    "by": {False: 1, True: 1},
    "observed": {False: 2, True: 1},
    "sampling_weights": {False: 1, True: 1},
    "base_weights": {False: 2, True: 1},
    "tolerance": {"none": 4, "all": 1, "by covariate": 1},
    "max_weight": {False: 3, True: 1},
    "min_weight": {False: 4, True: 1},
    "ratio_bounds": {False: 4, True: 1},
    "total": {"none": 1, "number": 1, "by level": 2},
    "population_weights": {False: 1, True: 1},
    "model": {"logit": 1, "probit": 1},
    "normalise": {True: 2, False: 1},
}
QUESTION = {
    "statistic": {
        "mean": 2,
        "list": 1,
        "binary": 1.5,
        "shares": 1,
        "survival": 1,
        "rmst": 1,
        "hazard ratio": 1.5,
        "gaussian": 1.2,
        "binomial": 1.2,
        "poisson": 1.2,
        "dose response": 2,
        "binary dose response": 2,
        "own by arm": 1,
        "own": 1.5,
    },
    "scale": {"default": 2, "ratio": 1, "odds_ratio": 1},
    "adjust": {"none": 3, "terms": 2, "others": 1, "some of each": 1},
    "design": {"rows": 2, "clusters": 1, "strata": 1, "both": 1},
    "comparison": {"mean": 1, "mean by": 2, "arms": 2, "three arms": 1, "anchored": 2, "unanchored": 2},
    "view": {"effect": 4, "means": 3, "estimator": 1.5, "sensitivity": 3, "simulate": 1},
    "awkward": {False: 2, True: 1},
}

_LIMITS = ["tolerance", "max_weight", "min_weight", "ratio_bounds"]
_CALIBRATION = ["by", "sampling_weights", "base_weights", "total", *_LIMITS]
_TAKES = {
    "balance": [
        "estimand",
        "arms",
        "dose_moments",
        "by",
        "observed",
        "sampling_weights",
        "base_weights",
        *_LIMITS,
    ],
    "calibrate": _CALIBRATION,
    "calibrate to a table": [*_CALIBRATION, "population_weights"],
    "propensity": ["estimand", "arms", "model", "normalise", "sampling_weights"],
    "match": ["estimand", "arms", "model"],
    "estimators.entropy": ["estimand", "tolerance", "max_weight"],
    "estimators.propensity": ["estimand", "model", "normalise"],
    "estimators.matching": ["estimand", "model"],
    "estimators.regression": [],
}


def draw_case(number: int) -> Case:
    """Most combinations are refused, so nearly all cases are drawn from among the rest."""
    fitting = _fitting(number // QUESTIONS_A_FIT)
    rng = np.random.default_rng([1, number])
    reasons = 1 if rng.random() < 0.08 else 0  # never several, since one refusal would hide another
    question = _draw_until(
        lambda: _any_question(rng, fitting),
        lambda drawn: len(question_refusals(fitting, drawn)) == reasons,
    )
    return Case(number, fitting, question)


def values_in(case: Case) -> set[tuple[str, Any]]:
    """The options and values that a case exercises."""
    fitting = asdict(case.fitting)
    taken = {(option, fitting[option]) for option in ["entry", *_TAKES[case.fitting.entry]]}
    question = asdict(case.question)
    if not case.fitting.calibrates:
        del question["comparison"]
    return taken | set(question.items())


@cache
def _fitting(seed: int) -> Fitting:
    rng = np.random.default_rng([0, seed])
    entry = _pick(rng, FITTING["entry"])
    most_reasons = 1 if rng.random() < 0.06 else 0
    return _draw_until(
        lambda: _any_fitting(rng, seed, entry),
        lambda drawn: len(fitting_refusals(drawn)) <= most_reasons,
    )


def _any_fitting(rng: np.random.Generator, seed: int, entry: str) -> Fitting:
    chosen = {option: _pick(rng, FITTING[option]) for option in _TAKES[entry]}
    fitting = Fitting(seed, entry, **chosen)
    if fitting.has_dose:
        return replace(fitting, arms=2)
    if fitting.total == "by level" and not fitting.by:
        fitting = replace(fitting, total="number")
    if fitting.on_sample and fitting.tolerance == "by covariate":  # a Sample's columns have no names
        fitting = replace(fitting, tolerance="all")
    if entry == "estimators.regression":
        fitting = replace(fitting, estimand="ATE")
    return replace(fitting, dose_moments=1)


def _any_question(rng: np.random.Generator, fitting: Fitting) -> Question:
    """One that can be written with this entry point, whether or not it has an answer."""
    choices = {option: dict(values) for option, values in QUESTION.items()}
    if not fitting.by:
        del choices["awkward"]
    if fitting.calibrates:
        choices["view"] = _only(choices["view"], "effect", "means")
    else:
        del choices["comparison"]
        del choices["statistic"]["shares"]
    if fitting.on_sample:
        choices["view"] = {"effect": 2, "simulate": 1}
        choices["design"] = _only(choices["design"], "rows", "clusters")
    else:
        choices["view"].pop("simulate", None)

    question = Question(**{option: _pick(rng, values) for option, values in choices.items()})
    if question.comparison in ("mean", "mean by"):
        return replace(question, scale="default", adjust="none")
    return question


def _only(values: dict[Any, float], *kept: Any) -> dict[Any, float]:
    return {value: values[value] for value in kept}


def _pick(rng: np.random.Generator, values: dict[Any, float]) -> Any:
    ends = np.cumsum(list(values.values()))
    return list(values)[np.searchsorted(ends, rng.random() * ends[-1])]


def _draw_until(draw: Callable[[], Any], wanted: Callable[[Any], bool]) -> Any:
    while not wanted(drawn := draw()):
        pass
    return drawn
