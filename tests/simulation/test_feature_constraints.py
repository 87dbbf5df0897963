"""Feature constraints and constrained actions, in combination with other settings."""

import pickle
import tracemalloc
from functools import cache

import numpy as np
import pandas as pd
import pytest
import yaml
from builders import SHARED_DATA, make_loan_scenario, make_loans
from lattices import (
    DEGREES,
    INPUTS,
    JOBS,
    MUTABLE,
    make_lattice_pipeline,
    make_lattice_scenario,
    make_lattice_table,
)
from sklearn.naive_bayes import GaussianNB

import fairveil
from fairveil import InputError, StrategicModel
from fairveil.agents.recourse import batching
from fairveil.agents.recourse.trees.solver import TreeRecourseSolver
from fairveil.scenarios.datasets import DATASETS

FRAME = make_lattice_table()
BANK = {
    "file": SHARED_DATA / "bank.csv",
    "label": "y",
    "favourable": "yes",
    "group": "marital",
    "missing": {"education": ["unknown"], "*": []},
    "mutable": {
        "balance": {"most": 2000},
        "duration": {"direction": "up"},
        "housing": {"cost": 0.03},
        "education": {
            "order": ["primary", "secondary", "tertiary"],
            "direction": "up",
            "cost": 0.05,
        },
    },
}


@cache
def read_source_table(name):
    """Return the mutable columns of the data set `name`, and the constraints on each."""
    if name == "bank":
        table, constraints = pd.read_csv(BANK["file"], sep=";"), BANK["mutable"]
    else:
        dataset = DATASETS[name]
        table, constraints = dataset.read(), {key: {} for key in dataset.defaults["mutable"]}
        constraints |= dataset.feature_limits
    return table[list(constraints)], constraints


@pytest.mark.parametrize("carryover", [0, 0.5, 1])
@pytest.mark.parametrize("name", [*DATASETS, "bank"])
def test_submitted_values_satisfy_constraints(name, carryover, monkeypatch):
    if name not in ("german", "adult"):
        if not SHARED_DATA.exists():
            pytest.skip("the shared data sets are not available")
        monkeypatch.setenv("FAIRVEIL_DATA", str(SHARED_DATA))
    scorer = "boosting" if name in ("german", "bank") and carryover == 0.5 else "logistic"
    result = fairveil.run(
        {"population": (BANK if name == "bank" else {"dataset": name}) | {"size": 1500}},
        rounds=8,
        replicates=1,
        regimes="pfa",
        trace={"features": True},
        decision_maker={"scorer": scorer},
        agents={"carryover": carryover, "cost": {"weight": 0.5}},
    )
    table, constraints = read_source_table(name)
    change_count = 0
    for feature, limits in constraints.items():
        submitted = result.agents.pivot(index="round", columns="agent", values=f"x_{feature}")
        if "cost" in limits:
            submitted = submitted.astype(object)
            ranks = submitted.map(["", *limits.get("order", ["no", "yes"])].index)
            assert "order" not in limits or (ranks >= ranks.iloc[0]).all(axis=None)
            assert ((submitted == "") == (submitted.iloc[0] == "")).all(axis=None)
            continue
        values, source_values = submitted.to_numpy(), table[feature]
        assert (values >= np.minimum(limits.get("min", source_values.min()), values[0])).all()
        assert (values <= np.maximum(limits.get("max", source_values.max()), values[0])).all()
        assert (values % 1 == 0).all() or (source_values % 1).any()
        if carryover != 0.5:  # Only then are each round's initial values known.
            changes = np.diff(values, axis=0) if carryover else values[1:] - values[0]
            assert np.abs(changes).max() <= limits.get("most", np.inf) + 1e-12
        assert (
            {"up": 1, "down": -1}.get(limits.get("direction"), 0) * (values - values[0]) >= 0
        ).all()
        change_count += (values != values[0]).any(axis=0).sum()
    assert change_count > 100


def read_features(model):
    """Return every agent's `features` as one DataFrame."""
    applicants = model.applicants
    scores = applicants.read_column("score").astype("f8")
    features = applicants.action_model.get_features_at(np.arange(applicants.size), scores)
    return features.astype(object).infer_objects()


