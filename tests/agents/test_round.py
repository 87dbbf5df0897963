"""Whole rounds on the CPU backend, against the float64 reference and their own source."""

import numpy as np
import pytest
import reference
from builders import THRESHOLDS, make_round_runner
from scipy import stats

from fairveil.agents.engine import cpu, layout
from fairveil.agents.engine.cpu import CpuBackend
from fairveil.agents.engine.dtypes import ROW, TILE
from fairveil.agents.engine.rng import compute_round_key
from fairveil.agents.engine.stage import generate_kernel, list_kernel_parameters

UNUSED_STATISTICS = (
    "score_change_sum",
    "passing_sum",
    "slope_sum",
    "invalid_gain_sum",
    "invalid_weight_sum",
)


def draw_state(size):
    rng = np.random.default_rng(0)
    score = rng.normal(-0.2, 0.5, size).astype("f4").astype("f8")
    return {
        "score": score,
        "qualification": (score + rng.normal(0, 0.3, size)).astype("f4").astype("f8"),
        "group": np.repeat([0, 1], size // 2),
        "beliefs": rng.dirichlet(np.ones(4), size),
    }


def build_runner(state, **parameters):
    sizes = np.bincount(state["group"]).tolist()
    arguments = state["score"], state["beliefs"], THRESHOLDS
    return make_round_runner(
        *arguments, sizes=sizes, qualification=state["qualification"], true=1, **parameters
    )


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"noise": 0},
        {"noise": 0, "carryover": 1},
        {"noise": 0.02, "carryover": 0, "learning_rate": 3},
        {"shape": "distance", "weight": np.array([1.0, 1.5])},
        {"shared": True, "learning_rate": 0.05},
        {"likelihood": "gaussian", "learning_rate": 1},
    ],
    ids=str,
)
def test_rounds_match_the_float64_reference(changes):
    parameters = {
        "noise": 0.1, "shape": "quadratic", "weight": np.array([8.0, 3.0]),
        "improvement": 0.4, "carryover": 0.3, "learning_rate": 0.5,
    } | changes  # fmt: skip
    state = draw_state(200)
    runner = build_runner(state, **parameters)
    parameters["weights"] = parameters.pop("weight")
    for round_index in range(1, 6):
        key = compute_round_key(0, 0, round_index)
        statistics, columns = runner.run_round(key), runner.scheduler.state.arrays
        expected = reference.run_round(
            state,
            reference.draw_uniforms(200, key),
            believed=THRESHOLDS,
            true=THRESHOLDS[1],
            kappa=1,
            **parameters,
        )
        assert columns["accepted"].tolist() == expected["accepted"].tolist()
        assert columns["qualified"].tolist() == expected["qualified"].tolist()
        np.testing.assert_allclose(columns["move"], expected["gain"], atol=1e-5)
        np.testing.assert_allclose(columns["score"], state["score"], atol=1e-5)
        np.testing.assert_allclose(columns["qualification"], state["qualification"], atol=1e-5)
        np.testing.assert_allclose(columns["beliefs"].T, state["beliefs"], rtol=1e-4)

        accepted, qualified = expected["accepted"], expected["qualified"]
        moved = expected["gain"] > 0.01
        expected_terms = {
            "accepted_sum": accepted,
            "qualified_sum": qualified,
            "qualified_accepted_sum": accepted & qualified,
            "moved_sum": moved,
            "cost_sum": expected["cost"],
            "burden_sum": expected["burden"] * qualified,
            "burdened_sum": qualified,
            "no_recourse_sum": ~accepted & (expected["burden"] > 1),
            "belief_sum": state["beliefs"],
            "mover_belief_sum": state["beliefs"] * moved[:, None],
        } | dict.fromkeys(UNUSED_STATISTICS, np.zeros(200))
        for name, values in expected_terms.items():
            sums = [values[state["group"] == group].sum(axis=0) for group in (0, 1)]
            np.testing.assert_allclose(statistics[name], sums, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("learning_rate", [0.5, 8, 1000])
def test_zero_beliefs_stay_zero_and_others_stay_positive(learning_rate, shared):
    state = draw_state(2000)
    state["beliefs"] = np.tile([0.5, 0, 0.25, 0.25], (2000, 1))
    runner = build_runner(state, noise=0, learning_rate=learning_rate, shared=shared)
    for round_index in range(60):
        runner.run_round(compute_round_key(0, 0, round_index))
    beliefs = runner.scheduler.read_column("beliefs")
    assert (beliefs[1] == 0).all()
    assert beliefs[[0, 2, 3]].min() == np.float32(1e-30)
    np.testing.assert_allclose(beliefs.sum(axis=0), 1, atol=1e-6)


def test_a_belief_at_the_floor_recovers_by_the_right_amount():
    # Rejected, as only the second candidate predicts: the first is multiplied by 1e-6 ** 8.
    runner = make_round_runner(
        [0.0], [1, 1e-30], np.array([[-1.0], [9.0]]), true=1, noise=0, learning_rate=8
    )
    runner.run_round((0, 0))
    np.testing.assert_allclose(runner.scheduler.read_column("beliefs")[:, 0], [1e-18, 1], rtol=1e-4)


def test_acceptance_follows_the_logistic():
    size = 400_000
    runner = make_round_runner(np.full(size, 0.1), [1], np.zeros((1, 1)), weight=1e6)
    accepted = runner.run_round(compute_round_key(0, 0, 1))["accepted_sum"][0]
    assert stats.binomtest(int(accepted), size, 1 / (1 + np.exp(-1))).pvalue > 0.001


def test_draws_are_uniform_and_uncorrelated():
    keys = [
        compute_round_key(0, 0, 1),
        compute_round_key(0, 0, 2),
        compute_round_key(0, 1, 1),
        compute_round_key(1, 0, 1),
    ]
    draws = np.array([reference.draw_uniforms(200_000, key) for key in keys])
    assert draws.min() > 0 and draws.max() < 1
    assert min(stats.kstest(row, "uniform").pvalue for row in draws) > 0.001
    correlations = np.corrcoef([*draws, np.roll(draws[0], 1), np.roll(draws[0], TILE)])
    assert np.abs(correlations - np.eye(6)).max() < 0.01


class InterpretedBackend(CpuBackend):
    """A backend that runs the generated kernel as plain Python."""

    def prepare_launch(self, stages, values, callbacks):
        kernel = generate_kernel(stages, "run_tile")
        scratch = np.empty((layout.SCRATCH_ROWS + len(THRESHOLDS)) * ROW, "f4")
        arguments = [
            np.ravel(values[name]) if np.ndim(values[name]) else values[name]
            for name in list_kernel_parameters(stages)
        ]

        def launch(tiles, key):
            with np.errstate(over="ignore"):
                for tile in tiles:
                    count = values["table_tiles"][tile, layout.AGENT_COUNT]
                    kernel(tile, tile, 0, count, scratch, *map(np.uint32, key), *arguments)

        return launch


def test_the_compiled_round_matches_its_python_source():
    runners = [
        build_runner(draw_state(40), learning_rate=0.5, backend=backend)
        for backend in (CpuBackend(), InterpretedBackend())
    ]
    np.testing.assert_allclose(*(runner.run_round((1, 2)).values for runner in runners), rtol=1e-5)
    beliefs = (runner.scheduler.read_column("beliefs") for runner in runners)
    np.testing.assert_allclose(*beliefs, rtol=1e-4)


@pytest.mark.parametrize("thread_count", [2, 3, 7])
def test_a_round_is_the_same_on_any_number_of_threads(thread_count, monkeypatch):
    monkeypatch.setattr(cpu, "MIN_TILES_PER_THREAD", 1)
    state, results = draw_state(202 * TILE + 6), []
    for count in (1, thread_count):
        monkeypatch.setattr(cpu, "get_thread_count", lambda count=count: count)
        runner = build_runner(state, learning_rate=0.5)
        statistics = runner.run_round(compute_round_key(0, 0, 1))
        results.append((statistics.values, runner.scheduler.read_column("beliefs")))
    assert (
        all(map(np.array_equal, *results, strict=True))
        and runner.scheduler.read_column("move").any()
    )
