"""Confusion counts, and the rates and gaps that are derived from them.

The last three axes of an array of counts are (group, label, decision), and leading axes are
preserved. A rate with a denominator of 0 is NaN, and so is every gap that depends on it. If some
rows have no label, the label axis has a third index for them, which only `acceptance` counts.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fairveil.mechanisms.metrics.groups import GroupComparison
from fairveil.mechanisms.typing import Bools, Floats, Indexes

Counts = NDArray[Any]  # integers, or sums of weights
Metrics = dict[str, Floats]
Labels = NDArray[Any]  # booleans, or else 0, 1 and UNLABELLED

UNLABELLED = 2
# The cells of a (label, decision) table, in row-major order.
CELLS = ("tn", "fp", "fn", "tp", "unlabelled_rejected", "unlabelled_accepted")


def safe_divide(numerator: ArrayLike, denominator: ArrayLike) -> Floats:
    """Divide elementwise, with NaN where `denominator` is 0."""
    return np.divide(numerator, np.where(np.equal(denominator, 0), np.nan, denominator))


class Rate(NamedTuple):
    """The rate `hits / (hits + misses)`, where each field names the confusion cells to sum."""

    hits: tuple[str, ...]
    misses: tuple[str, ...]

    def sum_cells(self, cells: dict[str, Counts]) -> tuple[Counts, Counts]:
        """Return the total hits and misses. The cells of unlabelled rows may be absent."""
        hits, misses = (
            sum((cells[name] for name in remaining if name in cells), cells[first])
            for first, *remaining in self
        )
        return hits, misses

    def __call__(self, **cells: Counts) -> Floats:
        hits, misses = self.sum_cells(cells)
        return safe_divide(hits, hits + misses)


RATES = {
    "acceptance": Rate(("tp", "fp", "unlabelled_accepted"), ("fn", "tn", "unlabelled_rejected")),
    "tpr": Rate(("tp",), ("fn",)),
    "fpr": Rate(("fp",), ("tn",)),
    "precision": Rate(("tp",), ("fp",)),
    "bad_rate": Rate(("fp",), ("tp",)),
    "accuracy": Rate(("tp", "tn"), ("fp", "fn")),
    "welfare": Rate(("tp",), ("fn", "fp", "tn")),
    "recall": Rate(("tp",), ("fn",)),
    "fnr": Rate(("fn",), ("tp",)),
    "base_rate": Rate(("tp", "fn"), ("fp", "tn")),
}
MAIN_RATES = ("acceptance", "tpr", "fpr", "precision", "accuracy", "welfare")
# The gaps that are the range of a single rate over the groups.
GAPS = {
    "dp_gap": "acceptance",
    "tpr_gap": "tpr",
    "fpr_gap": "fpr",
    "pp_gap": "precision",
    "accuracy_gap": "accuracy",
}


class ErrorCosts(NamedTuple):
    """The costs of wrongly accepting and of wrongly rejecting one applicant."""

    false_positive: float = 1.0
    false_negative: float = 1.0

    def compute_total(self, fp: Counts, fn: Counts) -> Floats:
        """Return the cost of `fp` false positives and `fn` false negatives."""
        return self.false_positive * fp + self.false_negative * fn


EQUAL_COSTS = ErrorCosts()


def count_label_values(labels: Labels) -> int:
    """Return the length of the label axis: 2, or 3 if `labels` can hold `UNLABELLED`."""
    return 2 if labels.dtype == bool else 3


def tabulate_decisions(
    groups: Indexes,
    labels: Labels,
    accepted: Bools,
    group_count: int,
    weights: Floats | None = None,
) -> Counts:
    """Return the weighted confusion counts of the rows, with shape (group, label, decision)."""
    label_count = count_label_values(labels)
    cell_indexes = 2 * (label_count * groups + labels) + accepted
    return np.bincount(cell_indexes, weights, 2 * label_count * group_count).reshape(
        -1, label_count, 2
    )


def build_counts(
    size: Counts, qualified: Counts, accepted: Counts, true_positives: Counts
) -> Counts:
    """Return confusion counts with shape (..., 2, 2), from their marginal totals and one cell."""
    cells = [
        size - qualified - accepted + true_positives,
        accepted - true_positives,
        qualified - true_positives,
        true_positives,
    ]
    return np.stack(cells, axis=-1).reshape(*true_positives.shape, 2, 2)


def split_cells(counts: Counts) -> dict[str, Counts]:
    """Return a view of each cell of `counts`, by its name in `CELLS`."""
    indexes = (3, 2, 1, 0, 4, 5)[: 2 * counts.shape[-2]]
    return {CELLS[index]: counts[..., index // 2, index % 2] for index in indexes}


def compute_rates(counts: Counts, names: Iterable[str] = MAIN_RATES) -> Metrics:
    """Return the rates `names` of each (label, decision) table in `counts`."""
    cells = split_cells(counts)
    return {name: RATES[name](**cells) for name in names}


def compute_gaps(counts: Counts, comparison: GroupComparison | None = None) -> Metrics:
    """Return the gaps and the impact ratio. Without a `comparison`, every group enters them."""
    comparison = comparison or GroupComparison.from_group_count(counts.shape[-3])
    by_group = compute_rates(counts, GAPS.values())
    ranges = {
        name: np.ptp(rate[..., comparison.compared], axis=-1) for name, rate in by_group.items()
    }
    acceptance = by_group["acceptance"]
    return {
        "dp_gap": ranges["acceptance"],
        "dp_signed": acceptance[..., comparison.protected] - acceptance[..., comparison.reference],
        "pp_gap": ranges["precision"],
        "eo_gap": ranges["tpr"] + ranges["fpr"],
        "eo_max": np.maximum(ranges["tpr"], ranges["fpr"]),
        "accuracy_gap": ranges["accuracy"],
        "impact_ratio": safe_divide(
            acceptance[..., comparison.numerators].min(axis=-1),
            acceptance[..., comparison.denominators].max(axis=-1),
        ),
    }


def compute_gap(counts: Counts, name: str) -> Floats:
    """Return one gap among all the groups of `counts`."""
    if name not in GAPS:
        return compute_gaps(counts)[name]
    return np.ptp(compute_rates(counts, [GAPS[name]])[GAPS[name]], axis=-1)


def simulate_null_gaps(
    pooled: ArrayLike, sizes: ArrayLike, draw_count: int = 2000
) -> dict[str, float]:
    """Return the expected gaps from sampling error alone, among groups of these `sizes`.

    Every group is sampled from `pooled`, a (label, decision) table.
    """
    proportions = np.ravel(pooled) / np.ravel(pooled).sum()
    sizes = np.asarray(sizes)
    tables = np.random.default_rng(0).multinomial(sizes, proportions, (draw_count, len(sizes)))
    sampled_gaps = compute_gaps(tables.reshape(draw_count, -1, 2, 2))
    return {
        name: float(safe_divide(np.nansum(values), np.isfinite(values).sum()))
        for name, values in sampled_gaps.items()
        if name.endswith("_gap")
    }


def compute_auc(scores: NDArray[Any], labels: Bools) -> float:
    """Return the probability that a positive row outscores a negative one. A tie counts half.

    This equals `sklearn.metrics.roc_auc_score`, which is several times slower and takes 0.5 s to
    import. Loading a table calls this for each column. With only one class, the result is NaN.
    """
    negatives, positives = np.sort(scores[~labels]), np.sort(scores[labels])
    doubled_wins = sum(negatives.searchsorted(positives, side).sum() for side in ("left", "right"))
    return float(safe_divide(doubled_wins, 2 * len(negatives) * len(positives)))
