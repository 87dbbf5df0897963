"""Stages that sum the exposure of accepted loans, from which profit follows."""

from fairveil.agents.engine.dtypes import ONE, ROW, ZERO, Column, f32
from fairveil.agents.engine.primitives import accumulate, at, lanes, reduce_sum
from fairveil.agents.engine.stage import Input, Parameter, Sum, declare_stage
from fairveil.agents.stages.decision import ACCEPTANCE_ROW, fill_acceptance_probabilities
from fairveil.agents.state import StateField, declare_columns

EXPOSURE_ROW = 0  # the scratch row that an action model fills with the submitted exposures

# Only for unconstrained actions. Constrained ones read exposures from their feature states.
EXPOSURE_COLUMNS = declare_columns(
    exposure=StateField("f4", 0), initial_exposure=StateField("f4", 0, initial_of="exposure")
)


@declare_stage
def fill_fixed_exposures(count: int, scratch: Column, exposure: Input) -> None:
    """Fill `EXPOSURE_ROW` for actions that cannot change an agent's exposure."""
    for i in lanes(count):
        scratch[EXPOSURE_ROW * ROW + i] = exposure[i]


@declare_stage
def sum_exposures(
    count: int,
    scratch: Column,
    position: Input,
    accepted: Input,
    qualified: Input,
    declined: Input,
    true_threshold: Parameter,
    capacity_shift: Parameter,
    tie_log_odds: Parameter,
    inverse_noise: Parameter,
    random_acceptance: Parameter,
    expected_counts: Parameter,
    good_exposure_sum: Sum,
    bad_exposure_sum: Sum,
) -> None:
    """Sum `EXPOSURE_ROW` over the accepted agents who are qualified, and over those who are not."""
    acceptance = at(scratch, ACCEPTANCE_ROW * ROW)
    for i in lanes(count):
        acceptance[i] = f32(accepted[i] > 0)
    if expected_counts > ZERO:
        fill_acceptance_probabilities(
            count, position, true_threshold, capacity_shift, tie_log_odds, inverse_noise,
            random_acceptance, acceptance,
        )  # fmt: skip
        for i in lanes(count):
            acceptance[i] *= f32(declined[i] == 0)
    good_total = ZERO
    bad_total = ZERO
    for i in lanes(count):
        accepted_exposure = acceptance[i] * scratch[EXPOSURE_ROW * ROW + i]
        is_qualified = f32(qualified[i] > 0)
        good_total = accumulate(good_total, accepted_exposure * is_qualified)
        bad_total = accumulate(bad_total, accepted_exposure * (ONE - is_qualified))
    good_exposure_sum[0] = reduce_sum(good_total)
    bad_exposure_sum[0] = reduce_sum(bad_total)
