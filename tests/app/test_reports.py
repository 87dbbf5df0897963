"""Report text against the underlying values, and layout in a terminal, on a phone and in print."""

import re
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import yaml
from builders import (
    LOAN_ROLES,
    extract_text,
    make_branch_applications,
    make_loan_scenario,
    make_loans,
)

import fairveil
from fairveil.auditing import report as audit_report
from fairveil.mechanisms.metrics.verdicts import Effect
from fairveil.reporting.document import Chart, TextTable
from fairveil.reporting.effects import format_effect
from fairveil.reporting.run import report
from fairveil.reporting.run.conclusion import judge_withholding
from fairveil.reporting.sweep import figures as sweep_figures
from fairveil.studies import disclosure_report
from fairveil.studies.replication import hypotheses

# Offsets of three replicates, which give an interval of about ±0.0004.
JITTER = np.array([-1, 0, 1]) * 1e-4


@cache
def run_base_scenario():
    return fairveil.run(make_loan_scenario(), replicates=3, regimes="public,private")


def inflate_group_sizes(record):
    """Return a run's record with groups so large that the rule of three adds nothing."""
    groups = {
        name: group_record | {"effective": 1e9} for name, group_record in record["groups"].items()
    }
    return record | {"groups": groups}


def make_result(gap, welfare, jitter_scale=1):
    """Return a run in which `private` differs from `public` by `gap` and `welfare`."""
    base = run_base_scenario()
    rounds = base.rounds.copy()
    is_private, jitter = rounds["regime"] == "private", jitter_scale * JITTER[rounds["replicate"]]
    rounds["dp_gap"] = 0.2 + is_private * (gap + jitter)
    rounds["welfare"] = 0.4 + is_private * (welfare + jitter)
    return replace(base, rounds=rounds, record=inflate_group_sizes(base.record))


@pytest.mark.parametrize(
    ("gap", "welfare", "jitter_scale", "verdict", "detail"),
    [
        (
            -0.05,
            0,
            1,
            "Holding the constraint back does better",
            "lowers the DP gap by 5.0 points, and has a negligible",
        ),
        (
            0.05,
            -0.003,
            1,
            "Publishing the constraint does better",
            "and lowers welfare by 0.30 points",
        ),
        (-0.05, -0.02, 1, "Whether to publish the constraint is a trade-off", "welfare by 2.0"),
        (
            0,
            0,
            1,
            "Whether you publish the constraint hardly",
            "a negligible effect on the DP gap and welfare",
        ),
        (
            0.0008,
            0,
            1,
            "Whether you publish the constraint hardly",
            "raises the DP gap by 0.080 points",
        ),
        (-0.05, 0, 400, "This run cannot tell", "on the DP gap (-20.0 to 10.0 points) and welfare"),
        (np.nan, 0, 1, "This run cannot tell", "has an undefined effect on the DP gap"),
    ],
)
def test_run_verdict_follows_from_the_intervals(gap, welfare, jitter_scale, verdict, detail):
    _, first, second, *_ = report.build_brief_report(make_result(gap, welfare, jitter_scale))
    assert first.text.startswith(verdict) and detail in second.text


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("gap", "welfare"), [(-0.028, -0.0019), (0.0099, 0.003), (np.nan, 0.003)])
def test_no_regime_wins_while_an_interval_includes_an_opposing_difference(gap, welfare, sign):
    _, first, *_ = report.build_brief_report(make_result(sign * gap, sign * welfare))
    assert "matters, and may be a trade-off" in first.text


def test_gap_in_favour_of_the_protected_group_is_reported():
    key = "agents.cost.by_group.female"
    result = fairveil.run(
        make_loan_scenario(), replicates=3, regimes="public,private", sweep={key: [1, 2]}
    )
    signed = np.where(result.rounds[key] == 1, 0.04, -0.04) + JITTER[result.rounds["replicate"]]
    result = replace(result, rounds=result.rounds.assign(dp_signed=signed))
    sentence = "Under public, sex = female is accepted more often than sex = male"
    assert f"{sentence} in 1 cell (with by_group.female 1)." in extract_text(
        report.build_brief_report(result)
    )
    texts = [extract_text(report.build_brief_report(result.at({key: value}))) for value in (1, 2)]
    assert f"{sentence}." in texts[0] and sentence not in texts[1]


