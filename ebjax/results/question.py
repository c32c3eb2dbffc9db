"""What is asked of a fit: the statistic, contrasts, sampling and scale, checked and laid out."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd

from ebjax.errors import DataError, check_choice, check_level, listing
from ebjax.frames.arms import Arms
from ebjax.frames.prepare import Prepared, Regressors, read_regressors
from ebjax.inference.influence import VARIANCES, Analysis, Asking, analyse, analyse_groups
from ebjax.inference.intervals import Evidence
from ebjax.inference.sampling import Sampling
from ebjax.inference.vetting import vetted
from ebjax.results.weighting import Weighting
from ebjax.runtime.machine import Vector, padded_rows
from ebjax.statistics.adjustment import Adjustment
from ebjax.statistics.means import Means, Slopes
from ebjax.statistics.statistic import Measure, Reading, Statistic
from ebjax.weights.layout import Membership
from ebjax.weights.weigher import Weights

_SCALE_NAMES = {"difference": "", "ratio": ", as a ratio", "odds_ratio": ", as an odds ratio"}


@dataclass(frozen=True, eq=False)
class Question:
    weighting: Weighting
    statistic: Statistic
    measure: Measure
    reading: Reading
    arms: Arms  # those compared: the weighting's, or groups within a calibrated sample
    contrasts: list[str]
    sampling: Sampling
    level: float
    variance: str
    adjusters: Regressors | None = None

    @property
    def index(self) -> pd.Index | None:
        """The labels of the figures; None for a single one."""
        names, several = self.reading.labels, self.reading.several
        if len(self.contrasts) == 1:
            return pd.Index(names, name="outcome", tupleize_cols=False) if several else None
        if not several:
            return pd.Index(self.contrasts, name="contrast")
        return pd.MultiIndex.from_product([self.contrasts, names], names=["contrast", "outcome"])

    @property
    def labels(self) -> pd.Index:
        """The same, for the rows of a table."""
        return pd.Index(self.reading.labels, name="outcome") if self.index is None else self.index

    def labelled(self, values: Vector, name: str) -> Any:
        """A float for a single figure, and else a Series."""
        return float(values[0]) if self.index is None else pd.Series(values, self.index, name=name, copy=True)

    @property
    def title(self) -> str:
        estimand, statistic = self.weighting.prepared.estimand, self.statistic
        what = statistic.title(", ".join(map(str, self.reading.labels)), self.arms.name)
        if not statistic.by_arm:
            return what if estimand in ("dose", "calibration") else f"{what}, under {estimand} weights"
        if len(self.arms.levels) == 1:
            return f"Weighted {'mean of ' * statistic.is_mean}{what}"
        kind = "Effect" if estimand == "calibration" else estimand
        return f"{kind} of {self.arms.name} on {what}{_SCALE_NAMES[self.measure.scale]}"

    @cached_property
    def regressors_with_adjusters(self) -> Regressors:
        return self.weighting.prepared.regressors.joined(self.adjusters)

    def guard(self, at: Weighting) -> Adjustment | None:
        """The regression that guards the interval, if the weights leave terms out of balance."""
        prepared, adjusted = at.prepared, self.adjusters is at.prepared.regressors
        if self.variance != "corrected" or adjusted or not at.weigher.leaves_imbalance(at.data):
            return None
        regressors = self.regressors_with_adjusters
        # A target that is only a ceiling or a floor is not one to adjust to.
        equalities = np.array([not getattr(term, "side", 0) for term in regressors.terms])
        if (
            at.data.tolerance is not None
            and not prepared.written.narrow(at.data.tolerance)[equalities[: len(prepared.terms)]].any()
        ):
            return None
        return Adjustment(
            at.weigher, regressors.written.terms, regressors.written.widen(equalities), at.data.shift, True
        )

    def _asking(self, at: Weighting, by_part: bool = False) -> Asking:
        measure = self.measure
        if measure.shares is None:
            by_part |= bool(self.statistic.events(self.reading))
        return Asking(measure, self.sampling, self.guard(at), by_part or bool(measure.shares))

    def analyse(self, refit: Weighting | None = None, by_part: bool = False) -> Analysis:
        at = refit or self.weighting
        leverages, arms = at.leverages, self.sampling.arms.codes
        if self.arms is not at.prepared.arms:
            # A row of a small group counts for more in it than in the sample.
            leverages = np.maximum(leverages, at.shares / np.bincount(arms, at.shares)[arms])
        return analyse(at.weigher, at.data, at.fitted, self._asking(at, by_part), leverages)

    def evidence(self, refit: Weighting) -> Evidence:
        return self.analyse(refit).evidence_for(self.variance)

    def analyse_groups(self) -> Analysis:
        """Stacked in the order of the groups' levels."""
        at, sampling, prepared = self.weighting, self.sampling, self.weighting.prepared
        assert prepared.groups is not None and prepared.layout.groups is not None
        if sampling.clusters:
            # Numbered afresh in each group, so that the work does not grow with groups times clusters.
            group = prepared.groups.codes[prepared.layout.rows]
            cells, units = np.unique(group * sampling.clusters + sampling.units, return_inverse=True)
            units = units - np.searchsorted(cells, group * sampling.clusters)
            sampling = replace(sampling, units=units, clusters=padded_rows(units.max().item() + 1))
        asking = self._asking(at)._replace(sampling=sampling)
        found = analyse_groups(at.weigher, at.data, at.fitted, asking, at.leverages)
        return jax.tree.map(lambda part: part[np.argsort(prepared.layout.groups)], found)


