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
    by_view = {"effect": 0.7, "means": 1.2, "sensitivity": 1.5, "simulate": 2.5, "estimator": 2.5}
    seconds = by_view[case.question.view]
    if fitting.on_sample or all(other.fitting != fitting for other in chosen):
        seconds += 1.2
    limited = fitting.max_weight or fitting.min_weight or fitting.ratio_bounds
    adjusted = case.question.adjust != "none"
    complications = [
        fitting.by,
        fitting.arms == 3,
        fitting.observed,
        fitting.leaves_imbalance,
        limited,
        adjusted,
    ]
    return seconds * 1.5 ** sum(complications)


if __name__ == "__main__":
    print(quick_sample())
