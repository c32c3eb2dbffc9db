"""A column of cells that a file holds as text: numbers, truth values, durations or categories."""

import unicodedata

import pyarrow as pa
import pyarrow.compute as pc

from ebjax.cli.durations import as_durations
from ebjax.cli.numbers import all_match, as_numbers, matching, merges, most_match
from ebjax.cli.uses import Uses
from ebjax.errors import DataError
from ebjax.frames.columns import quoted

_SPREADSHEET_ERROR = r"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!)"
_LOCAL_DATE = (
    r"(\d\d?[-/. ](\d\d?|\pL{3,9})[-/. ]\d\d(\d\d)?|\d{4}[/.]\d\d?[/.]\d\d?|\pL{3,9} \d\d?, \d{4})( .*)?"
)
_DIGITS = r"\d[\d.,]*"
_ID = r"0\d+|\+\d{7,}|-?\d{16,}"  # whose leading zeros and last digits matter


def of_text(name: str, text: pa.Array, uses: Uses, decimal: str) -> pa.Array:
    numbers = as_numbers(text, decimal)
    if numbers is None:
        return _of_words(name, text, name in uses.quantities)
    whole = pc.all(pc.equal(numbers, pc.floor(numbers))).as_py()
    if whole and name not in uses.numbers and len(matching(text, _ID)):
        return text
    if name in (*uses.codes, *uses.arms):
        plain = name in uses.quantities or (whole and not len(matching(text, r"\d+[eE]\d+")))
        if not plain or (merges(text, numbers) and not (whole and name in uses.arms)):
            levels = text.filter(numbers.is_valid()).unique().sort()
            return pa.chunked_array(
                pa.DictionaryArray.from_arrays(codes, levels) for codes in pc.index_in(text, levels).chunks
            )
    return numbers


def _of_words(name: str, text: pa.Array, quantity: bool) -> pa.Array:
    if len(errors := matching(text, _SPREADSHEET_ERROR)):
        row = pc.index(text, errors[0]).as_py() + 1
        raise DataError(f"Column {name!r} has {errors[0]} in row {row}. Correct the cell, or empty it.")
    if quantity:
        if all_match(text, _LOCAL_DATE):
            raise DataError(
                f"Column {name!r} has dates such as {text.drop_null()[0]}. Write them as 2024-01-31 to count "
                f"days, or write C({quoted(name)}) if they are categories."
            )
        if all_match(text, "(?i)true|false"):
            return pc.equal(pc.utf8_lower(text), "true")
        if len(negatives := matching(text, rf"{_DIGITS}-")) and most_match(text, rf"{_DIGITS}-?"):
            raise DataError(
                f"Column {name!r} has {negatives[0]}. Put a minus sign before its number, or write "
                f"C({quoted(name)}) if they are categories."
            )
        if (durations := as_durations(name, text)) is not None:
            return durations
    levels = text.unique().drop_null()  # an accent may be typed as a character of its own
    composed = pa.array([unicodedata.normalize("NFC", level) for level in levels.to_pylist()])
    return composed.take(pc.index_in(text, levels))
