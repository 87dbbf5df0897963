"""Generated CUDA kernels: compiled by NVRTC, emulated on the host, and run on any GPU."""

import ctypes
import math
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from builders import THRESHOLDS, make_round_runner
from lattices import make_lattice_scenario, make_lattice_table

import fairveil
from fairveil.agents.engine.callbacks import UserCallbacks
from fairveil.agents.engine.cpu import CpuBackend
from fairveil.agents.engine.cuda_transpiler import NUMBER, CudaTranspiler
from fairveil.agents.engine.layout import MAX_CANDIDATES, SCRATCH_ROWS
from fairveil.agents.engine.rng import compute_round_key
from fairveil.agents.engine.self_test import is_consistent_with_cpu
from fairveil.agents.network import Network
from fairveil.agents.state import FIELDS
from fairveil.simulation.backend_selection import BackendSelection

cupy = pytest.importorskip("cupy")
gpu = pytest.importorskip("fairveil.agents.engine.gpu")
cuda_codegen = gpu.cuda_codegen

MARGIN, MIN_CANDIDATES = np.float64(0.01), 3


def scale_value(value, factor=0.5, floor=0):
    return max(value * factor, floor, -1)


def overshoot_threshold(score, best, reach, beliefs, thresholds, count):
    """Return a gain, using many constructs that `cupyx.jit` itself rejects."""
    shortfall: float = 0
    for m in range(count - 1, -1, -1):
        shortfall += beliefs[m] * (thresholds[m] - score)
    gain1 = 1.1 * best + MARGIN * math.sqrt(abs(shortfall))
    if 0.0 < shortfall < reach and not count < MIN_CANDIDATES:
        gain1 += scale_value(shortfall, floor=0.01) + scale_value(MARGIN, 0.1)
    while gain1 > reach + 1e-3:
        gain1 /= 2
    return min(gain1, reach)


# A callback without a source file.
exec("""
from numpy import exp
def sharpen_belief(belief, likelihood, rate):
    return belief * exp(rate * likelihood) * likelihood**2 * (5 // 2 - np.log(1.0))
""")
sharpen_belief = globals()["sharpen_belief"]

ROUND_SETTINGS = {
    "default": {},
    "carryover": {"noise": 0, "carryover": 0.5},
    "distance cost": {"noise": 0.01, "shape": "distance", "weight": 2.0},
    "shared evidence": {"shared": True, "learning_rate": 0.01},
    "heterogeneous": {"is_heterogeneous": True, "forgetting": 0.1, "expected_counts": True},
    "dynamics": {
        "trust": 0.5,
        "random_acceptance": 0.1,
        "outcomes": (0.05, -0.1),
        "qualification_slope": 2,
        "turnover": (0.5, 0.1),
    },
    "capacity": {"capacity": 0.3},
    "capacity with ties": {"capacity": 0.35, "noise": 0},
    "decline rules": {"declined_share": 0.2, "capacity": 0.3, "expected_counts": True},
    "callbacks": {
        "is_heterogeneous": True,
        "policy": overshoot_threshold,
        "update": sharpen_belief,
    },
}
ECONOMICS = {"exposure": "hours", "gain": 0.2, "loss": 0.3}
DECLINE_RULES = {
    "decline_if": ["debt > 80 * age", "hours < 4"],
    "economics": ECONOMICS,
    "random_acceptance": 0.1,
}
# The `decision_maker` and `agents.policy` of runs with constrained actions.
CONSTRAINED_SETTINGS = {
    "linear": ({"noise": 0.1}, {"expected": 2, "worst_case": 1}),
    "trees": ({"scorer": "boosting", "noise": 0}, {overshoot_threshold: 1, "expected": 1}),
    "several scorers": ({"enforce": "scorer"}, {"expected": 2, "worst_case": 1}),
    "rules": (DECLINE_RULES | {"noise": 0.1, "capacity": 0.4}, {"expected": 2, "worst_case": 1}),
}


