"""Synthetic groups with Gaussian features (PFA Appendix A.1 and A.4)."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import ndtr

from fairveil.agents.engine.dtypes import TILE
from fairveil.agents.qualification import QualificationModel
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.runtime.cache import LruCache
from fairveil.mechanisms.scorers.base import Scorer
from fairveil.mechanisms.scorers.linear import LinearScorer
from fairveil.mechanisms.typing import Floats, Indexes
from fairveil.scenarios.schema.matrices import validate_covariance
from fairveil.scenarios.schema.population import GaussianSettings
from fairveil.scenarios.tables.table import Table
from fairveil.simulation.populations.base import (
    Batch,
    Cohort,
    Sample,
    ScorerSource,
    allocate_counts,
)
from fairveil.simulation.random_streams import RandomStream

GROUP_COLUMN = "group"
DEFAULT_SIZE = 10_000
# Each batch has its own seed, so it can be regenerated on demand instead of stored.
AGENTS_PER_BATCH = 256 * TILE
CONCURRENT_BATCHES = 8


class GaussianPopulation:
    """A Gaussian mixture from which each replicate draws new individuals."""

    group_columns: tuple[str, ...] = (GROUP_COLUMN,)
    notes: tuple[str, ...] = ()
    table: Table | None = None
    fingerprint = None

    def __init__(self, settings: GaussianSettings) -> None:
        if GROUP_COLUMN in settings.weights:
            raise InputError(
                f"{GROUP_COLUMN!r} is taken.", key="population.gaussian.weights", hint="Rename it."
            )
        self._settings = settings
        self.group_names = tuple(settings.groups)
        self.numeric = tuple(settings.weights)
        self.features = (*self.numeric, GROUP_COLUMN)
        self.true_scorer = LinearScorer(-settings.threshold, settings.weights)
        self.qualification_model = QualificationModel(self.true_scorer)

        feature_count, covariances = len(self.numeric), []
        for name, group in settings.groups.items():
            key = f"population.gaussian.groups.{name}"
            if len(group.mean) != feature_count:
                raise InputError(
                    f"give one number per feature, {feature_count} in all.", key=f"{key}.mean"
                )
            if group.sd and group.covariance:
                raise InputError("give 'sd' or 'covariance', not both.", key=key)
            covariance = group.covariance or np.eye(feature_count) * (group.sd or 1) ** 2
            covariances.append(validate_covariance(covariance, feature_count, f"{key}.covariance"))
        self._covariances = np.array(covariances)
        self._means = np.array([group.mean for group in settings.groups.values()])
        shares = np.array([group.share for group in settings.groups.values()])
        self.shares = shares / shares.sum()

        weights = np.array(list(settings.weights.values()))
        qualification_sds = np.sqrt(self._covariances @ weights @ weights + settings.noise**2)
        self.favourable_rates = ndtr(
            (self._means @ weights - settings.threshold) / qualification_sds.clip(1e-30)
        )

    def compute_max_agents(self, size: int | None) -> int:
        """Return `size`, or `DEFAULT_SIZE` if it is None."""
        return size or DEFAULT_SIZE

    def count_individuals(self, seed: int, split: bool, size: int | None) -> NDArray[np.int64]:
        """Return each group's number of agents, all of whom are distinct."""
        return allocate_counts(self.compute_max_agents(size), self.shares)

    def compute_covariance(self, features: list[str]) -> Floats:
        """Return the mixture's exact covariance matrix of `features`."""
        centred_means = self._means - self.shares @ self._means
        mixture = np.tensordot(
            self.shares, self._covariances + centred_means[:, None] * centred_means[..., None], 1
        )
        indices = [self.numeric.index(name) for name in features]
        return mixture[np.ix_(indices, indices)]

    def draw_sample(
        self,
        seed: int,
        replicate: int,
        split: bool,
        bootstrap: bool,
        rotate: bool,
        source: ScorerSource,
    ) -> Sample:
        """Draw the training rows of `replicate`. The parameters from `split` on are ignored."""
        sizes = allocate_counts(self._settings.training_size, self.shares)
        if not sizes.all():
            raise InputError(
                "a group gets no rows.", key="population.gaussian.training_size", hint="Raise it."
            )
        rng = RandomStream.TRAINING.create_generator(seed, replicate)
        batches = [self.draw_batch(group, size, rng) for group, size in enumerate(sizes)]
        qualification = np.concatenate([batch.qualification for batch in batches])
        labels = qualification >= 0
        if labels.all() or not labels.any():
            raise InputError(
                "everyone is on one side of it.",
                key="population.gaussian.threshold",
                hint="Move it nearer to the groups' means.",
            )
        features = pd.concat([batch.features for batch in batches], ignore_index=True)
        groups = np.repeat(np.arange(len(sizes)), sizes)
        training = Table(
            features,
            labels,
            groups,
            self.group_names,
            self.group_columns,
            qualification=qualification,
        )
        return _GaussianSample(training, self, seed, replicate)

    def draw_batch(self, group: int, size: int, rng: np.random.Generator) -> Batch:
        """Draw the features and qualification of `size` individuals of `group`."""
        normals = rng.standard_normal((len(self.numeric) + 1, size))
        cholesky_factor = np.linalg.cholesky(self._covariances[group])
        values = np.einsum("ij,jk->ik", cholesky_factor, normals[1:]) + self._means[group, :, None]
        group_column = pd.Categorical.from_codes(np.full(size, group, "i2"), self.group_names)
        columns = dict(zip(self.features, [*values, group_column], strict=True))
        features = pd.DataFrame(columns, copy=False)
        return Batch(
            group, features, self.true_scorer.score(features) + self._settings.noise * normals[0]
        )


