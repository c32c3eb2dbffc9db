"""What a statistic is: a pure function of the final weights, and the columns that it reads."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ebjax.errors import DataError, check_choice
from ebjax.runtime.introspection import run_lazy_imports
from ebjax.runtime.machine import Vector
from ebjax.runtime.names import is_ours
from ebjax.runtime.programs import Leaf, Program, constant
from ebjax.statistics.adjustment import Adjustment
from ebjax.weights.layout import Membership
from ebjax.weights.weigher import Weights

SCALES = ("difference", "ratio", "odds_ratio")
Contrasts = tuple[tuple[int, ...], ...]  # each a coefficient per arm
_STATIC = {"static": True}


class Source(Protocol):
    """Where a statistic's columns come from: a data frame, or a simulated sample. All are row vectors."""

    @property
    def arms(self) -> Membership:
        """Its codes are positions among the treatment's levels."""

    def numbers(self, column: Any) -> tuple[Hashable, Leaf]:
        """A column's label and values."""

    def design(self, formula: str) -> tuple[Leaf, dict[str, Leaf]]:
        """An outcome model's outcome, and its regressors by name."""

    @property
    def contrasts(self) -> dict[str, tuple[int, ...]]:
        """The comparisons of the arms, by label."""

    @property
    def dose_moments(self) -> int:
        """How many powers of a dose were balanced; 0 without one."""


