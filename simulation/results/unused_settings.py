"""Warnings on settings that a scenario's other settings leave without effect.

These are not errors, since a sweep or a `--set` option can disable the feature that uses them.
"""

from collections.abc import Iterator
from typing import Any

from fairveil.mechanisms.errors import join_with_and
from fairveil.mechanisms.notes import WarningNote
from fairveil.mechanisms.thresholds.constraints import NONE
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.results.record import BaseRecord


def warn_of_unused_settings(context: ScenarioContext) -> list[str]:
    """Return one warning for each reason, naming the keys that differ from their defaults."""
    warnings: list[str] = []
    reported_keys: set[str] = set()
    for is_unused, reason, candidate_keys in _iter_conditions(context):
        keys = [
            key
            for key in candidate_keys.split()
            if is_unused and key not in reported_keys and _is_non_default(context.scenario, key)
        ]
        if keys:
            reported_keys.update(keys)
            verb = "have" if len(keys) > 1 else "has"
            warnings.append(WarningNote(f"{join_with_and(keys)} {verb} no effect: {reason}."))
    return warnings


def _iter_conditions(context: ScenarioContext) -> Iterator[tuple[bool, str, str]]:
    """Yield whether some keys are unused, the reason, and those keys separated by spaces."""
    scenario, regimes = context.scenario, list(context.regimes.values())
    decision_maker, agents = scenario.decision_maker, scenario.agents
    mechanisms = {name for regime in regimes for name in (*regime.mechanisms, *regime.candidates)}
    fitted_mechanisms = {
        name
        for name in mechanisms
        if name not in decision_maker.thresholds | decision_maker.scorers
    }
    has_blinding = any(regime.regime.blind for regime in regimes)
    yield (
        not context.can_move,
        "nobody can move",
        "agents.cost agents.improvement agents.carryover agents.moves population.gameable "
        "decision_maker.fit_weights" + " agents.policy" * (not context.action_builder.mutable),
    )
    yield (
        not any(regime.learns and len(regime.published) > 1 for regime in regimes),
        "agents learn only under pfa, among two or more candidates",
        "agents.belief.prior agents.belief.rate agents.belief.forgetting agents.belief.shared "
        "agents.belief.likelihood agents.belief.update agents.network",
    )
    yield (
        not any(regime.learns for regime in regimes),
        "only pfa publishes candidates",
        "agents.belief.candidates",
    )
    yield (
        all(regime.is_truthful for regime in regimes),
        "agents know the truth in all of these regimes",
        "agents.belief.leak",
    )
    yield (
        not any(regime.constrained for regime in regimes) and decision_maker.mechanism != NONE,
        "none of these regimes applies the mechanism",
        "decision_maker.mechanism",
    )
    yield (mechanisms == {NONE}, "no constraint is in use", "decision_maker.enforce")
    tolerances = (
        decision_maker.tolerance
        if isinstance(decision_maker.tolerance, dict)
        else [decision_maker.mechanism]
    )
    yield (
        (fitted_mechanisms - {NONE}).isdisjoint(tolerances),
        "that constraint is not fitted in these regimes",
        "decision_maker.tolerance",
    )
    yield (
        not has_blinding,
        "rawlsian is not among the regimes",
        "decision_maker.proxy_cut decision_maker.postprocess",
    )
    yield (
        scenario.true_mechanisms == (NONE,),
        "the mechanism is none",
        "decision_maker.postprocess",
    )
    yield (
        decision_maker.training != "retrain",
        "decision_maker.training is not retrain",
        "decision_maker.retrain_every",
    )
    yield (
        bool(context.score_column or context.user_model),
        "your scores or model decide which features count",
        "decision_maker.use_sensitive",
    )
    yield (
        bool(context.score_column or context.user_model)
        and not (has_blinding or decision_maker.has_mechanism_scorers),
        "your scores or model are never refitted",
        "decision_maker.monotone",
    )
    yield (
        not (fitted_mechanisms or has_blinding),
        "every threshold is your own",
        "decision_maker.acceptance",
    )
    has_fixed_selection_rate = isinstance(decision_maker.selection_rate, float) or (
        NONE in decision_maker.thresholds and not decision_maker.selection_rate
    )
    yield (
        not agents.outcomes
        and not decision_maker.has_mechanism_scorers
        and (has_fixed_selection_rate or not (fitted_mechanisms or has_blinding)),
        "each rule accepts a fixed share, apart from the 0.005 by which that may vary",
        "decision_maker.false_positive_cost decision_maker.false_negative_cost",
    )
    yield (
        not (context.can_move or agents.outcomes or decision_maker.observes == "accepted"),
        "the training rows never change",
        "decision_maker.training" * (decision_maker.training == "retrain"),
    )
    yield (
        not (agents.belief.rate or agents.belief.update) and agents.belief.prior == "uniform",
        "beliefs stay uniform at a rate of 0",
        "agents.belief.forgetting agents.belief.shared agents.belief.likelihood agents.network",
    )
    yield (
        not context.can_move and any(event.cost_factor for event in scenario.events),
        "nobody can move, whatever the cost_factor",
        "events" * (not any(event.mechanism or event.reveal for event in scenario.events)),
    )
    yield (
        not agents.improvement
        or {*context.action_builder.mutable, context.score_column}
        <= {*context.action_builder.gameable, None},
        "no move changes qualification",
        "agents.improvement" if agents.improvement else "population.gameable",
    )
    yield (
        all(event.round > scenario.rounds for event in scenario.events),
        "they come after the last round",
        "events",
    )


def _is_non_default(section: Any, key: str) -> bool:
    """Return whether the value at the dotted `key` below `section` differs from its default."""
    *path, name = key.split(".")
    for part in path:
        section = getattr(section, part)
    return getattr(section, name) != type(section).model_fields[name].get_default(
        call_default_factory=True
    )


def replace_unused_settings(
    notes: list[str], record: BaseRecord, context: ScenarioContext
) -> list[str]:
    """Return `notes` with the unused-setting warnings of `record` replaced by those of `context`.

    A study runs variants of the user's scenario, but must warn about the scenario as it was given.
    """
    if "model" in record:  # a subclass may read any setting
        return notes
    other_notes = [note for note in notes if note not in record["unused_settings"]]
    return [*warn_of_unused_settings(context), *other_notes]
