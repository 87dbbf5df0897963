"""Dispatch of a plan's jobs, and assembly of their results into tables and a record."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any, cast

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.notes import WarningNote, deserialize_notes, serialize_notes
from fairveil.scenarios.sweep import format_cell
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.execution.dask_executor import run_on_cluster
from fairveil.simulation.execution.job_result import Arrays, Job, JobFailure, JobResult
from fairveil.simulation.execution.job_store import JobStore
from fairveil.simulation.execution.local_executor import run_locally
from fairveil.simulation.execution.model_class import format_model_name
from fairveil.simulation.execution.plan import ExecutionPlan
from fairveil.simulation.results.metadata import make_record
from fairveil.simulation.results.provenance import get_date
from fairveil.simulation.results.record import ConditionalEntries, RunRecord
from fairveil.simulation.results.results import Results
from fairveil.simulation.results.run_tables import FORMAT_VERSION, TABLE_NAMES

ProgressCallback = Callable[[int, int], None]  # receives the finished and the total rounds


def run_plan(
    plan: ExecutionPlan,
    report_progress: ProgressCallback = lambda finished, total: None,
    workers: int = 1,
    scheduler: str | None = None,
    job_store: JobStore | None = None,
) -> Results:
    """Run the jobs of `plan` in up to `workers` local processes, or through a Dask `scheduler`.

    Jobs that `job_store` holds are skipped, and each finished job is added to it.
    """
    if workers < 1 or (workers > 1 and scheduler):
        raise InputError("give 1 or more, or else a scheduler.", key="workers")
    failures = dict(plan.invalid_cells)
    stored_results: Any = job_store.open_database() if job_store else nullcontext({})
    with stored_results as job_results:
        pending_jobs = [job for job in plan.jobs if job not in job_results]
        if job_results:
            message = "Resuming: %d of %d replicates were played before."
            logging.getLogger("fairveil").warning(message, len(job_results), len(plan.jobs))
        total_rounds = sum(plan.rounds_per_job[cell] for cell, _ in plan.jobs)
        # `reported_rounds` also counts the rounds of the job that this process is running.
        finished_rounds = reported_rounds = sum(
            plan.rounds_per_job[cell] for cell, _ in job_results
        )

        def report_rounds(round_count: int) -> None:
            """Advance the progress by `round_count` rounds."""
            nonlocal reported_rounds
            report_progress(reported_rounds := reported_rounds + round_count, total_rounds)

        if scheduler:
            completed_jobs = run_on_cluster(plan, pending_jobs, scheduler)
        else:
            completed_jobs = run_locally(plan, pending_jobs, workers, report_rounds)
        with closing(completed_jobs):
            for job, result in completed_jobs:
                if isinstance(result, JobFailure):
                    failures.setdefault(job[0], result)
                else:
                    job_results[job] = result
                    if job_store:
                        job_store.add_result(job, result)
                finished_rounds = reported_rounds = finished_rounds + plan.rounds_per_job[job[0]]
                report_progress(finished_rounds, total_rounds)
    if not plan.swept_keys:
        return _gather_cell(plan, 0, job_results)
    return _gather_sweep(plan, job_results, failures)


def build_results(
    context: ScenarioContext,
    replicates: Sequence[JobResult],
    swept_values: Mapping[str, Any] = {},
    model_name: str | None = None,
) -> Results:
    """Join the `replicates` of one scenario. Each of `swept_values` becomes a constant column.

    `model_name` names the user's subclass of the model, if one was simulated.
    """
    agents = None
    if context.scenario.trace:
        agents = pd.concat([result.agents for result in replicates], ignore_index=True)
        for index, (key, value) in enumerate(swept_values.items()):
            agents.insert(3 + index, key, value)
    resamples = [result.resample for result in replicates if result.resample]
    record = make_record(
        context,
        [result.facts for result in replicates],
        [result.facts for result in resamples],
        model_name,
    )
    rounds, groups = _create_tables(context, replicates, swept_values)
    resampled_tables = _create_tables(context, resamples, swept_values) if resamples else ()
    return Results(rounds, groups, record, agents, *resampled_tables)


def _create_tables(
    context: ScenarioContext, replicates: Sequence[JobResult], swept_values: Mapping[str, Any]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the table of rounds and the table of groups."""
    axes = {
        "regime": list(context.regimes),
        "replicate": range(len(replicates)),
        "round": range(replicates[0].rounds["cost"].shape[1]),
    }
    group_axes = axes | {"group": context.groups}
    return (
        _flatten_arrays([result.rounds for result in replicates], axes, swept_values),
        _flatten_arrays([result.groups for result in replicates], group_axes, swept_values),
    )


