"""The Agent view: one agent's available actions, selected action and history."""

from typing import Any

import numpy as np
import pandas as pd

from fairveil.dashboard.agent_history import ActionSnapshot, AgentHistory
from fairveil.dashboard.controls import Control, FormField
from fairveil.dashboard.views.context import ViewContent, ViewContext, get_trace_mode
from fairveil.dashboard.views.scores import (
    build_marker_trace,
    get_decision_labels,
    get_decision_styles,
)
from fairveil.mechanisms.errors import format_list
from fairveil.reporting.charts import (
    REGIME_STYLES,
    TEXT_COLOUR,
    Panel,
    build_line_trace,
    build_scatter_trace,
)
from fairveil.reporting.document import Paragraph, TextTable
from fairveil.reporting.formatting import format_count, format_number
from fairveil.scenarios.tables.feature_roles import is_model_only

MAX_FEATURE_ROWS, MAX_ACTION_ROWS = 30, 10
POLICY_DESCRIPTIONS = {
    "expected": "makes the move with the highest expected utility",
    "likeliest": "aims at the candidate that it believes most",
    "worst_case": "aims at the hardest threshold that it finds plausible",
    "never": "never moves",
    "own": "follows your function",
}
AGENT_CONTROL = Control("agent", "Agent", kind="text", placeholder="its number")


def render_agent(context: ViewContext) -> ViewContent:
    """Render the requested agent, or one that moved if the request names none."""
    run, request = context.run, context.request
    entry = request.agent.replace(",", "").strip()
    if entry and not (entry.isdecimal() and len(entry) < 12 and int(entry) < run.replicate.size):
        message = f"Give a number from 0 to {run.replicate.size - 1:,}."
        pickers = [context.build_regime_picker(), FormField(AGENT_CONTROL, request.agent, message)]
        return ViewContent(context.round, pickers, [])
    history = run.get_agent_history(
        context.regime, int(entry) if entry else _select_moved_agent(context)
    )
    request.agent, last_round = str(history.agent), run.run_until(context.round, [history])
    action_round = max(last_round, 1)  # Round 0 has no action, so it shows that of round 1.
    snapshot = history.actions[action_round]
    panels = [
        _build_utility_panel(history, snapshot, action_round),
        *context.set_round_range(_build_history_panels(context, history, last_round)),
    ]
    tables = (
        _build_action_table(snapshot, action_round),
        _build_feature_table(context, snapshot, action_round),
    )
    return ViewContent(
        last_round,
        [context.build_regime_picker(), FormField(AGENT_CONTROL, request.agent)],
        [Paragraph(_describe_agent(context, history, last_round))],
        context.build_figure(panels, 3, 280),
        tuple(filter(None, tables)),
    )


def _select_moved_agent(context: ViewContext) -> int:
    """Return the index of a sampled agent that moved, which varies with `request.pick_count`.

    If none moved, choose among the ten that are closest below their threshold.
    """
    run, snapshot = context.run, context.run.recorders[context.regime].snapshots[context.round]
    if not len(candidates := np.flatnonzero(snapshot.has_moved)):
        groups = run.replicate.cohort.group_sizes.cumsum().searchsorted(run.sample.agents, "right")
        shortfalls = snapshot.true[groups] - snapshot.columns["position"]
        candidates = np.argsort(np.where(shortfalls > 0, shortfalls, np.inf))[:10]
    order = np.random.default_rng(0).permutation(candidates)
    return int(run.sample.agents[order[context.request.pick_count % len(order)]])


def _describe_agent(context: ViewContext, history: AgentHistory, round_number: int) -> str:
    """Return the sentences on the agent's policy, action and decision in `round_number`."""
    state = {
        name: values[..., 0] for name, values in history.snapshots[round_number].columns.items()
    }
    row_clause = f", data row {history.row:,}" * bool(history.row)
    newcomer_clause = "was a newcomer, " * bool(state["newcomer"] and round_number)
    noise = context.run.context.scenario.decision_maker.noise
    noise_sentence = f" Noise of {noise:g} sd can tip a decision either way." * bool(
        noise and round_number
    )
    action_clause = (
        f"gained {state['move']:z.3f} sd and paid {history.costs[round_number]:.3f}"
        if state["move"] or history.costs[round_number]
        else "did not move and paid nothing"
    )
    decision = "accepted" if state["accepted"] else "rejected"
    if state["declined"]:  # so the decline rules reject its features before any move
        features = history.actions[max(round_number, 1)].features.head(1)
        rules = [rule.text for rule in context.run.context.decline_rules if rule.evaluate(features)]
        decision = f"declined by the rule{'s' * (len(rules) > 1)} {format_list(rules)}"
    return (
        f"Agent {history.agent:,}{row_clause}, of {context.get_group_name(history.group)}, "
        f"{POLICY_DESCRIPTIONS[history.policy]}. "
        f"In round {round_number} it {newcomer_clause}{action_clause}. "
        f"It was {decision}, and "
        f"{'qualified' if state['qualified'] else 'not qualified'}. "
        f"Acceptance is worth 1.{noise_sentence}"
    )


