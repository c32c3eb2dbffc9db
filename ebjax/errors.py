"""The exceptions. Each names the column or term at fault, and the way out."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import islice
from numbers import Real


class Error(Exception):
    """Base of every exception that ebjax raises."""


class DataError(Error, ValueError):
    """The data or an option cannot be used as given."""


class ConvergenceError(Error):
    """The solver reached neither balance nor a proof that balance is impossible."""


class InfeasibleError(Error):
    """No weights meet the constraints.

    Attributes:
        terms: The terms in conflict.
        tolerance: The smallest `tolerance`, to three digits, at which the fit succeeds.
        tolerances: By term, a `tolerance` that succeeds by loosening only a few, if one was found.
        max_weight: The smallest `max_weight` at which it succeeds, where the cap is the cause.
        min_weight: Likewise, the largest `min_weight`.
        ratio_bounds: Likewise, the `ratio_bounds` given, widened by the least factor that works.
        rows: Index labels of the target population's rows outside another group's range.
    """

    def __init__(
        self,
        message: str,
        terms: Sequence[str] = (),
        tolerance: float | None = None,
        max_weight: float | None = None,
        rows: Sequence[Hashable] = (),
        min_weight: float | None = None,
        ratio_bounds: tuple[float, float] | None = None,
        tolerances: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(message)
        self.terms = list(terms)
        self.tolerance = tolerance
        self.tolerances = tolerances and dict(tolerances)
        self.max_weight = max_weight
        self.min_weight = min_weight
        self.ratio_bounds = ratio_bounds
        self.rows = list(rows)


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, quoted, for a message."""
    shown = [repr(item.item() if hasattr(item, "item") else item) for item in islice(items, most + 1)]
    return ", ".join(shown[:most] + ["..."] * (len(shown) > most))


def check_choice(option: str, value: object, choices: Iterable[object]) -> None:
    allowed = list(choices)
    if value not in allowed:
        raise DataError(f"{option} must be one of {listing(allowed, 20)}, not {value!r}.")


def check_count(option: str, value: object, least: int, most: int | None = None) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise DataError(f"{option} must be a whole number of at least {least}, not {value!r}.")
    if most is not None and value.__index__() > most:
        raise DataError(f"{option} is {value:,}, and the limit is {most:,}.")


def check_level(level: object) -> None:
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise DataError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
