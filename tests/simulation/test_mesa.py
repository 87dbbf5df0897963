"""The model's Mesa interface: overridden stages, Mesa's tools, and edits between steps."""

import mesa
import numpy as np
import pandas as pd
import pytest
from builders import make_loan_scenario, make_loans, make_unconstrained_scenario

import fairveil
from fairveil import InputError, StrategicModel
from fairveil.agents import state
from fairveil.agents.scheduler import StageScheduler
from fairveil.mechanisms.scorers import linear
from fairveil.mechanisms.thresholds.optimizer import ThresholdOptimizer

CARRYOVER_SETTINGS = {"rounds": 4, "agents": {"carryover": 0.5}}


def run_to_end(model):
    """Run the remaining rounds, and return every round's measures."""
    model.run_model()
    return pd.DataFrame(model.history.compute_measures())


@pytest.fixture
def launches(monkeypatch):
    """Return a list that receives the stages of every launch."""
    recorded, launch_stages = [], StageScheduler.launch_stages

    def record_launch(self, stages, tiles=None):
        recorded.append(stages)
        launch_stages(self, stages, tiles)

    monkeypatch.setattr(StageScheduler, "launch_stages", record_launch)
    return recorded


class NumpyStagesModel(StrategicModel):
    """NumPy versions of three stages. `decide` assumes a hard threshold."""

    def decide(self):
        applicants = self.applicants
        applicants.accepted = applicants.chances()[self.candidates.index("dp")] == 1

    def learn(self):
        applicants = self.applicants
        likelihood = np.where(applicants.accepted, applicants.chances(), 1 - applicants.chances())
        weights = applicants.beliefs * np.maximum(likelihood, 1e-6) ** 0.5
        applicants.beliefs = weights / weights.sum(axis=0)

    def carry_over(self):
        applicants = self.applicants
        applicants.score += 0.5 * applicants.move
        applicants.qualification += 0.5 * applicants.terms.improvement * applicants.move


@pytest.mark.parametrize("stage", ["decide", "learn", "carry_over"])
def test_a_stage_in_numpy_gives_the_same_rounds_and_the_others_stay_fused(stage, launches):
    settings = CARRYOVER_SETTINGS | {"decision_maker": {"noise": 0.1 * (stage != "decide")}}
    expected = run_to_end(StrategicModel(make_unconstrained_scenario(), **settings))
    assert len(launches) == 1 + 4
    launches.clear()
    subclass = type("CustomModel", (StrategicModel,), {stage: getattr(NumpyStagesModel, stage)})
    pd.testing.assert_frame_equal(
        run_to_end(subclass(make_unconstrained_scenario(), **settings)), expected, atol=1e-5
    )
    assert len(launches) == 1 + 4 * 2


@pytest.mark.parametrize("regime", ["public", "pfa"])
def test_an_overridden_response_starts_from_the_current_scores(regime):
    class IntermittentModel(StrategicModel):
        def respond(self):
            if self.steps == 1:
                super().respond()
            elif self.steps == 3:
                self.applicants.position += 0.25 * (self.applicants.group == 0)

    model = IntermittentModel(make_unconstrained_scenario(), regime, rounds=4)
    rounds, sizes = run_to_end(model), model.applicants.group_sizes
    assert rounds["moved"][1] > 0.2 and rounds["moved"][2:].tolist() == [0, sizes[0] / 180, 0]
    assert rounds["cost"][3] == pytest.approx(
        sizes[0] / 180 * model.applicants.terms.cost_coefficients.quadratic[0] / 16
    )


def test_a_stage_can_amend_the_built_in_one():
    class AcceptFirstGroupModel(StrategicModel):
        def decide(self):
            super().decide()
            self.applicants.accepted[self.applicants.group == 0] = True

    model = AcceptFirstGroupModel(make_loan_scenario())
    model.step()
    assert model.history.compute_group_measures([])["acceptance"][-1].tolist() == [
        1,
        pytest.approx(0.7, abs=0.2),
    ]


@pytest.mark.parametrize(
    ("stage", "column", "message"),
    [("respond", "position", "at least the `score`"), ("learn", "beliefs", "add up to 1")],
)
def test_a_stage_that_writes_invalid_values_is_rejected(stage, column, message):
    def corrupt_column(self):
        getattr(self.applicants, column)[..., 0] -= 0.1

    with pytest.raises(InputError, match=message):
        type("CustomModel", (StrategicModel,), {stage: corrupt_column})(make_loan_scenario()).step()
    with pytest.warns(UserWarning, match=f"not your {stage}"):
        type("CustomModel", (StrategicModel,), {stage: corrupt_column})(
            make_loan_scenario(), decision_maker={"training": "retrain"}
        )


