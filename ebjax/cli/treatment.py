"""Which arm of a labelled treatment is the treated one. Its codes alone may say the opposite of its labels."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from ebjax.cli.table import Labels
from ebjax.cli.value_labels import with_label
from ebjax.errors import DataError
from ebjax.frames.arms import MOST_ARMS, Arms
from ebjax.frames.columns import spelling

_CONTROL = re.compile(
    r"^(0|n)$|\b(no|not|non\w*|never|neither|without|false|absent|off|un(treated|exposed|vaccinated)"
    r"|[ck]ontr[oô]l\w*|ctrl|compar\w+|reference|placebo|sham|usual|standard|tau|wait\w*|baseline"
    r"|nein|nicht|kein\w*|nee|nej|não|témoin)\b"
)
_TREATED = re.compile(
    r"^(1|y)$|\b(yes|true|present|treat\w*|trt|exposed|vaccinated|intervention\w*|experimental|active"
    r"|participants?|program\w*|cases?|ja|oui|s[ií]|sim|behandelt|trait[eé]\w*|trata\w+)\b"
)


def check_treated(
    name: str, codes: Sequence[Any], labels: Labels, treated: str | None, compares_all: bool
) -> None:
    """`codes` are those that rows have, in order. With `compares_all`, three arms or more need no treated one."""
    if not 2 <= len(codes) <= MOST_ARMS:  # with more it is a dose, and `balance` says so
        return
    if treated is not None:
        by_label = [code for code in codes if code in labels and spelling(labels[code]) == spelling(treated)]
        by_code = [code for code in codes if spelling(code) == spelling(treated)]
        if len(by_label or by_code) == 1:
            return
        problem = f", so {treated!r} does not pick one"
    elif list(map(spelling, codes)) == ["0", "1"]:
        zero, one = (_leaning(labels.get(code, "")) for code in codes)
        if zero <= one:
            return
        problem = ", so 1 may not be the treated"
    elif len(codes) > 2 and compares_all:
        return
    else:
        problem = ""
    values = ", ".join(with_label(code, labels) for code in codes)
    options = " or ".join(_option(code, labels) for code in codes)
    if len(codes) > 2 and treated is None:
        options += ", or pass --estimand ATE to compare them all"
    raise DataError(
        f"The treatment {name!r} has the values {values}{problem}. Say which is treated: {options}"
    )


def _leaning(label: str) -> int:
    """1 for a label that says treated, -1 for control, else 0. "Not treated" has both words."""
    if _CONTROL.search(spelling(label)):
        return -1
    return 1 if _TREATED.search(spelling(label)) else 0


def _option(code: Any, labels: Labels) -> str:
    """By the label, if no other code has it."""
    spellings = list(map(spelling, labels.values()))
    text = spelling(code)
    if code in labels and spellings.count(spelling(labels[code])) == 1:
        text = labels[code]
    joint = "=" if text.startswith("-") else " "  # or argparse would take the text for an option
    return f"--treated{joint}{shlex.quote(text)}"


def treated_level(arms: Arms) -> Any:
    """None if no arm is singled out."""
    if len(arms.levels) == 2:
        return arms.levels[1]
    return None if arms.focal is None or len(arms.levels) < 2 else arms.levels[arms.focal]


def arms_note(arms: Arms, labels: Labels) -> str:
    treated = treated_level(arms)
    others = ", ".join(with_label(level, labels) for level in arms.levels if level != treated)
    if treated is None:
        return f"The arms are {arms.name} = {others}."
    return f"Treated: {arms.name} = {with_label(treated, labels)}. Compared with: {arms.name} = {others}."
