"""Published figures, as terms and their target means."""

from collections.abc import Container, Iterator, Mapping
from itertools import combinations
from numbers import Real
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
    crossed,
)
from ebjax.frames.covariates import Encoding
from ebjax.frames.dates import day_number, holds_days
from ebjax.frames.factor import Factor
from ebjax.frames.prepare import Prepared
from ebjax.frames.rows import select_rows
from ebjax.frames.term import Below, Level, Product, Term, Value, Variables, probabilities, product

_STATISTICS = {"mean", "total", "sd", "median", "quantiles"}
_GROUP = "(by)"


class Target(NamedTuple):
    term: Term
    value: float


Figures = dict[tuple[str, ...], Any]  # by the column, or the crossed columns, that they are about


def prepare_calibration(
    data: Any, targets: Any, total: Any, missing: str, **options: Any
) -> tuple[Prepared, float]:
    """The rows with their targets, and what the weights are to sum to."""
    if not isinstance(targets, Mapping) or not targets:
        raise DataError(
            'targets must be a dict by column, such as {"age": {"mean": 50, "sd": 10}}; or a table, with formula=.'
        )
    if missing == "indicator":
        raise DataError('Published figures give no target for missing values. Use missing="drop", or impute.')
    frame = as_frame(data)
    by_level = options["by"] is not None and not any(
        name in frame for key in targets for name in columns_of(key, frame)
    )
    stated = [_figures(frame, one) for one in (targets.values() if by_level else [targets])]
    uses: dict[str, Any] = {}
    for names, given in (item for figures in stated for item in figures.items()):
        for name in names:
            if isinstance(uses.setdefault(name, given), Margin) != isinstance(given, Margin):
                raise DataError(
                    f"{name!r} has both a margin and a mean or quantile. Copy the column for one of them."
                )
    columns = {name: _read(column(frame, name), given) for name, given in uses.items()}
    rows = select_rows(frame, columns, None, missing, **options)
    encoding = Encoding(
        [Factor(name, (name,), None, isinstance(given, Margin)) for name, given in uses.items()]
    )
    variables, groups = encoding.learn(rows.covariates, [])[0], rows.roles.get("by")

    if groups is None or not by_level:
        stated *= 1 if groups is None else len(groups.levels)
    else:
        stated = _in_order(dict(zip(targets, stated, strict=True)), groups, "targets")
    counted = [_population_count(figures) for figures in stated]
    sizes = population_sizes(total, groups, counted if by_level or groups is None else [None])
    has_totals = any(
        "total" in given for figures in stated for given in figures.values() if not isinstance(given, Margin)
    )
    if has_totals and sizes is None:
        raise DataError(
            "A total needs the size of the population: pass total=, which with by= is a dict by level."
        )
    found = []
    for group, figures in enumerate(stated):
        members = slice(None) if groups is None else groups.codes == group
        size = np.nan if sizes is None else sizes[group]
        found.append(
            dict(
                target
                for names, given in figures.items()
                for target in _targets(names, given, variables, members, size)
            )
        )
    terms, values = _across_groups(found, groups)
    variables |= {} if groups is None else {_GROUP: groups}
    prepared = Prepared(
        rows,
        one_arm("", len(rows)),
        "calibration",
        encoding,
        variables,
        terms,
        len(terms),
        targets=values,
        sizes=None if groups is None else sizes,
    )
    if sizes is not None and (isinstance(total, Mapping | pd.Series) or (total is None and has_totals)):
        return prepared, float(sizes.sum())
    return prepared, total or len(rows)


class Margin(dict[tuple[Any, ...], Any]):
    """A share or count for each cell, which is a tuple of one level for each column."""


def is_margin(given: Any) -> bool:
    return (
        isinstance(given, Mapping)
        and bool(given)
        and not given.keys() & (_STATISTICS - {"total"})
        and set(given) != {"total"}
    )


def columns_of(key: Any, known: Container[Any]) -> tuple[Any, ...]:
    """Crossed columns are a tuple, or in a file "sex:band"."""
    if isinstance(key, tuple):
        return key
    return tuple(map(str.strip, key.split(":"))) if isinstance(key, str) and key not in known else (key,)


