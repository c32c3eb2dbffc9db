"""Codes for "no answer" that pose as data, such as an age of 999, found from the column alone.

Honest tails are long too, so a value counts only if it is spelt like a code and stands apart from the rest:
the further, the likelier its spelling is by chance.
"""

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


def as_written(code: float) -> str:
    return "9999-12-31" if code == _LAST_DATE else f"{code:.15g}"


def find_codes(values: Vector) -> list[float]:
    """The codes among these values, which may include NaN. Most columns cost a minimum and a maximum."""
    if values.dtype.kind == "b" or len(values) < 10:
        return []
    for sign, extreme in (1, np.fmax), (-1, np.fmin):
        if (end := sign * float(extreme.reduce(values))) not in _CODES[sign]:
            continue
        sample = (sign * value for value in values[:: len(values) // 200 + 1].tolist())
        if any(value > 0.8 * end - 1.5 and value not in _CODES[sign] for value in sample):
            continue
        distinct = np.sort(sign * pd.unique(values).astype(float))
        distinct = distinct[~np.isnan(distinct)]
        found: list[float] = []
        for first in range(len(distinct) - 1, 1, -1):
            if distinct[first] not in _CODES[sign]:
                break
            if _stand_apart(distinct[first:], distinct[:first], values, sign):
                found = (sign * distinct[first:]).tolist()
        if found:
            return found
    return []


def _stand_apart(codes: Vector, rest: Vector, values: Vector, sign: int) -> bool:
    """`codes` and `rest` are the distinct `values`, multiplied by `sign` and sorted."""
    code, gap = codes[0], codes[0] - rest[-1]
    ratio = (code - min(rest[0], 0)) / (rest[-1] - min(rest[0], 0))
    if gap < 2 or (code > 9 and ratio < 1.25 and rest[-1] > 0):
        return False
    rows, nines = np.isin(values, sign * codes).sum(), codes[-1] in _ALL_NINES
    if sign < 0 and rest[-1] <= 1 and gap > 5:  # but for -1, the only negative values
        sharp_edge = np.count_nonzero(values <= gap / 10 - rest[-1]) >= rows + 10
        return bool(nines or sharp_edge or rows > 3 * len(codes))
    if code <= 9:  # beside a yes or no, or a short scale
        scale = rest[0] in (0, 1) and rest[-1] <= 5 and (np.diff(rest) == 1).all()
        return bool(
            sign > 0 and codes[-1] >= 9 and scale and (len(rest) == 2 or (rest[0] == 1 and rows >= 3))
        )
    if rows >= 3:
        return bool(ratio > (1.25 if len(rest) >= 10 and codes[-1] % 100 > 90 else 2 if nines else 3))
    return bool(ratio > ((2 if code > 100 else 4) if nines else 4 if code > 100 else 8))