def test_one_replicate_is_always_inconclusive():
    text = extract_text(report.build_brief_report(fairveil.run("reversal", replicates=1, rounds=2)))
    assert "This run cannot tell" in text and "seems to lower" in text
    assert not re.search(r"\b(lowers|raises)\b", text)


def test_significant_difference_is_never_rounded_to_zero():
    assert format_effect(Effect(0.00016, 0.00012, 0.0002)) == "+0.00016±0.00004"
    assert format_effect(Effect(0.00016, -0.001, 0.0013)) == "+0.000±0.001"


def test_group_differences_match_agent_traces():
    result = fairveil.run(make_loan_scenario(), replicates=3, trace={"agents": "all"})
    last_round = result.agents.query("round == 3").set_index(
        ["regime", "replicate", "group", "agent"]
    )
    before, after = (last_round.loc[name, "accepted"] for name in ("unconstrained", "public"))
    differences = (
        result.group_differences().query("regime == 'public'").set_index(["measure", "group"])
    )
    for name, mask in (("newly_accepted", after & ~before), ("newly_rejected", before & ~after)):
        shares = mask.groupby(["group", "replicate"]).mean().groupby("group")
        assert differences.loc[name, "difference"].tolist() == pytest.approx(shares.mean().tolist())
        margins = differences.loc[name].eval("high - difference")
        effective_sizes = result.people()["effective"] * (1 - 0.7**3) / 0.3
        expected = np.hypot(4.303 * shares.std() * np.sqrt(1 / 3 + 1), 3 / effective_sizes)
        assert margins.tolist() == pytest.approx(expected.tolist(), rel=1e-3)
    welfare_gains = np.subtract(
        *(
            result.get_trajectories(r, "welfare", "female")[:, 1:]
            for r in ("public", "unconstrained")
        )
    )
    assert differences.loc[("welfare", "female"), "difference"] == pytest.approx(
        welfare_gains.mean()
    )
    assert differences.loc["newly_accepted", "difference"].any()


def test_report_names_its_subject_and_overrides_clear_a_stale_description():
    frame = make_loans().assign(afam=lambda rows: rows["sex"].map({"female": "yes", "male": "no"}))
    text = extract_text(
        report.build_brief_report(fairveil.run(make_loan_scenario(frame, group="afam", drop="sex")))
    )
    assert (
        "For afam = yes, it" in text and "by afam. Favourable: repaid = yes. Model: a log" in text
    )
    assert "by sex" in fairveil.load_scenario("adult", rounds=3, population={"size": 9}).description
    assert not fairveil.load_scenario("adult", **{"population.group": "race"}).description


def test_sweep_marks_and_locates_significant_cells():
    sweep = {"agents.cost.by_group.female": [1, 2], "agents.belief.leak.female": [0, 0.5, 1]}
    result = fairveil.run(make_loan_scenario(), replicates=3, regimes="public,private", sweep=sweep)
    result.record["cells"] = list(map(inflate_group_sizes, result.record["cells"]))
    rounds, (cost, leak) = result.rounds.copy(), sweep
    effect = np.select(
        [rounds[leak] == 0, (rounds[leak] == 1) & (rounds[cost] == 2)], [-0.05, 0.05]
    )
    is_noisy = rounds[leak] == 0.5
    difference = effect + is_noisy * 0.05 + JITTER[rounds["replicate"]] * np.where(is_noisy, 900, 1)
    rounds["dp_gap"], rounds["welfare"] = 0.2 + (rounds["regime"] == "private") * difference, 0.4
    _, *blocks = report.build_brief_report(replace(result, rounds=rounds))
    assert blocks[0].text.endswith(
        "back does better in 2 cells (all with leak.female 0), publishing does better in 1 cell "
        "(with by_group.female 2 and leak.female 1), this run cannot tell in 2 cells (all with "
        "leak.female 0.5) and it hardly matters in 1 cell (with by_group.female 1 and "
        "leak.female 1)."
    )
    assert blocks[1].text == (
        "Against public, private has a lower DP gap in 2 cells (all with leak.female 0); a "
        "higher DP gap in 1 cell (with by_group.female 2 and leak.female 1)."
    )
    table = next(block for block in blocks if isinstance(block, TextTable))
    assert [row[-1] for row in table.rows[:3]] == ["-0.050*", "+0.050 ", "+0.000 "]

    rounds["dp_gap"] = rounds["dp_gap"].where(is_noisy, 0.2)
    _, verdict, detail, *_ = report.build_brief_report(replace(result, rounds=rounds))
    assert verdict.text.startswith("No cell shows that publishing the constraint matters")
    assert verdict.text.endswith("That does not change with by_group.female.")
    assert detail.text == "Against public, private has an inconclusive effect."


