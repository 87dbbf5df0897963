"""Post-processing: every mechanism is a threshold for each group, on one shared scorer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.mechanism import Mechanism
from fairveil.mechanisms.runtime.cache import LruCache
from fairveil.mechanisms.scorers.base import FittedScorer, Scorer
from fairveil.mechanisms.thresholds.constraints import Constraint
from fairveil.mechanisms.thresholds.optimizer import (
    ThresholdOptimizer,
    ThresholdSolution,
    build_tolerance_error,
)
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.tables.table import Table
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.populations.base import Sample
from fairveil.simulation.training.rule_set import Fitter, RuleSet, TrainedRule
from fairveil.simulation.training.score_model import get_training_scores

TOLERANCE_KEY = "decision_maker.tolerance"


@dataclass(frozen=True)
class ThresholdTrainer:
    """The trainer of `enforce: thresholds`."""

    fitter: Fitter

    def train_rule(self, rule_set: RuleSet, mechanism: Mechanism) -> TrainedRule:
        """Return the user's thresholds for `mechanism`, or else fitted ones, on the base scorer."""
        if mechanism.name in rule_set.user_thresholds:
            return TrainedRule(rule_set.score_model, rule_set.user_thresholds[mechanism.name])
        solution = self.fit_thresholds(rule_set, mechanism)
        return TrainedRule.from_solution(rule_set.score_model, solution)

    def fit_thresholds(self, rule_set: RuleSet, mechanism: Mechanism) -> ThresholdSolution:
        """Fit thresholds under the constraint of `mechanism`."""
        assert mechanism.constraint
        with name_mechanism_key(rule_set.context, mechanism):
            solution = self.fitter(mechanism.constraint, mechanism.tolerance)
        if is_tolerance_violated(rule_set, mechanism, solution):
            tolerances = mechanism.tolerance, solution.tolerance
            raise build_tolerance_error(
                TOLERANCE_KEY, mechanism.name, *tolerances, rule_set.acceptance
            )
        return solution


@dataclass(frozen=True, eq=False)
class ThresholdFitter:
    """A fitter that takes the `scores` of `rows` as they are, as if nobody would move.

    Scenarios that share `cache` share its solutions.
    """

    context: ScenarioContext
    rows: Table
    scores: Floats
    acceptance: float | None
    cache: LruCache = field(default_factory=lambda: LruCache(4))
    scorer: Scorer | None = None  # distinguishes these scores from others in `cache`

    @classmethod
    def from_sample(
        cls,
        context: ScenarioContext,
        sample: Sample,
        fitted: FittedScorer,
        acceptance: float | None,
    ) -> Self:
        """Return the fitter for the scores of `fitted` on the training rows of `sample`."""
        scores = get_training_scores(sample, fitted)
        return cls(context, sample.training, scores, acceptance, sample.cache, fitted.scorer)

    def __call__(self, constraint: Constraint, tolerance: float) -> ThresholdSolution:
        """Return the most accurate thresholds that meet `constraint`, relaxed if none does."""
        key = *self._cache_key, self.acceptance
        solutions: dict[Any, ThresholdSolution] = self.cache.get_or_compute(
            ("solutions", *key), dict
        )
        if (constraint, tolerance) not in solutions:
            free = self.optimizer
            optimizer = self.cache.get_or_compute(
                ("optimizer", *key), lambda: free.with_selection_rate(self.acceptance)
            )
            solutions[constraint, tolerance] = optimizer.find_nontrivial_optimum(
                constraint, tolerance
            )
        return solutions[constraint, tolerance]

    @property
    def optimizer(self) -> ThresholdOptimizer:
        """The optimizer without a fixed selection rate."""
        scenario = self.context.scenario
        return self.cache.get_or_compute(
            ("optimizer", *self._cache_key),
            lambda: self.rows.build_threshold_optimizer(
                self.scores, scenario.decision_maker.costs, scenario.population
            ),
        )

    @property
    def _cache_key(self) -> tuple[Any, ...]:
        """Everything besides the selection rate that the solutions depend on."""
        scenario = self.context.scenario
        return self.scorer, scenario.decision_maker.costs, scenario.population.comparison_key


@contextmanager
def name_mechanism_key(context: ScenarioContext, mechanism: Mechanism) -> Iterator[None]:
    """Report an error in training `mechanism` under the scenario key that asked for it."""
    try:
        yield
    except InputError as error:
        is_true = mechanism.name in context.scenario.true_mechanisms
        key = "decision_maker.mechanism" if is_true else "agents.belief.candidates"
        raise InputError(str(error), key=key) from None


def is_tolerance_violated(
    rule_set: RuleSet, mechanism: Mechanism, solution: ThresholdSolution
) -> bool:
    """Return whether `solution` relaxes a tolerance that the user set for a true mechanism."""
    return (
        rule_set.is_strict
        and mechanism.name in rule_set.context.scenario.true_mechanisms
        and mechanism.requested_tolerance is not None
        and solution.tolerance > mechanism.tolerance
    )
