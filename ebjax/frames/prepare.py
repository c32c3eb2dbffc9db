"""A data frame and a formula, made ready for an estimator."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError, check_count, listing
from ebjax.frames.arms import Arms, one_arm, read_arms
from ebjax.frames.columns import (
    Categories,
    Variable,
    Vector,
    as_frame,
    is_binary,
    missing_rows,
    require_complete,
    subset,
)
from ebjax.frames.covariates import Encoding, read_columns, read_treatment
from ebjax.frames.formula import Formula, parse, right_side
from ebjax.frames.real_values import singled_out
from ebjax.frames.rows import DROPPING, Rows, select_rows
from ebjax.frames.term import Term, Value, cross, expand, product
from ebjax.frames.term_values import Regressors
from ebjax.inference.sampling import TargetRows
from ebjax.runtime.machine import aligned_empty
from ebjax.solver.terms import check_size
from ebjax.weights.layout import Layout, Written, lay_out
from ebjax.weights.weigher import Data


@dataclass(frozen=True)
class Prepared:
    rows: Rows
    arms: Arms
    estimand: str
    encoding: Encoding
    variables: dict[str, Variable]
    terms: list[Term]
    own_terms: int  # how many leading terms the formula itself asked for; the rest derive from them
    dense: bool = False  # whether levels must be columns, as for a dose or a distance
    targets: Vector | None = None  # (groups, terms), if they are given figures
    sizes: Vector | None = None  # of the groups in the target population, if they are given
    target_rows: TargetRows | None = None  # whose means the targets are, if they are another table's
    formula: str = ""
    dose_moments: int = 0  # how many powers of a dose lead the terms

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
        if self.sizes is not None and self.groups is not None:
            return (
                self.sampling
                * (self.sizes / np.bincount(self.groups.codes, self.sampling))[self.groups.codes]
            )
        return (
            self.sampling if self.arms.focal is None else self.sampling * (self.arms.codes == self.arms.focal)
        )

    @property
    def base(self) -> Vector | None:
        """What multiplies the sampling weights in the base measure."""
        base, observed = map(self.rows.roles.get, ("base_weights", "observed"))
        if observed is None:
            return base
        return (
            observed if base is None else observed * np.where(self.arms.codes == self.arms.focal, 1.0, base)
        )

    @property
    def counted(self) -> Vector | None:
        """The rows that may get weight or that shape the targets; None if all do."""
        weighable = self.rows.weighable()
        if weighable is None or self.targets is not None:
            return weighable
        return weighable | (self.population > 0)

    @property
    def covariate_terms(self) -> slice:
        """The terms that are not made from a dose."""
        powers = self.dose_moments
        return slice(powers, powers + (len(self.terms) - powers) // (powers + 1))

    @cached_property
    def layout(self) -> Layout:
        return lay_out(
            self.arms.codes, len(self.arms.levels), None if self.groups is None else self.groups.codes
        )

    @cached_property
    def regressors(self) -> Regressors:
        return Regressors(self.terms, self.variables, self.layout, self.arms.focal or 0, self.dense)

    @property
    def written(self) -> Written:
        return self.regressors.written

    @property
    def group_index(self) -> pd.Index:
        assert self.groups is not None
        return level_index(self.groups.levels, self.rows.named.get("by", "by"))

    def values(self, term: int) -> Vector:
        return self.regressors.column(term)

    def by_row(self, vector: Vector) -> Vector:
        """A row vector (..., N), for every row of the data in its order, with 0 for the rows not used."""
        return self.layout.scatter(vector, len(self.rows.data), self.rows.kept)

    def data(self) -> Data:
        layout, roles, written = self.layout, self.rows.roles, self.written
        sampling = layout.gather(roles["sampling_weights"]) if "sampling_weights" in roles else 1.0
        sampling = sampling if self.sizes is None else layout.gather(self.population)
        sampling = np.multiply(sampling, layout.real, out=aligned_empty(len(layout.real)))
        optional = (
            None if values is None else layout.gather(values)
            for values in (self.base, roles.get("score"), roles.get("g"))
        )
        terms = (
            written.terms
            if self.targets is None
            else layout.given(written.terms, written.widen(self.targets) - written.origin)
        )
        return Data(terms, written.origin, written.considered, sampling, None, *optional)  # type: ignore[arg-type]


def level_index(levels: Sequence[Any], name: Hashable) -> pd.Index:
    return (
        pd.MultiIndex.from_tuples(levels, names=name)
        if isinstance(name, tuple)
        else pd.Index(levels, name=name)
    )


def crossed_index(outer: pd.Index, inner: pd.Index) -> pd.Index:
    return pd.MultiIndex.from_frame(
        outer.to_frame(index=False).merge(inner.to_frame(index=False), how="cross")
    )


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
        factors=parsed.factors,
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
    dose_moments: int = 1,
) -> Prepared:
    name, treatment = formula.treatment.label, rows.roles["treatment"]
    arms = one_arm(name, len(rows)) if estimand == "dose" else read_arms(name, treatment, estimand, treated)
    if "by" in rows.roles and arms.focal is not None:
        groups = rows.roles["by"]
        idle = np.bincount(groups.codes[arms.codes == arms.focal], minlength=len(groups.levels)) == 0
        if idle.any() and np.bincount(arms.codes[~idle[groups.codes]], minlength=len(arms.levels)).all():
            levels = listing(itertools.compress(groups.levels, idle))
            note = f"The by= level {levels} has no {arms.describe(arms.focal)}"
            rows = rows.without(idle[groups.codes], f"{note}, so its rows get weight 0.")
            arms = read_arms(name, rows.roles["treatment"], estimand, treated)
    encoding = Encoding(formula.factors, formula.treatment)
    variables, terms = formula_terms(formula, encoding, rows.covariates, rows.incomplete, len(rows))
    prepared = Prepared(rows, arms, estimand, encoding, variables, terms, len(terms), formula=formula.text)
    if rows.weighable() is not None:
        rows.refuse_covariate_codes(prepared.counted)
    if moments != 1 or interactions or quantiles is not None:
        further = expand(terms, variables, prepared.population, moments, interactions, quantiles)
        prepared = replace(prepared, terms=terms + further)
    _check_groups(prepared)
    return _with_dose(prepared, treatment, dose_moments) if estimand == "dose" else prepared


def _with_dose(prepared: Prepared, dose: Vector, moments: int) -> Prepared:
    """The dose's powers, the covariates' terms, and the product of each power with each."""
    name, shares = prepared.arms.name, prepared.sampling / prepared.sampling.sum()
    check_count("dose_moments", moments, 1, 6)
    check_size(
        len(dose),
        (moments + 1) * len(prepared.terms) + moments,
        (),
        "With a dose, every level is a term of its own.",
    )
    if is_binary(dose):
        raise DataError(f'The dose {name!r} has at most two values. Use estimand="ATE" or "ATT" instead.')
    own, variables = Value(name, (), name), {**prepared.variables, name: dose}
    powers = [
        own,
        *(
            product([(own, float(shares @ dose))] * power, f"{name}^{power}")
            for power in range(2, moments + 1)
        ),
    ]
    centred = [
        [(term, float(shares @ term.values(variables))) for term in part] for part in (powers, prepared.terms)
    ]
    terms = [*powers, *prepared.terms, *map(product, itertools.product(*centred))]
    return replace(
        prepared,
        terms=terms,
        variables=variables,
        own_terms=moments + prepared.own_terms,
        dense=True,
        dose_moments=moments,
    )


def _check_groups(prepared: Prepared) -> None:
    arms, strata, base = prepared.arms, prepared.groups, prepared.rows.roles.get("base_weights")
    observed = prepared.rows.roles.get("observed")
    if strata is not None:
        size = len(arms.levels)
        counts = np.bincount(strata.codes * size + arms.codes, observed, size * len(strata.levels)).reshape(
            -1, size
        )
        for arm in np.flatnonzero(~counts.all(axis=0)).tolist():
            lacking = [strata.levels[stratum] for stratum in np.flatnonzero(counts[:, arm] == 0)]
            raise DataError(
                f"The by= level {listing(lacking)} has no {'observed ' * (observed is not None)}"
                f"{arms.describe(arm)}. Drop or merge it."
            )
    for arm in range(len(arms.levels)):
        if observed is not None and not observed[arms.codes == arm].any():
            raise DataError(f"observed is false for all {arms.describe(arm)}, so none can be weighted.")
        if base is not None and arm != arms.focal and not base[arms.codes == arm].any():
            raise DataError(f"base_weights is 0 for all {arms.describe(arm)}, so none can be weighted.")


def read_regressors(prepared: Prepared, adjust: Any, outcomes: list[Any]) -> Regressors:
    """From the right side of a formula, a list of columns, or True for the fit's own."""
    if adjust is True:
        return prepared.regressors
    rows = prepared.rows
    formula, columns = _read_further(prepared, adjust)
    if both := set(outcomes) & set(formula.covariates):
        raise DataError(f"The outcome {listing(both)} cannot be in adjust too.")
    for name in columns.keys() - set(rows.incomplete):
        require_complete(name, columns[name], f"Fill them in. {DROPPING}")
    remedy = f"replace it before fitting. {DROPPING}"
    rows.refuse_codes(columns, remedy, prepared.counted, singled_out(formula.factors))
    incomplete = [name for name in rows.incomplete if name in columns]
    variables, terms = formula_terms(formula, Encoding(formula.factors), columns, incomplete, len(rows))
    return replace(prepared.regressors, terms=terms, variables=variables)


