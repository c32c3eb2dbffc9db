"""Reading numbers from cells of text, without guessing what a comma or a point means."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from ebjax.errors import DataError

_MISSING_MARKS = pa.array(["", "NA", "N/A", "#N/A", "n/a", "NaN", "nan", "NULL", "null"])
_OTHER_MARK = {".": ",", ",": "."}


def trimmed(cells: pa.Array) -> pa.Array:
    """Without outer spaces, and null where missing."""
    text = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(text, _MISSING_MARKS), None, text)


def matching(text: pa.Array, pattern: str) -> pa.Array:
    return text.filter(pc.match_substring_regex(text, f"^({pattern})$"))


def all_match(text: pa.Array, pattern: str) -> bool:
    return all(len(matching(part, pattern)) == len(part) - part.null_count for part in (text[:100], text))


def most_match(text: pa.Array, pattern: str) -> bool:
    return 2 * len(matching(text, pattern)) > len(text) - text.null_count


def merges(text: pa.Array, numbers: pa.Array) -> bool:
    """Whether cells that differ, such as 1.1 and 1.10, are one number."""
    return pc.count_distinct(text.filter(numbers.is_valid())) != pc.count_distinct(numbers)


def _grouped(mark: str) -> str:
    return rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+"


def decimal_mark(columns: Mapping[str, pa.Array], separator: str) -> str:
    """The mark that these columns' numbers show. 1.234 and 1,234 show neither: they may be thousands."""
    unclear = None
    for mark in ".,":
        decimals = rf"([-+]?\d*|{_grouped(_OTHER_MARK[mark])})\{mark}\d+([eE][-+]?\d+)?"
        for name, text in columns.items():
            marked = text.filter(pc.match_substring(text, mark))
            if not all_match(marked, _grouped(mark)):
                if any(
                    all_match(part, decimals) and not all_match(part, _grouped(mark))
                    for part in (marked[:100], marked)
                ):
                    return mark
            # Between commas, or in a column with no plain whole number, a point is a decimal point.
            elif len(marked) and (
                mark == "," or separator == ";" or (separator != "," and len(matching(text, r"[-+]?\d+")))
            ):
                unclear = unclear or (name, marked[0].as_py())
    if unclear:
        raise DataError(
            f"In column {unclear[0]!r}, {unclear[1]!r} could have three decimals or a thousands mark. "
            "Pass --decimal . or --decimal , to say which is the decimal mark."
        )
    return "."


def as_numbers(text: pa.Array, decimal: str) -> pa.Array | None:
    """None unless every cell is a number or missing."""
    if decimal == "." and (numbers := _cast(text, pa.float64())) is not None:
        return numbers
    text, thousands = (
        pc.if_else(pc.match_substring_regex(text, r"^\.[a-z]?$"), None, text),
        _OTHER_MARK[decimal],
    )
    if not all_match(
        text.filter(pc.match_substring(text, thousands)), rf"{_grouped(thousands)}(\{decimal}\d*)?"
    ):
        return None
    return _cast(pc.replace_substring(pc.replace_substring(text, thousands, ""), decimal, "."), pa.float64())


def as_exact_numbers(cells: pa.Array, decimal: str) -> pa.Array | None:
    """None unless the numbers are spelt as the cells are, so that nothing is lost if they are codes."""
    text = trimmed(cells)
    if len(matching(text, r"(?i).*(inf|nan).*" + rf"|.*\..*|{_grouped(',')}" * (decimal == ","))):
        return None
    text = pc.replace_substring(text, decimal, ".")
    spelt = pc.replace_substring_regex(text, r"\.0$", "")
    for kind in pa.int64(), pa.float64():
        if (numbers := _cast(text, kind)) is not None and text.null_count < len(text):
            differs = text.filter(pc.not_equal(numbers.cast(pa.string()), spelt))
            if all(cell in (repr(float(cell)), f"{float(cell):.15g}") for cell in differs.to_pylist()):
                return numbers
    return None


def _cast(text: pa.Array, kind: pa.DataType) -> pa.Array | None:
    try:
        return text.cast(kind)
    except pa.ArrowInvalid:
        return None
