"""The user's side of a study: the draw, and their own estimators, as one function of a replicate's number."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ebjax.errors import DataError
from ebjax.inference.vetting import MOST_MISSED, missed_by_gradient
from ebjax.runtime.capture import NOT_DIFFERENTIABLE, Capture
from ebjax.runtime.introspection import parameters_of
from ebjax.runtime.machine import Vector
from ebjax.runtime.names import is_ours, name_of
from ebjax.runtime.programs import call
from ebjax.simulation.cells import true_effect
from ebjax.simulation.estimators import Estimator
from ebjax.simulation.sample import Arranged, Estimate, Sample, SampleSource, check_sample
from ebjax.statistics.statistic import Measure

GRADIENT = "asymptotic, from the gradient"
OWN = "the estimator's own"
_DRAWS_TRIED = 8  # for each outcome
_LEAST_SMOOTH = 0.75  # the share of them in which the gradient must be of use
Values = tuple[Vector, dict[str, Vector]]  # a cell's key, and those of its values that are traced


def named(function: Callable[..., Any], available: Collection[str], positional: int) -> list[str]:
    """The keywords that a function takes, after its first few arguments."""
    try:
        parameters = parameters_of(function)
    except TypeError, ValueError:
        return []
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return list(available)
    return [parameter.name for parameter in parameters[positional:] if parameter.name in available]


class Drawn(NamedTuple):
    sample: Arranged
    columns: list[tuple[Array, ...]]  # of each distinct statistic
    answers: list[Array]  # of each of the user's estimators, (outcomes, 4): the fields of `Estimate`
    binary: Array  # whether any outcome is 0/1
    truth: Array | None  # for each estimator and outcome


class Notes(NamedTuple):
    """What tracing a trial shows."""

    rows: Vector  # of its layout
    width: int  # of x
    used: list[int]  # its columns that are arranged
    measures: dict[str, tuple[Measure, int]]  # for our estimators: without columns, and where those are
    outcomes: list[tuple[str, str]]  # each estimator, with each of its outcomes
    has_truth: bool


@dataclass(frozen=True)
class Trial:
    draw: Callable[..., Sample]
    static: tuple[tuple[str, Hashable], ...]  # the part of a cell that fixes shapes
    estimators: tuple[tuple[str, Callable[..., Any]], ...]
    variances: tuple[str, ...] = ()  # for each of the user's estimators: where its standard error comes from

    @property
    def theirs(self) -> list[tuple[str, Callable[..., Any]]]:
        return [(name, one) for name, one in self.estimators if not isinstance(one, Estimator)]

    def sample(self, values: Values, index: Array) -> tuple[Sample, dict[str, Any]]:
        """And the keywords that an estimator may ask for."""
        key = jax.random.fold_in(jax.random.wrap_key_data(jnp.asarray(values[0]), impl="threefry2x32"), index)
        cell = dict(self.static) | values[1]
        sample = check_sample(self.draw(key, **{name: cell[name] for name in named(self.draw, cell, 1)}))
        return sample, cell | {"key": jax.random.fold_in(key, 2**31 - 1)}

    def __call__(self, values: Values, index: Array) -> Drawn:
        return self.run(values, index)[0]

    def users_part(self, values: Values, index: Array) -> Any:
        """What the user's own code computes, with as little of ours as can be."""
        sample, keywords = self.sample(values, index)
        ones = jnp.ones(len(sample.treated))
        answers = []
        for (_, one), variance in zip(self.theirs, self.variances, strict=True):
            estimator = _given(one, keywords)
            if variance == GRADIENT:
                estimator = jax.value_and_grad(estimator, argnums=1)
            answers += [estimator(sample._replace(y=y), ones) for y in sample.outcomes.values()]
        return jax.tree.leaves((sample, answers))

    def run(self, values: Values, index: Array) -> tuple[Drawn, Notes]:
        sample, keywords = self.sample(values, index)
        source, width = SampleSource.of(sample), np.shape(sample.x)[1]
        ours = {name: one for name, one in self.estimators if isinstance(one, Estimator)}
        used = list(dict.fromkeys(column for one in ours.values() for column in one.used(width)))
        bound = {name: one.bind(source) for name, one in ours.items()}
        columns = {one.statistic: bound[name][1].columns for name, one in ours.items()}
        measures = {
            name: (replace(bound[name][0], columns=()), list(columns).index(one.statistic))
            for name, one in ours.items()
        }
        outcomes = [
            (name, str(label))
            for name, _ in self.estimators
            for label in (bound[name][1].labels if name in ours else sample.outcomes)
        ]
        answers = [
            jnp.stack(
                [
                    _answer(_given(one, keywords), variance, sample._replace(y=y))
                    for y in sample.outcomes.values()
                ]
            )
            for (_, one), variance in zip(self.theirs, self.variances, strict=True)
        ]
        truth = (
            None
            if sample.truth is None
            else jnp.array([true_effect(sample.truth, *pair) for pair in outcomes], float)
        )
        binary = jnp.any(jnp.stack([jnp.all((y == 0) | (y == 1)) for y in sample.outcomes.values()]))
        notes = Notes(source.layout.rows, width, used, measures, outcomes, truth is not None)
        return Drawn(source.arranged(used), list(columns.values()), answers, binary, truth), notes


