"""Programs: JAX functions that are compiled for concrete arguments, and inlined under a transformation.

So one function can be a short Python routine that compiles only the programs it reaches, and also part
of a larger program, or of a caller's `jit`.
"""

import functools
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.stages import Compiled

from ebjax.errors import Error
from ebjax.runtime import names
from ebjax.runtime.machine import check_memory
lazy from ebjax.runtime import store

Leaf = Any  # an array in a record: NumPy's on the host, and JAX's inside a program
Tree = Any  # nested tuples and records, with arrays as leaves

_ARRAYS = (np.ndarray, np.generic, Array)
_MOST_KEPT = 48  # each holds hundreds of memory maps, and Linux allows a process 65,530
_ENTRIES_AT_ONCE = 2**22  # in each intermediate array of `in_batches`: 32 MiB
_SMALL = 2**16  # entries in the largest argument, below which optimising takes longer than it saves


class Program[**P, T]:
    """Runs in float64, and returns NumPy arrays. Leaves of the arguments that are not arrays are static.

    A static argument that is `heavy` has the program optimised, however small its arrays.
    """

    def __init__(self, function: Callable[P, T]) -> None:
        self.function = function
        functools.update_wrapper(self, function)

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> T:
        if keywords:
            raise TypeError(f"A program takes its arguments by position, not as {', '.join(keywords)}.")
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
            return self.function(*arguments)  # type: ignore[call-arg]
        return jax.tree.map(np.asarray, self.on_device(*arguments))

    def on_device(self, *arguments: Tree) -> T:
        executable, arrays = self.compiled(*arguments)
        if (
            default_device().platform == "cpu"
        ):  # a GPU refuses by itself, where the system would kill the process
            check_memory(working_bytes(executable) // 8, "These figures", "Ask for fewer at a time.")
        with jax.enable_x64(True):
            return executable(*arrays)

    def compiled(self, *arguments: Tree) -> tuple[Compiled, list[Any]]:
        """The executable, and the arrays to call it with."""
        leaves, structure = jax.tree.flatten(arguments)
        arrays = [leaf for leaf in leaves if isinstance(leaf, _ARRAYS)]
        # A static goes with its type, since 1, 1.0 and True are equal.
        form = tuple(
            (leaf.shape, leaf.dtype) if isinstance(leaf, _ARRAYS) else (leaf, type(leaf).__name__)
            for leaf in leaves
        )
        key = self.function, structure, form, default_device()
        return _kept.get(key, lambda: _obtain(self.function, structure, leaves, form)), arrays


@Program
def call(function: Callable[..., Tree], *arguments: Tree) -> Tree:
    return function(*arguments)


_measured: weakref.WeakKeyDictionary[Compiled, int] = weakref.WeakKeyDictionary()


def working_bytes(executable: Compiled) -> int:
    """What it needs while it runs, beside its arguments and results."""
    if executable not in _measured:
        _measured[executable] = getattr(executable.memory_analysis(), "temp_size_in_bytes", 0)
    return _measured[executable]


def _obtain(function: Callable[..., Any], structure: Any, leaves: list[Any], form: Sequence[Any]) -> Compiled:
    statics = {place: leaf for place, leaf in enumerate(leaves) if not isinstance(leaf, _ARRAYS)}
    shapes = [jax.ShapeDtypeStruct(*spec) for place, spec in enumerate(form) if place not in statics]
    heavy = any(getattr(static, "heavy", False) for static in statics.values())
    quickly = not heavy and max((shape.size for shape in shapes), default=0) < _SMALL
    options = _ALWAYS | _QUICKLY if quickly and default_device().platform == "cpu" else _ALWAYS

    def flat(*arrays: Array) -> Tree:
        given = iter(arrays)
        filled = [statics[place] if place in statics else next(given) for place in range(len(form))]
        return function(*jax.tree.unflatten(structure, filled))

    def build() -> Compiled:
        return _compile(jax.jit(flat).lower(*shapes), options)

    flat.__name__ = next((one.label for one in statics.values() if hasattr(one, "label")), function.__name__)
    name = names.name_of((function, structure, list(options.items()), form))
    with jax.enable_x64(True):
        return store.fetch(name, default_device(), build) if names.is_complete(name) else build()


# XLA otherwise leaves half of an AVX-512 register idle. Other processors ignore the preference.
_ALWAYS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512, "xla_cpu_parallel_codegen_split_count": 2}
_QUICKLY: dict[str, Any] = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
_unknown: set[str] = set()  # options that this JAX has refused, since any release may drop one


