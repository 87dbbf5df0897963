import doctest
import importlib
import inspect
import json
import re

import jsonschema
import nbformat
import pytest
import yaml
from builders import DATA, ROOT, SOURCE_PATHS, make_loans
from nbclient import NotebookClient

import fairveil
from fairveil.auditing.settings import AuditSettings
from fairveil.scenarios.loader import BUNDLED_SCENARIOS
from fairveil.scenarios.schema.error_messages import iter_key_paths


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)


PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md")))]
PROGRAMS, SCENARIOS = (
    [text for page in PAGES for text in read_code_blocks(page, kind)] for kind in ("python", "yaml")
)


@pytest.fixture(autouse=True)
def user_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_loans().to_csv("loans.csv", index=False)
    (tmp_path / "loans.yaml").write_text(read_code_blocks("README.md", "yaml")[0])


@pytest.mark.parametrize(
    "code",
    PROGRAMS,
    ids=lambda text: f"{len(text)} characters",
)
def test_python_examples_run(code):
    exec(code, {})


@pytest.mark.parametrize("text", SCENARIOS, ids=lambda text: f"{len(text)} characters")
def test_scenario_examples_run(tmp_path, text):
    (tmp_path / "example.yaml").write_text(text)
    assert len(fairveil.run("example.yaml", rounds=2, replicates=1).regimes) == 5


SOURCES_WITH_EXAMPLES = [
    module for module, path in SOURCE_PATHS.items() if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("module", SOURCES_WITH_EXAMPLES)
def test_docstring_examples_hold(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted and not failed


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem)
def test_notebooks_run(path):
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("text/html" in output.get("data", {}) for output in outputs)
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []


def test_the_published_schema_has_every_key_and_accepts_the_examples(command):
    published, current = (
        json.loads((ROOT / "docs/scenario.schema.json").read_text()),
        json.loads(command("schema")[1]),
    )
    keys = [
        {name: list(part["properties"]) for name, part in (schema["$defs"] | {"": schema}).items()}
        for schema in (published, current)
    ]
    assert keys[0] == keys[1]
    for text in [*SCENARIOS, *(path.read_text() for path in BUNDLED_SCENARIOS.values())]:
        jsonschema.validate(yaml.safe_load(text), published)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"population": {"dataset": "adult", "lable": "x"}}, published)


def test_every_key_and_column_is_documented():
    keys = {path[-1] for path in iter_key_paths(fairveil.Scenario, [])}
    sections = {"cost", "belief"}
    documented = set(re.findall(r"(\w+)`", (ROOT / "docs/scenarios.md").read_text("utf-8")))
    assert keys - sections - documented == set()
    page = (ROOT / "docs/audit.md").read_text("utf-8")
    assert set(AuditSettings.model_fields) - documented - set(re.findall(r"(\w+)`", page)) == set()
    audit = fairveil.audit("german", folds=0, false_positive_cost=2)
    metrics = {
        re.sub("_(p|chance)$", "", name)
        for name in [*audit.metrics["metric"], *audit.groups["metric"]]
    }
    assert [name for name in metrics if f"`{name}`" not in page] == []

    result = fairveil.run(DATA / "six.yaml")
    columns = [
        re.sub("_(none|dp)$", "_NAME", name)
        for name in [*result.rounds, *result.groups, *result.record]
    ]
    page = (ROOT / "docs/results.md").read_text("utf-8")
    assert [name for name in columns if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    "name", [n for n in BUNDLED_SCENARIOS if "gaussian:" in BUNDLED_SCENARIOS[n].read_text()]
)
def test_bundled_illustrations_run_and_are_listed(name):
    assert "pfa" in fairveil.run(name, rounds=6, replicates=1).regimes
    assert f"`{name}`" in (ROOT / "docs/scenarios.md").read_text("utf-8")


def test_the_answer_in_the_readme_is_what_the_command_prints(command):
    actual_lines = command("run", "adult")[1].splitlines()
    for page in ("README.md", "docs/first-answer.md"):
        documented_lines = {
            line for text in read_code_blocks(page, "text") for line in text.splitlines()
        }
        assert {line for line in documented_lines if line[0] not in "$."} <= set(actual_lines)


@pytest.mark.parametrize("name", ["run", "explore"])
def test_a_notebook_can_show_the_signature(name):
    assert "backend" in inspect.signature(getattr(fairveil, name)).parameters
