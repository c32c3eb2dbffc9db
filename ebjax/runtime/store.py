"""Compiled programs on disk. They know shapes and never data, and losing one costs only time."""

import functools
import hashlib
import os
import pickle
import platform
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.stages import Compiled
from platformdirs import user_cache_path

from ebjax.files import atomically
from ebjax.runtime import source
from ebjax.runtime.machine import cores

MOST_BYTES = 2**28
_SUFFIX = ".program"


@functools.cache
def _processor() -> str:
    details = [platform.machine(), platform.python_version(), str(cores())]
    details.append(str(np.show_config("dicts").get("SIMD Extensions")))
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        details += re.findall(r"^(?:model name|flags|Features|CPU part).*", file.read(8192), re.MULTILINE)[:2]
    return " ".join(details)


def _folder() -> Path | None:
    """None if turned off, or if anyone else could write to it: loading a program runs code."""
    chosen = os.environ.get("EBJAX_CACHE", "")
    if chosen.lower() in ("off", "0", "false", "no"):
        return None
    with suppress(OSError, RuntimeError):
        folder = (Path(chosen).expanduser() if chosen else user_cache_path("ebjax")) / "programs"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        about = folder.stat()
        if not hasattr(os, "getuid") or (about.st_uid == os.getuid() and not about.st_mode & 0o022):
            return folder
    return None


def fetch(name: str, device: Any, build: Callable[[], Compiled]) -> Compiled:
    """The stored program of this name, or else a new one, which is then stored."""
    # A program that came from JAX's own disk cache loses its kernels when it is saved again.
    if jax.config.values["jax_compilation_cache_dir"] or (folder := _folder()) is None:
        return build()
    hardware = device.client.platform_version, device.device_kind, device.id, _processor()
    settings = os.environ.get("XLA_FLAGS"), sorted(jax.config.values.items())
    key = hashlib.sha256(repr((name, source.OUR_CODE, hardware, settings)).encode()).digest()
    path = folder / (key.hex() + _SUFFIX)
    with suppress(Exception):  # whatever is wrong with an entry, it is replaced
        stored = path.read_bytes()
        if hashlib.sha256(key + stored[32:]).digest() == stored[:32]:
            with suppress(OSError):
                path.touch()
            code, inputs, outputs = pickle.loads(stored[32:])
            return serialize_executable.deserialize_and_load(code, inputs, outputs, device.client, [device])
    executable = build()
    with suppress(OSError, ImportError, ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
        if source.is_as_imported():
            content = pickle.dumps(serialize_executable.serialize(executable))
            with atomically(path) as scratch:
                scratch.write_bytes(hashlib.sha256(key + content).digest() + content)
            _prune(folder)
    return executable


def _prune(folder: Path) -> None:
    """Drop the programs that have gone unused longest."""
    entries, room = [(path.stat(), path) for path in folder.glob(f"*{_SUFFIX}")], MOST_BYTES
    for about, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        if (room := room - about.st_size) < 0:
            path.unlink(missing_ok=True)
