"""What is asked of a fit: the outcomes, contrasts, clusters and scale, checked and laid out."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ebjax.api.solved import Solved
from ebjax.core.buffers import padded_rows
from ebjax.core.precision import compiled
from ebjax.errors import DataError, check_choice, check_level, listing
from ebjax.estimators.design import Outcomes, Summary
from ebjax.estimators.estimator import SCALES, Estimator
from ebjax.estimators.sample import VARIANCES
from ebjax.estimators.summaries import adjusted_means, arm_means, dose_slope, group_means
from ebjax.frames.arms import Arms
from ebjax.frames.columns import Categories, Vector
from ebjax.frames.prepare import Prepared, adjustment_terms
from ebjax.inference.influence import Analysis, Units, analyse, analyse_strata

_analyse = compiled("estimator", "most_clusters", "with_means")(analyse)
_analyse_strata = compiled("estimator", "most_clusters")(analyse_strata)


@dataclass(frozen=True, eq=False)
class Question:
    solved: Solved
    estimator: Estimator
    outcomes: Outcomes
    names: list[Hashable]
    several: bool  # whether the outcomes came as a list
    arms: Arms
    contrasts: list[str]
    clusters: Categories | None
    level: float
    variance: str

    @property
    def index(self) -> pd.Index | None:
        """The labels of the effects; None for a single one."""
        if len(self.contrasts) == 1:
            return pd.Index(self.names, name="outcome") if self.several else None
        if not self.several:
            return pd.Index(self.contrasts, name="contrast")
        return pd.MultiIndex.from_product([self.contrasts, self.names], names=["contrast", "outcome"])

    @property
    def labels(self) -> pd.Index:
        """The same, for the rows of a table."""
        return pd.Index(self.names, name="outcome") if self.index is None else self.index

    @property
    def most_clusters(self) -> int:
        return 0 if self.clusters is None else padded_rows([len(self.clusters.levels)])[0]

    def units(self, solved: Solved) -> Units:
        layout = solved.prepared.layout
        arms = layout.arms if self.arms is solved.prepared.arms else self.arms.codes[layout.rows]
        clusters = None if self.clusters is None else self.clusters.codes[layout.rows]
        return Units(solved.shares, solved.leverages, arms, clusters)  # type: ignore[arg-type]

    def analyse(self, refit: Solved | None = None, with_means: bool = False) -> Analysis:
        solved = refit or self.solved
        arrays = solved.design, self.outcomes, solved.fitted, self.units(solved)
        return _analyse(self.estimator, *arrays, self.most_clusters, with_means)

    def analyse_strata(self) -> Analysis:
        solved = self.solved
        return _analyse_strata(
            self.estimator,
            solved.design,
            self.outcomes,
            solved.fitted,
            self.units(solved),
            self.most_clusters,
        )


def ask(
    solved: Solved,
    outcome: Any,
    cluster: Any = None,
    scale: str = "difference",
    adjust: Any = None,
    level: float = 0.95,
    variance: str = "corrected",
    groups: Arms | None = None,
    contrast: str | None = None,
    **unknown: Any,
) -> Question:
    """`groups` are arms to compare within one calibrated sample. `contrast` picks one of several."""
    if unknown:
        raise DataError(
            f"{listing(unknown)} is not an option here. Try cluster, scale, adjust, level or variance."
        )
    check_choice("scale", scale, SCALES)
    check_choice("variance", variance, VARIANCES)
    check_level(level)
    prepared, layout = solved.prepared, solved.prepared.layout
    arms = groups or prepared.arms
    if not solved.method.smooth and (cluster is not None or adjust is not None):
        raise DataError("Matching has no clustered or adjusted standard error. Use balance or propensity.")
    several = isinstance(outcome, list | tuple | pd.Index) and all(isinstance(name, str) for name in outcome)
    columns = [_read_outcome(prepared, given, scale) for given in (outcome if several else [outcome])]
    if not columns:
        raise DataError("Name at least one outcome.")
    names = [name for name, _ in columns]
    values = [layout.gather(values) for _, values in columns]

    summary: Summary = arm_means
    covariates: Any = None
    if prepared.estimand == "dose":
        if scale != "difference" or adjust is not None:
            raise DataError("The effect of a dose is a slope, which takes no scale or adjust.")
        summary = dose_slope
    elif groups is not None:
        summary, covariates = (
            group_means,
            1.0 * (groups.codes[layout.rows] == np.arange(len(groups.levels))[:, None]),
        )
    elif adjust is not None and adjust is not False:
        summary, covariates = adjusted_means, adjustment_terms(prepared, adjust, names)

    contrasts = arms.contrasts
    if contrast is not None:
        check_choice("contrast", contrast, contrasts)
        contrasts = {contrast: contrasts[contrast]}
    estimator = Estimator(solved.method, summary, tuple(contrasts.values()), scale)
    outcomes = Outcomes(values[0][None] if len(values) == 1 else np.stack(values), covariates)  # type: ignore[arg-type]
    clusters = read_clusters(solved, arms, cluster)
    return Question(
        solved, estimator, outcomes, names, several, arms, list(contrasts), clusters, level, variance
    )


def _read_outcome(prepared: Prepared, given: Any, scale: str) -> tuple[Hashable, Vector]:
    name, values = prepared.rows.numbers(given, "outcome")
    if np.ndim(given) == 0 and name == prepared.arms.name:
        raise DataError(f"{name!r} is the treatment, so it cannot be the outcome too.")
    if np.ndim(given) == 0 and name in prepared.covariates:
        raise DataError(
            f"The outcome {name!r} is one of the covariates, so the weights were made to remove its difference. "
            f"Refit without it; after a dot in the formula, write `. - {name}`."
        )
    if scale != "difference" and (values.min() < 0 or (scale == "odds_ratio" and values.max() > 1)):
        needed = "between 0 and 1" if scale == "odds_ratio" else "of 0 or more"
        raise DataError(
            f'scale="{scale}" needs values {needed}; {name!r} spans {values.min():g} to {values.max():g}.'
        )
    return name, values


def read_clusters(solved: Solved, arms: Arms, cluster: Any) -> Categories | None:
    if cluster is None:
        return None
    name, clusters = solved.prepared.rows.categories(cluster, "cluster")
    for arm in range(len(arms.levels)):
        codes = clusters.codes[(arms.codes == arm) & (solved.weights > 0)]
        if len(codes) and codes.min() == codes.max():
            raise DataError(
                f"All {arms.describe(arm)} are in one cluster of {name!r} ({listing([clusters.levels[codes[0]]])}), "
                "so there is no standard error, by bootstrap either. Leave out cluster= for the estimate alone."
            )
    return clusters
