"""Every scorer that a run fits keeps the directions of the user's model, or of `monotone`."""

import pytest
from lending import ROLES, make_applications
from sklearn.linear_model import LogisticRegression

import fairveil
from fairveil.mechanisms.errors import InputError

TABLE = make_applications(600)[["race", "sex", "age", "ltv", "history", "repaid"]]
POPULATION = ROLES | {"data": TABLE, "mutable": ["history"]}


def fit_opposing_model(inputs):
    """Return a model whose positive weight on `ltv` opposes the data."""
    model = LogisticRegression(max_iter=1000).fit(TABLE[inputs], TABLE["repaid"])
    model.coef_[0, inputs.index("ltv")] = 0.1
    return model


def create_model(regime, **decision_maker):
    """Return a model that refits its scorer after every round."""
    scenario = {
        "population": POPULATION,
        "decision_maker": {
            "training": "retrain",
            "retrain_every": 1,
            "tolerance": 0.2,
            **decision_maker,
        },
        "agents": {"belief": {"candidates": ["none", "dp"]}},
    }
    return fairveil.StrategicModel(scenario, regime)


def list_ltv_weights(model):
    """Return the weight of `ltv` in the scorer in force, at the start and after a refit."""
    initial = model.decision_maker.scorer
    model.step()
    model.step()
    assert model.decision_maker.scorer is not initial
    return [scorer.weights["ltv"] for scorer in (initial, model.decision_maker.scorer)]


@pytest.mark.parametrize(
    ("regime", "enforce"), [("pfa", "thresholds"), ("rawlsian", "thresholds"), ("pfa", "scorer")]
)
def test_built_in_scorer_follows_the_setting(regime, enforce):
    assert min(list_ltv_weights(create_model(regime, enforce=enforce, monotone={"ltv": "up"}))) >= 0


def test_weight_is_negative_without_a_direction():
    assert max(list_ltv_weights(create_model("pfa"))) < -1


@pytest.mark.parametrize(
    ("regime", "enforce", "inputs"),
    [("rawlsian", "thresholds", ["age", "ltv", "history"]), ("pfa", "scorer", ["ltv", "history"])],
)
def test_refit_follows_the_users_model(regime, enforce, inputs, tmp_path):
    model = create_model(regime, enforce=enforce, scorer=fit_opposing_model(inputs))
    model.save(tmp_path / "model.npz")
    assert min(list_ltv_weights(model)) >= 0
    # The saved model holds the directions, but not the user's model.
    assert (
        min(list_ltv_weights(fairveil.StrategicModel.load(tmp_path / "model.npz", data=TABLE))) >= 0
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"monotone": {"lvt": "up"}}, "there is no feature 'lvt'"),
        ({"monotone": {"sex": "up"}}, "holds categories"),
        ({"monotone": {"ltv": "up"}, "scorer": LogisticRegression()}, "cannot be imposed"),
    ],
)
def test_invalid_directions_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        create_model("pfa", **settings)
