"""The scorer for a model that can only be queried."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fairveil.mechanisms.typing import Floats, Indexes


@dataclass(frozen=True, eq=False)
class BlackBoxScorer:
    """A scorer that calls a model of unknown structure, such as a neural network."""

    inputs: list[str]
    score_function: Callable[[pd.DataFrame], Floats]

    def score(self, features: pd.DataFrame, groups: Indexes | None = None) -> Floats:
        """Return the score of each row of `features`. An empty frame never reaches the model."""
        return self.score_function(features) if len(features) else np.empty(0)
