"""`StrategicModel` and its agents, against independent references."""

import gc
import tracemalloc
import weakref

import mesa
import numpy as np
import pandas as pd
import pytest
import reference
from builders import make_loan_scenario, make_loans, make_unconstrained_scenario
from scipy.optimize import minimize
from scipy.special import expit

import fairveil
from fairveil import Applicant, DecisionMaker, InputError, StrategicModel
from fairveil.agents.engine.rng import compute_round_key

MUTABLE = ["income", "savings"]


def get_weights(scorer, names=MUTABLE):
    return np.array([scorer.weights[name] for name in names])


def test_it_is_a_mesa_model_with_both_kinds_of_agent():
    model = StrategicModel("german", regime="pfa", rng=0, rounds=3)
    assert isinstance(model, mesa.Model)
    assert list(model.agents_by_type[DecisionMaker]) == [model.decision_maker]
    assert all(
        isinstance(agent, Applicant) and isinstance(agent, mesa.Agent) for agent in model.agents
    )
    assert len({agent.unique_id for agent in [model.decision_maker, *model.agents]}) == 301
    assert model.agents.groupby("group").count() == {"female": 93, "male": 207}
    model.run_model()
    assert model.steps == 3
    accepted = model.agents.select(lambda agent: agent.accepted and agent.qualified)
    assert len(accepted) / 300 == model.measures["welfare"]


def test_a_data_collector_matches_the_results_of_a_run():
    model = StrategicModel("german", "pfa", rng=0, replicate=1, rounds=4)
    collector = mesa.DataCollector(
        {"gap": lambda model: model.measures["dp_gap"]},
        {"belief": lambda agent: agent.beliefs[1], "group": "group", "features": "features"},
    )
    while model.running:
        model.step()
        collector.collect(model)
    rows = fairveil.run("german", rounds=4, replicates=2, regimes="pfa").rounds
    rows = rows.query("regime == 'pfa' and replicate == 1 and round > 0")
    assert collector.get_model_vars_dataframe()["gap"].tolist() == rows["dp_gap"].tolist()
    beliefs = collector.get_agent_vars_dataframe()["belief"].groupby("Step").mean()
    np.testing.assert_allclose(beliefs, rows["belief_true"], rtol=1e-6)


def compute_training_covariance(model):
    return make_loans().drop([agent.row for agent in model.agents])[MUTABLE].cov(ddof=0).to_numpy()


def test_a_whole_model_matches_the_reference_in_the_scorers_own_units():
    agents = {
        "improvement": 0.7,
        "carryover": 0.4,
        "cost": {"weight": 3, "by_group": {"female": 4}},
    }
    model = StrategicModel(make_unconstrained_scenario(gameable="savings"), agents=agents)
    score_model, applicants = model.decision_maker.score_model, list(model.agents)
    direction = compute_training_covariance(model) @ get_weights(score_model.scorer)
    kappa = get_weights(score_model.scorer) @ direction
    true_gain_ratio = (
        model.replicate.context.population.true_scorer.weights["income"] * direction[0] / kappa
    )
    state = {
        "score": score_model.scorer.score(make_loans().iloc[[agent.row for agent in applicants]]),
        "qualification": np.array([agent.qualification for agent in applicants]),
        "group": np.array([agent.group == "male" for agent in applicants], int),
        "beliefs": np.full((len(applicants), 4), 0.25),
    }
    thresholds, cumulative_cost = model.decision_maker.thresholds, 0
    for round_index in range(1, 5):
        model.step()
        results = reference.run_round(
            state,
            reference.draw_uniforms(len(applicants), compute_round_key(0, 0, round_index)),
            believed=thresholds.loc[list(model.candidates)].to_numpy(),
            true=thresholds.loc["dp"].to_numpy(),
            noise=0.1 * score_model.sd,
            shape="quadratic",
            weights=np.array([12, 3]),
            kappa=kappa,
            improvement=0.7 * true_gain_ratio,
            carryover=0.4,
            learning_rate=0.5,
        )
        accepted, qualified, cost = (
            results["accepted"],
            results["qualified"],
            results["cost"].mean(),
        )
        female = state["group"] == 0
        expected = {
            "dp_signed": accepted[female].mean() - accepted[~female].mean(),
            "welfare": (accepted & qualified).mean(),
            "net_welfare": (accepted & qualified).mean() - cost,
            "accuracy": (accepted == qualified).mean(),
            "cost": cost,
            "cumulative_cost": (cumulative_cost := cumulative_cost + cost),
            "belief_true": state["beliefs"][:, 1].mean(),
        }
        assert {name: model.measures[name] for name in expected} == pytest.approx(
            expected, abs=1e-5
        )
        by_group = model.history.compute_group_measures(model.candidates)
        movers = female & (results["gain"] > 0.01 * score_model.sd)
        assert by_group["social_burden"][-1, 0] == pytest.approx(
            results["burden"][female & qualified].mean(), rel=1e-4
        )
        assert by_group["mover_belief_dp"][-1, 0] == pytest.approx(
            state["beliefs"][movers, 1].mean(), rel=1e-4
        )
    rescored = score_model.scorer.score(pd.DataFrame([agent.features for agent in applicants]))
    np.testing.assert_allclose(rescored, state["score"], atol=1e-4)


