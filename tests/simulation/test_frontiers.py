"""Pareto frontiers of actions, against brute force on the classifier's predictions."""

from functools import cache

import lattices
import numpy as np
import pandas as pd
import pytest
from builders import make_loan_scenario, make_loans
from lattices import (
    COVARIANCE,
    INPUTS,
    enumerate_actions,
    make_lattice_pipeline,
    make_lattice_scenario,
    make_lattice_table,
)
from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fairveil
from fairveil import StrategicModel
from fairveil.agents.recourse.trees import solver
from fairveil.mechanisms.scorers.base import SCORER_TYPE_NAMES
from fairveil.simulation.population_cache import PopulationCache

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
FRAME, POPULATION_CACHE = make_lattice_table(), PopulationCache()
DIAGONAL = np.diag(np.diag(COVARIANCE)).tolist()
COSTS = {
    "quadratic": {"shape": "quadratic", "covariance": DIAGONAL, "weight": 2},
    "correlated": {"shape": "quadratic", "covariance": COVARIANCE, "weight": 1},
    "distance": {"shape": "distance", "covariance": COVARIANCE, "weight": 0.6},
    "l1": {"shape": "lp", "p": 1, "covariance": DIAGONAL, "weight": 0.5},
    "l3": {"shape": "lp", "p": 3, "covariance": DIAGONAL, "weight": 0.8},
}
CLASSIFIERS = {
    "linear": LogisticRegression(),
    "forest": RandomForestClassifier(20, min_samples_leaf=8, random_state=0),
    "boosted": LGBMClassifier(n_estimators=30, num_leaves=12, verbose=-1, n_jobs=1),
    "network": MLPClassifier((12,), max_iter=150, random_state=0),
}


@cache
def fit_classifier(name):
    """Return a pipeline with the classifier `name`, fitted to `FRAME`."""
    return make_lattice_pipeline(CLASSIFIERS[name]).fit(FRAME[INPUTS], FRAME["repaid"])


def create_classifier_model(name, cost, noise, regime="pfa", **agents):
    """Return a model with the classifier `name`, random priors and doubled costs for women."""
    agents = {"cost": cost | {"by_group": {"female": 2}}, "belief": {"prior": "random"}} | agents
    decision_maker = {"scorer": fit_classifier(name), "noise": noise}
    return lattices.create_model(
        make_lattice_scenario(FRAME),
        regime,
        POPULATION_CACHE,
        decision_maker=decision_maker,
        agents=agents,
    )


@cache
def score_actions(name, rows):
    """Return the log-odds that the classifier `name` gives to the actions of each of `rows`."""
    actions = [enumerate_actions(FRAME.iloc[row], COSTS["quadratic"])[0] for row in rows]
    scores = lattices.predict_log_odds(fit_classifier(name), pd.concat(actions))
    return np.split(scores, np.cumsum(list(map(len, actions)))[:-1])


def iter_actions(agents, name, cost):
    """Yield each of `agents` with its feasible actions, their scores and their weighted costs."""
    rows = tuple(agent.row for agent in agents)
    for agent, row, scores in zip(agents, rows, score_actions(name, rows), strict=True):
        actions, costs = enumerate_actions(FRAME.iloc[row], cost)
        yield agent, actions, scores, agent.cost_weight * costs


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_chosen_action_is_within_tolerance_of_optimum(name, cost, noise):
    model = create_classifier_model(name, COSTS[cost], noise)
    decision_maker, mover_count = model.decision_maker, 0
    scorer_type = {"linear": "linear", "network": "opaque"}.get(name, "trees")
    assert SCORER_TYPE_NAMES[type(decision_maker.scorer)] == scorer_type
    for agent, actions, scores, costs in iter_actions(list(model.agents)[::11], name, COSTS[cost]):
        thresholds = decision_maker.thresholds.loc[list(model.candidates), agent.group]
        noise_scale = noise * decision_maker.score_model.sd
        utilities = (
            lattices.compute_acceptance_probabilities(
                scores, thresholds, agent.beliefs, noise_scale
            )
            - costs
        )
        index = lattices.find_chosen_action(agent, actions)
        assert utilities[index] >= utilities.max() - 1e-3
        assert agent.score + agent.best_response == pytest.approx(scores[index], abs=1e-4)
        mover_count += costs[index] > 0
    assert mover_count >= 5


