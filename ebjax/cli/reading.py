"""Reading a data file, in the format that its extension names."""

from collections.abc import Sequence
from pathlib import Path

from ebjax.cli.labelled import READERS, read_labelled
from ebjax.cli.parquet_files import read_parquet
from ebjax.cli.table import Table
from ebjax.cli.text_tables import read_text
from ebjax.cli.workbooks import read_workbook
from ebjax.errors import DataError, Error, check_choice

TEXT_FORMATS = (".csv", ".tsv", ".txt")
FORMATS = (*TEXT_FORMATS, ".parquet", ".xlsx", *READERS)


def format_of(path: Path) -> str:
    inner = Path(path.name.lower().removesuffix(".gz")).suffix
    kind = inner if inner in TEXT_FORMATS else path.suffix.lower()
    check_choice(f"The extension of {path}", kind, FORMATS)
    return kind


def read_table(
    path: Path, wanted: Sequence[str], encoding: str | None = None, sheet: str | None = None
) -> Table:
    """`wanted` are the columns that the command names, which show where the header is."""
    kind = format_of(path)
    path.stat()  # so that every format reports an absent file alike
    try:
        if kind in TEXT_FORMATS:
            return read_text(path, kind, wanted, encoding or "utf-8")
        if kind == ".xlsx":
            return read_workbook(path, wanted, sheet)
        return read_labelled(path, kind, encoding) if kind in READERS else read_parquet(path)
    except Error, MemoryError:
        raise
    except Exception as error:  # each library has its own exceptions for a damaged file
        raise DataError(f"{path} is not a readable {kind} file: {error}") from None
