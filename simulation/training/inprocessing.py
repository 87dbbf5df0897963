"""In-processing: every mechanism is its own scorer, with one threshold for all groups."""

from dataclasses import dataclass

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.mechanism import Mechanism
from fairveil.mechanisms.runtime.cache import LruCache
from fairveil.mechanisms.scorers.base import FittedScorer
from fairveil.mechanisms.scorers.linear import LinearScorer
from fairveil.mechanisms.thresholds.constraints import CONSTRAINTS, NONE
from fairveil.mechanisms.training.lagrangian import ConstraintSpec
from fairveil.mechanisms.training.monotone import NO_DIRECTIONS
from fairveil.scenarios.models.fitting import fit_fair_scorer
from fairveil.scenarios.models.native_adapter import NativeScorerAdapter
from fairveil.scenarios.schema.decision_maker import BOOSTING, LOGISTIC, qualify_scorer_errors
from fairveil.scenarios.tables.feature_roles import get_source_column
from fairveil.simulation.populations.base import Sample
from fairveil.simulation.training.postprocessing import (
    TOLERANCE_KEY,
    ThresholdFitter,
    ThresholdTrainer,
    is_tolerance_violated,
    name_mechanism_key,
)
from fairveil.simulation.training.rule_set import Fitter, RuleSet, TrainedRule
from fairveil.simulation.training.score_model import ScoreModel


@dataclass(frozen=True)
class InProcessingTrainer:
    """The trainer of `enforce: scorer`, which fits to `sample`.

    A scorer that the user has fitted keeps its `sd` on `initial_sample`, also after a refit.
    """

    fitter: Fitter
    sample: Sample
    initial_sample: Sample

    def train_rule(self, rule_set: RuleSet, mechanism: Mechanism) -> TrainedRule:
        """Return the rule on the user's scorer for `mechanism`, the base scorer, or a new one."""
        if mechanism.name in rule_set.user_scorers:
            with qualify_scorer_errors(mechanism.name):
                return self._build_user_rule(rule_set, mechanism.name)
        if mechanism.constraint_name == NONE or mechanism.name in rule_set.user_thresholds:
            return ThresholdTrainer(self.fitter).train_rule(rule_set, mechanism)
        with name_mechanism_key(rule_set.context, mechanism):
            rule = self._train_constrained_rule(rule_set, mechanism)
        if rule.solution and is_tolerance_violated(rule_set, mechanism, rule.solution):
            raise InputError(
                f"without the group, no scorer was found that meets {mechanism.name!r} within "
                f"{mechanism.tolerance:g}. The least gap is {rule.solution.gap:.4f}.",
                key=TOLERANCE_KEY,
            )
        return rule

    def _train_constrained_rule(self, rule_set: RuleSet, mechanism: Mechanism) -> TrainedRule:
        """Fit a scorer of the base scorer's kind and inputs, under the mechanism's constraint."""
        context, rows, base = rule_set.context, self.sample.training, rule_set.score_model
        base_columns = {get_source_column(name) for name in base.scorer.inputs}
        inputs = [name for name in context.roles.non_sensitive if name in base_columns]
        learner = LOGISTIC if isinstance(base.scorer, LinearScorer) else BOOSTING
        assert mechanism.constraint
        costs = context.scenario.decision_maker.costs
        spec = ConstraintSpec(mechanism.constraint, mechanism.tolerance, rule_set.acceptance, costs)
        compared = rows.find_compared_groups(context.scenario.population)
        directions = context.directions
        fitted, solution = self.sample.cache.get_or_compute(
            "constrained", lambda: LruCache(32)
        ).get_or_compute(
            (learner, spec, compared.tobytes(), *inputs, *directions.items()),
            lambda: fit_fair_scorer(learner, rows, inputs, compared, spec, directions),
        )
        model = ScoreModel.from_sample(context, self.sample, fitted, base.is_blind)
        return TrainedRule.from_solution(model, solution)

    def _build_user_rule(self, rule_set: RuleSet, name: str) -> TrainedRule:
        """Return the rule on the user's entry `name` of `scorers`, fitting it if it is unfitted."""
        context, settings = rule_set.context, rule_set.user_scorers[name]
        if user_model := context.cache.get_user_model(settings):
            fitted = FittedScorer(context.extract_scorer(settings, name).scorer)
        else:
            # The user's own estimator has its own constraints.
            directions = context.directions if isinstance(settings.learner, str) else NO_DIRECTIONS
            fitted = self.sample.get_fitted_scorer(
                settings.learner, context.roles.non_sensitive, directions
            )
        sample = self.initial_sample if user_model else self.sample
        model = ScoreModel.from_sample(context, sample, fitted, is_blind=False)
        if name in rule_set.user_thresholds:
            context.check_threshold_units(name, fitted.scorer)
            return TrainedRule(model, rule_set.user_thresholds[name])
        fitter = ThresholdFitter.from_sample(context, self.sample, fitted, rule_set.acceptance)
        if user_model and isinstance(user_model.model, NativeScorerAdapter):
            # A `.scorer` file meets its constraint only at its own threshold, which is 0.
            return TrainedRule.from_solution(
                model, fitter.optimizer.with_selection_rate(None, 0.0).common_solution
            )
        tolerance = context.scenario.decision_maker.get_mechanism(NONE).tolerance
        return TrainedRule.from_solution(model, fitter(CONSTRAINTS[NONE], tolerance))
