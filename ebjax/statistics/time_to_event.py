"""Kaplan-Meier survival, its restricted mean, and Cox's hazard ratio: cumulative sums over the event times."""

from collections.abc import Callable, Hashable
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from ebjax.errors import DataError, listing
from ebjax.runtime.machine import Vector, padded_terms
from ebjax.solver.implicit import minimum_of
from ebjax.statistics.statistic import Measure, Reading, Source, Statistic


def _risk_sets(
    weights: Array, arm: Array | int, arms: int, time: Array, event: Array, times: Array | None
) -> tuple[Array, Array, Array]:
    """The event times in order, and at each the weight (times, arms) that is at risk and that has the event."""
    times = jnp.sort(jnp.where(event > 0, time, jnp.inf)) if times is None else times
    cells, size = jnp.searchsorted(times, time, side="right") * arms + arm, (len(times) + 1) * arms
    leaving, events = (
        jax.ops.segment_sum(mass, cells, size)[arms:].reshape(-1, arms) for mass in (weights, weights * event)
    )
    return times, jnp.cumsum(leaving[::-1], axis=0)[::-1], events


def _curve(weights: Array, time: Array, event: Array, times: Array | None) -> tuple[Array, Array]:
    """The event times, and survival before the first and after each."""
    times, at_risk, events = _risk_sets(weights, 0, 1, time, event, times)
    return times, jnp.cumprod(jnp.append(1.0, 1 - events / jnp.where(at_risk > 0, at_risk, 1.0)))


def _survival(
    weights: Array, _arm: Array, time: Array, event: Array, *, at: Array, derived: Array | None = None
) -> Array:
    times, curve = _curve(weights, time, event, derived)
    return curve[jnp.searchsorted(times, at, side="right")]


def _rmst(
    weights: Array, _arm: Array, time: Array, event: Array, *, at: Array, derived: Array | None = None
) -> Array:
    times, curve = _curve(weights, time, event, derived)
    return jnp.diff(jnp.minimum(jnp.hstack([0.0, times, jnp.inf]), at[:, None])) @ curve


def _hazard_ratio(
    weights: Array, arm: Array, time: Array, event: Array, *, contrasts: Array, derived: Array | None = None
) -> Array:
    arms = contrasts.shape[1]
    sets = _risk_sets(weights / jnp.sum(weights), arm, arms, time, event, derived)[1:]
    return jnp.exp(contrasts[:, 1:] @ minimum_of(_partial_loss, sets, jnp.zeros(arms - 1)))


def _partial_loss(logs: Array, sets: tuple[Array, Array]) -> Array:
    """Cox's, with Breslow's handling of ties."""
    (at_risk, events), logs = sets, jnp.append(0.0, logs)
    hazards = at_risk @ jnp.exp(logs)
    return jnp.sum(events, axis=1) @ jnp.log(jnp.where(hazards > 0, hazards, 1.0)) - jnp.sum(events @ logs)


class TimeToEvent(Statistic):
    """A figure of each arm's survival curve, at some times."""

    def __init__(
        self, function: Callable[..., Array], name: str, time: Any, event: Any, at: Any = ()
    ) -> None:
        super().__init__(function, time, event, by_arm=True)
        self.label, self.several, self.at = name, np.ndim(at) > 0, np.atleast_1d(at).tolist()
        if not all(isinstance(one, Real) and 0 <= float(one) < np.inf for one in self.at):
            raise DataError(f"A time for {name} is a number, 0 or more, not {at!r}.")
        self.follow_up = time, event

    @property
    def name(self) -> str:
        return self.label.removesuffix(" at").removesuffix(" to")

    def title(self, labels: str, treatment: str) -> str:
        return self.name if self.several else labels

    def read(self, source: Source) -> Reading:
        time, event = (source.numbers(column)[1] for column in self.columns)
        constants = {"at": np.array(self.at, float)}
        if isinstance(time, np.ndarray):  # sorted once, and not in every replicate
            times = np.unique(time[event > 0])
            constants["derived"] = np.append(times, [np.inf] * (padded_terms(len(times) + 1) - len(times)))
        return Reading((time, event), [f"{self.label} {one:g}" for one in self.at], self.several, constants)

    def check(
        self, measure: Measure, reading: Reading, shares: Vector, describe: Callable[[int], str]
    ) -> None:
        time, event = map(np.asarray, reading.columns)
        if (time < 0).any():
            raise DataError(
                f"A time cannot be negative, but {_named(self.columns[0], 'time')} is as low as {time.min():g}."
            )
        if ((event != 0) & (event != 1)).any():
            raise DataError(
                f"{_named(self.columns[1], 'event')} must be 1 for an event and 0 for censoring, but it has "
                f"{listing(np.unique(event))}. {_how_to_recode(np.unique(event))}"
            )
        if measure.arms.codes.dtype.kind == "f":
            raise DataError(f"A dose has no arms, so it has no {self.name}.")
        for arm in range(measure.arms.count):
            rows = (measure.arms.codes == arm) & (shares > 0)
            horizon = min(self.at) if self.function is _rmst else np.inf
            if not event[rows & (time < horizon)].any():
                before = f" before {horizon:g}" * bool(horizon < np.inf)
                raise DataError(
                    f"The {describe(arm)} have no events{before}, so there is no {self.name}. Report each arm's count."
                )
            if max(self.at, default=0) > (last := time[rows].max()):
                raise DataError(
                    f"The time {max(self.at):g} is past follow-up: that of the {describe(arm)} ends at {last:g}."
                )

    def events(self, reading: Reading) -> list[tuple[Hashable, Array]]:
        return [(self.columns[1] if isinstance(self.columns[1], str) else "follow-up", reading.columns[1])]


