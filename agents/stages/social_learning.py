"""Stages that add the evidence of an agent's neighbours to its own.

`published_evidence` is agent × candidate, so that reading one neighbour touches one cache line.
Agent `i` reads `neighbours[neighbour_starts[i]:neighbour_starts[i + 1]]`.
"""

from fairveil.agents.engine.dtypes import HUGE, ROW, ZERO, Column, i64
from fairveil.agents.engine.primitives import at, lanes, maximum
from fairveil.agents.engine.stage import Constant, Parameter, Table, declare_stage

UNROLL = 4  # the number of candidates that one pass over the neighbours sums


def compute_evidence_width(candidate_count: int) -> int:
    """Return `candidate_count` rounded up to a multiple of `UNROLL`."""
    return (candidate_count + UNROLL - 1) & -UNROLL


@declare_stage
def publish_evidence(
    count: int,
    first_agent: int,
    candidate_rows: Column,
    published_evidence: Table,
    candidate_count: Constant,
) -> None:
    """Copy each agent's log-likelihoods to `published_evidence`."""
    width = compute_evidence_width(candidate_count)
    for i in lanes(count):
        target = at(published_evidence, (first_agent + i) * width)
        for m in range(candidate_count):
            target[m] = candidate_rows[m * ROW + i]


@declare_stage
def sum_neighbour_evidence(
    count: int,
    first_agent: int,
    candidate_rows: Column,
    neighbour_starts: Table,
    neighbours: Table,
    published_evidence: Table,
    candidate_count: Constant,
) -> None:
    """Write the sum of each agent's neighbours' log-likelihoods under each candidate."""
    width = i64(compute_evidence_width(candidate_count))
    starts = at(neighbour_starts, first_agent)
    for m in range(0, candidate_count, UNROLL):
        rows = at(candidate_rows, m * ROW)
        for i in lanes(count):
            indices = at(neighbours, starts[i])
            a = ZERO
            b = ZERO
            c = ZERO
            d = ZERO
            for edge in range(starts[i + 1] - starts[i]):
                evidence = at(published_evidence, i64(indices[edge]) * width + m)
                a += evidence[0]
                b += evidence[1]
                c += evidence[2]
                d += evidence[3]
            rows[i] = a
            if m + 1 < candidate_count:
                rows[ROW + i] = b
            if m + 2 < candidate_count:
                rows[2 * ROW + i] = c
            if m + 3 < candidate_count:
                rows[3 * ROW + i] = d


@declare_stage
def combine_evidence(
    count: int,
    first_agent: int,
    scratch: Column,
    candidate_rows: Column,
    published_evidence: Table,
    trust: Parameter,
    candidate_count: Constant,
) -> None:
    """Write each agent's evidence plus `trust` times its neighbours', less their maximum."""
    width = compute_evidence_width(candidate_count)
    max_evidence = scratch
    for i in lanes(count):
        max_evidence[i] = -HUGE
    for m in range(candidate_count):
        row = at(candidate_rows, m * ROW)
        for i in lanes(count):
            max_evidence[i] = maximum(max_evidence[i], row[i])
    for m in range(candidate_count):
        row = at(candidate_rows, m * ROW)
        evidence = at(published_evidence, first_agent * width + m)
        for i in lanes(count):
            row[i] = evidence[i * width] + trust * (row[i] - max_evidence[i])
