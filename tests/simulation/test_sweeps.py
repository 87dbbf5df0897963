"""Sweeps: shared work, local workers, Dask, resuming and failed cells."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from unittest.mock import Mock

import numpy as np
import pandas as pd
import psutil
import pytest
from builders import LOAN_ROLES, make_loan_scenario, make_loans

import fairveil
from fairveil import InputError
from fairveil.api import ExecutionOptions, run_cells
from fairveil.mechanisms.training.logistic import LogisticLoss
from fairveil.scenarios.loader import load_scenario
from fairveil.scenarios.sweep import GridPoint
from fairveil.simulation.execution import job, local_executor, plan, serialization
from fairveil.simulation.execution.job_store import JobStore
from fairveil.simulation.results.io import get_versions

SWEEP_YAML = """
rounds: 40
replicates: 2
population:
  {file: loans.csv, label: repaid, favourable: yes, group: sex, mutable: [income], size: 2e4}
sweep:
  agents.belief.rate: [0.1, 0.2, 0.5, 1, 2]
  agents.cost.by_group: [{female: 4}, {female: 1}, {male: 2}]
  decision_maker.noise: [0, 1e-1]
"""
JOB_COUNT = 60
RATE_SWEEP = {"agents.belief.rate": [0.1, 0.5]}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    make_loans().to_csv(directory / "loans.csv", index=False)
    (directory / "sweep.yaml").write_text(SWEEP_YAML)
    fairveil.run(directory / "sweep.yaml", out=directory / "serial")
    return directory


def start_sweep(directory, *arguments, **options):
    """Start `fairveil run` on the sweep, with workers that start however short it is."""
    start_early = (
        "import fairveil.simulation.execution.local_executor as c; c.MIN_REMAINING_SECONDS = 0"
    )
    command = [sys.executable, "-c", f"{start_early}; import fairveil.cli as c; c.main()"]
    command += ["run", "sweep.yaml", *arguments]
    return subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL, text=True, **options)


def assert_equals_serial(directory, out):
    """Assert that `out` equals the serial results, and return the Dask workers that it names."""
    assert sorted(path.name for path in out.iterdir()) == [
        "groups.csv",
        "report.html",
        "rounds.csv",
        "run.json",
    ]
    for name in ("rounds.csv", "groups.csv"):
        assert (out / name).read_bytes() == (directory / "serial" / name).read_bytes(), name
    actual, serial = (
        fairveil.load(results_path).record for results_path in (out, directory / "serial")
    )
    workers = {entry.pop("worker", None) for cell in actual["cells"] for entry in cell["ran_on"]}
    assert actual == serial
    return workers


def read_stored_jobs(out):
    """Return the jobs in the store under `out`."""
    for path in out.glob(".unfinished-*.sqlite"):
        with (
            suppress(sqlite3.Error),
            closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as database,
        ):
            return set(database.execute("select cell, replicate from jobs"))
    return set()


def wait_until(condition):
    """Poll `condition` until it is true, and fail after two minutes."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def job_calls(monkeypatch):
    """The arguments of each job that this process runs."""
    calls, play = [], job.run_replicate
    monkeypatch.setattr(
        job, "run_replicate", lambda *arguments: calls.append(arguments) or play(*arguments)
    )
    return calls


def test_a_cell_equals_a_single_run_and_the_sweep_reopens(directory):
    result = fairveil.load(directory / "serial")
    assert list(result.rounds)[:6] == ["regime", "replicate", "round", *result.swept]
    values = dict(zip(result.swept, [0.2, {"male": 2.0}, 0.1], strict=True))
    expected, cell = fairveil.run(directory / "sweep.yaml", sweep={}, **values), result.at(values)
    assert cell.rounds.equals(expected.rounds) and cell.groups.equals(expected.groups)
    assert result.summary("mean").loc[0.2, "{male: 2.0}", 0.1].equals(expected.summary("mean"))
    assert len(result.differences()) == 30 * len(expected.differences())


LEARNING_SETTINGS = [
    {"rate": 0.1},
    {"rate": {"uniform": [0, 2]}, "prior": "random", "forgetting": 0.2, "network": 3},
    {"shared": True, "likelihood": "gaussian", "rate": 0.01},
]


