import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ebjax
from tests.cases import SMALL, small


def spoiled(name, value, dtype=None):
    data = small().assign(w=1.0)
    data[name] = data[name].astype(dtype or type(value))
    data.loc[3, name] = value
    return data


def with_levels(*levels):
    return small().assign(c=np.resize(np.array(levels, object), 240))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (spoiled("a", np.nan), {}, "'a' has 1 missing value"),
        (spoiled("b", pd.NA, "Int64"), {}, "'b' has 1 missing value"),
        (spoiled("c", None, object), {}, "'c' has 1 missing value"),
        (spoiled("a", np.inf), {"missing": "drop"}, "'a' has 1 infinite value"),
        (spoiled("d", np.nan), {"missing": "indicator"}, "'d' has 1 missing value"),
        (spoiled("w", np.nan), {"sampling_weights": "w"}, "'w' has 1 missing value"),
        (spoiled("w", -1.0), {"base_weights": "w"}, "1 negative value"),
        (spoiled("a", "1,5"), {}, "text '1,5'"),
        (spoiled("a", "$1,200"), {}, r"text '\$1,200'"),
        (spoiled("a", "."), {}, r"text '\.'"),
        (spoiled("a", "n/a"), {}, "text 'n/a'"),
        (small().assign(a=[f"{x},5" for x in range(240)]), {}, "looks like numbers"),
        (with_levels("north", "North"), {}, "'North' and 'north'"),
        (with_levels("north", "north "), {}, "'north' and 'north '"),
        (with_levels("caf\u00e9", "cafe\u0301"), {}, "differ only in"),
        (with_levels("north", "north."), {}, "differ only in"),
        (with_levels("north", ""), {}, "120 missing values"),
        (small().assign(c=[f"id{i}" for i in range(240)]), {}, "looks like an ID"),
        (small().assign(a=1j), {}, "Convert it"),
        (small().assign(a=small().a * 1e200), {}, "overflows"),
        (small().assign(d=True), {}, "one group is empty"),
        (small().assign(d=np.arange(240.0)), {}, 'estimand="dose"'),
        (small().head(0), {}, "no rows"),
        (small().set_axis(list("daacy"), axis=1), {}, "2 columns are named 'a'"),
        (small().to_numpy(), {}, "pandas, Polars or Arrow"),
        (small(), {"estimand": "LATE"}, "estimand must be one of"),
        (small(), {"moments": {"c": 2}}, "moments names 'c'"),
        (small(), {"moments": 0}, "at least 1"),
        (small(), {"moments": 3000}, "limit is 5,000"),
        (small(), {"tolerance": -0.1}, "0 or more"),
        (small(), {"tolerance": {"z": 0.1}}, "tolerance names 'z'"),
        (small(), {"max_weight": 0.5}, "must exceed 1"),
        (small(), {"by": "d"}, "has no controls"),
        (small(), {"sampling_weights": [1, 2]}, "each of 240 rows"),
    ],
)
def test_bad_input_is_named(data, options, message):
    with pytest.raises(ebjax.DataError, match=message):
        ebjax.balance(data, SMALL, **options)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("d ~ a**2", r"I\(a\*\*2\)"),
        ("d ~ b + a^2", r"I\(a\*\*2\)"),
        ("d ~ I(b^2)", "exclusive or"),
        ("d ~ a + d", "is the treatment"),
        ("d ~ A", "Did you mean 'a'"),
        ("d ~ I(a * secret)", "no column 'secret'"),
        ("d ~ np.log(a - 40)", "missing values"),
        ("d ~ nonsense(a)", "Cannot compute"),
        ("d ~ 1", "no covariates"),
        ("a + b", "must look like"),
        ("d ~ a +* b", "Cannot read"),
        ("d ~ a b", "backticks"),
    ],
)
def test_bad_formulas_are_named(formula, message):
    with pytest.raises(ebjax.DataError, match=message):
        ebjax.balance(small(), formula)


@pytest.mark.parametrize(
    "name",
    ["Intercept", "C", "I", "np", "a:b", "weight in kg", "âge", "it's", "x.y", "_0", "class", "True", "x.in"],
)
def test_any_column_name_works(name):
    expected = ebjax.balance(small(), "d ~ a + I(a**2) + C(c)").weights
    data = small().rename(columns={"a": name})
    assert_allclose(ebjax.balance(data, f"d ~ `{name}` + I(`{name}`**2) + C(c)").weights, expected)


