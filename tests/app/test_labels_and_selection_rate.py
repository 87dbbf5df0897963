"""Tables with missing labels, and the selection rate of each rule."""

import numpy as np
import pandas as pd
import pytest
from builders import LOAN_ROLES, extract_text, make_applications
from scipy.special import expit

import fairveil
from fairveil import InputError
from fairveil.auditing import report
from fairveil.scenarios.datasets import DATASETS

TABLE = make_applications()
APPROVED = TABLE["income"] > 48_000
SELECTIVELY_LABELLED = TABLE.assign(
    approved=np.where(APPROVED, "yes", "no"), repaid=TABLE["repaid"].where(APPROVED)
)
SCORED = TABLE.assign(p=expit((TABLE["income"] - 40_000) / 8_000))
RARE_DEFAULTS = TABLE.assign(
    repaid=TABLE["repaid"].where(np.random.default_rng(1).random(3000) < 0.06, "yes")
)
ROLES = {"label": "repaid", "favourable": "yes", "group": "sex", "folds": 0}


def compute_impact_ratio(accepted):
    rates = accepted.groupby(TABLE["sex"]).mean()
    return rates.min() / rates.max()


def compute_fitted_selection_rates(frame, **options):
    """Return each method's selection rate on the rows that it was tuned on."""
    return fairveil.audit(frame, **ROLES | options, tune_on="test").summary()["acceptance"]


@pytest.mark.parametrize(
    ("frame", "roles"),
    [
        (SELECTIVELY_LABELLED, ROLES | {"decision": "approved"}),
        (SELECTIVELY_LABELLED.drop(columns="repaid"), {"group": "sex", "decision": "approved"}),
        (
            SELECTIVELY_LABELLED.replace({"yes": "granted", "no": "refused"}),
            {"group": "sex", "decision": "approved", "favourable": "granted"},
        ),
        (TABLE, {"group": "sex", "score": "income", "threshold": 48_000.5}),
    ],
    ids=["labels for the approved", "no label", "words", "a score and its threshold"],
)
def test_unlabelled_declined_rows_count_in_the_impact_ratio(frame, roles, tmp_path):
    audit = fairveil.audit(frame, **roles)
    assert audit.estimate("baseline", "impact_ratio")[0] == pytest.approx(
        compute_impact_ratio(APPROVED)
    )
    assert audit.four_fifths == {"baseline": "fail"} and audit.record["protected"] == "female"
    audit.save(tmp_path)
    assert "recall" not in repr(fairveil.load(tmp_path))
    assert ("labels depend on the decision" in extract_text(report.build_full_report(audit))) == (
        "label" in roles
    )


def test_removing_labels_of_rejected_rows_keeps_selection_metrics():
    adult = DATASETS["adult"].read()
    adult["hired"] = (adult["education_num"] >= 10) & (adult["hours_per_week"] >= 40)
    roles = {"label": "income", "favourable": ">50K", "group": "sex", "decision": "hired"}
    complete = fairveil.audit(adult, **roles)
    partial = fairveil.audit(adult.assign(income=adult["income"].where(adult["hired"])), **roles)
    rates = [
        audit.get_group_metrics("baseline").xs("acceptance", level="metric")["value"]
        for audit in (complete, partial)
    ]
    assert rates[0].equals(rates[1]) and complete.four_fifths == partial.four_fifths
    for metric in ("impact_ratio", "dp_gap"):
        assert partial.estimate("baseline", metric) == pytest.approx(
            complete.estimate("baseline", metric)
        )
    assert partial.summary()["precision"].equals(complete.summary()["precision"])


def test_denial_column_is_not_read_as_approvals():
    with pytest.raises(InputError, match="in 'Denied', yes may be a refusal"):
        fairveil.audit(TABLE.assign(Denied=~APPROVED), group="sex", decision="denied")


