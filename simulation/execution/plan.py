"""The jobs of a run or a sweep, all validated against the data before any of them starts."""

import gc
import hashlib
import json
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from fairveil.agents.engine.backend import BackendName
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.runtime import memory
from fairveil.mechanisms.runtime.cache import LruCache
from fairveil.scenarios.schema.scenario import Scenario
from fairveil.scenarios.sweep import GridPoint, expand_grid
from fairveil.simulation.calibration import build_context
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.execution import job
from fairveil.simulation.execution.job_result import Job, JobFailure, JobResult
from fairveil.simulation.execution.model_class import ModelFactory, validate_model
from fairveil.simulation.population_cache import PopulationCache
from fairveil.simulation.results.io import get_versions, to_json_compatible
from fairveil.simulation.results.trace import check_trace

MAX_RESULT_ROWS = 20_000_000
BYTES_PER_ROW, BYTES_PER_CANDIDATE = 1100, 65  # of results, at their peak while reporting
FIRST_GC_DELAY_SECONDS = 3.0  # of job time
GC_TIME_SHARE = 0.05  # the share of job time that garbage collection may take
MAX_CACHED_CONTEXTS = 64


class ExecutionPlan:
    """The ordered jobs of a run or a sweep. It holds their rows, so it can go to another machine.

    `cells` replace the scenario's own grid. If `condensed`, round 1 of each result is the mean of
    all rounds after round 0. Without `needs_intervals`, no bootstrap resamples are simulated.
    `model` is a subclass of `StrategicModel`, or a `partial` of one, to simulate in its place.
    """

    def __init__(
        self,
        scenario: Scenario,
        backend: BackendName,
        cache: PopulationCache | None = None,
        cells: list[GridPoint] | None = None,
        condensed: bool = False,
        needs_intervals: bool = True,
        model: ModelFactory | None = None,
    ) -> None:
        self.model_factory = validate_model(model)
        self._needs_intervals, self._is_condensed = needs_intervals, condensed
        self.cells = cells or expand_grid(scenario)
        self.backend, self.cache = backend, cache or PopulationCache()
        self.swept_keys = list(self.cells[0].values)
        self.settings = to_json_compatible(scenario.model_dump())
        self.versions, self._contexts = get_versions(), LruCache(MAX_CACHED_CONTEXTS)
        self._seconds_until_gc = FIRST_GC_DELAY_SECONDS
        self._shared_caches = LruCache(1)
        # These three are keyed by cell index.
        self.invalid_cells: dict[int, JobFailure] = {}
        self.rounds_per_job: dict[int, int] = {}  # summed over the regimes
        self._sharing_ids: dict[int, int] = {}  # equal for cells that differ only in learning
        self.max_agent_rounds = 0  # of any one job
        self.jobs = self._list_jobs()

    def get_context(self, cell_index: int) -> ScenarioContext:
        """Return the scenario of a cell, resolved against its data."""
        scenario = self.cells[cell_index].scenario
        return self._contexts.get_or_compute(
            cell_index, lambda: build_context(scenario, self.cache)
        )

    def run_job(
        self, job_id: Job, report_rounds: Callable[[int], Any] = int
    ) -> JobResult | JobFailure:
        """Run the job `job_id`, passing `report_rounds` the number of rounds as they finish.

        In a sweep an exception is returned as a `JobFailure`, so that the other cells still run.
        """
        start_time, (cell_index, replicate_index) = time.monotonic(), job_id
        try:
            sharing_key = self._sharing_ids[cell_index], replicate_index
            result = job.run_replicate(
                self.get_context(cell_index),
                replicate_index,
                self.backend,
                report_rounds,
                self._shared_caches.get_or_compute(sharing_key, job.SharedJobCache),
                self._needs_intervals,
                self.model_factory,
            )
        except Exception as error:
            if not self.swept_keys:
                raise
            return JobFailure.from_error(error)
        self._collect_garbage(time.monotonic() - start_time)
        # Over a sweep, the scorers' weights would take more space than the tables.
        for fit in (*result.facts["fits"], *result.facts["refits"]) if self.swept_keys else ():
            fit.pop("weights", None)
            for mechanism in fit.get("mechanisms", {}).values():
                mechanism.get("scorer", {}).pop("weights", None)
        return result.average_rounds() if self._is_condensed else result

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every input of the results. It is random if one is the user's Python code."""
        if any(self._has_user_code(cell.scenario) for cell in self.cells):
            return uuid.uuid4().hex
        data = [population.fingerprint for population in self.cache.populations.values()]
        data += [hashlib.sha256(model.content).hexdigest() for model in self.cache.models.values()]
        data += [edges.fingerprint for edges in self.cache.edges.values()]
        cells = [cell.scenario.model_dump_json() for cell in self.cells]
        return hashlib.sha256(
            json.dumps([cells, data, self.versions, self.backend, self._is_condensed]).encode()
        ).hexdigest()

    def _list_jobs(self) -> list[Job]:
        """Validate each cell and the size of all results, and return the jobs in running order.

        Jobs that share a split, frontiers or regimes are adjacent, so that each is computed once.
        """
        row_count = run_count = required_bytes = 0
        split_ids: dict[Any, int] = {}
        sharing_ids: dict[Any, int] = {}
        sort_keys: dict[Job, tuple[Any, ...]] = {}
        for index, cell in enumerate(self.cells):
            scenario = cell.scenario
            try:
                context = self.get_context(index).check_derived_features()
                self.rounds_per_job[index] = round_count = len(context.regimes) * scenario.rounds
            except InputError as error:
                self.invalid_cells[index] = JobFailure.from_error(error)
                if len(self.invalid_cells) == len(self.cells):
                    raise self.invalid_cells[0].input_error or error from None
                continue
            agent_count = context.population.compute_max_agents(scenario.population.size)
            self.max_agent_rounds = max(self.max_agent_rounds, agent_count * round_count)
            rows_per_round = context.replicate_count * len(context.groups)
            row_count += round_count * rows_per_round
            if row_count > MAX_RESULT_ROWS:
                raise InputError(
                    "cells × regimes × replicates × rounds × groups is over the limit of "
                    f"{MAX_RESULT_ROWS:,}.",
                    key="rounds",
                    hint="Lower 'rounds' or 'replicates'.",
                )
            stored_rounds = 2 * len(context.regimes) if self._is_condensed else round_count
            row_bytes = BYTES_PER_ROW + BYTES_PER_CANDIDATE * context.max_candidate_count
            required_bytes += row_bytes * stored_rounds * rows_per_round
            run_count += len(context.regimes) * context.replicate_count
            check_trace(scenario, agent_count, len(context.population.features), run_count)
            split_id = split_ids.setdefault((context.population, scenario.seed), len(split_ids))
            # The user's code may read the learning settings in any regime, so it shares nothing.
            key = index if self._has_user_code(scenario) else job.compute_sharing_key(context)
            self._sharing_ids[index] = sharing_id = sharing_ids.setdefault(key, len(sharing_ids))
            search_bounds = context.compute_search_bounds(1, 1).round_outward()[1:]
            sort_keys |= {
                (index, replicate): (split_id, replicate, search_bounds, sharing_id, index)
                for replicate in range(context.replicate_count)
            }
        if required_bytes > (free_bytes := memory.get_free_bytes()):
            raise InputError(
                f"the results {memory.describe_shortage(required_bytes, free_bytes)}.",
                key="rounds",
                hint="Lower 'rounds' or 'replicates', or sweep fewer cells.",
            )
        return sorted(sort_keys, key=sort_keys.__getitem__)

    def _has_user_code(self, scenario: Scenario) -> bool:
        """Return whether the model or `scenario` has a Python object, whose effect is unknown."""
        decision_maker, agents = scenario.decision_maker, scenario.agents
        return bool(
            self.model_factory
            or decision_maker.constraints
            or scenario.measures
            or agents.user_policy
            or agents.belief.update
            or any(
                settings.is_scorer_in_memory for settings in decision_maker.scorer_settings.values()
            )
        )

    def _collect_garbage(self, job_seconds: float) -> None:
        """Collect garbage on a timer, given that the last job took `job_seconds`.

        Python's trigger counts objects, but a job leaves a few cycles that hold large arrays.
        """
        self._seconds_until_gc -= job_seconds
        if self._seconds_until_gc < 0:
            start_time = time.monotonic()
            gc.collect()
            self._seconds_until_gc = (time.monotonic() - start_time) / GC_TIME_SHARE

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, in which each table appears only once."""
        for population in self.cache.populations.values():
            _ = population.true_scorer  # fitted here once, rather than by every worker
        cells = [replace(cell, scenario=_drop_frame(cell.scenario)) for cell in self.cells]
        return vars(self) | {"cells": cells}


def _drop_frame(scenario: Scenario) -> Scenario:
    """Return `scenario` without `population.data`, whose rows the plan's cache already holds."""
    return scenario.model_copy(
        update={"population": scenario.population.model_copy(update={"data": None})}
    )
