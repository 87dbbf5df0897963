"""The differences between a repeated result and its original: in inputs, versions and numbers."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import join_with_and
from fairveil.reporting.terminal import sanitise_text
from fairveil.simulation.results.io import to_json_compatible
from fairveil.simulation.results.record import DifferenceRecord, RepetitionRecord

MAX_LISTED_DIFFERENCES = 3
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-9, 1e-12
# Interval bounds, p-values and gaps by chance, which are listed only if no estimate differs.
SECONDARY_PATTERN = re.compile(r"(\b|_)(low|high|p|p_value|chance)\b")

type Record = Mapping[str, Any]


def describe_changes(original: Record, repeated: Record) -> dict[str, list[str]]:
    """Return the inputs that are `unchanged`, and a sentence on each of the `changes`."""
    unchanged, changes = list[str](), list[str]()
    pairs = _pair_cells(original, repeated)
    outcomes: dict[str, list[str]] = {}
    for before, after in pairs:
        for subject, change in _compare_inputs(before, after):
            outcomes.setdefault(subject, []).append(change)
    versions_before, versions_after = _collect_versions(original), _collect_versions(repeated)
    upgrades = [
        f"{name} {version} is now {versions_after[name]}"
        for name, version in versions_before.items()
        if versions_after.get(name, version) != version
    ]
    outcomes["the versions"] = [f"Versions: {', '.join(upgrades)}." * bool(upgrades)]
    for subject, sentences in outcomes.items():
        changes += dict.fromkeys(filter(None, sentences))
        unchanged += [] if any(sentences) else [subject]
    changes += dict.fromkeys(
        f"The backend was {before['backend']}, and is now {after['backend']}."
        for before, after in pairs
        if before.get("backend") != after.get("backend")
    )
    return {"unchanged": unchanged, "changes": changes}


def _pair_cells(original: Record, repeated: Record) -> list[tuple[Record, Record]]:
    """Return the records of the cells that both results have. Without a sweep, there is one."""
    if "cells" not in original or "cells" not in repeated:
        return [
            (before, after)
            for before in original.get("cells", [original])
            for after in repeated.get("cells", [repeated])
        ]
    cells = {repr(to_json_compatible(cell["values"])): cell for cell in repeated["cells"]}
    return [
        (cell, cells[key]) for cell in original["cells"] if (key := repr(cell["values"])) in cells
    ]


def _compare_inputs(before: Record, after: Record) -> Iterator[tuple[str, str]]:
    """Yield the name of each input of one cell, and how it has changed or an empty string."""
    models_before, models_after = before.get("models", {}), after.get("models", {})
    digests_before, digests_after = (
        [model["data_sha256"] for model in models.values() if "data_sha256" in model]
        for models in (models_before, models_after)
    )
    # An audit's own digest covers the model's scores too.
    covers_scores = bool(digests_before) != bool(digests_after)
    if not (digests_before and digests_after):
        digests_before, digests_after = [before.get("data_sha256")], [after.get("data_sha256")]
    is_data_changed = digests_before != digests_after
    if any(digests_before + digests_after):
        subject = "The data or the model's scores" if covers_scores else "The data"
        yield "the data", f"{subject} have changed: the rows, as read, differ." * is_data_changed
    if "edges_sha256" in before:
        is_changed = before["edges_sha256"] != after.get("edges_sha256")
        yield "the network's edges", "The network's edges have changed." * is_changed
    for key in dict.fromkeys([*models_before, *models_after]):
        name = "the model" + f" of {key}" * ("scorers" in key)
        model_before, model_after = models_before.get(key, {}), models_after.get(key, {})
        if "models" not in before:
            yield name, f"The original is too old to hold a hash of {name}."
        elif "scores_sha256" in model_before | model_after:
            yield _compare_models(name, model_before, model_after, is_data_changed)


def _compare_models(
    name: str, before: Record, after: Record, is_data_changed: bool
) -> tuple[str, str]:
    """Return what identifies the model `name`, and how that has changed or an empty string."""
    has_same_scores = before.get("scores_sha256") == after.get("scores_sha256")
    title = name.capitalize()
    if "file_sha256" in before and "file_sha256" in after:
        if before["file_sha256"] != after["file_sha256"]:
            suffix = ", but its scores on the table have not" * has_same_scores
            return f"{name}'s file", f"{title}'s file has changed{suffix}."
        if has_same_scores or is_data_changed:
            return f"{name}'s file", ""
        return f"{name}'s file", f"{title}'s file is the same, but its scores have changed."
    if is_data_changed and not has_same_scores:
        return f"{name}'s scores", f"{title} is known only by its scores, which have changed too."
    return f"{name}'s scores", f"{title}'s scores have changed." * (not has_same_scores)


def _collect_versions(record: Record) -> dict[str, str]:
    """Return the versions of the packages in `record`, and of the libraries of all its models."""
    versions = dict(record["versions"])
    for cell in record.get("cells", [record]):
        for model in cell.get("models", {}).values():
            versions |= model.get("versions", {})
    return versions


def compare_numbers(
    originals: Mapping[str, pd.DataFrame],
    repeats: Mapping[str, pd.DataFrame],
    key_columns: Collection[str],
) -> dict[str, Any]:
    """Compare the numbers in the tables `originals` with those under the same keys in `repeats`.

    The largest differences are those of the first table that has any.
    """
    counts = {"compared": 0, "different": 0, "missing": 0}
    largest: list[DifferenceRecord] = []
    for table_name, original in originals.items():
        keys = [key for key in original if key in key_columns]
        names = [name for name in original.select_dtypes(["number", "bool"]) if name not in keys]
        counts["missing"] += len(original) * len(names)
        repeat = repeats.get(table_name)
        if repeat is None or not set(keys) <= set(repeat):
            continue
        before, after = (_index_by_keys(table, keys) for table in (original, repeat))
        if not after.index.is_unique:  # a sweep was added
            continue
        shared_rows = before.index.intersection(after.index, sort=False)
        before, after = before.loc[shared_rows], after.loc[shared_rows]
        ranked: list[tuple[bool, float, int, DifferenceRecord]] = []
        for name in filter(after.__contains__, names):
            sizes = _measure_differences(before[name], after[name])
            counts["compared"] += len(sizes)
            counts["missing"] -= len(sizes)
            counts["different"] += int(np.count_nonzero(sizes))
            # A table in long form has its measures in rows.
            measures: Any = shared_rows.get_level_values("metric") if "metric" in keys else name
            frame = pd.DataFrame({"size": sizes, "measure": measures}).query("size > 0")
            for measure, position in frame.groupby("measure")["size"].idxmax().items():
                index = int(position)
                difference = DifferenceRecord(
                    table=table_name,
                    row=dict(zip(keys, shared_rows[index], strict=True)),
                    column=name,
                    original=float(before[name].iloc[index]),
                    repeated=float(after[name].iloc[index]),
                )
                is_secondary = bool(SECONDARY_PATTERN.search(f"{measure} {name}"))
                ranked.append((is_secondary, -sizes[index], len(ranked), difference))
        largest = largest or [entry[-1] for entry in sorted(ranked)[:MAX_LISTED_DIFFERENCES]]
    return {
        "is_same": not (counts["different"] or counts["missing"]),
        "numbers": counts,
        "largest_differences": to_json_compatible(largest),
    }


def _index_by_keys(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Return `table` with its `keys` as a `MultiIndex` of numbers and text."""
    levels = [
        table[key] if pd.api.types.is_numeric_dtype(table[key]) else table[key].astype(str)
        for key in keys
    ]
    return table.drop(columns=keys).set_axis(pd.MultiIndex.from_arrays(levels))


