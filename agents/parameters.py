"""The parameters of one round."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from fairveil.agents.actions.cost_coefficients import CostCoefficients
from fairveil.agents.actions.unconstrained.splines import MAX_ABS_SCORE
from fairveil.agents.engine.odds import MAX_LOG_ODDS
from fairveil.mechanisms.typing import Bools, Floats

Likelihood = Literal["feedback", "gaussian"]


@dataclass(frozen=True)
class RoundParameters:
    """A round's thresholds, costs and rates. Scores are in `sd` about the training mean.

    A stage's `Parameter` argument receives the field or property of the same name, for its group.
    """

    believed: Floats  # thresholds, candidate × group
    true: Floats  # thresholds, by group
    cost_coefficients: CostCoefficients
    noise: float
    improvement: float = 0.0  # qualification gained per sd of an unconstrained move
    carryover: float = 0.0
    learning_rate: float = 0.0
    shared: bool = False  # whether each group pools its evidence
    likelihood: Likelihood = "feedback"
    forgetting: float = 0.0
    policy: Callable[..., Any] | None = None  # the user's function
    update: Callable[..., Any] | None = None  # the user's function
    has_fixed_beliefs: bool = False
    expected_counts: bool = False  # count acceptance probabilities instead of decisions
    trust: float = 0.0  # the weight of neighbours' evidence
    random_acceptance: float = 0.0  # the share of rejections that are overturned
    capacity: float | None = None
    capacity_shift: float = 0.0  # added to all thresholds after this round's responses
    tie_probability: float = 1.0  # of acceptance exactly on a threshold, without noise
    outcomes: tuple[float, float] | None = None  # score changes after success and after failure
    qualification_slope: float = 0.0  # qualification gained per sd of those changes
    turnover: tuple[float, float] = (0.0, 0.0)  # exit rates of the accepted and the rejected
    splines: NDArray[np.float32] | None = None  # of `believed`, if the caller already has them
    # Returns the thresholds of the other regimes too, so that all share one search for actions.
    list_all_thresholds: Callable[[], list[Floats]] = list

    def shift_thresholds(self, shift: float) -> Self:
        """Return these parameters with `shift` added to every threshold."""
        if not shift:
            return self
        return replace(self, believed=self.believed + shift, true=self.true + shift)

    @cached_property
    def final_thresholds(self) -> Floats:
        """The true thresholds after the capacity's shift, by group."""
        return self.true + self.capacity_shift

    @cached_property
    def is_reachable(self) -> Bools:
        """For each group, whether a move of finite cost can reach the true threshold."""
        return self.cost_coefficients.can_act & (self.true < np.inf)

    @property
    def updates_beliefs(self) -> bool:
        """Whether a round can change any belief."""
        has_update = bool(self.learning_rate or self.forgetting or self.update)
        return has_update and len(self.believed) > 1 and not self.has_fixed_beliefs

    @cached_property
    def candidate_thresholds(self) -> NDArray[np.float32]:
        """`believed` as the kernel reads it: finite, and group × candidate."""
        return np.ascontiguousarray(_cast_thresholds(self.believed).T)

    @property
    def true_threshold(self) -> NDArray[np.float32]:
        return _cast_thresholds(self.true)

    @property
    def quadratic_cost(self) -> Floats:
        return self.cost_coefficients.quadratic

    @property
    def linear_cost(self) -> Floats:
        return self.cost_coefficients.linear

    @property
    def max_gain(self) -> Floats:
        """The gain that costs 1, which is the value of acceptance."""
        return np.minimum(self.cost_coefficients.max_gain, MAX_ABS_SCORE)

    @property
    def inverse_noise(self) -> float:
        """1 / `noise`, or 0 for a hard threshold."""
        return 1 / self.noise if self.noise else 0

    @property
    def max_newton_step(self) -> float:
        return 0.05 * self.noise * self.cost_coefficients.can_act

    @property
    def tie_log_odds(self) -> Any:
        return min(max(logit(self.tie_probability), -MAX_LOG_ODDS), MAX_LOG_ODDS)

    @property
    def is_gaussian_likelihood(self) -> bool:
        return self.likelihood == "gaussian"

    @property
    def success_change(self) -> float:
        return self.outcomes[0] if self.outcomes else 0

    @property
    def failure_change(self) -> float:
        return self.outcomes[1] if self.outcomes else 0

    @property
    def accepted_exit_rate(self) -> float:
        return self.turnover[0]

    @property
    def rejected_exit_rate(self) -> float:
        return self.turnover[1]


def _cast_thresholds(thresholds: Floats) -> NDArray[np.float32]:
    """Return finite float32 thresholds, so that splines and decisions use the same numbers."""
    return np.minimum(np.maximum(thresholds, -8 * MAX_ABS_SCORE), 8 * MAX_ABS_SCORE).astype("f4")