class Survival(TimeToEvent):
    shares = True

    def risk_ratio(self, ratio: float, measure: Measure, parts: Array, shares: Vector) -> float:
        """It is the event that is rare or common, and not survival."""
        return super().risk_ratio(ratio, measure, 1 - parts, shares)


class HazardRatio(TimeToEvent):
    scales, skewed = ("ratio",), False

    def title(self, labels: str, treatment: str) -> str:
        return f"Hazard ratio of {treatment}"

    def read(self, source: Source) -> Reading:
        if source.arms.count < 2:
            raise DataError(
                "A hazard ratio compares arms. It takes no dose, and on a calibration it needs treatment=."
            )
        reading, contrasts = super().read(source), source.contrasts
        constants = {**(reading.constants or {}), "contrasts": np.array(list(contrasts.values()), float)}
        del constants["at"]
        several = len(contrasts) > 1
        return Reading(reading.columns, list(contrasts) if several else [self.name], several, constants)

    def undefined(self, measure: Measure, reading: Reading, parts: Array) -> str:
        return "The hazard ratio is 0 or infinite: one arm's events all come after another's follow-up has ended."

    def risk_ratio(self, ratio: float, measure: Measure, parts: Array, shares: Vector) -> float:
        """VanderWeele's (2020) approximation, if over 15% have the event."""
        common = np.average(measure.columns[1], weights=shares) > 0.15
        return (1 - 0.5 ** np.sqrt(ratio)) / (1 - 0.5 ** np.sqrt(1 / ratio)) if common else ratio


def _how_to_recode(codes: Vector) -> str:
    if len(codes) <= 2:
        return "Make it true where the event happened, as in status == 2 for R's coding of 1 and 2."
    return (
        "If those are kinds of event, they compete: counting one and censoring the others would overstate its "
        "risk, and cumulative incidence is not available. Analyse the time to any of them, as in status != 0 "
        "where 0 is censoring. Only the hazard ratio of one kind is valid with the others censored."
    )


def _named(column: Any, role: str) -> str:
    return repr(column) if isinstance(column, str) else f"the {role}"


def hazard_ratio(time: Any, event: Any) -> Statistic:
    """From a weighted Cox model on the arms, with Breslow's ties. The estimate is the ratio; `se` is of its log.

    Args:
        time: The column of follow-up times.
        event: The column that is 1 for an event at that time, and 0 for censoring.
    """
    found = HazardRatio(_hazard_ratio, "hazard ratio", time, event)
    found.by_arm = False
    return found


def survival(time: Any, event: Any, at: ArrayLike) -> Statistic:
    """The weighted Kaplan-Meier share still without the event, at a time or at each of a list of them."""
    return Survival(_survival, "survival at", time, event, _some(at))


def rmst(time: Any, event: Any, up_to: ArrayLike) -> Statistic:
    """The restricted mean survival time: the area under the weighted Kaplan-Meier curve up to a time."""
    found = TimeToEvent(_rmst, "RMST to", time, event, _some(up_to))
    found.scales = "difference", "ratio"
    return found


def _some(times: Any) -> Any:
    if not np.size(times):
        raise DataError("Give at least one time.")
    return times
