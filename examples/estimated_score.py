"""Weighting by an estimated propensity score beats weighting by the true one (Hirano, Imbens and Ridder)."""

import jax

import ebjax


def draw(key, n):
    x, noise, luck = jax.random.normal(key, (3, n))
    score = jax.scipy.stats.norm.cdf(0.4 * x)
    treated = luck < 0.4 * x
    return ebjax.Sample(x[:, None], treated, 1.0 * treated + 2 * x + noise, score=score)


estimators = {
    "true score": ebjax.estimators.propensity("ATE", "known"),
    "estimated score": ebjax.estimators.propensity("ATE", "probit"),
}
study = ebjax.simulate(draw, estimators, truth=1.0, grid={"n": [500]}, replicates=2000)
print(study)

true, estimated = study.summary().mse
print(
    f"\nEstimating the score corrects chance imbalance too, and cuts the MSE by {1 - estimated / true:.0%}."
)
