"""Programs on disk."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ebjax
from ebjax.runtime import programs, source, store
from tests.cases import SMALL, small

SCRIPT = """
import sys, jax, ebjax
from ebjax.runtime import programs
compiled, before, compile_ = [], dict(jax.config.values), programs._compile
programs._compile = lambda *given: compiled.append(1) or compile_(*given)
fit = ebjax.balance(ebjax.datasets.nhefs().iloc[int(sys.argv[1]):], "qsmk ~ age + wt71")
print(fit.effect("wt82_71").se, fit.bootstrap("wt82_71", 50).se, fit.sensitivity("wt82_71").robustness_value)
print(len(compiled), "jaxopt" in sys.modules, before == dict(jax.config.values))
"""


@pytest.fixture
def solve(tmp_path, monkeypatch):
    """Solves as a new process would, and gives the number of programs that it compiled."""
    compiled, compile_ = [], programs._compile
    monkeypatch.setenv("EBJAX_CACHE", str(tmp_path))
    monkeypatch.setattr(programs, "_compile", lambda *given: compiled.append(1) or compile_(*given))

    def run():
        compiled.clear()
        monkeypatch.setattr(programs, "_kept", programs._Kept())
        np.testing.assert_allclose(ebjax.solve([[1.0], [3.0]], [2.5]).weights, [0.25, 0.75])
        return len(compiled)

    return run


@pytest.mark.slow
def test_processes_at_once_and_later_share_programs_and_leave_jax_alone(tmp_path):
    def start(skipped):
        environment = os.environ | {"EBJAX_CACHE": str(tmp_path)}
        return subprocess.Popen(
            [sys.executable, "-c", SCRIPT, skipped],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    first, twin = (process.communicate()[0].splitlines() for process in [start("0"), start("0")])
    again, similar = (process.communicate()[0].splitlines() for process in [start("0"), start("30")])
    assert first[0] == twin[0] == again[0] != similar[0]
    assert again[1:] == similar[1:] == ["0 False True"]


def test_a_broken_entry_is_repaired(solve, tmp_path):
    assert solve() == 3 and solve() == 0
    truncated, swapped, other = (tmp_path / "programs").iterdir()
    truncated.write_bytes(truncated.read_bytes()[:500])
    swapped.write_bytes(other.read_bytes())
    assert solve() == 2 and solve() == 0


@pytest.mark.parametrize(
    "change", [(source, "OUR_CODE", "another"), (store, "_processor", lambda: "another")]
)
def test_other_code_or_another_processor_compiles_afresh(solve, monkeypatch, change):
    solve()
    monkeypatch.setattr(*change)
    assert solve() == 3


def test_nothing_is_stored_once_an_upgrade_has_replaced_the_files(tmp_path):
    shutil.copytree(Path(ebjax.__file__).parent, tmp_path / "ebjax")
    script = """
import pathlib, ebjax
assert pathlib.Path(ebjax.__file__).parents[1] == pathlib.Path.cwd()
with open("ebjax/solver/dual.py", "a") as file:
    file.write("# the next release")
print(ebjax.solve([[1.0], [3.0]], [2.5]).weights)
"""
    environment = os.environ | {"EBJAX_CACHE": str(tmp_path / "cache")}
    shown = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert shown.strip() == "[0.25 0.75]"
    assert not list(tmp_path.rglob("*.program"))


@dataclass(frozen=True)
class Secretive:
    factor: float = field(repr=False)

    def __call__(self, x):
        return self.factor * x


def test_a_program_with_a_foreign_static_is_not_stored(solve, tmp_path):
    assert [programs.call(Secretive(factor), np.float64(1)) for factor in (2.0, 3.0)] == [2, 3]
    assert not list(tmp_path.rglob("*.program"))


def test_equal_statics_of_different_types_are_different_programs():
    scaled = programs.Program(lambda factor, x: factor * x)
    assert [scaled(factor, np.int64(1)).dtype.kind for factor in (1, 1.0)] == ["i", "f"]


def test_a_program_refuses_keywords():
    with pytest.raises(TypeError, match="by position, not as factor"):
        programs.Program(lambda x, factor=1: factor * x)(np.ones(1), factor=2)


def test_the_folder_is_private_and_bounded(solve, tmp_path, monkeypatch):
    solve()
    folder = tmp_path / "programs"
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    assert solve() == 3
    folder.chmod(0o700)
    monkeypatch.setattr(store, "MOST_BYTES", sum(path.stat().st_size for path in folder.iterdir()))
    ebjax.solve(np.eye(5), np.full(5, 0.2))
    assert 0 < sum(path.stat().st_size for path in folder.iterdir()) <= store.MOST_BYTES


@pytest.mark.parametrize("setting", ["off", "{}/file/below"])
def test_without_a_usable_folder_only_time_is_lost(solve, tmp_path, monkeypatch, setting):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EBJAX_CACHE", setting.format(tmp_path))
    assert solve() == solve() == 3 and [path.name for path in tmp_path.iterdir()] == ["file"]


def test_no_data_or_name_or_function_of_the_users_is_stored(solve, tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "_kept", programs._Kept())
    data = small().rename(columns={"y": "secret_name"})
    fit = ebjax.balance(data, SMALL)
    fit.effect(["secret_name"])
    before = set((tmp_path / "programs").iterdir())
    fit.effect(
        ebjax.Statistic(lambda weights, arm, y: jnp.average(y * 1.234567, weights=weights), "secret_name")
    )
    stored = b"".join(path.read_bytes() for path in before)
    assert before == set((tmp_path / "programs").iterdir())
    assert b"secret_name" not in stored and not any(value.tobytes() in stored for value in data.a.to_numpy())


def test_nothing_is_stored_while_jaxs_own_cache_is_on(solve, tmp_path, monkeypatch):
    values = jax.config.values | {"jax_compilation_cache_dir": "elsewhere"}
    monkeypatch.setattr(store, "jax", SimpleNamespace(config=SimpleNamespace(values=values)))
    solve()
    assert not list(tmp_path.rglob("*.program"))
