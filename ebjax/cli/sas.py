"""What pyreadstat leaves to its caller in SAS files: whose a format is, and a transport file's layout."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd
from pandas.api import types

from ebjax.errors import DataError, listing

# SAS's own formats for numbers, less their widths. Any other is from a user's PROC FORMAT.
DATETIME_FORMATS = r"DATETIME|DATEAMPM|(E|B|IS)8601DT"
DATE_FORMATS = (
    r"DATE|(YYMMDD|MMDDYY|DDMMYY|YYMM|MMYY|YYQR?)[BCDNPS]?|YYMON|MONYY|(WEEK|WORD)DAT[EX]|JULIAN"
    r"|(E|B|IS)8601DA"
)
_OTHER_FORMATS = (
    r"|[DEFZ]|BEST[DX]?|COMMAX?|DOLLARX?|EUROX?|YEN|NUMX|PERCENTN?|NEGPAREN|PVALUE|ODDSR|FRACT|FLOAT|SSN"
    r"|BINARY|HEX|OCTAL|ROMAN|WORD[FS]|SIZEK(B|MG)?|IEEER?|P?IBR?|P[DK]|RB|ZD|S370F\w+"
    r"|NL(BEST|NUM|MNY|MN[IL]|PCT|PVALUE|DAT|TIM|STR)\w*|EURDF\w+|(E|B|IS)8601\w+"
    r"|TIME(AMPM)?|TOD|HHMM|MMSS|HOUR|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)"
    r"|DAY|DOWNAME|JULDAY|MONNAME|MONTH|QTRR?|WEEKDAY|(YY)?WEEK[UVW]|YEAR|NENGO|MINGUO"
)
_BUILT_IN = re.compile(rf"({DATETIME_FORMATS}|{DATE_FORMATS}|{_OTHER_FORMATS})[\d.]*", re.IGNORECASE)

# A transport file is a run of records. Version 5's limits are in bytes.
_RECORD = 80
_MEMBER_HEADER = re.compile(rb"HEADER RECORD\*{7}(MEMBER  |MEMBV8  )HEADER RECORD!{7}")
_LONGEST_NAME = 8
_LONGEST_LABEL = 40
_LONGEST_TEXT = 200


def users_formats(formats: Mapping[str, str]) -> dict[str, str]:
    """By column of numbers. Such a format holds value labels, which SAS keeps in another file."""
    return {
        name: shown
        for name, shown in formats.items()
        if not shown.startswith("$") and not _BUILT_IN.fullmatch(shown)
    }


def require_one_member(path: Path) -> None:
    """pyreadstat would read a second data set's bytes as further rows of the first."""
    content = path.read_bytes()
    starts = [found.start() for found in _MEMBER_HEADER.finditer(content) if found.start() % _RECORD == 0]
    if len(starts) > 1:
        # Two records on, the member's name follows the word SAS.
        records = [content[start + 2 * _RECORD : start + 3 * _RECORD] for start in starts]
        names = [record[8:40].partition(b"SASDATA")[0].decode("latin-1").strip() for record in records]
        raise DataError(f"{path} holds the data sets {listing(names)}. Export the one you need by itself.")


def is_version_8(path: Path) -> bool:
    with path.open("rb") as file:
        return b"LIBV8" in file.read(_RECORD)


def transport_version(frame: pd.DataFrame, labels: Mapping[str, str], formats: Mapping[str, str]) -> int:
    """5 if the table fits it, since regulators require it and many programs read no other; else 8."""
    format_names = [shown.rstrip("0123456789.") for shown in formats.values()]
    text_columns = [values for _, values in frame.items() if types.infer_dtype(values) == "string"]
    fits = (
        _longest([*frame.columns, *format_names]) <= _LONGEST_NAME
        and _longest(labels.values()) <= _LONGEST_LABEL
        and all(_longest(values.dropna().unique()) <= _LONGEST_TEXT for values in text_columns)
    )
    return 5 if fits else 8


def _longest(texts: Iterable[str]) -> int:
    return max((len(text.encode()) for text in texts), default=0)
