"""Verdicts on random problems, inside, on and just outside the boundary, against a linear program."""

from collections import Counter

import numpy as np
from scipy.optimize import linprog

import ebjax
from ebjax.runtime.programs import Program
from ebjax.solver.dual import Problem
from ebjax.solver.search import find_root, tilt_at
from ebjax.solver.terms import Terms

PLACES = ("inside", "boundary", "outside")


def random_rows(rng, n, k):
    makers = [
        lambda: rng.standard_normal(n),
        lambda: rng.lognormal(0, 1.5, n),
        lambda: rng.standard_t(2, n),
        lambda: rng.random(n) < rng.uniform(0.03, 0.5),
        lambda: rng.integers(0, 6, n),
    ]
    rows = np.column_stack([makers[0](), *(makers[i]() for i in rng.integers(len(makers), size=k - 1))])
    if k > 3 and rng.random() < 0.3:
        rows[:, -1] = rows[:, 1] - 2 * rows[:, 2]
    return rows


def random_problem(seed, place, sizes=(5, 30, 200), widths=(2, 4, 7, 12)):
    """Rows, targets and base weights on a unit scale; then units and offsets to disguise them with."""
    rng = np.random.default_rng([seed, PLACES.index(place)])
    n, k = rng.choice(sizes), rng.choice(widths)
    rows, mix = random_rows(rng, n, k), rng.dirichlet(np.full(n, rng.choice([0.2, 1.0])))
    normal = np.append(1.0, rng.standard_normal(k - 1) * (rng.random(k - 1) < 0.5))
    if place != "inside":
        # Flatten the top of the cloud into a face, and mix only the rows on it.
        heights = rows @ normal
        top = np.quantile(heights, rng.uniform(0.6, 1), method="nearest")
        rows[:, 0] -= np.maximum(heights - top, 0)
        mix = rng.dirichlet(np.ones(n)) * (heights >= top)
    targets = mix @ rows / mix.sum()
    if place == "outside":
        targets += 10 ** rng.uniform(-5, 0) * normal
    base = rng.lognormal(0, 2, n) if rng.random() < 0.5 else np.ones(n)
    units = 10 ** rng.uniform(-6, 6, k)
    return rows, targets, base, units, units * rng.choice([0, 0, 2019], k)


def least_imbalance(rows, targets, tolerance=0.0, cap=None):
    """The least t for which some weights are within tolerance + t of every target."""
    n, k = rows.shape
    gaps, slack = (rows - targets).T, -np.ones((k, 1))
    found = linprog(
        np.append(np.zeros(n), 1),
        np.block([[gaps, slack], [-gaps, slack]]),
        np.tile(np.broadcast_to(tolerance, k), 2),
        np.append(np.ones(n), 0)[None],
        [1],
        [(0, cap)] * n + [(0, None)],
        options={"primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-9},
    )
    return found.fun


def judge(status, weights, rows, targets, tolerance=0.0, cap=None):
    """Whether a verdict agrees with the linear program and, if there are weights, they meet the constraints."""
    distance = least_imbalance(rows, targets, tolerance, cap)
    if status == ebjax.Status.CONVERGED:
        allowed = tolerance + 1e-8 * rows.std(axis=0) + 1e-11
        holds = np.all(np.abs(weights @ rows - targets) <= allowed) and weights.max() <= (cap or 1) + 1e-12
        return "agrees" if holds and distance < 1e-7 and abs(weights.sum() - 1) < 1e-9 else "WRONG WEIGHTS"
    if status == ebjax.Status.INFEASIBLE:
        return "agrees" if distance > 1e-9 else "WRONGLY INFEASIBLE"
    return f"NO VERDICT, {'feasible' if distance < 1e-9 else 'infeasible'}"


def check_exact(seed, place, solver="newton", **shapes):
    rows, targets, base, units, offsets = random_problem(seed, place, **shapes)
    found = ebjax.solve(rows * units + offsets, targets * units + offsets, base, solver=solver)
    return judge(found.status, found.weights, rows, targets)


@Program
def solve_constrained(problem):
    root = find_root(problem)
    return root.status, tilt_at(root, problem)[1].weights


def check_constrained(seed, place, **shapes):
    """With random tolerances, some of them 0, and a cap."""
    rows, targets, base, units, _ = random_problem(seed, place, **shapes)
    (n, k), rng = rows.shape, np.random.default_rng(seed)
    tolerance, cap = 10 ** rng.uniform(-3, 0, k) * (rng.random(k) < 0.7), rng.choice([1.5, 4, 20]) / n
    terms = ((rows - targets) * units).T
    problem = Problem(
        Terms(terms), np.zeros(k), base, targets * units, np.ones(k, bool), tolerance * units, np.full(n, cap)
    )
    return judge(*solve_constrained(problem), rows, targets, tolerance, cap)


def main(problems=100_000):
    checks = [check_exact] * 4 + [check_constrained]
    tally = Counter()
    for seed in range(problems):
        check, place = checks[seed % 5], PLACES[seed % 3]
        verdict = check(seed, place)
        tally[check.__name__, place, verdict] += 1
        if verdict != "agrees":
            print(check.__name__, seed, place, verdict, flush=True)
    for case, number in sorted(tally.items()):
        print(*case, number)
