"""A brute-force float64 model, which shares only its random draws with the engine."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from fairveil.agents.engine.rng import draw_uniform


def draw_uniforms(size, key):
    """Return the draws of agents 0 to `size` - 1 under the round's `key`."""
    return draw_uniform(np.arange(size, dtype="u4"), *np.array(key, "u4")).astype("f8")


def compute_probability(position, threshold, noise):
    """Return the probability of acceptance at `position`."""
    return expit((position - threshold) / noise) if noise else 1.0 * (position >= threshold)


def compute_cost(gain, shape, weight, kappa=1.0):
    """Return the cost of `gain`, where `shape` is "quadratic" or "distance"."""
    return weight * (gain**2 / (2 * kappa) if shape == "quadratic" else gain / np.sqrt(kappa))


def compute_utility(position, score, beliefs, thresholds, noise, shape, weight, kappa=1.0):
    """Return the believed probability of acceptance at `position`, less the cost of the move."""
    expected = compute_probability(np.asarray(position)[..., None], thresholds, noise) @ beliefs
    return expected - compute_cost(position - score, shape, weight, kappa)


def find_local_maxima(score, beliefs, thresholds, noise, shape, weight, kappa=1.0):
    """Return the local maxima's positions and utilities, best first, by refining a dense grid."""
    arguments = score, beliefs, thresholds, noise, shape, weight, kappa
    if not noise:
        points = np.unique(np.append(thresholds[thresholds > score], score))
    else:
        max_gain = np.sqrt(2 * kappa / weight) if shape == "quadratic" else np.sqrt(kappa) / weight
        near_thresholds = (thresholds[:, None] + noise * np.linspace(-30, 30, 601)).ravel()
        grid = np.unique(
            np.append(
                np.linspace(score, score + max_gain, 401), near_thresholds[near_thresholds > score]
            )
        )
        grid = grid[np.append(True, np.diff(grid) > 1e-9)]  # duplicates would hide a peak
        utilities = np.r_[-np.inf, compute_utility(grid, *arguments), -np.inf]
        peaks = np.flatnonzero(
            (utilities[1:-1] > utilities[:-2]) & (utilities[1:-1] >= utilities[2:])
        )
        low, high = grid[np.maximum(peaks - 1, 0)], grid[np.minimum(peaks + 1, len(grid) - 1)]
        for _ in range(6):
            fine_grid = np.linspace(low, high, 21, axis=1)
            points = fine_grid[
                np.arange(len(peaks)), compute_utility(fine_grid, *arguments).argmax(axis=1)
            ]
            step = (high - low) / 20
            low, high = np.maximum(points - step, score), points + step
    utilities = compute_utility(points, *arguments)
    order = np.argsort(-utilities, kind="stable")
    return points[order], utilities[order]


def solve_clearing_shift(margins, noise, share):
    """Return the shift that accepts `share`, and the acceptance probability of a tie."""
    if noise:
        return brentq(lambda shift: expit((margins - shift) / noise).mean() - share, -50, 50), 1
    shift = np.sort(margins)[::-1][int(np.ceil(share * len(margins))) - 1]
    return shift, (share * len(margins) - (margins > shift).sum()) / (margins == shift).sum()


def run_round(state, draw, *, believed, true, noise, shape, weights, kappa, improvement, carryover,
              learning_rate, shared=False, likelihood="feedback", adjacency=None, trust=1,
              random_acceptance=0, capacity=None):  # fmt: skip
    """Advance `state` by one round, and return each agent's results.

    `state` has "score", "qualification", "group" and "beliefs" (agent × candidate). `adjacency` is
    observer × neighbour.
    """
    score, group, beliefs = state["score"], state["group"], state["beliefs"]
    believed, true = (thresholds + state.get("shift", 0) for thresholds in (believed, true))
    position = np.array([
        find_local_maxima(s, b, believed[:, g], noise, shape, weights[g], kappa)[0][0]
        for s, b, g in zip(score, (1 - random_acceptance) * beliefs, group, strict=True)
    ])  # fmt: skip
    gain, shift, tie_probability = position - score, 0, 1
    if capacity:
        shift, tie_probability = solve_clearing_shift(
            position - true[group], noise, (capacity - random_acceptance) / (1 - random_acceptance)
        )
        state["shift"] = state.get("shift", 0) + shift

    def compute_acceptance(margins):
        passes = compute_probability(margins, shift, noise) * np.where(
            (margins == shift) & (not noise), tie_probability, 1
        )
        return random_acceptance + (1 - random_acceptance) * passes

    accepted = draw < compute_acceptance(position - true[group])
    qualified = state["qualification"] + improvement * gain >= 0

    if likelihood == "gaussian":
        likelihoods = np.exp(
            -((position[:, None] - believed.T[group] - shift) ** 2) / (2 * noise**2)
        )
    else:
        likelihoods = compute_acceptance(position[:, None] - believed.T[group])
        likelihoods = np.where(accepted[:, None], likelihoods, 1 - likelihoods)
    evidence = np.log(np.maximum(likelihoods, 1e-6))
    if shared:
        evidence = np.array([evidence[group == g].sum(axis=0) for g in range(len(true))])[group]
    if adjacency is not None:
        evidence = evidence + trust * adjacency @ evidence
    with np.errstate(divide="ignore"):
        log_weights = np.log(beliefs) + learning_rate * evidence
    updated = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
    updated /= updated.sum(axis=1, keepdims=True)

    state["beliefs"] = np.where(beliefs > 0, np.maximum(updated, 1e-30), 0)
    state["score"] = (1 - carryover) * score + carryover * position
    state["qualification"] = state["qualification"] + carryover * improvement * gain
    return {
        "gain": gain,
        "accepted": accepted,
        "qualified": qualified,
        "cost": compute_cost(gain, shape, weights[group], kappa),
        "burden": compute_cost(
            np.maximum(true[group] + shift - score, 0), shape, weights[group], kappa
        ),
    }


def apply_dynamics(
    state, initial_state, results, draw, *, outcomes=(0, 0), qualification_slope=0, turnover=(0, 0)
):
    """Apply outcomes and turnover after a round's `results`. Newcomers get `initial_state`."""
    change = results["accepted"] * np.where(results["qualified"], *outcomes)
    state["score"], state["qualification"] = (
        state["score"] + change,
        state["qualification"] + qualification_slope * change,
    )
    is_leaving = draw < np.where(results["accepted"], *turnover)
    for name in ("score", "qualification", "beliefs"):
        state[name] = np.where(is_leaving, initial_state[name].T, state[name].T).T
