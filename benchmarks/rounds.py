"""Throughput of the round: against the baseline, under other settings, and by population size."""

import gc
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import baseline
import commands
import numpy as np
import pandas as pd
import psutil

import fairveil

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import reference

CANDIDATES = ("none", "dp", "eo", "pp")
ROUNDS = 40
REPEAT_COUNTS = {"cpu": 5, "gpu": 2}  # timings vary little on a GPU
MAX_ROWS = 10**6  # further agents are copies of these rows
MAX_NETWORK_SIZE = 10**7  # a network is generated on the host
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "x86-64-v3",
    "NUMBA_CPU_FEATURES": "",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}
BYTES_PER_AGENT_ROUND = 49  # a default round reads 24 and writes 25
LARGE_NETWORK_SCRIPT = """
import fairveil
changes = {"population.size": 10**7, "agents.network": 8}
fairveil.StrategicModel("gaussian", rng=0, backend="cpu", **changes).step()
"""


def overshoot_best_response(score, best, reach, beliefs, thresholds, count):
    """Return 110% of the best response, as an example of a user's policy."""
    return 1.1 * best


def apply_bayes_rule(belief, likelihood, rate):
    """Return the unnormalised posterior, as an example of a user's belief update."""
    return belief * likelihood


def build_heterogeneous_settings(sigma: float) -> dict:
    """Return settings with per-agent rates, and lognormal cost weights with this `sigma`."""
    return {
        "agents.cost.weight": {"lognormal": [8, sigma]},
        "agents.belief.rate": {"uniform": [0.1, 0.9]},
    }


TEN_GROUPS = {f"g{n}": {"mean": [0.1 * n - 0.45] * 3} for n in range(10)}
INTERACTIONS = {
    "8 neighbours": {"agents.network": 8},
    "turnover 0.2": {"agents.turnover": 0.2},
    "capacity 0.3": {"decision_maker.capacity": 0.3},
    "outcomes": {"agents.outcomes": {"success": 0.05, "failure": -0.1}},
}
SETTINGS = {
    "2 candidates": {"agents.belief.candidates": ["none", "dp"]},
    "16 candidates": {
        "agents.belief.candidates": [*CANDIDATES, *(f"dp@{n / 50}" for n in range(1, 13))]
    },
    "10 groups": {"population.gaussian.groups": TEN_GROUPS},
    "noise 0": {"decision_maker.noise": 0},
    "noise 0.01": {"decision_maker.noise": 0.01},
    "cost weight 0.5": {"agents.cost.weight": 0.5},
    "noise 0.01, weight 0.5": {"decision_maker.noise": 0.01, "agents.cost.weight": 0.5},
    "noise 0.0001, weight 0.001": {"decision_maker.noise": 1e-4, "agents.cost.weight": 1e-3},
    "distance cost, weight 2": {"agents.cost": {"shape": "distance", "weight": 2}},
    "shared beliefs": {"agents.belief.shared": True},
    "carry-over 0.5": {"agents.carryover": 0.5},
    "forgetting": {"agents.belief.forgetting": 0.05},
    "own costs (σ 0.5) and rates": build_heterogeneous_settings(0.5),
    "own costs (σ 1) and rates": build_heterogeneous_settings(1),
    "four policies": {
        "agents.policy": dict.fromkeys(["expected", "likeliest", "worst_case", "never"], 1)
    },
    "a user's policy": {"agents.policy": overshoot_best_response},
    "a user's update": {"agents.belief.update": apply_bayes_rule},
    "strategic training": {"decision_maker.training": "strategic"},
    "retraining, with its refits": {"decision_maker.training": "retrain"},
    **{name: {"regime": name} for name in ("unconstrained", "public", "private", "rawlsian")},
}


