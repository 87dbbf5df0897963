"""The qualification model `w*` of a user's or a nonlinear scorer, against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from lending import FORMULAS, INPUTS, ROLES, add_ratios, fit_boosted_model, make_applications
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB

from fairveil import StrategicModel
from fairveil.agents.actions.constrained.effects import ActionEffects
from fairveil.mechanisms.scorers.linear import LinearScorer

DIRECTIONS = {"income": 1, "dti": -1, "lti": -1}


@pytest.fixture(scope="module")
def applications():
    return make_applications(600)


@pytest.fixture(scope="module")
def booster(applications):
    constraints = [DIRECTIONS.get(name, 0) for name in INPUTS]
    return fit_boosted_model(applications, 15, num_leaves=6, monotone_constraints=constraints)


def create_model(
    table, scorer, regime="unconstrained", agents=None, training="naive", **population
):
    """Return a model in which the income and the debt can change, through `FORMULAS`."""
    scenario = {
        "population": {"data": table, "mutable": ["income", "debt"], "derived": FORMULAS}
        | ROLES
        | population,
        "decision_maker": {"scorer": scorer, "mechanism": "none", "training": training},
        "agents": {"improvement": 1} | (agents or {}),
    }
    return StrategicModel(scenario, regime, rng=0)


def fit_reference(scores, table):
    """Return the slope and the log-odds of scikit-learn's regression on `scores` and the group."""
    inputs = pd.get_dummies(table["race"]).assign(score=(scores - scores.mean()) / scores.std())
    regression = LogisticRegression(tol=1e-10).fit(inputs, table["repaid"])
    return regression.coef_[0, -1] / scores.std(), regression.decision_function(inputs)


def run_round(model):
    """Play a round. Return the rows before it, the submitted rows and each action's improvement."""
    applicants = model.applicants
    agents, action_model = np.arange(applicants.size), applicants.action_model
    before = action_model.get_features_at(agents, applicants.read_column("score").astype("f8"))
    model.step()
    states, state_index = action_model.kernel.submission
    actions = states.frontiers.starts[state_index] + applicants.read_column("action_index")
    improvement = states.kernel_tables["actions"].reshape(-1, 3)[actions, 2]
    return before, action_model.get_submitted_features(agents), improvement


def test_qualification_regresses_the_label_on_the_users_model_and_the_group(applications, booster):
    model = create_model(applications, booster, mutable=[])
    slope, expected = fit_reference(
        booster.predict(applications[INPUTS], raw_score=True), applications
    )
    qualification_model = model.decision_maker.score_model.qualification_model
    assert qualification_model.slope == pytest.approx(slope, rel=1e-4)
    features = model.replicate.context.table.features
    np.testing.assert_allclose(qualification_model.score(features), expected, atol=1e-3)


def test_a_fitted_scorer_is_calibrated_out_of_fold(applications):
    model = create_model(applications, "boosting", mutable=[])
    score_model, features = model.decision_maker.score_model, model.replicate.context.table.features
    assert score_model.qualification_model.scorer is score_model.scorer
    in_sample = pd.Series(score_model.scorer.score(features), features.index)
    scores = in_sample.copy()
    scores[model.replicate.sample.training.features.index] = score_model.out_of_fold_scores
    slope, in_sample_slope = (
        fit_reference(values.to_numpy(), applications)[0] for values in (scores, in_sample)
    )
    assert score_model.qualification_model.slope == pytest.approx(slope, rel=1e-4)
    assert in_sample_slope > 1.1 * slope


def test_an_honest_pay_rise_cannot_lower_qualification(applications, booster):
    mutable = {"income": {"direction": "up"}}
    model = create_model(applications, booster, agents={"carryover": 0.5}, mutable=mutable)
    initial = previous = model.applicants.qualification.copy()
    for _ in range(3):
        _, _, improvement = run_round(model)
        assert improvement.min() >= 0 and (model.applicants.qualification >= previous).all()
        previous = model.applicants.qualification.copy()
    assert (previous > initial).sum() > 5
    for agent in list(model.agents)[::20]:
        qualification = agent.qualification
        agent.features = {"income": 2 * agent.features["income"]}
        assert agent.qualification >= qualification


