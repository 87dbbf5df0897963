"""Networks, turnover, a capacity, outcomes and random acceptance, against the float64 model."""

import numpy as np
import pytest
import reference
from builders import THRESHOLDS, make_round_runner

from fairveil.agents.engine.rng import compute_round_key
from fairveil.agents.network import Network
from fairveil.agents.stages.dynamics import TURNOVER_SALT

SIZES = [90, 130]
DYNAMICS = {"outcomes": (0.05, -0.1), "qualification_slope": 1.5, "turnover": (0.4, 0.15)}
SETTINGS = {
    "network": {"trust": 0.7},
    "turnover": {"turnover": DYNAMICS["turnover"], "carryover": 0.5},
    "outcomes": {"outcomes": DYNAMICS["outcomes"], "qualification_slope": 1.5},
    "capacity": {"capacity": 0.3},
    "capacity with ties": {"capacity": 0.31, "noise": 0},
    "random acceptance": {"random_acceptance": 0.2},
    "everything": DYNAMICS
    | {"trust": 1, "capacity": 0.4, "random_acceptance": 0.1, "carryover": 0.3},
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("candidate_count", [4, 5])
def test_rounds_agree_with_the_reference(name, candidate_count):
    rng, size = np.random.default_rng(0), sum(SIZES)
    parameters = {
        "noise": 0.1,
        "carryover": 0,
        "improvement": 0.5,
        "learning_rate": 0.3,
    } | SETTINGS[name]
    believed = np.vstack([THRESHOLDS, [0.3, 0.1]])[:candidate_count].astype("f4").astype("f8")
    initial_state = {
        "score": np.concatenate([np.sort(rng.normal(-0.2, 0.4, n)) for n in SIZES]).astype("f4"),
        "qualification": rng.normal(0, 0.5, size).astype("f4"),
        "beliefs": rng.dirichlet(np.ones(candidate_count), size),
        "group": np.repeat([0, 1], SIZES),
    }
    runner = make_round_runner(
        initial_state["score"],
        initial_state["beliefs"],
        believed,
        sizes=SIZES,
        qualification=initial_state["qualification"],
        true=1,
        **parameters,
    )
    runner.network = network = Network.from_homophily(np.array(SIZES), 5, 0.6, rng)
    runner.save_initial_state()
    adjacency = np.zeros((size, size))
    adjacency[network.observers, network.neighbours] = parameters.get("trust", 0) > 0
    dynamics = {key: parameters.pop(key) for key in DYNAMICS if key in parameters}
    constants = {"believed": believed, "true": believed[1], "shape": "quadratic", "kappa": 1.0}

    for round_index in range(1, 5):
        # Each round starts from the engine's state, so that one near tie cannot grow.
        state = {
            "score": runner.scheduler.read_column("score").astype("f8"),
            "qualification": runner.scheduler.read_column("qualification").astype("f8"),
            "beliefs": runner.scheduler.read_column("beliefs").T.astype("f8"),
            "group": initial_state["group"],
            "shift": runner.threshold_shift,
        }
        key = compute_round_key(1, 0, round_index)
        expected = reference.run_round(
            state,
            reference.draw_uniforms(size, key),
            weights=np.full(2, 8.0),
            adjacency=adjacency,
            **constants,
            **parameters,
        )
        reference.apply_dynamics(
            state,
            initial_state,
            expected,
            reference.draw_uniforms(size, key ^ np.full(2, TURNOVER_SALT)),
            **dynamics,
        )
        totals = runner.run_round(key).sum_groups()
        runner.apply_dynamics()

        assert np.array_equal(runner.scheduler.read_column("accepted"), expected["accepted"])
        assert totals["cost_sum"] == pytest.approx(expected["cost"].sum(), rel=1e-3)
        burden = expected["burden"][expected["qualified"]].sum()
        assert totals["burden_sum"] == pytest.approx(burden, rel=2e-3)
        assert runner.threshold_shift == pytest.approx(state["shift"], abs=2e-4)
        for column in ("score", "qualification", "beliefs"):
            np.testing.assert_allclose(
                runner.scheduler.read_column(column).T, state[column], atol=1e-3
            )


@pytest.mark.parametrize("homophily", [0, 0.7, 1])
def test_a_generated_network_has_distinct_neighbours_and_the_requested_homophily(homophily):
    sizes, rng = np.array([3000, 1000, 4]), np.random.default_rng(0)
    network, groups = Network.from_homophily(sizes, 8, homophily, rng), np.repeat([0, 1, 2], sizes)
    pairs = np.c_[network.observers, network.neighbours]
    assert len(np.unique(pairs, axis=0)) == len(pairs) and (pairs[:, 0] != pairs[:, 1]).all()
    assert set(np.diff(network.starts)) == ({8, 3} if homophily == 1 else {8})
    for group in (0, 1):
        neighbour_groups = groups[network.neighbours[groups[network.observers] == group]]
        expected = homophily + (1 - homophily) * sizes[group] / sizes.sum()
        assert (neighbour_groups == group).mean() == pytest.approx(expected, abs=0.015)
    counts = np.bincount(network.neighbours, minlength=3000)[:3000]
    # Uniformly sampled neighbours have Poisson in-degrees.
    assert counts.var() == pytest.approx(counts.mean(), rel=0.1)
