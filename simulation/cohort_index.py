"""The mapping from agents to the rows of their cohort, and the agents' initial columns."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fairveil.agents.engine.dtypes import TILE, Column
from fairveil.agents.network import Network
from fairveil.agents.precision import cast_beliefs, cast_scores
from fairveil.agents.scheduler import StageScheduler
from fairveil.mechanisms.typing import Indexes
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.populations.base import Batch, Cohort
from fairveil.simulation.populations.heterogeneity import ParameterSampler
from fairveil.simulation.random_streams import RandomStream
from fairveil.simulation.training.score_model import ScoreModel

# A tile scans as far as its cheapest agent could move. In a large group, a window of this many
# agents has nearly one score, so each window is sorted by cost.
SORT_WINDOW, MIN_GROUP_SIZE_TO_SORT = 8 * TILE, 100_000


class CohortIndex:
    """The cohort behind one set of agents.

    `stream_key` selects their random streams: the replicate's number, then any further numbers that
    distinguish them from the replicate's other agents. `order` holds each agent's index in the
    cohort, or is None if that is the agent's own index.
    """

    def __init__(
        self, context: ScenarioContext, cohort: Cohort, stream_key: tuple[int, ...]
    ) -> None:
        self.context, self.cohort, self._stream_key = context, cohort, stream_key
        self.order: NDArray[np.uint32] | None = None

    def create_generator(self, stream: RandomStream) -> np.random.Generator:
        """Return these agents' generator for `stream`."""
        return stream.create_generator(self.context.scenario.seed, *self._stream_key)

    def initialise_columns(self, scheduler: StageScheduler, score_model: ScoreModel) -> None:
        """Fill the per-agent parameters, scores and qualifications, and set `order`."""
        backend, sizes = scheduler.backend, self.cohort.group_sizes
        samplers = self.context.agent_parameters.samplers
        for name, sampler in samplers.items():
            for agents, values in self._iter_samples(sampler, RandomStream[name.upper()]):
                scheduler.get_writable(name)[agents] = backend.xp.asarray(values)
        if "cost" in samplers and sizes.max() >= MIN_GROUP_SIZE_TO_SORT:
            self.order = _sort_by_cost(scheduler.read_column("cost"), sizes)
        scheduler.get_writable("beliefs")[...] = 1
        start = 0
        for batch in self.cohort.iter_batches():
            size = len(batch.qualification) if batch.copies is None else int(batch.copies.sum())
            agents = slice(start, start := start + size)
            for name, values in (
                ("score", score_model.score_batch(batch, scheduler.parameters.true)),
                ("qualification", cast_scores(batch.qualification, 0)),
            ):
                column = scheduler.get_writable(name)[agents]
                if batch.copies is None:
                    column[:] = backend.xp.asarray(values)
                else:
                    backend.fill_repeated(column, values, batch.copies)
        for name in ("score", "qualification", *samplers):
            self.reorder_column(scheduler.get_writable(name), backend.xp)

    def initialise_beliefs(
        self, scheduler: StageScheduler, published_count: int, uses_priors: bool
    ) -> None:
        """Restrict beliefs to the first `published_count` candidates, with the scenario's prior."""
        beliefs, xp = scheduler.get_writable("beliefs"), scheduler.backend.xp
        agent_parameters = self.context.agent_parameters
        beliefs[published_count:] = 0
        if uses_priors and agent_parameters.prior_sampler:
            for agents, priors in self._iter_samples(
                agent_parameters.prior_sampler, RandomStream.PRIOR
            ):
                beliefs[:published_count, agents] = xp.asarray(cast_beliefs(priors.T))
            for row in beliefs:
                self.reorder_column(row, xp)
        elif uses_priors:
            prior = cast_beliefs(agent_parameters.common_prior)
            beliefs[:published_count] = xp.asarray(prior)[:, None]

    def reorder_column(self, column: Column, xp: Any) -> None:
        """Permute `column` in place, from the cohort's order to the agents'."""
        if self.order is not None:
            column[:] = column[xp.asarray(self.order)]

    def get_cohort_indices(self, agents: Indexes) -> Indexes:
        """Return the index in the cohort of each of `agents`."""
        return agents if self.order is None else self.order[agents].astype(np.intp)

    def get_initial_features(self, agents: Indexes) -> pd.DataFrame:
        """Return the features of `agents` as the population has them, before any action."""
        return self.cohort.get_features(self.get_cohort_indices(agents))

    def map_to_agents(self, compute: Callable[[Batch], NDArray[Any]]) -> NDArray[Any]:
        """Return a value for each agent, given a function that returns one per row of a batch."""
        values = np.concatenate([
            compute(batch) if batch.copies is None else np.repeat(compute(batch), batch.copies)
            for batch in self.cohort.iter_batches()
        ])  # fmt: skip
        return values if self.order is None else values[self.order]

    def build_network(self) -> Network:
        """Return the scenario's network among these agents."""
        rng = self.create_generator(RandomStream.NETWORK)
        return self.context.network_builder.build_network(self.cohort, self.order, rng)

    def _iter_samples(
        self, sampler: ParameterSampler, stream: RandomStream
    ) -> Iterator[tuple[slice, NDArray[Any]]]:
        """Yield consecutive slices of the cohort, each with its values from `sampler`."""
        start = 0
        for values in sampler.iter_chunks(self.cohort, self.create_generator(stream)):
            yield slice(start, start := start + len(values)), values


def _sort_by_cost(costs: NDArray[np.float32], sizes: NDArray[np.int64]) -> NDArray[np.uint32]:
    """Return the permutation that sorts each window of each large group by `costs`."""
    order = np.arange(len(costs), dtype=np.uint32)
    for size, end in zip(sizes, np.cumsum(sizes), strict=True):
        for start in range(end - size, end, SORT_WINDOW) if size >= MIN_GROUP_SIZE_TO_SORT else ():
            window = slice(start, min(start + SORT_WINDOW, end))
            order[window] = start + np.argsort(costs[window], kind="stable")
    return order
