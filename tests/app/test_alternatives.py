"""An audit finds a less discriminatory alternative if and only if the data contain one."""

import numpy as np
import pandas as pd
import pytest
from builders import extract_text
from scipy.special import expit
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import fairveil
from fairveil.auditing import summary
from fairveil.auditing.auditor import Auditor
from fairveil.auditing.settings import build_settings

ROLES = {"label": "repaid", "favourable": 1, "group": "sex", "folds": 0}


def make_proxy_table(district_effect=0.0, proxy=2.0, rows=8000):
    """Return loans whose `district` is a proxy for `sex`, with 30 rare values of `trade`."""
    rng = np.random.default_rng(0)
    is_man = rng.random(rows) < 0.5
    income, district = rng.normal(size=rows), rng.normal(proxy * is_man, 1)
    repaid = rng.random(rows) < expit(1.5 * income + district_effect * (district - 1))
    trade = rng.choice(["farm", "mill", "shop"], rows).astype(object)
    trade[:60] = [f"rare {i // 2}" for i in range(60)]
    repaid[:60] = True
    columns = {"income": income, "district": district, "trade": trade, "repaid": 1 * repaid}
    return pd.DataFrame(columns | {"sex": np.where(is_man, "m", "f")})


def get_summary_text(audit):
    return extract_text(summary.describe_conclusion(audit))


def test_alternative_is_found_for_a_weakly_predictive_proxy():
    table = make_proxy_table(0.25)
    audit = fairveil.audit(table, **ROLES)
    assert audit.alternative_is_better and "There is a less discriminatory" in get_summary_text(
        audit
    )
    assert audit.table("feature_frontier")["last_dropped"][1] == "district"
    assert audit.estimate("alternative", "dp_gap")[0] < 0.05 < audit.estimate("blind", "dp_gap")[0]
    assert audit.record["inference"]["fair_scorer"]["group_auc"] > 0.85


def test_no_alternative_is_claimed_without_a_gap():
    audit = fairveil.audit(make_proxy_table(proxy=0), **ROLES)
    assert not audit.alternative_is_better and "cannot tell" in get_summary_text(audit)


@pytest.mark.usefixtures("no_audit_diagnostics")
def test_alternative_narrows_the_gap_only_partly_when_accuracy_would_fall():
    values = fairveil.audit(make_proxy_table(district_effect=2), **ROLES).summary()
    assert values.loc["fair_scorer", "accuracy_change"] < -0.1
    assert values.loc["alternative", "accuracy_change"] > -0.02
    assert values.loc["alternative", "dp_gap"] > 0.3 > 0.05 > values.loc["fair_scorer", "dp_gap"]


@pytest.mark.parametrize("scorer", ["logistic", "boosting"])
def test_alternative_ignores_the_group_and_its_file_reproduces_the_metrics(scorer, tmp_path):
    table = make_proxy_table(0.25, rows=3000).assign(new=lambda rows: rows.index % 3 == 0)
    options = ROLES | {"held_out": "new", "scorer": scorer}
    _, held_out, _, methods = Auditor(build_settings(table, options))._fit_mitigations()
    swapped = held_out.features.assign(sex=held_out.features["sex"].array[::-1])
    for name, is_blind in (("fair_scorer", True), ("alternative", True), ("baseline", False)):
        rule = methods[name].rule
        is_unchanged = (rule.scorer.score(swapped) == rule.scorer.score(held_out.features)).all()
        assert np.ptp(rule.thresholds) == 0 and is_unchanged == is_blind

    (audit := fairveil.audit(table, **options)).save(tmp_path / "a")
    fairveil.load(tmp_path / "a").save(tmp_path / "b")
    path = tmp_path / "b/alternative.scorer"
    file_audit = fairveil.audit(table, **options | {"scorer": path, "threshold": 0.5})
    decisions = fairveil.FairClassifier.load(path).predict(table[table["new"]]) == "granted"
    assert decisions.mean() == pytest.approx(audit.estimate("alternative", "acceptance")[0])
    for metric in ("accuracy", "acceptance", "dp_gap"):
        expected = audit.estimate("alternative", metric)[0]
        assert file_audit.estimate("baseline", metric)[0] == pytest.approx(expected)


@pytest.mark.usefixtures("no_audit_diagnostics")
def test_held_out_labels_do_not_affect_the_selected_alternative():
    table = make_proxy_table(0.25, rows=3000).assign(new=lambda rows: rows.index % 3 == 0)
    flipped = table.assign(repaid=table["repaid"].where(~table["new"], 1 - table["repaid"]))
    first, second = (fairveil.audit(frame, **ROLES, held_out="new") for frame in (table, flipped))
    assert first._model_files == second._model_files
    assert first.estimate("alternative", "accuracy")[0] > 0.7
    assert second.estimate("alternative", "accuracy")[0] < 0.3


def test_user_model_is_compared_on_held_out_rows_and_rare_categories_are_not_exported():
    table = make_proxy_table(0.25, rows=3000).rename(columns={"income": "self"})
    table["trade"] = [f"secret {i}" if i < 25 else f"trade {i % 4}" for i in range(3000)]
    encoder = make_column_transformer((OneHotEncoder(), ["trade"]), remainder="passthrough")
    inputs = table[["self", "district", "trade"]]
    user_model = make_pipeline(encoder, LogisticRegression()).fit(inputs, table["repaid"])
    audit = fairveil.audit(table, **ROLES, scorer=user_model, threshold=0.5)
    assert audit._model_files
    assert all("(rare)" in text and "secret" not in text for text in audit._model_files.values())
    all_rows, held_out = (
        audit.estimate("baseline", "dp_gap"),
        audit.get_paired_results().estimate("baseline", "dp_gap"),
    )
    assert held_out[2] - held_out[1] > 1.5 * (all_rows[2] - all_rows[1])


def test_constraint_that_training_does_not_support_gets_a_note():
    audit = fairveil.audit(make_proxy_table(rows=600), **ROLES, constraint="pp")
    assert "fair_scorer" not in audit.methods and not audit.alternative_is_better
    assert any("fair_scorer and alternative are left out" in note for note in audit.notes)
