"""The oracle's asymptotic variances: finite differences of refits, summed as the rows were sampled."""

import numpy as np
import pandas as pd

from bench.options_oracle.options import Question

# Small enough that no row crosses a cap or a floor, and large enough that rounding costs only 1e-9.
STEP = 1e-5


def nudges(count: int) -> np.ndarray:
    """(1 + 2 count, count): none, then a step up in each entry, then a step down."""
    steps = STEP * np.eye(count)
    return np.vstack([np.zeros(count), steps, -steps])


def derivatives(figures: np.ndarray) -> np.ndarray:
    """(count, m), from the figures under each of the `nudges`."""
    up, down = np.split(figures[1:], 2)
    return (up - down) / (2 * STEP)


def covariance(influence: np.ndarray, table: pd.DataFrame, question: Question) -> np.ndarray:
    """(m, m). Influences beyond the table's rows are of the target population's: an independent simple sample."""
    own, of_population = np.split(influence, [len(table)])
    found = of_population.T @ of_population
    if question.design == "rows":
        return found + own.T @ own

    units = table.cluster.to_numpy() if question.clustered else np.arange(len(table))
    strata = table.stratum.to_numpy() if question.stratified else np.zeros(len(table))
    for stratum in np.unique(strata):
        inside = strata == stratum
        sums = np.array([own[inside & (units == unit)].sum(axis=0) for unit in np.unique(units[inside])])
        found = found + len(sums) * np.atleast_2d(np.cov(sums, rowvar=False))
    return found


def subgroup_covariance(
    influence: np.ndarray, table: pd.DataFrame, group: np.ndarray, question: Question
) -> np.ndarray:
    """That of a separate fit; but under strata a subgroup is a domain, whose other units count as zeros."""
    if not question.stratified:
        return covariance(influence, table[group], question)
    everywhere = np.zeros((len(table), influence.shape[1]))
    everywhere[group] = influence
    return covariance(everywhere, table, question)


def count_clusters(table: pd.DataFrame, question: Question) -> float:
    if not question.clustered:
        return np.nan
    # Clusters are nested in strata, so the same number in two strata is two clusters.
    return len(table.drop_duplicates(["stratum", "cluster"] if question.stratified else ["cluster"]))
