"""Combinations of options against an oracle. `python -m bench options-oracle` runs a thousand."""

import ast
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import ebjax
from bench import options_oracle
from bench.options_oracle.cases import draw_case, values_in
from bench.options_oracle.compare import disagreements, judge
from bench.options_oracle.options import Case, Fitting, Question
from bench.options_oracle.oracle import right_answers
from bench.options_oracle.product import ebjax_answers
from bench.options_oracle.sample import EVERY_VALUE, MEETINGS

# From `python -m bench.options_oracle.sample`. Run it again after changing how cases are drawn.
SAMPLE = [6, 71, 103, 420, 422, 424, 468, 591, 685, 688, 739, 1408, 1487, 1841, 1844]
SAMPLE += [2091, 2265, 2276, 2607, 2657, 3336, 4969]
LIMITS_THAT_BIND_IN_SUBGROUPS = [1223, 2441]  # ratio_bounds, and max_weight
A_TOTAL_UNDER_OVERLAP_WEIGHTS = [546]  # in a study
PLAIN = Case(0, Fitting(), Question())


@pytest.fixture(autouse=True)
def quick_jit():
    """For what JAX compiles by itself, as in `fit.estimator`."""
    usual = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", usual)


@pytest.mark.slow
@pytest.mark.parametrize("number", SAMPLE + LIMITS_THAT_BIND_IN_SUBGROUPS + A_TOTAL_UNDER_OVERLAP_WEIGHTS)
def test_a_combination_agrees_with_the_oracle(number):
    verdict = judge(draw_case(number))
    assert verdict.outcome == "agreed", str(verdict)


def test_the_sample_has_every_value_of_every_option():
    exercised = [values_in(draw_case(number)) for number in SAMPLE]
    assert set().union(*exercised) == EVERY_VALUE
    for meeting in MEETINGS:
        assert any(meeting <= values for values in exercised), meeting


@pytest.mark.parametrize(
    ("fitting", "question"),
    [
        (Fitting(estimand="dose", by=True), Question()),
        (Fitting(entry="propensity", arms=3), Question()),
        (Fitting(), Question(statistic="rmst", adjust="terms")),
        (Fitting(), Question(scale="odds_ratio")),
    ],
)
def test_a_documented_refusal_is_not_a_failure(fitting, question):
    assert judge(Case(0, fitting, question)).outcome == "refused"


@pytest.mark.parametrize(("name", "error"), [("estimate", 1e-5), ("se", 3e-4), ("se", np.nan)])
def test_a_slightly_wrong_figure_fails(monkeypatch, name, error):
    assert judge(PLAIN).outcome == "agreed"
    figure = getattr(ebjax.Effect, name).fget
    monkeypatch.setattr(
        ebjax.Effect, name, property(lambda effect: figure(effect) * (1 + error) + error / 10)
    )
    verdict = judge(PLAIN)
    assert verdict.outcome == "failed"
    assert verdict.details[0].startswith(f"{name}:")


def test_every_answer_is_compared():
    case = draw_case(739)  # it has subgroups, of which one is undefined
    found = ebjax_answers(case)
    right = right_answers(case)
    for name, answer in right.items():
        is_figure = not (isinstance(answer, bool) or name.endswith("labels"))
        wrong = np.nan_to_num(np.asarray(found[name], float)) * 1.001 if is_figure else None
        (fault,) = disagreements(found | {name: wrong}, right)
        assert fault.startswith(f"{name}:")


@pytest.mark.parametrize("trouble", [ebjax.DataError("No."), KeyError("age"), RuntimeWarning("overflow")])
def test_an_undocumented_refusal_a_raw_error_or_a_warning_fails(monkeypatch, trouble):
    effect = ebjax.Fit.effect

    def troubled(*arguments, **options):
        if not isinstance(trouble, Warning):
            raise trouble
        warnings.warn(trouble, stacklevel=1)
        return effect(*arguments, **options)

    monkeypatch.setattr(ebjax.Fit, "effect", troubled)
    assert judge(PLAIN).outcome == "failed"


def test_an_answer_to_what_should_be_refused_fails(monkeypatch):
    effect = ebjax.Fit.effect
    monkeypatch.setattr(ebjax.Fit, "effect", lambda fit, outcome, scale, **rest: effect(fit, outcome, **rest))
    verdict = judge(Case(0, Fitting(), Question(scale="odds_ratio")))
    assert verdict.outcome == "failed"
    assert "but ebjax gave" in verdict.details[0]


def test_the_oracle_shares_no_code_with_ebjax():
    folder = Path(options_oracle.__file__).parent
    for path in folder.glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        imported = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        imported += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        if any(name.partition(".")[0] in ("ebjax", "jax") for name in imported):
            assert path.stem in ("product", "compare", "runner")
