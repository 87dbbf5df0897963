"""Turnover, capacity, outcomes and selective labels in complete models."""

import numpy as np
import pandas as pd
import pytest
from builders import make_applications, make_loan_scenario
from scipy.integrate import quad
from scipy.special import expit
from scipy.stats import norm

import fairveil
from fairveil import InputError, StrategicModel

FRAME = make_applications(1500)
OUTCOMES = {"success": 0.05, "failure": -0.1}
COARSE_STEPS = {"income": {"step": 2000}, "savings": {"step": 1000}}
VARIANTS = {
    "free": {"agents.moves": "free"},
    "frontiers": {},
    "trees": {"decision_maker.scorer": "boosting"},
    "mechanism_scorers": {"decision_maker.enforce": "scorer"},
}
ALL_DYNAMICS = {
    "agents": {"network": 4, "turnover": 0.2, "outcomes": OUTCOMES, "carryover": 0.5},
    "decision_maker": {
        "capacity": 0.4,
        "training": "retrain",
        "retrain_every": 2,
        "observes": "accepted",
        "random_acceptance": 0.1,
    },
}


def make_gaussian_scenario(size, means=(0.25, -0.25)):
    """Return a scenario with one Gaussian feature, whose mean in each group is in `means`."""
    groups = {name: {"mean": [mean]} for name, mean in zip("ab", means, strict=True)}
    return {
        "seed": 0,
        "population": {"size": size, "gaussian": {"weights": {"x": 1}, "groups": groups}},
    }


@pytest.mark.parametrize("variant", VARIANTS)
def test_full_turnover_repeats_the_first_round(variant):
    agents = {"turnover": 1, "carryover": 1, "outcomes": OUTCOMES, "belief": {"prior": "random"}}
    model = StrategicModel(
        make_loan_scenario(FRAME), agents=agents, trace={"features": True}, **VARIANTS[variant]
    )
    model.run_model()
    rounds = [frame.reset_index(drop=True) for _, frame in model.trajectories.groupby("round")]
    deterministic_columns = ["score", "move", "qualified", "x_income", "x_savings"]
    assert rounds[1]["move"].any() and not rounds[1]["accepted"].equals(rounds[2]["accepted"])
    for later_round in rounds[2:]:
        pd.testing.assert_frame_equal(
            later_round[deterministic_columns], rounds[1][deterministic_columns]
        )
        assert later_round["newcomer"].all()


@pytest.mark.parametrize("variant", ["free", "frontiers"])
def test_newcomer_has_initial_features_and_refitted_score(variant):
    agents = {"turnover": {"accepted": 1}, "carryover": 1, "outcomes": OUTCOMES}
    decision_maker = {"training": "retrain", "retrain_every": 1}
    model = StrategicModel(
        make_loan_scenario(FRAME), agents=agents, decision_maker=decision_maker, **VARIANTS[variant]
    )
    next(agent for agent in model.agents if not agent.accepted).features = {"income": 99_000}
    model.run_model()
    assert model.agents.get("newcomer") == model.agents.get("accepted")
    for agent in model.agents.select(lambda candidate: candidate.newcomer, at_most=40):
        row = FRAME.iloc[[agent.row]]
        assert agent.features["income"] == pytest.approx(row["income"].item(), abs=0.1)
        assert agent.score == pytest.approx(model.decision_maker.scorer.score(row).item(), abs=1e-4)
        assert agent.beliefs == pytest.approx([0.25] * 4)


def test_newcomers_know_a_revealed_mechanism():
    events = [{"round": 2, "reveal": True}]
    result = fairveil.run(make_loan_scenario(), rounds=5, events=events, agents={"turnover": 0.5})
    assert (result.summary()["belief_true"] == 1).all()


