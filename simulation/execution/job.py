"""A job: every regime of one replicate of one scenario."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from fairveil.agents.engine.backend import BackendName
from fairveil.mechanisms.errors import InputError
from fairveil.simulation.backend_selection import select_backend
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.execution.job_result import JobResult
from fairveil.simulation.execution.model_class import ModelFactory, step_model
from fairveil.simulation.execution.regime_result import (
    Fits,
    RegimeResult,
    build_job_result,
    describe_fits,
    list_mechanisms,
)
from fairveil.simulation.memory_estimate import check_memory
from fairveil.simulation.model import StrategicModel
from fairveil.simulation.replicate import Replicate
from fairveil.simulation.results.sampling import Sampling
from fairveil.simulation.training.rule_set import RuleSet

# The keys under `agents` that only regimes with learning read.
LEARNING_KEYS = {"belief": {"rate", "shared", "likelihood", "forgetting", "prior"}, "network": True}


@dataclass
class SharedJobCache:
    """The results that jobs share if their scenarios differ only in `LEARNING_KEYS`."""

    fits: Fits | None = None
    regime_results: dict[str, RegimeResult] = field(default_factory=dict)  # without learning
    resample: SharedJobCache | None = None


def compute_sharing_key(context: ScenarioContext) -> tuple[Any, ...]:
    """Return a key that is equal for contexts that differ only in `LEARNING_KEYS`."""
    excluded: Any = {"agents": LEARNING_KEYS, "population": {"data"}}
    settings = context.scenario.model_dump_json(exclude=excluded)
    return context.population, context.agent_parameters.typical_cost, settings


def run_replicate(
    context: ScenarioContext,
    number: int,
    backend: BackendName,
    report_progress: Callable[[int], Any],
    cache: SharedJobCache,
    needs_intervals: bool,
    model_factory: ModelFactory | None = None,
) -> JobResult:
    """Run replicate `number`, and also a bootstrap resample of it if the intervals need one."""
    result = _run_regimes(
        Replicate(context, number), backend, report_progress, cache, model_factory
    )
    if not (needs_intervals and context.sampling is Sampling.FIXED and context.replicate_count > 1):
        return result
    cache.resample = cache.resample or SharedJobCache(fits=[])
    try:
        replicate = Replicate(context, number, is_resample=True)
        resample = _run_regimes(replicate, backend, lambda _: None, cache.resample, model_factory)
    except InputError:  # a resample that lacks what a fit needs is left out
        return result
    facts = {key: resample.facts[key] for key in ("today", "switches")}
    return replace(result, resample=JobResult(resample.rounds, resample.groups, facts))


def _run_regimes(
    replicate: Replicate,
    backend: BackendName,
    report_progress: Callable[[int], Any],
    cache: SharedJobCache,
    model_factory: ModelFactory | None,
) -> JobResult:
    """Run the regimes that `cache` lacks, and store there what the next job can reuse."""
    context, regimes = replicate.context, replicate.context.regimes
    selection = select_backend(backend, context, replicate.size, context.max_candidate_count)
    check_memory(selection.backend, context, replicate.size, context.max_candidate_count)
    mechanisms = list_mechanisms(regimes.values())
    results, searches, estimated = {}, dict[RuleSet, dict[str, Any]](), set[Any]()
    for name in regimes:
        if name in cache.regime_results:
            results[name] = cache.regime_results[name]
            report_progress(context.scenario.rounds)
            continue
        model = (model_factory or StrategicModel)(replicate, regime=name, backend=selection)
        entry = searches.setdefault(model.decision_maker.initial_rule_set, {})
        action_model = model.applicants.action_model
        if cache.fits is None and (gap := action_model.estimate_optimality_gap(estimated)):
            # Regimes with other candidates have other frontiers, and the worst is reported.
            gaps = entry.get("search", gap), gap
            entry["search"] = max(gaps, key=lambda estimate: estimate.get("mean", -1))
        while model.running:
            step_model(model)
            report_progress(1)
        model.release_memory()
        results[name] = RegimeResult.from_model(model, mechanisms)
    if cache.fits is None:
        cache.fits = describe_fits(replicate, searches)
    cache.regime_results = {name: results[name] for name in results if not regimes[name].learns}
    return build_job_result(
        replicate, selection, results, cache.fits, is_built_in=model_factory is None
    )
