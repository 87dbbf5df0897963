"""Construction of a scenario's network over the agents of one replicate."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fairveil.agents.network import Network
from fairveil.mechanisms.typing import Indexes
from fairveil.scenarios.schema.network import NetworkSettings
from fairveil.scenarios.tables.edge_list import EdgeList
from fairveil.simulation.populations.base import Cohort
from fairveil.simulation.populations.tabular import TableCohort


class NetworkBuilder:
    """A builder of networks from the user's `edges`, or else at random from `settings`.

    With neither, the network has no edges.
    """

    def __init__(self, settings: NetworkSettings | None, edges: EdgeList | None) -> None:
        self._generator_parameters, self.edges = (
            settings.generator_parameters if settings else (0, 0.0),
            edges,
        )

    @property
    def mean_degree(self) -> float:
        """The mean number of neighbours per agent, before edges to non-agents are dropped."""
        if not (edges := self.edges):
            return self._generator_parameters[0]
        return float(np.bincount(edges.pairs[:, 0], minlength=len(edges.nodes))[edges.nodes].mean())

    def build_network(
        self, cohort: Cohort, cohort_indices: NDArray[Any] | None, rng: np.random.Generator
    ) -> Network:
        """Build the network of `cohort`. `cohort_indices` is any reordering of its agents."""
        if not self.edges:
            return Network.from_homophily(cohort.group_sizes, *self._generator_parameters, rng)
        nodes = np.repeat(*self._get_nodes_and_copies(cohort))
        return Network.from_edges(
            self.edges.pairs, nodes if cohort_indices is None else nodes[cohort_indices]
        )

    def describe_edges(self, cohort: Cohort) -> dict[str, float]:
        """Return the count and mean degree of the user's edges, in the table and among `cohort`."""
        if not (edges := self.edges):
            return {}
        agent_counts = np.bincount(*self._get_nodes_and_copies(cohort), len(edges.nodes))
        retained = edges.pairs[agent_counts[edges.pairs].all(axis=1)]
        pairs_per_edge = 1 if edges.directed else 2
        return {
            "edges": len(edges.pairs) // pairs_per_edge,
            "kept": len(retained) // pairs_per_edge,
            "heard_in_table": self.mean_degree,
            "heard": agent_counts[retained[:, 0]].sum() / agent_counts.sum(),
        }

    def _get_nodes_and_copies(self, cohort: Cohort) -> tuple[Indexes, NDArray[np.int64]]:
        """Return the node of each row of `cohort`, and its number of agents."""
        assert self.edges and isinstance(cohort, TableCohort)
        return self.edges.nodes[cohort.table.features.index.to_numpy() - 1], cohort.copies
