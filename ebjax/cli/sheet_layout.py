"""Adding a column to a sheet's own XML. Saving it with openpyxl would drop charts and formulas' values.

The column must join any Table or AutoFilter around the data, or sorting would part the rows from their weights.
"""

import re
from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.utils import column_index_from_string, get_column_letter
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.worksheet.table import Table
from openpyxl.xml.constants import ARC_WORKBOOK
from openpyxl.xml.functions import fromstring

_MOST_COLUMNS = 2**14
# Tags may have a namespace's prefix, which is each pattern's first group.
_ROW = re.compile(r"<(\w+:|)row\b([^>]*?)(?:/>|>(.*?)</\1row>)", re.DOTALL)
_CELL = re.compile(r"<(\w+:|)c\b([^>]*?)(?:/>|>.*?</\1c>)", re.DOTALL)
_END_OF_TABLE_COLUMNS = re.compile(r"</(\w+:|)tableColumns>")
_TEXT_CELL = '<{0}c r="{at}" t="inlineStr"><{0}is><{0}t>{value}</{0}t></{0}is></{0}c>'
_NUMBER_CELL = '<{0}c r="{at}"><{0}v>{value}</{0}v></{0}c>'


@dataclass(frozen=True)
class Layout:
    """Where the data is in a workbook. Rows and columns count from 1."""

    content: BytesIO
    part: str  # the sheet's file in the archive
    sheet: int  # its place among the sheets, from 0
    header: int
    used: Collection[int]  # the columns that the command names
    occupied: Collection[int]  # the columns that hold anything from the header down

    def totals_rows(self) -> range:
        """Those that a Table declares, whatever they are called."""
        for table in self._tables().values():
            end = CellRange(table.ref).max_row + 1
            return range(end - (table.totalsRowCount or 0), end)
        return range(0)

    def write_with_column(self, out: Path, name: str, values: Mapping[int, float]) -> None:
        """`values` are by row."""
        cells: dict[int, str | float] = {self.header: name, **values}
        with ZipFile(self.content) as source, ZipFile(out, "w") as target:
            sheet = source.read(self.part).decode()
            tables = self._tables()
            filters = [area for area in _areas(sheet, "autoFilter") if self._holds_the_data(area)]
            sortable = [*(CellRange(table.ref) for table in tables.values()), *filters]
            merged = [
                column
                for area in _areas(sheet, "mergeCell")
                for column in range(area.min_col, area.max_col + 1)
                if any(row in cells for row in range(area.min_row, area.max_row + 1))
            ]
            column = _free_column({*self.occupied, *merged}, sortable)

            sheet = _widened(_with_cells(sheet, column, cells), "dimension", column)
            changed = {self.part: sheet}
            if filters:
                changed[self.part] = _widened(sheet, "autoFilter|sortState", column)
                changed[ARC_WORKBOOK] = self._with_filter_named(source.read(ARC_WORKBOOK).decode(), column)
            for part, table in tables.items():
                changed[part] = _with_table_column(source.read(part).decode(), table, name, column)
            for item in source.infolist():
                target.writestr(copy(item), changed.get(item.filename) or source.read(item))

    def _holds_the_data(self, area: CellRange) -> bool:
        has_rows = area.min_row <= self.header + 1 and self.header <= area.max_row
        return has_rows and any(area.min_col <= column <= area.max_col for column in self.used)

    def _tables(self) -> dict[str, Table]:
        """Those that hold the data, by their file in the archive."""
        with ZipFile(self.content) as archive:
            if get_rels_path(self.part) not in archive.namelist():
                return {}
            links = get_dependents(archive, get_rels_path(self.part))
            parts = [link.target for link in links if link.Type.endswith("/table")]
            tables = {part: Table.from_tree(fromstring(archive.read(part))) for part in parts}
        return {part: table for part, table in tables.items() if self._holds_the_data(CellRange(table.ref))}

    def _with_filter_named(self, workbook: str, column: int) -> str:
        """The workbook has a hidden name for each sheet's AutoFilter, which repeats its range."""
        tag = rf'definedName(?=[^>]*"_xlnm\._FilterDatabase")(?=[^>]*localSheetId="{self.sheet}")[^>]*>'
        return re.sub(rf"({tag}[^<]*:\$)([A-Z]+)", lambda name: name[1] + _further(name[2], column), workbook)


