"""The best response (PFA Eq. 8) along a line: the position with the highest expected utility.

The stage scans the spline segments that any agent of the tile could end in, which finds the global
maximum, and then takes one Newton step on the exact utility.
"""

from fairveil.agents.actions.cost_coefficients import compute_gain_cost
from fairveil.agents.actions.unconstrained.splines import (
    COEFFICIENTS,
    IS_CURVED,
    LONG_GAIN_NOISES,
    MAX_DISTANT_SLOPE,
    MAX_PROBABILITY,
    MAX_SLOPE,
    SEGMENT_END,
    SEGMENT_START,
)
from fairveil.agents.engine.dtypes import HUGE, ONE, ROW, THREE, TWO, ZERO, Column, Real, f32, i64
from fairveil.agents.engine.odds import compute_odds_against, find_anchor
from fairveil.agents.engine.primitives import at, exp, lanes, maximum, minimum, reduce_max, sqrt
from fairveil.agents.engine.stage import (
    Constant,
    GroupRow,
    Input,
    Output,
    Parameter,
    Table,
    declare_stage,
)

# A flat maximum ties with its surroundings in float32, and this breaks the tie in its favour.
INTERIOR_BONUS = f32(1e-6)
# As shares of `max_newton_step`: a move that needs no refinement, and one that is rounding error.
SHORT_MOVE, ROUNDING_MOVE = f32(0.4), f32(2e-5)
MIN_DENOMINATOR = f32(1e-30)
PRUNING_MARGIN = f32(0.99)  # on the cost that excludes a segment, for spline and rounding errors


@declare_stage
def maximise_utility(
    count: int,
    scratch: Column,
    candidate_rows: Column,
    score: Input,
    cost: Input,
    beliefs: Input,
    position: Output,
    splines: GroupRow,
    candidate_thresholds: GroupRow,
    quadratic_cost: Parameter,
    linear_cost: Parameter,
    max_gain: Parameter,
    inverse_noise: Parameter,
    max_newton_step: Parameter,
    segment_count: Table,
    agent_count: Table,
    candidate_count: Constant,
    has_policy_weights: Constant,
) -> None:
    """Write each agent's best position, given its beliefs or else its policy's weights."""
    weights = beliefs
    stride = i64(agent_count)
    if has_policy_weights:
        weights = candidate_rows
        stride = i64(ROW)
    # The first four scratch rows hold the coefficients of each agent's expected acceptance.
    trial = at(scratch, 4 * ROW)
    best_utility = at(scratch, 5 * ROW)
    best_position = at(scratch, 6 * ROW)
    max_score = -HUGE
    negated_min_score = -HUGE
    negated_min_cost = -HUGE
    for i in lanes(count):
        negated_min_cost = maximum(negated_min_cost, -cost[i])
        max_score = maximum(max_score, score[i])
        negated_min_score = maximum(negated_min_score, -score[i])
        best_utility[i] = -HUGE
        best_position[i] = score[i]
    max_score = reduce_max(max_score)
    min_score = -reduce_max(negated_min_score)
    min_cost = -PRUNING_MARGIN * reduce_max(negated_min_cost)
    min_quadratic = min_cost * quadratic_cost
    min_linear = min_cost * linear_cost

    width = COEFFICIENTS + 4 * candidate_count
    segment = at(splines, width * find_segment(min_score, splines, segment_count, width))
    distance = segment[SEGMENT_START] - max_score
    while distance <= compute_max_gain(min_cost, max_gain, quadratic_cost):
        if max_score > segment[SEGMENT_END]:  # nobody moves down, so ignore higher scores
            distance = segment[SEGMENT_START] - find_max_score(count, score, segment[SEGMENT_END])
        # Under any beliefs, an agent ends in a segment only if getting there costs at most the
        # highest probability in it, and its marginal cost is at most the steepest slope in it.
        is_affordable = (
            compute_gain_cost(distance, min_quadratic, min_linear) <= segment[MAX_PROBABILITY]
        )
        slope = (
            segment[MAX_DISTANT_SLOPE]
            if distance * inverse_noise > LONG_GAIN_NOISES
            else segment[MAX_SLOPE]
        )
        is_steep_enough = TWO * min_quadratic * distance + min_linear <= slope
        if (distance <= ZERO) | (is_affordable & is_steep_enough):
            compute_expected_cubic(count, candidate_count, segment, weights, stride, scratch)
            # On a curve, staying can be best only under a cost with a kink at zero.
            if (segment[IS_CURVED] == ZERO) | ((distance <= ZERO) & (min_linear > ZERO)):
                find_entry_points(count, segment, score, trial)
                update_best_positions(
                    count, quadratic_cost, linear_cost, segment, score, cost, trial, ZERO,
                    best_position, best_utility, scratch,
                )  # fmt: skip
            if segment[IS_CURVED] > ZERO:
                find_local_maxima(
                    count, quadratic_cost, linear_cost, segment, score, cost, scratch, trial
                )
                update_best_positions(
                    count, quadratic_cost, linear_cost, segment, score, cost, trial, INTERIOR_BONUS,
                    best_position, best_utility, scratch,
                )  # fmt: skip
        segment = at(segment, width)
        distance = segment[SEGMENT_START] - max_score
    if should_refine(count, max_newton_step, linear_cost, score, best_position):
        refine_newton(
            count, candidate_count, candidate_thresholds, inverse_noise, quadratic_cost,
            linear_cost, max_newton_step, score, cost, weights, stride, best_position, scratch,
        )  # fmt: skip
    min_move = ROUNDING_MOVE * max_newton_step
    for i in lanes(count):
        start = score[i]
        target = best_position[i]
        position[i] = target if target - start > min_move else start


