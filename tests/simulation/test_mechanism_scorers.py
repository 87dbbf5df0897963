"""`enforce: scorer`, against brute force and against the same rules as thresholds."""

import copy
from functools import cache

import lattices
import numpy as np
import pandas as pd
import pytest
import yaml
from builders import make_applications, make_loan_scenario
from lattices import (
    COVARIANCE,
    INPUTS,
    enumerate_actions,
    make_lattice_pipeline,
    make_lattice_scenario,
    make_lattice_table,
)
from lightgbm import LGBMClassifier
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

import fairveil
from fairveil import InputError, StrategicModel
from fairveil.agents.recourse import multi_scorer
from fairveil.mechanisms.scorers.weighted_sum import combine_scorers
from fairveil.simulation.population_cache import PopulationCache

FRAME, LOANS = make_lattice_table(), make_applications()
ENFORCE_SCORER = {"decision_maker.enforce": "scorer"}
POPULATION_CACHE = PopulationCache()
# These steps make a row's actions enumerable, for tests whose subject is not the search.
COARSE_STEPS = {"income": {"step": 2000}, "savings": {"step": 1000}}
COST = {"shape": "quadratic", "covariance": COVARIANCE, "weight": 1}
LEARNERS = {
    "linear": LogisticRegression(),
    "boosted": LGBMClassifier(n_estimators=20, num_leaves=8, verbose=-1, n_jobs=1),
    "forest": RandomForestClassifier(10, min_samples_leaf=20, random_state=0),
}
# Each candidate has its own labels. `hours` has opposite signs in the last two.
LABELS = {
    "none": FRAME["repaid"] == "yes",
    "low_debt": FRAME["debt"].fillna(0) + 60 * FRAME["hours"] < 2200,
    "long_hours": FRAME["hours"] + 3 * (FRAME["degree"] == "college") + FRAME["age"] / 9 > 15,
}


@cache
def fit_classifier(learner, label):
    """Return `learner`, fitted to `LABELS[label]` with 10% of the labels flipped."""
    noisy_labels = LABELS[label] ^ (np.random.default_rng(0).random(len(FRAME)) < 0.1)
    return make_lattice_pipeline(copy.deepcopy(LEARNERS[learner])).fit(
        FRAME[INPUTS], noisy_labels.astype(int)
    )


def create_multi_scorer_model(
    learners, noise, cost=COST, population_cache=POPULATION_CACHE, **agents
):
    """Return a model with one of `learners` for each candidate, and the classifiers by name."""
    classifiers = {
        name: fit_classifier(learner, name) for name, learner in zip(LABELS, learners, strict=True)
    }
    scorers = {name: model for name, model in classifiers.items() if name != "none"}
    decision_maker = {
        "enforce": "scorer",
        "scorer": classifiers["none"],
        "scorers": scorers,
        "mechanism": "long_hours",
    }
    agents = {"cost": cost, "belief": {"prior": "random"}} | agents
    decision_maker |= {"noise": noise, "acceptance": 0.4}
    changes = {"decision_maker": decision_maker, "agents": agents}
    return lattices.create_model(
        make_lattice_scenario(FRAME), "pfa", population_cache, **changes
    ), classifiers


def compute_candidate_probabilities(model, classifiers, frame):
    """Return the acceptance probabilities of `frame`, as row × candidate."""
    decision_maker, probabilities = model.decision_maker, []
    for name in model.candidates:
        margins = (
            lattices.predict_log_odds(classifiers[name], frame)
            - decision_maker.thresholds.loc[name].iloc[0]
        )
        noise_scale = (
            model.settings.decision_maker.noise
            * decision_maker.rule_set.get_rule(name).score_model.sd
        )
        probabilities.append(expit(margins / noise_scale) if noise_scale else margins >= -1e-9)
    return np.transpose(probabilities)


