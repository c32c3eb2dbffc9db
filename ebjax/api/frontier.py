"""The trade between balance and sample size, along a path of tolerances."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ebjax import batch
from ebjax.api.answer import Figures, effect_title
from ebjax.api.balance_table import balance_table
from ebjax.api.diagnosis import tolerance_vector
from ebjax.api.question import Question
from ebjax.api.solved import widened
from ebjax.errors import DataError
from ebjax.frames.scales import standard_deviations, tolerance_by_term, tolerance_units
from ebjax.inference.path import AtTolerance
from ebjax.report import balance_plots
from ebjax.report.summary import Printable, Summary


@dataclass(frozen=True, eq=False, repr=False)
class Frontier(Printable):
    """Estimates along a path of tolerances."""

    _question: Question
    _table: pd.DataFrame

    @classmethod
    def _of(cls, question: Question, tolerances: Sequence[float] | None) -> "Frontier":
        solved, prepared = question.solved, question.solved.prepared
        if not solved.is_entropy or question.index is not None:
            raise DataError(
                "A frontier is of one entropy-balanced effect: name one outcome, and one contrast=."
            )
        if tolerances is None:
            path = np.linspace(0, balance_table(solved, shape=False).iloc[:, -2].abs().max(), 16)
        else:
            path = np.atleast_1d(np.asarray(tolerances))
        if not len(path):
            raise DataError("Give at least one tolerance.")
        units = tolerance_units(prepared)
        vectors = np.array(
            [tolerance_vector(units, tolerance_by_term(prepared, one), 0.0) for one in path.tolist()]
        )
        arguments = (
            solved.design,
            question.outcomes,
            solved.fitted,
            question.units(solved),
            widened(vectors, solved.design),
        )
        function = AtTolerance(question.estimator, question.most_clusters)
        analyses, means, ess, converged = batch.run(
            solved.job(function, arguments, len(path)), len(path), "Frontier"
        )

        if prepared.estimand == "dose":
            loosened = np.flatnonzero(units)
            gaps = (means[:, 0] + solved.design.origin)[:, loosened] / units[loosened]
        else:
            gaps = (
                np.array(prepared.arms.coefficients)
                @ means[..., : len(units)]
                / standard_deviations(prepared)
            )
        figures = [Figures.of(one, question.variance) for one in analyses.unstacked()]
        table = pd.concat(
            pd.DataFrame(one.table(question.estimator.scale, question.level)) for one in figures
        )
        table.insert(0, "imbalance", np.abs(gaps).reshape(len(path), -1).max(axis=1))
        table.insert(1, "ess", ess[:, np.arange(ess.shape[1]) != prepared.arms.focal].sum(axis=1))
        table[~converged] = np.nan
        return cls(question, table.set_axis(pd.Index(path, name="tolerance")))

    def table(self) -> pd.DataFrame:
        """By tolerance: the largest imbalance, the reweighted arms' ESS, and the effect; NaN if infeasible."""
        return self._table.copy()

    def plot(self, ax: Any = None) -> Any:
        return balance_plots.frontier(self._table, str(self._question.names[0]), ax)

    def _describe(self) -> Summary:
        note = "Intervals count sampling error only, not the bias from the imbalance that is left."
        table = self._table.reset_index().set_axis([""] * len(self._table))
        return Summary(f"Frontier: {effect_title(self._question)}", [table, note])
