"""Jobs that share an output directory must not remove each other's files."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from builders import make_loan_scenario

import fairveil
from fairveil.output_directory import OutputDirectory
from fairveil.simulation.execution import job
from fairveil.simulation.results.io import write_directory

SWEEP = {"agents.cost.weight": [4, 8]}


def test_single_run_keeps_the_jobs_of_an_interrupted_sweep(tmp_path, monkeypatch):
    run_job, calls = job.run_replicate, []

    def run_until_interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return run_job(*arguments)

    monkeypatch.setattr(job, "run_replicate", run_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        fairveil.run(make_loan_scenario(), sweep=SWEEP, out=tmp_path)
    fairveil.run(make_loan_scenario(), out=tmp_path)
    call_count = len(calls)
    fairveil.run(make_loan_scenario(), sweep=SWEEP, out=tmp_path, overwrite=True)
    assert len(calls) == call_count + 1 and not list(tmp_path.glob(".*"))


def test_concurrent_writers_are_serialised_and_never_mix_files(tmp_path):
    has_started, may_finish = threading.Event(), threading.Event()

    def write_slowly(path):
        has_started.set()
        assert may_finish.wait(60)
        path.write_text("first")

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(write_directory, tmp_path, {"a": write_slowly, "b": "first"}, True)
        assert has_started.wait(60)
        second = pool.submit(write_directory, tmp_path, {"a": "second", "b": "second"}, True)
        with pytest.raises(TimeoutError):
            second.result(0.2)
        may_finish.set()
        assert first.result() is second.result() is None
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "a": "second",
        "b": "second",
    }


def test_a_killed_writers_lock_and_staging_directory_are_removed(tmp_path):
    code = (
        "import os, pathlib, sys; from fairveil.simulation.results.io import write_directory; "
        "write_directory(pathlib.Path(sys.argv[1]), {'a': lambda path: os._exit(9)}, True)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == 9
    assert len(list(tmp_path.glob(".*"))) == 2
    write_directory(tmp_path, {"a": "whole"}, False)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_concurrent_jobs_get_different_default_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    barrier = threading.Barrier(2, timeout=60)

    class Result:
        def save(self, directory, overwrite):
            barrier.wait()
            write_directory(directory, {"run.json": "{}"}, overwrite)

    with ThreadPoolExecutor(2) as pool:
        destinations = [OutputDirectory(None, "job", ["run.json"], False) for _ in range(2)]
        directories = pool.map(lambda destination: destination.save_result(Result()), destinations)
    assert {directory.name for directory in directories} == {"job", "job-2"}
