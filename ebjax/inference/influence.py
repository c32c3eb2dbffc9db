"""Standard errors: a statistic's gradient in the weights, pulled back through the weigher to the rows."""

from dataclasses import replace
from itertools import starmap
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ebjax.inference.intervals import Evidence
from ebjax.inference.sampling import ALONE, Sampling, Spread, TargetRows
from ebjax.runtime.programs import Leaf, Program, Tree
from ebjax.statistics.adjustment import Adjustment
from ebjax.statistics.statistic import SCALES, Measure
from ebjax.weights.layout import ByArm, Membership
from ebjax.weights.weigher import Data, Fitted, Influence, Weigher, Weights, Within, each_figure, normalised

VARIANCES = ("corrected", "asymptotic")
_MANY_EVENTS = 20.0  # effective events, from which a share's estimated variance is believed


class Asking(NamedTuple):
    measure: Measure
    sampling: Sampling
    guard: Adjustment | None = None  # on the fit's own terms, if its weights leave them out of balance
    by_part: bool = False  # whether to find each arm's variance too, as shares need


class Variance(NamedTuple):
    figures: Array  # (P, P)
    parts: Array | None  # (arms, arms, m)


class Analysis(NamedTuple):
    """A measure's P figures and their variances, which are NaN where an arm has only one row or cluster."""

    parts: Leaf  # (arms, m)
    influence: Leaf  # (N,), of the first figure, uncorrected
    fixed_weights_se: Leaf  # (P,), roughly, if the weights did not respond to the rows
    corrected: Variance
    asymptotic: Variance
    evidence: Leaf  # (P, fields of `Evidence`), for the corrected interval

    def evidence_for(self, variance: str) -> Evidence:
        """On the host. The analysis may be stacked."""
        corrected = Evidence(*np.moveaxis(self.evidence, -1, 0))
        if variance == "corrected":
            return corrected
        return Evidence.normal(corrected.value, np.sqrt(np.diagonal(self.asymptotic.figures, 0, -2, -1)))


@Program
def analyse(weigher: Weigher, data: Data, fitted: Fitted, asking: Asking, leverages: Leaf) -> Analysis:
    """`leverages` are the weigher's, if they are at hand."""
    (measure, sampling, guard, by_part), weights = asking, weigher.weigh(data, fitted)
    if leverages is None and weigher.smooth:
        leverages = weigher.leverages(data, fitted)
    involved = (
        np.abs(measure.contrasts)
        if measure.by_arm
        else np.ones((len(measure.contrasts), sampling.arms.count))
    )

    def spread_of(measure: Measure, by_part: bool) -> tuple[Influence, Array, Spread]:
        def figures(weights: Weights) -> tuple[Array, Array]:
            parts = measure.parts(weights)
            return parts if by_part else measure.figures(parts), parts

        found = weigher.influence(data, fitted, figures)
        influence = corrected = found.terms
        if weigher.smooth and leverages is not None:
            hats = (
                leverages
                if measure.adjustment is None
                else jnp.maximum(leverages, measure.adjustment.hat_values(weights))
            )
            # Dividing by 1 - h approximates leaving the row out, which a row that is alone does not allow.
            corrected = influence * jnp.where(hats < ALONE, 1 / (1 - hats), 1.0)
        spread = sampling.spread(
            influence, corrected, weights.shares, data.sampling > 0, jnp.array(involved, float)
        )
        if sampling.target is not None:
            extra = _through_targets(weigher, data, fitted, measure, by_part, sampling.target)
            spread = spread._replace(
                **{name: jnp.append(getattr(spread, name), extra, -1) for name in Spread._fields[:3]}
            )
        return found, corrected, spread

    (parts, influence, fixed_weights_se), corrected, spread = spread_of(measure, by_part)
    alone = ~(spread.concentration < ALONE)
    defined = jnp.repeat(jnp.where(jnp.any(alone & (involved > 0), axis=1), jnp.nan, 1.0), parts.shape[1])
    values, move = jax.linearize(measure.figures, parts)

    def of_figures(terms: Array) -> Array:
        """(P, R, units)"""
        return jax.vmap(jax.vmap(move, -1, -1), -1, -1)(terms) if by_part else terms

    def variance(terms: Array) -> Variance:
        figures = of_figures(terms).reshape(len(values), -1)
        return Variance(
            jnp.outer(defined, defined) * (figures @ figures.T),
            jnp.where(
                alone[:, None, None] if measure.by_arm else jnp.any(alone),
                jnp.nan,
                jnp.einsum("amru,bmru->abm", terms, terms),
            )
            if by_part
            else None,
        )

    def standard_errors(terms: Array) -> Array:
        return defined * jnp.sqrt(jnp.sum(terms**2, axis=(-2, -1)))

    influence, variances = of_figures(influence)[:, 0], variance(spread.corrected)
    freedom, skews = _shape(influence, of_figures(corrected), weights, sampling.arms)
    clustered = jnp.repeat(spread.freedom, parts.shape[1])
    found = {
        "value": values,
        "se": standard_errors(of_figures(spread.corrected)),
        "freedom": clustered if sampling.clusters else freedom,
        "plain": standard_errors(of_figures(spread.plain)),
    } | dict(zip(["skew_down", "skew_up"], skews * measure.skewed, strict=True))
    if guard is not None:
        adjusted, _, guarded = spread_of(replace(measure, adjustment=guard), False)
        found["adjusted"] = measure.figures(adjusted.parts)
        found["adjusted_se"] = standard_errors(guarded.corrected)
    if variances.parts is not None and (measure.by_arm or measure.shares):
        found |= _shares(measure, parts, variances.parts, 1 / sampling.arms.concentration(weights.shares))
        binary = ~jnp.isnan(found["share"])
        found["freedom"] = jnp.where(binary, clustered, found["freedom"])
        found |= {name: jnp.where(binary, 0.0, found[name]) for name in ("skew_down", "skew_up")}
    evidence = jnp.stack(
        [found.get(name, jnp.full_like(values, jnp.nan)) for name in Evidence._fields], axis=-1
    )
    if by_part:
        fixed_weights_se = jnp.linalg.norm(jax.jacfwd(move)(parts) * fixed_weights_se, axis=(1, 2))
    return Analysis(parts, influence[0], fixed_weights_se, variances, variance(spread.asymptotic), evidence)


