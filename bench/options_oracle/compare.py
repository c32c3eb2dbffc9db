"""Judge one case: ebjax agrees with the oracle, refuses what has no answer, or fails."""

import traceback
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import ebjax
from bench.options_oracle.options import Case
from bench.options_oracle.oracle import Answers, right_answers
from bench.options_oracle.product import ebjax_answers
from bench.options_oracle.refusals import NoAnswer, NoWeights, fitting_refusals, question_refusals

# Relative to the largest of the figures that are compared together. A difference can be near 0 by chance,
# while its error is that of the means, so estimates smaller than 1 are compared absolutely.
ESTIMATES = 1e-6
DERIVATIVES = 1e-4
_FROM_DIFFERENCES = {
    "se",
    "correlations",
    "ci",
    "means se",
    "subgroup se",
    "influence of rows",
    "slopes in targets",
}


class Verdict(NamedTuple):
    case: Case
    outcome: str  # "agreed", "refused" or "failed"
    details: list[str]

    def __str__(self) -> str:
        return "\n    ".join([f"{self.outcome}: {self.case}", *self.details])


def judge(case: Case) -> Verdict:
    with warnings.catch_warnings(record=True, action="always") as warned:
        try:
            verdict = _judge(case)
        except Exception:
            verdict = Verdict(case, "failed", traceback.format_exc(limit=-4).splitlines())
    if warned:
        notes = {f"warning: {one.message} ({one.filename}, line {one.lineno})" for one in warned}
        return Verdict(case, "failed", [*verdict.details, *sorted(notes)])
    return verdict


def _judge(case: Case) -> Verdict:
    documented = fitting_refusals(case.fitting) + question_refusals(case.fitting, case.question)
    reason = documented[0] if documented else None
    due = ebjax.DataError
    if reason is None:
        try:
            right = right_answers(case)
        except NoAnswer as undefined:
            reason = str(undefined)
            due = ebjax.InfeasibleError if isinstance(undefined, NoWeights) else ebjax.DataError
    elif not fitting_refusals(case.fitting):
        due = ebjax.DataError | ebjax.InfeasibleError  # the fit may fail before the question is put

    try:
        found = ebjax_answers(case)
    except ebjax.Error as error:
        if reason is not None and isinstance(error, due):
            return Verdict(case, "refused", [reason])
        return Verdict(case, "failed", [f"{reason or 'there is an answer'}, but ebjax raised {error!r}"])

    if reason is None:
        faults = disagreements(found, right) + broken_invariants(found)
        return Verdict(case, "failed" if faults else "agreed", faults)
    # An estimator is a JAX function, so it gives NaN where a fit would raise.
    if case.fitting.on_sample and np.isnan(found["estimate"]).all():
        return Verdict(case, "refused", [reason])
    return Verdict(case, "failed", [f"{reason}, but ebjax gave {np.ravel(found['estimate'])}"])


def disagreements(found: Answers, right: Answers) -> list[str]:
    faults = []
    for name, expected in right.items():
        if name not in found:
            faults.append(f"{name}: ebjax has none")
        elif isinstance(expected, bool) or name.endswith("labels"):
            if found[name] != expected:
                faults.append(f"{name}: ebjax has {found[name]}, and the oracle {expected}")
        else:
            faults += _gap(name, found[name], expected)
    return faults


def _gap(name: str, found: Any, expected: Any) -> list[str]:
    found = np.asarray(found, float).ravel()
    expected = np.asarray(expected, float).ravel()
    if found.shape != expected.shape:
        return [f"{name}: ebjax has {found.size} figures, and the oracle {expected.size}"]
    if name in _FROM_DIFFERENCES:
        # An influence or a slope may be 0, and so is judged beside the largest of its kind.
        is_se = name.endswith("se")
        size = np.abs(expected) if is_se else np.abs(np.nan_to_num(expected)).max()
        allowed = DERIVATIVES * size + 1e-8
    else:
        allowed = ESTIMATES * np.maximum(np.abs(expected), 1.0)
    with np.errstate(invalid="ignore"):  # an infinite figure is a disagreement, and not a warning too
        gaps = np.abs(found - expected)
    agrees = (gaps <= allowed) | (np.isnan(found) & np.isnan(expected))
    if agrees.all():
        return []
    worst = np.argmax(np.where(agrees, -1.0, np.nan_to_num(gaps, nan=np.inf)))
    where = f"{np.sum(~agrees)} of {agrees.size} differ"
    return [f"{name}: {where}; at {worst} ebjax has {found[worst]:.9g}, and the oracle {expected[worst]:.9g}"]


def broken_invariants(found: Answers) -> list[str]:
    """What must hold under the default variance, whatever its size."""
    faults = []
    for name, asymptotic in (("default table", "estimate"), ("default subgroups", "subgroup estimate")):
        if name in found:
            faults += _gap(f"{name}'s estimate", found[name].estimate, found[asymptotic])
            faults += _unsound_intervals(name, found[name])
    return faults


def _unsound_intervals(name: str, table: pd.DataFrame) -> list[str]:
    defined = table[table.estimate.notna()]
    rounding = 1e-12
    inside = defined.estimate.between(defined.ci_low - rounding, defined.ci_high + rounding)
    unsound = defined[~(inside & np.isfinite(defined.se))]
    rows = unsound[["estimate", "se", "ci_low", "ci_high"]].to_dict("index")
    return [f"{name}: no finite se, or no interval around the estimate, in {rows}"] if rows else []
