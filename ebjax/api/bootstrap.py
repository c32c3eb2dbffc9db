"""Bootstrap inference, in which every replicate refits the targets and the weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ebjax import batch
from ebjax.api.answer import Answer, effect_title, labelled, natural
from ebjax.api.diagnosis import conflict
from ebjax.api.question import Question, read_clusters
from ebjax.api.solved import Solved
from ebjax.core.limits import check_memory
from ebjax.core.precision import compiled
from ebjax.errors import DataError, InfeasibleError, check_choice, check_count, listing
from ebjax.frames.columns import Categories, Vector
from ebjax.inference.bootstrap import KINDS, RefittedWeights, Replicate, Resampling, draw_row_weights
from ebjax.inference.intervals import critical_value
from ebjax.report import inference_plots
from ebjax.report.summary import Printable, Summary

# Failures come from one side of the distribution. Beyond this share they could fill both tails of an interval.
_MOST_FAILED = 0.05
_draw = compiled("kind")(draw_row_weights)


@dataclass(frozen=True)
class Plan:
    replicates: int
    seed: int
    kind: str

    def __post_init__(self) -> None:
        check_count("replicates", self.replicates, 1)
        check_count("seed", self.seed, 0)
        check_choice("kind", self.kind, KINDS)

    def resampling(self, solved: Solved, clusters: Categories | None) -> Resampling:
        if not solved.method.smooth:
            raise DataError("The bootstrap is not valid for matching. Use the Abadie-Imbens se of effect().")
        rows = solved.prepared.layout.rows
        units, size = (
            (rows, len(solved.prepared.rows))
            if clusters is None
            else (clusters.codes[rows], len(clusters.levels))
        )
        return Resampling(np.uint64(int(self.seed) % 2**64), units, np.int64(size))  # type: ignore[arg-type]

    def refit(
        self, solved: Solved, statistic: Any, data: Any, clusters: Categories | None, client: Any = None
    ) -> Vector:
        """`statistic` of every replicate; an error if so many fail that the rest would mislead."""
        resampling = self.resampling(solved, clusters)
        job = solved.job(
            Replicate(statistic, self.kind), (solved.design, data, solved.start_for_batches(), resampling)
        )
        results = batch.run(job, self.replicates, "Bootstrap", client)
        failed = ~np.isfinite(results.reshape(self.replicates, -1)).all(axis=1)
        if failed.mean() > _MOST_FAILED:
            raise self._too_many_failed(solved, resampling, np.flatnonzero(failed))
        results[failed] = np.nan
        return results

    def _too_many_failed(self, solved: Solved, resampling: Resampling, failed: Vector) -> InfeasibleError:
        draws = (_draw(self.kind, resampling, np.int64(index)) for index in failed[:5])
        refits = [solved.again(sampling=solved.design.sampling * weights) for weights in draws]
        unbalanced = [refit for refit in refits if not refit.converged]
        terms = list(
            dict.fromkeys(term for one in unbalanced if solved.is_entropy for term in conflict(one)[0])
        )
        cause, remedy = (
            f"could not balance {listing(terms)}",
            "Drop or coarsen those terms, or allow a tolerance",
        )
        if not terms:
            cause = "had no finite estimate, for want of overlap or of events"
            remedy = "Coarsen rare levels, or use the difference scale"
        bayesian = ', or use kind="bayesian", which never loses a row' if self.kind == "multinomial" else ""
        return InfeasibleError(
            f"{len(failed):,} of {self.replicates:,} bootstrap replicates {cause}. An interval from the rest "
            f"would be biased, so none is given. {remedy}{bayesian}.",
            terms,
        )


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Printable):
    """Replicates of an effect. For a ratio or odds ratio, `se` is of its log."""

    _answer: Answer
    _plan: Plan
    _replicates: Vector  # (replicates, effects), on the log scale for ratios
    device: str

    @classmethod
    def _of(cls, question: Question, plan: Plan, client: Any) -> "Bootstrap":
        check_count("replicates", plan.replicates, 2)
        answer = Answer.of(question)
        answer.widening()  # refuses what has no standard error, before the work
        results = plan.refit(
            question.solved, question.estimator, question.outcomes, question.clusters, client
        )
        device = batch.device_name() if client is None else "a Dask cluster"
        return cls(answer, plan, results.reshape(plan.replicates, -1), device)

    @property
    def estimate(self) -> Any:
        """From the full sample."""
        question = self._answer.question
        return labelled(
            natural(self._answer.figures.values, question.estimator.scale), question.index, "estimate"
        )

    @property
    def estimates(self) -> Vector:
        """One per replicate, never widened; NaN where it failed. Several effects make several columns."""
        values = np.array(natural(self._replicates, self._answer.question.estimator.scale))
        return values[:, 0] if self._answer.question.index is None else values

    @property
    def failed(self) -> int:
        return int(np.isnan(self._replicates[:, 0]).sum())

    @property
    def se(self) -> Any:
        return labelled(self._spread * self._answer.widening()[0], self._answer.question.index, "se")

    @property
    def ci(self) -> tuple[Any, Any]:
        """The percentile interval, widened about the estimate unless `variance="asymptotic"`."""
        tail = (1 - self._answer.question.level) / 2
        return self._interval(
            np.nanquantile(self._replicates, [tail, 1 - tail], axis=0) - self._answer.figures.values
        )

    @property
    def normal_ci(self) -> tuple[Any, Any]:
        """The estimate, give or take a multiple of `se`."""
        return self._interval(
            np.outer([-1, 1], self._spread * critical_value(self._answer.question.level, np.inf))
        )

    @property
    def _spread(self) -> Vector:
        return np.nanstd(self._replicates, axis=0, ddof=1)

    def _interval(self, offsets: Vector) -> tuple[Any, Any]:
        question = self._answer.question
        low, high = natural(
            self._answer.figures.values + offsets * self._answer.widening()[1], question.estimator.scale
        )
        return labelled(low, question.index, "ci_low"), labelled(high, question.index, "ci_high")

    def table(self) -> pd.DataFrame:
        columns = dict(
            zip(["estimate", "se", "ci_low", "ci_high"], [self.estimate, self.se, *self.ci], strict=True)
        )
        return pd.DataFrame(columns, self._answer.question.labels).assign(
            replicates=self._plan.replicates, failed=self.failed
        )

    def plot(self, effect: Any = None, ax: Any = None) -> Any:
        """The replicates' distribution, for the first effect or the one with this label."""
        table = self.table()
        if effect is not None:
            check_choice("effect", effect, table.index)
        place = 0 if effect is None else table.index.tolist().index(effect)
        row, estimates = table.iloc[place], self.estimates.reshape(len(self._replicates), -1)[:, place]
        label = effect_title(self._answer.question) if len(table) == 1 else f"effect: {row.name}"
        return inference_plots.replicates(estimates, row.estimate, (row.ci_low, row.ci_high), label, ax)

    def _describe(self) -> Summary:
        question, plan = self._answer.question, self._plan
        units = "rows" if question.clusters is None else f"{len(question.clusters.levels):,} clusters"
        notes = [
            f"{100 * question.level:g}% percentile interval from a {plan.kind.capitalize()} bootstrap of {units}, "
            f"seed {plan.seed}, on {self.device}. Every replicate refits the weights."
        ]
        if question.variance == "corrected":
            factors = ", ".join(f"{factor:.3f}" for factor in self._answer.widening()[1])
            notes[0] += f" The interval is widened by {factors} for leverage."
        if self.failed:
            notes.append(f"{self.failed:,} replicates could not be balanced. They are NaN, and left out.")
        return Summary(
            f"Bootstrap: {effect_title(question)}", [self.table(), *notes, *self._answer.construction_notes()]
        )


def replicate_weights(solved: Solved, total: float, plan: Plan, cluster: Any) -> pd.DataFrame:
    prepared = solved.prepared
    check_memory(2 * plan.replicates * len(prepared.rows.data), f"{plan.replicates:,} columns of weights")
    clusters = read_clusters(solved, prepared.arms, cluster)
    refitted = plan.refit(solved, RefittedWeights(solved.method), None, clusters)
    weights = prepared.by_row(refitted)
    weights *= total
    weights[np.isnan(refitted[:, 0])] = np.nan
    return pd.DataFrame(
        weights.T, prepared.rows.data.index, pd.RangeIndex(plan.replicates, name="replicate"), copy=False
    )