def test_carryover_scales_continuous_changes_and_samples_discrete_ones():
    mutable = MUTABLE | {"debt": {"step": 0}}
    agents = {"carryover": 0.3, "improvement": 0.6, "cost": {"weight": 1}}
    model = StrategicModel(
        make_lattice_scenario(make_lattice_table(5000), mutable, gameable="job"), agents=agents
    )
    sample, qualification_model = (
        list(model.agents)[::2],
        model.decision_maker.score_model.qualification_model,
    )
    before = read_features(model)[::2].reset_index(drop=True)
    submitted = pd.DataFrame([agent.best_response_features for agent in sample])
    qualification = np.array([agent.qualification for agent in sample])
    model.step()
    after, discrete = read_features(model)[::2].reset_index(drop=True), ["hours", "degree", "job"]
    np.testing.assert_allclose(after["debt"], 0.7 * before["debt"] + 0.3 * submitted["debt"])
    is_unchanged, is_retained, is_reverted = (
        (left[discrete] == right[discrete]).all(axis=1)
        for left, right in ((before, submitted), (after, submitted), (after, before))
    )
    assert (is_retained | is_reverted).all() and (~is_unchanged).sum() > 300
    assert is_retained[~is_unchanged].mean() == pytest.approx(0.3, abs=0.07)
    improvement = qualification_model.score(
        after.assign(job=before["job"])
    ) - qualification_model.score(before)
    np.testing.assert_allclose(
        [agent.qualification for agent in sample], qualification + 0.6 * improvement, atol=1e-5
    )
    submitted_qualification = qualification + 0.6 * (
        qualification_model.score(submitted.assign(job=before["job"]))
        - qualification_model.score(before)
    )
    assert [agent.qualified for agent in sample] == (submitted_qualification >= 0).tolist()
    np.testing.assert_allclose(
        [agent.score for agent in sample], model.decision_maker.scorer.score(after), atol=1e-5
    )


def compute_doubled_gain(score, best, reach, beliefs, thresholds, count):
    """Return twice the `best` gain, capped at `reach`."""
    return min(2.0 * best, reach)


DYNAMIC_SETTINGS = {
    "rounds": 7,
    "agents": {
        "carryover": 0.5,
        "policy": {"expected": 2, "likeliest": 1, "worst_case": 1, "never": 1},
        "cost": {"weight": {"lognormal": [2, 0.5]}},
        "belief": {"leak": 0.2},
    },
    "events": [{"round": 2, "cost_factor": 0.25}, {"round": 5, "mechanism": "eo"}],
}


@pytest.mark.parametrize("training", ["naive", "strategic", "retrain"])
@pytest.mark.parametrize("scorer", ["logistic", "boosting", "opaque"])
def test_loaded_model_resumes_identically_with_frontiers(scorer, training, tmp_path):
    frame = make_lattice_table(500)
    classifier = make_lattice_pipeline(GaussianNB()).fit(frame[INPUTS], frame["repaid"])
    load_settings = {"data": frame} | (
        {"decision_maker.scorer": classifier} if scorer == "opaque" else {}
    )
    decision_maker = {
        "scorer": classifier if scorer == "opaque" else scorer,
        "training": training,
        "retrain_every": 2,
    }
    model = StrategicModel(
        make_lattice_scenario(frame), decision_maker=decision_maker, **DYNAMIC_SETTINGS
    )
    for _ in range(3):
        model.step()
    edited_agent, rescored_agent = list(model.agents)[:2]
    edited_agent.features, rescored_agent.score, rescored_agent.cost_weight = (
        {"age": 69, "job": "casual"},
        0.0,
        1e-3,
    )
    model.save(tmp_path / "model.npz")
    copies = [
        StrategicModel.load(tmp_path / "model.npz", **load_settings),
        pickle.loads(pickle.dumps(model)),
    ]
    for instance in (model, *copies):
        instance.run_model()
    for instance in copies:
        assert pd.DataFrame(instance.history.compute_measures()).equals(
            pd.DataFrame(model.history.compute_measures())
        )
        assert (
            instance.agents[0].features.equals(edited_agent.features)
            and edited_agent.features["age"] == 69
        )
    assert len(model.decision_maker.refits) == 3 * (training == "retrain")
    expected_score = model.decision_maker.scorer.score(pd.DataFrame([edited_agent.features]))
    assert expected_score == pytest.approx(edited_agent.score, abs=1e-4)


