"""NA, which is R's missing value, and also North America and Namibia."""

import shlex

import pyarrow as pa
import pyarrow.compute as pc

from ebjax.cli.numbers import all_match, as_numbers, most_match, trimmed
from ebjax.cli.uses import Uses
from ebjax.errors import DataError

_CODE_IN_CAPITALS = r"[A-Z][A-Z&/-]{1,5}"  # such as EU, ZA and LATAM
_TRUTH_OR_DATE = r"(?i)true|false|\d{4}-\d\d-\d\d.*|\d+:\d\d.*"


def na_cells(cells: pa.Array) -> pa.Array:
    return pc.fill_null(pc.equal(pc.utf8_trim_whitespace(cells), "NA"), False)


def has_na_among_words(cells: pa.Array, decimal: str) -> bool:
    """Among numbers, truth values or dates it is always missing."""
    if not _has_na(cells):
        return False
    text = trimmed(cells)
    return as_numbers(text, decimal) is None and not all_match(text, _TRUTH_OR_DATE)


def na_meaning(name: str, cells: pa.Array, table: pa.Table, uses: Uses, decimal: str, dropping: bool) -> str:
    """A "code" among other codes in capitals, unless the file also writes NA among numbers; else "missing".

    With `dropping`, a wrong guess would lose a whole category or keep rows that should go, so none is made.
    """
    if not most_match(trimmed(cells), _CODE_IN_CAPITALS):
        return "missing"
    if dropping:
        raise DataError(
            f"In column {name!r}, NA may be a code, as for North America, or a missing value. Say which: "
            f"{_option(name, 'code')} or {_option(name, 'missing')}"
        )
    if name in (*uses.arms, *uses.numbers):  # another arm, or another answer, would change the question
        return "missing"
    only_among_words = all(has_na_among_words(other, decimal) for other in table.columns if _has_na(other))
    return "code" if only_among_words else "missing"


def na_notice(name: str, meaning: str) -> str:
    if meaning == "code":
        return f"Read NA in {name!r} as a category. If it is a missing value, pass {_option(name, 'missing')}"
    return f"Read NA in {name!r} as a missing value. If it is a category, pass {_option(name, 'code')}"


def _has_na(cells: pa.Array) -> bool:
    return cells.type == pa.string() and bool(pc.any(na_cells(cells)).as_py())


def _option(name: str, meaning: str) -> str:
    pair = f"{name}={meaning}"
    return f"--na {shlex.quote(pair)}"
