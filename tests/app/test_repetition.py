"""Repetition of saved runs and audits, after known changes to their inputs."""

import hashlib
import json
import shutil
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
from builders import DATA, make_loans
from lending import ECONOMICS, FORMULAS, ROLES, RULES, fit_boosted_model, make_applications

import fairveil
from fairveil.repetition.comparison import compare_numbers

TABLE = make_applications(150)
MODEL, OTHER_MODEL = (fit_boosted_model(TABLE, tree_count) for tree_count in (4, 8))
IMPORT_DATE = datetime.now(UTC).date().isoformat()
KINDS = pytest.mark.parametrize("kind", ["run", "audit"])
PATH_FLAGS = {
    "run": ("--set", "population.file=new.csv", "--set", "decision_maker.scorer=new.txt"),
    "audit": ("--set", "file=new.csv", "--scorer", "new.txt"),
}


def build_result(kind, data="table.csv", scorer="model.txt"):
    """Return a run in which nobody moves, or an audit that fits nothing."""
    policy = {"scorer": scorer, "decline_if": RULES}
    if kind == "audit":
        classes = {"race": "White", "sex": "Male"}
        return fairveil.audit(data, classes=classes, threshold=0.75, resamples=100, **policy)
    source = {"file" if isinstance(data, str) else "data": data}
    population = {"derived": FORMULAS, "mutable": [], "score_kind": "probability"}
    scenario = {
        "population": ROLES | source | population,
        "decision_maker": policy | {"thresholds": {"none": 0.75}, "economics": ECONOMICS},
    }
    return fairveil.run(scenario, rounds=1, replicates=1, regimes=["unconstrained"])


get_file_result = cache(build_result)


def save_original(kind):
    """Save the result of the unchanged input files as `original`, and return it."""
    get_file_result(kind).save("original")
    return get_file_result(kind)


def repeat_result(kind, directory="original", **changes):
    return getattr(fairveil, kind)(directory, **changes).record["repetition"]