def _compile(lowered: jax.stages.Lowered, options: dict[str, Any]) -> Compiled:
    while True:
        try:
            return lowered.compile({name: value for name, value in options.items() if name not in _unknown})
        except jax.errors.JaxRuntimeError as error:
            if not (refused := {name for name in options if f"'{name}'" in str(error)}):
                raise
            _unknown.update(refused)


class _Kept:
    """The executables used last. One thread compiles each, while others that want it wait."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._entries: OrderedDict[Hashable, tuple[threading.Lock, list[Compiled]]] = OrderedDict()
        self._process: int | None = None

    def get(self, key: Hashable, make: Callable[[], Compiled]) -> Compiled:
        with self._guard:
            lock, found = self._entries.setdefault(key, (threading.Lock(), []))
            self._entries.move_to_end(key)
            if len(self._entries) > _MOST_KEPT:
                self._entries.popitem(last=False)
        with lock:
            if not found:
                found.append(make())
        return found[0]

    def refuse_fork(self) -> None:
        self._process = self._process or os.getpid()
        if self._process != os.getpid():
            raise Error(
                "This process was forked after ebjax had run, and JAX's threads do not survive that. "
                'Start workers with multiprocessing.get_context("spawn").'
            )


_kept = _Kept()


def default_device() -> Any:
    _kept.refuse_fork()
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def placed[T](tree: T, device: Any = None) -> T:
    """With its arrays on a device, so that no later call sends them again."""
    with jax.enable_x64(True):
        return jax.tree.map(lambda x: jax.device_put(x, device) if isinstance(x, _ARRAYS) else x, tree)


def resident[T](tree: T) -> T:
    """Kept where programs read it. A CPU reads aligned NumPy arrays as they are."""
    return tree if default_device().platform == "cpu" else placed(tree)


def is_traced(arguments: Tree) -> bool:
    """Whether they come from a `jit`, `vmap` or `grad`, which must then be in float64 too."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments))
    if traced and not jax.enable_x64.value:
        raise Error(
            "ebjax computes in float64, but this JAX transformation runs in float32. Add "
            'jax.config.update("jax_enable_x64", True) at the top of your program.'
        )
    return traced


def owned[T](tree: T) -> T:
    """With copies of its NumPy arrays. JAX reads them after a call returns, when the caller may edit them."""
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def constant[T](tree: T) -> T:
    """`lax.stop_gradient`, which leaves concrete arrays on the host."""
    return jax.tree.map(lambda x: lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x, tree)


def choose[T](condition: Array, if_true: T, if_false: T) -> T:
    """`jnp.where` over two matching trees."""
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), if_true, if_false)


def by_slices[T](
    function: Callable[[Tree], T], whole: Tree, size: int, axis: int = 0, wanted: Array | None = None
) -> T:
    """`function` of each slice of `size` entries along an axis, with its results joined along their first.

    If only the first entries are `wanted`, later slices are skipped, and their results are arbitrary.
    """
    length = jax.tree.leaves(whole)[0].shape[axis]
    if size >= length:
        return function(whole)
    traced_once = jax.jit(function)

    def cut(first: Array | int) -> Tree:
        return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, first, size, axis), whole)

    def fill(number: Array, results: T) -> T:
        first = number * size  # XLA slides the last slice back to fit
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        return jax.tree.map(write, results, traced_once(cut(first)))

    shapes = traced_once.eval_shape(cut(0))
    empty = jax.tree.map(lambda leaf: lax.empty((length, *leaf.shape[1:]), leaf.dtype), shapes)
    entries = length if wanted is None else wanted
    slices = (entries + size - 1) // size
    return lax.fori_loop(0, slices, fill, empty)


def in_batches[T](function: Callable[[Tree], T], stacked: Tree, rows: int) -> T:
    """`vmap`, over only as many at a time as keeps down the memory of their vectors of so many `rows`."""
    return by_slices(jax.vmap(function), stacked, max(_ENTRIES_AT_ONCE // rows, 1))


@jax.custom_batching.custom_vmap
def _any_in_batch(flag: Array) -> Array:
    return flag


@_any_in_batch.def_vmap
def _reduce_batch(_size: int, _batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any_in_batch(jnp.any(flags)), False


def only_if[T](needed: Array, compute: Callable[[], T], otherwise: T) -> T:
    """Python's `if` on the host. Traced, it is a `cond` that a batch skips unless one of it needs the work."""
    if not isinstance(needed, jax.core.Tracer):
        return compute() if needed else otherwise
    return lax.cond(_any_in_batch(needed), lambda: choose(needed, compute(), otherwise), lambda: otherwise)
