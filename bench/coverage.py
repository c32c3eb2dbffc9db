"""Coverage of 95% intervals in percent, and their mean width, through the public interface."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit

import ebjax
from bench.workloads import show
from ebjax import estimators
from ebjax.simulation import hainmueller

VARIANCES = ("asymptotic", "corrected")


def covariates(normals, shift):
    """A normal, a binary and a bounded covariate, which all rise with `shift`. NumPy or JAX."""
    a, b, c = normals + shift
    return a, 1.0 * (b > 0.3), 2 * c / (1 + c**2) ** 0.5


def signal(a, b, c):
    return 0.6 * a + 0.5 * b + 0.3 * c


def population(shift):
    return covariates(np.random.default_rng(0).standard_normal((3, 2_000_000)), shift)


def intercept(risk, shift):
    index = signal(*population(shift))[:200_000]
    return brentq(lambda level: expit(index + level).mean() - risk, -20, 20)


def two_arms(treated, controls, shift, outcome="normal"):
    """No effect. The outcome is normal, heavy-tailed, lognormal, or binary with this risk among the treated."""
    arm, level = (
        np.arange(treated + controls) < treated,
        None if isinstance(outcome, str) else intercept(outcome, shift),
    )

    def draw(key):
        normals = jax.random.normal(key, (7, len(arm)))
        x, noise = covariates(normals[:3], shift * arm), normals[3]
        if level is not None:
            return ebjax.Sample(
                jnp.stack(x, 1), arm, jax.scipy.stats.norm.cdf(noise) < jax.nn.sigmoid(signal(*x) + level)
            )
        noise = noise / jnp.sqrt(jnp.mean(normals[4:] ** 2, axis=0)) if outcome == "t3" else noise
        return ebjax.Sample(
            jnp.stack(x, 1),
            arm,
            jnp.exp(signal(*x) / 2 + noise) if outcome == "lognormal" else 2 * signal(*x) + noise,
        )

    return draw


def published(design, n, ratio, layout=None):
    """Hainmueller's linear outcome, perhaps with a shock to each cluster that differs by arm."""

    def draw(key):
        first, second = jax.random.split(key)
        sample = hainmueller.draw(first, design, n, ratio)
        if layout is None:
            return ebjax.Sample(sample.x[:, :6], sample.treated, sample.y["Y1"])
        cluster = np.arange(n) % 30 if layout == "spanning" else np.arange(n) // 10
        y = sample.y["Y1"] + 0.5 * jax.random.normal(second, (2, 50))[sample.treated * 1, cluster]
        return ebjax.Sample(sample.x[:, :6], sample.treated, y, jnp.asarray(cluster))

    return draw


ate = partial(estimators.entropy, "ATE")
STUDIES = {
    "Hainmueller 1, 150 + 150": (published, (1, 300, 1), estimators.entropy),
    "Hainmueller 1, 50 + 250": (published, (1, 300, 5), estimators.entropy),
    "Hainmueller 1, 750 + 750": (published, (1, 1500, 1), estimators.entropy),
    "Hainmueller 2, 150 + 150": (published, (2, 300, 1), estimators.entropy),
    "Hainmueller 2, 50 + 250": (published, (2, 300, 5), estimators.entropy),
    "Hainmueller 3, 150 + 150": (published, (3, 300, 1), estimators.entropy),
    "Hainmueller 3, 250 + 1,250": (published, (3, 1500, 5), estimators.entropy),
    "Hainmueller 1, 150 + 150, ATE": (published, (1, 300, 1), ate),
    "30 clusters that span both arms": (published, (2, 300, 1, "spanning"), estimators.entropy),
    "5 of 50 clusters treated": (published, (2, 500, 9, "whole"), estimators.entropy),
    "5 of 50 clusters treated, ATE": (published, (2, 500, 9, "whole"), ate),
    "risk 5%, 30 + 300": (two_arms, (30, 300, 0.3, 0.05), estimators.entropy),
    "risk 2%, 100 + 600": (two_arms, (100, 600, 0.3, 0.02), estimators.entropy),
    "risk 30%, 200 + 400": (two_arms, (200, 400, 0.3, 0.3), estimators.entropy),
    "risk 1%, 500 + 500": (two_arms, (500, 500, 0.4, 0.01), estimators.entropy),
    "risk 10%, 200 + 400, ratio": (
        two_arms,
        (200, 400, 0.5, 0.1),
        partial(estimators.entropy, scale="ratio"),
    ),
    "risk 10%, 200 + 400, odds ratio, ATE": (
        two_arms,
        (200, 400, 0.5, 0.1),
        partial(ate, scale="odds_ratio"),
    ),
    "5 treated + 300": (two_arms, (5, 300, 0.2), estimators.entropy),
    "heavy tails, 100 + 300": (two_arms, (100, 300, 0.5, "t3"), estimators.entropy),
    "lognormal costs, 100 + 300": (two_arms, (100, 300, 0.5, "lognormal"), estimators.entropy),
    "lognormal costs, 200 + 400, poor overlap": (two_arms, (200, 400, 0.9, "lognormal"), estimators.entropy),
    "lognormal costs, 100 + 300, ratio": (
        two_arms,
        (100, 300, 0.5, "lognormal"),
        partial(estimators.entropy, scale="ratio"),
    ),
    "max_weight=5, 200 + 400": (two_arms, (200, 400, 0.5), partial(estimators.entropy, max_weight=5)),
    "tolerance=0.05, 200 + 400": (two_arms, (200, 400, 0.5), partial(estimators.entropy, tolerance=0.05)),
    "tolerance=0.1, 200 + 400": (two_arms, (200, 400, 0.5), partial(estimators.entropy, tolerance=0.1)),
    "logit weighting, poor overlap": (two_arms, (200, 400, 0.9), estimators.propensity),
    "matching, poor overlap": (
        two_arms,
        (200, 400, 0.9),
        partial(estimators.matching, distance="mahalanobis"),
    ),
    "matching, good overlap": (
        two_arms,
        (200, 400, 0.3),
        partial(estimators.matching, distance="mahalanobis"),
    ),
}


