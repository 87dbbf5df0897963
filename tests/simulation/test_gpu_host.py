"""The GPU backend's host code and its selection, with CPU kernels in place of CUDA."""

import numpy as np
import pandas as pd
import pytest
import strict_arrays
from lattices import make_lattice_scenario, make_lattice_table

import fairveil
from fairveil import InputError
from fairveil.agents.engine.cpu import CpuBackend
from fairveil.dashboard.controller import ScenarioPreset
from fairveil.dashboard.renderer import VIEWS, PageRenderer
from fairveil.dashboard.sessions import Session
from fairveil.dashboard.view_request import ViewRequest
from fairveil.mechanisms.runtime import memory
from fairveil.mechanisms.runtime.cache import LruCache
from fairveil.simulation import backend_selection

cupy = pytest.importorskip("cupy")
gpu = pytest.importorskip("fairveil.agents.engine.gpu")

DYNAMIC_AGENTS = {
    "carryover": 0.5,
    "turnover": 0.2,
    "outcomes": {"success": 0.05, "failure": -0.1},
    "network": 3,
    "cost": {"weight": {"lognormal": [2, 0.5]}},
    "belief": {"prior": "random", "leak": 0.2},
}
ECONOMICS = {"exposure": "hours", "gain": 0.2, "loss": 0.3}
DECLINE_RULES = {"decline_if": ["hours < 4"], "capacity": 0.4, "economics": ECONOMICS}
SMALL_RUN = {"rounds": 6, "replicates": 1, "population.size": 1500}


@pytest.fixture(autouse=True)
def fake_gpu(monkeypatch):
    def prepare_launch(backend, stages, values, callbacks):
        gpu.cuda_codegen.specify_kernel(stages, values, callbacks)
        host_values = {name: strict_arrays.unwrap_arrays(value) for name, value in values.items()}
        # Like a GPU's launch, the bound method cannot be updated.
        return CpuBackend().prepare_launch(stages, host_values, callbacks).__call__

    monkeypatch.setattr(gpu, "cupy", strict_arrays.xp)
    monkeypatch.setattr(gpu, "PARTIAL_SUM_COUNT", 2)
    monkeypatch.setattr(gpu, "FILL_BATCH_SIZE", 100)
    monkeypatch.setattr(gpu.GpuBackend, "xp", strict_arrays.xp)
    monkeypatch.setattr(gpu.GpuBackend, "parts_per_tile", 1)
    monkeypatch.setattr(gpu.GpuBackend, "prepare_launch", prepare_launch)
    monkeypatch.setattr(gpu.GpuBackend, "get_free_bytes", lambda _: 10**10)
    monkeypatch.setattr(backend_selection, "find_gpu_problem", lambda: None)
    monkeypatch.setattr(backend_selection, "MIN_AGENTS_FOR_GPU", 1000)
    monkeypatch.setattr(backend_selection, "_self_test_errors", LruCache(8))


def test_the_fake_cupy_rejects_numpy_arrays_and_has_only_cupy_functions():
    array = strict_arrays.xp.zeros(3)
    for operation in (
        lambda: array + np.ones(3),
        lambda: np.ones(3)[array],
        lambda: np.asarray(array),
    ):
        with pytest.raises((TypeError, IndexError)):
            operation()
    assert all(hasattr(cupy, name) for name in strict_arrays.FUNCTIONS)


@pytest.mark.parametrize(
    ("scenario", "changes"),
    [
        *((name, {}) for name in ("mixed-policies", "mechanism-change", "limited-places")),
        ("selective-labels", {"agents": DYNAMIC_AGENTS}),
        (
            "gaussian",
            {"agents": DYNAMIC_AGENTS, "population.size": 250_000, "regimes": "pfa", "rounds": 1},
        ),
        (
            "table",
            {"agents": DYNAMIC_AGENTS, "decision_maker": {"training": "retrain", "capacity": 0.4}},
        ),
        ("table", {"agents": DYNAMIC_AGENTS, "decision_maker": {"scorer": "boosting"}}),
        ("table", {"agents": DYNAMIC_AGENTS, "decision_maker": {"enforce": "scorer"}}),
        ("table", {"agents": DYNAMIC_AGENTS, "decision_maker": DECLINE_RULES}),
    ],
)
def test_a_run_keeps_host_and_device_arrays_separate(scenario, changes):
    if scenario == "table":
        # The named scenarios cover the other regimes, which differ only in their initial beliefs
        # and thresholds.
        scenario = make_lattice_scenario(make_lattice_table()) | {"regimes": ["public", "pfa"]}
    changes = SMALL_RUN | {"trace": {"agents": 9, "features": True}} | changes
    expected, actual = (
        fairveil.run(scenario, backend=backend, **changes) for backend in ("cpu", "auto")
    )
    assert actual.record["ran_on"] == [{"backend": "gpu"}]
    for name in ("rounds", "groups", "agents"):
        pd.testing.assert_frame_equal(getattr(expected, name), getattr(actual, name))


