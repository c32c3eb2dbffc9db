"""The result of a bootstrap."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError, check_choice, check_count
from ebjax.inference.bootstrap import figures_and_parts
from ebjax.inference.intervals import Evidence, natural
from ebjax.report import inference_plots
from ebjax.report.axes import Axes
from ebjax.report.summary import Printable, Summary
from ebjax.results.effect import Effect
from ebjax.results.question import Question
from ebjax.results.resampling import Plan
from ebjax.runtime import batch
from ebjax.runtime.machine import Vector

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Printable):
    """Replicates of an effect. For a ratio or odds ratio, `se` is of its log."""

    _effect: Effect
    _plan: Plan
    _replicates: Vector  # (replicates, effects), on the log scale for ratios
    device: str

    @classmethod
    def _of(cls, question: Question, plan: Plan, client: Client | None) -> Bootstrap:
        check_count("replicates", plan.replicates, 2)
        effect = Effect._of(question) if question.measure.smooth else None
        if effect is not None and np.isnan(effect._evidence.se).any():
            raise DataError(
                "One row carries all of an arm's weight, so there is no standard error, by bootstrap either."
            )
        results = plan.run(question.weighting, question.sampling, figures_and_parts, question.measure, client)
        device = batch.device_name() if client is None else "a Dask cluster"
        return cls(
            effect or Effect._of(question, results), plan, results[:, : len(question.labels)].copy(), device
        )

    @property
    def estimate(self) -> float | pd.Series:
        """From the full sample."""
        return self._effect.estimate

    @property
    def estimates(self) -> Vector:
        """One per replicate, never widened; NaN where it failed. Several effects make several columns."""
        values = np.array(natural(self._replicates, self._question.measure.scale))
        return values[:, 0] if self._question.index is None else values

    @property
    def failed(self) -> int:
        return int(np.isnan(self._replicates[:, 0]).sum())

    @property
    def se(self) -> float | pd.Series:
        return self._question.labelled(self._found[0].se, "se")

    @property
    def ci(self) -> tuple[Any, Any]:
        """The percentile interval, widened about the estimate unless `variance="asymptotic"`."""
        return self._interval(self._found[1])

    @property
    def normal_ci(self) -> tuple[Any, Any]:
        """The estimate, give or take a multiple of `se`."""
        return self._interval(self._found[0].limits(self._question.level))

    def table(self) -> pd.DataFrame:
        columns = dict(
            zip(["estimate", "se", "ci_low", "ci_high"], [self.estimate, self.se, *self.ci], strict=True)
        )
        return pd.DataFrame(columns, self._question.labels).assign(
            replicates=self._plan.replicates, failed=self.failed
        )

    def plot(self, effect: Any = None, ax: Axes | None = None) -> Axes:
        """The replicates' distribution, for the first effect or the one with this label."""
        table = self.table()
        if effect is not None:
            check_choice("effect", effect, table.index)
        place = 0 if effect is None else table.index.tolist().index(effect)
        row, estimates = table.iloc[place], self.estimates.reshape(len(self._replicates), -1)[:, place]
        label = self._effect._title if len(table) == 1 else f"effect: {row.name}"
        return inference_plots.replicates(estimates, row.estimate, (row.ci_low, row.ci_high), label, ax)

    @property
    def _question(self) -> Question:
        return self._effect._question

    @cached_property
    def _found(self) -> tuple[Evidence, Vector]:
        return self._effect._evidence.bootstrapped(self._replicates, self._question.level)

    def _interval(self, limits: Vector) -> tuple[Any, Any]:
        question = self._question
        low, high = natural(limits, question.measure.scale)
        return question.labelled(low, "ci_low"), question.labelled(high, "ci_high")

    def _describe(self) -> Summary:
        question, plan = self._question, self._plan
        notes = [
            f"{100 * question.level:g}% percentile interval from a {plan.kind.capitalize()} bootstrap "
            f"of {question.units}, seed {plan.seed}, on {self.device}. Every replicate refits the weights."
        ]
        if question.variance == "corrected":
            factors = ", ".join(f"{factor:.3f}" for factor in self._effect._evidence.widening())
            notes[0] += f" It is widened by {factors} for leverage, and allows for all that effect() does."
            notes += self._effect._interval_notes()
        if self.failed:
            notes.append(f"{self.failed:,} replicates could not be balanced. They are NaN, and left out.")
        return Summary(
            f"Bootstrap: {self._effect._title}", [self.table(), *notes, *self._effect._construction_notes()]
        )
