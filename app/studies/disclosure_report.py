"""The report of `design`: its sentences, tables and figure."""

from typing import Any

import pandas as pd

from fairveil.mechanisms.errors import join_with_and
from fairveil.mechanisms.metrics.verdicts import Effect
from fairveil.mechanisms.notes import deserialize_notes
from fairveil.reporting.charts import (
    REGIME_STYLES,
    TEXT_COLOUR,
    Panel,
    build_figure,
    build_line_trace,
    build_scatter_trace,
    escape_text,
)
from fairveil.reporting.criteria import LENDER_MEASURES, Criterion, get_group_objective
from fairveil.reporting.document import Block, Chart, Figure, Heading, Notes, Paragraph, TextTable
from fairveil.reporting.effects import describe_effects, format_effect, format_estimate
from fairveil.reporting.formatting import format_count, format_money
from fairveil.reporting.header import describe_scenario, format_group_name
from fairveil.reporting.run.conclusion import describe_no_movement
from fairveil.reporting.run.summary import LABELS, format_inline_label, format_subject
from fairveil.reporting.standings import Standing, judge_standing
from fairveil.reporting.today import describe_today
from fairveil.simulation.results.io import to_json_compatible
from fairveil.simulation.results.record import TodayRecord
from fairveil.studies.record import DesignRecord

EVERYTHING, NOTHING = "everything", "nothing"
MAX_FRONTIER_ROWS = 15
ADVICE = {  # by the standing of one option against publishing everything
    Standing.BETTER: "Publish {}.",
    Standing.TRADE_OFF: "Whether to publish everything or {} is a trade-off.",
    Standing.POSSIBLE_TRADE_OFF: "Whether to publish everything or {} matters, and may be a "
    "trade-off.",
    Standing.WORSE: "Publish everything: on new people, publishing {} does worse.",
    Standing.INCONCLUSIVE: "This study cannot tell whether to publish everything or {}.",
    Standing.NEGLIGIBLE: "It hardly matters whether you publish everything or {}.",
    Standing.SAME: "Publishing everything or {} is the same by construction.",
}


def build_reports(
    options: pd.DataFrame, confirmation: pd.DataFrame, record: DesignRecord
) -> tuple[list[Block], list[Block]]:
    """Return the blocks of the brief and of the full report."""
    gap, objective = record["gap"], record["objective"]
    is_finalist = options["publish"].isin(
        [record["winner"], record["rival"], record["behind_the_veil"], EVERYTHING, NOTHING]
    )
    is_listed = options["on_frontier"] & (options["on_frontier"].cumsum() <= MAX_FRONTIER_ROWS)
    optional_columns = options.filter([*LENDER_MEASURES, "worst_regret"])
    columns = list(dict.fromkeys([objective, gap, "acceptance", "worst_off", *optional_columns]))
    search_rows = [
        [
            row["publish"],
            "yes" * row["on_frontier"],
            *(
                _format_level(objective if column == "worst_regret" else column, row[column])
                for column in columns
            ),
        ]
        for _, row in options[is_listed | is_finalist].sort_values(gap).iterrows()
    ]
    effects = {(row.publish, row.measure): Effect(*row[-3:]) for row in confirmation.itertuples()}
    values = confirmation.set_index(["publish", "measure"])["value"]
    measures = list(confirmation["measure"].unique())
    alternatives = [name for name in confirmation["publish"].unique() if name != EVERYTHING]
    confirmation_rows = [
        [EVERYTHING, *(_format_level(measure, values[EVERYTHING, measure]) for measure in measures)]
    ]
    for name in alternatives:
        cells = [
            format_effect(effects[name, measure], measure).partition("±") for measure in measures
        ]
        confirmation_rows += [
            [name, *(cell[0] for cell in cells)],
            [" ", *("".join(cell[1:]) for cell in cells)],
        ]
    confirmation_table = TextTable(
        "On new people: publishing everything, and each choice less that",
        ["Publish", *(LABELS[measure] for measure in measures)],
        confirmation_rows,
        "± is the 95% interval. Welfare is the share both qualified and accepted."
        + " Profit is per applicant." * ("profit" in measures),
    )
    failures = record["not_tried"]
    notes = Notes(
        deserialize_notes(record)
        + [
            f"{len(failures)} options could not be run. {message}"
            for message in list(failures.values())[:1]
        ]
    )
    headline, *details = _describe_recommendation(options, confirmation, record)
    no_move_notice = describe_no_movement(options["cost"], record)
    opening = [
        *describe_today(record["today"], to_json_compatible(record["settings"])["population"]),
        *no_move_notice,
        Paragraph(headline, strong=not no_move_notice),
        *map(Paragraph, details),
        describe_scenario(to_json_compatible(record["settings"])),
    ]
    search_table = TextTable(
        f"The frontier among {len(options):,} options, and the named ones",
        ["Publish", "Frontier", *(LABELS[column] for column in columns)],
        search_rows,
        "Means over the rounds and the replicates. These flatter the winner, which they chose.",
        labels=2,
    )
    vertical = "Up" if Criterion.from_measure(objective).sign > 0 else "Down"
    horizontal = "right" if Criterion.from_measure(gap).sign > 0 else "left"
    chart = Chart(
        _plot_options(options, record),
        f"Every option in the search. {vertical} and to the {horizontal} is better.",
    )
    return [*opening, confirmation_table, notes], [
        *opening,
        chart,
        confirmation_table,
        notes,
        Heading("The search"),
        search_table,
    ]


