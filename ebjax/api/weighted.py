"""What every weighted sample offers, whether balanced, matched or calibrated."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ebjax.api.balance_table import balance_table
from ebjax.api.bootstrap import Plan, replicate_weights
from ebjax.api.predict import predict
from ebjax.api.solved import Solved
from ebjax.errors import DataError, check_choice, listing
from ebjax.frames.columns import Categories, Vector
from ebjax.frames.scales import arm_rows
from ebjax.frames.term import centring_notes
from ebjax.report import balance_plots
from ebjax.report.summary import Printable, Summary

_MOST_TERMS_SHOWN = 40


@dataclass(frozen=True, eq=False, repr=False)
class WeightedSample(Printable):
    _solved: Solved
    _title: str
    _total: float  # what each arm's weights sum to
    _notes: tuple[str, ...] = ()
    _targets: Vector | None = None  # published figures, if calibrated

    @property
    def weights(self) -> pd.Series:
        """The final weights on the data's index, sampling weights included. Rows not used have 0."""
        prepared = self._solved.prepared
        values = prepared.by_row(self._solved.shares * self._total)
        return pd.Series(values, prepared.rows.data.index, name="weight", copy=False)

    @property
    def multipliers(self) -> Any:
        """By term: weights are proportional to q exp(-terms . multipliers), and a redundant term's is 0.

        A Series; or a DataFrame with a column for each arm or stratum, if several were balanced.
        """
        solved, prepared = self._solved, self._solved.prepared
        if not solved.is_entropy:
            raise DataError(
                "Only entropy balancing has multipliers. This fit has propensity scores, in .scores."
            )
        columns = {}
        for stratum, arm, root in solved.roots():
            level = prepared.arms.levels[arm]
            key = level if prepared.strata is None else (prepared.strata.levels[stratum], level)
            columns[key] = (root.multipliers + root.boundary.multipliers)[: len(prepared.terms)]
        table = pd.DataFrame(columns, pd.Index(prepared.names, name="term"))
        return table.iloc[:, 0].rename("multiplier") if len(columns) == 1 else table

    def balance_table(self) -> pd.DataFrame:
        """By term: means, standardised differences, variance ratios and KS distances, before and after."""
        return balance_table(self._solved, self._targets)

    def predict(self, rows: Any) -> pd.Series:
        """The weights that new rows would have, on the scale of `weights`, without refitting."""
        return predict(self._solved, rows) * self._total

    def replicate_weights(
        self, replicates: int = 200, seed: int = 0, *, kind: str = "bayesian", cluster: Any = None
    ) -> pd.DataFrame:
        """A column of refitted weights for each bootstrap replicate; NaN for one that failed.

        Fit any other model once per column: the spread of its estimates counts the weights as estimated.
        """
        return replicate_weights(self._solved, self._total, Plan(replicates, seed, kind), cluster)

    def plot_balance(self, ax: Any = None) -> Any:
        """A Love plot: each term's imbalance before and after weighting."""
        table = balance_table(self._solved, self._targets, shape=False)
        label = (
            "correlation with the dose" if "correlation_after" in table else "standardised mean difference"
        )
        return balance_plots.love(table.iloc[:, -2], table.iloc[:, -1], label, ax)

    def plot_weights(self, ax: Any = None) -> Any:
        """The distribution of the weights in each reweighted arm."""
        arms, weights = self._solved.prepared.arms, self._solved.weights
        groups = {
            arms.describe(a): weights[arms.codes == a] for a in range(len(arms.levels)) if a != arms.focal
        }
        return balance_plots.weight_distribution(groups, ax)

    def plot_covariate(self, name: str, ax: Any = None) -> Any:
        """One covariate's distribution in each arm, before and after weighting."""
        prepared = self._solved.prepared
        check_choice("name", name, prepared.covariates)
        variable = prepared.rows.covariates[name]
        values, levels = variable[:2] if isinstance(variable, Categories) else (variable, None)
        known = ~np.isnan(values) if levels is None else values >= 0
        groups = {}
        for arm, everyone in enumerate(arm_rows(prepared)):
            rows, label = everyone[known[everyone]], prepared.arms.describe(arm)
            if arm != prepared.arms.focal:
                groups[f"{label}, before"] = values[rows], prepared.sampling[rows]
                label += ", after"
            groups[label] = values[rows], self._solved.weights[rows]
        return balance_plots.distributions(name, groups, levels, ax)

    def _groups(self) -> pd.DataFrame:
        solved, arms = self._solved, self._solved.prepared.arms
        weights = [solved.weights[rows] for rows in arm_rows(solved.prepared)]
        columns = {
            "rows": [len(part) for part in weights],
            "ess": solved.ess,
            "largest_share": [part.max() / part.sum() for part in weights],
            "zero_weights": [int(np.sum(part == 0)) for part in weights],
        }
        return pd.DataFrame(
            columns, [f"{arms.name} = {level}" for level in arms.levels] if len(weights) > 1 else ["all"]
        )

    def _describe(self) -> Summary:
        table, notes = balance_table(self._solved, self._targets, shape=False), self._all_notes()
        if len(table) > _MOST_TERMS_SHOWN:
            notes.insert(0, f"Shown: the {_MOST_TERMS_SHOWN} of {len(table):,} terms least balanced before.")
            table = table.iloc[np.sort(np.argsort(-table.iloc[:, -2].abs().to_numpy())[:_MOST_TERMS_SHOWN])]
        if len(self._solved.prepared.arms.levels) > 1:
            table = table.drop(columns=table.filter(regex="^mean_.*_after$").columns)
            table = table.rename(
                columns=lambda name: name.removesuffix("_before") if name.startswith("mean_") else name
            )
        return Summary(self._title, [self._groups(), table, *notes])

    def _all_notes(self) -> list[str]:
        prepared = self._solved.prepared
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
        solved, prepared = self._solved, self._solved.prepared
        if not solved.is_entropy or solved.design.tolerance is not None:
            return []
        dropped = np.all([root.geometry.whitening.scale == 0 for *_, root in solved.roots()], axis=0)
        plain = [term for term, gone in zip(prepared.terms, dropped, strict=False) if gone]
        return [term.name for term in plain if not set(term.covariates) & prepared.encoding.levels.keys()]
