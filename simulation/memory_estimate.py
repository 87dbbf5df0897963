"""Estimates of a population's memory, which are checked before any is allocated."""

import numpy as np
from numpy.typing import NDArray

from fairveil.agents.actions.constrained.kernel import EFFECTIVE_GAIN_COLUMNS
from fairveil.agents.actions.constrained.state_index import ACTION_COLUMNS
from fairveil.agents.actions.unconstrained.kernel import ELIGIBILITY_COLUMNS
from fairveil.agents.engine.backend import Backend
from fairveil.agents.stages.decline import DECLINE_COLUMNS
from fairveil.agents.stages.dynamics import OUTCOME_COLUMNS, TURNOVER_COLUMNS
from fairveil.agents.stages.economics import EXPOSURE_COLUMNS
from fairveil.agents.stages.social_learning import compute_evidence_width
from fairveil.agents.state import count_bytes_per_agent
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.runtime import memory
from fairveil.simulation.context import ScenarioContext

OVERHEAD_BYTES_PER_AGENT = 9  # the statistics, and two temporary columns
STATE_UPDATE_BYTES, SORT_BYTES = 24, 16
MIN_CHECKED_BYTES = 4_000_000

Bytes = NDArray[np.float64]  # per agent: on a GPU, on its host, and in a CPU-only run


def check_memory(
    backend: Backend, context: ScenarioContext, agent_count: int, candidate_count: int
) -> None:
    """Raise `InputError` if `agent_count` agents would not fit on `backend` or on its host."""
    agent_bytes = _estimate_agent_bytes(context, candidate_count)
    mean_degree = context.network_builder.mean_degree
    network_bytes = _estimate_network_bytes(mean_degree, candidate_count)
    total_bytes = agent_bytes + bool(context.scenario.agents.network) * network_bytes
    # Later regimes and replicates reuse the first one's memory, which may still count as in use.
    key = backend.name, agent_count * total_bytes.max()
    if key[1] < MIN_CHECKED_BYTES or key in context.cache.passed_memory_checks:
        return
    devices = (
        [("GPU", 0, backend.get_free_bytes), ("host", 1, memory.get_free_bytes)]
        if backend.name == "gpu"
        else [("CPU", 2, backend.get_free_bytes)]
    )
    for name, index, get_free_bytes in devices:
        required_bytes, free_bytes = agent_count * total_bytes[index], get_free_bytes()
        if required_bytes <= free_bytes:
            continue
        shortage = memory.describe_shortage(required_bytes, free_bytes, f" on the {name}")
        max_count = memory.estimate_max_count(free_bytes, total_bytes[index])
        if agent_count * agent_bytes[index] <= free_bytes:
            raise InputError(
                f"{agent_count:,} agents who hear {mean_degree:.3g} others each {shortage}.",
                key="agents.network",
                hint=f"Give them fewer neighbours, or set population.size to at most {max_count}.",
            )
        raise InputError(
            f"{agent_count:,} agents {shortage}.",
            key="population.size",
            hint=f"Use at most {max_count}.",
        )
    context.cache.passed_memory_checks.add(key)


def _estimate_agent_bytes(context: ScenarioContext, candidate_count: int) -> Bytes:
    """Return the bytes per agent for its columns and temporary arrays, without any network."""
    decision_maker, agents = context.scenario.decision_maker, context.scenario.agents
    is_constrained = decision_maker.has_mechanism_scorers or (
        context.action_builder.may_be_constrained and bool(context.table or agents.moves)
    )
    columns = [
        *context.agent_parameters.samplers,
        *ACTION_COLUMNS * is_constrained,
        *EFFECTIVE_GAIN_COLUMNS * decision_maker.has_mechanism_scorers,
    ]
    if context.decline_rules:
        columns += DECLINE_COLUMNS
        columns += EFFECTIVE_GAIN_COLUMNS if is_constrained else ELIGIBILITY_COLUMNS
    columns += EXPOSURE_COLUMNS * bool(context.exposure and not is_constrained)
    columns += OUTCOME_COLUMNS * bool(agents.outcomes)
    columns += [*TURNOVER_COLUMNS, "initial_state_index"] * any(agents.turnover_rates)
    state_bytes = count_bytes_per_agent(candidate_count, columns) + OVERHEAD_BYTES_PER_AGENT
    # These temporary arrays are on the host, and their results are copied to a GPU.
    scratch_bytes = SORT_BYTES * ("cost" in columns)
    scratch_bytes += STATE_UPDATE_BYTES * (
        is_constrained and bool(agents.carryover or agents.outcomes)
    )
    feature_bytes = (
        (decision_maker.training == "retrain") * 8 * (len(context.action_builder.mutable) + 4)
    )
    return np.array(
        [
            state_bytes + scratch_bytes / 2,
            scratch_bytes + feature_bytes + OVERHEAD_BYTES_PER_AGENT,
            state_bytes + scratch_bytes + feature_bytes,
        ]
    )


def _estimate_network_bytes(mean_degree: float, candidate_count: int) -> Bytes:
    """Return a network's bytes per agent. It is built and kept on the host; a GPU has a copy."""
    edge_bytes, evidence_bytes = 8 + 4 * mean_degree, 4 * compute_evidence_width(candidate_count)
    return np.array([edge_bytes + evidence_bytes, edge_bytes + 8, edge_bytes + evidence_bytes + 8])