def _areas(xml: str, tag: str) -> list[CellRange]:
    return [CellRange(area) for area in re.findall(rf'<(?:\w+:)?{tag}\b[^>]*\sref="([A-Z]+\d[^"]*)"', xml)]


def _free_column(occupied: Collection[int], sortable: list[CellRange]) -> int:
    """The column after the data's last. Notes may stand further right than a Table or an AutoFilter."""
    edge = max((area.max_col for area in sortable), default=_MOST_COLUMNS)
    column = max(one for one in occupied if one <= edge) + 1
    if column > _MOST_COLUMNS:
        raise ValueError("the sheet has no column left for the weights")
    if column in occupied:
        raise ValueError(
            f"the weights must join the Table or filter to be sorted with it, and need column "
            f"{get_column_letter(column)} to be empty"
        )
    return column


def _further(letters: str, column: int) -> str:
    return get_column_letter(max(column_index_from_string(letters), column))


def _widened(xml: str, tags: str, column: int) -> str:
    """With these tags' ranges reaching at least this column."""
    end_of_range = rf'(<(?:\w+:)?(?:{tags})\b[^>]*\sref="[A-Z]+\d+:)([A-Z]+)'
    return re.sub(end_of_range, lambda found: found[1] + _further(found[2], column), xml)


def _with_table_column(xml: str, table: Table, name: str, column: int) -> str:
    if table.tableType not in (None, "worksheet"):
        raise ValueError(
            f"a query fills the Table {table.displayName!r}, and refreshing it would part the rows from their "
            "weights unless it is unlinked"
        )
    if CellRange(table.ref).max_col + 1 != column:
        raise ValueError(f"the weights cannot join the Table {table.displayName!r}, which is not the last")
    identity = max(one.id for one in table.tableColumns) + 1
    xml = _END_OF_TABLE_COLUMNS.sub(rf'<\1tableColumn id="{identity}" name="{name}"/>\g<0>', xml)
    xml = re.sub(r'(tableColumns count=")\d+', rf"\g<1>{len(table.tableColumns) + 1}", xml)
    return _widened(xml, "table|autoFilter|sortState", column)


def _with_cells(xml: str, column: int, values: Mapping[int, str | float]) -> str:
    number = 0

    def extended(row: re.Match[str]) -> str:
        nonlocal number
        prefix, attributes, cells = row.groups("")
        stated = re.search(r"\sr=.(\d+)", attributes)
        number = int(stated[1]) if stated else number + 1
        if (value := values.get(number)) is None:
            return row[0]
        template = _TEXT_CELL if isinstance(value, str) else _NUMBER_CELL
        cell = template.format(prefix, at=f"{get_column_letter(column)}{number}", value=value)
        attributes = re.sub(r" spans=.[0-9: ]*.", "", attributes)
        return f"<{prefix}row{attributes}>{_with_cell(cells, column, cell)}</{prefix}row>"

    return _ROW.sub(extended, xml)


def _with_cell(cells: str, column: int, added: str) -> str:
    """A row's cells must stay in order. An empty one that was there for its style is replaced."""
    own = 0
    for cell in _CELL.finditer(cells):
        stated = re.search(r"\sr=.([A-Z]+)", cell[2])
        own = column_index_from_string(stated[1]) if stated else own + 1
        if own >= column:
            rest = cell.end() if own == column else cell.start()
            return cells[: cell.start()] + added + cells[rest:]
    return cells + added
