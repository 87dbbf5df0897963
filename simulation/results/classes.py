"""The adverse impact table: each group of each protected class against that class's reference."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.metrics.groups import select_compared
from fairveil.mechanisms.metrics.measurement import MetricEstimator
from fairveil.mechanisms.metrics.resampling import Bootstrap
from fairveil.mechanisms.metrics.verdicts import NO_VERDICT, Effect, judge_four_fifths
from fairveil.mechanisms.typing import Bools
from fairveil.scenarios.schema.data_source import DataSourceSettings
from fairveil.scenarios.tables.classes import ProtectedClass
from fairveil.scenarios.tables.table import Table

# The values of the column `role`. Only a `PROTECTED` group gets a verdict.
REFERENCE, PROTECTED, SMALL, UNKNOWN = "reference", "protected", "small", "unknown"
CLASS_COLUMNS = (
    "method", "class", "group", "reference", "role", "size", "people", "acceptance",
    "ratio", "ratio_low", "ratio_high", "p_value", "verdict",
    "acceptance_change", "acceptance_change_low", "acceptance_change_high",
    "ratio_change", "ratio_change_low", "ratio_change_high",
)  # fmt: skip


def measure_classes(
    rows: Table,
    decisions: Mapping[str, Bools],
    source: DataSourceSettings,
    resample_count: int,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Return `CLASS_COLUMNS` for each method of `decisions`, class of `rows`, and non-empty group.

    The first method is the baseline, and the `_change` columns are paired differences from it. A
    positive `ratio_change` favours the group. Without classes, the result has no rows.
    """
    records = [
        record
        for entry in rows.classes
        for record in _iter_class_records(rows, entry, decisions, source, resample_count, rng)
    ]
    methods = list(decisions)
    records.sort(key=lambda record: methods.index(record["method"]))
    return pd.DataFrame(records, columns=CLASS_COLUMNS)


def assign_roles(entry: ProtectedClass, person_counts: Any, smallest_group: int) -> list[str]:
    """Return the role of each group of `entry`, given each group's number of persons."""
    is_compared = select_compared(person_counts, smallest_group, entry.is_unknown)
    roles = np.select([entry.is_unknown, is_compared], [UNKNOWN, PROTECTED], SMALL).tolist()
    roles[entry.reference] = REFERENCE
    return roles


def _iter_class_records(
    rows: Table,
    entry: ProtectedClass,
    decisions: Mapping[str, Bools],
    source: DataSourceSettings,
    resample_count: int,
    rng: np.random.Generator,
) -> Iterator[dict[str, Any]]:
    """Yield the rows of `measure_classes` for the class `entry`, its reference group first."""
    present, codes, sizes = np.unique(entry.groups, return_inverse=True, return_counts=True)
    no_labels, masks = np.zeros(len(codes), bool), list(decisions.values())
    estimator = MetricEstimator(
        Bootstrap(codes, no_labels, masks, rows.weights, rows.person_ids, resample_count, rng)
    )
    person_counts = np.zeros(len(entry.group_names), np.intp)
    person_counts[present] = estimator.bootstrap.person_counts
    roles = assign_roles(entry, person_counts, source.smallest_group)
    code_by_group = {group: code for code, group in enumerate(present.tolist())}
    reference_code = code_by_group.get(entry.reference)
    shares = [rows.compute_share(mask) for mask in masks]
    for group in sorted(code_by_group, key=lambda group: group != entry.reference):
        code, role = code_by_group[group], roles[group]
        blocks = [
            estimator.estimate_selection_rate(code),
            estimator.estimate_rate_changes([code], ["acceptance"]),
        ]
        if role != REFERENCE and reference_code is not None:
            blocks.append(estimator.estimate_pair_ratio(code, reference_code))
            blocks.append(estimator.estimate_pair_ratio_changes(code, reference_code))
        for index, method in enumerate(decisions):
            effects = {name: Effect(*values) for block in blocks for name, *values in block[index]}
            is_judged = role == PROTECTED and "ratio" in effects
            yield {
                "method": method,
                "class": entry.name,
                "group": entry.group_names[group],
                "reference": entry.group_names[entry.reference],
                "role": role,
                "size": sizes[code],
                "people": person_counts[group],
                "verdict": judge_four_fifths(effects["ratio"], shares[index])
                if is_judged
                else NO_VERDICT,
            } | {
                name + suffix: value
                for name, effect in effects.items()
                for suffix, value in zip(("", "_low", "_high"), effect, strict=True)
            }