@pytest.mark.parametrize(
    ("moves", "rules"), [("free", []), ("feasible", []), ("free", ["age < 25"])]
)
def test_agents_can_be_read_set_and_saved(moves, rules, tmp_path):
    measures = []
    for backend in ("cpu", "gpu"):
        model = fairveil.StrategicModel(
            "german",
            rng=0,
            backend=backend,
            agents={"moves": moves},
            decision_maker={"decline_if": rules, "economics": ECONOMICS | {"exposure": "age"}},
        )
        first, second = model.agents[0], model.agents[1]
        first.beliefs, first.features, first.cost_weight = {"dp": 1}, {"duration": 6}, 2
        second.best_response = 0.25
        model.step()
        model.save(tmp_path / backend)
        model = fairveil.StrategicModel.load(tmp_path / backend, backend=backend)
        model.step()
        chances = model.applicants.chances() + model.applicants.true_chances()
        agent = model.agents[1]
        values = (
            float(chances.sum()),
            agent.cost,
            agent.best_response,
            *agent.best_response_features,
        )
        measures.append((model.measures, values))
    assert measures[0] == measures[1]


def test_the_dashboard_renders_from_a_gpu():
    sources = {"": ScenarioPreset(fairveil.load_scenario("german", agents={"network": 2}))}
    for view in list(VIEWS)[:-1]:
        expected, actual = (
            PageRenderer(sources, backend).render_view(Session(), ViewRequest(view=view, round=2))
            for backend in ("cpu", "gpu")
        )
        assert expected == actual and expected["round"] == 2


def inject_fault(monkeypatch, fault):
    """Make the fake GPU lack memory ("memory"), fail to compile ("nvrtc") or miscompute."""
    prepare_launch = gpu.GpuBackend.prepare_launch

    def raise_missing_nvrtc(*_):
        raise RuntimeError("Failure finding libnvrtc.so")

    def double_parameters(backend, stages, values, callbacks):
        doubled = {name: 2 * values[name] for name in values if name.startswith("parameter_")}
        return prepare_launch(backend, stages, values | doubled, callbacks)

    if fault == "memory":
        monkeypatch.setattr(gpu.GpuBackend, "get_free_bytes", lambda _: 10**6)
    else:
        replacement = {"nvrtc": raise_missing_nvrtc, "wrong": double_parameters}[fault]
        monkeypatch.setattr(gpu.GpuBackend, "prepare_launch", replacement)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("nvrtc", "libnvrtc"), ("wrong", "differed"), ("memory", "MB on the GPU")],
)
def test_auto_falls_back_to_the_cpu_with_a_note(monkeypatch, fault, message):
    inject_fault(monkeypatch, fault)
    changes = {"rounds": 1, "replicates": 1, "population.size": 200_000}
    result = fairveil.run("gaussian", **changes)
    assert result.record["backend"] == "cpu"
    assert message in result.notes[-1] and result.notes[-1].startswith("The rounds ran on the CPU")
    with pytest.warns(UserWarning, match=message):
        fairveil.StrategicModel("gaussian", **changes).step()
    with pytest.raises(InputError, match=message):
        fairveil.run("gaussian", backend="gpu", **changes)


def test_host_memory_is_checked_for_host_arrays(monkeypatch):
    changes = {"population.size": 200_000, "decision_maker.training": "retrain", "backend": "gpu"}
    monkeypatch.setattr(gpu.GpuBackend, "get_free_bytes", lambda _: 45 * 200_000)
    assert fairveil.StrategicModel("gaussian", **changes).applicants.scheduler.backend.name == "gpu"
    monkeypatch.setattr(memory, "get_free_bytes", lambda: 45 * 200_000)
    with pytest.raises(InputError, match="B on the host"):
        fairveil.StrategicModel("gaussian", **changes)


@pytest.mark.parametrize("study", ["design", "reproduce", "explore"])
def test_studies_take_a_backend(command, monkeypatch, study):
    monkeypatch.setattr(backend_selection, "find_gpu_problem", lambda: "there is none")
    status, _, error = command(study, "german", "--backend", "gpu")
    assert status == 2 and "no GPU can be used: there is none" in error
