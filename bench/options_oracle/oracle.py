"""The right answers to a case, by name."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.stats import norm

from bench.options_oracle import table as given
from bench.options_oracle.figures import arm_levels, arm_rows, figures, is_logged, labels, link
from bench.options_oracle.options import Case, Fitting, Question
from bench.options_oracle.refusals import NoAnswer, NoWeights
from bench.options_oracle.variances import (
    count_clusters,
    covariance,
    derivatives,
    nudges,
    subgroup_covariance,
)
from bench.options_oracle.weights import Problem, Weights, population_size, refit, separate_fit, set_up, terms

Answers = dict[str, Any]


def right_answers(case: Case) -> Answers:
    """Raises `NoAnswer` if there are none."""
    problem, refits = _refits(case.fitting)
    question = case.question
    if case.fitting.on_sample:
        return _on_sample(problem, question, refits)

    answers = _effect(problem, question, refits)
    answers["weights"] = population_size(problem) * refits.shares[0]
    answers |= _counts(problem, question, answers["weights"])
    answers["has subgroups"] = case.fitting.by and not question.versus
    if answers["has subgroups"]:
        answers |= _subgroups(problem, question, refits)
    if question.view == "estimator":
        answers |= _at_moved_inputs(problem, question)
    if question.view == "sensitivity":
        answers |= _sensitivity(problem, question, refits)
    return answers


@lru_cache(maxsize=1)
def _refits(fitting: Fitting) -> tuple[Problem, Weights]:
    problem = set_up(fitting)
    return problem, _nudged_refits(problem)


def _nudged_refits(problem: Problem) -> Weights:
    """The fit itself, and then with each log row weight nudged. Matching has no derivative."""
    row_weights = np.exp(nudges(problem.all_rows))
    return refit(problem, row_weights[:1] if problem.fitting.matches else row_weights)


def _natural(values: np.ndarray, question: Question) -> np.ndarray:
    return np.exp(values) if is_logged(question) else values


def _estimate(problem: Problem, question: Question, row_weights: np.ndarray, size: float) -> np.ndarray:
    """From one refit; NaN if there are no such weights."""
    try:
        weights = refit(problem, row_weights[None])
    except NoWeights:
        return np.full(len(labels(problem.fitting, question)), np.nan)
    return _natural(figures(problem, question, weights, size).values[0], question)


def _effect(problem: Problem, question: Question, refits: Weights) -> Answers:
    found = figures(problem, question, refits, population_size(problem))
    value = found.values[0]
    answers = {"labels": labels(problem.fitting, question), "estimate": _natural(value, question)}
    if question.view == "means":
        answers["means"] = found.by_arm[0]
    if problem.fitting.matches:
        return answers

    vcov = covariance(derivatives(found.values), problem.table, question)
    if question.versus:
        published, its_se = _comparator(question)
        value = value - published
        vcov = vcov + its_se**2
    se = np.sqrt(np.diag(vcov))
    answers["estimate"] = _natural(value, question)
    answers["se"] = se
    answers["correlations"] = vcov / np.outer(se, se)
    answers["ci"] = _natural(value + np.outer(norm.ppf([0.025, 0.975]), se), question)
    if question.view == "means":
        answers["means se"] = np.sqrt(np.diag(covariance(derivatives(found.by_arm), problem.table, question)))
    return answers


def _comparator(question: Question) -> tuple[float, float]:
    """The published figure and its se, on the scale of the comparison."""
    value, se = given.VERSUS
    if question.comparison == "anchored":
        return np.log(value) if is_logged(question) else value, se
    linked = link(value + nudges(1), question)
    return linked[0, 0], se * derivatives(linked)[0, 0]


def _rows_behind(problem: Problem, question: Question) -> np.ndarray:
    """(figures, n): a level's mean is of its own rows, and any other figure of them all."""
    figure_count = len(labels(problem.fitting, question))
    if question.comparison != "mean by":
        return np.ones((figure_count, len(problem.table)), bool)
    levels = arm_rows(problem, question)
    return np.repeat(levels, figure_count // len(levels), axis=0)


def _counts(problem: Problem, question: Question, weights: np.ndarray) -> Answers:
    """What `table()` reports beside each figure."""

    def ess(rows: np.ndarray) -> float:
        return weights[rows].sum() ** 2 / (weights[rows] ** 2).sum()

    arms = arm_rows(problem, question)
    behind = _rows_behind(problem, question)
    answers = {
        "table rows": [rows.sum() for rows in behind],
        "table clusters": [count_clusters(problem.table[rows], question) for rows in behind],
    }
    if len(problem.arms) == 1:
        answers["table ess"] = [ess(rows) for rows in behind]
    if len(arms) == 1 or question.comparison == "mean by":
        return answers
    for level, rows in zip(arm_levels(problem.fitting, question), arms, strict=True):
        answers[f"table ess[{level}]"] = [ess(rows)] * len(behind)
    return answers


def _subgroups(problem: Problem, question: Question, refits: Weights) -> Answers:
    names = labels(problem.fitting, question)
    answers = {f"subgroup {column}": [] for column in ("labels", "rows", "estimate", "se")}
    for level, group in problem.groups.items():
        separate = separate_fit(problem, level, refits)
        size = population_size(problem) * refits.population[0, group].sum()
        try:
            values = figures(separate, question, _nudged_refits(separate), size).values
        except NoAnswer:
            values = np.full((1 + 2 * group.sum(), len(names)), np.nan)
        vcov = subgroup_covariance(derivatives(values), problem.table, group, question)
        answers["subgroup labels"] += [(level, *name) for name in names]
        answers["subgroup rows"] += list(_rows_behind(separate, question).sum(axis=1))
        answers["subgroup estimate"] += list(_natural(values[0], question))
        answers["subgroup se"] += list(np.sqrt(np.diag(vcov)))
    return answers


def _at_moved_inputs(problem: Problem, question: Question) -> Answers:
    moves = given.draw_moves(problem.fitting.seed)
    table = problem.table
    outcome = given.outcome_columns(question)[0]
    other_outcome = given.moved_outcome(table[outcome].to_numpy(), moves.outcome, question)
    shift = np.zeros_like(problem.shift)
    shift[_places_of_covariates(problem)] = moves.target_shift
    moved = {
        "its own inputs": problem,
        "moved terms": replace(problem, table=table.assign(age=table.age + moves.age)),
        "a moved outcome": replace(problem, table=table.assign(**{outcome: other_outcome})),
        "shifted targets": problem if problem.fitting.scores else replace(problem, shift=shift),
        "other base weights": replace(problem, base=problem.base * moves.base_factors),
    }

    size = population_size(problem)
    once = np.ones(len(table))
    answers = {f"estimator at {name}": _estimate(one, question, once, size) for name, one in moved.items()}
    answers["estimator at other row weights"] = _estimate(problem, question, moves.row_weights, size)
    answers["estimator's terms"] = terms(problem)
    return answers


def _places_of_covariates(problem: Problem) -> np.ndarray:
    first = problem.fitting.dose_moments if problem.fitting.has_dose else 0
    return first + np.arange(len(given.TERMS))


def _sensitivity(problem: Problem, question: Question, refits: Weights) -> Answers:
    """Of the last figure."""
    size = population_size(problem)
    influence = derivatives(figures(problem, question, refits, size).values)
    answers = {"influence of rows": influence[:, -1], "has targets": not problem.fitting.scores}
    if not answers["has targets"]:
        return answers

    def at(shift: np.ndarray) -> float:
        shifted = replace(problem, shift=shift)
        return figures(shifted, question, refit(shifted, np.ones((1, problem.all_rows))), size).values[0, -1]

    slopes = []
    for direction in _target_directions(problem, refits):
        if _can_move(problem, direction):
            slopes.append(derivatives(np.array([at(step * direction) for step in nudges(1)])).item())
        else:
            slopes.append(np.nan)
    return answers | {"slopes in targets": slopes}


def _target_directions(problem: Problem, refits: Weights) -> np.ndarray:
    """Each target moves alone, but a level's share grows at the others' expense, in proportion."""
    directions = np.eye(len(problem.shift))
    schools = _places_of_covariates(problem)[-len(given.SCHOOLS) :]
    shares = refits.population[0] @ terms(problem)[:, schools]
    for place, share in zip(schools, shares, strict=True):
        directions[place, schools] = -shares / (1 - share)
        directions[place, place] = 1.0
    return directions


def _can_move(problem: Problem, direction: np.ndarray) -> bool:
    """Whether a move keeps every linear dependence among the terms that are balanced exactly."""
    exact = problem.tolerance == 0
    columns = terms(problem)[:, exact]
    centred = columns - columns.mean(axis=0)
    reachable = np.linalg.pinv(centred, 1e-10) @ centred @ direction[exact]
    return np.allclose(reachable, direction[exact], atol=1e-8)


def _on_sample(problem: Problem, question: Question, refits: Weights) -> Answers:
    effect = _effect(problem, question, refits)
    if question.view == "simulate":
        return {name: effect[name] for name in ("estimate", "se") if name in effect}
    answers = {"estimate": effect["estimate"]}
    if not problem.fitting.matches:
        row_weights = given.draw_moves(problem.fitting.seed).row_weights
        size = population_size(problem)
        answers["estimator at other row weights"] = _estimate(problem, question, row_weights, size)
    return answers
