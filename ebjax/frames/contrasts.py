"""The regressors of an outcome model, in which a categorical's levels are coded by contrasts."""

import ast
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from formulaic.transforms import TRANSFORMS
from formulaic.transforms.contrasts import Contrasts, TreatmentContrasts

from ebjax.errors import DataError, listing
from ebjax.frames.arms import Arms
from ebjax.frames.columns import Categories, Vector
from ebjax.frames.factor import Factor
from ebjax.frames.formula import Formula
from ebjax.frames.term import Level, Term, Variables, product

MOST_COEFFICIENTS = 100


@dataclass(frozen=True)
class Contrast(Term):
    """A number for each level of a categorical."""

    variable: str
    by_level: tuple[float, ...]

    def values(self, variables: Variables) -> Vector:
        found = variables[self.variable]
        assert isinstance(found, Categories)
        return np.array(self.by_level)[found.codes]


def model_terms(
    model: Formula, by_factor: Mapping[Factor, list[Term]], variables: Variables, arms: Arms
) -> list[Term]:
    """As in R, a categorical is coded by contrasts in a term whose other factors are a term too.

    In any other term, each of its levels has a coefficient.
    """
    # The intercept is the term with no factors.
    present = [set(), *map(set, model.terms)]
    reduced = {factor: _reduced(factor, by_factor[factor], variables, arms) for factor in model.factors}
    groups = [
        [reduced[factor] if set(term) - {factor} in present else by_factor[factor] for factor in term]
        for term in model.terms
    ]
    size = sum(math.prod(map(len, group)) for group in groups)
    if size > MOST_COEFFICIENTS:
        raise _too_many(repr(model.text), size)
    if not size:
        raise DataError(f"No term of {model.text!r} varies.")
    return [product([(one, 0.0) for one in parts]) for group in groups for parts in itertools.product(*group)]


def _too_many(what: str, size: int) -> DataError:
    return DataError(
        f"{what} has {size:,} coefficients, and the limit is {MOST_COEFFICIENTS}. For fixed effects, "
        "pass fit.weights to pyfixest."
    )


def _reduced(factor: Factor, terms: list[Term], variables: Variables, arms: Arms) -> Sequence[Term]:
    """A factor's `terms`; for a categorical, one fewer than its levels."""
    if not isinstance(first := terms[0], Level):
        return terms
    (name,) = first.variables
    categories = variables[name]
    assert isinstance(categories, Categories)
    scheme = _read_scheme(factor) if factor.contrasts else TreatmentContrasts()
    if scheme == TreatmentContrasts():
        # The treatment's reference is the control arm, wherever that sorts.
        control = categories.find(arms.levels[0]) if name in (arms.name, f"C({arms.name})") else None
        reference = control or 0
    elif isinstance(scheme, TreatmentContrasts):
        reference = _reference(name, scheme, categories)
    else:
        return _contrasts(factor, name, scheme, categories.levels)
    return terms[:reference] + terms[reference + 1 :]


def _read_scheme(factor: Factor) -> Contrasts:
    """From text such as contr.sum or contr.treatment(base=3), whose name the parser has checked."""
    node = ast.parse(factor.contrasts, mode="eval").body
    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    name, _, member = ast.unparse(call.func).partition(".")
    build = getattr(TRANSFORMS[name], member) if member else TRANSFORMS[name]
    try:
        arguments = [ast.literal_eval(argument) for argument in call.args]
        options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        return build(*arguments, **options)
    except TypeError, ValueError:
        raise DataError(
            f"Cannot read the contrasts {factor.contrasts}. Unlike R's, they take no number of levels, and their "
            "options are constants, as in contr.sum or contr.treatment(base='b')."
        ) from None


def _reference(name: str, scheme: TreatmentContrasts, categories: Categories) -> int:
    if scheme == type(scheme)():  # SAS's, with no base of the user's
        return len(categories.levels) - 1
    position = categories.find(scheme.base)
    if position is None:
        raise DataError(
            f"The base {scheme.base!r} is not a level of {name!r}, which has {listing(categories.levels, 20)}. "
            "Give the level itself, not its position."
        )
    return position


def _contrasts(factor: Factor, name: str, scheme: Contrasts, levels: tuple[object, ...]) -> list[Term]:
    """Named as formulaic names them, such as race[S.1] for the first of contr.sum."""
    if len(levels) == 1:
        return []
    if len(levels) - 1 > MOST_COEFFICIENTS:  # before a square matrix of that size is made
        raise _too_many(repr(name), len(levels) - 1)
    try:
        coding = scheme.get_coding_matrix(list(levels))
    except TypeError, ValueError:
        raise DataError(
            f"{factor.contrasts} does not fit {name!r}, which has {len(levels)} levels. Scores need a number for each."
        ) from None
    template = scheme.get_factor_format(levels)
    return [
        Contrast(template.format(name=name, field=field), factor.columns, name, tuple(by_level))
        for field, by_level in coding.items()
    ]
