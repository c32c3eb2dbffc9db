"""Monte Carlo studies over a grid."""

import os
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ebjax.errors import DataError, check_choice, check_count, check_level
from ebjax.runtime.introspection import run_lazy_imports
from ebjax.runtime.machine import check_memory
from ebjax.simulation.cells import read_grid, true_effects
from ebjax.simulation.checkpoint import Checkpoint
from ebjax.simulation.estimators import Estimator
from ebjax.simulation.planner import Planner
from ebjax.simulation.sample import Sample
from ebjax.simulation.study import FIELDS, CellRecord, Description, Study

if TYPE_CHECKING:
    from distributed import Client


def simulate(
    draw: Callable[..., Sample],
    estimators: Mapping[str, Callable[..., Any]],
    truth: Any = None,
    grid: Any = None,
    replicates: int = 1000,
    seed: int = 0,
    client: "Client | None" = None,  # noqa: UP037, as inspect.signature must work without Dask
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
    cells = read_grid(grid)
    for function in draw, *estimators.values():
        run_lazy_imports(function)
    planner = Planner(draw, estimators, int(seed), traced, float(level), client)
    planner.refuse_unused(cells[0], truth)
    plans = [planner.plan(cell) for cell in cells]
    notes = plans[0].notes
    if any(plan.notes.outcomes != notes.outcomes for plan in plans):
        raise DataError("draw must give the same outcomes in every cell.")
    records = [
        CellRecord(
            cell,
            plan.variances,
            true_effects(truth, cell, notes.outcomes, plan.notes.has_truth),
            int(replicates),
            plan.provenance.code,
        )
        for cell, plan in zip(cells, plans, strict=True)
    ]
    logged = [name for name, (measure, _) in notes.measures.items() if measure.scale != "difference"]
    description = Description(records, notes.outcomes, logged, int(seed), float(level))
    check_memory(
        len(cells) * replicates * len(description.outcomes) * len(FIELDS), f"{replicates:,} replicates a cell"
    )

    stored = None if checkpoint is None else Checkpoint.open(checkpoint, description, planner)
    results, done = description.empty() if stored is None else stored.load(cells, int(replicates))
    for span, found in planner.stream(cells, [~marks for marks in done], "Simulation"):
        results[span.job][span.first : span.first + span.size] = found
        if stored is not None:
            stored.save(cells[span.job], span.first, found)
    return Study(description, results, [np.ones(replicates, bool)] * len(cells))


def chosen(available: Mapping[str, Estimator], names: Collection[str] | None) -> dict[str, Estimator]:
    """The estimators of a built-in study that were asked for; all, by default."""
    for name in names or ():
        check_choice("an estimator", name, available)
    return {name: available[name] for name in names or available}
