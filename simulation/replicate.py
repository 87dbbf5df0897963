"""One replicate of a run: a split of the population, and the rules that are trained on it."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from fairveil.mechanisms.decision_policy import DecisionPolicy
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.scorers.base import (
    FittedScorer,
    Scorer,
    deserialize_scorer,
    serialize_scorer,
)
from fairveil.mechanisms.scorers.black_box import BlackBoxScorer
from fairveil.mechanisms.scorers.linear import make_column_scorer
from fairveil.mechanisms.thresholds.constraints import NONE, Constraint
from fairveil.mechanisms.thresholds.optimizer import ThresholdSolution
from fairveil.mechanisms.thresholds.selection_rate import is_degenerate
from fairveil.mechanisms.training.blinding import Blinding, ProxyCutoffs
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.models.fitting import choose_learner
from fairveil.scenarios.schema.decision_maker import SCORER_KEY
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.populations.base import Sample
from fairveil.simulation.training.inprocessing import InProcessingTrainer
from fairveil.simulation.training.postprocessing import ThresholdFitter, ThresholdTrainer
from fairveil.simulation.training.rule_set import Fitter, RuleSet, Trainer
from fairveil.simulation.training.score_model import ScoreModel, get_training_scores
from fairveil.simulation.training.strategic import train_strategic_rules

PROBE_ROW_COUNT = 50  # the training rows whose scores identify a scorer that cannot be stored


class Replicate:
    """The sample with index `number`, and the rule sets that all its regimes share.

    With `state`, which comes from a saved model, the rules are restored instead of trained. With
    `is_resample`, the sample is a bootstrap resample.
    """

    def __init__(
        self,
        context: ScenarioContext,
        number: int,
        state: dict[str, Any] | None = None,
        is_resample: bool = False,
    ) -> None:
        self.context, self.number = context, number
        if state:
            context.stored_directions = state.get("directions", {})
        self.sample = context.get_sample(number, is_resample)
        self._full = self._restore_full_scorer(state) if state else self._fit_full_scorer()
        self._rule_sets: dict[bool, RuleSet] = {}  # by whether the scorer is blinded
        for entry in state["rulebooks"] if state else ():
            is_blind = entry["proxies"] is not None
            trainer = self.build_trainer(partial(self._fit_after_loading, is_blind), self.sample)
            self._rule_sets[is_blind] = RuleSet.from_state(
                entry, context, self.sample, trainer, self._full.scorer
            )
        self.cohort = self.sample.get_cohort(self._full.scorer, context.scenario.population.size)
        if not self.cohort.group_sizes.all():
            empty_group = context.groups[self.cohort.group_sizes.argmin()]
            raise InputError(
                f"group {empty_group!r} gets no agents.", key="population.size", hint="Raise it."
            )

    @property
    def size(self) -> int:
        """The number of agents."""
        return int(self.cohort.group_sizes.sum())

    @cached_property
    def acceptance(self) -> float | None:
        """The share of the training rows that every fitted rule accepts; None if that is free."""
        context, rows = self.context, self.sample.training
        scenario, settings = context.scenario, context.scenario.decision_maker
        if requested := settings.selection_rate:
            return None if isinstance(requested, str) else requested
        if (thresholds := context.user_thresholds.get(NONE)) is not None:
            policy = DecisionPolicy(self._full.scorer, thresholds)
            is_passing = policy.decide(get_training_scores(self.sample, self._full), rows.groups)
            return rows.compute_share(is_passing & ~rows.declined)
        if settings.has_error_costs or scenario.population.dataset:
            return None
        key = (
            context.population, scenario.seed, context.is_split, scenario.population.bootstrap,
            settings.uses_sensitive_features, *context.roles.sensitive, settings.scorer_key,
            *settings.monotone.items(),
            settings.has_mechanism_scorers and (
                settings.mechanism, settings.true_mechanism.requested_tolerance,
                *settings.scorers, *settings.thresholds,
            ),
        )  # fmt: skip
        # The first replicate decides for all of them.
        is_degenerate = context.cache.degenerate_rates.get_or_compute(
            key, lambda: (Replicate(context, 0) if self.number else self)._is_free_rate_degenerate()
        )
        return rows.compute_share(rows.labels & ~rows.declined) if is_degenerate else None

    @property
    def learner(self) -> Any:
        """The learner to fit when blinding or retraining needs a new scorer."""
        return choose_learner(self.context.scenario.decision_maker, self._full.scorer)

    def build_trainer(self, fitter: Fitter, sample: Sample) -> Trainer:
        """Return the trainer that `decision_maker.enforce` selects, for the rows of `sample`."""
        if self.context.scenario.decision_maker.has_mechanism_scorers:
            return InProcessingTrainer(fitter, sample, self.sample)
        return ThresholdTrainer(fitter)

    def is_full_scorer(self, scorer: Scorer) -> bool:
        """Return whether `scorer` is the unblinded scorer, or a restored copy of it."""
        full = self._full.scorer
        return scorer is full or np.array_equal(
            self._score_probe_rows(scorer), self._score_probe_rows(full)
        )

    def get_rule_set(self, blind: bool) -> RuleSet:
        """Return the rules on the full scorer, or with `blind` on the blinded one."""
        if blind not in self._rule_sets:
            self._rule_sets[blind] = self._train_rule_set(blind)
        return self._rule_sets[blind]

    def get_state(self) -> dict[str, Any]:
        """Return the replicate's entry in a saved model."""
        full, rule_sets = self._full, self._rule_sets.values()
        scorers = [full.scorer, *(rule_set.score_model.scorer for rule_set in rule_sets)]
        if not self.context.user_model and any(
            isinstance(scorer, BlackBoxScorer) for scorer in scorers
        ):
            raise InputError(
                "a scorer that was fitted here can be stored only if it is linear or trees.",
                key="save",
                hint="Fit your estimator first, and give it again when you load.",
            )
        return {
            "scorer": serialize_scorer(full.scorer),
            "directions": dict(self.context.directions),
            "unseen": full.out_of_fold_scores,
            "rulebooks": [rule_set.get_state() for rule_set in rule_sets],
            "sample_scores": self._score_probe_rows(full.scorer),
        }

    def _score_probe_rows(self, scorer: Scorer) -> Floats:
        """Return the scores of the first `PROBE_ROW_COUNT` training rows."""
        return scorer.score(self.sample.training.features.head(PROBE_ROW_COUNT))

    def _restore_full_scorer(self, state: dict[str, Any]) -> FittedScorer:
        """Return the stored scorer, or else the user's after checking that it is the same one."""
        if state["scorer"]:
            return FittedScorer(deserialize_scorer(state["scorer"]), state.get("unseen"))
        fitted = self._fit_full_scorer()
        if not np.allclose(self._score_probe_rows(fitted.scorer), state["sample_scores"], 0, 1e-3):
            raise InputError("the model was saved with another scorer than this.", key=SCORER_KEY)
        return fitted

    def _is_free_rate_degenerate(self) -> bool:
        """Return whether rules without a fixed selection rate accept nearly all or nearly none."""
        context, rows = self.context, self.sample.training
        settings = context.scenario.decision_maker
        fitter = ThresholdFitter.from_sample(context, self.sample, self._full, None)
        if fitter.optimizer.default_acceptance is not None:
            return True
        if (
            not settings.has_mechanism_scorers
            or settings.mechanism in settings.thresholds | settings.scorers
        ):
            return False
        # The easiest way for a scorer to meet a constraint is to accept nearly everyone.
        rule_set = replace(self._build_naive_rule_set(self._full, None, None), is_strict=False)
        solution = rule_set.get_rule(settings.mechanism).solution
        if not (solution and (eligible_share := fitter.optimizer.eligible_share)):
            return False
        favourable_share = rows.compute_share(rows.labels & ~rows.declined)
        return is_degenerate(
            solution.acceptance / eligible_share, favourable_share / eligible_share
        )

    def _build_naive_rule_set(
        self, fitted: FittedScorer, acceptance: float | None, proxies: dict[str, float] | None
    ) -> RuleSet:
        """Return the rule set on `fitted` that does not anticipate any response."""
        is_blind = proxies is not None
        model = ScoreModel.from_sample(self.context, self.sample, fitted, is_blind)
        fitter = ThresholdFitter.from_sample(self.context, self.sample, fitted, acceptance)
        was_blind = is_blind and fitted.scorer is self._full.scorer
        trainer = self.build_trainer(fitter, self.sample)
        return RuleSet(model, trainer, acceptance, proxies, was_blind)

    def _train_rule_set(self, blind: bool) -> RuleSet:
        """Return a new rule set, trained as `decision_maker.training` says."""
        fitted, proxies = self._fit_blinded_scorer() if blind else (self._full, None)
        rule_set = self._build_naive_rule_set(fitted, self.acceptance, proxies)
        if self.context.scenario.decision_maker.training == "strategic":
            return train_strategic_rules(rule_set, self.sample, self.number)
        return rule_set

    def _fit_after_loading(
        self, blind: bool, constraint: Constraint, tolerance: float
    ) -> ThresholdSolution:
        """Fit thresholds for a mechanism that a saved model had not used yet."""
        return self._train_rule_set(blind).trainer.fitter(constraint, tolerance)

    def _fit_blinded_scorer(self) -> tuple[FittedScorer, dict[str, float]]:
        """Return a scorer without sensitive features or proxies, and each proxy's strength."""
        context, rows, features = (
            self.context,
            self.sample.training,
            self.context.roles.non_sensitive,
        )
        if not features:
            raise InputError(
                "'rawlsian' refits the scorer on blinded features, and there are none.",
                key="regimes",
                hint="Add feature columns, or leave it out.",
            )
        cutoffs = ProxyCutoffs(context.scenario.decision_maker.proxy_cut, None, None)
        blinding = self.sample.cache.get_or_compute(
            (cutoffs, *features),
            lambda: Blinding(rows.features[features], rows.labels, rows.groups, cutoffs),
        )
        strengths = blinding.ranking["strength"].to_dict()
        if not (retained := blinding.retained_features):
            min_strength = min(strengths[name] for name in features)
            raise InputError(
                "every feature is a proxy for the group, so 'rawlsian' has nothing to score by.",
                key="decision_maker.proxy_cut",
                hint=f"Raise it above {min_strength:.2f}, or leave 'rawlsian' out of the regimes.",
            )
        proxies = {name: strengths[name] for name in features if name not in retained}
        user_model = context.user_model
        if user_model and not user_model.is_placeholder and (extracted := context.extracted_scorer):
            if set(extracted.used_columns) <= set(retained):  # the user's model is already blind
                return self._full, proxies
            retained = [name for name in retained if name in extracted.used_columns] or retained
        return self.sample.get_fitted_scorer(self.learner, retained, context.directions), proxies

    def _fit_full_scorer(self) -> FittedScorer:
        """Return the user's score column or model as a scorer, or else fit one."""
        context, settings = self.context, self.context.scenario.decision_maker
        if column := context.score_column:
            return FittedScorer(
                self.sample.cache.get_or_compute("score column", lambda: make_column_scorer(column))
            )
        if extracted := context.extracted_scorer:
            fitted = FittedScorer(extracted.scorer)
        elif inputs := context.roles.get_inputs(settings.uses_sensitive_features):
            fitted = self.sample.get_fitted_scorer(settings.learner, inputs, context.directions)
        else:
            raise InputError(
                "no feature is left to score by.",
                key="population",
                hint="Add some, or name a score.",
            )
        context.check_threshold_units(NONE, fitted.scorer)
        return fitted
