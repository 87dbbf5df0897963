"""Selection of a run's backend. `auto` selects a GPU only if it passes a self-test."""

from typing import NamedTuple, get_args

from fairveil.agents.engine.backend import Backend, BackendName, find_gpu_problem
from fairveil.agents.engine.callbacks import UserCallbacks
from fairveil.agents.engine.cpu import CpuBackend
from fairveil.agents.engine.self_test import is_consistent_with_cpu
from fairveil.mechanisms.errors import InputError, suggest_choice
from fairveil.mechanisms.runtime.cache import LruCache
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.memory_estimate import check_memory

# Below this, the CPU finishes a default run in about the time that CUDA takes to start.
MIN_AGENTS_FOR_GPU = 1_000_000

_self_test_errors = LruCache(8)  # by the user's callbacks: the failure, or "" for none


class BackendSelection(NamedTuple):
    """A backend, with a warning if it is a fallback from a GPU that was found but is unusable."""

    backend: Backend
    fallback_warning: str = ""


def check_backend(backend: str) -> None:
    """Raise `InputError` if `backend` is unknown, or is "gpu" and no GPU is available."""
    if backend not in (valid_names := get_args(BackendName)):
        raise InputError(
            f"{backend!r} is unknown.", key="backend", hint=suggest_choice(backend, valid_names)
        )
    if backend == "gpu" and (problem := find_gpu_problem()):
        raise InputError(
            f"no GPU can be used: {problem}.", key="backend", hint="Use the 'cpu' backend."
        )


def select_backend(
    backend: str, context: ScenarioContext, agent_count: int, candidate_count: int
) -> BackendSelection:
    """Create the backend that the name `backend` selects for a run of this size.

    If the GPU fails its self-test or lacks the memory, "auto" falls back to the CPU and "gpu"
    raises `InputError`.
    """
    check_backend(backend)
    if backend == "cpu" or (
        backend == "auto" and (agent_count < MIN_AGENTS_FOR_GPU or find_gpu_problem())
    ):
        return BackendSelection(CpuBackend())
    settings = context.scenario.agents
    callbacks = UserCallbacks.from_functions(settings.user_policy, settings.belief.update)
    try:
        if failure := _self_test_errors.get_or_compute(
            callbacks, lambda: _run_self_test(callbacks, candidate_count)
        ):
            raise InputError(
                f"the GPU cannot be used: {failure}.", key="backend", hint="Use the 'cpu' backend."
            )
        check_memory(gpu_backend := _create_gpu_backend(), context, agent_count, candidate_count)
    except InputError as error:
        if backend == "gpu":
            raise
        cause = failure or error.reason.rstrip(".")
        return BackendSelection(
            CpuBackend(), f"The rounds ran on the CPU, and not on the GPU: {cause}."
        )
    return BackendSelection(gpu_backend)


def _create_gpu_backend() -> Backend:
    """Create a `GpuBackend`, importing the optional CUDA libraries only now."""
    from fairveil.agents.engine.gpu import GpuBackend

    return GpuBackend()


def _run_self_test(callbacks: UserCallbacks, candidate_count: int) -> str:
    """Compare a round on the GPU with the CPU's, and return the failure, or "" if they agree."""
    try:
        return (
            ""
            if is_consistent_with_cpu(_create_gpu_backend(), callbacks, max(candidate_count, 2))
            else "a trial round differed from the CPU's"
        )
    except Exception as error:  # the driver, NVRTC and the compilers share no base class
        cause = " ".join(str(error.__cause__ or error).split())[:300].rstrip(".")
        return f"a trial round failed ({cause})"
