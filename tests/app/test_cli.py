import json
import os
import subprocess
import sys

import pandas as pd
import pytest
from builders import DATA, make_loan_scenario, make_loans

import fairveil
from fairveil.scenarios.schema.scenario import REGIMES
from fairveil.simulation import backend_selection
from fairveil.simulation.results.storage import RUN_FILES


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_run_prints_all_regimes_and_writes_what_the_api_returns(command, tmp_path):
    status, output, _ = command(
        "run", "german", "--set", "rounds=3", "--set", "replicates=3", "--full"
    )
    assert status == 0
    assert all(
        text in output for text in (*REGIMES, "Paired differences", "no recourse", "by chance")
    )
    assert "The scorer takes 'sex' as input" in output
    assert sorted(read_files(tmp_path / "results/german")) == sorted(RUN_FILES)
    expected = fairveil.run("german", rounds=3, replicates=3)
    assert fairveil.load("results/german").rounds.equals(expected.rounds)
    welfare = next(line for line in output.splitlines() if line.startswith("Welfare"))
    assert welfare.split()[2:] == [f"{value:.3f}" for value in expected.summary("mean")["welfare"]]


def test_difference_sign_does_not_depend_on_regime_order(command):
    for regimes in ("public,private", "private,public"):
        _, output, _ = command("run", DATA / "six.yaml", "--set", f"regimes={regimes}", "--full")
        assert "private - public +0.000 -0.333 -0.333 -0.106 -0.333" in " ".join(output.split())


def test_existing_result_is_replaced_only_with_overwrite(command, tmp_path):
    scenario_path = DATA / "six.yaml"
    command("run", scenario_path)
    command("run", scenario_path)
    assert sorted(path.name for path in (tmp_path / "results").iterdir()) == ["six", "six-2"]
    (tmp_path / "results/six/mine.txt").write_text("keep")
    before = read_files(tmp_path / "results/six")

    status, _, error = command("run", scenario_path, "--out", "results/six", "--set", "rounds=1")
    assert status == 2 and "--overwrite" in error
    assert read_files(tmp_path / "results/six") == before
    assert (
        command("run", scenario_path, "--out", "results/six", "--set", "rounds=1", "--overwrite")[0]
        == 0
    )
    assert fairveil.load("results/six").rounds["round"].max() == 1
    assert (tmp_path / "results/six/mine.txt").read_text() == "keep"


def test_failed_write_keeps_the_existing_result_and_still_prints(command, tmp_path, monkeypatch):
    command("run", DATA / "six.yaml", "--out", "out")
    before = read_files(tmp_path / "out")

    def raise_disk_full(file):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    status, output, error = command(
        "run", DATA / "six.yaml", "--out", "out", "--overwrite", "--set", "rounds=1"
    )
    assert status == 1 and "No space left" in error and "Welfare" in output
    assert read_files(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["german", "--set", "agents.beleif.rate=1"],
            "agents.beleif: unknown key. Did you mean 'belief'?",
        ),
        (
            ["german", "--set", "population.group=sexx"],
            "population.group: there is no column 'sexx'. Did you mean 'sex'?",
        ),
        (
            ["german", "--set", "agents.belief.rate=-1"],
            "agents.belief.rate: '-1' will not do. It should be greater",
        ),
        (
            [DATA / "six.yaml", "--set", "population.file=one.csv"],
            "population.group: every row is in the one group 'a'. Name a column",
        ),
        ([DATA / "six.yaml", "--set", "population.file=none.csv"], "population.file: cannot read"),
        (["german", "--set", "rounds"], "write key=value"),
        (["german", "--out", "one.csv/inside"], "not a writable folder"),
        (["germn"], "no scenario file 'germn'"),
    ],
)
def test_invalid_input_exits_with_status_2_and_one_line(command, tmp_path, arguments, message):
    (tmp_path / "one.csv").write_text((DATA / "six.csv").read_text().replace(",b,", ",a,"))
    status, output, error = command("run", *arguments)
    assert (status, output, error.count("\n")) == (2, "", 1) and message in error
    assert list(read_files(tmp_path)) == ["one.csv"]


def test_without_a_gpu_auto_selects_the_cpu_and_gpu_is_rejected(command, monkeypatch):
    monkeypatch.setattr(backend_selection, "find_gpu_problem", lambda: "CUDA finds no device")
    monkeypatch.setattr(backend_selection, "MIN_AGENTS_FOR_GPU", 1)
    result = fairveil.run("german", rounds=1, replicates=1)
    assert result.record["backend"] == "cpu" and "GPU" not in str(result.notes)
    status, _, error = command("run", "german", "--backend", "gpu")
    assert status == 2 and "no GPU can be used: CUDA finds no device" in error


def test_list_command(command):
    status, output, _ = command("list")
    assert status == 0 and "reversal" in output and "Grömping" in output


def test_output_does_not_depend_on_thread_count(tmp_path):
    """The population is large enough to use two threads, and shared beliefs add reductions."""
    for threads in "12":
        environment = dict.fromkeys(
            ["NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], threads
        )
        changes = [
            "rounds=4",
            "replicates=2",
            "population.size=2e5",
            "agents.belief={shared: true, rate: 1e-4}",
        ]
        arguments = [
            "run",
            "adult",
            "--out",
            tmp_path / threads,
            *(f"--set={c}" for c in changes),
        ]
        subprocess.run(
            [sys.executable, "-m", "fairveil", *arguments], env=os.environ | environment, check=True
        )
    assert read_files(tmp_path / "1") == read_files(tmp_path / "2")


def test_cli_module_imports_neither_numpy_nor_pydantic():
    code = "import sys, fairveil.cli; print({'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_group_names_are_escaped_in_every_output(command, tmp_path):
    names = {"female": "=1+[bold]</script><img src=x>", "male": "\x1b[31m@all"}
    make_loans().replace(names).to_csv("loans.csv", index=False)
    scenario = make_loan_scenario(data=None, file="loans.csv")
    (tmp_path / "loans.yaml").write_text(json.dumps(scenario))
    status, output, _ = command("run", "loans.yaml", "--out", "out")
    assert status == 0 and "\x1b" not in output and "=1+[bold]" in output
    assert "<img src=x>" not in (tmp_path / "out/report.html").read_text("utf-8")
    assert not pd.read_csv("out/groups.csv")["group"].str.startswith("=").any()
    assert set(fairveil.load("out").groups["group"]) == set(names.values())


@pytest.mark.parametrize(
    "during", ["fairveil.simulation.results.io.write_table", "pathlib.Path.replace"]
)
def test_keyboard_interrupt_leaves_one_complete_result(command, monkeypatch, during):
    command("run", DATA / "six.yaml", "--out", "out", "--set", "rounds=1")

    def raise_interrupt(*arguments, **options):
        patch.undo()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(during, raise_interrupt)
        status, _, _ = command(
            "run", DATA / "six.yaml", "--out", "out", "--set", "rounds=2", "--overwrite"
        )
    assert status == 130
    assert fairveil.load("out").record["scenario"]["rounds"] == (1 if "write" in during else 2)
