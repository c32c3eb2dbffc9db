import os

import jax
import matplotlib
import numpy as np
import pytest

import ebjax
from ebjax.runtime import batch, programs

matplotlib.use("agg")


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory, worker_id):
    """Workers and subprocesses reuse each other's programs, and leave the user's own cache alone."""
    root = tmp_path_factory.getbasetemp()
    os.environ.setdefault("EBJAX_CACHE", str((root if worker_id == "master" else root.parent) / "compiled"))


@pytest.fixture(scope="session", autouse=True)
def quick_compilation():
    """Tests spend their time compiling, not running. Yields the settings that users get."""
    with pytest.MonkeyPatch.context() as patch:
        usual = programs._ALWAYS
        patch.setattr(programs, "_ALWAYS", usual | programs._QUICKLY)
        yield usual


@pytest.fixture
def optimised(quick_compilation, monkeypatch):
    """Compile as for users: for long runs, and to compare bit for bit with another process."""
    monkeypatch.setattr(programs, "_ALWAYS", quick_compilation)
    monkeypatch.setattr(programs, "_kept", programs._Kept())


@pytest.fixture
def nhefs():
    data = ebjax.datasets.nhefs()
    return data.assign(s=1 + np.arange(len(data)) % 3)


@pytest.fixture
def fit(nhefs):
    return ebjax.balance(nhefs, ebjax.datasets.NHEFS_FORMULA)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations(monkeypatch):
    """A list that gains a program's name whenever it is compiled or loaded, which starts with none in memory."""
    seen, obtain = [], programs._obtain

    def recording(function, structure, leaves, form):
        inner = [leaf.label for leaf in leaves if isinstance(leaf, batch._Chunked)]
        seen.append(inner[0] if inner else function.__name__)
        return obtain(function, structure, leaves, form)

    monkeypatch.setattr(programs, "_obtain", recording)
    monkeypatch.setattr(programs, "_kept", programs._Kept())
    return seen
