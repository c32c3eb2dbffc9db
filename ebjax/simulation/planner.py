"""From a cell's values to the job that computes its replicates, and to digests of the code behind it."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from ebjax.errors import DataError, listing
from ebjax.inference.sampling import Sampling
from ebjax.inference.vetting import vetted
from ebjax.runtime import batch
from ebjax.runtime.capture import Capture
from ebjax.runtime.machine import Vector
from ebjax.runtime.names import name_of
from ebjax.runtime.programs import call
from ebjax.runtime.source import OUR_CODE
from ebjax.simulation.cells import Cell, key_data, spelt
from ebjax.simulation.estimators import Estimator
from ebjax.simulation.replicates import Asked, Work, run_cell
from ebjax.simulation.sample import Sample
from ebjax.simulation.trial import Identified, Notes, Trial, Values, identify, named
from ebjax.statistics.statistic import Measure

if TYPE_CHECKING:
    from distributed import Client


class Provenance(NamedTuple):
    """Digests of what computes a cell."""

    source: str  # the user's functions, and their calls of our estimators
    code: str  # those, ebjax's own code, and JAX's version


class Plan(NamedTuple):
    job: batch.Job
    notes: Notes
    variances: list[str]  # by estimator: where its standard error comes from
    provenance: Provenance


@dataclass(frozen=True)
class Planner:
    draw: Callable[..., Sample]
    estimators: Mapping[str, Callable[..., Any]]
    seed: int
    traced: Collection[str]
    level: float
    client: Client | None
    _trials: dict[Any, Identified] = field(default_factory=dict)  # by the part of a cell that fixes shapes
    _plans: dict[str, Plan] = field(default_factory=dict)

    def refuse_unused(self, cell: Cell, truth: Any) -> None:
        axes = [axis for one in self.estimators.values() if isinstance(one, Estimator) for axis in one.axes]
        of_truth = named(truth, cell, 0) if callable(truth) else []
        if unused := cell.keys() - {*self._taken(cell), *axes, *of_truth}:
            raise DataError(
                f"The grid has {listing(sorted(unused))}, which neither draw nor an estimator takes."
            )

    def plan(self, cell: Cell) -> Plan:
        if (key := spelt(cell)) not in self._plans:
            with jax.enable_x64(True):
                self._plans[key] = self._plan(cell)
        return self._plans[key]

    def stream(
        self, cells: Sequence[Cell], wanted: Sequence[Vector], label: str
    ) -> Iterator[tuple[batch.Span, Vector]]:
        """The replicates that are marked in each cell, in the order that they finish."""
        plans = [self.plan(cell) for cell in cells]
        # Cells that share programs run together, while those are in memory.
        by_trial: dict[int, list[batch.Span]] = {}
        for place, (plan, marks) in enumerate(zip(plans, wanted, strict=True)):
            for first, last in marked_runs(marks):
                by_trial.setdefault(id(plan.notes), []).extend(batch.spans(plan.job, place, first, last))
        todo = [span for spans in by_trial.values() for span in spans]
        return batch.stream([plan.job for plan in plans], todo, label, self.client)

    def _taken(self, cell: Cell) -> list[str]:
        """The cell's values that the user's functions take."""
        theirs = [one for one in self.estimators.values() if not isinstance(one, Estimator)]
        return named(self.draw, cell, 1) + [name for one in theirs for name in named(one, cell, 2)]

    def _plan(self, cell: Cell) -> Plan:
        taken = self._taken(cell)
        moving = {
            name: np.asarray(cell[name])
            for name in taken
            if isinstance(cell[name], float) or name in self.traced
        }
        static = tuple((name, value) for name, value in cell.items() if name in taken and name not in moving)
        values = key_data(self.seed, {name: cell[name] for name in named(self.draw, cell, 1)}), moving
        # A traced name may be an integer in one cell and a float in the next.
        kind = static, tuple(value.dtype for value in moving.values())
        if kind not in self._trials:
            self._trials[kind] = self._identify(static, values)
        trial = self._trials[kind]

        theirs = iter(enumerate(trial.variances))
        entries: list[Any] = []
        variances = []
        for name, one in self.estimators.items():
            entry, variance = (
                _ask(name, one, trial.notes, cell) if isinstance(one, Estimator) else next(theirs)
            )
            entries.append(entry)
            variances.append(variance)
        fits = sum(1 + (0 if isinstance(entry, int) else entry[0].replicates // 4) for entry in entries)
        work = Work(trial.run, values, entries, self.level)
        job = batch.Job(run_cell, work, len(trial.notes.rows), len(trial.notes.used), False, fits)
        return Plan(job, trial.notes, variances, self._provenance(trial, entries))

    def _identify(self, static: tuple[tuple[str, Any], ...], values: Values) -> Identified:
        trial = identify(Trial(self.draw, static, tuple(self.estimators.items())), values)
        measures = {
            name: (self._vetted(name, trial, values, measure, place), place)
            for name, (measure, place) in trial.notes.measures.items()
        }
        return trial._replace(notes=trial.notes._replace(measures=measures))

    def _vetted(self, name: str, trial: Identified, values: Values, measure: Measure, place: int) -> Measure:
        """A user's statistic is tried on the first draw."""
        statistic = self.estimators[name].statistic  # type: ignore[attr-defined]
        if statistic is None:
            return measure
        first = call(trial.run, values, np.int64(0))
        present = first.sample.present
        shares = present / np.bincount(measure.arms.codes, present)[measure.arms.codes]
        return vetted(statistic, measure.with_columns(first.columns[place]), shares).with_columns(())

    def _provenance(self, trial: Identified, entries: list[Any]) -> Provenance:
        calls = [one.call for one in self.estimators.values() if isinstance(one, Estimator)]
        functions = [measure.function for measure, _ in trial.notes.measures.values()]
        statistics = [function.digest for function in functions if isinstance(function, Capture)]
        source = _digest(trial.source, calls, statistics)
        leaves, structure = jax.tree.flatten(entries)
        options = [leaf.tolist() if isinstance(leaf, np.ndarray | np.generic) else leaf for leaf in leaves]
        return Provenance(source, _digest(source, OUR_CODE, trial.run, structure, options))


def marked_runs(marks: Vector) -> list[list[int]]:
    """Where each run of true values starts, and one past where it ends."""
    return np.flatnonzero(np.diff(marks, prepend=False, append=False)).reshape(-1, 2).tolist()


def _ask(name: str, estimator: Estimator, notes: Notes, cell: Cell) -> tuple[tuple[Asked, int, str], str]:
    """An entry of `Work.estimators`, and where its standard error comes from."""
    measure, place = notes.measures[name]
    recipe, adjust = estimator.recipe(notes.used, notes.width, cell)
    variance = estimator.variance if measure.smooth else "bootstrap"
    if variance == "bootstrap" and not estimator.weigher.smooth:
        raise DataError(f"The statistic of {name!r} has no useful gradient, and matching has no bootstrap.")
    asked = Asked(
        recipe,
        measure,
        adjust,
        estimator.guard(notes.used, notes.width),
        Sampling(notes.rows, np.int64(notes.rows.max() + 1), measure.arms),
        "asymptotic" if variance == "asymptotic" else "corrected",
        estimator.replicates * (variance == "bootstrap"),
    )
    return (asked, place, str(estimator.columns)), variance if estimator.weigher.smooth else "Abadie-Imbens"


def _digest(*parts: object) -> str:
    return hashlib.sha256(name_of(parts).encode()).hexdigest()[:16]
