"""Our estimators, as functions of one simulated sample."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ebjax.errors import DataError, check_choice, check_count
from ebjax.inference.influence import VARIANCES
from ebjax.runtime.machine import padded_terms
from ebjax.runtime.programs import is_traced
from ebjax.simulation.sample import Arranged, Sample, SampleSource, floats
from ebjax.solver.search import SOLVERS
from ebjax.solver.terms import Terms
from ebjax.statistics.adjustment import Adjustment
from ebjax.statistics.means import Means
from ebjax.statistics.statistic import SCALES, Measure, Reading, Statistic
from ebjax.weights.entropy import INSIDE, Entropy
from ebjax.weights.layout import ByArm
from ebjax.weights.matching import DISTANCES, Matching
from ebjax.weights.propensity import MODELS, Propensity
from ebjax.weights.weigher import Data, Fitted, Weigher, normalised, unless_failed

_FOCAL_ARM = {"ATT": 1, "ATUT": 0, "ATC": 0, "ATE": None}
Columns = Sequence[int] | None


class Picked(NamedTuple):
    """Some of the arranged columns. They are data, so estimators that differ only in them share programs."""

    places: Array | None  # None for all
    considered: Array

    @classmethod
    def among(cls, arranged: Sequence[int], columns: Sequence[int]) -> Picked:
        if list(columns) == list(arranged):
            return cls(None, np.ones(len(columns), bool))  # type: ignore[arg-type]
        places = [arranged.index(column) for column in columns]
        width = padded_terms(len(places))
        return cls(np.resize(places, width), np.arange(width) < len(places))  # type: ignore[arg-type]

    def of(self, sample: Arranged) -> tuple[ByArm, Array]:
        if self.places is None:
            return sample.terms, sample.origin
        terms = jax.tree.map(lambda dense: dense[self.places] * self.considered[:, None], sample.terms)
        return terms, sample.origin[self.places] * self.considered


class Recipe(NamedTuple):
    """How an estimator makes its data from an arranged sample."""

    weigher: Weigher
    terms: Picked
    known: bool  # whether it reads the true score
    features: Picked | None = None
    tolerance: Array | None = None  # (), a standardised difference
    max_weight: Array | None = None

    def data(self, sample: Arranged) -> Data:
        terms, origin = self.terms.of(sample)
        data = Data(terms, origin, self.terms.considered, 1.0 * sample.present, max_weight=self.max_weight)
        if self.features is not None:
            data = data._replace(
                features=Terms(jnp.hstack([block.dense for block in self.features.of(sample)[0].blocks]))
            )
        if self.tolerance is not None:
            data = data._replace(
                tolerance=self.tolerance * INSIDE * _tolerance_units(data, self.weigher.focal)
            )
        return data._replace(scores=sample.score if self.known else None)

    def measure(
        self,
        template: Measure,
        adjust: Picked | None,
        sample: Arranged,
        columns: tuple[Array, ...],
        fitted: Fitted | None,
    ) -> Measure:
        """`fitted` is of the sample as drawn, without row weights."""
        total = self.weigher.size(self.data(sample), fitted)
        return replace(template, columns=columns, total=total, adjustment=self.adjustment(adjust, sample))

    def adjustment(self, picked: Picked | None, sample: Arranged, guard: bool = False) -> Adjustment | None:
        return (
            None
            if picked is None
            else Adjustment(self.weigher, picked.of(sample)[0], picked.considered, guard)
        )


def _tolerance_units(data: Data, focal: int | None) -> Array:
    """As for a data frame: the SD in the focal arm, or half that pooled, without Bessel's correction if binary."""
    x = jnp.hstack([block.dense for block in data.arms.blocks])
    binary = jnp.all((x == jnp.min(x, 1, keepdims=True)) | (x == jnp.max(x, 1, keepdims=True)), axis=1)
    variances = []
    for block, shares in zip(data.arms.blocks, map(normalised, data.arms.split(data.sampling)), strict=True):
        variance = (block.dense - block.sums(shares)[:, None]) ** 2 @ shares
        variances.append(variance / jnp.where(binary, 1.0, 1 - shares @ shares))
    pooled = (variances[0] + variances[1]) / 2
    return (
        jnp.sqrt(pooled) / 2
        if focal is None
        else jnp.sqrt(jnp.where(variances[focal] > 1e-20 * pooled, variances[focal], pooled))
    )