def compute_optimality_gaps(model, classifiers, cost):
    """Return the utility that each sampled agent's action loses against the best feasible one."""
    agents = list(model.agents)[::13]
    enumerated = [enumerate_actions(FRAME.iloc[agent.row], cost) for agent in agents]
    probabilities = compute_candidate_probabilities(
        model, classifiers, pd.concat([actions for actions, _ in enumerated])
    )
    ends, gaps = np.cumsum([len(costs) for _, costs in enumerated])[:-1], []
    for agent, (actions, costs), block in zip(
        agents, enumerated, np.split(probabilities, ends), strict=True
    ):
        utilities = block @ agent.beliefs - agent.cost_weight * costs
        gaps.append(utilities.max() - utilities[lattices.find_chosen_action(agent, actions)])
    assert sum(agent.best_response != 0 for agent in agents) > 5
    return np.array(gaps)


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize(
    ("learners", "cost"),
    [
        (["linear"] * 3, COST),
        (["boosted"] * 3, COST | {"shape": "distance", "weight": 0.6}),
        (["forest", "linear", "boosted"], COST),
    ],
)
def test_chosen_action_is_within_tolerance_of_optimum_across_scorers(learners, cost, noise):
    assert (
        compute_optimality_gaps(*create_multi_scorer_model(learners, noise, cost), cost).max()
        <= 1e-3
    )


def test_blends_reduce_optimality_gap_of_tree_frontiers(monkeypatch):
    def compute_mean_gap():
        # A shared cache would return frontiers that were built under other limits.
        model, classifiers = create_multi_scorer_model(["boosted"] * 3, 0.1, population_cache=None)
        return compute_optimality_gaps(model, classifiers, COST).mean()

    monkeypatch.setattr(multi_scorer, "MAX_ENUMERATED_ACTIONS", 0)
    gap_with_blends = compute_mean_gap()
    monkeypatch.setattr(multi_scorer, "MAX_BLENDS", 0)
    assert gap_with_blends < compute_mean_gap() / 4


