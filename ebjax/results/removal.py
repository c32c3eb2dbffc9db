"""The fewest rows whose removal changes a conclusion (Broderick, Giordano and Meager), confirmed by refits."""

from typing import NamedTuple

import numpy as np

from ebjax.inference.intervals import Evidence
from ebjax.results.effect import Effect
from ebjax.runtime.machine import Vector


class Removal(NamedTuple):
    rows: Vector  # positions among the rows used
    evidence: Evidence  # of the refit without them


def fewest_to_flip(effect: Effect, influence: Vector, significance: bool) -> Removal | None:
    """Rows go in order of influence. A linear approximation guesses how many; refits narrow that down.

    None if no removal that was tried, of up to half the rows, both fits and changes the conclusion.
    """
    question, level = effect._question, effect._question.level
    sign = 1.0 if effect._evidence.value[0] >= 0 else -1.0

    def distance(at: Evidence) -> float:
        """From no effect, of the estimate or of its nearer limit."""
        return float(sign * (at.limits(level)[int(sign < 0)] if significance else at.value)[0])

    side = 1.0 if distance(effect._evidence) > 0 else -1.0
    pushes = side * sign * influence
    helpful = np.flatnonzero(pushes > 0)
    order = helpful[np.argsort(-pushes[helpful])][: len(influence) // 2]
    if not len(order) or np.isnan(distance(effect._evidence)):
        return None
    progress = np.concatenate([[0.0], np.cumsum(pushes[order])])

    # `short` rows are known to be too few, and `enough` to suffice or to leave no fit.
    short, enough, found, misses = 0, len(order) + 1, None, 0
    last, left, rate = 0, side * distance(effect._evidence), 1.0
    while enough - short > max(1, enough // 500):
        guess = int(np.searchsorted(progress, progress[last] + left / rate))
        bracketed, width = enough <= len(order), enough - short
        if bracketed and (misses > 1 or not short <= guess <= enough):
            guess = (short + enough) // 2
        margin = max(1, guess // 1000)  # a guess that is all but right then closes the bracket
        size = min(max(guess + (margin - 1 if last == short else 1 - margin), short + 1), enough - 1)
        dropped = np.zeros(len(influence), bool)
        dropped[order[:size]] = True
        refit = question.weighting.without(dropped)
        result = question.evidence(refit) if refit.converged else None
        remaining = np.nan if result is None else side * distance(result)
        if remaining > 0:
            short = size
        else:
            enough, found = (
                size,
                found if result is None or np.isnan(remaining) else Removal(order[:size], result),
            )
        if np.isfinite(remaining):
            rate = max((left - remaining) / (progress[size] - progress[last]), 1e-3)
            last, left = size, remaining
        misses = misses + 1 if 2 * (enough - short) > width else 0
    # One row can carry an interval right across no effect, which leaves it as significant as it was.
    if significance and found is not None and (found.evidence.p_value()[0] < 1 - level) == (side > 0):
        return None
    return found
