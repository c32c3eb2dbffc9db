"""A data frame and a formula, made ready for an estimator."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError, listing
from ebjax.frames.arms import Arms, one_arm, read_arms
from ebjax.frames.columns import (
    Categories,
    Variable,
    Vector,
    as_frame,
    is_binary,
    require_complete,
    subset,
)
from ebjax.frames.covariates import Encoding, read_columns, read_treatment
from ebjax.frames.formula import Formula, parse
from ebjax.frames.rows import Rows, select_rows
from ebjax.frames.term import Term, Value, cross, expand, product
from ebjax.runtime.machine import aligned_empty
from ebjax.weights.layout import Layout, Written, lay_out
from ebjax.weights.weigher import Data


@dataclass(frozen=True)
class Regressors:
    """Terms of the rows in a layout, which are written out for JAX when first needed."""

    terms: list[Term]
    variables: dict[str, Variable]
    layout: Layout
    focal: int

    @cached_property
    def written(self) -> Written:
        members = self.layout.blocks[0][self.focal].ravel()
        columns = [partial(term.values, self.variables) for term in self.terms]
        return self.layout.write(columns, members[np.arange(5) * len(members) // 8])

    def without(self, covariates: Sequence[str]) -> Vector:
        """The terms that are left to consider."""
        return self.written.widen(
            np.array([set(covariates).isdisjoint(term.covariates) for term in self.terms])
        )

    def joined(self, other: "Regressors | None") -> "Regressors":
        names = {term.name for term in self.terms}
        if other is None or not (further := [term for term in other.terms if term.name not in names]):
            return self
        return replace(self, terms=self.terms + further, variables=other.variables | self.variables)


@dataclass(frozen=True)
class Prepared:
    rows: Rows
    arms: Arms
    estimand: str
    encoding: Encoding
    variables: dict[str, Variable]
    terms: list[Term]
    own_terms: int  # how many leading terms the formula itself asked for; the rest derive from them

    @property
    def names(self) -> list[str]:
        return [term.name for term in self.terms]

    @property
    def covariates(self) -> list[str]:
        return list(self.rows.covariates)

    @property
    def groups(self) -> Categories | None:
        return self.rows.roles.get("by")

    @property
    def sampling(self) -> Vector:
        return self.rows.roles.get("sampling_weights", np.broadcast_to(1.0, len(self.rows)))

    @property
    def population(self) -> Vector:
        """Each row's mass in the target population."""
        return (
            self.sampling if self.arms.focal is None else self.sampling * (self.arms.codes == self.arms.focal)
        )

    @cached_property
    def layout(self) -> Layout:
        return lay_out(
            self.arms.codes, len(self.arms.levels), None if self.groups is None else self.groups.codes
        )

    @cached_property
    def regressors(self) -> Regressors:
        return Regressors(self.terms, self.variables, self.layout, self.arms.focal or 0)

    @property
    def written(self) -> Written:
        return self.regressors.written

    @property
    def group_index(self) -> pd.Index:
        assert self.groups is not None
        return pd.Index(self.groups.levels, name=self.rows.named.get("by", "by"))

    def values(self, term: int) -> Vector:
        return self.terms[term].values(self.variables).astype(float, copy=False)

    def by_row(self, vector: Vector) -> Vector:
        """A row vector (..., N), for every row of the data in its order, with 0 for the rows not used."""
        return self.layout.scatter(vector, len(self.rows.data), self.rows.kept)

    def cap_factors(self) -> Vector | None:
        """With groups, a row vector of each arm's mean weight over its mean weight in the row's group."""
        if self.groups is None:
            return None
        group, arm = self.groups.codes, self.arms.codes
        cell, mass = group * len(self.arms.levels) + arm, np.bincount(group, self.population)
        return self.layout.gather(np.bincount(cell)[cell] / np.bincount(arm)[arm] * mass.sum() / mass[group])

    def data(self) -> Data:
        layout, roles, written = self.layout, self.rows.roles, self.written
        sampling = layout.gather(roles["sampling_weights"]) if "sampling_weights" in roles else 1.0
        sampling = np.multiply(sampling, layout.real, out=aligned_empty(len(layout.real)))
        optional = (
            layout.gather(roles[role]) if role in roles else None for role in ("base_weights", "score", "g")
        )
        return Data(written.terms, written.origin, written.considered, sampling, None, *optional)  # type: ignore[arg-type]


