"""Blinding: dropping, residualising or coarsening the features that are proxies for the group."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import logit

from fairveil.mechanisms.scorers.base import Scorer
from fairveil.mechanisms.scorers.linear import is_categorical
from fairveil.mechanisms.training.proxies import (
    compute_bin_edges,
    compute_entropy_bits,
    compute_proxy_strengths,
)
from fairveil.mechanisms.typing import Bools, Floats, Indexes

COARSE_BIN_COUNT = 3
# The weight of the prior that shrinks a category's favourable rate towards the overall rate.
PRIOR_ROW_COUNT = 20


class ProxyCutoffs(NamedTuple):
    """The proxy strengths above which each treatment applies. None disables a treatment."""

    drop: float | None = 0.1
    residualise: float | None = 0.03
    coarsen: float | None = 0.01

    def select_treatment(self, strength: float) -> str:
        """Return the first treatment whose cutoff `strength` exceeds, or else "keep"."""
        applicable = (
            name
            for name, cutoff in self._asdict().items()
            if cutoff is not None and strength > cutoff
        )
        return next(applicable, "keep")


@dataclass(frozen=True)
class _FeatureTransform:
    """A numeric encoding of a feature, minus its group's mean or replaced by its bin's mean."""

    log_odds: pd.Series | None  # the target encoding of categories
    fill_value: float  # replaces a missing number or an unseen category
    bin_edges: Floats | None = None  # None when residualising
    means: Floats | None = None  # by bin, or else by group

    @classmethod
    def fit(cls, column: pd.Series, labels: Bools, groups: Indexes | None) -> Self:
        """Fit a transform that residualises on `groups`, or coarsens if `groups` is None."""
        if is_categorical(column):
            label_counts = (
                pd.Series(labels).groupby(column.array, observed=True).agg(["sum", "size"])
            )
            rates = (label_counts["sum"] + PRIOR_ROW_COUNT * labels.mean()) / (
                label_counts["size"] + PRIOR_ROW_COUNT
            )
            encoder = cls(logit(rates), logit(labels.mean()))
        else:
            encoder = cls(None, column.median())
        values = encoder._encode_column(column)
        bin_edges = compute_bin_edges(values, COARSE_BIN_COUNT)[1:] if groups is None else None
        keys = groups if bin_edges is None else bin_edges.searchsorted(values, "right")
        assert keys is not None
        return cls(
            encoder.log_odds,
            encoder.fill_value,
            bin_edges,
            np.bincount(keys, values) / np.bincount(keys),
        )

    def __call__(self, column: pd.Series, groups: Indexes | None) -> Floats:
        """Return the transformed `column`. Only residualising reads `groups`."""
        assert self.means is not None
        values = self._encode_column(column)
        if self.bin_edges is None:
            return values - self.means[groups]
        return self.means[self.bin_edges.searchsorted(values, "right")]

    def _encode_column(self, column: pd.Series) -> Floats:
        """Return `column` as floats, with categories encoded and missing values imputed."""
        encoded = column if self.log_odds is None else column.map(self.log_odds.to_dict())
        return encoded.astype("f8").fillna(self.fill_value).to_numpy()


class Blinding:
    """A fitted treatment for each feature. The features must not include a sensitive column."""

    def __init__(
        self,
        features: pd.DataFrame,
        labels: Bools,
        groups: Indexes,
        cutoffs: ProxyCutoffs,
    ) -> None:
        strengths = pd.Series(compute_proxy_strengths(features, groups), dtype="f8")
        treatments = strengths.map(cutoffs.select_treatment)
        self.retained_features = [name for name in features if treatments[name] != "drop"]
        self.uses_group = bool((treatments == "residualise").any())
        self._transforms = {
            name: _FeatureTransform.fit(
                features[name], labels, groups if treatment == "residualise" else None
            )
            for name, treatment in treatments.items()
            if treatment in ("residualise", "coarsen")
        }
        bits = strengths * compute_entropy_bits(groups)
        columns = {"bits": bits, "strength": strengths, "treatment": treatments}
        ranking = pd.DataFrame(columns).sort_values("strength", ascending=False, kind="stable")
        self.ranking = ranking.rename_axis("feature")

    def transform(self, features: pd.DataFrame, groups: Indexes | None) -> pd.DataFrame:
        """Return the retained `features`, treated. `groups` is required if `uses_group` is true."""
        blinded = features[self.retained_features].copy(deep=False)
        for name, transform in self._transforms.items():
            blinded[name] = transform(features[name], groups)
        return blinded


@dataclass(frozen=True, eq=False)
class BlindedScorer:
    """A scorer that blinds the features before it scores them."""

    blinding: Blinding
    scorer: Scorer

    def score(self, features: pd.DataFrame, groups: Indexes | None = None) -> Floats:
        """Return the score of each row of `features`."""
        return self.scorer.score(self.blinding.transform(features, groups))