def by_study(name, replicates):
    make, arguments, estimator = STUDIES[name]
    draw, both = make(*arguments), {variance: estimator(variance=variance) for variance in VARIANCES}
    study = ebjax.simulate(draw, both, float("ratio" in name), replicates=replicates)
    found = study.estimates.dropna().query("estimator == 'corrected'")
    summary = study.summary().set_index("estimator")
    # Matching has one variance, so its usual interval is made here.
    logs = np.log(found.estimate) if "ratio" in name else found.estimate
    usual = summary.loc["asymptotic", ["coverage", "width"]]
    if "matching" in name:
        usual = (logs.abs() < 1.96 * found.se).mean(), 3.92 * found.se.mean()
    return *usual, *summary.loc["corrected", ["coverage", "width"]]


def frame(rng, n, shift):
    return pd.DataFrame(dict(zip("abc", covariates(rng.standard_normal((3, n)), shift), strict=True)))


def calibrated(outcome, comparison=None, n=150, shift=0.8):
    """A sample weighted to a population that it overlaps poorly. The outcome is lognormal, or has this risk."""
    target, level = population(shift), None if outcome == "lognormal" else intercept(outcome, shift)
    figures = {name: values.mean() for name, values in zip("abc", target, strict=True)}
    # The truth is the mean under the tilt of the sample's own population.
    own = np.transpose(population(0.0))
    means = np.exp(signal(*own.T) / 2 + 0.5) if level is None else expit(signal(*own.T) + level)
    truth = ebjax.solve(own, list(figures.values())).weights @ means

    def effect(rng):
        data = frame(rng, n, 0.0).assign(arm=np.arange(n) % 2)
        index = signal(data.a, data.b, data.c)
        data["y"] = (
            np.exp(index / 2 + rng.standard_normal(n))
            if level is None
            else rng.random(n) < expit(index + level)
        )
        cal = ebjax.calibrate(data, figures)
        if comparison == "anchored":
            return partial(cal.effect, "y", "arm", "odds_ratio", (np.exp(rng.normal(0, 0.2)), 0.2)), 1.0
        if comparison == "unanchored":
            share = rng.binomial(200, truth) / 200
            return partial(cal.effect, "y", versus=(share, np.sqrt(share * (1 - share) / 200))), 0.0
        return partial(cal.mean, "y"), truth

    return effect


def dose(rng):
    data = frame(rng, 300, 0.0)
    data["dose"] = 0.6 * signal(data.a, data.b, data.c) + rng.standard_normal(300)
    data["y"] = 0.5 * data.dose + 2 * signal(data.a, data.b, data.c) + rng.standard_normal(300)
    return partial(ebjax.balance(data, "dose ~ a + b + c", "dose").effect, "y"), 0.5


