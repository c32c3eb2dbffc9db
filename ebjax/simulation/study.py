"""The results of a Monte Carlo study, and the measures of Morris, White and Crowther (2019)."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ebjax.errors import check_choice, check_level
from ebjax.inference.intervals import Evidence
from ebjax.report import inference_plots
from ebjax.report.axes import Axes
from ebjax.report.summary import Summary
from ebjax.runtime.machine import Vector

# `own` marks limits that the evidence does not give: a bootstrap's, or an estimator's own.
FIELDS = (*Evidence._fields, "low", "high", "own", "truth")
_FIRST = ["bias", "mse", "sd", "mean_se", "coverage", "failed", "bias_mcse", "mse_mcse", "coverage_mcse"]
RESERVED = {"estimator", "outcome", "replicate", "estimate", "se", "variance", *_FIRST}
_SHOWN = ["bias", "bias_mcse", "mse", "sd", "se_error", "coverage", "width", "power", "failed", "no_interval"]


class CellRecord(NamedTuple):
    values: dict[str, Any]
    variances: list[str]  # by estimator
    truth: list[float | None]  # by estimator and outcome; None if it comes with the sample
    replicates: int
    code: str  # a digest of what computes it


class Description(NamedTuple):
    """What a study is, in values that JSON can hold."""

    cells: list[CellRecord]
    outcomes: list[tuple[str, str]]  # each estimator, with each of its outcomes
    logged: list[str]  # the estimators of ratios, whose results are logs
    seed: int
    level: float

    def empty(self) -> tuple[list[Vector], list[Vector]]:
        """Room for each cell's results, and marks for the replicates that are done."""
        results = [np.full((cell.replicates, len(self.outcomes), len(FIELDS)), np.nan) for cell in self.cells]
        return results, [np.zeros(cell.replicates, bool) for cell in self.cells]


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """Every replicate's estimates, and their summary."""

    _description: Description
    _results: list[Vector]  # by cell: (replicates, outcomes, FIELDS)
    _done: list[Vector]

    @property
    def estimates(self) -> pd.DataFrame:
        """A row per cell, replicate, estimator and outcome; NaN where the estimator failed."""
        fields = dict(zip(FIELDS, np.concatenate(self._finished).transpose(2, 0, 1), strict=True))
        with np.errstate(over="ignore"):
            low, value, high = (
                np.where(self._logged, np.exp(fields[name]), fields[name])
                for name in ("low", "value", "high")
            )
        columns = {"estimate": value, "se": fields["se"], "ci_low": low, "ci_high": high}
        if None in self._description.cells[0].truth:
            columns["truth"] = fields["truth"]
        return self._labelled(columns, np.concatenate([np.flatnonzero(done) for done in self._done]))

    def summary(self, level: float | None = None) -> pd.DataFrame:
        """A row per cell, estimator and outcome, over the replicates that did not fail.

        Columns that end in `_mcse` are Monte Carlo standard errors. `variance` says where the standard
        errors came from, or why there are none. Ratios are judged on the log scale.
        """
        about = self._description
        check_level(level := about.level if level is None else level)
        outcomes = [outcome for _, outcome in about.outcomes]
        firsts, rows = [outcomes.index(outcome) for outcome in outcomes], []
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a column of NaN gives NaN
            for cell, results in zip(about.cells, self._finished, strict=True):
                *evidence, low, high, own, truth = np.moveaxis(results, -1, 0)
                if level != about.level:
                    low, high = np.where(own > 0, np.nan, Evidence(*evidence).limits(level))
                truth = truth if None in cell.truth else np.array(cell.truth)
                rows.append(
                    _measures(
                        evidence[0],
                        evidence[1],
                        low,
                        high,
                        np.where(self._logged, np.log(truth), truth),
                        firsts,
                    )
                )
        names = [*_FIRST, *(name for name in rows[0] if name not in _FIRST)]
        estimators = list(dict.fromkeys(name for name, _ in about.outcomes))
        variances = [
            [cell.variances[estimators.index(name)] for name, _ in about.outcomes] for cell in about.cells
        ]
        return self._labelled(
            {name: np.array([row[name] for row in rows]) for name in names}
            | {"variance": np.array(variances)}
        )

    def plot(self, measure: str = "bias", outcome: str | None = None, ax: Axes | None = None) -> Axes:
        """One measure of each estimator in each cell, for one outcome or all."""
        about, table = self._description, self.summary()
        references = {"bias": 0.0, "coverage": about.level, "se_error": 0.0, "power": 1 - about.level}
        check_choice("measure", measure, [*references, "mse", "sd", "width"])
        check_choice("outcome", outcome, [None, *table["outcome"].unique()])
        table = table if outcome is None else table[table["outcome"] == outcome]
        varying = [
            name for name in [*about.cells[0].values, "outcome"] if table[name].nunique(dropna=False) > 1
        ]
        labels = [", ".join(f"{name} {row[name]}" for name in varying) for row in table.to_dict("records")]
        values, errors = (
            table.assign(_cell=labels)
            .pivot(index="_cell", columns="estimator", values=self._spelt(name))
            .loc[list(dict.fromkeys(labels)), table["estimator"].unique()]
            for name in (measure, f"{measure}_mcse")
        )
        return inference_plots.study(values, errors, measure, references.get(measure), ax)

    @property
    def _finished(self) -> list[Vector]:
        return [
            results if done.all() else results[done]
            for results, done in zip(self._results, self._done, strict=True)
        ]

    @property
    def _logged(self) -> Vector:
        return np.array([name in self._description.logged for name, _ in self._description.outcomes])

    def _spelt(self, column: str) -> str:
        """A result gives way to an axis of the grid that has its name."""
        return column + "_" * (column in self._description.cells[0].values)

    def _labelled(self, columns: dict[str, Vector], replicates: Vector | None = None) -> pd.DataFrame:
        """From arrays of cells, or of all their `replicates`, by outcomes."""
        about, size = self._description, len(self._description.outcomes)
        counts = size * np.array([1 if replicates is None else done.sum() for done in self._done])
        table = pd.DataFrame([cell.values for cell in about.cells], range(len(counts)))
        table = table.iloc[np.repeat(np.arange(len(counts)), counts)].reset_index(drop=True)
        if replicates is not None:
            table["replicate"] = np.repeat(replicates, size)
        labels = pd.DataFrame(about.outcomes, columns=["estimator", "outcome"]).iloc[
            np.arange(len(table)) % size
        ]
        results = pd.DataFrame({self._spelt(name): values.ravel() for name, values in columns.items()})
        return pd.concat([table, labels.reset_index(drop=True), results], axis=1)

    def _describe(self) -> Summary:
        about, table = self._description, self.summary()
        used = table.groupby("variance", sort=False)["estimator"].unique()
        notes = [
            f"Variance for {', '.join(map(str, names))}: {variance}." for variance, names in used.items()
        ]
        if about.logged:
            notes.append(f"On the log scale: {', '.join(about.logged)}.")
        if table[self._spelt("no_interval")].any():
            notes.append("Coverage, width and power leave out the replicates with no interval.")
        done, wanted = sum(marks.sum() for marks in self._done), sum(map(len, self._done))
        size = " or ".join(f"{count:,}" for count in sorted({cell.replicates for cell in about.cells}))
        title = f"Simulation study: {size} replicates a cell, seed {about.seed}"
        if done < wanted:
            title = f"Unfinished simulation study: {done:,} of {wanted:,} replicates, seed {about.seed}"
            notes.append("Run the study again to finish it, if it is not running.")
        shown = [*about.cells[0].values, "estimator", "outcome", *map(self._spelt, _SHOWN)]
        return Summary(title, [table[shown].set_axis([""] * len(table)), *notes])

    def __repr__(self) -> str:
        return self._describe().text()

    def _repr_html_(self) -> str:
        return self._describe().html()


