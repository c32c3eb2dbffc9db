"""One factor of a formula: a column, or Python code and the columns that it uses."""

import ast
import re
from typing import NamedTuple

from formulaic.transforms import TRANSFORMS

from ebjax.errors import DataError
from ebjax.frames.columns import as_number

_CATEGORICAL = ("C", "factor")
_FULL_CONTRASTS = re.compile(
    r"(contr\.(treatment|SAS|sum|helmert|diff|poly)|Treatment|Sum|Helmert|Diff|Poly)(\(.*\))?"
)
_COMPARING_METHODS = ("eq", "ne", "isin", "lt", "le", "gt", "ge")


class Factor(NamedTuple):
    """A column, or Python code in which `_0`, `_1`, ... stand for `columns`."""

    label: str
    columns: tuple[str, ...]
    code: str | None = None
    categorical: bool = False
    amounts: tuple[str, ...] = ()  # the columns that `code` uses outside a C() of their own
    compared: tuple[tuple[str, float], ...] = ()  # each column and a number that `code` compares it with
    contrasts: str = ""  # as written in C(), and only in an outcome model

    @property
    def numeric_columns(self) -> tuple[str, ...]:
        """The columns that it takes as what they hold, not as levels."""
        return self.amounts if self.code or self.categorical else self.columns


def read_factor(label: str, code: str, available: tuple[str, ...], model: bool) -> Factor:
    """`available` are the data's columns. Contrasts are kept only for an outcome `model`."""
    node = ast.parse(code, mode="eval").body
    wrapped, contrasts = _inside_categorical(node)
    aliases = _Aliases(available)
    inner = aliases.visit(wrapped or node)
    if model and aliases.has_contrasts:
        raise DataError(f"Contrasts mean nothing inside other code, as in {label}. Put C() around all of it.")
    contrasts = contrasts if model else ""
    if isinstance(inner, ast.Name) and aliases.columns:
        return Factor(aliases.columns[0], (aliases.columns[0],), None, bool(wrapped), contrasts=contrasts)
    return Factor(
        label,
        tuple(aliases.columns),
        ast.unparse(inner),
        bool(wrapped),
        tuple(aliases.amounts),
        _comparisons(inner, aliases.columns),
        contrasts,
    )


def _inside_categorical(node: ast.expr) -> tuple[ast.expr | None, str]:
    """The x of C(x), if `node` is that, and the text of its contrasts, if it has any."""
    if not isinstance(node, ast.Call) or not node.args:
        return None, ""
    if (function := ast.unparse(node.func)) not in _CATEGORICAL:
        return _inside_categorical(node.args[0]) if function == "I" else (None, "")
    options = [ast.unparse(option).removeprefix("contrasts=") for option in (*node.args[1:], *node.keywords)]
    if len(options) > 1 or not all(map(_FULL_CONTRASTS.fullmatch, options)):
        raise DataError(
            f"{function}() takes no levels or contrasts of your own, since every level in the data is used. "
            "Write C(x) for all of them, or I(x == 'a') + I(x == 'b') for some. In a regression, "
            "C(x, contr.treatment(base='b')) sets the reference level."
        )
    return node.args[0], "".join(options)


def _comparisons(code: ast.expr, columns: list[str]) -> tuple[tuple[str, float], ...]:
    """Each column with each number that it is compared with, as in x == 999 or x.isin([998, 999])."""
    by_alias = {f"_{position}": name for position, name in enumerate(columns)}
    found = []
    for node in ast.walk(code):
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            sides = [node.func.value, *node.args] if node.func.attr in _COMPARING_METHODS else []
        else:
            continue
        names = [by_alias[side.id] for side in sides if isinstance(side, ast.Name) and side.id in by_alias]
        found += [(name, number) for name in names for side in sides for number in _numbers(side)]
    return tuple(found)


def _numbers(node: ast.expr) -> list[float]:
    """What a constant, or a list of constants, stands for beside a column of numbers or dates."""
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        return [number for item in node.elts for number in _numbers(item)]
    try:
        return [as_number(ast.literal_eval(node))]
    except ValueError, TypeError:
        return []


class _Aliases(ast.NodeTransformer):
    """Renames columns in code, so that none can collide with a function such as C or I."""

    def __init__(self, available: tuple[str, ...]) -> None:
        self.available = available
        self.columns: list[str] = []
        self.amounts: list[str] = []
        self.has_contrasts = False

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
        wrapped, contrasts = _inside_categorical(node)
        if wrapped:
            self.has_contrasts |= bool(contrasts)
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
