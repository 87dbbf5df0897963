"""Observers, action models, Mesa's clock and SolaraViz."""

import numpy as np
import pytest
from builders import make_loan_scenario, make_loans

from fairveil import InputError, StrategicModel
from fairveil.agents.actions.unconstrained.kernel import UnconstrainedKernel
from fairveil.agents.engine.dtypes import f32
from fairveil.agents.engine.primitives import lanes
from fairveil.agents.engine.stage import Input, Output, declare_stage
from fairveil.agents.scheduler import StageScheduler
from fairveil.simulation.actions import registry
from fairveil.simulation.actions.unconstrained import UnconstrainedActionModel


def test_an_observer_sees_each_round_before_the_next_is_prepared():
    rows = []

    def record_round(model):
        accepted = model.applicants.read_column("accepted").mean()
        rows.append((model.round_index, model.decision_maker.mechanism, accepted))

    events = [{"round": 2, "mechanism": "eo"}]
    model = StrategicModel(make_loan_scenario(), events=events, observers=[record_round])
    model.step()
    assert model.decision_maker.mechanism == "eo"
    model.step()
    acceptance = model.datacollector.get_model_vars_dataframe()["acceptance"]
    assert rows == list(zip(range(3), ["dp", "dp", "eo"], acceptance, strict=True))


def test_read_column_gives_the_groups_and_suggests_a_misspelt_name():
    model = StrategicModel(make_loan_scenario())
    expected = [model.groups.index(agent.group) for agent in model.agents]
    assert model.applicants.read_column("group").tolist() == expected
    with pytest.raises(InputError, match="Did you mean 'position'"):
        model.applicants.read_column("positon")


def test_loading_sets_the_clock_without_stepping_or_observing(tmp_path):
    steps, rounds = [], []

    class CountingModel(StrategicModel):
        def step(self):
            steps.append(self.steps)
            super().step()

    model = CountingModel(make_loan_scenario())
    model.run_for(2)
    model.save(tmp_path / "model.npz")
    observers = [lambda model: rounds.append(model.round_index)]
    loaded = CountingModel.load(tmp_path / "model.npz", data=make_loans(), observers=observers)
    assert (loaded.steps, loaded.time, steps, rounds) == (2, 2, [1, 2], [])
    loaded.step()
    assert (steps, rounds, loaded.running) == ([1, 2, 3], [3], False)


@declare_stage
def add_fixed_gain(count: int, score: Input, position: Output):
    for i in lanes(count):
        position[i] = score[i] + f32(0.25)


class FixedGainKernel(UnconstrainedKernel):
    def list_response_stages(self):
        return (add_fixed_gain,)


class FixedGainActionModel(UnconstrainedActionModel):
    def __init__(self, scheduler, cohort_index, score_model):
        super().__init__(scheduler, cohort_index, score_model)
        self.kernel = FixedGainKernel(scheduler)


def test_a_new_action_model_needs_one_registration(monkeypatch):
    monkeypatch.setattr(registry, "ACTION_MODELS", [FixedGainActionModel, *registry.ACTION_MODELS])
    model = StrategicModel(make_loan_scenario(), agents={"moves": "free"})
    assert model.applicant(0).best_response == pytest.approx(model.applicants.score_model.sd / 4)
    model.step()
    np.testing.assert_allclose(model.applicants.move, 0.25, atol=1e-6)
    assert model.measures["moved"] == 1


def run_with_random_edits(moves, agent_settings, seed):
    """Return the measures of a model whose agents and rules are edited between rounds."""
    agents = agent_settings | {"moves": moves}
    scenario = make_loan_scenario(make_loans(200)) | {"rounds": 12, "agents": agents}
    model, rng, measures = StrategicModel(scenario, "public"), np.random.default_rng(seed), []
    while model.running:
        agent, value = model.applicant(int(rng.integers(60))), float(rng.random())
        match int(rng.integers(8)):
            case 0:
                agent.features = {"income": 30_000 + 30_000 * value}
            case 1:
                agent.score -= 2 * value
            case 2:
                agent.cost_weight = 0.5 + value
            case 3:
                agent.best_response = value
            case 4:
                model.decision_maker.thresholds = {"dp": value}
            case 5:
                model.decision_maker.mechanism = "eo" if value < 0.5 else "dp"
        model.step()
        measures.append(model.measures)
    return measures


@pytest.mark.parametrize("moves", ["free", "feasible"])
@pytest.mark.parametrize(("seed", "agent_settings"), [(0, {}), (1, {"turnover": 0.3})], ids=str)
def test_reusing_stage_results_changes_no_measure(monkeypatch, moves, seed, agent_settings):
    actual = run_with_random_edits(moves, agent_settings, seed)

    def enqueue_without_caches(scheduler, *stages):
        scheduler.versions.mark_changed("parameters", "cost", "states", "score", "qualification")
        scheduler.enqueue(*stages)

    monkeypatch.setattr(StageScheduler, "enqueue_if_stale", enqueue_without_caches)
    np.testing.assert_equal(actual, run_with_random_edits(moves, agent_settings, seed))


def test_reset_in_solaraviz_builds_the_scenario_again():
    solara = pytest.importorskip("solara")
    import ipyvuetify
    from mesa.visualization import SolaraViz

    parameters = {"scenario": "gaussian", "regime": "public", "population.size": 200, "rng": 0}
    model = solara.reactive(first := StrategicModel(**parameters))
    page = SolaraViz(model, components=[], model_params=parameters)
    _, context = solara.render(solara.AppLayout(children=[page]), handle_error=False)
    context.find(ipyvuetify.Btn, children=["Step"]).widget.click()
    assert first.round_index == 1
    context.find(ipyvuetify.Btn, children=["Reset"]).widget.click()
    second = model.value
    assert second is not first
    assert (second.round_index, second.regime, len(second.agents)) == (0, "public", 200)
    context.close()
