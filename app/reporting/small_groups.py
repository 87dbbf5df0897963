"""Notes on the groups that a gap or a verdict excludes."""

import pandas as pd

from fairveil.mechanisms.metrics.intervals import find_adverse_impact
from fairveil.mechanisms.notes import WarningNote
from fairveil.reporting.formatting import format_count

MAX_LISTED_GROUPS = 6


def describe_small_groups(groups: pd.DataFrame, rule: str) -> list[str]:
    """Return a note on the small groups under `rule`, and any from `warn_of_excluded_failures`.

    `groups` has a row for each group. Its columns are `value`, `low` and `high` (acceptance),
    `people`, and the flags `compared`, `unknown` and `judged`. `judged` marks the candidates for
    the impact ratio's numerator.
    """
    small_groups = groups[~(groups["compared"] | groups["unknown"])]
    if small_groups.empty:
        return warn_of_excluded_failures(groups, rule)
    return [
        f"Too small to enter any gap or verdict, with their acceptance under {rule}: "
        f"{_format_rates(small_groups.sort_values('high'))}.",
        *warn_of_excluded_failures(groups, rule),
    ]


def warn_of_excluded_failures(groups: pd.DataFrame, rule: str) -> list[str]:
    """Return a warning if a known group outside the verdict clearly fails the four-fifths rule."""
    columns = (groups[name].to_numpy() for name in ("value", "high", "compared"))
    failing_groups = groups[find_adverse_impact(*columns) & ~(groups["judged"] | groups["unknown"])]
    compared_rates = groups.loc[groups["compared"], "value"]
    if failing_groups.empty:
        return []
    return [
        WarningNote(
            f"Among the groups that the verdict leaves out, {rule} clearly fails the "
            f"four-fifths rule for {_format_rates(failing_groups)}, against "
            f"{compared_rates.max():.0%} of "
            f"{compared_rates.idxmax()}."
        )
    ]


def _format_rates(groups: pd.DataFrame) -> str:
    """List the acceptance rate, size and interval of up to `MAX_LISTED_GROUPS` of `groups`."""
    descriptions = [
        f"{row.Index} ({row.value:.0%} of {row.people:,.0f}; {row.low:.0%} to {row.high:.0%})"
        for row in groups[:MAX_LISTED_GROUPS].itertuples()
    ]
    omitted_count = len(groups) - len(descriptions)
    return ", ".join(descriptions) + f" and {format_count(omitted_count, 'other')}" * bool(
        omitted_count
    )
