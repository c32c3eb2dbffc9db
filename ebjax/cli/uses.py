"""What a command uses each of a file's columns for."""

import ast
from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass

from ebjax.frames.formula import Factor


@dataclass(frozen=True)
class Uses:
    """The columns that a command names. One may have several uses."""

    covariates: Collection[str] = ()  # numbers or categories, as the file shows
    numbers: Collection[str] = ()  # outcomes, weights, a dose, a column with a target mean
    computed: Collection[str] = ()  # inside a formula's code
    codes: Collection[str] = ()  # C(k), clusters, strata and margins
    arms: Collection[str] = ()
    quoted: Collection[tuple[str, str]] = ()  # a column, and text that may be the label of one of its values

    def __add__(self, other: Uses) -> Uses:
        return Uses(*([*mine, *theirs] for mine, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def quantities(self) -> list[str]:
        return [*self.covariates, *self.numbers, *self.computed]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.arms, *self.quantities, *self.codes]))


def of_factors(factors: Sequence[Factor]) -> Uses:
    plain = [one for one in factors if not one.code]
    return Uses(
        covariates=[one.columns[0] for one in plain if not one.categorical],
        codes=[one.columns[0] for one in plain if one.categorical],
        computed=[name for one in factors if one.code for name in one.columns],
        quoted=[pair for one in factors for pair in _quoted(one)],
    )


def _quoted(factor: Factor) -> list[tuple[str, str]]:
    """Each text in a factor's code, with the nearest columns.

    In I((a == 'yes') & (b == 1)), only a is meant by its labels, though b may have a 'yes' too.
    """
    by_alias = {f"_{place}": name for place, name in enumerate(factor.columns)}
    pairs: list[tuple[str, str]] = []

    def unpaired(node: ast.AST) -> tuple[list[str], list[str]]:
        """The columns and the texts under this node that have yet to meet."""
        if isinstance(node, ast.Name) and node.id in by_alias:
            return [by_alias[node.id]], []
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return [], [node.value]
        below = [unpaired(child) for child in ast.iter_child_nodes(node)]
        columns = [name for names, _ in below for name in names]
        texts = [text for _, found in below for text in found]
        if (columns and texts) or isinstance(node, ast.Compare):
            pairs.extend((name, text) for name in columns for text in texts)
            return [], []
        return columns, texts

    if factor.code:
        unpaired(ast.parse(factor.code, mode="eval"))
    return pairs
