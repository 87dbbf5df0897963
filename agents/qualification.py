"""The qualification model `w*`, which says what a change of features is really worth."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.scorers.base import Scorer
from fairveil.mechanisms.scorers.linear import LinearScorer
from fairveil.mechanisms.typing import Floats


@dataclass(frozen=True, eq=False)
class QualificationModel:
    """Qualification without its noise: `slope` times the score of `scorer`, plus a group offset."""

    scorer: Scorer
    slope: float = 1.0
    offsets: LinearScorer = field(default_factory=lambda: LinearScorer(0.0, {}))

    def score(self, features: pd.DataFrame) -> Floats:
        """Return the log-odds that each row of `features` is qualified."""
        return self.slope * self.scorer.score(features) + self.offsets.score(features)

    def get_weight(self, name: str) -> float:
        """Return the qualification per unit of the numeric feature `name`, for a linear scorer."""
        assert isinstance(self.scorer, LinearScorer)
        return self.slope * self.scorer.weights.get(name, 0.0)

    def is_based_on(self, scorer: Scorer) -> bool:
        """Return whether `scorer` is this model's scorer, or a restored copy of it."""
        return scorer is self.scorer or (
            type(scorer) is type(self.scorer)
            and all(
                _is_equal(getattr(scorer, entry.name), getattr(self.scorer, entry.name))
                for entry in fields(scorer)
            )
        )


def _is_equal(value: Any, other: Any) -> bool:
    """Return whether two values of a scorer's field, which may be arrays, are equal."""
    if isinstance(value, np.ndarray):
        return np.array_equal(value, other, equal_nan=True)
    return bool(value == other)