@declare_stage
def fill_max_gains(
    count: int, scratch: Column, cost: Input, max_gain: Parameter, quadratic_cost: Parameter
) -> None:
    """Write each agent's largest gain that costs at most 1 to the first scratch row."""
    for i in lanes(count):
        scratch[i] = compute_max_gain(cost[i], max_gain, quadratic_cost)


def compute_max_gain(cost_factor: Real, group_max_gain: Real, quadratic: Real) -> Real:
    """Return the gain that costs 1, for an agent with `cost_factor` times its group's cost."""
    return group_max_gain / (sqrt(cost_factor) if quadratic > ZERO else cost_factor)


def should_refine(
    count: int, max_step: Real, linear: Real, score: Column, position: Column
) -> bool:
    """Return whether a Newton step is needed.

    Under a quadratic cost, the splines already give a very short move to within 0.1%.
    """
    max_move = ZERO
    for i in lanes(count):
        max_move = maximum(max_move, position[i] - score[i])
    is_short = (reduce_max(max_move) < SHORT_MOVE * max_step) & (linear == ZERO)
    return (max_step > ZERO) & (not is_short)


def find_max_score(count: int, score: Column, upper_bound: Real) -> Real:
    """Return the tile's highest score that is at most `upper_bound`."""
    max_score = -HUGE
    for i in lanes(count):
        value = score[i]
        max_score = maximum(max_score, value if value <= upper_bound else -HUGE)
    return reduce_max(max_score)


def find_segment(score: Real, splines: Column, segment_count: int, width: int) -> int:
    """Return the index of the segment that contains `score`, by binary search."""
    low = 0
    high = segment_count
    while high - low > 1:
        middle = (low + high) >> 1
        if splines[middle * width + SEGMENT_START] <= score:
            low = middle
        else:
            high = middle
    return low


def compute_expected_cubic(
    count: int, candidate_count: int, segment: Column, weights: Column, stride: int, cubic: Column
) -> None:
    """Write each agent's expected acceptance within `segment`, as four rows of coefficients.

    Candidates are taken four at a time, since storing the rows costs more than the sums.
    """
    for m in range(0, candidate_count, 4):
        first = at(weights, m * stride)
        second = at(first, stride * (m + 1 < candidate_count))
        third = at(second, stride * (m + 2 < candidate_count))
        fourth = at(third, stride * (m + 3 < candidate_count))
        for power in range(4):
            row = at(cubic, power * ROW)
            coefficients = at(segment, COEFFICIENTS + 4 * m + power)
            a = coefficients[0]
            b = coefficients[4] if m + 1 < candidate_count else ZERO
            c = coefficients[8] if m + 2 < candidate_count else ZERO
            d = coefficients[12] if m + 3 < candidate_count else ZERO
            for i in lanes(count):
                partial = (row[i] if m else ZERO) + a * first[i] + b * second[i]
                row[i] = partial + c * third[i] + d * fourth[i]


