"""The table of each regime's effects on each group."""

from collections.abc import Iterator

from fairveil.mechanisms.metrics.verdicts import Effect
from fairveil.reporting.document import TextTable
from fairveil.reporting.effects import format_effect
from fairveil.reporting.header import format_group_name
from fairveil.reporting.run import summary
from fairveil.simulation.results.results import Results

MAX_GROUPS = 24
MEASURE_LABELS = {
    "acceptance": "acceptance",
    "welfare": "welfare",
    "cost": "cost",
    "social_burden": "burden",
    "score_change": "lasting change",
    "bad_rate": "bad rate",
    "profit": "profit",
    "newly_accepted": "newly accepted",
    "newly_rejected": "newly rejected",
}


def build_group_impact_tables(results: Results) -> Iterator[TextTable]:
    """Yield the table of `Results.group_differences`, unless there is only one regime."""
    if (differences := results.group_differences()).empty:
        return
    baseline, regimes = differences["baseline"].iloc[0], list(differences["regime"].unique())
    effects = {
        (row.group, row.measure, row.regime): Effect(row.difference, row.low, row.high)
        for row in differences.itertuples()
    }
    groups, omission_note = summary.select_displayed_groups(results.record, MAX_GROUPS)
    rows = []
    for group in groups:
        rows.append(
            [
                format_group_name(results.record["scenario"]["population"], group),
                *[""] * len(regimes),
            ]
        )
        rows += [
            [
                f"  {label}",
                *(format_effect(effects[group, measure, regime], measure) for regime in regimes),
            ]
            for measure, label in MEASURE_LABELS.items()
            if (group, measure, regimes[0]) in effects
        ]
    interval_clause = ", with paired 95% intervals" * results.has_intervals
    caption = (
        f"As shares of the group, or for cost and burden in acceptances{interval_clause}. Burden "
        "is what it would cost the qualified to reach the threshold. Those who are newly accepted "
        "or rejected are counted in the last round, and the rest are means over the "
        f"rounds.{omission_note}"
    )
    if "bad_rate" in results.groups:
        caption += " The bad rate is a share of the accepted."
    caption += " Profit is the lender's, per applicant." * ("profit" in results.groups)
    yield TextTable(f"Each regime less {baseline}", ["", *regimes], rows, caption)
