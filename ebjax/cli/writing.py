"""Writing a table with its weights: appended to in its own format, or converted with nothing lost."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from ebjax.cli.labelled import WRITERS, write_labelled
from ebjax.cli.numbers import as_exact_numbers
from ebjax.cli.reading import TEXT_FORMATS, format_of, read_table
from ebjax.cli.table import Table
from ebjax.cli.text_tables import write_text
from ebjax.cli.workbooks import write_workbook
from ebjax.errors import DataError
from ebjax.files import atomically


def check_outputs(inputs: Sequence[Path], outputs: Sequence[Path | None]) -> None:
    """Before any work: no output may be an input, another output, or in a folder that is not there."""
    taken = list(inputs)
    for path in filter(None, outputs):
        for other in taken:
            if path.resolve() == other.resolve() or (
                path.exists() and other.exists() and path.samefile(other)
            ):
                raise DataError(f"Writing {path} would overwrite {other}. Choose another name.")
        if path.is_dir() or not path.resolve().parent.is_dir():
            raise DataError(f"Cannot write {path}: it must name a file in a folder that exists.")
        taken.append(path)


def check_format(table: Table, path: Path) -> None:
    """Refuses a format that has no place for something in the table."""
    if (kind := format_of(path)) == ".sas7bdat":
        raise _refusal(table, path, "only SAS writes that format")
    lost = list(table.unportable)
    if kind not in (".dta", ".sav"):
        lost += [f"the value labels of {name!r}" for name in table.value_labels]
    if kind not in WRITERS:
        lost += [f"the label of {name!r}" for name in table.variable_labels]
        lost += ["the file's label"] * bool(table.file_label)
    if lost and kind != table.kind:
        raise _refusal(table, path, f"it would lose {lost[0]}")


def _refusal(table: Table, path: Path, reason: str) -> DataError:
    own = ".xpt" if table.kind == ".sas7bdat" else table.kind
    works = own != format_of(path) and (own == table.kind or not table.unportable)
    remedy = f"Write a {own} file instead." if works else "Change that in the input."
    return DataError(f"Cannot write {path}: {reason.rstrip('.')}. {remedy}")


def write_weights(table: Table, weights: np.ndarray, path: Path) -> str:
    """Gives the name of the weights' column, which is never one already there."""
    check_format(table, path)
    kind, name, added = format_of(path), "weight", pa.array(weights, pa.float64())
    while name in map(str.lower, table.columns.column_names):
        name = f"eb_{name}"
    if kind in TEXT_FORMATS:
        added = pc.replace_substring(added.cast(pa.string()), ".", table.decimal)
    try:
        with atomically(path) as scratch:
            if kind == table.kind:
                columns = table.columns
                table.append(scratch, name, added)
            else:
                columns = _converted(table, kind)
                _write(columns.append_column(name, added), table, scratch, kind)
            if kind in WRITERS or kind == ".xlsx" != table.kind:  # their libraries alter some values silently
                _compare(columns, table, read_table(scratch, [name]))
    except OSError, MemoryError:
        raise
    except Exception as error:  # each format has its own limits, and each library its own exceptions
        raise _refusal(table, path, " ".join(str(error).split())) from None
    return name


def _write(columns: pa.Table, source: Table, path: Path, kind: str) -> None:
    if kind in TEXT_FORMATS:
        write_text(columns, path, "," if kind == ".csv" else "\t")
    elif kind == ".xlsx":
        write_workbook(columns, path)
    elif len(set(columns.column_names)) < columns.num_columns:
        raise ValueError("two columns have the same name")
    elif kind == ".parquet":
        parquet.write_table(columns, path)
    else:
        write_labelled(columns, source, path, kind)


def _converted(table: Table, kind: str) -> pa.Table:
    """The columns in types that the format holds, less the empty ones that have no name."""
    columns, names = [], []
    for place, (name, values) in enumerate(
        zip(table.columns.column_names, table.columns.columns, strict=True)
    ):
        if table.separator and values.type == pa.string() and kind not in TEXT_FORMATS:
            exact = as_exact_numbers(values, table.decimal)
            for numbers in table.numbers.get(place), exact:
                if numbers is not None and pc.count_distinct(numbers, "all") == pc.count_distinct(
                    values, "all"
                ):
                    values = numbers
        if name or _plain(values).null_count < len(values):
            columns.append(values if kind == ".parquet" else _portable(values, kind))
            names.append(name)
    return pa.table(columns, names)


def _portable(values: pa.Array, kind: str) -> pa.Array:
    """As text, where the format's numbers or dates cannot hold the values."""
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if pa.types.is_floating(values.type) or pa.types.is_boolean(values.type):
        return values if kind in TEXT_FORMATS or values.type == pa.bool_() else values.cast(pa.float64())
    if pa.types.is_integer(values.type):
        largest = max(abs(end or 0) for end in pc.min_max(values).as_py().values())
        return values if largest < 10**15 else values.cast(pa.string())
    if pa.types.is_date(values.type) or (pa.types.is_timestamp(values.type) and not values.type.tz):
        if kind != ".xlsx" or str(pc.min(values)) >= "1900-03":
            for exact in pa.date32(), pa.timestamp("s"), pa.timestamp("ms"):
                with suppress(pa.ArrowInvalid):
                    if values.cast(exact).cast(values.type).equals(values):
                        return values.cast(exact)
    elif pa.types.is_duration(values.type):
        return pc.binary_join_element_wise(values.cast(pa.string()), values.type.unit, " ")
    return values.cast(pa.string())


def _plain(values: pa.Array) -> pa.Array:
    """With one way to be missing."""
    if pa.types.is_floating(values.type):
        return pc.if_else(pc.is_nan(values), None, values)
    return pc.if_else(pc.equal(values, ""), None, values) if values.type == pa.string() else values


def _compare(columns: pa.Table, source: Table, written: Table) -> None:
    for place, (name, values) in enumerate(zip(columns.column_names, columns.columns, strict=True)):
        before, after = _plain(values), _plain(written.columns[place])
        if (
            written.columns.column_names[place] != name
            or not (
                before.null_count == after.null_count == len(before) or before.equals(after.cast(before.type))
            )
            or written.value_labels.get(name) != source.value_labels.get(name)
            or written.variable_labels.get(name) != source.variable_labels.get(name)
        ):
            raise ValueError(f"it would change column {name!r}")