def test_where_excludes_withdrawn_applications(command):
    actions = [1] * 40 + [3] * 10 + [4] * 50 + [1] * 80 + [3] * 20
    pd.DataFrame({"sex": np.repeat(["female", "male"], 100), "action": actions}).to_csv("a.csv")
    options = "--group", "sex", "--where", "action != 4", "--decision", "action == 1"
    status, output, _ = command("audit", "a.csv", *options)
    assert (
        status == 0
        and "80.0% of sex = female and 80.0% of sex = male" in output
        and "4': 50." in output
    )


def test_unlabelled_rows_become_agents():
    is_labelled = np.random.default_rng(0).random(3000) < 0.3 + 0.6 * APPROVED
    complete, partial = (
        fairveil.run(frame, population=LOAN_ROLES, regimes="unconstrained", rounds=1, replicates=10)
        for frame in (TABLE, TABLE.assign(repaid=TABLE["repaid"].where(is_labelled)))
    )
    assert abs(partial.people()["people"].sum() - 900) <= 2
    for measure in ("acceptance", "welfare", "accuracy", "dp_gap"):
        assert partial.summary()[measure].item() == pytest.approx(
            complete.summary()[measure].item(), abs=0.04
        )
    assert any("have no label" in note for note in partial.notes)


@pytest.mark.usefixtures("no_audit_diagnostics")
def test_threshold_sets_every_selection_rate_and_is_measured_on_all_rows():
    options = {"score": "p", "threshold": 0.9}
    audit, is_accepted = fairveil.audit(SCORED, **ROLES, **options), SCORED["p"] >= 0.9
    assert audit.estimate("baseline", "impact_ratio")[0] == pytest.approx(
        compute_impact_ratio(is_accepted)
    )
    assert audit.summary()["acceptance"].to_numpy() == pytest.approx(is_accepted.mean(), abs=0.02)
    assert (audit.get_sample_record()["rows"], audit.get_sample_record("thresholds")["rows"]) == (
        3000,
        900,
    )
    free_rates = compute_fitted_selection_rates(SCORED, **options, acceptance="free")
    assert free_rates["baseline"] == is_accepted.mean() and free_rates["thresholds"] > 0.4


@pytest.mark.parametrize("constraint", ["dp", "eop", "pp", "eo", "maximin"])
@pytest.mark.usefixtures("no_audit_diagnostics")
def test_every_method_matches_the_baseline_selection_rate(constraint):
    for acceptance in (None, "80%"):
        shares = compute_fitted_selection_rates(TABLE, constraint=constraint, acceptance=acceptance)
        expected = 0.8 if acceptance else shares["baseline"]
        assert shares.drop("randomised", errors="ignore").to_numpy() == pytest.approx(
            expected, abs=0.00501
        )
        assert shares.to_numpy() == pytest.approx(expected, abs=0.02)


def test_recorded_decisions_are_the_baseline_for_methods_on_the_score(tmp_path):
    frame = SELECTIVELY_LABELLED.assign(p=SCORED["p"])
    audit = fairveil.audit(frame, **ROLES | {"folds": 2}, decision="approved", score="p")
    assert audit.estimate("baseline", "impact_ratio")[0] == pytest.approx(
        compute_impact_ratio(APPROVED)
    )
    assert audit.record["volume"]["share"] == pytest.approx(APPROVED.mean(), abs=0.002)
    assert audit.four_fifths["thresholds"] == "pass"
    audit.save(tmp_path)


