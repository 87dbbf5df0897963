"""Under random settings, every submitted row follows the policy, and the measures equal pandas.

`SCENARIO_EXAMPLES=500` draws that many scenarios.
"""

import os
from functools import cache

import numpy as np
import pandas as pd
import pytest
from lending import (
    ECONOMICS,
    FORMULAS,
    INPUTS,
    add_ratios,
    find_declined,
    fit_boosted_model,
    make_applications,
    make_lending_scenario,
)
from sklearn.naive_bayes import GaussianNB

from fairveil import InputError, StrategicModel

SEEDS = range(int(os.environ.get("SCENARIO_EXAMPLES", "8")))
TABLE = make_applications(300).assign(copies=lambda rows: 1 + rows.index % 3)
SETTINGS = {
    "events": [[{"round": 2, "cost_factor": 0.3}], [{"round": 2, "mechanism": "eop"}]],
    "population.gameable": [["income"]],
    "population.bootstrap": [True],
    "population.size": [200],
    "population.weight": ["copies"],
    "decision_maker.enforce": ["scorer"],
    "decision_maker.noise": [0, 0.5],
    "decision_maker.postprocess": [True],
    "decision_maker.acceptance": [0.4],
    "decision_maker.training": ["retrain"],
    "decision_maker.capacity": [0.3],
    "decision_maker.random_acceptance": [0.1],
    "decision_maker.monotone": [{"income": "up"}],
    "agents.carryover": [0.6, 1],
    "agents.policy": ["likeliest", "worst_case"],
    "agents.cost.weight": [2, {"lognormal": [4, 0.5]}],
    "agents.cost.shape": ["distance", "lp"],
    "agents.belief.leak": [0.5],
    "agents.network": [3],
    "agents.turnover": [0.4],
    "agents.outcomes": [{"success": 0.2, "failure": -0.3}],
}


@cache
def get_scorers():
    black_box = GaussianNB().fit(TABLE[INPUTS], TABLE["repaid"])
    return "logistic", fit_boosted_model(TABLE, 10, num_leaves=6), black_box


def draw_model(seed):
    """Return the first drawn model whose settings are valid, with its scorer."""
    rng, scenario = np.random.default_rng(seed), make_lending_scenario(TABLE)
    scenario["decision_maker"] |= {"economics": ECONOMICS, "retrain_every": 2}
    for _ in range(10):
        keys = rng.choice(list(SETTINGS), rng.integers(2, 7), replace=False).tolist()
        settings = {key: SETTINGS[key][rng.integers(len(SETTINGS[key]))] for key in keys}
        settings["decision_maker.scorer"] = scorer = get_scorers()[rng.integers(3)]
        regime = str(rng.choice(["unconstrained", "public", "private", "pfa", "rawlsian"]))
        try:
            return StrategicModel(scenario, regime, **settings), scorer
        except InputError:
            continue
    pytest.fail("Ten drawn scenarios in a row were refused.")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_run_follows_the_policy_and_resumes_identically(seed, tmp_path):
    model, scorer = draw_model(seed)
    model.step()
    model.save(tmp_path / "model.npz")
    model.run_model()
    trace = model.trajectories
    rows = trace.filter(regex="^x_").rename(columns=lambda name: name.removeprefix("x_"))
    pd.testing.assert_frame_equal(rows[list(FORMULAS)], add_ratios(rows)[list(FORMULAS)])
    assert (trace["declined"] == find_declined(add_ratios(rows))).all()
    assert not (trace["accepted"] & trace["declined"]).any()
    margins = np.where(trace["qualified"], ECONOMICS["gain"], -ECONOMICS["loss"])
    profits = (trace["accepted"] * rows["loan"] * margins).groupby(trace["round"]).mean()
    assert model.measures["profit"] == pytest.approx(profits.iloc[-1], abs=0.1)

    changes = {} if scorer == "logistic" else {"decision_maker.scorer": scorer}
    resumed = StrategicModel.load(tmp_path / "model.npz", data=TABLE, **changes)
    resumed.run_model()
    assert resumed.measures == pytest.approx(model.measures, nan_ok=True)
