"""A scenario resolved and validated against its data, before anything is simulated."""

from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np

from fairveil.agents.actions.constrained.frontier import SearchBounds
from fairveil.agents.qualification import QualificationModel
from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.formulas.decline_rules import NO_RULES
from fairveil.mechanisms.scorers.base import Scorer
from fairveil.mechanisms.scorers.linear import LinearScorer
from fairveil.mechanisms.scorers.trees import MIN_PROBABILITY
from fairveil.mechanisms.thresholds.constraints import NONE
from fairveil.mechanisms.training.monotone import NO_DIRECTIONS, Directions
from fairveil.mechanisms.training.split import ROTATION_COUNT
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.groups import create_comparison, find_compared_groups
from fairveil.scenarios.models.directions import resolve_directions
from fairveil.scenarios.models.user_model import ExtractedScorer
from fairveil.scenarios.models.verification import verify_decisions
from fairveil.scenarios.names import resolve_group_values
from fairveil.scenarios.regimes import REGIMES
from fairveil.scenarios.schema.data_source import DataSourceSettings
from fairveil.scenarios.schema.decision_maker import (
    LOGISTIC,
    SCORER_KEY,
    MechanismScorerSettings,
    ScorerSettings,
)
from fairveil.scenarios.schema.scenario import Scenario
from fairveil.scenarios.tables.feature_roles import FeatureRoles
from fairveil.scenarios.tables.quality.relations import (
    UndeclaredRelations,
    find_undeclared_relations,
)
from fairveil.scenarios.tables.score_scale import ScoreScale
from fairveil.simulation.action_builder import ActionSpaceBuilder
from fairveil.simulation.disclosure import Disclosure
from fairveil.simulation.population_cache import PopulationCache
from fairveil.simulation.populations.base import Learner, Sample, ScorerSource
from fairveil.simulation.populations.heterogeneity import AgentParameters
from fairveil.simulation.populations.network_builder import NetworkBuilder
from fairveil.simulation.populations.tabular import TablePopulation
from fairveil.simulation.results.sampling import Sampling

MIN_DEFAULT_REPLICATES = 5
TINY_TABLE_ROWS, SMALL_TABLE_ROWS = 5_000, 10_000  # smaller tables get more replicates
MAX_LOG_ODDS = 14  # a probability within 1e-6 of 0 or 1