class Reading(NamedTuple):
    """What a statistic took from its source."""

    columns: tuple[Leaf, ...]
    labels: list[Hashable]  # of its figures
    several: bool = False  # whether results are Series, even of one figure
    constants: dict[str, Leaf] | None = (
        None  # keywords for its function; "derived" is a shortcut made from the columns
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Measure:
    """A statistic bound to its columns: a pure function from weights to figures.

    Its parts are (arms, m) for a statistic of each arm, and else (1, m). Its figures are their contrasts,
    on the log scale for ratios.
    """

    function: Callable[..., Any] = field(metadata=_STATIC)  # a user's is captured before any program sees it
    by_arm: bool = field(metadata=_STATIC)
    contrasts: Contrasts = field(metadata=_STATIC)
    scale: str = field(metadata=_STATIC)
    arms: Membership
    columns: tuple[Leaf, ...]
    constants: dict[str, Leaf] | None
    total: Leaf  # (), what each arm's weights sum to
    adjustment: Adjustment | None = None
    smooth: bool = field(default=True, metadata=_STATIC)  # whether its gradient is of any use
    skewed: bool = field(default=True, metadata=_STATIC)  # whether its interval should allow for skewness
    shares: bool | None = field(
        default=False, metadata=_STATIC
    )  # whether its parts are; None if its columns are 0/1

    totals: bool = field(
        default=False, metadata=_STATIC
    )  # whether its parts grow in proportion to the weights
    picked: int | None = field(default=None, metadata=_STATIC)  # one of the m, if not all are wanted

    def gives_shares(self) -> Array:
        """For each of its m outcomes, or for all."""
        if self.shares is not None:
            return jnp.array(self.shares)
        return jnp.stack([jnp.all((y == 0) | (y == 1)) for y in self.columns])

    def with_columns(self, columns: Sequence[Array]) -> Measure:
        constants = self.constants and {
            name: value for name, value in self.constants.items() if name != "derived"
        }
        return replace(self, columns=tuple(columns), constants=constants)

    def of_rows(self, rows: Vector) -> Measure:
        """On the host: of these slots alone."""
        arms = Membership(self.arms.codes[rows], self.arms.count)
        return replace(self, arms=arms, columns=tuple(column[rows] for column in self.columns))

    def parts(self, weights: Weights) -> Array:
        shares = weights.shares if self.adjustment is None else self.adjustment(weights)
        shares = shares if self.smooth else constant(shares)
        keywords = dict(self.constants or {})
        if is_ours(self.function) and "total" in inspect.signature(self.function).parameters:
            keywords["total"] = self.total

        def of(shares: Array, *rows: Array) -> Array:
            found = self.function(shares * self.total, *rows, **keywords)
            found = jnp.array(list(found.values()) if isinstance(found, Mapping) else found, float)
            return found if self.picked is None else found[self.picked]

        rows = shares, self.arms.codes, *self.columns
        if not self.by_arm:
            return of(*rows).reshape(1, -1)
        by_arm = self.arms.each(*rows)
        parts = jnp.stack([of(*own).ravel() for own in by_arm])
        if self.arms.edges is not None:  # each was weighted by itself, and so has weight
            return parts
        if self.totals:
            return parts
        # A subgroup or a replicate may lack an arm. Its total is then 0, but its survival is not 1.
        has_weight = jnp.stack([jnp.any(own[0] != 0) for own in by_arm])
        return jnp.where(has_weight[:, None], parts, jnp.nan)

    def figures(self, parts: Array) -> Array:
        """Contrast by outcome, flattened."""
        if self.scale == "odds_ratio":
            # A weighted mean of ones can round to just under 1, which would give finite odds.
            parts /= 1 - jnp.where(parts < 1 - 1e-12, parts, 1.0)
        linked, signs = parts if self.scale == "difference" else jnp.log(parts), np.array(self.contrasts)
        return jnp.concatenate(
            [sum(sign * linked[arm] for arm, sign in enumerate(row) if sign) for row in signs]
        )

    def __call__(self, weights: Weights) -> Array:
        return self.figures(self.parts(weights))


parts_of = Program(Measure.parts)


class Statistic:
    """Any function of the final weights, to stand wherever an outcome's name does.

    Args:
        function: A JAX function `(weights, arm, *columns)` that returns a number, or a dict of numbers.
            The weights are scaled as `fit.weights`, and `arm` is 1 for the treated and 0 for controls.
            Rows come in no set order, and some have weight 0, which must not matter.
        columns: Names of numeric columns, or arrays. In a study, they name entries of `Sample.y`.
        by_arm: Call the function once for each arm, on rows of which only that arm's have weight, and report the
            contrast. The result then takes `scale=`, and has `means`.
        smooth: Whether its standard error may come from its gradient, or must come from a bootstrap. By default
            the gradient is tried.

    The function is captured, with all that it closes over, each time that the statistic is passed to a method.
    """

    is_mean = False  # whether it is linear in the weights, as sharp bounds and omitted-variable figures need
    scales: Sequence[str] = SCALES  # the first is the default
    skewed, shares = True, cast("bool | None", False)  # as in `Measure`
    note = ""  # for its summary
    follow_up: tuple[Any, Any] | None = None  # its columns of times and events, if it has them

    def __init__(
        self, function: Callable[..., Any], *columns: Any, by_arm: bool = False, smooth: bool | None = None
    ) -> None:
        check_choice("smooth", smooth, (None, True, False))
        if not callable(function):
            raise DataError(f"A Statistic takes a function and then its columns, not {function!r} first.")
        self.function = function
        self.columns = columns
        self.by_arm = by_arm
        self.smooth = smooth

    def __repr__(self) -> str:
        return f"Statistic({self.name})"

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", "statistic"))

    def title(self, labels: str, treatment: str) -> str:
        """What is estimated, for a heading."""
        return self.name

    def read(self, source: Source) -> Reading:
        columns = tuple(source.numbers(column)[1] for column in self.columns)
        run_lazy_imports(self.function)
        found = []
        try:
            with jax.enable_x64(True):
                weights = jax.ShapeDtypeStruct(source.arms.codes.shape, float)
                jax.eval_shape(
                    lambda *given: found.append(self.function(*given)), weights, source.arms.codes, *columns
                )
        except (TypeError, IndexError, ValueError) as error:
            raise DataError(
                f"Cannot trace the statistic {self.name} with JAX: {str(error).splitlines()[0]} It must take weights, "
                f"arm and {len(columns)} column(s), and use jax.numpy, with masks in place of selected rows. "
                "An array with a value for each row must be one of those columns."
            ) from error
        several = isinstance(found[0], Mapping)
        numbers = list(found[0].values()) if several else found
        if not numbers or any(
            getattr(one, "shape", () if np.isscalar(one) else None) != () for one in numbers
        ):
            shapes = jax.tree.map(np.shape, found[0])
            raise DataError(
                f"The statistic {self.name} must return a number or a dict of numbers, not shape {shapes}."
            )
        return Reading(columns, list(found[0]) if several else [self.name], several)

    def check(
        self, measure: Measure, reading: Reading, shares: Vector, describe: Callable[[int], str]
    ) -> None:
        """Refuse concrete columns on which it means nothing. `describe` names an arm's rows."""

    def events(self, reading: Reading) -> list[tuple[Hashable, Array]]:
        """Its concrete 0/1 columns, whose counts a summary shows."""
        return []

    def undefined(self, measure: Measure, reading: Reading, parts: Array) -> str:
        """Why a figure is not finite."""
        if np.isfinite(np.asarray(parts)).all():
            arms = np.round(parts.T, 6).tolist()
            return f"The {measure.scale} for {reading.labels} is undefined: the arms have {arms}."
        return (
            f"The statistic {self.name} is not finite: it gives {np.squeeze(parts)}. Guard it against 0 / 0."
        )

    def risk_ratio(self, ratio: float, measure: Measure, parts: Array, shares: Vector) -> float:
        """The risk ratio that a figure on a ratio scale stands for in an E-value."""
        # VanderWeele's approximation, for a common outcome.
        return ratio**0.5 if measure.scale == "odds_ratio" and parts.max() > 0.15 else ratio

    def bind(
        self, source: Source, contrasts: Contrasts, scale: str | None, total: float
    ) -> tuple[Measure, Reading]:
        if not self.by_arm and len(contrasts[0]) > 1 and scale not in (None, self.scales[0]):
            raise DataError(
                f"scale= compares the arms, and {self.name} is one figure of them all. Leave it out."
            )
        check_choice("scale", scale := scale or self.scales[0], self.scales)
        reading = self.read(source)
        measure = Measure(
            self.function,
            self.by_arm,
            contrasts if self.by_arm else ((1,),),
            scale,
            source.arms,
            reading.columns,
            reading.constants,
            np.float64(total),
            skewed=self.skewed,
            shares=self.shares,
        )
        return measure, reading
