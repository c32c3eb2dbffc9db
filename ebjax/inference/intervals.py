"""Intervals and p-values, on the host, for one analysis or for every replicate of a study."""

import warnings
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ebjax.inference.influence import Analysis
from ebjax.runtime.machine import Vector

# Failures come from one side of the distribution. Beyond this share they could fill both tails of an interval.
MOST_FAILED = 0.05
_NORMAL = 1e12


def critical_value(level: float | Vector, freedom: float | Vector) -> Vector:
    from scipy import special

    return special.stdtrit(np.minimum(freedom, _NORMAL), (1 + level) / 2)


def natural(values: Vector, scale: str) -> Vector:
    """From the scale on which figures are near normal, which is the log for ratios."""
    with np.errstate(over="ignore"):
        return values if scale == "difference" else np.exp(values)


class Evidence(NamedTuple):
    """All that the interval of each figure is made from."""

    value: Vector
    se: Vector
    freedom: Vector
    plain: Vector  # the standard error that a bootstrap estimates

    @classmethod
    def normal(cls, value: Vector, se: Vector) -> "Evidence":
        return cls(value, se, np.full_like(se, np.inf), se)

    @classmethod
    def of(cls, analysis: Analysis, variance: str) -> "Evidence":
        """The analysis may be stacked, or traced."""
        xp, corrected = jnp if isinstance(analysis.values, Array) else np, variance == "corrected"
        se = xp.sqrt(xp.diagonal(getattr(analysis, variance).figures, 0, -2, -1))
        return cls(
            analysis.values,
            se,
            analysis.freedom if corrected else xp.full_like(se, np.inf),
            xp.sqrt(analysis.plain) if corrected else se,
        )

    def limits(self, level: float) -> tuple[Vector, Vector]:
        margin = critical_value(level, self.freedom) * self.se
        return self.value - margin, self.value + margin

    def widening(self, level: float) -> tuple[Vector, Vector]:
        """The factors on a bootstrap's se and on its interval, which share the asymptotic variance's shortfall."""
        factor = np.divide(self.se, self.plain, out=np.ones_like(self.se), where=self.plain != 0)
        return factor, factor * critical_value(level, self.freedom) / critical_value(level, np.inf)

    def bootstrapped(self, replicates: Vector, level: float) -> tuple["Evidence", Vector]:
        """With the standard error of these replicates, and their percentile limits; NaN if too many failed."""
        replicates = np.where(np.isfinite(replicates), replicates, np.nan)
        lost = np.where(np.isnan(replicates).mean(axis=0) > MOST_FAILED, np.nan, 0.0)
        on_se, on_limits = self.widening(level)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # about columns of NaN
            ends = np.nanquantile(replicates, [(1 - level) / 2, (1 + level) / 2], axis=0)
            se = np.nanstd(replicates, axis=0, ddof=1) * on_se + lost
        return self._replace(se=se), self.value + (ends - self.value) * on_limits + lost

    def p_value(self) -> Vector:
        from scipy import special

        with np.errstate(divide="ignore", invalid="ignore"):
            return 2 * special.stdtr(np.minimum(self.freedom, _NORMAL), -np.abs(self.value / self.se))

    def table(self, scale: str, level: float) -> dict[str, Vector]:
        low, high = self.limits(level)
        shown = {"estimate": self.value, "se": self.se, "ci_low": low, "ci_high": high}
        return {name: x if name == "se" else natural(x, scale) for name, x in shown.items()} | {
            "p_value": self.p_value()
        }
