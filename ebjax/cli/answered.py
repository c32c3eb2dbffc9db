"""A calibration's means, where some rows have no outcome.

The targets describe everyone. If pay was asked only of workers, weighting the workers alone to them would give
the pay of a population that does not exist. So every row is weighted, and the mean is among those who answered.
"""

from dataclasses import dataclass, fields
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from ebjax.errors import DataError, check_count
from ebjax.frames.arms import Arms
from ebjax.frames.columns import Categories, aligned, as_numbers, count
from ebjax.results.calibration import Calibration
from ebjax.results.outcomes import MOST_LEVELS, as_statistic
from ebjax.results.question import Question, ask
from ebjax.statistics.means import Means

ANSWERED = "answered"
NO_ANSWER = "no answer"


class _Domains(Arms):
    """Groups that are each reported by themselves, but for the last: the rows with no answer."""

    @property
    def contrasts(self) -> dict[Any, tuple[int, ...]]:
        *answered, _ = super().contrasts.items()
        return dict(answered)


@dataclass(frozen=True, eq=False, repr=False)
class AmongAnswered(Calibration):
    """A calibration whose means, bootstrap and report leave out the rows that have no outcome."""

    @classmethod
    def of(cls, calibration: Calibration) -> AmongAnswered:
        return cls(**{one.name: getattr(calibration, one.name) for one in fields(calibration)})

    def _ask(
        self, outcome: Any, treatment: Any = None, treated: Any = None, by: Any = None, **options: Any
    ) -> Question:
        rows = self._weighting.prepared.rows
        asked = as_statistic(self._weighting, outcome)
        assert isinstance(asked, Means)
        given = [aligned(rows.data, one, "outcome") for one in asked.columns]
        columns = [pd.Series(as_numbers(one, "outcome"), one.index, name=one.name) for one in given]
        answered = rows.series(columns[0], "outcome").notna().to_numpy()
        if not answered.any():
            raise DataError(f"{columns[0].name!r} is missing in all {count(len(rows), 'row')}.")

        name: Any = ANSWERED
        groups = Categories(np.zeros(len(rows), int), (ANSWERED,))
        if by is not None:
            name, groups = rows.categories(by, "by")
            check_count(f"The number of levels of {name!r}", len(groups.levels), 1, MOST_LEVELS)
        # A level in which no row answered has no mean.
        has_mean = np.bincount(groups.codes, answered * self._weighting.by_row, len(groups.levels)) > 0
        levels = (*compress(groups.levels, has_mean), NO_ANSWER)
        counted = answered & has_mean[groups.codes]
        codes = np.where(counted, np.cumsum(has_mean)[groups.codes] - 1, len(levels) - 1)

        means = Means([one.fillna(_stand_in(one)) for one in columns], asked.several)
        return ask(self._weighting, means, groups=_Domains(name, codes, levels, compared=False), **options)


def _stand_in(values: pd.Series) -> float:
    """It counts in no mean. It is one of the answers, so that the check for codes such as 999 sees no new value."""
    if (values == 0).any():
        return 0.0
    return float(values.quantile(0.5, interpolation="lower"))
