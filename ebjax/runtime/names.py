"""Names for programs, which mean the same in every process that runs this source."""

import dataclasses
import enum
from types import FunctionType

import jax
import numpy as np
from jax.tree_util import PyTreeDef

_PLAIN = (type(None), bool, int, float, str, bytes)
_FOREIGN = "<foreign>"


def is_ours(thing: object) -> bool:
    """Whether ebjax defines this function or class. `functools.wraps` can lend a `__module__`, but not globals."""
    if isinstance(thing, FunctionType):
        return str(thing.__globals__.get("__name__")).startswith("ebjax.")
    return isinstance(thing, type) and thing.__module__.startswith("ebjax.")


def name_of(static: object) -> str:
    """Spelt out part by part, since a `repr` may hide what matters."""
    kind = type(static)
    if kind in _PLAIN or isinstance(static, np.dtype) or (isinstance(static, enum.Enum) and is_ours(kind)):
        return repr(static)
    if isinstance(static, FunctionType | type) and _is_named_by_its_place(static):
        return f"{static.__module__}.{static.__qualname__}"
    if isinstance(static, tuple | list) and (kind in (tuple, list) or is_ours(kind)):
        return f"{name_of(kind)}({', '.join(map(name_of, static))})"
    if dataclasses.is_dataclass(static) and is_ours(kind):
        compared = [getattr(static, field.name) for field in dataclasses.fields(static) if field.compare]
        return f"{name_of(kind)}({', '.join(map(name_of, compared))})"
    if isinstance(static, PyTreeDef):
        return "*" if jax.tree_util.treedef_is_leaf(static) and static.num_leaves else _name_of_node(static)
    return _FOREIGN + repr(static)


def is_complete(name: str) -> bool:
    """Whether the name says all about its program. One with a user's function or object in it never does."""
    return _FOREIGN not in name


def _is_named_by_its_place(thing: FunctionType | type) -> bool:
    if isinstance(thing, type):
        return is_ours(thing) or thing in (tuple, list, dict, type(None))
    return is_ours(thing) and "<" not in thing.__qualname__  # an inner function has its closure too


def _name_of_node(structure: PyTreeDef) -> str:
    return f"{name_of(structure.node_data())}{name_of(structure.children())}"
