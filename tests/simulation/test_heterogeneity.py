"""Per-agent parameters, leaks, user functions, trajectories and saved models."""

import copy
import json
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import reference
from builders import DATA, THRESHOLDS, make_loan_scenario, make_loans, make_round_runner

import fairveil
from fairveil import InputError, StrategicModel
from fairveil.agents.engine.rng import compute_round_key

SMALL_RUN = {"replicates": 2, "population.size": 6000}


def get_final_mean(result, regime, measure, group=None):
    """Return `measure` in the last round, averaged over the replicates."""
    return result.get_trajectories(regime, measure, group)[:, -1].mean()


@pytest.mark.parametrize("noise", [0, 0.01, 0.1, 1])
@pytest.mark.parametrize("shape", ["quadratic", "distance"])
def test_each_agent_uses_its_cost_rate_and_policy(shape, noise):
    rng, size, believed = np.random.default_rng(0), 300, THRESHOLDS[:, :1]
    scores = np.sort(rng.normal(-0.5, 0.7, size)).astype("f4").astype("f8")
    beliefs = rng.dirichlet(np.full(4, 0.3), size).clip(1e-6)
    runner = make_round_runner(
        scores,
        beliefs,
        believed,
        true=1,
        noise=noise,
        shape=shape,
        weight=2,
        learning_rate=0.5,
        forgetting=0.1,
    )
    scheduler = runner.scheduler
    cost_factors, rate_factors = rng.lognormal(0, 1.5, (2, size)).astype("f4")
    policies = rng.integers(4, size=size).astype("u1")
    for name, values in (("cost", cost_factors), ("rate", rate_factors), ("policy", policies)):
        scheduler.get_writable(name)[:] = values
    statistics = runner.run_round(compute_round_key(0, 0, 1))
    positions, accepted, posteriors, moves = map(
        scheduler.read_column, ("position", "accepted", "beliefs", "move")
    )

    thresholds = believed[:, 0].astype("f4").astype("f8")
    for agent, (score, prior) in enumerate(zip(scores, beliefs, strict=True)):
        targets = {1: prior.argmax(), 2: np.where(prior >= 0.01, thresholds, -9).argmax()}
        policy, position = policies[agent], float(positions[agent])
        weights = prior * (policy == 0) + (np.arange(4) == targets.get(policy))
        arguments = score, weights, thresholds, noise, shape, 2 * cost_factors[agent]
        assert (
            reference.find_local_maxima(*arguments)[1][0]
            - reference.compute_utility(position, *arguments)
            < 1e-4
        )
        assert position == score or policy != 3

        probabilities = reference.compute_probability(position, thresholds, noise)
        likelihood = (probabilities if accepted[agent] else 1 - probabilities).clip(1e-6)
        updated = prior * likelihood ** (0.5 * rate_factors[agent])
        expected = 0.9 * updated / updated.sum() + 0.1 / 4
        np.testing.assert_allclose(posteriors[:, agent], expected, rtol=2e-3)
    expected_cost = reference.compute_cost(moves, shape, 2 * cost_factors).sum()
    assert statistics["cost_sum"][0] == pytest.approx(expected_cost, rel=1e-4)


def test_agent_parameters_are_read_from_columns():
    rng = np.random.default_rng(0)
    frame = make_loans().assign(
        effort=rng.uniform(1, 9, 600), eta=rng.random(600), a=rng.random(600), b=1.0,
        style=rng.choice(["Never", "expected "], 600),
    )  # fmt: skip
    belief = {
        "rate": {"column": "eta"},
        "candidates": ["none", "dp"],
        "prior": {"columns": ["a", "b"]},
    }
    agent_settings = {
        "cost": {"weight": {"column": "Effort"}},
        "policy": {"column": "style"},
        "belief": belief,
    }
    model = StrategicModel(make_loan_scenario(frame, size=250_000), agents=agent_settings)
    assert model.decision_maker.scorer.inputs == ["income", "savings", "age", "region"]
    assert model.applicants.cohort_index.order is not None
    for index in range(120_000, 250_000, 997):
        agent = fairveil.Applicant(model, index, "male")
        row = frame.iloc[agent.row]
        assert (agent.cost_weight, agent.rate) == pytest.approx((row["effort"], row["eta"]), 1e-5)
        assert agent.beliefs[0] == pytest.approx(row["a"] / (row["a"] + 1), 1e-5)
        assert agent.policy == row["style"].strip().lower()
        assert agent.score == pytest.approx(
            model.decision_maker.scorer.score(row.to_frame().T)[0], abs=1e-5
        )
        assert agent.features["income"] == row["income"]
    with pytest.raises(InputError, match=r"agents.cost.weight.*data row 3 holds nan"):
        StrategicModel(
            make_loan_scenario(frame.assign(effort=frame["effort"].mask(frame.index == 2))),
            agents=agent_settings,
        )


