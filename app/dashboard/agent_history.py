"""One agent's actions in every round, from a replay of its seeded model."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from fairveil.agents.actions.constrained.feature_states import GAIN_EPSILON
from fairveil.agents.stages.policy import POLICIES
from fairveil.dashboard.recorder import AgentSample, RoundRecorder
from fairveil.mechanisms.typing import Bools, Floats
from fairveil.simulation.backend_selection import BackendSelection
from fairveil.simulation.model import StrategicModel
from fairveil.simulation.replicate import Replicate


class ActionSnapshot(NamedTuple):
    """The actions that an agent could take in one round, and the one that it took."""

    gains: Floats
    costs: Floats
    utilities: Floats  # under its beliefs before the round
    is_declined: Bools
    selected_index: int
    table: pd.DataFrame | None  # each action's mutable features; None if actions are unconstrained
    features: pd.DataFrame  # before and after the action


class AgentHistory(RoundRecorder):
    """A recorder for one `agent`, which also keeps its actions by round, from round 1 on."""

    def __init__(
        self, replicate: Replicate, regime: str, backend: BackendSelection, agent: int
    ) -> None:
        self.agent, agents = agent, np.array([agent])
        self.costs: list[float] = []
        super().__init__(replicate, regime, backend, lambda _: AgentSample(agents))
        applicants = self.model.applicants
        self.group = int(applicants.scheduler.state.get_groups(agents)[0])
        # From 1, or 0 for a synthetic agent.
        self.row = int(applicants.cohort_index.get_initial_features(agents).index[0])
        self.policy = (*POLICIES, "own")[int(applicants.read_column("policy", agent))]
        self.actions = {1: self._predict_action()}

    def run_round(self) -> None:
        """Record the agent's available actions, and then play the next round."""
        if len(self.snapshots) not in self.actions:
            self.actions[len(self.snapshots)] = self._predict_action()
        super().run_round()

    def _record_round(self, model: StrategicModel) -> None:
        """Append a snapshot, and the cost of the agent's action."""
        super()._record_round(model)
        self.costs.append(model.applicants.action_model.get_action_cost(self.agent))

    def _predict_action(self) -> ActionSnapshot:
        """Return the agent's actions in the next round."""
        applicants, agent, agents = self.model.applicants, self.agent, self.sample.agents
        action_model, parameters = applicants.action_model, applicants.terms
        next_gain = applicants.get_next_gain(agent)
        gains, costs, positions, is_declined = action_model.list_available_actions(agent, next_gain)
        # The kernel's own tolerance is added, so that an agent that targets a threshold meets it.
        margins = positions + GAIN_EPSILON - parameters.believed[:, self.group]
        passes = expit(margins / parameters.noise) if parameters.noise else margins >= 0
        probabilities = passes @ applicants.read_column("beliefs", agent).astype("f8")
        probabilities += parameters.random_acceptance * (1 - probabilities)
        utilities = probabilities * ~is_declined - costs
        distances = np.abs(gains - next_gain)
        if is_declined[0]:  # a move that passes a rule may gain nothing, as staying does
            distances[0] = np.inf if next_gain else -np.inf
        selected = int(np.where(distances <= distances.min(), utilities, -np.inf).argmax())
        table = None
        if action_model.kernel.is_bounded():
            table = action_model.tabulate_actions(agent).filter(regex="^x_")
            table = table.rename(columns=lambda name: name.removeprefix("x_"))
        score = applicants.read_column("score", agents).astype("f8")
        features = action_model.get_features_at(agents, score), applicants.get_next_features(agent)
        return ActionSnapshot(
            gains, costs, utilities, is_declined, selected, table, pd.concat(features)
        )
