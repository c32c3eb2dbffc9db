"""What a file's columns mean, given what the command uses them for."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ebjax.cli.numbers import all_match, as_numbers, decimal_mark, matching, merges, trimmed
from ebjax.cli.table import Table
from ebjax.errors import DataError, listing
from ebjax.frames.columns import column, spelling

_SPREADSHEET_ERROR = r"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!)"
_LOCAL_DATE = (
    r"(\d\d?[-/. ](\d\d?|\pL{3,9})[-/. ]\d\d(\d\d)?|\d{4}[/.]\d\d?[/.]\d\d?|\pL{3,9} \d\d?, \d{4})( .*)?"
)
_TOTAL = re.compile(r"(grand |sub-?)?totals?\b\W*(\(.*)?|(sum|mean|average|overall)\W*")
_NO_ANSWER = re.compile(
    r"\W*((do ?n.?t|does ?n.?t|not) know.*|dk\b.*|refus(ed|al)( to answer)?|no (answer|response)|missing( data)?"
    r"|unknown|n/?a|not (applicable|answered|ascertained|asked|stated|sure)|inap\w*|prefer not.*)\W*"
)
_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype(), pa.bool_(): pd.BooleanDtype()}


@dataclass(frozen=True)
class Uses:
    """The columns that a command names. One may have several uses."""

    covariates: Collection[str] = ()  # numbers or categories, as the file shows
    numbers: Collection[str] = ()  # outcomes, weights, a dose, a column with a target mean
    computed: Collection[str] = ()  # inside a formula's code
    codes: Collection[str] = ()  # C(k), clusters, strata and margins
    arms: Collection[str] = ()
    quoted: Collection[str] = ()  # text in the command, which may be a value's label

    def __add__(self, other: "Uses") -> "Uses":
        return Uses(*([*mine, *theirs] for mine, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def quantities(self) -> list[str]:
        return [*self.covariates, *self.numbers, *self.computed]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.arms, *self.quantities, *self.codes]))


def names_for(table: Table, wanted: Sequence[str]) -> dict[int, str]:
    """Each column's name, spelt as it is `wanted`. One with none is a row number, which a dot must not take in."""
    names = table.columns.column_names
    for name in wanted:
        alike = [place for place, other in enumerate(names) if spelling(other) == spelling(name)]
        if name not in names and len(alike) == 1 and names[alike[0]] not in wanted:
            names[alike[0]] = name
    return {place: name for place, name in enumerate(names) if name and not name.startswith("__index_level_")}


def for_analysis(
    table: Table, uses: Uses, decimal: str | None = None, keep_outliers: bool = False
) -> tuple[pd.DataFrame, Table]:
    """The columns used, with rows counted from 1; and the table, with what they showed about its text."""
    names = names_for(table, uses.names)
    for name in uses.names:
        column(pd.DataFrame(columns=list(names.values())), name)  # refuses an absent or repeated name
    if not len(table.columns):
        raise DataError("The file has a header and no rows.")
    used = {place: name for place, name in names.items() if name in uses.names}
    texts = {
        name: trimmed(table.columns[place])
        for place, name in used.items()
        if table.separator and table.columns[place].type == pa.string()
    }
    quantities = {name: text for name, text in texts.items() if name in uses.quantities}
    decimal = decimal or decimal_mark(quantities, table.separator or ",")
    frame, numbers = {}, dict[int, pa.Array]()
    for place, name in used.items():
        values, stored_name = table.columns[place], table.columns.column_names[place]
        if stored_name in table.faults:
            raise DataError(
                f"Column {name!r} has {table.faults[stored_name]}. Open and save it in a spreadsheet."
            )
        if name in texts:
            values = _of_text(name, texts[name], uses, decimal)
            numbers |= {place: values} if pa.types.is_floating(values.type) else {}
        elif pa.types.is_decimal(values.type) and name in uses.quantities:
            values = values.cast(pa.float64())
        frame[name] = values.to_pandas(
            date_as_object=False, types_mapper=_NULLABLE.get if values.null_count else None
        )
        if labels := table.value_labels.get(stored_name):
            frame[name] = _of_labels(frame[name].rename(name), labels, uses, keep_outliers)
    data = pd.DataFrame(frame, copy=False).set_axis(pd.RangeIndex(1, len(table.columns) + 1))
    _refuse_totals(table.columns, data)
    return data, replace(table, decimal=decimal, numbers=numbers)


