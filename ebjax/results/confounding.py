"""Hidden confounding of a given strength: bounds on the effect, and where they reach no effect."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.optimize import brentq

from ebjax.errors import DataError
from ebjax.inference.bounds import ACROSS_A_POLE, AT_A_POLE, Confounding, bounds
from ebjax.inference.sharp_bounds import sharp_bounds
from ebjax.results.effect import Effect
from ebjax.results.resampling import Plan
from ebjax.results.search import Found, Search, separate_cells
from ebjax.results.weighting import Weighting
from ebjax.runtime.machine import Vector
from ebjax.runtime.programs import Program
from ebjax.weights.response import WithResponse
from ebjax.weights.weigher import Within

_STRONGEST = 1000.0
_MOST_PEAKS = 10
_TOUCHING = 1e-3  # of the estimate: no effect, for a figure that cannot pass 0
_SAME_HEIGHT = 1e-6  # of the estimate
_JUST_BEFORE = 0.999  # times a breakdown strength, at which the bounds must still exclude no effect
_SOON_AFTER = 2  # times the strength that touches, by which a bound that crosses has done so
_NEARLY_A_POLE = 1e100  # a quantile may lie part of the way to `AT_A_POLE`, but still beyond any real figure
_SIGNS = (-1.0, 1.0)
_PROGRAMS = {False: Program(bounds), True: Program(sharp_bounds)}


def check_strengths(strengths: ArrayLike) -> Vector:
    values = np.atleast_1d(np.asarray(strengths, float))
    if not len(values) or not np.all((values >= 1) & np.isfinite(values)):
        raise DataError(
            f"A strength is a factor on the odds, of 1 (no confounding) or more, not {strengths!r}."
        )
    return values


@dataclass(frozen=True)
class MarginalModel:
    """Bounds are (strengths, 2), and on the log scale for ratios."""

    effect: Effect
    sharp: bool
    _searched: dict[tuple[float, float], Found] = field(default_factory=dict)  # by strength and sign

    def __post_init__(self) -> None:
        question = self.effect._question
        if question.weighting.prepared.estimand == "dose":
            raise DataError("The bounds move the odds of being in an arm, so they do not cover a dose.")
        if not question.weighting.weigher.normalised:
            raise DataError(
                "The bounds renormalise the weights, so they do not cover Horvitz-Thompson weights."
            )
        if self.sharp and not self.exact:
            raise DataError("The sharp bounds are for means without adjust=. Use the plain ones.")

    @property
    def exact(self) -> bool:
        """Whether the figure has one peak, so that one climb reaches each bound."""
        return self.effect._question.statistic.is_mean and self.effect._question.adjusters is None

    def bounds(self, strengths: ArrayLike) -> Vector:
        grid = check_strengths(strengths)
        if not self.exact:
            found = [[sign * self._highest(one, sign) for sign in _SIGNS] for one in grid]
            return _infinite_at_poles(np.array(found))
        # One by one, so that any grid shares one compilation.
        models = (self._model._replace(strengths=one) for one in grid[:, None])
        return np.vstack([_PROGRAMS[self.sharp](model, self._weighting.weights) for model in models])

    def intervals(self, strengths: ArrayLike, plan: Plan) -> Vector:
        """Percentile intervals of the bounds, widened as the effect's own bootstrap would be."""
        question = self.effect._question
        grid = check_strengths(strengths)
        found = self.bounds(grid)
        model = self._model._replace(strengths=grid)
        if not self.exact:  # a replicate's peaks are near the sample's
            starts = [[self._found(one, sign).starts for sign in _SIGNS] for one in grid]
            model = model._replace(starts=np.array(starts))
        results = plan.run(self._weighting, question.sampling, _PROGRAMS[self.sharp].function, model)
        tail = (1 - question.level) / 2
        low = np.nanquantile(results[..., 0], tail, axis=0)
        high = np.nanquantile(results[..., 1], 1 - tail, axis=0)
        found = np.clip(found, -AT_A_POLE, AT_A_POLE)
        margins = np.array([found[:, 0] - low, high - found[:, 1]])
        widths = self.effect._evidence.protected(margins, question.level).T
        limits = np.where(np.abs(found) == AT_A_POLE, found, found + widths * [-1, 1])
        return _infinite_at_poles(limits)

    def breakdown(self, plan: Plan | None) -> float:
        """The least strength at which the bounds, or given a `plan` their interval, include no effect."""
        side = 0 if self.effect._evidence.value[0] > 0 else 1  # the bound that is nearer to no effect
        sign = _SIGNS[side]
        if plan is not None:
            return self._reaching_no_effect(
                lambda strength: sign * self.intervals(strength, plan)[0, side], 1e-3
            )
        if self.exact:
            return self._reaching_no_effect(lambda strength: sign * self.bounds(strength)[0, side], 1e-8)
        return self._searched_breakdown(sign)

    def _searched_breakdown(self, sign: float) -> float:
        """Follow the known peaks to no effect, and search in full only there. A higher peak gets there sooner."""
        halfway = np.full(len(self._model.movable), 0.5)
        starts = {toward: [halfway] for toward in self._sides_that_bear_on(sign)}

        def height(strength: float) -> float:
            peaks = {}
            for toward, known in starts.items():
                values = [self._search.climb(strength, toward, start).value for start in known]
                peaks[toward] = float(np.fmax.reduce(values))
            return _allowing_for_poles(peaks, sign)

        for _ in range(_MOST_PEAKS):
            strength = self._reaching_no_effect(height, 1e-8)
            tried = min(strength, _STRONGEST)
            to_beat = max(height(tried), -self._slack) + _SAME_HEIGHT * abs(self._search.estimate)
            has_higher_peak = self._highest(tried, sign) > to_beat
            if not has_higher_peak:
                break
            for toward, known in starts.items():
                known.append(self._found(tried, toward).starts[0])

        # A peak beyond a pole cannot be followed: it is lost, and found again later than it first appeared.
        just_before = max(_JUST_BEFORE * tried, 1.0)
        if self._model.of_a_users_statistic and self._highest(just_before, sign) > 0:
            return self._reaching_no_effect(lambda strength: self._highest(strength, sign), 1e-4)
        return strength

    def _reaching_no_effect(self, height: Callable[[float], float], precision: float) -> float:
        """The strength at which `height` crosses 0; or if it never does, at which it comes within the slack."""
        if not self._slack:
            return _least_strength(height, precision)
        touching = _least_strength(lambda strength: height(strength) + self._slack, max(precision, 1e-4))
        crosses = np.isfinite(touching) and height(_SOON_AFTER * touching) > self._slack
        return _least_strength(height, precision) if crosses else touching

    @cached_property
    def _slack(self) -> float:
        """How near to 0 is no effect. A user's statistic, such as an absolute difference, may be unable to pass it."""
        return (
            _TOUCHING * abs(float(self.effect._evidence.value[0]))
            if self._model.of_a_users_statistic
            else 0.0
        )

    @cached_property
    def _weighting(self) -> Weighting:
        """One whose weights say which part of each is the odds of treatment."""
        fitted = self.effect._question.weighting
        prepared, weigher = fitted.prepared, fitted.weigher
        if "observed" not in prepared.rows.roles or prepared.arms.focal is not None:
            return fitted
        if isinstance(weigher, Within):
            weigher = replace(weigher, inner=WithResponse(None, weigher.inner))
        else:
            weigher = WithResponse(None, weigher)
        weighting = Weighting.run(prepared, weigher, fitted.data)
        if not weighting.converged:
            raise DataError(
                "The bounds must tell the odds of treatment from the chance of being observed, but an arm's observed "
                "rows cannot be balanced to that arm's own means. Coarsen the terms, or use the ATT and the ATUT."
            )
        return weighting

    @cached_property
    def _model(self) -> Confounding:
        question = self.effect._question
        prepared = question.weighting.prepared
        movable = prepared.layout.arms != prepared.arms.focal
        cells = None if self.exact else separate_cells(question)
        return Confounding(question.measure, question.weighting.data.terms, movable, cells)

    @cached_property
    def _search(self) -> Search:
        estimate = float(self.effect._evidence.value[0])
        return Search(self.effect._question, self._model, self._weighting.weights, estimate)

    def _sides_that_bear_on(self, sign: float) -> tuple[float, ...]:
        """A climb toward one bound may be the only one to meet a pole, beyond which lies the other."""
        return _SIGNS if self._model.of_a_users_statistic else (sign,)

    def _highest(self, strength: float, sign: float) -> float:
        """Of the figure times `sign`."""
        peaks = {toward: self._found(strength, toward).value for toward in self._sides_that_bear_on(sign)}
        return _allowing_for_poles(peaks, sign)

    def _found(self, strength: float, sign: float) -> Found:
        if (strength, sign) not in self._searched:
            self._searched[strength, sign] = self._search.highest(strength, sign)
        return self._searched[strength, sign]


def _allowing_for_poles(peaks: dict[float, float], sign: float) -> float:
    """The peak for `sign`, among `peaks` by sign."""
    return AT_A_POLE if any(peak >= ACROSS_A_POLE for peak in peaks.values()) else float(peaks[sign])


def _infinite_at_poles(limits: Vector) -> Vector:
    return np.where(np.abs(limits) > _NEARLY_A_POLE, np.copysign(np.inf, limits), limits)


def _least_strength(height: Callable[[float], float], precision: float) -> float:
    """At which `height`, which rises with the strength, reaches 0."""
    at_log = cache(lambda log_strength: min(height(np.exp(log_strength)), AT_A_POLE))
    low = 0.0
    high = np.log(2.0)
    if at_log(low) >= 0:
        return 1.0
    while at_log(high) < 0:
        if high >= np.log(_STRONGEST):
            return np.inf
        low = high
        high = 2 * high
    return float(np.exp(brentq(at_log, low, high, xtol=precision)))