def find_entry_points(count: int, segment: Column, score: Column, trial: Column) -> None:
    """Write where each agent enters `segment`. Without noise that is exactly a threshold."""
    start = segment[SEGMENT_START]
    for i in lanes(count):
        trial[i] = maximum(start, score[i])


def find_local_maxima(
    count: int,
    quadratic: Real,
    linear: Real,
    segment: Column,
    score: Column,
    cost: Column,
    cubic: Column,
    trial: Column,
) -> None:
    """Write each agent's local maximum, clipped to the part of `segment` above its score."""
    start = segment[SEGMENT_START]
    end = segment[SEGMENT_END]
    for i in lanes(count):
        slope = cubic[ROW + i] - cost[i] * (TWO * quadratic * (start - score[i]) + linear)
        step = maximise_cubic(slope, cubic[2 * ROW + i] - cost[i] * quadratic, cubic[3 * ROW + i])
        trial[i] = maximum(minimum(start + step, end), maximum(start, score[i]))


def update_best_positions(
    count: int,
    quadratic: Real,
    linear: Real,
    segment: Column,
    score: Column,
    cost: Column,
    trial: Column,
    bonus: Real,
    best_position: Column,
    best_utility: Column,
    cubic: Column,
) -> None:
    """Adopt each `trial` position within `segment` whose utility exceeds `best_utility`."""
    start = segment[SEGMENT_START]
    end = segment[SEGMENT_END]
    for i in lanes(count):
        target = trial[i]
        step = target - start
        move_cost = cost[i] * compute_gain_cost(target - score[i], quadratic, linear)
        low_order = cubic[i] + (bonus if step > ZERO else ZERO) + cubic[ROW + i] * step
        high_order = cubic[2 * ROW + i] + cubic[3 * ROW + i] * step
        value = low_order - move_cost + high_order * (step * step)
        utility = value if target < end else -HUGE
        # Trial positions only increase, so a maximum can replace a slow masked store.
        best_position[i] = maximum(best_position[i], target if utility > best_utility[i] else -HUGE)
        best_utility[i] = maximum(best_utility[i], utility)


def maximise_cubic(u1: Real, u2: Real, u3: Real) -> Real:
    """Return where `u1 t + u2 t² + u3 t³` has its local maximum, or any value if it has none."""
    leading = -THREE * u3
    root = sqrt(maximum(u2 * u2 + u1 * leading, ZERO))
    # Of the quadratic formula's two forms, this takes the one without cancellation.
    numerator = u2 + root if u2 > ZERO else u1
    return numerator / maximum(leading if u2 > ZERO else root - u2, MIN_DENOMINATOR)


def refine_newton(
    count: int,
    candidate_count: int,
    thresholds: Column,
    inverse_noise: Real,
    quadratic: Real,
    linear: Real,
    max_step: Real,
    score: Column,
    cost: Column,
    weights: Column,
    stride: int,
    position: Column,
    scratch: Column,
) -> None:
    """Move each `position` by one Newton step on the exact utility, of at most `max_step`."""
    slope = scratch
    curvature = at(scratch, ROW)
    for i in lanes(count):
        slope[i] = ZERO
        curvature[i] = ZERO
    odds_against = at(scratch, 2 * ROW)
    anchor = HUGE
    for m in range(candidate_count):
        weight = at(weights, m * stride)
        threshold = thresholds[m]
        candidate_anchor = find_anchor(threshold, inverse_noise)
        if candidate_anchor != anchor:
            anchor = candidate_anchor
            for i in lanes(count):
                odds_against[i] = compute_odds_against((position[i] - anchor) * inverse_noise)
        odds_factor = exp((threshold - anchor) * inverse_noise)
        for i in lanes(count):
            odds = odds_against[i] * odds_factor
            passes = ONE / (ONE + odds)
            fails = odds * passes
            density = weight[i] * passes * fails
            slope[i] += density
            curvature[i] += density * (fails - passes)
    noise = ONE / inverse_noise
    for i in lanes(count):
        scaled_cost = cost[i] * noise
        gradient = slope[i] - scaled_cost * (TWO * quadratic * (position[i] - score[i]) + linear)
        concavity = scaled_cost * TWO * quadratic - curvature[i] * inverse_noise
        step = (gradient if concavity > ZERO else ZERO) / maximum(concavity, MIN_DENOMINATOR)
        position[i] = maximum(position[i] + minimum(maximum(step, -max_step), max_step), score[i])
