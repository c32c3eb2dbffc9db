"""The terms to balance, as recipes that give values for the fitted rows or for new ones."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebjax.errors import DataError, check_count, listing
from ebjax.frames.columns import Categories, Variable, Vector, is_binary
from ebjax.solver.terms import check_size

Variables = Mapping[str, Variable]


@dataclass(frozen=True)
class Term:
    name: str
    covariates: tuple[str, ...]  # the data's columns that it is made from

    def values(self, variables: Variables) -> Vector:
        raise NotImplementedError

    @property
    def side(self) -> int:
        """-1 if its target is a ceiling, 1 if a floor, 0 if to be equalled."""
        return 0


@dataclass(frozen=True)
class Value(Term):
    variable: str

    def values(self, variables: Variables) -> Vector:
        return np.asarray(variables[self.variable])


@dataclass(frozen=True)
class Level(Term):
    """The indicator of one level of a categorical, or of one cell of several."""

    variables: tuple[str, ...]
    codes: tuple[int, ...]

    def values(self, variables: Variables) -> Vector:
        cells, shape = cell_numbers(variables, self.variables)
        return cells == np.ravel_multi_index(self.codes, shape)


def cell_numbers(variables: Variables, names: Sequence[str]) -> tuple[Vector, list[int]]:
    """Each row's cell in the table that crosses these categoricals, and that table's shape."""
    found = [one for name in names if isinstance(one := variables[name], Categories)]
    shape = [len(one.levels) for one in found]
    return found[0].codes if len(found) == 1 else np.ravel_multi_index(
        [one.codes for one in found], shape
    ), shape


@dataclass(frozen=True)
class Product(Term):
    parts: tuple[tuple[Term, float], ...]  # each factor, and the centre to subtract from it

    def values(self, variables: Variables) -> Vector:
        with np.errstate(over="ignore", invalid="ignore"):
            factors = [
                np.subtract(term.values(variables), centre, dtype=float) for term, centre in self.parts
            ]
            return math.prod(factors[1:], start=factors[0])

    @property
    def side(self) -> int:
        return self.parts[0][0].side


@dataclass(frozen=True)
class Below(Term):
    """The indicator of a term's being at most `cut`, or under it if `strict`."""

    term: Term
    cut: float
    strict: bool = False
    side: int = 0

    def values(self, variables: Variables) -> Vector:
        values = self.term.values(variables)
        return values < self.cut if self.strict else values <= self.cut


def variable_terms(name: str, variable: Variable, covariates: tuple[str, ...]) -> list[Term]:
    """Every level gets a term, none being left out as a reference: tables and tolerances need them all."""
    if not isinstance(variable, Categories):
        return [Value(name, covariates, name)]
    levels, rows = len(variable.levels), len(variable.codes)
    if levels > max(rows / 2, 50):
        raise DataError(
            f"{name!r} has {levels:,} levels in {rows:,} rows, so it looks like an ID. "
            "Leave it out of the formula, or group its levels."
        )
    check_size(rows, 0, [levels], f"Group the levels of {name!r}.")
    return [
        Level(f"{name}[{level}]", covariates, (name,), (code,)) for code, level in enumerate(variable.levels)
    ]


def product(parts: Sequence[tuple[Term, float]], name: str | None = None) -> Term:
    covariates = tuple(dict.fromkeys(covariate for term, _ in parts for covariate in term.covariates))
    name, levels = (
        name or ":".join(term.name for term, _ in parts),
        [term for term, centre in parts if isinstance(term, Level) and not centre],
    )
    if len(levels) < len(parts):
        return Product(name, covariates, tuple(parts))
    return Level(
        name, covariates, sum((one.variables for one in levels), ()), sum((one.codes for one in levels), ())
    )


def centring_notes(terms: Sequence[Term]) -> list[str]:
    """What a table's first square is the mean of, since its name does not show the centre."""
    for term in terms:
        if isinstance(term, Product) and term.name.endswith("^2") and term.parts[0] == term.parts[1]:
            base, centre = term.parts[0]
            return [
                f"Powers are about the target's mean: {term.name} is ({base.name} - {centre:.6g})^2, "
                "whose mean is a variance only once that mean is met."
            ]
    return []


