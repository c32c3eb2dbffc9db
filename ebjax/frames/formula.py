"""Formulas. formulaic parses them and supplies the transforms; columns are read here."""

import ast
import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.transforms import TRANSFORMS
from formulaic.utils.stateful_transforms import stateful_eval

from ebjax.errors import DataError
from ebjax.frames.columns import Categories, Variable, as_categories, as_variable

_QUOTED = re.compile(r"""('[^']*'|"[^"]*")|`([^`]*)`(\(?)""")


class Factor(NamedTuple):
    """A column, or Python code in which `_0`, `_1`, ... stand for `columns`."""

    label: str
    columns: tuple[str, ...]
    code: str | None = None
    categorical: bool = False


class Formula(NamedTuple):
    treatment: Factor
    terms: tuple[tuple[Factor, ...], ...]

    @property
    def factors(self) -> list[Factor]:
        return list(dict.fromkeys(factor for term in self.terms for factor in term))

    @property
    def covariates(self) -> list[str]:
        return list(dict.fromkeys(name for factor in self.factors for name in factor.columns))


def parse(formula: Any, data: pd.DataFrame) -> Formula:
    if not isinstance(formula, str) or "~" not in formula:
        raise DataError(f'The formula must look like "treatment ~ age + income", not {formula!r}.')
    return _parse(formula, tuple(name for name in data.columns.tolist() if isinstance(name, str)))


@functools.lru_cache(maxsize=64)
def _parse(formula: str, columns: tuple[str, ...]) -> Formula:
    parser = DefaultFormulaParser()
    try:
        _refuse_powers(list(parser.get_tokens(formula)))
        parsed: Any = parser.get_terms(formula, context={"__formulaic_variables_available__": columns})
        left, right = (
            [
                tuple(_factor(f, columns) for f in term.factors if f.eval_method.value != "literal")
                for term in side
            ]
            for side in (parsed.lhs, parsed.rhs)
        )
    except (FormulaicError, SyntaxError, AttributeError) as error:
        reason = str(error).splitlines()[0]
        hint = "Put a column name with spaces or symbols in `backticks`."
        raise DataError(f"Cannot read the formula {formula!r}: {reason} {hint}") from None
    if len(left) != 1 or len(left[0]) != 1:
        raise DataError(f"The formula {formula!r} must have one treatment column to the left of ~.")
    result = Formula(left[0][0], tuple(dict.fromkeys(filter(None, right))))
    if not result.terms:
        raise DataError(f"The formula {formula!r} has no covariates to the right of ~.")
    if both := set(result.treatment.columns) & set(result.covariates):
        raise DataError(f"{both.pop()!r} is the treatment, so it cannot be a covariate too.")
    return result


def _refuse_powers(tokens: list[Any]) -> None:
    """In a formula, a power of one column is that column: only (a + b)**2, for interactions, does anything."""
    for position, token in enumerate(tokens):
        if token.token in ("**", "^") and token.kind.value == "operator":
            base = tokens[position - 1].token
            if base == ")" and tokens[position - 3].token == "(":
                base = tokens[position - 2].token
            if base != ")":
                raise DataError(
                    f"In a formula, {base}{token.token}2 means just {base}. Write I({base}**2), or use moments=2."
                )


def _factor(parsed: Any, available: tuple[str, ...]) -> Factor:
    if parsed.eval_method.value == "lookup":
        return Factor(parsed.expr, (parsed.expr,))
    aliases = _Aliases(available)
    # formulaic also puts backticks on a function that shares its name with a quoted column.
    text = _QUOTED.sub(lambda m: m[1] or (f"{m[2]}(" if m[3] else f"Q({m[2]!r})"), parsed.expr)
    node = aliases.visit(ast.parse(text, mode="eval").body)
    categorical = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "C"
    inner = node.args[0] if categorical else node
    if isinstance(inner, ast.Name) and aliases.columns:
        return Factor(aliases.columns[0], (aliases.columns[0],), None, categorical)
    return Factor(parsed.expr, tuple(aliases.columns), ast.unparse(inner), categorical)


class _Aliases(ast.NodeTransformer):
    """Renames columns in code, so that none can collide with a function such as C or I."""

    def __init__(self, available: tuple[str, ...]) -> None:
        self.available = available
        self.columns: list[str] = []

    def alias(self, name: str) -> ast.Name:
        if name not in self.columns:
            self.columns.append(name)
        return ast.Name(f"_{self.columns.index(name)}", ast.Load())

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return node if node.id in TRANSFORMS and node.id not in self.available else self.alias(node.id)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if (dotted := ast.unparse(node)) in self.available:
            return self.alias(dotted)
        return node if dotted.startswith("np.") else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not isinstance(function := node.func, ast.Name):
            return self.generic_visit(node)
        if function.id == "Q":
            return self.alias(ast.literal_eval(node.args[0]))
        node.func = ast.Constant(None)
        self.generic_visit(node)
        node.func = function
        return node

    def visit_BitXor(self, node: ast.BitXor) -> ast.AST:
        raise DataError(
            "Inside I(...), ^ is Python's exclusive or. Write a power as I(age**2), or use moments=2."
        )


def evaluate(factor: Factor, columns: Mapping[str, Variable], state: dict[str, Any]) -> dict[str, Variable]:
    """A factor's variables by name: one, or several for a basis such as bs(x).

    `state` keeps what transforms learn, such as a spline's knots, for later rows.
    """
    if factor.code is None:
        return {factor.label: columns[factor.columns[0]]}
    names = {f"_{position}": _as_series(columns[name]) for position, name in enumerate(factor.columns)}
    try:
        with np.errstate(all="ignore"):  # what is not finite is refused later, by name
            result = stateful_eval(
                factor.code, {**TRANSFORMS, **names}, {}, state.setdefault(factor.label, {}), None
            )
        result = getattr(result, "__wrapped__", result)
        table = pd.DataFrame(
            {k: v for k, v in result.items() if k != "__kind__"} if type(result) is dict else result
        )
    except Exception as error:
        raise DataError(f"Cannot compute {factor.label} in the formula: {error}") from None
    if any(len(values) != len(table) for values in names.values()) or not names:
        raise DataError(f"{factor.label} in the formula must give one value for each row.")
    read = as_categories if factor.categorical else as_variable
    labels = [factor.label] if table.shape[1] == 1 else [f"{factor.label}[{part}]" for part in table.columns]
    return {label: read(table.iloc[:, j].rename(label)) for j, label in enumerate(labels)}


def _as_series(variable: Variable) -> pd.Series:
    """Numbers are widened, since int8 would wrap around and a sum of booleans would be their or."""
    if isinstance(variable, Categories):
        return pd.Series(pd.Index(variable.levels).take(variable.codes))
    return pd.Series(variable, dtype=float)