def _figures(frame: pd.DataFrame, targets: Any) -> Figures:
    if not isinstance(targets, Mapping):
        raise DataError(
            f"With by=, targets are by column, or by level and then by column. One level has {targets!r}."
        )
    figures: Figures = {}
    for key, given in targets.items():
        names, given = columns_of(key, frame), given.stack() if isinstance(given, pd.DataFrame) else given
        given, first = given.to_dict() if isinstance(given, pd.Series) else given, column(frame, names[0])
        a_level_named_total = (
            isinstance(given, Mapping) and set(given) == {"total"} and first.dtype.kind == "O"
        )
        if len(names) > 1 or is_margin(given) or a_level_named_total:
            figures[names] = Margin(_cells(given, ()))
            if any(len(cell) != len(names) for cell in figures[names]):
                raise DataError(
                    f"The margin of {key!r} needs a share or count for each cell of {count(len(names), 'level')}."
                )
        else:
            given = given if isinstance(given, Mapping) else {"mean": given}
            figures[names] = _in_days(given) if holds_days(first) else given
    return figures


def _cells(given: Any, cell: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if not isinstance(given, Mapping):
        yield cell, given
        return
    for key, inner in given.items():
        yield from _cells(inner, cell + (key if isinstance(key, tuple) else (key,)))


def _in_order(by_level: Mapping[Any, Any], groups: Categories, option: str) -> list[Any]:
    found = dict(zip(groups.find_all(list(by_level)), by_level, strict=True))
    if None in found:
        raise DataError(
            f"{option} names {found[None]!r}, which is no column or level of by=. "
            f"The levels are {listing(groups.levels)}."
        )
    if lacking := [level for code, level in enumerate(groups.levels) if code not in found]:
        raise DataError(f"{option} has nothing for the by= level {listing(lacking)}.")
    return [by_level[found[code]] for code in range(len(found))]


def population_sizes(total: Any, groups: Categories | None, counted: list[float | None]) -> Vector | None:
    """The population's size in each group, from `total` or else from margins that are counts."""
    by_level = groups is not None and isinstance(total, Mapping | pd.Series)
    given = _in_order(dict(total), groups, "total") if groups is not None and by_level else [total]
    if total is not None and not all(isinstance(size, Real) and 0 < float(size) < np.inf for size in given):
        raise DataError(f"total must be a positive number, or with by= a dict of them; not {total!r}.")
    if by_level or (groups is None and total is not None):
        return np.array(given, float)
    if None in counted:
        return None
    return np.array(counted) * (1.0 if total is None else total / np.array(counted).sum())


def _across_groups(found: list[dict[Term, float]], groups: Categories | None) -> tuple[list[Term], Vector]:
    """The terms, and their targets by group. A term with a target in only some groups is 0 outside each of them."""
    shared = [term for term in found[0] if all(term in targets for targets in found[1:])]
    columns = {term: [targets[term] for targets in found] for term in shared}
    for code, level in enumerate(groups.levels if groups else ()):
        for term in (term for term in found[code] if term not in columns):
            own = Product(
                f"{term.name} in {level}",
                term.covariates,
                ((term, 0.0), (Level("", (), (_GROUP,), (code,)), 0.0)),
            )
            columns[own] = [found[code][term] * (other == code) for other in range(len(found))]
    return list(columns), np.transpose(list(columns.values()))


def _read(values: pd.Series, given: Any) -> Variable:
    if not isinstance(given, Margin):
        return as_numbers(values, "column with a mean or quantile")
    found = as_categories(values, declared=True)
    if not isinstance(values.dtype, pd.CategoricalDtype) and not {
        level for cell in given for level in cell
    } >= set(found.levels):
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


def _targets(
    names: tuple[str, ...], given: Any, variables: Variables, members: Any, size: float
) -> Iterator[Target]:
    if isinstance(given, Margin):
        return _margin(
            names, [one for name in names if isinstance(one := variables[name], Categories)], members, given
        )
    (name,) = names
    if "total" in given:
        if "mean" in given:
            raise DataError(f"Give {name!r} a mean or a total, not both.")
        given = {**given, "mean": _number(name, given["total"]) / size}
    return _statistics(Value(name, names, name), np.asarray(variables[name])[members], given)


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


def _margin(
    names: tuple[str, ...], parts: list[Categories], members: Any, margin: Margin
) -> Iterator[Target]:
    name, variable = (
        ":".join(map(str, names)),
        crossed([Categories(one.codes, tuple(range(len(one.levels)))) for one in parts]),
    )
    cells = [cell if len(parts) > 1 else (cell,) for cell in variable.levels]

    def label(cell: Any) -> Any:
        return cell if len(parts) > 1 else cell[0]

    def term(cell: tuple[Any, ...], codes: tuple[Any, ...]) -> Term:
        return Level(
            ":".join(f"{one}[{level}]" for one, level in zip(names, cell, strict=True)), names, names, codes
        )

    levels = [tuple(one.levels[code] for one, code in zip(parts, cell, strict=True)) for cell in cells]
    given, places = (
        {cell: _number(name, share) for cell, share in margin.items()},
        {cell: place for place, cell in enumerate(cells)},
    )
    codes = zip(
        *(one.find_all(labels) for one, labels in zip(parts, zip(*given, strict=True), strict=True)),
        strict=True,
    )
    positions = dict(zip(given, map(places.get, codes), strict=True))
    if absent := [cell for cell, position in positions.items() if position is None and given[cell] != 0]:
        raise InfeasibleError(
            f"No row has {name!r} = {listing(map(label, absent))}, so no weights can give it a share. "
            f"The levels in the data are {listing(map(label, levels))}.",
            [term(cell, ()).name for cell in absent],
        )
    found = [position for position in positions.values() if position is not None]
    if min(shares := list(given.values())) < 0 or len(set(found)) < len(found):
        raise DataError(f"The margin of {name!r} needs one share or count, 0 or more, for each level named.")
    total, counts, rounding = sum(shares), _are_counts(shares), _rounding(shares, 2)
    held, others = (
        np.bincount(variable.codes[members], minlength=len(cells)),
        np.setdiff1d(np.arange(len(cells)), found),
    )
    unlisted = [label(levels[position]) for position in others if held[position]]
    if not counts and (total > 1 + rounding or (not unlisted and total < 1 - rounding)):
        raise DataError(f"The shares of {name!r} sum to {total:.6g}, further from 1 than rounding explains.")
    if unlisted and (counts or 1 - total < min(rounding - 2e-9, 0.011) + 1e-12):
        rows = count(held[others].sum(), "row")
        raise DataError(
            f"The {'counts' if counts else f'shares, which sum to {total:.6g},'} for {name!r} leave out "
            f"{listing(unlisted)}, in {rows}. To drop those rows, give the level 0, as in {unlisted[0]!r}: 0. "
            f"To keep them, give it {'a count' if counts else 'a share, and lower the others'}."
        )
    scale = 1.0 if unlisted else total
    values = {position: given[cell] / scale for cell, position in positions.items() if position is not None}
    values |= {position: 0.0 for position in others if not held[position]}
    return (Target(term(levels[position], cells[position]), value) for position, value in values.items())


def _are_counts(figures: list[float]) -> bool:
    return max(figures) > 1 or (sum(figures) > 1 and set(figures) <= {0, 1})


def _rounding(figures: list[float], least_decimals: int = 0) -> float:
    """How far rounding may have moved their sum."""
    values = np.array(figures)
    exact = (
        digits for digits in range(least_decimals, 12) if (values.round(digits) == values.round(12)).all()
    )
    return len(figures) * 0.5 * 10.0 ** -next(exact, 12) + 1e-9


def _population_count(figures: Figures) -> float | None:
    """Counts of one population have one total. Percentages may stand beside counts that are nowhere near 100."""
    named = {
        ":".join(map(str, names)): given for names, given in figures.items() if isinstance(given, Margin)
    }
    margins = {name: [_number(name, share) for share in given.values()] for name, given in named.items()}
    totals = {name: (sum(x), _rounding(x)) for name, x in margins.items() if _are_counts(x)}
    if any(not 80 < total < 120 for total, _ in totals.values()):
        totals = {name: (total, slack) for name, (total, slack) in totals.items() if abs(total - 100) > slack}
    for (name, (total, slack)), (other, (theirs, more)) in combinations(totals.items(), 2):
        if abs(total - theirs) > slack + more:
            raise DataError(
                f"The counts for {name!r} sum to {total:,.10g}, but those for {other!r} to {theirs:,.10g}. "
                "Correct them; or, if each margin is right in proportion, divide it by its total to give shares."
            )
    return next((total for total, slack in totals.values() if abs(total - 100) > slack), None)
