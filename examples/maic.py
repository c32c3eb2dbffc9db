"""An anchored matching-adjusted indirect comparison (MAIC), with a binary and a survival outcome.

We hold the patients of a trial of A against C. A rival's paper on B against C gives only its baseline
table and its effects. A works better in younger patients, and the rival's were older, so our own trial
flatters A. The patients here are simulated.
"""

import numpy as np
import pandas as pd

import ebjax

rng = np.random.default_rng(0)
n = 600
age, male, on_a = rng.normal(55, 10, n), rng.random(n) < 0.5, rng.permutation(n) < n / 2
benefit = on_a * (0.9 - 0.04 * (age - 55))
time = rng.exponential(24 * np.exp(0.6 * benefit - 0.02 * (age - 55)))
trial = pd.DataFrame({"age": age, "male": male, "on_a": on_a}).assign(
    response=rng.logistic(size=n) < benefit - 0.5, months=np.minimum(time, 36), died=time < 36
)

# Both arms are weighted together, which keeps the randomisation.
cal = ebjax.calibrate(trial, {"age": {"mean": 61, "sd": 8}, "male": 0.62})
print(cal, end="\n\n")

# The paper's odds ratio of B against C, and the standard error of its log.
print(cal.effect("response", treatment="on_a", scale="odds_ratio", versus=(1.6, 0.18)), end="\n\n")

# Likewise its hazard ratio.
print(cal.effect(ebjax.statistics.hazard_ratio("months", "died"), treatment="on_a", versus=(0.75, 0.11)))
