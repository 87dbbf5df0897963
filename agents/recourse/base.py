"""The base class of the solvers for non-linear scorers."""

import numpy as np
import pandas as pd

from fairveil.agents.actions.action_set import ActionSet
from fairveil.agents.actions.constrained.frontier import ParetoFrontiers, SearchBounds
from fairveil.agents.actions.cost_function import CostFunction
from fairveil.mechanisms.typing import Floats


def compute_affordable_bounds(
    action_set: ActionSet, cost_function: CostFunction, values: Floats, search_bounds: SearchBounds
) -> tuple[Floats, Floats]:
    """Return the lower and upper bounds on numeric changes that are feasible and within `max_cost`.

    Each has shape (rows, numeric features).
    """
    low, high = action_set.compute_change_bounds(values)
    max_changes = action_set.floor_to_steps(
        cost_function.compute_max_changes(search_bounds.max_cost)
    )
    return np.maximum(low, -max_changes), np.minimum(high, max_changes)


class FullFrontierSolver:
    """A solver whose frontiers keep every nondominated action up to `search_bounds.max_cost`."""

    max_rows: int

    def __init__(self, action_set: ActionSet, cost_function: CostFunction) -> None:
        self.action_set, self.cost_function = action_set, cost_function

    def build_frontiers(
        self, features: pd.DataFrame, search_bounds: SearchBounds, search_budget: int = 1
    ) -> ParetoFrontiers:
        """Return the frontier of each row of `features`. `search_budget` scales the work limits."""
        raise NotImplementedError

    def compute_cost_lower_bounds(
        self, frontiers: ParetoFrontiers, gains: Floats, search_bounds: SearchBounds
    ) -> Floats:
        """Return each row's cost of `gains`, or inf above `max_cost`. The bound is tight here."""
        return frontiers.lookup_costs(gains)

    def compute_min_costs(
        self, features: pd.DataFrame, gains: Floats, search_bounds: SearchBounds
    ) -> Floats:
        """Return each row's minimum cost of gaining `gains` sd, or inf above `max_cost`."""
        return self.build_frontiers(features, search_bounds).lookup_costs(gains)
