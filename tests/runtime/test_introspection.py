"""Users' functions that leave an import or an annotation for later."""

import runpy
import sys

import numpy as np
import pytest

import ebjax
from tests.cases import small

SCRIPT = """
import jax, jax.numpy as jnp, ebjax
lazy from absent_package import Array
lazy from own_constants import CUT

def is_above(y):
    return y > CUT

def above(weights, arm, y: Array):
    return jnp.average(is_above(y), weights=weights)

def draw(key: Array, n: int) -> Undefined:
    x, u = jax.random.normal(key, (2, n))
    return ebjax.Sample(x[:, None], u > 0.5, x + CUT * (u > 0.5))

def truth(n: Undefined):
    return 5.0
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    (tmp_path / "own_constants.py").write_text("import jax.numpy as jnp\nCUT = jnp.sqrt(25.0)\n")
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.syspath_prepend(tmp_path)
    yield runpy.run_path(tmp_path / "script.py")
    del sys.modules["own_constants"]


def test_a_statistic_reads_a_constant_from_a_lazy_import(script):
    data = small()
    fit = ebjax.balance(data, "d ~ a + b")
    found = fit.effect(ebjax.Statistic(script["above"], "y", by_arm=True))
    assert found.estimate == pytest.approx(fit.effect(data.y > 5).estimate)


def test_a_study_needs_no_annotation_to_be_defined(script):
    estimators = {"EB": ebjax.estimators.entropy()}
    study = ebjax.simulate(script["draw"], estimators, script["truth"], {"n": [200]}, replicates=4)
    np.testing.assert_allclose(study.estimates.estimate, 5, rtol=1e-5)
