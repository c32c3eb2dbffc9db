"""The suspect values that a user has vouched for: by `outliers=`, or by naming them in a formula."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import pandas as pd

from ebjax.errors import DataError, check_choice
from ebjax.frames.columns import column
from ebjax.frames.factor import Factor

_CHOICES = ("raise", "keep")

Outliers = str | Mapping[Any, str]
SingledOut = Mapping[Any, frozenset[float]]


class Kept(NamedTuple):
    """The columns whose values are all taken as real."""

    everywhere: bool = False
    columns: frozenset[Hashable] = frozenset()

    def covers(self, name: Hashable) -> bool:
        return self.everywhere or name in self.columns


def read_outliers(outliers: Outliers | Kept, data: pd.DataFrame) -> Kept:
    if isinstance(outliers, Kept):
        return outliers
    if not isinstance(outliers, Mapping):
        if not isinstance(outliers, str) or outliers not in _CHOICES:
            raise DataError(
                f"""outliers must be one of 'raise', 'keep', or a dict such as {{"age": "keep"}}, not {outliers!r}."""
            )
        return Kept(everywhere=outliers == "keep")
    for name, choice in outliers.items():
        check_choice(f"outliers[{name!r}]", choice, _CHOICES)
        try:
            column(data, name)
        except DataError as error:
            raise DataError(f"In outliers: {error}") from None
    return Kept(columns=frozenset(name for name, choice in outliers.items() if choice == "keep"))


def how_to_keep(name: Hashable, data: pd.DataFrame) -> str:
    """The option to offer. An array has no name by which to keep it alone."""
    if name not in data.columns:
        return 'outliers="keep"'
    return f"""outliers={{{name!r}: 'keep'}} for that column alone, or outliers="keep" for all"""


def singled_out(factors: Iterable[Factor]) -> SingledOut:
    """By column, the values that every factor which uses it compares it with, as I(pdays == 999) does."""
    values: dict[str, frozenset[float]] = {}
    for factor in factors:
        for name in factor.numeric_columns:
            compared = frozenset(number for other, number in factor.compared if other == name)
            values[name] = values.get(name, compared) & compared
    return values
