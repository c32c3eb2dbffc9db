"""A fit's own table, as the source of a statistic's columns."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError, listing
from ebjax.frames.arms import Arms
from ebjax.frames.columns import (
    Categories,
    as_categories,
    as_indicators,
    as_numbers,
    missing_rows,
    require_complete,
    subset,
)
from ebjax.frames.contrasts import model_terms
from ebjax.frames.covariates import Encoding, read_columns
from ebjax.frames.formula import parse_model
from ebjax.frames.real_values import SingledOut, singled_out
from ebjax.frames.rows import DROPPING
from ebjax.results.weighting import Weighting
from ebjax.runtime.machine import Vector, check_memory
from ebjax.weights.layout import Membership


@dataclass
class Frame:
    weighting: Weighting
    arms: Membership
    compared: Arms
    gaps: bool = False  # whether a column was missing in a row that other constraints could give weight

    @property
    def contrasts(self) -> dict[str, tuple[int, ...]]:
        return self.compared.contrasts

    @property
    def dose_moments(self) -> int:
        return self.weighting.prepared.dose_moments

    def numbers(self, column: Any) -> tuple[Hashable, Vector]:
        prepared = self.weighting.prepared
        series = prepared.rows.series(column, "outcome")
        if isinstance(series.dtype, pd.CategoricalDtype):
            levels = as_categories(series).levels
            if as_indicators(levels) is None:
                raise DataError(
                    f"{series.name!r} is a Categorical, and a statistic would take its labels ({listing(levels, 3)}) "
                    "for amounts. If they are, convert it with astype(float). If not, pass the indicator of a level."
                )
        return series.name, prepared.layout.gather(self._complete(series.name, as_numbers(series, "outcome")))

    def design(self, formula: str) -> tuple[Vector, dict[str, Vector]]:
        """An outcome model's outcome, and its regressors by name."""
        rows = self.weighting.prepared.rows
        gather = self.weighting.prepared.layout.gather
        model = parse_model(formula, rows.data)
        factors = [model.treatment, *model.factors]
        named = singled_out(factors)
        columns = {
            name: self._complete(name, subset(values, rows.kept), named)
            for name, values in read_columns(rows.data, factors).items()
        }
        bare_outcome = None if model.treatment.categorical else columns.get(model.treatment.label)
        if isinstance(bare_outcome, Categories) and (indicators := as_indicators(bare_outcome.levels)):
            columns[model.treatment.label] = np.array(indicators, float)[bare_outcome.codes]
        treatment = self.compared
        codes = columns.get(treatment.name)
        if (
            isinstance(codes, np.ndarray)
            and len(treatment.levels) == 2
            and codes[np.argmax(treatment.codes)] < codes.max()
        ):
            # The treated have the lower code, so a slope in it would be the controls less the treated.
            columns[treatment.name] = as_categories(pd.Series(codes, name=treatment.name))
        variables, by_factor, _ = Encoding(factors).learn(columns, [])
        outcome, *other_levels = by_factor[model.treatment]
        if other_levels:
            raise DataError(
                f"The outcome {model.treatment.label!r} must be numbers, not categories. "
                "For one level, write it as in I(y == 'a')."
            )
        terms = model_terms(model, by_factor, variables, self.compared)
        # These columns, and the three copies of them that fitting and its standard errors hold.
        check_memory(4 * len(terms) * len(rows), f"{len(rows):,} rows by {len(terms)} coefficients")
        return gather(outcome.values(variables)), {
            term.name: gather(term.values(variables)) for term in terms
        }

    @cached_property
    def _needed(self) -> Vector | None:
        """The rows whose values count; None if all do."""
        if not self.weighting.weigher.smooth:  # matching's variance reads the outcomes of unmatched rows too
            return None
        weighted = self.weighting.by_row > 0
        return None if weighted.all() else weighted

    def _complete(self, name: Hashable, values: Any, named: SingledOut | None = None) -> Any:
        """A value may be missing, or a code for that, where the weight is 0."""
        prepared = self.weighting.prepared
        remedy = self._remedy(name)
        if (missing := missing_rows(name, values)) is not None:
            require_complete(name, subset(values, self._needed), remedy)
        coded = prepared.rows.refuse_codes(
            {name: values}, f"set it to NaN before fitting. {remedy}", self._needed, named
        )
        if name in coded:
            missing = coded[name] if missing is None else missing | coded[name]
        if missing is None:
            return values
        self.gaps |= prepared.base is None or bool(prepared.base[missing].any())
        # Another row's value stands in, and counts for nothing.
        assert self._needed is not None
        return subset(values, np.where(missing, np.argmax(self._needed), np.arange(len(missing))))

    def _remedy(self, name: Hashable) -> str:
        """For a column that is missing in rows with weight. The weights must stay those of the same population."""
        prepared = self.weighting.prepared
        in_data = name in prepared.rows.data.columns
        column = f"data[{name!r}]"
        if prepared.targets is None:
            known = f"{column}.notna()" if in_data else "pd.notna(outcome)"
            how = (
                f"Fit with observed={known}, which"
                if self.weighting.weigher.has_targets
                else "Fill them in, or use balance, whose observed="
            )
            return f"{how} keeps those rows in the target population. {DROPPING}"
        if len(self.compared.levels) > 1 or not in_data:
            how = (
                "fill the gaps with 0, or in text with a level of their own, and take the mean by a column "
                "that sets those rows apart"
            )
        else:
            how = f"read the level True of mean({column}.fillna(0), by={column}.notna())"
        return (
            f"If it applies only to some rows, as pay does to workers, keep these weights, and {how}. "
            "Drop those rows before fitting only if the others are to stand for the whole population."
        )
