import ast
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebjax
from ebjax.frames.missing_codes import find_codes
from ebjax.statistics import regression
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


@pytest.mark.parametrize(
    "levels",
    [
        [199, 299, 499, 999],
        [0, 9, 29, 99],
        [0, 49, 99],
        [9.99, 19.99, 39.99, 99.99],
        [990, 1990, 2990, 9990],
        [-7, 0, 7, 14],
        [-6, 0, 3, 6, 12],
        [-99, 0, 99],
    ],
    ids=str,
)
def test_prices_and_designed_levels_fit(levels):
    data = small().assign(b=np.resize(levels, 240))
    assert_allclose(ebjax.balance(data, SMALL).weights, ebjax.balance(data, SMALL, outliers="keep").weights)


@pytest.mark.parametrize(
    ("levels", "code"),
    [
        ([199, 299, 499], 9999),
        ([18, 19], 99),
        ([0, 1, 2, 9], 99),
        ([0, 25, 50, 75, 100], 999),
        ([2, 5, 20, 50, 100, 250], 999),
        (range(0, 101, 10), -9),
        ([0, 500, 1000, 4000], -9),
        ([0, 7, 14], -99),
    ],
    ids=str,
)
def test_a_code_beside_designed_levels_is_found(levels, code):
    assert find_codes(np.resize([*levels, code], 240)) == [code]


@pytest.mark.parametrize("refund", [-6, -8, -9, -66])
def test_one_small_refund_is_a_cost_but_many_are_a_code(refund):
    rng = np.random.default_rng(0)
    costs = (rng.lognormal(5, 1, 1000) * (rng.random(1000) < 0.7)).round(2)
    assert not find_codes(coded(costs, [refund], 1))
    assert find_codes(coded(costs, [refund], 20)) == [refund]


def with_idle_rows(among, column="a", code=999):
    """Six rows hold the code, and have w = 0."""
    clean = small()
    idle = clean.index.isin(clean.index[clean.d == among][:6])
    clean["w"] = 1.0 * ~idle
    return clean.assign(**{column: clean[column].mask(idle, code)}), clean


@pytest.mark.parametrize("role", ["sampling_weights", "base_weights", "observed"])
@pytest.mark.parametrize("code", [999, 999_999_999])
def test_a_code_in_rows_of_weight_0_changes_nothing(role, code):
    data, clean = with_idle_rows(among=False, code=code)
    fit = ebjax.balance(data, SMALL, **{role: "w"})
    expected = ebjax.balance(clean, SMALL, **{role: "w"})
    assert_allclose(fit.weights, expected.weights, rtol=1e-6)
    assert_allclose(fit.effect("y", adjust="a").table(), expected.effect("y", adjust="a").table(), rtol=1e-6)


@pytest.mark.parametrize("role", ["base_weights", "observed"])
@pytest.mark.parametrize(("among", "estimand"), [(True, "ATT"), (False, "ATE")])
def test_a_code_that_shapes_the_targets_is_refused_at_weight_0_too(role, among, estimand):
    data, _ = with_idle_rows(among)
    with pytest.raises(ebjax.DataError, match="'a' = 999"):
        ebjax.balance(data, SMALL, estimand, **{role: "w"})
    with pytest.raises(ebjax.DataError, match="'a' = 999"):
        ebjax.balance(data, "d ~ b + c", estimand, **{role: "w"}).effect("y", adjust="a")


def test_a_calibration_ignores_rows_of_weight_0_unless_they_set_its_tolerance():
    data, clean = with_idle_rows(among=False)
    expected = ebjax.calibrate(clean, {"a": 43}, base_weights="w")
    assert_allclose(ebjax.calibrate(data, {"a": 43}, base_weights="w").weights, expected.weights)
    with pytest.raises(ebjax.DataError, match="'a' = 999"):
        ebjax.calibrate(data, {"a": 43}, base_weights="w", tolerance=0.05)


@pytest.mark.parametrize("outcome", ["y", regression("y ~ d + a")], ids=["mean", "regression"])
def test_an_unobserved_outcome_may_be_a_code(outcome):
    data, _ = with_idle_rows(among=True, column="y")
    expected = ebjax.balance(data.replace({"y": {999: np.nan}}), SMALL, observed="w").effect(outcome)
    assert_allclose(ebjax.balance(data, SMALL, observed="w").effect(outcome).table(), expected.table())


