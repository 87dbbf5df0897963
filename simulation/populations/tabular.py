"""Populations whose agents are the held-out rows of a table."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import expit

from fairveil.agents.qualification import QualificationModel
from fairveil.mechanisms.metrics.confusion import safe_divide
from fairveil.mechanisms.runtime.cache import LruCache
from fairveil.mechanisms.scorers.base import FittedScorer, Scorer
from fairveil.mechanisms.scorers.linear import LinearScorer, fit_scorer, is_categorical
from fairveil.mechanisms.training.split import (
    HELD_OUT_FRACTION,
    ROTATION_COUNT,
    count_people,
    factorise_people,
    split_rows_by_group,
)
from fairveil.mechanisms.typing import Bools, Floats, Indexes
from fairveil.scenarios.models.fitting import train_scorer
from fairveil.scenarios.tables.feature_roles import is_model_only
from fairveil.scenarios.tables.table import Table
from fairveil.simulation.populations.base import (
    Batch,
    Cohort,
    Learner,
    RestoredFit,
    Sample,
    ScorerSource,
    allocate_counts,
)
from fairveil.simulation.random_streams import RandomStream

AGENTS_PER_WEIGHTED_ROW = 10
SCORE_INPUT = "score (as given)"  # the name of a scorer's log-odds among the inputs of `w*`


class TablePopulation:
    """A table that is split into training rows and agents for each replicate."""

    def __init__(self, table: Table) -> None:
        self.table, self._count_cache = table, LruCache(4)
        self.group_names, self.group_columns = table.group_names, table.group_columns
        self.notes = table.notes
        self.features = tuple(table.features)
        self._user_model_cache = LruCache(4)
        self._cleaned_features = [name for name in self.features if not is_model_only(name)]
        self.numeric = tuple(
            name for name in self.features if not is_categorical(table.features[name])
        )

    @cached_property
    def true_scorer(self) -> LinearScorer:
        """The linear `w*`: a logistic regression of the labels on the features or user's score."""
        rows = self.table.drop_unlabelled()
        inputs = [rows.score, *rows.group_columns] if rows.score else self._cleaned_features
        return fit_scorer(rows.features[inputs], rows.labels, rows.weights)

    @cached_property
    def feature_qualification_model(self) -> QualificationModel:
        """A `w*` without the user's score column, since `true_scorer` then omits the features."""
        rows = self.table.drop_unlabelled()
        features = rows.features[self._cleaned_features].drop(columns=rows.score)
        return QualificationModel(fit_scorer(features, rows.labels, rows.weights))

    @cached_property
    def favourable_rates(self) -> Floats:
        """Each group's mean label, with `true_scorer`'s probability imputed for unlabelled rows."""
        rows = self.table
        if rows.labelled is None:
            return rows.compute_group_means(rows.labels)
        return rows.compute_group_means(
            np.where(rows.labelled, rows.labels, expit(self._linear_qualification[1]))
        )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the table."""
        return self.table.compute_fingerprint()

    def compute_max_agents(self, size: int | None) -> int:
        """Return `size`, or else the number of agents if every row were held out."""
        agents_per_row = 1 if self.table.weights is None else AGENTS_PER_WEIGHTED_ROW
        return size or agents_per_row * len(self.table.labels)

    def count_individuals(self, seed: int, split: bool, size: int | None) -> NDArray[np.int64]:
        """Return the number of distinct individuals among each group's agents in replicate 0.

        Other replicates are split in the same proportions.
        """

        def count_in_split() -> NDArray[np.int64]:
            """Count the individuals before any resampling to `size`."""
            rows = self.table
            agents = (
                rows.draw_held_out_mask(RandomStream.SPLIT.create_generator(seed, 0))
                if split
                else slice(None)
            )
            person_ids = None if rows.person_ids is None else rows.person_ids[agents]
            return count_people(rows.groups[agents], person_ids, len(self.group_names))

        counts = self._count_cache.get_or_compute((seed, split), count_in_split)
        return np.minimum(counts, allocate_counts(size, counts)) if size else counts

    def draw_sample(
        self,
        seed: int,
        replicate: int,
        split: bool,
        bootstrap: bool,
        rotate: bool,
        source: ScorerSource,
    ) -> Sample:
        """Draw the qualifications of `replicate`, and with `split` its training rows and agents.

        With `bootstrap`, all replicates share one split and resample each side of it. With
        `rotate`, each block of `ROTATION_COUNT` replicates holds out every person equally often.
        """
        table, fitted = self.table, None
        split_rows = partial(self._split_rows, seed, replicate, split, bootstrap, rotate)
        if isinstance(source, Learner | RestoredFit):
            training, _ = split_rows(table)
            fitted = (
                train_scorer(
                    source.estimator, training, source.inputs, directions=source.directions
                )
                if isinstance(source, Learner)
                else source.fitted
            )
            model, logits = self._calibrate_fit(fitted, training)
        elif source:
            model, logits = self._user_model_cache.get_or_compute(
                source, lambda: self._calibrate_scores(source, source.score(table.features))
            )
        else:
            model, logits = self._linear_qualification
        rng = RandomStream.QUALIFICATION.create_generator(seed, replicate)
        labels, qualification = table.labels, draw_qualification(logits, table.labels, rng)
        if table.labelled is not None:
            unconditional = logits + rng.logistic(size=len(labels))
            qualification = np.where(table.labelled, qualification, unconditional)
            labels = np.where(table.labelled, labels, unconditional >= 0)
        rows = replace(table, labels=labels, labelled=None, qualification=qualification)
        sample = _TableSample(*split_rows(rows), model, seed, replicate)
        # A linear scorer is fitted again if labels were imputed, as the built-in one is.
        if fitted and (model.scorer is fitted.scorer or table.labelled is None):
            sample.cache.get_or_compute(source, lambda: fitted)
        return sample

    def _split_rows(
        self, seed: int, replicate: int, split: bool, bootstrap: bool, rotate: bool, rows: Table
    ) -> tuple[Table, Table]:
        """Return the training rows and the agents among `rows`, which correspond to `table`."""
        training = agents = rows
        if split:
            position = replicate % ROTATION_COUNT if rotate else 0
            rng = RandomStream.SPLIT.create_generator(
                seed, 0 if bootstrap else replicate - position
            )
            held_out = self.table.draw_held_out_mask(
                rng, round(position * HELD_OUT_FRACTION % 1, 9)
            )
            training, agents = rows.select_rows(~held_out), rows.select_rows(held_out)
        agents.check_groups("be agents")
        training.check_groups("train on")
        if bootstrap:
            rng = RandomStream.BOOTSTRAP.create_generator(seed, replicate)
            agents = _resample_individuals(agents, rng)
            training = _resample_individuals(training, rng) if split else agents
        return training, agents

    @cached_property
    def _linear_qualification(self) -> tuple[QualificationModel, Floats]:
        """`true_scorer` as `w*`, and each row's log-odds under it."""
        return QualificationModel(self.true_scorer), self.true_scorer.score(self.table.features)

    def _calibrate_fit(
        self, fitted: FittedScorer, training: Table
    ) -> tuple[QualificationModel, Floats]:
        """Return `w*` and each row's log-odds, for a scorer that was `fitted` to `training`."""
        if isinstance(fitted.scorer, LinearScorer):
            return self._linear_qualification
        features = self.table.features
        scores = fitted.scorer.score(features)
        if fitted.out_of_fold_scores is not None:
            scores[features.index.get_indexer(training.features.index)] = fitted.out_of_fold_scores
        return self._calibrate_scores(fitted.scorer, scores)

    def _calibrate_scores(
        self, scorer: Scorer, scores: Floats
    ) -> tuple[QualificationModel, Floats]:
        """Regress the labels on `scores` and the group. Return `w*` and each row's log-odds."""
        inputs = self.table.features[list(self.group_columns)].assign(**{SCORE_INPUT: scores})
        rows = replace(self.table, features=inputs).drop_unlabelled()
        regression = fit_scorer(rows.features, rows.labels, rows.weights)
        weights = dict(regression.weights)
        slope = weights.pop(SCORE_INPUT)
        model = QualificationModel(scorer, slope, replace(regression, weights=weights))
        return model, regression.score(inputs)