@pytest.mark.parametrize("cost", ["correlated", "l1"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_burden_and_recourse_use_the_cheapest_feasible_action(name, cost):
    higher_cost = COSTS[cost] | {"weight": {"lognormal": [6 * COSTS[cost]["weight"], 0.5]}}
    model = create_classifier_model(name, higher_cost, 0.1, "public")
    model.step()
    women = [agent for agent in model.agents if agent.group == "female"]
    threshold = model.decision_maker.thresholds.loc["dp", "female"]
    recourse_costs = np.array([
        costs[scores >= threshold].min(initial=np.inf)
        for _, _, scores, costs in iter_actions(women, name, COSTS[cost])
    ])  # fmt: skip
    qualified, rejected = np.transpose([(agent.qualified, not agent.accepted) for agent in women])
    actual = {
        key: values[-1, 0] for key, values in model.history.compute_group_measures([]).items()
    }
    burdens = recourse_costs[qualified].clip(max=1)
    assert burdens.max() == 1 and 0.1 < (recourse_costs[rejected] > 1).mean() < 0.95
    assert actual["social_burden"] == pytest.approx(burdens.mean(), rel=1e-3)
    assert actual["no_recourse"] == pytest.approx((recourse_costs[rejected] > 1).mean())
    assert actual["cost"] == pytest.approx(np.mean([agent.cost for agent in women]), rel=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_linear_scorer_is_optimal_on_fine_correlated_lattice(seed):
    """The frontier omits most actions, so branch and bound has to find the best ones."""
    rng = np.random.default_rng(seed)
    values = rng.integers(0, [9, 30, 70], (600, 3))
    logits = (values - values.mean(axis=0)) / values.std(axis=0) @ rng.normal(0, 1.5, 3)
    frame = pd.DataFrame(values, columns=list("abc")).assign(
        sex=rng.choice(["f", "m"], 600),
        repaid=np.where(logits > rng.logistic(size=600), "yes", "no"),
    )
    covariance = (factors := rng.normal(size=(3, 4)) * [[2], [6], [14]]) @ factors.T
    shape, noise = ["quadratic", "distance"][seed % 2], [0, 0.02, 0.1][seed % 3]
    cost = {"shape": shape, "covariance": covariance.tolist(), "weight": {"uniform": [0.5, 4]}}
    agents = {"cost": cost, "belief": {"prior": "random"}}
    model = StrategicModel(
        make_lattice_scenario(frame, list("abc")), decision_maker={"noise": noise}, agents=agents
    )
    decision_maker, lattice = model.decision_maker, np.indices([9, 30, 70]).reshape(3, -1).T
    scores = decision_maker.scorer.score(pd.DataFrame(lattice, columns=list("abc")))
    for agent in list(model.agents)[::3]:
        changes = lattice - values[agent.row]
        squared = np.einsum("ij,jk,ik->i", changes, np.linalg.inv(covariance), changes)
        costs = agent.cost_weight * (squared / 2 if shape == "quadratic" else np.sqrt(squared))
        arguments = (
            decision_maker.thresholds.loc[list(model.candidates), agent.group],
            agent.beliefs,
        )
        utilities = (
            lattices.compute_acceptance_probabilities(
                scores, *arguments, noise * decision_maker.score_model.sd
            )
            - costs
        )
        action_mask = (lattice == agent.best_response_features[list("abc")].to_numpy()).all(axis=1)
        assert utilities[action_mask].item() >= utilities.max() - 1e-3


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize(
    "cost",
    [
        {},
        {"shape": "distance", "weight": 1},
        {"shape": "lp", "weight": 1},
        {"shape": "lp", "p": 1.5, "weight": 1},
    ],
    ids=str,
)
def test_wide_continuous_limits_match_unconstrained_actions(cost, noise):
    wide_limits = {name: {"min": -1e9, "max": 1e9, "step": 0} for name in ("income", "savings")}
    free, feasible = models = [
        StrategicModel(
            make_loan_scenario(mutable=wide_limits),
            decision_maker={"noise": noise},
            agents={"cost": cost, "moves": action_type},
        )
        for action_type in ("free", "feasible")
    ]
    utilities = []
    for model in models:
        model.step()
        probabilities = model.applicants.chances().mean(axis=0)
        utilities.append(probabilities - model.agents.get("cost"))
    assert free.measures["moved"] > 0.1
    np.testing.assert_allclose(*utilities, atol=1e-3)
    free_measures, feasible_measures = (
        model.history.compute_group_measures([]) for model in models
    )
    np.testing.assert_allclose(
        free_measures["no_recourse"][0], feasible_measures["no_recourse"][0], rtol=1e-3
    )
    # The burden of feasible actions is capped at 1.
    assert (free_measures["social_burden"][0] > feasible_measures["social_burden"][0] - 1e-3).all()
    agent = max(feasible.agents, key=lambda agent: agent.move)
    direction = (
        agent.best_response_features
        - make_loans().iloc[agent.row][["income", "savings"]].reindex(agent.features.index)
    ).dropna() / agent.best_response
    assert direction.to_dict() == pytest.approx(
        free.decision_maker.score_model.action_space.direction, rel=1e-3
    )


def compute_optimality_gaps(model, scores, lattice, values, scales):
    """Return the mean and the maximum optimality gap of the agents below their threshold."""
    decision_maker, gaps = model.decision_maker, []
    for agent in model.agents:
        threshold = decision_maker.thresholds.loc["dp", agent.group]
        if agent.score < threshold:
            costs = (
                agent.cost_weight * (((lattice - values[agent.row]) / scales) ** 2).sum(axis=1) / 2
            )
            arguments = [threshold], [1.0], 0.1 * decision_maker.score_model.sd
            best_utility = (
                lattices.compute_acceptance_probabilities(scores, *arguments) - costs
            ).max()
            frontier = agent.menu
            actual = (
                lattices.compute_acceptance_probabilities(
                    agent.score + frontier["gain"], *arguments
                )
                - frontier["cost"]
            )
            gaps.append(best_utility - actual.max())
    assert min(gaps) > -1e-5
    return np.mean(gaps), np.max(gaps)


@pytest.mark.parametrize("name", ["network", "boosted"])
def test_reported_optimality_gap_matches_brute_force(name, monkeypatch):
    # Lower limits make the search inexact for trees too.
    monkeypatch.setattr(solver, "MAX_EXHAUSTIVE_CELLS", 2000)
    monkeypatch.setattr(solver, "MAX_LOCAL_SEARCH_WORK", 1000)
    rng, names = np.random.default_rng(0), list("abcd")
    values = rng.integers(0, 16, (2000, 4))
    logits = np.sin(values / 1.5).sum(axis=1) + np.cos(values[:, 0] / 2) * (values[:, 1] - 8) / 4
    frame = pd.DataFrame(values, columns=names).assign(
        sex=rng.choice(["f", "m"], 2000),
        repaid=np.where(logits > 1, "yes", "no"),
        new=np.arange(2000) < 66,
    )
    learner = MLPClassifier((48, 48), max_iter=120, learning_rate_init=0.02, random_state=0)
    learner = make_pipeline(StandardScaler(), learner if name == "network" else CLASSIFIERS[name])
    scorer = learner.fit(frame[names], frame["repaid"])
    scenario = make_lattice_scenario(frame, names, held_out="new") | {
        "regimes": "public",
        "rounds": 1,
    }
    cost = {"covariance": (16 * np.eye(4)).tolist(), "weight": 1}
    scenario |= {"decision_maker": {"scorer": scorer}, "agents": {"cost": cost}}
    lattice = np.indices([16] * 4).reshape(4, -1).T
    model, result = StrategicModel(scenario, "public"), fairveil.run(scenario)
    scores = model.decision_maker.scorer.score(pd.DataFrame(lattice, columns=names))
    mean, maximum = compute_optimality_gaps(model, scores, lattice, values, 4)
    reported = result.record["fits"][0]["search"]
    assert reported["exact"] < 0.9 and mean > 1e-4
    assert reported["mean"] == pytest.approx(mean, rel=0.2)
    assert reported["most"] == pytest.approx(maximum, rel=0.2)
    assert f"miss {reported['mean']:.4f} of utility" in " ".join(result.notes)
