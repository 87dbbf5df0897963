"""The internal score scale, on which higher is better and probabilities are logits."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit, logit

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.schema.data_source import DataSourceSettings


@dataclass(frozen=True)
class ScoreScale:
    """A conversion between the user's scores and the internal scale."""

    probability: bool = False
    sign: float = 1.0
    margin: float = 0.0  # a probability of exactly 0 or 1 is moved inward by this amount

    @classmethod
    def from_scores(cls, scores: Floats, source: DataSourceSettings) -> Self:
        """Infer the scale from `scores` and from `source.score_kind` and `source.higher_is`."""
        sign = -1.0 if source.higher_is == "worse" else 1.0
        is_in_unit_interval = scores.min() >= 0 and scores.max() <= 1
        score_kind = source.score_kind or (
            source.UNIT_INTERVAL_SCORE_KIND if is_in_unit_interval else "raw"
        )
        if score_kind is None:
            raise InputError(
                "every score lies between 0 and 1.",
                key="population.score_kind",
                hint="Set it to 'probability' if they are probabilities, or to 'raw' to use them "
                "as they are.",
            )
        if score_kind != "probability":
            return cls(sign=sign)
        if not is_in_unit_interval:
            raise InputError(
                f"the scores run from {scores.min():g} to {scores.max():g}, so they are not "
                "probabilities.",
                key="population.score_kind",
                hint="Set it to 'raw'.",
            )
        boundary_distances = np.minimum(scores, 1 - scores)
        min_distance = boundary_distances.min(initial=1, where=boundary_distances > 0)
        return cls(True, sign, float(min(1e-6, min_distance / 2)))

    def to_internal(self, values: Floats) -> Floats:
        """Convert `values` from the user's scale to the internal one, preserving infinities."""
        if not self.probability:
            return self.sign * values
        max_logit = -logit(self.margin)
        logits = np.nan_to_num(logit(values), posinf=max_logit, neginf=-max_logit)
        return self.sign * np.where(np.isinf(values), values, logits)

    def to_user(self, values: Floats) -> Floats:
        """Convert `values` from the internal scale to the user's, preserving infinities."""
        signed_values = self.sign * values
        return (
            np.where(np.isinf(signed_values), signed_values, expit(signed_values))
            if self.probability
            else signed_values
        )