def _of_text(name: str, text: pa.Array, uses: Uses, decimal: str) -> pa.Array:
    if (numbers := as_numbers(text, decimal)) is None:
        if len(errors := matching(text, _SPREADSHEET_ERROR)):
            row = pc.index(text, errors[0]).as_py() + 1
            raise DataError(f"Column {name!r} has {errors[0]} in row {row}. Correct the cell, or empty it.")
        if name in uses.quantities and all_match(text, _LOCAL_DATE):
            raise DataError(
                f"Column {name!r} has dates such as {text.drop_null()[0]}. Write them as 2024-01-31 to count "
                f"days, or write C({name}) if they are categories."
            )
        if name in uses.quantities and all_match(text, "(?i)true|false"):
            return pc.equal(pc.utf8_lower(text), "true")
        levels = text.unique().drop_null()  # an accent may be typed as a character of its own
        composed = pa.array([unicodedata.normalize("NFC", level) for level in levels.to_pylist()])
        return composed.take(pc.index_in(text, levels))
    whole = pc.all(pc.equal(numbers, pc.floor(numbers))).as_py()
    if whole and name not in uses.numbers and len(matching(text, r"0\d+|\+\d{7,}|-?\d{16,}")):
        return text  # an ID, whose leading zeros and last digits matter
    if name in (*uses.codes, *uses.arms):
        plain = name in uses.quantities or (whole and not len(matching(text, r"\d+[eE]\d+")))
        if not plain or (merges(text, numbers) and not (whole and name in uses.arms)):
            levels = text.filter(numbers.is_valid()).unique().sort()
            return pa.chunked_array(
                pa.DictionaryArray.from_arrays(codes, levels) for codes in pc.index_in(text, levels).chunks
            )
    return numbers


def _of_labels(values: pd.Series, labels: Mapping[float | str, str], uses: Uses, keep: bool) -> pd.Series:
    """Categories in the order of their codes, if all are labelled and the codes are not what is used."""
    name, present = values.name, sorted(values.dropna().unique().tolist())
    unlabelled = [code for code in present if code not in labels]
    spellings = {spelling(labels[code]) for code in present if code in labels}
    by_label = name in (*uses.computed, *uses.arms) and not spellings.isdisjoint(map(spelling, uses.quoted))
    if name not in uses.numbers and (by_label or not (unlabelled or name in (*uses.computed, *uses.arms))):
        distinct = len(spellings) + len(unlabelled) == len(present)
        levels = [
            labels.get(code, spelling(code)) if distinct else f"{code} {labels.get(code, '')}"
            for code in present
        ]
        return pd.Series(
            pd.Categorical.from_codes(pd.Index(present).get_indexer(values), levels, ordered=True)
        )
    if name not in uses.quantities or not pd.api.types.is_numeric_dtype(values):
        return values
    # A scale may label its ends. A labelled code that stands apart from the scale is no point on it.
    scale = unlabelled or [
        code for code in present if not re.fullmatch(r"-.*|9*[789]|77+|88+", spelling(code))
    ]
    low, high = min(scale, default=0), max(scale, default=0)
    while high + 1 in labels:
        high += 1
    while low - 1 in labels and (low != 0 or (not unlabelled and high <= -min(present))):
        low -= 1
    for code in (code for code in present if code in labels):
        certain = _NO_ANSWER.fullmatch(spelling(labels[code]))
        if certain or not (keep or low <= code <= high or spelling(code) in labels[code]):
            real = "remove its label" if certain else "pass --outliers keep"
            categories = f", or write C({name}) for categories" * (name in uses.covariates)
            raise DataError(
                f"Column {name!r} has the code {spelling(code)}, labelled {labels[code]!r}. If it means no answer, "
                f"make it a missing value in the file. If it is a real value, {real}{categories}."
            )
    return values


def _refuse_totals(cells: pa.Table, data: pd.DataFrame) -> None:
    """A row at either end that alone calls itself a total, or that holds the sum of a column."""
    numbers = [values.to_numpy(float, na_value=0) for _, values in data.select_dtypes("number").items()]
    for row in *range(len(data))[:-4:-1], 0:  # notes may follow a total
        shown = [values[row].as_py() for values in cells.columns]
        named = any(
            _TOTAL.fullmatch(spelling(cell)) and pc.sum(pc.equal(values, cell)).as_py() == 1
            for cell, values in zip(shown, cells.columns, strict=True)
        )
        if named or any(
            _is_sum(x[row], np.delete(x, row)) for x in numbers if 0 < x[row] == x.max() < np.inf
        ):
            raise DataError(
                f"Row {row + 1} looks like a total: {listing(shown, 20)}. Delete it, and any subtotals. "
                "If it is a real row, move it to the middle of the table."
            )


def _is_sum(value: float, others: np.ndarray) -> bool:
    return (
        int(np.count_nonzero(others)) >= 5
        and value > others.max()
        and abs(value - others.sum()) <= 1e-3 * value
    )
