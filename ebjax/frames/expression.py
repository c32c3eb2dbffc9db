"""Running a formula's Python code on columns, such that each keeps its meaning."""

import ast
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS
from formulaic.utils.stateful_transforms import stateful_eval

from ebjax.errors import DataError, listing
from ebjax.frames.columns import Categories, Variable, as_categories, as_number, as_variable, spelling
from ebjax.frames.factor import Factor
from ebjax.frames.translations import our_spelling

# formulaic's own exp10 is x to the 10th.
_FUNCTIONS = {**TRANSFORMS, "exp10": lambda x: 10.0**x, "sqrt": np.sqrt, "log1p": np.log1p}
_LOGIC = (
    "join true or false values with &, | and ~, each comparison in parentheses, as in (age > 50) & ~smoker"
)
_ORDERING_METHODS = ("lt", "le", "gt", "ge", "between")


def evaluate(factor: Factor, columns: Mapping[str, Variable], state: dict[str, Any]) -> dict[str, Variable]:
    """A factor's variables by name: one, or several for a basis such as bs(x).

    `state` keeps what the code learns, such as a spline's knots or a median, for later rows.
    """
    if factor.code is None:
        found = columns[factor.label]
        if factor.categorical and not isinstance(found, Categories):  # another term needs it as numbers
            return {f"C({factor.label})": as_categories(pd.Series(found, name=factor.label))}
        return {factor.label: found}
    names = {f"_{position}": _as_series(columns[name]) for position, name in enumerate(factor.columns)}
    if not names:
        raise DataError(f"{factor.label} in the formula must give one value for each row.")
    size, first = len(names["_0"]), factor.label not in state
    learnt, summaries = state.setdefault(factor.label, ({}, {}))

    def remembered(call: str, value: object) -> object:
        if first and isinstance(value, float | np.number | np.ndarray) and np.shape(value)[:1] != (size,):
            summaries[call] = value
        return summaries.get(call, value)

    helpers = {"_truth": _truth, "_number": _number, "_remembered": remembered}
    try:
        meanings = _Meanings(
            {alias: (name, columns[name]) for alias, name in zip(names, factor.columns, strict=True)}
        )
        code = ast.unparse(meanings.visit(ast.parse(factor.code, mode="eval")))
        with np.errstate(all="ignore"):  # what is not finite is refused later, by name
            result = stateful_eval(code, {**_FUNCTIONS, **helpers, **names}, {}, learnt, None)
        result = getattr(result, "__wrapped__", result)
        table = pd.DataFrame(
            {k: v for k, v in result.items() if k != "__kind__"} if type(result) is dict else result
        )
    except Exception as error:
        problem = _LOGIC if "truth value" in str(error) else str(error).rstrip(".")
        reason = f"{problem}. {our_spelling(factor.label, factor.columns)}".strip()
        raise DataError(f"Cannot compute {factor.label} in the formula: {reason}") from None
    if len(table) != size:
        raise DataError(f"{factor.label} in the formula must give one value for each row.")
    labels = [factor.label] if table.shape[1] == 1 else [f"{factor.label}[{part}]" for part in table.columns]
    parts = {label: table.iloc[:, j].rename(label) for j, label in enumerate(labels)}
    return {
        label: as_categories(part, declared=True) if factor.categorical else as_variable(part)
        for label, part in parts.items()
    }


def _as_series(variable: Variable) -> pd.Series:
    """Numbers are widened, since int8 would wrap around."""
    if not isinstance(variable, Categories):
        return pd.Series(variable, dtype=float)
    order = pd.Index(variable.order)
    if order.empty or (order.dtype.kind in "iuf" and order.is_monotonic_increasing):
        return pd.Series(pd.Index(variable.levels).take(variable.codes))
    positions = order.get_indexer(pd.Index(variable.levels))
    return pd.Series(pd.Categorical.from_codes(positions[variable.codes], order, ordered=True))


def _truth(values: pd.Series) -> pd.Series:
    if not np.isin(values, (0, 1)).all():
        raise ValueError(_LOGIC)
    return values != 0


def _number(value: Any) -> Any:
    """A sum of booleans would be their or."""
    return value.astype(float) if getattr(value, "dtype", None) == np.dtype(bool) else value


def _call(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function, ast.Load()), list(arguments), [])


class _Meanings(ast.NodeTransformer):
    """Makes logic logical and arithmetic numeric, and spells constants as the column they are compared with."""

    def __init__(self, columns: Mapping[str, tuple[str, Variable]]) -> None:
        self.columns = columns

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        kind = "_truth" if isinstance(node.op, ast.BitAnd | ast.BitOr) else "_number"
        return ast.BinOp(_call(kind, self.visit(node.left)), node.op, _call(kind, self.visit(node.right)))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        kind = "_truth" if isinstance(node.op, ast.Invert) else "_number"
        return ast.UnaryOp(node.op, _call(kind, self.visit(node.operand)))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        sides = [node.left, *node.comparators]
        if any(isinstance(getattr(side, "op", None), ast.BitAnd | ast.BitOr) for side in sides):
            raise ValueError(_LOGIC)
        for side in sides:
            self.compare(side, sides, not isinstance(node.ops[0], ast.Eq | ast.NotEq))
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        function, key = node.func, ast.Constant(ast.unparse(node))
        if isinstance(function, ast.Attribute) and function.attr in ("eq", "ne", "isin", *_ORDERING_METHODS):
            subject, *others = (
                node.args if ast.unparse(function) == "np.isin" else (function.value, *node.args)
            )
            self.compare(subject, others, function.attr in _ORDERING_METHODS)
        self.generic_visit(node)
        return _call("_remembered", key, node) if isinstance(function, ast.Attribute) else node

    def compare(self, subject: ast.expr, others: list[ast.expr], by_order: bool) -> None:
        if not isinstance(subject, ast.Name) or subject.id not in self.columns:
            return
        name, variable = self.columns[subject.id]
        if (
            by_order
            and isinstance(variable, Categories)
            and not variable.order
            and isinstance(variable.levels[0], str)
        ):
            raise ValueError(
                f"{name!r} has levels with no order. Make it an ordered Categorical, or name the levels, "
                f"as in {name}.isin([{listing(variable.levels[:2])}])"
            )
        for other in others:
            for item in other.elts if isinstance(other, ast.List | ast.Tuple | ast.Set) else [other]:
                if isinstance(item, ast.Constant):
                    item.value = _as_value_of(name, variable, item.value)


def _as_value_of(name: str, variable: Variable, constant: Any) -> Any:
    """5 is the level "5", and "5" the number 5. Otherwise such a comparison would never be true."""
    if isinstance(variable, Categories):
        other_kind = (
            level
            for level in variable.order or variable.levels
            if isinstance(level, str) != isinstance(constant, str)
        )
        return next((level for level in other_kind if spelling(level) == spelling(constant)), constant)
    if not isinstance(constant, str):
        return constant
    if np.isnan(number := as_number(constant)):
        raise ValueError(
            f"{name!r} holds numbers or dates, and {constant!r} is neither a number nor like 2020-12-31"
        )
    return number
