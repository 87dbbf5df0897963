"""Transition costs between the levels of a mutable categorical feature."""

from itertools import pairwise

import numpy as np
import pandas as pd

from fairveil.agents.actions.cost_coefficients import CostShape
from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.names import resolve_value
from fairveil.scenarios.schema.feature_constraints import (
    MUTABLE_KEY,
    NUMERIC_KEYS,
    FeatureConstraints,
)
from fairveil.scenarios.tables.features import RARE_CATEGORY


class CategoryTransitions:
    """The directed graph of allowed changes between the levels of the feature `name`.

    Its edges are `constraints.moves`, or else join adjacent levels of `constraints.order`. The
    missing level and the pooled rare level have no edges.
    """

    def __init__(self, name: str, constraints: FeatureConstraints, column: pd.Series) -> None:
        key = f"{MUTABLE_KEY}.{name}"
        self.names = list(column.cat.categories)
        self._constraints = constraints
        levels = [level for level in self.names if level not in ("", RARE_CATEGORY)]
        if constraints.explicit_values.keys() & NUMERIC_KEYS or not (
            constraints.order
            or constraints.moves
            or (len(levels) == 2 and not constraints.direction)
        ):
            raise InputError(
                f"it is a category ({format_list(levels, 6)}).",
                key=key,
                hint="Give its 'order' from lowest to highest, or its 'moves', each as [from, to, "
                "cost].",
            )

        def find_index(level_name: str) -> int:
            """Return the code of the level that `level_name` matches."""
            return self.names.index(resolve_value(level_name, levels, key, "category"))

        self._edges = [
            (find_index(start), find_index(end), cost)
            for start, end, cost in constraints.moves or ()
        ]
        self._order = (
            [] if constraints.moves else list(map(find_index, constraints.order or levels))
        )
        if len(set(self._order)) < len(self._order):
            raise InputError(
                "a category appears twice, in different spellings.", key=key, hint="Keep one."
            )
        unordered = [
            level for level in levels if self._order and find_index(level) not in self._order
        ]
        if unordered:
            raise InputError(
                f"the table also holds {format_list(unordered, 6)}, outside its order.",
                key=key,
                hint="Add that to the order, or list it under population.missing.",
            )

    def compute_costs(self, training: pd.Series, shape: CostShape) -> Floats:
        """Return the matrix of shortest-path costs between levels, with inf where there is no path.

        The `training` column and the cost `shape` determine the default cost of a step.
        """
        from scipy.sparse.csgraph import shortest_path

        edges, direction = list(self._edges), self._constraints.direction
        for lower, higher in pairwise(self._order):
            cost = self._constraints.cost or self._compute_default_cost(training, shape)
            edges += [(lower, higher, cost)] * (direction != "down")
            edges += [(higher, lower, cost)] * (direction != "up")
        edge_costs = np.full((len(self.names),) * 2, np.inf)
        for start, end, cost in edges:
            edge_costs[start, end] = min(edge_costs[start, end], cost)
        return shortest_path(np.ma.masked_invalid(edge_costs))

    def _compute_default_cost(self, training: pd.Series, shape: CostShape) -> float:
        """Return the cost of one step if the ordered levels were the numbers 0, 1, 2 and so on."""
        ranks = training.cat.codes.map({index: rank for rank, index in enumerate(self._order)})
        sd = ranks.std(ddof=0)
        if not sd > 0:
            return np.inf
        return 0.5 / sd**2 if shape == "quadratic" else 1 / sd
