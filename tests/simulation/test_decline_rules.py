"""Decline rules in runs, against the user's own model and rules applied by pandas."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from lattices import create_model
from lending import (
    ECONOMICS,
    FORMULAS,
    INPUTS,
    RULES,
    add_ratios,
    find_declined,
    fit_boosted_model,
    make_applications,
    make_lending_scenario,
)

import fairveil
from fairveil import InputError, StrategicModel
from fairveil.simulation.population_cache import PopulationCache
from fairveil.simulation.training.strategic import create_training_applicants

TABLE = make_applications(500)
TABLE["is_test"] = TABLE.index % 2
CUT_OFF = 0.8
DYNAMICS = {"carryover": 0.5, "turnover": 0.2, "network": 3}


@cache
def get_lender_model():
    return fit_boosted_model(TABLE, 15)


def predict_probabilities(rows):
    return get_lender_model().predict_proba(rows[INPUTS])[:, 1]


def make_scenario(kind):
    """Return a scenario with the lender's model ("constrained"), or with its scores alone."""
    table = TABLE.assign(score=predict_probabilities(TABLE)) if kind == "unconstrained" else TABLE
    scenario = make_lending_scenario(table, held_out="is_test == 1", score_kind="probability")
    scenario["decision_maker"] |= {"thresholds": {"none": CUT_OFF}, "mechanism": "none", "noise": 0}
    if kind == "unconstrained":
        scenario["population"] |= {"score": "score", "mutable": None}
    else:
        scenario["decision_maker"]["scorer"] = get_lender_model()
    return scenario


@cache
def get_population_cache(kind):
    """Return the scenario of `kind`, and the cache that its variants share."""
    return make_scenario(kind), PopulationCache()


def build_model(kind="constrained", regime="pfa", model_class=StrategicModel, **changes):
    scenario, population_cache = get_population_cache(kind)
    model = create_model(scenario, regime, population_cache, **changes)
    return model if model_class is StrategicModel else model_class(model.replicate, regime)


def get_submitted_rows(trace):
    """Return the traced features, with the ratios computed again by pandas."""
    rows = trace.filter(regex="^x_").rename(columns=lambda name: name.removeprefix("x_"))
    pd.testing.assert_frame_equal(rows[list(FORMULAS)], add_ratios(rows)[list(FORMULAS)])
    return add_ratios(rows)


def run_and_verify(model):
    """Run `model`, check every traced decision against the rules, and return the trace."""
    model.run_model()
    trace = model.trajectories
    assert (trace["declined"] == find_declined(get_submitted_rows(trace))).all()
    assert trace["declined"].any() and not trace["accepted"][trace["declined"]].any()
    assert trace[["score", "move"]].abs().max().max() < 50
    return trace


def assert_lender_agrees(trace):
    rows = get_submitted_rows(trace)
    if "score" in rows:  # the agents that aim at the cut-off meet it up to float32 rounding
        is_passing = trace["score"] + trace["move"] >= np.log(CUT_OFF / (1 - CUT_OFF)) - 1e-6
    else:
        is_passing = predict_probabilities(rows) >= CUT_OFF
    assert (trace["accepted"] == (is_passing & ~find_declined(rows))).all()


def find_declined_agents(model):
    return [agent for agent in model.agents if agent.declined]


def count_without_recourse(model):
    shares = model.history.compute_group_measures(model.candidates)["no_recourse"][-1]
    return round(shares @ np.bincount(model.applicants.group, ~model.applicants.accepted))


def limit_gain(score, best, reach, beliefs, thresholds, count):
    return best if score > 0 else 0.0


@pytest.mark.parametrize("kind", ["constrained", "unconstrained"])
def test_round_zero_equals_pandas(kind):
    model = build_model(kind)
    rows = TABLE.iloc[model.trajectories["row"]]
    expected = (predict_probabilities(rows) >= CUT_OFF) & ~find_declined(rows)
    assert (model.applicants.accepted == expected).all()
    assert (model.applicants.declined == find_declined(rows)).all()
    assert expected.sum() < (predict_probabilities(rows) >= CUT_OFF).sum()
    training = TABLE.query("is_test == 0")
    is_accepted = (predict_probabilities(training) >= CUT_OFF) & ~find_declined(training)
    assert model.replicate.acceptance == pytest.approx(is_accepted.mean())
    rule = model.decision_maker.rule_set.get_rule("dp")
    training_rows = model.replicate.sample.training
    decisions = rule.policy.decide(
        rule.policy.score_rows(training_rows.features), training_rows.groups
    )
    assert decisions.mean() == pytest.approx(rule.solution.acceptance)
    assert decisions.mean() == pytest.approx(is_accepted.mean(), abs=0.005)


