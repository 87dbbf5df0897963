"""The best response (PFA Eq. 8) under constraints: the best action on the agent's frontier.

An agent's `state_index` selects its feature state, and its `action_index` counts from the start of
that state's frontier. The tables are flat:

- `frontiers`: for each state, the index of its first action, the number of actions that increase
  in both cost and gain, the number of all actions, and whether a decline rule rejects the state;
- `actions`: for each action, its cost, gain and change in qualification. The null action's gain is
  0 even in a declined state, whose other actions pass the rules and can have negative gains;
- `pruned_actions`: rows of cost, gain, action index and each candidate's acceptance probability,
  with those of each state starting at its entry in `pruned_starts`.
"""

from fairveil.agents.engine.dtypes import HUGE, ONE, ROW, ZERO, Column, Real, f32, i64, u32
from fairveil.agents.engine.primitives import accumulate, at, lanes, maximum
from fairveil.agents.engine.stage import Constant, Input, Output, Parameter, Table, declare_stage
from fairveil.agents.stages.decision import COST_ROW, QUALIFICATION_ROW, RECOURSE_COST_ROW

START, MONOTONE_COUNT, LENGTH, IS_DECLINED, FRONTIER_FIELDS = range(5)
COST, GAIN, IMPROVEMENT, ACTION_FIELDS = range(4)
ACTION_INDEX, PROBABILITIES = 2, 3  # in a row of `pruned_actions`
MIN_RECOURSE_COST_ROW = 4  # a scratch row, beside the upper bound in `RECOURSE_COST_ROW`


@declare_stage
def select_actions(
    count: int,
    scratch: Column,
    candidate_rows: Column,
    state_index: Input,
    score: Input,
    cost: Input,
    beliefs: Input,
    position: Output,
    action_index: Output,
    linear_cost: Parameter,
    pruned_starts: Table,
    pruned_actions: Table,
    agent_count: Table,
    candidate_count: Constant,
    has_policy_weights: Constant,
) -> None:
    """Write each agent's best action, given its beliefs or else its policy's weights."""
    weights = beliefs
    stride = i64(agent_count)
    if has_policy_weights:
        weights = candidate_rows
        stride = i64(ROW)
    width = PROBABILITIES + candidate_count
    selected_gain = scratch
    selected_index = at(scratch, ROW)
    state = i64(-1)
    first_row = at(pruned_actions, 0)
    row_count = i64(0)
    for i in lanes(count):
        if state_index[i] != state:  # copies of a table row are adjacent
            state = i64(state_index[i])
            first_row = at(pruned_actions, pruned_starts[state] * width)
            row_count = pruned_starts[state + 1] - pruned_starts[state]
        selected = first_row
        if row_count > 1:
            cost_weight = linear_cost * cost[i]
            best_utility = -HUGE
            for row in range(row_count):
                action = at(first_row, row * width)
                utility = -cost_weight * action[COST]
                for m in range(candidate_count):
                    utility += weights[m * stride + i] * action[PROBABILITIES + m]
                if utility > best_utility:
                    selected = action
                best_utility = maximum(best_utility, utility)
        selected_gain[i] = selected[GAIN]
        selected_index[i] = selected[ACTION_INDEX]
    for i in lanes(count):  # separate from the lookups, so that it is vectorised
        position[i] = score[i] + selected_gain[i]
        action_index[i] = u32(selected_index[i])


@declare_stage
def reset_actions(count: int, action_index: Output) -> None:
    """Select the first action of every frontier, which changes nothing."""
    for i in lanes(count):
        action_index[i] = u32(0)


def find_first_reaching(frontier: Column, start: int, stop: int, score: Real, target: Real) -> int:
    """Return the first action from `start` that takes `score` to `target`, or else `stop`."""
    low = i64(start)
    high = i64(stop)
    while low < high:
        middle = (low + high) >> 1
        if score + frontier[ACTION_FIELDS * middle + GAIN] < target:
            low = middle + 1
        else:
            high = middle
    return low


def find_projected_action(
    entry: Column, frontier: Column, selected_index: int, score: Real, target: Real
) -> int:
    """Return the index of the first action that takes `score` to `target`, or else of the last.

    `selected_index` is kept if it gives exactly `target`, and was selected for another scorer or to
    pass a rule. A declined state takes the null action only if `target` is `score`.
    """
    is_declined = entry[IS_DECLINED] > 0
    min_preserved_index = i64(1) if is_declined else i64(entry[MONOTONE_COUNT])
    can_keep = (selected_index >= min_preserved_index) & (selected_index < entry[LENGTH])
    gain = frontier[ACTION_FIELDS * selected_index * can_keep + GAIN]
    index = i64(selected_index)
    if not (can_keep & (score + gain == target)):
        last_index = i64(0) if target == score else i64(entry[MONOTONE_COUNT] - 1)
        first_index = i64(is_declined & (last_index > 0))
        index = find_first_reaching(frontier, first_index, last_index, score, target)
    return index


