"""The data of a case, and the numbers and columns that its options stand for."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from bench.options_oracle.options import Fitting, Question

# The sizes of regions and arms are fixed, so that every table pads to the same shapes and shares its programs.
REGIONS = {"north": 84, "south": 72}
ROWS = sum(REGIONS.values())
SCHOOLS = ["high", "low", "middle"]
COVARIATES = "age + smoker + school"
TERMS = ["age", "smoker", *(f"school[{level}]" for level in SCHOOLS)]
ADJUSTERS = {"others": ["income", "height"], "some of each": ["age", "income"]}

TOLERANCES = {"all": 0.06, "by covariate": {"age": 0.1, "school": 0.04}}

PUBLISHED = {
    "north": {"age": 52.0, "smoker": 0.5, "school": {"high": 0.3, "low": 0.38, "middle": 0.32}},
    "south": {"age": 48.5, "smoker": 0.42, "school": {"high": 0.36, "low": 0.3, "middle": 0.34}},
}
TOTALS = {"none": None, "number": 5000.0, "by level": {"north": 1800.0, "south": 2700.0}}
VERSUS = (0.45, 0.08)  # valid as a mean, a share, a difference and a ratio
FOCAL_OF_THREE = "b"

SURVIVAL_TIMES = [4, 7]
RMST_HORIZON = 7
DOSES = [9.0, 11.5]


class Limits(NamedTuple):
    max_weight: float
    min_weight: float
    ratio_bounds: tuple[float, float]


class Moves(NamedTuple):
    """Inputs other than the fit's own, at which to call `fit.estimator`."""

    age: np.ndarray  # (n,), added
    outcome: np.ndarray  # (n,), uniform draws for `moved_outcome`
    target_shift: np.ndarray  # by term of TERMS; the shares of the schools still sum to 1
    base_factors: np.ndarray  # (n,)
    row_weights: np.ndarray  # (n,)


@lru_cache(maxsize=4)
def draw_table(seed: int, observed: bool) -> pd.DataFrame:
    rng = np.random.default_rng([2, seed])
    table = pd.concat([_region(rng, name, rows) for name, rows in REGIONS.items()])
    table = table.iloc[rng.permutation(ROWS)]
    table.index = 1000 + rng.permutation(ROWS)  # so that a position is never right as a label

    table["income"] = rng.normal(30, 6, ROWS) + 0.1 * table.age
    table["height"] = rng.normal(170, 8, ROWS)
    table["dose"] = rng.normal(10, 2, ROWS) + 0.03 * (table.age - 50)
    table["band"] = rng.choice(["rural", "suburb", "town"], ROWS)
    table["sampling"] = rng.uniform(1.4, 3.2, ROWS)
    table["base"] = rng.uniform(0.7, 1.4, ROWS)
    table["seen"] = rng.random(ROWS) < 0.88

    # Clusters span the arms and the strata. Most span the regions too, but the south lacks four.
    south = table.region == "south"
    table["cluster"] = rng.integers(np.where(south, 10, 14))
    table["stratum"] = rng.integers(3, size=ROWS) % np.where(table.cluster < 5, 3, 2)

    outcomes = _outcomes(rng, table)
    if observed:
        outcomes = outcomes.where(table.seen)
    table["northern_treat"] = table.treat.where(~south, 0)
    table["southern"] = 1.0 * south
    return table.join(outcomes)


