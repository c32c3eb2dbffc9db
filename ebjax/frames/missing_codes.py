"""Codes for "no answer" that pose as data, such as an age of 999, found from the column alone.

Honest tails are long too, so a value counts only if it is spelt like a code and stands apart from the rest:
the further, the likelier its spelling is by chance.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ebjax.frames.columns import Vector

_LAST_DATE = 2932896  # 9999-12-31, in days
_DECIMALS = [float(f"{'9' * whole}.{'9' * part}") for whole in range(2, 10) for part in (1, 2)]
_ALL_NINES = frozenset(
    [
        *(10**digits - 1 for digits in range(2, 16)),
        *_DECIMALS,
        *(float(np.float32(code)) for code in _DECIMALS if code < 1e5),
        _LAST_DATE,
        2**31 - 1,
    ]
)
_LONG_CODES = _ALL_NINES.union(
    (10**digits - less for digits in range(2, 16) for less in range(2, 5 if digits == 2 else 11)),
    (int(digit * length) for digit in "678" for length in range(2, 12)),
)
# By sign, as magnitudes.
_CODES = {1: _LONG_CODES.union(range(7, 10)), -1: _LONG_CODES.union(range(1, 10))}

_FEWEST_ROWS = 10
_SAMPLED_ROWS = 200
_LEAST_RATIO = 1.25  # of a code of two or more digits to the furthest real value
_REPEATED = 3  # rows, from which a value is unlikely to be spelt like a code by chance
_LONGEST_SCALE = 5
_NEGATIVE_GAP = 5  # a negative value at most this far below the rest may be real
_CROWDED = 10  # rows at a column's lower edge, which show that nothing real lies beyond it
_NEAREST_PRICES = 50
_LARGEST_PRICE_STEP = 6  # as a ratio


def as_written(code: float) -> str:
    return "9999-12-31" if code == _LAST_DATE else f"{code:.15g}"


class _Split(NamedTuple):
    """A column times `sign`, so that its suspects are its largest values."""

    sign: int
    values: Vector  # by row, with no NaN
    suspects: Vector  # distinct and sorted
    rest: Vector  # likewise; at least two

    @property
    def gap(self) -> float:
        return self.suspects[0] - self.rest[-1]

    @property
    def ratio(self) -> float:
        """Of the nearest suspect to the furthest other value, from 0 or from the other end if that is beyond 0."""
        origin = min(self.rest[0], 0)
        return (self.suspects[0] - origin) / (self.rest[-1] - origin)

    @property
    def rows(self) -> int:
        return int(np.count_nonzero(self.values >= self.suspects[0]))

    @property
    def all_nines(self) -> bool:
        return self.suspects[-1] in _ALL_NINES


def find_codes(values: Vector) -> list[float]:
    """The codes among these values, which may include NaN. Most columns cost a minimum and a maximum."""
    if values.dtype.kind == "b" or len(values) < _FEWEST_ROWS:
        return []
    for sign, extreme in (1, np.fmax), (-1, np.fmin):
        end = sign * float(extreme.reduce(values))
        if (
            end in _CODES[sign]
            and not _has_near_neighbour(values, sign, end)
            and (codes := _at_end(values, sign))
        ):
            return codes
    return []


def _has_near_neighbour(values: Vector, sign: int, end: float) -> bool:
    """Whether a sample of rows has a real value so near the `end` that nothing can stand apart."""
    sample = (sign * value for value in values[:: len(values) // _SAMPLED_ROWS + 1].tolist())
    near = end / _LEAST_RATIO - 1.5
    return any(value > near and value not in _CODES[sign] for value in sample)


def _at_end(values: Vector, sign: int) -> list[float]:
    """The longest run of codes at the upper end of the column, or for a negative `sign` at the lower."""
    turned = sign * values.astype(float)
    turned = turned[~np.isnan(turned)]
    distinct = np.sort(pd.unique(turned))
    found: list[float] = []
    for first in range(len(distinct) - 1, 1, -1):
        if distinct[first] not in _CODES[sign]:
            break
        if _are_codes(_Split(sign, turned, distinct[first:], distinct[:first])):
            found = (sign * distinct[first:]).tolist()
    return found


def _are_codes(split: _Split) -> bool:
    one_digit = split.suspects[0] <= 9
    if split.gap < 2 or (not one_digit and split.ratio < _LEAST_RATIO and split.rest[-1] > 0):
        return False
    only_negatives = split.sign < 0 and split.rest[-1] <= 1  # but for -1
    if only_negatives and split.gap > _NEGATIVE_GAP:
        return not _is_next_level(split) and _are_negative_codes(split)
    if one_digit:
        return _follow_a_scale(split)
    return split.ratio > _ratio_needed(split) and not _is_next_price(split)


def _is_next_level(split: _Split) -> bool:
    """As in -7, 0, 7, 14: exactly one, two or half of the smallest step beyond the rest."""
    step = np.diff(split.rest).min()
    return len(split.suspects) == 1 and split.gap in (step / 2, step, 2 * step)


def _are_negative_codes(split: _Split) -> bool:
    if split.all_nines or split.rows > _REPEATED * len(split.suspects):
        return True
    others = split.values[split.values < split.suspects[0]]
    if split.gap < others.std() / 2:  # a small refund among costs, which moves no mean even if it is a code
        return False
    at_the_edge = np.count_nonzero(others >= split.rest[-1] - split.gap / 10)
    return bool(at_the_edge >= _CROWDED)


def _follow_a_scale(split: _Split) -> bool:
    """Whether they are 9, with or without 7 and 8, beside a yes or no or a short scale."""
    rest = split.rest
    is_scale = rest[0] in (0, 1) and rest[-1] <= _LONGEST_SCALE and (np.diff(rest) == 1).all()
    if split.sign < 0 or split.suspects[-1] < 9 or not is_scale:
        return False
    # A count starts at 0 too, and may well jump to 9.
    return len(rest) == 2 or bool(rest[0] == 1 and split.rows >= _REPEATED)


def _ratio_needed(split: _Split) -> float:
    """The likelier the spelling is to be chance, the further apart it must stand."""
    if split.rows >= _REPEATED:
        if len(split.rest) >= 10 and split.suspects[-1] % 100 > 90:
            return _LEAST_RATIO
        return 2 if split.all_nines else 3
    if split.suspects[0] > 100:
        return 2 if split.all_nines else 4
    return 4 if split.all_nines else 8


def _is_next_price(split: _Split) -> bool:
    """As in 199, 299, 499, 999: where most values end alike, one more that ends so is nothing strange."""
    if split.ratio > _LARGEST_PRICE_STEP or len(split.suspects) > 2:
        return False
    endings = set(map(_last_digit, split.suspects))
    prices = [price for price in split.rest[-_NEAREST_PRICES:].tolist() if price > 0]
    alike = [price for price in prices if {_last_digit(price)} == endings]
    return 2 * len(alike) > len(prices) and any(price not in _CODES[split.sign] for price in alike)


def _last_digit(price: float) -> str:
    """Other than 0: 19.99, 199 and 1,990 all end in 9."""
    return f"{price:.2f}".rstrip("0.")[-1:]