def read_described(prepared: Prepared, also: Any) -> tuple[Regressors, dict[str, Vector]]:
    """Terms that are only to be shown, and so may have gaps; and by column, the rows in which those are.

    A column with gaps gets an indicator of them. Its other terms hold a stand-in there, which means nothing.
    """
    if also is True:
        return prepared.regressors, {}
    rows = prepared.rows
    formula, columns = _read_further(prepared, also)
    rows.refuse_codes(columns, "set it to NaN before fitting.", named=singled_out(formula.factors))
    gaps = {name: gap for name, values in columns.items() if (gap := missing_rows(name, values)) is not None}
    variables, terms = formula_terms(formula, Encoding(formula.factors), columns, list(gaps), len(rows))
    return replace(prepared.regressors, terms=terms, variables=variables), gaps


def _read_further(prepared: Prepared, terms: Any) -> tuple[Formula, dict[str, Variable]]:
    """The right side of a formula or a list of columns, and the columns that it uses, in the fit's rows."""
    rows = prepared.rows
    right = right_side(terms) if isinstance(terms, str) else " + ".join(f"`{name}`" for name in terms)
    formula = parse(f"`{prepared.arms.name or '_'}` ~ {right}", rows.data)
    columns = read_columns(rows.data, formula.factors)
    return formula, {name: subset(values, rows.kept) for name, values in columns.items()}


def formula_terms(
    formula: Formula, encoding: Encoding, columns: dict[str, Variable], incomplete: list[str], rows: int
) -> tuple[dict[str, Variable], list[Term]]:
    variables, by_factor, indicators = encoding.learn(columns, incomplete)
    return variables, cross(
        [[by_factor[factor] for factor in term] for term in formula.terms], variables, rows
    ) + indicators