@pytest.mark.parametrize("noise", [0, 1e-4, 0.1])
@pytest.mark.parametrize("variant", VARIANTS)
def test_expected_acceptance_equals_capacity_in_every_round(variant, noise):
    class RecordingModel(StrategicModel):
        def decide(self):
            applicants, parameters = self.applicants, self.applicants.terms
            margins = (
                applicants.read_column("position") - parameters.true.astype("f4")[applicants.group]
            )
            shifted_margins = margins.astype("f8") - parameters.capacity_shift
            probabilities = (
                expit(shifted_margins / noise)
                if noise
                else (shifted_margins > 0) + parameters.tie_probability * (shifted_margins == 0)
            )
            shares.append(probabilities.mean())
            super().decide()

    shares, decision_maker = [], {"capacity": 0.3, "noise": noise}
    frame = FRAME.assign(income=FRAME["income"] // 2000, savings=FRAME["savings"] // 500)
    model = RecordingModel(
        make_loan_scenario(frame, size=40_000),
        rounds=6,
        decision_maker=decision_maker,
        **VARIANTS[variant],
    )
    model.run_model()
    rounds = model.datacollector.get_model_vars_dataframe()
    assert shares == pytest.approx([0.3] * 6, abs=2e-4)
    assert rounds["acceptance"][1:].tolist() == pytest.approx([0.3] * 6, abs=0.005)
    assert rounds["threshold_shift"][0] == 0 < rounds["threshold_shift"][6]
    assert model.decision_maker.threshold_shift == rounds["threshold_shift"][6]


def test_frontier_burden_uses_the_shifted_threshold():
    # Without improvement, the same agents are qualified in both models.
    scenario = make_loan_scenario(FRAME) | {"agents": {"improvement": 0}}
    model = StrategicModel(scenario, "public", decision_maker={"capacity": 0.3})
    model.step()
    decision_maker = model.decision_maker
    fixed_model = StrategicModel(scenario, "public", decision_maker={"acceptance": 0.3})
    fixed_model.decision_maker.thresholds = (
        decision_maker.thresholds + decision_maker.threshold_shift * decision_maker.score_model.sd
    )
    fixed_model.step()
    actual, expected = (
        source.history.compute_group_measures([])["social_burden"][-1]
        for source in (model, fixed_model)
    )
    assert decision_maker.threshold_shift > 0.05
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("mechanism", ["none", "dp"])
def test_one_round_of_outcomes_matches_mean_change_of_liu_et_al(mechanism):
    """Δμ = ∫ π(x) τ(x) [c₊ ρ(x) + c₋ (1 - ρ(x))] dx, for scores π, selection τ and success ρ."""
    decision_maker = {"mechanism": mechanism, "noise": 0, "false_positive_cost": 3}
    agents = {"outcomes": {"success": 0.075, "failure": -0.15}, "policy": "never"}
    model = StrategicModel(
        make_gaussian_scenario(400_000), "public", agents=agents, decision_maker=decision_maker
    )
    initial_columns = [
        model.applicants.read_column(name).astype("f8") for name in ("score", "qualification")
    ]
    model.step()
    scorer, groups = model.decision_maker.scorer, model.history.compute_group_measures([])
    thresholds = (
        model.decision_maker.thresholds.loc[mechanism] - scorer.intercept
    ) / scorer.weights["x"]
    score_changes = model.applicants.read_column("score") - initial_columns[0]
    for group, (mean, threshold) in enumerate(zip((0.25, -0.25), thresholds, strict=True)):

        def integrate_payoff(success, failure, mean=mean, threshold=threshold):
            def compute_density(x):
                return norm.pdf(x, mean) * (failure + (success - failure) * norm.cdf(x / 0.5))

            return quad(compute_density, threshold, np.inf)[0]

        actual = groups["score_change"][1, group]
        assert actual == pytest.approx(integrate_payoff(0.075, -0.15), abs=3e-4)
        assert actual == pytest.approx(
            score_changes[model.applicants.group == group].mean(), abs=1e-6
        )
        assert groups["profit"][1, group] == pytest.approx(integrate_payoff(1, -3), abs=5e-3)
    qualification_slope = model.decision_maker.score_model.sd / scorer.weights["x"]
    qualification_changes = model.applicants.read_column("qualification") - initial_columns[1]
    np.testing.assert_allclose(
        qualification_changes, qualification_slope * score_changes, atol=1e-5
    )


def test_parity_lowers_protected_group_score_in_bundled_scenario():
    result = fairveil.run("lasting-outcomes", regimes=["unconstrained", "public"], replicates=2)
    unconstrained, constrained = (
        result.get_trajectories(regime, "score_change", result.record["protected"])[:, [1, -1]]
        for regime in result.regimes
    )
    assert (
        (constrained[:, 0] < 0).all()
        and (unconstrained > 0).all()
        and (constrained < unconstrained).all()
    )


@pytest.mark.parametrize("variant", ["free", "frontiers"])
def test_outcomes_persist_through_refit_without_changing_features(variant):
    agents = {"outcomes": {"success": 0.2, "failure": -0.3}}
    decision_maker = {"training": "retrain", "retrain_every": 2}
    model = StrategicModel(
        make_loan_scenario(FRAME), agents=agents, decision_maker=decision_maker, **VARIANTS[variant]
    )
    model.run_model()
    changed_agents = model.agents.select(lambda agent: agent.score_change, at_most=60)
    assert len(model.decision_maker.refits) == 1 and len(changed_agents) == 60
    for agent in changed_agents:
        row = FRAME.iloc[[agent.row]]
        assert agent.features["income"] == pytest.approx(row["income"].item(), abs=0.1)
        feature_score = model.decision_maker.scorer.score(row).item()
        assert agent.score == pytest.approx(feature_score + agent.score_change, abs=1e-4)


def test_random_acceptance_restores_constraint_under_selective_labels():
    """All observed positives were accepted, so the observed TPR gap is already zero."""

    def compute_tpr_gap(**decision_maker):
        decision_maker |= {
            "mechanism": "eop",
            "training": "retrain",
            "retrain_every": 1,
            "noise": 0,
        }
        scenario = make_gaussian_scenario(100_000, (0.5, -1)) | {
            "decision_maker": decision_maker | {"acceptance": 0.25}
        }
        model = StrategicModel(scenario, "unconstrained", agents={"policy": "never"})
        model.step()
        model.decision_maker.mechanism = "eop"
        model.step()
        return np.ptp(model.history.compute_group_measures([])["tpr"][-1])

    assert compute_tpr_gap() < 0.04 and compute_tpr_gap(observes="accepted") > 0.15
    assert compute_tpr_gap(observes="accepted", random_acceptance=0.2) < 0.06


def test_refit_ignores_labels_of_rejected_rows():
    def collect_refits(qualification_shift):
        decision_maker = {
            "training": "retrain",
            "retrain_every": 1,
            "observes": "accepted",
            "noise": 0,
        }
        model = StrategicModel(make_loan_scenario(FRAME), "public", decision_maker=decision_maker)
        rows = model._retrainer.applicants
        rows.qualification[rows.read_column("score") < -1.5] += qualification_shift
        model.step()
        return model.decision_maker.refits

    assert "weights" in collect_refits(0)[0] and collect_refits(0) == collect_refits(50)


@pytest.mark.parametrize("variant", VARIANTS)
def test_loaded_model_resumes_identically_with_all_dynamics(variant, tmp_path):
    # Coarse steps avoid a slow multi-scorer search at every refit.
    population = {"mutable": COARSE_STEPS} if variant == "mechanism_scorers" else {}
    scenario = make_loan_scenario(FRAME, **population)
    model = StrategicModel(scenario, rounds=5, **ALL_DYNAMICS, **VARIANTS[variant])
    for _ in range(3):
        model.step()
    model.save(tmp_path / "model.npz")
    loaded = StrategicModel.load(tmp_path / "model.npz", data=FRAME)
    for instance in (model, loaded):
        instance.run_model()
    assert not any("failed" in refit for refit in model.decision_maker.refits)
    pd.testing.assert_frame_equal(
        *(instance.datacollector.get_model_vars_dataframe() for instance in (model, loaded))
    )


def test_output_is_independent_of_thread_and_worker_counts(tmp_path, monkeypatch):
    scenario = (
        make_gaussian_scenario(150_000)
        | ALL_DYNAMICS
        | {"rounds": 3, "replicates": 2, "regimes": ["pfa"]}
    )
    outputs = []
    for threads, workers in ((1, 1), (2, 1), (2, 2)):
        monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", threads)
        fairveil.run(scenario, workers=workers, trace={"agents": 50}).save(
            output_directory := tmp_path / f"{threads}{workers}"
        )
        outputs.append({path.name: path.read_bytes() for path in output_directory.iterdir()})
    assert outputs[0] == outputs[1] == outputs[2]


def test_sweep_and_design_support_dynamics_and_cells_drop_unused_measures():
    regimes = ["public", "pfa"]
    sweep = {"decision_maker.capacity": [None, 0.3], "agents.network": [0, 8]}
    result = fairveil.run(
        make_loan_scenario(), sweep=sweep, agents={"turnover": 0.1}, regimes=regimes
    )
    expected = fairveil.run(
        make_loan_scenario(), agents={"turnover": 0.1, "network": 8}, regimes=regimes
    )
    cell = result.at({"decision_maker.capacity": None, "agents.network": 8})
    pd.testing.assert_frame_equal(cell.rounds, expected.rounds)
    assert "threshold_shift" in result.rounds and not result.failures
    scenario = make_loan_scenario(FRAME, mutable=COARSE_STEPS)
    study = fairveil.design(scenario, rounds=2, pool=["none"], **ALL_DYNAMICS)
    assert study.tables["options"]["acceptance"].tolist() == pytest.approx([0.4] * 3, abs=0.04)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(
            ({"decision_maker.capacity": capacity}, "capacity: .*between 0 and 1")
            for capacity in (0, 1, 30)
        ),
        ({"decision_maker": {"capacity": 0.3, "acceptance": 0.5}}, "acceptance: .* the capacity"),
        ({"decision_maker": {"capacity": 0.1, "random_acceptance": 0.2}}, "fill the capacity"),
        ({"decision_maker": {"capacity": 0.3, "thresholds": {"dp": np.inf}}}, "capacity: no shift"),
        ({"decision_maker.observes": "accepted"}, "Add 'training: retrain'"),
        ({"agents.turnover": 1.5}, "agents.turnover"),
        ({"agents.turnover": {"acepted": 1}}, "acepted"),
        ({"agents": {"network": 8, "belief": {"shared": True}}}, "whole group already"),
    ],
)
def test_invalid_settings_are_rejected(changes, message):
    with pytest.raises(InputError, match=message):
        fairveil.run(make_loan_scenario(), **changes)
