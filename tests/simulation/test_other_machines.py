"""Runs with limited resources: no writable cache, little memory, an occupied directory."""

import gc
import json
import os
import subprocess
import sys

import numba
import numpy as np
import pandas as pd
import pytest
from builders import make_loan_scenario

import fairveil
from fairveil import InputError
from fairveil.mechanisms.runtime import memory
from fairveil.mechanisms.runtime.jit import jit_with_cache
from fairveil.scenarios.tables import io
from fairveil.simulation.execution import plan
from fairveil.simulation.replicate import Replicate

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")


def run_command(directory, *arguments, **options):
    """Run the `fairveil` command in `directory`, and capture its output."""
    command = [sys.executable, "-m", "fairveil", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, **options)


def test_a_run_compiles_without_a_writable_cache_directory(tmp_path):
    (tmp_path / "file").touch()  # not even root can make a directory inside a file
    environment = {
        "HOME": str(tmp_path / "file"),
        "NUMBA_CACHE_DIR": str(tmp_path / "file/cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_OPT": "0",  # which only saves time
    }
    changes = "--set", "rounds=1", "--set", "regimes=public"
    process = run_command(tmp_path, "run", "gaussian", *changes, env=os.environ | environment)
    assert (process.returncode, process.stderr) == (0, "") and "Wrote" in process.stdout


def test_a_cache_that_cannot_be_written_is_skipped(tmp_path, monkeypatch):
    def double_value(value):
        return 2 * value

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(cache := tmp_path / "cache"))
    cached_function, tolerant_function, numba_function = (
        jit_with_cache()(double_value),
        jit_with_cache()(double_value),
        numba.njit(double_value, cache=True),
    )
    assert cached_function(1) == 2 and list(cache.rglob("*.nbi"))
    cache.rename(tmp_path / "gone")
    cache.touch()
    assert tolerant_function(1.5) == 3
    with pytest.raises(OSError):
        numba_function(1.5)


@linux_only
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_a_population_past_the_process_s_limit_is_refused(tmp_path, limit):
    script = f"""
import fairveil, psutil, resource
fairveil.run("german", rounds=1, replicates=1)
used = getattr(psutil.Process().memory_info(), {"vms" if limit == "RLIMIT_AS" else "data"!r})
resource.setrlimit(resource.{limit}, (used + 8 * 10**8, -1))
try:
    fairveil.run("german", rounds=1, replicates=1, population={{"size": 3 * 10**7}})
except fairveil.InputError as error:
    max_size = int(str(error).split()[-1].strip(".").replace(",", ""))
    fairveil.run("german", rounds=1, replicates=1, population={{"size": int(0.9 * max_size)}})
    print(max_size)
"""
    assert 10**6 < int(subprocess.check_output([sys.executable, "-c", script])) < 10**7


@pytest.mark.parametrize(("line", "directory"), [("0::/pod/job", "pod"), ("4:memory:/a", "memory")])
def test_a_population_past_a_container_s_limit_is_refused(tmp_path, monkeypatch, line, directory):
    limit, usage, cache = memory.CGROUP_FIELDS[line.split(":")[1]]
    (group := tmp_path / directory).mkdir()
    (group / "job").mkdir()
    (group / "job" / limit).write_text("max\n")
    (group / limit).write_text("900000000\n")
    (group / usage).write_text("850000000\n")
    (group / "memory.stat").write_text(f"anon 5\n{cache} 150000000\n")
    (tmp_path / "cgroup").write_text(f"3:cpu,cpuacct:/\n{line}\n")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    with pytest.raises(InputError, match=r"200 MB is free"):
        fairveil.run("german", population={"size": 10**7})


def test_another_kind_of_result_is_never_mixed_in(command, tmp_path):
    assert command("run", "german", "--set", "rounds=1", "--out", "out")[0] == 0
    before = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    status, _, error = command("audit", "german", "--out", "out", "--overwrite")
    assert status == 2 and "holds a run" in error
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_a_study_replaces_all_of_another(tmp_path):
    fairveil.design(make_loan_scenario(), pool=["none"]).save(tmp_path)
    (tmp_path / "user.csv").touch()
    study = fairveil.explore(make_loan_scenario(), points=2, out=tmp_path, overwrite=True)
    expected = {*(f"{name}.csv" for name in study.tables), *study.texts, "study.json"}
    assert {path.name for path in tmp_path.iterdir()} == expected | {"user.csv"}


def test_results_that_cannot_fit_are_refused_before_any_round(monkeypatch):
    monkeypatch.setattr(memory, "get_free_bytes", lambda: 10**9)
    with pytest.raises(InputError, match=r"results need 2\.7 GB, and 1\.0 GB is free"):
        fairveil.run("german", rounds=2000, replicates=100)


def measure_peak_memory(directory, *arguments):
    """Return a run's peak memory in bytes.

    A child's peak starts at its parent's size, so a baseline intermediate process launches it.
    """
    launcher = (
        "import resource, subprocess, sys; "
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    run = [sys.executable, "-m", "fairveil", "run", *arguments]
    return int(subprocess.check_output([sys.executable, "-c", launcher, *run], cwd=directory))


def test_finished_replicates_do_not_accumulate_in_memory(monkeypatch):
    monkeypatch.setattr(plan, "FIRST_GC_DELAY_SECONDS", 0)
    monkeypatch.setattr(plan, "GC_TIME_SHARE", 1e9)
    gc.collect()
    gc.disable()
    try:
        before = sum(type(instance) is Replicate for instance in gc.get_objects())
        fairveil.run(make_loan_scenario(), replicates=4, rounds=1)
        assert sum(type(instance) is Replicate for instance in gc.get_objects()) <= before + 1
    finally:
        gc.enable()


def test_a_sweep_whose_cells_are_all_refused_leaves_no_file(tmp_path):
    with pytest.raises(InputError, match="Every cell failed"):
        fairveil.run(
            make_loan_scenario(size=4 * 10**9), sweep={"agents.belief.rate": [1, 2]}, out=tmp_path
        )
    assert not list(tmp_path.iterdir())


def write_digits(directory, rows):
    """Write a table of single digits, the most rows per byte, and return a scenario for it."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(10, size=(rows, 12))).add_prefix("x")
    table["repaid"] = (table.sum(axis=1) + rng.normal(0, 9, rows) > 54).astype(int)
    table.assign(sex=rng.choice(["f", "m"], rows)).to_csv(directory / "digits.csv", index=False)
    roles = {"label": "repaid", "favourable": 1, "group": "sex", "mutable": ["x0", "x1"]}
    return {"population": {"file": str(directory / "digits.csv")} | roles, "rounds": 2}


def test_a_table_that_can_be_read_but_not_run_is_refused(monkeypatch, tmp_path):
    scenario = write_digits(tmp_path, 20_000)
    monkeypatch.setattr(
        memory, "get_free_bytes", lambda: 20 * (tmp_path / "digits.csv").stat().st_size
    )
    with pytest.raises(InputError, match=r"20,000 rows of 12 features .* at most 4,500 rows"):
        fairveil.run(scenario)


@linux_only
def test_a_run_takes_no_more_than_is_stated_for_its_table(tmp_path):
    def measure_peak(rows):
        (tmp_path / "digits.yaml").write_text(json.dumps(write_digits(tmp_path, rows)))
        return measure_peak_memory(tmp_path, "digits.yaml")

    baseline = min(measure_peak(1000), measure_peak(1000))  # the first may have had to compile
    estimate = 300_000 * (io.MEMORY_PER_ROW + 12 * io.MEMORY_PER_FEATURE)
    assert estimate / 3 < measure_peak(301_000) - baseline < estimate
