"""Expansion of a sweep into a grid of scenarios without a sweep."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

from fairveil.mechanisms.errors import InputError
from fairveil.scenarios.loader import load_scenario
from fairveil.scenarios.schema.fields import is_number
from fairveil.scenarios.schema.scenario import Scenario

Label = float | str


@dataclass(frozen=True)
class GridPoint:
    """One cell of a sweep: a combination of values, and the resulting scenario."""

    values: dict[str, Label]  # by swept key, as the result tables show them
    scenario: Scenario


def expand_grid(scenario: Scenario) -> list[GridPoint]:
    """Return the cells of `scenario`, the last key varying fastest, or one without a sweep."""
    if not (sweep := scenario.sweep):
        return [GridPoint({}, scenario)]
    scenarios, labels = [], []
    for values in product(*sweep.values()):
        changes = dict(zip(sweep, values, strict=True))
        try:
            scenarios.append(load_scenario(scenario, sweep={}, **changes))
        except InputError as error:
            raise InputError(f"with {format_cell(changes)}: {error}", key="sweep") from None
        labels.append(label_overrides(scenarios[-1], changes))
    for key, values in sweep.items():
        if any(isinstance(cell_labels[key], str) for cell_labels in labels):
            for cell_labels in labels:
                cell_labels[key] = str(cell_labels[key])
        if len({cell_labels[key] for cell_labels in labels}) < len(values):
            raise InputError(
                f"{key!r} has the same value twice.", key="sweep", hint="Give each once."
            )
    return list(map(GridPoint, labels, scenarios, strict=True))


def format_cell(values: dict[str, Any]) -> str:
    """Return `values` as "key = value, key = value"."""
    return ", ".join(f"{key} = {value}" for key, value in values.items())


def label_overrides(scenario: Scenario, changes: dict[str, Any]) -> dict[str, Label]:
    """Return the table label of each of the `changes` that produced `scenario`."""
    settings = scenario.model_dump()
    return {key: _label_override(settings, key, user_value) for key, user_value in changes.items()}


def _label_override(settings: Any, key: str, user_value: Any) -> Label:
    """Return the label of `key` as validated in `settings`, so that the text "1e3" is a number."""
    for part in key.split("."):
        settings = settings.get(part, user_value) if isinstance(settings, dict) else user_value
    return format_label(_remove_defaults(settings, user_value))


def _remove_defaults(value: Any, user_value: Any) -> Any:
    """Return the validated `value` without the keys that `user_value` does not have."""
    if isinstance(value, dict) and isinstance(user_value, dict):
        return {
            key: _remove_defaults(value.get(key, entry), entry) for key, entry in user_value.items()
        }
    if isinstance(value, dict) and isinstance(
        user_value, int | float | str
    ):  # a section's short form
        return next(
            (
                entry
                for entry in value.values()
                if is_number(user_value) and entry == float(user_value)
            ),
            user_value,
        )
    if isinstance(value, tuple) and isinstance(user_value, list | tuple):
        return list(map(_remove_defaults, value, user_value, strict=False))
    return value


def format_label(value: Any) -> Label:
    """Return a finite number or a string as it is, and any other `value` as one line of YAML."""
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < float("inf"):
        return value
    json_value = to_jsonable_python(value, fallback=repr)
    if isinstance(json_value, str):
        return json_value
    text = yaml.safe_dump([json_value], default_flow_style=True, width=10**6, sort_keys=False)
    return text.strip()[1:-1]
