"""An estimate of the utility that truncated recourse searches lose, from a longer search."""

from typing import Any

import numpy as np
from scipy.special import expit

from fairveil.agents.actions.constrained.feature_states import FeatureStates
from fairveil.agents.actions.constrained.frontier import COST, GAIN, ParetoFrontiers
from fairveil.agents.parameters import RoundParameters
from fairveil.mechanisms.typing import Floats

SAMPLE_SIZE, BUDGET_FACTOR = 48, 24


def estimate_optimality_gap(states: FeatureStates, parameters: RoundParameters) -> dict[str, Any]:
    """Return the share of exact frontiers, and the utility lost by states below their threshold.

    Up to `SAMPLE_SIZE` such states are searched again with `BUDGET_FACTOR` times the budget. Each
    is assumed to have its group's cost weight and to know the threshold. If the candidates have
    different scorers, beliefs over them are uniform. The keys are stored in the run's record.
    """
    is_exact, noise = states.frontiers.is_exact, states.search_bounds.noise
    shortfalls = (parameters.true[states.groups] - states.scores)[:, None]
    if states.action_space.has_multiple_scorers:
        shortfalls = (
            parameters.believed.T[states.groups] - states.scores[:, None] - states.score_offsets
        )
    rejected = np.flatnonzero((shortfalls > 0).any(axis=1) | states.is_declined)
    if is_exact.all() or not len(rejected):
        return {"exact": float(is_exact.mean())}
    sample = rejected[
        np.unique(((np.arange(SAMPLE_SIZE) + 0.5) * len(rejected) / SAMPLE_SIZE).astype(int))
    ]
    cost_weights = parameters.linear_cost[states.groups[sample]]

    def compute_best_utilities(frontiers: ParetoFrontiers) -> Floats:
        """Return the highest utility on the frontier of each sampled state."""
        has_multiple_scorers = states.action_space.has_multiple_scorers
        gain_columns = slice(-shortfalls.shape[1], None) if has_multiple_scorers else [GAIN]
        utilities = []
        for index, shortfall in enumerate(shortfalls[sample]):
            actions = frontiers.get_frontier(index)
            margins = actions[:, gain_columns] - shortfall
            probabilities = (expit(margins / noise) if noise else margins >= 0).mean(axis=1)
            utilities.append((probabilities - cost_weights[index] * actions[:, COST]).max())
        return np.array(utilities)

    reference_frontiers = states.action_space.build_frontiers(
        states.get_features(sample), states.groups[sample], states.search_bounds, BUDGET_FACTOR
    )
    losses = (
        compute_best_utilities(reference_frontiers)
        - compute_best_utilities(states.frontiers.extract_rows(sample))
    ).clip(0)
    return {
        "exact": float(is_exact.mean()),
        "sampled": len(losses),
        "mean": losses.mean(),
        "most": losses.max(),
    }
