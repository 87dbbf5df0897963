"""Pruned frontiers against full frontiers, in float64."""

import numpy as np
import pytest
from scipy.special import expit

from fairveil.agents.actions.constrained import pruning
from fairveil.agents.actions.constrained.pruning import PrunedFrontiers, PruningParameters


@pytest.mark.parametrize("noise", [0, 0.003, 0.1, 2])
@pytest.mark.parametrize("seed", range(5))
def test_no_belief_or_cost_weight_loses_its_best_action(seed, noise, monkeypatch):
    monkeypatch.setattr(pruning, "MIN_STATES_PER_THREAD", 20 * (1 + seed))
    rng, count = np.random.default_rng(seed), 60
    lengths = rng.integers(1, 120, count)
    frontiers = [
        np.vstack([[0, 0, 0], rng.random((n - 1, 3)).cumsum(0) * [0.01, 0.02, 0]]) for n in lengths
    ]
    tables = {
        "frontiers": np.c_[lengths.cumsum() - lengths, lengths, lengths, 0 * lengths]
        .astype("i4")
        .ravel(),
        "actions": np.vstack(frontiers).astype("f4").ravel(),
    }
    scores, groups = rng.normal(-0.5, 0.7, count).astype("f4"), rng.integers(2, size=count)
    thresholds = rng.normal(0, 0.4, (2, 1 + seed)).astype("f4")
    min_weights, max_weights = np.array([0.5, 2]), np.array([0.5, 9])
    parameters = PruningParameters(
        thresholds, 1 / noise if noise else 0.0, min_weights, max_weights
    )
    starts, rows = pruned = PrunedFrontiers.from_tables(tables, scores, groups, parameters)
    assert len(rows) < 0.6 * lengths.sum()
    for state, (frontier, group) in enumerate(zip(frontiers, groups, strict=True)):
        margins = (scores[state] + frontier[:, 1:2].astype("f4")) - thresholds[group]
        probabilities = expit(margins / noise) if noise else 1.0 * (margins >= 0)
        beliefs = rng.dirichlet(np.full(1 + seed, 0.3), 50)
        weights = rng.uniform(min_weights[group], max_weights[group], (50, 1))
        utilities, state_rows = (
            beliefs @ probabilities.T - weights * frontier[:, 0],
            rows[starts[state] : starts[state + 1]],
        )
        indices = state_rows[:, 2].astype(int)
        assert indices[0] == 0 and state_rows[:, 3:] == pytest.approx(
            probabilities[indices], abs=1e-5
        )
        assert utilities[:, indices].max(axis=1) == pytest.approx(utilities.max(axis=1), abs=1e-6)

    second_copy = pruned.append_states(pruned).select_states(np.arange(2 * count) >= count)
    assert (second_copy.starts == starts).all() and (second_copy.rows == rows).all()
