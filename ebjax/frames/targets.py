"""Published figures, as terms and their target means."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ebjax.errors import DataError, InfeasibleError, listing
from ebjax.frames.arms import one_arm
from ebjax.frames.columns import Categories, Variable, Vector, as_frame, as_numbers, column, spelling
from ebjax.frames.covariates import Encoding, read_columns
from ebjax.frames.formula import Factor
from ebjax.frames.prepare import Prepared
from ebjax.frames.rows import select_rows
from ebjax.frames.term import Below, Term, probabilities, product

_STATISTICS = {"mean", "sd", "median", "quantiles"}


class Target(NamedTuple):
    term: Term
    value: float
    side: int = 0  # -1 if the mean must be at most `value`, 1 if at least, 0 if equal


def prepare_calibration(
    data: Any, figures: Any, missing: str, **weights: Any
) -> tuple[Prepared, list[Target]]:
    if not isinstance(figures, Mapping) or not figures:
        raise DataError('targets must be a dict by column, such as {"age": {"mean": 50, "sd": 10}}.')
    if missing == "indicator":
        raise DataError('Published figures give no target for missing values. Use missing="drop", or impute.')
    frame = as_frame(data)
    figures = {
        name: dict(given) if isinstance(given, pd.Series) else given for name, given in figures.items()
    }
    factors = [Factor(name, (name,), None, is_margin(given)) for name, given in figures.items()]
    columns = read_columns(frame, factors)
    for factor in factors:
        if not factor.categorical and isinstance(columns[factor.label], Categories):
            columns[factor.label] = as_numbers(column(frame, factor.label), "column with a mean or quantile")
    rows = select_rows(frame, columns, None, missing, **weights)
    encoding = Encoding(factors)
    variables, by_factor, _ = encoding.learn(rows.covariates, [])
    targets = [
        target
        for factor, terms in by_factor.items()
        for target in _targets(terms, variables[factor.label], factor.label, figures[factor.label])
    ]
    terms = [target.term for target in targets]
    return Prepared(
        rows, one_arm("", len(rows)), "calibration", encoding, variables, terms, len(terms)
    ), targets


def is_margin(given: Any) -> bool:
    return isinstance(given, Mapping) and bool(given) and not given.keys() & _STATISTICS


def _number(name: str, given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, int | float | np.number) or not np.isfinite(given):
        raise DataError(f"The target for {name!r} must be a finite number, not {given!r}.")
    return float(given)


def _targets(terms: list[Term], variable: Variable, name: str, given: Any) -> Iterator[Target]:
    if isinstance(variable, Categories):
        return _margin(terms, variable, name, {level: _number(name, share) for level, share in given.items()})
    return _statistics(terms[0], variable, given if isinstance(given, Mapping) else {"mean": given})


def _statistics(term: Term, values: Vector, given: Mapping[str, Any]) -> Iterator[Target]:
    name = term.name
    if (unknown := given.keys() - _STATISTICS) or not given:
        raise DataError(
            f"The target for {name!r} has {listing(unknown) or 'nothing'}; it may have {listing(sorted(_STATISTICS))}."
        )
    if "mean" in given:
        yield Target(term, _number(name, given["mean"]))
    if "sd" in given:
        if "mean" not in given or _number(name, given["sd"]) < 0:
            raise DataError(f"An sd for {name!r} must be positive, and needs a mean beside it.")
        yield Target(product([(term, float(given["mean"]))] * 2, f"{name}^2"), given["sd"] ** 2)
    quantiles = given.get("quantiles", {})
    if not isinstance(quantiles, Mapping) or any(isinstance(value, Mapping) for value in quantiles.values()):
        raise DataError(
            f"The quantiles of {name!r} must map levels to values, as in {{0.25: 40}}; in TOML, quote the levels."
        )
    pairs = [*quantiles.items(), *([(0.5, given["median"])] if "median" in given else [])]
    for written, figure in pairs:
        (level,), cut = probabilities(name, written), _number(name, figure)
        tied = bool((values == cut).any())
        # With rows at the cut, a quantile only says P(x < cut) <= level <= P(x <= cut).
        if tied:
            yield Target(
                Below(f"{name}<{cut:g} (at most {level:g})", (name,), term, cut, strict=True), level, -1
            )
        yield Target(
            Below(f"{name}<={cut:g}" + f" (at least {level:g})" * tied, (name,), term, cut), level, int(tied)
        )


def _margin(terms: list[Term], variable: Categories, name: str, given: dict[Any, float]) -> Iterator[Target]:
    positions = {level: variable.find(level) for level in given}
    if absent := [level for level, position in positions.items() if position is None and given[level] != 0]:
        raise InfeasibleError(
            f"No row has {name!r} = {listing(absent)}, so no weights can give it a share. "
            f"The levels in the data are {listing(variable.levels)}.",
            [f"{name}[{level}]" for level in absent],
        )
    if not given or min(given.values()) < 0 or len(set(map(spelling, given))) < len(given):
        raise DataError(f"The margin of {name!r} needs one share or count, 0 or more, for each level named.")
    total = sum(given.values())
    decimals = max(
        len(np.format_float_positional(share, 12, trim="-").partition(".")[2]) for share in given.values()
    )
    rounding = len(given) * 0.5 * 10.0 ** -max(decimals, 2) + 1e-9
    unlisted = [level for position, level in enumerate(variable.levels) if position not in positions.values()]
    counts = max(given.values()) > 1 or (decimals == 0 and total > 1)
    if counts and unlisted:
        raise DataError(
            f"The counts for {name!r} leave out {listing(unlisted)}. List every level, or give shares."
        )
    if not counts and (total > 1 + rounding or (not unlisted and total < 1 - rounding)):
        raise DataError(f"The shares of {name!r} sum to {total:.6g}, further from 1 than rounding explains.")
    scale = total if counts or not unlisted or total > 1 else 1.0
    return (
        Target(terms[position], given[level] / scale)
        for level, position in positions.items()
        if position is not None
    )
