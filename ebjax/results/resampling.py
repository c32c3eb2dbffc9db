"""Running a fit's bootstrap, in which every replicate refits the targets and the weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array

from ebjax.errors import DataError, InfeasibleError, check_choice, check_count, listing
from ebjax.inference.bootstrap import Replicates, Resample
from ebjax.inference.intervals import MOST_FAILED
from ebjax.inference.sampling import KINDS, Sampling
from ebjax.results.diagnosis import conflict
from ebjax.results.weighting import Weighting
from ebjax.runtime import batch
from ebjax.runtime.machine import Vector
from ebjax.runtime.programs import Tree
from ebjax.weights.weigher import Weights

if TYPE_CHECKING:
    from distributed import Client

MOST_REPLICATES = 10**8


@dataclass(frozen=True)
class Plan:
    replicates: int = 2000
    seed: int = 0
    kind: str = "bayesian"

    def __post_init__(self) -> None:
        check_count("replicates", self.replicates, 1, MOST_REPLICATES)
        check_count("seed", self.seed, 0)
        check_choice("kind", self.kind, KINDS)

    def run(
        self,
        weighting: Weighting,
        sampling: Sampling,
        function: Callable[[Tree, Weights], Array],
        shared: Tree,
        client: Client | None = None,
    ) -> Vector:
        """`function(shared, weights)` of every replicate; an error if so many fail that the rest would mislead."""
        weigher, data = weighting.weigher, weighting.data
        if not weigher.smooth:
            raise DataError("The bootstrap is not valid for matching. Use the Abadie-Imbens se of effect().")
        start, seed = weigher.start_for_batches(data, weighting.fitted), np.uint64(int(self.seed) % 2**64)
        resample = Resample(weigher, data, start, sampling, self.kind, seed)
        width = sum(leaf.size for leaf in jax.tree.leaves(data.terms)) // len(data.sampling)
        job = batch.Job(Replicates(function), (resample, shared), len(data.sampling), width)
        results = batch.run(job, self.replicates, "Bootstrap", client)
        failed = ~np.isfinite(results.reshape(self.replicates, -1)).all(axis=1)
        if failed.mean() > MOST_FAILED:
            raise self._too_many_failed(weighting, resample, np.flatnonzero(failed))
        results[failed] = np.nan
        return results

    def _too_many_failed(self, weighting: Weighting, resample: Resample, failed: Vector) -> InfeasibleError:
        refits = [weighting.refit(**resample.drawn(index)._asdict()) for index in failed[:5]]
        unbalanced = [refit for refit in refits if not refit.converged and weighting.weigher.has_targets]
        terms = list(dict.fromkeys(term for refit in unbalanced for term in conflict(refit)[0]))
        cause, remedy = (
            f"could not balance {listing(terms)}",
            "Drop or coarsen those terms, or allow a tolerance",
        )
        if terms and weighting.data.bounded:
            cause, remedy = (
                f"{cause} within the limits on the weights",
                "Widen those limits, or allow a tolerance",
            )
        if not terms:
            cause = "had no finite estimate, for want of overlap or of events"
            remedy = "Coarsen rare levels, or use the interval of effect()"
        bayesian = ', or use kind="bayesian", which never loses a row' if self.kind == "multinomial" else ""
        return InfeasibleError(
            f"{len(failed):,} of {self.replicates:,} bootstrap replicates {cause}. An interval from the rest "
            f"would be biased, so none is given. {remedy}{bayesian}.",
            terms,
        )
