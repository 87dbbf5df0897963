"""Calibration of the cost weight at which a given share of the rejected cross the threshold."""

import numpy as np

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.thresholds.constraints import NONE
from fairveil.scenarios.loader import load_scenario
from fairveil.scenarios.schema.agents import WEIGHT_LIMITS
from fairveil.scenarios.schema.scenario import Scenario
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.population_cache import PopulationCache
from fairveil.simulation.replicate import Replicate
from fairveil.simulation.training.strategic import create_training_applicants

CROSSING_KEY = "agents.cost.weight.crossing"
INITIAL_WEIGHT, STEP_FACTOR = 8.0, 8
# Errors in the crossing share: that at which the search stops, and the largest that is accepted.
TARGET_ERROR, MAX_ERROR = 0.001, 0.01
# These do not affect the training rows' first response to the unconstrained rule.
NEUTRAL_SETTINGS = {
    "decision_maker.training": "naive",
    "decision_maker.fit_weights": False,
    "decision_maker.observes": "all",
    "agents.network": None,
    "agents.turnover": None,
    "agents.outcomes": None,
    "agents.carryover": 0,
    "agents.belief.rate": 0,
    "agents.improvement": 0,
    "trace": None,
}


def build_context(scenario: Scenario, cache: PopulationCache | None = None) -> ScenarioContext:
    """Return the context of `scenario`, calibrating its cost weight if it sets `crossing`."""
    cache = cache or PopulationCache()
    if (share := scenario.agents.cost.crossing) is None:
        return ScenarioContext(scenario, cache)
    rate = {"agents.belief.rate": scenario.agents.belief.rate} if scenario.agents.columns else {}
    neutral_scenario = load_scenario(scenario, **NEUTRAL_SETTINGS | rate)
    key = neutral_scenario.model_dump_json(
        exclude={"population": {"data"}, "rounds": True, "regimes": True}
    )
    if key not in cache.weights:
        cache.weights[key] = _calibrate_weight(neutral_scenario, cache, share)
    return ScenarioContext(scenario, cache, cache.weights[key])


def _compute_crossing_share(scenario: Scenario, cache: PopulationCache, weight: float) -> float:
    """Return the share of rejected training rows that move to acceptance at this cost `weight`.

    The rows are those of replicate 0. Acceptance takes reaching the threshold, and passing any
    decline rules.
    """
    replicate = Replicate(ScenarioContext(scenario, cache, weight), 0)
    rule = replicate.get_rule_set(blind=False).get_rule(NONE)
    thresholds = rule.score_model.standardise_scores(rule.thresholds)
    parameters = rule.score_model.build_parameters(
        thresholds[None], thresholds, expected_counts=True
    )
    applicants = create_training_applicants(rule.score_model, replicate.sample, 0, parameters)
    threshold, read_column = np.float32(thresholds[0]), applicants.read_column
    is_rejected = read_column("score") < threshold
    is_rejected |= applicants.action_model.find_declined(np.arange(applicants.size))
    if not is_rejected.any():
        raise InputError(
            "nobody is below the threshold.", key=CROSSING_KEY, hint="Give the weight as a number."
        )
    applicants.run_round((0, 0))
    is_passing = (read_column("position") >= threshold) & ~read_column("declined")
    return float(is_passing[is_rejected].mean())


def _calibrate_weight(scenario: Scenario, cache: PopulationCache, target_share: float) -> float:
    """Return the cost weight whose crossing share is closest to `target_share`.

    The search steps by `STEP_FACTOR` until it brackets the target, and then bisects on a log scale.
    It raises `InputError` if no weight comes within `MAX_ERROR`.
    """
    lower = upper = None
    weight, shares = INITIAL_WEIGHT, {}
    while weight not in shares:
        shares[weight] = _compute_crossing_share(scenario, cache, weight)
        if abs(shares[weight] - target_share) <= TARGET_ERROR:
            break
        lower, upper = (weight, upper) if shares[weight] > target_share else (lower, weight)
        next_weight = (
            np.sqrt(lower * upper)
            if lower and upper
            else weight * STEP_FACTOR ** (1 if lower else -1)
        )
        weight = float(f"{np.clip(next_weight, *WEIGHT_LIMITS):.4g}")
    nearest = min(shares, key=lambda trial_weight: abs(shares[trial_weight] - target_share))
    if abs(shares[nearest] - target_share) <= MAX_ERROR:
        return nearest
    if not lower:
        raise InputError(
            f"at most {max(shares.values()):.3f} of those below the threshold can reach it, "
            "however cheap moving is.",
            key=CROSSING_KEY,
            hint="Widen population.mutable, or give a smaller share.",
        )
    raise InputError(
        f"no weight gives {target_share:g}, since many cross at the same one. The nearest share is "
        f"{shares[nearest]:.3f}.",
        key=CROSSING_KEY,
        hint="Give that.",
    )
