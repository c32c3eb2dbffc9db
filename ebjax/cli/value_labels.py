"""What a column's value labels say about it: that it is categories, or that a code is no answer."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

import pandas as pd

from ebjax.cli.table import Labels
from ebjax.cli.uses import Uses
from ebjax.errors import DataError
from ebjax.frames.columns import quoted, spelling

_NO_ANSWER = re.compile(
    r"\W*((do ?n.?t|does ?n.?t|not) know.*|dk\b.*|refus(ed|al)( to answer)?|no (answer|response)|missing( data)?"
    r"|unknown|n/?a|not (applicable|answered|ascertained|asked|stated|sure)|inap\w*|prefer not.*)\W*"
)
# A 0 so labelled is an amount, as in "No income", unless what is lacking is the answer, as in "No data".
_NONE_OF_IT = re.compile(r"\W*(no|non|none|nothing|nil|zero|never|did ?n.?t|did not|less than|under)\b")
_ABOUT_THE_ANSWER = re.compile(
    r"answer|respon|repl[yi]|data|info|record|report|interview|question|opinion|idea|know|valid|value|entry"
    r"|contact|measur|reading|result|test|exam|ask|appl[yi]|given|state|specif|say|comment|match|particip|code"
)
_SPELT_LIKE_A_CODE = re.compile(r"-.*|9*[789]|77+|88+")


def with_label(code: Any, labels: Labels) -> str:
    """As in "2 (No)"."""
    return f"{spelling(code)} ({labels[code]})" if code in labels else str(code)


def of_labels(values: pd.Series, labels: Labels, uses: Uses, keep_outliers: bool) -> pd.Series:
    """Categories in the order of their codes, if all are labelled and the codes are not what is used."""
    name = str(values.name)
    present = sorted(values.dropna().unique().tolist())
    spellings = {spelling(labels[code]) for code in present if code in labels}
    if name in uses.numbers:
        as_categories = False
    elif name in uses.computed or name in uses.arms:
        as_categories = any(column == name and spelling(text) in spellings for column, text in uses.quoted)
    else:
        as_categories = all(code in labels for code in present)
    if as_categories:
        unlabelled = sum(code not in labels for code in present)
        if len(spellings) + unlabelled == len(present):
            levels = [labels.get(code, spelling(code)) for code in present]
        else:  # two codes share a label
            levels = [f"{code} {labels.get(code, '')}" for code in present]
        places = pd.Index(present).get_indexer(values)
        return pd.Series(pd.Categorical.from_codes(places, levels, ordered=True))
    if name in uses.quantities and pd.api.types.is_numeric_dtype(values):
        _refuse_codes(name, present, labels, keep_outliers, name in uses.covariates)
    return values


def _refuse_codes(name: str, present: Sequence[float], labels: Labels, keep: bool, covariate: bool) -> None:
    """A scale may label its ends. A labelled code that stands apart from the scale is no point on it."""
    low, high = _scale(present, labels)
    for code in (code for code in present if code in labels):
        label = spelling(labels[code])
        means_none = code == 0 and _NONE_OF_IT.match(label) and not _ABOUT_THE_ANSWER.search(label)
        if _NO_ANSWER.fullmatch(label):
            remedy = "remove its label"
        elif keep or means_none or low <= code <= high or spelling(code) in label:
            continue
        else:
            remedy = f"pass --outliers {shlex.quote(f'{name}=keep')} (--outliers keep is for every column)"
        if covariate:
            remedy += f", or write C({quoted(name)}) for categories"
        raise DataError(
            f"Column {name!r} has the code {spelling(code)}, labelled {labels[code]!r}. If it means no answer, "
            f"make it a missing value in the file. If it is a real value, {remedy}."
        )


def _scale(present: Sequence[float], labels: Labels) -> tuple[float, float]:
    """The range of the ordinary values, and of the labelled codes that run on from them."""
    unlabelled = [code for code in present if code not in labels]
    ordinary = unlabelled or [code for code in present if not _SPELT_LIKE_A_CODE.fullmatch(spelling(code))]
    low = min(ordinary, default=0)
    high = max(ordinary, default=0)
    while high + 1 in labels:
        high += 1
    # It runs on below 0 only if it is two-sided, as "worse", "same" and "better" are.
    two_sided = not unlabelled and high <= -min(present, default=0)
    while low - 1 in labels and (low != 0 or two_sided):
        low -= 1
    return low, high
