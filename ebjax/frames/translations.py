"""What R and Stata write in a formula, and what gives the same model here."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import NamedTuple

_START = r"(?<![\w.])"
_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"  # nested up to three deep
_ARGUMENT = rf"(?:[^(),]|{_PARENTHESES})+"
_STATA_PREFIX = r"(?:i?b\d+|i?b\((?:first|last)\)|i|c)\."
_STATA_VARIABLE = rf"(?:{_STATA_PREFIX})?\w+"
_QUOTED = r"""'[^']*'|"[^"]*"|`[^`]*`"""
_HIDDEN = "__hidden{}__"


class _NoEquivalent(Exception):
    """Nothing here gives the same model. The message says what does come close."""


class _Rule(NamedTuple):
    theirs: str  # a regular expression
    ours: str | Callable[[re.Match[str]], str]
    caveat: str = ""  # how ours differs


def our_spelling(text: str, columns: Iterable[object] = ()) -> str:
    """A sentence that translates R's or Stata's notation, if `text` has any."""
    # A level such as 'TRUE', or a column such as c.score, only looks like that notation.
    dotted = [rf"{_START}{re.escape(name)}\b" for name in columns if isinstance(name, str) and "." in name]
    hidden: list[str] = []

    def hide(literal: re.Match[str]) -> str:
        hidden.append(literal[0])
        return _HIDDEN.format(len(hidden) - 1)

    original = re.sub("|".join([_QUOTED, *dotted]), hide, text)
    translated = original
    caveats = []
    for rule in _RULES:
        try:
            translated, changes = re.subn(rule.theirs, rule.ours, translated)
        except _NoEquivalent as reason:
            return str(reason)
        if changes and rule.caveat:
            caveats.append(rule.caveat)
    if translated == original:
        return ""
    translated = re.sub(_HIDDEN.format(r"(\d+)"), lambda place: hidden[int(place[1])], translated)
    return " ".join([*caveats, f"Here, write: {translated}"])


def _call_of(function: str) -> str:
    return rf"{_START}(?:{function})({_PARENTHESES})"


def _arguments(call: re.Match[str], *positional: str) -> dict[str, str]:
    """By name. Those without one take the `positional` names in turn, and after them their positions."""
    found = {}
    for position, argument in enumerate(re.findall(_ARGUMENT, call[1][1:-1])):
        if named := re.fullmatch(r"\s*([\w.]+)\s*=(?!=)(.*)", argument):
            found[named[1]] = named[2].strip()
        else:
            name = positional[position] if position < len(positional) else str(position)
            found[name] = argument.strip()
    return found


def _elements(vector: str) -> list[str]:
    """Of R's c(1, 2). Anything else has none."""
    inside = re.fullmatch(r"c\(([^()]*)\)", vector)
    return [element.strip() for element in inside[1].split(",")] if inside else []


def _refusing(reason: str) -> Callable[[re.Match[str]], str]:
    def refuse(_: re.Match[str]) -> str:
        raise _NoEquivalent(reason)

    return refuse


def _stata_variable(variable: str) -> str:
    """As a term. In an interaction, Stata takes a name with no prefix as a categorical."""
    prefix, _, name = variable.rpartition(".")
    if prefix == "c":
        return name
    if base := re.search(r"\d+", prefix):
        return f"C({name}, contr.treatment(base={base[0]}))"
    return f"C({name}, contr.SAS)" if "last" in prefix else f"C({name})"


def _stata_interaction(interaction: re.Match[str]) -> str:
    """c.x#c.x is a square in Stata, whereas x:x is just x."""
    operators = set(re.findall("#+", interaction[0]))
    if len(operators) > 1:
        return interaction[0]
    factorial = operators == {"##"}
    factors = []
    for variable, times in Counter(re.split("#+", interaction[0])).items():
        term = _stata_variable(variable)
        if times == 1 or not variable.startswith("c."):
            factors.append(term)
        elif factorial:
            powers = [term, *(f"I({term}**{power})" for power in range(2, times + 1))]
            factors.append(f"({' + '.join(powers)})")
        else:
            factors.append(f"I({term}**{times})")
    return ("*" if factorial else ":").join(factors)


def _relevel(call: re.Match[str]) -> str:
    given = _arguments(call, "x", "ref")
    x = re.sub(r"^(?:C|factor)\((.*)\)$", r"\1", given.get("x", "x"))
    reference = given.get("ref", "")
    if not re.fullmatch(_HIDDEN.format(r"\d+"), reference):
        raise _NoEquivalent(
            "In relevel(), a number is a position among the levels, which has no equivalent here. "
            "Name the reference level itself, as in C(x, contr.treatment(base='b'))."
        )
    return f"C({x}, contr.treatment(base={reference}))"


def _natural_spline(call: re.Match[str]) -> str:
    """R's knots are quantiles of the rows, but cr's own are quantiles of the distinct values."""
    given = _arguments(call, "x", "df")
    x = given.pop("x", "x")
    if given in ({}, {"df": "1"}):  # a line
        return f"I({x} - np.min({x}))"
    if given.keys() == {"knots"} and (inner := _elements(given["knots"])):
        knots = f"[{', '.join(inner)}]"
    elif given.keys() == {"df"} and given["df"].isdigit():
        df = int(given["df"])
        inner = [str(Fraction(knot, df)) for knot in range(1, df)]
        knots = f"np.quantile({x}, [{', '.join(inner)}])"
    else:
        raise _NoEquivalent(
            "ns() with these options has no direct equivalent here. A natural cubic spline is "
            "cr(x, knots=[30, 40], lower_bound=20, upper_bound=50, constraints='center')."
        )
    # cr's coefficients are its values at the knots, and ns is 0 at the lowest.
    zero_at_lowest = [1] + [0] * (len(inner) + 1)
    return f"cr({x}, knots={knots}, constraints=[{zero_at_lowest}])"


