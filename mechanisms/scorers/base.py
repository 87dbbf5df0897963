"""The union of scorer types, and their conversion to and from stored state."""

from dataclasses import asdict
from typing import Any, NamedTuple

import pandas as pd

from fairveil.mechanisms.scorers.black_box import BlackBoxScorer
from fairveil.mechanisms.scorers.linear import LinearScorer
from fairveil.mechanisms.scorers.trees import TreeScorer
from fairveil.mechanisms.typing import Floats

Scorer = LinearScorer | TreeScorer | BlackBoxScorer
SCORER_TYPE_NAMES = {LinearScorer: "linear", TreeScorer: "trees", BlackBoxScorer: "opaque"}


class FittedScorer(NamedTuple):
    """A scorer, with the out-of-fold scores of its training rows.

    Trees can overfit their training rows, and thresholds fitted to such scores would not
    generalise. A linear scorer needs no out-of-fold scores.
    """

    scorer: Scorer
    out_of_fold_scores: Floats | None = None

    def get_training_scores(self, features: pd.DataFrame) -> Floats:
        """Return the scores to fit thresholds to. `features` must be the training rows."""
        return (
            self.scorer.score(features)
            if self.out_of_fold_scores is None
            else self.out_of_fold_scores
        )


def serialize_scorer(scorer: Scorer) -> dict[str, Any] | None:
    """Return the fields of `scorer` as a dict, or None for a black box."""
    return None if isinstance(scorer, BlackBoxScorer) else asdict(scorer)


def deserialize_scorer(state: dict[str, Any]) -> Scorer:
    """Rebuild a scorer from the output of `serialize_scorer`."""
    return (TreeScorer if "roots" in state else LinearScorer)(**state)