def build_baseline_scenario(size: int) -> dict:
    """Return a scenario of `size` agents with the baseline's population and thresholds.

    The baseline's noise and cost are per unit of score, so they are converted to units of sd.
    """
    score, latent, group = baseline.generate_population(min(size, MAX_ROWS))
    sd = float(score.std(dtype="f8"))
    thresholds = {
        name: {"0": by_group[0], "1": by_group[1]} if name != "none" else by_group[0]
        for name, by_group in zip(CANDIDATES, baseline.THRESHOLDS, strict=True)
    }
    frame = pd.DataFrame({"score": score, "label": latent >= 0, "group": group.astype(int)})
    roles = {"score": "score", "label": "label", "favourable": True, "group": "group"}
    return {
        "population": {"data": frame} | roles | ({"size": size} if size > MAX_ROWS else {}),
        "decision_maker": {"thresholds": thresholds, "noise": baseline.NOISE / sd},
        "agents": {"cost": {"weight": 2 * baseline.QUADRATIC_COST * sd**2}},
    }


def measure_throughput(model: fairveil.StrategicModel) -> float:
    """Return agent-rounds per second over `ROUNDS` steps, including computing every measure."""
    start = time.perf_counter()
    for _ in range(ROUNDS):
        model.step()
    model.history.compute_measures()
    model.history.compute_group_measures(CANDIDATES)
    return ROUNDS * model.replicate.size / (time.perf_counter() - start)


def measure_baseline_throughput(implementation: str, size: int) -> float:
    """Return the agent-rounds per second of a baseline `implementation`, in a new process."""
    # By default, JAX preallocates most of the GPU's memory.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, baseline.__file__, implementation, str(size)]
    return float(subprocess.check_output(command, env=environment))


def measure_relative_throughput(scenario: str, changes: dict, size: int, backend: str) -> float:
    """Return the throughput with `changes` over that without, as a median of three ratios."""

    def measure_with(overrides: dict) -> float:
        overrides = {"backend": backend, "population.size": size} | overrides
        return measure_throughput(fairveil.StrategicModel(scenario, rng=0, **overrides))

    return statistics.median(measure_with(changes) / measure_with({}) for _ in range(3))


def measure_gpu_bandwidth() -> float:
    """Return the bytes read and written per second by a copy on the GPU."""
    import cupy
    from cupyx.profiler import benchmark

    source, target = cupy.zeros((2, 2**28), "f4")
    return 2 * source.nbytes / benchmark(cupy.copyto, (target, source), n_repeat=20).gpu_times.min()


def compute_max_utility_loss(model: fairveil.StrategicModel, sample_size: int = 500) -> float:
    """Return the most utility that a sampled agent's next response loses against brute force."""
    applicants, parameters, max_loss = model.applicants, model.applicants.terms, 0.0
    for agent in np.linspace(0, applicants.size - 1, sample_size, dtype=int).tolist():
        group = int(agent >= applicants.group_sizes[0])
        score = float(applicants.score[agent])
        beliefs = np.array(applicants.beliefs[:, agent].tolist())
        weight = 2 * parameters.cost_coefficients.quadratic[group]
        thresholds = parameters.believed[:, group]
        arguments = score, beliefs, thresholds, parameters.noise, "quadratic", weight
        actual = reference.compute_utility(score + applicants.get_next_gain(agent), *arguments)
        max_loss = max(max_loss, reference.find_local_maxima(*arguments)[1][0] - actual)
    return max_loss


def compare_throughputs(
    title: str, scenario: dict, implementations: tuple[str, ...], size: int, backend: str
) -> tuple[fairveil.StrategicModel, float]:
    """Print the throughput of fairveil and of each of the baseline's `implementations`.

    Their runs are interleaved, so that changes in machine load affect them equally. Return
    fairveil's last model and its median throughput.
    """
    throughputs = {name: [] for name in ("fairveil", *implementations)}
    for _ in range(REPEAT_COUNTS[backend]):
        model = fairveil.StrategicModel(scenario, rng=0, backend=backend)
        if "network" in implementations:  # build it before timing, as the baseline does
            model.applicants.network  # noqa: B018
        throughputs["fairveil"].append(measure_throughput(model))
        for name in implementations:
            throughputs[name].append(measure_baseline_throughput(name, size))
    median = statistics.median(throughputs["fairveil"])
    print(f"  {title}, {size:,} agents")
    for name, values in throughputs.items():
        span = f"{min(values) / 1e6:.1f} to {max(values) / 1e6:.1f}"
        speedup = f"fairveil is {median / max(values):.1f}x its best" * (name in implementations)
        print(f"    {name:12}{statistics.median(values) / 1e6:9.1f}  ({span})  {speedup}")
    return model, median