def test_what_unobserved_rows_hold_hides_no_code_in_the_others():
    data, _ = with_idle_rows(among=True, column="y", code=123456)
    data.loc[239, "y"] = 999
    with pytest.raises(ebjax.DataError, match="Row 239 has 'y' = 999"):
        ebjax.balance(data, SMALL, observed="w").effect("y")


def contacted():
    """As in the bank marketing data, 999 days means never."""
    data = small()
    never = data.index % 3 == 0
    return data.assign(pdays=data.b.mask(never, 999), never=never, days=data.b.mask(never, 0))


@pytest.mark.parametrize(
    ("terms", "same"),
    [
        ("I(pdays == 999)", "never"),
        ("I(pdays < 999)", "never"),
        ("pdays.isin([998, 999])", "never"),
        ("I(pdays == 999) + np.where(pdays == 999, 0, pdays)", "never + days"),
    ],
)
def test_a_code_that_the_formula_names_is_meant(terms, same):
    fit = ebjax.balance(contacted(), f"d ~ a + {terms}")
    assert_allclose(fit.weights, ebjax.balance(contacted(), f"d ~ a + {same}").weights)
    assert_allclose(fit.effect("y", adjust=terms).estimate, fit.effect("y", adjust=same).estimate)
    slopes = [fit.effect(regression(f"y ~ d + {right}")).estimate["d"] for right in (terms, same)]
    assert_allclose(*slopes)
    assert fit.balance_table(also=terms).equals(fit.balance_table())
    with pytest.raises(ebjax.DataError, match="'pdays' = 999"):
        fit.effect("y", adjust="pdays")


@pytest.mark.parametrize("terms", ["I(pdays > 8)", "I(pdays == 8)", "I(pdays == 999) + pdays:c"])
def test_a_term_that_takes_the_code_for_an_amount_is_still_refused(terms):
    with pytest.raises(ebjax.DataError, match="'pdays' = 999"):
        ebjax.balance(contacted(), f"d ~ a + {terms}")


def offered(error):
    return ast.literal_eval(re.search(r"outliers=(\{.*?\})", str(error.value))[1])


@pytest.mark.parametrize("value", [999, 123456.7], ids=["code", "far value"])
def test_one_column_can_be_kept_as_the_refusal_offers(value):
    data = small()
    row = data.d.idxmin()
    data.loc[row, "a"] = value
    with pytest.raises(ebjax.DataError) as error:
        ebjax.balance(data, SMALL)
    kept = ebjax.balance(data, SMALL, outliers=offered(error))
    assert kept.weights.equals(ebjax.balance(data, SMALL, outliers="keep").weights)
    for outliers in {"b": "keep"}, {"a": "raise"}, {}:
        with pytest.raises(ebjax.DataError, match=f"'a' = {value}"):
            ebjax.balance(data, SMALL, outliers=outliers)


def test_keeping_a_column_holds_wherever_it_is_used_and_for_it_alone():
    data = contacted().assign(z=coded(small().y, [9999], 1))
    keep = {"pdays": "keep"}
    fit = ebjax.balance(data, SMALL, outliers=keep)
    everything = ebjax.balance(data, SMALL, outliers="keep")
    assert fit.effect("pdays").estimate == everything.effect("pdays").estimate
    assert fit.effect("y", adjust="pdays").estimate == everything.effect("y", adjust="pdays").estimate
    assert ebjax.calibrate(data, {"pdays": 300}, outliers=keep).weights @ data.pdays / 240 == pytest.approx(
        300
    )
    assert ebjax.compare(data, "d ~ a + b + pdays", "y", outliers=keep).estimate.notna().all()
    for ask in lambda: fit.effect("z"), lambda: fit.effect("y", adjust="z"):
        with pytest.raises(ebjax.DataError, match="'z' = 9999"):
            ask()


@pytest.mark.parametrize(
    ("outliers", "message"),
    [
        ({"A": "keep"}, "In outliers: There is no column 'A'. Did you mean 'a'"),
        ({"a": "drop"}, r"outliers\['a'\] must be one of 'raise', 'keep'"),
        (["a"], "or a dict such as"),
        ("drop", "or a dict such as"),
    ],
)
def test_unknown_outliers_are_errors(outliers, message):
    with pytest.raises(ebjax.DataError, match=message):
        ebjax.balance(small(), SMALL, outliers=outliers)
