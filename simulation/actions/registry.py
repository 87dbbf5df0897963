"""The registered action models."""

from fairveil.agents.scheduler import StageScheduler
from fairveil.simulation.actions.base import ActionModel
from fairveil.simulation.actions.constrained import ConstrainedActionModel
from fairveil.simulation.actions.unconstrained import UnconstrainedActionModel
from fairveil.simulation.cohort_index import CohortIndex
from fairveil.simulation.training.score_model import ScoreModel

ACTION_MODELS: list[type[ActionModel]] = [UnconstrainedActionModel, ConstrainedActionModel]


def build_action_model(
    scheduler: StageScheduler, cohort_index: CohortIndex, score_model: ScoreModel
) -> ActionModel:
    """Return an instance of the first of `ACTION_MODELS` that applies to `score_model`."""
    model_class = next(entry for entry in ACTION_MODELS if entry.is_applicable(score_model))
    return model_class(scheduler, cohort_index, score_model)