@dataclass(frozen=True)
class Estimator:
    """A pure function of a `Sample` and row weights. `ebjax.simulate` adds its standard error."""

    weigher: Weigher
    columns: tuple[int, ...] | None
    variance: str
    statistic: Statistic | None = None
    scale: str | None = None
    adjust: tuple[int, ...] | bool = False
    replicates: int = 500
    known: bool = False
    distance_columns: tuple[int, ...] | None = None
    tolerance: float | str | None = None
    max_weight: float | str | None = None
    call: str = field(default="", compare=False)  # as the user wrote it, which a checkpoint knows it by

    def __call__(
        self, sample: Sample, row_weights: Array | None = None, **axes: float
    ) -> Array | dict[str, Array]:
        """The estimate, or a dict of several; NaN if it does not exist. `axes` give the options that it names."""
        is_traced((sample, row_weights))
        with jax.enable_x64(True):
            source, width = SampleSource.of(sample), np.shape(sample.x)[1]
            arranged, (template, reading) = source.arranged(used := self.used(width)), self.bind(source)
            recipe, adjust = self.recipe(used, width, axes)
            data = recipe.data(arranged)._replace(
                row_weights=None if row_weights is None else source.layout.take(floats(row_weights))
            )
            fitted = self.weigher.fit(data)
            as_drawn = fitted if row_weights is None else None
            measure = recipe.measure(template, adjust, arranged, reading.columns, as_drawn)
            values = unless_failed(fitted, measure(self.weigher.weigh(data, fitted)))
            values = values if measure.scale == "difference" else jnp.exp(values)
            return dict(zip(map(str, reading.labels), values, strict=True)) if reading.several else values[0]

    @property
    def axes(self) -> list[str]:
        return [option for option in (self.tolerance, self.max_weight) if isinstance(option, str)]

    def bind(self, source: SampleSource) -> tuple[Measure, Reading]:
        if self.known and source.sample.score is None:
            raise DataError('model="known" needs the true score: return Sample(x, treated, y, score=...).')
        several = isinstance(source.sample.y, Mapping)
        statistic = self.statistic or Means(list(source.sample.outcomes), several, self.weigher.normalised)
        return statistic.bind(source, ((-1, 1),), self.scale, 1.0)

    def _columns(self, width: int) -> list[list[int] | None]:
        """Those of its terms, its distance and its adjustment."""
        own = range(width) if self.columns is None else self.columns
        asked = own, self.distance_columns, own if self.adjust is True else self.adjust or None
        if not all(-width <= column < width for columns in asked for column in columns or ()):
            raise DataError(
                f"columns={[list(one) for one in asked if one]} is out of range: x has {width} columns."
            )
        return [None if columns is None else [column % width for column in columns] for columns in asked]

    def used(self, width: int) -> list[int]:
        return list(dict.fromkeys(column for columns in self._columns(width) for column in columns or ()))

    def guard(self, arranged: Sequence[int], width: int) -> Picked | None:
        """The columns of its terms and its adjustment, unless it adjusts for all of them already."""
        terms, _, adjust = (columns or [] for columns in self._columns(width))
        unguarded = self.variance == "asymptotic" or set(terms) <= set(adjust)
        return None if unguarded else Picked.among(arranged, list(dict.fromkeys(terms + adjust)))

    def recipe(
        self, arranged: Sequence[int], width: int, cell: Mapping[str, Any]
    ) -> tuple[Recipe, Picked | None]:
        terms, features, adjust = (
            None if columns is None else Picked.among(arranged, columns or arranged)
            for columns in self._columns(width)
        )
        assert terms is not None
        limits: list[Any] = []
        for option, value, least in ("tolerance", self.tolerance, 0), ("max_weight", self.max_weight, 1):
            if isinstance(value, str):
                check_choice(f"The axis that {option} names", value, cell)
                value = cell[value]
            if value is not None and not (isinstance(value, Real) and float(value) >= least):
                raise DataError(
                    f"{option} must be a number of at least {least}, or an axis of the grid, not {value!r}."
                )
            limits.append(None if value is None else np.float64(min(value, 1e12)))
        return Recipe(self.weigher, terms, self.known, features, *limits), adjust


