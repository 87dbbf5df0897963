"""The results of each regime's model, and their combination into a `JobResult`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fairveil.mechanisms.metrics.confusion import CELLS
from fairveil.mechanisms.scorers.importance import measure_group_inference
from fairveil.mechanisms.thresholds.constraints import NONE
from fairveil.scenarios.groups import find_unknown_groups
from fairveil.scenarios.regimes import TODAY, find_baseline
from fairveil.simulation.backend_selection import BackendSelection
from fairveil.simulation.disclosure import Disclosure
from fairveil.simulation.execution.job_result import Arrays, JobResult
from fairveil.simulation.model import StrategicModel
from fairveil.simulation.replicate import Replicate
from fairveil.simulation.results.feature_changes import FeatureChange
from fairveil.simulation.results.io import to_json_compatible
from fairveil.simulation.results.today import TodayTotals, count_today
from fairveil.simulation.training.rule_set import RuleSet

INFERENCE_SAMPLE_SIZE = 4000  # the maximum for each of the two groups

Fits = list[dict[str, Any]]


@dataclass(frozen=True)
class RegimeResult:
    """The measures of one model's rounds so far, without any reference to the model's state."""

    rounds: Arrays
    groups: Arrays
    moves: list[FeatureChange]
    refits: Fits
    last_decisions: NDArray[np.uint8] | None
    trajectories: pd.DataFrame | None

    @classmethod
    def from_model(cls, model: StrategicModel, mechanisms: Sequence[str]) -> Self:
        """Collect the results of `model`, with a column of beliefs for each of `mechanisms`."""
        labels = {"replicate": model.replicate.number, "regime": model.regime}
        history, refits = model.history, model.decision_maker.refits
        return cls(
            history.compute_measures(),
            history.compute_group_measures(mechanisms),
            to_json_compatible(
                [{"regime": model.regime} | change for change in model.feature_changes]
            ),
            to_json_compatible(
                [labels | refit for refit in refits if refit["round"] < len(history)]
            ),
            model.last_decisions,
            model.trajectories if model.settings.trace else None,
        )


def list_mechanisms(regimes: Iterable[Disclosure | StrategicModel]) -> list[str]:
    """Return the distinct candidates of `regimes`, in the order of the result tables' columns."""
    return list(dict.fromkeys(name for regime in regimes for name in regime.candidates))


def describe_fits(replicate: Replicate, searches: Mapping[RuleSet, dict[str, Any]]) -> Fits:
    """Return a record's `fits`. `searches` maps each rule set to its recourse search's entries."""
    return to_json_compatible([
        {"replicate": replicate.number}
        | rule_set.describe_rules()
        | search
        | _measure_group_inference(replicate, rule_set)
        for rule_set, search in searches.items()
    ])  # fmt: skip


def build_job_result(
    replicate: Replicate,
    selection: BackendSelection,
    results: Mapping[str, RegimeResult],
    fits: Fits,
    is_built_in: bool = True,
) -> JobResult:
    """Combine the `results` of each regime, which must all end at the same round.

    Unless the model `is_built_in`, no regime is assumed to equal another one, or today's rule.
    """
    cohort, context, regime_results = replicate.cohort, replicate.context, results.values()
    sizes = {
        "agents": cohort.group_sizes,
        "distinct": cohort.distinct_sizes,
        "people": context.person_counts,
        "effective": cohort.effective_sizes,
        "compared": context.compared,
        "unknown": find_unknown_groups(context.scenario.population, context.groups),
    }
    metadata = to_json_compatible({
        "ran_on": {"backend": selection.backend.name},
        "device_note": selection.fallback_warning,
        "groups": {
            name: {key: values[group].item() for key, values in sizes.items()}
            for group, name in enumerate(context.groups)
        },
        "switches": _compute_decision_changes(results, cohort.group_sizes),
        "today": _get_today_totals(replicate, results) if is_built_in else count_today(replicate),
        "same_as": _find_same_regimes(replicate, results) if is_built_in else {},
        "network": context.network_builder.describe_edges(cohort),
    }) | {
        "fits": fits,
        "moves": [change for result in regime_results for change in result.moves],
        "refits": [refit for result in regime_results for refit in result.refits],
    }  # fmt: skip
    trajectories = None
    if context.scenario.trace:
        by_regime = {
            (name, replicate.number): result.trajectories for name, result in results.items()
        }
        trajectories = pd.concat(by_regime, names=["regime", "replicate"]).reset_index(level=[0, 1])
    rounds, groups = (
        [result.rounds for result in regime_results],
        [result.groups for result in regime_results],
    )
    return JobResult(_stack_arrays(rounds), _stack_arrays(groups), metadata, trajectories)


