"""A table with few enough feasible actions to enumerate and score with a model's `predict`."""

from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import floyd_warshall
from scipy.special import expit, logit
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from fairveil import StrategicModel, load_scenario
from fairveil.simulation.calibration import build_context
from fairveil.simulation.replicate import Replicate

NUMERIC_FEATURES, CATEGORICAL_FEATURES = ["hours", "debt"], ["degree", "job"]
INPUTS = [*NUMERIC_FEATURES, "age", *CATEGORICAL_FEATURES, "region"]
DEGREES, JOBS = ["none", "school", "college"], ["casual", "temporary", "permanent"]
MUTABLE = {
    "hours": {"min": 2, "max": 14},
    "debt": {"direction": "down", "most": 1500, "step": 250},
    "degree": {"order": DEGREES, "direction": "up", "cost": 0.1},
    "job": {"moves": [["casual", "temporary", 0.02], ["temporary", "permanent", 0.05]]},
}
COVARIANCE = [[16.0, -2400.0], [-2400.0, 1e6]]


def make_lattice_table(rows=1500, seed=0):
    """Return a table with the columns `INPUTS`, the group `sex` and the label `repaid`."""
    rng = np.random.default_rng(seed)
    female = rng.random(rows) < 0.4
    hours, debt = rng.integers(0, 17, rows), 10 * rng.integers(0, 400, rows)
    age, (degree, job) = rng.integers(20, 70, rows), rng.integers(3, size=(2, rows))
    logits = 2 * np.tanh((hours - 8) / 4) - (debt - 2000) / 1200 + (age - 45) / 25 - 0.5 * female
    logits += 0.6 * (degree - 1) + 0.5 * (job - 1) + (hours > 10) * (debt < 1500)
    return pd.DataFrame({
        "hours": hours,
        "debt": np.where(rng.random(rows) < 0.05, np.nan, debt),
        "age": age,
        "degree": np.array(DEGREES)[degree],
        "job": np.array(JOBS)[job],
        "region": rng.choice(["north", "south", "west"], rows),
        "sex": np.where(female, "female", "male"),
        "repaid": np.where(logits + rng.logistic(size=rows) > 0, "yes", "no"),
    })  # fmt: skip


def make_lattice_scenario(frame, mutable=MUTABLE, **population):
    """Return a short scenario on `frame`, which is a DataFrame or a file name."""
    roles = {"label": "repaid", "favourable": "yes", "group": "sex", "mutable": mutable}
    source = {"data": frame} if isinstance(frame, pd.DataFrame) else {"file": frame}
    return {"seed": 0, "rounds": 3, "replicates": 1, "population": source | roles | population}


def create_model(scenario, regime, population_cache, **changes):
    """Return a model that reuses the table and the extracted scorers in `population_cache`.

    As in a sweep, the scenarios that share a cache must have the same data.
    """
    context = build_context(load_scenario(scenario, **changes), population_cache)
    return StrategicModel(Replicate(context, 0), regime)


def make_lattice_pipeline(classifier):
    """Return an unfitted pipeline that encodes `INPUTS` for `classifier`."""
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = (
        (numbers, [*NUMERIC_FEATURES, "age"]),
        (OneHotEncoder(), [*CATEGORICAL_FEATURES, "region"]),
    )
    return make_pipeline(make_column_transformer(*columns), classifier)


def predict_log_odds(model, frame):
    """Return the log-odds that `model` predicts for each row of `frame`."""
    return logit(model.predict_proba(frame[INPUTS])[:, 1].clip(1e-6, 1 - 1e-6))


@cache
def _enumerate_row_actions(hours, debt, age, degree, job, region):
    """Return a row's feasible submissions, their numeric changes and their category costs."""
    hours_values = range(min(2, hours), max(14, hours) + 1)
    debt = np.nan if debt is None else debt
    debts = [debt - 250 * n for n in range(7) if not n or debt - 250 * n >= 0]
    job_costs = floyd_warshall(np.array([[0, 0.02, 0], [0, 0, 0.05], [0, 0, 0]]))[JOBS.index(job)]
    degrees = DEGREES[DEGREES.index(degree) :]
    jobs = [name for name, cost in zip(JOBS, job_costs, strict=True) if cost < np.inf]
    actions = pd.DataFrame(
        product(hours_values, debts, degrees, jobs),
        columns=[*NUMERIC_FEATURES, *CATEGORICAL_FEATURES],
    )
    changes = np.nan_to_num(actions[NUMERIC_FEATURES].to_numpy("f8") - [hours, debt])
    costs = 0.1 * actions["degree"].map(degrees.index) + job_costs[actions["job"].map(JOBS.index)]
    return actions.assign(age=age, region=region), changes, costs.to_numpy()


def enumerate_actions(row, cost):
    """Return all that `row` can submit under `MUTABLE`, and each unweighted cost under `cost`.

    The DataFrame is shared between calls, so callers must not modify it.
    """
    # NaN is unequal to itself, so it cannot be a cache key.
    key = (None if pd.isna(row[name]) else row[name] for name in INPUTS)
    actions, changes, category_costs = _enumerate_row_actions(*key)
    covariance = np.array(cost["covariance"])
    squared = np.einsum("ij,jk,ik->i", changes, np.linalg.inv(covariance), changes)
    numeric_costs = {
        "quadratic": squared / 2,
        "distance": np.sqrt(squared),
        "lp": np.linalg.norm(changes / np.sqrt(np.diag(covariance)), cost.get("p"), axis=1),
    }[cost["shape"]]
    return actions, numeric_costs + category_costs


def find_chosen_action(agent, actions):
    """Return the index of the one row of `actions` that `agent` will submit next."""
    features = agent.best_response_features
    matches = [
        actions[name].isna() if pd.isna(features[name]) else actions[name] == features[name]
        for name in MUTABLE
    ]
    return np.flatnonzero(np.all(matches, axis=0)).item()


def compute_acceptance_probabilities(scores, thresholds, beliefs, noise_scale):
    """Return each score's probability of acceptance, averaged over `beliefs` in `thresholds`."""
    margins = np.asarray(scores)[:, None] - np.asarray(thresholds)
    return (expit(margins / noise_scale) if noise_scale else margins >= -1e-9) @ beliefs
