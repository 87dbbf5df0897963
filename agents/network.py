"""The directed graph over which agents observe each other's decisions."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fairveil.mechanisms.runtime.jit import jit_with_cache
from fairveil.mechanisms.typing import Indexes

EDGES_PER_BATCH = 2**21


class Network(NamedTuple):
    """An adjacency list in compressed sparse row layout.

    Agent `i` observes `neighbours[starts[i]:starts[i + 1]]`.
    """

    starts: NDArray[np.int64]
    neighbours: NDArray[np.uint32]

    def get_neighbours(self, agent: int) -> NDArray[np.uint32]:
        """Return the indices of the agents that `agent` observes."""
        return self.neighbours[self.starts[agent] : self.starts[agent + 1]]

    @property
    def observers(self) -> Indexes:
        """The observing agent of each edge, aligned with `neighbours`."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    @classmethod
    def from_homophily(
        cls,
        group_sizes: NDArray[np.int64],
        neighbour_count: int,
        homophily: float,
        rng: np.random.Generator,
    ) -> Self:
        """Draw a random graph in which each agent observes `neighbour_count` distinct agents.

        With probability `homophily` a neighbour comes from the agent's own group, and otherwise
        from the whole population. Agents are ordered by group. The degree is capped by the number
        of possible neighbours.
        """
        agent_count, edge_count = int(group_sizes.sum()), 0
        degrees = np.minimum(
            neighbour_count, (group_sizes if homophily == 1 else agent_count + 0 * group_sizes) - 1
        )
        starts = np.repeat(np.append(0, degrees), np.append(1, group_sizes))
        np.cumsum(starts, out=starts)
        neighbour_indices = np.empty(starts[-1], np.uint32)
        for size, end, degree in zip(
            group_sizes, group_sizes.cumsum(), degrees.tolist(), strict=True
        ):
            in_group_probability = homophily + (1 - homophily) * (size - 1) / max(
                agent_count - 1, 1
            )
            for batch_start in range(end - size, end, EDGES_PER_BATCH // degree) if degree else ():
                batch_size = min(EDGES_PER_BATCH // degree, end - batch_start)
                in_group_counts = rng.binomial(degree, min(in_group_probability, 1), batch_size)
                in_group_counts = in_group_counts.clip(degree - (agent_count - size), size - 1)
                batch_neighbours = neighbour_indices[
                    edge_count : (edge_count := edge_count + batch_size * degree)
                ].reshape(batch_size, degree)
                _sample_neighbours(
                    batch_start,
                    end - size,
                    size,
                    agent_count,
                    in_group_counts,
                    rng.random(batch_neighbours.shape),
                    batch_neighbours,
                )
        return cls(starts, neighbour_indices)

    @classmethod
    def from_edges(cls, edges: Indexes, nodes: Indexes) -> Self:
        """Build the graph of agents from `edges`, sorted (observer, observed) pairs of nodes.

        `nodes` gives each agent's node. Where an observed node has several agents, each observer
        gets one of them, round-robin. Edges at a node with no agent are dropped.
        """
        copy_counts = np.bincount(nodes, minlength=edges.max(initial=0) + 1)
        agents_by_node = np.argsort(nodes, kind="stable")
        node_starts = copy_counts.cumsum() - copy_counts
        copy_ranks = np.empty(len(nodes), np.intp)
        copy_ranks[agents_by_node] = np.arange(len(nodes)) - node_starts[nodes[agents_by_node]]
        observer_nodes, observed_nodes = edges[copy_counts[edges].all(axis=1)].T
        bounds = observer_nodes.searchsorted(np.arange(len(copy_counts) + 1))
        starts = np.append(0, np.diff(bounds)[nodes].cumsum())
        neighbours = np.empty(starts[-1], np.uint32)
        _fill_neighbours(
            starts,
            bounds[nodes],
            copy_ranks,
            node_starts[observed_nodes],
            copy_counts[observed_nodes],
            agents_by_node,
            neighbours,
        )
        return cls(starts, neighbours)


@jit_with_cache(nogil=True)
def _sample_neighbours(
    batch_start: int,
    group_start: int,
    group_size: int,
    agent_count: int,
    in_group_counts: Indexes,
    uniforms: NDArray,
    output: NDArray,
) -> None:
    """Fill `output`, with shape (agents, degree), by Floyd's sampling without replacement.

    Each agent gets `in_group_counts` other members of its group, and then agents of other groups.
    `uniforms` has the shape of `output`.
    """
    degree = output.shape[1]
    for row in range(len(output)):
        neighbours, in_group_count = output[row], in_group_counts[row]
        for index in range(degree):
            section_start, section_stop, pool_size = (
                (0, in_group_count, group_size - 1)
                if index < in_group_count
                else (in_group_count, degree, agent_count - group_size)
            )
            max_value = pool_size - (section_stop - index)
            value = int(uniforms[row, index] * (max_value + 1))
            for earlier in range(section_start, index):
                value = max_value if neighbours[earlier] == value else value
            neighbours[index] = value
        for index in range(degree):
            if index < in_group_count:
                neighbours[index] += group_start + (
                    neighbours[index] + group_start >= batch_start + row
                )
            else:
                neighbours[index] += group_size * (neighbours[index] >= group_start)


@jit_with_cache(nogil=True)
def _fill_neighbours(
    starts: Indexes,
    first_edges: Indexes,
    copy_ranks: Indexes,
    node_starts: Indexes,
    copy_counts: Indexes,
    agents_by_node: Indexes,
    neighbours: NDArray,
) -> None:
    """Fill `neighbours` with one agent of the observed node for each edge of each agent.

    `first_edges` and `copy_ranks` are per agent. `node_starts` and `copy_counts` are per edge, and
    delimit the observed node's agents in `agents_by_node`.
    """
    for agent in range(len(copy_ranks)):
        for index in range(starts[agent + 1] - starts[agent]):
            edge = first_edges[agent] + index
            neighbours[starts[agent] + index] = agents_by_node[
                node_starts[edge] + copy_ranks[agent] % copy_counts[edge]
            ]
