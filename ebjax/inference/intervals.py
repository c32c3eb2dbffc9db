"""Intervals and p-values, on the host, for one analysis or for every replicate of a study.

A t interval is lengthened on the side that the outcome is skewed to. Shares get Wilson's intervals instead,
combined by MOVER (Newcombe; Zou and Donner). Where weights leave imbalance, the interval also spans that of
the estimate adjusted by regression. docs/methods.md has the formulas.
"""

import warnings
from typing import NamedTuple

import numpy as np
lazy from scipy import special

from ebjax.runtime.machine import Vector

# Failures come from one side of the distribution. Beyond this share they could fill both tails of an interval.
MOST_FAILED = 0.05
_NORMAL = 1e12


def critical_value(level: float, freedom: float | Vector) -> Vector:
    z, freedom = special.ndtri((1 + level) / 2), np.asarray(freedom, float)
    # Fisher's series is good to 1e-9 from here on, and takes a study a hundredth of the time.
    many, square = freedom > 12 * z**2 + 30, z**2
    series = [(((79 * square + 776) * square + 1482) * square - 1920) * square / 92160 - 945 / 92160]
    series += [(((3 * square + 19) * square + 17) * square - 15) / 384, ((5 * square + 16) * square + 3) / 96]
    found = np.array(z * np.polyval([*series, (square + 1) / 4, 1], 1 / np.where(many, freedom, np.inf)))
    found[~many] = special.stdtrit(freedom[~many], (1 + level) / 2)
    return found


def natural(values: Vector, scale: str) -> Vector:
    """From the scale on which figures are near normal, which is the log for ratios."""
    with np.errstate(over="ignore"):
        return values if scale == "difference" else np.exp(values)


