import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebjax
from ebjax.frames.missing_codes import find_codes
from tests.cases import OUTCOME, SMALL, small

NHEFS = "qsmk ~ sex + age + wt71"


def coded(values, codes, rows):
    values = np.asarray(values, float).copy()
    values[: rows * len(codes)] = np.repeat(codes, rows)
    return values


@pytest.mark.parametrize(
    ("name", "codes", "rows"),
    [
        ("age", [9998, 9999], 1),
        ("age", [998, 999], 16),
        ("age", [9999], 188),
        ("age", [9999], 1000),
        ("age", [777, 888, 999], 2),
        ("age", [99], 50),
        ("age", [-9, -8, -1], 5),
        ("age", [-1], 1),
        ("wt71", [999.9], 1),
        ("wt71", [-99], 1),
        ("smokeyrs", [999, 99999], 1),
        ("wt82_71", [-999], 1),
        ("death", [9], 1),
        ("death", [-9, -8], 5),
        ("death", [8, 9], 20),
        ("education", [9], 20),
        ("education", [98, 99], 1),
    ],
)
def test_codes_are_found(nhefs, name, codes, rows):
    assert sorted(find_codes(coded(nhefs[name], codes, rows))) == codes


def test_honest_columns_have_none(nhefs):
    rng = np.random.default_rng(0)
    columns = [nhefs[name].to_numpy(float) for name in nhefs]
    columns += [
        np.resize(x, 99) for x in ([-1, 0, 1], [95, 96, 97], [0, 33, 66, 99], range(-9, 10), [0, 999])
    ]
    for _ in range(100):
        incomes = rng.lognormal(10, 1.5, 1000).round()
        columns += [incomes, np.minimum(incomes, 99999), incomes * (rng.random(1000) < 0.1)]
        columns += [rng.negative_binomial(0.3, 0.03, 1000), rng.poisson(3, 1000)]
    assert not any(map(find_codes, columns))


@pytest.mark.parametrize(("codes", "rows"), [([9998, 9999], 1), ([998, 999], 16), ([9999], 188)])
def test_coded_ages_are_refused_before_compiling(nhefs, compilations, codes, rows):
    data = nhefs.assign(age=coded(nhefs.age, codes, rows))
    for method in ebjax.balance, ebjax.propensity, ebjax.match, lambda *_: ebjax.calibrate(data, {"age": 50}):
        with pytest.raises(ebjax.DataError, match=f"Row 0 has 'age' = {codes[0]}.*{codes[-1]}.*NaN.*keep"):
            method(data, NHEFS)
    assert not compilations


@pytest.mark.parametrize("method", [ebjax.balance, ebjax.propensity])
def test_both_ways_out_work(method):
    data = small().assign(a=coded(small().a, [999], 6))
    assert method(data, SMALL, outliers="keep").weights[:6].sum() > 0
    dropped = method(data.replace({"a": {999: np.nan}}), SMALL, missing="drop")
    assert_allclose(dropped.weights[6:], method(data[6:], SMALL).weights)


def test_the_last_date_is_a_code():
    data = small().assign(b=[f"2020-01-{10 + i % 20}" if i else "9999-12-31" for i in range(240)])
    with pytest.raises(ebjax.DataError, match="Row 0 has 'b' = 9999-12-31"):
        ebjax.balance(data, SMALL)


def test_outcomes_and_adjusters_are_checked(nhefs):
    data = nhefs.assign(y=coded(nhefs[OUTCOME], [9999], 1))
    fit, kept = (ebjax.balance(data, NHEFS, outliers=outliers) for outliers in ("raise", "keep"))
    for ask in (
        lambda: fit.effect("y"),
        lambda: fit.effect(data.y),
        lambda: fit.effect(OUTCOME, adjust="y"),
        lambda: ebjax.calibrate(small().assign(y=coded(small().y, [9999], 1)), {"a": 43}).mean("y"),
    ):
        with pytest.raises(ebjax.DataError, match=r"Row 0 has 'y' = 9999.*before fitting.*keep"):
            ask()
    assert_allclose(kept.effect("y").estimate, kept.weights * (2 * data.qsmk - 1) @ data.y / data.qsmk.sum())
    assert ebjax.balance(data[1:], NHEFS).effect("y").estimate == pytest.approx(3.2, abs=0.05)
