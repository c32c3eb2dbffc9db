"""The balance table: each term's distribution by arm, before and after weighting."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ebjax.frames.columns import Vector, is_binary
from ebjax.frames.covariates import indicator_name
from ebjax.frames.prepare import Prepared, level_index, read_described
from ebjax.frames.scales import (
    arm_rows,
    deviations_from,
    moments,
    plain_deviations,
    share_variance,
    standard_deviations,
)
from ebjax.frames.term import Level, Term
from ebjax.frames.term_values import Coded
from ebjax.results.weighting import Weighting

_WHEN = ("before", "after")


def balance_table(
    weighting: Weighting,
    targets: Vector | None = None,
    shape: bool = True,
    also: Any = None,
    by: Any = None,
    shown: Prepared | None = None,
) -> pd.DataFrame:
    """`targets` are published figures, by group. `shape` adds what compares the arms beyond their means.

    `shown` has terms to describe in place of the fit's own.
    """
    prepared, weights = weighting.prepared, weighting.by_row
    shown = shown or (
        replace(prepared, terms=prepared.terms[prepared.covariate_terms])
        if prepared.dose_moments
        else prepared
    )
    with_gaps: list[tuple[list[Term], Vector]] = []
    if also is not None:
        further, gaps = read_described(prepared, also)
        joined = shown.regressors.joined(further)
        with_gaps = _by_known_rows(joined.terms[len(shown.terms) :], gaps)
        shown = replace(shown, terms=joined.terms, variables=dict(joined.variables))

    def table(members: list[Vector]) -> pd.DataFrame:
        found = _describe(shown, members, weights, targets, shape)
        for terms, known in with_gaps:
            part = replace(shown, terms=terms)
            seen = [rows[known[rows]] for rows in members]
            if all(weights[rows].any() for rows in seen):
                # These terms were not balanced, so they have no targets.
                no_targets = None if targets is None else targets[:, :0]
                found.loc[part.names] = _describe(part, seen, weights, no_targets, shape)
            else:
                found.loc[part.names] = np.nan
        return found

    if by is None:
        return table(arm_rows(prepared))
    (name, groups), arms = prepared.rows.categories(by, "by"), arm_rows(prepared)
    parts = [[rows[groups.codes[rows] == code] for rows in arms] for code in range(len(groups.levels))]
    whole = [code for code, members in enumerate(parts) if all(weights[rows].any() for rows in members)]
    tables = {code: table(parts[code]) for code in whole}
    empty = table(arms) * np.nan if len(whole) < len(parts) else None
    levels = level_index(groups.levels, name)
    return pd.concat([tables.get(code, empty) for code in range(len(parts))], keys=levels, names=levels.names)


def _by_known_rows(terms: list[Term], gaps: dict[str, Vector]) -> list[tuple[list[Term], Vector]]:
    """The terms that are unknown in some rows, in sets that are known in the same rows, and those rows."""
    sets: dict[tuple[str, ...], list[Term]] = {}
    for term in terms:
        # The indicator of a column's gaps is known in every row, and so are its levels, of which the gaps are one.
        levels_of = term.variables if isinstance(term, Level) else ()
        unknown = tuple(
            name
            for name in term.covariates
            if name in gaps and name not in levels_of and term.name != indicator_name(name)
        )
        if unknown:
            sets.setdefault(unknown, []).append(term)
    return [(alike, ~np.logical_or.reduce([gaps[name] for name in names])) for names, alike in sets.items()]


def _describe(
    shown: Prepared, members: list[Vector], weights: Vector, targets: Vector | None, shape: bool
) -> pd.DataFrame:
    """The table of these `members` of each arm."""
    shares = [[mass[rows] / mass[rows].sum() for mass in (shown.sampling, weights)] for rows in members]
    if len(members) > 1:
        columns = _compare_arms(shown, members, shares, shape)
    elif targets is None:
        columns = _against_dose(shown, members[0], shares[0])
    else:
        # A part of a group has no targets of its own, so it is compared with those of the groups it lies in.
        groups = np.zeros(len(weights), int) if shown.groups is None else shown.groups.codes
        pooled = np.bincount(groups[members[0]], shares[0][1], len(targets)) @ targets
        columns = _against_targets(shown, members[0], shares[0], pooled)
    return pd.DataFrame(columns, pd.Index(shown.names, name="term"))


def _compare_arms(
    prepared: Prepared, members: list[Vector], shares: list[list[Vector]], shape: bool
) -> dict[str, Vector]:
    """With more than two arms, each measure is that of the worst pair."""
    arms, focal, contrasts = len(members), prepared.arms.focal, np.array(prepared.arms.coefficients)
    first, second = contrasts.argmax(axis=1), contrasts.argmin(axis=1)

    def of_column(values: Vector) -> Vector:
        """(means and variances by arm, then distances by pair, then the weight outside; before and after)"""
        binary, parts = is_binary(values), [values.take(rows, mode="clip") for rows in members]
        means, variances = np.moveaxis(
            np.array(
                [
                    [moments(part, share, bessel=not binary) for share in both]
                    for part, both in zip(parts, shares, strict=True)
                ]
            ),
            -1,
            0,
        )
        if binary or not shape:
            span = (np.ptp(values) or 1.0) if shape else 1.0
            return np.vstack([means, variances, np.abs(means[first] - means[second]) / span, [np.nan] * 2])
        distances = [
            _ks(parts[a], shares[a], parts[b], shares[b]) for a, b in zip(first, second, strict=True)
        ]
        lows, highs = np.array([(part.min(), part.max()) for part in parts]).T
        low, high = (lows.max(), highs.min()) if focal is None else (lows[focal], highs[focal])
        beyond = [np.flatnonzero((part < low) | (part > high)) for part in parts]
        outside = [[share[rows].sum() for share in both] for rows, both in zip(beyond, shares, strict=True)]
        return np.vstack([means, variances, distances, np.max(outside, axis=0)])

    def of_levels(coded: Coded) -> Vector:
        means = np.array(
            [[coded.sums(share, rows) for share in both] for rows, both in zip(members, shares, strict=True)]
        )
        return np.concatenate(
            [means, share_variance(means), np.abs(means[first] - means[second]), means[:1] * np.nan]
        )

    means, variances, distances, (outside,) = np.split(
        prepared.regressors.describe(of_column, of_levels, len(prepared.rows)), [arms, 2 * arms, -1]
    )

    def worst(by_pair: Vector) -> Vector:
        return np.take_along_axis(by_pair, np.abs(by_pair).argmax(axis=0)[None], 0)[0]

    labels = ["control", "treated"] if arms == 2 else prepared.arms.levels
    columns = {
        f"mean_{labels[arm]}_{when}": means[arm, time]
        for time, when in enumerate(_WHEN)
        for arm in reversed(range(arms))
    }
    measures = {"smd": worst(means[first] - means[second]) / deviations_from(variances[:, 0], focal)}
    if shape:
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.exp(worst(np.log(variances[first] / variances[second])))
        measures |= {
            "variance_ratio": np.where(np.isnan(outside), np.nan, ratios),
            "ks": worst(distances),
            "outside": outside,
        }
    return columns | {
        f"{name}_{when}": both[time] for name, both in measures.items() for time, when in enumerate(_WHEN)
    }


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


def _against_targets(
    prepared: Prepared, rows: Vector, shares: list[Vector], targets: Vector
) -> dict[str, Vector]:
    """A target that is only a ceiling or a floor has no imbalance on its allowed side."""
    means, sides = prepared.regressors.sums(shares, rows), np.array([term.side for term in prepared.terms])
    targets = np.append(targets, [np.nan] * (len(sides) - len(targets)))
    gaps = np.where((means - targets) * sides > 0, 0.0, means - targets) / standard_deviations(
        prepared, [rows]
    )
    return {
        "target": targets,
        "mean_before": means[0],
        "mean_after": means[1],
        "smd_before": gaps[0],
        "smd_after": gaps[1],
    }


def _against_dose(prepared: Prepared, rows: Vector, shares: list[Vector]) -> dict[str, Vector]:
    """Pearson's correlation under each set of weights. A constant term has none, and shows 0."""
    dose = np.asarray(prepared.variables[prepared.arms.name])[rows]
    means = {}
    correlations = {}
    for when, share in zip(_WHEN, shares, strict=True):
        mean_dose, dose_variance = moments(dose, share, bessel=False)
        means[f"mean_{when}"], covariances = prepared.regressors.sums(
            [share, share * (dose - mean_dose)], rows
        )
        scale = plain_deviations(prepared, rows, share) * np.sqrt(dose_variance)
        correlations[f"correlation_{when}"] = np.divide(
            covariances, scale, np.zeros(len(scale)), where=scale > 0
        )
    return means | correlations
