"""Reading one column as numbers or as categories, without guessing."""

import difflib
import re
import unicodedata
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types

from ebjax.errors import DataError, listing

Vector = NDArray[Any]

_NUMBER_LIKE = re.compile(r"[-+(\u2212]?\s*[$€£¥]?\s*[-+]?[\d.,'\s]*\d[\d.,'\s]*[%$€£)]?")


class Categories(NamedTuple):
    codes: Vector  # positions in `levels`; -1 where missing
    levels: tuple[Any, ...]

    def at(self, rows: Vector | None) -> "Categories":
        """These rows, with only the levels that they have."""
        codes = self.codes if rows is None else self.codes[rows]
        used = np.bincount(codes + 1, minlength=len(self.levels) + 1)[1:] > 0
        if used.all():
            return Categories(codes, self.levels)
        renumbered = np.append(np.cumsum(used) - 1, -1)[codes]
        return Categories(
            renumbered, tuple(level for level, keep in zip(self.levels, used, strict=True) if keep)
        )

    def find(self, label: Any) -> int | None:
        """The position of a level, which may be spelt as text where it is a number, or the reverse."""
        for matches in (lambda level: level == label, lambda level: spelling(level) == spelling(label)):
            for position, level in enumerate(self.levels):
                if matches(level):
                    return position
        return None


Variable = Vector | Categories


def spelling(level: Any) -> str:
    """A level as text, such that 1, 1.0 and "1" agree, and so do spellings that differ only in form."""
    text = str(int(level)) if isinstance(level, float) and level.is_integer() else str(level)
    return unicodedata.normalize("NFKC", text).strip().casefold()


def as_frame(data: Any) -> pd.DataFrame:
    """A pandas snapshot of a pandas, Polars or Arrow table. Copy-on-write makes it free until an edit."""
    if not isinstance(data, pd.DataFrame):
        if not hasattr(data, "to_pandas"):
            raise DataError(f"data must be a pandas, Polars or Arrow table, not {type(data).__name__}.")
        data = data.to_pandas()
    if len(data) == 0:
        raise DataError("The data has no rows.")
    return data.copy(deep=False)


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
        return given.copy(deep=False).rename(role if given.name is None else given.name)
    if np.shape(given) != (len(data),):
        raise DataError(
            f"{role} must have one value for each of {len(data):,} rows, not shape {np.shape(given)}."
        )
    return pd.Series(np.array(given), index=data.index, name=role)


def as_categories(values: pd.Series) -> Categories:
    if isinstance(values.dtype, pd.CategoricalDtype):
        codes, levels = values.cat.codes.to_numpy(np.intp), values.cat.categories
    else:
        try:
            codes, levels = pd.factorize(values, sort=True)
        except TypeError as error:
            raise DataError(f"Column {values.name!r} cannot be read as categories: {error}.") from None
    labels = [int(x) if isinstance(x, float) and x.is_integer() else x for x in levels.tolist()]
    blank = [
        position for position, label in enumerate(labels) if isinstance(label, str) and not label.strip()
    ]
    found = Categories(np.where(np.isin(codes, blank), -1, codes) if blank else codes, tuple(labels)).at(None)
    if not types.is_numeric_dtype(levels):
        _check_spellings(values.name, found.levels)
    return found


def _check_spellings(name: Hashable, levels: tuple[Any, ...]) -> None:
    seen: dict[str, Any] = {}
    for level in levels:
        if (other := seen.setdefault(" ".join(spelling(level).rstrip(".\0").split()), level)) is not level:
            raise DataError(
                f"Column {name!r} has the levels {other!a} and {level!a}, which differ only in case, "
                "spaces, form or a final period. Spell them alike, or rename one if they really differ."
            )


def as_variable(values: pd.Series) -> Variable:
    """Numbers stay numbers, text that is all numbers becomes numbers, and other text becomes categories."""
    dtype = values.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return values.to_numpy()
    if isinstance(dtype, pd.CategoricalDtype):
        return as_categories(values)
    if dtype.kind in "mMc":
        raise DataError(
            f"Column {values.name!r} has dtype {dtype}. Convert it to real numbers, such as days."
        )
    if types.is_numeric_dtype(dtype) or types.is_bool_dtype(dtype):
        return values.to_numpy(float, na_value=np.nan)
    codes, distinct = pd.factorize(
        values.map(str, na_action="ignore") if dtype == np.dtype(object) else values
    )
    texts = pd.Series(distinct, dtype=str).str.strip().replace({"True": "1", "False": "0"})
    numbers = pd.to_numeric(texts, errors="coerce").to_numpy(float)
    unread = np.isnan(numbers) & (texts != "").to_numpy()
    if not unread.any():
        return np.append(numbers, np.nan)[codes]
    if 2 * texts.map(lambda text: bool(_NUMBER_LIKE.fullmatch(text))).sum() >= len(texts):
        raise DataError(
            f"Column {values.name!r} looks like numbers, but has the text {listing(texts[unread], 3)}. "
            f"Clean those values, or write C({values.name}) if they are categories."
        )
    return as_categories(values)


def as_numbers(values: pd.Series, role: str) -> Vector:
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(object)
    found = as_variable(values)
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
