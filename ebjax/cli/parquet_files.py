"""Parquet files."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from ebjax.cli.table import Table


def read_parquet(path: Path) -> Table:
    # Spark and Hive write timestamps as INT96. In Arrow's default of nanoseconds, 9999-12-31 wraps around.
    columns = parquet.read_table(path, coerce_int96_timestamp_unit="us")
    stored = list(parquet.read_metadata(path).schema)
    int96 = [one.path for one in stored if one.physical_type == "INT96"]
    columns = _with_nanoseconds(columns, path, [name for name in int96 if name in columns.column_names])
    # Arrow writes every timestamp as INT96, or none.
    only_int96 = bool(int96) and not any(one.logical_type.type == "TIMESTAMP" for one in stored)

    def append(out: Path, name: str, weights: pa.Array) -> None:
        extended = columns.append_column(name, weights)
        parquet.write_table(extended, out, use_deprecated_int96_timestamps=only_int96)

    ordered = [f"the order of {one.name!r}" for one in columns.schema if getattr(one.type, "ordered", False)]
    return Table(".parquet", columns, append, unportable=ordered)


def _with_nanoseconds(columns: pa.Table, path: Path, names: list[str]) -> pa.Table:
    """INT96 holds nanoseconds too. These columns keep theirs, unless a date is too far off for that unit."""
    for name in names:
        fine = parquet.read_table(path, columns=[name])[name]
        if pc.floor_temporal(fine, unit="microsecond").cast(columns[name].type).equals(columns[name]):
            columns = columns.set_column(columns.column_names.index(name), name, fine)
    return columns