def read_rows(
    data: Any, formula: str, missing: str, dose: bool = False, **options: Any
) -> tuple[Formula, Rows]:
    frame = as_frame(data)
    parsed = parse(formula, frame)
    return parsed, select_rows(
        frame,
        read_columns(frame, parsed.factors),
        read_treatment(frame, parsed.treatment, dose),
        missing,
        **options,
    )


def prepare(
    formula: Formula,
    rows: Rows,
    estimand: str,
    treated: Any = None,
    moments: Any = 1,
    interactions: bool = False,
    quantiles: Any = None,
) -> Prepared:
    name, treatment = formula.treatment.label, rows.roles["treatment"]
    arms = one_arm(name, len(rows)) if estimand == "dose" else read_arms(name, treatment, estimand, treated)
    encoding = Encoding(formula.factors, formula.treatment)
    variables, terms = _formula_terms(formula, encoding, rows.covariates, rows.incomplete, len(rows))
    prepared = Prepared(rows, arms, estimand, encoding, variables, terms, len(terms))
    if moments != 1 or interactions or quantiles is not None:
        further = expand(terms, variables, prepared.population, moments, interactions, quantiles)
        prepared = replace(prepared, terms=terms + further)
    _check_groups(prepared)
    return _with_dose(prepared, treatment) if estimand == "dose" else prepared


def _with_dose(prepared: Prepared, dose: Vector) -> Prepared:
    """The dose, the covariates' terms, and the product of the dose with each."""
    name, shares = prepared.arms.name, prepared.sampling / prepared.sampling.sum()
    if is_binary(dose):
        raise DataError(f'The dose {name!r} has at most two values. Use estimand="ATE" or "ATT" instead.')
    own, centre = Value(name, (), name), float(shares @ dose)
    products = [
        product([(own, centre), (term, float(shares @ prepared.values(j)))])
        for j, term in enumerate(prepared.terms)
    ]
    terms, variables = [own, *prepared.terms, *products], {**prepared.variables, name: dose}
    return replace(prepared, terms=terms, variables=variables, own_terms=1 + prepared.own_terms)


def _check_groups(prepared: Prepared) -> None:
    arms, strata, base = prepared.arms, prepared.groups, prepared.rows.roles.get("base_weights")
    if strata is not None:
        size = len(arms.levels)
        counts = np.bincount(strata.codes * size + arms.codes, minlength=size * len(strata.levels)).reshape(
            -1, size
        )
        for arm in np.flatnonzero(~counts.all(axis=0)).tolist():
            lacking = [strata.levels[stratum] for stratum in np.flatnonzero(counts[:, arm] == 0)]
            raise DataError(
                f"The by= level {listing(lacking)} has no {arms.describe(arm)}. Drop or merge it."
            )
    for arm in range(len(arms.levels)):
        if base is not None and arm != arms.focal and not base[arms.codes == arm].any():
            raise DataError(f"base_weights is 0 for all {arms.describe(arm)}, so none can be weighted.")


def read_regressors(prepared: Prepared, adjust: Any, outcomes: list[Any]) -> Regressors:
    """From the right side of a formula, a list of columns, or True for the fit's own."""
    if adjust is True:
        return prepared.regressors
    rows = prepared.rows
    right = (
        adjust.rpartition("~")[2] if isinstance(adjust, str) else " + ".join(f"`{name}`" for name in adjust)
    )
    formula = parse(f"`{prepared.arms.name}` ~ {right}", rows.data)
    if both := set(outcomes) & set(formula.covariates):
        raise DataError(f"The outcome {listing(both)} cannot be in adjust too.")
    columns = {
        name: subset(values, rows.kept) for name, values in read_columns(rows.data, formula.factors).items()
    }
    for name in columns.keys() - set(rows.incomplete):
        require_complete(name, columns[name], "Fill them in, or drop those rows before fitting.")
    rows.refuse_codes(columns)
    incomplete = [name for name in rows.incomplete if name in columns]
    variables, terms = _formula_terms(formula, Encoding(formula.factors), columns, incomplete, len(rows))
    return replace(prepared.regressors, terms=terms, variables=variables)


def _formula_terms(
    formula: Formula, encoding: Encoding, columns: dict[str, Variable], incomplete: list[str], rows: int
) -> tuple[dict[str, Variable], list[Term]]:
    variables, by_factor, indicators = encoding.learn(columns, incomplete)
    return variables, cross(
        [[by_factor[factor] for factor in term] for term in formula.terms], rows
    ) + indicators
