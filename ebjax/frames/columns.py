"""Reading one column as numbers or as categories, without guessing."""

import difflib
import keyword
import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from ebjax.errors import DataError, listing
from ebjax.frames.dates import DATE_LIKE, as_days, day_number, has_time_dtype
from ebjax.runtime.machine import Vector

_NUMBER_LIKE = re.compile(r"[-+(\u2212]?\s*[$€£¥]?\s*[-+]?[\d.,'\s]*\d[\d.,'\s]*[%$€£)]?")
_ZERO_PADDED = re.compile(r"0\d[\d.-]*")
_NUMERIC_OBJECTS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
_TRUTHS = {"true": "1", "false": "0"}
_IDENTIFIER = re.compile(r"\s*\S*\d\S*\s*")  # one word with a digit in it


class Categories(NamedTuple):
    codes: Vector  # positions in `levels`; -1 where missing
    levels: tuple[Any, ...]
    order: tuple[Any, ...] = ()  # of an ordered column: all its levels from the lowest, used or not

    def at(self, rows: Vector | None) -> Categories:
        """These rows, with only the levels that they have."""
        codes = self.codes if rows is None else self.codes[rows]
        used = np.bincount(codes + 1, minlength=len(self.levels) + 1)[1:] > 0
        if used.all():
            return self._replace(codes=codes)
        renumbered = np.append(np.cumsum(used) - 1, -1)[codes]
        return Categories(renumbered, tuple(compress(self.levels, used)), self.order)

    def find(self, label: Any) -> int | None:
        """The position of a level, which may be spelt as text where it is a number, or the reverse."""
        return self.find_all([label])[0]

    def find_all(self, labels: Sequence[Any]) -> list[int | None]:
        exact = {level: position for position, level in enumerate(self.levels)}
        found = [exact.get(label) if isinstance(label, Hashable) else None for label in labels]
        if None not in found:
            return found
        spelt = {spelling(level): position for level, position in exact.items()}
        spelt = spelt if len(spelt) == len(exact) else {}  # where case tells levels apart, it must match
        return [
            spelt.get(spelling(label)) if place is None else place
            for label, place in zip(labels, found, strict=True)
        ]


Variable = Vector | Categories


def spelling(level: Any) -> str:
    """A level as text, such that 1, 1.0 and "1" agree, and so do spellings that differ only in form."""
    if isinstance(level, tuple):
        return ":".join(map(spelling, level))
    text = str(int(level)) if isinstance(level, float) and level.is_integer() else str(level)
    return unicodedata.normalize("NFKC", text).strip().casefold()


def as_frame(data: Any) -> pd.DataFrame:
    """A pandas snapshot of a pandas, Polars or Arrow table. It is free until an edit."""
    if isinstance(data, pd.DataFrame):
        data = data.copy(deep=False)
    else:
        if not hasattr(data, "to_pandas"):
            raise DataError(f"data must be a pandas, Polars or Arrow table, not {type(data).__name__}.")
        data = data.to_pandas()
    if len(data) == 0:
        raise DataError("The data has no rows.")
    return data


def column(data: pd.DataFrame, name: Hashable) -> pd.Series:
    if name not in data.columns:
        names = {spelling(label): label for label in data.columns}
        close = [names[match] for match in difflib.get_close_matches(spelling(name), names)]
        hint = f"Did you mean {listing(close)}?" if close else f"The columns are {listing(data.columns, 20)}."
        raise DataError(f"There is no column {name!r}. {hint}")
    values = data[name]
    if isinstance(values, pd.DataFrame):
        raise DataError(f"{values.shape[1]} columns are named {name!r}. Rename or drop all but one.")
    return values


def aligned(data: pd.DataFrame, given: Any, role: str) -> pd.Series:
    """A column given by name, as a Series to match by index, or as an array in row order."""
    if isinstance(given, str) or np.ndim(given) == 0:
        return column(data, given)
    if isinstance(given, pd.Series):
        if not given.index.equals(data.index):
            if not given.index.is_unique or not data.index.isin(given.index).all():
                raise DataError(
                    f"The index of {role} does not match the data's one to one. Pass a column name, "
                    "or an array in the data's row order."
                )
            given = given.reindex(data.index)
        # Copy-on-write would not do: only the values are kept, and pandas does not track an array.
        return given.copy().rename(role if given.name is None else given.name)
    if np.shape(given) != (len(data),):
        raise DataError(
            f"{role} must have one value for each of {len(data):,} rows, not shape {np.shape(given)}."
        )
    return pd.Series(np.asarray(given), index=data.index, name=role, copy=True)


