"""A fit's own table, as the source of a statistic's columns."""

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebjax.errors import DataError
from ebjax.frames.arms import Arms
from ebjax.frames.columns import as_numbers, missing_rows, require_complete, subset
from ebjax.frames.covariates import Encoding, read_columns
from ebjax.frames.formula import Factor, parse_model
from ebjax.frames.rows import BEFORE_FITTING
from ebjax.frames.term import Level, Term, product
from ebjax.results.weighting import Weighting
from ebjax.runtime.machine import Vector
from ebjax.weights.layout import Membership

_MOST_COEFFICIENTS = 100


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
        return series.name, prepared.layout.gather(self._complete(series.name, as_numbers(series, "outcome")))

    def design(self, formula: str) -> tuple[Vector, dict[str, Vector]]:
        """As in R, a factor drops its first level in a term whose other factors are a term too."""
        prepared, rows = self.weighting.prepared, self.weighting.prepared.rows
        parsed = parse_model(formula, rows.data)
        read = read_columns(rows.data, [parsed.treatment, *parsed.factors])
        columns = {name: self._complete(name, subset(values, rows.kept)) for name, values in read.items()}
        variables, by_factor, _ = Encoding([parsed.treatment, *parsed.factors]).learn(columns, [])
        if len(by_factor[parsed.treatment]) != 1:
            raise DataError(f"The outcome {parsed.treatment.label!r} must be numbers, not categories.")

        def coded(factor: Factor, term: tuple[Factor, ...]) -> list[Term]:
            terms, control = by_factor[factor], f"{self.compared.name}[{self.compared.levels[0]}]"
            if not isinstance(terms[0], Level) or set(term) - {factor} not in [
                set(),
                *map(set, parsed.terms),
            ]:
                return terms
            return sorted(terms, key=lambda level: level.name != control)[1:]

        groups = [[coded(factor, term) for factor in term] for term in parsed.terms]
        if (size := sum(math.prod(map(len, group)) for group in groups)) > _MOST_COEFFICIENTS:
            raise DataError(
                f"{formula!r} has {size:,} coefficients, and the limit is {_MOST_COEFFICIENTS}. For fixed effects, "
                "pass fit.weights to pyfixest."
            )
        if not size:
            raise DataError(f"No term of {formula!r} varies.")
        terms = [
            product([(one, 0.0) for one in parts]) for group in groups for parts in itertools.product(*group)
        ]
        y, *regressors = (
            prepared.layout.gather(term.values(variables)) for term in [*by_factor[parsed.treatment], *terms]
        )
        return y, {term.name: values for term, values in zip(terms, regressors, strict=True)}

    def _complete(self, name: Hashable, values: Any) -> Any:
        """A value may be missing where the weight is 0. Another row's stands in, and counts for nothing."""
        weighting, prepared = self.weighting, self.weighting.prepared
        if (missing := missing_rows(name, values)) is not None:
            remedy = BEFORE_FITTING
            if weighting.weigher.has_targets and prepared.targets is None:
                remedy = (
                    f"Fit with observed=data[{name!r}].notna(), which keeps those rows in the target population; "
                    "or drop or fill them before fitting."
                )
            # Matching's variance reads the outcomes of unmatched rows too.
            needed = np.flatnonzero((weighting.by_row > 0) | (not weighting.weigher.smooth))
            require_complete(name, subset(values, needed), remedy)
            self.gaps |= prepared.base is None or bool(prepared.base[missing].any())
            values = subset(values, np.where(missing, needed[0], np.arange(len(missing))))
        prepared.rows.refuse_codes({name: values})
        return values
