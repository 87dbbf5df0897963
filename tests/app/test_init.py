import io
import sys
from pathlib import Path

import lending
import numpy as np
import pandas as pd
import pytest
from builders import make_applications

import fairveil

RNG = np.random.default_rng(0)
DENIALS = (
    make_applications(600)
    .rename(columns={"repaid": "deny"})
    .assign(
        race_1=RNG.integers(1, 6, 600),
        census_tract=RNG.integers(6e9, 7e9, 600),
        job_id=RNG.integers(40, size=600),
        phone=RNG.integers(2e9, 9e9, 600),
        past_arrears_amount=RNG.integers(5000, size=600),
        insured=RNG.integers(2, size=600),
        remark=[f"rang on day {n % 40} about the form" for n in range(600)],
    )
)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_without_a_terminal_one_error_names_each_missing_flag(command, tmp_path):
    DENIALS.to_csv("denials.csv", index=False)
    status, _, error = command("init", "denials.csv", "--label", "deny")
    assert status == 2 and not (tmp_path / "denials.yaml").exists()
    assert "--favourable: name the value of 'deny'" in error
    assert "--group: name the column with the groups. It could be 'sex', 'race_1'." in error


def test_in_a_terminal_init_prompts_and_proposes_conservative_roles(command, monkeypatch):
    DENIALS.to_csv("denials.csv")
    monkeypatch.setattr(sys, "stdin", Terminal("no\nsex\nlogistic\nnone\n"))
    status, output, _ = command("init", "denials.csv")
    population = fairveil.load_scenario("denials.yaml").population
    assert status == 0 and "good for the applicant (no, yes)" in output
    assert (population.label, population.favourable, population.group) == ("deny", "no", ("sex",))
    assert list(population.mutable) == ["income", "savings"]
    assert population.sensitive == ("age", "race_1")
    incomes = pd.read_csv("denials.csv")["income"]
    limits = population.feature_constraints["income"]
    assert (limits.min, limits.max, limits.step) == (
        incomes.min(),
        incomes.max(),
        not (incomes % 1).any(),
    )
    assert population.drop == ("census_tract", "job_id", "phone", "remark")


@pytest.mark.parametrize("rows", [15, 600])
def test_init_reports_when_no_feature_is_mutable(command, rows):
    DENIALS[:rows][["sex", "age", "deny", "remark"]].to_csv("few.csv", index=False)
    status, output, _ = command("init", "few.csv", "--favourable", "no")
    population = fairveil.load_scenario("few.yaml").population
    assert status == 0 and "Nobody can move" in " ".join(output.split())
    assert (population.mutable, population.drop) == ((), ("remark",))


@pytest.mark.usefixtures("no_alternative_search", "no_audit_diagnostics")
def test_file_options_are_stored_in_the_scenario(command):
    frame = make_applications(600).astype(object)
    frame.loc[::50, "savings"] = "Exempt"
    frame.to_csv("bare.csv", index=False, header=False)
    assert "--set 'columns=" in command("init", "bare.csv")[2]
    options = "--favourable", "yes", "--set", f"columns={list(frame)}", "--where", "age >= 30"
    assert """--set 'missing=["Exempt"]'""" in command("init", "bare.csv", *options)[2]
    assert command("init", "bare.csv", *options, "--set", "missing=[Exempt]")[0] == 0
    audit = fairveil.audit("bare.yaml", folds=0)
    assert audit.record["rows"]["all"] == (frame["age"] >= 30).sum()


MORTGAGES = lending.make_applications(200)
MORTGAGE_FLAGS = "--favourable", "1", "--group", "race"
SHORT_RUN = {"rounds": 1, "replicates": 1, "regimes": ["unconstrained"]}
IMMOBILE = {"agents.policy": "never"}


