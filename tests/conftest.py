import gc
import shutil
import sys
from pathlib import Path

import pooch
import pytest

from fairveil import cli
from fairveil.agents.engine.backend import find_gpu_problem

# The headless shell is the same engine without the browser's interface, which doubles the CPU time.
CHROMIUM_COMMANDS = "chromium-headless-shell", "chromium", "chromium-browser"
# The modules that take over a minute, slowest first.
SLOW_MODULES = (
    "dashboard/test_page.py",
    "test_docs.py",
    "app/test_reports.py",
    "simulation/test_sweeps.py",
    "simulation/test_gpu.py",
    "simulation/test_other_machines.py",
    "simulation/test_intervals.py",
)


def pytest_collection_modifyitems(items):
    """Run `SLOW_MODULES` first, so that no xdist worker is left alone with one at the end."""
    ranks = {Path(__file__).parent / name: rank for rank, name in enumerate(SLOW_MODULES)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


def pytest_collection_finish():
    """Exclude the imported libraries from garbage collection, which every run triggers."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (obstacle := find_gpu_problem()):
        pytest.skip(obstacle)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Return a function that runs the CLI in `tmp_path` and returns status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["fairveil", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capsys.readouterr()

    return command


@pytest.fixture(autouse=True)
def offline_environment(tmp_path_factory, monkeypatch):
    """Hide local data sets and disable downloads for every test."""
    monkeypatch.delenv("FAIRVEIL_DATA", raising=False)
    monkeypatch.setenv("FAIRVEIL_MIRROR", "nowhere://")
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(pooch, "os_cache", lambda name: cache)


@pytest.fixture
def no_alternative_search(monkeypatch):
    """Omit the methods `fair_scorer` and `alternative`, which take most of an audit's time."""
    monkeypatch.setattr(
        "fairveil.auditing.mitigations.MitigationFitter.fair_fit", "disabled in a test"
    )


@pytest.fixture
def no_audit_diagnostics(monkeypatch):
    """Omit an audit's frontiers, proxy analysis and folds. Its report then cannot be rendered."""
    monkeypatch.setattr(
        "fairveil.auditing.auditor.Auditor._record_diagnostics", lambda *arguments: None
    )


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (executable := next(filter(None, map(shutil.which, CHROMIUM_COMMANDS)), None)):
        pytest.skip("no Chromium")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags.append("--disable-gpu")  # Emulating a GPU takes longer than rendering the page.
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable, args=flags)
