"""What is compiled, and how large it is."""

import re

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import ebjax
from ebjax.runtime import programs
from tests.cases import FORMULA, OUTCOME, SMALL, small

SOLVING = {"_inspect_ends", "_begin", "with_hessian", "refit"}


def test_a_first_fit_compiles_only_the_phases_that_it_needs(nhefs, compilations):
    ebjax.balance(nhefs, FORMULA).effect(OUTCOME)
    assert compilations == ["_constraints", "_inspect_ends", "_begin", "with_hessian", "_weigh", "analyse"]


def test_another_scale_outcome_or_statistic_never_recompiles_the_solver(compilations):
    fit = ebjax.balance(small().assign(z=small().y ** 2, w=small().y > 5), SMALL)
    fit.bootstrap("y", 20), fit.sensitivity("y").summary()
    assert set(compilations) >= SOLVING and len(compilations) == len(set(compilations))
    compilations.clear()
    fit.bootstrap("z", 40), fit.sensitivity("z").summary()
    assert not compilations
    square = ebjax.Statistic(lambda weights, arm, y: jnp.average(y**2, weights=weights), "y", by_arm=True)
    fit.bootstrap(["y", "z"], 20), fit.bootstrap("w", 20, scale="ratio"), fit.bootstrap(square, 20)
    fit.sensitivity(square).summary()
    assert compilations and not SOLVING & set(compilations)


@pytest.mark.parametrize("budget", [{"_begin": 1400, "with_hessian": 200, "analyse": 800, "refit": 1500}])
def test_the_main_programs_stay_small(nhefs, budget, monkeypatch):
    sizes, compile_ = {}, programs._compile

    def measuring(lowered, quickly):
        text = lowered.as_text()
        name = re.match(r"module @jit_(\w+)", text)[1]
        sizes[name] = max(sizes.get(name, 0), text.count(" = stablehlo."))
        return compile_(lowered, quickly)

    monkeypatch.setenv("EBJAX_CACHE", "off")
    monkeypatch.setattr(programs, "_compile", measuring)
    monkeypatch.setattr(programs, "_kept", programs._Kept())
    ebjax.balance(nhefs, FORMULA).bootstrap(OUTCOME, 2)
    assert {name: sizes[name] for name in budget if sizes[name] > budget[name]} == {}


def test_a_large_model_holds_few_copies_of_its_rows(monkeypatch):
    """Of XLA's plan for the program, which is not run."""
    needs = []

    def refusing(floats, *_):
        needs.append(floats)
        raise MemoryError

    rng = np.random.default_rng(0)
    rows, terms = 2**14, 40
    data = pd.DataFrame(
        {"d": rng.random(rows) < 0.5, "x": rng.random(rows), "g": rng.integers(0, terms, rows)}
    )
    fit = ebjax.balance(data.assign(y=rng.random(rows) < 0.5), "d ~ x")
    monkeypatch.setenv("EBJAX_CACHE", "off")
    monkeypatch.setattr(programs, "_ENTRIES_AT_ONCE", 2 * rows)  # as for half a million rows
    monkeypatch.setattr(programs, "check_memory", refusing)
    with pytest.raises(MemoryError):
        fit.effect(ebjax.statistics.regression("y ~ C(g)", "binomial"))
    assert needs[0] < 4.5 * rows * terms