def _given(estimator: Callable[..., Any], keywords: Mapping[str, Any]) -> Callable[[Sample, Array], Any]:
    return functools.partial(estimator, **{name: keywords[name] for name in named(estimator, keywords, 2)})


def _answer(estimator: Callable[[Sample, Array], Any], variance: str, sample: Sample) -> Array:
    ones = jnp.ones(len(sample.treated))
    if variance == OWN:
        return jnp.array([jnp.nan if part is None else part for part in estimator(sample, ones)], float)
    if variance != GRADIENT:
        return jnp.array([estimator(sample, ones), jnp.nan, jnp.nan, jnp.nan], float)
    value, influence = jax.value_and_grad(lambda weights: estimator(sample, weights))(ones)
    if sample.cluster is not None:
        totals, sizes = (jax.ops.segment_sum(part, sample.cluster, len(ones)) for part in (influence, ones))
        clusters = jnp.where(jnp.sum(sizes) == len(ones), jnp.sum(sizes > 0), jnp.nan)  # else badly numbered
        influence = totals * jnp.sqrt(clusters / (clusters - 1))
    return jnp.array([value, jnp.sqrt(influence @ influence), jnp.nan, jnp.nan], float)


def _variance(name: str, estimator: Callable[..., Any], trial: Trial, values: Values) -> str:
    """Decide where the standard error of a user's estimator comes from, by trying it on the first draws."""

    def single(index: Array) -> tuple[Callable[[Sample, Array], Any], Sample, Array]:
        sample, keywords = trial.sample(values, index)
        outcomes = jnp.stack(list(sample.outcomes.values()))
        sample = sample._replace(y=outcomes[index % len(outcomes)], truth=None)
        return _given(estimator, keywords), sample, jnp.ones(len(sample.treated))

    def first() -> Any:
        function, sample, ones = single(jnp.array(0))
        return function(sample, ones)

    result = jax.eval_shape(first)
    if any(
        getattr(part, "shape", None) != ()
        for part in (jax.tree.leaves(result) if isinstance(result, Estimate) else [result])
    ):
        raise DataError(
            f"The estimator {name!r} gets one outcome at a time, and must return a number or an Estimate."
        )
    if isinstance(result, Estimate):
        return OWN

    def evidence(index: Array) -> tuple[Array, ...]:
        function, sample, ones = single(index)
        value, gradient = jax.value_and_grad(lambda weights: function(sample, weights))(ones)
        twice = np.arange(0, len(ones), 3)
        doubled = jax.tree.map(lambda part: part[np.append(np.arange(len(ones)), twice)], sample)
        weighted = function(sample, ones.at[twice].set(2.0))
        return (
            value,
            jnp.max(jnp.abs(gradient)),
            weighted,
            function(doubled, jnp.ones(len(ones) + len(twice))),
            missed_by_gradient(lambda weights: function(sample, weights), len(ones)),
        )

    outcomes = len(jax.eval_shape(lambda: trial.sample(values, jnp.array(0))[0].outcomes))
    indices = np.arange(_DRAWS_TRIED * outcomes)
    try:
        # A few at a time, since each draw holds every outcome.
        batches = np.split(indices, outcomes)
        trying = Capture(jax.vmap(evidence), [(batches[0],)])
        value, steepest, weighted, doubled, missed = np.hstack([call(trying, batch) for batch in batches])
    except NOT_DIFFERENTIABLE as error:
        return f"none: it cannot be differentiated in the row weights ({str(error).splitlines()[0]})"
    tried = np.isfinite(value + weighted + doubled)
    if not np.all(steepest[tried] > 0) or not tried.any():
        return "none: its gradient in the row weights is zero or undefined"
    if not np.allclose(weighted[tried], doubled[tried], 1e-6, 1e-3 * steepest[tried].min()):
        return "none: a row weight of 2 does not equal a doubled row"
    # Each outcome by itself, since smooth ones would outvote one that jumps.
    outcome = indices[tried] % outcomes
    smooth = np.bincount(outcome, missed[tried] < MOST_MISSED)
    if np.any(smooth < _LEAST_SMOOTH * np.bincount(outcome)):
        return "none: it jumps as the row weights move, which its gradient misses. As a Statistic it gets a bootstrap"
    return GRADIENT


