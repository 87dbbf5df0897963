"""Runs and sweeps with a subclass of `StrategicModel` as `model`."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from builders import extract_text, make_loan_scenario
from sklearn.linear_model import LogisticRegression

import fairveil
from fairveil import InputError, StrategicModel
from fairveil.reporting.run.report import build_full_report
from fairveil.simulation.execution import job

RATE_SWEEP = {"agents.belief.rate": [0.1, 0.5]}


class Lottery(StrategicModel):
    """Accepts at random from round 2, with a probability that depends on the belief rate."""

    def __init__(self, scenario, probability=0.5, **options):
        super().__init__(scenario, **options)
        self.probability = probability

    def step(self):
        self.is_random = self.steps >= 2
        super().step()

    def decide(self):
        super().decide()
        if self.is_random:
            draws = self.rng.random(self.applicants.size)
            self.applicants.accepted = draws < self.probability + self.settings.agents.belief.rate


class Unchanged(StrategicModel):
    pass


class WithoutRound(StrategicModel):
    def step(self):
        pass


class StopsEarly(StrategicModel):
    def step(self):
        super().step()
        self.running = False


class RequiresParameter(StrategicModel):
    def __init__(self, scenario, *, probability, **options):
        super().__init__(scenario, **options)


def test_a_run_equals_stepping_the_subclass_manually(tmp_path):
    fairveil.run(make_loan_scenario(), model=partial(Lottery, probability=0.1), out=tmp_path)
    result = fairveil.load(tmp_path)
    assert result.record["model"] == "Lottery(probability=0.1)"
    for regime in result.regimes:
        model = Lottery(make_loan_scenario(), probability=0.1, regime=regime, replicate=1)
        model.run_model()
        for measure, expected in model.history.compute_measures().items():
            np.testing.assert_array_equal(result.get_trajectories(regime, measure)[1], expected)


def test_a_subclass_without_overrides_gives_the_built_in_results():
    expected = fairveil.run(make_loan_scenario(), model=StrategicModel)
    actual = fairveil.run(make_loan_scenario(), model=Unchanged)
    assert actual.rounds.equals(expected.rounds) and actual.groups.equals(expected.groups)
    assert "model" not in expected.record and actual.record["today"] == expected.record["today"]


def test_regimes_are_not_assumed_equal_and_today_is_the_built_in_rule():
    class RejectsAll(Lottery):
        def __init__(self, scenario, **options):
            super().__init__(scenario, probability=-1, **options)

    scenario = make_loan_scenario(mutable=[]) | {"decision_maker": {"noise": 0}}
    built_in, subclassed = fairveil.run(scenario), fairveil.run(scenario, model=RejectsAll)
    assert built_in.record["same_as"] and not subclassed.record["same_as"]
    assert subclassed.record["today"] == built_in.record["today"]
    assert not subclassed.summary()["acceptance"].any()


def test_a_report_names_the_subclass_and_assumes_nothing_of_its_stages():
    scenario = make_loan_scenario(mutable=[]) | {"agents": {"carryover": 0.5}}
    built_in, subclassed = (
        extract_text(build_full_report(fairveil.run(scenario, model=model)))
        for model in (None, Unchanged)
    )
    for claim in ("cannot matter", "has no effect"):
        assert claim in built_in and claim not in subclassed
    assert "Simulated with Unchanged" in subclassed and "Simulated with" not in built_in


def test_cells_that_differ_only_in_learning_share_no_regime():
    sweep = fairveil.run(make_loan_scenario(), model=Lottery, sweep=RATE_SWEEP)
    assert sweep.record["model"] == "Lottery"
    for values, cell in sweep.cells():
        assert cell.record["model"] == "Lottery"
        assert cell.rounds.equals(
            fairveil.run(make_loan_scenario(), model=Lottery, **values).rounds
        )


@pytest.mark.parametrize(
    ("first", "second"), [(Lottery, Lottery), (None, Lottery), (Lottery, None)]
)
def test_a_sweep_with_a_subclass_never_resumes(first, second, tmp_path, monkeypatch):
    calls, run_job = [], job.run_replicate

    def interrupt_second_job(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return run_job(*arguments)

    monkeypatch.setattr(job, "run_replicate", interrupt_second_job)
    options = {"sweep": RATE_SWEEP, "replicates": 1, "regimes": "pfa", "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        fairveil.run(make_loan_scenario(), model=first, **options)
    fairveil.run(make_loan_scenario(), model=second, **options)
    assert len(calls) == 4


MAIN_SCRIPT = """
import functools, os, time
import fairveil
from distributed import LocalCluster
from fairveil.simulation.execution import local_executor

class Lottery(fairveil.StrategicModel):
    def __init__(self, scenario, probability, parent_pid=None, **options):
        super().__init__(scenario, **options)
        self.probability, self.parent_pid = probability, parent_pid

    def decide(self):
        self.applicants.accepted = self.rng.random(self.applicants.size) < self.probability
        if self.parent_pid not in (None, os.getpid()):
            open("worker-ran", "w").close()
        elif self.parent_pid and not os.path.exists("worker-ran"):
            time.sleep(0.5)  # leaves jobs for the worker while it starts

def run_sweep(parent_pid=None, **options):
    model = functools.partial(Lottery, probability=0.2, parent_pid=parent_pid)
    sweep = {"agents.belief.rate": [0.1, 0.5]}
    options |= {"rounds": 50, "replicates": 2, "regimes": "public,pfa", "sweep": sweep}
    return fairveil.run("german", model=model, **options).rounds

expected = run_sweep()
local_executor.MIN_REMAINING_SECONDS = 0
assert run_sweep(os.getpid(), workers=2).equals(expected)
os.remove("worker-ran")
with LocalCluster(1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
    assert run_sweep(os.getpid(), scheduler=cluster.scheduler_address).equals(expected)
os.remove("worker-ran")
"""


def test_a_subclass_in_main_runs_in_local_workers_and_on_dask(tmp_path):
    subprocess.run([sys.executable, "-c", MAIN_SCRIPT], cwd=tmp_path, check=True, timeout=400)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("Lottery", "not an instance of str"),
        (dict, "not the class dict"),
        (lambda *arguments, **options: None, "not an instance of function"),
        (LogisticRegression(), r"decision_maker\.scorer"),
        (partial(Lottery, "german"), "positional"),
        (partial(Lottery, probabilty=0.1), "'probabilty' is not a parameter"),
        (partial(Lottery, rounds=5), "'rounds' is not a parameter"),
        (partial(StrategicModel, rng=1), "'rng' is not a parameter"),
        (RequiresParameter, "cannot call RequiresParameter.*'probability'"),
        (WithoutRound, "exactly one round"),
        (StopsEarly, "changed `running` in round 1"),
    ],
)
def test_an_invalid_model_is_refused(model, message):
    with pytest.raises(InputError, match=message) as raised:
        fairveil.run(make_loan_scenario(), model=model)
    assert raised.value.key == "model"
