"""A user's function is captured when it is handed over, and every later result comes from that capture."""

import copy
import functools
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebjax
from ebjax.runtime import capture, programs
from ebjax.runtime.capture import Capture
from ebjax.simulation import hainmueller
from tests.cases import small

SETTINGS = {"cut": 5.0}
X = np.linspace(1, 2, 500)


def above_cut(weights, arm, y):
    return jnp.average(y > SETTINGS["cut"], weights=weights)


def test_results_asked_for_after_a_loop_has_moved_on_are_their_own(monkeypatch):
    data = small().assign(high=lambda rows: rows.y > 5)
    fit = ebjax.balance(data, "d ~ a + b", by="c")
    statistic = ebjax.Statistic(above_cut, "y", by_arm=True)
    first = fit.sensitivity(statistic)
    function, inputs = fit.estimator(statistic)
    monkeypatch.setitem(SETTINGS, "cut", 7.0)
    assert fit.effect(statistic).estimate == pytest.approx(fit.effect(data.y > 7).estimate)

    expected = fit.sensitivity("high")
    assert_allclose(first.bounds(1.5), expected.bounds(1.5))
    assert_allclose(first.without, expected.without)
    assert_allclose(first.effect.means_se, expected.effect.means_se)
    assert_allclose(first.effect.subgroups[["estimate", "se"]], expected.effect.subgroups[["estimate", "se"]])
    assert function(inputs) == pytest.approx(expected.effect.estimate)


def reading(array):
    """Ways in which a function can reach an array that it closes over."""

    def branch(x):
        return x @ array

    def step(total, x):
        return total + x * jnp.asarray(array)[250], None

    return {
        "directly": lambda x: x @ array,
        "as a number": lambda x: jnp.sum(x) * array[250, ...],
        "in a jit": jax.jit(lambda x: x @ array),
        "as a number in a jit": jax.jit(lambda x: jnp.sum(x) * float(array[250])),
        "in a branch": lambda x: jax.lax.cond(x[0] > 0, branch, jnp.sum, x),
        "in a loop": lambda x: jax.lax.scan(step, 0.0, x)[0],
    }


@pytest.mark.parametrize("way", reading(X))
def test_an_array_edited_in_place_does_not_reach_an_earlier_capture(way):
    array = np.ones(500)
    function = reading(array)[way]
    first, twin = (Capture(function, [(X,)]) for _ in range(2))
    array *= 2
    second = Capture(function, [(X,)])
    assert first == twin != second
    assert_allclose([programs.call(one, X) for one in (second, first)], [2 * X.sum(), X.sum()])


@pytest.mark.parametrize("mode", ["forward", "backward"])
def test_a_derivative_rule_is_captured_too(mode, x64):
    slope = [2.0]
    if mode == "forward":
        function = jax.custom_jvp(lambda x: jnp.sum(x))
        function.defjvp(lambda primals, moves: (jnp.sum(primals[0]), slope[0] * jnp.sum(moves[0])))
    else:
        function = jax.custom_vjp(lambda x: jnp.sum(x))
        function.defvjp(lambda x: (jnp.sum(x), None), lambda _, pull: (jnp.full(500, slope[0] * pull),))
    first = Capture(function, [(X,)], with_derivatives=True)
    slope[0] = 3.0
    second = Capture(function, [(X,)], with_derivatives=True)
    assert first != second
    assert [jax.grad(one)(X)[0] for one in (first, second)] == [2, 3]


def test_an_unpickled_result_keeps_its_function_or_says_that_it_cannot(monkeypatch):
    fit = ebjax.balance(small(), "d ~ a + b", by="c")
    effect = fit.effect(ebjax.Statistic(above_cut, "y", by_arm=True))
    stored = pickle.dumps(effect)

    def in_another_process():
        monkeypatch.setattr(programs, "_kept", programs._Kept())
        monkeypatch.setattr(capture, "_in_this_process", weakref.WeakValueDictionary())
        return pickle.loads(stored)

    assert_allclose(in_another_process().means_se, effect.means_se)
    monkeypatch.setitem(SETTINGS, "cut", 7.0)
    changed = in_another_process()
    assert changed.estimate == effect.estimate
    with pytest.raises(ebjax.Error, match="computes something else in this process"):
        _ = changed.means_se


def test_a_copy_keeps_its_capture_though_an_equal_one_has_come_and_gone():
    array = np.ones(500)
    function = reading(array)["directly"]
    first = Capture(function, [(X[:, None].T,)])
    Capture(function, [(X[:, None].T,)])
    array *= 2
    assert_allclose(programs.call(copy.deepcopy(first), X[:, None].T), X.sum())


def test_a_statistic_that_calls_back_to_python_is_finished_at_once(monkeypatch):
    def through_numpy(weights, arm, y):
        def indicator(values):
            return 1.0 * (np.asarray(values) > SETTINGS["cut"]).astype(np.float32)

        shape = jax.ShapeDtypeStruct(y.shape, np.float32)
        high = jax.pure_callback(indicator, shape, y.astype(np.float32), vmap_method="expand_dims")
        return jnp.average(high, weights=weights)

    fit = ebjax.balance(small(), "d ~ a + b", by="c")
    statistic = ebjax.Statistic(through_numpy, "y", by_arm=True)
    effect = fit.effect(statistic)
    expected = fit.effect(small().y > 5)
    monkeypatch.setitem(SETTINGS, "cut", 7.0)
    assert_allclose(effect.subgroups.estimate, expected.subgroups.estimate)
    assert_allclose(effect.means_se, expected.means_se)
    with pytest.raises(ebjax.DataError, match="calls back to Python"):
        fit.sensitivity(statistic)


def test_a_wrapper_of_our_draw_is_the_users_code():
    effect = [0.0]

    @functools.wraps(hainmueller.draw)
    def wrapped(key, design, n, ratio):
        sample = hainmueller.draw(key, design, n, ratio)
        return sample._replace(y=sample.y["Y1"] + effect[0] * sample.treated)

    def mean_estimate():
        grid = {"design": 1, "n": 40, "ratio": 1}
        return ebjax.simulate(wrapped, {"raw": ebjax.estimators.regression()}, 0.0, grid, 2).summary().bias[0]

    before = mean_estimate()
    effect[0] = 1.0
    assert mean_estimate() - before == pytest.approx(1)
