"""What can be checked of a GPU without one."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import ebjax
from ebjax.runtime import batch, programs
from tests.cases import SMALL, small
from tests.simulation.model import run


class Gpu:
    platform = "gpu"

    def __init__(self, size):
        self.size = size

    def memory_stats(self):
        return {"bytes_limit": self.size}


@pytest.mark.parametrize("size", [2**33, 80 * 2**30])
@pytest.mark.parametrize(
    ("rows", "terms", "shared"), [(16_384, 52, True), (10**6, 20, True), (300, 6, False)]
)
def test_the_plan_fits_the_budget(size, rows, terms, shared):
    job, device = batch.Job(None, None, rows, terms, shared), Gpu(size)
    chunk, call = job.sizes(device, 10**6)
    assert chunk <= call
    assert 8 * rows * (1 if shared else terms) * call * 4 <= batch.budget(device) <= size / 4
    assert job.sizes(device, 20)[1] == min(32, call)


def test_a_chunk_shrinks_to_the_compiled_programs_own_needs(x64, monkeypatch):
    def work(matrix, scale):
        return jax.numpy.linalg.inv(matrix * scale + jax.numpy.eye(200)).sum()

    needs, measure, scales = [], batch.working_bytes, np.linspace(0.1, 1, 64)
    monkeypatch.setattr(batch, "working_bytes", lambda program: needs.append(measure(program)) or needs[-1])
    found = batch.Batch(np.arange(64), 64, 64, 2**22).map(work, np.ones((200, 200)), scales)
    assert needs[0] > 2**22 >= needs[-1]
    np.testing.assert_allclose(found, 200 / (1 + 200 * scales))


def test_running_out_of_memory_halves_the_work():
    def work(one, _):
        if len(one.indices) > 8:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return 1.0 * one.indices[: one.real]

    assert batch.run(batch.Job(work, None, 100, 2), 50, "").tolist() == list(range(50))


def test_the_main_programs_lower_for_cuda(monkeypatch):
    lowered, obtain = set(), programs._obtain
    monkeypatch.setattr(programs, "_kept", programs._Kept())

    def also_for_cuda(function, structure, leaves, form):
        places = [
            place
            for place, leaf in enumerate(leaves)
            if isinstance(leaf, np.ndarray | np.generic | jax.Array)
        ]

        def flat(*arrays):
            filled = dict(zip(places, arrays, strict=True))
            return function(
                *structure.unflatten([filled.get(place, leaf) for place, leaf in enumerate(leaves)])
            )

        with monkeypatch.context() as patch, jax.enable_x64(True):
            for module in ("solver.terms", "weights.layout"):
                patch.setattr(f"ebjax.{module}.default_device", lambda: SimpleNamespace(platform="gpu"))
            exported = jax.export.export(jax.jit(flat), platforms=["cuda"])(
                *(leaves[place] for place in places)
            )
        assert "lapack" not in exported.mlir_module()
        lowered.add(function.__name__)
        return obtain(function, structure, leaves, form)

    monkeypatch.setattr(programs, "_obtain", also_for_cuda)
    fit = ebjax.balance(small(), SMALL)
    fit.bootstrap("y", 4)
    fit.sensitivity("y").bounds(2)
    run(4, [0.5])
    assert {"_begin", "analyse", "_map_chunks", "bounds"} <= lowered
