"""The bad rate and profit of runs, against pandas on the user's rows and the submitted ones."""

import re

import numpy as np
import pandas as pd
import pytest
from lending import (
    ECONOMICS,
    FORMULAS,
    INPUTS,
    ROLES,
    RULES,
    find_declined,
    fit_boosted_model,
    make_applications,
)

import fairveil
from fairveil import InputError, StrategicModel
from fairveil.mechanisms.metrics.verdicts import Effect
from fairveil.reporting.document import Paragraph, TextTable
from fairveil.reporting.effects import format_effect
from fairveil.reporting.formatting import format_money
from fairveil.reporting.run.report import build_brief_report, build_full_report

CUT_OFF = 0.75
GAIN, LOSS = ECONOMICS["gain"], ECONOMICS["loss"]
SMALL_RUN = {"rounds": 2, "replicates": 2, "regimes": ["unconstrained"]}


@pytest.fixture(scope="module")
def applications():
    return make_applications(600)


@pytest.fixture(scope="module")
def booster(applications):
    return fit_boosted_model(applications, 10, num_leaves=6)


def make_scenario(table, population=None, **decision_maker):
    """Return a scenario with economics, in which the loan and the income can change."""
    return {
        "population": {"data": table, "mutable": ["loan", "income"], "derived": {}}
        | ROLES
        | (population or {}),
        "decision_maker": {"economics": ECONOMICS, "mechanism": "none"} | decision_maker,
    }


def measure_with_pandas(rows, exposure="loan"):
    """Return the bad rate and profit of `rows`, from `accepted`, `repaid` and any `weight`."""
    weights = rows.get("weight", pd.Series(1, rows.index))
    returns = rows.eval(exposure) * np.where(rows["repaid"] == 1, GAIN, -LOSS)
    accepted = weights * rows["accepted"]
    return {
        "bad_rate": accepted[rows["repaid"] == 0].sum() / accepted.sum(),
        "profit": (accepted * returns).sum() / weights.sum(),
    }


def render_text(blocks):
    """Return the paragraphs and tables among `blocks` as one line."""
    return " ".join(repr(block) for block in blocks if isinstance(block, Paragraph | TextTable))


def read_submissions(model):
    """Return the rows that the agents of `model` submitted, with decisions and qualification."""
    applicants = model.applicants
    rows = applicants.action_model.get_submitted_features(np.arange(applicants.size))
    return rows.reset_index(drop=True).assign(
        accepted=applicants.read_column("accepted"), repaid=applicants.read_column("qualified")
    )


@pytest.mark.parametrize("has_missing_labels", [False, True])
def test_today_equals_pandas_on_the_users_rows(applications, booster, has_missing_labels):
    rng = np.random.default_rng(0)
    table = applications.assign(weight=rng.integers(1, 4, len(applications)))
    if has_missing_labels:
        table["repaid"] = table["repaid"].mask(rng.random(len(table)) < 0.2)
    population = {
        "derived": FORMULAS,
        "mutable": [],
        "weight": "weight",
        "score_kind": "probability",
    }
    scenario = make_scenario(
        table, population, scorer=booster, thresholds={"none": CUT_OFF}, decline_if=RULES
    )
    today = fairveil.run(scenario, **SMALL_RUN).record["today"]
    is_passing = booster.predict_proba(table[INPUTS])[:, 1] >= CUT_OFF
    assert (is_passing & find_declined(table)).any()
    table["accepted"] = is_passing & ~find_declined(table)
    rates = table.groupby("race").apply(lambda rows: np.average(rows.accepted, weights=rows.weight))
    assert today["groups"]["acceptance"] == pytest.approx(rates.to_dict())
    assert today["impact_ratio"][0] == pytest.approx(rates.min() / rates.max())
    labelled = table.dropna(subset="repaid")
    for name, expected in measure_with_pandas(labelled).items():
        assert today["measures"][name] == pytest.approx(expected)
    for group, rows in labelled.groupby("race"):
        for name, expected in measure_with_pandas(rows).items():
            assert today["groups"][name][group] == pytest.approx(expected)


def test_today_and_round_zero_equal_pandas_on_the_held_out_rows(applications):
    table = applications.assign(is_test=np.arange(len(applications)) % 2)
    population = {"derived": FORMULAS, "held_out": "is_test == 1", "mutable": []}
    scenario = make_scenario(table, population, decline_if=RULES)
    model = StrategicModel(scenario, "unconstrained", rng=0)
    rows, decision_maker = table[table["is_test"] == 1], model.decision_maker
    thresholds = rows["race"].map(decision_maker.thresholds.loc["none"])
    is_passing = decision_maker.scorer.score(rows) >= thresholds
    expected = measure_with_pandas(rows.assign(accepted=is_passing & ~find_declined(rows)))
    # Without `unconstrained`, today is counted on the host.
    today = fairveil.run(scenario, rounds=1, replicates=1, regimes=["public"]).record["today"]
    for name, value in expected.items():
        assert today["measures"][name] == pytest.approx(value)
        assert model.measures[name] == pytest.approx(value, rel=1e-5)


