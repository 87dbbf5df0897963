"""Sampling schemes of replicates, which determine how a run's intervals are computed."""

from enum import StrEnum
from typing import Any

import numpy as np

from fairveil.mechanisms.training.split import HELD_OUT_FRACTION
from fairveil.scenarios.schema.decision_maker import LEARNERS, UNFITTED_PREFIX
from fairveil.simulation.results.record import BaseRecord


class Sampling(StrEnum):
    """The relation between the samples of individuals in different replicates."""

    FRESH = "fresh"  # independent draws from Gaussian groups
    RANDOM_SPLITS = "random splits"  # independent train/held-out splits of one table
    ROTATED_SPLITS = "rotated splits"  # splits that hold out each person equally often
    BOOTSTRAP = "bootstrap"
    FIXED = "fixed"  # one sample, so intervals need separate bootstrap resamples

    @classmethod
    def from_record(cls, record: BaseRecord) -> Sampling:
        """Return the scheme in `record`. For format 2 and earlier, infer it from the scenario."""
        if "sampling" in record:
            return cls(record["sampling"])
        population = record["scenario"]["population"]
        decision_maker = record["scenario"]["decision_maker"]
        if population.get("gaussian") or population.get("bootstrap"):
            return cls.FRESH if population.get("gaussian") else cls.BOOTSTRAP
        scorer = decision_maker.get("scorer") or LEARNERS[0]
        has_score_column = population.get("score") and (
            scorer in LEARNERS or scorer.startswith(UNFITTED_PREFIX)
        )
        is_fixed = population.get("held_out") or (has_score_column and decision_maker["thresholds"])
        return cls.FIXED if is_fixed else cls.RANDOM_SPLITS

    @property
    def is_resplit(self) -> bool:
        """Whether each replicate is a new split of the same table."""
        return self in (Sampling.RANDOM_SPLITS, Sampling.ROTATED_SPLITS)

    def get_variance_factor(self, replicate_count: int, is_gap: Any = False) -> Any:
        """Return the variance of a run's estimate, as a multiple of that between its samples.

        For repeated splits, Nadeau and Bengio (2003) add the ratio of held-out to training rows.
        That suits a gap (`is_gap`), which varies mostly with the held-out rows. An effect that
        varies with the training rows needs up to the inverse ratio, so other measures get the
        geometric mean of the two ratios, which is 1.
        """
        if self.is_resplit:
            return 1 / replicate_count + np.where(
                is_gap, HELD_OUT_FRACTION / (1 - HELD_OUT_FRACTION), 1
            )
        return 1 / replicate_count if self is Sampling.FRESH else 1

    def scale_sample_size(self, sample_size: Any, replicate_count: int) -> Any:
        """Return the distinct individuals over all replicates, given `sample_size` in each one."""
        if self is Sampling.ROTATED_SPLITS:
            return sample_size * min(replicate_count, 1 / HELD_OUT_FRACTION)
        if self is Sampling.RANDOM_SPLITS:
            return (
                sample_size * (1 - (1 - HELD_OUT_FRACTION) ** replicate_count) / HELD_OUT_FRACTION
            )
        return sample_size * (replicate_count if self is Sampling.FRESH else 1)
