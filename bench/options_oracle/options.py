"""The options that a case combines. Each is first given its plainest value."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Fitting:
    """How the weights are made."""

    seed: int = 0  # of the table
    entry: str = "balance"
    estimand: str = "ATT"
    arms: int = 2
    dose_moments: int = 1
    by: bool = False
    observed: bool = False
    sampling_weights: bool = False
    base_weights: bool = False
    tolerance: str = "none"
    max_weight: bool = False
    min_weight: bool = False
    ratio_bounds: bool = False
    total: str = "none"
    population_weights: bool = False
    model: str = "logit"
    normalise: bool = True

    @property
    def calibrates(self) -> bool:
        return self.entry.startswith("calibrate")

    @property
    def on_sample(self) -> bool:
        return self.entry.startswith("estimators.")

    @property
    def matches(self) -> bool:
        return self.entry in ("match", "estimators.matching")

    @property
    def scores(self) -> bool:
        return self.entry in ("propensity", "estimators.propensity")

    @property
    def leaves_imbalance(self) -> bool:
        return self.scores or self.matches or self.tolerance != "none"

    @property
    def has_dose(self) -> bool:
        return self.estimand == "dose"


@dataclass(frozen=True)
class Question:
    """What is asked of the weights."""

    statistic: str = "mean"
    scale: str = "default"
    adjust: str = "none"
    design: str = "rows"
    comparison: str = "arms"  # a calibration has several others
    view: str = "effect"  # what is checked besides the effect
    awkward: bool = False  # whether to use columns on which one subgroup has no answer

    @property
    def is_mean(self) -> bool:
        return self.statistic in ("mean", "list", "binary", "shares")

    @property
    def by_arm(self) -> bool:
        return self.is_mean or self.statistic in ("survival", "rmst", "own by arm")

    @property
    def clustered(self) -> bool:
        return self.design in ("clusters", "both")

    @property
    def stratified(self) -> bool:
        return self.design in ("strata", "both")

    @property
    def versus(self) -> bool:
        return self.comparison in ("anchored", "unanchored")


@dataclass(frozen=True)
class Case:
    number: int
    fitting: Fitting
    question: Question

    def __str__(self) -> str:
        chosen = [self.fitting.entry]
        for part in (self.fitting, self.question):
            for option in fields(part):
                value = getattr(part, option.name)
                if option.name not in ("seed", "entry") and value != option.default:
                    chosen.append(f"{option.name}={value!r}")
        return f"case {self.number}: {', '.join(chosen)}"