@pytest.mark.parametrize(
    ("exposure", "mutable", "agents"),
    [
        ("loan", ["loan", "income"], {"carryover": 0.5, "turnover": 0.2}),
        ("at_risk", ["loan", "income"], {"carryover": 0.5}),
        ("loan", ["income"], {"moves": "free", "turnover": 0.2}),
        ("loan", ["income"], {"outcomes": {"success": 0.1, "failure": -0.2}}),
    ],
)
def test_profit_is_at_the_submitted_exposure(applications, exposure, mutable, agents):
    formulas = {"at_risk": "loan * loan / value"} if exposure == "at_risk" else {}
    scenario = make_scenario(
        applications.drop(columns=list(FORMULAS)),
        {"derived": formulas, "mutable": mutable, "size": 1100},
        economics=ECONOMICS | {"exposure": exposure},
    )
    submissions = []
    model = StrategicModel(
        scenario | {"agents": agents, "rounds": 4},
        "unconstrained",
        rng=0,
        observers=[lambda model: submissions.append(read_submissions(model))],
    )
    model.run_model()
    overall, by_group = model.history.compute_measures(), model.history.compute_group_measures([])
    assert (submissions[-1]["loan"] != submissions[0]["loan"]).any() == ("loan" in mutable)
    formula = formulas.get(exposure, exposure)
    for round_index, rows in enumerate(submissions):
        for name, expected in measure_with_pandas(rows, formula).items():
            assert overall[name][round_index] == pytest.approx(expected, rel=1e-4)
        for index, group in enumerate(model.groups):
            for name, expected in measure_with_pandas(rows[rows["race"] == group], formula).items():
                assert by_group[name][round_index, index] == pytest.approx(expected, rel=1e-4)


def test_profit_without_an_exposure_counts_loans():
    economics = {"gain": 200, "loss": 900}
    changes = SMALL_RUN | {"population.size": 500}
    result = fairveil.run("gaussian", decision_maker={"economics": economics}, **changes)
    groups = result.groups
    np.testing.assert_allclose(groups["profit"], groups.eval("(200 * tp - 900 * fp) / size"))
    np.testing.assert_allclose(groups["bad_rate"], 1 - groups["precision"])
    measures = fairveil.run("gaussian", **changes).measures
    assert "bad_rate" in measures and "profit" not in measures


@pytest.mark.parametrize("moves", ["free", "feasible"])
def test_an_edited_exposure_counts_and_is_saved(applications, moves, tmp_path):
    table = applications.drop(columns=list(FORMULAS))
    scenario = make_scenario(table, {"mutable": ["income"]}) | {"agents": {"moves": moves}}
    model = StrategicModel(scenario, "unconstrained", rng=0)
    model.agents[-1].features = {"loan": 7e6, "history": 1e5}
    model.step()
    rows = read_submissions(model)
    assert rows["loan"].max() == 7e6 and rows["accepted"].iloc[-1]
    assert model.measures["profit"] == pytest.approx(measure_with_pandas(rows)["profit"], rel=1e-5)
    model.save(tmp_path / "model.npz")
    loaded = StrategicModel.load(tmp_path / "model.npz", population={"data": table})
    assert loaded.measures == model.measures
    model.step()
    loaded.step()
    assert loaded.measures == model.measures


@pytest.fixture(scope="module")
def lending_scenario(applications):
    table = applications.drop(columns=list(FORMULAS))
    return make_scenario(table, mechanism="dp") | {"rounds": 2, "replicates": 3}