@pytest.mark.parametrize(
    "changes",
    [
        {"trace": {"agents": 9}, "agents.turnover": 0.3, "agents.carryover": 0.5},
        {"decision_maker": {"training": "retrain", "retrain_every": 2, "capacity": 0.4}},
        {"events": [{"round": 2, "mechanism": "eo"}], "agents.cost.weight": {"crossing": 0.1}},
    ],
    ids=["newcomers", "refits", "events"],
)
def test_cells_that_differ_only_in_learning_share_the_other_regimes(changes, monkeypatch):
    scenarios = [
        load_scenario(
            make_loan_scenario(),
            **changes,
            **{
                f"agents.{'belief.' * (key != 'network')}{key}": value
                for key, value in learning.items()
            },
            rounds=4,
        )
        for learning in LEARNING_SETTINGS
    ]
    regimes, initialise = [], fairveil.StrategicModel.__init__

    def record_regime(model, replicate, regime, **options):
        regimes.append(regime)
        initialise(model, replicate, regime, **options)

    with monkeypatch.context() as patch:
        patch.setattr(fairveil.StrategicModel, "__init__", record_regime)
        cells = [
            GridPoint({"learning": number}, scenario) for number, scenario in enumerate(scenarios)
        ]
        sweep = run_cells(scenarios[0], ExecutionOptions(), cells)
    assert regimes.count("pfa") == 3 * regimes.count("public") > 0
    for number, scenario in enumerate(scenarios):
        actual, expected = sweep.at({"learning": number}), fairveil.run(scenario)
        assert actual.rounds.equals(expected.rounds) and actual.groups.equals(expected.groups)
        assert actual.agents is expected.agents or actual.agents.equals(expected.agents)
        for key in ("moves", "switches", "notes"):
            assert actual.record[key] == expected.record[key]
        assert len(actual.record["refits"]) == len(expected.record["refits"])


def test_each_split_is_fitted_once(monkeypatch):
    fits, fit = [], LogisticLoss.minimise_newton
    monkeypatch.setattr(
        LogisticLoss, "minimise_newton", lambda *arguments: fits.append(1) or fit(*arguments)
    )
    sweep = RATE_SWEEP | {"population.size": [500, 900], "decision_maker.mechanism": ["dp", "eo"]}
    fairveil.run(make_loan_scenario(), sweep=sweep)
    assert len(fits) == 1 + 2  # the truth, and a scorer for each replicate that needs no blinding


def test_two_workers_write_the_same_files(directory, monkeypatch):
    def run_slowly(*arguments):
        local_jobs.append(arguments)
        time.sleep(0.5 * (not worker_jobs))
        return play(*arguments)

    local_jobs, worker_jobs, play, submit_batch = (
        [],
        [],
        job.run_replicate,
        local_executor._WorkerProcess.submit_batch,
    )
    monkeypatch.setattr(job, "run_replicate", run_slowly)
    monkeypatch.setattr(
        local_executor._WorkerProcess,
        "submit_batch",
        lambda *arguments: worker_jobs.extend(arguments[1]) or submit_batch(*arguments),
    )
    fairveil.run(directory / "sweep.yaml", workers=2, out=directory / "two")
    assert local_jobs and worker_jobs and len(local_jobs) + len(worker_jobs) == JOB_COUNT
    assert_equals_serial(directory, directory / "two")


def test_a_short_run_starts_no_other_process(monkeypatch):
    monkeypatch.setattr(local_executor, "_WorkerProcess", None)
    assert fairveil.run(make_loan_scenario(), workers=8).rounds.equals(
        fairveil.run(make_loan_scenario()).rounds
    )


def test_a_killed_parent_leaves_no_worker_and_no_rows(directory, tmp_path):
    arguments = "--workers", "3", "--set", "rounds=5000", "--out", "orphans"
    process = start_sweep(directory, *arguments, env=os.environ | {"TMPDIR": str(tmp_path)})
    children = psutil.Process(process.pid).children
    wait_until(lambda: sum(child.cpu_times().user > 3 for child in children()) == 2)
    orphans = children(recursive=True)
    process.kill()
    process.wait()

    def has_exited(child):
        with suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(has_exited, orphans)))
    assert not list(tmp_path.iterdir())


def test_a_killed_sweep_resumes_without_redoing_its_cells(
    directory, job_calls, command, monkeypatch, caplog
):
    process, out = start_sweep(directory), directory / "results/sweep"
    wait_until(lambda: len(read_stored_jobs(out)) >= 10)
    process.kill()
    process.wait()
    stored_count = len(read_stored_jobs(out))
    assert stored_count < JOB_COUNT and not (out / "run.json").exists()

    monkeypatch.chdir(directory)
    assert command("run", "sweep.yaml")[0] == 0
    assert (
        len(job_calls) == JOB_COUNT - stored_count
        and f"Resuming: {stored_count} of {JOB_COUNT} rep" in caplog.text
    )
    assert_equals_serial(directory, out)


