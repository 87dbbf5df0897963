"""Summaries of the actions taken: how many agents changed each feature, and by how much."""

from collections import Counter
from statistics import fmean, median
from typing import Any

import numpy as np

from fairveil.simulation.applicants import Applicants

MAX_SAMPLED_AGENTS = 25_000  # of each group, evenly spaced
FeatureChange = dict[str, Any]
QUARTILES = ("low", "median", "high")
ANY_FEATURE = ""


def summarise_feature_changes(applicants: Applicants) -> list[FeatureChange]:
    """Compare each agent's latest submission with its row, and summarise by group and feature."""
    context, sizes, entries = applicants.context, applicants.group_sizes, []
    samples = [
        np.arange(end - size, end, -(-size // MAX_SAMPLED_AGENTS))
        for size, end in zip(sizes, np.cumsum(sizes), strict=True)
    ]
    changes, start = applicants.action_model.get_feature_changes(np.concatenate(samples)), 0
    for group, agents in zip(context.groups, samples, strict=True):
        rows, has_any_change = (
            slice(start, start := start + len(agents)),
            np.zeros(len(agents), bool),
        )
        for feature, (before, after) in changes.items():
            has_any_change |= (is_changed := np.abs(after[rows] - before[rows]) > 0)
            entry = {"group": group, "feature": feature, "share": is_changed.mean()}
            sources, targets = before[rows][is_changed], after[rows][is_changed]
            if len(sources) and (
                names := context.action_builder.action_set.categories.get(feature)
            ):
                mode = np.bincount((sources * len(names) + targets).astype(int)).argmax()
                entry["commonest"] = " to ".join(names[code] for code in divmod(mode, len(names)))
            elif len(sources):
                quartiles = np.sort(targets - sources)[(len(sources) - 1) * np.arange(1, 4) // 4]
                entry |= dict(zip(QUARTILES, quartiles.tolist(), strict=True))
            entries.append(entry)
        if changes:
            entries.append({"group": group, "feature": ANY_FEATURE, "share": has_any_change.mean()})
    return entries


def pool_feature_changes(replicates: list[list[FeatureChange]]) -> list[FeatureChange]:
    """Return the mean of each share, and the median of each quartile, over `replicates`."""
    pooled_entries = []
    for entries in zip(*replicates, strict=True):
        pooled = {key: entries[0][key] for key in ("regime", "group", "feature")}
        pooled["share"] = fmean(entry["share"] for entry in entries)
        for key in (*QUARTILES, "commonest"):
            if values := [entry[key] for entry in entries if key in entry]:
                pooled[key] = (
                    median(values) if key in QUARTILES else Counter(values).most_common(1)[0][0]
                )
        pooled_entries.append(pooled)
    return pooled_entries
