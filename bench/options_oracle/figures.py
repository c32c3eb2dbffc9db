"""The oracle's figures: a question's statistic in each arm, and the contrasts of the arms on its scale."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from bench.options_oracle import statistics
from bench.options_oracle import table as given
from bench.options_oracle.options import Fitting, Question
from bench.options_oracle.refusals import NoAnswer
from bench.options_oracle.weights import Problem, Weights, covariates, levels_of, normalised

DIETS = ["fish", "meat", "plants"]


class Figures(NamedTuple):
    values: np.ndarray  # (B, contrasts * m), on the log scale for a ratio
    by_arm: np.ndarray | None = None  # (B, arms * m)


def is_logged(question: Question) -> bool:
    return question.scale != "default" or question.statistic == "hazard ratio"


def link(values: np.ndarray, question: Question) -> np.ndarray:
    if question.scale == "default":
        return values
    highest = 1 - 1e-12 if question.scale == "odds_ratio" else np.inf
    if not ((values > 1e-12) & (values < highest)).all():
        raise NoAnswer("a ratio has no events in an arm")
    return np.log(values) if question.scale == "ratio" else logit(values)


def arm_levels(fitting: Fitting, question: Question) -> list:
    """Those of the whole sample, which a subgroup may lack."""
    levels = {"arm": ["a", "b", "c"], "band": ["rural", "suburb", "town"], "dose": ["all"], None: ["all"]}
    return levels.get(given.treatment_column(fitting, question), [0, 1])


def contrasts(fitting: Fitting, question: Question) -> dict[str, np.ndarray]:
    """The coefficients on the arms, by label."""
    levels = arm_levels(fitting, question)
    alone = dict(zip(levels, np.eye(len(levels)), strict=True))
    if len(levels) == 1 or question.comparison == "mean by":
        return alone
    pairs = [(later, earlier) for earlier, later in itertools.combinations(levels, 2)]
    if fitting.arms == 3 and fitting.estimand == "ATT":
        pairs = [(given.FOCAL_OF_THREE, other) for other in levels if other != given.FOCAL_OF_THREE]
    return {f"{first} - {second}": alone[first] - alone[second] for first, second in pairs}


def labels(fitting: Fitting, question: Question) -> list[tuple[str, ...]]:
    """Of each figure: its contrast and its outcome, each only if there are several."""
    names = {
        "list": given.outcome_columns(question),
        "shares": [f"diet[{diet}]" for diet in DIETS],
        "survival": [f"survival at {time}" for time in given.SURVIVAL_TIMES],
        "dose response": given.DOSES,
        "binary dose response": given.DOSES,
        "own": ["moment", "total"],
    }
    if question.statistic in ("gaussian", "binomial", "poisson"):
        treatment, other = given.regressors(fitting, question)
        of_treatment = ["arm[b]", "arm[c]"] if treatment == "arm" else [treatment]
        names[question.statistic] = ["Intercept", *of_treatment, other]
    axes = [names.get(question.statistic, [])]
    if question.by_arm or question.statistic == "hazard ratio":
        axes.insert(0, list(contrasts(fitting, question)))
    return list(itertools.product(*(axis for axis in axes if len(axis) > 1)))


def figures(problem: Problem, question: Question, weights: Weights, size: float) -> Figures:
    """`size` is what the final weights sum to, which counts as a constant."""
    fitting = problem.fitting
    arms = arm_rows(problem, question)
    if not all(rows.any() for rows in arms):
        raise NoAnswer("an arm is empty")
    signs = np.array(list(contrasts(fitting, question).values()))
    outcomes = _outcomes(problem, question)

    if question.statistic == "hazard ratio":
        return Figures(statistics.log_hazards(weights.shares, *outcomes.T, arms) @ signs.T)
    if fitting.has_dose or not question.by_arm:
        return Figures(_of_all_rows(problem, question, size * weights.shares, outcomes, arms))

    by_arm = np.stack([_of_arm(problem, question, weights, outcomes, rows) for rows in arms], axis=1)
    values = signs @ link(by_arm, question)
    return Figures(values.reshape(len(values), -1), by_arm.reshape(len(values), -1))


def arm_rows(problem: Problem, question: Question) -> list[np.ndarray]:
    levels = arm_levels(problem.fitting, question)
    if len(levels) == 1:
        return [np.ones(len(problem.table), bool)]
    column = problem.table[given.treatment_column(problem.fitting, question)].to_numpy()
    return [column == level for level in levels]


def _outcomes(problem: Problem, question: Question) -> np.ndarray:
    if question.statistic == "shares":
        return 1.0 * np.column_stack([levels_of(problem.table.diet)[diet] for diet in DIETS])
    # An outcome is missing only where the weight is 0.
    return problem.table[given.outcome_columns(question)].fillna(0.0).to_numpy()


def _of_arm(
    problem: Problem, question: Question, weights: Weights, outcomes: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    shares = weights.shares * rows
    if question.statistic == "survival":
        return statistics.survival(shares, *outcomes.T, given.SURVIVAL_TIMES)
    if question.statistic == "rmst":
        return statistics.restricted_mean(shares, *outcomes.T, given.RMST_HORIZON)
    if question.statistic == "own by arm":
        return statistics.coefficient_of_variation(shares, *outcomes.T)
    if question.adjust != "none":
        # Shifted targets move only the arms that are weighted to them, with or without a regression.
        if not problem.is_reweighted(rows):
            problem = replace(problem, shift=0 * problem.shift)
        return _adjusted_mean(problem, question, shares, weights.population, outcomes)
    if not problem.fitting.normalise:
        return shares @ outcomes
    return statistics.mean(shares, outcomes)


def _adjusted_mean(
    problem: Problem, question: Question, shares: np.ndarray, population: np.ndarray, outcomes: np.ndarray
) -> np.ndarray:
    """A regression in each subgroup, evaluated at its targets, and pooled as the subgroups are."""
    if question.adjust == "terms":
        adjusters = covariates(problem.table)
        shift = problem.shift
    else:
        names = given.ADJUSTERS[question.adjust]
        adjusters = problem.table[names].to_numpy()
        shift_by_term = dict(zip(given.TERMS, problem.shift, strict=True))
        shift = np.array([shift_by_term.get(name, 0.0) for name in names])

    pooled = 0.0
    for group in problem.groups.values():
        targets = normalised(population * group) @ adjusters + shift
        prediction = statistics.regression_at(shares * group, outcomes, adjusters, targets)
        pooled += population[:, group].sum(axis=1, keepdims=True) * prediction
    return pooled


def _of_all_rows(
    problem: Problem, question: Question, weights: np.ndarray, outcomes: np.ndarray, arms: list[np.ndarray]
) -> np.ndarray:
    fitting = problem.fitting
    table = problem.table
    dose = table.dose.to_numpy()
    if question.is_mean:  # of a dose, so the slope of each outcome
        line = np.column_stack([np.ones(len(dose)), dose])
        return np.column_stack(
            [statistics.coefficients(weights, y, line, "gaussian")[:, 1] for y in outcomes.T]
        )

    (outcome,) = outcomes.T
    if question.statistic.endswith("dose response"):
        return statistics.dose_response(weights, outcome, dose, fitting.dose_moments, given.DOSES)
    if question.statistic == "own":
        arm = dose if fitting.has_dose else np.argmax(arms, axis=0)
        return statistics.moment_and_total(weights, arm, outcome)

    treatment, other = given.regressors(fitting, question)
    of_treatment = arms[1:] if len(arms) > 1 else [table[treatment]]
    design = np.column_stack([np.ones(len(table)), *of_treatment, table[other]])
    return statistics.coefficients(weights, outcome, design, question.statistic)
