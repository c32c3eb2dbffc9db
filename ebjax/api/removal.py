"""The fewest rows whose removal changes a conclusion (Broderick, Giordano and Meager), confirmed by refits."""

from typing import NamedTuple

import numpy as np

from ebjax.api.answer import Answer, Figures
from ebjax.frames.columns import Vector

_MOST_REFITS = 5


class Removal(NamedTuple):
    rows: Vector  # positions among the rows used
    figures: Figures  # of the refit without them


def fewest_to_flip(answer: Answer, influence: Vector, significance: bool) -> Removal | None:
    """Rows go in order of influence. A linear approximation guesses how many; refits decide.

    None if no removal that was tried, of up to half the rows, both fits and changes the conclusion.
    """
    question, figures = answer.question, answer.figures
    sign = 1.0 if figures.values[0] >= 0 else -1.0

    def distance(at: Figures) -> float:
        return float(sign * at.values[0] - (at.margin(question.level)[0] if significance else 0.0))

    side = 1.0 if distance(figures) > 0 else -1.0
    pushes = side * sign * influence
    helpful = np.flatnonzero(pushes > 0)
    order = helpful[np.argsort(-pushes[helpful])][: len(influence) // 2]
    if not len(order) or np.isnan(distance(figures)):
        return None
    progress = np.concatenate([[0.0], np.cumsum(pushes[order])])

    # Counts known to fall short and to suffice, each with how far it leaves the conclusion from changing.
    short, left, enough, past = 0, side * distance(figures), len(order) + 1, np.nan
    found, rate = None, 1.0
    for _ in range(_MOST_REFITS):
        if np.isfinite(past):
            rate = (left - past) / (progress[enough] - progress[short])
        guess = int(np.searchsorted(progress, progress[short] + left / rate))
        if found is None and enough <= len(order) and guess >= enough:
            guess = (short + enough) // 2
        size = min(max(guess, short + 1), enough - 1)
        dropped = np.zeros(len(influence), bool)
        dropped[order[:size]] = True
        refit = question.solved.without(dropped)
        result = Figures.of(question.analyse(refit), question.variance)
        remaining = side * distance(result) if refit.converged else np.nan
        if remaining > 0:
            rate = max((left - remaining) / (progress[size] - progress[short]), 0.1)
            short, left = size, remaining
        else:
            enough, past = size, remaining
            found = found if np.isnan(remaining) else Removal(order[:size], result)
        if enough - short <= max(1, enough // 500):
            break
    return found
