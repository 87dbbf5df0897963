"""Stored runs and audits, against the figures of the release that wrote them."""

import json

import pandas as pd
import pytest
from builders import DATA

import fairveil


@pytest.mark.parametrize("name", ["format-3", "format-4"])
def test_a_stored_run_gives_its_intervals_and_can_be_saved_again(tmp_path, name):
    fairveil.load(DATA / name).save(tmp_path / "run")
    expected = pd.read_csv(DATA / name / "expected-differences.csv")
    actual = fairveil.load(tmp_path / "run").differences()
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, check_categorical=False)


def test_a_run_of_format_4_recognises_its_table_and_model(monkeypatch):
    monkeypatch.chdir(DATA / "format-4")
    repetition = fairveil.run(".", replicates=1, regimes=["unconstrained"]).record["repetition"]
    assert {"the data", "the model's file"} <= set(repetition["unchanged"])


def test_an_audit_of_format_2_gives_its_verdicts_and_can_be_saved_again(tmp_path):
    fairveil.load(DATA / "audit-format-2").save(tmp_path / "audit")
    expected = json.loads((DATA / "audit-format-2/expected.json").read_text())
    audit = fairveil.load(tmp_path / "audit")
    assert audit.four_fifths == expected["four_fifths"]
    assert audit.alternative_is_better == expected["alternative_is_better"]
    assert audit.comparison()["dp_gap"].to_dict() == pytest.approx(expected["dp_gap"])


def test_an_audit_of_format_3_gives_its_verdicts_and_is_saved_whole(tmp_path):
    source = DATA / "audit-format-3"
    fairveil.load(source).save(tmp_path)
    expected, audit = json.loads((source / "expected.json").read_text()), fairveil.load(tmp_path)
    assert audit.four_fifths == expected["four_fifths"]
    assert audit.alternative_verdict == expected["alternative_verdict"]
    assert audit.comparison()["profit"].to_dict() == pytest.approx(expected["profit"])
    ratios = audit.get_paired_results().classes.query("group == 'Female'").set_index("method")
    assert ratios["ratio"].to_dict() == pytest.approx(expected["female_ratio"])
    assert audit.record == json.loads((source / "audit.json").read_text("utf-8"))
    for path in source.iterdir():
        if path.suffix != ".json":
            assert (tmp_path / path.name).read_text("utf-8") == path.read_text("utf-8"), path.name
    assert audit.plot("drivers").data


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_audit_has_no_classes_or_drivers(version):
    audit = fairveil.load(DATA / f"audit-format-{version}")
    assert audit.classes.empty and audit.drivers.empty
    with pytest.raises(fairveil.InputError, match="drivers"):
        audit.plot("drivers")