@pytest.mark.usefixtures("no_audit_diagnostics")
def test_with_rare_defaults_no_rule_passes_by_accepting_everyone():
    favourable = RARE_DEFAULTS["repaid"].eq("yes").mean()
    assert compute_fitted_selection_rates(RARE_DEFAULTS).to_numpy() == pytest.approx(
        favourable, abs=0.01
    )
    for options in ({"acceptance": "free"}, {"false_positive_cost": 1}):
        assert set(fairveil.audit(RARE_DEFAULTS, **ROLES, **options).four_fifths.values()) == {
            "no verdict"
        }
    result = fairveil.run(RARE_DEFAULTS, population=LOAN_ROLES, rounds=1, replicates=2)
    assert [fit["acceptance"] for fit in result.record["fits"]] == pytest.approx(
        [favourable] * 4, abs=1e-3
    )
    free = fairveil.run(
        RARE_DEFAULTS, population=LOAN_ROLES, rounds=1, decision_maker={"acceptance": "free"}
    )
    assert set(free.four_fifths()) == {"no verdict"}


@pytest.mark.parametrize("training", ["naive", "strategic", "retrain"])
def test_every_mechanism_in_a_run_meets_the_requested_selection_rate(training):
    decision_maker = {
        "acceptance": 0.3,
        "training": training,
        "retrain_every": 1,
        "postprocess": True,
    }
    record = fairveil.run(
        TABLE, population=LOAN_ROLES, decision_maker=decision_maker, rounds=2, replicates=1
    ).record
    shares = [
        mechanism["training_acceptance"]
        for fit in (*record["fits"], *record["refits"])
        for name, mechanism in fit["mechanisms"].items()
        if name != "none"
    ]
    assert len(shares) >= 4 and shares == pytest.approx([0.3] * len(shares), abs=0.00501)


@pytest.mark.usefixtures("no_alternative_search", "no_audit_diagnostics")
def test_user_threshold_sets_the_selection_rate_of_run_and_audit(tmp_path):
    SCORED.to_csv(tmp_path / "scored.csv")
    (tmp_path / "s.yaml").write_text(
        "population: {file: scored.csv, label: repaid, favourable: yes, group: sex, score: p,\n"
        "  score_kind: probability}\ndecision_maker: {thresholds: {none: 0.9}}"
    )
    rounds = fairveil.run(tmp_path / "s.yaml", rounds=1, replicates=1).rounds
    share = (SCORED["p"] >= 0.9).mean()
    assert rounds.query("round == 0")["acceptance"].to_numpy() == pytest.approx(share, abs=0.00501)
    assert fairveil.audit(tmp_path / "s.yaml", folds=0).summary()["acceptance"]["baseline"] == share


@pytest.mark.usefixtures("no_alternative_search", "no_audit_diagnostics")
def test_a_threshold_has_the_precision_of_its_column():
    frame = TABLE.assign(p=np.where(APPROVED, 0.7, 0.2).astype("f4"))
    for options in ({"score": "p", "threshold": 0.7}, {"decision": "p >= 0.7"}):
        audit = fairveil.audit(frame, **ROLES, **options)
        assert audit.summary()["acceptance"]["baseline"] == APPROVED.mean()
    population = LOAN_ROLES | {"score": "p", "score_kind": "probability"}
    model = fairveil.StrategicModel(
        frame,
        "unconstrained",
        rng=0,
        population=population,
        decision_maker={"thresholds": {"none": 0.7}},
    )
    assert model.measures["acceptance"] == APPROVED.mean()


def test_report_flags_fitted_baseline_label_leak_and_coarse_score():
    assert extract_text(report.build_brief_report(fairveil.audit(TABLE, **ROLES))).startswith(
        "A model fitted here"
    )
    leaked_label = TABLE["repaid"].mask(TABLE.index % 33 == 0, "yes")
    frame = TABLE.assign(band=pd.qcut(TABLE["income"], 5, labels=False), closed=leaked_label)
    audit = fairveil.audit(frame, **ROLES, score="band", threshold=2, constraint="eo")
    text, notes = extract_text(report.build_full_report(audit)), " ".join(audit.notes)
    assert f"an EO gap of {audit.estimate('thresholds', 'eo_gap')[0]:.3f}" in text
    assert "recorded after the outcome" in text and "read off 'closed'" in notes
    assert "no thresholds that accept" in notes and "only 5 values" in notes
