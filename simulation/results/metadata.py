"""Construction of a run's record: its settings, fits, environment and notes."""

from statistics import fmean, harmonic_mean
from typing import Any, cast

import numpy as np

from fairveil.mechanisms.notes import serialize_notes
from fairveil.mechanisms.thresholds.constraints import NONE
from fairveil.scenarios.schema.decision_maker import SCORER_KEY, SCORERS_KEY
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.results.diagnostics import collect_diagnostics
from fairveil.simulation.results.feature_changes import pool_feature_changes
from fairveil.simulation.results.io import get_versions, to_json_compatible
from fairveil.simulation.results.provenance import describe_model, get_date
from fairveil.simulation.results.record import (
    ConditionalEntries,
    FeatureChangeRecord,
    FitRecord,
    GroupRecord,
    ModelRecord,
    NetworkRecord,
    RefitRecord,
    ResamplesRecord,
    RunRecord,
)
from fairveil.simulation.results.run_tables import FORMAT_VERSION
from fairveil.simulation.results.today import measure_today, summarise_today
from fairveil.simulation.results.unused_settings import warn_of_unused_settings


def make_record(
    context: ScenarioContext,
    replicates: list[dict[str, Any]],
    resamples: list[dict[str, Any]],
    model_name: str | None,
) -> RunRecord:
    """Build the record from the `JobResult.facts` of each replicate and bootstrap resample."""
    scenario = context.scenario.model_dump()
    scenario["replicates"] = len(replicates)
    scenario["regimes"] = list(context.regimes)
    scenario["agents"]["belief"]["candidates"] = context.scenario.candidates
    fits: list[FitRecord] = [fit for facts in replicates for fit in facts["fits"]]
    refits: list[RefitRecord] = [refit for facts in replicates for refit in facts["refits"]]
    moves = cast(
        list[FeatureChangeRecord], pool_feature_changes([facts["moves"] for facts in replicates])
    )
    network_means = {
        key: fmean(facts["network"][key] for facts in replicates)
        for key in replicates[0]["network"]
    }
    network = cast(NetworkRecord, network_means) if network_means else None
    device_notes = sorted({facts["device_note"] for facts in replicates} - {""})
    # Group sizes are similar in all replicates, so all but `effective` come from the last one.
    groups: dict[str, GroupRecord] = {
        name: group
        | {"effective": harmonic_mean(facts["groups"][name]["effective"] for facts in replicates)}
        for name, group in replicates[-1]["groups"].items()
    }
    effective_sizes = np.array([group["effective"] for group in groups.values()])
    same_as = {
        regime: equivalent
        for regime, equivalent in replicates[0]["same_as"].items()
        if all(facts["same_as"].get(regime) == equivalent for facts in replicates)
    }
    # A subclass may read any setting.
    unused_settings = [] if model_name else warn_of_unused_settings(context)
    diagnostics = collect_diagnostics(context, fits, refits, moves, network, unused_settings)
    notes = serialize_notes([*diagnostics, *device_notes])
    today = summarise_today(context, [facts["today"] for facts in replicates], effective_sizes)
    edges, omitted = context.network_builder.edges, ConditionalEntries()
    return {
        "format_version": FORMAT_VERSION,
        "date": get_date(),
        "scenario": to_json_compatible(scenario),
        "data_sha256": context.population.fingerprint,
        "models": _describe_models(context),
        "versions": dict(get_versions()),
        "backend": " and ".join(sorted({facts["ran_on"]["backend"] for facts in replicates})),
        "ran_on": [facts["ran_on"] for facts in replicates],
        "groups": groups,
        "protected": context.groups[context.protected],
        "reference": context.groups[context.reference],
        "sampling": context.sampling.value,
        "today": today,
        "same_as": same_as,
        "unused_settings": list(map(str, unused_settings)),
        **(
            ConditionalEntries(resamples=_describe_resamples(context, resamples))
            if resamples
            else omitted
        ),
        "fits": fits,
        "refits": refits,
        "limits": _serialize_limits(context)
        if any(fit["moves"] == "feasible" for fit in fits)
        else {},
        "moves": moves,
        "switches": [facts["switches"] for facts in replicates],
        **(
            ConditionalEntries(cost_weight=context.agent_parameters.typical_cost)
            if context.scenario.agents.cost.crossing
            else omitted
        ),
        **(ConditionalEntries(network=network) if network else omitted),
        **(ConditionalEntries(edges_sha256=edges.fingerprint) if edges else omitted),
        "notes": notes["notes"],
        "warnings": notes["warnings"],
        **(ConditionalEntries(model=model_name) if model_name else omitted),
    }


def _describe_models(context: ScenarioContext) -> dict[str, ModelRecord]:
    """Return the digests and library versions of each of the user's models, by scenario key."""
    models = {}
    for mechanism, settings in context.scenario.decision_maker.scorer_settings.items():
        user_model = context.cache.get_user_model(settings)
        if user_model and user_model.is_placeholder:  # a saved model continues without it
            continue
        scores = context.extract_scorer(settings, mechanism).scores if user_model else None
        if model := describe_model(settings, user_model, scores):
            models[SCORER_KEY if mechanism == NONE else f"{SCORERS_KEY}.{mechanism}"] = model
    return models


def _describe_resamples(
    context: ScenarioContext, resamples: list[dict[str, Any]]
) -> ResamplesRecord:
    """Return the record's per-replicate entries, computed from the facts of `resamples`."""
    today = measure_today(context, [facts["today"] for facts in resamples])
    return {
        "today": {"replicates": to_json_compatible(today)},
        "switches": [facts["switches"] for facts in resamples],
    }


def _serialize_limits(context: ScenarioContext) -> dict[str, dict[str, Any]]:
    """Return the limits that applied to each mutable feature, in a scenario's format."""
    limits = context.action_builder.action_set
    by_feature = {
        name: user_limits.explicit_values
        for name, user_limits in context.action_builder.feature_limits.items()
    }
    for name, *observed_range in zip(
        limits.numeric_features, limits.lower_bounds, limits.upper_bounds, limits.steps, strict=True
    ):
        by_feature[name] = (
            dict(zip(("min", "max", "step"), observed_range, strict=True)) | by_feature[name]
        )
    return to_json_compatible(by_feature)
