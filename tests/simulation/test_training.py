"""Strategic training, retraining and user-supplied linear scorers."""

import copy
from itertools import product

import numpy as np
import pandas as pd
import pytest
import reference
from builders import LOAN_ROLES, make_loan_scenario, make_loans
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler
from sklearn.svm import LinearSVC

import fairveil
from fairveil import InputError, StrategicModel
from fairveil.mechanisms.metrics.confusion import compute_rates

UNEQUAL_COSTS = {
    "adult": {"agents.cost": {"weight": 2, "by_group": {"female": 4}}},
    "gaussian": {"agents.cost.by_group": {"disadvantaged": 4}},
}
STRATEGIC = {"decision_maker.training": "strategic"}


class ReferenceEvaluator:
    """The training rows' expected accuracy and acceptance after best responses, in float64."""

    def __init__(self, score_model):
        rows, self.action_space = (
            score_model.context.get_sample(0).training,
            score_model.action_space,
        )
        self.scores = score_model.scorer.score(rows.features)
        self.groups = [
            (self.scores[rows.groups == group], rows.qualification[rows.groups == group], weight)
            for group, weight in enumerate(score_model.context.cost_weights)
        ]
        self.noise = 0.1 * score_model.sd
        self.shortfalls = score_model.sd * np.linspace(-2, 1.5, 1401)
        self.gains = [self.compute_best_gains(weight) for _, _, weight in self.groups]

    def compute_best_gains(self, weight):
        """Return the best gain at each of `shortfalls`, for the cost `weight`."""
        arguments = [1.0], np.zeros(1), self.noise, "quadratic", weight, self.action_space.kappa
        positions = [
            reference.find_local_maxima(-value, *arguments)[0][0] for value in self.shortfalls
        ]
        return positions + self.shortfalls

    def evaluate_group(self, group, threshold):
        """Return the expected count of correct decisions and the selection rate of `group`."""
        scores, qualification, _ = self.groups[group]
        gains = np.interp(threshold - scores, self.shortfalls, self.gains[group])
        probabilities = reference.compute_probability(scores + gains, threshold, self.noise)
        qualified = qualification + self.action_space.improvement * gains >= 0
        return np.where(qualified, probabilities, 1 - probabilities).sum(), probabilities.mean()

    def __call__(self, thresholds):
        """Return the accuracy and the selection rate gap at the groups' `thresholds`."""
        correct, accepted = zip(
            *map(self.evaluate_group, (0, 1), thresholds, strict=True), strict=True
        )
        return sum(correct) / len(self.scores), np.ptp(accepted)


@pytest.mark.parametrize("name", UNEQUAL_COSTS)
def test_strategic_training_meets_tolerance_that_naive_training_exceeds(name):
    naive, strategic = (
        StrategicModel(
            name, "public", rng=0, **UNEQUAL_COSTS[name], **training, **{"agents.moves": "free"}
        )
        for training in ({}, STRATEGIC)
    )
    score_model = strategic.decision_maker.score_model
    rule, naive_rule = (
        model.decision_maker.rule_set.get_rule("dp") for model in (strategic, naive)
    )
    evaluator = ReferenceEvaluator(score_model)
    accuracy, gap = evaluator(rule.thresholds)
    assert evaluator(naive_rule.thresholds)[1] > 0.02
    # The reference interpolates across the discontinuity of the best response, hence 3e-4.
    assert gap <= 0.01 + 3e-4 and rule.solution.gap <= 0.01
    assert rule.solution.accuracy == pytest.approx(accuracy, abs=2e-4)

    grid = score_model.mean + score_model.sd * np.linspace(-1, 2.5, 150)
    points = product(
        *([evaluator.evaluate_group(group, threshold) for threshold in grid] for group in (0, 1))
    )
    feasible = [a[0] + b[0] for a, b in points if abs(a[1] - b[1]) <= 0.01]
    assert accuracy >= max(feasible) / len(evaluator.scores)

    for model in (naive, strategic):
        model.step()
    assert strategic.measures["dp_gap"] < naive.measures["dp_gap"]


@pytest.mark.parametrize("shape", ["quadratic", "distance"])
def test_threshold_rises_by_max_gain_under_pure_gaming(shape):
    changes = {"agents": {"cost": {"by_group": {}, "shape": shape}, "improvement": 0}}
    naive, strategic = (
        StrategicModel(
            "reversal", rng=0, **changes, decision_maker={"noise": 0, "training": training}
        ).decision_maker
        for training in ("naive", "strategic")
    )
    kappa = naive.score_model.action_space.kappa
    max_gain = np.sqrt(2 * kappa / 8) if shape == "quadratic" else np.sqrt(kappa) / 8
    increase = (strategic.thresholds - naive.thresholds).loc[["none", "dp"]]
    np.testing.assert_allclose(increase, max_gain, rtol=0.01)