def _flatten_arrays(
    replicates: list[Arrays], axes: dict[str, Any], swept_values: Mapping[str, Any]
) -> pd.DataFrame:
    """Return a table with a row for each combination of the labels in `axes`."""
    indexes = np.indices([len(axis) for axis in axes.values()]).reshape(len(axes), -1)
    keys = {
        name: pd.Index(axis)[axis_indexes]
        for (name, axis), axis_indexes in zip(axes.items(), indexes, strict=True)
    }
    columns = {
        name: np.concatenate([arrays[name] for arrays in replicates], 1).ravel()
        for name in replicates[0]
    }
    group = {"group": keys.pop("group")} if "group" in keys else {}
    return pd.DataFrame({**keys, **swept_values, **group, **columns}, copy=False)


def _gather_cell(plan: ExecutionPlan, index: int, job_results: dict[Job, JobResult]) -> Results:
    """Return the results of the cell at `index`, and remove its jobs from `job_results`."""
    context = plan.get_context(index)
    replicates = [job_results.pop((index, number)) for number in range(context.replicate_count)]
    model_name = _describe_model(plan).get("model")
    return build_results(context, replicates, plan.cells[index].values, model_name)


def _gather_sweep(
    plan: ExecutionPlan, job_results: dict[Job, JobResult], failures: dict[int, JobFailure]
) -> Results:
    """Join the results of all cells, except for each cell that has a failed replicate."""
    if len(failures) == len(plan.cells):
        raise _create_sweep_error(failures[0])
    cell_results, cell_records = [], list[dict[str, Any]]()
    for index, cell in enumerate(plan.cells):
        if index not in failures:
            cell_results.append(results := _gather_cell(plan, index, job_results))
            shared_keys = "format_version", "date", "versions"
            record = {key: value for key, value in results.record.items() if key not in shared_keys}
            cell_records.append({"values": cell.values} | record)
    failure_records = [
        {"values": plan.cells[index].values} | failures[index].to_record()
        for index in sorted(failures)
    ]
    record = {
        "format_version": FORMAT_VERSION,
        "date": get_date(),
        "scenario": _fill_defaults(plan.settings, [cell["scenario"] for cell in cell_records]),
        "versions": plan.versions,
        "swept": {
            key: list(dict.fromkeys(cell.values[key] for cell in plan.cells))
            for key in plan.swept_keys
        },
        "cells": cell_records,
        "failures": failure_records,
        **serialize_notes(_collect_sweep_notes(cell_records, failure_records)),
        **_describe_model(plan),
    }

    def concatenate_tables(name: str) -> Any:
        """Return the table `name` of all cells, or None if no cell has it."""
        tables = [table for cell in cell_results if (table := getattr(cell, name)) is not None]
        return pd.concat(tables, ignore_index=True) if tables else None

    return Results(
        record=cast(RunRecord, record), **{name: concatenate_tables(name) for name in TABLE_NAMES}
    )


def _describe_model(plan: ExecutionPlan) -> ConditionalEntries:
    """Return the record's `model` entry, which only a run with a subclass has."""
    return {"model": format_model_name(plan.model_factory)} if plan.model_factory else {}


def _create_sweep_error(failure: JobFailure) -> Exception:
    """Return the exception for a sweep in which every cell failed, the first with `failure`."""
    message = f"Every cell failed. {failure.message}"
    if not failure.input_error:
        return MemoryError(message) if failure.is_out_of_memory else RuntimeError(message)
    error = InputError(message)
    error.key = failure.input_error.key  # set afterwards, since `message` already names it
    return error


def _fill_defaults(settings: dict[str, Any], cells: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a sweep's `settings`, with None for a default that differs between its `cells`."""
    counts = {cell["replicates"] for cell in cells}
    replicate_count = settings["replicates"] or (counts.pop() if len(counts) == 1 else None)
    decision_maker = settings["decision_maker"]
    if any(cell["decision_maker"]["noise"] != decision_maker["noise"] for cell in cells):
        decision_maker = decision_maker | {"noise": None}
    return settings | {"replicates": replicate_count, "decision_maker": decision_maker}


def _collect_sweep_notes(cells: list[dict[str, Any]], failures: list[dict[str, Any]]) -> list[str]:
    """Return the failures, the notes that all cells share, and one warning that only some have."""
    notes = [
        f"Failed with {format_cell(entry['values'])}: {entry['message']}" for entry in failures
    ]
    notes[:1] = map(WarningNote, notes[:1])
    shared_notes = set.intersection(*(set(cell["notes"]) for cell in cells))
    notes += [note for note in deserialize_notes(cells[0]) if note in shared_notes]
    notes += [
        WarningNote(f"With {format_cell(cell['values'])}: {warning}")
        for cell in cells
        for warning in cell["warnings"]
        # A setting that only some cells use is not an unused one.
        if warning not in shared_notes and warning not in cell["unused_settings"]
    ][:1]
    if any(set(cell["notes"]) != shared_notes for cell in cells):
        notes.append("Some cells have further notes, in run.json.")
    return notes