def _measure_differences(before: pd.Series, after: pd.Series) -> Any:
    """Return each absolute difference, relative to any value over 1, or 0 if within rounding.

    A number that has become undefined, or the reverse, differs by 1.
    """
    dtype = "f4" if after.dtype == "f4" else "f8"  # single precision is stored in fewer digits
    first, second = before.to_numpy(dtype), after.to_numpy(dtype)
    is_same = np.isclose(first, second, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE, equal_nan=True)
    with np.errstate(invalid="ignore"):
        sizes = np.abs(first - second) / np.maximum(1, np.maximum(np.abs(first), np.abs(second)))
    return np.where(is_same, 0, np.nan_to_num(sizes, nan=1))


def format_comparison(record: Record) -> list[str]:
    """Return the lines that compare the result of `record` with its original, if it has one."""
    if "repetition" not in record:
        return []
    repetition: RepetitionRecord = record["repetition"]
    counts, date = repetition["numbers"], repetition["original_date"]
    if not counts["compared"]:
        verdict = "no number can be compared"
    elif counts["different"]:
        verdict = f"{counts['different']:,} of {counts['compared']:,} numbers differ"
    else:
        verdict = f"all {counts['compared']:,} numbers are the same"
    if counts["missing"]:
        verdict += f", and {counts['missing']:,} of the original's are absent now"
    lines = [f"Repeated the result of {date or 'an earlier release'}: {verdict}."]
    for entry in repetition["largest_differences"]:
        row = ", ".join(f"{key} {value}" for key, value in entry["row"].items())
        values = (f"{float(value):.6g}" for value in (entry["original"], entry["repeated"]))
        lines.append(f"  {entry['column']} at {row}: was {', is now '.join(values)}")
    lines += repetition["changes"]
    if overrides := repetition["overrides"]:
        lines.append(f"Given for this repetition: {', '.join(overrides)}.")
    if unchanged := repetition["unchanged"]:
        lines.append(f"Unchanged: {join_with_and(unchanged)}.")
    return list(map(sanitise_text, lines))


def log_comparison(record: Record) -> None:
    """Log the comparison in `record`, if it has one, at a level that is shown by default."""
    if lines := format_comparison(record):
        logging.getLogger("fairveil").warning("%s", "\n".join(lines))