@pytest.fixture(scope="module")
def tmp_path(tmp_path_factory):
    """One working directory for all tests, since a record names its inputs by absolute path."""
    return tmp_path_factory.mktemp("repetition")


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    """Restore the inputs, delete the last test's results, and skip the slow HTML reports."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fairveil.reporting.run.report.render_report", lambda result: "")
    monkeypatch.setattr("fairveil.auditing.report.render_html", lambda result: "")
    for name in ("original", "results"):
        shutil.rmtree(name, ignore_errors=True)
    TABLE.to_csv("table.csv", index=False)
    MODEL.booster_.save_model("model.txt")


@KINDS
def test_a_record_identifies_its_model_and_repeats_exactly(kind, command):
    record = save_original(kind).record
    (model,) = record["models"].values()
    assert model["file_sha256"] == hashlib.sha256(Path("model.txt").read_bytes()).hexdigest()
    assert model["versions"] == {"lightgbm": lightgbm.__version__}
    assert IMPORT_DATE <= record["date"] <= datetime.now(UTC).date().isoformat()

    status, output, _ = command(kind, "original")
    assert status == 0 and "numbers are the same." in output
    assert "Unchanged: the data, the model's file and the versions." in output
    repeated = Path("results/original-repeated")
    for path in Path("original").glob("*.csv"):
        assert (repeated / path.name).read_bytes() == path.read_bytes()
    assert fairveil.load(repeated).record["repetition"]["is_same"]
    assert command(kind, "original", "--out", "original")[0] == 2


@KINDS
def test_a_changed_model_is_named_and_the_data_are_not(kind):
    save_original(kind)
    OTHER_MODEL.booster_.save_model("model.txt")
    repetition = repeat_result(kind)
    assert repetition["changes"] == ["The model's file has changed."]
    assert "the data" in repetition["unchanged"] and not repetition["is_same"]


@KINDS
def test_changed_data_are_named_and_the_model_is_not(kind):
    save_original(kind)
    TABLE[:-20].to_csv("table.csv", index=False)
    repetition = repeat_result(kind)
    assert repetition["changes"] == ["The data have changed: the rows, as read, differ."]
    assert "the model's file" in repetition["unchanged"] and not repetition["is_same"]


def test_an_audits_hash_covers_its_classes():
    save_original("audit")
    TABLE.assign(sex=TABLE["sex"].to_numpy()[::-1]).to_csv("table.csv", index=False)
    assert "the data" not in repeat_result("audit")["unchanged"]


@KINDS
def test_moved_files_are_requested_together_and_recognised(kind, command):
    save_original(kind)
    shutil.move("table.csv", "new.csv")
    shutil.move("model.txt", "new.txt")
    status, _, error = command(kind, "original")
    assert status == 2 and "table.csv" in error and "model.txt" in error
    status, output, _ = command(kind, "original", *PATH_FLAGS[kind])
    assert status == 0 and "numbers are the same." in output and "has changed" not in output


@KINDS
def test_python_objects_are_requested_and_compared_by_their_scores(kind):
    build_result(kind, TABLE, MODEL).save("original")
    with pytest.raises(fairveil.InputError, match="was a DataFrame") as error:
        repeat_result(kind)
    assert "LGBMClassifier> was given from Python" in str(error.value)
    key = "scorer" if kind == "audit" else "decision_maker.scorer"
    repetition = repeat_result(kind, data=TABLE, **{key: MODEL})
    assert repetition["is_same"] and repetition["changes"] == []
    repetition = repeat_result(kind, data=TABLE, **{key: OTHER_MODEL})
    assert repetition["changes"] == ["The model's scores have changed."]


def test_a_changed_library_version_is_named():
    save_original("run")
    record = json.loads(Path("original/run.json").read_text())
    record["models"]["decision_maker.scorer"]["versions"]["lightgbm"] = "3.0"
    Path("original/run.json").write_text(json.dumps(record))
    expected = f"Versions: lightgbm 3.0 is now {lightgbm.__version__}."
    assert repeat_result("run")["changes"] == [expected]


def test_edited_numbers_in_the_tables_of_classes_and_drivers_are_found():
    expected = save_original("audit").classes.loc[1, "acceptance"]
    for name, column in (("classes", "acceptance"), ("drivers", "contribution")):
        table = pd.read_csv(f"original/{name}.csv")
        table.loc[1, column] = 7
        table.to_csv(f"original/{name}.csv", index=False, na_rep="NaN")
    repetition = repeat_result("audit")
    (difference,) = repetition["largest_differences"]
    assert repetition["numbers"]["different"] == 2
    assert (difference["original"], difference["repeated"]) == pytest.approx((7, expected))


def test_numbers_are_matched_by_key_and_counted():
    original = pd.DataFrame({"key": list("abcd"), "x": [1, 2, np.nan, 4], "y": [0, 0.5, 0, 0]})
    repeated = pd.DataFrame({"key": list("cba"), "x": [np.nan, 2, 1], "y": [0, 0.25, np.nan]})
    comparison = compare_numbers({"table": original}, {"table": repeated}, ["key"])
    assert comparison["numbers"] == {"compared": 6, "different": 2, "missing": 2}
    assert not comparison["is_same"]


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_older_runs_are_repeated(name):
    repetition = repeat_result("run", DATA / name, **{"population.file": DATA / "six.csv"})
    assert repetition["original_date"] is None and repetition["numbers"]["compared"] > 100
    assert "the data" in repetition["unchanged"] and repetition["is_same"]
    assert "fairveil 0." in " ".join(repetition["changes"])


def test_a_run_of_format_3_is_repeated():
    make_loans(400).to_csv("loans.csv", index=False)
    repetition = repeat_result("run", DATA / "format-3")
    assert "the data" in repetition["unchanged"] and repetition["numbers"]["missing"] == 0


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [("run", "audit-format-2", "holds an audit"), ("audit", "study-format-1", "holds a study")],
)
def test_another_kind_of_result_is_refused(kind, name, message):
    with pytest.raises(fairveil.InputError, match=message):
        repeat_result(kind, DATA / name)