@pytest.mark.parametrize(
    ("distribution", "mean", "sd"),
    [
        ({"uniform": [2, 8]}, 5, 3**0.5),
        ({"gamma": [4, 2]}, 4, 2),
        ({"lognormal": [1, 0.5]}, 1.133, 0.604),
    ],
)
def test_sampled_parameters_match_their_distribution_in_every_regime(distribution, mean, sd):
    agents = {"cost": {"weight": distribution}, "belief": {"prior": {"dirichlet": [1, 1, 1, 5]}}}
    pfa, public = (
        StrategicModel("gaussian", regime, rng=0, agents=agents) for regime in ("pfa", "public")
    )
    weights = np.array(pfa.agents.get("cost_weight"))
    assert (weights.mean(), weights.std()) == pytest.approx((mean, sd), rel=0.04)
    assert (pfa.applicants.cost == public.applicants.cost).all()
    assert pfa.applicants.beliefs[3].mean() == pytest.approx(5 / 8, abs=0.01)


def test_mixed_policies_have_expected_shares_and_moves():
    model = StrategicModel("mixed-policies", rng=0)
    model.step()
    agents = pd.DataFrame({name: model.agents.get(name) for name in ("policy", "move", "accepted")})
    assert agents["policy"].value_counts(normalize=True)["expected"] == pytest.approx(0.4, abs=0.02)
    means = agents.groupby("policy").mean()
    assert means.loc["never", "move"] == 0 and means["accepted"].idxmin() == "never"
    assert means.loc["worst_case", "move"] > 0


def test_leak_benefits_only_the_informed_group():
    with_leak, without_leak = (
        fairveil.run("leak", **SMALL_RUN, **changes) for changes in ({}, {"agents.belief.leak": 0})
    )
    assert get_final_mean(with_leak, "private", "belief_dp", "advantaged") == pytest.approx(
        0.5, abs=0.03
    )
    for regime in ("private", "pfa"):
        assert get_final_mean(with_leak, regime, "acceptance", "advantaged") > get_final_mean(
            without_leak, regime, "acceptance", "advantaged"
        )
        assert get_final_mean(with_leak, regime, "acceptance", "disadvantaged") == get_final_mean(
            without_leak, regime, "acceptance", "disadvantaged"
        )
    full_leak = fairveil.run("leak", **SMALL_RUN, **{"agents.belief.leak": 1}).summary()
    assert (full_leak.loc[["private", "pfa"]] - full_leak.loc["public"]).abs().max(axis=None) < 1e-9


def test_reveal_matches_public_regime_and_subsidy_matches_lower_cost():
    events = [{"round": 3, "reveal": True}, {"round": 5, "cost_factor": {"female": 0.25}}]
    result = fairveil.run(make_loan_scenario(), rounds=6, events=events)
    lower_cost = fairveil.run(
        make_loan_scenario(), rounds=6, agents={"cost": {"by_group": {"female": 0.25}}}
    )
    public = result.get_trajectories("public", "cost")
    for regime in ("private", "pfa"):
        costs = result.get_trajectories(regime, "cost")
        assert costs[:, 3:] == pytest.approx(public[:, 3:]) and (costs[:, 2] != public[:, 2]).all()
    assert (
        (public == lower_cost.get_trajectories("public", "cost"))[0, 1:] == [0, 0, 0, 0, 1, 1]
    ).all()


