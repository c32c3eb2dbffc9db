"""The least-entropy-distance shares under constraints, for a batch of problems that differ only a little.

By the Karush-Kuhn-Tucker conditions the shares are `clip(base * exp(terms @ multipliers), floor, cap)`, where a
term with a tolerance has a multiplier only if its mean is at a limit. SciPy finds which are, and Newton's method
then solves those as equations to rounding error, which finite differences need.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linprog, minimize

from bench.options_oracle.refusals import NoWeights


class Constraints(NamedTuple):
    """B problems on the same n rows and k terms."""

    terms: np.ndarray  # (n, k)
    targets: np.ndarray  # (B, k)
    tolerance: np.ndarray  # (k,), in the terms' units
    base: np.ndarray  # (B, n), positive
    floor: np.ndarray  # (B, n), on the shares
    cap: np.ndarray  # (B, n)


def entropy_shares(constraints: Constraints) -> np.ndarray:
    """(B, n), each row of which sums to 1."""
    problem = _standardised(constraints)
    _check_feasible(problem)
    rough = _rough_multipliers(problem)
    sides = np.sign(rough) * (np.abs(rough) > 1e-7) * (problem.tolerance > 0)
    binding = (problem.tolerance == 0) | (sides != 0)

    # A positive multiplier pulls a mean up, and so only as far as its lower limit.
    goals = problem.targets - sides * problem.tolerance
    terms = problem.terms[:, binding]
    multipliers = np.tile(rough[binding], (len(goals), 1))
    for _ in range(50):
        tilted = problem.base * np.exp(multipliers @ terms.T)
        shares = np.clip(tilted, problem.floor, problem.cap)
        gaps = goals[:, binding] - shares @ terms
        if np.abs(gaps).max() < 1e-14:
            break
        free = shares * (shares == tilted)
        jacobian = (terms.T * free[:, None, :]) @ terms
        # The indicators of a categorical are collinear, hence the pseudo-inverse.
        multipliers += np.einsum("bjk,bk->bj", np.linalg.pinv(jacobian, 1e-11, hermitian=True), gaps)

    misses = np.abs(shares @ problem.terms - problem.targets) - problem.tolerance
    if not misses.max() < 1e-12 or (multipliers * sides[binding] < 0).any():
        raise RuntimeError("The oracle's own weights do not meet the conditions for an optimum.")
    return shares


def _standardised(constraints: Constraints) -> Constraints:
    """The same problems, with terms of unit spread, and a first term of ones that makes the shares sum to 1."""
    centre = constraints.terms.mean(axis=0)
    spread = constraints.terms.std(axis=0)
    spread = np.where(spread > 0, spread, 1.0)
    return constraints._replace(
        terms=np.insert((constraints.terms - centre) / spread, 0, 1.0, axis=1),
        targets=np.insert((constraints.targets - centre) / spread, 0, 1.0, axis=1),
        tolerance=np.insert(constraints.tolerance / spread, 0, 0.0),
        base=constraints.base / constraints.base.sum(axis=1, keepdims=True),
    )


def _check_feasible(problem: Constraints) -> None:
    highest = problem.targets[0] + problem.tolerance
    lowest = problem.targets[0] - problem.tolerance
    program = linprog(
        np.zeros(len(problem.terms)),
        A_ub=np.vstack([problem.terms.T, -problem.terms.T]),
        b_ub=np.concatenate([highest, -lowest]),
        bounds=np.column_stack([problem.floor[0], problem.cap[0]]),
    )
    if not program.success:
        raise NoWeights("no weights meet the constraints")


def _rough_multipliers(problem: Constraints) -> np.ndarray:
    """Of the first problem. Each is a difference of two positive parts, which makes the dual smooth."""
    base = problem.base[0]
    targets = problem.targets[0]

    def negative_dual(parts: np.ndarray) -> tuple[float, np.ndarray]:
        up, down = np.split(parts, 2)
        exponents = problem.terms @ (up - down)
        shares = np.clip(base * np.exp(np.clip(exponents, -200, 200)), problem.floor[0], problem.cap[0])
        divergence = shares @ (np.log(shares / base) - 1)
        gaps = shares @ problem.terms - targets
        value = (up - down) @ gaps + (up + down) @ problem.tolerance - divergence
        return value, np.concatenate([problem.tolerance + gaps, problem.tolerance - gaps])

    parts = np.zeros(2 * len(targets))
    positive = [(0, None)] * len(parts)
    precision = {"ftol": 0, "gtol": 1e-10, "maxiter": 5000, "maxcor": 30}
    # The dual is linear along a sum of collinear terms, where L-BFGS-B can stall until it is started afresh.
    for _ in range(3):
        parts = minimize(negative_dual, parts, jac=True, bounds=positive, options=precision).x
    up, down = np.split(parts, 2)
    return up - down
