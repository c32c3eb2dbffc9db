"""A simulated data set, and its way into the same arrays that a data frame takes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array, lax
from jax.typing import ArrayLike

from ebjax.errors import DataError, check_choice
from ebjax.frames.formula import parse_model
from ebjax.runtime.programs import Leaf
from ebjax.weights.layout import ByArm, Layout, Membership, lay_out_sample


class Sample(NamedTuple):
    """One simulated data set. With fixed group sizes, a NumPy `treated` makes estimation faster."""

    x: Leaf  # (n, k)
    treated: Leaf  # (n,), boolean
    y: Leaf | Mapping[str, Leaf]  # (n,), or a dict of such outcomes
    cluster: Leaf | None = None  # (n,), integers from 0 to below n
    score: Leaf | None = None  # (n,), the true propensity score, for model="known"
    truth: ArrayLike | Mapping[str, Any] | None = (
        None  # this sample's own estimand, or a dict as in `simulate`
    )

    @property
    def outcomes(self) -> dict[str, Array]:
        return dict(self.y) if isinstance(self.y, Mapping) else {"y": self.y}


class Estimate(NamedTuple):
    """What an estimator returns if it has its own standard error, and perhaps its own interval."""

    value: ArrayLike
    se: ArrayLike
    low: ArrayLike | None = None
    high: ArrayLike | None = None


def check_sample(sample: object) -> Sample:
    if not isinstance(sample, Sample):
        raise DataError(f"draw must return an ebjax.Sample(x, treated, y), not {type(sample).__name__}.")
    shapes = {
        name: np.shape(values) for name, values in {"treated": sample.treated, **sample.outcomes}.items()
    }
    if np.ndim(sample.x) != 2 or set(shapes.values()) != {np.shape(sample.x)[:1]}:
        raise DataError(
            f"A Sample needs x of shape (n, k) and the rest (n,), not x {np.shape(sample.x)}, {shapes}."
        )
    if sample.treated.dtype != bool:
        raise DataError(f"A Sample's treated must be boolean, not {sample.treated.dtype}. Use treated == 1.")
    return sample


class Arranged(NamedTuple):
    """Some of a sample's columns of x, and its row vectors."""

    terms: ByArm
    origin: Array
    present: Array
    cluster: Array | None
    score: Array | None


@dataclass(frozen=True)
class SampleSource:
    """A sample in its layout. The columns that a statistic names are entries of `Sample.y`."""

    sample: Sample
    layout: Layout

    @classmethod
    def of(cls, sample: Sample) -> SampleSource:
        layout = lay_out_sample(sample.treated.astype(bool))
        if not all(map(len, layout.blocks[0])):
            raise DataError("The sample has no treated rows, or no controls.")
        return cls(sample, layout)

    @property
    def arms(self) -> Membership:
        return self.layout.membership

    def numbers(self, column: Any) -> tuple[Hashable, Array]:
        check_choice("A statistic's column", column, self.sample.outcomes)
        return column, self.layout.take(floats(self.sample.outcomes[column]))

    def design(self, formula: str) -> tuple[Array, dict[str, Array]]:
        """Of the entries of `y`, and `treated`."""
        columns = {name: self.numbers(name)[1] for name in self.sample.outcomes} | {
            "treated": 1.0 * self.arms.codes
        }
        parsed = parse_model(formula, pd.DataFrame(columns=list(columns)))
        for factor in (parsed.treatment, *parsed.factors):
            check_choice(
                "In a study, a name in a formula", factor.label if not factor.categorical else None, columns
            )
        terms = ([factor.label for factor in term] for term in parsed.terms)
        return columns[parsed.treatment.label], {
            ":".join(names): jnp.prod(jnp.stack([columns[name] for name in names]), axis=0) for names in terms
        }

    @property
    def contrasts(self) -> dict[str, tuple[int, ...]]:
        return {"1 - 0": (-1, 1)}

    @property
    def dose_moments(self) -> int:
        return 0

    def arranged(self, columns: Sequence[int]) -> Arranged:
        sample, layout, x = self.sample, self.layout, floats(self.sample.x)
        # Column by column, so that compilation drops those that are not used.
        x = jnp.stack([x[:, column] for column in columns or [0]])
        first, middle, last = lax.stop_gradient((x[:, 0], x[:, x.shape[1] // 2], x[:, -1]))
        origin = jnp.clip(first, jnp.minimum(middle, last), jnp.maximum(middle, last))  # their median
        cluster = None if sample.cluster is None else layout.take(jnp.asarray(sample.cluster, int))
        score = None if sample.score is None else layout.take(floats(sample.score))
        terms = layout.arrange(x - origin[:, None])
        assert isinstance(terms, ByArm)
        return Arranged(terms, origin, jnp.asarray(layout.real), cluster, score)


def floats(values: Any) -> Array:
    return jnp.asarray(values.copy() if isinstance(values, np.ndarray) else values, dtype=float)
