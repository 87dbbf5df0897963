"""Construction of action spaces from a scenario and its population."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from fairveil.agents.actions.action_set import ActionSet
from fairveil.agents.actions.constrained.action_space import ConstrainedActionSpace
from fairveil.agents.actions.constrained.effects import ActionEffects
from fairveil.agents.actions.cost_function import CostFunction
from fairveil.agents.actions.unconstrained.action_space import UnconstrainedActionSpace
from fairveil.agents.qualification import QualificationModel
from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.runtime.cache import LruCache
from fairveil.mechanisms.scorers.base import Scorer
from fairveil.mechanisms.scorers.linear import LinearScorer
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.datasets import DATASETS
from fairveil.scenarios.names import resolve_name, resolve_names
from fairveil.scenarios.schema.decision_maker import BOOSTING
from fairveil.scenarios.schema.feature_constraints import (
    CATEGORICAL_KEYS,
    MUTABLE_KEY,
    FeatureConstraints,
    infer_limits,
)
from fairveil.scenarios.schema.matrices import validate_covariance, validate_matrix
from fairveil.scenarios.schema.scenario import Scenario
from fairveil.scenarios.tables.feature_roles import FeatureRoles, get_source_column
from fairveil.scenarios.tables.table import Table
from fairveil.simulation.category_transitions import CategoryTransitions
from fairveil.simulation.populations.base import Population, Sample

ActionSpace = UnconstrainedActionSpace | ConstrainedActionSpace

MAX_MUTABLE_FEATURES = 24
MIN_CHANGE = 0.01  # in standard deviations, so that no action crosses a split by rounding error
MAX_CACHED_ROWS = 200_000  # limits the feature states that the cells of a sweep share
create_nonlinear_error = partial(
    InputError,
    "'free' needs a linear scorer, since only that has one cheapest direction.",
    key="agents.moves",
    hint="Set it to 'feasible'.",
)


class ActionSpaceBuilder:
    """The mutable features with their limits and costs, which do not depend on the scorer.

    A scenario's "feasible" moves are constrained actions, and its "free" moves unconstrained ones.
    """

    def __init__(self, scenario: Scenario, population: Population, roles: FeatureRoles) -> None:
        self._scenario, self._population, self._table = scenario, population, population.table
        self._score_column = self._table.score if self._table else None
        self.feature_limits = self._resolve_limits(roles)
        self.mutable = list(self.feature_limits)  # excludes a score column, which has no limits
        self.numeric_features = [name for name in self.mutable if name in population.numeric]
        mutable_names = filter(None, [*self.mutable, self._score_column])
        self.gameable = resolve_names(
            scenario.population.gameable, mutable_names, "population.gameable", "mutable feature"
        )
        self._categories = {
            name: CategoryTransitions(name, self.feature_limits[name], self._get_column(name))
            for name in self.mutable
            if name not in self.numeric_features
        }
        self._action_matrix, self._covariance = self._build_cost_matrices()
        self._check_settings()
        if self._table:
            self._check_formulas(self._table)

    @property
    def may_be_constrained(self) -> bool:
        """Whether actions are constrained, or would be on a nonlinear scorer."""
        return bool(self.mutable) and self._scenario.agents.moves != "free"

    def _is_constrained(self, scorer: Scorer) -> bool:
        """Return whether actions on `scorer` are constrained.

        Raise `InputError` if the scenario requires free moves and `scorer` is not linear.
        """
        if self._scenario.decision_maker.has_mechanism_scorers:
            return True  # only a frontier can cover several scorers
        is_linear = isinstance(scorer, LinearScorer)
        if self.mutable and not (self.may_be_constrained or is_linear):
            raise create_nonlinear_error()
        is_requested = self._scenario.agents.moves or any(
            limits.explicit_values for limits in self.feature_limits.values()
        )
        return self.may_be_constrained and bool(self._table or is_requested or not is_linear)

    def build_action_space(
        self, scorer: Scorer, sd: float, qualification_model: QualificationModel, sample: Sample
    ) -> ActionSpace:
        """Return the action space on `scorer`, whose scores have the standard deviation `sd`.

        `qualification_model` gives an action's effect on qualification. A constrained space is
        cached in `sample`.
        """
        agents = self._scenario.agents
        if not self._is_constrained(scorer):
            weights = getattr(scorer, "weights", {})
            return UnconstrainedActionSpace.from_weights(
                {name: weights.get(name, 0.0) for name in self.numeric_features},
                self._compute_cost_covariance(sample),
                self._get_honest_weights(qualification_model),
                agents.improvement,
                agents.cost.p or 1.0 if agents.cost.shape == "lp" else None,
            )

        cache_size = int(np.clip(MAX_CACHED_ROWS // len(sample.training.labels), 3, 32))
        cost_key = agents.cost.model_dump_json(exclude={"weight", "by_group"})
        space = sample.cache.get_or_compute(
            ("action_space", scorer, sd, repr(self.feature_limits), cost_key),
            lambda: ConstrainedActionSpace(
                scorer, sd, *self._build_constraints(sample), cache_size
            ),
        )
        exposure = self._table.exposure if self._table else None
        effects = ActionEffects.from_model(
            space.action_set, qualification_model, agents.improvement, self.gameable, scorer, sd,
            exposure,
        )  # fmt: skip
        spaces = sample.cache.get_or_compute((space, "effects"), lambda: LruCache(4))
        return spaces.get_or_compute(
            (qualification_model, agents.improvement, *self.gameable),
            lambda: space.add_effects(effects),
        )

    def _get_honest_weights(self, qualification_model: QualificationModel) -> dict[str, float]:
        """Return the qualification per unit of each numeric feature that is not gameable.

        Free moves need constant weights, so the linear `w*` replaces a nonlinear one. They meet
        one only on the blinded substitute of a user's black box.
        """
        names = [name for name in self.numeric_features if name not in self.gameable]
        if names and not isinstance(qualification_model.scorer, LinearScorer):
            qualification_model = QualificationModel(self._population.true_scorer)
        return {name: qualification_model.get_weight(name) for name in names}

    @cached_property
    def action_set(self) -> ActionSet:
        """The limits of the mutable features, before any that depend on the training rows."""
        bounds = (
            np.array([self._compute_bounds(name) for name in self.numeric_features])
            .reshape(-1, 5)
            .T.copy()
        )
        categories = {name: transitions.names for name, transitions in self._categories.items()}
        action_set = ActionSet(
            self.numeric_features, bounds[0], bounds[1], bounds[2], bounds[3], bounds[4], categories
        )
        if not (table := self._table):
            return action_set
        derived = table.derived.select_dependents(self.mutable)
        return replace(action_set, derived=derived, decline_rules=table.decline_rules)

    def _compute_bounds(self, name: str) -> tuple[float, ...]:
        """Return the lower bound, upper bound, maximum decrease, maximum increase and step.

        Any that the scenario omits for the feature `name` are inferred from its column.
        """
        limits, lower, upper, step = self.feature_limits[name], -np.inf, np.inf, 0.0
        if self._table:
            lower, upper, step = infer_limits(self._get_column(name))
        lower = (
            min(lower, limits.max if limits.max is not None else np.inf)
            if limits.min is None
            else limits.min
        )
        upper = max(upper, lower) if limits.max is None else limits.max
        max_changes = [
            (limits.most or np.inf) if limits.direction != direction else 0.0
            for direction in ("up", "down")
        ]
        return lower, upper, *max_changes, step if limits.step is None else limits.step

    def _build_constraints(self, sample: Sample) -> tuple[ActionSet, CostFunction]:
        """Return the action set and the cost function for the training rows of `sample`."""
        cost, action_set = self._scenario.agents.cost, self.action_set
        covariance = self._compute_cost_covariance(sample)
        varies = np.diag(covariance) > 0  # a constant feature has no defined cost, so it is fixed
        covariance = np.where(np.outer(varies, varies), covariance, np.eye(len(varies)))
        stds = np.sqrt(np.diag(covariance))
        min_eigenvalue = np.linalg.eigvalsh(covariance / np.outer(stds, stds)).min(initial=1)
        if cost.shape != "lp" and min_eigenvalue < 1e-8:
            raise InputError(
                f"under these costs some of {format_list(self.numeric_features)} can only move "
                "together, so "
                "none has limits of its own.",
                key=MUTABLE_KEY,
                hint="Leave one out, give agents.cost.covariance, or set agents.moves to 'free'.",
            )
        transition_costs = [
            transitions.compute_costs(sample.training.features[name], cost.shape)
            for name, transitions in self._categories.items()
        ]
        cost_function = CostFunction.from_covariance(
            cost.shape, cost.p or 1.0, covariance, action_set.steps, transition_costs
        )
        action_set = replace(
            action_set,
            max_decrease=np.where(varies, action_set.max_decrease, 0),
            max_increase=np.where(varies, action_set.max_increase, 0),
            min_changes=self._compute_min_changes(sample),
        )
        return action_set, cost_function

    def _compute_min_changes(self, sample: Sample) -> Floats:
        """Return `MIN_CHANGE` standard deviations of each numeric feature, rounded up to a step."""
        changes = MIN_CHANGE * np.sqrt(np.diag(sample.get_covariance(self.numeric_features)))
        return -self.action_set.floor_to_steps(-changes)

    def _compute_cost_covariance(self, sample: Sample) -> Floats:
        """Return `MΣMᵀ` over the numeric mutable features. `Σ` defaults to the training rows'."""
        covariance = (
            sample.get_covariance(self.numeric_features)
            if self._covariance is None
            else self._covariance
        )
        return self._action_matrix @ covariance @ self._action_matrix.T

    def _get_column(self, name: str) -> pd.Series:
        """Return the table's values of the feature `name`."""
        assert self._table
        return self._table.features[name]

    def _resolve_limits(self, roles: FeatureRoles) -> dict[str, FeatureConstraints]:
        """Return each mutable feature's validated limits, which override its data set's."""
        settings, resolved = self._scenario.population, {}
        if settings.mutable is None and settings.gaussian:
            return dict.fromkeys(self._population.numeric, FeatureConstraints())
        defaults = DATASETS[settings.dataset].feature_limits if settings.dataset else {}
        for user_name, limits in settings.feature_constraints.items():
            name = resolve_name(user_name, roles.all_features, MUTABLE_KEY, "feature")
            if name in roles.sensitive:
                raise InputError(
                    f"{name!r} is sensitive, so it cannot move. The features that can are "
                    f"{format_list(roles.non_sensitive) or 'none'}.",
                    key=MUTABLE_KEY,
                )
            if name == self._score_column and limits.explicit_values:
                raise InputError(
                    "a score moves freely.",
                    key=f"{MUTABLE_KEY}.{name}",
                    hint="Leave its limits out.",
                )
            if (
                name in self._population.numeric
                and limits.explicit_values.keys() & CATEGORICAL_KEYS
            ):
                raise InputError(
                    "it holds numbers, which take min, max, step, most and direction. If they are "
                    "codes, list it under population.categorical.",
                    key=f"{MUTABLE_KEY}.{name}",
                )
            is_numeric = name in self._population.numeric
            resolved[name] = limits.model_copy(
                update={**defaults.get(name, {}), **limits.explicit_values} if is_numeric else {}
            )
            resolved[name].check_consistency(name)
        return {name: limits for name, limits in resolved.items() if name != self._score_column}

    def _build_cost_matrices(self) -> tuple[Floats, Floats | None]:
        """Return the action matrix `M`, and the covariance `Σ` if the scenario gives it."""
        cost, feature_count = self._scenario.agents.cost, len(self.numeric_features)
        if (cost.actions or cost.covariance) and not feature_count:
            raise InputError("list the numbers that agents.cost's matrices move.", key=MUTABLE_KEY)
        actions = (
            validate_matrix(cost.actions, feature_count, "agents.cost.actions")
            if cost.actions
            else np.eye(feature_count)
        )
        if cost.covariance:
            return actions, validate_covariance(
                cost.covariance, actions.shape[1], "agents.cost.covariance", allow_singular=True
            )
        if actions.shape[1] != feature_count:
            raise InputError(
                "missing.", key="agents.cost.covariance", hint="Give one row and column per action."
            )
        return actions, None

    def _check_formulas(self, table: Table) -> None:
        """Raise `InputError` if an action could leave a derived feature or a rule out of date."""
        if not (table.derived or table.decline_rules or table.exposure):
            return
        formulas = table.derived.formulas
        if derived_names := [name for name in self.mutable if name in formulas]:
            raise InputError(
                f"{derived_names[0]!r} is derived, so it follows its formula.",
                key=MUTABLE_KEY,
                hint=f"List its inputs instead: {format_list(formulas[derived_names[0]].columns)}.",
            )
        inputs = [
            name for part in (*formulas.values(), *table.decline_rules) for name in part.columns
        ]
        changing = {*self.mutable, *self.action_set.derived.formulas}
        for name in filter(None, [*inputs, *formulas, table.exposure]):
            column = get_source_column(name)
            if column != name and column in table.features and {name, column} & changing:
                raise InputError(
                    f"{column!r} can change, and the policy reads it in another form than the "
                    "scorer does, such as a number that was made a category.",
                    key=MUTABLE_KEY,
                    hint="Use it in one form, or keep it fixed.",
                )
        changes_exposure = table.exposure in changing
        if self._scenario.agents.moves == "free" and (
            self.action_set.has_formulas or changes_exposure
        ):
            raise InputError(
                "'free' is a straight line, which cannot follow derived features, decline rules or "
                "an exposure.",
                key="agents.moves",
                hint="Set it to 'feasible'.",
            )

    def _check_settings(self) -> None:
        """Raise `InputError` if `agents.moves` or the cost shape conflicts with other settings."""
        agents, covariance = self._scenario.agents, self._covariance
        if agents.moves == "free" and self._categories:
            raise InputError(
                f"'free' is a straight line, so {format_list(self._categories)} cannot change "
                "category.",
                key="agents.moves",
                hint="Set it to 'feasible', or leave that out of the mutable features.",
            )
        if (
            agents.moves == "free"
            and self.mutable
            and self._scenario.decision_maker.scorer == BOOSTING
        ):
            raise create_nonlinear_error()
        if agents.moves == "feasible" and self._score_column and not self.mutable:
            raise InputError(
                "a column of scores does not say which moves are feasible.",
                key="agents.moves",
                hint="Give the model itself as decision_maker.scorer, or leave this out.",
            )
        is_correlated = agents.cost.actions or (
            covariance is not None and np.triu(covariance, 1).any()
        )
        if agents.cost.shape == "lp" and is_correlated:
            raise InputError(
                "'lp' prices each feature on its own.",
                key="agents.cost.shape",
                hint="Give no actions, and only a diagonal covariance.",
            )
        if len(self.mutable) > MAX_MUTABLE_FEATURES and (
            agents.moves == "feasible" or (self._table and not agents.moves)
        ):
            raise InputError(
                f"it has {len(self.mutable)} features, and feasible moves take at most "
                f"{MAX_MUTABLE_FEATURES}.",
                key=MUTABLE_KEY,
                hint="Keep those that matter, or set agents.moves to 'free'.",
            )
