"""Categoricals kept as codes give what indicator columns give."""

import numpy as np
import pandas as pd
import pytest

import ebjax
from ebjax import DataError, InfeasibleError
from ebjax.frames import term_values
from ebjax.solver.levels import CodedTerms


def firms(seed, rows=2400, levels=70):
    rng = np.random.default_rng(seed)
    industry, region, size = np.arange(rows) % levels, rng.integers(0, 6, rows), rng.normal(size=rows)
    d = rng.random(rows) < 0.4 + 0.1 * np.tanh(size) + 0.1 * np.sin(industry)
    d[: 2 * levels] = np.arange(2 * levels) < levels
    y = size + np.cos(industry) + d + rng.normal(size=rows)
    return pd.DataFrame(
        {"d": d, "industry": industry, "region": region, "size": size, "y": y, "sector": industry // 10}
    )


def both_ways(monkeypatch, figures):
    coded = figures()
    monkeypatch.setattr(term_values, "MOST_DENSE_LEVELS", 10**6)
    dense = figures()
    for one, other in zip(coded, dense, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-8, atol=1e-8)


FORMULA = "d ~ size + C(region) + C(industry)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (FORMULA, {}),
        (FORMULA, {"estimand": "ATE", "solver": "lbfgs"}),
        (FORMULA, {"tolerance": 0.02}),
        (FORMULA, {"max_weight": 4, "min_weight": 0.1}),
        ("d ~ size + C(industry) + C(sector) * C(region)", {}),
    ],
)
def test_codes_equal_columns(monkeypatch, formula, options):
    kinds = set()

    def figures():
        found = []
        for seed in range(4):
            data = firms(seed)
            data.loc[data.industry == seed, "d"] &= bool(
                options.keys() & {"estimand", "min_weight"}
            )  # the target lacks it
            fit = ebjax.balance(data, formula, **options)
            kinds.add(isinstance(fit._weighting.data.terms.blocks[0], CodedTerms))
            found += [fit.weights, fit.effect("y").ci, fit.predict(data[:50]), fit.balance_table()]
        return found

    both_ways(monkeypatch, figures)
    assert kinds == {True, False}


@pytest.mark.slow
def test_inference_on_codes_equals_that_on_columns(monkeypatch):
    def figures():
        fit = ebjax.balance(firms(0), FORMULA)
        analysis, rival = fit.sensitivity("y"), ebjax.propensity(firms(0), FORMULA)
        found = [
            analysis.targets,
            analysis.benchmarks,
            analysis.bounds(1.5, sharp=True),
            fit.frontier("y", [0.02]).table(),
        ]
        return [*found, np.round(fit.bootstrap("y", 8).estimates, 5), rival.scores, rival.effect("y").ci]

    both_ways(monkeypatch, figures)


@pytest.mark.slow
def test_thousands_of_levels_are_balanced_and_summarised_briefly():
    data = firms(1, 60_000, 6000)
    fit = ebjax.balance(data, "d ~ size + C(industry)")
    sums = fit.weights.groupby([data.industry, data.d]).sum().unstack()
    np.testing.assert_allclose(sums[False], sums[True], rtol=1e-8)
    assert len(fit.summary().splitlines()) < 50
    data.loc[data.industry == 17, "d"] = True
    with pytest.raises(
        InfeasibleError, match=r"'industry\[17\]' has 10 rows in the target population but none"
    ):
        ebjax.balance(data, "d ~ size + C(industry)")


def test_limits_and_ids():
    rows = np.arange(300_003)
    data = pd.DataFrame({"d": rows % 2, "many": rows // 3, "id": rows, "a": rows % 6000, "b": rows % 5003})
    for terms, message in {
        "C(many)": "limit is 100,000",
        "C(id)": "looks like an ID",
        "C(a) + C(b)": "limit is 5,000",
    }.items():
        with pytest.raises(DataError, match=message):
            ebjax.balance(data, f"d ~ {terms}")


def test_by_takes_a_list_and_leaves_out_a_group_with_no_treated():
    data = firms(2).assign(half=lambda d: d.sector > 3)
    data.loc[data.half & (data.region == 0), "d"] = False
    fit = ebjax.balance(data, "d ~ size", by=["half", "region"])
    same = ebjax.balance(data, "d ~ size", by=data.half * 10 + data.region)
    np.testing.assert_allclose(fit.weights, same.weights)
    assert not fit.weights[data.half & (data.region == 0)].any()
    assert "get weight 0" in " ".join(fit.summary().split())
    assert fit.effect("y").subgroups.index.names == ["half", "region"]
    np.testing.assert_allclose(fit.predict(data[~data.half]), fit.weights[~data.half])
    np.testing.assert_allclose(fit.predict(data[:2]), fit.weights[:2])
