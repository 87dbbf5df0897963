"""Stages that enforce decline rules. A round enqueues them only if the policy has any.

Each action model writes the column `declined`, which describes the submitted application.
"""

from fairveil.agents.engine.dtypes import ROW, ZERO, Column, u32
from fairveil.agents.engine.primitives import at, lanes
from fairveil.agents.engine.stage import Constant, Input, Output, declare_stage
from fairveil.agents.state import StateField, declare_columns

DECLINE_COLUMNS = declare_columns(declined=StateField("bool", 0))


@declare_stage
def reject_declined(count: int, declined: Input, accepted: Output) -> None:
    """Reject every declined application, even one that random acceptance has selected."""
    for i in lanes(count):
        accepted[i] = u32((accepted[i] > 0) & (declined[i] == 0))


@declare_stage
def clear_declined_evidence(
    count: int, candidate_rows: Column, declined: Input, candidate_count: Constant
) -> None:
    """Set the log-likelihoods of a declined application to 0, since every candidate rejects it."""
    for m in range(candidate_count):
        row = at(candidate_rows, m * ROW)
        for i in lanes(count):
            evidence = row[i]
            row[i] = ZERO if declined[i] > 0 else evidence