def _make(
    weigher: Weigher,
    columns: Columns,
    variance: str,
    statistic: Statistic | None = None,
    scale: str | None = None,
    adjust: Sequence[int] | bool | None = None,
    replicates: int = 500,
) -> Estimator:
    check_choice(
        "variance", variance, (*VARIANCES, "bootstrap") if weigher.smooth else (*VARIANCES, "Abadie-Imbens")
    )
    check_choice("scale", scale, (None, *SCALES))
    check_count("replicates", replicates, 2)
    if statistic is not None and (adjust or not isinstance(statistic, Statistic)):
        raise DataError("statistic must be an ebjax.Statistic, and takes no adjust, which is for means.")
    adjusters = adjust if adjust is True else tuple(adjust or ()) or False
    return Estimator(
        weigher,
        None if columns is None else tuple(columns),
        variance,
        statistic,
        scale,
        adjusters,
        replicates,
    )


def _focal(estimand: str) -> int | None:
    check_choice("estimand", estimand, _FOCAL_ARM)
    return _FOCAL_ARM[estimand]


def _remembering_its_call[**P](make: Callable[P, Estimator]) -> Callable[P, Estimator]:
    @functools.wraps(make)
    def made(*arguments: P.args, **options: P.kwargs) -> Estimator:
        return replace(
            make(*arguments, **options), call=f"{make.__name__} {arguments} {sorted(options.items())}"
        )

    return made


@_remembering_its_call
def entropy(
    estimand: str = "ATT",
    *,
    columns: Columns = None,
    variance: str = "corrected",
    solver: str = "newton",
    tolerance: float | str | None = None,
    max_weight: float | str | None = None,
    **options: Any,
) -> Estimator:
    """Entropy balancing on the means of `columns` of `x`, or of all of them.

    Args:
        variance: "corrected", "asymptotic", or "bootstrap" for the interval of `Fit.bootstrap`.
        tolerance, max_weight: As in `balance`. A string names an axis of the grid.
        options: The `statistic` to estimate; the `scale`; the columns to `adjust` for, or True for its own;
            and the `replicates` of a bootstrap. Every estimator takes them.
    """
    check_choice("solver", solver, SOLVERS)
    made = _make(Entropy(_focal(estimand), solver), columns, variance, **options)
    return replace(made, tolerance=tolerance or None, max_weight=max_weight)


@_remembering_its_call
def propensity(
    estimand: str = "ATT",
    model: str = "logit",
    *,
    columns: Columns = None,
    variance: str = "corrected",
    normalise: bool = True,
    **options: Any,
) -> Estimator:
    """Propensity weighting. `model` is "logit", "probit", "cells" or "known"; "ATO" is the overlap effect."""
    check_choice("model", model, MODELS)
    overlap = estimand == "ATO"
    weigher = Propensity(None if overlap else _focal(estimand), MODELS[model], overlap, normalise)
    return replace(_make(weigher, columns, variance, **options), known=model == "known")


@_remembering_its_call
def matching(
    estimand: str = "ATT",
    model: str | None = "logit",
    *,
    columns: Columns = None,
    variance: str = "Abadie-Imbens",
    distance: str | None = None,
    distance_columns: Columns = None,
    **options: Any,
) -> Estimator:
    """Matching on the score from `columns`, or, given a `distance`, on those columns themselves.

    `distance` is "mahalanobis" or "diagonal". With `distance_columns` too, it is taken over them and the
    score. The standard error is always Abadie and Imbens's. With `variance="asymptotic"` the interval is the
    normal one about it, without the default's protections.
    """
    check_choice("model", model, (*MODELS, None))
    check_choice("distance", distance, (*DISTANCES, None) if model else DISTANCES)
    score = MODELS[model] if model and (distance is None or distance_columns is not None) else None
    if distance_columns is not None and (columns is None or distance is None or score is None):
        raise DataError("distance_columns needs a distance, a model, and the columns for the score.")
    made = _make(Matching(_focal(estimand), score, distance), columns, variance, **options)
    features = None if distance_columns is None else tuple(distance_columns)
    return replace(made, known=score is not None and model == "known", distance_columns=features)


@_remembering_its_call
def regression(*, columns: Columns = None, variance: str = "corrected", **options: Any) -> Estimator:
    """Regression on the treatment dummy alone, which is the difference of means, unless told to `adjust`."""
    if columns is not None and options.get("adjust") is not True:
        raise DataError(
            "regression uses its columns only with adjust=True. Add that, or leave them out for a difference of means."
        )
    return _make(Weigher(), columns if options.get("adjust") is True else (), variance, **options)