@pytest.mark.parametrize("noise", [0, 0.1])
def test_reported_optimality_gap_matches_fine_grid(noise):
    """Each scorer rewards one feature, so an action for both is on neither scorer's frontier."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(160, 2)), columns=["a", "b"])
    classifiers = [
        LogisticRegression().fit(frame, frame[name] + rng.normal(size=160) > 0) for name in "ab"
    ]
    frame = frame.assign(sex=["f", "m"] * 80, repaid=rng.choice(["yes", "no"], 160))
    frame["repaid"] = frame["repaid"].mask(frame["a"] + frame["b"] > 0, "yes")
    wide_limits = {"min": -20, "max": 20}
    scenario = make_lattice_scenario(frame, {"a": wide_limits, "b": wide_limits}) | {
        "regimes": ["pfa"],
        "rounds": 1,
    }
    decision_maker = {
        "enforce": "scorer",
        "scorer": classifiers[0],
        "scorers": {"b": classifiers[1]},
        "noise": noise,
    }
    scenario["decision_maker"] = decision_maker | {
        "mechanism": "b",
        "thresholds": {"none": 1.5, "b": 1.5},
    }
    scenario["agents"] = {"cost": {"weight": 0.5, "covariance": np.eye(2).tolist()}}
    model, steps = StrategicModel(scenario), np.linspace(-0.5, 2, 501)
    grid = np.dstack(np.meshgrid(steps, steps)).reshape(-1, 2)

    def compute_utilities(start, actions):
        total = -0.25 * (actions**2).sum(axis=1)
        for name, classifier in zip(model.candidates, classifiers, strict=True):
            margins = (start + actions) @ classifier.coef_[0] + classifier.intercept_ - 1.5
            noise_scale = noise * model.decision_maker.rule_set.get_rule(name).score_model.sd
            total += (expit(margins / noise_scale) if noise else margins >= -1e-5) / 2
        return total

    gaps = []
    for agent in model.agents:
        start, end = (
            features[["a", "b"]].to_numpy("f8")
            for features in (agent.features, agent.best_response_features)
        )
        gaps.append(
            max(
                compute_utilities(start, grid).max()
                - compute_utilities(start, (end - start)[None])[0],
                0,
            )
        )
    search = fairveil.run(scenario).record["fits"][0]["search"]
    assert search["most"] == pytest.approx(max(gaps), rel=0.3, abs=1e-3 if noise else 4e-3)
    assert max(gaps) < (1e-3 if noise else 0.02)


@pytest.mark.parametrize("learners", [["linear"] * 3, ["boosted"] * 3, list(LEARNERS)])
def test_blend_equals_weighted_sum_up_to_a_constant(learners):
    model, _ = create_multi_scorer_model(learners, 0.1)
    scorers = [
        model.decision_maker.rule_set.get_rule(name).score_model.scorer for name in model.candidates
    ]
    rows, weights = model.replicate.context.table.features, [0.2, 1.5, 0.7]
    expected = sum(
        weight * scorer.score(rows) for scorer, weight in zip(scorers, weights, strict=True)
    )
    assert np.ptp(combine_scorers(scorers, weights).score(rows) - expected) < 1e-9


def test_belief_update_uses_each_candidates_probability():
    model, classifiers = create_multi_scorer_model(["linear", "boosted", "linear"], 0.3)
    priors, applicants = model.applicants.read_column("beliefs").T.copy(), model.applicants
    model.step()
    indices = np.arange(applicants.size)
    probabilities = compute_candidate_probabilities(
        model, classifiers, applicants.action_model.get_submitted_features(indices)
    )
    np.testing.assert_allclose(applicants.chances().T, probabilities, atol=1e-4)
    likelihood = np.where(
        applicants.read_column("accepted")[:, None], probabilities, 1 - probabilities
    )
    expected = priors * likelihood.clip(1e-6) ** 0.5
    actual = applicants.read_column("beliefs").T
    np.testing.assert_allclose(actual, expected / expected.sum(axis=1)[:, None], atol=1e-3)


def test_action_for_wrong_scorer_counts_as_move_despite_score_loss():
    prior = {"prior": {"none": 0, "low_debt": 1, "long_hours": 0}, "rate": 0}
    model, classifiers = create_multi_scorer_model(["linear"] * 3, 0.1, belief=prior)
    applicants, indices = model.applicants, np.arange(model.applicants.size)
    model.step()
    rows = (
        applicants.cohort_index.get_initial_features(indices),
        applicants.action_model.get_submitted_features(indices),
    )
    gains = [
        np.diff(
            [lattices.predict_log_odds(classifiers[name], features) for features in rows], axis=0
        )[0]
        / model.decision_maker.rule_set.get_rule(name).score_model.sd
        for name in LABELS
    ]
    assert (applicants.read_column("move") < -0.01).sum() > 10
    np.testing.assert_allclose(applicants.read_column("move"), gains[2], atol=1e-4)
    assert model.measures["moved"] == pytest.approx((np.max(gains, axis=0) > 0.01).mean())


def test_reading_columns_mid_round_changes_no_result():
    class ColumnReadingModel(StrategicModel):
        def decide(self):
            self.highest = self.applicants.position.max()
            super().decide()

    baseline, _ = create_multi_scorer_model(["linear"] * 3, 0.1)
    reading_model = ColumnReadingModel(baseline.replicate)
    for model in (baseline, reading_model):
        model.run_model()
    assert reading_model.measures == baseline.measures


def test_worst_case_policy_targets_scorer_with_largest_shortfall():
    model, classifiers = create_multi_scorer_model(
        ["linear"] * 3, 0.5, policy="worst_case", belief={"prior": "uniform"}
    )
    rows = model.applicants.cohort_index.get_initial_features(np.arange(model.applicants.size))
    worst_candidates = compute_candidate_probabilities(model, classifiers, rows).argmin(axis=1)
    certain_model, _ = create_multi_scorer_model(["linear"] * 3, 0.5)
    certain_model.applicants.beliefs = np.eye(3)[worst_candidates].T
    for instance in (model, certain_model):
        instance.step()
    assert len(set(worst_candidates)) == 3
    assert np.array_equal(
        model.applicants.read_column("move"), certain_model.applicants.read_column("move")
    )


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("copied", [False, True])
def test_single_shared_scorer_matches_threshold_enforcement(copied, noise):
    """The engine treats a copy as a distinct scorer, so it uses the multi-scorer solver."""
    model = fit_classifier("boosted", "none")
    decision_maker = {"scorer": model, "noise": noise, "mechanism": "strict"}
    decision_maker["thresholds"] = {"none": -0.5, "strict": 1.2, "lax": -1.5}
    scenario = make_lattice_scenario(FRAME) | {
        "regimes": ["unconstrained", "public", "private", "pfa"]
    }
    scenario["agents"] = {
        "carryover": 0.5,
        "belief": {"candidates": list(decision_maker["thresholds"])},
    }
    scorers = {name: copy.deepcopy(model) if copied else model for name in ("strict", "lax")}
    expected = fairveil.run(scenario, decision_maker=decision_maker)
    actual = fairveil.run(
        scenario, decision_maker=decision_maker | {"enforce": "scorer", "scorers": scorers}
    )
    assert expected.summary()["moved"].min() > 0
    pd.testing.assert_frame_equal(actual.groups, expected.groups, atol=1e-5)


@pytest.mark.parametrize("scorer", ["logistic", "boosting"])
def test_decisions_are_invariant_to_agent_groups(scorer):
    frame = LOANS.assign(test=np.where(LOANS.index % 3, "no", "yes"))
    swapped = frame["sex"].where(frame["test"] == "no", frame["sex"].to_numpy()[::-1])

    def simulate_decisions(frame, enforce):
        decision_maker = {"enforce": enforce, "noise": 0, "scorer": scorer, "use_sensitive": True}
        scenario = make_loan_scenario(frame, held_out="test", mutable=COARSE_STEPS) | {
            "replicates": 1,
            "trace": {"agents": "all"},
        }
        scenario["regimes"] = ["unconstrained", "public", "private", "pfa"]
        agents = {"belief": {"candidates": ["none", "dp"]}}
        trajectories = fairveil.run(scenario, decision_maker=decision_maker, agents=agents).agents
        return trajectories.set_index(["regime", "round", "row"])["accepted"].sort_index()

    swapped_frame = frame.assign(sex=swapped)
    assert simulate_decisions(frame, "scorer").equals(simulate_decisions(swapped_frame, "scorer"))
    assert not simulate_decisions(frame, "thresholds").equals(
        simulate_decisions(swapped_frame, "thresholds")
    )


def make_proxy_table():
    """Return `LOANS` with a `height` that is a proxy for `sex`."""
    rng = np.random.default_rng(1)
    return LOANS.assign(height=(rng.normal(165 + 12 * (LOANS["sex"] == "male"), 6)).round())


def test_run_reports_proxy_used_by_scorer():
    result = fairveil.run(
        make_loan_scenario(make_proxy_table(), mutable=COARSE_STEPS), **ENFORCE_SCORER
    )
    gaps = result.rounds.query("round == 0").groupby("regime")["dp_gap"].mean()
    assert gaps["public"] < 0.07 < 0.2 < gaps["unconstrained"]
    assert all(fit["inference"]["dp"]["group_auc"] > 0.85 for fit in result.record["fits"][::2])
    assert any("leans more on 'height'" in note for note in result.notes)
    assert not any("depends on the group" in note for note in result.notes)


def make_retraining_scenario(frame, mutable, **decision_maker):
    """Return a scenario on `frame` that refits each mechanism's scorer every second round."""
    decision_maker |= {"enforce": "scorer", "training": "retrain", "retrain_every": 2}
    scenario = make_loan_scenario(frame, mutable=mutable) | {
        "rounds": 6,
        "decision_maker": decision_maker,
    }
    return scenario | {"agents": {"carryover": 1, "cost": {"by_group": {"female": 8}}}}


