"""The trade between balance and sample size, along a path of tolerances."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from ebjax.errors import DataError
from ebjax.frames.scales import standard_deviations, tolerance_by_term, tolerance_units
from ebjax.report import balance_plots
from ebjax.report.axes import Axes
from ebjax.report.summary import Printable, Summary
from ebjax.results.balance_table import balance_table
from ebjax.results.diagnosis import tolerance_vector
from ebjax.results.question import Question
from ebjax.runtime.machine import Vector, threaded
from ebjax.runtime.programs import Leaf, Program
from ebjax.weights.layout import ByArm, ByGroup


@Program
def _term_means(terms: ByArm | ByGroup, shares: Leaf) -> Array:
    def of_group(group: ByArm, shares: Array, _: None) -> Array:
        return jnp.stack(
            [block.sums(part) for block, part in zip(group.blocks, group.split(shares), strict=True)]
        )

    return jnp.sum(terms.each(of_group, shares), axis=0)


@dataclass(frozen=True, eq=False, repr=False)
class Frontier(Printable):
    """Estimates along a path of tolerances."""

    _question: Question
    _table: pd.DataFrame

    @classmethod
    def _of(cls, question: Question, tolerances: Sequence[float] | None) -> Frontier:
        weighting, prepared = question.weighting, question.weighting.prepared
        if not weighting.weigher.has_targets or not question.measure.smooth:
            raise DataError("A frontier is of one entropy-balanced effect with a gradient.")
        question = question.single("A frontier")
        question.require_outcomes_everywhere("A tolerance")
        if tolerances is None:
            path = np.linspace(0, balance_table(weighting, shape=False).iloc[:, -2].abs().max(), 16)
        else:
            path = np.atleast_1d(np.asarray(tolerances))
        if not len(path):
            raise DataError("Give at least one tolerance.")
        units = tolerance_units(prepared)
        vectors = [tolerance_vector(units, tolerance_by_term(prepared, one), 0.0) for one in path.tolist()]
        reweighted = list(map(weighting.weigher.reweights, range(len(prepared.arms.levels))))
        deviations = standard_deviations(prepared)

        def at(tolerance: Vector) -> dict[str, float]:
            refit = weighting.refit(tolerance=prepared.written.widen(tolerance))
            if not refit.converged:
                return {}
            means = prepared.written.narrow(_term_means(refit.data.terms, refit.shares) + refit.data.origin)
            if prepared.estimand == "dose":
                gaps = means[0, units > 0] / units[units > 0]
            else:
                gaps = np.array(prepared.arms.coefficients) @ means / deviations
            analysis = question.analyse(refit)
            evidence = analysis.evidence_for(question.variance)
            effect = question.columns(evidence, question.by_construction(analysis, evidence))
            return {"imbalance": np.abs(gaps).max(), "ess": refit.ess[reweighted].sum()} | {
                k: v[0] for k, v in effect.items()
            }

        columns = ["imbalance", "ess", "estimate", "se", "ci_low", "ci_high", "p_value"]
        rows = threaded(at, vectors, len(path) * weighting.shares.size * len(units))
        return cls(question, pd.DataFrame(rows, pd.Index(path, name="tolerance"), columns, float))

    def table(self) -> pd.DataFrame:
        """By tolerance: the largest imbalance, the reweighted arms' ESS, and the effect; NaN if infeasible."""
        return self._table.copy()

    def plot(self, ax: Axes | None = None) -> Axes:
        return balance_plots.frontier(self._table, str(self._question.reading.labels[0]), ax)

    def _describe(self) -> Summary:
        note = (
            "Each default interval also spans that of the estimate adjusted for the imbalance that is left."
        )
        table = self._table.reset_index().set_axis([""] * len(self._table))
        return Summary(f"Frontier: {self._question.title}", [table, note])
