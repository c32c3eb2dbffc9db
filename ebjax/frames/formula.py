"""Reading a formula, with formulaic's parser, into factors and the columns that each needs."""

import ast
import functools
import re
from typing import Any, NamedTuple

import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.transforms import TRANSFORMS

from ebjax.errors import DataError

_QUOTED = re.compile(r"""('[^']*'|"[^"]*")|`([^`]*)`(\(?)""")
_CATEGORICAL = ("C", "factor")
_FULL_CONTRASTS = re.compile(
    r"(contr\.(treatment|SAS|sum|helmert|diff|poly)|Treatment|Sum|Helmert|Diff|Poly)\b"
)
# What R and Stata write, and what to write here.
_SPELLINGS = {
    r"(?<![\w.])i(?:b\w+)?\.(\w+)": r"C(\1)",
    r"(?<![\w.])c\.(\w+)": r"\1",
    "##": "*",
    "#": ":",
    r"\b(?:as\.factor|as\.character|ordered|strata)\(": "C(",
    r"\brelevel\((\w+)[^()]*\)": r"C(\1)",
    r"\bas\.(?:numeric|integer|double)\(": "I(",
    r"\b(?:splines::|rms::)?(?:ns|rcs|s)\((\w+)(?:, *(?:df *= *)?(\d+))?\)": lambda m: (
        f"cr({m[1]}, df={int(m[2] or 3) + 1})"
    ),
    r"\bsplines::": "",
    r"\b(?:ifelse|cond)\(": "np.where(",
    r"\bpm(in|ax)\(": r"np.m\1imum(",
    r"\bln\(": "log(",
    r"(?<![\w.])(floor|ceil|sign|sin|cos|tanh?|mean|median)\(": r"np.\1(",
    r"\bcut\((\w+), *(?:breaks *= *)?c\(([^()]*)\)\)": r"C(np.digitize(\1, [\2], right=True))",
    r" *%in% *c\(([^()]*)\)": r".isin([\1])",
    r"\bTRUE\b": "True",
    r"\bFALSE\b": "False",
}


class Factor(NamedTuple):
    """A column, or Python code in which `_0`, `_1`, ... stand for `columns`."""

    label: str
    columns: tuple[str, ...]
    code: str | None = None
    categorical: bool = False
    amounts: tuple[str, ...] = ()  # the columns that `code` uses outside a C() of their own


class Formula(NamedTuple):
    treatment: Factor
    terms: tuple[tuple[Factor, ...], ...]
    text: str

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
        hint = our_spelling(formula) or "Put a column name with spaces or symbols in `backticks`."
        raise DataError(f"Cannot read the formula {formula!r}: {reason} {hint}") from None
    if len(left) != 1 or len(left[0]) != 1:
        raise DataError(f"The formula {formula!r} must have one treatment column to the left of ~.")
    result = Formula(left[0][0], tuple(dict.fromkeys(filter(None, right))), formula)
    if not result.terms:
        raise DataError(f"The formula {formula!r} has no covariates to the right of ~.")
    if both := set(result.treatment.columns) & set(result.covariates):
        raise DataError(f"{both.pop()!r} is the treatment, so it cannot be a covariate too.")
    return result


def parse_model(formula: Any, data: pd.DataFrame) -> Formula:
    """An outcome model, whose `treatment` is its outcome."""
    if isinstance(formula, str) and re.search(r"[~+]\s*0\s*(\+|$)|-\s*1\s*(\+|$)", formula):
        raise DataError(f"A regression always has an intercept, so {formula!r} cannot remove it.")
    return parse(formula, data)


def our_spelling(text: str) -> str:
    """A sentence that translates R's or Stata's notation, if `text` has any."""
    translated = text
    for theirs, ours in _SPELLINGS.items():
        translated = re.sub(theirs, ours, translated)  # type: ignore[call-overload]
    return "" if translated == text else f"Here, write: {translated}"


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
    node = ast.parse(text, mode="eval").body
    wrapped = _inside_categorical(node)
    inner = aliases.visit(wrapped or node)
    if isinstance(inner, ast.Name) and aliases.columns:
        return Factor(aliases.columns[0], (aliases.columns[0],), None, bool(wrapped))
    return Factor(
        parsed.expr, tuple(aliases.columns), ast.unparse(inner), bool(wrapped), tuple(aliases.amounts)
    )


def _inside_categorical(node: ast.expr) -> ast.expr | None:
    """The x of C(x). Every level gets a term, so a choice of reference level or contrasts changes nothing."""
    if not isinstance(node, ast.Call) or not node.args:
        return None
    if (function := ast.unparse(node.func)) not in _CATEGORICAL:
        return _inside_categorical(node.args[0]) if function == "I" else None
    options = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
    if not all(_FULL_CONTRASTS.match(ast.unparse(option)) for option in options):
        raise DataError(
            f"{function}() takes no levels or contrasts of your own, since every level in the data is balanced. "
            "Write C(x) for all of them, or I(x == 'a') + I(x == 'b') for some."
        )
    return node.args[0]


class _Aliases(ast.NodeTransformer):
    """Renames columns in code, so that none can collide with a function such as C or I."""

    def __init__(self, available: tuple[str, ...]) -> None:
        self.available = available
        self.columns: list[str] = []
        self.amounts: list[str] = []

    def alias(self, name: str) -> ast.Name:
        if name not in self.columns:
            self.columns.append(name)
        self.amounts.append(name)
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
        if function.id == "hashed":
            raise DataError(
                "hashed() merges levels at random, which leaves each unbalanced. Write C() instead."
            )
        if wrapped := _inside_categorical(node):
            if isinstance(inner := self.visit(wrapped), ast.Name) and self.amounts:
                self.amounts.pop()
            return inner
        node.func = ast.Constant(None)
        self.generic_visit(node)
        node.func = function
        return node

    def visit_BitXor(self, node: ast.BitXor) -> ast.AST:
        raise DataError(
            "Inside I(...), ^ is Python's exclusive or. Write a power as I(age**2), or use moments=2."
        )