def test_retraining_satisfies_constraint_on_submitted_features():
    model = StrategicModel(
        make_retraining_scenario(make_proxy_table(), ["income", "savings"]), "public"
    )
    initial_scorer = model.decision_maker.scorer
    model.step()
    model.step()
    refit, decision_maker = model.decision_maker.refits[0]["mechanisms"]["dp"], model.decision_maker
    observed = model._retrainer.applicants
    submitted = observed.action_model.get_submitted_features(np.arange(observed.size))

    def compute_dp_gap(scorer):
        accepted = scorer.score(submitted) >= refit["thresholds"]["male"]
        return np.ptp(pd.Series(accepted).groupby(observed.group).mean())

    assert compute_dp_gap(decision_maker.scorer) == pytest.approx(refit["training_gap"])
    assert compute_dp_gap(decision_maker.scorer) <= 0.01 < 0.03 < compute_dp_gap(initial_scorer)


@pytest.mark.parametrize("scorer", ["logistic", "boosting"])
def test_loaded_model_resumes_through_refits_and_mechanism_change(scorer, tmp_path):
    frame = make_proxy_table()[:900]
    mutable = COARSE_STEPS if scorer == "boosting" else ["income", "savings"]
    scenario = make_retraining_scenario(frame, mutable, scorer=scorer) | {"rounds": 4}
    model = StrategicModel(scenario, "private" if scorer == "boosting" else "pfa")
    model.step()
    model.step()
    model.save(tmp_path / "model.npz")
    loaded = StrategicModel.load(tmp_path / "model.npz", data=frame)
    for instance in (model, loaded):
        instance.decision_maker.mechanism = "dp@0.1"
        instance.run_model()
    assert loaded.measures == pytest.approx(model.measures, nan_ok=True)


