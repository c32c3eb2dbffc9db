"""What an outcome's name stands for: each arm's mean, or the slope on a dose."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ebjax.errors import DataError
from ebjax.runtime.machine import Vector
from ebjax.statistics.statistic import Measure, Reading, Source, Statistic


def _means(weights: Array, _arm: Array, *outcomes: Array) -> Array:
    return jnp.stack([y @ weights for y in outcomes]) / jnp.sum(weights)


def _horvitz_thompson(weights: Array, _arm: Array, *outcomes: Array, total: Array) -> Array:
    return jnp.stack([y @ weights for y in outcomes]) / total


def _slopes(weights: Array, dose: Array, *outcomes: Array) -> Array:
    pulls = weights * (dose - jnp.average(dose, weights=weights))
    return jnp.stack([y @ pulls for y in outcomes]) / (pulls @ (dose - jnp.average(dose, weights=weights)))


class Means(Statistic):
    is_mean = True

    def __init__(self, outcomes: Sequence[Any], several: bool, normalised: bool = True) -> None:
        super().__init__(_means if normalised else _horvitz_thompson, *outcomes, by_arm=True)
        self.several, self.shares = several, None if normalised else False

    @property
    def name(self) -> str:
        return "the mean"

    def title(self, labels: str, treatment: str) -> str:
        return labels

    def read(self, source: Source) -> Reading:
        labels, columns = zip(*map(source.numbers, self.columns), strict=True)
        return Reading(columns, list(labels), self.several)

    def check(
        self, measure: Measure, reading: Reading, shares: Vector, describe: Callable[[int], str]
    ) -> None:
        for name, y in (
            zip(reading.labels, reading.columns, strict=True) if measure.scale != "difference" else ()
        ):
            if y.min() < 0 or (measure.scale == "odds_ratio" and y.max() > 1):
                needed = "between 0 and 1" if measure.scale == "odds_ratio" else "of 0 or more"
                raise DataError(
                    f'scale="{measure.scale}" needs values {needed}; {name!r} spans {y.min():g} to {y.max():g}.'
                )

    def events(self, reading: Reading) -> list[tuple[Hashable, Array]]:
        columns = zip(reading.labels, reading.columns, strict=True)
        return [(label, y) for label, y in columns if y[0] in (0, 1) and ((y == 0) | (y == 1)).all()]

    def undefined(self, measure: Measure, reading: Reading, parts: Array) -> str:
        outcome = int(
            np.argmax(~((parts > 0) & ((parts < 1 - 1e-12) | (measure.scale == "ratio"))).all(axis=0))
        )
        return (
            f"The {measure.scale.replace('_', ' ')} for {reading.labels[outcome]!r} is undefined: an arm has no "
            f"events, or nothing else, so the means are {np.round(parts[:, outcome], 6).tolist()}. "
            "Report each arm's count."
        )


class Slopes(Means):
    """The weighted least-squares slope of each outcome on the dose."""

    note = "A slope can hide a curve. To see one, fit with dose_moments=3 and use plot_dose_response."

    def __init__(self, outcomes: Sequence[Any], several: bool) -> None:
        super().__init__(outcomes, several)
        self.function, self.by_arm, self.scales, self.shares = _slopes, False, ["difference"], False

    def title(self, labels: str, treatment: str) -> str:
        return f"Slope of {labels} on {treatment}"
