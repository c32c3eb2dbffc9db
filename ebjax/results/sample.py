"""What every weighted sample offers, whether balanced, matched or calibrated."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError, check_choice, listing
from ebjax.frames.columns import Categories, Vector
from ebjax.frames.scales import arm_rows
from ebjax.frames.term import centring_notes
from ebjax.inference.bootstrap import shares_of
from ebjax.report import balance_plots
from ebjax.report.axes import Axes
from ebjax.report.summary import Printable, Summary
from ebjax.results.balance_table import balance_table
from ebjax.results.beyond_means import beyond_means
from ebjax.results.predict import predict
from ebjax.results.question import read_sampling
from ebjax.results.resampling import Plan
from ebjax.results.weighting import Weighting
from ebjax.runtime.machine import check_memory

_MOST_TERMS_SHOWN, _WORST_SHOWN = 40, 15


@dataclass(frozen=True, eq=False, repr=False)
class WeightedSample(Printable):
    _weighting: Weighting
    _title: str
    _notes: tuple[str, ...] = ()
    _targets: Vector | None = None  # (groups, terms): published figures, if calibrated

    @property
    def weights(self) -> pd.Series:
        """The final weights on the data's index, sampling weights included. Rows not used have 0."""
        prepared = self._weighting.prepared
        values = prepared.by_row(self._weighting.shares * self._weighting.size)
        return pd.Series(values, prepared.rows.data.index, name="weight", copy=False)

    @property
    def multipliers(self) -> Any:
        """By term: weights are proportional to q exp(-terms . multipliers), and a redundant term's is 0.

        A Series; or a DataFrame with a column for each arm or group, if several were balanced.
        """
        weighting, prepared = self._weighting, self._weighting.prepared
        if not weighting.weigher.has_targets:
            raise DataError(
                "Only entropy balancing has multipliers. This fit has propensity scores, in .scores."
            )
        columns = {}
        for group, arm, root in weighting.roots():
            level = prepared.arms.levels[arm]
            key = level if prepared.groups is None else (prepared.groups.levels[group], level)
            columns[key] = prepared.written.narrow(root.multipliers + root.boundary.multipliers)
        table = pd.DataFrame(columns, pd.Index(prepared.names, name="term"))
        return table.iloc[:, 0].rename("multiplier") if len(columns) == 1 else table

    def balance_table(self, also: Any = None, by: Any = None) -> pd.DataFrame:
        """By term, before and after: means, standardised differences, variance ratios and KS distances.

        `outside` is the share of an arm's weight beyond the target population's range.

        Args:
            also: Further terms to check, as the right side of a formula or a list of columns.
            by: A column, or a list of them, within whose levels to check.
        """
        return balance_table(self._weighting, self._targets, True, also, by)

    def predict(self, rows: Any) -> pd.Series:
        """The weights that new rows would have, on the scale of `weights`, without refitting."""
        return predict(self._weighting, rows) * self._weighting.size

    def replicate_weights(
        self,
        replicates: int = 200,
        seed: int = 0,
        *,
        kind: str = "bayesian",
        cluster: Any = None,
        strata: Any = None,
    ) -> pd.DataFrame:
        """A column of refitted weights for each bootstrap replicate; NaN for one that failed.

        Fit any other model once per column: the spread of its estimates counts the weights as estimated.
        """
        weighting, prepared, plan = self._weighting, self._weighting.prepared, Plan(replicates, seed, kind)
        check_memory(2 * replicates * len(prepared.rows.data), f"{replicates:,} columns of weights")
        refitted = plan.run(
            weighting, read_sampling(weighting, prepared.arms, cluster, strata), shares_of, None
        )
        weights = prepared.by_row(refitted)
        weights *= np.where(np.isnan(refitted[:, :1]), np.nan, weighting.size)
        return pd.DataFrame(
            weights.T, prepared.rows.data.index, pd.RangeIndex(replicates, name="replicate"), copy=False
        )

    def plot_balance(self, ax: Axes | None = None) -> Axes:
        """A Love plot: each term's imbalance before and after weighting."""
        table = balance_table(self._weighting, self._targets, shape=False)
        label = (
            "correlation with the dose" if "correlation_after" in table else "standardised mean difference"
        )
        return balance_plots.love(table.iloc[:, -2], table.iloc[:, -1], label, ax)

    def plot_weights(self, ax: Axes | None = None) -> Axes:
        """The distribution of the weights in each reweighted arm."""
        arms, weights = self._weighting.prepared.arms, self._weighting.by_row
        groups = {
            arms.describe(a): weights[arms.codes == a]
            for a in range(len(arms.levels))
            if self._weighting.weigher.reweights(a)
        }
        return balance_plots.weight_distribution(groups, ax)

    def plot_covariate(self, name: str, ax: Axes | None = None) -> Axes:
        """One covariate's distribution in each arm, before and after weighting."""
        prepared = self._weighting.prepared
        check_choice("name", name, prepared.covariates)
        variable = prepared.rows.covariates[name]
        values, levels = variable[:2] if isinstance(variable, Categories) else (variable, None)
        known = ~np.isnan(values) if levels is None else values >= 0
        groups = {}
        for arm, everyone in enumerate(arm_rows(prepared)):
            rows, label = everyone[known[everyone]], prepared.arms.describe(arm)
            if self._weighting.weigher.reweights(arm):
                groups[f"{label}, before"] = values[rows], prepared.sampling[rows]
                label += ", after"
            groups[label] = values[rows], self._weighting.by_row[rows]
        return balance_plots.distributions(name, groups, levels, ax)

    def _groups(self) -> pd.DataFrame:
        weighting, arms = self._weighting, self._weighting.prepared.arms
        weights = [weighting.by_row[rows] for rows in arm_rows(weighting.prepared)]
        columns = {
            "rows": [len(part) for part in weights],
            "ess": weighting.ess,
            "largest_share": [part.max() / part.sum() for part in weights],
            "zero_weights": [int(np.sum(part == 0)) for part in weights],
        }
        return pd.DataFrame(
            columns, [f"{arms.name} = {level}" for level in arms.levels] if len(weights) > 1 else ["all"]
        )

    def _describe(self) -> Summary:
        table, notes = balance_table(self._weighting, self._targets, shape=False), self._all_notes()
        if len(table) > _MOST_TERMS_SHOWN:
            gaps = table.iloc[:, -2:].abs().to_numpy().T.round(6)
            notes.insert(
                0,
                f"Shown: the {_WORST_SHOWN} least balanced of {len(table):,} terms. balance_table() has all.",
            )
            table = table.iloc[np.sort(np.lexsort(-gaps)[:_WORST_SHOWN])]
        if len(self._weighting.prepared.arms.levels) > 1:
            table = table.drop(columns=table.filter(regex="^mean_.*_after$").columns)
            table = table.rename(
                columns=lambda name: name.removesuffix("_before") if name.startswith("mean_") else name
            )
        return Summary(self._title, [self._groups(), table, *self._shapes(), *notes])

    def _shapes(self) -> list[pd.DataFrame | str]:
        found = beyond_means(self._weighting)
        return ["After weighting, beyond the means:", *found] if found else []

    def _all_notes(self) -> list[str]:
        prepared = self._weighting.prepared
        notes = [*prepared.rows.notes, *self._notes, *centring_notes(prepared.terms)]
        if prepared.encoding.levels:
            notes.append(f"Taken as categories: {', '.join(prepared.encoding.levels)}.")
        if prepared.rows.incomplete:
            notes.append(
                f"Missing values have their own indicator in: {', '.join(prepared.rows.incomplete)}."
            )
        if redundant := self._redundant():
            notes.append(
                f"Constant or implied by earlier terms, and so balanced with them: {listing(redundant)}."
            )
        for arm, (_, group) in enumerate(self._groups().iterrows()):
            if group.ess < 0.1 * group.rows or group.largest_share > max(0.1, 5 / group.rows):
                notes.append(
                    f"Caution: a few of the {prepared.arms.describe(arm)} hold much of the weight. The ESS is "
                    f"{group.ess:,.1f} of {group.rows:,.0f}, and the largest share is {group.largest_share:.1%}."
                )
        return notes

    def _redundant(self) -> list[str]:
        """Leaving aside levels and their products, of which one is always implied."""
        weighting, prepared = self._weighting, self._weighting.prepared
        if not weighting.weigher.has_targets or weighting.data.tolerance is not None:
            return []
        dropped = np.all(
            [
                prepared.written.narrow(~root.geometry.whitening.kept & (root.boundary.multipliers == 0))
                for *_, root in weighting.roots()
            ],
            axis=0,
        )
        plain = [term for term, gone in zip(prepared.terms, dropped, strict=False) if gone]
        return [term.name for term in plain if not set(term.covariates) & prepared.encoding.levels.keys()]
