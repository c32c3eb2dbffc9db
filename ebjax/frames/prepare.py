"""A data frame and a formula, made ready for an estimator."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ebjax.core.buffers import aligned_empty
from ebjax.errors import DataError, listing
from ebjax.estimators.design import Design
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
from ebjax.frames.layout import Layout, lay_out
from ebjax.frames.rows import Rows, select_rows
from ebjax.frames.term import Term, Value, cross, expand, product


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
    def strata(self) -> Categories | None:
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
            self.arms.codes, len(self.arms.levels), None if self.strata is None else self.strata.codes
        )

    def values(self, term: int) -> Vector:
        return self.terms[term].values(self.variables).astype(float, copy=False)

    def by_row(self, vector: Vector) -> Vector:
        """A row vector (..., N), for every row of the data in its order, with 0 for the rows not used."""
        return self.layout.scatter(vector, len(self.rows.data), self.rows.kept)

    def cap_factors(self) -> Vector | None:
        """With strata, a row vector of each arm's mean weight over its mean weight in the row's stratum."""
        if self.strata is None:
            return None
        stratum, arm = self.strata.codes, self.arms.codes
        cell, mass = stratum * len(self.arms.levels) + arm, np.bincount(stratum, self.population)
        return self.layout.gather(
            np.bincount(cell)[cell] / np.bincount(arm)[arm] * mass.sum() / mass[stratum]
        )

    def design(self) -> Design:
        layout, roles = self.layout, self.rows.roles
        members = layout.blocks[0][self.arms.focal or 0].ravel()
        terms, origin = layout.write_terms(
            self.terms, self.variables, members[np.arange(5) * len(members) // 8]
        )
        sampling = layout.gather(roles["sampling_weights"]) if "sampling_weights" in roles else 1.0
        sampling = np.multiply(sampling, layout.real, out=aligned_empty(len(layout.real)))
        optional = (
            layout.gather(roles[role]) if role in roles else None for role in ("base_weights", "score", "g")
        )
        return Design(terms, origin, sampling, *optional)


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
    arms, strata, base = prepared.arms, prepared.strata, prepared.rows.roles.get("base_weights")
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


def adjustment_terms(prepared: Prepared, adjust: Any, outcomes: list[Any]) -> Vector:
    """Regressors (p, N) from the right side of a formula, a list of columns, or True for the fit's own."""
    terms, variables, rows = prepared.terms, prepared.variables, prepared.rows
    if adjust is not True:
        right = (
            adjust.rpartition("~")[2]
            if isinstance(adjust, str)
            else " + ".join(f"`{name}`" for name in adjust)
        )
        formula = parse(f"`{prepared.arms.name}` ~ {right}", rows.data)
        if both := set(outcomes) & set(formula.covariates):
            raise DataError(f"The outcome {listing(both)} cannot be in adjust too.")
        columns = {
            name: subset(values, rows.kept)
            for name, values in read_columns(rows.data, formula.factors).items()
        }
        for name in columns.keys() - set(rows.incomplete):
            require_complete(name, columns[name], "Fill them in, or drop those rows before fitting.")
        rows.refuse_codes(columns)
        incomplete = [name for name in rows.incomplete if name in columns]
        variables, terms = _formula_terms(formula, Encoding(formula.factors), columns, incomplete, len(rows))
    return np.stack([prepared.layout.gather(term.values(variables)) for term in terms])


def _formula_terms(
    formula: Formula, encoding: Encoding, columns: dict[str, Variable], incomplete: list[str], rows: int
) -> tuple[dict[str, Variable], list[Term]]:
    variables, by_factor, indicators = encoding.learn(columns, incomplete)
    return variables, cross(
        [[by_factor[factor] for factor in term] for term in formula.terms], rows
    ) + indicators