def test_mechanism_event_switches_all_agents_to_new_scorer():
    scenario = make_loan_scenario(make_proxy_table()) | {
        "events": [{"round": 2, "mechanism": "eop"}]
    }
    actual = StrategicModel(scenario, "public", **ENFORCE_SCORER)
    expected = StrategicModel(
        make_loan_scenario(make_proxy_table()),
        "public",
        decision_maker={"enforce": "scorer", "mechanism": "eop"},
    )
    for model in (actual, expected):
        model.run_model()
    for name in ("dp_gap", "acceptance", "cost", "welfare"):
        assert actual.measures[name] == pytest.approx(expected.measures[name], abs=3e-3)
    assert actual.datacollector.get_model_vars_dataframe()["dp_gap"][1] < 0.05


def test_agents_without_mutable_features_learn_the_scorer():
    result = fairveil.run(
        make_loan_scenario(make_proxy_table(), mutable=[]), regimes=["pfa"], **ENFORCE_SCORER
    )
    assert result.summary()["moved"].item() == 0
    assert result.summary()["belief_true"].item() > 0.27


def test_scorer_files_are_candidates_in_models_and_designs(tmp_path):
    frame, inputs = make_proxy_table(), ["income", "savings", "height"]
    frame.to_csv(tmp_path / "loans.csv", index=False)
    for name, tolerance in (("fair", 0.01), ("fairish", 0.1)):
        classifier = fairveil.FairClassifier(tolerance=tolerance, favourable="yes")
        classifier.fit(frame[inputs], frame["repaid"], sensitive_features=frame["sex"])
        classifier.save(tmp_path / f"{name}.scorer")
    scenario = make_loan_scenario(mutable=COARSE_STEPS)
    scenario["population"] |= {"data": None, "file": "loans.csv"}
    scorers = {"fair": "fair.scorer", "fairish": {"scorer": "fairish.scorer"}}
    scenario["decision_maker"] = {"enforce": "scorer", "mechanism": "fairish", "scorers": scorers}
    (path := tmp_path / "scenario.yaml").write_text(yaml.safe_dump(scenario))

    model = StrategicModel(path)
    assert model.candidates == ("none", "fair", "fairish")
    rows = frame.iloc[[agent.row for agent in model.agents]]
    assert np.array_equal(
        model.applicants.read_column("accepted"), classifier.predict(rows) == "yes"
    )
    assert "gain_fair" in next(iter(model.agents)).menu
    options = fairveil.design(path, rounds=2).tables["options"]["publish"]
    assert "fair, fairish, none" in set(options) and len(options) == 5
    fairveil.run(path, rounds=1, replicates=1).save(tmp_path / "run")
    assert str(tmp_path) not in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"decision_maker.mechanism": "pp"}, "mechanism: a scorer can be trained under"),
        ({"agents.belief.candidates": "dp,maximin"}, "candidates: .* not under 'maximin'"),
        ({"decision_maker.thresholds": {"dp": {"male": 0, "female": 1}}}, "thresholds.dp: .* one"),
        ({"decision_maker.training": "strategic"}, "training: .*Use 'retrain'"),
        ({"agents.moves": "free"}, "agents.moves: free moves follow one"),
        ({"population.score": "age"}, "population.score: a column"),
        ({"decision_maker.scorers": {"mine": "lost.scorer"}}, "decision_maker.scorers.mine: "),
        ({"decision_maker.scorers": {"none": "boosting"}}, "scorers.none: give the plain"),
        ({"decision_maker": {"enforce": "thresholds", "scorers": {"a": "boosting"}}}, "it needs"),
    ],
)
def test_settings_that_need_groups_or_one_scale_are_rejected(changes, message):
    with pytest.raises(InputError, match=message):
        fairveil.run(make_loan_scenario(), **ENFORCE_SCORER | changes)


