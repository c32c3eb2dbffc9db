import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebjax
from bench import baseline, reliability
from ebjax import Status
from ebjax.runtime.machine import aligned_empty
from ebjax.solver.dual import Problem, curvature, dual
from ebjax.solver.linalg import Gram
from ebjax.solver.terms import Terms


def problem(seed=0, n=200, k=3):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((n, k)), rng.uniform(-0.3, 0.3, k), rng.uniform(0.5, 2, n)


@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
def test_weights_equal_an_independent_newton_solver(solver):
    rows, targets, base = problem()
    found = ebjax.solve(rows, targets, base, solver=solver)
    assert found.converged and type(found.weights) is np.ndarray
    assert_allclose(found.weights, baseline.newton(rows, targets, base, 1e-12), rtol=1e-7)
    tilted = base * np.exp(-rows @ found.multipliers)
    assert_allclose(found.weights, tilted / tilted.sum(), rtol=1e-10)


@pytest.mark.parametrize("trouble", ["none", "rare level", "outlier", "absent level", "infeasible"])
def test_a_subsample_start_never_changes_the_answer(trouble):
    rows, targets, base = problem(n=20_000, k=4)
    stay = np.ones(len(rows), bool)
    if trouble == "rare level":
        rows[:, 3], targets[3] = np.isin(np.arange(len(rows)), [13, 14]), 0.01
    elif trouble == "outlier":
        rows[13, 0], targets[0], stay[13] = -1e12, 0.3, False
    elif trouble == "absent level":
        rows[:, 3], targets[3], stay = rows[:, 3] > 1, 0, rows[:, 3] <= 1
    elif trouble == "infeasible":
        rows[:, 3], targets[3] = np.abs(rows[:, 0]), abs(targets[0]) - 0.01
    found = ebjax.solve(rows, targets, base)
    if trouble == "infeasible":
        assert found.status is Status.INFEASIBLE
    else:
        assert_allclose(
            found.weights[stay], baseline.newton(rows[stay], targets, base[stay], 1e-12), rtol=1e-6
        )
        assert not found.weights[~stay].any()


def test_wide_problems_with_redundant_terms():
    rows, targets, _ = problem(n=900, k=140)
    doubled = np.column_stack([rows[:, :70], rows[:, :10] - rows[:, 60:70], rows[:, 70:]])
    wanted = np.concatenate([targets[:70], targets[:10] - targets[60:70], targets[70:]]) / 3
    assert_allclose(ebjax.solve(doubled, wanted).weights, baseline.newton(rows, targets / 3), rtol=1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_units_offsets_and_order_change_nothing(seed):
    rows, targets, base = problem(seed)
    rng = np.random.default_rng(seed)
    units, order = 10 ** rng.uniform(-12, 12, 3), rng.permutation(len(rows))
    moved = ebjax.solve((rows[order] + 2019) * units, (targets + 2019) * units, base[order] * 1e-200)
    assert_allclose(moved.weights, ebjax.solve(rows, targets, base).weights[order], rtol=1e-7)


def test_raw_cubes_of_years_are_real_constraints():
    rng = np.random.default_rng(0)
    years, mix = rng.integers(2000, 2020, 200)[:, None], rng.dirichlet(np.ones(200))
    raw, centred = (years - 0.0) ** [1, 2, 3], (years - 2010.0) ** [1, 2, 3]
    assert_allclose(
        ebjax.solve(raw, mix @ raw).weights, ebjax.solve(centred, mix @ centred).weights, rtol=1e-6
    )


@pytest.mark.parametrize("seed", range(20))
def test_round_off_is_not_a_constraint(seed):
    rng = np.random.default_rng(seed)
    x = rng.lognormal(3, 0.5, (300, 2))
    x = np.column_stack([x, x.sum(axis=1).astype(np.float32), rng.choice([0.3, 0.1 + 0.2], 300)])
    rows, targets = x[:200], x[200:].mean(axis=0)
    assert_allclose(
        ebjax.solve(rows, targets).weights, ebjax.solve(rows[:, :2], targets[:2]).weights, rtol=1e-7
    )


@pytest.mark.parametrize("code", [-1e12, 1e12])
def test_one_outlier_does_not_loosen_balance(code):
    rows, targets, _ = problem()
    rows[0, 0] = code
    rows[:, 2], targets[2] = rows[:, 0] ** 2, 0.7
    found = ebjax.solve(rows, targets)
    assert_allclose(found.weights @ rows, targets, atol=1e-8)


def test_statuses_tell_failures_apart():
    rows, targets, base = problem()
    spoiled = np.where(np.arange(200)[:, None] == 5, np.nan, rows)
    for status, arguments in [
        (Status.INFEASIBLE, (rows, targets + 10)),
        (Status.INFEASIBLE, (rows[:, [0, 0]], [0.1, 0.2])),
        (Status.INVALID_INPUT, (spoiled, targets)),
        (Status.INVALID_INPUT, (rows, targets + np.inf)),
        (Status.INVALID_INPUT, (rows, targets, -base)),
        (Status.INVALID_INPUT, (rows, targets, 0 * base)),
    ]:
        found = ebjax.solve(*arguments)
        assert found.status is status and not found.converged and np.isnan(found.weights).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(3), [1]), "rows must have shape"),
        ((np.ones((3, 2)), [1]), "targets must have shape"),
        ((np.ones((3, 1)), [1], [1, 2]), "base_weights must have shape"),
        (([["a"]], [1]), "arrays of numbers"),
        ((np.ones((1, 5001)), np.ones(5001)), "limit is 5,000"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ebjax.DataError, match=message):
        ebjax.solve(*arguments)


