"""The oracle's weights, from the definitions in docs/, refitted for each of a batch of row weights.

A row weight of 2 counts a row twice. Arrays with a leading axis B have an entry for each set of row weights.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import logistic, norm

from bench.options_oracle import table as given
from bench.options_oracle.entropy import Constraints, entropy_shares
from bench.options_oracle.options import Fitting


@dataclass(frozen=True)
class Problem:
    fitting: Fitting
    table: pd.DataFrame
    population: pd.DataFrame | None  # the table to calibrate to, whose row weights follow the sample's
    base: np.ndarray  # (n,), what multiplies the sampling weights in the base measure; 0 if unobserved
    shift: np.ndarray  # (k,), added to the targets
    # The rest are constants of the first fit, which a refit keeps.
    centres: np.ndarray | None = None  # about which a dose's powers and the covariates are multiplied
    tolerance: np.ndarray | None = None  # (k,), in the terms' units
    max_weight: np.ndarray | None = None  # (n,), as a multiple of the mean weight of the row's arm
    min_weight: np.ndarray | None = None
    ratio_bounds: np.ndarray | None = None  # (2, n), on a row's share of its arm over its sampling share

    @property
    def sampling(self) -> np.ndarray:
        return self.table.sampling.to_numpy() if self.fitting.sampling_weights else np.ones(len(self.table))

    @property
    def arms(self) -> dict[object, np.ndarray]:
        """The rows of each arm that is weighted to the target population."""
        if self.fitting.calibrates or self.fitting.has_dose:
            return {"all": np.ones(len(self.table), bool)}
        return levels_of(self.table["arm" if self.fitting.arms == 3 else "treat"])

    @property
    def focal(self) -> object:
        """The arm that is the target population, if one is."""
        if self.fitting.calibrates:
            return None
        treated = given.FOCAL_OF_THREE if self.fitting.arms == 3 else 1
        return {"ATT": treated, "ATUT": 0}.get(self.fitting.estimand)

    @property
    def in_target(self) -> np.ndarray:
        return np.ones(len(self.table), bool) if self.focal is None else self.arms[self.focal]

    @property
    def groups(self) -> dict[object, np.ndarray]:
        return levels_of(self.table.region) if self.fitting.by else {"all": np.ones(len(self.table), bool)}

    @property
    def all_rows(self) -> int:
        return len(self.table) + (0 if self.population is None else len(self.population))

    def is_reweighted(self, arm: np.ndarray) -> bool:
        """All arms are, but one that is the target population itself and has all of its outcomes."""
        return self.focal is None or self.fitting.observed or not np.array_equal(arm, self.in_target)


class Weights(NamedTuple):
    """Both are as shares of the target population."""

    shares: np.ndarray  # (B, n), which sum to 1 in each arm, unless they are Horvitz and Thompson's
    population: np.ndarray  # (B, n), each row's share of the target population itself


def levels_of(column: pd.Series) -> dict[object, np.ndarray]:
    return {level: (column == level).to_numpy() for level in sorted(set(column.dropna()))}


def normalised(masses: np.ndarray) -> np.ndarray:
    return masses / masses.sum(axis=-1, keepdims=True)


def set_up(fitting: Fitting) -> Problem:
    table = given.draw_table(fitting.seed, fitting.observed)
    population = given.draw_population(fitting.seed) if fitting.entry == "calibrate to a table" else None
    problem = Problem(fitting, table, population, np.ones(len(table)), np.zeros(0))

    base = table.base.to_numpy() if fitting.base_weights else problem.base
    if (
        problem.focal is not None
    ):  # the target arm departs from its sampling weights only for missing outcomes
        base = np.where(problem.in_target, 1.0, base)
    if fitting.observed:
        base = base * table.seen.to_numpy()
    problem = replace(problem, base=base)

    if fitting.has_dose:
        shares = normalised(problem.sampling)
        problem = replace(problem, centres=np.array([shares @ table.dose]))
        factors = np.hstack([_powers(problem), covariates(table)])
        problem = replace(problem, centres=shares @ factors)
    limits = given.limits(fitting)
    return replace(
        problem,
        shift=np.zeros(terms(problem).shape[1]),
        tolerance=_tolerance(problem),
        max_weight=np.full(len(table), limits.max_weight if fitting.max_weight else np.inf),
        min_weight=np.full(len(table), limits.min_weight if fitting.min_weight else 0.0),
        ratio_bounds=np.outer(
            limits.ratio_bounds if fitting.ratio_bounds else (0, np.inf), np.ones(len(table))
        ),
    )


def covariates(table: pd.DataFrame) -> np.ndarray:
    return np.column_stack([table.age, table.smoker, *(table.school == level for level in given.SCHOOLS)])


def terms(problem: Problem) -> np.ndarray:
    """(n, k). A dose's powers come before the covariates, and their centred products after."""
    plain = covariates(problem.table)
    if not problem.fitting.has_dose:
        return plain
    powers = _powers(problem)
    power_centres, plain_centres = np.split(problem.centres, [powers.shape[1]])
    products = [(power[:, None]) * (plain - plain_centres) for power in (powers - power_centres).T]
    return np.hstack([powers, plain, *products])