def test_group_aware_scorer_and_group_threshold_are_rejected():
    inputs = ["income", "sex"]
    group_aware_classifier = LGBMClassifier(n_estimators=20, verbose=-1)
    group_aware_classifier.fit(LOANS[inputs].astype({"sex": "category"}), LOANS["repaid"])
    with pytest.raises(InputError, match=r"scorers\.mine: it uses 'sex'"):
        fairveil.run(
            make_loan_scenario(LOANS),
            decision_maker={"enforce": "scorer", "scorers": {"mine": group_aware_classifier}},
        )
    model = StrategicModel(make_loan_scenario(LOANS, mutable=COARSE_STEPS), **ENFORCE_SCORER)
    with pytest.raises(InputError, match="no decision uses the group"):
        model.decision_maker.thresholds = {"dp": {"female": -1}}


def test_risk_and_approval_models_use_separate_thresholds():
    inputs = LOANS[["income", "savings"]] / 1000
    frame = LOANS.assign(**inputs)
    risk, approval = (
        LogisticRegression().fit(inputs, 1 * (LOANS["repaid"] == name)) for name in ("no", "yes")
    )
    mutable = {"income": {"step": 2}, "savings": {"step": 1}}
    scenario = make_loan_scenario(frame, score_kind="probability", mutable=mutable)
    decision_maker = {
        "enforce": "scorer",
        "mechanism": "risk",
        "thresholds": {"risk": 0.2, "good": 0.6},
    }
    with pytest.raises(InputError, match=r"scorers\.risk\.higher_is: .*Set it to 'worse'"):
        StrategicModel(
            scenario, decision_maker=decision_maker | {"scorers": {"risk": risk, "good": approval}}
        )
    decision_maker["scorers"] = {"risk": {"scorer": risk, "higher_is": "worse"}, "good": approval}
    model = StrategicModel(scenario, decision_maker=decision_maker)
    rows = inputs.iloc[model.agents.get("row")]
    assert np.array_equal(
        model.applicants.read_column("accepted"), risk.predict_proba(rows)[:, 1] <= 0.2
    )
    result = fairveil.run(scenario, decision_maker=decision_maker, rounds=1, replicates=1)
    mechanisms = result.record["fits"][0]["mechanisms"]
    assert [mechanisms[name]["thresholds"]["male"] for name in ("risk", "good")] == pytest.approx(
        [0.2, 0.6]
    )


def test_default_selection_rate_prevents_degenerate_scorer():
    rng = np.random.default_rng(0)
    logits = 2.8 + (LOANS["income"] - 50_000) / 4500
    frame = LOANS.assign(repaid=np.where(logits + rng.logistic(size=len(LOANS)) > 0, "yes", "no"))

    def compute_selection_rates(**decision_maker):
        model = StrategicModel(make_loan_scenario(frame), "public", decision_maker=decision_maker)
        return model.replicate.acceptance, model.measures["acceptance"]

    assert (
        compute_selection_rates()[0] is None
        and compute_selection_rates(enforce="scorer", acceptance="free")[1] > 0.95
    )
    assert compute_selection_rates(enforce="scorer") == pytest.approx(
        [(frame["repaid"] == "yes").mean()] * 2, abs=0.03
    )
