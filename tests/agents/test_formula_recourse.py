"""Frontiers through formulas and decline rules, against brute force in pandas."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from lending import FORMULAS, INPUTS, ROLES, RULES, fit_boosted_model, make_applications
from scipy.special import expit, logit
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import fairveil
from fairveil import load_scenario
from fairveil.agents.actions.constrained.frontier import (
    CHANGES,
    COST,
    DECLINED_GAIN,
    GAIN,
    SearchBounds,
)
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.replicate import Replicate

# 45 × 45 × 45 actions, of which a row's bounds can remove some.
STEPS = {"loan": 2000, "income": 1000, "debt": 500}
MUTABLE = {name: {"step": step, "most": 22 * step, "min": 0} for name, step in STEPS.items()}
COVARIANCE = np.array([[9e8, 2e8, 0], [2e8, 2.25e8, 4e7], [0, 4e7, 6e7]])
WEIGHTS = 0.7, 1.6, 4
JOBS = ["none", "casual", "fixed"]
TABLE = make_applications(900)


def fit_model(kind, table=TABLE):
    if kind == "boosted":
        return fit_boosted_model(table, 25, min_child_samples=5, num_leaves=40)
    steps = {
        "forest": [RandomForestClassifier(8, max_depth=6, random_state=0)],
        "linear": [StandardScaler(), LogisticRegression()],
        "black box": [StandardScaler(), PolynomialFeatures(), LogisticRegression(max_iter=1000)],
    }[kind]
    return make_pipeline(*steps).fit(table[INPUTS], table["repaid"])


def predict_log_odds(model, rows):
    return logit(model.predict_proba(rows[model.feature_names_in_])[:, 1].clip(1e-6, 1 - 1e-6))


def build_score_model(table, model, mutable, formulas, rules, covariance):
    scenario = load_scenario({
        "population": ROLES | {"data": table, "mutable": mutable, "derived": formulas},
        "decision_maker": {"scorer": model, "decline_if": rules},
        "agents": {"cost": {"covariance": covariance.tolist()}},
    })  # fmt: skip
    return Replicate(ScenarioContext(scenario), 0).get_rule_set(blind=False).score_model


def score_submissions(model, rows, formulas, rules):
    """Return the model's scores of `rows` with recomputed formulas, or -inf for infeasible ones."""
    for name, formula in formulas.items():
        rows[name] = rows.eval(formula)
    is_feasible = np.isfinite(rows[list(formulas)]).all(axis=1) & ~rows.eval(" or ".join(rules))
    scores = np.full(len(rows), -np.inf)
    if is_feasible.any():
        scores[is_feasible] = predict_log_odds(model, rows[is_feasible])
    return scores


def compute_best_utilities(costs, scores, thresholds, noise):
    """Return the best utility for each cost weight and each of several beliefs."""
    margins = scores[:, None] - np.array(thresholds)
    chances = expit(margins / noise) if noise else margins >= -1e-12
    beliefs = np.array([[1, 0, 0.5, 0.2], [0, 1, 0.5, 0.8]])
    return np.array([(chances @ beliefs - w * costs[:, None]).max(axis=0) for w in WEIGHTS])


def change_row(row, changes):
    """Return copies of the one-row frame `row` after each of the numeric `changes`."""
    rows = row.iloc[np.zeros(len(changes), int)].reset_index(drop=True)
    return rows.assign(**{name: rows[name] + changes[:, i] for i, name in enumerate(STEPS)})


@pytest.mark.parametrize("kind", ["linear", "boosted", "forest", "black box"])
def test_frontiers_hold_the_best_responses_of_a_large_lattice(kind):
    model = fit_model(kind)
    score_model = build_score_model(TABLE, model, MUTABLE, FORMULAS, RULES, COVARIANCE)
    space, sd = score_model.action_space, score_model.sd
    assert space.solver.__class__.__name__.startswith("Black") == (kind == "black box")
    scores, is_declined = predict_log_odds(model, TABLE), TABLE.eval(" or ".join(RULES))
    thresholds = tuple(np.quantile(scores, [0.4, 0.6]))
    indices = [*np.flatnonzero(is_declined)[:3], *np.flatnonzero(scores < thresholds[1])[:3]]
    features = score_model.context.table.features.iloc[indices]
    lattice = np.array(list(product(*(step * np.arange(-22, 23.0) for step in STEPS.values()))))
    lattice_costs = np.einsum("ij,jk,ik->i", lattice, np.linalg.inv(COVARIANCE), lattice) / 2
    cases = [(0, (thresholds,)), (0.1, (thresholds,)), (0, None), (0.1, None)]
    solutions = [
        space.build_frontiers(features, np.zeros(6, int), SearchBounds(noise, 0.7, 4, targets))
        for noise, targets in cases
    ]
    improved_count = 0
    for position, index in enumerate(indices):
        row = TABLE.iloc[[index]][INPUTS]
        moved = row[list(STEPS)].to_numpy() + lattice
        is_allowed = (moved >= 0).all(axis=1) & (moved <= TABLE[list(STEPS)].max().values).all(1)
        is_allowed &= lattice_costs <= 1 / min(WEIGHTS)
        all_scores = score_submissions(model, change_row(row, lattice[is_allowed]), FORMULAS, RULES)
        for (noise, _), frontiers in zip(cases, solutions, strict=True):
            actions = frontiers.get_frontier(position)
            rescored = score_submissions(
                model, change_row(row, actions[:, CHANGES:]), FORMULAS, RULES
            )
            assert (actions[0, GAIN] == DECLINED_GAIN) == is_declined[index]
            assert scores[index] + sd * actions[1:, GAIN] == pytest.approx(rescored[1:], abs=1e-7)
            actual = compute_best_utilities(actions[:, COST], rescored, thresholds, noise * sd)
            expected = compute_best_utilities(
                lattice_costs[is_allowed], all_scores, thresholds, noise * sd
            )
            assert actual == pytest.approx(expected, abs=1e-3)
            assert frontiers.is_exact[position]
            improved_count += len(actions) > 1
    assert improved_count >= 12


