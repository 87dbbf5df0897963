"""The interfaces that all populations implement."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fairveil.agents.qualification import QualificationModel
from fairveil.mechanisms.runtime.cache import LruCache
from fairveil.mechanisms.scorers.base import FittedScorer, Scorer
from fairveil.mechanisms.scorers.linear import LinearScorer
from fairveil.mechanisms.training.monotone import NO_DIRECTIONS, Directions
from fairveil.mechanisms.typing import Floats, Indexes
from fairveil.scenarios.models.fitting import train_scorer
from fairveil.scenarios.tables.table import Table


@dataclass(frozen=True)
class Batch:
    """Consecutive agents of one group.

    If `copies` is set, each row stands for that many agents. `parameter_columns` holds the table
    columns from which per-agent parameters are read.
    """

    group: int
    features: pd.DataFrame
    qualification: Floats
    copies: NDArray[np.int64] | None = None
    parameter_columns: pd.DataFrame | None = None
    score_cache: LruCache = field(default_factory=lambda: LruCache(3))

    def get_scores(self, scorer: Scorer) -> Floats:
        """Return the cached score of each row under `scorer`."""
        return self.score_cache.get_or_compute(scorer, lambda: scorer.score(self.features))


class Cohort(Protocol):
    """The agents of one replicate, ordered by group and score."""

    group_sizes: NDArray[np.int64]
    distinct_sizes: NDArray[np.int64]  # excludes the copies made to reach `size`

    @property
    def effective_sizes(self) -> NDArray[np.number]:
        """Each group's effective sample size, in independent and equally weighted individuals."""

    def iter_batches(self) -> Iterator[Batch]:
        """Yield all agents in order, in batches."""

    def get_features(self, indices: Indexes) -> pd.DataFrame:
        """Return the initial features of the agents at `indices`.

        The frame's index is the 1-based data row, or 0 for synthetic agents.
        """


@dataclass(frozen=True, eq=False)
class Learner:
    """A built-in learner or an unfitted estimator, with its input features. It is hashable."""

    estimator: Any
    inputs: list[str]
    directions: Directions = field(default_factory=dict)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Learner) and self._key == other._key

    @property
    def _key(self) -> tuple[Any, ...]:
        """The name or the `id` of `estimator`, which stays in use while this object exists."""
        estimator = self.estimator
        return (
            estimator if isinstance(estimator, str) else id(estimator),
            *self.inputs,
            *self.directions.items(),
        )


@dataclass(frozen=True, eq=False)
class RestoredFit:
    """A saved model's fit to its training rows, which is hashed by identity."""

    fitted: FittedScorer


# What `w*` is based on: the user's scorer, a restored fit to the training rows, or a learner to fit
# to those. With None, or with a fit that turns out linear, `w*` is `Population.true_scorer`.
type ScorerSource = Scorer | RestoredFit | Learner | None


class Sample:
    """One replicate's training rows and `w*`, with a cache of results that scenarios share."""

    def __init__(
        self,
        training: Table,
        covariance: Callable[[list[str]], Floats],
        qualification_model: QualificationModel,
    ) -> None:
        self.training, self.cache, self._covariance = training, LruCache(64), covariance
        self.qualification_model = qualification_model

    def replace_rows(self, rows: Table) -> Sample:
        """Return a sample of `rows` for a refit, with this sample's covariance and `w*`."""
        return Sample(rows, self.get_covariance, self.qualification_model)

    def get_covariance(self, features: list[str]) -> Floats:
        """Return the cached covariance matrix of `features`, before any action."""
        return self.cache.get_or_compute(
            ("covariance", *features), lambda: self._covariance(features)
        )

    def get_fitted_scorer(
        self, learner: Any, inputs: list[str], directions: Directions = NO_DIRECTIONS
    ) -> FittedScorer:
        """Return the cached fit of `learner` to the `inputs` columns of the training rows."""
        return self.cache.get_or_compute(
            Learner(learner, inputs, directions),
            lambda: train_scorer(learner, self.training, inputs, directions=directions),
        )

    def get_cohort(self, scorer: Scorer, size: int | None) -> Cohort:
        """Return the cached cohort of `size` agents, ordered by `scorer`."""
        return self.cache.get_or_compute(
            ("cohort", scorer, size), lambda: self._build_cohort(scorer, size)
        )

    def _build_cohort(self, scorer: Scorer, size: int | None) -> Cohort:
        """Build the cohort for `get_cohort`. A `size` of None selects the population's default."""
        raise NotImplementedError


class Population(Protocol):
    """A description of groups and features, from which each replicate draws a `Sample`."""

    group_names: tuple[str, ...]
    numeric: tuple[str, ...]  # the features that could be mutable
    features: tuple[str, ...]
    group_columns: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def favourable_rates(self) -> Floats:
        """Each group's rate of favourable labels."""

    @property
    def table(self) -> Table | None:
        """The source table, or None for a synthetic population."""

    @property
    def true_scorer(self) -> LinearScorer:
        """The linear `w*`, which applies unless a sample has a `ScorerSource`."""

    @property
    def fingerprint(self) -> str | None:
        """A hash of the source table, or None for a synthetic population."""

    def compute_max_agents(self, size: int | None) -> int:
        """Return an upper bound on the number of agents, without drawing a sample."""

    def count_individuals(self, seed: int, split: bool, size: int | None) -> NDArray[np.int64]:
        """Return the number of distinct individuals among each group's agents."""

    def draw_sample(
        self,
        seed: int,
        replicate: int,
        split: bool,
        bootstrap: bool,
        rotate: bool,
        source: ScorerSource,
    ) -> Sample:
        """Draw the sample of `replicate`. The parameters from `split` on apply to tables."""


def allocate_counts(total: int, shares: NDArray[np.number]) -> NDArray[np.int64]:
    """Return integers that are proportional to `shares` and sum to `total`."""
    cumulative = np.cumsum(shares, dtype="f8")
    return np.diff(np.rint(cumulative / cumulative[-1] * total), prepend=0).astype(np.int64)