@pytest.mark.parametrize("kind", ["constrained", "unconstrained"])
@pytest.mark.parametrize(
    "agents",
    [
        {},
        {"carryover": 1},
        DYNAMICS | {"policy": {"expected": 1, "likeliest": 1, "worst_case": 1, "never": 1}},
        {"policy": limit_gain},
    ],
)
def test_the_lender_reproduces_every_decision(kind, agents):
    trace = run_and_verify(build_model(kind, agents=agents))
    assert_lender_agrees(trace)
    declined_counts = trace.groupby("round")["declined"].sum()
    if kind == "constrained":
        assert declined_counts[1] < declined_counts[0]
    else:
        assert declined_counts.nunique() == 1 and not trace["move"][trace["declined"]].any()


@pytest.mark.parametrize(
    ("regime", "changes"),
    [
        ("pfa", {"agents": DYNAMICS | {"outcomes": {"success": 0.05, "failure": -0.1}}}),
        ("rawlsian", {}),
        ("public", {"decision_maker": {"training": "retrain", "observes": "accepted"}}),
        ("pfa", {"decision_maker.enforce": "scorer", "agents.belief.candidates": ["none", "dp"]}),
    ],
)
def test_rules_hold_under_noise_and_random_acceptance(regime, changes):
    noise = {"decision_maker.noise": 0.3, "decision_maker.random_acceptance": 0.3}
    model = build_model("constrained", regime, **noise, **changes)
    run_and_verify(model)
    assert not any("failed" in refit for refit in model.decision_maker.refits)
    is_declined = model.applicants.declined
    assert not model.applicants.chances()[:, is_declined].any()
    assert ((model.applicants.true_chances() == 0) == is_declined).all()


@pytest.mark.parametrize("kind", ["constrained", "unconstrained"])
@pytest.mark.parametrize("noise", [0, 0.2])
def test_capacity_counts_after_the_rules(kind, noise):
    settings = {"capacity": 0.4, "random_acceptance": 0.1, "noise": noise}
    shares = []
    model = build_model(kind, decision_maker=settings)
    model.observers.append(lambda model: shares.append(model.applicants.true_chances().mean()))
    run_and_verify(model)
    assert shares == pytest.approx([0.4] * 3, abs=1e-4)


def test_a_selection_rate_above_the_eligible_share():
    eligible_share = 1 - find_declined(TABLE).mean()
    for name in ("capacity", "acceptance"):
        with pytest.raises(InputError, match=f"only {eligible_share:.1%} of the rows") as caught:
            build_model(decision_maker={name: eligible_share + 0.01})
        assert caught.value.key == f"decision_maker.{name}"
    model = build_model("unconstrained", decision_maker={"capacity": eligible_share - 0.01})
    for agent in model.agents[-20:]:
        agent.features = {"debt": agent.features["income"]}
    model.run_model()
    assert (model.applicants.accepted == ~model.applicants.declined).all()


@pytest.mark.parametrize("kind", ["constrained", "unconstrained"])
def test_a_declined_application_gives_no_evidence(kind):
    model = build_model(kind, decision_maker={"noise": 0.3}, agents={"policy": "never"})
    prior = model.applicants.beliefs.copy()
    model.step()
    changes = np.abs(model.applicants.beliefs - prior).max(axis=0)
    is_declined = model.applicants.declined
    assert changes[is_declined].max() < 1e-7 < np.median(changes[~is_declined])


@pytest.mark.parametrize("noise", [0, 0.3])
def test_declined_agents_take_the_best_move_and_it_counts(noise):
    model = build_model(regime="public", decision_maker={"noise": noise})
    sd, threshold = model.applicants.score_model.sd, np.log(CUT_OFF / (1 - CUT_OFF))
    agents, without_gain_count = find_declined_agents(model), 0
    for agent in agents:
        menu = agent.menu
        assert menu["declined"].tolist() == [True] + [False] * (len(menu) - 1)
        margins = agent.score + menu["gain"] - threshold
        passes = 1 / (1 + np.exp(-margins / sd / noise)) if noise else margins >= 0
        best = menu.loc[(passes * ~menu["declined"] - menu["cost"]).idxmax()]
        assert agent.best_response == pytest.approx(best["gain"], abs=1e-4)
        without_gain_count += best["gain"] <= 0 and not best["declined"]
    assert without_gain_count
    model.step()
    has_passed = np.isin(np.arange(250), [agent.index for agent in agents if not agent.declined])
    assert model.measures["moved"] == (has_passed | (model.applicants.move > 0.01)).mean()


