"""The status quo (`today`), the groups that a verdict compares, and equivalent regimes."""

import numpy as np
import pandas as pd
import pytest
from builders import extract_text, make_applications, make_loan_scenario
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fairveil
from fairveil.reporting.document import TextTable
from fairveil.reporting.run import report

ROLES = {"label": "repaid", "favourable": "yes", "group": "sex"}
FEATURES = ["income", "savings"]
TABLE = make_applications(2000)
MODEL = make_pipeline(StandardScaler(), LogisticRegression()).fit(TABLE[FEATURES], TABLE["repaid"])
PROBABILITIES = MODEL.predict_proba(TABLE[FEATURES])[:, 1]


def run_user_rule(table=TABLE, population=None, decision_maker=None, **changes):
    population = ROLES | {"mutable": [], "score_kind": "probability"} | (population or {})
    decision_maker = {"scorer": MODEL, "thresholds": {"none": 0.4}} | (decision_maker or {})
    return fairveil.run(
        table, population=population, decision_maker=decision_maker, rounds=2, **changes
    )


def read_first_table(result):
    table = next(
        block for block in report.build_brief_report(result) if isinstance(block, TextTable)
    )
    return pd.DataFrame(table.rows, columns=table.header).drop_duplicates("").set_index("")


@pytest.mark.parametrize("uses_column", [False, True])
@pytest.mark.parametrize(
    ("columns", "keys"),
    [
        ({}, {}),
        ({"is_test": TABLE.index % 3 > 0}, {"held_out": "is_test"}),
        ({"weight": 1 + TABLE.index % 4}, {"weight": "weight"}),
        (
            {"client": TABLE.groupby("sex").cumcount() // 2 * 2 + (TABLE["sex"] == "male")},
            {"person": "client"},
        ),
    ],
)
@pytest.mark.usefixtures("no_alternative_search", "no_audit_diagnostics")
def test_today_equals_the_audit_baseline(columns, keys, uses_column):
    table, scorer = TABLE.assign(**columns), MODEL
    if uses_column:
        table, scorer, keys = table.assign(p=PROBABILITIES), None, keys | {"score": "p"}
    result = run_user_rule(table, keys, {"scorer": scorer}, regimes=["public"], replicates=2)
    audit = fairveil.audit(table, **ROLES, **keys, scorer=scorer, threshold=0.4, folds=0)
    today = result.record["today"]
    assert today["four_fifths"] == audit.four_fifths["baseline"] == "fail"
    assert today["impact_ratio"] == pytest.approx(audit.estimate("baseline", "impact_ratio"))
    assert today["dp_gap"] == pytest.approx(audit.estimate("baseline", "dp_gap").value)
    assert extract_text(report.build_brief_report(result)).startswith("Today, your rule fails")
    assert read_first_table(result).columns[0] == "today"


def test_without_moves_every_regime_equals_today():
    result = run_user_rule(decision_maker={"mechanism": "none"})
    table, is_accepted = read_first_table(result), pd.Series(PROBABILITIES >= 0.4)
    expected = is_accepted.groupby(TABLE["sex"]).mean()
    for group in expected.index:
        rates = table.loc[f"  sex = {group}"].astype(float)
        assert rates.tolist() == pytest.approx([expected[group]] * 6, abs=0.002)
    assert set(table.loc["Four-fifths rule"]) == {"fail"}
    assert result.record["same_as"] == dict.fromkeys(result.regimes, "today")


@pytest.mark.parametrize("regimes", [["unconstrained"], ["rawlsian"]])
def test_today_does_not_depend_on_the_regimes(regimes):
    scenario = make_loan_scenario(size=1000)
    first_round = fairveil.run(scenario).rounds.query("regime == 'unconstrained' and round == 0")
    today = fairveil.run(scenario, regimes=regimes).record["today"]["replicates"]
    for measure in ("acceptance", "welfare", "dp_gap", "eo_gap"):
        assert today[measure] == pytest.approx(first_round[measure].tolist())


def test_without_a_mechanism_regimes_are_equal_and_keep_the_threshold():
    result = run_user_rule(
        population={"mutable": ["income"]}, decision_maker={"mechanism": "none"}, replicates=2
    )
    text = extract_text(report.build_brief_report(result))
    assert "are the same by construction: unconstrained, public, private and rawlsian." in text
    assert "Hiding it" not in text and "Naming only candidates" in text
    thresholds = [
        fit["mechanisms"]["none"]["thresholds"]["female"] for fit in result.record["fits"]
    ]
    assert thresholds == pytest.approx([0.4] * 4)
    differences = result.differences().query("regime == 'rawlsian' and baseline == 'public'")
    assert not differences[["difference", "low", "high"]].to_numpy().any()


@pytest.mark.parametrize("group", ["sex", ["sex", "age < 40"]])
def test_gap_and_ratio_follow_from_the_displayed_rates(group):
    table = read_first_table(
        fairveil.run(make_loan_scenario(make_applications(1500), group=group), replicates=6)
    )
    rates = table.loc["Acceptance":"DP gap"][1:-1].astype(float)
    assert table.loc["DP gap"].astype(float).tolist() == pytest.approx(
        rates.max() - rates.min(), abs=0.0016
    )
    assert table.loc["Impact ratio"].astype(float).tolist() == pytest.approx(
        rates.min() / rates.max(), abs=0.004
    )


def test_sweep_reports_the_gap_of_each_cells_mechanism():
    result = fairveil.run(make_loan_scenario(), sweep={"decision_maker.mechanism": ["dp", "eo"]})
    table, means = read_sweep_table(result), result.summary("mean")
    assert table["dp"] == pytest.approx(means.loc[("dp", "public"), "dp_gap"], abs=0.0005)
    assert table["eo"] == pytest.approx(means.loc[("eo", "public"), "eo_gap"], abs=0.0005)


def read_sweep_table(result):
    table = next(
        block for block in report.build_brief_report(result) if isinstance(block, TextTable)
    )
    assert table.header[1:3] == ["today", "public"]
    return {row[0]: float(row[2]) for row in table.rows}


def make_decisions(name):
    rates = {"female": 0.7, "male": 0.75, name: 0.3}
    sex = np.repeat(list(rates), 1000)
    return pd.DataFrame(
        {"sex": sex, "approved": np.arange(3000) % 100 < 100 * pd.Series(sex).map(rates)}
    )


@pytest.mark.parametrize(
    "name", ["Unknown", "Sex Not Available", "not_provided", "REFUSED", "Prefer not to say"]
)
def test_an_unknown_group_is_shown_but_not_compared(name):
    table = make_decisions(name)
    audit = fairveil.audit(table, group="sex", decision="approved")
    measurement = fairveil.measure(None, table["approved"], table["sex"])
    assert (
        audit.estimate("baseline", "dp_gap").value == pytest.approx(0.05) == measurement["dp_gap"]
    )
    assert audit.four_fifths["baseline"] == measurement.four_fifths == "pass"
    assert name in set(audit.groups["group"]) and measurement.unknown_groups == [name]
    all_groups_audit = fairveil.audit(table, group="sex", decision="approved", unknown_groups=[])
    assert all_groups_audit.four_fifths["baseline"] == "fail"


def test_unknown_groups_must_exist_and_leave_two_compared_groups():
    table = make_decisions("Unknown")
    with pytest.raises(fairveil.InputError, match="no group 'femal'"):
        fairveil.audit(table, group="sex", decision="approved", unknown_groups=["femal"])
    with pytest.raises(fairveil.InputError, match="fewer than two"):
        fairveil.audit(table.query("sex != 'male'"), group="sex", decision="approved")


@pytest.mark.parametrize("enforce", ["thresholds", "scorer"])
def test_an_unknown_group_enters_no_constraint(enforce):
    table = TABLE.assign(sex=TABLE["sex"].mask(TABLE["savings"] < 500, "Unknown"))
    result = fairveil.run(
        make_loan_scenario(table), regimes=["public"], decision_maker={"enforce": enforce}
    )
    rates = result.acceptance().loc["public", "value"]
    assert rates["Unknown"] < rates["female"] - 0.1
    assert result.summary()["dp_gap"].item() < 0.15


def test_audit_verdict_uses_the_specified_group_pair(command):
    make_decisions("other").to_csv("decisions.csv", index=False)
    arguments = ["audit", "decisions.csv", "--group", "sex", "--decision", "approved"]
    _, output, _ = command(*arguments, "--protected", "female", "--reference", "male", "--full")
    text = " ".join(output.split())
    assert "passes the four-fifths rule" in text and "The impact ratio is 0.933" in text
    assert (
        "Disparate impact" not in text
        and "clearly fails the four-fifths rule for sex = other" in text
    )
    assert "The impact ratio is 0.429" in " ".join(
        command(*arguments, "--reference", "female")[1].split()
    )


def test_run_verdict_uses_the_specified_group_pair():
    table = TABLE.assign(sex=TABLE["sex"].mask(TABLE["income"] < 35_000, "other"))
    pair = {"protected": "male", "reference": "female"}
    result = run_user_rule(table, pair, regimes=["unconstrained"])
    rates = pd.Series(PROBABILITIES >= 0.4).groupby(table["sex"]).mean()
    assert result.record["today"]["impact_ratio"][0] == pytest.approx(
        rates["male"] / rates["female"]
    )
    assert result.summary()["impact_ratio"].item() == pytest.approx(
        rates["male"] / rates["female"], abs=0.01
    )
    assert result.four_fifths().item() == "pass"


@pytest.mark.usefixtures("no_alternative_search", "no_audit_diagnostics")
def test_tiny_groups_stay_excluded_when_a_split_leaves_one_large_group():
    names = np.repeat(["large", "medium", "small", "tiny"], [1830, 90, 70, 10])
    table = TABLE.assign(sex=names)
    expected = [True, True, True, False]
    fitted = fairveil.run(make_loan_scenario(table), regimes=["unconstrained"])
    assert fitted.people()["compared"].tolist() == expected
    assert run_user_rule(table, regimes=["unconstrained"]).people()["compared"].tolist() == expected
    audit = fairveil.audit(table, **ROLES, scorer=MODEL, threshold=0.4, folds=0)
    assert (
        audit.get_sample_record("methods")["small_groups"]
        == audit.get_sample_record()["small_groups"]
        == ["tiny"]
    )


def test_a_sweep_names_the_cells_without_a_constraint():
    result = fairveil.run(make_loan_scenario(), sweep={"decision_maker.mechanism": ["none", "dp"]})
    assert "no constraint to hide in 1 cell (with mechanism none)" in extract_text(
        report.build_brief_report(result)
    )
