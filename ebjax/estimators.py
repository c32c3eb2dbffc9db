"""Estimators of a `Sample`, for `ebjax.simulate` or for direct use."""

from ebjax.simulation.estimators import entropy, matching, propensity, regression

__all__ = ["entropy", "matching", "propensity", "regression"]
