"""The part of an action model that runs in the round's kernel."""

from abc import ABC, abstractmethod

from fairveil.agents.engine.dtypes import Column
from fairveil.agents.engine.rng import RoundKey
from fairveil.agents.engine.stage import Stage
from fairveil.agents.scheduler import StageScheduler
from fairveil.agents.stages.belief_update import compute_evidence, sum_beliefs
from fairveil.agents.stages.decision import reset_positions
from fairveil.agents.stages.policy import compute_policy_weights


class ResponseKernel(ABC):
    """The stages and tables by which agents choose their actions and pay for them.

    The defaults suit agents that all move on one scorer, and that keep no state on the host.
    """

    idle_stages: tuple[Stage, ...] = (reset_positions,)  # after these, no agent has acted
    decline_stage: Stage  # writes `declined` for the current positions
    # These sum the submitted exposures. An action model sets them if the scenario has an exposure.
    exposure_stages: tuple[Stage, ...] = ()

    def __init__(self, scheduler: StageScheduler) -> None:
        self.scheduler, self.versions = scheduler, scheduler.versions
        scheduler.register_tables(
            (),
            has_policy_weights=self.has_policy_weights,
            has_multiple_scorers=self.has_multiple_scorers,
            has_decline_rules=self.has_decline_rules,
            caps_burden=self.is_bounded,
        )

    @abstractmethod
    def list_response_stages(self) -> tuple[Stage, ...]:
        """Return the stages that write each agent's best response to `position`."""

    @abstractmethod
    def enqueue_count(self) -> None:
        """Enqueue `count_results`, after the stages that fill its scratch rows."""

    @abstractmethod
    def carry_over(self, key: RoundKey) -> None:
        """Keep the share `carryover` of the latest actions. `key` seeds any random draws."""

    def synchronise(self) -> None:  # noqa: B027
        """Bring any host-side state up to date with the columns and parameters."""

    def ensure_position_actions(self) -> None:  # noqa: B027
        """Bring the tables up to date, with the actions for positions that the host has written."""

    def project_positions(self) -> None:  # noqa: B027
        """Replace positions that were written on the host with feasible ones."""

    def prepare_turnover(self) -> None:  # noqa: B027
        """Preserve whatever describes the latest round, before newcomers overwrite it."""

    def is_bounded(self) -> bool:
        """Return whether constraints on the actions can put a threshold out of reach."""
        return False

    def has_decline_rules(self) -> bool:
        """Return whether an application can be declined whatever its score."""
        return False

    def has_multiple_scorers(self) -> bool:
        """Return whether an agent's position differs between the candidates' scorers."""
        return False

    def has_policy_weights(self) -> bool:
        """Return whether the best response weighs the candidates by anything but the beliefs."""
        scheduler = self.scheduler
        return "policy" in scheduler.state.arrays or scheduler.parameters.random_acceptance > 0

    def list_policy_stages(self) -> tuple[Stage, ...]:
        """Return the stages that write the policies' weights, if any are needed."""
        return (compute_policy_weights,) if self.has_policy_weights() else ()

    def list_evidence_stages(self) -> tuple[Stage, ...]:
        """Return the stages that write the log-likelihood of each decision."""
        return (compute_evidence,)

    def get_belief_sum_stage(self) -> Stage:
        """Return `sum_beliefs`, bound to the column that says who moved."""
        return sum_beliefs

    def get_candidate_positions(self) -> Column:
        """Return the submitted scores, as candidate × agent if the candidates' scorers differ."""
        return self.scheduler.get_array("position")
