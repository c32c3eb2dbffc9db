"""Monte Carlo studies over a grid."""

import hashlib
import os
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from ebjax.errors import DataError, check_choice, check_count, check_level, listing
from ebjax.inference.sampling import Sampling
from ebjax.inference.vetting import vetted
from ebjax.runtime import batch, store
from ebjax.runtime.machine import Vector, check_memory
from ebjax.runtime.programs import Code, call
from ebjax.simulation.cells import Cell, key_data, read_grid, true_effects
from ebjax.simulation.checkpoint import Checkpoint
from ebjax.simulation.estimators import Estimator
from ebjax.simulation.replicates import Asked, Work, run_cell
from ebjax.simulation.sample import Sample
from ebjax.simulation.study import FIELDS, CellRecord, Description, Study
from ebjax.simulation.trial import Notes, Trial, Values, identify, named
from ebjax.statistics.statistic import Measure
from ebjax.weights.weigher import Weights

if TYPE_CHECKING:
    from distributed import Client


def simulate(
    draw: Callable[..., Sample],
    estimators: Mapping[str, Callable[..., Any]],
    truth: Any = None,
    grid: Any = None,
    replicates: int = 1000,
    seed: int = 0,
    client: "Client | None" = None,
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    traced: Collection[str] = (),
    level: float = 0.95,
) -> Study:
    """Run every estimator on the same draws, in every cell of a grid.

    Args:
        draw: A JAX function `draw(key, **cell)` that returns a `Sample`. A cell's integers and strings are
            static; cells that differ only in floats share one compilation.
        estimators: By name, ones from `ebjax.estimators`, or functions `(sample, row_weights)` that get one
            outcome at a time and return a number or an `Estimate`. They get `key`, and the cell's values,
            if they name them.
        truth: The estimand: a number, a dict by outcome or by estimator, or a function of the cell's values
            and `estimator`. Leave it out if it comes with each sample, as `Sample.truth`.
        grid: A dict of lists to cross, or a list of cells.
        seed: With the values that `draw` takes and a replicate's number, it fixes the draw.
        client: A Dask client to spread the work over.
        checkpoint: A folder in which to save finished work, and from which to resume or extend it.
        traced: Integers of the grid to treat like floats, because no shape or Python branch depends on them.
        level: Of the intervals whose limits are kept.
    """
    check_count("replicates", replicates, 1)
    check_count("seed", seed, 0)
    check_level(level)
    if not isinstance(estimators, Mapping) or not estimators or not all(map(callable, estimators.values())):
        raise DataError('estimators must be a dict of functions, such as {"EB": ebjax.estimators.entropy()}.')
    cells, planner = read_grid(grid), _Planner(draw, estimators, truth, int(seed), traced, float(level), {})
    with jax.enable_x64(True):
        jobs, records, notes = zip(*(planner.plan(cell, int(replicates)) for cell in cells), strict=True)
    if any(one.outcomes != notes[0].outcomes for one in notes):
        raise DataError("draw must give the same outcomes in every cell.")
    logged = [name for name, (measure, _) in notes[0].measures.items() if measure.scale != "difference"]
    description = Description(list(records), notes[0].outcomes, logged, int(seed), float(level))
    check_memory(
        len(cells) * replicates * len(description.outcomes) * len(FIELDS), f"{replicates:,} replicates a cell"
    )

    def stream(wanted: Mapping[int, Vector], label: str) -> Any:
        """The replicates marked in each cell."""
        edges = {
            cell: np.flatnonzero(np.diff(marks, prepend=False, append=False)).reshape(-1, 2)
            for cell, marks in wanted.items()
        }
        # Cells that share programs run together, while those are in memory.
        by_code: dict[int, list[batch.Span]] = {}
        for cell, runs in edges.items():
            own = (span for run in runs.tolist() for span in batch.spans(jobs[cell], cell, *run))
            by_code.setdefault(id(notes[cell]), []).extend(own)
        return batch.stream(jobs, [span for group in by_code.values() for span in group], label, client)

    stored = None if checkpoint is None else Checkpoint.open(checkpoint, description, stream)
    results, done = description.empty() if stored is None else stored.load(description)
    for span, found in stream({cell: ~marks for cell, marks in enumerate(done)}, "Simulation"):
        results[span.job][span.first : span.first + span.size] = found
        if stored is not None:
            stored.save(records[span.job], span.first, found)
    return Study(description, results, [np.ones(replicates, bool)] * len(cells))


