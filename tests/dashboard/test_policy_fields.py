"""The dashboard's fields for formulas, decline rules and economics."""

import lending
import numpy as np
import pandas as pd
import pytest

import fairveil
from fairveil.dashboard import run
from fairveil.dashboard.controller import RunController, ScenarioPreset
from fairveil.dashboard.renderer import VIEWS
from fairveil.dashboard.uploads import UploadForm
from fairveil.dashboard.view_request import ViewRequest
from fairveil.dashboard.views.context import ViewContext

RULES_KEY, ECONOMICS_KEY = "decision_maker.decline_if", "decision_maker.economics"
SCENARIO = fairveil.load_scenario(
    "lender", replicates=1, population={"where": "years_employed == 6"}
)


@pytest.fixture(scope="module")
def preset():
    return ScenarioPreset(SCENARIO)


@pytest.fixture
def controller(preset, monkeypatch):
    monkeypatch.setattr(run, "MAX_STEP_SECONDS", np.inf)
    controller = RunController(preset)
    controller.apply_entries({})
    return controller


def test_the_dashboard_plays_lender_as_a_run_does(controller):
    controller.run.run_until(1)
    expected = fairveil.run(SCENARIO).rounds
    assert expected["moved"].max() > 0
    pd.testing.assert_frame_equal(controller.run.collect_results(1).rounds, expected)
    context = ViewContext(controller.preset, controller.run, ViewRequest(round=1))
    assert all(render(context) for name, render in VIEWS.items() if name != "audit")


@pytest.mark.parametrize(
    ("key", "entry", "expected"),
    [
        (RULES_KEY, "[credit_score < 650]", ("credit_score < 650",)),
        (RULES_KEY, "", ()),
        (ECONOMICS_KEY, "{gain: 1, loss: 5}", {"exposure": None, "gain": 1, "loss": 5}),
        (ECONOMICS_KEY, "", None),
        ("population.derived", "{}", {}),
    ],
)
def test_an_entry_replaces_the_whole_setting(controller, key, entry, expected):
    controller.apply_entries({key: entry})
    section, name = key.split(".")
    assert not controller.field_errors
    assert controller.scenario_context.scenario.model_dump()[section][name] == expected


@pytest.mark.parametrize(
    ("key", "entry"),
    [
        (RULES_KEY, "[fico < 600]"),
        (ECONOMICS_KEY, "{gain: 1}"),
        ("population.derived", "{ltv: income / loan_amount}"),
    ],
)
def test_an_invalid_entry_marks_its_field_and_keeps_the_run(controller, key, entry):
    controller.apply_entries({key: entry})
    assert list(controller.field_errors) == [key] and controller.run


def test_an_upload_asks_for_its_formulas():
    form = UploadForm("table.csv", lending.make_applications(300).to_csv(index=False).encode())
    form.apply_entries({"favourable": "1", "group": ["race"], "mutable": ["debt"]})
    assert form.build_preset() is None and "debt / income" in form.field_errors["derived"]
    form.apply_entries({"derived": "{dti: debt / income}"})
    derived = form.build_preset().scenario.population.derived
    assert derived == {"dti": "debt / income"}
