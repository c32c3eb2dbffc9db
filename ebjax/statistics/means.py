"""What an outcome's name stands for: each arm's mean, or the slope on a dose."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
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
        self.several = several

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


class Slopes(Means):
    """The weighted least-squares slope of each outcome on the dose."""

    def __init__(self, outcomes: Sequence[Any], several: bool) -> None:
        super().__init__(outcomes, several)
        self.function, self.by_arm, self.scales = _slopes, False, ["difference"]

    def title(self, labels: str, treatment: str) -> str:
        return f"Slope of {labels} on {treatment}"
