"""Detection of target leakage: features that were probably recorded after the outcome."""

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import format_list
from fairveil.mechanisms.metrics.confusion import compute_auc
from fairveil.mechanisms.notes import WarningNote
from fairveil.mechanisms.scorers.linear import is_categorical
from fairveil.mechanisms.training.proxies import compute_proxy_strengths
from fairveil.mechanisms.typing import Bools, Indexes

MIN_ROW_COUNT, MIN_LABEL_COUNT, SAMPLE_SIZE = 30, 5, 20_000
# A marker is a set of values that is this many times as frequent under one label as the other.
MIN_LIKELIHOOD_RATIO = 50
MIN_MARKED_COUNT, MIN_MARKED_SHARE, MIN_TAIL_SHARE = 10, 0.25, 0.6


def describe_leaks(features: pd.DataFrame, labels: Bools) -> list[str]:
    """Return a warning for the `features` that predict all `labels`, and any for partial leaks."""
    if not _has_enough_rows(labels):
        return []
    hint = "Drop any column that is known only after the outcome."
    features, labels = _sample_rows(features, labels)
    leaking_names = _find_leaking_features(features, labels)
    warnings = [f"The label can be read off {format_list(leaking_names)} almost perfectly."] * bool(
        leaking_names
    )
    # A legitimate feature often isolates a subset of a favourable majority, so the favourable label
    # is tested only if it is the minority.
    targets = {"unfavourable": ~labels} | ({"favourable": labels} if labels.mean() < 0.5 else {})
    for target_name, target in targets.items():
        shares = {
            name: share
            for name, column in features.items()
            if name not in leaking_names and (share := _compute_marked_share(column, target))
        }
        if shares:
            qualifier = "up to " * (len(shares) > 1)
            warnings.append(
                f"Some values of {format_list(shares)} mark {qualifier}{max(shares.values()):.0%} "
                "of "
                f"the rows with the {target_name} label, and almost no others."
            )
    return [WarningNote(f"{warning} {hint}") for warning in warnings]


def describe_likely_decisions(features: pd.DataFrame, is_labelled: Bools) -> list[str]:
    """Return a warning for each feature with few values that predicts which rows have a label."""
    names = [name for name, column in features.items() if column.head(SAMPLE_SIZE).nunique() < 10]
    return [
        WarningNote(
            f"Column {name!r} tells which rows have a label. If it is your decision, audit it as "
            "the decision, and drop it from a run."
        )
        for name in _find_leaking_features(*_sample_rows(features[names], is_labelled))
    ]


def _sample_rows(features: pd.DataFrame, labels: Bools) -> tuple[pd.DataFrame, Bools]:
    """Return a fixed random sample of at most `SAMPLE_SIZE` rows of `features` and `labels`."""
    row_indices = np.random.default_rng(0).permutation(len(labels))[:SAMPLE_SIZE]
    return features.iloc[row_indices], labels[row_indices]


def _has_enough_rows(labels: Bools) -> bool:
    """Return whether `labels` has enough rows, in total and of each value, to test for leakage."""
    return (
        len(labels) >= MIN_ROW_COUNT
        and int(np.bincount(labels, minlength=2).min()) >= MIN_LABEL_COUNT
    )


def _find_leaking_features(features: pd.DataFrame, labels: Bools) -> list[str]:
    """Return the names of the `features` that each predict nearly all `labels`."""
    if not _has_enough_rows(labels):
        return []
    return [
        name
        for name, strength in compute_proxy_strengths(features, labels.astype(np.intp)).items()
        if strength > 0.7 or (strength > 0.2 and _is_perfect_ranking(features[name], labels))
    ]


def _is_perfect_ranking(column: pd.Series, labels: Bools) -> bool:
    """Return whether `column` is numeric and its AUC for `labels` is within 0.005 of 0 or 1."""
    if is_categorical(column):
        return False
    return abs(compute_auc(column.fillna(column.median()).to_numpy(), labels) - 0.5) > 0.495


def _compute_marked_share(column: pd.Series, target: Bools) -> float:
    """Return the largest share of the `target` rows that a marker in `column` covers, or 0.

    A marker is a set of categories, a missing or present number, a number other than the mode, or
    a tail. Tails are tested only for the minority label.
    """
    is_minority = target.mean() <= 0.5
    codes, values = pd.factorize(column, sort=True)
    target_counts, non_target_counts = (
        np.bincount(codes[rows] + 1, minlength=len(values) + 1) for rows in (target, ~target)
    )  # index 0 counts the missing values
    counts = np.column_stack([target_counts, non_target_counts])
    candidates: list[tuple[Indexes, float]] = []
    marker_share = MIN_MARKED_SHARE if is_minority else MIN_TAIL_SHARE
    if is_categorical(column):
        frequent_counts = counts[counts.sum(axis=1) >= MIN_MARKED_COUNT]
        sorted_counts = frequent_counts[
            np.argsort(frequent_counts[:, 1] / frequent_counts.sum(axis=1))
        ]
        candidates.append((sorted_counts.cumsum(axis=0), marker_share))
    else:
        present_counts = counts[1:].sum(axis=0)
        mode_counts = counts[1:][counts[1:].sum(axis=1).argmax()] if len(values) else present_counts
        markers = np.array([counts[0], present_counts, mode_counts, present_counts - mode_counts])
        candidates.append((markers, marker_share))
        tails = counts[1:].cumsum(axis=0), counts[:0:-1].cumsum(axis=0)
        candidates += [(tail, MIN_TAIL_SHARE) for tail in tails if is_minority]
    best_share = 0.0
    for marker_counts, min_share in candidates:
        shares = marker_counts[:, 0] / target_counts.sum()
        false_positive_rates = (marker_counts[:, 1] + 1) / non_target_counts.sum()
        is_marker = (shares >= min_share) & (shares >= MIN_LIKELIHOOD_RATIO * false_positive_rates)
        is_marker &= marker_counts[:, 0] >= MIN_MARKED_COUNT
        # Penalise false positives, or the best marker would grow until it reached
        # `MIN_LIKELIHOOD_RATIO`.
        net_shares = np.where(
            is_marker, shares - MIN_LIKELIHOOD_RATIO / 5 * false_positive_rates, -np.inf
        )
        if is_marker.any():
            best_share = max(best_share, float(shares[net_shares.argmax()]))
    return best_share