@pytest.mark.parametrize("place", reliability.PLACES)
def test_verdicts_agree_with_a_linear_program(place):
    for seed in range(150):
        assert reliability.check_exact(seed, place, sizes=[5, 30, 200], widths=[2, 4]) == "agrees", seed
        assert reliability.check_constrained(seed, place, sizes=[30], widths=[7]) == "agrees", seed
    for seed in range(40):
        assert reliability.check_exact(seed, place, "lbfgs", sizes=[200], widths=[2, 4]) == "agrees", seed


@pytest.mark.parametrize(
    ("seed", "place"),
    [(3232, "boundary"), (5161, "boundary"), (12215, "outside"), (81990, "inside"), (91293, "inside")],
)
def test_problems_at_the_edge_of_round_off(seed, place):
    assert reliability.check_exact(seed, place) == "agrees"


@pytest.mark.parametrize("cap", [None, 1.5])
def test_fast_rules_equal_autodiff(x64, cap):
    rows, targets, base = problem(n=9001, k=8)
    case = Problem(
        Terms(rows.T),
        targets,
        base,
        np.zeros(8),
        np.ones(8, bool),
        cap=None if cap is None else np.full(9001, cap / 9001),
    )
    at = np.linspace(-0.3, 0.3, 8)
    assert_allclose(jax.jit(jax.grad(dual))(at, case), jax.jit(jax.grad(dual.fun))(at, case), atol=1e-12)
    assert_allclose(
        jax.jit(curvature)(at, case)[1].matrix, jax.jit(jax.hessian(dual.fun))(at, case), atol=1e-12
    )


def test_whitening_inverts_the_kept_terms(x64):
    x = problem(k=4)[0]
    gram = np.cov(np.insert(x, 2, x[:, 0] - x[:, 1], axis=1).T)
    found = jax.jit(Gram.factorised)(Gram(gram))
    assert found.kept.tolist() == [True, True, False, True, True]
    assert_allclose(found.matrix @ gram @ found.matrix.T, np.diag(found.kept), atol=1e-12)


def test_float32_callers_are_told_what_to_add_and_keep_their_settings():
    rows, targets, _ = problem()
    expected = ebjax.solve(rows, targets).weights
    assert jax.jit(lambda: jnp.sum(jnp.ones(3) @ rows.T))().dtype == jnp.float32
    assert_allclose(ebjax.solve(rows, targets).weights, expected, rtol=0)
    with pytest.raises(ebjax.Error, match="jax_enable_x64"):
        jax.grad(lambda t: ebjax.solve(rows, t).weights[0])(jnp.asarray(targets))


def test_maximum_entropy_gives_the_exponential_and_the_normal():
    grid = (np.arange(4000) + 0.5) / 100
    assert_allclose(ebjax.maxent(grid, [2]).weights * 100, np.exp(-grid / 2) / 2, atol=1e-5)
    normal = ebjax.maxent(grid + 1000, [1020, 1020**2 + 4])
    assert_allclose(normal.weights * 100, np.exp(-((grid - 20) ** 2) / 8) / np.sqrt(8 * np.pi), atol=1e-8)
    assert_allclose(normal.multipliers, [-1020 / 4, 1 / 8], rtol=1e-7)


def test_editing_the_rows_after_a_call_changes_nothing(x64):
    rows, targets, _ = problem(n=20_000, k=4)
    expected, shifted = (
        ebjax.solve(rows, targets).weights,
        jax.vmap(lambda rows, t: ebjax.solve(rows, t), (None, 0)),
    )
    for call in [
        lambda rows: ebjax.solve(rows, jnp.asarray(targets)),
        lambda rows: shifted(rows, targets[None]),
    ] * 8:
        shared = aligned_empty(*rows.shape)  # which JAX would read without a copy
        shared[:] = rows
        found = call(shared)
        shared += 1
        assert_allclose(found.weights.ravel(), expected, rtol=1e-6)
