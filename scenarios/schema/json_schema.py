"""The JSON Schema of scenario files, for editors that validate and complete YAML."""

import json
from typing import Any

from fairveil.scenarios.datasets import DATASETS
from fairveil.scenarios.schema.scenario import Scenario

PYTHON_ONLY_KEYS = {"data", "constraints", "measures", "update"}
# An editor parses `yes` as a boolean and `1` as a number, where the loader reads text.
TEXT_SCHEMA = {"type": ["string", "number", "boolean"]}


def render_json_schema() -> str:
    """Return the schema as JSON text."""
    schema = _relax_schema(Scenario.model_json_schema())
    schema["description"] = schema["description"].partition("\n")[0]  # the rest is for Python
    sections = schema["$defs"]
    sections["PopulationSettings"]["properties"]["dataset"] = {"enum": list(DATASETS)}
    sections["TraceSettings"]["properties"]["agents"]["anyOf"].append({"const": "all"})
    for name, shorthand_types in (
        ("MechanismScorerSettings", ["string"]),
        ("ParameterRange", ["array", "string"]),
        ("NetworkSettings", ["integer", "string", "array"]),
        ("TurnoverSettings", ["number"]),
    ):
        sections[name]["type"] = ["object", *shorthand_types]
    header = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "fairveil scenario",
    }
    return json.dumps(schema | header, indent=2) + "\n"


def _relax_schema(node: Any) -> Any:
    """Return `node` with its types widened to what the loader accepts."""
    if isinstance(node, list):
        return [_relax_schema(child) for child in node]
    if not isinstance(node, dict):
        return node
    node = {
        "anyOf" if key == "oneOf" else key: _relax_schema(child)
        for key, child in node.items()
        if key not in ("title", *PYTHON_ONLY_KEYS)
        and not (key == "default" and isinstance(child, dict))
    }
    if node.get("type") == "string" and not {"enum", "pattern"} & node.keys():
        return node | TEXT_SCHEMA
    if node.get("type") == "array" and "prefixItems" not in node:
        return node | {"type": ["array", "string", "number"]}
    return node