@pytest.mark.parametrize("kind", ["logistic", "boosting", "black box"])
def test_frontiers_follow_categories_missing_values_and_every_function(kind):
    rng = np.random.default_rng(1)
    table = TABLE[["race", "sex", "age", "repaid", "history", "value", *STEPS]].assign(
        job=np.where(
            TABLE["repaid"] + rng.normal(size=900) > 1, "fixed", rng.choice(["casual", "none"], 900)
        )
    )
    table.loc[::7, "debt"] = np.nan
    formulas = {
        "dti": "debt / income",
        "size": "log(loan) - abs(dti - 0.3) ** 1.5",
        "margin": "clip((value - loan) / value, -0.1, 0.4) ** 2 * max(history, 650) - min(dti, 1)",
    }
    rules = ["dti >= 0.45 and job != 'fixed'", "job == 'none'", "-loan < -value"]
    mutable = {name: {"step": 3 * step, "most": 12 * step} for name, step in STEPS.items()}
    scorer = GaussianNB() if kind == "black box" else kind
    score_model = build_score_model(
        table, scorer, mutable | {"job": {"order": JOBS, "cost": 0.1}}, formulas, rules, COVARIANCE
    )
    space, features = score_model.action_space, score_model.context.table.features.head(30)
    frontiers = space.build_frontiers(features, np.zeros(30, int), SearchBounds(0, 0.7, 4))
    lattice = np.array(list(product(*(3 * step * np.arange(-4, 5.0) for step in STEPS.values()))))
    numeric_costs = np.einsum("ij,jk,ik->i", lattice, np.linalg.inv(COVARIANCE), lattice) / 2
    thresholds = np.quantile(score_model.scorer.score(features), [0.5, 0.8])
    for index in range(30):
        row = features.iloc[[index]]
        rows = change_row(row, lattice)
        limits = table[list(STEPS)]
        is_inside = (rows[list(STEPS)] >= limits.min()) & (rows[list(STEPS)] <= limits.max())
        is_allowed = (is_inside | (lattice == 0)).all(axis=1).to_numpy()
        jobs = row["job"].cat.categories
        rows = pd.concat(
            rows[is_allowed].assign(job=pd.Categorical([job] * is_allowed.sum(), jobs))
            for job in jobs
        )
        costs = np.tile(numeric_costs[is_allowed], 3) + 0.1 * np.abs(
            rows["job"].map(JOBS.index).to_numpy(int) - JOBS.index(row["job"].item())
        )
        rows["dti"] = rows["debt"] / rows["income"]
        rows["size"] = np.log(rows["loan"]) - (rows["dti"] - 0.3).abs() ** 1.5
        equity = (rows["value"] - rows["loan"]) / rows["value"]
        rows["margin"] = equity.clip(-0.1, 0.4) ** 2 * rows["history"].clip(650) - rows["dti"].clip(
            upper=1
        )
        scores = np.where(rows.eval(" or ".join(rules)), -np.inf, score_model.scorer.score(rows))
        actions = frontiers.get_frontier(index)
        reached = score_model.scorer.score(row) + score_model.sd * actions[:, GAIN]
        assert compute_best_utilities(
            actions[:, COST], reached, thresholds + 1e-9, 0
        ) == pytest.approx(compute_best_utilities(costs, scores, thresholds + 1e-9, 0), abs=1e-3)


def test_an_incomplete_search_reports_its_shortfall_and_serves_equal_rules_equally():
    mutable = {name: {"step": 0} for name in STEPS}
    population = {"data": TABLE.head(300), "mutable": mutable, "score_kind": "probability"}
    result = fairveil.run({
        "population": ROLES | population | {"derived": FORMULAS},
        "decision_maker": {"scorer": fit_model("boosted"), "thresholds": {"none": 0.9}},
        "rounds": 1,
        "replicates": 1,
    })  # fmt: skip
    search = result.record["fits"][0]["search"]
    assert search["exact"] < 1 and search["sampled"] > 0
    assert any(f"miss {search['mean']:.4f} of utility" in note for note in result.notes)
    summary = result.summary()
    assert summary.loc["unconstrained", "cost"] > 0
    assert summary.loc["rawlsian"].tolist() == summary.loc["unconstrained"].tolist()
