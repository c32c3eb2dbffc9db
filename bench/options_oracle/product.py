"""ebjax's answers to a case, through its public interface, under the names that the oracle gives its own."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

import ebjax
from bench.options_oracle import table as given
from bench.options_oracle.figures import labels
from bench.options_oracle.options import Case, Fitting, Question
from bench.options_oracle.oracle import Answers
from bench.options_oracle.weights import covariates


def ebjax_answers(case: Case) -> Answers:
    fitting = case.fitting
    question = case.question
    if fitting.on_sample:
        return _on_sample(fitting, question)

    fit = _fit(fitting)
    effect = _effect(fit, fitting, question, variance="asymptotic")
    answers = _read_effect(effect, question)
    answers["weights"] = fit.weights[_table(fitting).index]
    # Where imbalance is left, the default variance is a second program, which doubles the cost of a case.
    if question.view == "effect" or not fitting.leaves_imbalance:
        answers |= _read_default(_effect(fit, fitting, question), answers["has subgroups"])
    if question.view == "estimator":
        answers |= _at_moved_inputs(fit, fitting, question)
    if question.view == "sensitivity":
        answers |= _sensitivity(fit, fitting, question)
    return answers


def _table(fitting: Fitting) -> pd.DataFrame:
    return given.draw_table(fitting.seed, fitting.observed)


@lru_cache(maxsize=1)
def _fit(fitting: Fitting) -> ebjax.Fit | ebjax.Calibration:
    table = _table(fitting)
    options = _fit_options(fitting)
    if fitting.entry == "calibrate":
        return ebjax.calibrate(table, _published(fitting), **options)
    if fitting.entry == "calibrate to a table":
        population = given.draw_population(fitting.seed)
        return ebjax.calibrate(table, population, formula=f"~ {given.COVARIATES}", **options)
    formula = f"{given.treatment_column(fitting, Question())} ~ {given.COVARIATES}"
    return getattr(ebjax, fitting.entry)(table, formula, fitting.estimand, **options)


def _fit_options(fitting: Fitting) -> dict[str, Any]:
    """Only those that are not at their defaults."""
    spellings = {
        "dose_moments": fitting.dose_moments,
        "by": "region",
        "observed": "seen",
        "sampling_weights": "sampling",
        "base_weights": "base",
        "tolerance": given.TOLERANCES.get(fitting.tolerance),
        **given.limits(fitting)._asdict(),
        "total": given.TOTALS[fitting.total],
        "population_weights": "weight",
        "model": fitting.model,
        "normalise": fitting.normalise,
    }
    plain = Fitting()
    options = {
        name: value for name, value in spellings.items() if getattr(fitting, name) != getattr(plain, name)
    }
    if fitting.arms == 3 and fitting.estimand != "ATE":
        options["treated"] = given.FOCAL_OF_THREE
    return options


def _published(fitting: Fitting) -> dict:
    by_region = given.published(fitting)
    if fitting.total == "by level":
        return by_region
    figures = by_region["north"]
    if fitting.total == "number" and not fitting.by:
        return figures | {"age": {"total": figures["age"] * given.TOTALS["number"]}}
    return figures


def _coefficient_of_variation(weights, arm, y):
    mean = jnp.average(y, weights=weights)
    return jnp.sqrt(jnp.average((y - mean) ** 2, weights=weights)) / mean


def _moment_and_total(weights, arm, y):
    return {"moment": jnp.average((1 + arm) * y, weights=weights), "total": weights @ y / 100}


def _outcome(fitting: Fitting, question: Question) -> Any:
    columns = given.outcome_columns(question)
    match question.statistic:
        case "list":
            return columns
        case "survival":
            return ebjax.statistics.survival(*columns, at=given.SURVIVAL_TIMES)
        case "rmst":
            return ebjax.statistics.rmst(*columns, up_to=given.RMST_HORIZON)
        case "hazard ratio":
            return ebjax.statistics.hazard_ratio(*columns)
        case "gaussian" | "binomial" | "poisson":
            formula = f"{columns[0]} ~ {' + '.join(given.regressors(fitting, question))}"
            return ebjax.statistics.regression(formula, family=question.statistic)
        case "dose response" | "binary dose response":
            return ebjax.statistics.dose_response(*columns, at=given.DOSES)
        case "own by arm":
            return ebjax.Statistic(_coefficient_of_variation, *columns, by_arm=True)
        case "own":
            return ebjax.Statistic(_moment_and_total, *columns)
    return columns[0]


def _effect_options(question: Question) -> dict[str, Any]:
    options = {}
    if question.scale != "default":
        options["scale"] = question.scale
    if question.adjust != "none":
        options["adjust"] = given.ADJUSTERS.get(question.adjust, True)
    if question.clustered:
        options["cluster"] = "cluster"
    if question.stratified:
        options["strata"] = "stratum"
    return options


def _effect(fit: Any, fitting: Fitting, question: Question, **options: Any) -> ebjax.Effect:
    outcome = _outcome(fitting, question)
    options |= _effect_options(question)
    if not fitting.calibrates:
        return fit.effect(outcome, **options)
    column = given.treatment_column(fitting, question)
    if question.comparison in ("mean", "mean by"):
        return fit.mean(outcome, by=column, **options)
    return fit.effect(outcome, treatment=column, versus=given.VERSUS if question.versus else None, **options)


def _if_it_has(attribute: Callable[[], Any]) -> Any:
    try:
        return attribute()
    except ebjax.DataError:
        return None


def _labels(index: pd.Index) -> list[tuple]:
    return [label if isinstance(label, tuple) else (label,) for label in index]


def _read_effect(effect: ebjax.Effect, question: Question) -> Answers:
    str(effect)  # the summary must print
    se = np.ravel(effect.se)
    answers = {
        "labels": [()] if isinstance(effect.estimate, float) else _labels(effect.estimate.index),
        "estimate": effect.estimate,
        "se": se,
        "correlations": effect.vcov / np.outer(se, se),
        "ci": effect.ci,
    }
    answers |= {f"table {name}": column for name, column in effect.table().items()}
    if question.view == "means":
        answers["means"] = effect.means
        answers["means se"] = effect.means_se

    subgroups = _if_it_has(lambda: effect.subgroups)
    answers["has subgroups"] = subgroups is not None
    if subgroups is not None:
        answers["subgroup labels"] = _labels(subgroups.index)
        answers |= {f"subgroup {name}": column for name, column in subgroups.items()}
    return answers


def _read_default(effect: ebjax.Effect, has_subgroups: bool) -> Answers:
    """The tables under the default variance, which has no oracle."""
    str(effect)
    answers = {"default table": effect.table()}
    if has_subgroups:
        answers["default subgroups"] = effect.subgroups
    return answers


def _at_moved_inputs(fit: ebjax.Fit, fitting: Fitting, question: Question) -> Answers:
    estimator, inputs = fit.estimator(_outcome(fitting, question), **_effect_options(question))
    moves = given.draw_moves(fitting.seed)
    age = fitting.dose_moments if fitting.has_dose else 0  # its place among the terms

    terms = np.array(inputs.terms)
    terms[:, age] += moves.age
    if fitting.has_dose:  # age's products with the dose's centred powers move with it
        sampling = _table(fitting).sampling if fitting.sampling_weights else None
        for power in range(fitting.dose_moments):
            centred = terms[:, power] - np.average(terms[:, power], weights=sampling)
            terms[:, age + (power + 1) * len(given.TERMS)] += centred * moves.age

    outcome = np.array(inputs.outcome)
    first_column = outcome.reshape(len(outcome), -1)[:, 0]
    first_column[:] = given.moved_outcome(first_column, moves.outcome, question)

    shift = np.zeros(terms.shape[1])
    shift[age : age + len(given.TERMS)] = moves.target_shift

    moved = {
        "its own inputs": inputs,
        "moved terms": inputs._replace(terms=terms),
        "a moved outcome": inputs._replace(outcome=outcome),
        "shifted targets": inputs._replace(target_shift=shift),
        "other base weights": inputs._replace(base_weights=inputs.base_weights * moves.base_factors),
        "other row weights": inputs._replace(row_weights=moves.row_weights),
    }
    answers = {f"estimator at {name}": np.asarray(estimator(one)) for name, one in moved.items()}
    return answers | {"estimator's terms": inputs.terms}


def _sensitivity(fit: ebjax.Fit, fitting: Fitting, question: Question) -> Answers:
    """Of the last figure."""
    options = _effect_options(question)
    if last := labels(fitting, question)[-1]:
        options["contrast"] = last[0]
    sensitivity = fit.sensitivity(_outcome(fitting, question), **options)
    targets = _if_it_has(lambda: sensitivity.targets)
    return {
        "influence of rows": sensitivity.rows[_table(fitting).index],
        "has targets": targets is not None,
        "slopes in targets": targets,
    }


def _on_sample(fitting: Fitting, question: Question) -> Answers:
    table = _table(fitting)
    others = given.ADJUSTERS["others"]
    x = np.hstack([covariates(table), table[others]])
    places = {name: place for place, name in enumerate([*given.TERMS, *others])}

    options = _fit_options(fitting) | {"columns": range(len(given.TERMS)), "variance": "asymptotic"}
    if fitting.entry != "estimators.regression":
        options["estimand"] = fitting.estimand
    elif question.adjust != "terms":
        del options["columns"]
    if fitting.matches:
        del options["variance"]
    if question.scale != "default":
        options["scale"] = question.scale
    if question.adjust != "none":
        options["adjust"] = [places[name] for name in given.ADJUSTERS.get(question.adjust, ())] or True
    y = {name: table[name].to_numpy() for name in given.outcome_columns(question)}
    if not question.is_mean:
        options["statistic"] = _outcome(fitting, question)
        y["income"] = table.income.to_numpy()

    estimator = getattr(ebjax.estimators, fitting.entry.removeprefix("estimators."))(**options)
    clusters = table.cluster.to_numpy() if question.clustered else None
    sample = ebjax.Sample(x, table.treat.to_numpy() == 1, y, clusters)
    if question.view == "simulate":
        study = ebjax.simulate(lambda key: sample, {"ours": estimator}, truth=1.0, replicates=1)
        return {"estimate": study.estimates.estimate, "se": study.estimates.se}

    answers = {"estimate": _flat(estimator(sample))}
    if not fitting.matches:
        row_weights = given.draw_moves(fitting.seed).row_weights
        answers["estimator at other row weights"] = _flat(estimator(sample, row_weights))
    return answers


def _flat(estimates: Any) -> np.ndarray:
    return np.array(list(estimates.values()) if isinstance(estimates, dict) else estimates)
