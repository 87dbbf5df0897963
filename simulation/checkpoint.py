"""Saved models: JSON and arrays in one `.npz` file, so that opening one runs no code."""

import json
import os
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from fairveil.mechanisms.errors import InputError
from fairveil.scenarios.loader import expand_dotted_keys
from fairveil.scenarios.schema.decision_maker import DecisionMakerSettings
from fairveil.simulation.calibration import build_context
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.migration import create_population_cache, upgrade_scenario
from fairveil.simulation.replicate import Replicate
from fairveil.simulation.results.io import check_version, to_json_compatible, translate_read_errors

FORMAT_VERSION = 7
FROZEN_KEYS = {
    "seed",
    "agents.improvement",
    "agents.moves",
    "agents.outcomes",
    "agents.turnover",
    "population.derived",
    "population.mutable",
    "population.gameable",
} | {
    f"decision_maker.{key}"
    for key in DecisionMakerSettings.model_fields.keys()
    - {
        "scorer",
        "scorer_columns",
        "scorer_categories",
        "scorers",
        "constraints",
        "noise",
        "retrain_every",
    }
}


def describe_replicate(replicate: Replicate) -> dict[str, Any]:
    """Return the entries of a saved model from which `restore_replicate` rebuilds `replicate`."""
    context = replicate.context
    return {
        "scenario": to_json_compatible(context.scenario.model_dump()),
        "data_sha256": context.population.fingerprint,
        "has_legacy_table": bool(context.cache.legacy_fingerprint),
        "has_legacy_splits": context.cache.has_legacy_splits,
        "has_legacy_qualification": context.cache.has_legacy_qualification,
        "edges_sha256": _get_edges_fingerprint(context),
        "crossing": (context.scenario.agents.cost.crossing, context.agent_parameters.typical_cost),
        "replicate": replicate.number,
        "rules": replicate.get_state(),
    }


def restore_replicate(
    state: dict[str, Any], changes: dict[str, Any], path: str | os.PathLike[str]
) -> Replicate:
    """Return the replicate in `state`, with `changes` to its scenario. Errors name `path`."""
    cache, (share, weight) = create_population_cache(state), state.get("crossing", (0, 0))
    scenario = upgrade_scenario(state, changes, cache)
    is_calibrated = share and share == scenario.agents.cost.crossing
    context = (
        ScenarioContext(scenario, cache, weight)
        if is_calibrated
        else build_context(scenario, cache)
    )
    if context.population.fingerprint != state["data_sha256"]:
        lacks_scorer = bool(context.user_model and context.user_model.is_placeholder)
        raise InputError(
            f"{path} was saved with other data than these.",
            hint="Give its scorer again, which decides how they are read." * lacks_scorer,
        )
    if _get_edges_fingerprint(context) != state.get("edges_sha256"):
        raise InputError(f"{path} was saved with other edges than these.")
    if keys := _list_frozen_keys(changes):
        raise InputError("the saved rules were fitted under it, so it cannot change.", key=keys[0])
    return Replicate(context, state["replicate"], state.get("rules"))


def write_checkpoint(state: dict[str, Any], path: Path, overwrite: bool) -> None:
    """Write `state` to `path` atomically: its arrays as they are, and the rest as JSON."""
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists.", hint="Choose another name, or pass overwrite=True.")
    arrays: dict[str, Any] = {}

    def extract_array(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays[name := f"array_{len(arrays)}"] = value
        return {"$array": name}

    header = json.dumps({"format_version": FORMAT_VERSION} | state, default=extract_array)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as directory:
        with Path(directory, "model").open("wb") as file:
            np.savez(file, header=np.frombuffer(header.encode(), "u1"), **arrays)
            file.flush()
            os.fsync(file)
        Path(file.name).replace(path)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the state in `path`. Arrays that the header does not name (format 1) are "arrays"."""
    try:
        with translate_read_errors(path, "model"), np.load(path, allow_pickle=False) as saved:
            arrays = dict(saved)
            state = json.loads(
                arrays.pop("header").tobytes(),
                object_hook=lambda entry: (
                    arrays.pop(entry["$array"]) if entry.keys() == {"$array"} else entry
                ),
            )
    except (zipfile.BadZipFile, EOFError) as error:
        raise InputError(f"{path} does not hold a readable model: {error}") from None
    check_version(state, FORMAT_VERSION, path)
    return state | {"arrays": arrays}


def _get_edges_fingerprint(context: ScenarioContext) -> str | None:
    """Return the hash of the user's edge list, if there is one."""
    return edges.fingerprint if (edges := context.network_builder.edges) else None


def _list_frozen_keys(changes: dict[str, Any]) -> list[str]:
    """Return the keys of `changes` that stored rules would silently ignore."""
    sections = expand_dotted_keys(changes)
    keys = [
        f"{section}.{key}"
        for section in sections
        if isinstance(sections[section], dict)
        for key in sections[section]
    ]
    return [key for key in [*sections, *keys] if key in FROZEN_KEYS]