def test_failed_cell_is_counted_and_its_level_is_excluded_from_marginal_means():
    sweep = {"decision_maker.proxy_cut": [0.001, 0.5], "population.drop": [[], ["age", "region"]]}
    frame = make_loans(3000)
    result = fairveil.run(make_loan_scenario(frame), regimes="public,rawlsian", sweep=sweep)
    assert (
        "A sweep of 4 cells" in extract_text(report.build_brief_report(result))
        and len(result.failures) == 1
    )
    expected = result.summary("mean").xs(("[]", "public"), level=(1, 2))["welfare"]
    means = sweep_figures.estimate_levels(result, ["welfare"])
    traces = sweep_figures.plot_level_lines(result, "decision_maker.proxy_cut", means)["data"]
    assert traces[1]["y"].tolist() == pytest.approx(expected.tolist())


def test_two_groups_have_one_interval_for_their_ratio():
    audit = fairveil.audit("german", folds=0)
    assert audit.estimate("baseline", "impact_ratio") == pytest.approx(
        audit.estimate("baseline", "disparate_impact")
    )
    headings = [
        heading
        for block in audit_report.build_full_report(audit)
        for heading in getattr(block, "header", ())
    ]
    assert "Impact ratio" in headings and "Disparate impact" not in headings


def test_audit_report_names_its_constraint_and_any_levelling_down():
    audit = fairveil.audit("german", folds=0, constraint="eo")
    groups = audit.groups.copy()
    groups.loc[groups["metric"] == "tpr_change", ["value", "low", "high"]] = 0, -0.05, 0.05

    def render_text(female):
        for metric, before in (("tpr", 0), ("tpr_change", 0.8)):
            rows = (groups["metric"] == metric) & (groups["method"] == "thresholds")
            values = np.where(groups["group"][rows] == "male", 0.6, female) - before
            groups.loc[rows, ["value", "low", "high"]] = values[:, None] + [0, -0.05, 0.05]
        return extract_text(audit_report.build_brief_report(replace(audit, groups=groups)))

    assert "falls for sex = male, from 80.0% to 60.0% under thresholds. Levelling" in render_text(
        0.8
    )
    assert "Levelling" not in render_text(
        0.9
    ) and "eo, which holds the EO gap within 0.05" in render_text(0.9)