def _unwrapped(values: pd.Series) -> pd.Series:
    """Arrow's dictionary type is pandas' Categorical."""
    if hasattr(getattr(values.dtype, "pyarrow_dtype", None), "ordered"):
        return values.array.__arrow_array__().to_pandas().rename(values.name)
    return values


def as_categories(values: pd.Series, declared: bool = False, maybe_ids: bool = False) -> Categories:
    """Levels that are `declared`, as a Categorical's are, may differ in case alone.

    With `maybe_ids`, so may levels that look like IDs, such as 001A0 and 001a0. Boston and boston never do.
    """
    values, ordered = _unwrapped(values), False
    if isinstance(values.dtype, pd.CategoricalDtype):
        codes, levels = values.cat.codes.to_numpy(np.intp), values.cat.categories
        declared, ordered = True, values.cat.ordered
    else:
        codes, levels = _factorize(values, sort=True)
    labels = tuple(int(x) if isinstance(x, float) and x.is_integer() else x for x in levels.tolist())
    if blank := [
        position for position, label in enumerate(labels) if isinstance(label, str) and not label.strip()
    ]:
        codes = np.where(np.isin(codes, blank), -1, codes)
    found = Categories(codes, labels, labels if ordered else ()).at(None)
    if not types.is_numeric_dtype(levels):
        check_spellings(values.name, found.levels, declared or (maybe_ids and _are_ids(found.levels)))
    return found


def _are_ids(levels: Sequence[Any]) -> bool:
    return 2 * sum(bool(_IDENTIFIER.fullmatch(str(level))) for level in levels) > len(levels)


def crossed(parts: Sequence[Categories]) -> Categories:
    """The combinations that rows have, as levels that are tuples."""
    if len(parts) == 1:
        return parts[0]
    shape, known = (
        [len(part.levels) for part in parts],
        np.logical_and.reduce([part.codes >= 0 for part in parts]),
    )
    cells, inverse = np.unique(
        np.ravel_multi_index([part.codes[known] for part in parts], shape), return_inverse=True
    )
    codes = np.full(len(known), -1)
    codes[known] = inverse
    labels = (
        [part.levels[code] for code in own]
        for part, own in zip(parts, np.unravel_index(cells, shape), strict=True)
    )
    return Categories(codes, tuple(zip(*labels, strict=True)))


def read_groups(data: pd.DataFrame, by: Any, role: str = "by") -> tuple[Hashable, Categories]:
    """From what `aligned` takes, or a list of column names, which are crossed."""
    columns = [column(data, name) for name in by] if lists_columns(data, by) else [aligned(data, by, role)]
    # The levels of a sampling design are IDs that no table shows. Any other level is a group that is reported.
    parts = [as_categories(values, maybe_ids=role in ("cluster", "strata")) for values in columns]
    return columns[0].name if len(columns) == 1 else tuple(by), crossed(parts)


def lists_columns(data: pd.DataFrame, given: Any) -> bool:
    """Whether this is a list of names, and not of each row's value."""
    if not isinstance(given, list | tuple) or not given or not all(isinstance(name, str) for name in given):
        return False
    return len(given) != len(data) or all(name in data for name in given)


def _factorize(values: pd.Series, sort: bool) -> tuple[Vector, pd.Index]:
    try:
        return pd.factorize(values, sort=sort)
    except (TypeError, NotImplementedError) as error:
        raise DataError(f"Column {values.name!r} cannot be read as numbers or categories: {error}.") from None


def check_spellings(name: Hashable, levels: Iterable[Any], declared: bool = False) -> None:
    seen: dict[str, Any] = {}
    for level in levels:
        text = unicodedata.normalize("NFKC", str(level)) if declared else spelling(level).rstrip(".")
        if (other := seen.setdefault(" ".join(text.rstrip("\0").split()), level)) is not level:
            raise DataError(
                f"Column {name!r} has the levels {other!a} and {level!a}, which differ only in case, "
                "spaces, form or a final period. Spell them alike, or rename one if they really differ."
            )


def as_variable(values: pd.Series, convert: bool = False) -> Variable:
    """Numbers stay numbers, dates become days, and text becomes categories.

    Digits typed as text may be amounts or codes, so they are refused unless there is reason to `convert`.
    """
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf":
        return values.to_numpy()
    dtype = (values := _unwrapped(values)).dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return as_categories(values)
    if has_time_dtype(values):
        return as_days(values)
    if dtype.kind == "c":
        raise DataError(f"Column {values.name!r} has dtype {dtype}. Convert it to real numbers.")
    if types.is_numeric_dtype(dtype) or types.is_bool_dtype(dtype):
        return values.to_numpy(float, na_value=np.nan)
    codes, distinct = _factorize(values, sort=False)
    if types.infer_dtype(distinct) in _NUMERIC_OBJECTS:
        numbers = distinct.to_numpy(float)
    elif (numbers := _read_text(values.name, distinct.tolist(), convert)) is None:
        return as_categories(values)
    return np.append(numbers, np.nan)[codes]