def subgroups(rng):
    arm = np.arange(600) % 3 == 0
    data = frame(rng, 600, 0.4 * arm).assign(d=arm, g=np.arange(600) % 4)
    data["y"] = signal(data.a, data.b, data.c) * data.g + rng.standard_normal(600)
    return partial(ebjax.balance(data, "d ~ a + b + c", by="g").effect, "y"), 0.0


def stratified(per_stratum):
    """Twelve strata of unlike means, in which clusters of ten are drawn."""
    clusters = np.repeat(np.arange(12 * per_stratum), 10)
    design = {"cluster": clusters, "strata": clusters // per_stratum}

    def effect(rng):
        data = frame(rng, len(clusters), 0.0)
        noise = rng.standard_normal(clusters.max() + 1)[clusters] / 2 + rng.standard_normal(len(clusters))
        cal = ebjax.calibrate(data.assign(y=data.a + (design["strata"] - 5.5) / 2 + noise), {"a": 0.2})
        return partial(cal.mean, "y", **design), 0.2

    return effect


def transported(rng):
    data = frame(rng, 300, 0.0)
    cal = ebjax.calibrate(
        data.assign(y=2 * data.a + rng.standard_normal(300)), frame(rng, 100, 0.0) + 0.3, formula="~ a"
    )
    return partial(cal.mean, "y"), 0.6


def time_to_event(statistic, truth):
    def effect(rng):
        arm = np.arange(400) < 100
        data = frame(rng, 400, 0.5 * arm).assign(d=arm)
        time, end = rng.exponential(np.exp(-signal(data.a, data.b, data.c) / 2)), rng.uniform(0.2, 1.5, 400)
        fit = ebjax.balance(data.assign(t=np.minimum(time, end), e=time < end), "d ~ a + b + c")
        return partial(fit.effect, statistic), truth

    return effect


def bootstrapped(risk=None):
    level = None if risk is None else intercept(risk, 0.3)

    def effect(rng):
        arm = np.arange(330) < (165 if risk is None else 30)
        data = frame(rng, 330, (0.9 if risk is None else 0.3) * arm).assign(d=arm)
        index = signal(data.a, data.b, data.c)
        data["y"] = (
            2 * index + rng.standard_normal(330) if risk is None else rng.random(330) < expit(index + level)
        )
        return partial(ebjax.balance(data, "d ~ a + b + c").bootstrap, "y", 500, rng.integers(2**32)), 0.0

    return effect


FRAMES = {
    "calibrated share of 15%, 150 rows, poor overlap": partial(calibrated, 0.15),
    "calibrated lognormal mean, 150 rows, poor overlap": partial(calibrated, "lognormal"),
    "anchored odds ratio, 300 rows": partial(calibrated, 0.3, "anchored", 300, 0.5),
    "unanchored risk difference, 150 rows": partial(calibrated, 0.15, "unanchored"),
    "a dose, 300 rows": lambda: dose,
    "by=, 4 groups of 50 + 100": lambda: subgroups,
    "12 strata of 2 clusters": partial(stratified, 2),
    "12 strata of 5 clusters": partial(stratified, 5),
    "a table of 100 rows as the target": lambda: transported,
    "hazard ratio, 100 + 300": partial(time_to_event, ebjax.statistics.hazard_ratio("t", "e"), 1.0),
    "survival, 100 + 300": partial(time_to_event, ebjax.statistics.survival("t", "e", 0.6), 0.0),
    "RMST, 100 + 300": partial(time_to_event, ebjax.statistics.rmst("t", "e", 0.6), 0.0),
    "bootstrap, 165 + 165, poor overlap": bootstrapped,
    "bootstrap, risk 5%, 30 + 300": partial(bootstrapped, 0.05),
}


def by_frames(name, samples):
    make, rng, found = FRAMES[name](), np.random.default_rng(1), []
    for _ in range(samples):
        try:
            effect, truth = make(rng)
            limits = [effect(variance=variance).ci for variance in VARIANCES]
        except ebjax.Error:
            continue
        scale = np.log if "ratio" in name else float
        found.append(
            [one for low, high in limits for one in (low <= truth <= high, scale(high) - scale(low))]
        )
    return tuple(np.mean(found, axis=0))


def row(name, figures):
    usual, usual_width, default, width = figures
    return {
        "setting": name,
        "usual": round(100 * usual, 1),
        "width": usual_width,
        "default": round(100 * default, 1),
        "width ": width,
    }


def main(replicates=6000, samples=2000):
    show([row(name, by_study(name, replicates)) for name in STUDIES])
    show([row(name, by_frames(name, samples)) for name in FRAMES])
