"""The interface of an action model. `registry.py` lists the implementations."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairveil.agents.actions.base import ResponseKernel
from fairveil.agents.engine.dtypes import Column
from fairveil.agents.parameters import RoundParameters
from fairveil.agents.scheduler import StageScheduler
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.typing import Bools, Floats, Indexes
from fairveil.simulation.cohort_index import CohortIndex
from fairveil.simulation.training.score_model import ScoreModel

FeatureChanges = dict[str, tuple[Floats, Floats]]  # by feature: the values before and after


class AvailableActions(NamedTuple):
    """One applicant's possible gains, with their costs to it."""

    gains: Floats
    costs: Floats
    positions: Floats  # action × candidate, on that one's scorer; one column if they share a scorer
    is_declined: Bools


class ActionModel(ABC):
    """A way of moving: its `kernel` selects actions, and the rest maps those to features.

    Features are not stored per agent. Scores, positions and gains are in `sd`.
    """

    kernel: ResponseKernel

    def __init__(
        self, scheduler: StageScheduler, cohort_index: CohortIndex, score_model: ScoreModel
    ) -> None:
        self.scheduler, self.cohort_index, self.score_model = scheduler, cohort_index, score_model

    @staticmethod
    @abstractmethod
    def is_applicable(score_model: ScoreModel) -> bool:
        """Return whether this class models the actions of `score_model`."""

    @abstractmethod
    def get_features_at(self, agents: Indexes, positions: Floats) -> pd.DataFrame:
        """Return the features with which `agents` would reach `positions`."""

    @abstractmethod
    def get_submitted_features(self, agents: Indexes) -> pd.DataFrame:
        """Return the features that `agents` submitted in the latest round."""

    @abstractmethod
    def get_feature_changes(self, agents: Indexes) -> FeatureChanges:
        """Return how the latest submissions of `agents` differ from their rows."""

    @abstractmethod
    def find_declined(self, agents: Indexes) -> Bools:
        """Return the mask of the `agents` that a decline rule rejects unless they move."""

    @abstractmethod
    def list_available_actions(self, agent: int, next_gain: float) -> AvailableActions:
        """Return the actions that `agent` could take, including its `next_gain`."""

    @abstractmethod
    def estimate_max_gains(self) -> tuple[float, float]:
        """Return the largest gain that is worth its cost to a typical agent, and to any."""

    @abstractmethod
    def get_action_cost(self, agent: int) -> float:
        """Return what the latest action of `agent` cost it, at that round's cost weight."""

    @abstractmethod
    def set_features(self, agent: int, features: pd.Series, score: float) -> None:
        """Give `agent` these `features`, which have this `score`."""

    @abstractmethod
    def rescore_agents(self, score_model: ScoreModel, parameters: RoundParameters) -> None:
        """Score everyone's current features with `score_model`, whose `parameters` come next."""

    @abstractmethod
    def get_state(self) -> dict[str, Any]:
        """Return what a saved model stores besides the columns."""

    @abstractmethod
    def set_state(self, state: dict[str, Any]) -> None:
        """Restore the result of `get_state`, after the columns and the parameters."""

    def get_response_features(self, agent: int, response: dict[str, Column]) -> pd.DataFrame:
        """Return the features of `response`, which holds the columns that `respond` writes."""
        score = self.scheduler.read_column("score", agent)
        position = score.item() + float(np.float32(float(response["position"])) - score)
        return self.get_features_at(np.array([agent]), np.array([position]))

    def tabulate_actions(self, agent: int) -> pd.DataFrame:
        """Return the table of `Applicant.menu`, if `agent` has finitely many actions."""
        raise InputError(
            "moves are free here, so any gain can be made, along one line.", key="menu"
        )

    def require_all_gains(self) -> None:  # noqa: B027
        """Prepare for any thresholds or gains, if only the present best responses are known."""

    def project_gain(self, agent: int, gain: float) -> float:
        """Return the feasible gain that `agent` makes when it is told to gain `gain`."""
        return gain

    def set_score(self, agent: int, score: float) -> None:
        """Set the score of `agent`."""
        self.scheduler.get_writable("score")[agent] = score

    def set_cost_factor(self, agent: int, factor: float) -> None:
        """Set the factor that `agent` has on its group's cost weight."""
        self.scheduler.get_writable("cost")[agent] = factor

    def get_moves_to_validate(self) -> Column:
        """Return the latest moves as values that are valid only if they are 0 or more."""
        return self.scheduler.get_array("move")

    def record_round(self) -> None:  # noqa: B027
        """Take note of a round that has just finished."""

    def reset_newcomers(self) -> None:  # noqa: B027
        """Discard what is known of the agents that turnover has just replaced."""

    def estimate_optimality_gap(self, estimated: set[Any]) -> dict[str, Any] | None:
        """Return the utility that an inexact search for actions loses, or None without a search.

        A search that is in `estimated` also gives None, and any other is added to it.
        """
        return None
