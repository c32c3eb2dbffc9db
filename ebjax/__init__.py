"""Entropy balancing for causal inference, on JAX."""

from ebjax import datasets, estimators, statistics, studies
from ebjax.errors import ConvergenceError, DataError, Error, InfeasibleError
from ebjax.fitting.balance import balance
from ebjax.fitting.calibrate import calibrate
from ebjax.fitting.rivals import compare, match, propensity
from ebjax.results.bootstrap import Bootstrap
from ebjax.results.calibration import Calibration
from ebjax.results.effect import Effect
from ebjax.results.fit import Fit
from ebjax.results.frontier import Frontier
from ebjax.results.function import Inputs
from ebjax.results.pooling import pool
from ebjax.results.sensitivity import Sensitivity
from ebjax.simulation.checkpoint import load_study
from ebjax.simulation.engine import simulate
from ebjax.simulation.sample import Estimate, Sample
from ebjax.simulation.study import Study
from ebjax.solver.arrays import Solution, maxent, solve
from ebjax.solver.dual import Status
from ebjax.statistics.statistic import Statistic
from ebjax.version import __version__ as __version__

__all__ = [
    "Bootstrap",
    "Calibration",
    "ConvergenceError",
    "DataError",
    "Effect",
    "Error",
    "Estimate",
    "Fit",
    "Frontier",
    "InfeasibleError",
    "Inputs",
    "Sample",
    "Sensitivity",
    "Solution",
    "Statistic",
    "Status",
    "Study",
    "balance",
    "calibrate",
    "compare",
    "datasets",
    "estimators",
    "load_study",
    "match",
    "maxent",
    "pool",
    "propensity",
    "simulate",
    "solve",
    "statistics",
    "studies",
]
