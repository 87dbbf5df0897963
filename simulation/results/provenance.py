"""The entries of a record that identify its models and its date, which runs and audits share."""

import hashlib
import sys
from collections import deque
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.models.user_model import UserModel
from fairveil.scenarios.schema.decision_maker import ScorerSettings
from fairveil.simulation.results.record import ModelRecord

MAX_VISITED_OBJECTS = 5_000
# Their objects hold data and never a model.
ARRAY_LIBRARIES = {"numpy", "pandas", "pyarrow", "scipy"}
DISTRIBUTION_NAMES = {"sklearn": "scikit-learn"}


def get_date() -> str:
    """Return the current date in UTC, in ISO 8601 format."""
    return datetime.now(UTC).date().isoformat()


def describe_model(
    settings: ScorerSettings, user_model: UserModel | None = None, scores: Floats | None = None
) -> ModelRecord:
    """Return the digests and library versions of the scorer in `settings`.

    A fitted scorer needs its `user_model`, and its `scores` on the table. For a built-in learner
    the result is empty.
    """
    if user_model is None or scores is None:
        is_estimator = settings.is_scorer_in_memory
        return {"versions": find_library_versions(settings.scorer)} if is_estimator else {}
    record: ModelRecord = {}
    roots: list[Any] = [user_model.model]
    if isinstance(settings.scorer, Path):
        record["file_sha256"] = hashlib.sha256(user_model.content).hexdigest()
    else:
        roots.append(settings.scorer)
    # Single precision hides most differences in rounding between processors.
    record["scores_sha256"] = hashlib.sha256(np.asarray(scores, "<f4").tobytes()).hexdigest()
    record["versions"] = find_library_versions(roots)
    return record


def find_library_versions(model: Any) -> dict[str, str]:
    """Return the version of each library that defines `model` or an object nested in it."""
    libraries, visited_ids, pending = set[str](), set[int](), deque([model])
    while pending and len(visited_ids) < MAX_VISITED_OBJECTS:
        value = pending.popleft()
        if isinstance(value, str | bytes | float | int | None) or id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        library = type(value).__module__.partition(".")[0]
        if isinstance(value, dict | list | tuple):
            pending.extend(value.values() if isinstance(value, dict) else value)
        elif library not in ARRAY_LIBRARIES and library not in sys.stdlib_module_names:
            libraries.add(library)
            pending.extend(getattr(value, "__dict__", {}).values())
    return {
        DISTRIBUTION_NAMES.get(library, library): str(version)
        for library in sorted(libraries - {"fairveil"})
        if (version := getattr(sys.modules.get(library), "__version__", None))
    }