ACTIONS = np.array([[900.0, 0.0, 300.0], [-50.0, 400.0, 100.0]])
ACTION_COVARIANCE = np.array([[90.0, 20.0, 0.0], [20.0, 30.0, 5.0], [0.0, 5.0, 60.0]])
COSTS = [{}, {"actions": ACTIONS.tolist(), "covariance": ACTION_COVARIANCE.tolist()}]


def get_cost_matrices(model, cost):
    return (ACTIONS, ACTION_COVARIANCE) if cost else (np.eye(2), compute_training_covariance(model))


@pytest.mark.parametrize("cost", COSTS, ids=["default", "given"])
def test_reconstructed_features_equal_equation_17(cost):
    model = StrategicModel(
        make_unconstrained_scenario(), "public", decision_maker={"noise": 0}, agents={"cost": cost}
    )
    (actions, covariance), decision_maker = get_cost_matrices(model, cost), model.decision_maker
    w = get_weights(decision_maker.scorer)
    movers = model.agents.select(lambda agent: agent.best_response > 0)
    assert len(movers) > 10
    loans = make_loans()
    for agent in movers:
        x = loans.iloc[[agent.row]]
        shortfall = (
            decision_maker.thresholds.loc["dp", agent.group] - decision_maker.scorer.score(x).item()
        )
        a = shortfall / (w @ actions @ covariance @ actions.T @ w) * covariance @ actions.T @ w
        moved = agent.best_response_features
        np.testing.assert_allclose(
            moved[MUTABLE].astype(float), x[MUTABLE].iloc[0] + actions @ a, atol=0.01
        )
        assert (
            moved.drop(MUTABLE).to_dict() == x.drop(columns=[*MUTABLE, "repaid"]).iloc[0].to_dict()
        )


@pytest.mark.parametrize(("shape", "weight"), [("quadratic", 8), ("distance", 1)])
@pytest.mark.parametrize("cost", COSTS, ids=["default", "given"])
def test_reconstructed_features_match_an_optimiser_in_feature_space(cost, shape, weight):
    settings = {"cost": cost | {"shape": shape, "weight": weight}, "belief": {"prior": "random"}}
    model = StrategicModel(make_unconstrained_scenario(), agents=settings)
    (actions, covariance), decision_maker, rng = (
        get_cost_matrices(model, cost),
        model.decision_maker,
        np.random.default_rng(0),
    )
    whitened = actions @ np.linalg.cholesky(covariance)
    w, noise = get_weights(decision_maker.scorer), 0.1 * decision_maker.score_model.sd
    movers = [agent for agent in model.agents if agent.best_response > 0.1][::6]
    assert len(movers) > 3
    thresholds = decision_maker.thresholds.loc[list(model.candidates)]
    savings_sd = make_loans()["savings"].std()

    def compute_loss(u, margins, beliefs):
        probability = beliefs @ expit((margins + w @ whitened @ u) / noise)
        return weight * (u @ u / 2 if shape == "quadratic" else np.sqrt(u @ u)) - probability

    for agent in movers:
        arguments = agent.score - thresholds[agent.group].to_numpy(), np.array(agent.beliefs)
        starts = rng.normal(0.15, 0.25, (8, whitened.shape[1]))
        best = min(
            (minimize(compute_loss, start, arguments) for start in starts),
            key=lambda result: result.fun,
        )
        change = (agent.best_response_features[MUTABLE] - agent.features[MUTABLE]).astype(float)
        np.testing.assert_allclose(change, whitened @ best.x, atol=1e-3 * savings_sd)