def test_init_proposes_formulas_and_makes_only_their_inputs_mutable(command):
    MORTGAGES.to_csv("mortgages.csv", index=False)
    status, output, _ = command("init", "mortgages.csv", *MORTGAGE_FLAGS)
    scenario = fairveil.load_scenario("mortgages.yaml")
    assert status == 0 and "derived: debt / income" in output
    assert scenario.population.derived == lending.FORMULAS
    assert list(scenario.population.mutable) == ["income", "debt"]
    assert not scenario.decision_maker.thresholds
    assert "# thresholds: {none: 0.8}  # FILL IN" in Path("mortgages.yaml").read_text()


def test_init_asks_for_the_model_and_threshold_that_decide_today(command, monkeypatch):
    MORTGAGES.to_csv("mortgages.csv", index=False)
    model = lending.fit_boosted_model(MORTGAGES, 5)
    model.booster_.save_model("model.txt")
    Path("scenarios").mkdir()
    monkeypatch.setattr(sys, "stdin", Terminal("model.txt\n0.75\n"))
    flags = "--set", "decline_if=[dti > 0.5, ltv > 1]", "--out", "scenarios/a.yaml"
    assert command("init", "mortgages.csv", *MORTGAGE_FLAGS, *flags)[0] == 0
    assert "scorer: ../model.txt" in Path("scenarios/a.yaml").read_text()
    result = fairveil.run("scenarios/a.yaml", **SHORT_RUN | {"replicates": 4}, **IMMOBILE)
    is_accepted = model.predict_proba(MORTGAGES[lending.INPUTS])[:, 1] >= 0.75
    expected = (is_accepted & ~lending.find_declined(MORTGAGES)).mean()
    assert result.record["today"]["measures"]["acceptance"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("table", "flags", "omitted"),
    [
        (MORTGAGES.assign(dti=MORTGAGES["dti"].clip(upper=0.58)), (), "dti"),
        (MORTGAGES, ("--set", "mutable=[dti]"), "dti"),
    ],
    ids=["capped", "mutable"],
)
def test_a_formula_that_cannot_be_declared_is_a_warning(command, table, flags, omitted):
    table.to_csv("mortgages.csv", index=False)
    status, output, _ = command("init", "mortgages.csv", *MORTGAGE_FLAGS, *flags)
    assert status == 0 and "Warning: In this table dti = debt / income" in " ".join(output.split())
    assert omitted not in fairveil.load_scenario("mortgages.yaml").population.derived
    assert len(fairveil.run("mortgages.yaml", **SHORT_RUN).rounds) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--threshold", "80"), "--threshold: 80.0 is not a probability"),
        (("--scorer", "absent.txt"), "--scorer"),
        (("--set", "decline_if=[fico < 600]"), "fico"),
    ],
)
def test_init_writes_nothing_for_an_invalid_policy(command, flags, message):
    MORTGAGES.to_csv("mortgages.csv", index=False)
    status, _, error = command("init", "mortgages.csv", *MORTGAGE_FLAGS, *flags)
    assert status == 2 and message in error and not Path("mortgages.yaml").exists()


def test_init_takes_a_risk_model_and_a_comparison_as_the_decision(command):
    model = lending.fit_boosted_model(MORTGAGES.assign(repaid=1 - MORTGAGES["repaid"]), 5)
    model.booster_.save_model("risk.txt")
    is_accepted = model.predict_proba(MORTGAGES[lending.INPUTS])[:, 1] <= 0.25
    table = MORTGAGES.assign(approved=is_accepted).replace({"approved": {True: "A", False: "D"}})
    table.to_csv("mortgages.csv", index=False)
    flags = "--scorer", "risk.txt", "--threshold", 0.25, "--label", "repaid"
    settings = "--set", "higher_is=worse", "--set", "decision=approved == A"
    assert command("init", "mortgages.csv", *MORTGAGE_FLAGS, *flags, *settings)[0] == 0
    today = fairveil.run("mortgages.yaml", **SHORT_RUN, **IMMOBILE).record["today"]
    assert today["measures"]["acceptance"] == pytest.approx(is_accepted.mean())