def test_the_answer_says_how_the_bad_rate_and_profit_change(lending_scenario, tmp_path):
    result = fairveil.run(lending_scenario, regimes=["unconstrained", "public"])
    text, today = render_text(build_brief_report(result)), result.record["today"]
    profits = result.rounds.pivot_table("profit", ["regime", "replicate"], "round")
    baseline = profits.xs("unconstrained")
    changes = baseline[[1, 2]].mean(axis=1) - baseline[0]
    effect = result.compare_regimes("unconstrained", "today", "profit")
    assert effect.value == pytest.approx(changes.mean()) and effect.low < effect.value < effect.high
    assert f"profit {today['measures']['profit']:,.0f} per applicant" in text
    assert re.search(r"Against today, .* It .*the bad rate .*profit per applicant .*\d to ", text)
    assert f"{effect.value:+,.0f}" in text and f"±{effect.high - effect.value:,.0f}" in text
    difference = result.differences().set_index("measure").loc["profit", "difference"]
    assert difference == pytest.approx((profits.xs("public")[2] - baseline[2]).mean())
    assert {"bad_rate", "profit"} <= set(result.group_differences()["measure"])
    result.save(tmp_path / "run")
    assert f"{difference:+,.0f}" in (tmp_path / "run/report.html").read_text()
    pd.testing.assert_frame_equal(fairveil.load(tmp_path / "run").summary(), result.summary())


def test_an_unchanged_profit_is_the_same_as_today(lending_scenario):
    changes = {
        "population.mutable": [],
        "decision_maker.noise": 0,
        "decision_maker.mechanism": "none",
    }
    result = fairveil.run(lending_scenario, regimes=["public"], **changes)
    assert result.compare_regimes("public", "today", "profit") == (0, 0, 0)


def test_a_sweep_reports_profit_in_the_cells_that_have_it(lending_scenario):
    sweep = {"decision_maker.economics": [None, ECONOMICS], "agents.improvement": [0, 1]}
    result = fairveil.run(
        lending_scenario, regimes=["public", "private"], replicates=2, sweep=sweep
    )
    profits = result.summary("mean")["profit"].xs("public", level="regime")
    assert profits.isna().tolist() == [True, True, False, False]
    for build_report in (build_brief_report, build_full_report):
        text = render_text(build_report(result))
        assert "Bad rate under public" in text and f"{profits.iloc[-1]:,.0f}" in text


@pytest.mark.parametrize(("objective", "limited"), [("profit", "bad_rate"), ("bad_rate", "profit")])
def test_design_optimises_in_the_right_direction(lending_scenario, objective, limited):
    study = fairveil.design(
        lending_scenario,
        objective=objective,
        gap=limited,
        pool=["none", "eop"],
        replicates=1,
        rounds=1,
    )
    options = study.tables["options"].set_index("publish")
    public = options.loc["everything"]
    if objective == "profit":
        allowed = options[options["bad_rate"] <= public["bad_rate"]]
        best = allowed["profit"].idxmax()
    else:
        allowed = options[options["profit"] >= public["profit"]]
        best = allowed["bad_rate"].idxmin()
    assert options["profit"].nunique() > 2 and study.record["winner"] == best
    assert options.index[options["within_limit"]].equals(allowed.index)
    for _, row in options.iterrows():
        better = options.query("profit > @row.profit and bad_rate < @row.bad_rate")
        assert not (row["on_frontier"] and len(better))
    assert options.loc[
        [options["profit"].idxmax(), options["bad_rate"].idxmin()], "on_frontier"
    ].all()


def test_explore_ranks_the_regimes_by_profit_and_the_bad_rate(lending_scenario):
    study = fairveil.explore(
        lending_scenario,
        points=2,
        objective="bad_rate",
        gap="profit",
        replicates=2,
        regimes=["public", "private"],
    )
    points = study.tables["points"].set_index(["point", "regime"])
    profits, bad_rates = (points[name].unstack() for name in ("profit", "bad_rate"))
    regimes = study.tables["regimes"].set_index("regime")
    assert regimes["regret_gap"].to_dict() == pytest.approx(
        profits.rsub(profits.max(axis=1), axis=0).max().to_dict()
    )
    assert regimes["regret_objective"].to_dict() == pytest.approx(
        bad_rates.sub(bad_rates.min(axis=1), axis=0).max().to_dict()
    )
    text = render_text(study.brief)
    assert "Highest profit" in text and "Lowest bad rate" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"objective": "profit"}, "no profit"),
        ({"objective": "bad_rate", "gap": "bad_rate"}, "objective too"),
        ({"gap": "bad_rate", "limit": 1.5}, "give a share"),
    ],
)
def test_a_study_rejects_an_unusable_criterion(arguments, message):
    with pytest.raises(InputError, match=message):
        fairveil.design("gaussian", **arguments)


def test_money_is_formatted_for_its_size():
    amounts = {
        1234567.8: "1,234,568",
        -99.999: "-100",
        12.345678: "12.35",
        0.012345: "0.0123",
        0: "0.00",
    }
    assert {amount: format_money(amount) for amount in amounts} == amounts
    assert format_effect(Effect(-3.2, -1203.2, 1196.8), "profit") == "-3±1,200"
