"""Rows whose outcome, cluster or stratum is missing. The library's `missing=` covers only what a fit reads."""

import sys
from argparse import Namespace

import numpy as np
import pandas as pd

from ebjax.cli.answered import AmongAnswered
from ebjax.cli.inputs import named
from ebjax.errors import DataError, listing
from ebjax.frames.columns import count, incomplete_rows
from ebjax.frames.formula import parse
from ebjax.results.calibration import Calibration

_RESPONDENTS_ONLY = (
    "If every row should have one, and those that do are to stand for the whole population, "
    "pass --respondents-only: they alone are then weighted to the targets."
)


def unanswered(args: Namespace, data: pd.DataFrame) -> np.ndarray:
    """The rows in which what is asked for is missing."""
    if not args.outcome:
        return incomplete_rows(data, _asked_for(args, data))
    first, *others = (incomplete_rows(data, [name]) for name in args.outcome)
    if any((gap != first).any() for gap in others):
        raise DataError(
            f"The outcomes {listing(args.outcome)} are missing in different rows, so dropping one's gaps "
            "would move another's estimate. Run the command once for each --outcome."
        )
    return first


def rows_to_balance(args: Namespace, data: pd.DataFrame) -> pd.DataFrame:
    if args.missing != "drop":
        return data
    dropped = _without_design(args, data)
    if not args.observed:
        dropped |= unanswered(args, data)
    return _without(data, dropped)


def rows_to_calibrate(args: Namespace, data: pd.DataFrame) -> pd.DataFrame:
    """A row with no outcome stays, since the targets describe it too."""
    dropped = np.zeros(len(data), bool)
    if args.missing == "drop":
        dropped = _without_design(args, data)
    if args.respondents_only:
        return _without(data, dropped | unanswered(args, data))
    if dropped.any() and (both := np.sum(dropped & unanswered(args, data))):
        raise DataError(
            f"There is neither an outcome nor a {listing(named(args.cluster, args.strata))} in "
            f"{count(both, 'row')}. If the outcome was asked only of some, the targets describe those rows too: "
            f"give each its cluster and stratum, or a cluster of its own. {_RESPONDENTS_ONLY}"
        )
    return _without(data, dropped)


def among_answered(args: Namespace, data: pd.DataFrame, fit: Calibration) -> tuple[Calibration, list[str]]:
    """The fit, made to leave rows with no outcome out of its means, and a note if there are any."""
    weighted = data[fit.weights > 0]
    asked_for = _asked_for(args, data)
    if not incomplete_rows(weighted, asked_for).any():
        return fit, []
    rows = count(unanswered(args, weighted).sum(), "row")
    problem = f"{listing(name for name in asked_for if weighted[name].isna().any())} is missing in {rows}."
    if not args.outcome or args.treatment or args.versus or args.at:
        raise DataError(
            f"{problem} If it was asked only of some, write every row's --weights without asking for it, and "
            f"analyse those who answered with those weights. {_RESPONDENTS_ONLY}"
        )
    if args.missing != "drop":
        raise DataError(
            f"{problem} If it was asked only of some, pass --missing drop: every row is weighted to the targets, "
            f"and the mean is among those who answered. {_RESPONDENTS_ONLY}"
        )
    note = (
        f"{problem} Every row is weighted to the targets, and the mean is among those who answered. "
        f"{_RESPONDENTS_ONLY}"
    )
    return AmongAnswered.of(fit), [note]


def _asked_for(args: Namespace, data: pd.DataFrame) -> list[str]:
    if args.regression:
        model = parse(args.regression, data)
        return [*model.treatment.columns, *model.covariates]
    return args.outcome or args.survival or []


def _without_design(args: Namespace, data: pd.DataFrame) -> np.ndarray:
    return incomplete_rows(data, named(args.cluster, args.strata))


def _without(data: pd.DataFrame, dropped: np.ndarray) -> pd.DataFrame:
    if not dropped.any():
        return data
    print(f"Dropped {count(dropped.sum(), 'row')} with a missing outcome or cluster.", file=sys.stderr)
    return data[~dropped]
