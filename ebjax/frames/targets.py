"""Published figures, as terms and their target means."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ebjax.errors import DataError, InfeasibleError, listing
from ebjax.frames.arms import one_arm
from ebjax.frames.columns import (
    Categories,
    Variable,
    Vector,
    as_categories,
    as_frame,
    as_numbers,
    check_spellings,
    column,
    count,
)
from ebjax.frames.covariates import Encoding
from ebjax.frames.dates import day_number, holds_days
from ebjax.frames.formula import Factor
from ebjax.frames.prepare import Prepared
from ebjax.frames.rows import select_rows
from ebjax.frames.term import Below, Term, probabilities, product

_STATISTICS = {"mean", "sd", "median", "quantiles"}


class Target(NamedTuple):
    term: Term
    value: float

    @property
    def side(self) -> int:
        return self.term.side if isinstance(self.term, Below) else 0


def prepare_calibration(
    data: Any, figures: Any, missing: str, **options: Any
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
    columns = {name: _read(column(frame, name), given) for name, given in figures.items()}
    rows = select_rows(frame, columns, None, missing, **options)
    figures |= {
        name: _in_days(given)
        for name, given in figures.items()
        if not is_margin(given) and holds_days(frame[name])
    }
    encoding = Encoding(factors)
    variables, by_factor, _ = encoding.learn(rows.covariates, [])
    targets = [
        target
        for factor, terms in by_factor.items()
        for target in _targets(terms, variables[factor.label], factor.label, figures[factor.label])
    ]
    _check_totals({name: list(given.values()) for name, given in figures.items() if is_margin(given)})
    terms = [target.term for target in targets]
    return Prepared(
        rows, one_arm("", len(rows)), "calibration", encoding, variables, terms, len(terms)
    ), targets


def is_margin(given: Any) -> bool:
    return isinstance(given, Mapping) and bool(given) and not given.keys() & _STATISTICS


def _read(values: pd.Series, given: Any) -> Variable:
    if not is_margin(given):
        return as_numbers(values, "column with a mean or quantile")
    found = as_categories(values, declared=True)
    if not isinstance(values.dtype, pd.CategoricalDtype) and not given.keys() >= set(found.levels):
        check_spellings(values.name, found.levels)
    return found


def _in_days(given: Any) -> Any:
    if isinstance(given, Mapping):
        return {key: _in_days(figure) for key, figure in given.items()}
    return given if np.isnan(days := day_number(given)) else days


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
        if not 0 <= (mean := _number(name, given["mean"])) <= 1 and ((values == 0) | (values == 1)).all():
            percentage = f"{mean / 100:g} for {mean:g}%, or " if 1 < mean <= 100 else ""
            raise DataError(
                f"{name!r} is 0 or 1, so its target is a share between 0 and 1, not {mean:g}. "
                f"Give {percentage}a count divided by the size of the published sample."
            )
        yield Target(term, mean)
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
            yield Target(Below(f"{name}<{cut:g} (at most {level:g})", (name,), term, cut, True, -1), level)
        label = f"{name}<={cut:g}" + f" (at least {level:g})" * tied
        yield Target(Below(label, (name,), term, cut, side=int(tied)), level)


def _margin(terms: list[Term], variable: Categories, name: str, given: dict[Any, float]) -> Iterator[Target]:
    positions = {level: variable.find(level) for level in given}
    if absent := [level for level, position in positions.items() if position is None and given[level] != 0]:
        raise InfeasibleError(
            f"No row has {name!r} = {listing(absent)}, so no weights can give it a share. "
            f"The levels in the data are {listing(variable.levels)}.",
            [f"{name}[{level}]" for level in absent],
        )
    found = [position for position in positions.values() if position is not None]
    if min(shares := list(given.values())) < 0 or len(set(found)) < len(found):
        raise DataError(f"The margin of {name!r} needs one share or count, 0 or more, for each level named.")
    total, counts, rounding = sum(shares), _are_counts(shares), _rounding(shares, 2)
    unlisted = [level for position, level in enumerate(variable.levels) if position not in found]
    if not counts and (total > 1 + rounding or (not unlisted and total < 1 - rounding)):
        raise DataError(f"The shares of {name!r} sum to {total:.6g}, further from 1 than rounding explains.")
    if unlisted and (counts or 1 - total < min(rounding - 2e-9, 0.011) + 1e-12):
        rows = count(np.isin(variable.codes, found, invert=True).sum(), "row")
        raise DataError(
            f"The {'counts' if counts else f'shares, which sum to {total:.6g},'} for {name!r} leave out "
            f"{listing(unlisted)}, in {rows}. To drop those rows, give the level 0, as in {unlisted[0]!r}: 0. "
            f"To keep them, give it {'a count' if counts else 'a share, and lower the others'}."
        )
    scale = 1.0 if unlisted else total
    return (
        Target(terms[position], given[level] / scale)
        for level, position in positions.items()
        if position is not None
    )


def _are_counts(figures: list[float]) -> bool:
    return max(figures) > 1 or (sum(figures) > 1 and set(figures) <= {0, 1})


def _rounding(figures: list[float], least_decimals: int = 0) -> float:
    """How far rounding may have moved their sum."""
    decimals = (len(np.format_float_positional(float(x), 12, trim="-").partition(".")[2]) for x in figures)
    return len(figures) * 0.5 * 10.0 ** -max(least_decimals, *decimals) + 1e-9


def _check_totals(margins: dict[str, list[float]]) -> None:
    """Counts of one population have one total. Percentages may stand beside counts that are nowhere near 100."""
    totals = {name: (sum(x), _rounding(x)) for name, x in margins.items() if _are_counts(x)}
    if any(not 80 < total < 120 for total, _ in totals.values()):
        totals = {name: (total, slack) for name, (total, slack) in totals.items() if abs(total - 100) > slack}
    for (name, (total, slack)), (other, (theirs, more)) in combinations(totals.items(), 2):
        if abs(total - theirs) > slack + more:
            raise DataError(
                f"The counts for {name!r} sum to {total:,.10g}, but those for {other!r} to {theirs:,.10g}. "
                "Correct them; or, if each margin is right in proportion, divide it by its total to give shares."
            )