def test_names_in_backticks_may_be_parts_of_each_other_and_of_the_code():
    data = small().rename(columns={"a": "x y z", "b": "x y", "c": "o", "y": "lambda"})
    fit = ebjax.balance(data, "d ~ I(np.log(`x y z` + `x y`) * `o`) + {`x y` ** 2} + C(`o`)")
    assert_allclose(fit.weights, ebjax.balance(small(), "d ~ I(np.log(a + b) * c) + I(b**2) + C(c)").weights)
    assert fit.balance_table().index[0] == "I(np.log(`x y z` + `x y`) * `o`)"
    dotted = ebjax.balance(data, "I(`lambda` > 5) ~ . - d - `x y`")
    assert list(dotted.balance_table().index) == ["x y z", "o"]


def test_not_inside_code_does_not_split_a_formula():
    fit = ebjax.balance(small(), "d ~ a + b")
    expected = fit.effect("y", adjust="c").estimate
    for adjust in "I(~c)", "y ~ I(~c)":
        assert_allclose(fit.effect("y", adjust=adjust).estimate, expected)


def test_a_dot_takes_in_the_outcome_unless_it_is_removed():
    with pytest.raises(ebjax.DataError, match="one of the covariates"):
        ebjax.balance(small(), "d ~ .").effect("y")
    assert ebjax.balance(small(), "d ~ . - y").weights.equals(ebjax.balance(small(), SMALL).weights)


def test_booleans_add_and_every_level_is_a_term():
    data = small().assign(e=np.arange(240) % 2 == 0, g=pd.array(np.where(small().c, "u", "v"), "string"))
    table = ebjax.balance(data, "d ~ I(c + e) + g").balance_table()
    assert list(table.index) == ["I(c + e)", "g[u]", "g[v]"]
    assert_allclose(table.mean_treated_before.iloc[0], data.c[data.d].mean() + data.e[data.d].mean())


@pytest.mark.parametrize("code", [999, 9999, 123456.7, -123456789])
def test_a_coded_value_is_refused_or_changes_nothing(code):
    data = small()
    row = data.d.idxmin()
    data.loc[row, "a"] = code
    if code < 0:
        expected = ebjax.balance(data.drop(row), SMALL).effect("y").estimate
        assert_allclose(ebjax.balance(data, SMALL).effect("y").estimate, expected, rtol=1e-6)
    else:
        with pytest.raises(ebjax.DataError, match=rf"Row {row} has 'a' = {code}.*outliers=\"keep\""):
            ebjax.balance(data, SMALL)
        assert ebjax.balance(data, SMALL, outliers="keep").weights[row] > 0


@pytest.mark.parametrize("options", [{"estimand": "ATE"}, {"estimand": "ATUT"}, {"moments": 2}])
@pytest.mark.parametrize("code", [999, 1e15])
def test_a_coded_value_is_refused_in_the_targets_and_in_powers(options, code):
    data = small()
    data["a"] = data.a.where(data.d, 40 + 0.7 * (data.a - 40)).mask(data.index == data.d.idxmin(), code)
    with pytest.raises(ebjax.DataError, match="code for a missing value"):
        ebjax.balance(data, SMALL, **options)


@pytest.mark.parametrize("seed", range(30))
def test_honest_heavy_tails_fit(seed):
    data = small(seed)
    data["a"] = np.random.default_rng(seed).lognormal(0, np.where(data.d, 1, 2.5))
    assert ebjax.balance(data, SMALL).balance_table().smd_after.abs().max() < 1e-7


def test_a_matrix_beyond_memory_is_refused_before_allocating():
    rows = np.arange(2_000_000)
    data = pd.DataFrame({"d": rows % 2, "g": rows % 999, "x": rows % 7})
    with pytest.raises(ebjax.DataError, match="GiB of memory"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "psutil.virtual_memory", lambda: type("Memory", (), {"available": 2**33, "total": 2**34})
        )
        ebjax.balance(data, "d ~ C(g):x")