def test_fit_weights_reduces_weight_of_gamed_feature():
    changes = {
        "population.gaussian.training_size": 3000,
        "population.mutable": ["test"],
        "agents.cost.weight": {"lognormal": [0.5, 1]},
    } | STRATEGIC
    baseline, fitted = (
        StrategicModel(
            "retraining", "public", rng=0, **changes, **{"decision_maker.fit_weights": fit_weights}
        ).decision_maker
        for fit_weights in (False, True)
    )
    weight_ratios = [
        decision_maker.scorer.weights["test"] / decision_maker.scorer.weights["skill"]
        for decision_maker in (baseline, fitted)
    ]
    assert weight_ratios[1] < 0.8 * weight_ratios[0]
    assert (
        fitted.rule_set.get_rule("dp").solution.accuracy
        > baseline.rule_set.get_rule("dp").solution.accuracy
    )


@pytest.mark.parametrize("mechanism", ["eo", "maximin", "pp"])
def test_strategic_training_supports_other_mechanisms_and_three_groups(mechanism):
    scenario = make_loan_scenario(make_loans(3000), group="region")
    model = StrategicModel(
        scenario, "public", rng=0, decision_maker={"mechanism": mechanism, "training": "strategic"}
    )
    rule_set = model.decision_maker.rule_set
    solution, unconstrained = (rule_set.get_rule(name).solution for name in (mechanism, "none"))
    if mechanism == "maximin":
        rates, baseline_rates = (
            compute_rates(entry.counts)["acceptance"] for entry in (solution, unconstrained)
        )
        assert rates.min() > baseline_rates.min() and (rates >= baseline_rates).all()
    else:
        assert solution.gap <= solution.tolerance + 1e-9
    assert solution.accuracy > unconstrained.accuracy - 0.011


def test_retraining_recovers_accuracy_lost_to_gaming():
    runs = {
        training: fairveil.run(
            "retraining", replicates=2, regimes="public", decision_maker={"training": training}
        )
        for training in ("naive", "retrain")
    }
    early_rounds = [run.rounds.query("round <= 5") for run in runs.values()]
    assert early_rounds[0].equals(early_rounds[1])
    naive, retrained = (run.get_trajectories("public", "accuracy") for run in runs.values())
    assert (retrained[:, 6:].mean(axis=1) > naive[:, 6:].mean(axis=1) + 0.005).all()
    assert [refit["round"] for refit in runs["retrain"].record["refits"]] == [*range(6, 40, 5)] * 2


def test_retraining_has_no_effect_without_mutable_features():
    naive, retrained = (
        fairveil.run(
            make_loan_scenario(mutable=[]),
            decision_maker={"training": training, "retrain_every": 1},
        )
        for training in ("naive", "retrain")
    )
    pd.testing.assert_frame_equal(naive.rounds, retrained.rounds, atol=1e-4)


def test_refit_keeps_features_and_recomputes_scores():
    retrain = {"training": "retrain", "retrain_every": 2}
    model = StrategicModel(make_loan_scenario(), agents={"carryover": 1}, decision_maker=retrain)
    agents, scorers = list(model.agents)[::9], set()
    agents[0].features = {"income": 30_000}
    for _ in range(5):
        submitted = pd.DataFrame([agent.best_response_features for agent in agents])
        model.step()
        features = pd.DataFrame([agent.features for agent in agents])
        pd.testing.assert_frame_equal(features, submitted, rtol=1e-5)
        scorers.add(scorer := model.decision_maker.scorer)
        np.testing.assert_allclose(
            [agent.score for agent in agents], scorer.score(features), atol=1e-4
        )
    assert len(scorers) == 3


def test_refit_of_user_scores_changes_only_thresholds():
    scenario = make_loan_scenario(make_loans(3000), score="income", mutable=None)
    model = StrategicModel(
        scenario,
        "public",
        rng=0,
        agents={"improvement": 0},
        decision_maker={"training": "retrain", "retrain_every": 1},
    )
    initial_thresholds, scorer = model.decision_maker.thresholds, model.decision_maker.scorer
    model.step()
    assert model.decision_maker.scorer is scorer
    assert (model.decision_maker.thresholds > initial_thresholds).all(axis=None)


def test_failed_refit_keeps_previous_rule():
    changes = {"population.gameable": [], "agents": {"cost": {"weight": 1e-4}, "improvement": 1}}
    result = fairveil.run(
        "retraining",
        rounds=7,
        replicates=1,
        regimes="public",
        **changes,
        **{"decision_maker.noise": 1},
    )
    assert "old rule was kept" in result.notes[-1]


def make_loan_pipeline(classifier):
    """Return an unfitted pipeline that encodes three loan columns for `classifier`."""
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer(
        (numbers, ["income", "savings"]), (OneHotEncoder(), ["region"])
    )
    return make_pipeline(columns, classifier)


@pytest.mark.parametrize("favourable", ["yes", "no"])
@pytest.mark.parametrize("classifier", [LogisticRegression(), LinearSVC()], ids=str)
def test_fitted_linear_classifier_is_used_as_scorer(classifier, favourable):
    frame = make_loans().replace({"north": " north "})
    frame.loc[::11, "savings"] = np.nan
    inputs = frame[["income", "savings", "region"]]
    fitted = make_loan_pipeline(classifier).fit(inputs, frame["repaid"])
    model = StrategicModel(
        make_loan_scenario(frame, favourable=favourable), decision_maker={"scorer": fitted}
    )
    expected = fitted.decision_function(inputs)[[agent.row for agent in model.agents]]
    np.testing.assert_allclose(
        model.agents.get("score"), expected * (1 if favourable == "yes" else -1), atol=1e-5
    )


