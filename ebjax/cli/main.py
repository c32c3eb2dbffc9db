"""The `ebjax` command. Results go to stdout; a failure is one message on stderr and a non-zero exit."""

import ast
import io
import json
import os
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence

from ebjax.cli import commands, records
from ebjax.cli.options import parser
from ebjax.errors import Error

_WITHOUT_PYTHON = {
    r" and convert it with pd\.to_numeric": "",
    r"with pd\.to_numeric": "to numbers in the file",
    r"with pd\.to_datetime and its format=": "to dates in the file",
    "set it to NaN": "empty it in the file",
    r"Fit with observed=data\[.*?\]\.notna\(\)": "Pass --observed",
}
_TEXT = r"""(?:'[^']*'|"[^"]*")"""
_BY_NAME = re.compile(rf"(outliers|tolerance)=(\{{(?:{_TEXT}: (?:{_TEXT}|[-+.\de]+)(?:, )?)+\}})")


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a level's name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        output = getattr(commands, args.command)(args)
        print(json.dumps(records.plain(output), indent=2) if args.json else output, flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Error, OSError, MemoryError) as error:
        print(f"ebjax: {_with_flags(str(error), args)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("ebjax: interrupted", file=sys.stderr)
        return 130
    return 0


def _as_pairs(option: re.Match[str]) -> str:
    """Python's `outliers={"pdays": "keep"}` as `--outliers pdays=keep`."""
    pairs = ",".join(f"{name}={value}" for name, value in ast.literal_eval(option[2]).items())
    return f"--{option[1]} {shlex.quote(pairs)}"


def _with_flags(message: str, args: Namespace) -> str:
    """Python's `max_weight=3` as this command's `--max-weight 3`."""

    for python, plain in _WITHOUT_PYTHON.items():
        message = re.sub(python, plain, message)

    def as_flag(option: re.Match[str]) -> str:
        name, value = option.groups("")
        flag = f"--{name.replace('_', '-')}"
        if not value or isinstance(getattr(args, name), bool):
            return flag
        return f"{flag}={value}" if value.lstrip("'\"").startswith("-") else f"{flag} {value}"

    keyword = re.compile(
        rf"""(?<![\w'"(-])(?!\w+=(?:keep|code|missing)\b)({"|".join(vars(args))})=(?!=)(True|[^\s.,:)]{{1,2}})?"""
    )
    # Pairs are translated apart: in --outliers level=keep, level is a column, though an option has its name.
    parts = []
    done = 0
    for option in _BY_NAME.finditer(message):
        parts += [keyword.sub(as_flag, message[done : option.start()]), _as_pairs(option)]
        done = option.end()
    return "".join([*parts, keyword.sub(as_flag, message[done:])])
