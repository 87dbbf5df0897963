"""The table of feature changes: who moved, in which features, how far, and who had no recourse."""

from typing import TYPE_CHECKING, Any

from fairveil.reporting.document import TextTable
from fairveil.reporting.formatting import format_count
from fairveil.reporting.header import format_group_name
from fairveil.reporting.run.summary import select_displayed_groups

if TYPE_CHECKING:
    from fairveil.simulation.results.results import Results

MAX_GROUPS, MAX_FEATURES = 4, 8


def build_feature_change_tables(results: Results) -> list[TextTable]:
    """Return the table in a list, which is empty if nothing is mutable or `moves` is not stored."""
    record, moves, regimes = results.record, results.moves(), results.regimes
    if moves.empty:
        return []
    groups, omission_note = select_displayed_groups(record, MAX_GROUPS)
    last_round = results.groups.query("round == round.max()")
    no_recourse_shares = (
        (last_round["no_recourse"] * (1 - last_round["acceptance"]))
        .where(last_round["acceptance"] < 1, 0)
        .groupby([last_round["regime"], last_round["group"]])
        .mean()
    )
    shares = moves["share"].groupby("feature", sort=False).max().drop("")
    features = shares[shares > 0].sort_values(ascending=False, kind="stable").index
    modal_transitions = (
        moves["commonest"]
        .dropna()
        .groupby("feature")
        .agg(lambda transitions: transitions.mode()[0])
    )
    changes, rows = moves.to_dict("index"), []
    for group in groups:
        rows.append(
            [
                f"Moved: {format_group_name(record['scenario']['population'], group)}",
                *(
                    _format_share(changes.get((regime, group, ""), {}).get("share"))
                    for regime in regimes
                ),
            ]
        )
        for feature in features[:MAX_FEATURES]:
            feature_changes = [changes.get((regime, group, feature), {}) for regime in regimes]
            rows.append(
                [
                    f"  {feature}",
                    *(_format_share(change.get("share")) for change in feature_changes),
                ]
            )
            rows += [["    by", *map(_format_median_change, feature_changes)]] * (
                feature not in modal_transitions
            )
        rows.append(
            [
                "  no recourse",
                *(_format_share(no_recourse_shares[regime, group]) for regime in regimes),
            ]
        )
    caption = (
        "The share of the group whose submitted value differs from their own row's, and the median "
        "change among them. No recourse: the share of the group that is rejected, and has no move "
        "to the threshold that is worth its cost."
    )
    caption += "".join(
        f" {name} mostly goes from {transition}." for name, transition in modal_transitions.items()
    )
    omitted_count = len(features[MAX_FEATURES:])
    caption += (
        omission_note
        + f" run.json also has {format_count(omitted_count, 'other feature')}."
        * bool(omitted_count)
    )
    return [TextTable("In the last round", ["", *regimes], rows, caption)]


def _format_share(value: float | None) -> str:
    """Format `value` as a percentage, or return "" if it is None or NaN."""
    if value is None or value != value:
        return ""
    return "<0.1%" if 0 < value < 0.0005 else f"{value:.1%}"


def _format_median_change(change: dict[str, Any]) -> str:
    """Format the median of `change`, a row of `Results.moves`, or return "" if nobody moved."""
    if not change.get("share"):
        return ""
    return (
        f"{change['median']:+,.0f}" if abs(change["median"]) >= 100 else f"{change['median']:+.3g}"
    )
