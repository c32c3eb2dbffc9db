"""Random combinations of options, each refused as documented or equal to a plain NumPy oracle."""

# cases, refusals and table say what is asked. oracle, with weights, entropy, statistics and variances, gives the
# right answers and imports nothing of ebjax. product gives ebjax's, and compare and runner judge them.

from bench.options_oracle.runner import main

__all__ = ["main"]