def test_black_box_scorer_is_required_again_on_load(tmp_path):
    classifier, other_classifier = (
        make_lattice_pipeline(GaussianNB()).fit(frame[INPUTS], frame["repaid"])
        for frame in (FRAME, FRAME[:300])
    )
    StrategicModel(make_lattice_scenario(FRAME), decision_maker={"scorer": classifier}).save(
        path := tmp_path / "m.npz"
    )
    for settings, message in (
        ({}, "Give it again"),
        ({"scorer": other_classifier}, "another scorer"),
    ):
        with pytest.raises(InputError, match=message):
            StrategicModel.load(path, data=FRAME, decision_maker=settings)
    with pytest.raises(InputError, match="Fit your estimator first"):
        StrategicModel(make_lattice_scenario(FRAME), decision_maker={"scorer": GaussianNB()}).save(
            tmp_path / "n"
        )


@pytest.mark.parametrize("scorer", ["logistic", "boosting"])
def test_strategic_training_closes_gap_under_constrained_actions(scorer):
    settings = {
        "regimes": "public",
        "rounds": 1,
        "agents": {"cost": {"weight": 3, "by_group": {"female": 0.1}}},
    }
    naive, strategic = (
        fairveil.run(
            make_lattice_scenario(make_lattice_table(6000)),
            decision_maker={"scorer": scorer, "training": training},
            **settings,
        )
        .summary()["dp_gap"]
        .item()
        for training in ("naive", "strategic")
    )
    assert strategic < 0.06 and naive > 0.2


def test_external_gain_is_projected_to_first_action_that_reaches_it():
    class FixedGainModel(StrategicModel):
        def respond(self):
            self.applicants.position += 0.2

    scenario = make_lattice_scenario(FRAME) | {"decision_maker": {"scorer": "boosting"}}
    baseline = StrategicModel(scenario)
    by_stage, by_setter = FixedGainModel(baseline.replicate), StrategicModel(baseline.replicate)
    by_policy, sd = (
        StrategicModel(scenario, agents={"policy": compute_doubled_gain}),
        baseline.decision_maker.score_model.sd,
    )
    frontiers = [agent.menu for agent in list(baseline.agents)[:150]]
    for agent in by_setter.agents:
        agent.best_response = 0.2 * sd
    for model in (by_stage, by_setter, by_policy, baseline):
        model.step()
    for index, frontier in enumerate(frontiers):
        doubled = 2 * baseline.agents[index].move - 1e-5
        for model, requested_gain in (
            (by_stage, 0.2 * sd),
            (by_setter, 0.2 * sd),
            (by_policy, doubled),
        ):
            action, agent = (
                frontier.iloc[
                    min(frontier["gain"].searchsorted(requested_gain), len(frontier) - 1)
                ],
                model.agents[index],
            )
            assert (agent.move, agent.cost) == pytest.approx(
                (action["gain"], action["cost"]), abs=1e-4
            )
    assert list(frontiers[0]) == ["gain", "cost", "improvement", *(f"x_{name}" for name in MUTABLE)]
    assert max(map(len, frontiers)) > 3


def test_assigned_score_keeps_features_and_affects_recourse():
    class ScoreBonusModel(StrategicModel):
        def carry_over(self):
            self.applicants.score += 20

    model = ScoreBonusModel(make_lattice_scenario(FRAME), decision_maker={"noise": 0})
    agent = model.agents[0]
    features, score = agent.features, agent.score
    model.step()
    model.step()
    assert (
        agent.features.equals(features)
        and agent.score > score + 39 * model.decision_maker.score_model.sd
    )
    assert (model.measures["acceptance"], model.measures["cost"]) == (1, 0)
    assert model.history.compute_group_measures([])["social_burden"][-1].tolist() == [0, 0]


