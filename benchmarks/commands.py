"""Wall time and peak memory of each command, from process start to exit."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

SWEEP = """
replicates: 5
population: {dataset: german}
sweep:
  agents.belief.rate: [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2]
  agents.cost.by_group.female: [0.25, 0.5, 1, 2, 4]
"""
ROLES = "label: repaid, favourable: yes, group: sex, mutable: [x0, x1, x2]"
BOOSTED = "adult --set decision_maker.scorer=boosting"
COLD_CACHE_COMMANDS = (
    "run german",
    "audit german",
    "run german --set decision_maker.scorer=boosting",
)
FAST_COMMANDS = (
    "--help",
    "run german --set replicates=5",
    "run adult",
    "run gaussian",
    *(f"run {key}.yaml --workers {count}" for key in ("learning", "noise") for count in (1, 2)),
    "audit german",
    "audit adult",
    "init 100000.csv --favourable yes --overwrite --out new.yaml",
)
SLOW_COMMANDS = (
    "run adult --set agents.moves=free",
    "run adult --set agents.carryover=0.5",
    f"run {BOOSTED}",
    f"run {BOOSTED} --set agents.carryover=0.5",
    "run adult --set decision_maker.enforce=scorer",
    f"run {BOOSTED} --set decision_maker.enforce=scorer",
    "audit adult --scorer boosting",
    "run adult --set decision_maker.training=strategic",
    "run adult --set decision_maker.training=retrain",
    *(
        f"run adult --set {change}"
        for change in (
            "agents.network=8",
            "agents.turnover=0.2",
            "decision_maker.capacity=0.2",
            "agents.outcomes.success=0.05 --set agents.outcomes.failure=-0.1",
        )
    ),
    "explore adult --set replicates=1",
    "design adult",
    "reproduce",
    *(f"{command} {rows}.yaml" for command in ("run", "audit") for rows in (100_000, 1_000_000)),
)
# A child's peak memory starts at its parent's size, so a small intermediate process runs it.
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def parse_max_rss(max_rss: bytes) -> int:
    """Convert the `ru_maxrss` that `PEAK_MEMORY_SCRIPT` prints to bytes."""
    return int(max_rss) * (1 if sys.platform == "darwin" else 1024)


def write_sweeps(directory: Path) -> None:
    """Write two sweeps: in `learning`, cells share four regimes, and in `noise` they share none."""
    (directory / "learning.yaml").write_text(SWEEP)
    (directory / "noise.yaml").write_text(
        SWEEP.replace("agents.belief.rate", "decision_maker.noise")
    )


def write_table(directory: Path, row_count: int) -> None:
    """Write a CSV file of 30 columns and its scenario, both named after `row_count`."""
    rng = np.random.default_rng(0)
    is_female = rng.random(row_count) < 0.4
    numbers = [rng.normal(-0.3 * is_female * (n % 3 == 0)) for n in range(20)]
    columns = {f"x{n}": (x * 10 ** (n % 4)).round(2 + n % 3) for n, x in enumerate(numbers)}
    columns |= {
        f"c{n}": rng.choice([f"kind {k}" for k in range(3 + 2 * n)], row_count) for n in range(8)
    }
    columns["sex"] = np.where(is_female, "female", "male")
    columns["repaid"] = np.where(sum(numbers) / 3 + rng.logistic(size=row_count) > 0, "yes", "no")
    csv.write_csv(pa.table(columns), directory / f"{row_count}.csv")
    (directory / f"{row_count}.yaml").write_text(f"population: {{file: {row_count}.csv, {ROLES}}}")


def measure_command(arguments: str, directory: Path, cache_name: str) -> tuple[float, int]:
    """Return the seconds and peak bytes of `fairveil ARGUMENTS`, run in `directory`.

    `cache_name` is the subdirectory for Numba's cache.
    """
    command = [sys.executable, "-m", "fairveil", *arguments.split()]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(directory / cache_name)}
    start = time.perf_counter()
    max_rss = subprocess.check_output(
        [sys.executable, "-c", PEAK_MEMORY_SCRIPT, *command], cwd=directory, env=environment
    )
    return time.perf_counter() - start, parse_max_rss(max_rss)


def print_medians(label: str, measurements: list[tuple[float, int]]) -> None:
    """Print the median time and peak memory of several results of `measure_command`."""
    seconds, peak_bytes = map(statistics.median, zip(*measurements, strict=True))
    print(f"  {label:76}{seconds:7.2f} s {peak_bytes / 1e9:6.2f} GB", flush=True)


def compare_with_imports(directory: Path, repeat_count: int = 7) -> None:
    """Print the time of small runs relative to that of importing Mesa and scikit-learn."""
    commands = {"imports": ["-c", "import mesa, sklearn.linear_model"]}
    commands |= {
        name: ["-m", "fairveil", "run", name, "--set", "replicates=5"]
        for name in ("german", "adult")
    }
    environment = os.environ | {"NUMBA_CACHE_DIR": str(directory / "run")}
    seconds = {name: [] for name in commands}
    for _ in range(repeat_count):
        for name, arguments in commands.items():
            start = time.perf_counter()
            subprocess.check_output([sys.executable, *arguments], cwd=directory, env=environment)
            seconds[name].append(time.perf_counter() - start)
    import_seconds = statistics.median(seconds.pop("imports"))
    for name, run_seconds in seconds.items():
        ratio = statistics.median(run_seconds) / import_seconds
        print(f"  run {name}: {ratio:.2f}x the {import_seconds:.2f} s of imports")


def run_benchmark() -> None:
    """Print the time and peak memory of every command, starting with an empty Numba cache."""
    print("\nCommands, from start to exit. Each sweep is 1,000 runs on german.")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_sweeps(directory)
        for row_count in (100_000, 1_000_000):
            write_table(directory, row_count)
        for arguments in COLD_CACHE_COMMANDS:
            measurement = measure_command(arguments, directory, cache_name=arguments.split()[0])
            print_medians(f"{arguments}, the first time", [measurement])
        for arguments in (*FAST_COMMANDS, *SLOW_COMMANDS):
            repeats = range(3 if arguments in FAST_COMMANDS else 1)
            print_medians(
                arguments, [measure_command(arguments, directory, "run") for _ in repeats]
            )
        compare_with_imports(directory)