def test_setting_beliefs_changes_only_that_agents_response():
    model, public = (StrategicModel(make_loan_scenario(), regime) for regime in ("pfa", "public"))
    before = np.array(model.agents.get("best_response"))
    index = int(np.abs(before - public.agents.get("best_response")).argmax())
    model.agents[index].beliefs = {"dp": 2}
    before[index] = public.agents[index].best_response
    model.step()
    np.testing.assert_allclose(model.agents.get("move"), before, atol=1e-6)
    assert model.agents[index].beliefs.tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("regime", ["public", "pfa"])
def test_a_set_best_response_holds_for_one_round(regime):
    model = StrategicModel(make_unconstrained_scenario(), regime)
    model.step()
    agent = model.agents[0]
    agent.best_response = 30
    assert agent.best_response == pytest.approx(30)
    model.step()
    assert agent.accepted and agent.move == pytest.approx(30)
    model.step()
    assert not agent.accepted and agent.move < 0.01


@pytest.mark.parametrize("carryover", [0, 0.5])
def test_setting_features_changes_score_and_qualification(carryover):
    model = StrategicModel(make_loan_scenario(), "public", agents={"carryover": carryover})
    model.step()
    agent = model.agents[0]
    agent.features = {"Income": 150_000, "region": "NORTH"}
    model.step()
    assert agent.accepted and agent.qualified and agent.move < 0.01
    assert agent.features[["income", "region"]].tolist() == [pytest.approx(150_000), "north"]
    rescored = model.decision_maker.scorer.score(pd.DataFrame([agent.features])).item()
    assert agent.score == pytest.approx(rescored, abs=1e-5)


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("beliefs", [1, 0], "for each of"),
        ("beliefs", [0, 0, 0, 0], "not all zero"),
        ("beliefs", [1, np.nan, 0, 0], "not all zero"),
        ("beliefs", {"dq": 1}, "no candidate 'dq'"),
        ("best_response", -1, "from 0"),
        ("features", {"incom": 1}, "Did you mean 'income'"),
        ("features", {"income": np.inf}, "finite"),
        ("features", {"region": "mars"}, "no region 'mars'"),
        ("features", {"sex": "male"}, "cannot change"),
    ],
)
def test_an_invalid_edit_is_rejected_and_changes_nothing(attribute, value, message):
    agent = StrategicModel(make_loan_scenario()).agents[0]
    before = np.array(getattr(agent, attribute)).tolist()
    with pytest.raises(InputError, match=message):
        setattr(agent, attribute, value)
    assert np.array(getattr(agent, attribute)).tolist() == before


@pytest.mark.parametrize(("attribute", "key"), [("beliefs", 0), ("features", "income")])
def test_a_returned_copy_is_read_only(attribute, key):
    copy = getattr(StrategicModel(make_loan_scenario()).agents[0], attribute)
    with pytest.raises(ValueError, match="read-only"):
        copy[key] = 1


def test_a_missing_feature_moves_from_its_imputed_value():
    model = StrategicModel(
        make_loan_scenario(make_loans().assign(savings=lambda rows: rows["savings"][::2]))
    )
    movers = [agent for agent in model.agents if agent.row % 2 and agent.best_response > 0.1]
    submitted = pd.DataFrame([agent.best_response_features for agent in movers])
    expected = [agent.score + agent.best_response for agent in movers]
    np.testing.assert_allclose(model.decision_maker.scorer.score(submitted), expected, atol=1e-5)


def test_gaussian_features_are_regenerated_on_demand():
    model = StrategicModel("gaussian", "rawlsian", rng=0, population={"size": 300_000})
    indices = [0, 131_071, 131_072, 179_999, 180_000, 299_999]
    features = model.replicate.cohort.get_features(np.array(indices))
    score_model = model.decision_maker.score_model
    expected = score_model.standardise_scores(score_model.scorer.score(features))
    np.testing.assert_allclose(model.applicants.score[indices], expected, atol=1e-6)
    assert features["group"].tolist() == ["advantaged"] * 4 + ["disadvantaged"] * 2


@pytest.mark.parametrize("name", ["german", "gaussian"])
def test_state_stays_under_48_bytes_per_agent(name):
    StrategicModel(name, rng=0, agents={"moves": "free"}).step()
    tracemalloc.start()
    agents = {"carryover": 0.5, "moves": "free"}
    model = StrategicModel(
        name, rng=0, population={"size": 3_000_000}, agents=agents, backend="cpu"
    )
    model.run_model()
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 33 <= allocated_bytes / 3_000_000 < 48


def test_an_unused_model_is_freed():
    model = StrategicModel(make_loan_scenario())
    assert len(model.agents)
    weak_reference = weakref.ref(model.applicants)
    del model
    gc.collect()
    assert weak_reference() is None
