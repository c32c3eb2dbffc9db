"""What must be read from a user's function before it is traced."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, LazyImportType
from typing import Any


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Without evaluating annotations, which may name what only a type checker imports."""
    return list(inspect.signature(function, annotation_format=Format.STRING).parameters.values())


def run_lazy_imports(function: Callable[..., Any]) -> None:
    """Those that it names, and that its module's other functions do if it names them.

    A module that is first imported during a trace keeps tracers in place of the constants that it computes.
    """
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    namespace = getattr(function, "__globals__", None)
    if namespace is None:
        return
    waiting = set(_names_in(function.__code__))
    seen = set()
    while waiting:
        name = waiting.pop()
        seen.add(name)
        value = namespace.get(name)
        if isinstance(value, LazyImportType):
            # It may be for a branch that never runs, and if not it fails again there.
            with suppress(Exception):
                value.resolve()
        elif inspect.isfunction(value) and value.__globals__ is namespace:
            waiting |= set(_names_in(value.__code__)) - seen


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
