"""The limits on an alternative's cost and harm to a class, in its search and its verdict."""

from typing import NamedTuple

import pandas as pd

from fairveil.mechanisms.metrics.intervals import get_simultaneous_factor
from fairveil.mechanisms.metrics.verdicts import MATERIAL_ACCURACY, MATERIAL_GAP, Effect, Verdict
from fairveil.simulation.results.classes import PROTECTED

ACCURACY, PROFIT = "accuracy", "profit"
PROFIT_ALLOWANCE = 0.01  # as a fraction of the baseline's profit
MAX_RATE_DIFFERENCE = 0.01


class ClassHarm(NamedTuple):
    """A clear fall in a protected group's impact ratio to its class's reference group."""

    class_name: str
    group: str
    reference: str
    ratio: float  # after the change
    change: Effect  # Its interval is simultaneous over all protected groups.


def compute_allowance(objective: str, baseline_value: float) -> float:
    """Return the largest acceptable loss in the metric `objective`, given the baseline's value."""
    return PROFIT_ALLOWANCE * abs(baseline_value) if objective == PROFIT else MATERIAL_ACCURACY


def is_same_rate(rate: float, other_rate: float, row_count: int) -> bool:
    """Return whether two selection rates on `row_count` rows are close enough to compare gaps."""
    return abs(rate - other_rate) <= MAX_RATE_DIFFERENCE + 2 / row_count


def find_class_harms(classes: pd.DataFrame, method: str) -> list[ClassHarm]:
    """Return the harms of `method` in `classes`, a result of `measure_classes`, the largest first.

    A group that is still accepted at least as often as its reference is not harmed.
    """
    rows = classes[(classes["method"] == method) & (classes["role"] == PROTECTED)]
    factor = get_simultaneous_factor(max(len(rows), 1))
    columns = ["class", "group", "reference", "ratio"]
    columns += ["ratio_change", "ratio_change_low", "ratio_change_high"]
    changes = (
        ClassHarm(class_name, group, reference, ratio, Effect(*change).widen(factor))
        for class_name, group, reference, ratio, *change in rows[columns].itertuples(index=False)
    )
    harms = [
        harm
        for harm in changes
        if harm.ratio < 1 and harm.change.judge(MATERIAL_GAP) is Verdict.LOWER
    ]
    return sorted(harms, key=lambda harm: harm.change.value)