def _powers(problem: Problem) -> np.ndarray:
    dose = problem.table.dose.to_numpy()
    higher = [(dose - problem.centres[0]) ** power for power in range(2, problem.fitting.dose_moments + 1)]
    return np.column_stack([dose, *higher])


def _tolerance(problem: Problem) -> np.ndarray:
    """How far each arm's mean of each term may be from its target. Every subgroup has the whole sample's."""
    fitting = problem.fitting
    asked = given.TOLERANCES.get(fitting.tolerance, 0.0)
    if isinstance(asked, dict):
        asked = np.array([asked.get(term.partition("[")[0], 0.0) for term in given.TERMS])

    plain = covariates(problem.table)
    arms = problem.arms.values() if problem.focal is None else [problem.in_target]
    variances = [_variances(plain[rows], problem.sampling[rows]) for rows in arms]
    allowed = asked * np.sqrt(np.mean(variances, axis=0))
    if fitting.has_dose:  # the tolerance is a correlation, and the means are kept exactly
        both = np.column_stack([_powers(problem), plain])
        deviations = np.sqrt(np.diag(np.cov(both.T, aweights=problem.sampling, bias=True)))  # as in Pearson's
        of_powers, of_terms = np.split(deviations, [fitting.dose_moments])
        allowed = asked * of_terms
        return np.concatenate([0 * of_powers, 0 * allowed, np.outer(of_powers, allowed).ravel()])
    both_arms_move = len(problem.arms) > 1 and (problem.focal is None or fitting.observed)
    return allowed / 2 if both_arms_move else allowed


def _variances(columns: np.ndarray, sampling: np.ndarray) -> np.ndarray:
    """p (1 - p) for a 0/1 column, and else with Bessel's correction."""
    binary = np.isin(columns, (0, 1)).all(axis=0)
    pairs = zip(columns.T, binary, strict=True)
    return np.array([np.cov(column, aweights=sampling, bias=is_binary) for column, is_binary in pairs])


def population_size(problem: Problem) -> float:
    """What each arm of `fit.weights` sums to."""
    fitting = problem.fitting
    if fitting.calibrates:
        total = given.TOTALS[fitting.total] or len(problem.table)
        return sum(total.values()) if isinstance(total, dict) else total
    if fitting.estimand == "ATO":
        score = _scores(problem, problem.sampling[None])[0]
        return problem.sampling @ (score * (1 - score))
    return problem.sampling @ problem.in_target


def refit(problem: Problem, row_weights: np.ndarray) -> Weights:
    """Under each of the row weights (B, problem.all_rows)."""
    fitting = problem.fitting
    counts, population_counts = np.split(row_weights, [len(problem.table)], axis=1)
    mass = counts * problem.sampling
    if fitting.scores:
        return _inverse_probability(problem, mass)
    if fitting.matches:
        return _matched(problem, mass)
    if fitting.entry == "estimators.regression":
        return Weights(sum(normalised(mass * rows) for rows in problem.arms.values()), normalised(mass))

    population = _population(problem, mass)
    shares = np.zeros_like(mass)
    columns = terms(problem)
    for level, group in problem.groups.items():
        group_share = population[:, group].sum(axis=1, keepdims=True)
        targets = _targets(problem, level, normalised(population * group), population_counts) + problem.shift
        for arm in problem.arms.values():
            rows = arm & group & (problem.base > 0)
            if not problem.is_reweighted(arm):
                shares[:, rows] = population[:, rows]
                continue
            floor, cap = _limits(problem, counts, arm) / group_share
            base = mass * problem.base
            constraints = Constraints(
                columns[rows], targets, problem.tolerance, base[:, rows], floor[:, rows], cap[:, rows]
            )
            shares[:, rows] = group_share * entropy_shares(constraints)
    return Weights(shares, population)


