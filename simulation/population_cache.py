"""The cache of loaded data that scenarios share within a sweep, a study or the dashboard."""

from functools import partial
from itertools import chain
from typing import Any

from fairveil.mechanisms.runtime.cache import LruCache
from fairveil.scenarios.models.adapters import get_input_names
from fairveil.scenarios.models.user_model import UserModel
from fairveil.scenarios.schema.decision_maker import (
    ScorerSettings,
    qualify_scorer_errors,
)
from fairveil.scenarios.schema.scenario import Scenario
from fairveil.scenarios.tables.builder import FindModelInputs, load_raw_table, load_table
from fairveil.scenarios.tables.edge_list import EdgeList, read_edges
from fairveil.scenarios.tables.io import DEFAULT_DIALECT
from fairveil.scenarios.tables.legacy import LEGACY_DIALECT, load_legacy_table
from fairveil.scenarios.tables.model_cells import ModelInputs
from fairveil.scenarios.tables.quality.relations import UndeclaredRelations
from fairveil.scenarios.tables.raw_table import RawTable
from fairveil.simulation.populations.base import Population, RestoredFit
from fairveil.simulation.populations.gaussian import GaussianPopulation
from fairveil.simulation.populations.tabular import TablePopulation

# Keys of `population` that do not affect how the table is loaded.
RUN_ONLY_KEYS = {
    "size", "mutable", "gameable", "protected", "reference", "bootstrap", "smallest_group",
    "unknown_groups",
}  # fmt: skip


class PopulationCache:
    """The populations, models and edge lists loaded so far, and results derived from them.

    `legacy_fingerprint` is the table's fingerprint, for a model first saved in format 4 or earlier.
    `has_legacy_splits` marks one of format 5 or earlier, whose agents come from an unrotated split.
    `has_legacy_qualification` marks one of format 6 or earlier, whose `w*` is always linear.
    `restored_fit` is a saved model's unblinded scorer, if it could be stored.
    """

    def __init__(
        self,
        populations: dict[str, Population] | None = None,
        legacy_fingerprint: str = "",
        has_legacy_splits: bool = False,
        has_legacy_qualification: bool = False,
        restored_fit: RestoredFit | None = None,
    ) -> None:
        self.restored_fit, self.has_legacy_qualification = restored_fit, has_legacy_qualification
        self.legacy_fingerprint, self.has_legacy_splits = legacy_fingerprint, has_legacy_splits
        self.populations, self.models = populations or {}, dict[Any, UserModel]()
        self.samples, self.resamples = LruCache(1), LruCache(1)
        self.degenerate_rates, self.extracted_scorers = LruCache(16), LruCache(32)
        self.edges: dict[Any, EdgeList] = {}
        self.relations: dict[str, UndeclaredRelations] = {}
        self.weights: dict[str, float] = {}  # calibrated cost weights, by scenario
        self.passed_memory_checks: set[tuple[str, float]] = set()  # (backend name, bytes)

    @staticmethod
    def compute_key(scenario: Scenario) -> str:
        """Return a key that is equal for scenarios that load the same population."""
        population, decision_maker = scenario.population, scenario.decision_maker
        settings = population.model_dump_json(exclude=RUN_ONLY_KEYS)
        models = [
            # An in-memory model is keyed by its inputs, since its id differs in a worker.
            (
                get_input_names(scorer_settings.scorer)
                if scorer_settings.is_scorer_in_memory
                else scorer_settings.scorer,
                scorer_settings.scorer_columns,
                list(scorer_settings.scorer_categories),
            )
            for scorer_settings in decision_maker.scorer_settings.values()
            if scorer_settings.learner is None
        ]
        columns = list(population.feature_constraints), scenario.agents.columns
        return f"{settings} {columns} {models} {decision_maker.table_key}"

    def get_user_model(self, settings: ScorerSettings) -> UserModel | None:
        """Return the user's fitted model in `settings`, or None if they specify a learner."""
        if settings.learner is not None:
            return None
        key = settings.scorer_key, settings.scorer_columns, repr(settings.scorer_categories)
        if key not in self.models:
            self.models[key] = UserModel(settings)
        return self.models[key]

    def get_population(self, scenario: Scenario) -> Population:
        """Return the population of `scenario`, loading it on first use."""
        settings, key = scenario.population, self.compute_key(scenario)
        if key not in self.populations and settings.gaussian:
            self.populations[key] = GaussianPopulation(settings.gaussian)
        elif key not in self.populations:
            load: Any = partial(load_table, objective=scenario.decision_maker)
            if self.legacy_fingerprint:
                load = partial(load_legacy_table, fingerprint=self.legacy_fingerprint)
            finder = self._get_input_finder(scenario)
            table = load(settings, traits=scenario.agents.columns, find_model_inputs=finder)
            self.populations[key] = TablePopulation(table)
        return self.populations[key]

    def get_edges(self, scenario: Scenario) -> EdgeList | None:
        """Return the edge list that `agents.network` names, or None if it names none."""
        settings, table = scenario.agents.network, self.get_population(scenario).table
        if not (table and settings and settings.edges):
            return None
        key = self.compute_key(scenario), settings.edges, settings.over, settings.directed
        if key not in self.edges:
            source = scenario.population
            raw_table = load_raw_table(
                source, LEGACY_DIALECT if self.legacy_fingerprint else DEFAULT_DIALECT
            )
            self.edges[key] = read_edges(settings, source, raw_table, table.person)
        return self.edges[key]

    def _get_input_finder(self, scenario: Scenario) -> FindModelInputs | None:
        """Return the function that finds the inputs of the scenario's fitted models, or None."""
        models = {}
        for mechanism, settings in scenario.decision_maker.scorer_settings.items():
            with qualify_scorer_errors(mechanism):
                if model := self.get_user_model(settings):
                    models[mechanism] = model

        def find_inputs(raw_table: RawTable) -> ModelInputs:
            inputs = []
            for mechanism, model in models.items():
                with qualify_scorer_errors(mechanism):
                    inputs.append(model.find_inputs(raw_table))
            return ModelInputs(
                *(list(dict.fromkeys(chain(*names))) for names in zip(*inputs, strict=True))
            )

        return find_inputs if models else None