def test_a_new_column_needs_only_its_declaration(monkeypatch, tmp_path):
    bytes_before = state.count_bytes_per_agent(4, ())
    monkeypatch.setitem(state.FIELDS, "tenure", state.StateField("f4"))
    model = StrategicModel("german", rng=0)
    model.applicants.scheduler.get_writable("tenure")[:] = np.arange(300)
    model.step()
    model.save(tmp_path / "model.npz")
    loaded = StrategicModel.load(tmp_path / "model.npz")
    assert loaded.applicants.read_column("tenure").tolist() == list(range(300))
    assert state.count_bytes_per_agent(4, ()) == bytes_before + 4


def test_batch_run_gives_each_iteration_independent_draws():
    parameters = {"scenario": "german", "regime": ["public", "pfa"], "rounds": 3}
    rows = pd.DataFrame(
        mesa.batch_run(StrategicModel, parameters, rng=[None] * 3, data_collection_period=1)
    )
    assert (rows["round"] == rows["Step"]).all()
    assert rows.query("round == 2").groupby("regime")["cost"].nunique().tolist() == [3, 3]


def test_a_seed_in_the_scenario_or_as_rng_repeats_a_run():
    expected = fairveil.run("german", seed=5, rounds=2, replicates=1, regimes="pfa").rounds
    for seeded in ({"rng": 5}, {"seed": 5}, {"rng": 5, "seed": 1}):
        model = StrategicModel("german", rounds=2, **seeded)
        collector = model.datacollector
        model.run_model()
        collected = collector.get_model_vars_dataframe()
        assert collected.equals(expected.drop(columns=["regime", "replicate"]))


def test_stepping_the_agents_one_by_one_is_refused():
    with pytest.raises(NotImplementedError, match=r"model\.step\(\)"):
        StrategicModel(make_loan_scenario()).agents.do("step")


def test_a_loaded_model_has_mesas_clock_and_fits_no_rule_again(tmp_path, monkeypatch):
    decision_maker = {"training": "retrain", "retrain_every": 2}
    model = StrategicModel(
        "gaussian", rng=0, rounds=6, population={"size": 500}, decision_maker=decision_maker
    )
    for _ in range(3):
        model.step()
    model.decision_maker.thresholds = {"dp": {"advantaged": 1}}
    model.agents[0].cost_weight = 0.01
    model.save(path := tmp_path / "model.npz")
    with monkeypatch.context() as patched:
        patched.delattr(ThresholdOptimizer, "find_nontrivial_optimum")
        patched.delattr(linear, "_fit_with_hessian")
        loaded = StrategicModel.load(path)
    assert [agent.cost for agent in loaded.agents] == [agent.cost for agent in model.agents]
    for instance in (model, loaded):
        instance.decision_maker.mechanism = "eop"  # this rule is fitted to the latest submissions
        instance.step()
    collector = mesa.DataCollector(agent_reporters={"move": "move"})
    collector.collect(loaded)
    assert collector.get_agent_vars_dataframe().index.unique(0).tolist() == [4]
    assert run_to_end(loaded).equals(run_to_end(model)) and loaded.steps == 6
    with pytest.raises(InputError, match=r"decision_maker\.tolerance: the saved rules"):
        StrategicModel.load(path, decision_maker={"tolerance": 0.2})


@pytest.mark.parametrize("regime", ["public", "private", "pfa"])
def test_setting_the_mechanism_matches_an_event(regime, tmp_path):
    events = [{"round": 3, "mechanism": "eo"}]
    expected = run_to_end(
        StrategicModel(make_loan_scenario(), regime, **CARRYOVER_SETTINGS, events=events)
    )
    model = StrategicModel(make_loan_scenario(), regime, **CARRYOVER_SETTINGS)
    model.step()
    model.step()
    model.decision_maker.mechanism = "EO"
    model.save(tmp_path / "model.npz")
    for instance in (model, StrategicModel.load(tmp_path / "model.npz", data=make_loans())):
        pd.testing.assert_frame_equal(run_to_end(instance), expected, atol=1e-6)
    with pytest.raises(InputError, match="Did you mean 'eop'"):
        model.decision_maker.mechanism = "eopp"


def test_setting_thresholds_matches_configuring_them():
    thresholds = {"dp": {"female": -1.0, "male": 0.5}}
    expected = run_to_end(
        StrategicModel(
            make_loan_scenario(), decision_maker={"thresholds": thresholds, "noise": 0.1}
        )
    )
    model = StrategicModel(make_loan_scenario())
    other = StrategicModel(model.replicate)
    model.decision_maker.thresholds = thresholds
    assert run_to_end(model)[1:].equals(expected[1:])
    assert other.decision_maker.thresholds.loc["dp", "male"] != 0.5
    for invalid, message in (({"dp": {"men": 1}}, "no group"), ({"dp": "high"}, "must be numbers")):
        with pytest.raises(InputError, match=message):
            model.decision_maker.thresholds = invalid
    with pytest.raises(ValueError, match="read-only"):
        model.decision_maker.thresholds.to_numpy()[0, 0] = 1


