"""Table 1 of Hainmueller (2012), n = 300, beside ours. Bias and MSE are times 100."""

import io

import pandas as pd

import ebjax

# Design, ratio and estimator; then bias and MSE for Y1, Y2 and Y3, from 1,000 replicates.
PUBLISHED = """
1 1 EB 1 4 3 5 102 346
1 3 EB -1 4 1 4 85 291
1 5 EB 0 4 2 5 55 325
2 1 EB 1 2 2 2 27 196
2 3 EB -1 2 0 3 33 208
2 5 EB 0 3 0 3 5 288
3 1 EB 0 3 4 3 145 374
3 3 EB 1 3 4 3 130 354
3 5 EB 1 3 4 4 122 440
1 1 RAW 179 332 222 502 304 1196
1 1 MD 52 35 43 24 350 1355
1 1 PSM1 13 27 16 14 125 1186
1 1 PSM2 189 384 122 163 359 1676
1 1 PSM3 133 193 227 532 404 1835
1 1 PSW1 13 25 15 26 98 1590
1 1 PSW2 188 370 122 161 347 1486
1 1 PSW3 135 188 230 537 389 1633
2 1 RAW 117 148 149 229 194 654
2 1 PSM1 4 12 5 6 31 590
2 1 PSW1 1 7 2 8 4 573
3 1 RAW 146 226 185 350 306 1213
3 1 PSM1 12 23 16 11 123 1069
3 1 PSW1 26 14 35 18 201 775
"""
KEYS = ["design", "ratio", "estimator"]


def beside_published(summary, replicates=1000):
    """With each gap in standard errors: both studies' Monte Carlo errors, and the paper's rounding."""
    wide = pd.read_csv(io.StringIO(PUBLISHED), sep=" ", header=None, index_col=[0, 1, 2])
    wide.columns = pd.MultiIndex.from_product(
        [["Y1", "Y2", "Y3"], ["paper_bias", "paper_mse"]], names=["outcome", None]
    )
    table = wide.rename_axis(KEYS).stack("outcome", future_stack=True).reset_index().merge(summary)
    for name in "bias", "mse":
        table[name] *= 100
        variance = (100 * table[f"{name}_mcse"]) ** 2 * (1 + replicates / 1000) + 1 / 12
        table[f"{name}_z"] = (table[name] - table[f"paper_{name}"]) / variance**0.5
    return table


def main(replicates=10_000):
    rivals = ["RAW", "MD", "PSM1", "PSM2", "PSM3", "PSW1", "PSW2", "PSW3"]
    studies = [
        ebjax.studies.hainmueller(sizes=[300], estimators=["EB"], replicates=replicates),
        ebjax.studies.hainmueller(sizes=[300], ratios=[1], estimators=rivals, replicates=replicates),
    ]
    table = beside_published(pd.concat(study.summary() for study in studies), replicates)
    for keys, rows in table.groupby(KEYS, sort=False):
        cells = [f"{r.bias:z.0f} / {r.mse:.0f} | {r.paper_bias} / {r.paper_mse}" for r in rows.itertuples()]
        print("|", " | ".join(map(str, [*keys, *cells])), "|")
    gaps = table.set_index([*KEYS, "outcome"])[["bias_z", "mse_z"]].stack(future_stack=True).abs()
    print(f"\nOf {len(gaps)} figures, {(gaps > 2).sum()} are over 2 standard errors away. The largest:")
    print(gaps.nlargest(5).round(1).to_string())
