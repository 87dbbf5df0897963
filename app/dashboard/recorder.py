"""An observer that takes a snapshot of each round, so that any round can be shown later."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairveil.agents.stages.decision import MIN_MOVE
from fairveil.mechanisms.typing import Bools, Floats, Indexes
from fairveil.simulation.applicants import Applicants
from fairveil.simulation.backend_selection import BackendSelection
from fairveil.simulation.model import StrategicModel
from fairveil.simulation.replicate import Replicate

BIN_WIDTH, MARGIN, MAX_THRESHOLD = 0.05, 3, 12  # in sd
MAX_BINNED_AGENTS = 20_000  # of each group
SAMPLE_SIZE, MIN_GROUP_SAMPLE_SIZE, MAX_SAMPLED_NEIGHBOURS = 500, 6, 8
SAMPLED_COLUMNS = ("position", "move", "accepted", "declined", "qualified", "newcomer", "beliefs")
GAIN_COLUMNS = ("move", "effective_gain")


class AgentSample(NamedTuple):
    """The agents that are drawn individually. Each edge is two indices into `agents`."""

    agents: Indexes
    edges: Indexes = np.empty((0, 2), np.intp)  # from an agent to its neighbour


class RoundSnapshot(NamedTuple):
    """One round under one regime. Scores are in the `sd` of that round's scorer."""

    mechanism: str
    true: Floats  # the thresholds that decided, by group
    believed: dict[str, Floats]  # those of the candidates that share the true scorer
    edges: Floats  # of the histograms' bins
    before: NDArray[np.float16]  # group × bin, as shares of the group
    after: NDArray[np.float16]
    columns: dict[str, NDArray]  # the sampled agents' values, by column
    has_moved: Bools  # for each sampled agent

    @property
    def extent(self) -> tuple[float, float]:
        """The lowest and the highest threshold that can be drawn."""
        return self.edges[0] + MARGIN, self.edges[-1] - MARGIN


class RoundRecorder:
    """A model, and a snapshot of each of its rounds for the agents that `select_agents` returns."""

    def __init__(
        self,
        replicate: Replicate,
        regime: str,
        backend: BackendSelection,
        select_agents: Callable[[Applicants], AgentSample],
    ) -> None:
        self.snapshots: list[RoundSnapshot] = []
        self._select_agents = select_agents
        self.model = StrategicModel(
            replicate, regime, backend=backend, observers=[self._record_round]
        )

    def run_round(self) -> None:
        """Play and record the next round."""
        self.model.step()

    def _record_round(self, model: StrategicModel) -> None:
        """Append a snapshot of the round that `model` has just played."""
        applicants, decision_maker = model.applicants, model.decision_maker
        if not self.snapshots:
            self.sample = self._select_agents(applicants)
            self._binned_agents = _select_evenly(applicants.group_sizes, MAX_BINNED_AGENTS)
            self._binned_groups = applicants.scheduler.state.get_groups(self._binned_agents)
        true_thresholds = applicants.terms.final_thresholds
        believed = {
            name: thresholds
            for name, thresholds in zip(model.candidates, applicants.terms.believed, strict=True)
            if decision_maker.rule_set.get_rule(name).score_model.scorer is decision_maker.scorer
        }
        thresholds = np.concatenate([true_thresholds, *believed.values()])
        thresholds = thresholds[np.abs(thresholds) < MAX_THRESHOLD]
        low, high = (thresholds.min(), thresholds.max()) if len(thresholds) else (0, 0)
        # Rounding to half an sd keeps the axis still from round to round.
        low, high = np.floor(2 * low) / 2 - MARGIN, np.ceil(2 * high) / 2 + MARGIN
        edges = np.linspace(low, high, round((high - low) / BIN_WIDTH) + 1)
        position = applicants.read_column("position", self._binned_agents)
        move = applicants.read_column("move", self._binned_agents)
        gains = [applicants.read_column(name, self.sample.agents) for name in GAIN_COLUMNS]
        self.snapshots.append(
            RoundSnapshot(
                decision_maker.mechanism,
                true_thresholds,
                believed,
                edges,
                self._compute_histogram(position - move, edges, len(model.groups)),
                self._compute_histogram(position, edges, len(model.groups)),
                {
                    name: applicants.read_column(name, self.sample.agents)
                    for name in SAMPLED_COLUMNS
                },
                np.abs(gains).max(axis=0) > MIN_MOVE,
            )
        )

    def _compute_histogram(
        self, scores: NDArray[np.float32], edges: Floats, group_count: int
    ) -> NDArray[np.float16]:
        """Return the share of each group's `scores` in each bin between `edges`."""
        width = len(edges) + 1  # with an overflow bin at each end
        bins = ((scores - np.float32(edges[0])) / np.float32(BIN_WIDTH) + 1).clip(0, width - 1)
        indices = width * self._binned_groups + bins.astype(np.intp)
        counts = np.bincount(indices, minlength=width * group_count).reshape(-1, width)
        return (counts[:, 1:-1] / counts.sum(axis=1)[:, None]).astype("f2")


def sample_agents(applicants: Applicants) -> AgentSample:
    """Return equally many agents of each group. On a network, they include their neighbours."""
    sizes, context = applicants.group_sizes, applicants.context
    group_sample_size = max(SAMPLE_SIZE // len(sizes), MIN_GROUP_SAMPLE_SIZE)
    if not context.scenario.agents.network:
        return AgentSample(_select_evenly(sizes, group_sample_size))
    degree = min(context.network_builder.mean_degree, MAX_SAMPLED_NEIGHBOURS)
    sources = _select_evenly(sizes, int(np.ceil(group_sample_size / (1 + degree))))
    edges = [
        (agent, neighbour)
        for agent in sources
        for neighbour in applicants.network.get_neighbours(agent)[:MAX_SAMPLED_NEIGHBOURS]
    ]
    agents = np.union1d(sources, np.array(edges, np.intp))
    return AgentSample(agents, agents.searchsorted(edges).reshape(-1, 2))


def _select_evenly(sizes: NDArray[np.int64], max_count: int) -> Indexes:
    """Return up to `max_count` evenly spaced agents of each group, which are score quantiles."""
    counts = np.minimum(sizes, max_count)
    return np.concatenate([
        end - size + ((np.arange(count) + 0.5) * size / count).astype(np.intp)
        for size, end, count in zip(sizes, sizes.cumsum(), counts, strict=True)
    ])  # fmt: skip