def run_synthetic_round(size, backend, is_heterogeneous=False, declined_share=0, **parameters):
    """Run a round and its dynamics on `size` agents. Return the statistics and the scheduler."""
    rng = np.random.default_rng(0)
    sizes = [size // 3, size - size // 3]
    scores = np.concatenate([np.sort(rng.normal(-0.3, 0.6, count)) for count in sizes])
    defaults = {"learning_rate": 0.5, "improvement": 0.5, "qualification": rng.normal(scores, 0.5)}
    beliefs = rng.dirichlet(np.ones(4), size)
    runner = make_round_runner(
        scores, beliefs, THRESHOLDS, sizes=sizes, true=1, backend=backend, **defaults | parameters
    )
    if is_heterogeneous:
        columns = *rng.lognormal(size=(2, size)), rng.integers(5, size=size)
        for name, values in zip(("cost", "rate", "policy"), columns, strict=True):
            runner.scheduler.get_writable(name)[:] = backend.xp.asarray(values, FIELDS[name].dtype)
    if declined_share:
        is_declined = rng.random(size) < declined_share
        runner.scheduler.get_writable("ineligible")[:] = backend.xp.asarray(is_declined)
    runner.network = Network.from_homophily(np.array(sizes), 5, 0.9, rng)
    runner.save_initial_state()
    statistics = runner.run_round(compute_round_key(0, 0, 1))
    runner.apply_dynamics()
    return statistics.values, runner.scheduler


def assert_round_matches_cpu(size, backend, name):
    """Compare a round under `ROUND_SETTINGS[name]` on `backend` with the same on the CPU."""
    (cpu_statistics, cpu_scheduler), (statistics, scheduler) = (
        run_synthetic_round(size, device, **ROUND_SETTINGS[name])
        for device in (CpuBackend(), backend)
    )
    np.testing.assert_allclose(cpu_statistics, statistics, rtol=1e-4, atol=1e-4 * size)
    for column in ("accepted", "qualified", "move", "score", "qualification", "beliefs"):
        actual, expected = scheduler.read_column(column), cpu_scheduler.read_column(column)
        assert 1 - np.isclose(actual, expected, rtol=0, atol=1e-4).mean() <= 1e-4, column


def run_constrained_model(backend, size, name):
    """Return the group measures and trajectories of `CONSTRAINED_SETTINGS[name]`, with dynamics."""
    decision_maker, policy = CONSTRAINED_SETTINGS[name]
    model = fairveil.StrategicModel(
        make_lattice_scenario(make_lattice_table(), size=size),
        backend=BackendSelection(backend),
        decision_maker=decision_maker,
        agents={
            "carryover": 0.5,
            "turnover": 0.2,
            "outcomes": {"success": 0.05, "failure": -0.1},
            "network": 3,
            "cost": {"weight": {"lognormal": [2, 0.5]}},
            "belief": {"prior": "random"},
            "policy": policy,
        },
        trace={"agents": 300, "features": True},
    )
    model.run_model()
    measures = model.history.compute_group_measures(model.candidates)
    frame = pd.DataFrame({measure: values.ravel() for measure, values in measures.items()})
    return frame, model.trajectories


class RecordingBackend(CpuBackend):
    """The CPU backend, with the specification of each kernel that a GPU would have compiled."""

    def __init__(self):
        self.specifications = set()

    def prepare_launch(self, stages, values, callbacks):
        self.specifications.add(cuda_codegen.specify_kernel(stages, values, callbacks)[1])
        # Like a GPU's launch, the bound method cannot be updated.
        return super().prepare_launch(stages, values, callbacks).__call__


@cache
def record_constrained_model(name):
    """Return the CPU's results for 600 agents, and the specifications of its kernels."""
    backend = RecordingBackend()
    return run_constrained_model(backend, 600, name), backend.specifications


@cache
def compile_with_nvrtc(source):
    """Return the PTX, the binary and the log of compiling `source` for an H100."""
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy_backends.cuda.libs import nvrtc

    cupy_directory = Path(cupy.__file__).parent / "_core" / "include"
    include_directories = [
        cupy_directory,
        *(cupy_directory / "cupy/_cccl" / name for name in ("libcudacxx", "thrust", "cub")),
        find_nvidia_header_directory("cudart"),
    ]
    options = [
        *cuda_codegen.NVRTC_OPTIONS,
        "-arch=sm_90",
        "--ptxas-options=-v",
        "--device-as-default-execution-space",
        *(f"-I{directory}" for directory in include_directories),
    ]
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    return nvrtc.getPTX(program).decode(), nvrtc.getCUBIN(program), nvrtc.getProgramLog(program)


def assert_kernels_compile(specifications):
    """Check that each kernel compiles, and uses no float64, barrier or local memory."""
    assert specifications
    for specification in specifications:
        assembly, binary, log = compile_with_nvrtc(cuda_codegen.generate_source(specification))
        stage_names = " ".join(stage.function.__name__ for stage in specification.stages)
        assert len(binary) > 0, stage_names
        assert f".entry {cuda_codegen.ENTRY_POINT}" in assembly, stage_names
        assert ".f64" not in assembly, stage_names
        assert "bar.sync" not in assembly, stage_names
        assert " 0 bytes spill stores, 0 bytes spill loads" in log, stage_names
        # A callback may index its beliefs dynamically, which registers do not support.
        if not specification.callbacks.replacements:
            assert " 0 bytes stack frame" in log, stage_names


@pytest.mark.parametrize("name", ROUND_SETTINGS)
def test_unconstrained_kernels_compile_without_float64_or_spills(name):
    run_synthetic_round(9, backend := RecordingBackend(), **ROUND_SETTINGS[name])
    assert_kernels_compile(backend.specifications)


@pytest.mark.parametrize("name", ["default", *CONSTRAINED_SETTINGS])
def test_constrained_kernels_compile_without_float64_or_spills(name):
    if name == "default":
        backend = RecordingBackend()
        fairveil.StrategicModel("german", rng=0, backend=BackendSelection(backend)).step()
        assert_kernels_compile(backend.specifications)
    else:
        assert_kernels_compile(record_constrained_model(name)[1])


def test_all_scratch_rows_fit_between_two_lanes_of_a_thread():
    assert SCRATCH_ROWS + MAX_CANDIDATES <= cuda_codegen.WARP


class EmulatedBackend(CpuBackend):
    """A backend that compiles each launch's CUDA source in `build_directory`, for the host."""

    parts_per_tile = cuda_codegen.WARPS
    # Uninitialised scratch is filled with a pattern, so that no value survives between launches.
    COMPILER = (
        "g++", "-std=c++20", "-O0", "-fPIC", "-ftrivial-auto-var-init=pattern",
        f"-DTHREADS={cuda_codegen.THREADS}",
    )  # fmt: skip

    def __init__(self, build_directory):
        self._directory, self._functions = build_directory, {}
        self._header = shutil.copy(Path(__file__).with_name("cuda_on_host.h"), build_directory)
        subprocess.run([*self.COMPILER, "-x", "c++-header", self._header], check=True)

    def prepare_launch(self, stages, values, callbacks):
        arguments, specification = cuda_codegen.specify_kernel(stages, values, callbacks)
        # With the constants as runtime arguments, more launches share a library.
        specification = specification._replace(constants=())
        if specification not in self._functions:
            self._functions[specification] = self._compile_kernel(specification)

        def launch(tiles, key):
            c_arguments = [
                ctypes.c_void_p(value.ctypes.data)
                if value.ndim
                else np.ctypeslib.as_ctypes_type(value.dtype)(value)
                for value in (np.int64(tiles.start), *map(np.uint32, key), *arguments)
            ]
            assert self._functions[specification](len(tiles), *c_arguments), "a warp diverged"

        return launch

    def _compile_kernel(self, specification):
        """Return a C function that takes the number of blocks and then the kernel's arguments."""
        c_types = ("long long", "unsigned", "unsigned", *specification.argument_types)
        parameters = ", ".join(f"{c_type} a{index}" for index, c_type in enumerate(c_types))
        arguments = ", ".join(f"a{index}" for index in range(len(c_types)))
        source = re.sub("#include.*", "", cuda_codegen.generate_source(specification)) + (
            f'\nextern "C" int run_blocks(unsigned count, {parameters}) {{'
            f"return launch_kernel(count, [=] {{ {cuda_codegen.ENTRY_POINT}({arguments}); }}); }}"
        )
        library = self._directory / f"kernel-{len(self._functions)}.so"
        options = ["-include", self._header, "-shared", "-pipe", "-o", library, "-x", "c++", "-"]
        subprocess.run([*self.COMPILER, *options], input=source.encode(), check=True)
        return ctypes.CDLL(str(library)).run_blocks


@pytest.fixture(scope="module")
def emulated_backend(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("no C++ compiler")
    return EmulatedBackend(tmp_path_factory.mktemp("cuda"))


@pytest.mark.parametrize("name", ROUND_SETTINGS)
def test_emulated_round_matches_cpu(emulated_backend, name):
    assert_round_matches_cpu(2000, emulated_backend, name)


def test_emulated_backend_passes_the_self_test(emulated_backend):
    callbacks = UserCallbacks(overshoot_threshold, sharpen_belief)
    assert is_consistent_with_cpu(emulated_backend, callbacks, 4)


def test_unsupported_construct_is_reported_with_its_line():
    def sum_list(belief, likelihood, rate):
        return sum([belief, likelihood])

    with pytest.raises(NotImplementedError, match=r"line \d+ of sum_list"):
        CudaTranspiler("user").translate_function(sum_list, (NUMBER,) * 3)


@pytest.mark.parametrize("name", CONSTRAINED_SETTINGS)
def test_emulated_constrained_run_matches_cpu(emulated_backend, name):
    expected_frames, _ = record_constrained_model(name)
    actual_frames = run_constrained_model(emulated_backend, 600, name)
    for expected, actual in zip(expected_frames, actual_frames, strict=True):
        pd.testing.assert_frame_equal(expected, actual, atol=1e-4)


def compute_unconstrained_profits(backend, size):
    """Return the profits by round and group under free moves, with an exposure and turnover."""
    model = fairveil.StrategicModel(
        make_lattice_scenario(make_lattice_table(), ["debt"], size=size),
        "unconstrained",
        backend=BackendSelection(backend),
        decision_maker={"economics": ECONOMICS},
        agents={"moves": "free", "turnover": 0.2},
    )
    model.run_model()
    return model.history.compute_group_measures([])["profit"]


def test_unconstrained_exposures_compile_and_match_cpu_when_emulated(emulated_backend):
    expected = compute_unconstrained_profits(backend := RecordingBackend(), 600)
    assert_kernels_compile([max(backend.specifications, key=lambda entry: len(entry.stages))])
    np.testing.assert_allclose(compute_unconstrained_profits(emulated_backend, 600), expected, 1e-4)


@pytest.mark.gpu
def test_gpu_unconstrained_profits_match_cpu():
    expected = compute_unconstrained_profits(CpuBackend(), 200_000)
    actual = compute_unconstrained_profits(gpu.GpuBackend(), 200_000)
    np.testing.assert_allclose(actual, expected, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CONSTRAINED_SETTINGS)
def test_gpu_constrained_run_matches_cpu(name):
    expected, actual = (
        run_constrained_model(backend, 200_000, name)[0]
        for backend in (CpuBackend(), gpu.GpuBackend())
    )
    pd.testing.assert_frame_equal(expected, actual, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("compiler", ["numba", "cuda"])
def test_agent_indices_above_two_to_the_31(emulated_backend, compiler, tmp_path):
    """One tile gives the same results at a large offset, in columns that are sparse files."""
    backend, offset = emulated_backend if compiler == "cuda" else CpuBackend(), 2**31 + 5

    class OffsetBackend(CpuBackend):
        parts_per_tile = backend.parts_per_tile

        def prepare_launch(self, stages, values, callbacks):
            size = offset + 99
            columns = {
                name: np.asarray(
                    np.memmap(tmp_path / name, array.dtype, "w+", shape=(*array.shape[:-1], size))
                )
                for name, array in values.items()
                if name.startswith("column_") and values.get(f"{name}_stride")
            }
            tables = {
                "table_tiles": np.array([[offset, 99, 0]]),
                "table_agent_count": np.int64(size),
            }
            launch_at_offset = backend.prepare_launch(stages, values | columns | tables, callbacks)

            def launch(tiles, key):
                for name, column in columns.items():
                    column[..., offset:] = values[name]
                launch_at_offset(tiles, key)
                for name, column in columns.items():
                    values[name][:] = column[..., offset:]

            return launch

    arguments = np.linspace(-1, 1, 99), np.full(4, 0.25), THRESHOLDS[:, :1]
    runners = [
        make_round_runner(*arguments, backend=device, noise=0, learning_rate=1)
        for device in (backend, OffsetBackend())
    ]
    np.testing.assert_allclose(*(runner.run_round((1, 2)).values for runner in runners), rtol=1e-5)
    expected, actual = (runner.scheduler.state.arrays for runner in runners)
    np.testing.assert_allclose(expected["beliefs"], actual["beliefs"], rtol=1e-5)
    assert expected["move"].any() and (expected["move"] == actual["move"]).all()


@pytest.mark.parametrize(
    ("backend", "size"), [("cpu", 2**25 + 3), pytest.param("gpu", 10**9, marks=pytest.mark.gpu)]
)
def test_counts_are_exact_above_two_to_the_24(backend, size):
    regime = "pfa" if backend == "gpu" else "public"
    model = fairveil.StrategicModel(
        "german", regime, rng=0, backend=backend, population={"size": size}
    )
    model.step()
    applicants, counts = model.applicants, model.history.compute_group_measures([])
    outcomes = applicants.accepted.view("u1") + 2 * applicants.qualified.view("u1")
    for code, cell in enumerate(["tn", "fp", "fn", "tp"]):
        assert counts[cell][-1].sum() == int(applicants.xp.count_nonzero(outcomes == code))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ROUND_SETTINGS)
def test_gpu_round_matches_cpu(name):
    assert_round_matches_cpu(1_000_000, gpu.GpuBackend(), name)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        "gaussian",
        "retraining",
        "mixed-policies",
        "leak",
        "german",
        "word-of-mouth",
        "limited-places",
        "selective-labels",
    ],
)
def test_gpu_run_matches_cpu(name):
    changes = {"population": {"size": 250_000}, "trace": {"agents": 9, "features": True}}
    expected, actual = (
        fairveil.run(name, rounds=7, replicates=1, backend=backend, **changes)
        for backend in ("cpu", "gpu")
    )
    assert actual.record["backend"] == "gpu"
    pd.testing.assert_frame_equal(expected.summary(), actual.summary(), atol=1e-3)


@pytest.mark.gpu
def test_agents_on_the_gpu_can_be_read_and_set():
    model = fairveil.StrategicModel("german", rng=0, backend="gpu", agents={"moves": "free"})
    agent = model.agents[0]
    agent.beliefs, agent.best_response = {"dp": 1}, 0.25
    agent.features = {"duration": 6}
    model.step()
    assert isinstance(model.applicants.beliefs, cupy.ndarray)
    assert agent.beliefs.tolist() == [0, 1, 0, 0]
    assert agent.move == pytest.approx(0.25, abs=1e-5)


@pytest.mark.gpu
def test_auto_selects_the_gpu_for_large_populations_only():
    models = (fairveil.StrategicModel("german", population={"size": n}) for n in (1000, 10**7))
    assert [model.applicants.scheduler.backend.name for model in models] == ["cpu", "gpu"]
