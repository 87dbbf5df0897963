"""Execution of jobs in this process, and in worker processes when those would shorten the run.

A worker takes seconds to start. This process runs jobs meanwhile and never waits for a worker that
is still starting, so a run with more workers is not slower than a run with one.

`joblib.Parallel` is not used, for four reasons. It starts its workers however short the run is, and
leaves the calling process idle. One killed worker aborts all remaining jobs. Its workers outlive a
parent that is killed. It reports progress by job, not by round. Each worker here is instead a
one-process pool of loky, which is joblib's backend.
"""

import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import ExitStack
from typing import Any

import psutil

from fairveil.mechanisms.runtime.threads import get_thread_count
from fairveil.simulation.execution import serialization
from fairveil.simulation.execution.job_result import Job
from fairveil.simulation.execution.plan import ExecutionPlan
from fairveil.simulation.execution.serialization import CompletedJob

# Workers start only if all three limits are met.
MIN_ELAPSED_SECONDS = 1.0  # the first jobs are slow, since they fit what later jobs share
MIN_REMAINING_SECONDS = 4.0
MAX_CPU_UTILISATION = 0.75  # the share of all cores that this process's threads use
THREAD_COUNT_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"


def run_locally(
    plan: ExecutionPlan, jobs: list[Job], process_count: int, report_rounds: Callable[[int], Any]
) -> Generator[CompletedJob]:
    """Run `jobs` in at most `process_count` processes, and yield each as it completes.

    `report_rounds` receives the number of rounds that this process has just simulated.
    """
    with ExitStack() as stack:
        executor = _LocalExecutor(plan, deque(jobs), min(process_count, len(jobs)), stack)

        def report_and_dispatch(round_count: int) -> None:
            """Report progress, and give idle workers their next batches."""
            report_rounds(round_count)
            executor.dispatch_batches(round_count)

        callback = report_and_dispatch if process_count > 1 else report_rounds
        while executor.pending_jobs or executor.active_futures:
            if executor.pending_jobs:
                job = executor.pending_jobs.popleft()
                yield job, plan.run_job(job, callback)
            else:
                wait(executor.active_futures, return_when=FIRST_COMPLETED)
            yield from executor.collect_completed_jobs()


class _LocalExecutor:
    """A job queue. Workers pop from its far end, so they share few splits with this process."""

    def __init__(
        self, plan: ExecutionPlan, pending_jobs: deque[Job], process_count: int, stack: ExitStack
    ) -> None:
        self.pending_jobs, self._plan = pending_jobs, plan
        self._process_count, self._stack = process_count, stack
        self._workers: list[_WorkerProcess] = []
        self._start_times: tuple[float, float] | None = None  # wall-clock and CPU seconds
        self._timed_rounds = 0
        self._remaining_rounds = sum(plan.rounds_per_job[cell] for cell, _ in pending_jobs)

    @property
    def active_futures(self) -> list[Future]:
        """The futures of the batches that were submitted and not yet collected."""
        return [
            future for worker in self._workers for future, batch in worker.batches.items() if batch
        ]

    def dispatch_batches(self, round_count: int) -> None:
        """Count `round_count` more rounds, start workers if useful, and submit batches to them."""
        if not self._workers and self.pending_jobs and self._should_start_workers(round_count):
            self._start_workers()
        jobs = self.pending_jobs
        for worker in self._workers:
            while jobs and worker.can_accept_batch(len(jobs) > 4 * self._process_count):
                size = serialization.compute_batch_size(self._plan, len(jobs), self._process_count)
                worker.submit_batch([jobs.pop() for _ in range(size)])

    def collect_completed_jobs(self) -> Iterator[CompletedJob]:
        """Yield the jobs that workers have completed, and requeue those of a dead worker."""
        for worker in self._workers:
            for future in [future for future in worker.batches if future.done()]:
                batch = worker.batches.pop(future)
                try:
                    yield from future.result()
                except BrokenExecutor:  # the worker was killed, for example when out of memory
                    self.pending_jobs.extend(batch)
                    worker.is_dead = True

    def _should_start_workers(self, round_count: int) -> bool:
        """Return whether workers would shorten the run, judging by the rounds timed so far.

        Timing starts after the first round, which may include compilation.
        """
        self._remaining_rounds -= round_count
        if not self._start_times:
            self._start_times = time.monotonic(), time.process_time()
            return not MIN_REMAINING_SECONDS
        self._timed_rounds += round_count
        elapsed_seconds = time.monotonic() - self._start_times[0]
        cpu_seconds = time.process_time() - self._start_times[1]
        remaining_seconds = elapsed_seconds * self._remaining_rounds / self._timed_rounds
        return (
            elapsed_seconds > MIN_ELAPSED_SECONDS
            and remaining_seconds > MIN_REMAINING_SECONDS
            and cpu_seconds < MAX_CPU_UTILISATION * elapsed_seconds * get_thread_count()
        )

    def _start_workers(self) -> None:
        """Start the workers, and divide the cores among all processes."""
        from threadpoolctl import threadpool_limits

        # Idle BLAS and OpenMP threads spin, so they would slow the other processes.
        thread_limit = max(1, get_thread_count() // self._process_count)
        self._stack.enter_context(threadpool_limits(thread_limit))
        plan_id, pickled_plan = uuid.uuid4().hex, serialization.serialize_plan(self._plan)
        for _ in range(self._process_count - 1):
            self._workers.append(worker := _WorkerProcess(plan_id, pickled_plan, thread_limit))
            self._stack.callback(worker.shut_down)


class _WorkerProcess:
    """One worker. It receives the plan through a pipe, so no rows are written to disk."""

    def __init__(self, plan_id: str, pickled_plan: bytes, thread_limit: int) -> None:
        from joblib.externals.loky import ProcessPoolExecutor

        environment = dict.fromkeys(THREAD_COUNT_VARIABLES, str(thread_limit))
        self._pool = ProcessPoolExecutor(
            1, initializer=_start_parent_watchdog, initargs=(os.getpid(),), env=environment
        )
        self._plan_id, self.is_dead = plan_id, False
        self._startup = self._pool.submit(serialization.run_batch, plan_id, pickled_plan, [])
        self.batches: dict[Future, list[Job]] = {self._startup: []}

    def can_accept_batch(self, may_queue: bool) -> bool:
        """Return whether the worker is idle, or has only one batch and `may_queue` another."""
        active_count = sum(not future.done() for future in self.batches)
        return self._startup.done() and not self.is_dead and active_count <= may_queue

    def submit_batch(self, batch: list[Job]) -> None:
        """Send `batch` to the worker. If it is dead, the batch gets a failed future."""
        try:
            future = self._pool.submit(serialization.run_batch, self._plan_id, b"", batch)
        except BrokenExecutor as error:
            (future := Future()).set_exception(error)
            self.is_dead = True
        self.batches[future] = batch

    def shut_down(self) -> None:
        """Kill the process without waiting for its batches."""
        self._pool.shutdown(kill_workers=True)


def _start_parent_watchdog(parent_pid: int) -> None:
    """Exit this worker when `parent_pid` ends, since a killed parent cannot shut it down."""

    def poll_parent() -> None:
        """Block while the parent is alive, then exit the process."""
        while os.getppid() == parent_pid and psutil.pid_exists(parent_pid):
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()