def test_declined_agents_have_recourse_only_by_passing_the_rules():
    model = build_model(regime="public", agents={"policy": "never"})
    model.step()
    best_responses = build_model(regime="public")
    best_responses.step()
    is_rejected = ~model.applicants.accepted
    assert count_without_recourse(model) == (~best_responses.applicants.accepted).sum()
    assert (
        best_responses.applicants.declined.sum() < count_without_recourse(model) < is_rejected.sum()
    )
    unconstrained = build_model("unconstrained", "public", agents={"cost": {"weight": 1e-3}})
    unconstrained.step()
    assert count_without_recourse(unconstrained) == find_declined(TABLE[1::2]).sum()


def test_forced_gains_select_moves_that_pass_the_rules():
    model = build_model()
    movable = [agent for agent in find_declined_agents(model) if agent.best_response][:9]
    staying, min_cost_agents, furthest = movable[0::3], movable[1::3], movable[2::3]
    for agents, gain in ((staying, 0), (min_cost_agents, -20), (furthest, 20)):
        for agent in agents:
            agent.best_response = gain
    expected_costs = [agent.menu["cost"][1] for agent in min_cost_agents]
    expected_debts = [agent.best_response_features["debt"] for agent in movable]
    model.step()
    assert [agent.declined for agent in movable] == [agent in staying for agent in movable]
    assert [agent.cost for agent in min_cost_agents] == pytest.approx(expected_costs, rel=1e-5)
    debts = model.trajectories.query("round == 1")["x_debt"].to_numpy()
    assert [debts[agent.index] for agent in movable] == expected_debts
    assert_lender_agrees(run_and_verify(model))
    with pytest.raises(InputError, match="from 0 to"):
        next(agent for agent in model.agents if not agent.failed_rules).best_response = -1


@pytest.mark.parametrize("kind", ["constrained", "unconstrained"])
@pytest.mark.parametrize("uses_best_response", [False, True])
def test_positions_that_a_subclass_writes(kind, uses_best_response):
    predictions = []

    class Scripted(StrategicModel):
        def respond(self):
            applicants = self.applicants
            if uses_best_response:
                super().respond()
            applicants.position[0::3] = applicants.score[0::3]
            applicants.position[1::3] = applicants.score[1::3] + 0.5
            predictions.append(applicants.declined.copy())
            assert not applicants.chances()[:, predictions[-1]].any()

    trace = run_and_verify(build_model(kind, model_class=Scripted, agents={"carryover": 0.5}))
    assert_lender_agrees(trace)
    assert (trace.query("round > 0")["declined"] == np.concatenate(predictions)).all()


@pytest.mark.parametrize("kind", ["constrained", "unconstrained"])
def test_edits_update_the_rules_and_survive_saving(kind, tmp_path):
    model = build_model(
        kind, agents={"policy": "never", "turnover": {"accepted": 0, "rejected": 1}}
    )
    declined = next(
        agent for agent in find_declined_agents(model) if agent.failed_rules == (RULES[0],)
    )
    eligible = next(agent for agent in model.agents if agent.accepted)
    declined.features = {"debt": 0}
    eligible.features = {
        "debt": eligible.features["income"],
        "loan": 2 * eligible.features["value"],
    }
    assert (declined.failed_rules, eligible.failed_rules) == ((), tuple(RULES))
    assert declined.declined and not eligible.declined and eligible.features["ltv"] == 2
    for changes, message in (({"dti": 0.1}, "is derived"), ({"income": 0}, "undefined")):
        with pytest.raises(InputError, match=message):
            eligible.features = changes
    model.save(tmp_path / "model.npz")
    scenario = get_population_cache(kind)[0]
    changes = {"decision_maker.scorer": get_lender_model()} if kind == "constrained" else {}
    loaded = StrategicModel.load(
        tmp_path / "model.npz", data=scenario["population"]["data"], **changes
    )
    assert loaded.applicant(declined.index).declined
    model.step()
    assert eligible.declined and not declined.declined and eligible.newcomer
    assert eligible.failed_rules == ()
    run_and_verify(model)
    loaded.run_model()
    assert loaded.measures == pytest.approx(model.measures, nan_ok=True)


