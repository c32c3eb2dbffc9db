import re

import numpy as np
import pandas as pd
import pytest

import ebjax
from tests.cases import SMALL, small

RNG = np.random.default_rng(0)
SHAPES = {
    "lies outside": (1 + RNG.poisson(2, 400), RNG.poisson(5, 1600) * (RNG.random(1600) < 0.5)),
    "variances": (RNG.normal(0, 2, 400), RNG.normal(0, 1, 1600)),
    "shares up to": (RNG.choice([-1, 1], 400) + RNG.normal(0, 0.4, 400), RNG.normal(0, 1, 1600).clip(-2, 2)),
}


@pytest.mark.parametrize("fault", SHAPES)
def test_the_worst_covariate_is_named_with_a_term_that_mends_it(fault):
    data = pd.DataFrame(
        {
            "d": np.arange(2000) < 400,
            "x": np.concatenate(SHAPES[fault]),
            "z": np.random.default_rng(1).normal(size=2000),
        }
    )
    text = " ".join(ebjax.balance(data, "d ~ z + x").summary().split())
    found = re.search(r"Caution: x is not balanced beyond its mean: (.*) Add (.*) to the formula", text)
    assert fault in found[1]
    assert found[0] not in " ".join(ebjax.balance(data, f"d ~ z + x + {found[2]}").summary().split())


def test_good_fits_get_no_caution(fit):
    for one in (fit, *(ebjax.balance(small(seed), SMALL) for seed in range(20))):
        assert "beyond its mean" not in one.summary()


def test_the_table_checks_other_terms_and_subgroups(fit, nhefs):
    table = fit.balance_table(also="I(age > 50) + age:wt71", by="sex")
    rows = nhefs[(nhefs.sex == nhefs.sex.iloc[0]) & (nhefs.qsmk == 0)]
    found = table.loc[nhefs.sex.iloc[0]].mean_control_after
    assert found["age:wt71"] == pytest.approx(
        np.average(rows.age * rows.wt71, weights=fit.weights[rows.index])
    )
    assert found["I(age > 50)"] == pytest.approx(np.average(rows.age > 50, weights=fit.weights[rows.index]))
    treated, controls = nhefs.wt71[nhefs.qsmk == 1], nhefs.wt71[nhefs.qsmk == 0]
    outside = np.average(~controls.between(treated.min(), treated.max()), weights=fit.weights[controls.index])
    assert fit.balance_table().outside_after["wt71"] == pytest.approx(outside)
