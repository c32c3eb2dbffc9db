"""The cores and memory that this process may use, and host arrays that JAX takes without a copy."""

import functools
import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike, NDArray
lazy import psutil

from ebjax.errors import DataError

Vector = NDArray  # on the host, of any dtype

CONTROL_GROUP = Path("/sys/fs/cgroup")  # a container's limits, which the usual calls do not see
_ALIGNMENT = 64


def _limit(*names: str) -> list[float]:
    """The numbers in these control files; none if one is absent, or says that there is no limit."""
    with suppress(OSError, ValueError):
        found = [float(word) for name in names for word in (CONTROL_GROUP / name).read_text().split()]
        return found if min(found) >= 0 else []
    return []


@functools.cache
def cores() -> int:
    count = os.process_cpu_count() or 1
    quota = _limit("cpu.max") or _limit("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(count, math.ceil(quota[0] / quota[1])) if quota else count


def memory() -> tuple[int, int]:
    """In bytes: all there is, and what is free."""
    host = psutil.virtual_memory()
    limit = int(min([host.total, *_limit("memory.max"), *_limit("memory/memory.limit_in_bytes")]))
    return limit, min(host.available, limit - psutil.Process().memory_info().rss)


def check_memory(floats: int, what: str, hint: str = "") -> None:
    needed = 8 * floats
    if needed > 2**28 and needed > (free := memory()[1]):
        raise DataError(
            f"{what} need about {needed / 2**30:,.1f} GiB of memory, and only {free / 2**30:.1f} GiB is free. "
            f"{hint or 'Ask for fewer.'}"
        )


def aligned_empty(*shape: int, dtype: DTypeLike = np.float64) -> Vector:
    """An uninitialised array that starts on a cache line, which XLA needs in order to share it."""
    size = np.dtype(dtype).itemsize * math.prod(shape)
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    first = -raw.ctypes.data % _ALIGNMENT
    return raw[first : first + size].view(dtype).reshape(shape)


def threaded[T, R](function: Callable[[T], R], items: Iterable[T], elements: int) -> list[R]:
    """Map NumPy work over the cores, if its array `elements` in all are worth starting threads for."""
    if elements < 2**20:
        return list(map(function, items))
    with ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(function, items))


def padded_rows(count: int) -> int:
    """A number of rows to compile for, from a ladder that gets finer as padding gets dearer."""
    rungs_per_doubling = 1 if count <= 512 else 4 if count <= 8192 else 16
    step = max((1 << (count - 1).bit_length()) // (2 * rungs_per_doubling), 32)
    return max(-(-count // step) * step, 32)


def padded_terms(count: int) -> int:
    step = 2 if count <= 8 else 4 if count <= 64 else 16
    return max(-(-count // step) * step, 4)
