"""One effect from several imputed data sets, by Rubin's rules."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ebjax.errors import DataError
from ebjax.inference.intervals import Evidence
from ebjax.results.effect import Effect
from ebjax.results.subgroups import Subgroups
from ebjax.runtime.machine import Vector


def pool(effects: Iterable[Effect]) -> Effect:
    """Combine the same effect from each imputed data set; a ratio on its log."""
    parts = () if isinstance(effects, Effect) else tuple(effects)
    if len(parts) < 2 or not all(isinstance(part, Effect) for part in parts):
        raise DataError(
            'pool takes an effect from each of two or more imputations: [fit.effect("y") for fit in fits].'
        )
    kinds = list(map(_what_is_asked, parts))
    if other := next((kind for kind in kinds if kind != kinds[0]), None):
        raise DataError(f"pool needs the same question of every imputation, but has {kinds[0]} and {other}.")
    analysis = parts[0]._analysis._replace(parts=np.mean([part._analysis.parts for part in parts], axis=0))
    return Pooled(
        parts[0]._question, analysis, _rubin([part._evidence for part in parts]), parts[0]._compared, parts
    )


def _what_is_asked(effect: Effect) -> tuple[object, ...]:
    question = effect._question
    return effect._title, question.contrasts, question.labels.tolist(), question.level, question.variance


def _rubin(parts: Sequence[Evidence]) -> Evidence:
    """With Barnard and Rubin's (1999) degrees of freedom."""
    each, count = Evidence(*np.stack(parts, axis=1)), len(parts)
    mean, between = Evidence(*np.mean(parts, axis=0)), (1 + 1 / count) * np.var(each.value, axis=0, ddof=1)
    total, complete = np.mean(each.se**2, axis=0) + between, np.minimum(mean.freedom, 1e12)
    lost = np.divide(between, total, out=np.zeros_like(total), where=total > 0)
    observed = (complete + 1) / (complete + 3) * complete * (1 - lost)
    return mean._replace(
        se=np.sqrt(total),
        freedom=1 / (lost**2 / (count - 1) + 1 / observed),
        adjusted_se=np.sqrt(
            np.mean(each.adjusted_se**2, axis=0) + (1 + 1 / count) * np.var(each.adjusted, axis=0, ddof=1)
        ),
        size=mean.size * (1 - lost),
        other_size=mean.other_size * (1 - lost),
    )


@dataclass(frozen=True, eq=False, repr=False)
class Pooled(Effect):
    _parts: tuple[Effect, ...] = ()

    @property
    def vcov(self) -> pd.DataFrame:
        between = np.cov([part._evidence.value for part in self._parts], rowvar=False)
        return (sum(part.vcov for part in self._parts) + (len(self._parts) + 1) * between) / len(self._parts)

    @property
    def means_se(self) -> pd.Series | pd.DataFrame:
        between = self._by_arm(np.var([part._analysis.parts for part in self._parts], axis=0, ddof=1))
        return (
            (sum(part.means_se**2 for part in self._parts) + (len(self._parts) + 1) * between)
            / len(self._parts)
        ) ** 0.5

    def table(self) -> pd.DataFrame:
        """The counts and effective sample sizes are means over the imputations."""
        mean: pd.DataFrame = sum(part.table() for part in self._parts) / len(self._parts)
        return mean.assign(**self._columns)

    @cached_property
    def _within(self) -> Subgroups:
        each = [part._within for part in self._parts]
        levels = self._parts[0].subgroups.index
        if not all(part.subgroups.index.equals(levels) for part in self._parts):
            raise DataError("The imputations have different subgroups, so those cannot be pooled.")
        return Subgroups(
            _rubin([one.evidence for one in each]),
            np.all([one.by_construction for one in each], axis=0),
            [reason for one in each for reason in one.undefined],
        )

    @cached_property
    def _subgroups(self) -> pd.DataFrame:
        """The rows are means over the imputations, which differ if the subgroup is imputed."""
        table = super()._subgroups
        return table.assign(rows=np.mean([part.subgroups.rows for part in self._parts], axis=0))

    @cached_property
    def _by_construction(self) -> Vector:
        return np.all([part._by_construction for part in self._parts], axis=0)

    def _interval_notes(self) -> list[str]:
        within = np.mean([part._evidence.se**2 for part in self._parts], axis=0)
        lost = np.max(
            1 - within / np.maximum(self._evidence.se**2, 1e-300), where=~self._by_construction, initial=0
        )
        return [
            f"Pooled over {len(self._parts)} imputations by Rubin's rules. They make up to {lost:.0%} of the variance."
        ]
