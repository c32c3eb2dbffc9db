"""A table of rows as the target population, for transporting a result to it."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError, check_choice
from ebjax.frames.arms import one_arm
from ebjax.frames.cells import has_one_row_a_cell
from ebjax.frames.columns import Categories, Variable, aligned, as_frame, as_numbers
from ebjax.frames.covariates import Encoding, read_columns
from ebjax.frames.formula import parse, right_side
from ebjax.frames.prepare import Prepared, formula_terms
from ebjax.frames.rows import select_rows
from ebjax.inference.sampling import TargetRows
from ebjax.weights.layout import ByArm, lay_out


def prepare_transport(
    data: Any,
    population: Any,
    formula: str,
    population_weights: Any,
    population_rows: str | None,
    missing: str,
    **options: Any,
) -> Prepared:
    """It has `target_rows` if the table is a sample, and not if it lists the population's cells."""
    check_choice("population_rows", population_rows, (None, "cells", "sample"))
    if options["by"] is not None or missing == "indicator":
        raise DataError(
            'A table as the target takes no by= or missing="indicator". Put interactions in the formula, or impute.'
        )
    frame, table = as_frame(data), as_frame(population)
    parsed = parse(f"_ ~ {right_side(formula)}", frame[frame.columns.intersection(table.columns)])
    rows = select_rows(
        frame, read_columns(frame, parsed.factors), None, missing, factors=parsed.factors, **options
    )
    try:
        theirs = select_rows(
            table,
            read_columns(table, parsed.factors),
            None,
            missing,
            rows.outliers,
            parsed.factors,
            sampling_weights=population_weights,
        )
    except DataError as error:
        raise DataError(f"In the target population: {error}") from None
    for name, values in rows.covariates.items():
        if isinstance(values, Categories) != isinstance(theirs.covariates[name], Categories):
            raise DataError(
                f"{name!r} has numbers in one table and categories in the other. Code it alike in both."
            )

    # Read as one table, so that a level or a spline means the same in both.
    stacked = {
        name: pd.concat([part.series(name, "covariate") for part in (rows, theirs)], ignore_index=True)
        for name in parsed.covariates
    }
    encoding, size = Encoding(parsed.factors), len(rows)
    variables, terms = formula_terms(
        parsed, encoding, read_columns(pd.DataFrame(stacked), parsed.factors), [], size + len(theirs)
    )
    own, other = (
        {name: _part(values, part) for name, values in variables.items()}
        for part in (slice(size), slice(size, None))
    )
    rows = replace(rows, notes=(*rows.notes, *(f"In the target population: {note}" for note in theirs.notes)))
    prepared = Prepared(
        rows, one_arm("", size), "calibration", encoding, own, terms, len(terms), formula=formula
    )

    layout, mass = (
        lay_out(np.zeros(len(theirs), int), 1),
        theirs.roles.get("sampling_weights", np.ones(len(theirs))),
    )
    regressors = replace(
        prepared.regressors, variables=other, layout=layout, rows_to_plan_for=len(prepared.layout.rows)
    )
    shares = mass / mass.sum()
    prepared = replace(prepared, targets=regressors.sums([shares]))
    if population_rows is None and population_weights is not None:
        given = aligned(table, population_weights, "population_weights")
        weights = pd.Series(as_numbers(given, "population_weights"), name=given.name)
        cells = has_one_row_a_cell(table, parsed.covariates, weights)
        population_rows = "cells" if cells else "sample"
    if population_rows == "cells":
        return prepared
    written = regressors.written.terms
    assert isinstance(written, ByArm)
    target = TargetRows(written.blocks[0], layout.gather(shares) * layout.real)
    return replace(prepared, target_rows=target)


def _part(variable: Variable, rows: slice) -> Variable:
    return (
        variable._replace(codes=variable.codes[rows]) if isinstance(variable, Categories) else variable[rows]
    )