def _read_text(name: Hashable, distinct: list[object], convert: bool) -> Vector | None:
    """The numbers or days that these values stand for, or None if they are levels."""
    texts = np.array([str(value).strip() for value in distinct], object)
    filled, days = texts != "", np.array(list(map(day_number, distinct)))
    if not (unread := filled & np.isnan(days)).any():
        return days

    def mostly(pattern: re.Pattern[str]) -> bool:
        return 2 * sum(bool(pattern.fullmatch(text)) for text in texts) >= filled.sum()

    if mostly(DATE_LIKE):
        raise DataError(
            f"Column {name!r} looks like dates, but {listing(texts[unread], 3)} is not a date like 2020-12-31. "
            f"Convert it with pd.to_datetime and its format=, or write C({quoted(name)}) if they are categories."
        )
    if any(map(_ZERO_PADDED.fullmatch, texts)):
        return None
    numbers = pd.to_numeric([_TRUTHS.get(text.lower(), text) for text in texts], errors="coerce").astype(
        float
    )
    if (unread := filled & np.isnan(numbers)).any():
        if not mostly(_NUMBER_LIKE):
            return None
        raise DataError(
            f"Column {name!r} looks like numbers, but has the text {listing(texts[unread], 3)}. "
            f"Clean those values and convert it with pd.to_numeric, or write C({quoted(name)}) if they are categories."
        )
    if not convert and not np.isin(numbers[filled], (0, 1)).all():
        raise DataError(
            f"Column {name!r} has numbers typed as text, such as {listing(texts[filled], 3)}. If they are codes, "
            f"write C({quoted(name)}) wherever the formula uses it. If they are amounts, convert it with pd.to_numeric."
        )
    return numbers


def quoted(name: Hashable) -> str:
    """A column's name, or a call, as a formula spells it."""
    text = str(name)
    plain = re.fullmatch(r"[^\W\d][\w.]*(\(.*\))?", text) and not any(map(keyword.iskeyword, text.split(".")))
    return text if plain else f"`{text}`"


def as_indicators(levels: Iterable[object]) -> list[int] | None:
    """The 0 or 1 that each level spells, as a digit or a truth value; None if any spells something else."""
    digits = [_TRUTHS.get(text, text) for text in map(spelling, levels)]
    return list(map(int, digits)) if set(digits) <= {"0", "1"} else None


def as_number(value: object) -> float:
    """What one number, date or text would be in a column that is read as numbers; NaN if nothing."""
    if isinstance(value, Real):
        return float(value)
    if not np.isnan(days := day_number(value)) or not isinstance(value, str):
        return days
    return float(pd.to_numeric(_TRUTHS.get(spelling(value), value), errors="coerce"))


def as_numbers(values: pd.Series, role: str) -> Vector:
    if isinstance((values := _unwrapped(values)).dtype, pd.CategoricalDtype):
        values = values.astype(object)
    found = as_variable(values, convert=True)
    if isinstance(found, Categories):
        raise DataError(
            f"The {role} {values.name!r} must be numbers, but has the text {listing(found.levels, 3)}."
        )
    return found.astype(float, copy=False)


def missing_rows(name: Hashable, variable: Variable) -> Vector | None:
    """Where values are missing, or None if nowhere. Infinity is an error, never a missing value."""
    if isinstance(variable, Categories):
        return variable.codes < 0 if variable.codes.min() < 0 else None
    if variable.dtype.kind != "f" or np.isfinite(variable).all():
        return None
    if infinite := np.isinf(variable).sum():
        raise DataError(f"{name!r} has {count(infinite, 'infinite value')}. Correct or remove those rows.")
    return np.isnan(variable)


def require_complete(name: Hashable, variable: Variable, remedy: str) -> None:
    if (missing := missing_rows(name, variable)) is not None:
        raise DataError(f"{name!r} has {count(missing.sum(), 'missing value')}. {remedy}")


def incomplete_rows(data: pd.DataFrame, names: Iterable[Hashable]) -> Vector:
    """The rows in which any of these columns is missing."""
    return np.logical_or.reduce([np.zeros(len(data), bool), *(column(data, name).isna() for name in names)])


def subset(variable: Any, rows: Vector | None) -> Any:
    if isinstance(variable, Categories):
        return variable.at(rows)
    return variable if rows is None or variable is None else variable[rows]


def is_binary(values: Vector) -> bool:
    """Whether there are at most two distinct values."""
    if len(set(values.flat[:16].tolist())) > 2:
        return False
    return bool(((values == values.min()) | (values == values.max())).all())


def count(number: Any, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
