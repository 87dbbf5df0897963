"""The adverse impact table, the bad rate and the profit, against pandas and separate audits."""

import csv
import html

import numpy as np
import pandas as pd
import pytest
from builders import extract_text
from lending import ECONOMICS, FORMULAS, RULES, find_declined, make_applications
from scipy.stats import permutation_test

import fairveil
from fairveil.auditing import report, summary

CLASSES = {"race": "White", "sex": "Male", "age >= 62": False}
OPTIONS = {"label": "repaid", "favourable": 1, "decision": "approved", "resamples": 100}


def make_decisions(row_count):
    """Return applications of three races, with decisions that follow `RULES`."""
    table = make_applications(row_count)
    table.loc[(table["race"] == "White") & (table.index % 4 == 0), "race"] = "Asian"
    return table.assign(approved=1 * ((table["history"] > 670) & ~find_declined(table)))


def get_baseline_classes(audit):
    return audit.classes.query("method == 'baseline'").set_index("group")


@pytest.fixture(scope="module", params=[False, True], ids=["unweighted", "weighted"])
def audited(request):
    """Return a table with the column `weight`, the options that use it, and the audit."""
    table = make_decisions(900)
    table["weight"] = np.random.default_rng(0).uniform(0.2, 3, len(table)) if request.param else 1.0
    options = OPTIONS | ({"weight": "weight"} if request.param else {"drop": ["weight"]})
    policy = {"derived": FORMULAS, "decline_if": RULES, "economics": ECONOMICS}
    return table, options, fairveil.audit(table, **options, **policy, classes=CLASSES)


def test_class_table_equals_pandas(audited):
    table, _, audit = audited
    actual = get_baseline_classes(audit)
    ages = np.where(table["age"] >= 62, "age >= 62", "age < 62")
    for groups, reference in ((table["race"], "White"), (table["sex"], "Male"), (ages, "age < 62")):
        grouped = table.assign(accepted=table.eval("approved * weight")).groupby(groups)
        rates = grouped["accepted"].sum() / grouped["weight"].sum()
        rows, ratios = actual.loc[rates.index], (rates / rates[reference]).drop(reference)
        assert rows["size"].tolist() == grouped.size().tolist()
        assert rows["acceptance"].to_dict() == pytest.approx(rates.to_dict())
        assert rows["ratio"].dropna().to_dict() == pytest.approx(ratios.to_dict())
        assert set(rows["reference"]) == {reference}
    assert len(actual) == 7


@pytest.mark.parametrize(
    ("column", "group"), [("race", "Black"), ("race", "Asian"), ("age >= 62", "age >= 62")]
)
def test_class_row_equals_a_separate_audit(audited, column, group):
    table, options, audit = audited
    row = get_baseline_classes(audit).loc[group]
    pair = {"protected": group, "reference": row["reference"]}
    separate = fairveil.audit(table, **options, group=column, **pair)
    expected = separate.estimate("baseline", "impact_ratio")
    assert row[["ratio", "ratio_low", "ratio_high"]].tolist() == pytest.approx(list(expected))
    assert row["verdict"] == separate.four_fifths["baseline"]


def test_p_value_equals_an_exhaustive_permutation_test():
    decisions = {"a": [1, 0, 0, 0, 0], "b": [1, 1, 1, 1, 1, 0, 0]}
    rows = [(group, value) for group, values in decisions.items() for value in values]
    table = pd.DataFrame(rows, columns=["team", "approved"])
    audit = fairveil.audit(table, decision="approved", classes={"team": "b"}, smallest_group=1)
    expected = permutation_test(
        list(decisions.values()), lambda a, b: abs(np.mean(a) - np.mean(b)), alternative="greater"
    )
    assert get_baseline_classes(audit).loc["a", "p_value"] == pytest.approx(expected.pvalue)


def compute_economics(rows):
    """Return the weighted bad rate and profit per applicant of `rows`."""
    accepted = rows["approved"] * rows["weight"]
    returns = rows["loan"] * np.where(rows["repaid"], ECONOMICS["gain"], -ECONOMICS["loss"])
    return {
        "bad_rate": np.average(1 - rows["repaid"], weights=accepted),
        "profit": (returns * accepted).sum() / rows["weight"].sum(),
    }