@pytest.mark.parametrize(
    ("scorer", "regime", "gameable", "training"),
    [
        ("booster", "unconstrained", [], "naive"),
        ("booster", "unconstrained", ["debt"], "naive"),
        ("booster", "rawlsian", [], "naive"),
        ("logistic", "unconstrained", ["debt"], "naive"),
        ("boosting", "unconstrained", [], "retrain"),
    ],
)
def test_an_honest_change_is_worth_what_the_model_says(
    applications, booster, scorer, regime, gameable, training
):
    table = applications.assign(
        district=(applications["race"] == "Black") + applications["history"] / 1e3
    )
    agents = {"improvement": 0.6, "carryover": 1}
    scorer = booster if scorer == "booster" else scorer
    model = create_model(table, scorer, regime, agents, training, gameable=gameable)
    qualification_model = model.decision_maker.score_model.qualification_model
    if scorer is booster:
        slope, _ = fit_reference(booster.predict(table[INPUTS], raw_score=True), table)

        def compute_log_odds(rows):
            return slope * booster.predict(rows[INPUTS], raw_score=True)
    else:
        compute_log_odds = qualification_model.score
    initial_qualification, initial_rows = model.applicants.qualification.copy(), None
    for _ in range(2):
        before, after, improvement = run_round(model)
        initial_rows = before if initial_rows is None else initial_rows
        initial, start, end = (
            0.6 * compute_log_odds(add_ratios(rows.assign(**initial_rows[gameable])))
            for rows in (initial_rows, before, after)
        )
        np.testing.assert_allclose(improvement, end - start, atol=1e-3)
        change = model.applicants.qualification - initial_qualification
        np.testing.assert_allclose(change, end - initial, atol=1e-3)
    assert np.count_nonzero(change) > 5
    assert model.decision_maker.score_model.qualification_model is qualification_model


def test_rows_that_share_linear_actions_get_their_own_improvement(applications):
    inputs = ["income", "debt", "history"]
    table = applications.drop(columns=list(FORMULAS))
    table["district"] = (table["race"] == "Black") + np.random.default_rng(0).random(len(table)) / 9
    black_box = GaussianNB(var_smoothing=1e-14).fit(table[[*inputs, "district"]], table["repaid"])
    model = create_model(table, black_box, "rawlsian", derived={})
    score_model = model.decision_maker.score_model
    assert isinstance(score_model.scorer, LinearScorer)
    before, after, improvement = run_round(model)
    start, end = map(score_model.qualification_model.score, (before, after))
    assert np.count_nonzero(improvement) > 5
    np.testing.assert_allclose(improvement, end - start, atol=1e-4)


def test_the_acting_scorer_is_not_called_for_improvement(applications, booster, monkeypatch):
    monkeypatch.delattr(ActionEffects, "_compute_score_changes")
    _, _, improvement = run_round(create_model(applications, booster))
    assert improvement.any()


def test_missing_labels_are_drawn_from_the_users_model(applications, booster):
    is_missing = np.arange(len(applications)) % 2 == 0
    table = applications.assign(repaid=applications["repaid"].mask(is_missing))
    context = create_model(table, booster, mutable=[]).replicate.context
    labels, probabilities = [], []
    for replicate in range(20):
        sample = context.get_sample(replicate)
        rows = sample.training.select_rows(is_missing[sample.training.features.index - 1])
        labels += rows.labels.tolist()
        probabilities += expit(sample.qualification_model.score(rows.features)).tolist()
    assert np.polyfit(probabilities, labels, 1) == pytest.approx([1, 0], abs=0.08)


def test_a_saved_model_keeps_its_qualification_model(applications, booster, tmp_path, monkeypatch):
    model = create_model(applications, "boosting", agents={"carryover": 0.5})
    model.step()
    model.save(tmp_path / "model.npz")
    monkeypatch.delattr("fairveil.simulation.populations.tabular.train_scorer")
    loaded = StrategicModel.load(tmp_path / "model.npz", population={"data": applications})
    model.step()
    loaded.step()
    np.testing.assert_array_equal(loaded.applicants.qualification, model.applicants.qualification)
    assert loaded.measures == model.measures
