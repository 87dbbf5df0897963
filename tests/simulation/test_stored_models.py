"""Saved models of formats 4 to 7, against the measures of the release that wrote them."""

import json

import pytest
from builders import DATA

from fairveil import StrategicModel

EXPECTED = {
    (version, name): measures
    for version in (4, 5, 6, 7)
    for name, measures in json.loads(
        (DATA / f"model-format-{version}/measures.json").read_text()
    ).items()
}


def select_measures(model, expected):
    """Return the measures of `model` that `expected` has, since later releases add others."""
    return {name: model.measures[name] for name in expected}


@pytest.mark.parametrize(("version", "name"), EXPECTED)
def test_a_stored_model_continues_as_its_release_did(version, name, tmp_path, monkeypatch):
    monkeypatch.chdir(DATA / f"model-format-{version}")
    changes = {"decision_maker": {"scorer": "booster.txt"}} if name == "user-model" else {}
    model = StrategicModel.load(f"{name}.npz", **changes)
    expected = EXPECTED[version, name]["round_3"]
    assert select_measures(model, expected) == pytest.approx(expected, nan_ok=True)
    if version < 7 and model.settings.population.is_table:
        assert model.settings.population.derived == {}
    model.step()
    model.save(tmp_path / "resaved.npz")
    model = StrategicModel.load(tmp_path / "resaved.npz")
    model.run_model()
    # Formats 4 and 5 allowed arbitrarily small changes against tree scorers.
    tolerance = 1e-4 if name == "user-model" else 1e-5
    expected = EXPECTED[version, name]["round_6"]
    assert select_measures(model, expected) == pytest.approx(expected, abs=tolerance, nan_ok=True)


def test_an_identifier_that_a_stored_scorer_takes_is_not_traced(monkeypatch):
    monkeypatch.chdir(DATA / "model-format-4")
    model = StrategicModel.load("inferred-columns.npz", watch=0)
    model.step()
    assert "phone" in model.decision_maker.scorer.inputs
    assert "x_income" in model.trajectories and "x_phone" not in model.trajectories
