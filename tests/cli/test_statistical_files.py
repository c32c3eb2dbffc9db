"""Parquet, Stata, SPSS and SAS files as other programs write and read them."""

import struct
from datetime import datetime
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from pyarrow import parquet

import ebjax
from ebjax import DataError
from ebjax.cli.meanings import for_analysis
from ebjax.cli.reading import read_table
from ebjax.cli.uses import Uses
from tests.cases import SMALL
from tests.cli.test_commands import DATA, balance, expected
from tests.cli.test_writing import weigh

SPSS_WEIGHT_AT = 76  # in the header, as PSPP's account of the format has it


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def analysed(name, uses):
    return for_analysis(read_table(Path(name), uses.names), uses)[0]


def test_sparks_timestamps_are_unchanged():
    ends = [datetime(9999, 12, 31), datetime(1, 1, 1), datetime(2020, 1, 2, 3, 4, 5, 6), None]
    fine = pa.array([1_600_000_000_123_456_789, -1, 0, None], pa.timestamp("ns"))
    table = pa.table({"x": [1, 2, 3, 4], "end": ends, "fine": fine})
    parquet.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert analysed("in.parquet", Uses(covariates=["end"])).end[1].year == 9999
    weigh(Path("in.parquet"), Path("out.parquet"))
    assert parquet.read_metadata("out.parquet").schema.column(1).physical_type == "INT96"
    assert parquet.read_table("out.parquet", coerce_int96_timestamp_unit="us")["end"].to_pylist() == ends
    assert parquet.read_table("out.parquet")["fine"].chunk(0) == fine
    weigh(Path("in.parquet"), Path("out.csv"))
    assert "9999-12-31" in Path("out.csv").read_text()


def test_stata_files_are_written_for_every_edition():
    frame = pd.DataFrame({"x": [1, 2], "town": ["Łódź", "a"], "essay": ["long" * 600, "short"]})
    frame.to_parquet("in.parquet")
    weigh(Path("in.parquet"), Path("out.dta"))
    assert b"<release>118</release>" in Path("out.dta").read_bytes()
    assert pd.read_stata("out.dta").to_dict("list") == frame.assign(weight=[0.5, 1.5]).to_dict("list")


def test_a_transport_file_is_version_5_where_the_table_fits():
    frame = pd.DataFrame({"x": [1.25, -2], "eight_ok": ["a" * 200, "b"]})
    frame.to_parquet("in.parquet")
    weigh(Path("in.parquet"), Path("out.xpt"))
    written = pd.read_sas("out.xpt", encoding="utf-8")  # pandas reads only version 5
    assert written.to_dict("list") == frame.assign(weight=[0.5, 1.5]).to_dict("list")


@pytest.mark.parametrize(
    ("name", "text", "label"), [("nine_long", "a", "b"), ("k", "é" * 101, "b"), ("k", "a", "b" * 41)]
)
def test_a_transport_file_is_version_8_where_it_must_be(name, text, label):
    pd.DataFrame({"x": [1], name: [text]}).to_stata(
        "in.dta", write_index=False, variable_labels={name: label}, version=118
    )
    weigh(Path("in.dta"), Path("out.xpt"))
    frame, about = pyreadstat.read_xport("out.xpt")
    assert b"LIBV8" in Path("out.xpt").read_bytes()
    assert frame[name][0] == text and about.column_names_to_labels[name] == label


@pytest.mark.parametrize("version", [5, 8])
def test_a_transport_file_of_two_data_sets_is_refused(version):
    for name in "DM", "VITALS12":
        pyreadstat.write_xport(DATA, f"{name}.xpt", table_name=name, file_format_version=version)
    library_header = 240
    Path("both.xpt").write_bytes(
        Path("DM.xpt").read_bytes() + Path("VITALS12.xpt").read_bytes()[library_header:]
    )
    with pytest.raises(DataError, match="holds the data sets 'DM', 'VITALS12'"):
        read_table(Path("both.xpt"), ["d"])