class _Planner(NamedTuple):
    draw: Callable[..., Sample]
    estimators: Mapping[str, Callable[..., Any]]
    truth: Any
    seed: int
    traced: Collection[str]
    level: float
    trials: dict[Any, tuple[Code, Notes]]  # by the part of a cell that fixes shapes

    def plan(self, cell: Cell, replicates: int) -> tuple[batch.Job, CellRecord, Notes]:
        ours = [one for one in self.estimators.values() if isinstance(one, Estimator)]
        drawn = named(self.draw, cell, 1)
        taken = drawn + [
            name for one in self.estimators.values() if one not in ours for name in named(one, cell, 2)
        ]
        known = {
            *taken,
            *(axis for one in ours for axis in one.axes),
            *(named(self.truth, cell, 0) if callable(self.truth) else ()),
        }
        if unused := cell.keys() - known:
            raise DataError(
                f"The grid has {listing(sorted(unused))}, which neither draw nor an estimator takes."
            )
        moving = {
            name: np.asarray(cell[name])
            for name in taken
            if isinstance(cell[name], float) or name in self.traced
        }
        static = tuple((name, value) for name, value in cell.items() if name in taken and name not in moving)
        values = key_data(self.seed, {name: cell[name] for name in drawn}), moving
        if static not in self.trials:
            code, notes = identify(Trial(self.draw, static, tuple(self.estimators.items())), values)
            measures = {
                name: (self._vetted(name, code, values, *found), found[1])
                for name, found in notes.measures.items()
            }
            self.trials[static] = code, notes._replace(measures=measures)
        code, notes = self.trials[static]

        theirs, entries, variances = iter(enumerate(code.function.variances)), [], []  # type: ignore[attr-defined]
        for name, one in self.estimators.items():
            entry, variance = (
                self._ask(name, one, notes, cell) if isinstance(one, Estimator) else next(theirs)
            )
            entries.append(entry)
            variances.append(variance)
        fits = sum(1 + (0 if isinstance(entry, int) else entry[0].replicates // 4) for entry in entries)
        job = batch.Job(
            run_cell, Work(code, values, entries, self.level), len(notes.rows), len(notes.used), False, fits
        )
        truths = true_effects(self.truth, cell, notes.outcomes, notes.has_truth)
        return job, CellRecord(cell, variances, truths, replicates, _digest(code, entries)), notes

    def _vetted(self, name: str, code: Code, values: Values, measure: Measure, place: int) -> Measure:
        statistic = self.estimators[name].statistic  # type: ignore[attr-defined]
        if statistic is None:
            return measure
        first = call(code, values, np.int64(0))
        shares = (
            first.sample.present / np.bincount(measure.arms.codes, first.sample.present)[measure.arms.codes]
        )
        tried = vetted(measure.with_columns(first.columns[place]), Weights(shares, shares), statistic.name)
        return tried.with_columns(())

    def _ask(self, name: str, estimator: Estimator, notes: Notes, cell: Cell) -> tuple[Any, str]:
        (measure, place), (recipe, adjust) = (
            notes.measures[name],
            estimator.recipe(notes.used, notes.width, cell),
        )
        variance = estimator.variance if measure.smooth else "bootstrap"
        if variance == "bootstrap" and not estimator.weigher.smooth:
            raise DataError(
                f"The statistic of {name!r} has no useful gradient, and matching has no bootstrap."
            )
        sampling = Sampling(notes.rows, np.int64(notes.rows.max() + 1), measure.arms)
        formula = "asymptotic" if variance == "asymptotic" else "corrected"
        asked = Asked(
            recipe,
            measure,
            adjust,
            estimator.guard(notes.used, notes.width),
            sampling,
            formula,
            estimator.replicates * (variance == "bootstrap"),
        )
        return (asked, place, str(estimator.columns)), variance


def _digest(code: Code, entries: list[Any]) -> str:
    """Of all the code and options behind a cell's numbers."""
    leaves, structure = jax.tree.flatten(entries)
    parts = [leaf.tolist() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
    return hashlib.sha256(repr((store.our_code(), code, structure, parts)).encode()).hexdigest()[:16]


def chosen(available: Mapping[str, Estimator], names: Collection[str] | None) -> dict[str, Estimator]:
    """The estimators of a built-in study that were asked for; all, by default."""
    for name in names or ():
        check_choice("an estimator", name, available)
    return {name: available[name] for name in names or available}
