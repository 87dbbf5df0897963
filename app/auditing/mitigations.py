"""The audit's methods: the baseline, and each mitigation of its bias."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fairveil.auditing.requirements import ModelRequirements, build_requirements
from fairveil.auditing.settings import AuditSettings
from fairveil.mechanisms.decision_policy import DecisionPolicy, SupportsScore
from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.scorers.base import FittedScorer, Scorer
from fairveil.mechanisms.scorers.linear import LinearScorer, make_column_scorer
from fairveil.mechanisms.thresholds.constraints import CONSTRAINTS
from fairveil.mechanisms.thresholds.optimizer import ThresholdOptimizer, ThresholdSolution
from fairveil.mechanisms.thresholds.randomised import (
    LINEAR_CONSTRAINTS,
    RandomisedThresholds,
    solve_randomised_thresholds,
)
from fairveil.mechanisms.thresholds.selection_rate import FREE
from fairveil.mechanisms.training.blinding import BlindedScorer, Blinding, ProxyCutoffs
from fairveil.mechanisms.training.constrained import ConstrainedFit
from fairveil.mechanisms.training.lagrangian import ConstraintSpec
from fairveil.mechanisms.training.monotone import NO_DIRECTIONS
from fairveil.mechanisms.typing import Bools, Floats
from fairveil.scenarios.models.directions import MONOTONE_KEY
from fairveil.scenarios.models.fitting import fit_fair_scorer, train_scorer
from fairveil.scenarios.schema.decision_maker import BOOSTING, LOGISTIC
from fairveil.scenarios.tables.feature_roles import FeatureRoles
from fairveil.scenarios.tables.score_scale import ScoreScale
from fairveil.scenarios.tables.table import Table

LOGITS = ScoreScale(probability=True, margin=1e-12)


@dataclass(frozen=True)
class MitigationMethod:
    """One method's decision rule. A `rule` of None stands for the table's recorded decisions."""

    rule: DecisionPolicy | None
    scale: ScoreScale
    uses_group: bool


def decide_rows(
    rule: DecisionPolicy,
    rows: Table,
    scores: Floats | None = None,
    rng: np.random.Generator | None = None,
) -> Bools:
    """Return the mask of the `rows` that pass both `rule` and the table's decline rules.

    `scores` replaces the scores of the rule's scorer.
    """
    scores = rule.scorer.score(rows.features, rows.groups) if scores is None else scores
    return rule.decide(scores, rows.groups, rng) & ~rows.declined


def compute_decisions(
    methods: dict[str, MitigationMethod], rows: Table, rng: np.random.Generator
) -> tuple[dict[str, Bools], dict[str, Floats]]:
    """Return each method's decisions on `rows`, and the scores of the methods that have a rule.

    The decisions follow the decline rules, and the scores are those before the rules.
    """
    rules = {name: method.rule for name, method in methods.items() if method.rule}
    by_scorer = {
        scorer: scorer.score(rows.features, rows.groups)
        for scorer in {rule.scorer for rule in rules.values()}
    }
    scores = {name: by_scorer[rule.scorer] for name, rule in rules.items()}
    decisions = {name: decide_rows(rule, rows, scores[name], rng) for name, rule in rules.items()}
    return {name: np.asarray(decisions.get(name, rows.decisions)) for name in methods}, scores


class MitigationFitter:
    """Every method, fitted to the `training` rows with thresholds tuned on the `tuning` rows."""

    def __init__(
        self,
        settings: AuditSettings,
        training: Table,
        tuning: Table,
        scorer: LinearScorer | None = None,
        learner: Any = LOGISTIC,
        requirements: ModelRequirements | None = None,
    ) -> None:
        """Fit the baseline with `learner`, unless a score column or `scorer` supplies it.

        The default `requirements` are those of a baseline that is not the user's fitted model.
        """
        self.settings, self.training, self.tuning = settings, training.drop_unlabelled(), tuning
        self.learner, self._all_training, self._out_of_fold_scores = (
            learner,
            training,
            dict[Any, Floats](),
        )
        roles = get_feature_roles(settings, training)
        self.requirements = requirements or build_requirements(settings, training)
        self.sensitive, self.non_sensitive = roles.sensitive, self.requirements.inputs
        if scorer and self.requirements.directions:
            raise InputError("give it or population.solver, not both.", key=MONOTONE_KEY)
        self.inputs = roles.get_inputs(settings.use_sensitive)
        self.scale = training.scale if training.score else LOGITS
        if not (training.score or settings.has_probabilities):
            self.scale = ScoreScale()
        # The logit at which both errors have the same expected cost: 0 for equal costs.
        self.break_even_logit = float(np.log(np.divide(*settings.costs)))
        baseline_scorer = make_column_scorer(training.score) if training.score else scorer
        self.scorer: Scorer = baseline_scorer or self.fit(training.features[self.inputs])
        # The user's own estimator takes no directions, so it fits only the baseline.
        if self.requirements.directions:
            self.learner = self.builtin_learner
        self._has_baseline_learner = self.learner == learner
        self.constraint = CONSTRAINTS[settings.constraint]
        self.requested_tolerance = self.constraint.resolve_tolerance(settings.tolerance)
        self.tuning_scores = self.get_tuning_scores(self.scorer)
        self._user_threshold = get_user_threshold(settings, tuning)
        self.optimizer, self.selection_rate_source = self._set_selection_rate(
            self._create_optimizer(self.tuning_scores, tuning)
        )

    @property
    def needs_no_fit(self) -> bool:
        """Whether the baseline is independent of the training rows."""
        rows, has_threshold = self.tuning, self.settings.threshold is not None
        is_break_even = self.optimizer.status_quo == self.break_even_logit
        return rows.decisions is not None or (bool(rows.score) and (has_threshold or is_break_even))

    def compute_common_threshold(self, scores: Floats, rows: Table) -> float:
        """Return one threshold for all groups on `scores`, another model's logits for `rows`.

        It meets the fixed selection rate. At a free rate it is the baseline's threshold, or the
        break-even logit if the baseline is a score column.
        """
        if self.optimizer.acceptance is not None:
            return (
                self._create_optimizer(scores, rows)
                .with_selection_rate(self.optimizer.acceptance)
                .common_solution.thresholds[0]
            )
        return self.break_even_logit if rows.score else self.optimizer.common_solution.thresholds[0]

    def create_policy(
        self, scorer: SupportsScore, thresholds: float | Floats | RandomisedThresholds
    ) -> DecisionPolicy:
        """Return the policy with the table's decline rules. One threshold applies to all groups."""
        if not isinstance(thresholds, RandomisedThresholds):
            thresholds = np.full(len(self.tuning.group_names), thresholds)
        return DecisionPolicy(scorer, thresholds, self.tuning.decline_rules)

    def fit(self, features: pd.DataFrame) -> Scorer:
        """Fit `learner` to `features`, which has one row for every training row."""
        rows = replace(self._all_training, features=features)
        scorer, out_of_fold_scores = self.train_scorer(self.learner, rows, list(features))
        if out_of_fold_scores is not None and self.tuning is self._all_training:
            self._out_of_fold_scores[scorer] = out_of_fold_scores
        return scorer

    def train_scorer(self, learner: Any, rows: Table, inputs: list[str]) -> FittedScorer:
        """Fit `learner` to `inputs` of `rows`, in the required directions if it is built in."""
        directions = self.requirements.directions if isinstance(learner, str) else NO_DIRECTIONS
        return train_scorer(learner, rows, inputs, directions=directions)

    @property
    def builtin_learner(self) -> str:
        """The built-in learner closest to `learner`. Only those can be constrained and saved."""
        if isinstance(self.learner, str):
            return self.learner
        is_linear = isinstance(self.scorer, LinearScorer) and not self.training.score
        return LOGISTIC if is_linear else BOOSTING

    def fit_fair_scorer(self, rows: Table, tolerance: float) -> ConstrainedFit:
        """Fit a scorer to the non-sensitive features of `rows`, with its gap within `tolerance`."""
        compared = self.tuning.find_compared_groups(self.settings)
        spec = ConstraintSpec(
            self.constraint, tolerance, self.optimizer.acceptance, self.settings.costs
        )
        return fit_fair_scorer(
            self.builtin_learner,
            rows,
            self.non_sensitive,
            compared,
            spec,
            self.requirements.directions,
        )

    @cached_property
    def fair_fit(self) -> ConstrainedFit | str:
        """The constrained fit without the group, or else the reason why there is none."""
        if not self.non_sensitive:
            return "the table has no features"
        if self.constraint.name not in LINEAR_CONSTRAINTS:
            return f"a scorer can be trained under {format_list(LINEAR_CONSTRAINTS)} only"
        try:
            return self.fit_fair_scorer(self._all_training, self.requested_tolerance)
        except InputError as error:
            return str(error).rstrip(".")

    def create_blind_method(self, rule: DecisionPolicy) -> MitigationMethod:
        """Return `rule` as a method, with its threshold retuned if `tuning` is not `training`."""
        if self.tuning is not self._all_training and self.optimizer.acceptance is not None:
            threshold = self.compute_common_threshold(
                self.get_tuning_scores(rule.scorer), self.tuning
            )
            rule = self.create_policy(rule.scorer, threshold)
        return MitigationMethod(rule, LOGITS, False)

    def get_tuning_scores(self, scorer: SupportsScore) -> Floats:
        """Return `scorer`'s scores for the tuning rows, out of fold if its fit provided those."""
        scores = self._out_of_fold_scores.get(getattr(scorer, "scorer", scorer))
        return scorer.score(self.tuning.features, self.tuning.groups) if scores is None else scores

    @cached_property
    def blinding(self) -> Blinding:
        """The proxy ranking and treatments, fitted to the labelled training rows."""
        settings, rows = self.settings, self.training
        cutoffs = ProxyCutoffs(
            settings.drop_above, settings.residualise_above, settings.coarsen_above
        )
        # A non-linear model can recover the group from residualised or coarsened features.
        if self.learner != LOGISTIC:
            cutoffs = ProxyCutoffs(settings.drop_above, None, None)
        return Blinding(rows.features[self.non_sensitive], rows.labels, rows.groups, cutoffs)

    @cached_property
    def constrained_solution(self) -> ThresholdSolution:
        """The best group thresholds, at the requested tolerance or else a relaxed one."""
        return self.optimizer.find_nontrivial_optimum(self.constraint, self.requested_tolerance)

    @cached_property
    def methods(self) -> dict[str, MitigationMethod]:
        """Every applicable method but ``alternative``, by name, with the baseline first."""

        def create_method(
            thresholds: Floats | RandomisedThresholds | None, uses_group: bool = True
        ) -> MitigationMethod:
            """Return the method that applies `thresholds` to the baseline's scores."""
            rule = None if thresholds is None else self.create_policy(self.scorer, thresholds)
            return MitigationMethod(rule, self.scale, uses_group)

        baseline_uses_group = not self.training.score and self.settings.use_sensitive
        is_recorded, common_thresholds = (
            self.tuning.decisions is not None,
            self.optimizer.common_solution.thresholds,
        )
        baseline_thresholds = (
            common_thresholds
            if self._user_threshold is None
            else np.full(len(common_thresholds), self._user_threshold)
        )
        methods = {
            "baseline": create_method(
                None if is_recorded else baseline_thresholds, baseline_uses_group
            )
        }
        methods |= self._fit_blinded_methods() if self.non_sensitive else {}
        if isinstance(self.fair_fit, ConstrainedFit):
            rule = self.create_policy(
                self.fair_fit.fitted_scorer.scorer, self.fair_fit.solution.thresholds
            )
            methods["fair_scorer"] = self.create_blind_method(rule)
        methods["thresholds"] = create_method(self.constrained_solution.thresholds)
        if self.constraint.name in LINEAR_CONSTRAINTS:
            methods["randomised"] = create_method(
                solve_randomised_thresholds(
                    self.optimizer, self.constraint, self.requested_tolerance
                )
            )
        if not self.constraint.maximin:
            maximin = CONSTRAINTS["maximin_tpr" if "tpr" in self.constraint.rates else "maximin"]
            solution = self.optimizer.find_nontrivial_optimum(maximin, maximin.default_tolerance)
            methods["maximin"] = create_method(solution.thresholds)
        return methods

    def match_selection_rates(self, rows: Table) -> dict[str, MitigationMethod]:
        """Return the methods, with their thresholds shifted to one selection rate on `rows`.

        That is the baseline's rate, unless `acceptance` is set beside the user's own rule. No label
        is used. At a free rate, or if the thresholds were tuned on `rows`, nothing is shifted.
        """
        if self.optimizer.acceptance is None or self.tuning is rows:
            return self.methods
        decisions, scores = compute_decisions(self.methods, rows, np.random.default_rng(0))
        is_user_rule = self._user_threshold is not None or rows.decisions is not None
        rate = rows.compute_share(decisions["baseline"])
        rate = (
            self.optimizer.acceptance
            if is_user_rule and self.selection_rate_source == "asked"
            else rate
        )
        return self.methods | {
            name: replace(
                method,
                rule=method.rule.match_selection_rate(
                    rows.decline_rules.override_scores(rows.features, scores[name]),
                    rows.groups,
                    rows.weights,
                    rate,
                ),
            )
            for name, method in self.methods.items()
            if name != "baseline" and method.rule
        }

    def _fit_blinded_methods(self) -> dict[str, MitigationMethod]:
        """Return ``blind``, and ``blind_proxies`` unless its treatments leave no feature."""

        def create_method(scorer: SupportsScore, uses_group: bool) -> MitigationMethod:
            """Return the method that applies one threshold to `scorer` in all groups."""
            threshold, tuning = self.optimizer.common_solution.thresholds[0], self.tuning
            if scorer is not self.scorer:
                threshold = self.compute_common_threshold(self.get_tuning_scores(scorer), tuning)
            return MitigationMethod(self.create_policy(scorer, threshold), LOGITS, uses_group)

        rows, blinding = self._all_training, self.blinding
        is_blind = (
            self.inputs == self.non_sensitive and not rows.score and self._has_baseline_learner
        )
        methods = {
            "blind": create_method(
                self.scorer if is_blind else self.fit(rows.features[self.non_sensitive]), False
            )
        }
        if (blinding.ranking["treatment"] == "keep").all():
            methods["blind_proxies"] = methods["blind"]
        elif blinding.retained_features:
            blinded_scorer = BlindedScorer(
                blinding, self.fit(blinding.transform(rows.features, rows.groups))
            )
            methods["blind_proxies"] = create_method(blinded_scorer, blinding.uses_group)
        return methods

    def _create_optimizer(self, scores: Floats, rows: Table) -> ThresholdOptimizer:
        """Return the threshold optimizer for `scores` on `rows`, with the audit's error costs."""
        return rows.build_threshold_optimizer(scores, self.settings.costs, self.settings)

    def _set_selection_rate(self, optimizer: ThresholdOptimizer) -> tuple[ThresholdOptimizer, str]:
        """Return `optimizer` with the baseline's threshold and the selection rate of all methods.

        The second value names the source of that rate, for the record's ``volume``.
        """
        settings, rows, requested_rate = self.settings, self.tuning, self.settings.acceptance
        user_threshold = self._user_threshold
        if isinstance(requested_rate, float):
            rows.check_selection_rate(requested_rate, "acceptance")
            return optimizer.with_selection_rate(requested_rate), "asked"
        if rows.decisions is not None and not requested_rate:
            return optimizer.with_selection_rate(rows.compute_share(rows.decisions)), "baseline"
        # If the scores are neither probabilities nor logits, the optimizer selects the threshold.
        is_logit = self.scale.probability or settings.score_kind == "logit"
        optimizer = optimizer.with_selection_rate(
            None, self.break_even_logit if user_threshold is None and is_logit else user_threshold
        )
        if requested_rate:
            return optimizer, FREE
        keeps_baseline_rate = (
            user_threshold is not None or settings.has_error_costs or settings.dataset
        )
        if not keeps_baseline_rate and (favourable_rate := optimizer.default_acceptance):
            return optimizer.with_selection_rate(favourable_rate), "favourable rate"
        return optimizer.with_selection_rate(
            optimizer.common_solution.acceptance, optimizer.common_solution.thresholds[0]
        ), "baseline"


def get_user_threshold(settings: AuditSettings, rows: Table) -> float | None:
    """Return `settings.threshold` on the internal scale of the baseline's scores, if it is set."""
    if (threshold := settings.threshold) is None:
        return None
    if (rows.scale if rows.score else LOGITS).probability and not 0 <= threshold <= 1:
        raise InputError(
            "the scores are probabilities, so give 0 to 1.", key="population.threshold"
        )
    return float(
        rows.convert_thresholds(threshold)
        if rows.score
        else LOGITS.to_internal(np.array(threshold))
    )


def get_feature_roles(settings: AuditSettings, rows: Table) -> FeatureRoles:
    """Return the feature roles of `rows`, which needs a non-sensitive feature or a score."""
    roles = FeatureRoles.from_features(rows.features, rows.group_columns, rows.score, settings)
    if not roles.non_sensitive and not rows.score:
        raise InputError(
            "The table has no features to fit a model on.",
            hint="Add some, or name your model's population.score or population.decision column.",
        )
    return roles