def update_belief(belief, likelihood, rate):
    """Return the unnormalised posterior, as the built-in update does."""
    return belief * math.exp(rate * math.log(likelihood))


def select_likeliest_threshold(score, best, reach, beliefs, thresholds, count):
    """Return the gain that reaches the likeliest candidate's threshold, or 0 if out of reach."""
    likeliest = 0
    for index in range(count):
        if beliefs[index] > beliefs[likeliest]:
            likeliest = index
    shortfall = thresholds[likeliest] - score
    return max(shortfall, 0.0) if abs(shortfall) < reach else 0.0


def test_user_functions_match_equivalent_built_ins():
    scenario = make_loan_scenario() | {"decision_maker": {"noise": 0}, "regimes": ["pfa", "public"]}
    actual = fairveil.run(
        scenario, agents={"policy": select_likeliest_threshold, "belief": {"update": update_belief}}
    )
    expected = fairveil.run(scenario, agents={"policy": "likeliest"})
    pd.testing.assert_frame_equal(actual.rounds, expected.rounds, atol=1e-5)
    assert actual.record["scenario"]["agents"]["policy"] == "<select_likeliest_threshold>"


def test_failing_user_function_is_reported_with_its_key():
    offset = 1
    scenario = make_loan_scenario() | {"replicates": 1}

    def compute_offset_gain(score, best, reach, beliefs, thresholds, count):
        return best - 0.001 * offset

    def read_out_of_bounds(score, best, reach, beliefs, thresholds, count):
        return beliefs[count]

    def convert_through_string(belief, likelihood, rate):
        return float(str(belief))

    for agents, message in (
        ({"policy": compute_offset_gain}, "agents.policy: .*negative"),
        ({"policy": read_out_of_bounds}, "agents.policy: .*IndexError"),
        ({"policy": update_belief}, "agents.policy: .*TypeError"),
        (
            {"belief": {"update": convert_through_string}},
            "agents.belief.update: .*cannot be compiled",
        ),
    ):
        with pytest.raises(InputError, match=message):
            fairveil.run(scenario, agents=agents)
    offset = 0  # Numba froze the previous value, so this must trigger a recompilation.
    actual = fairveil.run(scenario, agents={"policy": compute_offset_gain})
    assert actual.rounds.equals(fairveil.run(scenario).rounds)


def test_user_constraint_and_measure_match_built_ins():
    result = fairveil.run(
        make_loan_scenario(),
        decision_maker={
            "constraints": {"mine": lambda tp, fn, fp, tn: tp / (tp + fn)},
            "mechanism": "mine",
        },
        measures={"spread": lambda groups: np.ptp(groups["acceptance"])},
    )
    expected = fairveil.run(make_loan_scenario(), decision_maker={"mechanism": "eop"}).rounds
    assert result.rounds.drop(columns="spread").equals(expected)
    assert result.rounds["spread"].equals(expected["dp_gap"])


def test_trajectories_match_aggregates_and_are_saved(tmp_path):
    result = fairveil.run(make_loan_scenario(), trace={"features": True}, agents={"carryover": 0.5})
    agents, keys = result.agents, ["regime", "replicate", "round"]
    means = (
        agents.groupby(keys)[["accepted", "belief_dp"]].mean().join(result.rounds.set_index(keys))
    )
    np.testing.assert_allclose(means["accepted"], means["acceptance"])
    np.testing.assert_allclose(*means.loc["pfa", ["belief_dp", "belief_true"]].T.values, 1e-5)
    rows = agents.query("regime == 'pfa' and replicate == 0")
    scorer = StrategicModel(make_loan_scenario()).decision_maker.scorer
    submitted = rows.filter(like="x_").rename(columns=lambda name: name[2:])
    np.testing.assert_allclose(scorer.score(submitted), rows["score"] + rows["move"], atol=1e-5)
    assert (make_loans()["age"][rows["row"]].to_numpy() == rows["x_age"]).all()

    result.save(tmp_path)
    assert fairveil.load(tmp_path).agents.equals(agents)
    sampled = fairveil.run("gaussian", rounds=2, replicates=1, trace={"agents": 7}).agents
    assert sampled.groupby("agent").size().tolist() == [15] * 7
    fairveil.run(make_loan_scenario(), out=tmp_path, overwrite=True)
    assert not (tmp_path / "trajectories.parquet").exists()