def _through_targets(
    weigher: Weigher, data: Data, fitted: Fitted, measure: Measure, by_part: bool, target: TargetRows
) -> Array:
    """The influences (..., 1, rows) of the rows whose means the targets are."""

    def figures(targets: Array) -> Array:
        terms = data.arms._replace(targets=targets)
        moved = replace(measure, adjustment=measure.adjustment and replace(measure.adjustment, terms=terms))
        return (moved.parts if by_part else moved)(weigher.weigh(data._replace(terms=terms), fitted))

    slopes = jax.jacrev(figures)(data.arms.targets)
    influence = each_figure(target.influence, slopes.reshape(-1, slopes.shape[-1]), len(target.shares))
    return influence.reshape(*slopes.shape[:-1], 1, -1)


def _shape(influence: Array, corrected: Array, weights: Weights, arms: Membership) -> tuple[Array, Array]:
    """Each figure's degrees of freedom, by Satterthwaite's rule over the arms; and its skewness down and up.

    The influences' own skewness is mostly noise from a few heavy rows. So that of the residuals is taken,
    over all rows that matter, less its standard error, and then scaled as the weights would scale it.
    """

    reach = weights.shares + normalised(weights.population)

    def of_arm(shares: Array, reach: Array, influence: Array, corrected: Array) -> tuple[Array, Array]:
        total, square, cube = jnp.sum(shares), shares @ shares, shares @ shares**2
        counted = jnp.minimum(30 * total / square * shares, 1.0)
        count = jnp.sum(counted)
        residuals = influence * jnp.where(shares > 0, 1 / reach, 0.0)
        first, second, third = (counted @ residuals**power / count for power in (1, 2, 3))
        skewness = (third - 3 * first * second + 2 * first**3) / (second - first**2) ** 1.5
        skewness = jnp.sign(skewness) * jnp.maximum(jnp.abs(skewness) - jnp.sqrt(6 / count), 0.0)
        return (1.0 * (shares > 0)) @ jnp.sum(corrected**2, axis=0), skewness * cube / square**1.5

    def of_figure(figure: tuple[Array, Array]) -> Array:
        return jnp.array(list(starmap(of_arm, arms.each(weights.shares, reach, *figure)))).T

    by_figure = each_figure(of_figure, (influence, corrected), len(reach))
    variances, skewness = by_figure[:, 0], by_figure[:, 1]
    rows = jnp.stack([jnp.sum(shares > 0) for (shares,) in arms.each(weights.shares)])
    parts = variances / jnp.sum(variances, axis=1, keepdims=True)
    pulls = jnp.nan_to_num(skewness * parts, posinf=0.0, neginf=0.0)
    freedom = jnp.nan_to_num(1 / jnp.sum(parts**2 / jnp.maximum(rows - 1, 1), axis=1), nan=jnp.inf)
    return freedom, jnp.stack([jnp.sum(jnp.maximum(side * pulls, 0.0), axis=1) for side in (-1, 1)])