def test_an_applicants_score_and_cost_weight_can_be_set():
    model = StrategicModel(make_unconstrained_scenario(), "public", decision_maker={"noise": 0})
    model.step()
    agent, decision_maker = model.agents[0], model.decision_maker
    threshold, kappa = (
        decision_maker.thresholds.loc["dp", agent.group],
        decision_maker.score_model.action_space.kappa,
    )
    agent.score = threshold - 3
    assert decision_maker.scorer.score(pd.DataFrame([agent.features])) == pytest.approx(
        threshold - 3
    )
    assert agent.best_response == 0
    agent.cost_weight = 0.1
    model.step()
    assert (agent.cost_weight, agent.move) == pytest.approx((0.1, 3)) and agent.accepted
    agent.cost_weight = 50
    assert agent.cost == pytest.approx(0.1 * 9 / (2 * kappa))


def test_agent_costs_match_the_measure_across_refits_and_events():
    decision_maker, events = (
        {"training": "retrain", "retrain_every": 1},
        [{"round": 2, "cost_factor": 9}],
    )
    agents = {"cost": {"weight": {"gamma": [8, 2]}, "by_group": {"female": 2}}}
    model = StrategicModel(
        make_loan_scenario(), decision_maker=decision_maker, events=events, agents=agents
    )
    while model.running:
        model.step()
        assert np.mean([agent.cost for agent in model.agents]) == pytest.approx(
            model.measures["cost"]
        )


@pytest.mark.parametrize(
    ("stage", "faulty_stage", "message"),
    [
        ("decide", lambda applicants: applicants.position > 0, "must set `applicants.accepted`"),
        (
            "decide",
            lambda applicants: setattr(applicants, "accepted", applicants.chances()[0]),
            "True or False",
        ),
        (
            "decide",
            lambda applicants: setattr(applicants, "accepted", np.argsort(applicants.position)),
            "True or False",
        ),
        ("respond", lambda applicants: setattr(applicants, "move", 0.2), "follows from `position`"),
        ("respond", lambda applicants: applicants.terms.true.fill(3), "read-only"),
    ],
)
def test_a_programming_error_in_a_stage_raises(stage, faulty_stage, message):
    subclass = type(
        "FaultyModel", (StrategicModel,), {stage: lambda self: faulty_stage(self.applicants)}
    )
    with pytest.raises(ValueError, match=message):
        subclass(make_loan_scenario()).step()


def test_a_forced_move_is_applied_under_an_overridden_response():
    model = type("NoResponseModel", (StrategicModel,), {"respond": lambda self: None})(
        make_unconstrained_scenario()
    )
    first, second = list(model.agents)[:2]
    first.best_response = 0.25
    model.step()
    assert (first.move, second.move) == (pytest.approx(0.25, abs=1e-5), 0)


class RandomDecisionModel(StrategicModel):
    def __init__(self, scenario, share=0.5, **kwargs):
        super().__init__(scenario, **kwargs)
        self.share = share

    def decide(self):
        draws = self.rng.random(self.applicants.size)
        self.applicants.accepted = draws < self.share * self.random.uniform(0.5, 1)


def test_a_subclass_draws_independently_in_each_replicate():
    models = [RandomDecisionModel(make_loan_scenario(), replicate=number) for number in (0, 1, 1)]
    numpy_draws, python_draws = zip(
        *[(m.rng.random(), m.random.random()) for m in models], strict=True
    )
    assert numpy_draws[0] != numpy_draws[1] == numpy_draws[2]
    assert python_draws[0] != python_draws[1] == python_draws[2]


def test_a_saved_subclass_continues_identically_or_is_rejected(tmp_path):
    model = RandomDecisionModel(make_loan_scenario(), 0.2, regime="public", rounds=4)
    model.step()
    model.save(path := tmp_path / "model.npz")
    loaded = RandomDecisionModel.load(path, data=make_loans(), share=0.2)
    pd.testing.assert_frame_equal(run_to_end(loaded), run_to_end(model))
    with pytest.raises(InputError, match=r"share: .* Give it again"):
        RandomDecisionModel.load(path, data=make_loans())
    with pytest.raises(InputError, match="had its own decide"):
        StrategicModel.load(path, data=make_loans())
    with pytest.raises(AttributeError):
        model.regime = "pfa"