def _get_today_totals(replicate: Replicate, results: Mapping[str, RegimeResult]) -> TodayTotals:
    """Return today's totals, from round 0 of `unconstrained` if that is among `results`."""
    if not (result := results.get("unconstrained")):
        return count_today(replicate)
    groups = result.groups
    return {
        "counts": np.stack([groups[cell][0] for cell in CELLS[:4]], axis=-1).reshape(-1, 2, 2),
        "profits": groups["profit"][0] if "profit" in groups else None,
    }


def _find_same_regimes(replicate: Replicate, results: Mapping[str, RegimeResult]) -> dict[str, str]:
    """Map each regime to an earlier one, or `TODAY`, whose decisions are equal by construction."""
    context, scenario = replicate.context, replicate.context.scenario
    decision_maker, agents = scenario.decision_maker, scenario.agents
    is_static = not (
        context.can_move
        or decision_maker.noise
        or decision_maker.random_acceptance
        or decision_maker.capacity
        or decision_maker.training == "retrain"
        or agents.outcomes
    )
    first_by_design: dict[Any, str] = {(False, (NONE,), None): TODAY} if is_static else {}
    same_as = {}
    for name in results:
        disclosure = context.regimes[name]
        # The blinded rule set fits the mechanisms that the user gives thresholds or a model.
        has_user_rule = not (
            {*decision_maker.thresholds, *decision_maker.scorers} - {NONE}
        ).isdisjoint(disclosure.mechanisms)
        has_other_scorer = disclosure.regime.blind and (
            replicate.get_rule_set(blind=True).is_substitute or has_user_rule
        )
        beliefs = (
            disclosure.regime.constraint
            if context.can_move and not disclosure.is_truthful
            else None
        )
        design = has_other_scorer, disclosure.mechanisms, beliefs
        if (first := first_by_design.setdefault(design, name)) != name:
            same_as[name] = first
    return same_as


def _compute_decision_changes(
    results: Mapping[str, RegimeResult], group_sizes: NDArray[np.int64]
) -> dict[str, Any]:
    """Return each regime's shares, by group, newly accepted and rejected against the baseline."""
    decisions = {
        name: result.last_decisions
        for name, result in results.items()
        if result.last_decisions is not None
    }
    if len(decisions) < 2:
        return {}
    before, group_bounds = (
        decisions.pop(find_baseline(list(decisions))),
        [0, *group_sizes.cumsum().tolist()],
    )

    def compute_shares(bits: NDArray[np.uint8]) -> list[float]:
        """Return the share of each group whose bit is set in the packed `bits`."""
        is_changed = np.unpackbits(bits)
        return [
            np.count_nonzero(is_changed[low:high]) / (high - low)
            for low, high in pairwise(group_bounds)
        ]

    return {
        regime: {
            "newly_accepted": compute_shares(after & ~before),
            "newly_rejected": compute_shares(before & ~after),
        }
        for regime, after in decisions.items()
    }


def _measure_group_inference(replicate: Replicate, rule_set: RuleSet) -> dict[str, Any]:
    """Return how well each true mechanism's own scorer infers the group, on a sample of agents."""
    context, sizes = replicate.context, replicate.cohort.group_sizes
    mechanisms = [
        name for name in context.scenario.true_mechanisms if name in rule_set.mechanism_models
    ]
    if not mechanisms:
        return {}
    starts, pair = np.cumsum(sizes) - sizes, (context.protected, context.reference)
    indices = [
        starts[group] + np.arange(0, sizes[group], -(-sizes[group] // INFERENCE_SAMPLE_SIZE))
        for group in pair
    ]
    features = replicate.cohort.get_features(np.concatenate(indices))
    groups = np.repeat(pair, list(map(len, indices)))
    return {
        "inference": {
            name: measure_group_inference(
                rule_set.mechanism_models[name].scorer,
                rule_set.score_model.scorer,
                features,
                groups,
                pair,
            )
            for name in mechanisms
        }
    }


def _stack_arrays(by_regime: list[Arrays]) -> Arrays:
    """Stack each named array of `by_regime` along a new first axis."""
    return {name: np.array([arrays[name] for arrays in by_regime]) for name in by_regime[0]}
