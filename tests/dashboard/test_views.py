"""Tests of the views and the controller, with a separately stepped model as the reference."""

import gc
import json
import weakref
from functools import cache

import numpy as np
import pytest
from builders import LOAN_ROLES, make_loans
from lending import make_applications, make_lending_scenario

import fairveil
from fairveil.dashboard import run, sessions
from fairveil.dashboard.controller import RunController, ScenarioPreset
from fairveil.dashboard.renderer import VIEWS, PageRenderer
from fairveil.dashboard.view_request import ViewRequest
from fairveil.dashboard.views.context import ViewContext

DYNAMIC_SCENARIOS = {
    "retraining": ("retraining", {}),
    "event": ("mechanism-change", {"events": [{"round": 6, "mechanism": "none"}]}),
    "capacity": ("limited-places", {}),
    "carryover": ("german", {"agents": {"carryover": 1}}),
}


@pytest.fixture(autouse=True)
def no_time_slicing(monkeypatch):
    """Make every request play all of its rounds."""
    monkeypatch.setattr(run, "MAX_STEP_SECONDS", np.inf)


@cache
def get_german_preset() -> ScenarioPreset:
    """Return a preset whose table and fits the tests share, as the tabs of one server do."""
    return ScenarioPreset(fairveil.load_scenario("german"))


def make_preset(source, **changes) -> ScenarioPreset:
    """Return a preset for the scenario `source` with `changes`."""
    return ScenarioPreset(fairveil.load_scenario(source, **changes))


def make_controller(preset, entries=None) -> RunController:
    """Return a controller for `preset` with `entries` applied."""
    controller = RunController(preset)
    controller.apply_entries(entries or {})
    return controller


def render_view(controller, name, **request_fields):
    """Return the content of the view `name` for a request with `request_fields`."""
    return VIEWS[name](
        ViewContext(controller.preset, controller.run, ViewRequest(**request_fields))
    )


def find_traces(content, name):
    """Return the traces called `name` in the figure of `content`."""
    return [trace for trace in content.figure["data"] if trace["name"] == name]


