"""A few cases, cheap to compile, in which every value of every option occurs and has an answer."""

from bench.options_oracle.cases import FITTING, QUESTION, draw_case, values_in
from bench.options_oracle.options import Case
from bench.options_oracle.oracle import right_answers
from bench.options_oracle.refusals import NoAnswer, fitting_refusals, question_refusals

EVERY_VALUE = {(option, value) for option, values in (FITTING | QUESTION).items() for value in values}

# Options that have been wrong together, which the sample must also combine.
MEETINGS = [
    {("entry", "calibrate"), ("by", True), ("comparison", "arms"), ("statistic", "mean")},
    {("entry", "calibrate"), ("by", True), ("comparison", "anchored")},
    {("entry", "balance"), ("awkward", True), ("statistic", "survival")},
    {("entry", "balance"), ("adjust", "terms"), ("view", "estimator")},
    {("entry", "balance"), ("adjust", "some of each"), ("view", "sensitivity")},
]
_NEEDS = [{value} for value in sorted(EVERY_VALUE, key=repr)] + MEETINGS


def quick_sample(among: int = 5000) -> list[int]:
    """By greedy set cover, and then without the cases that later ones made needless."""
    cases = [case for case in map(draw_case, range(among)) if not _is_refused(case)]
    meets = {case: _needs_met(case) for case in cases}
    unmet = set(range(len(_NEEDS)))
    chosen = []
    while unmet:
        best = max(meets, key=lambda case: len(meets[case] & unmet) / _seconds(case, chosen))
        met = meets.pop(best)
        if _has_answer(best):
            chosen.append(best)
            unmet -= met

    for case in list(chosen):
        by_others = set().union(*(_needs_met(other) for other in chosen if other is not case))
        if _needs_met(case) <= by_others:
            chosen.remove(case)
    return sorted(case.number for case in chosen)


def _needs_met(case: Case) -> set[int]:
    values = values_in(case)
    return {place for place, need in enumerate(_NEEDS) if need <= values}


def _is_refused(case: Case) -> bool:
    return bool(fitting_refusals(case.fitting) or question_refusals(case.fitting, case.question))


def _has_answer(case: Case) -> bool:
    try:
        right_answers(case)
    except NoAnswer:
        return False
    return True


def _seconds(case: Case, chosen: list[Case]) -> float:
    """Roughly what ebjax spends compiling for it."""
    fitting = case.fitting
    seconds = {"effect": 1.0, "means": 1.5, "sensitivity": 2.0, "simulate": 3.0, "estimator": 4.0}
    asking = seconds[case.question.view] * (2 if fitting.leaves_imbalance else 1)
    is_fitted = any(other.fitting == fitting for other in chosen)
    return (asking + (0 if is_fitted else 1.5)) * (2 if fitting.by else 1)


if __name__ == "__main__":
    print(quick_sample())
