"""Reading a formula, with formulaic's parser, into factors and the columns that each needs."""

import functools
import re
from typing import Any, NamedTuple

import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos import tokenize

from ebjax.errors import DataError
from ebjax.frames.factor import Factor, read_factor
from ebjax.frames.translations import our_spelling

_QUOTED = re.compile(r"""('[^']*'|"[^"]*")|`([^`]*)`""")
_STAND_IN = "_backticked_{}_"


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
    """Terms to balance or adjust for. Every level gets a term, so contrasts would change nothing."""
    return _parse(_as_text(formula), _column_names(data), model=False)


def parse_model(formula: Any, data: pd.DataFrame) -> Formula:
    """An outcome model, whose `treatment` is its outcome."""
    return _parse(_as_text(formula), _column_names(data), model=True)


def right_side(formula: str) -> str:
    """What follows the formula's own ~, if it has one. Inside code, as in I(~smoker), ~ means "not"."""
    try:
        tildes = [token for token in tokenize(formula) if _is_operator(token, "~")]
    except FormulaicError:  # `parse` will say why
        return formula.rpartition("~")[2]
    if not tildes:
        return formula
    return formula[formula.index("~", tildes[0].source_start) + 1 :]


def _as_text(formula: Any) -> str:
    if not isinstance(formula, str) or "~" not in formula:
        raise DataError(f'The formula must look like "treatment ~ age + income", not {formula!r}.')
    return formula


def _column_names(data: pd.DataFrame) -> tuple[str, ...]:
    return tuple(name for name in data.columns.tolist() if isinstance(name, str))


@functools.lru_cache(maxsize=64)
def _parse(formula: str, columns: tuple[str, ...], model: bool) -> Formula:
    parser = DefaultFormulaParser()
    try:
        tokens = list(tokenize(formula))
        _refuse_bars(formula, tokens)
        _refuse_powers(tokens)
        backticks = _Backticks(formula, tokens)
        # A dot stands for the columns that are not on the left, where formulaic sees only stand-ins.
        for_dot = [name for name in columns if name not in backticks.on_the_left]
        parsed: Any = parser.get_terms(
            backticks.formula, context={"__formulaic_variables_available__": for_dot}
        )
        left = [_factors(term, backticks, columns, model) for term in parsed.lhs]
        right = [_factors(term, backticks, columns, model) for term in parsed.rhs]
    except (FormulaicError, SyntaxError, AttributeError) as error:
        reason = str(error).splitlines()[0]
        hint = our_spelling(formula, columns) or (
            "Put a column name in `backticks` if it has spaces or symbols, or is a Python keyword such as class."
        )
        raise DataError(f"Cannot read the formula {formula!r}: {reason} {hint}") from None
    if len(left) != 1 or len(left[0]) != 1:
        raise DataError(f"The formula {formula!r} must have one treatment column to the left of ~.")
    if model and () not in right:
        raise DataError(f"A regression always has an intercept, so {formula!r} cannot remove it.")
    result = Formula(left[0][0], tuple(dict.fromkeys(filter(None, right))), formula)
    if not result.terms:
        raise DataError(f"The formula {formula!r} has no covariates to the right of ~.")
    if both := set(result.treatment.columns) & set(result.covariates):
        raise DataError(f"{both.pop()!r} is the treatment, so it cannot be a covariate too.")
    return result


def _is_operator(token: Any, symbol: str) -> bool:
    """Operators that follow each other, as in ~ -1, are one token."""
    return token.kind.value == "operator" and symbol in token.token


def _refuse_bars(formula: str, tokens: list[Any]) -> None:
    """fixest writes fixed effects after a |, and lme4 random effects. Other packages put instruments there."""
    bars = [position for position, token in enumerate(tokens) if _is_operator(token, "|")]
    if not bars:
        return
    after = tokens[bars[0] + 1 :]
    only_names = all(token.kind.value == "name" or token.token == "+" for token in after)
    example = "as in x + C(firm) for x | firm"
    if tokens[bars[0]].token == "|" and after and only_names:
        bar = formula.index("|", tokens[bars[0]].source_start)
        written = re.findall(r"`[^`]*`|[^\s+]+", formula[bar + 1 :])
        terms = [right_side(formula[:bar]).strip(), *(f"C({name})" for name in written)]
        example = f"by writing this to the right of ~: {' + '.join(terms)}"
    raise DataError(
        "A formula takes no |, so it has no random effects or instruments. For 'or', write I(a | b). "
        f"For fixed effects, give each level a term, {example}"
    )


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


class _Backticks:
    """A formula in whose code each name in backticks has a plain stand-in.

    formulaic's own stand-ins fail on a keyword, and on a name that is part of another word in the code.
    """

    def __init__(self, formula: str, tokens: list[Any]) -> None:
        self.names: list[str] = []
        self.on_the_left: set[str] = set()
        self.formula = ""
        copied = 0
        for token in tokens:
            if _is_operator(token, "~"):
                self.on_the_left = set(self.names)
            if token.kind.value == "python":
                end = token.source_end + 1
                self.formula += formula[copied : token.source_start]
                self.formula += _QUOTED.sub(self._stand_in, formula[token.source_start : end])
                copied = end
        self.formula += formula[copied:]

    def _stand_in(self, quoted: re.Match[str]) -> str:
        text, name = quoted.groups()
        if text is not None:
            return text
        if name not in self.names:
            self.names.append(name)
        return f" {_STAND_IN.format(self.names.index(name))} "

    def restored(self, code: str, form: str) -> str:
        """With each name put back through the format string `form`."""
        return re.sub(_STAND_IN.format(r"(\d+)"), lambda place: form.format(self.names[int(place[1])]), code)


def _factors(term: Any, backticks: _Backticks, available: tuple[str, ...], model: bool) -> tuple[Factor, ...]:
    """Of one of formulaic's terms. The intercept has none."""
    factors = []
    for parsed in term.factors:
        if parsed.eval_method.value == "lookup":
            factors.append(Factor(parsed.expr, (parsed.expr,)))
        elif parsed.eval_method.value == "python":
            label = backticks.restored(parsed.expr, "`{}`")
            code = backticks.restored(parsed.expr, "Q({!r})")
            factors.append(read_factor(label, code, available, model))
    return tuple(factors)