DYNAMIC_SETTINGS = {
    "agents": {"carryover": 0.5, "cost": {"weight": {"gamma": [8, 2]}}, "belief": {"leak": 0.2}},
    "decision_maker": {"training": "retrain", "retrain_every": 2},
    "events": [{"round": 2, "cost_factor": 0.5}, {"round": 5, "mechanism": "eo"}],
}


@pytest.mark.parametrize("scenario", ["gaussian", make_loan_scenario()], ids=["gaussian", "table"])
def test_loaded_pickled_and_copied_models_resume_identically(scenario, tmp_path):
    model = StrategicModel(scenario, rng=0, rounds=8, **DYNAMIC_SETTINGS)
    data = None if scenario == "gaussian" else make_loans()
    model.agents[5].features = {"skill" if data is None else "age": 1}
    for _ in range(3):
        model.step()
    model.agents[6].best_response = 0.3
    model.save(tmp_path / "model.npz")
    copies = [
        StrategicModel.load(tmp_path / "model.npz", data=data),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
    ]
    for instance in (model, *copies):
        while instance.running:
            instance.step()
    for duplicate in copies:
        assert pd.DataFrame(duplicate.history.compute_measures()).equals(
            pd.DataFrame(model.history.compute_measures())
        )
        assert (
            duplicate.agents[5].features.equals(model.agents[5].features) and duplicate.steps == 8
        )
    with pytest.raises(InputError, match="exists"):
        model.save(tmp_path / "model.npz")
    with pytest.raises(InputError, match="other data"):
        StrategicModel.load(
            tmp_path / "model.npz",
            data=data if data is None else make_loans(seed=1),
            population={"size": 99},
        )


def test_model_format_1_loads():
    model = StrategicModel.load(DATA / "model-format-1.npz")
    assert model.steps == 2 and len(model.history) == 3
    model.step()
    expected = fairveil.run(
        "german", rounds=3, replicates=1, regimes="pfa", agents={"moves": "free"}
    ).summary()
    assert model.measures == pytest.approx(expected.loc["pfa"].to_dict(), abs=0.02)


def test_model_format_1_resumes_on_irregular_table(tmp_path):
    """It has unlabelled rows, names, rare levels, bad cells, a small group and an index."""
    path = DATA / "messy-model-format-1"
    data = pd.read_csv(path.with_suffix(".csv"), index_col="age")
    model = StrategicModel.load(path.with_suffix(".npz"), data=data)
    model.step()
    model.save(tmp_path / "again.npz")
    model = StrategicModel.load(tmp_path / "again.npz", data=data)
    model.step()
    model.step()
    expected = json.loads(path.with_suffix(".json").read_text())
    # Refits now winsorise the scores for `sd`, unlike the release that saved the model.
    actual = {name: model.measures[name] for name in expected}
    assert actual == pytest.approx(expected, abs=1e-4, nan_ok=True)


def test_model_format_2_resumes_with_unconstrained_actions():
    """The table has outliers, which refits of this format still include in the cost scales."""
    path, frame = DATA / "model-format-2", make_loans()
    data = frame.assign(savings=frame["savings"].mask(frame.index < 3, 2e5))
    model = StrategicModel.load(path.with_suffix(".npz"), data=data)
    model.run_model()
    expected = json.loads(path.with_suffix(".json").read_text())
    assert {name: model.measures[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    no_recourse = model.history.compute_group_measures([])["no_recourse"]
    assert np.isnan(no_recourse[:4]).all() and not np.isnan(no_recourse[4:]).any()


def test_model_format_3_resumes_with_frontiers():
    path = DATA / "model-format-3"
    model = StrategicModel.load(path.with_suffix(".npz"), data=make_loans())
    model.run_model()
    expected = json.loads(path.with_suffix(".json").read_text())
    # The release that saved it chose the cheaper of two actions within 2e-5 in utility.
    assert {name: model.measures[name] for name in expected} == pytest.approx(expected, abs=1e-4)