@pytest.mark.parametrize("action_type", ["free", "feasible"])
def test_feature_change_summary_matches_trajectories(action_type):
    mutable = MUTABLE if action_type == "feasible" else ["hours", "age"]
    result = fairveil.run(
        make_lattice_scenario(FRAME, mutable),
        regimes="pfa",
        trace={"features": True},
        agents={"moves": action_type, "cost": {"weight": 2}},
    )
    rows = result.agents.query("regime == 'pfa' and group == 'female'").set_index("agent")
    initial, final = (rows[rows["round"] == round_index] for round_index in (0, 3))
    movers = final["move"] > 0.01 * result.record["fits"][0]["sd"]
    actual = result.moves().loc["pfa", "female"]
    moved_shares = result.groups.query("regime == 'pfa' and group == 'female' and round == 3")[
        "moved"
    ]
    assert actual.loc["", "share"] == pytest.approx(movers.mean()) == moved_shares.item()
    changes = (final["x_hours"] - initial["x_hours"])[movers].loc[lambda values: values != 0]
    assert actual.loc["hours", "share"] == pytest.approx(len(changes) / len(final))
    assert actual.loc["hours", ["low", "median", "high"]].tolist() == pytest.approx(
        changes.quantile([0.25, 0.5, 0.75], "lower").tolist(), rel=1e-4
    )
    if action_type == "feasible":
        transitions = (initial["x_job"].astype(str) + " to " + final["x_job"].astype(str))[
            movers & (initial["x_job"] != final["x_job"])
        ]
        assert actual.loc["job", "commonest"] == transitions.mode().item()


def test_score_change_is_reported_in_user_units():
    frame = make_loans(2000).assign(
        p=lambda rows: 1 / (1 + np.exp((47_000 - rows["income"]) / 4_000))
    )
    result = fairveil.run(
        make_loan_scenario(frame, score="p", score_kind="probability", mutable=None),
        replicates=1,
        regimes="public",
        trace={},
    )
    final = result.agents.query("regime == 'public' and group == 'male' and round == 3")
    final = final[final["move"] > 0.01 * result.record["fits"][0]["sd"]]
    increases = (
        1 / (1 + np.exp(-final["score"] - final["move"])) - frame["p"][final["row"]].to_numpy()
    )
    assert result.moves().loc[("public", "male", "p"), "median"] == pytest.approx(
        increases.median(), rel=0.05
    )


def test_cost_scales_are_robust_to_outliers():
    frame = make_loans(2000)
    with_outliers = frame.assign(savings=frame["savings"].mask(frame.index < 8, 1e6))
    scales = [
        StrategicModel(
            make_loan_scenario(table, missing=[])
        ).decision_maker.score_model.action_space.cost_function.scales
        for table in (frame, with_outliers)
    ]
    np.testing.assert_allclose(*scales, rtol=0.08)


def test_binary_feature_cost_is_independent_of_encoding():
    frame = make_loans().assign(
        insured=lambda rows: (rows["repaid"] == "yes") ^ (rows["age"] % 4 == 0)
    )
    settings = {
        "agents": {"cost": {"weight": 0.3}},
        "decision_maker": {"noise": 0},
        "regimes": "public",
    }
    as_number, as_text = (
        fairveil.run(
            make_loan_scenario(
                frame.assign(insured=frame["insured"].map(encoding)), mutable="insured"
            ),
            **settings,
        ).summary()
        for encoding in ({True: 1, False: 0}, {True: "yes", False: "no"})
    )
    assert as_number["cost"].item() > 0.05
    assert as_text["cost"].item() == pytest.approx(as_number["cost"].item(), rel=0.05)


