"""An audit's methods, compared on the same rows, at one selection rate, by paired differences."""

import numpy as np
import pandas as pd
import pytest
import yaml
from builders import extract_text, make_applications
from scipy.special import expit

import fairveil
from fairveil.auditing import report
from fairveil.auditing.judgement import Candidate, Outcome
from fairveil.mechanisms.decision_policy import DecisionPolicy
from fairveil.mechanisms.metrics.verdicts import Effect
from fairveil.mechanisms.thresholds.randomised import RandomisedThresholds

ROLES = {"label": "repaid", "favourable": 1, "group": "race", "folds": 0}
USER_RULE = {"score": "score", "score_kind": "logit", "threshold": 0}


def make_table(row_count, proxy_weight, skill_by_race=(0, 0)):
    """Return applications whose score includes a proxy that does not predict repayment."""
    rng = np.random.default_rng(0)
    codes = rng.integers(len(skill_by_race), size=row_count)
    skill = rng.normal(np.take(skill_by_race, codes), 1.5)
    proxy = rng.normal(2 * (codes > 0) - 1, 1)
    return pd.DataFrame({
        "race": np.take(["black", "white", "asian"], codes),
        "merit": skill,
        "proxy": proxy,
        "score": skill + proxy_weight * proxy,
        "repaid": (rng.random(row_count) < expit(skill)).astype(int),
    })  # fmt: skip


def test_a_small_gain_is_found_by_its_paired_interval(tmp_path):
    table = make_table(4000, 0.1).assign(is_test=lambda rows: rows.index % 2 == 0)
    audit = fairveil.audit(table, **ROLES, **USER_RULE, held_out="is_test")
    audit.save(tmp_path)
    rows = table[table["is_test"]]
    is_granted = (
        fairveil.FairClassifier.load(tmp_path / "alternative.scorer").predict(rows) == "granted"
    )
    changes = (1 * is_granted - (rows["score"] >= 0)).groupby(rows["race"])
    change = audit.estimate("alternative", "dp_gap_change")
    assert change.value == pytest.approx(changes.mean()["white"] - changes.mean()["black"])
    assert change.high - change.value == pytest.approx(1.96 * np.hypot(*changes.sem()), rel=0.1)
    assert audit.estimate("alternative", "dp_gap").high > audit.estimate("baseline", "dp_gap").low
    assert audit.alternative_verdict == "found" and audit.alternative_is_better
    assert fairveil.load(tmp_path).better_methods == audit.better_methods


@pytest.mark.parametrize(
    ("row_count", "expected", "headline"),
    [(600, "inconclusive", "cannot tell"), (60_000, "ruled out", "No model that was tried")],
)
def test_alternatives_are_ruled_out_only_by_narrow_intervals(row_count, expected, headline):
    audit = fairveil.audit(make_table(row_count, 0), **ROLES, **USER_RULE, resamples=200)
    assert audit.alternative_verdict == expected and not audit.better_methods
    assert headline in extract_text(report.build_brief_report(audit))


@pytest.mark.parametrize(
    ("accuracy", "expected"),
    [
        (Effect(-0.005, -0.009, -0.001), Outcome.FOUND),
        (Effect(-0.014, -0.024, -0.003), Outcome.FOUND),
        (Effect(-0.028, -0.04, -0.016), Outcome.RULED_OUT),
        (None, Outcome.INCONCLUSIVE),
    ],
)
def test_accuracy_loss_clearly_above_the_allowance_rules_out_a_candidate(accuracy, expected):
    assert Candidate("blind", Effect(-0.1, -0.15, -0.05), accuracy, True).outcome is expected


def test_methods_share_the_baseline_rows_and_rate_and_harm_is_reported():
    table = make_table(6000, 0.2, skill_by_race=(0, 0.6, 1.6))
    audit = fairveil.audit(table, **ROLES, **USER_RULE, false_positive_cost=900)
    comparison = audit.comparison()
    assert np.ptp(comparison["acceptance"].drop("randomised")) < 0.001
    assert audit.summary()["acceptance"]["baseline"] == pytest.approx((table["score"] >= 0).mean())
    costs = audit.summary()["error_cost"]
    assert (costs - costs["baseline"])[1:].tolist() == pytest.approx(
        comparison["error_cost_change"][1:]
    )
    new_rate = audit.get_group_metrics("thresholds").loc[("asian", "acceptance"), "value"]
    text = extract_text(report.build_brief_report(audit))
    assert "clearly falls for race = asian" in text and f"{new_rate:.1%} under thresholds" in text


def test_match_selection_rate_equals_the_best_shift():
    rng = np.random.default_rng(0)
    for _ in range(40):
        scores, groups = rng.integers(12, size=60) / 4, rng.integers(2, size=60)
        weights, rate = rng.uniform(0.5, 2, 60), rng.random()
        steps = [[(0.6, 0.3), (1.6, 1.0)], [(rng.choice([1.1, np.inf]), 1.0)]]
        rule = DecisionPolicy(None, RandomisedThresholds(steps, 0, None))

        def get_error(shifted, scores=scores, groups=groups, weights=weights, rate=rate):
            return abs(
                np.average(
                    shifted.thresholds.compute_probabilities(scores, groups), weights=weights
                )
                - rate
            )

        expected = min(
            get_error(rule.shift_thresholds(offset)) for offset in np.arange(-3, 3, 0.125)
        )
        assert get_error(rule.match_selection_rate(scores, groups, weights, rate)) == pytest.approx(
            expected
        )


@pytest.mark.usefixtures("no_audit_diagnostics")
def test_an_audit_takes_the_scenarios_settings(tmp_path):
    make_applications(900).to_csv(tmp_path / "loans.csv", index=False)
    roles = {"label": "repaid", "favourable": "yes", "group": "sex"}
    scenario = {"seed": 7, "decision_maker": {"mechanism": "eop@0.04"}}
    scenario["population"] = roles | {"file": "loans.csv", "mutable": []}
    (path := tmp_path / "loans.yaml").write_text(yaml.safe_dump(scenario))
    options = {"seed": 7, "constraint": "eop", "tolerance": 0.04, "use_sensitive": False}
    expected = fairveil.audit(tmp_path / "loans.csv", **roles, **options, folds=0)
    pd.testing.assert_frame_equal(fairveil.audit(path, folds=0).metrics, expected.metrics)
    assert fairveil.audit(path, folds=0, constraint="dp").record["tolerance"] == 0.01


@pytest.mark.parametrize(
    "options",
    [
        {"decision": "score > 0", "label": None, "favourable": None, "constraint": "eo"},
        {"decision": "score > 0", "tolerance": 0.1},
        {"decision": "score > 0", "folds": 3},
        {"decision": "score > 0", "sensitive": ["no_such_column"]},
        USER_RULE | {"sensitive": ["no_such_column"]},
        USER_RULE | {"use_sensitive": False},
        USER_RULE | {"solver": "momentum"},
        {"scorer": "boosting", "coarsen_above": 0.5},
    ],
)
def test_unused_option_is_rejected(options):
    with pytest.raises(fairveil.InputError, match=list(options)[-1]):
        fairveil.audit(make_table(300, 0), **ROLES | options)