def test_bad_rate_and_profit_equal_pandas(audited):
    table, _, audit = audited
    for metric, expected in compute_economics(table).items():
        value, low, high = audit.estimate("baseline", metric)
        assert value == pytest.approx(expected) and low < value < high
    by_group = audit.get_group_metrics("baseline")["value"]
    for group, rows in table.groupby("race"):
        expected = compute_economics(rows)
        assert by_group[group][list(expected)].to_dict() == pytest.approx(expected)


def test_profit_counts_only_labelled_rows():
    table = make_decisions(400).assign(weight=1.0)
    expected = compute_economics(table[table["approved"] == 1])
    table["repaid"] = table["repaid"].where(table["approved"] == 1)
    audit = fairveil.audit(table, **OPTIONS, group="race", economics=ECONOMICS)
    assert audit.summary().loc["baseline", list(expected)].to_dict() == pytest.approx(expected)
    assert "with a known outcome" in extract_text(summary.describe_conclusion(audit))


def make_cells(counts):
    """Return a table from `{(race, sex): (accepted_count, row_count)}`."""
    rows = [
        (*key, int(index < accepted_count))
        for key, (accepted_count, row_count) in counts.items()
        for index in range(row_count)
    ]
    return pd.DataFrame(rows, columns=["race", "sex", "approved"])


def test_verdict_is_the_worst_of_any_class():
    counts = {"Male": (400, 500), "Female": (200, 500)}
    table = make_cells({(race, sex): counts[sex] for race in ("White", "Black") for sex in counts})
    audit = fairveil.audit(table, decision="approved", classes={"race": "White", "sex": "Male"})
    assert (audit.judge_groups("baseline"), audit.four_fifths["baseline"]) == ("pass", "fail")
    text = extract_text(summary.describe_conclusion(audit))
    assert "fails the four-fifths rule for sex = Female." in text


def test_reference_must_agree_with_the_class():
    with pytest.raises(fairveil.InputError, match=r"reference.*'Black' differs from 'White'"):
        fairveil.audit(make_decisions(300), **OPTIONS, classes=CLASSES, reference="Black")


def test_small_and_unknown_groups_get_no_verdict():
    counts = {"Male": (400, 500), "Female": (400, 500), "Other": (0, 6), "Refused": (0, 50)}
    table = make_cells({(race, sex): counts[sex] for race in ("White", "Black") for sex in counts})
    audit = fairveil.audit(table, decision="approved", classes={"race": "White", "sex": "Male"})
    rows = get_baseline_classes(audit).loc[["Other", "Refused"], ["role", "verdict"]]
    assert rows.to_numpy().tolist() == [["small", "no verdict"], ["unknown", "no verdict"]]
    text = extract_text(report.build_brief_report(audit))
    assert "passes the four-fifths rule for every group that is large enough" in text
    assert "clearly fails the four-fifths rule for sex = Other" in text


def test_group_that_is_small_when_held_out_is_reported():
    table = make_applications(400)[["race", "sex", "history", "repaid"]]
    table.loc[:49, "sex"] = "Other"
    options = {"score": "history", "threshold": 690, "folds": 0, "resamples": 100}
    classes = {"race": "White", "sex": "Male"}
    audit = fairveil.audit(table, label="repaid", favourable=1, classes=classes, **options)
    roles = audit.classes.query("group == 'Other'").set_index("method")["role"]
    assert (roles["baseline"], roles["thresholds"]) == ("protected", "small")
    assert "Too few rows of sex = Other are held out" in " ".join(summary.describe_caveats(audit))


def test_markup_and_formulas_in_names_stay_text(tmp_path):
    markup, formula = "<img src=x onerror=f()>", "=SUM(A1)"
    table = make_decisions(600).rename(columns={"sex": "@sex", "dti": "<b>dti</b>"})
    table["race"] = table["race"].replace({"Black": markup, "White": formula})
    classes, rules = {"race": formula, "@sex": "Male"}, ["`<b>dti</b>` > 0.5"]
    audit = fairveil.audit(table, **OPTIONS, classes=classes, decline_if=rules)
    audit.save(tmp_path)
    page = (tmp_path / "report.html").read_text("utf-8")
    for text in (markup, "<b>dti</b>"):
        assert text not in page and html.escape(text) in page
        assert text not in str(audit.plot("drivers").to_dict())
    loaded = fairveil.load(tmp_path)
    for name in ("classes", "drivers"):
        with (tmp_path / f"{name}.csv").open(encoding="utf-8") as file:
            cells = {cell for row in csv.reader(file) for cell in row}
        assert {f"'{formula}", "'@sex"} <= cells and not {formula, "@sex"} & cells
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(audit, name))
