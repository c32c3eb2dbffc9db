"""In a workbook the weights go beside the data, and inside whatever sorts it."""

from datetime import datetime, time, timedelta
from pathlib import Path
from zipfile import ZipFile

import openpyxl
import pandas as pd
import pytest
from openpyxl.styles import Font
from openpyxl.utils.datetime import CALENDAR_MAC_1904
from openpyxl.worksheet.table import Table

from ebjax import DataError
from ebjax.cli.meanings import for_analysis
from ebjax.cli.reading import read_table
from ebjax.cli.uses import Uses
from tests.cli.test_writing import weigh

WEIGHTED = [("x", "k", "weight"), (3, "a", 0.5), (4, "b", 1.5)]


@pytest.fixture
def sheet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sheet = openpyxl.Workbook().active
    for row in WEIGHTED:
        sheet.append(row[:2])
    return sheet


def weighted(sheet):
    sheet.parent.save("in.xlsx")
    weigh(Path("in.xlsx"), Path("out.xlsx"))
    return openpyxl.load_workbook("out.xlsx").active


def test_the_weights_join_a_table(sheet):
    sheet.add_table(Table(displayName="People", ref="A1:B3"))
    sheet["E2"] = "a note"
    sheet["G1"] = "other"
    sheet.add_table(Table(displayName="Lookup", ref="G1:G3"))
    written = weighted(sheet)
    table = written.tables["People"]
    assert table.ref == table.autoFilter.ref == "A1:C3"
    assert [(one.id, one.name) for one in table.tableColumns] == [(1, "x"), (2, "k"), (3, "weight")]
    assert [row[:3] for row in written.values] == WEIGHTED
    assert written["E2"].value == "a note" and written.tables["Lookup"].ref == "G1:G3"


def test_a_tables_totals_row_is_not_data(sheet):
    sheet.append([3.5, "Mittelwert"])
    sheet.add_table(Table(displayName="People", ref="A1:B4", totalsRowCount=1))
    written = weighted(sheet)
    assert list(written.values) == [*WEIGHTED, (3.5, "Mittelwert", None)]
    assert written.tables["People"].ref == "A1:C4"


@pytest.mark.parametrize(("before", "after"), [("A1:B3", "A1:C3"), ("A1:B1", "A1:C1"), ("A1:Z9", "A1:Z9")])
def test_the_weights_join_a_filter(sheet, before, after):
    sheet.auto_filter.ref = before
    written = weighted(sheet)
    assert written.auto_filter.ref == after and list(written.values) == WEIGHTED
    with ZipFile("out.xlsx") as archive:
        assert f"!$A$1:${after[-2]}${after[-1]}<" in archive.read("xl/workbook.xml").decode()


def test_the_weights_are_never_left_outside_a_table(sheet):
    sheet.add_table(Table(displayName="People", ref="A1:B3"))
    sheet["C2"] = "a note"
    with pytest.raises(DataError, match="need column C to be empty"):
        weighted(sheet)
    sheet["C2"] = None
    sheet.tables["People"].tableType = "queryTable"
    with pytest.raises(DataError, match="a query fills the Table 'People'"):
        weighted(sheet)


@pytest.mark.parametrize("styled", [range(1, 27), [5, 16_384]])
def test_styled_empty_cells_are_not_data(sheet, styled):
    for column in styled:
        sheet.cell(1, column).font = Font(bold=True)
    written = weighted(sheet)
    assert list(written.iter_rows(max_col=3, values_only=True)) == WEIGHTED
    assert written.cell(1, styled[-1]).font.bold
    assert list(pd.read_excel("out.xlsx")) == ["x", "k", "weight"]


def test_a_merged_cell_does_not_hide_the_weights(sheet):
    sheet.merge_cells("B2:C2")
    assert [cell.value for cell in weighted(sheet)["D"]] == ["weight", 0.5, 1.5]


def read_times(sheet, values, shown):
    for row, value in enumerate(values, 2):
        sheet.cell(row, 1, value).number_format = shown
        sheet.cell(row, 2, "k")
    sheet.parent.save("in.xlsx")
    return for_analysis(read_table(Path("in.xlsx"), ["x"]), Uses(covariates=["x"]))[0].x


@pytest.mark.parametrize("from_1904", [False, True])
@pytest.mark.parametrize("shown", ["[h]:mm:ss", "h:mm", "mm:ss.0", "[$-F400]h:mm:ss\\ AM/PM"])
def test_durations_are_durations(sheet, shown, from_1904):
    if from_1904:
        sheet.parent.epoch = CALENDAR_MAC_1904
    hours = [0, 1.5, 25.25, 0.0001]
    found = read_times(sheet, [*(one / 24 for one in hours), "NA"], shown)
    assert found[:-1].tolist() == [timedelta(hours=one) for one in hours]
    assert found.iloc[-1] is pd.NaT


def test_a_moment_that_shows_only_its_time_keeps_its_date(sheet):
    moments = [datetime(2024, 1, 5, 8, 30), datetime(2024, 1, 6, 7)]
    assert read_times(sheet, moments, "h:mm").tolist() == moments


def test_text_among_durations_is_shown(sheet):
    with pytest.raises(DataError, match="looks like times, but has 'DNF'"):
        read_times(sheet, [time(1), time(2), "DNF"], "h:mm")