def compare_with_baseline(size: int, backend: str) -> None:
    """Compare fairveil with the baseline for free moves, feasible moves and a network."""
    free, feasible = (
        build_baseline_scenario(size),
        {"population": {"dataset": "adult", "size": size}},
    )
    network = free | {"agents": free["agents"] | {"network": {"homophily": 0}}}
    array_library = "cupy" if backend == "gpu" else "numpy"
    print("\nThe pfa round, in million agent-rounds a second")
    model, throughput = compare_throughputs(
        "Free moves", free, ("jax", array_library), size, backend
    )
    print(f"    largest utility loss against brute force: {compute_max_utility_loss(model):.1e}")
    if backend == "gpu":
        share = throughput * BYTES_PER_AGENT_ROUND / measure_gpu_bandwidth()
        print(f"    share of the memory's bandwidth: {share:.0%}")
    compare_throughputs("Feasible moves on Adult", feasible, ("constrained",), size, backend)
    if size > MAX_NETWORK_SIZE:
        size = MAX_NETWORK_SIZE
        network["population"] = build_baseline_scenario(size)["population"]
    compare_throughputs("8 neighbours", network, ("network",), size, backend)


def compare_under_avx2(size: int, backend: str) -> None:
    """Run `compare_with_baseline` on the CPU with AVX2 only, whatever `backend` is.

    Compilers select their instruction set at startup, so this needs a new process.
    """
    print("\nWith Numba and JAX limited to AVX2")
    command = [sys.executable, "-c", f"import rounds; rounds.compare_with_baseline({size}, 'cpu')"]
    subprocess.run(
        command, cwd=Path(__file__).parent, env=os.environ | AVX2_ENVIRONMENT, check=True
    )


def compare_interactions(size: int, backend: str) -> None:
    """Print the relative throughput of each of `INTERACTIONS`, and a large network's memory."""
    print(f"\nInteractions among {size:,} agents: throughput over the default's")
    for name, changes in INTERACTIONS.items():
        free, feasible = (
            measure_relative_throughput(scenario, changes, size, backend)
            for scenario in ("gaussian", "adult")
        )
        print(f"  {name:14} {free:.2f} free, {feasible:.2f} feasible")
    if backend == "cpu":
        command = [sys.executable, "-c", LARGE_NETWORK_SCRIPT]
        output = subprocess.check_output(
            [sys.executable, "-c", commands.PEAK_MEMORY_SCRIPT, *command]
        )
        peak_bytes = commands.parse_max_rss(output)
        print(f"  10,000,000 agents with 8 neighbours peak at {peak_bytes / 1e9:.2f} GB")


def compare_settings(size: int, backend: str) -> None:
    """Print the relative throughput of each of `SETTINGS`."""
    print(f"\nThe gaussian scenario, {size:,} agents, by setting: throughput over the default's")
    for name, changes in SETTINGS.items():
        print(f"  {name:30}{measure_relative_throughput('gaussian', changes, size, backend):6.2f}")


def measure_scaling(max_size: int, backend: str) -> None:
    """Print the time to build a model and to step it, for up to `max_size` agents."""
    print("\nThe pfa regime: building the model, and a step")
    cases = [("gaussian", size) for size in (1000, 100_000, 10**7, min(max_size, 10**8))]
    for name, size in [*cases, ("adult", max_size)]:
        gc.collect()
        initial_rss, start = psutil.Process().memory_info().rss, time.perf_counter()
        model = fairveil.StrategicModel(name, rng=0, backend=backend, population={"size": size})
        build_seconds = time.perf_counter() - start
        step_ms = 1e3 * size / measure_throughput(model)
        agent_bytes = (psutil.Process().memory_info().rss - initial_rss) / size
        memory = f", {agent_bytes:.0f} bytes an agent" * (size == max_size and backend == "cpu")
        print(f"  {name:9}{size:>14,} agents: {build_seconds:6.2f} s, {step_ms:8.3f} ms{memory}")
        del model
