"""Statistics: pure functions of the final weights. Each stands wherever an outcome's name does."""

from ebjax.statistics.models import dose_response, regression
from ebjax.statistics.time_to_event import hazard_ratio, rmst, survival

__all__ = ["dose_response", "hazard_ratio", "regression", "rmst", "survival"]
