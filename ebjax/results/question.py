"""What is asked of a fit: the statistic, contrasts, sampling and scale, checked and laid out."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, product
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array

from ebjax.errors import DataError, check_choice, check_level, listing
from ebjax.frames.arms import Arms
from ebjax.frames.columns import count
from ebjax.frames.prepare import crossed_index, level_index, read_regressors
from ebjax.frames.term_values import Regressors
from ebjax.inference.influence import VARIANCES, Analysis, Asking, analyse, analyse_groups
from ebjax.inference.intervals import Evidence
from ebjax.inference.sampling import Sampling, Strata
from ebjax.inference.vetting import vetted
from ebjax.results.outcomes import as_statistic
from ebjax.results.source import Frame
from ebjax.results.weighting import Weighting
from ebjax.runtime.capture import Capture
from ebjax.runtime.machine import Vector, padded_rows
from ebjax.statistics.adjustment import Adjustment
from ebjax.statistics.means import Means
from ebjax.statistics.statistic import Measure, Reading, Statistic
from ebjax.weights.layout import Membership
from ebjax.weights.weigher import Within

_DUST = 1e-6  # of a standard error: what the solver's tolerance leaves of one that the weights remove
_SCALE_NAMES = {"difference": "", "ratio": ", as a ratio", "odds_ratio": ", as an odds ratio"}


@dataclass(frozen=True, eq=False)
class Question:
    weighting: Weighting
    statistic: Statistic
    measure: Measure
    reading: Reading
    arms: Arms  # those compared: the weighting's, or groups within a calibrated sample
    contrasts: list[Any]
    sampling: Sampling
    level: float
    variance: str
    adjusters: Regressors | None = None
    gaps: bool = False  # whether an outcome is missing in a row that other constraints could give weight

    @property
    def index(self) -> pd.Index | None:
        """The labels of the figures; None for a single one."""
        names, several = self.reading.labels, self.reading.several
        if not self.arms.compared:
            levels = level_index(self.contrasts, self.arms.name)
            return crossed_index(levels, pd.Index(names, name="outcome")) if several else levels
        if len(self.contrasts) == 1:
            return pd.Index(names, name="outcome", tupleize_cols=False) if several else None
        if not several:
            return pd.Index(self.contrasts, name="contrast")
        return pd.MultiIndex.from_product([self.contrasts, names], names=["contrast", "outcome"])

    @property
    def labels(self) -> pd.Index:
        """The same, for the rows of a table."""
        return pd.Index(self.reading.labels, name="outcome") if self.index is None else self.index

    @property
    def reported_arms(self) -> list[int]:
        """Of figures that are each of one domain: which."""
        return np.argmax(self.measure.contrasts, axis=1).tolist()

    @property
    def each_outcome(self) -> list[Any]:
        """What to ask for, to have the outcomes of a list, or the levels of a categorical, one at a time."""
        if not self.statistic.is_mean:
            return [self.statistic]
        covariates = self.weighting.prepared.covariates
        return [one for one in self.statistic.columns if not (isinstance(one, str) and one in covariates)]

    def labelled(self, values: Vector, name: str) -> Any:
        """A float for a single figure, and else a Series."""
        return float(values[0]) if self.index is None else pd.Series(values, self.index, name=name, copy=True)

    @property
    def title(self) -> str:
        estimand, statistic = self.weighting.prepared.estimand, self.statistic
        what = statistic.title(", ".join(map(str, self.reading.labels)), self.arms.name)
        what += f" ({self.reading.labels[0]})" * (self.measure.picked is not None and not statistic.by_arm)
        if not statistic.by_arm:
            return what if estimand in ("dose", "calibration") else f"{what}, under {estimand} weights"
        if len(self.arms.levels) == 1 or not self.arms.compared:
            return f"Weighted {'mean of ' * statistic.is_mean}{what}"
        kind = "Effect" if estimand == "calibration" else estimand
        return f"{kind} of {self.arms.name} on {what}{_SCALE_NAMES[self.measure.scale]}"

    @property
    def clustered(self) -> bool:
        sampling = self.sampling
        return bool(
            sampling.clusters
            and (sampling.strata is None or sampling.count < len(self.weighting.prepared.rows))
        )

    @property
    def units(self) -> str:
        """What was sampled, for a note."""
        strata = self.sampling.strata
        units = count(int(self.sampling.count), "cluster") if self.clustered else "rows"
        return units if strata is None else f"{units} in {strata.codes.max() + 1:,} strata"

    def single(self, purpose: str) -> Question:
        """Of one figure: among a model's coefficients, the treatment's."""
        if self.index is None:
            return self
        name, labels = self.arms.name, self.reading.labels
        if len(self.labels) == 1 and self.arms.compared:
            return replace(self, reading=self.reading._replace(several=False))
        if self.statistic.is_mean and len(labels) > 1:
            raise DataError(f"{purpose} is of one effect: name one outcome, of {listing(labels)}.")
        own = [
            place
            for place, label in enumerate(labels)
            if re.fullmatch(rf"{re.escape(name)}(\[[^:]*\])?", str(label))
        ]
        if len(own) != 1 or self.statistic.by_arm:
            choices = self.contrasts if self.statistic.is_mean or len(self.contrasts) > 1 else labels
            has_figures = len(labels) > 1 or self.measure.picked is not None
            if self.statistic.by_arm and has_figures and len(self.arms.contrasts) > 1:
                choices = list(product(self.contrasts, labels))
            raise DataError(f"{purpose} is of one effect: name one outcome, and one contrast= of {choices}.")
        measure, reading = _picked(self.measure, self.reading, own[0])
        return replace(self, measure=measure, reading=reading)

    @cached_property
    def shared_terms(self) -> tuple[Vector, Vector]:
        """The terms that are both adjusters and the fit's own: their positions among each."""
        own = {name: position for position, name in enumerate(self.weighting.prepared.names)}
        terms = [] if self.adjusters is None else self.adjusters.terms
        pairs = [(position, own[term.name]) for position, term in enumerate(terms) if term.name in own]
        among_adjusters, among_own = np.array(pairs, int).reshape(-1, 2).T
        return among_adjusters, among_own

    def require_outcomes_everywhere(self, change: str) -> None:
        if self.gaps:
            raise DataError(
                f"{change} would give weight to rows whose outcome is missing. Fit with observed=."
            )

    @property
    def calls_python(self) -> bool:
        """Whether the statistic runs code that could not be captured, and so must not be run later."""
        return isinstance(self.measure.function, Capture) and self.measure.function.calls_python

    def require_captured(self, purpose: str) -> None:
        if self.calls_python:
            raise DataError(
                f"{purpose} runs the statistic later, and {self.statistic.name} calls back to Python, which may have "
                "changed by then. Write it with jax.numpy alone."
            )

    def why_undefined(self, measure: Measure, reading: Reading, parts: Array) -> str:
        """Why a figure is not finite, in the whole sample or in a subgroup."""
        if measure.adjustment is not None and np.isnan(np.asarray(parts)).any():
            return (
                "A term of adjust does not vary in one arm, yet differs from the target population there, "
                "so the regression cannot reach that population. Drop or coarsen the term."
            )
        return self.statistic.undefined(measure, reading, parts)

    def by_construction(self, analysis: Analysis, evidence: Evidence) -> Vector:
        """The figures that the constraints fix, so that no sample could give another. They may be stacked."""
        se = np.hypot(evidence.plain, np.nan_to_num(evidence.outside))
        level = np.fmax.reduce(np.abs(analysis.parts), axis=-2)
        # An outcome that is constant in each arm has only round-off for either standard error.
        size = np.tile(level, len(self.contrasts)) if self.measure.scale == "difference" else 1.0
        fixed = (se < _DUST * analysis.fixed_weights_se) & (analysis.fixed_weights_se > 1e-12 * size)
        if not self.statistic.is_mean:
            return fixed
        # A constant, or a sum of the adjusters, has no error under fixed weights either.
        spread = np.array([np.std(y[:: len(y) // 10_000 + 1]) for y in self.measure.columns])
        dust = _DUST * spread + 1e-13 * level
        if self.measure.scale != "difference":
            dust = np.divide(dust, level, out=np.zeros_like(dust), where=level > 0)
        return fixed | (np.maximum(np.abs(evidence.value), se) <= np.tile(dust, len(self.contrasts)))

    def columns(self, evidence: Evidence, by_construction: Vector) -> dict[str, Vector]:
        """Of a table of the figures."""
        table = evidence.table(self.measure.scale, self.level)
        return table | {"p_value": np.where(by_construction, np.nan, table["p_value"])}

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
        equalities = np.array([not term.side for term in regressors.terms])
        if (
            at.data.tolerance is not None
            and not prepared.written.narrow(at.data.tolerance)[equalities[: len(prepared.terms)]].any()
        ):
            return None
        terms = at.data.terms if regressors is prepared.regressors else regressors.written.terms
        return Adjustment(at.weigher, terms, regressors.written.widen(equalities), True)

    def _asking(self, at: Weighting, by_part: bool = False) -> Asking:
        measure = self.measure
        if measure.shares is None:
            by_part |= bool(self.statistic.events(self.reading))
        return Asking(measure, self.sampling, self.guard(at), by_part or bool(measure.shares))

    def analyse(self, refit: Weighting | None = None, by_part: bool = False) -> Analysis:
        at = refit or self.weighting
        return analyse(at.weigher, at.data, at.fitted, self._asking(at, by_part), self._leverages(at))

    def _leverages(self, at: Weighting, groups: Vector | int = 0) -> Vector:
        """Where arms are compared within a calibrated sample, a row counts for more in its arm than in the whole."""
        if self.arms is at.prepared.arms:
            return at.leverages
        cells = groups * len(self.arms.levels) + self.sampling.arms.codes.astype(int)
        totals = np.bincount(cells, at.shares)[cells]
        return np.maximum(at.leverages, at.shares / np.where(totals > 0, totals, 1.0))

    def evidence(self, refit: Weighting) -> Evidence:
        return self.analyse(refit).evidence_for(self.variance)

    def analyse_groups(self) -> Analysis:
        """Stacked in the order of the groups' levels."""
        at, sampling, prepared = self.weighting, self.sampling, self.weighting.prepared
        assert (
            prepared.groups is not None
            and prepared.layout.groups is not None
            and isinstance(at.weigher, Within)
        )
        order = np.argsort(prepared.layout.groups)
        group = prepared.groups.codes[prepared.layout.rows]
        if sampling.clusters:
            # Numbered afresh in each group, so that the work does not grow with groups times clusters.
            cells, units = np.unique(group * sampling.clusters + sampling.units, return_inverse=True)
            units = units - np.searchsorted(cells, group * sampling.clusters)
            sampling = replace(sampling, units=units, clusters=padded_rows(units.max().item() + 1))
        asking = self._asking(at)._replace(sampling=sampling)
        found = analyse_groups(at.weigher, at.data, at.fitted, asking, self._leverages(at, group))
        return jax.tree.map(lambda part: part[order], found)


def ask(
    weighting: Weighting,
    outcome: Any,
    cluster: Any = None,
    scale: str | None = None,
    adjust: Any = None,
    level: float = 0.95,
    variance: str = "corrected",
    groups: Arms | None = None,
    contrast: Any = None,
    strata: Any = None,
    **unknown: Any,
) -> Question:
    """`groups` are arms to compare within one calibrated sample. `contrast` picks one of several figures."""
    if unknown:
        raise DataError(
            f"{listing(unknown)} is not an option here. Try cluster, strata, scale, adjust, level or variance."
        )
    check_choice("variance", variance, VARIANCES)
    check_level(level)
    prepared, layout, adjusted = (
        weighting.prepared,
        weighting.prepared.layout,
        adjust is not None and adjust is not False,
    )
    if not weighting.weigher.smooth and not (cluster is None and strata is None):
        raise DataError("Matching has no clustered or stratified standard error. Use balance or propensity.")
    arms, statistic = groups or prepared.arms, as_statistic(weighting, outcome)
    if prepared.estimand == "dose" and (scale not in (None, "difference") or adjusted or statistic.by_arm):
        raise DataError(
            "A dose has no arms to compare, so it takes no scale, adjust, or statistic of each arm."
        )
    if not arms.compared and not statistic.by_arm:
        raise DataError(
            f"by= here is for means and survival. For {statistic.name} in each level, calibrate with by=."
        )
    if adjusted and not statistic.is_mean:
        raise DataError(f"adjust= is a regression for means, and does not apply to {statistic.name}.")

    contrasts = arms.contrasts if statistic.by_arm else {arms.name: (1,)}
    comparison, figure = _read_contrast(contrast, list(contrasts) if statistic.by_arm else [])
    if comparison is not None:
        contrasts = {comparison: contrasts[comparison]}
    sampling = read_sampling(weighting, arms, cluster, strata)
    codes = (
        layout.gather(np.asarray(prepared.variables[arms.name]))
        if prepared.estimand == "dose"
        else sampling.arms.codes
    )
    if not isinstance(statistic, Means):  # sums of int8 would wrap around
        codes = codes.astype(np.result_type(codes, int))
    source = Frame(weighting, replace(sampling.arms, codes=codes), arms)
    measure, reading = statistic.bind(
        source,
        arms.coefficients if not statistic.by_arm else tuple(contrasts.values()),
        scale,
        weighting.size,
    )
    statistic.check(measure, reading, weighting.shares, arms.describe)
    in_runs = statistic.by_arm and arms is prepared.arms  # whether it meets one arm's slots at a time
    sizes = [size for own in layout.sizes_in_groups() for size in (own if in_runs else [sum(own)])]
    measure = vetted(statistic, measure, weighting.shares, sizes)

    if figure is not None and (figure not in list(contrasts) or figure in reading.labels):
        figures = reading.labels if reading.several and not statistic.is_mean else []
        comparisons = contrasts if statistic.by_arm and comparison is None else ()
        check_choice("contrast", figure, [*figures, *comparisons])
        measure, reading = _picked(measure, reading, figures.index(figure))

    adjusters = read_regressors(prepared, adjust, reading.labels) if adjusted else None
    if adjusters is not None:
        written = adjusters.written
        measure = replace(
            measure, adjustment=Adjustment(weighting.weigher, written.terms, written.considered)
        )
    return Question(
        weighting,
        statistic,
        measure,
        reading,
        arms,
        list(contrasts),
        sampling,
        level,
        variance,
        adjusters,
        source.gaps,
    )


def _read_contrast(contrast: Any, comparisons: list[Any]) -> tuple[Any, Any]:
    """One of the `comparisons` of arms, and one of the statistic's figures. Either may be None."""
    if contrast in comparisons:
        return contrast, None
    if isinstance(contrast, list | tuple) and len(contrast) == 2 and contrast[0] in comparisons:
        return contrast[0], contrast[1]
    return None, contrast


def _picked(measure: Measure, reading: Reading, place: int) -> tuple[Measure, Reading]:
    return replace(measure, picked=place), reading._replace(labels=[reading.labels[place]], several=False)


def read_sampling(weighting: Weighting, arms: Arms, cluster: Any, strata: Any) -> Sampling:
    prepared, layout = weighting.prepared, weighting.prepared.layout
    compared = (
        layout.membership if arms is prepared.arms else Membership(arms.codes[layout.rows], len(arms.levels))
    )
    rows = Sampling(layout.rows, np.int64(len(prepared.rows)), compared, target=prepared.target_rows)
    if cluster is None and strata is None:
        return rows
    units = np.arange(len(prepared.rows))
    if cluster is not None:
        name, (units, levels, _) = prepared.rows.categories(cluster, "cluster")
    if strata is not None:
        # A cluster's number is often reused in each stratum.
        label, found = prepared.rows.categories(strata, "strata")
        cells, units = np.unique(found.codes.astype(int) * len(units) + units, return_inverse=True)
        sizes = np.bincount(cells // len(units))
        if (sizes < 2).any():
            raise DataError(
                f"The stratum {listing(compress(found.levels, sizes < 2))} of {label!r} has one "
                f"{'row' if cluster is None else 'cluster'}, which gives no variance. Merge it with a similar stratum."
            )
        sizes = np.pad(1.0 * sizes, (0, padded_rows(len(sizes)) - len(sizes)), constant_values=2)
        rows = replace(rows, strata=Strata(found.codes[layout.rows].astype(int), sizes))
    for arm in range(len(arms.levels)) if cluster is not None and arms.compared else ():
        codes = units[(arms.codes == arm) & (weighting.by_row > 0)]
        if len(codes) and codes.min() == codes.max():
            which = f" ({listing([levels[codes[0]]])})" if strata is None else ""
            raise DataError(
                f"All {arms.describe(arm)} are in one cluster of {name!r}{which}, "
                "so there is no standard error, by bootstrap either. Leave out cluster= for the estimate alone."
            )
    drawn = units.max().item() + 1
    return replace(rows, units=units[layout.rows], count=np.int64(drawn), clusters=padded_rows(drawn))
