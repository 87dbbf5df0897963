"""Random scenarios raise nothing but `InputError`, and no setting is silently without effect.

`SCENARIO_EXAMPLES=500` draws that many scenarios for each test.
"""

import os

import numpy as np
import pandas as pd
import pytest
from builders import make_applications

import fairveil
from fairveil.reporting.run import report

SEEDS = range(int(os.environ.get("SCENARIO_EXAMPLES", "25")))
TABLE = make_applications(900).assign(
    region=lambda rows: np.where(
        rows["savings"] + 4 * (rows.index % 1000) > 4500, "north", "south"
    ),
    years=lambda rows: rows["income"] // 4000 + 3 * (rows["sex"] == "male") + rows.index % 5,
)
CATEGORY = {"region": {"moves": [["south", "north", 0.005]]}}
SETTINGS = {
    "seed": [1],
    "regimes": [["public"], ["private", "pfa"], ["unconstrained", "rawlsian"], ["unconstrained"]],
    "events": [[{"round": 2, "cost_factor": 8}], [{"round": 50, "reveal": True}]],
    "population.mutable": [[], ["savings"], {"income": {"most": 2000}} | CATEGORY],
    "population.gameable": [["income"]],
    "population.held_out": ["age > 50"],
    "population.bootstrap": [True],
    "population.size": [500],
    "population.sensitive": [["years"]],
    "decision_maker.mechanism": ["none", "eo", "dp@0.1"],
    "decision_maker.enforce": ["scorer"],
    "decision_maker.tolerance": [0.15, {"eop": 0.2}],
    "decision_maker.thresholds": [{"none": -1.2}],
    "decision_maker.noise": [0, 0.5],
    "decision_maker.use_sensitive": [True],
    "decision_maker.proxy_cut": [0.9],
    "decision_maker.postprocess": [True],
    "decision_maker.acceptance": [0.25],
    "decision_maker.false_positive_cost": [6],
    "decision_maker.training": ["retrain"],
    "decision_maker.retrain_every": [2],
    "decision_maker.capacity": [0.3],
    "decision_maker.random_acceptance": [0.1],
    "agents.moves": ["free"],
    "agents.improvement": [0, 1],
    "agents.carryover": [0.6],
    "agents.policy": ["never", "worst_case"],
    "agents.cost.weight": [1, {"lognormal": [2, 0.5]}],
    "agents.cost.shape": ["distance"],
    "agents.belief.candidates": [["dp"], ["none", "eop"]],
    "agents.belief.prior": ["random"],
    "agents.belief.rate": [0, 3],
    "agents.belief.forgetting": [0.3],
    "agents.belief.shared": [True],
    "agents.belief.leak": [0.5],
    "agents.network": [3],
    "agents.turnover": [0.4],
    "agents.outcomes": [{"success": 0.2, "failure": -0.3}],
}
# Whether these change anything depends on the proxies, the moves and the ties that the data have.
DATA_DEPENDENT = {
    "decision_maker.proxy_cut",
    "population.gameable",
    "decision_maker.false_positive_cost",
}


def draw_settings(seed):
    """Return up to six random entries of `SETTINGS`, each with one random value."""
    rng = np.random.default_rng(seed)
    keys = rng.choice(list(SETTINGS), rng.integers(2, 7), replace=False).tolist()
    if {"decision_maker.noise", "decision_maker.thresholds"} & set(keys):
        keys = [key for key in keys if key != "decision_maker.enforce"]  # slow without noise
    return {key: SETTINGS[key][rng.integers(len(SETTINGS[key]))] for key in keys}


def run_scenario(settings, replicates):
    """Run `TABLE` for seven rounds with `settings`."""
    population = {"label": "repaid", "favourable": "yes", "group": "sex"}
    population["mutable"] = ["income", "savings"]
    return fairveil.run(TABLE, population=population, rounds=7, replicates=replicates, **settings)


def draw_valid_run(seed, replicates):
    """Return the first drawn settings that are valid, with their result."""
    for attempt in range(10):
        try:
            settings = draw_settings([seed, attempt, replicates])
            return settings, run_scenario(settings, replicates)
        except fairveil.InputError:
            continue
    pytest.fail("Ten drawn scenarios in a row were refused.")


@pytest.mark.parametrize("seed", SEEDS)
def test_random_scenario_renders_and_equivalent_regimes_match(seed):
    _, result = draw_valid_run(seed, replicates=2)
    page = report.render_report(result)
    assert "four-fifths" in page or "no verdict" in page
    for regime, equivalent_regime in result.record["same_as"].items():
        for measure in ("acceptance", "welfare", "dp_gap"):
            assert result.get_means(regime, measure) == pytest.approx(
                result.get_means(equivalent_regime, measure)
            )


@pytest.mark.parametrize("seed", SEEDS)
def test_setting_has_effect_or_warning(seed):
    settings, result = draw_valid_run(seed, replicates=1)
    key = next((key for key in settings if key not in DATA_DEPENDENT), None)
    if key is None:
        pytest.skip("every drawn setting depends on the data")
    try:
        baseline = run_scenario({name: settings[name] for name in settings if name != key}, 1)
    except fairveil.InputError:
        return  # the other settings need it
    is_unchanged = result.groups.equals(baseline.groups) and result.rounds.equals(baseline.rounds)
    # An unused section is named as a whole.
    names = (key, "agents.cost") if key.startswith("agents.cost") else (key,)
    subjects = [note.partition(" no effect")[0] for note in result.record["unused_settings"]]
    is_reported = any(name in subject for subject in subjects for name in names)
    # If no agent can afford any action, the report says that instead.
    assert is_unchanged == is_reported or (is_unchanged and not result.rounds["cost"].any()), (
        settings
    )


def test_sweep_warns_only_of_settings_unused_by_all_cells():
    sweep = {"decision_maker.training": ["naive", "retrain"]}
    settings = {"decision_maker.retrain_every": 2, "decision_maker.proxy_cut": 0.5}
    result = run_scenario(settings | {"regimes": ["public"], "sweep": sweep}, 1)
    assert pd.Series(result.record["warnings"]).str.split().str[0].tolist() == [
        "decision_maker.proxy_cut"
    ]


def test_misspelt_attribute_is_rejected_and_new_one_is_allowed():
    model = fairveil.StrategicModel("german", rng=0)
    agent = model.applicant(0)
    for owner, name, expected in (
        (model.decision_maker, "threshold", "'thresholds'"),
        (agent, "belief", "'beliefs'"),
        (model.applicants, "positions", "'position'"),
        (model, "mechanism", "decision_maker.mechanism"),
    ):
        with pytest.raises(AttributeError, match=expected):
            setattr(owner, name, 3)
    model.agents.set("wealth", 3)
    assert agent.wealth == 3


def test_too_many_scorers_error_gives_the_count():
    scorers = {f"model{index}": "logistic" for index in range(20)}
    with pytest.raises(fairveil.InputError, match="at most 16, not 20"):
        run_scenario({"decision_maker": {"enforce": "scorer", "scorers": scorers}}, 1)
