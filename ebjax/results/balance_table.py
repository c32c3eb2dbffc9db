"""The balance table: each term's distribution by arm, before and after weighting."""

from typing import Any

import numpy as np
import pandas as pd

from ebjax.frames.columns import Vector, is_binary
from ebjax.frames.scales import arm_rows, moments, standard_deviation, standard_deviations
from ebjax.frames.term import Below
from ebjax.results.weighting import Weighting
from ebjax.runtime.machine import threaded

_WHEN = ("before", "after")


def balance_table(weighting: Weighting, targets: Vector | None = None, shape: bool = True) -> pd.DataFrame:
    """`shape` adds variance ratios and Kolmogorov-Smirnov distances."""
    prepared = weighting.prepared
    if len(prepared.arms.levels) == 1:
        return _dose_table(weighting) if targets is None else _calibration_table(weighting, targets)
    members, contrasts = arm_rows(prepared), np.array(prepared.arms.coefficients)
    pairs = list(zip(contrasts.argmax(axis=1), contrasts.argmin(axis=1), strict=True))
    shares = [
        [mass / mass.sum() for mass in (prepared.sampling[rows], weighting.by_row[rows])] for rows in members
    ]
    labels = ["control", "treated"] if len(members) == 2 else prepared.arms.levels

    def describe(j: int) -> dict[str, float]:
        values = prepared.terms[j].values(prepared.variables)
        binary, parts = (
            is_binary(values),
            [values.take(rows, mode="clip").astype(float, copy=False) for rows in members],
        )
        means, variances = np.array(
            [
                [moments(part, share, binary) for share in both]
                for part, both in zip(parts, shares, strict=True)
            ]
        ).T
        deviation = standard_deviation(variances[0].tolist(), prepared.arms.focal)
        row = {
            f"mean_{label}_{when}": means[time, arm]
            for time, when in enumerate(_WHEN)
            for arm, label in reversed(list(enumerate(labels)))
        }
        measures = {"smd": [(means[:, a] - means[:, b]) / deviation for a, b in pairs]}
        if shape:
            with np.errstate(divide="ignore", invalid="ignore"):
                ratios = [np.log(variances[:, a] / variances[:, b]) for a, b in pairs]
                span = (float(values.max()) - float(values.min()) or 1.0) if binary else 1.0
            measures["variance_ratio"] = [np.full(2, np.nan)] if binary else ratios
            measures["ks"] = [
                np.abs(means[:, a] - means[:, b]) / span
                if binary
                else _ks(parts[a], shares[a], parts[b], shares[b])
                for a, b in pairs
            ]
        for name, by_pair in measures.items():
            for when, figures in zip(_WHEN, np.array(by_pair).T, strict=True):
                worst = figures[np.argmax(np.abs(figures))]
                row[f"{name}_{when}"] = np.exp(worst) if name == "variance_ratio" else worst
        return row

    rows = threaded(describe, range(len(prepared.terms)), len(prepared.terms) * len(prepared.rows))
    return pd.DataFrame(rows, pd.Index(prepared.names, name="term"))


def _ks(first: Vector, first_shares: list[Vector], second: Vector, second_shares: list[Vector]) -> Vector:
    """The exact Kolmogorov-Smirnov distance under each pair of weights.

    A histogram gives the gap at every bin's edge and bounds it inside, so only the few bins that could
    hold the maximum are sorted.
    """
    bins = max((len(first) + len(second)) // 64, 1)
    sample = np.concatenate([part[:: len(part) // 100 + 1] for part in (first, second)])
    low, high = np.sort(sample)[[len(sample) // 100, -1 - len(sample) // 100]]
    scale = bins / (high - low) if high > low else 0.0
    codes = [((np.clip(part, low, high) - low) * scale).astype(np.intp) for part in (first, second)]
    distances = []
    for shares in zip(first_shares, second_shares, strict=True):
        up, down = (np.bincount(code, share, bins + 1) for code, share in zip(codes, shares, strict=True))
        after = np.cumsum(up - down)
        before = after - (up - down)
        at_edges = np.abs(after).max()
        open_bins = np.maximum(before + up, down - before) > at_edges
        a, b = (np.flatnonzero(open_bins.take(code, mode="clip")) for code in codes)
        distinct, one, position = np.unique(
            np.concatenate([first[a], second[b]]), return_index=True, return_inverse=True
        )
        steps = np.bincount(position, np.concatenate([shares[0][a], -shares[1][b]]), len(distinct))
        skipped = np.cumsum(np.where(open_bins, 0.0, up - down))[
            np.concatenate([codes[0][a], codes[1][b]])[one]
        ]
        distances.append(np.abs(np.cumsum(steps) + skipped).max(initial=at_edges))
    return np.array(distances)


def _means(weighting: Weighting) -> Any:
    """Each term's mean in the one sample, before and after."""
    prepared = weighting.prepared
    shares = np.stack([prepared.sampling / prepared.sampling.sum(), weighting.by_row])
    return np.array([shares @ prepared.values(j) for j in range(len(prepared.terms))]).T


def _calibration_table(weighting: Weighting, targets: Vector) -> pd.DataFrame:
    """A target that is only a ceiling or a floor has no imbalance on its allowed side."""
    means, deviations = _means(weighting), standard_deviations(weighting.prepared)
    sides = np.array([term.side if isinstance(term, Below) else 0 for term in weighting.prepared.terms])
    gaps = np.where((means - targets) * sides > 0, 0.0, means - targets) / deviations
    columns = {"target": targets, "mean_before": means[0], "mean_after": means[1]}
    columns |= {"smd_before": gaps[0], "smd_after": gaps[1]}
    return pd.DataFrame(columns, pd.Index(weighting.prepared.names, name="term"))


def _dose_table(weighting: Weighting) -> pd.DataFrame:
    """The products are centred on means that the weights keep, so their means are covariances."""
    means, deviations, names = (
        _means(weighting),
        standard_deviations(weighting.prepared),
        weighting.prepared.names,
    )
    own = slice(1, 1 + len(names) // 2)
    correlations = means[:, own.stop :] / (deviations[0] * deviations[own])
    columns = ["mean_before", "mean_after", "correlation_before", "correlation_after"]
    return pd.DataFrame(
        np.vstack([means[:, own], correlations]).T, pd.Index(names[own], name="term"), columns
    )
