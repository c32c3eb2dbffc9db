"""No option is dropped by being repeated."""

import argparse

import pytest

from ebjax.cli.options import parser

BALANCE = "balance data.csv --formula d~a"


def parse(line):
    return parser().parse_args(line.split())


def every_option():
    (commands,) = (one for one in parser()._actions if isinstance(one, argparse._SubParsersAction))
    return [
        pytest.param(name, action, id=f"{name} {action.option_strings[0]}")
        for name, command in commands.choices.items()
        for action in command._actions
        if action.option_strings and action.nargs != 0
    ]


@pytest.mark.parametrize(("command", "action"), every_option())
def test_a_repeated_option_keeps_both_values_or_is_refused(command, action, capsys):
    flag = action.option_strings[0]
    required = {
        "balance": "data.csv" if flag == "--formula" else "data.csv --formula d~a",
        "calibrate": "data.csv" if flag in ("--targets", "--population") else "data.csv --targets t.toml",
        "simulate": "hainmueller",
    }
    words = {"--outliers": ["raise", "keep"], "--na": ["code", "missing"]}
    values = action.choices or words.get(flag, ["1", "2"])
    count = 2 if action.nargs == 2 else 1
    repeated = " ".join(f"{flag} " + f"{value} " * count for value in values[:2])
    try:
        args = parse(f"{command} {required[command]} {repeated}")
    except SystemExit:
        assert f"{flag}: given twice" in capsys.readouterr().err
    else:
        assert list(map(float, getattr(args, action.dest))) == [1, 2]


def test_lists_and_pairs_add_up():
    args = parse(
        f"{BALANCE} --at 60 --at 120 180 --tolerance a=0.1 --tolerance b=0.2,I(c==1)=0 --seed 1 --seed 1"
    )
    assert args.at == [60, 120, 180]
    assert args.tolerance == {"a": 0.1, "b": 0.2, "I(c==1)": 0}
    assert args.seed == 1


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--cluster a --cluster b", "given twice, as a and as b"),
        ("--level 0.95 --level 0.9", "given twice"),
        ("--tolerance 0.1 --tolerance a=0.2", "given twice"),
        ("--tolerance a=0.1 --tolerance a=0.2", "'a' has two values"),
        ("--moments a=2,a=3", "'a' has two values"),
        ("--moments a=2,b", "'b' is not like name=value"),
    ],
)
def test_values_that_compete_are_refused(more, message, capsys):
    with pytest.raises(SystemExit):
        parse(f"{BALANCE} {more}")
    assert message in capsys.readouterr().err
