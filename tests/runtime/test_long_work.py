import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import cloudpickle
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ebjax
from ebjax.runtime import machine, programs
from tests.cases import SMALL, small
from tests.simulation import model


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_old_programs_are_released_and_the_callers_are_kept(monkeypatch):
    def maps_after(widths):
        for k in widths:
            assert ebjax.solve(np.eye(k), np.full(k, 1 / k)).converged
        return len(Path("/proc/self/maps").read_text().splitlines())

    traces = []
    theirs = jax.jit(lambda x: traces.append(1) or x + 1)
    theirs(1.0)
    monkeypatch.setattr(programs, "_kept", programs._Kept())
    monkeypatch.setattr(programs, "_MOST_KEPT", 6)
    before = maps_after([4, 6])
    assert maps_after([8, 12, 16, 20]) < before + 30 and len(programs._kept._entries) == 6
    assert theirs(2.0) == 3 and traces == [1]


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "memory.max": "1073741824"},
        {
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1073741824",
        },
    ],
)
def test_a_containers_limits_are_respected(files, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CONTROL_GROUP", tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000")
    assert machine.cores.__wrapped__() >= 1 and machine.memory()[0] > 2**30
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.cores.__wrapped__() == 1 and machine.memory()[0] == 2**30
    with pytest.raises(ebjax.DataError, match="GiB of memory"):
        ebjax.balance(small(), SMALL).replicate_weights(500_000)


@pytest.mark.filterwarnings("ignore:.*fork:")
def test_a_forked_worker_is_told_to_use_spawn():
    ebjax.balance(small(), SMALL)
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(ebjax.Error, match='"spawn"'):
        pool.apply_async(ebjax.balance, (small(), SMALL)).get(30)


def test_a_draw_that_is_pickled_by_value_compiles_once(compilations):
    def draw(key, n, shift):
        return model.draw(key, n, shift)

    for shift in 0.1, 0.2, 0.3:
        model.run(
            4, [shift], cloudpickle.loads(cloudpickle.dumps(draw)), {"raw": ebjax.estimators.regression()}
        )
    assert compilations.count("_draw") == 1


def test_clusters_within_many_subgroups_are_numbered_in_each():
    rng, rows = np.random.default_rng(0), np.arange(6000)
    data = pd.DataFrame(
        {
            "d": rows % 2,
            "g": rows // 30,
            "k": rows // 5,
            "a": np.resize([0.0, 1, 2], 6000),
            "y": rng.normal(size=6000),
        }
    )
    effect = ebjax.balance(data, "d ~ a", by="g").effect("y", cluster="k")
    alone = ebjax.balance(data[data.g == 150], "d ~ a").effect("y", cluster="k")
    assert_allclose(effect.subgroups.loc[150, "estimate":"ci_high"], [alone.estimate, alone.se, *alone.ci])


DEVICES = """
import jax, numpy as np, ebjax
from ebjax.runtime import batch
from tests.cases import SMALL, small
from tests.simulation.model import run

used, map_ = set(), batch.Batch.map
def watched(*given):
    found = map_(*given)
    used.update(device.id for device in jax.tree.leaves(found)[0].devices())
    return found
batch.Batch.map = watched
fit = ebjax.balance(small(), SMALL)
def numbers():
    used.clear()
    study = run(300, [0.5], estimators={"raw": ebjax.estimators.regression()})
    return np.append(fit.bootstrap("y", 300).estimates, study.estimates.estimate), sorted(used)
every, all_used = numbers()
with jax.default_device(jax.devices()[1]):
    one, one_used = numbers()
print(all_used, one_used, np.array_equal(every, one))
"""


@pytest.mark.slow
def test_every_device_is_used_unless_one_is_chosen_and_all_agree():
    environment = os.environ | {
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
        "JAX_PLATFORMS": "cpu",
    }
    printed = subprocess.check_output(
        [sys.executable, "-c", DEVICES], env=environment, cwd=Path(__file__).parents[2], text=True
    )
    assert printed.strip() == "[0, 1] [1] True"