def _build_utility_panel(
    history: AgentHistory, snapshot: ActionSnapshot, round_number: int
) -> Panel:
    """Return the panel of expected utility against score gain, with the selected action marked."""
    mode, selected_indices = (
        "lines" if snapshot.table is None else "markers",
        [snapshot.selected_index],
    )
    traces = [
        build_line_trace(
            "expected utility", snapshot.gains, snapshot.utilities, (TEXT_COLOUR, "solid"), mode
        ),
        build_scatter_trace(
            "its move",
            snapshot.gains[selected_indices],
            snapshot.utilities[selected_indices],
            REGIME_STYLES[history.model.regime][0],
            "star",
        ),
    ]
    traces[0]["marker"], traces[1]["marker"]["size"] = {"size": 4}, 16
    return Panel(
        "Score gained, in sd", "Expected utility", traces, f"Its options in round {round_number}"
    )


def _build_history_panels(
    context: ViewContext, history: AgentHistory, last_round: int
) -> list[Panel]:
    """Return the panels of the agent's decisions and beliefs up to `last_round`."""
    snapshots, rounds = history.snapshots[: last_round + 1], np.arange(last_round + 1)
    decisions = np.concatenate(list(map(get_decision_labels, snapshots)))
    position, beliefs = (
        np.array([snapshot.columns[name][..., 0] for snapshot in snapshots])
        for name in ("position", "beliefs")
    )
    thresholds = np.repeat([snapshot.true[history.group] for snapshot in snapshots], 2)
    decision_traces = [
        build_line_trace(
            "true threshold",
            np.c_[rounds - 0.5, rounds + 0.5].ravel(),
            thresholds,
            (TEXT_COLOUR, "dash"),
        )
    ]
    for name, style in get_decision_styles(context).items():
        mask = decisions == name
        decision_traces.append(
            build_marker_trace(name, rounds[mask], position[mask], *style, size=7)
        )
    belief_traces = [
        build_line_trace(
            name, rounds, probabilities, context.get_style(name), get_trace_mode(rounds)
        )
        for name, probabilities in zip(history.model.candidates, beliefs.T, strict=True)
    ]
    return [
        Panel("Round", "Submitted score, in sd", decision_traces, "Its decisions"),
        Panel("Round", "Belief", belief_traces, "Its beliefs", y_axis={"range": [0, 1.03]}),
    ]


def _build_action_table(snapshot: ActionSnapshot, round_number: int) -> TextTable | None:
    """Return a table of evenly spaced frontier actions and the selected one.

    Return None if moves are unconstrained, because there is then no frontier.
    """
    if snapshot.table is None:
        return None
    action_count = len(snapshot.gains)
    indices = np.union1d(
        np.linspace(0, action_count - 1, MAX_ACTION_ROWS).astype(int), [snapshot.selected_index]
    )
    rows = [
        [
            "chosen" if index == snapshot.selected_index else "" if index else "staying",
            *(
                format_number(column[index])
                for column in (snapshot.gains, snapshot.costs, snapshot.utilities)
            ),
            *map(_format_value, features),
        ]
        for index, features in zip(
            indices, snapshot.table.iloc[indices].to_numpy(object), strict=True
        )
    ]
    header = ["", "Gain, in sd", "Cost", "Expected utility", *snapshot.table]
    caption = (
        f"{len(indices)} of the {format_count(action_count, 'option')} "
        "that it can afford and no other beats."
        + " A rule declines it if it stays."
        * bool(snapshot.is_declined[0])
    )
    return TextTable(f"Its menu in round {round_number}", header, rows, caption)


def _build_feature_table(
    context: ViewContext, snapshot: ActionSnapshot, round_number: int
) -> TextTable:
    """Return a table of the features before and after the action, mutable features first."""
    rows = [
        [name, *map(_format_value, values)]
        for name, values in zip(
            snapshot.features, snapshot.features.to_numpy(object).T, strict=True
        )
        if not is_model_only(name)
    ]
    rows.sort(key=lambda row: row[0] not in context.run.context.action_builder.mutable)
    omitted_count = len(rows) - MAX_FEATURE_ROWS
    caption = f"This leaves out {format_count(omitted_count, 'feature')}." * (omitted_count > 0)
    header = ["", "Before moving", "After"]
    return TextTable(
        f"Its features in round {round_number}", header, rows[:MAX_FEATURE_ROWS], caption
    )


def _format_value(value: Any) -> str:
    """Format the feature value `value` for a table."""
    if pd.isna(value) or value == "":
        return "missing"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1e6 else f"{value:z,.6g}"
    return str(value)