class _GaussianSample(Sample):
    """A Gaussian training sample. `seed_key` is the seed and the replicate index."""

    def __init__(self, training: Table, population: GaussianPopulation, *seed_key: int) -> None:
        super().__init__(training, population.compute_covariance, population.qualification_model)
        self._population, self._seed_key = population, seed_key

    def _build_cohort(self, scorer: Scorer, size: int | None) -> Cohort:
        """Build a cohort whose agents are drawn lazily."""
        sizes = allocate_counts(self._population.compute_max_agents(size), self._population.shares)
        return _GaussianCohort(self._population, sizes, scorer, self._seed_key)


class _GaussianCohort:
    """A cohort that is generated in batches, each sorted by score.

    A batch's key is its group and its index within that group. A large cohort caches only two.
    """

    def __init__(
        self,
        population: GaussianPopulation,
        sizes: NDArray[np.int64],
        scorer: Scorer,
        seed_key: tuple[int, ...],
    ) -> None:
        self.group_sizes = self.distinct_sizes = self.effective_sizes = sizes
        self._population, self._scorer, self._seed_key = population, scorer, seed_key
        self._batch_keys = [
            (group, index)
            for group, size in enumerate(sizes)
            for index in range(-(-size // AGENTS_PER_BATCH))
        ]
        group_starts = np.cumsum(sizes) - sizes
        self._starts = np.array(
            [
                group_starts[group] + batch_index * AGENTS_PER_BATCH
                for group, batch_index in self._batch_keys
            ]
        )
        self._is_fully_cached = sizes.sum() <= CONCURRENT_BATCHES * AGENTS_PER_BATCH
        self._batch_cache = LruCache(len(self._batch_keys) if self._is_fully_cached else 2)

    def iter_batches(self) -> Iterator[Batch]:
        """Yield the batches in order, from the cache or else generated in parallel."""
        if self._is_fully_cached:
            yield from map(self._get_batch, self._batch_keys)
            return
        with ThreadPoolExecutor(CONCURRENT_BATCHES) as executor:
            for start in range(0, len(self._batch_keys), CONCURRENT_BATCHES):
                yield from executor.map(
                    self._generate_batch, self._batch_keys[start : start + CONCURRENT_BATCHES]
                )

    def get_features(self, indices: Indexes) -> pd.DataFrame:
        """Return the initial features of the agents at `indices`, in a frame indexed by zeros."""
        batch_indices = self._starts.searchsorted(indices, "right") - 1
        parts = [
            self._get_batch(self._batch_keys[batch_index]).features.take(
                indices[batch_indices == batch_index] - self._starts[batch_index]
            )
            for batch_index in np.unique(batch_indices)
        ]
        features = pd.concat(parts).take(np.argsort(np.argsort(batch_indices, kind="stable")))
        return features.set_axis(np.zeros(len(features), int))

    def _get_batch(self, key: tuple[int, int]) -> Batch:
        """Return the batch with `key`, and cache it."""
        return self._batch_cache.get_or_compute(key, partial(self._generate_batch, key))

    def _generate_batch(self, key: tuple[int, int]) -> Batch:
        """Draw the batch with `key` from its own random stream, and sort it by score."""
        group, batch_index = key
        rng = RandomStream.AGENTS.create_generator(*self._seed_key, group, batch_index)
        size = min(AGENTS_PER_BATCH, self.group_sizes[group] - batch_index * AGENTS_PER_BATCH)
        batch = self._population.draw_batch(group, size, rng)
        order = np.argsort(batch.get_scores(self._scorer))
        return Batch(group, batch.features.take(order), batch.qualification[order])