@pytest.mark.parametrize(
    ("welfare", "gap", "advice"),
    [
        (0.02, 0, "Publish the candidates dp and eo."),
        (-0.02, 0.05, "Publish everything: on new people"),
        (0, 0, "It hardly matters whether you publish everything or"),
        (-0.0015, 0.0095, "This study cannot tell whether"),
        (0.02, 0.05, "Whether to publish everything or the candidates dp and eo is a trade-off"),
    ],
)
def test_design_recommendation_agrees_with_its_table(welfare, gap, advice):
    rows = [
        (name, measure, 0.5, 0.4, 0.6, difference, difference - 0.001, difference + 0.001)
        for name in ("dp, eo", "everything", "nothing")
        for measure, difference in (("welfare", welfare), ("dp_gap", gap), ("worst_off", 0))
    ]
    columns = ["value", "low", "high", "less_public", "less_public_low", "less_public_high"]
    confirmation = pd.DataFrame(rows, columns=["publish", "measure", *columns])
    options = pd.DataFrame({"publish": ["dp, eo"], "within_limit": True, "worst_off_group": "a"})
    record = {
        "winner": "dp, eo",
        "rival": "everything",
        "behind_the_veil": "dp, eo",
        "gap": "dp_gap",
    }
    record |= {
        "objective": "welfare",
        "limit": None,
        "bound": 0.1,
        "points": None,
        "settings": {"population": {}},
    }
    record["standings"] = disclosure_report.judge_options(
        confirmation, {"dp, eo"}, "dp_gap", "welfare"
    )
    sentences = disclosure_report._describe_recommendation(options, confirmation, record)
    assert sentences[0].startswith(advice) and sum(line.count("Publish") for line in sentences) <= 1


def test_confirmation_measures_the_reported_worst_off_group():
    frame = make_branch_applications(6).assign(
        test=lambda rows: np.where(rows.index % 3, "no", "yes")
    )
    scenario = make_loan_scenario(
        frame, group="branch", drop="sex", held_out="test", smallest_group=0
    )
    scenario["population"]["data"] = frame.assign(
        repaid=frame["repaid"].mask(
            (frame["branch"] == "Branch 05") & (frame["test"] == "yes"), "no"
        )
    )
    study = fairveil.design(scenario, pool=[])
    worst_off_group = study.tables["options"].set_index("publish")["worst_off_group"][
        study.record["behind_the_veil"]
    ]
    result = fairveil.run(scenario, replicates=20, regimes="public", population={"bootstrap": True})
    confirmed = study.tables["confirmation"].set_index(["publish", "measure"])["value"]
    assert worst_off_group == "Branch 00" and f"branch = {worst_off_group}" in extract_text(
        study.brief
    )
    expected = result.get_trajectories("public", "welfare", worst_off_group)[:, 1:].mean()
    assert confirmed["everything", "worst_off"] == pytest.approx(expected) and expected > 0.05


COMMANDS = {
    "run": ("run",),
    "sweep": (
        "run",
        "--set",
        "sweep={agents.cost.weight: [1, 8], agents.belief.rate: [0.1, 0.5, 1]}",
    ),
    "audit": ("audit", "--set", "folds=2"),
    "explore": ("explore", "--points", "64", "--set", "replicates=1"),
    "design": ("design", "--candidate", "none", "--candidate", "eop"),
    "reproduce": ("reproduce", "--points", "4"),
}
OVERFLOW_SCRIPT = """() => [...document.querySelectorAll("body *")].filter(node => {
    const clipped = node.closest("svg") !== node && node.closest("svg, .plotly-notifier");
    const table = node.closest("section");
    const scrolls = table && getComputedStyle(table).overflowX == "auto";
    return !clipped && !scrolls && node.getBoundingClientRect().right > innerWidth + 1;
}).map(node => node.tagName + "." + node.className)"""
# Purged plots are not redrawn when the viewport changes for the next report.
PURGE_SCRIPT = "document.querySelectorAll('.plot').forEach(plot => Plotly.purge(plot))"
A4_CONTENT_WIDTH = 688  # in pixels


@pytest.fixture(scope="module")
def report_viewer(browser, tmp_path_factory):
    """A page and a path for every report. Chromium compiles Plotly once per page and URL."""
    return browser.new_page(), tmp_path_factory.mktemp("viewer") / "report.html"


@pytest.fixture
def open_report(report_viewer):
    """Return a function that loads a report at a desktop's size. Any page error fails the test."""
    (page, shared_path), errors = report_viewer, []

    def load_report(path):
        page.emulate_media(media="screen")
        page.set_viewport_size({"width": 1280, "height": 900})
        page.goto(shutil.copy(path, shared_path).as_uri())
        return page

    def record_error(error):
        errors.append(error)

    page.on("pageerror", record_error)
    yield load_report
    page.evaluate(PURGE_SCRIPT)
    page.remove_listener("pageerror", record_error)
    assert errors == []