@pytest.mark.parametrize("case", DYNAMIC_SCENARIOS)
def test_views_show_each_rounds_decision_rule(case):
    name, changes = DYNAMIC_SCENARIOS[case]
    changes = changes | {"decision_maker": {"noise": 0}, "regimes": ["pfa"]}
    controller = make_controller(make_preset(name, **changes))
    model = fairveil.StrategicModel(name, rng=0, **changes)
    controller.run.run_until(8)
    applicants, expected_thresholds, differences = model.applicants, [], []
    initial_threshold = applicants.terms.true[0]
    for round_number in range(1, 9):
        base_threshold = applicants.terms.true[0] - model.decision_maker.threshold_shift
        initial_scores = applicants.read_column("score").copy()
        model.step()
        expected_thresholds.append(base_threshold + model.measures.get("threshold_shift", 0))
        scores = render_view(controller, "scores", round=round_number)
        assert find_traces(scores, "true threshold")[0]["x"][0] == pytest.approx(
            expected_thresholds[-1], abs=1e-6
        )
        before, after = (find_traces(scores, label)[0] for label in ("before moving", "pfa"))
        group_scores = initial_scores[: applicants.group_sizes[0]]
        expected = np.histogram(group_scores, before["x"])[0] / len(group_scores)
        assert np.abs(before["y"][:-1] - expected).sum() < 0.01
        differences.append(np.abs(before["y"] - after["y"]).sum())

        population = render_view(controller, "population", round=round_number)
        agent_trace = next(trace for trace in population.figure["data"] if "customdata" in trace)
        accepted = np.array(agent_trace["marker"]["symbol"]) == "circle"
        assert (accepted == applicants.read_column("accepted")[agent_trace["customdata"]]).all()
    assert differences[0] > 0.02 and (
        case == "carryover" or set(expected_thresholds) != {initial_threshold}
    )

    agent_view = render_view(
        controller, "agent", round=8, agent=str(applicants.group_sizes[0] // 2)
    )
    thresholds = find_traces(agent_view, "true threshold")[0]["y"][::2]
    assert thresholds[1:] == pytest.approx(expected_thresholds, abs=1e-6)
    for name, sign in (("accepted", 1), ("rejected", -1)):
        markers = find_traces(agent_view, name)[0]
        assert (sign * (markers["y"] - thresholds[markers["x"]]) > -1e-6).all()


@pytest.mark.parametrize("name", ["german", "gaussian"])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_agent_view_matches_model_action_and_cost(name, noise):
    changes = {"decision_maker": {"noise": noise}, "agents": {"carryover": 0.5}, "regimes": ["pfa"]}
    model = fairveil.StrategicModel(name, rng=0, **changes)
    model.step()
    lookahead_model = fairveil.StrategicModel(name, rng=0, **changes)
    lookahead_model.step(), lookahead_model.step()
    agent = model.applicant(int(lookahead_model.applicants.move.argmax()))
    expected_features = agent.best_response_features
    model.step()
    content = render_view(
        make_controller(make_preset(name, **changes)), "agent", round=2, agent=str(agent.index)
    )
    assert f"paid {agent.cost:.3f}" in content.above[0].text
    curve, selected_action = content.figure["data"][:2]
    assert selected_action["y"][0] == pytest.approx(max(curve["y"]), abs=1e-4)
    assert selected_action["x"][0] * model.decision_maker.score_model.sd == pytest.approx(
        agent.move, abs=1e-4
    )
    feature, _, after = content.below[-1].rows[0]
    assert after == f"{expected_features[feature]:,.6g}"
    assert len(content.below) == 1 + (name == "german")


def test_views_show_decline_rules_with_real_scores():
    scenario = make_lending_scenario(make_applications(400)) | {"regimes": ["public"]}
    model = fairveil.StrategicModel(scenario, "public")
    agents = [agent for agent in model.agents if agent.declined]
    model.step()
    controller = make_controller(make_preset(scenario))
    declined = next(agent for agent in agents if agent.declined and len(agent.failed_rules) == 1)
    content = render_view(controller, "agent", round=1, agent=str(declined.index))
    assert f"declined by the rule {declined.failed_rules[0]!r}" in content.above[0].text
    assert find_traces(content, "declined by a rule")[0]["x"].tolist() == [0, 1]
    assert content.below[0].rows[0][:4] == ["chosen", *["0.000"] * 3]
    mover = next(agent for agent in agents if not agent.declined)
    content = render_view(controller, "agent", round=1, agent=str(mover.index))
    curve, selected_action = content.figure["data"][:2]
    assert curve["x"][0] == curve["y"][0] == 0 < selected_action["y"][0] == max(curve["y"])
    (markers,) = find_traces(render_view(controller, "population", round=1), "")
    is_labelled = ["declined by a rule" in text for text in markers["text"]]
    assert is_labelled == model.applicants.declined[markers["customdata"]].tolist()


def test_sampled_edges_exist_in_network():
    changes = {"regimes": ["pfa"], "population": {"size": 2000}}
    sample = make_controller(make_preset("word-of-mouth", **changes)).run.sample
    graph = fairveil.StrategicModel("word-of-mouth", rng=0, **changes).graph
    assert len(sample.edges) > 300
    assert all(graph.has_edge(*edge) for edge in sample.agents[sample.edges])


def test_entries_cannot_supply_file_paths(tmp_path):
    entries = {"decision_maker.scorer": str(tmp_path), "agents.network.edges": str(tmp_path)}
    controller = make_controller(
        get_german_preset(), entries | {"agents.network.neighbours": f"{{edges: {tmp_path}}}"}
    )
    assert list(controller.field_errors) == ["decision_maker.scorer", "agents.network.neighbours"]
    assert str(tmp_path) not in controller.format_scenario()


def test_categorical_feature_needs_order_to_be_mutable():
    frame = make_loans().assign(degree=lambda rows: np.array(["a", "b", "c"])[rows["age"] % 3])
    controller = make_controller(
        make_preset(frame, population=LOAN_ROLES), {"population.mutable": ["degree"]}
    )
    assert "'order'" in controller.field_errors["population.mutable"]
    controller.apply_entries(
        {"population.mutable": ["degree"], "population.mutable.degree.order": "a, b, c"}
    )
    assert not controller.field_errors and controller.scenario_context.action_builder.mutable == [
        "degree"
    ]


def test_conflict_is_attributed_to_one_entry():
    controller, entries = make_controller(get_german_preset()), {}
    for key, entry in {
        "decision_maker.acceptance": "0.7",
        "decision_maker.capacity": "0.4",
        "rounds": "20",
    }.items():
        controller.apply_entries(entries := entries | {key: entry})
    assert (
        list(controller.field_errors) == ["decision_maker.capacity"]
        and controller.scenario_context.scenario.rounds == 20
    )
    assert "“Volume”" in controller.field_errors["decision_maker.capacity"]


@pytest.mark.parametrize("use_sensitive", ["no", "yes"])
def test_audit_view_follows_use_sensitive(use_sensitive):
    blocks = render_view(
        make_controller(get_german_preset(), {"decision_maker.use_sensitive": use_sensitive}),
        "audit",
    ).above
    rows = next(block.rows for block in blocks if hasattr(block, "rows"))
    assert rows[0][0] == "baseline" + "*" * (use_sensitive == "yes")


def test_answer_view_includes_groups_that_determine_gap():
    frame = make_loans(3000).assign(sex=[f"g{n % 6}" for n in range(3000)])
    controller = make_controller(
        make_preset(frame, population=LOAN_ROLES, regimes=["public"], decision_maker={"noise": 0})
    )
    blocks = render_view(controller, "answer", round=1, groups=["g0"]).above
    rows = next(block.rows for block in blocks if hasattr(block, "rows"))
    labels = [row[0] for row in rows]
    rates = [float(row[2]) for row in rows[labels.index("Acceptance") + 1 : labels.index("DP gap")]]
    assert max(rates) - min(rates) == pytest.approx(
        float(rows[labels.index("DP gap")][2]), abs=0.0016
    )


def test_blank_neighbours_disables_network():
    controller = make_controller(
        make_preset("word-of-mouth", population={"size": 2000}),
        {"agents.network.trust": "2", "agents.network.neighbours": ""},
    )
    assert controller.scenario_context.scenario.agents.network is None


def test_entries_can_fix_invalid_base_scenario():
    controller = make_controller(
        make_preset("german", decision_maker={"proxy_cut": 0}, population={"size": 3 * 10**6})
    )
    assert (
        not controller.run
        and "Population size" in controller.error_message
        and controller.build_sections()
    )
    controller.apply_entries({"population.size": "", "decision_maker.proxy_cut": "0.1"})
    assert controller.run and not controller.error_message


def test_response_size_is_independent_of_population_size():
    renderer, sizes = PageRenderer({"": make_preset("mixed-policies")}, "cpu"), []
    for size in ("2000", "200000"):
        session, settings = sessions.Session(), {"population.size": size}
        responses = [
            renderer.render_view(session, ViewRequest(settings=settings, round=3, view=view))
            for view in list(VIEWS)[:-1]
        ]
        assert all(response["round"] == 3 for response in responses)
        sizes.append(len(json.dumps(responses)))
    assert sizes[1] < 1.2 * sizes[0] < 700_000


def test_expired_session_frees_its_run(monkeypatch):
    store = sessions.SessionStore()
    store.touch_session("tab-1").replace_controller(make_controller(get_german_preset()))
    applicants_reference = weakref.ref(
        store.touch_session("tab-1").controller.run.recorders["pfa"].model.applicants
    )
    store.evict_expired()
    assert applicants_reference() and len(store) == 1
    monkeypatch.setattr(sessions, "SESSION_TIMEOUT_SECONDS", -1)
    gc.disable()
    try:
        store.evict_expired()
        assert applicants_reference() is None and not len(store)
    finally:
        gc.enable()
