"""Decision policies: a scorer together with its thresholds and decline rules."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fairveil.mechanisms.formulas.decline_rules import NO_RULES, DeclineRules
from fairveil.mechanisms.thresholds.randomised import RandomisedThresholds
from fairveil.mechanisms.typing import Floats


class SupportsScore(Protocol):
    """The interface that a policy requires of its scorer."""

    def score(self, features: pd.DataFrame, groups: NDArray[np.intp] | None = None) -> Floats:
        """Return the score of each row of `features`. Most scorers ignore `groups`."""


@dataclass(frozen=True)
class DecisionPolicy:
    """A scorer, each group's threshold or randomised thresholds, and any decline rules."""

    scorer: SupportsScore
    thresholds: Floats | RandomisedThresholds
    decline_rules: DeclineRules = NO_RULES

    def score_rows(self, features: pd.DataFrame, groups: NDArray[np.intp] | None = None) -> Floats:
        """Return the scores that `decide` takes, which are -inf where a rule declines the row."""
        return self.decline_rules.override_scores(features, self.scorer.score(features, groups))

    def decide(
        self, scores: Floats, groups: NDArray[np.intp], rng: np.random.Generator | None = None
    ) -> NDArray[np.bool_]:
        """Return whether each of `scores` is accepted under its group's thresholds.

        A score on a threshold is accepted, unless it is -inf. `rng` is used only for randomised
        thresholds.
        """
        if isinstance(self.thresholds, RandomisedThresholds):
            probabilities = self.thresholds.compute_probabilities(scores, groups)
            is_passing = np.random.default_rng(rng).random(len(scores)) < probabilities
        else:
            is_passing = scores >= self.thresholds[groups]
        return is_passing & (scores > -np.inf)

    def shift_thresholds(self, offset: float) -> DecisionPolicy:
        """Return the policy with `offset` added to every threshold."""
        if not isinstance(thresholds := self.thresholds, RandomisedThresholds):
            return replace(self, thresholds=thresholds + offset)
        steps = [
            [(start + offset, probability) for start, probability in group]
            for group in thresholds.steps
        ]
        return replace(self, thresholds=replace(thresholds, steps=steps))

    def match_selection_rate(
        self, scores: Floats, groups: NDArray[np.intp], weights: Floats | None, rate: float
    ) -> DecisionPolicy:
        """Shift all thresholds equally, so that the selection rate is closest to `rate`.

        The rate is weighted by `weights`, and is an expectation for randomised thresholds. The
        smallest such shift is used, which may be 0.
        """
        is_eligible = scores > -np.inf
        margins, masses = self._compute_margins(np.where(is_eligible, scores, 0), groups)
        margins[:, ~is_eligible] = -np.inf
        masses = masses * (1 if weights is None else weights)
        masses /= len(scores) if weights is None else weights.sum()
        is_finite = np.isfinite(margins)
        if not is_finite.any():
            return self
        # Margins that differ only by rounding cannot be separated by any shift.
        levels, inverse = np.unique(margins[is_finite].round(9), return_inverse=True)
        # The rate at each cut, from accepting all of `levels` to accepting none.
        rates = np.append(np.bincount(inverse, masses[is_finite])[::-1].cumsum()[::-1], 0)
        errors = np.abs(rates + masses[margins == np.inf].sum() - rate)
        if errors[levels.searchsorted(0)] <= errors.min() + 1e-12:
            return self
        edges = np.concatenate([levels[:1] - 1, levels, levels[-1:] + 1])
        return self.shift_thresholds(float(edges[(cut := errors.argmin()) : cut + 2].mean()))

    def _compute_margins(self, scores: Floats, groups: NDArray[np.intp]) -> tuple[Floats, Floats]:
        """Return each score minus each step's threshold, and the probability that the step adds.

        Both have shape (steps, rows). A deterministic threshold is one step of probability 1.
        """
        if not isinstance(self.thresholds, RandomisedThresholds):
            return (scores - self.thresholds[groups])[None], np.ones((1, len(scores)))
        steps = self.thresholds.steps
        step_count = max(map(len, steps))
        padded = np.array([group + group[-1:] * (step_count - len(group)) for group in steps])
        starts, probabilities = padded[groups].T
        return scores - starts, np.diff(probabilities, axis=0, prepend=0)
