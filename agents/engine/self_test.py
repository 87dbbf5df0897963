"""A small round on synthetic agents, by which a backend is checked against the CPU."""

from functools import partial

import numpy as np

from fairveil.agents.actions.cost_coefficients import CostCoefficients
from fairveil.agents.actions.unconstrained.kernel import UnconstrainedKernel
from fairveil.agents.engine.backend import Backend
from fairveil.agents.engine.callbacks import UserCallbacks
from fairveil.agents.engine.cpu import CpuBackend
from fairveil.agents.engine.rng import compute_round_key
from fairveil.agents.network import Network
from fairveil.agents.parameters import RoundParameters
from fairveil.agents.round import RoundRunner
from fairveil.agents.scheduler import StageScheduler
from fairveil.agents.stages.policy import EXPECTED, USER_DEFINED

GROUP_SIZES = np.array([700, 1300])
MAX_DIFFERING_AGENTS = 5  # devices round differently, which can change a few decisions


def is_consistent_with_cpu(
    backend: Backend, callbacks: UserCallbacks, candidate_count: int
) -> bool:
    """Return whether `backend` gives the CPU's statistics. One that cannot run raises its error."""
    rng, size = np.random.default_rng(0), int(GROUP_SIZES.sum())
    believed = rng.uniform(-0.5, 0.5, (candidate_count, len(GROUP_SIZES)))
    coefficients = CostCoefficients.from_kappa("quadratic", np.full(len(GROUP_SIZES), 8.0), 1.0)
    parameters = RoundParameters(
        believed, believed[0], coefficients, 0.1, improvement=0.5, learning_rate=0.5,
        policy=callbacks.policy, update=callbacks.update,
    )  # fmt: skip
    scores = rng.normal(size=size)
    columns = {
        "score": scores,
        "qualification": scores,
        "beliefs": rng.dirichlet(np.ones(candidate_count), size).T,
        "policy": np.where(callbacks.policy and np.arange(size) % 2, USER_DEFINED, EXPECTED),
    }
    results = []
    for device in (CpuBackend(), backend):
        scheduler = StageScheduler(device, GROUP_SIZES, parameters)
        for name, values in columns.items():
            scheduler.get_writable(name)[...] = device.xp.asarray(values)
        network = partial(Network, np.zeros(size + 1, "i8"), np.empty(0, "u4"))
        runner = RoundRunner(UnconstrainedKernel(scheduler), network)
        results.append(runner.run_round(compute_round_key(0, 0, 1)).values)
    return np.allclose(results[0], results[1], rtol=1e-3, atol=MAX_DIFFERING_AGENTS, equal_nan=True)
