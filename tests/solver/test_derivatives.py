import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebjax

pytestmark = pytest.mark.usefixtures("x64")
RNG = np.random.default_rng(0)
X, Y, BASE = RNG.standard_normal((30, 3)), RNG.standard_normal(30), RNG.uniform(0.5, 2, 30)
MOVES = RNG.standard_normal((30, 3)), RNG.standard_normal(3), RNG.standard_normal(30)


def mean(rows, targets, base):
    return ebjax.solve(rows, targets, base).weights @ Y


@jax.jit
def along(sizes, point, moves):
    """The mean, after moving rows, targets and base weights by three amounts."""
    return mean(*(start + size * move for start, size, move in zip(point, sizes, moves, strict=True)))


DERIVATIVES = jax.jit(jax.jacfwd(along)), jax.jit(jax.grad(along)), jax.jit(jax.hessian(along))


def shaped(kind):
    """A problem, and directions that keep it of its kind."""
    rows, targets, (row_move, target_move, base_move) = X.copy(), np.array([0.1, -0.2, 0.1]), MOVES
    mixing = np.eye(3)
    if kind == "rank-deficient":
        mixing = np.array([[1, 0, 1], [0, 1, -2], [0, 0, 0]])
    elif kind.endswith("boundary"):
        rows[:, 2], targets[2] = np.arange(30) < 6, 0
        row_move, target_move = row_move * [1, 1, 0], target_move * [1, 1, 0]
        mixing[0, 2] = kind == "joint boundary"
    return (rows @ mixing, targets @ mixing, BASE), (row_move @ mixing, target_move @ mixing, base_move)


@pytest.mark.parametrize("kind", ["interior", "rank-deficient", "boundary", "joint boundary"])
def test_derivatives_equal_finite_differences(kind):
    case, steps = shaped(kind), 1e-4 * np.eye(3)
    forward, reverse, second = (derivative(jnp.zeros(3), *case) for derivative in DERIVATIVES)
    slopes = [(along(step, *case) - along(-step, *case)) / 2e-4 for step in steps]
    bends = [(DERIVATIVES[1](step, *case) - DERIVATIVES[1](-step, *case)) / 2e-4 for step in steps]
    assert np.abs(slopes).min() > 1e-3
    assert_allclose(forward, slopes, atol=2e-6)
    assert_allclose(reverse, slopes, atol=2e-6)
    assert_allclose(second, bends, atol=2e-5)


def test_a_failed_problem_spoils_neither_its_batch_nor_a_shared_gradient():
    targets = jnp.array([[0.1, 0, 0], [50, 0, 0], [jnp.nan, 0, 0], [0, 0.2, 0]])

    def total(rows, base):
        found = jax.vmap(ebjax.solve, (None, 0, None))(rows, targets, base)
        return jnp.nansum(found.weights @ Y), found

    gradients, found = jax.jit(jax.grad(total, (0, 1), has_aux=True))(X, BASE)
    assert found.status.tolist() == [0, ebjax.Status.INFEASIBLE, ebjax.Status.INVALID_INPUT, 0]
    assert_allclose(found.weights[3], ebjax.solve(X, np.asarray(targets[3]), BASE).weights, rtol=1e-8)
    alone = sum(DERIVATIVES[1](jnp.zeros(3), (X, np.asarray(targets[i]), BASE), MOVES) for i in (0, 3))
    assert_allclose([np.sum(gradients[0] * MOVES[0]), gradients[1] @ MOVES[2]], alone[::2], rtol=1e-7)


def test_a_zero_base_weight_has_its_one_sided_derivative():
    point, nudge = (X, np.zeros(3), BASE * (np.arange(30) > 0)), (*MOVES[:2], 1.0 * (np.arange(30) == 0))
    slope = (along(np.array([0, 0, 1e-5]), point, nudge) - along(np.zeros(3), point, nudge)) / 1e-5
    assert_allclose(DERIVATIVES[1](jnp.zeros(3), point, nudge)[2], slope, rtol=1e-3)
