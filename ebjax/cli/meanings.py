"""What a file's columns mean, given what the command uses them for."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ebjax.cli.na_codes import has_na_among_words, na_cells, na_meaning, na_notice
from ebjax.cli.numbers import decimal_mark, trimmed
from ebjax.cli.table import Table
from ebjax.cli.text_columns import of_text
from ebjax.cli.totals import refuse_totals
from ebjax.cli.uses import Uses
from ebjax.cli.value_labels import of_labels
from ebjax.cli.values import ByColumn, for_column
from ebjax.errors import DataError
from ebjax.frames.columns import column, quoted, spelling

_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype(), pa.bool_(): pd.BooleanDtype()}


def names_for(table: Table, wanted: Sequence[str]) -> dict[int, str]:
    """Each column's name, spelt as it is `wanted`. One with none is a row number, which a dot must not take in."""
    names = table.columns.column_names
    for name in wanted:
        alike = [place for place, other in enumerate(names) if spelling(other) == spelling(name)]
        if name not in names and len(alike) == 1 and names[alike[0]] not in wanted:
            names[alike[0]] = name
    return {place: name for place, name in enumerate(names) if name and not name.startswith("__index_level_")}


def used_columns(table: Table, uses: Uses) -> dict[int, str]:
    """The names that the command gives them, by place."""
    names = names_for(table, uses.names)
    header = pd.DataFrame(columns=list(names.values()))
    for name in uses.names:
        column(header, name)  # refuses an absent or repeated name
    return {place: name for place, name in names.items() if name in uses.names}


def for_analysis(
    table: Table,
    uses: Uses,
    decimal: str | None = None,
    outliers: ByColumn = "raise",
    na: ByColumn = None,
    missing: str = "raise",
) -> tuple[pd.DataFrame, Table]:
    """The columns used, with rows counted from 1; and the table, with what they showed about its text.

    The options are the command's.
    """
    used = used_columns(table, uses)
    if not len(table.columns):
        raise DataError("The file has a header and no rows.")
    texts = {
        name: trimmed(table.columns[place])
        for place, name in used.items()
        if table.separator and table.columns[place].type == pa.string()
    }
    quantities = {name: text for name, text in texts.items() if name in uses.quantities}
    decimal = decimal or decimal_mark(quantities, table.separator or ",")
    frame = {}
    numbers = {}
    notices = []
    for place, name in used.items():
        cells = table.columns[place]
        stored_name = table.columns.column_names[place]
        _refuse_unusable(table, place, name, uses)
        values = cells
        if name in texts:
            text = texts[name]
            if has_na_among_words(cells, decimal):
                meaning = for_column(na, name)
                if meaning is None:
                    meaning = na_meaning(name, cells, table.columns, uses, decimal, missing == "drop")
                    notices.append(na_notice(name, meaning))
                if meaning == "code":
                    text = pc.if_else(na_cells(cells), "NA", text)
            values = of_text(name, text, uses, decimal)
            if pa.types.is_floating(values.type):
                numbers[place] = values
        elif pa.types.is_decimal(cells.type) and name in uses.quantities:
            values = cells.cast(pa.float64())
        elif pa.types.is_time(cells.type) and name in uses.quantities:  # since midnight
            values = cells.cast(pa.time64("ns")).cast(pa.int64()).cast(pa.duration("ns"))
        frame[name] = values.to_pandas(
            date_as_object=False, types_mapper=_NULLABLE.get if values.null_count else None
        )
        if name not in texts:
            frame[name] = _without_blanks(frame[name])
        if labels := table.value_labels.get(stored_name):
            keep = for_column(outliers, name) == "keep"
            frame[name] = of_labels(frame[name].rename(name), labels, uses, keep)
    data = pd.DataFrame(frame, copy=False).set_axis(pd.RangeIndex(1, len(table.columns) + 1))
    refuse_totals(table.columns, data, used)
    return data, replace(table, decimal=decimal, numbers=numbers, notices=notices)


def _without_blanks(values: pd.Series) -> pd.Series:
    """Blank text, which Parquet tells from a null, is missing to the library too."""
    if pd.api.types.infer_dtype(values) not in ("string", "categorical"):
        return values
    blanks = [level for level in values.unique() if isinstance(level, str) and not level.strip()]
    return values.mask(values.isin(blanks))


def _refuse_unusable(table: Table, place: int, name: str, uses: Uses) -> None:
    stored_name = table.columns.column_names[place]
    if fault := table.faults.get(stored_name):
        raise DataError(f"Column {name!r} has {fault}. Open and save it in a spreadsheet.")
    shown = table.users_formats.get(stored_name)
    # Two values are balanced alike as numbers and as categories.
    if shown and name in uses.covariates and pc.count_distinct(table.columns[place]).as_py() > 2:
        raise DataError(
            f"Column {name!r} has the user's format {shown}, whose labels SAS keeps in another file. Write "
            f"C({quoted(name)}) if its values are codes, or I({quoted(name)}) if they are amounts."
        )
