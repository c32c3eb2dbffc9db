"""A user's function, frozen at the moment that they hand it over.

Programs are traced when they are first needed, by which time a loop may have moved on, or an array have been
edited. So the function is traced at once, for every shape that it will meet, and only those traces run later.
"""

import hashlib
import itertools
import os
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from ebjax.errors import Error
from ebjax.runtime.programs import Tree

NOT_DIFFERENTIABLE = (TypeError, ValueError, NotImplementedError)  # what JAX raises then
_CALLBACKS = {"pure_callback", "io_callback"}

# JAX keeps the traces of `jit` functions and loop bodies, with the globals that they saw then. A new
# value of this context has them all traced afresh.
_occasion = jax.make_user_context(default_value=0)
_occasions = itertools.count(1)


class _Traces(dict[Hashable, "_Trace"]):
    """By the shapes of the arguments."""


_in_this_process: weakref.WeakValueDictionary[str, _Traces] = weakref.WeakValueDictionary()  # by digest


class Capture:
    """What `function` computes now, on arguments shaped like each of the `examples`.

    Two captures are equal if they compute the same, so they share programs then and only then.

    Attributes:
        digest: Of the operations, and of every array that they read.
        calls_python: Whether a callback leaves JAX. That can do anything, so it equals no other capture.
    """

    def __init__(
        self, function: Callable[..., Tree], examples: Sequence[Tree], with_derivatives: bool = False
    ) -> None:
        self.function = function
        self._examples = list({_shapes(one): jax.tree.map(_outline, one) for one in examples}.values())
        self._with_derivatives = with_derivatives
        traces = self._trace()
        self.calls_python = any(trace.primitives & _CALLBACKS for trace in traces.values())
        self.digest = os.urandom(32).hex() if self.calls_python else _digest(traces)
        self._traces: _Traces | None = _in_this_process.setdefault(self.digest, traces)

    def __call__(self, *arguments: Tree) -> Tree:
        if self._traces is None:
            self._traces = self._recovered()
        return self._traces[_shapes(arguments)](*arguments)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Capture) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Capture({self.digest})"

    def __getstate__(self) -> dict[str, Any]:
        """A trace cannot be pickled, so the function goes in its place."""
        return vars(self) | {"_traces": None}

    def _trace(self) -> _Traces:
        with jax.enable_x64(True), _occasion(next(_occasions)):
            return _Traces(
                (_shapes(one), _Trace.of(self.function, one, self._with_derivatives))
                for one in self._examples
            )

    def _recovered(self) -> _Traces:
        """After unpickling, the function must prove to be what it was."""
        if (original := _in_this_process.get(self.digest)) is not None:
            return original
        traces = self._trace()
        if not self.calls_python and _digest(traces) != self.digest:
            raise Error(
                "A function of yours computes something else in this process than in the one that sent it: a "
                "module's global that it reads has another value, or JAX is another version. Bind its values with "
                "functools.partial, install the same JAX in both, or compute the result here afresh."
            )
        return traces


@dataclass(frozen=True)
class _Trace:
    """A function's operations at one shape, with private copies of the arrays that they read."""

    jaxpr: core.ClosedJaxpr
    structure: Any  # of the result
    pull_back: _Trace | None = None  # kept only if the function has derivative rules of its own

    @classmethod
    def of(cls, function: Callable[..., Tree], example: Tree, with_derivatives: bool = False) -> _Trace:
        # Through a new lambda, since JAX would answer from its cache for a function that it has seen.
        jaxpr, result = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*example)
        for part in _nested(jaxpr):
            _copy_arrays_in(part)
        trace = cls(jaxpr, jax.tree.structure(result))
        if not with_derivatives or not trace.primitives & {"custom_jvp_call", "custom_vjp_call"}:
            return trace
        # Such rules are Python too, which JAX would first run when a derivative is wanted.
        with suppress(*NOT_DIFFERENTIABLE):
            pull_back = cls.of(lambda given, slopes: trace._pulled_back(given, slopes), (example, result))
            return cls(jaxpr, trace.structure, pull_back)
        return trace

    @cached_property
    def primitives(self) -> set[str]:
        return {step.primitive.name for part in _nested(self.jaxpr) for step in part.eqns}

    def __call__(self, *arguments: Tree) -> Tree:
        if self.pull_back is None or "custom_vjp_call" not in self.primitives:
            return self._evaluate(*arguments)
        # JAX remembers a forward rule once it has run, but runs a backward rule every time.
        function = jax.custom_vjp(lambda *given: self._evaluate(*given))
        function.defvjp(lambda *given: (self._evaluate(*given), given), self.pull_back)
        return function(*arguments)

    def _evaluate(self, *arguments: Tree) -> Tree:
        expected = zip(jax.tree.leaves(arguments), self.jaxpr.in_avals, strict=True)
        leaves = [jnp.asarray(leaf, kind.dtype) for leaf, kind in expected]
        return jax.tree.unflatten(self.structure, core.jaxpr_as_fun(self.jaxpr)(*leaves))

    def _pulled_back(self, arguments: tuple[Array, ...], slopes: Tree) -> tuple[Array | None, ...]:
        """None for an argument that is whole numbers."""
        found = jax.vjp(self._evaluate, *arguments)[1](slopes)
        return tuple(None if one.dtype == jax.dtypes.float0 else one for one in found)

    def contents(self) -> Iterator[bytes]:
        """All that decides what it computes."""
        shapes = [jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in self.jaxpr.in_avals]
        traced = jax.jit(lambda *given: core.jaxpr_as_fun(self.jaxpr)(*given)).trace(*shapes)
        # For one platform, so that a worker with another device agrees.
        yield traced.lower(lowering_platforms=("cpu",)).as_text().encode()
        yield f"{self.structure} {shapes}".encode()
        # JAX leaves large arrays out of that text.
        for part in _nested(self.jaxpr):
            for array in [*getattr(part, "consts", ()), *(literal.val for literal in _literals(part))]:
                yield np.asarray(jax.random.key_data(array) if _is_key(array) else array).tobytes()
        if self.pull_back is not None:
            yield from self.pull_back.contents()


def _digest(traces: _Traces) -> str:
    digest = hashlib.sha256()
    with jax.enable_x64(True):
        for trace in traces.values():
            for content in trace.contents():
                digest.update(content)
    return digest.hexdigest()


def _shapes(arguments: Tree) -> Hashable:
    return tuple(np.shape(leaf) for leaf in jax.tree.leaves(arguments))


def _outline(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _nested(jaxpr: Any) -> Iterator[Any]:
    """It, and those of the calls, branches and loops inside it."""
    yield jaxpr
    for step in jaxpr.eqns:
        for parameter in jax.tree.leaves(list(step.params.values())):
            if isinstance(parameter, core.Jaxpr | core.ClosedJaxpr):
                yield from _nested(parameter)


def _literals(jaxpr: Any) -> list[core.Literal]:
    operands = [*(operand for step in jaxpr.eqns for operand in step.invars), *jaxpr.outvars]
    return [operand for operand in operands if isinstance(operand, core.Literal)]


def _is_key(array: Any) -> bool:
    return isinstance(array, Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _copy_arrays_in(jaxpr: Any) -> None:
    """A trace holds views of NumPy arrays, which their owner can still edit."""
    for literal in _literals(jaxpr):
        literal.val = _copy(literal.val)
    constants = getattr(jaxpr, "consts", [])
    constants[:] = map(_copy, constants)


def _copy(array: Any) -> Any:
    return array.copy() if isinstance(array, np.ndarray) else array
