"""Migration of models saved in earlier formats, so that they continue with the same results."""

from dataclasses import asdict
from typing import Any

import numpy as np

from fairveil.mechanisms.scorers.base import FittedScorer, deserialize_scorer
from fairveil.mechanisms.thresholds.selection_rate import FREE
from fairveil.scenarios.loader import load_scenario
from fairveil.scenarios.schema.data_source import NO_PERSON_COLUMN
from fairveil.scenarios.schema.scenario import Scenario
from fairveil.scenarios.tables.builder import load_raw_table
from fairveil.scenarios.tables.expressions import ColumnExpression
from fairveil.scenarios.tables.legacy import LEGACY_DIALECT
from fairveil.scenarios.tables.table import Table
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.population_cache import PopulationCache
from fairveil.simulation.populations.base import RestoredFit
from fairveil.simulation.populations.tabular import compute_covariance

FREE_MOVES: dict[str, Any] = {"agents.moves": "free"}  # the only kind in formats 1 and 2


def create_population_cache(state: dict[str, Any]) -> PopulationCache:
    """Return a cache that reads the table by the rules under which the model was first saved."""
    is_legacy = state["format_version"] < 5 or state["has_legacy_table"]
    rules, fit = state.get("rules") or {}, None
    if rules.get("scorer"):
        fit = RestoredFit(FittedScorer(deserialize_scorer(rules["scorer"]), rules.get("unseen")))
    return PopulationCache(
        legacy_fingerprint=state["data_sha256"] if is_legacy else "",
        has_legacy_splits=state["format_version"] < 6 or state["has_legacy_splits"],
        has_legacy_qualification=state["format_version"] < 7 or state["has_legacy_qualification"],
        restored_fit=fit,
    )


def upgrade_scenario(
    state: dict[str, Any], changes: dict[str, Any], cache: PopulationCache
) -> Scenario:
    """Return the scenario in `state` with `changes`, and with its format's defaults explicit."""
    stored, version = state["scenario"], state["format_version"]
    if version < 7 and not stored["population"].get("gaussian"):  # no feature followed a formula
        changes = {"population.derived": {}} | changes
    if version < 6:  # every group entered the gaps, whatever its name
        changes = {"population.unknown_groups": []} | changes
    if version == 1:
        return _upgrade_format_1_scenario(stored, FREE_MOVES | changes, cache)
    if version > 2:
        scenario = load_scenario(stored, **changes)
        return scenario if version >= 6 else _set_legacy_move_defaults(scenario, cache)
    context = ScenarioContext(scenario := load_scenario(stored, **FREE_MOVES | changes), cache)
    return (
        _set_legacy_covariance(context, context.get_sample(state["replicate"]).training)
        if context.table
        else scenario
    )


def _set_legacy_move_defaults(scenario: Scenario, cache: PopulationCache) -> Scenario:
    """Return the scenario with the moves that format 5 and earlier implied.

    A `score` column could always move, and the default step was 1 for integers and otherwise 0.
    """
    if scenario.score_column and scenario.population.is_immutable:
        return load_scenario(scenario, **{"population.mutable": [scenario.score_column]})
    if not scenario.population.is_table or scenario.agents.moves == "free":
        return scenario
    builder = ScenarioContext(scenario, cache).action_builder
    limits = {name: feature.explicit_values for name, feature in builder.feature_limits.items()}
    for name, step in zip(builder.numeric_features, builder.action_set.steps, strict=True):
        if step not in (0, 1):
            limits[name].setdefault("step", float(step > 1))
    return load_scenario(scenario, **{"population.mutable": limits}) if limits else scenario


def _set_legacy_covariance(context: ScenarioContext, rows: Table) -> Scenario:
    """Return the scenario with the non-robust covariance of `rows`, as in formats 1 and 2.

    Those did not limit the influence of outliers, and a refit uses the covariance again.
    """
    if context.scenario.agents.cost.covariance or not context.action_builder.numeric_features:
        return context.scenario
    covariance = compute_covariance(
        rows, context.action_builder.numeric_features, robust=False
    ).tolist()
    return load_scenario(context.scenario, **{"agents.cost.covariance": covariance})


def _upgrade_format_1_scenario(
    stored: dict[str, Any], changes: dict[str, Any], cache: PopulationCache
) -> Scenario:
    """Return the `stored` scenario with the settings that read its table as format 1 did."""
    defaults: dict[str, Any] = {"decision_maker.acceptance": FREE, "population.smallest_group": 0}
    scenario = load_scenario(stored, **defaults | changes)
    source = scenario.population
    if not source.is_table:
        return scenario

    raw_table = load_raw_table(source, LEGACY_DIALECT)
    label = ColumnExpression.from_text(
        str(source.label), raw_table.cells, "population.label"
    ).column
    table_settings = {
        "person": NO_PERSON_COLUMN,
        "missing": [],
        "pool_below": 0,
        "where": [f"{label} != ''"] * (not set(label) & set("<>=")),
        "drop": [*source.drop, *raw_table.index_names],
    }
    context = ScenarioContext(load_scenario(scenario, population=table_settings), cache)
    assert context.table
    return _set_legacy_covariance(context, context.table)


def upgrade_state(stored: dict[str, Any], model: Any) -> dict[str, Any]:
    """Return `stored` in the current format. `model` is a new `StrategicModel` of its replicate."""
    version = stored["format_version"]
    state = _upgrade_format_1_state(stored, model) if version == 1 else stored
    history = state["history"]
    qualified = history["tally_qualified"]
    if version < 3:  # agents without recourse were not counted
        history |= {
            "tally_burdened": qualified,
            "tally_no_recourse": np.full_like(qualified, np.nan),
        }
    if version < 4:  # there were no outcomes, and no capacity
        history |= {"tally_lasting": 0 * qualified, "shifts": np.zeros(len(qualified))}
        for applicants in state["decision_maker"]["applicants"]:
            applicants["shift"] = 0.0
    if version < 7:  # there was no exposure
        history |= {"tally_good_exposure": 0 * qualified, "tally_bad_exposure": 0 * qualified}
    return state


def _upgrade_format_1_state(stored: dict[str, Any], model: Any) -> dict[str, Any]:
    """Convert format 1, which stored only the agents, by advancing `model` to the same round."""
    arrays, numeric = stored["arrays"], model.replicate.context.population.numeric
    for round_index in range(2, len(stored["mechanisms"]) + 1):
        model.prepare_round(round_index)
    state = model.get_agent_state()
    columns = {
        name: arrays[name] for name in ("score", "qualification", "position", "move", "beliefs")
    }
    state["applicants"][-1] |= {
        "columns": columns
        | {"accepted": arrays["outcome"] & 1, "qualified": arrays["outcome"] & 2},
        "chosen_gains": [(int(agent), gain) for agent, gain in stored["chosen_gains"].items()],
        "paid_at": asdict(model.applicants.terms.cost_coefficients),
        "origins": arrays["origins"],
        "carried": dict(zip(stored["carried"], arrays["carried"], strict=True)),
        "edited": [
            (
                int(agent),
                {
                    name: float(value) if name in numeric else value
                    for name, value in features.items()
                },
            )
            for agent, features in stored["edited"].items()
        ],
    }
    history = arrays | {"mechanisms": stored["mechanisms"], "candidates": model.candidates}
    return {"decision_maker": state, "history": history}
