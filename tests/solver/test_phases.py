"""Each fast phase does its own work, so that exact Newton cannot hide its being broken."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebjax
from bench import baseline
from ebjax.runtime.programs import Program
from ebjax.solver import search
from ebjax.solver.dual import Problem, Status
from ebjax.solver.optimisers import Newton
from ebjax.solver.terms import Terms
from tests.cases import FORMULA, OUTCOME


def problem(n, k, seed=0):
    x, treated, _ = baseline.synthetic(2 * n, k, seed)
    targets = x[treated].mean(axis=0)
    return Problem(
        Terms((x[~treated][:n] - targets).T.copy()), np.zeros(k), np.ones(n), targets, np.ones(k, bool)
    )


@pytest.fixture
def no_fallback(monkeypatch):
    monkeypatch.setattr(search, "_settle", lambda *_: pytest.fail("exact Newton stepped in"))


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("seed", range(10))
def test_lbfgs_reaches_balance_itself_from_cold_and_warm_starts(seed):
    cold = problem(256, 8, seed)
    root = search.with_hessian(cold, search.find_root(cold, solver="lbfgs"))
    moved = cold._replace(base=np.random.default_rng(seed).exponential(size=256))
    warm = search.find_root(moved, root, "lbfgs")
    assert root.status == warm.status == Status.CONVERGED
    assert_allclose(warm.multipliers, search.find_root(moved).multipliers, rtol=1e-6, atol=1e-8)
    assert search.find_root(cold, root, "lbfgs").steps == 1


def test_newton_steps_in_when_lbfgs_cannot_finish(compilations):
    beyond = problem(256, 8)._replace(targets=np.full(8, 50.0))
    assert search.find_root(beyond, solver="lbfgs").status == Status.INFEASIBLE
    assert compilations[-2:] == ["_begin", "_settle"]


@pytest.mark.usefixtures("no_fallback")
def test_the_pilot_starts_bfgs_near_enough_to_finish():
    large = problem(20_480, 4)
    guess, root = Program(search._pilot)(large, search._inspect_ends(large)[0]), search.find_root(large)
    assert np.abs(guess.multipliers - root.multipliers).max() < 0.5 * np.abs(root.multipliers).max()
    assert root.status == Status.CONVERGED and root.steps <= 10


def test_float32_steps_leave_few_for_float64(x64):
    case = problem(1280, 16)
    root = search.with_hessian(case, search.find_root(case))
    moved = case._replace(base=np.random.default_rng(0).exponential(size=1280))
    plain, rough = (
        search.find_root(moved, start, thorough=False)
        for start in (root, search.with_copies(root, case.terms))
    )
    assert rough.status == Status.CONVERGED and rough.steps <= 5 < 8 <= plain.steps


@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
def test_a_bootstrap_needs_no_second_refit(nhefs, solver, compilations):
    assert ebjax.balance(nhefs, FORMULA, solver=solver).bootstrap(OUTCOME, 200).failed == 0
    assert "refit" in compilations and "_measured" not in compilations


def test_the_boundary_phase_is_compiled_only_when_needed(compilations):
    rows = np.arange(30.0)[:, None] % 3
    assert ebjax.solve(rows, [0.5]).converged and "find_boundary" not in compilations
    found = ebjax.solve(rows, [0.0])
    assert "find_boundary" in compilations and found.steps == 1 and np.count_nonzero(found.weights) == 10


def test_a_traced_solve_traces_newton_once(x64, monkeypatch):
    runs, run = [], Newton.run
    monkeypatch.setattr(Newton, "run", lambda *arguments: runs.append(1) or run(*arguments))
    jax.make_jaxpr(jax.grad(lambda rows: ebjax.solve(rows, np.ones(4)).weights[0]))(np.ones((67, 4)))
    assert runs == [1]
