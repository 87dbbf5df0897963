"""Conversion of scores and beliefs to the kernel's precision."""

import numpy as np
from numpy.typing import NDArray

from fairveil.agents.actions.unconstrained.splines import MAX_ABS_SCORE
from fairveil.agents.stages.belief_update import MIN_BELIEF
from fairveil.mechanisms.typing import Floats


def cast_scores(scores: Floats, thresholds: float | Floats) -> NDArray[np.float32]:
    """Return `scores` in float32, with none rounded up onto its threshold from below."""
    rounded = np.clip(scores, -MAX_ABS_SCORE, MAX_ABS_SCORE).astype("f4")
    limit = np.clip(thresholds, -2 * MAX_ABS_SCORE, 2 * MAX_ABS_SCORE).astype("f4")
    # The first float below zero is denormal, which a GPU reads as zero.
    just_below = np.minimum(np.nextafter(limit, np.float32(-np.inf)), limit - np.float32(1e-30))
    return np.where(scores < thresholds, np.minimum(rounded, just_below), rounded)


def cast_beliefs(beliefs: Floats) -> NDArray[np.float32]:
    """Return `beliefs` in float32, with no positive one below `MIN_BELIEF`."""
    return np.where(beliefs > 0, np.maximum(beliefs, MIN_BELIEF), 0).astype("f4")