def _measures(
    estimates: Vector, se: Vector, low: Vector, high: Vector, truth: Vector, firsts: list[int]
) -> dict[str, Vector]:
    """Over the first axis. `firsts` says which column has each one's outcome from the first estimator."""
    errors = np.where(np.isfinite(estimates), estimates - truth, np.nan)
    se, unknown = np.where(np.isnan(errors), np.nan, se), np.isnan(errors) | np.isnan(low) | np.isnan(high)
    measures = {
        "failed": np.isnan(errors).sum(axis=0),
        "no_interval": (unknown & ~np.isnan(errors)).sum(axis=0),
    }

    def average(name: str, values: Vector) -> None:
        measures[name] = np.nanmean(values, axis=0)
        measures[f"{name}_mcse"] = np.nanstd(values, axis=0, ddof=1) / np.sqrt(
            (~np.isnan(values)).sum(axis=0)
        )

    for name, values in ("bias", errors), ("mse", errors**2), ("mean_se", se):
        average(name, values)
    for name, values in {
        "coverage": (low <= truth) & (truth <= high),
        "unbiased_coverage": (low <= truth + measures["bias"]) & (truth + measures["bias"] <= high),
        "power": (low > 0) | (high < 0),
        "width": high - low,
    }.items():
        average(name, np.where(unknown, np.nan, values))

    count, sd, variance = (
        len(errors) - measures["failed"],
        np.nanstd(errors, axis=0, ddof=1),
        np.nanmean(se**2, axis=0),
    )
    ratio, precision = np.sqrt(variance) / sd, (sd[firsts] / sd) ** 2
    noise = np.nanvar(se**2, axis=0, ddof=1) / (4 * (~np.isnan(se)).sum(axis=0) * variance**2)
    scores = (errors - measures["bias"]) / sd
    correlation = np.nanmean(scores * scores[:, firsts], axis=0) * count / (count - 1)
    return measures | {
        "sd": sd,
        "sd_mcse": sd / np.sqrt(2 * (count - 1)),
        "se_error": ratio - 1,
        "se_error_mcse": ratio * np.sqrt(noise + 1 / (2 * (count - 1))),
        "precision": precision - 1,
        "precision_mcse": 2 * precision * np.sqrt(np.maximum(1 - correlation**2, 0) / (count - 1)),
        "replicates": np.full(len(sd), len(errors)),
    }