@contextmanager
def start_cluster(directory):
    """Yield the address, the two worker processes and the scheduler of a loopback cluster."""
    from distributed import Client

    def start_dask(*arguments):
        command = [
            sys.executable,
            "-m",
            "dask",
            *arguments,
            "--host",
            "127.0.0.1",
            "--no-dashboard",
        ]
        return subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL)

    address = str(directory / "scheduler.json")
    file_option = "--scheduler-file", address
    processes = [
        start_dask("scheduler", "--port", "0", "--dashboard-address", "127.0.0.1:0", *file_option)
    ]
    processes += [
        start_dask("worker", "--no-nanny", "--nthreads", "1", *file_option) for _ in range(2)
    ]
    try:
        with Client(scheduler_file=address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2)
            yield client.scheduler.address, processes[1:], processes[0]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_cluster_writes_the_same_files_and_may_lose_workers_or_its_scheduler(directory, tmp_path):
    with start_cluster(tmp_path) as (address, workers, scheduler):
        assert start_sweep(directory, "--scheduler", address, "--out", "dask").wait() == 0
        assert len(assert_equals_serial(directory, directory / "dask") - {None}) == 2

        process = start_sweep(directory, "--scheduler", address, "--out", "lost-worker")
        wait_until(lambda: read_stored_jobs(directory / "lost-worker"))
        (directory / "loans.csv").rename(tmp_path / "hidden")  # no worker needs the file
        workers[0].send_signal(signal.SIGKILL)
        assert len(read_stored_jobs(directory / "lost-worker")) < JOB_COUNT
        status = process.wait()
        (tmp_path / "hidden").rename(directory / "loans.csv")
        assert status == 0
        assert_equals_serial(directory, directory / "lost-worker")

        with (
            pytest.MonkeyPatch.context() as patch,
            pytest.raises(InputError, match=r"and 0\.0 here"),
        ):
            patch.setattr(plan, "get_versions", lambda: get_versions() | {"pandas": "0.0"})
            patch.setattr(serialization, "serialize_plan", None)
            fairveil.run(make_loan_scenario(), scheduler=address)

        arguments = "--scheduler", address, "--out", "lost-scheduler"
        with start_sweep(directory, *arguments, stderr=subprocess.PIPE) as process:
            wait_until(lambda: read_stored_jobs(directory / "lost-scheduler"))
            workers[1].kill()
            assert "has no workers. Waiting" in process.stderr.readline()
            scheduler.kill()
            stderr = process.stderr.read()
        assert (
            process.returncode == 1 and "no longer answers" in stderr and "Traceback" not in stderr
        )
    stored_jobs = read_stored_jobs(directory / "lost-scheduler")
    assert stored_jobs and start_sweep(directory, "--out", "lost-scheduler").wait() == 0
    assert len(assert_equals_serial(directory, directory / "lost-scheduler")) > 1


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"data": make_loans(seed=1)}], ids=["scenario", "data"]
)
def test_a_changed_sweep_reuses_no_stored_job(tmp_path, monkeypatch, change):
    play, calls = job.run_replicate, []

    def interrupt_fourth_job(*arguments):
        if len(calls) == 3:
            raise KeyboardInterrupt
        return calls.append(1) or play(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(job, "run_replicate", interrupt_fourth_job)
        fairveil.run(make_loan_scenario(), sweep=RATE_SWEEP, out=tmp_path)
    assert len(read_stored_jobs(tmp_path)) == 3
    resumed = fairveil.run(make_loan_scenario(), sweep=RATE_SWEEP, out=tmp_path, **change)
    assert resumed.rounds.equals(
        fairveil.run(make_loan_scenario(), sweep=RATE_SWEEP, **change).rounds
    )
    assert len(read_stored_jobs(tmp_path)) == 3  # the interrupted sweep can still resume
    with pytest.raises(InputError, match="already holds"):
        fairveil.run(make_loan_scenario(), sweep=RATE_SWEEP, out=tmp_path)


def test_a_failing_cell_is_reported_and_the_others_finish(command, tmp_path, job_calls):
    make_loans().to_csv("loans.csv", index=False)
    sweep = "sweep: {decision_maker.proxy_cut: [0.1, 0], population.protected: [female, nobody]}"
    roles = LOAN_ROLES | {"file": "loans.csv", "drop": ["age", "region"]}
    (tmp_path / "s.yaml").write_text(f"rounds: 2\nreplicates: 1\npopulation: {roles}\n{sweep}")
    for job_count in (2, 3):  # the second time, only the failed job is tried again
        status, out, _ = command("run", "s.yaml")
        assert (
            status == 3
            and "no group 'nobody'" in " ".join(out.split())
            and len(job_calls) == job_count
        )
    result = fairveil.load("results/s")
    assert len(result.failures) == 3 and len(result.summary()) == 5
    assert "every feature is a proxy" in (tmp_path / "results/s/report.html").read_text("utf-8")


def test_a_sweep_in_which_every_cell_fails_raises_the_cause(monkeypatch):
    for changes, key in (
        ({"population.protected": "nobody"}, "population.protected"),  # fails while planning
        (
            {"decision_maker.proxy_cut": 0, "population.drop": ["age", "region"]},
            "decision_maker.proxy_cut",
        ),
    ):
        with pytest.raises(InputError) as raised:
            fairveil.run(make_loan_scenario(), sweep=RATE_SWEEP, regimes="rawlsian", **changes)
        assert raised.value.key == key and str(raised.value).count(f"{key}: ") == 1
    monkeypatch.setattr(job, "run_replicate", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError, match="Every cell failed"):
        fairveil.run(make_loan_scenario(), sweep=RATE_SWEEP)


def test_a_job_stored_by_version_0_8_is_read(tmp_path):
    store, values = JobStore(tmp_path, "0" * 64), np.array([[0.5, 1.5]], "<f8")
    arrays = b'[["cost","<f8",[1,2]]]\n' + values.tobytes()
    with closing(sqlite3.connect(store.path, isolation_level=None)) as database:
        database.execute(
            "create table jobs (cell, replicate, facts, rounds, groups, agents, resample_facts, "
            "resample_rounds, resample_groups, primary key (cell, replicate))"
        )
        row = json.dumps({"refits": []}).encode(), arrays, arrays
        database.execute("insert into jobs values (3, 1, ?, ?, ?, null, null, null, null)", row)
    with store.open_database() as results:
        result = results[3, 1]
    assert result.facts == {"refits": []} and result.agents is result.resample is None
    np.testing.assert_array_equal(result.rounds["cost"], values)


def test_cells_may_differ_in_data_regimes_rounds_and_candidates(tmp_path):
    sweep = {
        "population.dataset": ["german", "adult"],
        "rounds": [1, 3],
        "agents.belief.candidates": [["none", "dp"], ["dp", "eop"]],
    }
    result = fairveil.run("german", replicates=1, trace={"agents": 2}, sweep=sweep, out=tmp_path)
    loaded = fairveil.load(tmp_path)
    for name in ("rounds", "groups", "agents"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(result, name))
    values = dict(zip(sweep, ["adult", 3, ["none", "dp"]], strict=True))
    expected = fairveil.run("adult", replicates=1, **{key: values[key] for key in list(sweep)[1:]})
    assert loaded.at(values).groups.equals(expected.groups)
    assert loaded.summary().loc["adult", 3, "[none, dp]"].equals(expected.summary())


def test_one_key_gives_lines_and_two_give_heat_maps():
    line_sweep = fairveil.run(make_loan_scenario(), sweep=RATE_SWEEP)
    (line,) = [
        trace
        for trace in line_sweep.plot("welfare").data
        if trace.name == "pfa" and trace.fill is None
    ]
    assert list(line.y) == pytest.approx(
        line_sweep.summary("mean").xs("pfa", level="regime")["welfare"]
    )
    grid_sweep = fairveil.run(
        make_loan_scenario(), sweep=RATE_SWEEP | {"agents.improvement": [0, 0.5, 1]}, regimes="pfa"
    )
    (cells,) = grid_sweep.plot("welfare").data
    assert cells.z.ravel() == pytest.approx(grid_sweep.summary("mean")["welfare"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sweep": {"agents.belief.rat": [1]}}, "Did you mean 'rate'"),
        ({"sweep": {"agents.belief.rate": [1, -1]}}, "with agents.belief.rate = -1"),
        ({"sweep": {"agents.belief.rate": ["1e0", 1]}}, "same value twice"),
        ({"sweep": {"seed": range(200), "rounds": range(1, 200)}}, "39,800 cells"),
        ({"sweep": {"population.size": [2, 3], "population.protected": ["x"]}}, "no group 'x'"),
        ({"scheduler": "nonsense://"}, "cannot reach"),
    ],
)
def test_an_invalid_sweep_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        fairveil.run(make_loan_scenario(), **changes)


def test_a_sweeps_people_are_indexed_by_cell_and_a_cell_needs_every_key():
    result = fairveil.run(
        make_loan_scenario(), sweep={"rounds": [1], "population.size": [300, 500]}
    )
    cell = result.at({"rounds": 1, "population.size": 500})
    pd.testing.assert_frame_equal(result.people().loc[1, 500, :], cell.people())
    with pytest.raises(fairveil.InputError, match=r"give a value for 'population\.size' too"):
        result.at({"rounds": 1})