def cross(
    groups: Sequence[Sequence[Sequence[Term]]],
    variables: Variables,
    rows: int,
    centres: Mapping[str, float] | None = None,
) -> list[Term]:
    """Each group has a list of terms per factor, to be multiplied out. Of many cells, only those with rows are kept."""
    cells = [
        _occupied(group, variables) if all(isinstance(factor[0], Level) for factor in group) else None
        for group in groups
    ]
    sizes = [
        math.prod(map(len, group)) if own is None else len(own)
        for group, own in zip(groups, cells, strict=True)
    ]
    if sizes:
        most = ":".join(factor[0].covariates[0] for factor in groups[int(np.argmax(sizes))])
        levels = [len(own) for own in cells if own is not None]
        check_size(
            rows,
            sum(sizes) - sum(levels),
            levels,
            f"{most!r} makes {max(sizes):,} of them." * (max(sizes) > 1),
        )
    return [
        parts[0]
        if len(parts) == 1
        else product([(part, (centres or {}).get(part.name, 0.0)) for part in parts])
        for group, own in zip(groups, cells, strict=True)
        for parts in (itertools.product(*group) if own is None else own)
    ]


def _occupied(group: Sequence[Sequence[Term]], variables: Variables) -> list[tuple[Term, ...]]:
    if len(group) == 1 or math.prod(map(len, group)) <= 100:
        return list(itertools.product(*group))
    names = [name for factor in group for name in factor[0].variables]  # type: ignore[attr-defined]
    cells, shape = cell_numbers(variables, names)
    check_size(
        len(cells), 0, [len(cells := np.unique(cells))], f"{':'.join(names)!r} has that many cells with rows."
    )
    by_codes = [{term.codes: term for term in factor} for factor in group]  # type: ignore[attr-defined]
    edges = list(
        itertools.pairwise(itertools.accumulate((len(next(iter(one))) for one in by_codes), initial=0))
    )
    return [
        tuple(one[tuple(codes[first:last])] for one, (first, last) in zip(by_codes, edges, strict=True))
        for codes in np.transpose(np.unravel_index(cells, shape)).tolist()
    ]


def expand(
    terms: Sequence[Term],
    variables: Variables,
    population: Vector,
    moments: Any,
    interactions: bool,
    quantiles: Any,
) -> list[Term]:
    """The further terms: powers, pairwise products and quantile indicators.

    Factors are centred on the mean of the target `population`, given as row masses. That spans the same
    constraints as raw powers, and loses no precision to an offset.
    """
    numeric = {
        term.name: term
        for term in terms
        if not (isinstance(term, Level) or is_binary(term.values(variables)))
    }
    orders = _by_term("moments", moments if isinstance(moments, Mapping) else {}, numeric)
    if not isinstance(moments, Mapping):
        check_count("moments", moments, 1)
        orders = dict.fromkeys(numeric, moments)
    for name, order in orders.items():
        check_count(f"moments[{name!r}]", order, 1)
    levels = (
        quantiles
        if isinstance(quantiles, Mapping)
        else dict.fromkeys(numeric if quantiles else (), quantiles)
    )
    levels = {
        name: probabilities(name, given) for name, given in _by_term("quantiles", levels, numeric).items()
    }
    runs = [
        list(run) for _, run in itertools.groupby(terms, lambda term: getattr(term, "variables", term.name))
    ]
    candidates = itertools.combinations(runs if interactions else (), 2)
    pairs = [(a, b) for a, b in candidates if not set(a[0].covariates) & set(b[0].covariates)]
    added = sum(order - 1 for order in orders.values()) + len(pairs) + sum(map(len, levels.values()))
    check_size(
        len(population), len(runs) + added, (), "Lower moments, or name only the interactions you need."
    )

    shares = population / population.sum()
    centres = {name: float(shares @ term.values(variables)) for name, term in numeric.items()}
    further = [
        product([(numeric[name], centres[name])] * power, f"{name}^{power}")
        for name, order in orders.items()
        for power in range(2, order + 1)
    ]
    further += cross(pairs, variables, len(population), centres)
    for name, given in levels.items():
        term = numeric[name]
        cuts = np.unique(np.quantile(term.values(variables), given, weights=shares, method="inverted_cdf"))
        further += [Below(f"{name}<={cut:.10g}", term.covariates, term, cut) for cut in cuts.tolist()]
    named = {term.name for term in terms}
    return [term for term in further if term.name not in named]


def probabilities(name: str, given: Any) -> list[float]:
    try:
        levels = [float(level) for level in np.atleast_1d(given)]
    except TypeError, ValueError:
        levels = [math.nan]
    if not all(0 < level < 1 for level in levels):
        raise DataError(f"The quantile levels of {name!r} must be numbers between 0 and 1, not {given!r}.")
    return levels


def _by_term(option: str, given: Mapping[str, Any], numeric: Mapping[str, Term]) -> dict[str, Any]:
    if unknown := [name for name in given if name not in numeric]:
        raise DataError(
            f"{option} names {listing(unknown)}, but applies only to the formula's numeric terms with more "
            f"than two values: {listing(numeric) or 'there are none'}."
        )
    return dict(given)