class Evidence(NamedTuple):
    """All that the interval of each figure is made from, at any level. NaN marks what does not apply."""

    value: Vector
    se: Vector
    freedom: Vector
    plain: Vector  # the standard error that a bootstrap estimates
    skew_down: Vector  # the estimate's skewness, from the arms that pull it each way
    skew_up: Vector
    adjusted: Vector  # the estimate after regression on the terms
    adjusted_se: Vector
    share: Vector  # for a contrast of shares: the first, its effective number of rows, and then the second's
    size: Vector
    other_share: Vector
    other_size: Vector
    correlation: Vector  # of the two shares
    link: Vector  # the place of their scale in `SCALES`
    outside: Vector  # the part of `se` that is a published comparator's

    @classmethod
    def normal(cls, value: Vector, se: Vector) -> Evidence:
        zeros, unknown = np.zeros_like(se), np.full_like(se, np.nan)
        return cls(value, se, zeros + np.inf, se, zeros, zeros, *[unknown] * 9)

    def less(self, published: float, se: float) -> Evidence:
        """Less an independent figure."""
        return self._replace(
            value=self.value - published,
            se=np.hypot(self.se, se),
            adjusted=self.adjusted - published,
            adjusted_se=np.hypot(self.adjusted_se, se),
            outside=np.full_like(self.se, se),
        )

    def limits(self, level: float) -> Vector:
        """(2, ...)"""
        return self._limits_at(critical_value(level, self.freedom))

    def p_value(self) -> Vector:
        """One less the level at which the interval just reaches no effect."""
        low, high = np.full_like(self.se, -30.0), np.full_like(self.se, 15.0)  # logs of critical values
        for _ in range(55):
            limits = self._limits_at(np.exp(middle := (low + high) / 2))
            excluded = (limits[0] > 0) | (limits[1] < 0)
            low, high = np.where(excluded, middle, low), np.where(excluded, high, middle)
        return np.where(
            np.isnan(limits[0]), np.nan, 2 * special.stdtr(np.minimum(self.freedom, _NORMAL), -np.exp(low))
        )

    def table(self, scale: str, level: float) -> dict[str, Vector]:
        low, high = natural(self.limits(level), scale)
        return {
            "estimate": natural(self.value, scale),
            "se": self.se,
            "ci_low": low,
            "ci_high": high,
            "p_value": self.p_value(),
        }

    def widening(self) -> Vector:
        """The factor on a bootstrap's standard error, which shares the asymptotic one's shortfall."""
        return np.divide(self.se, self.plain, out=np.ones_like(self.se), where=self.plain != 0)

    def protected(self, margins: Vector, level: float) -> Vector:
        """A bootstrap's distances (2, ...) down and up to its limits, with all that the default interval adds."""
        critical = critical_value(level, self.freedom)
        margins = (
            margins * self.widening() * critical / critical_value(level, np.inf) * self._stretch(critical)
        )
        own = self._margins(critical)
        return self._spanning(np.where(np.isnan(self.share), margins, np.maximum(margins, own)), own)

    def bootstrapped(self, replicates: Vector, level: float) -> tuple[Evidence, Vector]:
        """With the standard error of these replicates, and their percentile limits; NaN if too many failed."""
        replicates = np.where(np.isfinite(replicates), replicates, np.nan)
        lost = np.where(np.isnan(replicates).mean(axis=0) > MOST_FAILED, np.nan, 0.0)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # about columns of NaN
            low, high = np.nanquantile(replicates, [(1 - level) / 2, (1 + level) / 2], axis=0) + lost
            se = np.nanstd(replicates, axis=0, ddof=1) * self.widening() + lost
        return self._replace(se=se), self._in_range(
            self.protected(np.array([self.value - low, high - self.value]), level)
        )

    def _limits_at(self, critical: Vector) -> Vector:
        margins = self._margins(critical)
        return self._in_range(self._spanning(margins, margins))

    def _stretch(self, critical: Vector) -> Vector:
        """Solves margin^2 = critical^2 (se^2 + skewness se margin): the variance grows toward the long tail."""
        lean = critical * np.array([self.skew_down, self.skew_up]) / 2
        return lean + np.sqrt(1 + lean**2)

    def _margins(self, critical: Vector) -> Vector:
        margins = critical * self.se * self._stretch(critical)
        if np.isnan(self.share).all():
            return margins
        first = _wilson(self.share, self.size, critical, self.link)
        second = np.where(
            np.isnan(self.other_share), 0.0, _wilson(self.other_share, self.other_size, critical, self.link)
        )[::-1]
        with np.errstate(invalid="ignore"):
            combined = (
                first**2
                + second**2
                - 2 * self.correlation * first * second
                + np.nan_to_num(critical * self.outside) ** 2
            )
            return np.where(np.isnan(self.share + self.se), margins, np.sqrt(combined))

    def _spanning(self, margins: Vector, own: Vector) -> Vector:
        """Widened to span the adjusted estimate's interval, which is shaped like the estimate's `own`."""
        with np.errstate(divide="ignore", invalid="ignore"):
            theirs = own * np.where(
                np.isnan(self.share), self.adjusted_se / self.se, np.fmax(self.adjusted_se / self.se, 1.0)
            )
            beyond = theirs + np.array([self.value - self.adjusted, self.adjusted - self.value])
        return np.where(beyond > margins, beyond, margins)

    def _in_range(self, margins: Vector) -> Vector:
        """The limits. Those of a share, or of a difference of two, stay in its range."""
        alone, compared = np.isnan(self.other_share), ~np.isnan(self.outside)
        reach = np.where((self.link == 0) & ~np.isnan(self.share), 1.0 + (compared & ~alone), np.inf)
        least = np.minimum(np.where(alone & ~compared & (reach == 1), 0.0, -reach), self.value)
        return np.clip(
            [self.value - margins[0], self.value + margins[1]], least, np.maximum(reach, self.value)
        )


def _wilson(share: Vector, size: Vector, critical: Vector, link: Vector) -> Vector:
    """The distances down and up from a share to Wilson's limits, on the scale of the link."""
    with np.errstate(divide="ignore", invalid="ignore"):
        pull = critical**2 / size
        centre, half = share + pull / 2, np.sqrt(pull * share * (1 - share) + pull**2 / 4)
        points = np.clip([(centre - half) / (1 + pull), share, (centre + half) / (1 + pull)], 0, 1)
        return np.diff(
            np.where(link == 0, points, np.log(points / np.where(link == 1, 1, 1 - points))), axis=0
        )