@pytest.mark.parametrize("groups", [2, 18])
@pytest.mark.parametrize("name", COMMANDS)
def test_each_report_fits_a_terminal_a_phone_and_a_page(
    name, groups, command, open_report, tmp_path, monkeypatch
):
    monkeypatch.setattr(hypotheses, "RESAMPLES", 2)
    make_branch_applications(groups).to_csv("loans.csv", index=False)
    population = LOAN_ROLES | {"file": "loans.csv", "group": "branch", "drop": ["sex"]}
    scenario = {"population": population, "rounds": 3, "replicates": 2}
    (tmp_path / "loans.yaml").write_text(yaml.safe_dump(scenario))
    monkeypatch.setenv("COLUMNS", "80")
    subcommand, *options = COMMANDS[name]
    status, output, _ = command(subcommand, "loans.yaml", *options, "--out", "out")
    lines = output.splitlines()
    assert status == 0 and len(lines) <= 45 and max(map(len, lines)) <= 80

    page = open_report(tmp_path / "out/report.html")
    page.wait_for_function(
        "[...document.querySelectorAll('.plot')].every(plot => plot.querySelector('[viewBox]'))"
    )
    assert page.locator("p").first.inner_text().startswith(lines[0])
    text = page.inner_text("body")
    assert (
        "Data: loans.csv, by branch. Favourable: repaid = yes." in text
        and "Lower is better" in text
    )
    assert page.evaluate(OVERFLOW_SCRIPT) == []
    page.emulate_media(media="print")
    page.set_viewport_size({"width": A4_CONTENT_WIDTH, "height": 1000})
    assert page.evaluate(OVERFLOW_SCRIPT) == []
    assert b"/MediaBox [0 0 59" in page.pdf(prefer_css_page_size=True)

    page.emulate_media(media="screen")
    page.set_viewport_size({"width": 390, "height": 800})
    page.reload()
    page.wait_for_selector(".plot [viewBox]")
    assert page.evaluate(OVERFLOW_SCRIPT) == []
    plots = page.evaluate(
        "[...document.querySelectorAll('.plot')]"
        ".map(plot => [plot.offsetLeft, plot.layout.dragmode])"
    )
    assert plots == [[12, False]] * len(plots)


def test_chart_shows_the_protected_group_and_counts_omitted_groups():
    result = fairveil.run(
        make_loan_scenario(make_branch_applications(18), group="branch", drop="sex"),
        regimes="public",
    )
    chart = [block for block in report.build_full_report(result) if isinstance(block, Chart)][-1]
    assert chart.figure["layout"]["meta"]["titles"][0] == "branch = Branch 00"
    assert chart.caption.endswith("leaves out 6 smaller groups.")


def test_every_report_states_first_that_no_feature_is_mutable():
    scenario = make_loan_scenario(mutable=[])
    for blocks in (
        report.build_brief_report(fairveil.run(scenario)),
        report.build_brief_report(fairveil.run(scenario, sweep={"agents.belief.rate": [0.1, 1]})),
        fairveil.explore(scenario, points=2).brief,
        fairveil.design(scenario, pool=[]).brief,
    ):
        today, answer, *_ = blocks
        assert today.text.startswith("Today, ") and answer.text.startswith("Nobody moves here")


def test_an_exploration_counts_the_verdicts_of_its_points():
    scenario = make_loan_scenario(make_loans(6000)) | {"regimes": "public,private", "replicates": 5}
    study = fairveil.explore(scenario, points=8)
    points = study.tables["points"].query("regime == 'private'")
    verdicts = points["against_public"]
    assert verdicts.nunique() > 1
    assert f"inconclusive at {(verdicts == 'inconclusive').mean():.0%}" in study.brief[1].text
    settings = points.filter(like=".").to_dict("records")
    for verdict, changes in zip(verdicts, settings, strict=True):
        assert judge_withholding(fairveil.run(scenario, **changes), "dp_gap") == {
            "private": verdict
        }
