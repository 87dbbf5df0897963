"""The conversion of form entries to a scenario, and of a scenario to form fields."""

from functools import reduce
from typing import Any

from fairveil.dashboard.controls import Control, Entries, Entry, FormField, FormSection
from fairveil.dashboard.form_schema import (
    ECONOMICS_KEY,
    GAMEABLE_KEY,
    GROUP_COSTS_KEY,
    NETWORK_KEY,
    OUTCOMES_KEY,
    build_control_groups,
)
from fairveil.mechanisms.errors import InputError
from fairveil.scenarios.loader import load_scenario
from fairveil.scenarios.schema.feature_constraints import MUTABLE_KEY
from fairveil.scenarios.schema.policy import EconomicsSettings
from fairveil.scenarios.schema.scenario import Scenario
from fairveil.simulation.context import ScenarioContext

# A section is disabled when all of its keys listed here are blank.
ENABLING_KEYS = {NETWORK_KEY: ("neighbours",), OUTCOMES_KEY: ("success", "failure")}
NON_EMPTY_KEYS = "regimes", "agents.belief.candidates"


class ScenarioForm:
    """The controls that edit one base scenario."""

    def __init__(self, base: ScenarioContext, entries: Entries) -> None:
        """Build the controls for `base`. `entries` determine which features have limit controls."""
        self._base = base
        self._control_groups = build_control_groups(
            base, [*entries.get(MUTABLE_KEY, base.action_builder.mutable)]
        )
        self.controls: dict[str, Control] = {
            control.key: control
            for group in self._control_groups.values()
            for row in (group.controls, *group.rows.values())
            for control in row
        }

    def build_scenario(self, entries: Entries) -> Scenario:
        """Return the base scenario with the `entries` that differ from it, and no other change."""
        base_entries = self.build_entries(self._base)
        changes = {
            key: self.controls[key].parse_entry(entry)
            for key, entry in entries.items()
            if entry != base_entries[key] or key in NON_EMPTY_KEYS
        }
        for key in (key for key in NON_EMPTY_KEYS if changes.get(key) == []):
            raise InputError("tick at least one.", key=key)
        if factors := _pop_section(changes, GROUP_COSTS_KEY):
            base_factors = dict(
                zip(self._base.groups, self._base.cost_factors.tolist(), strict=True)
            )
            changes[GROUP_COSTS_KEY] = base_factors | {
                group: 1 if factor is None else factor for group, factor in factors.items()
            }
        changes |= self._pop_action_changes(changes)
        current_entries = base_entries | entries
        for section, enabling_keys in ENABLING_KEYS.items():
            is_enabled = any(
                current_entries.get(f"{section}.{name}", "on") for name in enabling_keys
            )
            if not is_enabled and _pop_section(changes, section):
                changes[section] = None
        if ECONOMICS_KEY in changes and isinstance(economics := changes[ECONOMICS_KEY], dict):
            # A mapping is merged into its section, but this entry holds all of it.
            changes[ECONOMICS_KEY] = dict.fromkeys(EconomicsSettings.model_fields) | economics
        return load_scenario(self._base.scenario, **changes)

    def build_entries(self, context: ScenarioContext) -> Entries:
        """Return each control's entry for the scenario of `context`, with defaults resolved."""
        scenario, agents = context.scenario, context.scenario.agents
        scenario_data = scenario.model_dump(exclude_none=True)
        resolved_values: dict[str, Any] = {
            "regimes": list(context.regimes),
            "agents.belief.candidates": scenario.candidates,
            MUTABLE_KEY: context.action_builder.mutable,
            GAMEABLE_KEY: context.action_builder.gameable,
        }
        if len(set(agents.turnover_rates)) == 1:
            resolved_values["agents.turnover"] = float(agents.turnover_rates[0])
        if agents.network:
            resolved_values[f"{NETWORK_KEY}.neighbours"] = agents.network.generator_parameters[0]
        for group, factor in zip(context.groups, context.cost_factors.tolist(), strict=True):
            resolved_values[f"{GROUP_COSTS_KEY}.{group}"] = factor
        for name, limits in context.action_builder.feature_limits.items():
            resolved_values |= {
                f"{MUTABLE_KEY}.{name}.{key}": limit
                for key, limit in limits.explicit_values.items()
            }
        return {
            key: control.format_value(
                resolved_values[key] if key in resolved_values else _get_nested(scenario_data, key)
            )
            for key, control in self.controls.items()
        }

    def build_sections(self, entries: Entries, field_errors: dict[str, str]) -> list[FormSection]:
        """Return the form's sections, filled with `entries` and `field_errors`."""
        fields = {
            key: FormField(control, entries[key], field_errors.get(key, ""))
            for key, control in self.controls.items()
        }
        return [
            FormSection(
                title,
                [
                    (heading, [fields[control.key] for control in controls])
                    for heading, controls in [("", group.controls), *group.rows.items()]
                ],
            )
            for title, group in self._control_groups.items()
        ]

    def _pop_action_changes(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Pop the feature limits from `changes`, and return the mutable and gameable keys."""
        action_config, limits = self._base.action_builder, _pop_section(changes, MUTABLE_KEY)
        if not (limits or {MUTABLE_KEY, GAMEABLE_KEY} & changes.keys()):
            return {}
        selected_features = changes.get(MUTABLE_KEY, action_config.mutable)
        # Keep the scenario's order of features, which its cost matrices follow.
        mutable = {
            name: feature_limits.explicit_values
            for name, feature_limits in action_config.feature_limits.items()
            if name in selected_features
        }
        mutable |= {name: {} for name in selected_features if name not in mutable}
        for key, value in limits.items():
            name, _, limit = key.rpartition(".")
            mutable.get(name, {})[limit] = value
        if (
            score_column := self._base.score_column
        ) and not self._base.scenario.population.is_immutable:
            mutable[score_column] = {}
        remaining_gameable = [
            name for name in action_config.gameable if name in (*mutable, self._base.score_column)
        ]
        return {MUTABLE_KEY: mutable, GAMEABLE_KEY: changes.get(GAMEABLE_KEY, remaining_gameable)}


def _pop_section(changes: dict[str, Any], section: str) -> dict[str, Any]:
    """Remove the keys under `section` from `changes`, and return them without that prefix."""
    section_keys = [key for key in changes if key.startswith(f"{section}.")]
    return {key.removeprefix(f"{section}."): changes.pop(key) for key in section_keys}


def _get_nested(data: Any, key: str) -> Any:
    """Return the value at the dotted `key` of the nested dictionary `data`, or None."""
    return reduce(
        lambda node, part: node.get(part) if isinstance(node, dict) else None, key.split("."), data
    )


def describe_fallback(entry: Entry) -> str:
    """Return the sentence that names `entry` as the value used in place of an invalid one."""
    return (
        f" The run keeps {entry}."
        if entry and isinstance(entry, str)
        else " The run is without it."
    )