def _region(rng: np.random.Generator, name: str, rows: int) -> pd.DataFrame:
    age = rng.normal(50, 10, rows)
    smoker = 1.0 * (rng.permutation(rows) < 0.45 * rows)
    school = rng.permutation(np.resize(SCHOOLS, rows))
    inclination = 0.025 * age + 0.2 * smoker + rng.logistic(size=rows)
    rank = inclination.argsort().argsort()
    treat = 1 * (rank >= rows // 2 + 2)
    arm = np.array(["a", "b", "c"])[3 * rank // rows]
    columns = {"region": name, "age": age, "smoker": smoker, "school": school, "treat": treat, "arm": arm}
    return pd.DataFrame(columns)


def _outcomes(rng: np.random.Generator, table: pd.DataFrame) -> pd.DataFrame:
    risk = (table.age - 50) / 20 + 0.4 * table.treat + (table.income - 35) / 20 + (table.dose - 10) / 10
    outcomes = pd.DataFrame(index=table.index)
    outcomes["cost"] = np.exp(1 + 0.4 * risk + rng.normal(0, 0.3, ROWS))
    outcomes["score"] = 20 + 3 * risk + table.smoker + rng.normal(0, 2, ROWS)
    outcomes["ill"] = 1.0 * (rng.random(ROWS) < expit(risk - 0.4))
    outcomes["visits"] = 1.0 * np.minimum(rng.poisson(np.exp(0.4 + 0.4 * risk)), 6)
    outcomes["diet"] = rng.choice(["fish", "meat", "plants"], ROWS)

    # Whole months, so that events tie with each other, with censoring and with the times asked for.
    until_event = np.ceil(rng.exponential(9 * np.exp(-0.4 * risk)))
    until_censored = np.minimum(np.ceil(rng.exponential(30, ROWS)), 10)
    outcomes["months"] = np.minimum(until_event, until_censored)
    outcomes["died"] = 1.0 * (until_event <= until_censored)

    # The awkward columns, on which the whole sample has an answer and the south may not.
    south = table.region == "south"
    southern_controls = south & ((table.treat == 0) | (table.arm == "a"))
    outcomes["northern_ill"] = outcomes.ill.mask(southern_controls, 0.0)
    outcomes["northern_died"] = outcomes.died.mask(southern_controls, 0.0)
    cut_short = south & (outcomes.months > 5)
    outcomes["short_months"] = outcomes.months.mask(cut_short, 5.0)
    outcomes["short_died"] = outcomes.died.mask(cut_short, 0.0)
    return outcomes


def draw_population(seed: int) -> pd.DataFrame:
    """Sampled rows of the population to calibrate to. Whole-number weights would be read as counts."""
    rng = np.random.default_rng([3, seed])
    population = _region(rng, "elsewhere", 60)[["age", "smoker", "school"]]
    return population.assign(age=population.age + 1, weight=rng.uniform(0.6, 2.4, len(population)))


def draw_moves(seed: int) -> Moves:
    rng = np.random.default_rng([4, seed])
    return Moves(
        age=rng.normal(0, 1.5, ROWS),
        outcome=rng.random(ROWS),
        target_shift=np.array([0.3, -0.01, 0.01, -0.015, 0.005]),
        base_factors=rng.uniform(0.8, 1.25, ROWS),
        row_weights=rng.choice([1.0, 2.0, 0.5], ROWS, p=[0.8, 0.1, 0.1]),
    )


def moved_outcome(values: np.ndarray, draws: np.ndarray, question: Question) -> np.ndarray:
    """Other values of the same kind: a 0/1 outcome stays so, and no follow-up gets shorter."""
    if question.statistic in ("binary", "binomial", "binary dose response"):
        return np.where(draws < 0.1, 1 - values, values)
    return values * (1 + 0.2 * draws)


def limits(fitting: Fitting) -> Limits:
    """Such that they usually bind, and can usually be met. Few rows need more room."""
    if fitting.calibrates:
        return Limits(1.6, 0.62, (0.65, 1.5))
    if fitting.by or fitting.arms == 3:
        return Limits(2.4, 0.42, (0.38, 2.2))
    return Limits(1.9, 0.55, (0.55, 1.7))


def published(fitting: Fitting) -> dict[str, dict]:
    """Each region's figures. With sizes by level, the regions have their own."""
    if fitting.total == "by level":
        return PUBLISHED
    return dict.fromkeys(REGIONS, PUBLISHED["north"])


def treatment_column(fitting: Fitting, question: Question) -> str | None:
    """What divides the rows into those whose figures are compared, or listed side by side."""
    if fitting.has_dose:
        return "dose"
    if fitting.arms == 3 or question.comparison == "three arms":
        return "arm"
    if question.comparison in ("mean", "unanchored"):
        return None
    if question.comparison == "mean by":
        return "band"
    if fitting.calibrates and question.awkward and question.statistic in ("mean", "list", "own by arm"):
        return "northern_treat"
    return "treat"


def outcome_columns(question: Question) -> list[str]:
    usual = {
        "list": ["cost", "score"],
        "binary": ["ill"],
        "binomial": ["ill"],
        "binary dose response": ["ill"],
        "poisson": ["visits"],
        "shares": ["diet"],
        "survival": ["months", "died"],
        "rmst": ["months", "died"],
        "hazard ratio": ["months", "died"],
    }
    awkward = {
        "binary": ["northern_ill"],
        "binomial": ["northern_ill"],
        "survival": ["short_months", "short_died"],
        "rmst": ["short_months", "short_died"],
        "hazard ratio": ["months", "northern_died"],
    }
    columns = usual | awkward if question.awkward else usual
    return columns.get(question.statistic, ["cost"])


def regressors(fitting: Fitting, question: Question) -> list[str]:
    """Of an outcome model. Within a region, `southern` is collinear with the intercept."""
    treatment = treatment_column(fitting, question) or "treat"
    if fitting.on_sample:
        treatment = "treated"
    collinear = question.awkward and question.statistic != "binomial"
    return [treatment, "southern" if collinear else "income"]