class Identified(NamedTuple):
    """A trial that programs can be kept by."""

    run: Callable[[Values, Array], Drawn]
    notes: Notes
    variances: tuple[str, ...]  # as in `Trial`
    source: str  # names the user's own code, in a way that an upgrade of ebjax leaves alone


def identify(trial: Trial, values: Values) -> Identified:
    try:
        if is_ours(trial.draw) and all(
            isinstance(one, Estimator) and one.statistic is None for _, one in trial.estimators
        ):
            return _identify_ours(trial, tuple((name, value.dtype) for name, value in values[1].items()))
        trial = replace(
            trial, variances=tuple(_variance(name, one, trial, values) for name, one in trial.theirs)
        )
        notes = _notes(trial, values)
        example = values, np.int64(0)
        before = Capture(trial.users_part, [example])
        run = Capture(trial, [example])
        after = Capture(trial.users_part, [example])
    except (TypeError, jax.errors.JAXIndexError) as error:
        raise DataError(
            f"Cannot trace the study with JAX: {str(error).splitlines()[0]} Check that draw takes a key and "
            "the grid's names; that sizes in the grid are integers; that the code uses jax.numpy, not NumPy; "
            "and that our estimators are called, as in ebjax.estimators.entropy()."
        ) from error
    if before != after and not before.calls_python:
        raise DataError(
            "draw or an estimator changes from call to call, as it does with np.random. Code is traced once, "
            "so every replicate would get the same numbers. Draw them all with jax.random, from the key."
        )
    return Identified(run, notes, trial.variances, before.digest)


@dataclass(frozen=True)
class _OurTrial:
    """Of a published study. Those that differ only in estimators of the same columns share a program."""

    draw: Callable[..., Sample]
    static: tuple[tuple[str, Hashable], ...]
    used: tuple[int, ...]
    trial: Trial = field(compare=False)

    def __call__(self, values: Values, index: Array) -> Drawn:
        return self.trial(values, index)


@functools.lru_cache(maxsize=64)
def _identify_ours(trial: Trial, traced: tuple[tuple[str, np.dtype], ...]) -> Identified:
    """Our own draws cannot change, and tracing one takes as long as thousands of its replicates."""
    notes = _notes(trial, (np.zeros(2, np.uint32), {name: np.ones((), dtype) for name, dtype in traced}))
    run = _OurTrial(trial.draw, trial.static, tuple(notes.used), trial)
    return Identified(run, notes, (), name_of(trial.draw))


def _notes(trial: Trial, values: Values) -> Notes:
    found = []
    jax.eval_shape(lambda *given: found.append(trial.run(*given)[1]), values, np.int64(0))
    return found[0]
