"""A population's cleaned rows, with a role for each column."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.formulas.decline_rules import NO_RULES, DeclineRules
from fairveil.mechanisms.formulas.derived import DerivedFeatures
from fairveil.mechanisms.metrics.confusion import UNLABELLED, ErrorCosts, Labels
from fairveil.mechanisms.thresholds.optimizer import ThresholdOptimizer
from fairveil.mechanisms.training.split import count_people, select_held_out
from fairveil.mechanisms.typing import Bools, Floats, Indexes
from fairveil.scenarios.groups import find_compared_groups
from fairveil.scenarios.schema.data_source import DataSourceSettings
from fairveil.scenarios.tables.classes import ProtectedClass
from fairveil.scenarios.tables.feature_roles import RAW_SUFFIX
from fairveil.scenarios.tables.model_cells import ModelCells
from fairveil.scenarios.tables.parsing import match_precision
from fairveil.scenarios.tables.score_scale import ScoreScale

Rows = Indexes | Bools

ROW_ARRAYS = (
    "labels",
    "labelled",
    "groups",
    "person_ids",
    "weights",
    "held_out",
    "decisions",
    "recorded_scores",
    "qualification",
)


@dataclass(frozen=True)
class Table:
    """The rows that a run or an audit works on.

    `features` has float and categorical columns, including the group columns and any score.
    """

    features: pd.DataFrame
    labels: Bools
    groups: Indexes
    group_names: tuple[str, ...]
    group_columns: tuple[str, ...]
    score: str | None = None
    scale: ScoreScale = field(default_factory=ScoreScale)
    notes: tuple[str, ...] = ()
    favourable: str = ""  # the favourable label, as spelled in the source
    weights: Floats | None = None
    held_out: Bools | None = None  # the mask of `population.held_out`
    decisions: Bools | None = None
    qualification: Floats | None = None  # drawn for one replicate
    traits: pd.DataFrame | None = None  # attributes of the agents that are not features
    # None if every row has a label. A missing label is False in `labels`.
    labelled: Bools | None = None
    person: str | None = None  # the name of the person column
    person_ids: Indexes | None = None  # None unless some person has several rows
    # By column, the categories that must never be displayed.
    rare_categories: dict[str, list[str]] = field(default_factory=dict)
    # Features that must never be displayed. Only a saved model of format 4 or earlier has any.
    identifiers: tuple[str, ...] = ()
    model_cells: ModelCells | None = None  # the uncleaned inputs of the user's fitted model
    # `population.score`, to verify that model against
    recorded_scores: Floats | None = None
    raw_digest: bytes = b""  # the SHA-256 digest of the `RAW` features
    derived: DerivedFeatures = field(default_factory=DerivedFeatures)
    decline_rules: DeclineRules = NO_RULES
    exposure: str | None = None  # the feature that holds each row's amount at risk
    classes: tuple[ProtectedClass, ...] = ()

    @property
    def declined(self) -> Bools:
        """The mask of the rows that a decline rule rejects."""
        return self.decline_rules.find_declined(self.features)

    @property
    def exposures(self) -> Floats | None:
        """Each row's amount at risk, or None if every loan counts the same."""
        return self.features[self.exposure].to_numpy() if self.exposure else None

    def select_rows(self, rows: Rows) -> Self:
        """Return the table of `rows`, which are positional indices or a mask."""
        arrays = {name: getattr(self, name) for name in ROW_ARRAYS}
        return replace(
            self,
            features=self.features.iloc[rows],
            traits=None if self.traits is None else self.traits.iloc[rows],
            classes=tuple(entry.select_rows(rows) for entry in self.classes),
            **{name: values[rows] for name, values in arrays.items() if values is not None},
        )

    def draw_held_out_mask(self, rng: np.random.Generator, offset: float = 0) -> Bools:
        """Return `held_out`, or else a stratified random mask. `offset` rotates the shuffle."""
        if self.held_out is not None:
            return self.held_out
        return select_held_out(self.groups, self.outcomes, rng, self.person_ids, offset)

    def drop_unlabelled(self) -> Self:
        """Return the table of the rows that have a label."""
        return (
            self
            if self.labelled is None
            else replace(self.select_rows(self.labelled), labelled=None)
        )

    @property
    def outcomes(self) -> Labels:
        """The labels, with `UNLABELLED` for a missing one."""
        return (
            self.labels
            if self.labelled is None
            else np.where(self.labelled, self.labels, UNLABELLED)
        )

    @property
    def person_counts(self) -> Indexes:
        """The number of persons in each group."""
        return count_people(self.groups, self.person_ids, len(self.group_names))

    def convert_thresholds(self, user_thresholds: Any) -> Floats:
        """Convert `user_thresholds` to the scale and precision of the score in `features`."""
        scores = self.features[self.score].to_numpy() if self.score else np.empty(0)
        return match_precision(scores, user_thresholds, self.scale.to_internal)

    def find_compared_groups(self, source: DataSourceSettings) -> Bools:
        """Return the mask of the groups that are included in gaps and constraints on these rows."""
        return find_compared_groups(source, self.group_names, self.person_counts)

    def build_threshold_optimizer(
        self, scores: Floats, costs: ErrorCosts, source: DataSourceSettings
    ) -> ThresholdOptimizer:
        """Return the threshold optimizer for these rows' `scores`, under the error `costs`.

        It never accepts a declined row, and multiplies the cost of each error by its exposure.
        """
        scores = self.decline_rules.override_scores(self.features, scores)
        row_data = self.outcomes, self.groups, self.group_names, self.weights
        return ThresholdOptimizer.from_scores(
            scores, *row_data, costs, self.find_compared_groups(source), self.exposures
        )

    def check_selection_rate(self, rate: float, key: str) -> None:
        """Raise `InputError` if the decline rules leave less than `rate`, the setting `key`."""
        if self.decline_rules and rate > (eligible_share := self.compute_share(~self.declined)):
            raise InputError(
                f"{rate:.1%} cannot be accepted, since only {eligible_share:.1%} of the rows pass "
                "the decline rules.",
                key=key,
                hint="Lower it, or loosen decision_maker.decline_if.",
            )

    def compute_share(self, mask: Bools) -> float:
        """Return the weighted fraction of the rows in `mask`."""
        return float(np.average(mask, weights=self.weights))

    def check_groups(self, purpose: str) -> None:
        """Raise `InputError` if a group has no rows. `purpose` is a verb for the message."""
        if not (row_counts := np.bincount(self.groups, minlength=len(self.group_names))).all():
            non_empty_groups = json.dumps(
                list(compress(self.group_names, row_counts)), ensure_ascii=False
            )
            raise InputError(
                f"{self.group_names[row_counts.argmin()]!r} has too few rows to split, and none to "
                f"{purpose}.",
                key="population.group",
                hint="Merge it with another group, or keep the others with "
                f"`population.only_groups: {non_empty_groups}`.",
            )

    def compute_group_means(self, values: NDArray[Any]) -> Floats:
        """Return each group's weighted mean of `values`, which has one entry for each row."""
        weights = np.ones(len(self.labels)) if self.weights is None else self.weights
        return np.bincount(self.groups, weights * values) / np.bincount(self.groups, weights)

    def compute_fingerprint(self) -> str:
        """Return the SHA-256 digest of the parsed rows, which is independent of the file format.

        Saved models store this digest, so its inputs and their order must not change.
        """
        features = self.features[[name for name in self.features if not name.endswith(RAW_SUFFIX)]]
        digest = hashlib.sha256(repr(list(features)).encode() + hash_frame(features))
        for values in (
            self.labels,
            self.weights,
            self.held_out,
            self.decisions,
            self.labelled,
            self.person_ids,
        ):
            digest.update(b"" if values is None else values.tobytes())
        digest.update(b"" if self.traits is None else hash_frame(self.traits))
        digest.update(self.raw_digest)
        digest.update(b"".join(entry.groups.tobytes() for entry in self.classes))
        return digest.hexdigest()


def hash_frame(frame: pd.DataFrame) -> bytes:
    """Return the concatenated 64-bit hashes of the rows of `frame`, ignoring its index."""
    return pd.util.hash_pandas_object(frame, index=False).to_numpy().tobytes()