@pytest.mark.parametrize("shown", ["RACEF.", "RACE8.", "DATEGRP.", "TIMEPT."])
def test_a_users_sas_format_is_not_taken_for_numbers_or_dates(shown):
    frame = pd.DataFrame({"x": [1, 2, 3], "two": [1, 2, 2]})
    pyreadstat.write_xport(frame, "in.xpt", variable_format={"x": shown, "two": shown})
    with pytest.raises(DataError, match=rf"user's format {shown[:4]}.*C\(x\).*I\(x\)"):
        analysed("in.xpt", Uses(covariates=["x"]))
    assert analysed("in.xpt", Uses(codes=["x"], covariates=["two"])).to_dict("list") == frame.to_dict("list")


@pytest.mark.parametrize("shown", ["8.2", "BEST12.", "COMMA10.2", "DOLLAR8.", "PERCENT7.1", "TIME8.", "F8."])
def test_sas_own_formats_are_numbers(shown):
    pyreadstat.write_xport(pd.DataFrame({"x": [1, 2, 4]}), "in.xpt", variable_format={"x": shown})
    assert analysed("in.xpt", Uses(covariates=["x"])).x.tolist() == [1, 2, 4]


def test_the_advice_on_a_users_format_works(ebjax_on):
    data = DATA.assign(b=DATA.b % 3)
    pyreadstat.write_xport(data, "data.xpt", variable_format={"b": "RACEF."})
    assert "C(b)" in ebjax_on("data.xpt")
    for written, meant in ("C(b)", "C(b)"), ("I(b)", "b"):
        right = ebjax.balance(data, f"d ~ a + {meant}").effect("y").estimate
        assert ebjax_on("data.xpt", command=balance(f"d ~ a + {written}"))["estimate"] == pytest.approx(right)


def weight_by(path, record):
    content = bytearray(Path(path).read_bytes())
    struct.pack_into("<i", content, SPSS_WEIGHT_AT, record)
    Path(path).write_bytes(content)


def test_weight_by_is_found_after_long_text_and_is_written_back():
    frame = pd.DataFrame(
        {"town": ["a" * 20], "essay": ["b" * 300], "x": [1], "design_weight": [2.5], "z": [3]}
    )
    about = {"column_labels": {"x": "seven.."}, "missing_ranges": {"x": [{"lo": 8, "hi": 9}, 7]}}
    pyreadstat.write_sav(frame, "in.sav", **about)
    assert read_table(Path("in.sav"), ["x"]).weighted_by is None
    record = 3 + (32 + 6) + 1 + 1  # one for each 8 bytes of text, which is cut into segments of 255
    weight_by("in.sav", record)
    assert read_table(Path("in.sav"), ["x"]).weighted_by == "design_weight"
    weigh(Path("in.sav"), Path("out.sav"))
    assert read_table(Path("out.sav"), ["x"]).weighted_by == "design_weight"
    with pytest.raises(DataError, match="would lose WEIGHT BY design_weight"):
        weigh(Path("in.sav"), Path("out.dta"))


def test_weight_by_is_never_ignored_unasked(ebjax_on):
    data = DATA.assign(w=1 + DATA.index % 3)
    pyreadstat.write_sav(data, "data.sav")
    weight_by("data.sav", 6)
    message = ebjax_on("data.sav")
    assert "WEIGHT BY w" in message and "--sampling-weights w" in message and "--weight-off" in message
    right = ebjax.balance(data, SMALL, sampling_weights="w").effect("y").estimate
    assert ebjax_on("data.sav", "--sampling-weights", "w")["estimate"] == pytest.approx(right)
    assert ebjax_on("data.sav", "--weight-off")["estimate"] == expected()
    command = "calibrate", "--population", "data.sav", "--formula", "~ a"
    assert "--population-weights w" in ebjax_on("data.csv", content=DATA.to_csv(), command=command)
