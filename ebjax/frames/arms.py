"""The treatment column: which arms there are, and which of them is the target population."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ebjax.errors import DataError, listing
from ebjax.frames.columns import (
    Categories,
    Variable,
    Vector,
    as_categories,
    as_indicators,
    as_number,
    is_binary,
)
from ebjax.statistics.statistic import Contrasts

MOST_ARMS = 20


class Arms(NamedTuple):
    """With two arms, the controls are arm 0 and the treated are arm 1."""

    name: Any
    codes: Vector
    levels: tuple[Any, ...]
    focal: int | None = None
    compared: bool = True  # or else domains, each of which is reported by itself

    @property
    def contrasts(self) -> dict[Any, tuple[int, ...]]:
        """The focal arm against each other one, or else every pair."""
        arms = range(len(self.levels))
        if not self.compared:
            return {level: tuple(int(arm == own) for arm in arms) for own, level in enumerate(self.levels)}
        if len(arms) == 1:
            return {self.name: (1,)}
        pairs = [(b, a) for a in arms for b in arms if a < b]
        if self.focal is not None and len(arms) > 2:
            pairs = [(self.focal, other) for other in arms if other != self.focal]
        return {
            f"{self.levels[b]} - {self.levels[a]}": tuple((arm == b) - (arm == a) for arm in arms)
            for b, a in pairs
        }

    @property
    def coefficients(self) -> Contrasts:
        return tuple(self.contrasts.values())

    def describe(self, arm: int) -> str:
        """The rows of an arm, for a message."""
        if len(self.levels) > 2 or not self.compared:
            return f"rows with {self.name} = {self.levels[arm]!r}"
        return "rows" if len(self.levels) == 1 else ("controls", "treated rows")[arm]


def one_arm(name: str, rows: int) -> Arms:
    return Arms(name, np.zeros(rows, np.int8), ("all",))


def read_arms(name: str, values: Variable, estimand: str, treated: Any) -> Arms:
    found = values if isinstance(values, Categories) else _levels_of_numbers(name, values)
    codes, levels = found.codes, found.levels
    if len(levels) == 1:
        raise DataError(f"The treatment {name!r} is {levels[0]!r} in every row used, so one group is empty.")
    if len(levels) > MOST_ARMS:
        raise DataError(
            f'The treatment {name!r} has {len(levels):,} values. For a dose, pass estimand="dose".'
        )
    if len(levels) > 2 and estimand not in ("ATT", "ATE"):
        raise DataError(
            f"{name!r} has {len(levels)} arms: use the ATE, or the ATT of the arm given as treated=."
        )
    chosen = None if treated is None else _find_treated(name, found, treated)
    indicators = as_indicators(levels) or []
    if chosen is None and sorted(indicators) == [0, 1]:
        chosen = indicators.index(1)
    if chosen is None and (len(levels) == 2 or estimand != "ATE"):
        # Every arm is offered: to suggest one would be to guess the effect's sign.
        choices = " or ".join(f"treated={level!r}" for level in levels)
        otherwise = ', or pass estimand="ATE" to compare them all' if len(levels) > 2 else ""
        raise DataError(
            f"The treatment {name!r} has the values {listing(levels, MOST_ARMS)}. "
            f"Say which is the treated one, with {choices}{otherwise}."
        )
    if len(levels) > 2:
        return Arms(name, codes, levels, chosen if estimand == "ATT" else None)
    if chosen == 0:
        codes, levels = 1 - codes, levels[::-1]
    return Arms(name, codes, levels, {"ATT": 1, "ATUT": 0}.get(estimand))


def _find_treated(name: str, arms: Categories, treated: Any) -> int:
    """By its label, or else by what that stands for: "TRUE" is 1, and a date may be written in several ways."""
    if (position := arms.find(treated)) is not None:
        return position
    number = as_number(treated)
    alike = [position for position, level in enumerate(arms.levels) if as_number(level) == number]
    if len(alike) != 1:
        raise DataError(
            f"treated={treated!r} is not a value of {name!r}, which has {listing(arms.levels, MOST_ARMS)}."
        )
    return alike[0]


def _levels_of_numbers(name: str, values: Vector) -> Categories:
    if not is_binary(values) or (low := values.min().item()) == (high := values.max().item()):
        return as_categories(pd.Series(values, name=name))
    levels = tuple(int(x) if isinstance(x, float) and x.is_integer() else x for x in (low, high))
    return Categories((values == high).view(np.int8), levels)