class ScenarioContext:
    """A scenario with its population, which all its regimes and replicates share.

    Scenarios may share a `cache` only if they share any DataFrame. `weight` is the calibrated cost
    weight, if the scenario sets `agents.cost.weight.crossing`.
    """

    def __init__(
        self, scenario: Scenario, cache: PopulationCache | None = None, weight: float | None = None
    ) -> None:
        self.scenario, self.cache = scenario, cache or PopulationCache()
        settings = scenario.population
        self.population = self.cache.get_population(scenario)
        self.table = self.population.table
        self.decline_rules = self.table.decline_rules if self.table else NO_RULES
        decision_maker = scenario.decision_maker
        if self.table and isinstance(rate := decision_maker.selection_rate, float):
            name = "capacity" if decision_maker.capacity else "acceptance"
            self.table.check_selection_rate(rate, f"decision_maker.{name}")
        self.user_model = self.cache.get_user_model(scenario.decision_maker)
        # The user's scores and thresholds define a complete rule, which needs no training rows.
        is_prefitted = scenario.score_column and scenario.decision_maker.thresholds
        self.is_split = not is_prefitted or bool(self.table and self.table.held_out is not None)
        self.score_column = self.table.score if self.table else None
        self.scale = (
            self.table.scale if self.table and self.score_column else _get_threshold_scale(settings)
        )
        self.groups = self.population.group_names

        features, group_columns = self.population.features, self.population.group_columns
        self.roles = FeatureRoles.from_features(
            features, group_columns, self.score_column, settings
        )
        # From a saved model, for refits while the user's own model is not given again.
        self.stored_directions = NO_DIRECTIONS
        self._resolve_directions(NO_DIRECTIONS)  # validates the names in `monotone`
        self.action_builder = ActionSpaceBuilder(scenario, self.population, self.roles)
        self.agent_parameters = AgentParameters(scenario, self.table, weight)
        agents = scenario.agents
        self.network_builder = NetworkBuilder(agents.network, self.cache.get_edges(scenario))
        self.cost_factors = self._expand_by_group(agents.cost.by_group, 1, "agents.cost.by_group")
        self.cost_weights = self.agent_parameters.typical_cost * self.cost_factors
        self.leak = self._expand_by_group(agents.belief.leak, 0, "agents.belief.leak")
        self.cost_changes = {
            event.round: self._expand_by_group(event.cost_factor, 1, "events.cost_factor")
            for event in scenario.events
            if event.cost_factor
        }
        self.user_thresholds = {
            mechanism: self._convert_thresholds(mechanism, thresholds)
            for mechanism, thresholds in scenario.decision_maker.thresholds.items()
        }
        # Under rotated splits, every person is an agent in some replicate.
        is_partial = self.is_split and self.sampling is not Sampling.ROTATED_SPLITS
        self.person_counts = self.population.count_individuals(
            scenario.seed, is_partial, settings.size
        )
        self.compared = find_compared_groups(settings, self.groups, self.person_counts)
        self.comparison = create_comparison(
            settings, self.groups, self.population.favourable_rates, self.compared
        )
        self.protected, self.reference = self.comparison.protected, self.comparison.reference

    @property
    def has_user_rule(self) -> bool:
        """Whether the unconstrained rule is the user's own scores or model, at their threshold."""
        return (
            bool(self.table and (self.score_column or self.user_model))
            and NONE in self.user_thresholds
        )

    @property
    def can_move(self) -> bool:
        """Whether the scenario lets any applicant change any feature."""
        is_score_mutable = self.score_column and not self.scenario.population.is_immutable
        return (
            bool(self.action_builder.mutable or is_score_mutable)
            and self.scenario.agents.policy != "never"
        )

    @property
    def undeclared_relations(self) -> UndeclaredRelations:
        """The relations between features that a move would break. A data set declares its own."""
        source, cache = self.scenario.population, self.cache
        if not (self.table and self.can_move) or (source.dataset and source.derived is None):
            return UndeclaredRelations()
        if (key := cache.compute_key(self.scenario)) not in cache.relations:
            cache.relations[key] = find_undeclared_relations(
                self.table, source, self.action_builder.mutable, not cache.legacy_fingerprint
            )
        return cache.relations[key]

    def check_derived_features(self) -> Self:
        """Return this context, or ask for `population.derived` by raising `InputError`.

        Every new simulation calls this. A saved model continues without it.
        """
        self.undeclared_relations.check_declared(self.scenario.population)
        return self

    @property
    def sampling(self) -> Sampling:
        """How each replicate draws its agents and training rows."""
        if not self.table:
            return Sampling.FRESH
        if self.scenario.population.bootstrap:
            return Sampling.BOOTSTRAP
        if not self.is_split or self.table.held_out is not None:
            return Sampling.FIXED
        is_rotated = self.has_user_rule and not self.cache.has_legacy_splits
        return Sampling.ROTATED_SPLITS if is_rotated else Sampling.RANDOM_SPLITS

    @property
    def replicate_count(self) -> int:
        """The scenario's `replicates`, or else the default for its population."""
        if self.scenario.replicates or not self.table:
            return self.scenario.replicates or MIN_DEFAULT_REPLICATES
        decision_maker = self.scenario.decision_maker
        size = max(
            self.population.compute_max_agents(self.scenario.population.size),
            len(self.table.labels),
        )
        is_fast_to_train = (
            decision_maker.learner == LOGISTIC
            and decision_maker.training == "naive"
            and not decision_maker.has_mechanism_scorers
        )
        if is_fast_to_train and size <= TINY_TABLE_ROWS:
            return 2 * ROTATION_COUNT
        should_rotate = size <= SMALL_TABLE_ROWS or self.sampling is Sampling.ROTATED_SPLITS
        return ROTATION_COUNT if should_rotate else MIN_DEFAULT_REPLICATES

    @cached_property
    def regimes(self) -> dict[str, Disclosure]:
        """The regimes that a run compares, in its order."""
        default = [
            name for name, regime in REGIMES.items() if self.roles.non_sensitive or not regime.blind
        ]
        return {
            name: Disclosure(REGIMES[name], self.scenario)
            for name in self.scenario.regimes or default
        }

    @property
    def max_candidate_count(self) -> int:
        """The largest number of candidate mechanisms in any regime."""
        return max(len(regime.candidates) for regime in self.regimes.values())

    @property
    def exposure(self) -> str | None:
        """The feature that holds each applicant's amount at risk, if the scenario names one."""
        return self.table.exposure if self.table else None

    @cached_property
    def scorer_source(self) -> ScorerSource:
        """The scorer that a table's `w*` is based on, or None if `w*` is linear in its columns."""
        settings, restored = self.scenario.decision_maker, self.cache.restored_fit
        is_linear = settings.learner == LOGISTIC or self.cache.has_legacy_qualification
        if not self.table or self.score_column or is_linear:
            return None
        if restored:
            return restored.fitted.scorer if self.user_model else restored
        if extracted := self.extracted_scorer:
            return extracted.scorer
        inputs = self.roles.get_inputs(settings.uses_sensitive_features)
        return Learner(settings.learner, inputs, self.directions) if inputs else None

    def get_qualification_model(self, sample: Sample, blind: bool) -> QualificationModel:
        """Return `w*`, which gives the qualification gained by an action on the scorer.

        With `blind`, that is the blinded scorer, whose actions cannot change a score column.
        """
        if blind and self.score_column and isinstance(self.population, TablePopulation):
            return self.population.feature_qualification_model
        return sample.qualification_model

    def get_sample(self, replicate: int, is_resample: bool = False) -> Sample:
        """Return a replicate's rows, or with `is_resample` a bootstrap resample of them."""
        bootstrap = is_resample or self.sampling is Sampling.BOOTSTRAP
        rotate = self.sampling is Sampling.ROTATED_SPLITS
        arguments = (
            self.scenario.seed,
            replicate,
            self.is_split,
            bootstrap,
            rotate,
            self.scorer_source,
        )
        cache = self.cache.resamples if is_resample else self.cache.samples
        return cache.get_or_compute(
            (self.population, *arguments), lambda: self.population.draw_sample(*arguments)
        )

    @property
    def extracted_scorer(self) -> ExtractedScorer | None:
        """The scorer extracted from the user's fitted model, or None without such a model."""
        return self.extract_scorer(self.scenario.decision_maker, NONE) if self.user_model else None

    @property
    def directions(self) -> Directions:
        """The monotone directions of every scorer that is fitted here."""
        has_model = self.user_model and not self.user_model.is_placeholder
        extracted = self.extracted_scorer if has_model else None
        return self._resolve_directions(
            extracted.directions if extracted else self.stored_directions
        )

    def _resolve_directions(self, model_directions: Directions) -> Directions:
        """Return `model_directions`, overridden by `decision_maker.monotone`."""
        features = [name for name in self.roles.all_features if name != self.score_column]
        numeric = [name for name in features if name in self.population.numeric]
        monotone = self.scenario.decision_maker.monotone
        return resolve_directions(monotone, features, numeric, model_directions)

    def extract_scorer(self, settings: ScorerSettings, mechanism: str) -> ExtractedScorer:
        """Extract the scorer of `mechanism` from the fitted model in `settings`, and validate it.

        The unconstrained scorer is also verified against any decisions that the table records.
        """
        user_model, source = self.cache.get_user_model(settings), self.scenario.population
        assert user_model
        if isinstance(settings, MechanismScorerSettings):
            source = source.model_copy(update={"higher_is": settings.higher_is})
        has_thresholds = bool(self.list_user_thresholds(mechanism))
        table = self.table or self.get_sample(0).training
        limits = self.action_builder.feature_limits
        if mechanism != NONE:  # recorded scores are those of the unconstrained scorer
            table = replace(table, recorded_scores=None)
        bounds = tuple((name, limit.min, limit.max) for name, limit in limits.items())
        extracted = self.cache.extracted_scorers.get_or_compute(
            (
                user_model,
                self.population,
                source.higher_is,
                has_thresholds,
                mechanism == NONE,
                bounds,
            ),
            lambda: user_model.extract_scorer(table, source, has_thresholds, limits),
        )
        if mechanism == NONE:
            decision_maker = self.scenario.decision_maker
            applied_mechanism = (
                decision_maker.mechanism
                if decision_maker.mechanism
                in decision_maker.thresholds.keys() - decision_maker.scorers.keys()
                else NONE
            )
            thresholds = self.user_thresholds.get(applied_mechanism)
            key = f"decision_maker.thresholds.{applied_mechanism}"
            self.check_threshold_units(NONE, extracted.scorer)
            notes = verify_decisions(table, source, extracted.scores, thresholds, key)
            extracted = extracted._replace(notes=[*notes, *extracted.notes])
        sensitive_inputs = [name for name in extracted.used_columns if name in self.roles.sensitive]
        if sensitive_inputs and self.scenario.decision_maker.has_mechanism_scorers:
            raise InputError(
                f"it uses {format_list(sensitive_inputs)}, and under 'enforce: scorer' no decision "
                "may.",
                key=SCORER_KEY,
                hint="Fit it without that.",
            )
        return extracted

    def get_threshold_scale(self, mechanism: str) -> ScoreScale:
        """Return the scale on which the user gives the thresholds of `mechanism`."""
        settings = self.scenario.decision_maker.scorers.get(mechanism)
        return (
            replace(self.scale, sign=-1 if settings.higher_is == "worse" else 1)
            if settings
            else self.scale
        )

    def list_user_thresholds(self, mechanism: str) -> list[Floats]:
        """Return the user's thresholds on the scorer of `mechanism`, a key of `scorer_settings`."""
        scorers = self.scenario.decision_maker.scorers
        return [
            values
            for name, values in self.user_thresholds.items()
            if (name if name in scorers else NONE) == mechanism
        ]

    def check_threshold_units(self, mechanism: str, scorer: Scorer) -> None:
        """Raise `InputError` if the thresholds of `mechanism` do not fit the scale of `scorer`.

        That is so for probabilities on a scorer that gives none, for log-odds that are out of
        range, and for values that could be either when `population.score_kind` is unset.
        """
        settings = self.scenario.decision_maker.scorer_settings[mechanism]
        user_model = self.cache.get_user_model(settings)
        if not (user_model.model.has_probabilities if user_model else settings.has_probabilities):
            if self.scale.probability:
                raise InputError("this scorer gives no probabilities.", key="population.score_kind")
            return
        has_ambiguous_scale = user_model or not isinstance(scorer, LinearScorer)
        thresholds = self.get_threshold_scale(mechanism).sign * np.ravel(
            self.list_user_thresholds(mechanism)
        )
        thresholds = thresholds[np.isfinite(thresholds)]
        if user_model and not self.scale.probability and (np.abs(thresholds) > MAX_LOG_ODDS).any():
            raise InputError(
                f"{np.abs(thresholds).max():g} is out of range for the model's log-odds.",
                key="decision_maker.thresholds",
                hint="Convert points or a percentage to a probability, and set "
                "population.score_kind to 'probability'.",
            )
        is_in_unit_interval = len(thresholds) and ((thresholds > 0) & (thresholds < 1)).all()
        if has_ambiguous_scale and is_in_unit_interval and not self.scenario.population.score_kind:
            raise InputError(
                "every threshold lies between 0 and 1.",
                key="population.score_kind",
                hint="Set it to 'probability' if they are probabilities, or else to 'logit'.",
            )

    def compute_search_bounds(self, min_factor: float, max_factor: float) -> SearchBounds:
        """Return bounds that cover every group and event, for this range of cost factors."""
        weights = self.cost_weights * np.array(
            [np.ones(len(self.groups)), *self.cost_changes.values()]
        )
        noise = self.scenario.decision_maker.noise
        return SearchBounds(
            float(noise), float(weights.min() * min_factor), float(weights.max() * max_factor)
        )

    def _expand_by_group(self, value: float | dict[str, float], default: float, key: str) -> Floats:
        """Return the setting `value` for each group, with `default` for any that it omits."""
        return np.array(resolve_group_values(value, dict.fromkeys(self.groups, default), key), "f8")

    def _convert_thresholds(self, mechanism: str, thresholds: float | dict[str, float]) -> Floats:
        """Validate the user's `thresholds` for `mechanism`, and return them as scores by group."""
        key = f"decision_maker.thresholds.{mechanism}"
        values = self._expand_by_group(thresholds, np.nan, key)
        if missing_groups := list(compress(self.groups, np.isnan(values))):
            raise InputError(f"add a threshold for {format_list(missing_groups)}.", key=key)
        if self.scale.probability and (np.isfinite(values) & ((values < 0) | (values > 1))).any():
            raise InputError(
                "the scores are probabilities, so give thresholds from 0 to 1.", key=key
            )
        return (
            self.table.convert_thresholds(values)
            if self.table and self.score_column
            else self.get_threshold_scale(mechanism).to_internal(values)
        )


def _get_threshold_scale(settings: DataSourceSettings) -> ScoreScale:
    """Return the scale of thresholds on a model's log-odds, which may be given as probabilities."""
    return ScoreScale(
        settings.score_kind == "probability",
        -1 if settings.higher_is == "worse" else 1,
        MIN_PROBABILITY,
    )
