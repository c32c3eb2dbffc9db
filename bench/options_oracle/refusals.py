"""The combinations that ebjax says it refuses. It must refuse these, and no others that the oracle can answer."""

from bench.options_oracle.options import Fitting, Question


class NoAnswer(Exception):
    """The oracle finds that the data leave a figure undefined, as when a time is past follow-up."""


class NoWeights(NoAnswer):
    """The oracle finds that no weights meet the constraints."""


def fitting_refusals(fitting: Fitting) -> list[str]:
    takes_two_arms = fitting.scores or fitting.matches
    reasons = {
        "only propensity weights have the ATO": fitting.estimand == "ATO" and not fitting.scores,
        "only balance takes a dose": fitting.has_dose and fitting.entry != "balance",
        "a dose takes no by": fitting.has_dose and fitting.by,
        "three arms have no ATUT": fitting.arms == 3 and fitting.estimand == "ATUT",
        "the rivals take two arms": fitting.arms == 3 and takes_two_arms,
        "a table as the target takes no by": fitting.entry == "calibrate to a table" and fitting.by,
    }
    return [reason for reason, applies in reasons.items() if applies]


def question_refusals(fitting: Fitting, question: Question) -> list[str]:
    statistic = question.statistic
    scaled = question.scale != "default"
    odds = question.scale == "odds_ratio"
    adjusted = question.adjust != "none"
    is_curve = statistic.endswith("dose response")
    is_cox = statistic == "hazard ratio"
    has_arms = not fitting.has_dose and question.comparison in ("arms", "three arms", "anchored")
    one_figure = statistic in ("mean", "binary", "rmst", "hazard ratio", "own by arm")
    # contrast= picks a pair of arms, or a time or coefficient, but not both and not an outcome.
    can_pick_one = statistic != "list" and not (statistic == "survival" and fitting.arms == 3)
    sensitivity = question.view == "sensitivity"
    is_slope = fitting.has_dose and question.is_mean

    reasons = {
        "a dose-response curve needs a dose": is_curve and not fitting.has_dose,
        "a dose has no arms": fitting.has_dose and (scaled or adjusted or (question.by_arm and not is_slope)),
        "a hazard ratio compares arms": is_cox and not has_arms,
        "adjust is for means": adjusted and not question.is_mean,
        "a calibration takes no adjust": adjusted and fitting.calibrates,
        "scale is for a statistic of each arm": scaled and not (question.by_arm or is_cox),
        "an odds ratio is of shares": odds and statistic in ("mean", "list", "rmst", "hazard ratio"),
        "mean(by=) is for a statistic of each level": question.comparison == "mean by"
        and not question.by_arm,
        "versus is one figure": question.versus and not one_figure,
        "means are of a statistic of each arm": question.view == "means"
        and (is_slope or not question.by_arm),
        "sensitivity is of one figure": sensitivity and not can_pick_one,
        "matching has no derivative": fitting.matches and (sensitivity or question.view == "estimator"),
        "matching has no clusters or strata": fitting.entry == "match" and question.design != "rows",
    }
    return [reason for reason, applies in reasons.items() if applies]