def draw_qualification(logits: Floats, labels: Bools, rng: np.random.Generator) -> Floats:
    """Return `logits` plus logistic noise, conditional on the sign of the sum matching `labels`."""
    sign = np.where(labels, 1.0, -1.0)
    uniforms = rng.random(len(labels)).clip(1e-16)
    return sign * (np.logaddexp(0, sign * logits + np.log1p(-uniforms)) - np.log(uniforms))


def compute_covariance(rows: Table, features: list[str], robust: bool = True) -> Floats:
    """Return the weighted covariance matrix of `features`, with medians for missing values.

    With `robust`, the columns are winsorised first.
    """
    values, weights = rows.features[features], rows.weights
    imputed = values.fillna(values.median()).fillna(0.0).to_numpy("f8")
    imputed = winsorise_columns(imputed) if robust else imputed
    shares = np.full(len(imputed), 1 / len(imputed)) if weights is None else weights / weights.sum()
    centred = imputed - np.einsum("i,ij->j", shares, imputed)
    return np.einsum("ij,ik->jk", centred * shares[:, None], centred)


def winsorise_columns(values: Floats) -> Floats:
    """Clip each column to the range of its middle 98%, extended by half that range at each end."""
    tail_count = min(-(-len(values) // 100), (len(values) - 1) // 10)
    low, high = np.sort(values, axis=0)[[tail_count, -1 - tail_count]]
    # Do not clip a column whose middle is constant, such as a rare indicator.
    margin = np.where(high > low, (high - low) / 2, np.inf)
    return values.clip(low - margin, high + margin)


def _resample_individuals(rows: Table, rng: np.random.Generator) -> Table:
    """Return a bootstrap sample of individuals, stratified by group.

    An individual keeps all its rows, and gets a new ID each time that it is drawn.
    """
    unit_ids, unit_groups = (
        (np.arange(len(rows.groups)), rows.groups)
        if rows.person_ids is None
        else factorise_people(rows.groups, rows.person_ids)
    )
    sampled_units = np.concatenate(
        [rng.choice(members, len(members)) for members in split_rows_by_group(unit_groups)]
    )
    if rows.person_ids is None:
        return rows.select_rows(sampled_units)
    person_ids, row_indices = sparse.csr_array(
        (np.ones(len(unit_ids), bool), (unit_ids, np.arange(len(unit_ids))))
    )[sampled_units].nonzero()
    return replace(rows.select_rows(row_indices), person_ids=person_ids)


def draw_copy_counts(rows: Table, size: int | None, rng: np.random.Generator) -> NDArray[np.int64]:
    """Return how many agents each row becomes, for a total of `size` if that is set.

    A weighted row gets its proportional count to within one. Unweighted rows are resampled within
    their groups if `size` is set.
    """
    row_count = len(rows.labels)
    copies = np.ones(row_count, np.int64)
    if rows.weights is not None:
        order = np.lexsort((rng.random(row_count), rows.groups))
        copies[order] = allocate_counts(
            size or AGENTS_PER_WEIGHTED_ROW * row_count, rows.weights[order]
        )
    elif size:
        for members, group_size in zip(
            split_rows_by_group(rows.groups),
            allocate_counts(size, np.bincount(rows.groups)),
            strict=True,
        ):
            copies[members] = rng.multinomial(group_size, np.full(len(members), 1 / len(members)))
    return copies


class _TableSample(Sample):
    """One replicate's split of a table into `training` rows and `agents`."""

    def __init__(
        self, training: Table, agents: Table, model: QualificationModel, seed: int, replicate: int
    ) -> None:
        super().__init__(training, partial(compute_covariance, training), model)
        self._agents, self._seed_key = agents, (seed, replicate)

    def _build_cohort(self, scorer: Scorer, size: int | None) -> Cohort:
        """Build a cohort from copies of the agents' rows."""
        copies = draw_copy_counts(
            self._agents, size, RandomStream.RESAMPLE.create_generator(*self._seed_key)
        )
        return TableCohort(self._agents, scorer, copies)


class TableCohort:
    """A cohort of table rows, sorted by group and score, each repeated `copies` times.

    `order` gives the index in the original `rows` of each row of `table`.
    """

    def __init__(self, rows: Table, scorer: Scorer, copies: NDArray[np.int64] | None) -> None:
        scores = scorer.score(rows.features)
        self.order = order = np.lexsort((scores, rows.groups))
        self.table = rows = rows.select_rows(order)
        copies = np.ones(len(order), np.int64) if copies is None else copies[order]
        self.copies, self._ends = copies, np.cumsum(copies)
        bounds = rows.groups.searchsorted(np.arange(len(rows.group_names) + 1))
        self.group_sizes = np.add.reduceat(copies, bounds[:-1])
        self.distinct_sizes = np.add.reduceat(np.minimum(copies, 1), bounds[:-1])
        assert rows.qualification is not None
        self._batches = [
            Batch(
                group,
                rows.features.iloc[group_rows],
                rows.qualification[group_rows],
                None if (copies[group_rows] == 1).all() else copies[group_rows],
                None if rows.traits is None else rows.traits.iloc[group_rows],
            )
            for group, group_rows in enumerate(map(slice, bounds[:-1], bounds[1:], strict=True))
        ]
        self._scores = scores[order]
        for batch, group_scores in zip(
            self._batches, np.split(self._scores, bounds[1:-1]), strict=True
        ):
            batch.score_cache.get_or_compute(scorer, group_scores.copy)

    @cached_property
    def effective_sizes(self) -> NDArray[np.number]:
        """Kish's effective sample sizes, with a design effect for repeated rows of an individual.

        That uses the intraclass correlation of scoring above the median.
        """
        rows, copies = self.table, self.copies.astype("f8")
        if rows.person_ids is None and rows.weights is None:
            return self.distinct_sizes
        variance = np.bincount(rows.groups, copies**2)
        if rows.person_ids is not None:
            is_above_median = self._scores > np.median(self._scores)
            residuals = (
                is_above_median
                - (np.bincount(rows.groups, copies * is_above_median) / self.group_sizes)[
                    rows.groups
                ]
            )
            unit_ids, unit_groups = factorise_people(rows.groups, rows.person_ids)
            pair_weights, pair_products = (
                np.bincount(unit_ids, values) ** 2 - np.bincount(unit_ids, values**2)
                for values in (copies, copies * residuals)
            )
            correlation = safe_divide(
                pair_products.sum(), pair_weights.sum() * np.average(residuals**2, weights=copies)
            )
            variance += np.nan_to_num(correlation, nan=1).clip(0, 1) * np.bincount(
                unit_groups, pair_weights
            )
        return self.group_sizes.astype("f8") ** 2 / variance

    def iter_batches(self) -> Iterator[Batch]:
        """Yield one batch per group."""
        return iter(self._batches)

    def get_features(self, indices: Indexes) -> pd.DataFrame:
        """Return the initial features of the agents at `indices`, indexed by 1-based data row."""
        return self.table.features.iloc[self.find_rows(indices)]

    def find_rows(self, indices: Indexes) -> Indexes:
        """Return the position in `table` of the row of each agent at `indices`."""
        return self._ends.searchsorted(indices, "right")
