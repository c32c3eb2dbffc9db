"""The bootstrap: one program refits the weights under drawn row weights, and another measures them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ebjax.inference.sampling import Sampling, TargetRows
from ebjax.runtime.batch import Batch
from ebjax.runtime.machine import Vector
from ebjax.runtime.programs import Leaf, Program, Tree
from ebjax.solver.dual import Status
from ebjax.statistics.statistic import Measure
from ebjax.weights.weigher import Data, Fitted, Weigher, Weights, unless_failed


class Resample(NamedTuple):
    weigher: Weigher
    data: Data
    start: Fitted | None
    sampling: Sampling
    kind: str
    seed: Leaf  # (), uint64

    def drawn(self, replicate: Array) -> Data:
        data = self.data._replace(row_weights=_draw(self.sampling, self.kind, self.seed, replicate))
        target = self.sampling.target
        return data if target is None else data._replace(shift=_shift(target, self.seed, replicate))


_draw, _shift = Program(Sampling.draw), Program(TargetRows.shift)


def refit(resample: Resample, replicate: Array) -> tuple[Weights, Array]:
    """One replicate's weights and status, by the quick phases alone."""
    data = resample.drawn(replicate)
    fitted = resample.weigher.fit(data, resample.start, thorough=False)
    weights = resample.weigher.weigh(data, fitted)
    # A population that the weigher did not reweight is drawn again by the few statistics that read it.
    return weights._replace(population=None) if weights.own is None else weights, fitted.status


@dataclass(frozen=True)
class _Measuring:
    function: Callable[[Tree, Weights], Array]
    __name__ = "measure"

    def __call__(self, shared: tuple[Resample, Tree], one: tuple[Weights, Array]) -> Array:
        (resample, arguments), (weights, replicate) = shared, one
        if weights.population is None:
            focal, mass = resample.weigher.focal, resample.drawn(replicate).mass
            weights = weights._replace(
                population=mass if focal is None else mass * (resample.sampling.arms.codes == focal)
            )
        return self.function(arguments, weights)


@dataclass(frozen=True)
class Replicates:
    """The work of a batch: `function(shared, weights)` of each replicate, or NaN where it has no weights."""

    function: Callable[[Tree, Weights], Array]

    def __call__(self, batch: Batch, arguments: tuple[Resample, Tree]) -> Vector:
        resample, shared = arguments
        weights, statuses = batch.map(refit, resample, batch.indices)
        results, statuses = batch.fetch(
            (
                batch.map(
                    _Measuring(self.function),
                    (resample._replace(start=None), shared),
                    (weights, batch.indices),
                ),
                statuses,
            )
        )
        results[statuses != Status.CONVERGED] = np.nan
        # A hard replicate would hold up its whole chunk, so it is refitted alone.
        for place in np.flatnonzero(statuses == Status.MAX_STEPS):
            data = resample.drawn(batch.indices[place])
            results[place] = _measured(
                self.function, shared, resample.weigher, data, resample.weigher.fit(data)
            )
        return results


@Program
def _measured(
    function: Callable[[Tree, Weights], Array], shared: Tree, weigher: Weigher, data: Data, fitted: Fitted
) -> Array:
    return unless_failed(fitted, function(shared, weigher.weigh(data, fitted)))


def figures_and_parts(measure: Measure, weights: Weights) -> Array:
    parts = measure.parts(weights)
    return jnp.append(measure.figures(parts), parts)


def shares_of(_: None, weights: Weights) -> Array:
    return weights.shares
