"""Small scored tables, and reference metrics of thresholds on them."""

import numpy as np


def measure_thresholds(scores, labels, groups, thresholds, constraint, weights=1):
    """Return the count of correct decisions and the gap under `constraint`, by definition."""
    accepted = scores >= np.asarray(thresholds)[groups]
    conditions = {
        "dp": [(accepted, np.ones_like(labels))],
        "eop": [(accepted, labels)],
        "pp": [(labels, accepted)],
        "eo": [(accepted, labels), (accepted, ~labels)],
    }[constraint]
    with np.errstate(invalid="ignore"):
        rates = [
            np.bincount(groups, weights * (a & b)) / np.bincount(groups, weights * b)
            for a, b in conditions
        ]
    return int((accepted == labels).sum()), float(np.ptp(rates, axis=1).sum())


def make_scores(rng, group_count, rows, levels=None):
    """Return scores, labels and groups, with about `rows` per group. `levels` creates ties."""
    groups = np.repeat(np.arange(group_count), rng.integers(rows // 2 + 2, rows + 2, group_count))
    labels = rng.random(len(groups)) < 0.3 + 0.3 * groups / group_count
    starts = np.unique(groups, return_index=True)[1]
    labels[starts], labels[starts + 1] = True, False
    scores = rng.normal(labels * (1 + groups / group_count))
    return (np.round(scores * levels) if levels else scores), labels, groups
