"""Execution of jobs on a Dask cluster."""

import logging
import time
import uuid
import warnings
from collections.abc import Generator
from concurrent.futures import CancelledError
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any

from fairveil.mechanisms.errors import InputError
from fairveil.simulation.execution import serialization
from fairveil.simulation.execution.job_result import Job, JobFailure, JobResult
from fairveil.simulation.execution.plan import ExecutionPlan
from fairveil.simulation.execution.serialization import CompletedJob, VersionChecker

CONNECT_TIMEOUT_SECONDS, POLL_INTERVAL_SECONDS = 10, 2


def run_on_cluster(plan: ExecutionPlan, jobs: list[Job], address: str) -> Generator[CompletedJob]:
    """Run `jobs` through the scheduler at `address`, and yield each as it completes."""
    try:
        from distributed import Client
        from distributed.comm import CommClosedError
        from distributed.utils import silence_logging_cmgr
    except ImportError:
        raise InputError(
            "Dask is not installed.", key="scheduler", hint="The extra 'dask' brings it."
        ) from None
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach {address}: {error}", key="scheduler") from None

    with client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        try:
            yield from _DaskExecutor(client, plan, address).run_jobs(jobs)
        except (CancelledError, OSError) as error:
            if client.status == "running" and not isinstance(
                error, CancelledError | CommClosedError
            ):
                raise
            # Dask would log its attempts to reconnect as tracebacks.
            with silence_logging_cmgr(logging.CRITICAL):
                client.close()
            hint = " The same command goes on from the jobs that were saved."
            message = f"scheduler: {address} no longer answers."
            raise ConnectionError(message + hint * bool(plan.swept_keys)) from None


class _DaskExecutor:
    """The submitter of one plan's batches to a connected Dask client."""

    def __init__(self, client: Any, plan: ExecutionPlan, address: str) -> None:
        self._client, self._plan, self._address = client, plan, address
        self._version_checker = serialization.make_version_checker(plan.versions)

    def run_jobs(self, jobs: list[Job]) -> Generator[CompletedJob]:
        """Check the workers' versions, submit `jobs`, and yield each as it completes."""
        from distributed import KilledWorker

        client, plan_id, thread_count = self._client, uuid.uuid4().hex, self._wait_for_workers()
        for mismatches in client.run(self._version_checker).values():
            serialization.check_versions(mismatches)
        # A task rather than scattered data, so that it outlives the worker that holds it.
        pickled_plan = client.submit(
            bytes, serialization.serialize_plan(self._plan), key=f"plan-{plan_id}"
        )
        size = serialization.compute_batch_size(self._plan, len(jobs), thread_count)
        arguments = self._version_checker, plan_id, pickled_plan
        pending_batches = {
            client.submit(_run_batch, *arguments, batch, priority=-start, pure=False): batch
            for start in range(0, len(jobs), size)
            for batch in [jobs[start : start + size]]
        }
        completed_futures: SimpleQueue = SimpleQueue()
        for future in pending_batches:
            future.add_done_callback(completed_futures.put)
        while pending_batches:
            try:
                future = completed_futures.get(timeout=POLL_INTERVAL_SECONDS)
                batch = pending_batches.pop(future)
                yield from future.result()
            except Empty:
                self._wait_for_workers()
                continue
            except KilledWorker as error:  # every worker that tried this batch died
                if not self._plan.swept_keys:
                    raise
                yield from ((job, JobFailure.from_error(error)) for job in batch)
            future.release()

    def _wait_for_workers(self) -> int:
        """Block until the cluster has a worker, and return its total number of threads."""
        if not self._count_threads():
            logging.getLogger("fairveil").warning(
                "The scheduler at %s has no workers. Waiting for one: dask worker %s",
                *[self._address] * 2,
            )
        while not (thread_count := self._count_threads()):
            time.sleep(POLL_INTERVAL_SECONDS / 4)
        return thread_count

    def _count_threads(self) -> int:
        """Return the number of worker threads. Raise `ConnectionError` if disconnected."""
        if self._client.status != "running":
            raise ConnectionError
        return int(sum(self._client.nthreads().values()))


def _run_batch(
    version_checker: VersionChecker, plan_id: str, pickled_plan: bytes, batch: list[Job]
) -> list[CompletedJob]:
    """Run `batch` on a worker, which may have joined after the first version check."""
    from distributed import get_worker

    serialization.check_versions(version_checker())
    address = get_worker().address
    return [
        (job, _add_worker_address(result, address) if isinstance(result, JobResult) else result)
        for job, result in serialization.run_batch(plan_id, pickled_plan, batch)
    ]


def _add_worker_address(result: JobResult, address: str) -> JobResult:
    """Return a copy of `result` whose `ran_on` entry names the worker at `address`."""
    ran_on = result.facts["ran_on"] | {"worker": address}
    return replace(result, facts=result.facts | {"ran_on": ran_on})
