"""Transfer of a plan to worker processes, which run its jobs in batches."""

from collections.abc import Callable
from importlib.metadata import version
from platform import python_version

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.runtime.cache import LruCache
from fairveil.simulation.execution.job_result import Job, JobFailure, JobResult
from fairveil.simulation.execution.plan import ExecutionPlan
from fairveil.simulation.results.io import PACKAGES

CompletedJob = tuple[Job, JobResult | JobFailure]
VersionChecker = Callable[[], list[str]]

MAX_BATCH_SIZE = 8
MAX_AGENT_ROUNDS_PER_BATCH = 20_000_000

_plan_cache = LruCache(2)  # a worker unpickles a plan once, and reuses its fits between batches


def compute_batch_size(plan: ExecutionPlan, job_count: int, worker_count: int) -> int:
    """Return the number of jobs to send at once, leaving each worker at least four batches."""
    size_limit = MAX_AGENT_ROUNDS_PER_BATCH // plan.max_agent_rounds
    return max(1, min(MAX_BATCH_SIZE, size_limit, job_count // (4 * worker_count)))


def serialize_plan(plan: ExecutionPlan) -> bytes:
    """Pickle `plan`. Functions and classes from a notebook or `__main__` are sent by value."""
    import cloudpickle

    return cloudpickle.dumps(plan)


def run_batch(plan_id: str, pickled_plan: bytes, batch: list[Job]) -> list[CompletedJob]:
    """Run the jobs in `batch`. `pickled_plan` is read only if `plan_id` is not cached here."""
    import cloudpickle

    plan = _plan_cache.get_or_compute(plan_id, lambda: cloudpickle.loads(pickled_plan))
    return [(job, plan.run_job(job)) for job in batch]


def make_version_checker(client_versions: dict[str, str]) -> VersionChecker:
    """Return a function that lists how a worker's versions differ from `client_versions`.

    It is pickled by value and refers to nothing in fairveil, which the worker may lack.
    """
    package_names = PACKAGES

    def list_mismatches() -> list[str]:
        """Describe each package whose version in this process is incompatible."""
        mismatches = []
        for name in ("python", *package_names):
            try:
                installed = python_version() if name == "python" else version(name)
            except ImportError:
                installed = "missing"
            # Pickles are compatible across the patch releases of a library.
            part_count = None if name == "fairveil" else 2
            if installed.split(".")[:part_count] != client_versions[name].split(".")[:part_count]:
                mismatches.append(f"{name} is {installed} there and {client_versions[name]} here")
        return mismatches

    return list_mismatches


def check_versions(mismatches: list[str]) -> None:
    """Raise `InputError` if a worker reported any version `mismatches`."""
    if mismatches:
        raise InputError(
            f"a worker has other versions: {', '.join(mismatches)}.",
            key="scheduler",
            hint="Install the same on all.",
        )
