"""The bundled `lender` scenario and the policy's flags, against pandas on the exported files."""

import json
import re
import shlex
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
from builders import ROOT

import fairveil
from fairveil.export import export_inputs
from fairveil.reporting.today import describe_today
from fairveil.scenarios.generated_mortgages import fit_lender_model

FILE_NAMES = "generated-mortgages.csv", "lender-model.txt"


@pytest.fixture(scope="module")
def exported_paths(tmp_path_factory):
    return export_inputs("lender", tmp_path_factory.mktemp("exported"), overwrite=False)


@pytest.fixture(scope="module")
def applications(exported_paths):
    """The exported table, with LightGBM's predictions and the policy's decisions and profits."""
    table, model = pd.read_csv(exported_paths[0]), lightgbm.Booster(model_file=exported_paths[1])
    table["p"] = model.predict(table[model.feature_name()])
    table["accepted"] = table.eval("p >= 0.85 and not (dti > 0.5 or ltv > 0.97)")
    table["bad"] = table["repaid"] == "no"
    table["profit"] = table["accepted"] * table["loan_amount"] * np.where(table["bad"], -0.35, 0.06)
    return table


def test_today_equals_pandas(applications):
    result = fairveil.run("lender", replicates=4, population={"mutable": []})
    today = result.record["today"]  # in which the rotated splits have covered every row
    assert today["measures"]["acceptance"] == pytest.approx(applications["accepted"].mean())
    assert today["measures"]["profit"] == pytest.approx(applications["profit"].mean())
    bad_rate = applications.query("accepted")["bad"].mean()
    assert today["measures"]["bad_rate"] == pytest.approx(bad_rate)
    rates = applications.groupby("race")["accepted"].mean()
    assert today["groups"]["acceptance"] == pytest.approx(rates.to_dict())
    assert today["impact_ratio"][0] == pytest.approx(rates["Black"] / rates["White"])


def test_round_0_equals_pandas_in_a_record_from_another_installation(applications, tmp_path):
    changes = {"population.mutable": [], "population.where": "years_employed == 6"}
    result = fairveil.run("lender", out=tmp_path, replicates=1, trace={"features": True}, **changes)
    agents = result.agents.query("round == 0").rename(columns=lambda name: name.removeprefix("x_"))
    keys = ["credit_score", "income", "monthly_debt", "loan_amount", "property_value"]
    rows = applications.merge(agents[keys].astype(int), validate="m:1")
    actual = result.rounds.query("round == 0").iloc[0]
    assert len(rows) == len(agents) > 100
    assert actual["acceptance"] == pytest.approx(rows["accepted"].mean())
    assert actual["bad_rate"] == pytest.approx(rows.query("accepted")["bad"].mean())
    assert actual["profit"] == pytest.approx(rows["profit"].mean(), rel=1e-5)

    # A record from another installation names the bundled model by that installation's path.
    record = json.loads((tmp_path / "run.json").read_text())
    record["scenario"]["decision_maker"]["scorer"] = r"C:\old\scenarios\bundled\lender-model.txt"
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert fairveil.run(tmp_path).record["repetition"]["is_same"]


def test_the_tutorials_commands_write_the_bundled_policy(command):
    page = (ROOT / "docs/lender.md").read_text("utf-8").replace("\\\n", "")
    for line in re.findall(r"^fairveil ((?:export|init) .*)", page, re.MULTILINE):
        assert command(*shlex.split(line))[0] == 0
    actual, expected = map(fairveil.load_scenario, ("policy.yaml", "lender"))
    for key in ("thresholds", "decline_if", "economics"):
        assert getattr(actual.decision_maker, key) == getattr(expected.decision_maker, key)
    for key in ("derived", "classes", "score_kind"):
        assert getattr(actual.population, key) == getattr(expected.population, key)


def test_the_bundled_model_is_reproducible(applications):
    model = fit_lender_model()
    predictions = model.predict(applications[model.feature_name()])
    assert np.abs(predictions - applications["p"]).mean() < 1e-3


def test_export_replaces_no_file_unasked(command):
    assert command("export", "lender")[1] == f"Wrote {' and '.join(FILE_NAMES)}.\n"
    Path(FILE_NAMES[0]).unlink()
    Path(FILE_NAMES[1]).write_text("mine")
    assert command("export", "lender")[0] == 2
    assert Path(FILE_NAMES[1]).read_text() == "mine" and not Path(FILE_NAMES[0]).exists()
    assert command("export", "lender", "--overwrite")[0] == 0
    assert Path(FILE_NAMES[1]).read_text().startswith("tree")
    assert "no table to write" in command("export", "gaussian")[2]


@pytest.mark.usefixtures("no_alternative_search")
def test_the_audits_policy_flags_give_the_figures_of_pandas(command, applications, exported_paths):
    rows = applications[:400]
    rows.iloc[:, :12].drop(columns="dti").to_csv("table.csv", index=False)
    status, _, error = command(
        "audit", "table.csv", "--label", "repaid", "--favourable", "yes", "--out", "out",
        "--scorer", exported_paths[1], "--threshold", 0.85, "--monotone", "income=up",
        "--class", "race=White", "--class", "age >= 62=false",
        "--derived", "dti=12 * monthly_debt / income",
        "--decline-if", "dti > 0.5", "--decline-if", "ltv > 0.97",
        "--exposure", "loan_amount", "--gain", 0.06, "--loss", 0.35,
        "--set", "folds=0", "--set", "resamples=100",
    )  # fmt: skip
    assert (status, error) == (0, "")
    audit = fairveil.load("out")
    assert audit.record["settings"]["monotone"] == {"income": "up"}
    rates = audit.classes.query("method == 'baseline'").set_index("group")["acceptance"]
    expected = rows.groupby("race")["accepted"].mean()
    assert rates[expected.index].to_dict() == pytest.approx(expected.to_dict())
    assert rates.iloc[-1] == pytest.approx(rows.query("age >= 62")["accepted"].mean())
    assert audit.summary().loc["baseline", "profit"] == pytest.approx(rows["profit"].mean())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--class", "race"), "--class race: write it as in race=White"),
        (("--derived", "a=income", "--derived", "a=ltv"), "--derived: give 'a' once"),
        (("--gain", "0.1"), "--gain: give both --gain and --loss"),
        (("--decline-if", "fico < 600"), "--decline-if: "),
    ],
)
def test_an_invalid_policy_flag_is_named(command, flags, message):
    status, _, error = command("audit", "lender", *flags)
    assert status == 2 and error.startswith(f"Error: {message}")


def test_a_run_names_a_failing_class_that_it_does_not_simulate(applications):
    population = {"mutable": [], "group": "sex"}
    result = fairveil.run("lender", replicates=1, population=population)
    rates = applications.groupby("race")["accepted"].mean()
    ratio = rates["Black"] / rates["White"]
    assert result.record["today"]["four_fifths"] == "pass"
    assert result.record["today"]["other_classes"][0] == pytest.approx(
        {"class": "race", "group": "Black", "ratio": ratio, "verdict": "fail"}
    )
    (paragraph,) = describe_today(result.record["today"], result.record["scenario"]["population"])
    assert f"fails the four-fifths rule for race = Black ({ratio:.3f}). By sex" in paragraph.text


def test_a_percentage_is_refused_as_a_rate():
    with pytest.raises(fairveil.InputError, match=r"Write 35% as 0\.35"):
        fairveil.load_scenario("lender", **{"decision_maker.economics.loss": 35})
