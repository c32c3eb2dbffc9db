"""Dorn and Guo's (2023) sharp bounds: those of the marginal sensitivity model, among weights that still balance."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ebjax.inference.bounds import Confounding, figure_of, weight_range
from ebjax.solver.terms import Terms
from ebjax.weights.layout import ByArm
from ebjax.weights.weigher import Weights, normalised

_MOST_STEPS = 200
_SHORT_OF_THE_WALL = 0.9995


def sharp_bounds(model: Confounding, weights: Weights) -> Array:
    """The lowest and highest contrast of means (strengths, 2)."""
    measure, signs = model.measure, model.measure.contrasts[0]

    def extreme(case: tuple[Array, Array]) -> Array:
        strength, side = case

        def gains(terms: ByArm, rows: tuple[Array, ...], _: None) -> Array:
            arms = zip(signs, terms.blocks, *map(terms.split, rows), strict=True)
            return jnp.stack(
                [sign * side * _largest_gain(block, sign * side * y, *rest) for sign, block, y, *rest in arms]
            )

        rows = measure.columns[0], weights.shares, *weight_range(model, weights, strength)
        parts = measure.parts(weights) + jnp.sum(model.terms.each(gains, rows), axis=0)[:, None]
        return figure_of(measure, parts)

    assert model.strengths is not None
    cases = jnp.repeat(model.strengths, 2), jnp.tile(jnp.array([-1.0, 1.0]), len(model.strengths))
    return lax.map(extreme, cases).reshape(-1, 2)


def _largest_gain(terms: Terms, y: Array, shares: Array, low: Array, high: Array) -> Array:
    spans = high - low
    quantiles = jnp.where(spans > 0, jnp.clip((high - shares) / spans, 1e-12, 1 - 1e-12), 0.5)
    loss = _least_check_loss(terms, y - y @ normalised(spans), normalised(spans), quantiles)
    return jnp.where(jnp.sum(spans) > 0, jnp.sum(spans) * loss, 0.0)


class _Point(NamedTuple):
    """One entry a row. All but the residuals stay positive."""

    share: Array
    room: Array  # 1 - share, kept apart for its precision near 0
    below: Array  # the residual is above - below
    above: Array
    residuals: Array

    def gap(self, weights: Array) -> Array:
        return weights @ (self.share * self.below + self.room * self.above)

    def advanced(self, move: _Point) -> _Point:
        """As far along `move` as stays inside, with separate steps for the shares and the residuals."""

        def step(pair: slice) -> Array:
            first, second = (-change / value for change, value in zip(move[pair], self[pair], strict=True))
            return 1 / jnp.maximum(1.0, jnp.max(jnp.maximum(first, second)) / _SHORT_OF_THE_WALL)

        sizes = [step(slice(0, 2))] * 2 + [step(slice(2, 4))] * 3
        return _Point(*(value + size * change for value, size, change in zip(self, sizes, move, strict=True)))


def _least_check_loss(terms: Terms, y: Array, weights: Array, quantile: Array) -> Array:
    """The loss of a weighted quantile regression, by Mehrotra's interior-point method.

    It is the dual of the linear program that the sharp bounds solve. Any residuals bound that from above,
    so stopping early could only widen them. `y` has mean zero, and the `weights` sum to 1.
    """
    basis = terms.basis(weights)

    def loss(residuals: Array) -> Array:
        return weights @ (residuals * (quantile - (residuals < 0)))

    def improve(state: tuple[_Point, Array, Array]) -> tuple[_Point, Array, Array]:
        at, best, steps = state
        ease = 1 / (at.below / at.share + at.above / at.room)
        mass = weights * ease
        mean, gram = terms.moments(mass)
        whitening = gram.factorised(basis.kept)

        def newton_move(aim_below: Array | float, aim_above: Array | float) -> _Point:
            pull = at.residuals + aim_below / at.share - aim_above / at.room
            moment = mass * pull + weights * (at.share - (1 - quantile))
            slopes = whitening.solve(terms.sums(moment) - mean * jnp.sum(moment))
            fitted = terms.scores(slopes) - slopes @ mean + jnp.sum(moment) / jnp.sum(mass)
            share = ease * (pull - fitted)
            below = (aim_below - at.below * share) / at.share - at.below
            return _Point(share, -share, below, (aim_above + at.above * share) / at.room - at.above, -fitted)

        predicted, gap = newton_move(0.0, 0.0), at.gap(weights)
        aim = (at.advanced(predicted).gap(weights) / gap) ** 3 * gap / 2
        at = at.advanced(
            newton_move(aim - predicted.share * predicted.below, aim - predicted.room * predicted.above)
        )
        return at, jnp.fmin(best, loss(at.residuals)), steps + 1

    slopes = basis.solve(terms.sums(weights * y))
    residuals = jnp.where(weights > 0, y - terms.scores(slopes) + slopes @ terms.sums(weights), 0.0)
    slack = weights @ jnp.abs(residuals)
    below, above = jnp.maximum(-residuals, 0) + slack, jnp.maximum(residuals, 0) + slack
    start = (
        _Point(1 - quantile, quantile, below, above, residuals),
        loss(residuals),
        jnp.array(0),
    )
    enough = 1e-10 * weights @ ((1 - quantile) * jnp.abs(y))
    return lax.while_loop(
        lambda state: (state[0].gap(weights) > enough) & (state[2] < _MOST_STEPS), improve, start
    )[1]
