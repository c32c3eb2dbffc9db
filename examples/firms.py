"""A firm panel, balanced within each year on size and 150 industries. The data are simulated; the effect is 1."""

import numpy as np
import pandas as pd

import ebjax

rng = np.random.default_rng(0)
firm, year = np.divmod(np.arange(60_000), 5)
industry = firm % 150
boom = rng.normal(0, 0.5, (150, 5))[industry, year]  # moves both subsidies and growth
size = rng.normal(0, 1, 12_000)[firm] + rng.normal(0, 0.3, len(firm))
subsidised = rng.logistic(size=len(firm)) < boom + 0.4 * size - 1.5
growth = subsidised + 2 * boom + size + rng.normal(0, 1, 12_000)[firm] + rng.normal(0, 1, len(firm))
panel = pd.DataFrame(
    {
        "firm": firm,
        "year": 2020 + year,
        "industry": industry,
        "size": size,
        "subsidised": subsidised,
        "growth": growth,
    }
)

pooled = ebjax.balance(panel, "subsidised ~ size + C(industry)").effect("growth", cluster="firm")
print(f"Balanced over all years at once, the estimate is {pooled.estimate:.2f}.\n")
print(ebjax.balance(panel, "subsidised ~ size + C(industry)", by="year").effect("growth", cluster="firm"))