def _shares(measure: Measure, parts: Array, covariance: Array, ess: Array) -> dict[str, Array]:
    """The fields of `Evidence` for contrasts of shares."""
    shares, variances = jnp.clip(parts, 0, 1), jnp.einsum("aam->am", covariance)
    # With few events the heavy rows have often had none, which hides their variance.
    most = ess[:, None] * (1 + (ess[:, None] * jnp.minimum(shares, 1 - shares) / _MANY_EVENTS) ** 2)
    sizes = jnp.where(
        shares * (1 - shares) > 1e-12, jnp.minimum(shares * (1 - shares) / variances, most), most
    )
    shares = jnp.where(measure.gives_shares(), shares, jnp.nan)
    first, second = np.argmax(measure.contrasts, axis=1), np.argmin(measure.contrasts, axis=1)
    found = {"share": shares[first], "size": sizes[first], "correlation": jnp.zeros_like(sizes[first])}
    if np.min(measure.contrasts) < 0:
        product = variances[first] * variances[second]
        varied = (shares * (1 - shares))[first] * (shares * (1 - shares))[second] > 1e-20
        correlation = jnp.where(varied & (product > 0), covariance[first, second] / jnp.sqrt(product), 0.0)
        found |= {"other_share": shares[second], "other_size": sizes[second], "correlation": correlation}
    found["link"] = jnp.full_like(found["size"], SCALES.index(measure.scale))
    return {name: values.ravel() for name, values in found.items()}


@Program
def analyse_groups(within: Within, data: Data, fitted: Fitted, asking: Asking, leverages: Leaf) -> Analysis:
    """An analysis of each group by itself, stacked, without the influences."""
    measure, sampling = asking.measure, asking.sampling
    data = within.with_limit_factors(data)  # which a group by itself takes as given
    inner, size = within.inner, jnp.sum(within.weigh(data, fitted).population)
    adjustments = measure.adjustment, asking.guard

    def one(terms: ByArm, rows: Tree, extras: Tree) -> Analysis:
        (own, (codes, columns), (units, strata), leverages), (fitted, *adjusters) = rows, extras
        group = data._replace(terms=terms, **own)
        adjustment, guard = (
            one and replace(one, terms=part) for one, part in zip(adjustments, adjusters, strict=True)
        )
        # Arms that are compared within one calibrated sample are mixed in its block.
        in_runs = len(terms.blocks) == sampling.arms.count
        arms = Membership(codes, sampling.arms.count, terms.edges if in_runs else None)
        total = measure.total * jnp.sum(inner.population(group)) / size
        own = replace(measure, arms=arms, columns=columns, total=total, adjustment=adjustment)
        asked = Asking(
            own,
            replace(
                sampling,
                units=units,
                arms=arms,
                strata=sampling.strata and sampling.strata._replace(codes=strata),
            ),
            guard,
            asking.by_part,
        )
        return analyse(inner, group, fitted, asked, leverages)._replace(influence=jnp.zeros(0))

    rows = (
        data.rows(),
        (measure.arms.codes, measure.columns),
        (sampling.units, sampling.strata and sampling.strata.codes),
        leverages,
    )
    adjusters = ([None] * len(fitted.detail) if one is None else one.terms[0] for one in adjustments)
    return data.terms.each(one, rows, list(zip(fitted.detail, *adjusters, strict=True)))