def test_nonlinear_scorer_is_rejected_for_unconstrained_actions():
    frame = make_loans()
    nonlinear_classifier = make_pipeline(
        StandardScaler(), PolynomialFeatures(), LogisticRegression()
    )
    for inputs, message in (
        (frame[["income", "age"]], "needs a linear scorer"),
        (frame[["age"]].to_numpy(), "DataFrame"),
    ):
        decision_maker = {"scorer": nonlinear_classifier.fit(inputs, frame["repaid"])}
        with pytest.raises(InputError, match=message):
            fairveil.run(
                make_loan_scenario(), decision_maker=decision_maker, agents={"moves": "free"}
            )


def test_weights_equal_repeated_rows_and_expression_sets_split():
    frame = make_loans(3000).assign(times=np.arange(3000) % 3 + 1, year=2018 + np.arange(3000) % 4)
    frame.loc[frame["sex"].eq("female") & frame["repaid"].eq("no"), "times"] *= 3
    is_held_out, roles = frame["year"] >= 2021, {"held_out": "year >= 2021"}
    size = int(frame["times"][is_held_out].sum())
    weighted = StrategicModel(make_loan_scenario(frame, **roles, weight="times", size=size))
    repeated = StrategicModel(
        make_loan_scenario(frame.loc[frame.index.repeat(frame["times"])], **roles, drop="times")
    )
    assert {agent.row for agent in weighted.agents} == set(frame.index[is_held_out])
    assert "year" not in weighted.decision_maker.scorer.inputs
    assert weighted.decision_maker.scorer.weights == pytest.approx(
        repeated.decision_maker.scorer.weights, rel=0.02
    )
    assert weighted.measures == pytest.approx(repeated.measures, abs=0.02)


def test_false_positive_cost_raises_thresholds():
    equal_costs, costly_false_positives = (
        StrategicModel(
            make_loan_scenario(), decision_maker={"false_positive_cost": cost}
        ).decision_maker
        for cost in (1, 4)
    )
    assert (
        costly_false_positives.thresholds.loc["none"] > equal_costs.thresholds.loc["none"] + 0.5
    ).all()


def test_candidates_with_several_tolerances_and_without_true_mechanism():
    candidates = ["none", "dp@0.02", "dp@.1", "maximin"]
    result = fairveil.run(
        make_loans(3000),
        population=LOAN_ROLES,
        rounds=3,
        replicates=1,
        agents={"belief": {"candidates": candidates}},
    )
    gaps = {
        name: entry.get("training_gap")
        for name, entry in result.record["fits"][0]["mechanisms"].items()
    }
    assert gaps["dp"] <= 0.01 < gaps["dp@0.02"] <= 0.02 < gaps["dp@.1"] <= 0.1
    assert result.summary().loc["pfa", "belief_true"] == 0
    assert "'dp' is not a candidate" in result.notes[-1]


def test_agents_with_fixed_beliefs_respond_again_after_carryover():
    model = StrategicModel(make_loan_scenario(), "public", agents={"carryover": 1})
    model.step()
    first_moves = np.array([agent.move for agent in model.agents])
    duplicate = copy.deepcopy(model)  # reading `best_response` would itself update the responses
    expected = [agent.best_response for agent in duplicate.agents]
    model.step()
    second_moves = np.array([agent.move for agent in model.agents])
    np.testing.assert_allclose(second_moves, expected, atol=1e-6)
    assert second_moves[first_moves > first_moves.max() / 2].min() > 1e-3


@pytest.mark.parametrize(
    ("later_events", "decision_maker"),
    [([{"round": 3, "mechanism": "eo"}], {}), ([], {"training": "retrain", "retrain_every": 2})],
    ids=["event", "refit"],
)
def test_cost_factor_persists_after(later_events, decision_maker):
    events = [{"round": 2, "cost_factor": 1000}, *later_events]
    result = fairveil.run(
        make_loan_scenario(),
        regimes="public",
        rounds=4,
        events=events,
        decision_maker=decision_maker,
    )
    moved = result.rounds.groupby("round")["moved"].mean()
    assert moved[1] > 0.2 and moved[2:].max() < 0.02


def test_refit_preserves_latest_move_in_original_units():
    decision_maker = {"training": "retrain", "retrain_every": 1}
    model = StrategicModel(make_loan_scenario(), "public", decision_maker=decision_maker, trace={})
    initial_scorer = model.decision_maker.scorer
    model.step()
    assert model.decision_maker.scorer.weights["income"] != pytest.approx(
        initial_scorer.weights["income"], rel=0.01
    )
    expected = model.trajectories.query("round == 1")["move"]
    np.testing.assert_allclose([agent.move for agent in model.agents], expected, rtol=1e-5)
