"""A fit's estimator as a pure JAX function, for the user's own derivatives."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ebjax.errors import DataError
from ebjax.results.question import Question
from ebjax.runtime.machine import Vector
from ebjax.runtime.programs import is_traced, owned
from ebjax.solver.terms import check_size
from ebjax.statistics.adjustment import Adjustment
from ebjax.statistics.statistic import Measure
from ebjax.weights.layout import Layout
from ebjax.weights.weigher import Data, Weigher, unless_failed


class Inputs(NamedTuple):
    """The rows are those that the fit used, in the data's order. The terms are those of `balance_table`."""

    terms: Array | Vector  # (n, k)
    outcome: Array | Vector  # (n,), or (n, m) for a list of outcomes or a statistic's columns
    target_shift: Array | Vector  # (k,), added to the targets
    base_weights: Array | Vector  # (n,)
    row_weights: Array | Vector  # (n,), 2 to count a row twice


class _Adjusters(NamedTuple):
    """The terms of `adjust=`. Those that are the fit's terms too move with them, and with their targets."""

    values: Vector  # (j, n), as in the fit
    origin: Vector  # (j,)
    shared: Vector  # positions among these
    sources: Vector  # of the same, among the fit's terms

    @classmethod
    def of(cls, question: Question) -> _Adjusters | None:
        if (adjusters := question.adjusters) is None:
            return None
        check_size(len(question.weighting.prepared.rows), len(adjusters.terms))
        values = np.array([adjusters.column(j) for j in range(len(adjusters.terms))])
        return cls(values, adjusters.written.narrow(adjusters.written.origin), *question.shared_terms)

    def at(self, inputs: Inputs, weigher: Weigher, layout: Layout) -> Adjustment:
        moved = jnp.asarray(inputs.terms, float).T[self.sources]
        values = jnp.asarray(self.values).at[self.shared].set(moved)
        terms = layout.arrange(values - self.origin[:, None])
        shift = jnp.zeros(len(values)).at[self.shared].set(jnp.asarray(inputs.target_shift)[self.sources])
        return Adjustment(
            weigher, terms, jnp.ones(len(values), bool), shift=shift if weigher.has_targets else None
        )


def as_function(question: Question) -> tuple[Callable[[Inputs], Array], Inputs]:
    weighting, prepared, measure = question.weighting, question.weighting.prepared, question.measure
    if not weighting.weigher.smooth:
        raise DataError("Matching is not differentiable. Use balance or propensity.")
    question.require_captured("An estimator")
    layout, written, size, k = prepared.layout, prepared.written, len(prepared.rows), len(prepared.terms)
    check_size(size, k)
    outcome = layout.scatter(np.reshape(measure.columns, (-1, len(layout.rows))), size).T
    inputs = Inputs(
        np.array([prepared.values(j) for j in range(k)]).T,
        outcome[:, 0] if outcome.shape[1] == 1 and not question.reading.several else outcome,
        np.zeros(k),
        np.ones(size) if prepared.base is None else prepared.base.copy(),
        np.ones(size),
    )
    by_term = {name: getattr(weighting.data, name) for name in ("origin", "considered", "tolerance")}
    data = weighting.data._replace(terms=None, **jax.tree.map(written.narrow, by_term))  # type: ignore[arg-type]
    adjusters = _Adjusters.of(question)
    measure = replace(measure.with_columns(()), adjustment=None)

    def effect(inputs: Inputs) -> Array:
        is_traced(inputs)
        with jax.enable_x64(True):
            values = _effects(weighting.weigher, owned(inputs), data, layout, measure, adjusters)
            return values[0] if question.index is None else values

    return effect, inputs


@partial(jax.jit, static_argnums=0)
def _effects(
    weigher: Weigher,
    inputs: Inputs,
    data: Data,
    layout: Layout,
    measure: Measure,
    adjusters: _Adjusters | None,
) -> Array:
    base, row_weights = (
        layout.take(jnp.asarray(vector)) for vector in (inputs.base_weights, inputs.row_weights)
    )
    terms = layout.arrange((inputs.terms - data.origin).T)
    data = data._replace(
        terms=terms, base=base, row_weights=row_weights, shift=jnp.asarray(inputs.target_shift)
    )
    measure = replace(
        measure, columns=tuple(layout.take(jnp.reshape(inputs.outcome, (len(inputs.outcome), -1)).T))
    )
    if adjusters is not None:
        measure = replace(measure, adjustment=adjusters.at(inputs, weigher, layout))
    fitted = weigher.fit(data)
    values = unless_failed(fitted, measure(weigher.weigh(data, fitted)))
    return values if measure.scale == "difference" else jnp.exp(values)
