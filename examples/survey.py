"""Raking a stratified, clustered survey to census figures. The data are simulated."""

import numpy as np
import pandas as pd

import ebjax

rng = np.random.default_rng(0)
cluster = np.repeat(np.arange(120), 25)
region, n = cluster // 10, len(cluster)
sex = rng.choice(["f", "m"], n, p=[0.58, 0.42])  # women and the old answer more often
band = rng.choice(["18-39", "40-64", "65+"], n, p=[0.25, 0.42, 0.33])
spending = 200 + 15 * region + 40 * (band == "40-64") + rng.normal(0, 10, 120)[cluster] + rng.normal(0, 50, n)
columns = {"region": region, "psu": cluster, "sex": sex, "band": band, "spending": spending}
survey = pd.DataFrame(columns).assign(rooms=1 + rng.poisson(2.9, n), design_weight=1 + region % 3)

census = {
    ("sex", "band"): {
        "f": {"18-39": 180_000, "40-64": 210_000, "65+": 120_000},
        "m": {"18-39": 190_000, "40-64": 205_000, "65+": 95_000},
    },
    "rooms": {"total": 4_000_000},
}
raked = ebjax.calibrate(survey, census, sampling_weights="design_weight", ratio_bounds=(0.5, 2))
print(raked, raked.mean("spending", cluster="psu", strata="region", by="sex"), sep="\n\n")

stratified, ignored = (raked.mean("spending", "psu", strata=strata).se for strata in ("region", None))
print(f"\nWithout the strata, the standard error would be {ignored / stratified:.1f} times as large.")
