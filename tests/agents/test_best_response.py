"""Unconstrained best responses, against the brute-force reference."""

import numpy as np
import pytest
import reference
from builders import make_round_runner


def compute_positions(scores, beliefs, thresholds, **parameters):
    runner = make_round_runner(scores, beliefs, thresholds[:, None], **parameters)
    runner.respond()
    return runner.scheduler.read_column("position").astype("f8")


def draw_case(rng, candidate_count, noise, agent_count):
    shape = rng.choice(["quadratic", "distance"])
    weight = 10 ** rng.uniform(-2, 3)
    max_gain = np.sqrt(2 / weight) if shape == "quadratic" else 1 / weight
    # Spacing thresholds by a few times `noise`, or by `max_gain`, gives the most local maxima.
    threshold_sd = rng.choice([1, 3 * noise or 0.01, min(max_gain, 3)])
    thresholds = rng.normal(rng.normal(), threshold_sd, candidate_count).astype("f4").astype("f8")
    distances = (
        rng.uniform(-0.1, 1.2, agent_count) * max_gain + rng.normal(0, 3, agent_count) * noise
    )
    scores = (rng.choice(thresholds, agent_count) - distances).astype("f4").astype("f8")
    beliefs = rng.dirichlet(np.full(candidate_count, rng.choice([0.1, 1, 10])), agent_count)
    return scores, beliefs, thresholds, {"noise": noise, "shape": shape, "weight": weight}


def compute_errors(scores, beliefs, thresholds, parameters, positions):
    """Yield each utility loss, and the distance to the nearest maximum within 1e-4 of the best."""
    for score, belief, position in zip(scores, beliefs, positions, strict=True):
        points, utilities = reference.find_local_maxima(score, belief, thresholds, **parameters)
        achieved = reference.compute_utility(position, score, belief, thresholds, **parameters)
        assert position >= score
        yield (
            utilities[0] - achieved,
            np.abs(points[utilities >= utilities[0] - 1e-4] - position).min(),
        )


@pytest.mark.parametrize("candidate_count", range(1, 17))
def test_best_response_matches_brute_force(candidate_count):
    rng = np.random.default_rng(candidate_count)
    for noise in [0, 0, 0.001, 1, *10 ** rng.uniform(-3, 0, 8)]:
        scores, beliefs, thresholds, parameters = draw_case(rng, candidate_count, noise, 24)
        positions = compute_positions(scores, beliefs, thresholds, **parameters)
        utility, position = np.max(
            list(compute_errors(scores, beliefs, thresholds, parameters, positions)), 0
        )
        assert utility < 1e-4, parameters
        assert position < 1e-3, parameters


@pytest.mark.parametrize("seed", range(12))
def test_skipping_segments_changes_no_best_response(seed):
    """A tile of one agent skips every segment that it can, and a mixed tile almost none."""
    rng = np.random.default_rng(seed)
    scores, beliefs, thresholds, parameters = draw_case(rng, 4, 10 ** rng.uniform(-3, 0), 40)
    positions = [
        compute_positions([s], b, thresholds, **parameters)[0]
        for s, b in zip(scores, beliefs, strict=True)
    ]
    assert (
        max(gap for gap, _ in compute_errors(scores, beliefs, thresholds, parameters, positions))
        < 1e-4
    )


def test_a_move_to_a_hard_threshold_reaches_it_exactly():
    thresholds = np.array([0.1234567])
    scores = thresholds[0] - np.random.default_rng(0).uniform(0, 0.49, 2000)
    assert (compute_positions(scores, [1], thresholds, noise=0) == np.float32(thresholds[0])).all()


def test_a_tie_goes_to_the_smaller_move():
    # Half a sd costs exactly 1, the utility of acceptance.
    assert compute_positions([0.0], [1], np.array([0.5]), noise=0).tolist() == [0]


@pytest.mark.parametrize("noise", [0, 0.1])
def test_infinite_thresholds_cause_no_move(noise):
    scores = np.array([-3.0, 0.0, 3.0])
    positions = compute_positions(scores, [0.5, 0.5], np.array([np.inf, -np.inf]), noise=noise)
    assert positions == pytest.approx(scores, abs=1e-12)