def test_gaussian_population_uses_constrained_actions_with_limits_or_trees():
    population = {"size": 600, "gaussian": {"training_size": 2000}}
    settings = {"rounds": 2, "replicates": 1, "regimes": "pfa", "trace": {"features": True}}
    limited = fairveil.run(
        "leak", population=population | {"mutable": {"skill": {"most": 0.1}}}, **settings
    )
    boosted = fairveil.run(
        "leak", population=population, decision_maker={"scorer": "boosting"}, **settings
    )
    assert [result.record["fits"][0]["moves"] for result in (limited, boosted)] == ["feasible"] * 2
    assert limited.agents.groupby("agent")["x_skill"].agg(np.ptp).max() == pytest.approx(0.1)


def test_copies_of_a_row_share_one_frontier():
    StrategicModel("german", rng=0, agents={"carryover": 0.5}).step()
    tracemalloc.start()
    model = StrategicModel("german", rng=0, rounds=5, population={"size": 2_000_000}, backend="cpu")
    model.run_model()
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (
        len(model.applicants.action_model.index.states.rows) == 300
        and allocated_bytes / 2_000_000 < 46
    )


def test_overriding_one_limit_keeps_other_mutable_features():
    scenario = fairveil.load_scenario("adult", **{"population.mutable.Hours_per_week.max": 45})
    limits = fairveil.run(scenario, rounds=1, replicates=1, regimes="public").record["limits"]
    assert limits["hours_per_week"] == {"min": 1, "max": 45, "step": 1, "most": 8}
    assert list(limits) == DATASETS["adult"].defaults["mutable"]


def test_search_reports_progress_and_enforces_size_limits(monkeypatch):
    scenario, progress = (
        make_lattice_scenario(make_lattice_table(3000))
        | {"decision_maker": {"scorer": "boosting"}},
        [],
    )
    token = batching.SEARCH_PROGRESS.set(lambda *counts: progress.append(counts))
    StrategicModel(scenario)
    batching.SEARCH_PROGRESS.reset(token)
    assert progress[:4] == [(233, 901), (466, 901), (699, 901), (901, 901)]
    monkeypatch.setattr(batching, "MAX_ACTIONS", 1000)
    with pytest.raises(InputError, match=r"the limit is 1,000\. Give the features coarser steps"):
        StrategicModel(scenario)
    monkeypatch.setattr(TreeRecourseSolver, "max_rows", 899)
    monkeypatch.delattr(TreeRecourseSolver, "build_frontiers")
    with pytest.raises(InputError, match=r"901 different rows.*the limit is 899"):
        StrategicModel(scenario)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("population.mutable.hours={min: 9, max: 3}", "hours: min (9) is above max (3)"),
        (
            f"population.mutable.degree.order={DEGREES[:2]}",
            "also holds 'college', outside its order",
        ),
        ("population.mutable.degree.order=[none, shcool, college]", "Did you mean 'school'?"),
        (f"population.mutable.job.order={JOBS}", "Leave the other keys out"),
        ("population.mutable.hours.order=[1, 2]", "Keep one kind"),
        ("population.mutable.age.order=[1, 2]", "list it under population.categorical"),
        ("population.mutable.region={max: 3}", "it is a category"),
        ("population.mutable.hours.maximum=3", "hours.maximum: unknown key. Did you mean 'max'?"),
        ("population.mutable.debt.most=100", "less than one step"),
        ("population.mutable.hours.direction=sideways", "'up', 'down' or 'both'"),
        ("agents.moves=free", "cannot change category"),
        ("agents.cost.p=2", "it needs 'shape: lp'"),
        ("agents.cost={shape: lp, covariance: [[2, 1], [1, 2]]}", "prices each feature on its own"),
        ("agents.cost={actions: [[1], [2]], covariance: [[1]]}", "can only move together"),
        (
            "decision_maker={scorer: boosting, training: strategic, fit_weights: true}",
            "'scorer: logistic'",
        ),
    ],
)
def test_invalid_constraints_give_one_error_line(change, message, command, tmp_path):
    FRAME.to_csv("applicants.csv", index=False)
    (tmp_path / "scenario.yaml").write_text(yaml.safe_dump(make_lattice_scenario("applicants.csv")))
    status, _, error = command("run", "scenario.yaml", "--set", change)
    assert (status, error.count("\n")) == (2, 1) and message in error