@declare_stage
def project_onto_frontiers(
    count: int,
    state_index: Input,
    score: Input,
    position: Output,
    action_index: Output,
    frontiers: Table,
    actions: Table,
) -> None:
    """Replace each position with that of the action that `find_projected_action` returns."""
    for i in lanes(count):
        entry = at(frontiers, FRONTIER_FIELDS * state_index[i])
        frontier = at(actions, ACTION_FIELDS * entry[START])
        target = position[i]
        index = find_projected_action(entry, frontier, i64(action_index[i]), score[i], target)
        action_index[i] = u32(index)
        min_target = -HUGE if index > 0 else score[i]
        if (target >= min_target) & (target < HUGE):  # validation rejects any other position
            position[i] = score[i] + frontier[ACTION_FIELDS * index + GAIN]


@declare_stage
def decline_null_actions(
    count: int,
    state_index: Input,
    action_index: Input,
    score: Input,
    position: Input,
    declined: Output,
    frontiers: Table,
    actions: Table,
) -> None:
    """Decline each agent of a declined state whose position projects onto the null action."""
    for i in lanes(count):
        entry = at(frontiers, FRONTIER_FIELDS * state_index[i])
        declined[i] = u32(0)
        if entry[IS_DECLINED] > 0:
            frontier = at(actions, ACTION_FIELDS * entry[START])
            selected_index = i64(action_index[i])
            index = find_projected_action(entry, frontier, selected_index, score[i], position[i])
            declined[i] = u32(index == 0)


@declare_stage
def mark_rule_passing_actions(
    count: int,
    state_index: Input,
    action_index: Input,
    gain: Input,
    effective_gain: Output,
    frontiers: Table,
) -> None:
    """Write `gain`, or `HUGE` for an action that passes a rule. Bind `gain` to a column."""
    for i in lanes(count):
        is_declined = frontiers[FRONTIER_FIELDS * state_index[i] + IS_DECLINED] > 0
        score_gain = gain[i]
        effective_gain[i] = HUGE if is_declined & (action_index[i] > 0) else score_gain


@declare_stage
def fill_max_gains(
    count: int,
    scratch: Column,
    state_index: Input,
    cost: Input,
    linear_cost: Parameter,
    frontiers: Table,
    actions: Table,
) -> None:
    """Write each agent's largest gain that costs at most 1, or else 0, to the first scratch row."""
    for i in lanes(count):
        entry = at(frontiers, FRONTIER_FIELDS * state_index[i])
        frontier = at(actions, ACTION_FIELDS * entry[START])
        for index in range(entry[MONOTONE_COUNT]):
            if linear_cost * cost[i] * frontier[ACTION_FIELDS * index + COST] <= ONE:
                scratch[i] = maximum(frontier[ACTION_FIELDS * index + GAIN], ZERO)


@declare_stage
def evaluate_actions(
    count: int,
    scratch: Column,
    state_index: Input,
    action_index: Input,
    qualification: Input,
    cost: Input,
    action_cost: Output,
    linear_cost: Parameter,
    frontiers: Table,
    actions: Table,
    recourse_cost_bounds: Table,
) -> None:
    """Write `action_cost`, and fill the scratch rows that `count_results` reads."""
    for i in lanes(count):
        state = i64(state_index[i])
        first_action = i64(frontiers[FRONTIER_FIELDS * state + START])
        action = at(actions, ACTION_FIELDS * (first_action + action_index[i]))
        scratch[COST_ROW * ROW + i] = action[COST]
        scratch[QUALIFICATION_ROW * ROW + i] = action[IMPROVEMENT]
        scratch[MIN_RECOURSE_COST_ROW * ROW + i] = recourse_cost_bounds[2 * state]
        scratch[RECOURSE_COST_ROW * ROW + i] = recourse_cost_bounds[2 * state + 1]
    for i in lanes(count):  # separate from the lookups, so that it is vectorised
        cost_weight = linear_cost * cost[i]
        action_cost[i] = cost_weight * scratch[COST_ROW * ROW + i]
        scratch[COST_ROW * ROW + i] = action_cost[i]
        scratch[QUALIFICATION_ROW * ROW + i] += qualification[i]
        scratch[MIN_RECOURSE_COST_ROW * ROW + i] *= cost_weight
        scratch[RECOURSE_COST_ROW * ROW + i] *= cost_weight


@declare_stage
def mark_uncertain_states(
    count: int,
    scratch: Column,
    state_index: Input,
    accepted: Input,
    qualified: Input,
    uncertain_states: Table,
) -> None:
    """Mark the states whose bounds on the cost of recourse leave a statistic undetermined."""
    uncertain_count = ZERO
    for i in lanes(count):
        is_uncertain = is_recourse_cost_uncertain(i, accepted, qualified, scratch)
        uncertain_count = accumulate(uncertain_count, f32(is_uncertain))
    if uncertain_count > ZERO:
        for i in lanes(count):
            if is_recourse_cost_uncertain(i, accepted, qualified, scratch):
                uncertain_states[state_index[i]] = u32(1)


def is_recourse_cost_uncertain(
    i: int, accepted: Column, qualified: Column, scratch: Column
) -> bool:
    """Return whether a statistic depends on where agent `i`'s cost lies between its bounds."""
    lower = scratch[MIN_RECOURSE_COST_ROW * ROW + i]
    upper = scratch[RECOURSE_COST_ROW * ROW + i]
    is_counted = ((accepted[i] == 0) & (upper > ONE)) | (qualified[i] > 0)
    return (lower < upper) & (lower <= ONE) & is_counted
