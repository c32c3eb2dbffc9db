"""The work of a study's batch: draw the samples, then map each of our estimators over them.

Drawing, fitting and analysing are separate programs. Those of our estimators hold none of the user's code,
so cells, estimators and later runs share them.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ebjax.inference import streams
from ebjax.inference.bootstrap import Resample
from ebjax.inference.influence import Asking, analyse
from ebjax.inference.intervals import Evidence
from ebjax.inference.sampling import Sampling
from ebjax.runtime.batch import Batch
from ebjax.runtime.machine import Vector
from ebjax.runtime.programs import Leaf, Program, Tree
from ebjax.simulation.estimators import Picked, Recipe
from ebjax.simulation.sample import Arranged
from ebjax.simulation.study import FIELDS
from ebjax.simulation.trial import Drawn, Values
from ebjax.solver.dual import Status
from ebjax.statistics.statistic import Measure
from ebjax.weights.weigher import Fitted, unless_failed


class Asked(NamedTuple):
    """One of our estimators in one cell."""

    recipe: Recipe
    measure: Measure  # without its columns
    adjust: Picked | None
    guard: Picked | None
    sampling: Sampling  # of rows
    variance: str
    replicates: int  # of its bootstrap; 0 for none
    by_part: bool = False

    def on(self, sample: Arranged, columns: tuple[Array, ...], fitted: Fitted) -> tuple[Measure, Sampling]:
        sampling = self.sampling
        if sample.cluster is not None:
            sampling = Sampling(sample.cluster, sampling.count, sampling.arms, len(sample.cluster))
        return self.recipe.measure(self.measure, self.adjust, sample, columns, fitted), sampling


class Work(NamedTuple):
    """One cell."""

    trial: Callable[[Values, Array], Drawn]
    values: Values
    estimators: list[
        tuple[Asked, int, str] | int
    ]  # ours, with its statistic's place and its columns; or which of the user's
    level: float


def _draw(shared: tuple[Callable[[Values, Array], Drawn], Values], index: Array) -> Drawn:
    trial, values = shared
    return trial(values, index)


def _fit(recipe: Recipe, one: tuple[Arranged, Fitted | None]) -> Fitted:
    return recipe.weigher.fit(recipe.data(one[0]), one[1], thorough=False)


def _assess(asked: Asked, one: tuple[Arranged, tuple[Array, ...], Fitted]) -> Array:
    """By outcome, the fields of `Evidence`; or just the first two, for a normal interval."""
    (sample, columns, fitted), recipe, weigher = one, asked.recipe, asked.recipe.weigher
    data = recipe.data(sample)
    guard = recipe.adjustment(asked.guard, sample, True) if weigher.leaves_imbalance(data) else None
    analysis = analyse(
        weigher, data, fitted, Asking(*asked.on(sample, columns, fitted), guard, asked.by_part), None
    )
    evidence = analysis.evidence
    if asked.variance == "asymptotic":
        evidence = jnp.stack([evidence[:, 0], jnp.sqrt(jnp.diag(analysis.asymptotic.figures))], axis=-1)
    if sample.cluster is not None:
        usable = weigher.smooth & jnp.all((sample.cluster >= 0) & (sample.cluster < asked.sampling.count))
        evidence = evidence.at[:, 1].multiply(jnp.where(usable, 1.0, jnp.nan))
    return unless_failed(fitted, evidence)


def _bootstrap(
    shared: tuple[Asked, Leaf], one: tuple[tuple[Arranged, tuple[Array, ...], Fitted], Leaf]
) -> Array:
    (asked, key), ((sample, columns, fitted), index) = shared, one
    (measure, sampling), weigher = asked.on(sample, columns, fitted), asked.recipe.weigher
    seed = streams.bits(lax.bitcast_convert_type(key, jnp.uint64), index)
    resample = Resample(weigher, asked.recipe.data(sample), fitted, sampling, "bayesian", seed)

    def replicate(number: Array) -> Array:
        data = resample.drawn(jnp.minimum(number, asked.replicates - 1))
        refitted = weigher.fit(data, fitted)
        return unless_failed(refitted, measure(weigher.weigh(data, refitted)))

    return lax.map(replicate, jnp.arange(asked.replicates + -asked.replicates % 32), batch_size=32)[
        : asked.replicates
    ]


_data = Program(Recipe.data)
_assess_one = Program(_assess)
_bootstrap_one = Program(_bootstrap)


def run_cell(batch: Batch, cell: Work) -> Vector:
    """Results (replicates, outcomes of each estimator in turn, `FIELDS`)."""
    drawn: Drawn = batch.map(_draw, (cell.trial, cell.values), batch.indices)
    fits: dict[Hashable, Fitted] = {}

    def fit(recipe: Recipe, columns: str) -> Fitted:
        """Estimators with the same weights, or the same propensity score, share a fit."""
        if (
            key := (recipe.weigher, columns, *map(id, (recipe.features, recipe.tolerance, recipe.max_weight)))
        ) not in fits:
            base = recipe.weigher.groundwork
            start = None if base is None else fit(recipe._replace(weigher=base, features=None), columns)
            fits[key] = batch.map(_fit, recipe, (drawn.sample, start))
        return fits[key]

    results = []
    for entry in cell.estimators:
        if isinstance(entry, int):
            value, se, low, high = np.moveaxis(batch.fetch(drawn.answers[entry]), -1, 0)
            evidence, limits = Evidence.normal(value, se), np.array([low, high])
        else:
            asked, place, terms = entry
            binary = asked.measure.shares is None and batch.fetch(drawn.binary).any()
            asked = asked._replace(
                by_part=asked.variance != "asymptotic" and bool(asked.measure.shares or binary)
            )
            inputs = drawn.sample, drawn.columns[place], fit(asked.recipe, terms)
            evidence, limits = _ours(batch, cell, asked, inputs)
        own = np.isfinite(limits).any(axis=0)
        results.append(
            np.stack([*evidence, *np.where(own, limits, evidence.limits(cell.level)), own], axis=-1)
        )
    joined = np.concatenate(results, axis=1)
    truth = np.full(joined.shape[:2], np.nan) if drawn.truth is None else batch.fetch(drawn.truth)
    assert joined.shape[-1] + 1 == len(FIELDS)
    return np.dstack([joined, truth])


def _ours(batch: Batch, cell: Work, asked: Asked, inputs: Tree) -> tuple[Evidence, Vector]:
    shared = asked, cell.values[0]
    found = batch.fetch(batch.map(_assess, asked, inputs))
    resampled = None
    if asked.replicates:
        resampled = batch.fetch(batch._replace(chunk=1).map(_bootstrap, shared, (inputs, batch.indices)))
    # A hard replicate would hold up its whole chunk, so it is refitted alone.
    for place in np.flatnonzero(batch.fetch(inputs[2].status) == Status.MAX_STEPS):
        sample, columns = jax.tree.map(lambda leaf, i=place: np.asarray(leaf)[i], inputs[:2])
        one = sample, columns, asked.recipe.weigher.fit(_data(asked.recipe, sample))
        found[place] = _assess_one(asked, one)
        if resampled is not None:
            resampled[place] = _bootstrap_one(shared, (one, batch.indices[place]))
    evidence = (Evidence.normal if asked.variance == "asymptotic" else Evidence)(*np.moveaxis(found, -1, 0))
    if resampled is None:
        return evidence, np.full((2, *evidence.se.shape), np.nan)
    return evidence.bootstrapped(np.moveaxis(resampled, 1, 0), cell.level)