def _format_level(measure: str, value: float) -> str:
    """Format a `value` of `measure`: as money for profit, and otherwise to four decimals."""
    return format_money(value) if measure == "profit" else f"{value:.4f}"


def _describe_option(option: str) -> str:
    """Return the phrase for what `option` publishes."""
    if option in (EVERYTHING, NOTHING):
        return option
    return f"the candidates {join_with_and(option.split(', '))}"


def judge_options(
    confirmation: pd.DataFrame,
    options: set[str],
    gap: str,
    objective: str,
    today: TodayRecord | None = None,
) -> dict[str, Standing]:
    """Return the standing of each of `options` against `EVERYTHING` in `confirmation`."""
    effects = {(row.publish, row.measure): Effect(*row[-3:]) for row in confirmation.itertuples()}
    criteria = [Criterion.from_measure(measure, today) for measure in (gap, objective)]
    return {
        name: judge_standing(effects[name, gap], effects[name, objective], criteria)
        for name in sorted(options)
    }


def _describe_differences(rows: pd.DataFrame, labels: dict[str, str], record: DesignRecord) -> str:
    """Describe one option's confirmation `rows` for the measures in `labels`."""
    effects = {row.measure: Effect(*row[-3:]) for row in rows.itertuples()}
    return describe_effects(effects, labels, today=record.get("today"))


def _format_advice(record: DesignRecord) -> str:
    """Return the advice, from the standing of the winner or else of its rival."""
    winner = record["winner"]
    option = record["rival"] if winner == EVERYTHING else winner
    if option == EVERYTHING:
        return "Publish everything: no other option could be run."
    return ADVICE[record["standings"][option]].format(_describe_option(option))


def _describe_winner(
    options: pd.DataFrame, confirmed: dict[str, pd.DataFrame], record: DesignRecord
) -> list[str]:
    """Return the advice, the search's result and the effects in `confirmed` (rows by option)."""
    winner, gap, objective = record["winner"], record["gap"], record["objective"]
    labels = {measure: format_subject(measure) for measure in (objective, gap)}
    limit = (
        f"at {format_money(record['bound'])} or more"
        if gap == "profit"
        else f"within {record['bound']:.3g}"
    )
    bound = f"the mean {format_inline_label(gap)} {limit}" + " (public's own)" * (
        record["limit"] is None
    )
    averaging = (
        f", as a mean over {format_count(record['points'], 'point')}" if record["points"] else ""
    )
    search_result = (
        f"In the search, publishing {_describe_option(winner)} gave the best "
        f"{format_inline_label(objective)} with {bound}{averaging}."
        if options["within_limit"].any()
        else f"No option keeps {bound}{averaging}, and {_describe_option(winner)} came nearest."
    )
    advice = _format_advice(record)
    effects = [
        f"publishing {_describe_option(name)} "
        f"{_describe_differences(confirmed[name], labels, record)}"
        for name in dict.fromkeys([winner, record["rival"], NOTHING])
        if name != EVERYTHING
    ]
    opening = [advice, search_result] if options["within_limit"].any() else [search_result, advice]
    return [*opening, f"On new people, against public, {'; '.join(effects)}."]