def _restricted_spline(call: re.Match[str]) -> str:
    given = _arguments(call, "x", "parms")
    knots = _elements(given.get("parms", ""))
    if given.keys() != {"x", "parms"} or len(knots) < 3:
        raise _NoEquivalent(
            "rcs() places its knots by rules that have no equivalent here. Print them in R with "
            "Hmisc::rcspline.eval(x, nk = 5, knots.only = TRUE), for 5 knots. If they are 20, 30, 40, 50 and 60, the "
            "same curves come from cr(x, knots=[30, 40, 50], lower_bound=20, upper_bound=60, constraints='center')."
        )
    lowest, *inner, highest = knots
    return (
        f"cr({given['x']}, knots=[{', '.join(inner)}], lower_bound={lowest}, upper_bound={highest}, "
        "constraints='center')"
    )


def _ordered(call: re.Match[str]) -> str:
    given = _arguments(call, "x")
    return f"C({given['x']}, contr.poly)" if given.keys() == {"x"} else call[0]


def _cut(call: re.Match[str]) -> str:
    given = _arguments(call, "x", "breaks")
    breaks = _elements(given.get("breaks", ""))
    if given.keys() != {"x", "breaks"} or not breaks:
        raise _NoEquivalent("cut() with these options has no equivalent here. Make a column with pd.cut.")
    return f"C(np.digitize({given['x']}, [{', '.join(breaks)}], right=True))"


def _pairwise(function: str) -> Callable[[re.Match[str]], str]:
    """NumPy takes a third argument as the place to write its result."""

    def nested(call: re.Match[str]) -> str:
        given = _arguments(call)
        if not given or not all(name.isdigit() for name in given):
            return call[0]
        return functools.reduce(lambda first, second: f"{function}({first}, {second})", given.values())

    return nested


# In order: a rule sees what those before it wrote.
_RULES = [
    _Rule(rf"{_START}{_STATA_VARIABLE}(?:##?{_STATA_VARIABLE})+(?![\w.(#])", _stata_interaction),
    _Rule(
        "#",
        _refusing(
            "This use of # has no direct equivalent here. Write a:b for a product, a*b for a product with its "
            "main effects, C(a) for a categorical and I(a**2) for a square."
        ),
    ),
    _Rule(
        rf"{_START}i?b(?:n|\(freq\))\.\w+\b(?!\()",
        _refusing("This base has no equivalent here. Name a level, as in C(x, contr.treatment(base=3))."),
    ),
    _Rule(rf"{_START}{_STATA_PREFIX}\w+\b(?!\()", lambda variable: _stata_variable(variable[0])),
    _Rule(r"\b(?:splines|rms|mgcv|survival)::", ""),
    _Rule(rf"{_START}as\.factor\(", "C("),
    _Rule(
        rf"{_START}as\.character\(",
        "C(",
        "Numbers keep their order here, where R sorts them as text, so check the reference level.",
    ),
    _Rule(_call_of(r"ordered|as\.ordered"), _ordered),
    _Rule(_call_of("relevel"), _relevel),
    _Rule(
        _call_of("strata"),
        _refusing(
            "strata() has no equivalent in a formula. C(x) gives each level a term, and by= balances within levels."
        ),
    ),
    _Rule(
        rf"{_START}as\.(?:numeric|double)\(",
        "I(",
        "R's numbering of a factor's levels has no equivalent here: make it a column. The rest is for numbers.",
    ),
    _Rule(rf"{_START}as\.integer\(", "np.trunc("),
    _Rule(_call_of("ns"), _natural_spline, "The curves are those of ns(), in another basis."),
    _Rule(
        _call_of("rcs"),
        _restricted_spline,
        "cr() gives the curves of rcs(), in a basis that is centred, which changes the intercept and the main "
        "effect of any term that it is crossed with.",
    ),
    _Rule(
        _call_of("s|te|ti|pspline"),
        _refusing("A penalised spline has no equivalent here. One with no penalty is bs(x, df=4)."),
    ),
    _Rule(rf"{_START}(?:ifelse|cond)\(", "np.where("),
    _Rule(_call_of("pmin"), _pairwise("np.minimum")),
    _Rule(_call_of("pmax"), _pairwise("np.maximum")),
    _Rule(rf"{_START}ln\(", "log("),
    _Rule(rf"{_START}ceiling\(", "np.ceil("),
    _Rule(rf"{_START}(floor|ceil|sign|sin|cos|tanh?|mean|median)\(", r"np.\1("),
    _Rule(
        _call_of("cut"),
        _cut,
        "R leaves out rows beyond the outer breaks, which here get levels of their own.",
    ),
    _Rule(r" *%in% *c\(([^()]*)\)", r".isin([\1])"),
    _Rule(r"(knots *= *)c\(([^()]*)\)", r"\1[\2]"),
    _Rule(rf"{_START}Inf\b", "np.inf"),
    _Rule(rf"{_START}TRUE\b", "True"),
    _Rule(rf"{_START}FALSE\b", "False"),
]
