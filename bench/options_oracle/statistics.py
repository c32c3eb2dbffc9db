"""The oracle's statistics, by their textbook definitions. Weights are (B, n), and results (B, m)."""

import numpy as np
from scipy.special import expit

from bench.options_oracle.refusals import NoAnswer


def mean(weights: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    return weights @ outcomes / weights.sum(axis=1, keepdims=True)


def regression_at(weights: np.ndarray, outcomes: np.ndarray, terms: np.ndarray, at: np.ndarray) -> np.ndarray:
    """What weighted least squares on the terms (n, k) predicts at the point (B, k)."""
    centre = mean(weights, terms)
    centred = terms - centre[:, None, :]
    weighted = (centred * weights[..., None]).transpose(0, 2, 1)
    slopes = np.linalg.pinv(weighted @ centred, 1e-11, hermitian=True) @ weighted @ outcomes
    return mean(weights, outcomes) + np.einsum("bk,bkm->bm", at - centre, slopes)


def coefficient_of_variation(weights: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    first = mean(weights, outcome[:, None])
    second = mean(weights, outcome[:, None] ** 2)
    return np.sqrt(second - first**2) / first


def moment_and_total(weights: np.ndarray, arm: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """The first depends on how the arms are coded, and the second on what the weights sum to."""
    moment = mean(weights, ((1 + arm) * outcome)[:, None])
    return np.column_stack([moment, weights @ outcome / 100])


def survival(weights: np.ndarray, time: np.ndarray, event: np.ndarray, at: list[float]) -> np.ndarray:
    _check_follow_up(weights, time, event, max(at))
    times, curve = _kaplan_meier(weights, time, event)
    return curve[:, np.searchsorted(times, at, side="right") - 1]


def restricted_mean(weights: np.ndarray, time: np.ndarray, event: np.ndarray, horizon: float) -> np.ndarray:
    _check_follow_up(weights, time, event * (time < horizon), horizon)
    times, curve = _kaplan_meier(weights, time, event)
    widths = np.diff(np.minimum(times, horizon), append=horizon)
    return curve @ widths[:, None]


def _kaplan_meier(weights: np.ndarray, time: np.ndarray, event: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Time 0 and the times of events, and the curve's height from each of them on."""
    times = np.append(0.0, np.unique(time[(event == 1) & (weights[0] > 0)]))
    at_risk = weights @ (time[:, None] >= times)
    events = (weights * event) @ (time[:, None] == times)
    return times, np.cumprod(1 - events / at_risk, axis=1)


def _check_follow_up(weights: np.ndarray, time: np.ndarray, event: np.ndarray, until: float) -> None:
    counted = weights[0] > 0
    if not event[counted].any():
        raise NoAnswer("an arm has no events")
    if time[counted].max() < until:
        raise NoAnswer("a time is past an arm's follow-up")


def log_hazards(
    weights: np.ndarray, time: np.ndarray, event: np.ndarray, arms: list[np.ndarray]
) -> np.ndarray:
    """Each arm's, less the first's: Newton's method on Cox's partial likelihood, with Breslow's ties."""
    for rows in arms:
        _check_follow_up(weights * rows, time, event, 0.0)
    times = np.unique(time[(event == 1) & (weights[0] > 0)])
    at_risk = np.stack([(weights * rows) @ (time[:, None] >= times) for rows in arms], axis=-1)
    events = np.stack([(weights * rows * event) @ (time[:, None] == times) for rows in arms], axis=-1)

    logs = np.zeros((len(weights), len(arms)))
    for _ in range(25):
        risks = at_risk * np.exp(logs[:, None, :])
        chances = risks / risks.sum(axis=2, keepdims=True)  # that an event at each time is in each arm
        expected = chances * events.sum(axis=2, keepdims=True)
        gradient = (events - expected).sum(axis=1)
        information = expected.sum(axis=1)[..., None] * np.eye(len(arms)) - expected.mT @ chances
        step = np.linalg.solve(information[:, 1:, 1:], gradient[:, 1:, None])[..., 0]
        logs[:, 1:] += step
        if np.abs(step).max() < 1e-10:
            return logs
    raise NoAnswer("the hazard ratio is 0 or infinite")


def coefficients(weights: np.ndarray, outcome: np.ndarray, design: np.ndarray, family: str) -> np.ndarray:
    """Of a generalised linear model with its canonical link, by Newton's method."""
    if np.linalg.matrix_rank(design[weights[0] > 0]) < design.shape[1]:
        raise NoAnswer("the terms are collinear")
    found = np.zeros((len(weights), design.shape[1]))
    for _ in range(25):
        fitted, variance = _mean_and_variance(found @ design.T, family)
        information = (design.T * (weights * variance)[:, None, :]) @ design
        gradient = (weights * (outcome - fitted)) @ design
        step = np.linalg.solve(information, gradient[..., None])[..., 0]
        found += step
        if np.abs(step).max() < 1e-10:
            return found
    raise NoAnswer("the terms separate the outcome")


def _mean_and_variance(index: np.ndarray, family: str) -> tuple[np.ndarray, np.ndarray]:
    if family == "binomial":
        return expit(index), expit(index) * expit(-index)
    if family == "poisson":
        return np.exp(index), np.exp(index)
    return index, np.ones_like(index)


def dose_response(
    weights: np.ndarray, outcome: np.ndarray, dose: np.ndarray, degree: int, at: list[float]
) -> np.ndarray:
    """A polynomial in the dose, which for a 0/1 outcome is of the log odds."""
    family = "binomial" if np.isin(outcome, (0, 1)).all() else "gaussian"
    found = coefficients(weights, outcome, np.vander(dose - dose.mean(), degree + 1), family)
    index = found @ np.vander(np.array(at) - dose.mean(), degree + 1).T
    return _mean_and_variance(index, family)[0]