def _describe_recommendation(
    options: pd.DataFrame, confirmation: pd.DataFrame, record: DesignRecord
) -> list[str]:
    """Return the opening sentences: on the winner, the limit and the worst-off group."""
    winner, maximin_option, limit = record["winner"], record["behind_the_veil"], record["limit"]
    confirmed = dict(list(confirmation.groupby("publish")))
    advice = _describe_winner(options, confirmed, record)
    if limit is not None:
        value, low, high = confirmed[winner].iloc[1][["value", "low", "high"]]
        measure = record["gap"]
        estimate = Effect(value, low if measure == "profit" else max(low, 0), high)
        below, above = ("under", "within") if measure == "profit" else ("within", "over")
        relation = {-1: below, 1: above, 0: "inconclusive against"}[estimate.compare_with(limit)]
        label = format_inline_label(measure) if measure in LENDER_MEASURES else "gap"
        advice[-1] += (
            f" The choice's {label} there is {format_estimate(estimate, measure)}, {relation} the "
            "limit."
        )

    worst_off = options.set_index("publish").loc[maximin_option, "worst_off_group"]
    maximin_text = (
        "Behind the veil, for the worst-off group alone "
        f"({format_group_name(record['settings']['population'], worst_off)}), the search's best "
        "was "
        f"{_describe_option(maximin_option)}."
    )
    if maximin_option != EVERYTHING:
        label = format_inline_label(get_group_objective(record["objective"]))
        labels = {"worst_off": f"that group's {label}"}
        maximin_text += (
            f" On new people it {_describe_differences(confirmed[maximin_option], labels, record)}."
        )
    return [*advice, maximin_text]


def _plot_options(options: pd.DataFrame, record: DesignRecord) -> Figure:
    """Plot every option's objective against its gap, with the frontier and the limit."""
    gap, objective = record["gap"], record["objective"]

    def create_markers(name: str, rows: pd.DataFrame, colour: str, symbol: str) -> dict[str, Any]:
        """Return a scatter trace of the options in `rows`."""
        coordinates = rows[gap].to_numpy(), rows[objective].to_numpy()
        return build_scatter_trace(name, *coordinates, colour, symbol) | {
            "text": list(map(escape_text, rows["publish"]))
        }

    frontier, publish = options[options["on_frontier"]].sort_values(gap), options["publish"]
    winner_marker = create_markers(
        "the winner", options[publish == record["winner"]], TEXT_COLOUR, "circle-open"
    )
    winner_marker["marker"] |= {"size": 22, "line": {"width": 2}}
    extent = [options[objective].min(), options[objective].max()]
    traces = [
        build_line_trace(
            "the frontier",
            frontier[gap].to_numpy(),
            frontier[objective].to_numpy(),
            (TEXT_COLOUR, "solid"),
        ),
        build_line_trace("the limit", [record["bound"]] * 2, extent, ("#777777", "dot")),
        *(
            create_markers(f"{regime}: {label}", options[rows], REGIME_STYLES[regime][0], symbol)
            for regime, label, rows, symbol in (
                ("pfa", "some candidates", ~publish.isin([EVERYTHING, NOTHING]), "circle"),
                ("public", EVERYTHING, publish == EVERYTHING, "square"),
                ("private", NOTHING, publish == NOTHING, "diamond"),
            )
        ),
        winner_marker,
    ]
    return build_figure(
        [Panel(f"Mean {LABELS[gap]}", f"Mean {LABELS[objective].lower()}", traces)], height=400
    )
