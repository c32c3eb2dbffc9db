"""Standard errors: a statistic's gradient in the weights, pulled back through the weigher to the rows."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ebjax.inference.sampling import ALONE, Sampling
from ebjax.runtime.programs import Program, Tree
from ebjax.statistics.statistic import Measure
from ebjax.weights.layout import ByArm
from ebjax.weights.weigher import Data, Fitted, Weigher

VARIANCES = ("corrected", "asymptotic")


class Variance(NamedTuple):
    figures: Array  # (P, P)
    parts: Array  # (arms, arms, m)


class Analysis(NamedTuple):
    """A measure's P figures and their variances, which are NaN where an arm has only one row or cluster."""

    values: Array  # (P,)
    parts: Array  # (arms, m)
    influence: Array  # (P, N), uncorrected
    corrected: Variance
    asymptotic: Variance
    plain: Array  # (P,), the variance that a bootstrap estimates
    freedom: Array  # (P,), of the corrected t interval


@Program
def analyse(
    weigher: Weigher,
    data: Data,
    fitted: Fitted,
    measure: Measure,
    sampling: Sampling,
    leverages: Array | None,
) -> Analysis:
    """`leverages` are the weigher's, if they are at hand."""
    weights = weigher.weigh(data, fitted)
    parts, influence = weigher.influence(data, fitted, measure.parts)
    corrected = influence
    if weigher.smooth:
        leverages = weigher.leverages(data, fitted) if leverages is None else leverages
        if measure.adjustment is not None:
            leverages = jnp.maximum(leverages, measure.adjustment.hat_values(weights))
        # Dividing by 1 - h approximates leaving the row out, which a row that is alone does not allow.
        corrected = influence / jnp.where(leverages < ALONE, 1 - leverages, 1.0)

    involved = (
        np.abs(measure.contrasts) if measure.by_arm else np.ones((len(measure.contrasts), sampling.arm_count))
    )
    spread = sampling.spread(
        influence, corrected, weights.shares, data.sampling > 0, jnp.array(involved, float)
    )
    defined = jnp.where(jnp.all(spread.concentration < ALONE), 1.0, jnp.nan)
    values, move = jax.linearize(measure.figures, parts)

    def of_figures(terms: Array) -> Array:
        return jax.vmap(move, -1, -1)(terms.reshape(*parts.shape, -1))

    def variance(terms: Array) -> Variance:
        flat, figures = terms.reshape(*parts.shape, -1), of_figures(terms)
        return Variance(defined * figures @ figures.T, defined * jnp.einsum("amu,bmu->abm", flat, flat))

    variances = (
        variance(spread.corrected),
        variance(spread.asymptotic),
        jnp.diag(variance(spread.plain).figures),
    )
    return Analysis(
        values, parts, of_figures(influence), *variances, jnp.repeat(spread.freedom, parts.shape[1])
    )


@Program
def analyse_groups(
    inner: Weigher, data: Data, fitted: Fitted, measure: Measure, sampling: Sampling, leverages: Array
) -> Analysis:
    """An analysis of each group by itself, stacked, without the influences."""
    adjustment = measure.adjustment

    def one(terms: ByArm, rows: Tree, extras: Tree) -> Analysis:
        own, (arm, columns), (units, arms), leverages = rows
        fitted, adjusters = extras
        group = data._replace(terms=terms, **own)
        within = replace(
            measure,
            arm=arm,
            columns=columns,
            total=jnp.sum(inner.population(group)),
            adjustment=adjustment and replace(adjustment, terms=adjusters),
        )
        found = analyse(inner, group, fitted, within, replace(sampling, units=units, arms=arms), leverages)
        return found._replace(influence=jnp.zeros(0))

    rows = data.rows(), (measure.arm, measure.columns), (sampling.units, sampling.arms), leverages
    adjusters = [None] * len(fitted.detail) if adjustment is None else adjustment.terms[0]
    return data.terms.each(one, rows, list(zip(fitted.detail, adjusters, strict=True)))
