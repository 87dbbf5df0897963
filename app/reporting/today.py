"""The verdict on today's decisions, with which every report opens."""

import math

from fairveil.mechanisms.errors import join_with_and
from fairveil.mechanisms.metrics.verdicts import FAIL, INCONCLUSIVE, Effect
from fairveil.reporting.document import Paragraph
from fairveil.reporting.effects import FOUR_FIFTHS_PHRASES, format_estimate
from fairveil.reporting.formatting import format_money
from fairveil.reporting.header import Settings, format_class_group, format_group_name
from fairveil.simulation.results.record import TodayRecord


def describe_today(today: TodayRecord | None, population: Settings) -> list[Paragraph]:
    """Return the verdict in a record's `today`. A run stored in format 2 or earlier has none."""
    if not today:
        return []
    subject = "your rule" if today["is_users_rule"] else "the rule without a constraint"
    rates = " and ".join(
        f"{today['groups']['acceptance'][name]:.1%} of {format_group_name(population, name)}"
        for name in today["ratio_groups"]
    )
    impact_ratio = format_estimate(Effect(*map(float, today["impact_ratio"])))
    measures, profit_clause = today["measures"], ""
    if "profit" in measures and "bad_rate" in measures:
        bad_rate = float(measures["bad_rate"])
        profit_clause = (
            f" Its bad rate is {'undefined' if math.isnan(bad_rate) else f'{bad_rate:.1%}'}, and "
            "its "
            f"profit {format_money(measures['profit'])} per applicant."
        )
    return [
        Paragraph(
            f"Today, {subject} {_describe_verdicts(today, population)}. It accepts {rates}, "
            f"an impact ratio of {impact_ratio}.{profit_clause}",
            strong=True,
        )
    ]


def _describe_verdicts(today: TodayRecord, population: Settings) -> str:
    """Return the predicate on the simulated groups, after that on any other class that fails."""
    phrase = FOUR_FIFTHS_PHRASES[today["four_fifths"]]
    if set(population.get("classes") or ()) <= set(population.get("group") or ()):
        return phrase
    scope = f"{join_with_and(population['group'])}, which is all that this simulation compares"
    for verdict in (FAIL, INCONCLUSIVE):
        if names := [
            f"{format_class_group(entry['class'], entry['group'])} ({float(entry['ratio']):.3f})"
            for entry in today.get("other_classes", ())
            if entry["verdict"] == verdict
        ]:
            other_phrase = f"{FOUR_FIFTHS_PHRASES[verdict]} for {join_with_and(names)}"
            return f"{other_phrase}. By {scope}, it {phrase}"
    return f"{phrase} by {scope}"