def test_a_rule_on_a_fixed_feature_leaves_no_move():
    scenario = make_scenario("constrained")
    scenario["population"] |= {"mutable": ["history"]}
    model = StrategicModel(scenario, "public")
    trace = run_and_verify(model)
    assert_lender_agrees(trace)
    assert trace["move"].any() and not trace["move"][trace["declined"]].any()
    assert find_declined_agents(model)[0].menu[["gain", "cost"]].to_numpy().tolist() == [[0, 0]]


def test_refits_apply_the_rules_to_the_submitted_rows(tmp_path):
    settings = {"training": "retrain", "retrain_every": 1, "mechanism": "dp", "acceptance": 0.8}
    model = build_model(regime="public", decision_maker=settings)
    model.step()
    rule_set = model.decision_maker.rule_set
    rows = rule_set.trainer.fitter.rows
    assert rows.declined.sum() < find_declined(TABLE[::2]).sum()
    rule = rule_set.get_rule("dp")
    decisions = rule.policy.decide(rule.policy.score_rows(rows.features), rows.groups)
    assert decisions.mean() == pytest.approx(rule.solution.acceptance)
    model.save(tmp_path / "model.npz")
    changes = {"data": TABLE, "decision_maker.scorer": get_lender_model()}
    loaded = StrategicModel.load(tmp_path / "model.npz", **changes)
    assert (loaded.decision_maker.rule_set.trainer.fitter.rows.declined == rows.declined).all()


@pytest.mark.parametrize("kind", ["constrained", "unconstrained"])
def test_calibration_counts_declined_rows_as_rejected(kind):
    model = build_model(kind, "public", agents={"cost": {"weight": {"crossing": 0.5}}})
    rule_set, parameters = model.decision_maker.rule_set, model.applicants.terms
    applicants = create_training_applicants(
        rule_set.score_model, model.replicate.sample, 0, parameters
    )
    applicants.runner.run_initial_round()
    is_rejected = ~applicants.accepted
    applicants.run_round((0, 0))
    assert applicants.accepted[is_rejected].mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("exposure", ["loan", None])
def test_strategic_thresholds_maximise_profit_after_the_rules(exposure):
    settings = {"training": "strategic", "mechanism": "dp", "tolerance": 1, "acceptance": "free"}
    settings |= {"economics": ECONOMICS | {"exposure": exposure}}
    model = build_model(regime="public", decision_maker=settings, agents={"improvement": 1})
    score_model, rule = model.applicants.score_model, model.decision_maker.rule_set.get_rule("dp")
    terms = replace(model.applicants.terms, carryover=0)
    applicants = create_training_applicants(score_model, model.replicate.sample, 0, terms)
    applicants.action_model.require_all_gains()

    def compute_group_profits(thresholds):
        true = score_model.standardise_scores(np.broadcast_to(thresholds, 2))
        applicants.runner.set_parameters(replace(terms, true=true, believed=true[None]))
        applicants.run_round((0, 0))
        rows = applicants.action_model.get_submitted_features(np.arange(applicants.size))
        assert not (applicants.accepted & find_declined(rows)).any()
        margins = np.where(applicants.qualified, ECONOMICS["gain"], -ECONOMICS["loss"])
        amounts = applicants.accepted * (rows[exposure] if exposure else 1)
        return np.bincount(applicants.group, amounts * margins)

    best_profits = np.max(list(map(compute_group_profits, np.linspace(-1, 4, 40))), axis=0)
    assert (compute_group_profits(rule.thresholds) >= best_profits * (1 - 1e-6)).all()
    assert rule.solution.acceptance == pytest.approx(applicants.accepted.mean())


def test_recorded_decisions_are_verified_against_the_model_and_the_rules():
    is_passing = predict_probabilities(TABLE) >= CUT_OFF
    scenario = make_scenario("constrained")

    def run_with_decisions(decisions):
        changes = {"data": TABLE.assign(approved=decisions), "population.decision": "approved"}
        return fairveil.run(scenario, rounds=1, regimes=["unconstrained"], **changes)

    notes = run_with_decisions(is_passing & ~find_declined(TABLE)).notes
    assert any("with its decline rules reproduces 'approved' in all 500" in note for note in notes)
    with pytest.raises(InputError, match=r"rows that the rule 'ltv > 1' declines"):
        run_with_decisions(is_passing & (TABLE["dti"] <= 0.5))