@dataclass(frozen=True)
class _Frame:
    """The fit's own table, as the source of a statistic's columns."""

    prepared: Prepared
    arms: Membership

    def numbers(self, column: Any) -> tuple[Hashable, Vector]:
        name, values = self.prepared.rows.numbers(column, "outcome")
        return name, self.prepared.layout.gather(values)


def ask(
    weighting: Weighting,
    outcome: Any,
    cluster: Any = None,
    scale: str | None = None,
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
    check_choice("variance", variance, VARIANCES)
    check_level(level)
    prepared, layout, adjusted = (
        weighting.prepared,
        weighting.prepared.layout,
        adjust is not None and adjust is not False,
    )
    if not weighting.weigher.smooth and cluster is not None:
        raise DataError("Matching has no clustered standard error. Use balance or propensity.")
    arms, statistic = groups or prepared.arms, _as_statistic(weighting, outcome)
    if prepared.estimand == "dose" and (scale not in (None, "difference") or adjusted or statistic.by_arm):
        raise DataError(
            "A dose has no arms to compare, so it takes no scale, adjust, or statistic of each arm."
        )
    if adjusted and not statistic.is_mean:
        raise DataError(f"adjust= is a regression for means, and does not apply to {statistic.name}.")

    contrasts = arms.contrasts if statistic.by_arm else {arms.name: (1,)}
    if contrast is not None:
        check_choice("contrast", contrast, contrasts)
        contrasts = {contrast: contrasts[contrast]}
    sampling = read_sampling(weighting, arms, cluster)
    codes = (
        layout.gather(prepared.variables[arms.name]) if prepared.estimand == "dose" else sampling.arms.codes
    )
    if not isinstance(statistic, Means):  # sums of int8 would wrap around
        codes = codes.astype(np.result_type(codes, int))
    source = _Frame(prepared, replace(sampling.arms, codes=codes))
    measure, reading = statistic.bind(
        source,
        arms.coefficients if not statistic.by_arm else tuple(contrasts.values()),
        scale,
        weighting.size,
    )
    statistic.check(measure, reading, weighting.shares, arms.describe)
    measure = vetted(measure, Weights(weighting.shares, weighting.shares), statistic.name)

    adjusters = read_regressors(prepared, adjust, reading.labels) if adjusted else None
    if adjusters is not None:
        written = adjusters.written
        measure = replace(
            measure, adjustment=Adjustment(weighting.weigher, written.terms, written.considered)
        )
    return Question(
        weighting, statistic, measure, reading, arms, list(contrasts), sampling, level, variance, adjusters
    )


def _as_statistic(weighting: Weighting, outcome: Any) -> Statistic:
    if isinstance(outcome, Statistic):
        return outcome
    listed, prepared = isinstance(outcome, list | tuple | pd.Index), weighting.prepared
    if callable(outcome) or (listed and any(isinstance(one, Statistic) for one in outcome)):
        raise DataError(
            'Ask for one statistic at a time, as in ebjax.Statistic(function, "y"). It may return a dict.'
        )
    several = listed and all(isinstance(name, str) for name in outcome)
    outcomes = list(outcome) if several else [outcome]
    if not outcomes:
        raise DataError("Name at least one outcome.")
    for name in (given for given in outcomes if np.ndim(given) == 0):
        if name == prepared.arms.name:
            raise DataError(f"{name!r} is the treatment, so it cannot be the outcome too.")
        if name in prepared.covariates:
            raise DataError(
                f"The outcome {name!r} is one of the covariates, so the weights were made to remove its difference. "
                f"Refit without it; after a dot in the formula, write `. - {name}`."
            )
    if prepared.estimand == "dose":
        return Slopes(outcomes, several)
    return Means(outcomes, several, weighting.weigher.normalised)


def read_sampling(weighting: Weighting, arms: Arms, cluster: Any) -> Sampling:
    prepared, layout = weighting.prepared, weighting.prepared.layout
    compared = (
        layout.membership if arms is prepared.arms else Membership(arms.codes[layout.rows], len(arms.levels))
    )
    if cluster is None:
        return Sampling(layout.rows, np.int64(len(prepared.rows)), compared)  # type: ignore[arg-type]
    name, clusters = prepared.rows.categories(cluster, "cluster")
    for arm in range(len(arms.levels)):
        codes = clusters.codes[(arms.codes == arm) & (weighting.by_row > 0)]
        if len(codes) and codes.min() == codes.max():
            raise DataError(
                f"All {arms.describe(arm)} are in one cluster of {name!r} ({listing([clusters.levels[codes[0]]])}), "
                "so there is no standard error, by bootstrap either. Leave out cluster= for the estimate alone."
            )
    count = len(clusters.levels)
    return Sampling(clusters.codes[layout.rows], np.int64(count), compared, padded_rows(count))  # type: ignore[arg-type]