def separate_fit(problem: Problem, level: object, fitted: Weights) -> Problem:
    """One subgroup as a sample of its own, under the limits that it had in the whole fit."""
    group = problem.groups[level]
    group_share = fitted.population[0, group].sum()

    def rescaling(mass: np.ndarray) -> np.ndarray:
        """The subgroup's share of this mass in each row's arm, over its share of the final weights."""
        by_row = sum(arm * mass[arm & group].sum() / mass[arm].sum() for arm in problem.arms.values())
        return by_row / group_share

    by_count = rescaling(np.ones(len(group)))
    return replace(
        problem,
        table=problem.table[group],
        base=problem.base[group],
        max_weight=(problem.max_weight * by_count)[group],
        min_weight=(problem.min_weight * by_count)[group],
        ratio_bounds=(problem.ratio_bounds * rescaling(problem.sampling))[:, group],
    )


def _population(problem: Problem, mass: np.ndarray) -> np.ndarray:
    if problem.fitting.total != "by level":
        return normalised(mass * problem.in_target)
    sizes = given.TOTALS["by level"]
    return normalised(sum(sizes[level] * normalised(mass * rows) for level, rows in problem.groups.items()))


def _targets(problem: Problem, level: object, population: np.ndarray, table_counts: np.ndarray) -> np.ndarray:
    fitting = problem.fitting
    if fitting.entry == "calibrate":
        figures = given.published(fitting)[level if fitting.by else "north"]
        targets = [figures["age"], figures["smoker"], *(figures["school"][one] for one in given.SCHOOLS)]
        return np.tile(targets, (len(population), 1))
    if problem.population is not None:
        sampling = problem.population.weight.to_numpy() if fitting.population_weights else 1.0
        return normalised(table_counts * sampling) @ covariates(problem.population)

    means = population @ terms(problem)
    if not fitting.has_dose:
        return means
    # Two factors are uncorrelated if the mean of their product is the product of their means.
    factor_means = means[:, : len(problem.centres)]
    of_powers, of_covariates = np.split(factor_means - problem.centres, [fitting.dose_moments], axis=1)
    products = of_powers[:, :, None] * of_covariates[:, None, :]
    return np.hstack([factor_means, products.reshape(len(means), -1)])


def _limits(problem: Problem, counts: np.ndarray, arm: np.ndarray) -> np.ndarray:
    """(2, B, n): the least and greatest share that a row may have of its whole arm's weight, subgroups or not."""
    at_mean_weight = counts / counts[:, arm].sum(axis=1, keepdims=True)
    mass = counts * problem.sampling
    sampling_share = mass / mass[:, arm].sum(axis=1, keepdims=True)
    lowest_ratio, highest_ratio = problem.ratio_bounds
    floor = np.maximum(problem.min_weight * at_mean_weight, lowest_ratio * sampling_share)
    cap = np.minimum(problem.max_weight * at_mean_weight, highest_ratio * sampling_share)
    return np.stack([floor, cap])


def _scores(problem: Problem, mass: np.ndarray) -> np.ndarray:
    """The chance of treatment, by Fisher scoring of a weighted logit or probit model."""
    link = logistic if problem.fitting.model == "logit" else norm
    design = covariates(problem.table)  # the schools' indicators sum to an intercept
    treated = problem.table.treat.to_numpy()
    coefficients = np.zeros((len(mass), design.shape[1]))
    for _ in range(100):
        index = coefficients @ design.T
        score = link.cdf(index)
        slope = link.pdf(index)
        precision = mass * slope / (score * (1 - score))
        information = (design.T * (precision * slope)[:, None, :]) @ design
        step = np.linalg.solve(information, ((precision * (treated - score)) @ design)[..., None])[..., 0]
        if np.abs(step).max() < 1e-13:
            return score
        coefficients += step
    raise RuntimeError("The oracle's own propensity model did not converge.")


def _inverse_probability(problem: Problem, mass: np.ndarray) -> Weights:
    """Hirano, Imbens and Ridder's g / p for the treated, and g / (1 - p) for the controls."""
    fitting = problem.fitting
    score = _scores(problem, mass)
    g = {"ATT": score, "ATUT": 1 - score, "ATE": 1.0, "ATO": score * (1 - score)}[fitting.estimand]
    weights = mass * g / np.where(problem.arms[1], score, 1 - score)
    population = mass * (g if problem.focal is None else problem.in_target)
    if fitting.normalise:
        shares = sum(normalised(weights * rows) for rows in problem.arms.values())
    else:
        shares = weights / population.sum(axis=1, keepdims=True)
    return Weights(shares, normalised(population))


def _matched(problem: Problem, mass: np.ndarray) -> Weights:
    """Each row of the target population counts for itself, and for its nearest neighbour in the other arm."""
    (score,) = _scores(problem, mass)
    treated = problem.arms[1]
    distances = np.abs(score[:, None] - score)
    distances[treated[:, None] == treated] = np.inf
    population = normalised(mass * problem.in_target)
    borrowed = np.bincount(distances.argmin(axis=1), population[0], len(score))
    return Weights(population + borrowed, population)
