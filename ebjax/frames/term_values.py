"""The values of many terms in many rows, on the host. A categorical's levels stay one column of codes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ebjax.frames.term import Level, Term, Variables, cell_numbers
from ebjax.runtime.machine import Vector, threaded
from ebjax.weights.layout import Layout, Written

MOST_DENSE_LEVELS = 64  # up to which indicator columns are about as quick, and quicker in a bootstrap


class Coded(NamedTuple):
    """The terms that are levels of one categorical, or cells of several."""

    positions: Vector  # among the terms
    codes: Vector  # by row: a place in `positions`, or one past them for a level that is no term

    def sums(self, weights: Vector | None, rows: Vector | slice = slice(None)) -> Vector:
        return np.bincount(self.codes[rows], weights, len(self.positions) + 1)[:-1]


@dataclass(frozen=True)
class TermValues:
    terms: list[Term]
    variables: Variables

    @cached_property
    def numeric(self) -> list[int]:
        return [j for j, term in enumerate(self.terms) if not isinstance(term, Level)]

    @cached_property
    def coded(self) -> list[Coded]:
        runs: dict[tuple[str, ...], list[int]] = {}
        for j, term in enumerate(self.terms):
            if isinstance(term, Level):
                runs.setdefault(term.variables, []).append(j)
        return [self._code(names, positions) for names, positions in runs.items()]

    def _code(self, names: tuple[str, ...], positions: list[int]) -> Coded:
        cells, shape = cell_numbers(self.variables, names)
        codes = [term.codes for j in positions if isinstance(term := self.terms[j], Level)]
        listed: Any = np.ravel_multi_index(tuple(np.transpose(codes)), shape)
        if math.prod(shape) > 4 * len(cells) + 1000:
            cells, listed = np.split(
                np.unique(np.append(cells, listed), return_inverse=True)[1], [len(cells)]
            )
        places = np.full(max(cells.max(), listed.max()) + 1, len(listed))
        places[listed] = np.arange(len(listed))
        return Coded(
            np.array(positions), cells if np.array_equal(places, np.arange(len(listed))) else places[cells]
        )

    def column(self, term: int) -> Vector:
        return self.terms[term].values(self.variables).astype(float, copy=False)

    def describe(
        self, of_column: Callable[[Vector], Vector], of_levels: Callable[[Coded], Vector], rows: int
    ) -> Vector:
        """Figures (..., terms), from functions of one numeric term and of all the levels of one categorical."""
        columns = threaded(
            lambda j: of_column(self.column(j))[..., None], self.numeric, rows * len(self.numeric)
        )
        found = np.concatenate([*columns, *map(of_levels, self.coded)], axis=-1)
        return found[..., np.argsort(np.concatenate([self.numeric, *(one.positions for one in self.coded)]))]

    def sums(self, weights: Sequence[Vector], rows: Vector | slice = slice(None)) -> Vector:
        """(weights, terms), where each of `weights` has an entry for each of these rows."""
        return self.describe(
            lambda values: np.array(weights) @ values[rows],
            lambda coded: np.array([coded.sums(one, rows) for one in weights]),
            len(weights[0]),
        )

    def ranges(self, rows: Vector) -> Vector:
        """(2, terms): the least and greatest value in these rows, of which there is at least one."""

        def of_levels(coded: Coded) -> Vector:
            return 1.0 * np.array([(counts := coded.sums(None, rows)) == len(rows), counts > 0])

        return self.describe(
            lambda values: np.array([values[rows].min(), values[rows].max()]), of_levels, len(rows)
        )

    def scores(
        self,
        multipliers: Vector,
        origin: Vector,
        rows: Vector,
        distance: Callable[[Vector], Vector] = np.positive,
    ) -> Vector:
        """For these rows, the sum over the terms of `multipliers * distance(value - origin)`."""
        found = np.zeros(len(rows))
        for j in self.numeric:
            found += multipliers[j] * distance(self.column(j)[rows] - origin[j])
        for positions, codes in self.coded:
            zeros, ones = (multipliers[positions] * distance(value - origin[positions]) for value in (0, 1))
            found += zeros.sum() + np.append(ones - zeros, 0.0)[codes[rows]]
        return found


@dataclass(frozen=True)
class Regressors(TermValues):
    """With the rows in a layout, so that they can be written out for JAX when first needed."""

    layout: Layout
    focal: int = 0
    dense: bool = False  # whether every level must be a column
    rows_to_plan_for: int | None = None  # if not the layout's own

    @cached_property
    def written(self) -> Written:
        sizes = [len(one.positions) for one in self.coded]
        rows = self.rows_to_plan_for or len(self.layout.rows)
        few_cells = 16 * math.prod(sizes) <= rows and sum(sizes) >= 16 and rows * sum(sizes) >= 2**20
        coded = [
            one
            for one in self.coded
            if few_cells
            or (sum(sizes) > MOST_DENSE_LEVELS and len(one.positions) > min(4, MOST_DENSE_LEVELS))
        ]
        coded = [] if self.dense else sorted(coded, key=lambda one: len(one.positions))
        taken = np.concatenate([np.zeros(0, int), *(one.positions for one in coded)])
        dense = np.setdiff1d(np.arange(len(self.terms)), taken, assume_unique=True)
        members = self.layout.blocks[0][self.focal].ravel()
        columns = [partial(self.terms[j].values, self.variables) for j in dense]
        categoricals = [(one.codes, len(one.positions)) for one in coded]
        found = self.layout.write(columns, categoricals, members[np.arange(5) * len(members) // 8])
        return found._replace(places=found.places[np.argsort(np.append(dense, taken))])

    def without(self, covariates: Sequence[str]) -> Vector:
        """The terms that are left to consider."""
        return self.written.widen(
            np.array([set(covariates).isdisjoint(term.covariates) for term in self.terms])
        )

    def joined(self, other: Regressors | None) -> Regressors:
        names = set() if other is None else {term.name for term in self.terms}
        if other is None or not (further := [term for term in other.terms if term.name not in names]):
            return self
        return replace(self, terms=self.terms + further, variables={**other.variables, **self.variables})
