"""Default steps, noise and `sd`, and the social burden, in cases that affect verdicts."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
from builders import make_applications, make_loan_scenario, make_loans
from sklearn.neighbors import KNeighborsClassifier

import fairveil
from fairveil.scenarios.schema.feature_constraints import find_step

ONE_ROUND = {"rounds": 1, "replicates": 1, "regimes": ["unconstrained"]}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.35, 0.36, 0.1 + 0.2], 0.01),
        (np.float32([0.35, 0.36, 1.07]), 0.01),
        ([41_000, -7_000, 0], 1000),
        ([16_000_001, 30], 1),
        ([123_456_789_012, 10], 1),
        ([0, 0], 1),
        ([1 / 3, 0.5], 0),
    ],
)
def test_default_step(values, expected):
    assert find_step(np.array(values, "f8")) == expected


def test_default_step_equals_precision_of_rounded_values():
    rng = np.random.default_rng(0)
    for decimals in range(-3, 6):
        values = rng.normal(0, 10.0 ** (rng.integers(1, 4) - decimals), 50).round(decimals)
        assert find_step(values) == pytest.approx(10.0**-decimals)


@pytest.mark.parametrize(
    "model", [lightgbm.LGBMClassifier(n_estimators=30, verbose=-1), KNeighborsClassifier(25)]
)
def test_nonlinear_scorer_changes_exceed_minimum_size(model):
    table, features = make_loans(900), ["income", "savings"]
    model.fit(table[features][::2], table["repaid"][::2] == "yes")
    scenario = make_loan_scenario(table, mutable={name: {"step": 0} for name in features})
    scenario |= {"decision_maker": {"scorer": model}, "trace": {"features": True}}
    agents = fairveil.run(scenario | ONE_ROUND).agents.query("round == 1")
    changes = (
        agents[["x_income", "x_savings"]].to_numpy() - table[features].to_numpy()[agents["row"]]
    )
    sizes = np.abs(changes / table[features].std().to_numpy())
    assert (sizes > 0).sum() > 30
    assert sizes[sizes > 0].min() > 0.009


def test_default_noise_is_zero_only_with_user_thresholds():
    def get_noise(**changes):
        return fairveil.load_scenario(make_loan_scenario(), **changes).decision_maker.noise

    user_threshold = {"thresholds": {"none": 0}}
    assert get_noise() == 0.1
    assert get_noise(decision_maker=user_threshold) == 0
    assert get_noise(decision_maker=user_threshold | {"noise": 0.2}) == 0.2
    assert (
        get_noise(decision_maker=user_threshold, agents={"belief": {"likelihood": "gaussian"}})
        == 0.1
    )


def test_sd_is_robust_to_extreme_scores():
    table = make_applications(2000).assign(rating=lambda rows: rows["income"] / 1000)
    expected = table["rating"].std()
    table.loc[::200, ["rating", "repaid"]] = -5000, "no"
    scenario = make_loan_scenario(table, score="rating", mutable=None, missing=[])
    assert fairveil.run(scenario | ONE_ROUND).record["fits"][0]["sd"] == pytest.approx(
        expected, rel=0.1
    )


@pytest.mark.parametrize(("mutable", "does_move"), [([], False), (None, True), (["rating"], True)])
def test_only_empty_mutable_list_makes_score_immutable(mutable, does_move):
    table = make_applications(600).assign(rating=lambda rows: rows["income"] / 1000)
    result = fairveil.run(make_loan_scenario(table, score="rating", mutable=mutable))
    assert "rawlsian" in result.regimes
    assert (result.rounds.groupby("regime")["moved"].max() > 0).tolist() == [does_move] * 5


def test_burden_increases_with_threshold():
    scenario = make_loan_scenario(mutable={"income": {"most": 4000}}) | ONE_ROUND
    thresholds = {"decision_maker.thresholds.none": [-1.5, -0.5, 0, 1.5, 3, 6]}
    groups = fairveil.run(scenario, sweep=thresholds).groups.query("round == 0")
    burdens = groups.groupby("group")["social_burden"].agg(list)
    assert all((np.diff(values) > 0).all() and values[-1] <= 1 for values in burdens)


def test_regimes_share_category_frontiers_under_outcomes_and_retraining():
    mutable = {
        "income": {},
        "age": {},
        "region": {"moves": [["south", "north", 0.01], ["north", "south", 0.01]]},
    }
    scenario = make_loan_scenario(make_loans(300, 1), mutable=mutable) | {
        "rounds": 12,
        "replicates": 1,
    }
    scenario |= {
        "decision_maker": {"training": "retrain"},
        "agents": {"outcomes": {"success": 0.05, "failure": -0.1}},
    }
    combined = fairveil.run(scenario, regimes=["unconstrained", "public", "private"]).rounds
    separate = fairveil.run(scenario, regimes=["private"]).rounds
    pd.testing.assert_frame_equal(
        combined.query("regime == 'private'").reset_index(drop=True), separate
    )


def test_no_movement_note_is_omitted_after_earlier_movement():
    events = [{"round": 3, "cost_factor": 1000}]
    result = fairveil.run(
        make_loan_scenario(mutable={"income": {"step": 1000}}), events=events, regimes=["public"]
    )
    assert result.summary("mean")["moved"].item() > 0.05 and not result.summary()["moved"].item()
    assert "Nobody changed" not in " ".join(result.notes)
