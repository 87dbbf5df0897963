import numpy as np
import pandas as pd
import pytest
from builders import DATA, make_loans
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import fairveil
from fairveil import InputError
from fairveil.auditing import figures

ROLES = {"label": "repaid", "favourable": "yes", "group": "sex", "folds": 0}


@pytest.fixture(scope="module")
def german():
    return fairveil.audit("german")


@pytest.fixture
def frame():
    frame = make_loans(2000).drop(columns="region")
    return frame.assign(test=np.arange(2000) % 3 == 0)


def compute_probabilities(frame):
    return expit((frame["income"] - 47_000) / 9_000)


@pytest.mark.usefixtures("no_alternative_search")
def test_methods_match_scikit_learn_on_held_out_rows(frame):
    audit = fairveil.audit(frame, **ROLES, held_out="test", acceptance="free")
    is_test, labels = frame["test"].to_numpy(), frame["repaid"].eq("yes").to_numpy()
    scaler = StandardScaler().fit(frame.loc[~is_test, ["income", "savings", "age"]])
    scaled = scaler.transform(frame[["income", "savings", "age"]])
    sex = pd.get_dummies(frame["sex"]).to_numpy()
    decisions = {}
    for method, inputs in (("blind", scaled), ("baseline", np.c_[scaled, sex])):
        reference = LogisticRegression(tol=1e-10).fit(inputs[~is_test], labels[~is_test])
        decisions[method] = reference.predict(inputs[is_test])
    scores = reference.predict_proba(inputs)[:, 1]
    rule = fairveil.fit_thresholds(scores[~is_test], labels[~is_test], frame["sex"][~is_test])
    decisions["thresholds"] = rule.predict(scores[is_test], frame["sex"][is_test])
    for method, accepted in decisions.items():
        expected = fairveil.measure(labels[is_test], accepted, frame["sex"][is_test])
        for metric in ("accuracy", "recall", "dp_gap", "eo_max"):
            assert audit.summary().loc[method, metric] == pytest.approx(expected[metric])
    coefficients = audit.table("coefficients")["standardised"]
    np.testing.assert_allclose(coefficients[1:], reference.coef_[0], atol=1e-4)
    assert audit.thresholds.loc["thresholds"].to_dict() == pytest.approx(rule.thresholds, abs=1e-3)


def test_german_credit_audit(german):
    assert german.record["rows"] == {"all": 1000, "measured": 300}
    assert list(german.metrics) == ["method", "metric", "value", "low", "high"]
    assert german.table("proxies").iloc[0].tolist()[::3] == ["personal_status", "drop"]
    predictability = german.record["predictability"]
    assert (
        predictability["blind"]["linear"] == 1 and predictability["blind_proxies"]["linear"] < 0.7
    )
    assert german.table("sensitivity")["group_auc"][1] < 0.85
    folds = german.table("folds")
    assert folds.groupby("method").size().tolist() == [5] * 7
    frontier = german.table("frontier")
    assert frontier["training_accuracy"].is_monotonic_increasing
    assert (frontier["training_dp_gap"] <= frontier["tolerance"] + 1e-12).all()
    gaps = german.table("penalty_frontier")["training_dp_gap"]
    assert gaps.iloc[-1] < 0.03 < gaps.iloc[0]
    free_rate_audit = fairveil.audit("german", acceptance="free", folds=0)
    accepted = free_rate_audit.groups.query("metric == 'acceptance'").set_index("method")["value"]
    assert (accepted["maximin"].to_numpy() >= accepted["baseline"].to_numpy()).all()


@pytest.mark.usefixtures("no_alternative_search")
def test_tuning_on_test_rows_is_optimistic_and_gets_a_note(german):
    audit = fairveil.audit("german", tune_on="test", folds=0)
    assert (
        audit.estimate("thresholds", "dp_gap")[0]
        <= 0.01
        < german.estimate("thresholds", "dp_gap")[0]
    )
    assert any("flatters" in note for note in audit.notes)


@pytest.mark.usefixtures("no_alternative_search")
def test_momentum_solver_reaches_the_same_optimum(german):
    audit = fairveil.audit("german", solver="momentum", folds=0)
    actual, expected = (source.table("coefficients")["standardised"] for source in (audit, german))
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    loss = audit.table("loss")
    assert loss["training"].iloc[0] == pytest.approx(np.log(2))
    assert loss["training"].iloc[-1] < loss["validation"].iloc[-1] < np.log(2)
    assert len(audit.plot("loss").data) == 2


def test_scores_keep_their_units_and_direction(frame):
    frame = frame[["sex", "repaid"]].assign(p=compute_probabilities(frame), points=frame["income"])
    probability_audit = fairveil.audit(frame, **ROLES, score="p", drop="points")
    assert probability_audit.methods == ["baseline", "thresholds", "randomised", "maximin"]
    assert "calibration_error" in set(probability_audit.groups["metric"])
    for options, column in (
        ({"threshold": 47_000}, frame["points"]),
        ({"threshold": -47_000, "higher_is": "worse"}, -frame["points"]),
        ({"higher_is": "worse"}, 1 - frame["p"]),
    ):
        audit = fairveil.audit(frame.assign(p=column), **ROLES, score="p", drop="points", **options)
        pd.testing.assert_frame_equal(audit.metrics, probability_audit.metrics)
        assert audit.plot("landscape")


@pytest.mark.usefixtures("no_alternative_search", "no_audit_diagnostics")
def test_unequal_costs_move_the_thresholds_and_are_reported(frame):
    audit = fairveil.audit(frame, **ROLES, drop="test", false_positive_cost=4)
    assert audit.thresholds.loc["baseline"].tolist() == pytest.approx([0.8, 0.8])
    assert audit.thresholds.loc["thresholds"].min() > 0.6
    row = audit.summary().loc["baseline"]
    false_positives = row["acceptance"] * (1 - row["precision"])
    assert row["error_cost"] == pytest.approx(1 - row["accuracy"] + 3 * false_positives)


def test_decision_only_audit_with_weights_and_intersections(frame):
    accepted, weights = compute_probabilities(frame) > 0.5, frame["age"] / 10
    frame = frame.assign(made=np.where(accepted, "Yes", "no"), w=weights)
    options = ROLES | {"group": ["sex", "age >= 40"], "decision": "made", "weight": "w"}
    audit = fairveil.audit(frame, **options)
    assert audit.methods == ["baseline"] and audit.record["rows"]["measured"] == 2000
    for metric, by in (
        ("dp_gap", [frame["sex"], frame["age"] >= 40]),
        ("dp_gap[sex]", frame["sex"]),
    ):
        rates = (accepted * weights).groupby(by).sum() / weights.groupby(by).sum()
        assert audit.estimate("baseline", metric)[0] == pytest.approx(np.ptp(rates))
    assert audit.groups.groupby("by")["group"].nunique().to_dict() == {
        "age": 2,
        "sex": 2,
        "sex & age": 4,
    }
    assert list(figures.get_available_plotters(audit)) == ["groups", "methods", "bootstrap"]


def test_a_group_with_no_positives_and_rows_with_no_group(frame, tmp_path):
    frame.loc[frame["repaid"].eq("no") & (frame.index < 290), "sex"] = "other"
    frame.loc[[300, 301], "sex"] = None
    audit = fairveil.audit(frame, **ROLES | {"folds": 2})
    assert audit.get_group_metrics("baseline").loc[("other", "tpr")].isna().all()
    assert np.isnan(audit.summary()["eo_max"]).all()
    assert any(note.endswith("group: 2.") for note in audit.notes)
    assert any(note.startswith("Too small") and "'other'" in note for note in audit.notes)
    audit.save(tmp_path)
    with pytest.raises(InputError, match="'other' has no training row with the favourable"):
        fairveil.audit(frame, **ROLES, constraint="eop")


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        (
            {"made": compute_probabilities},
            {"decision": "made"},
            "^decision: .*give the column as the score",
        ),
        ({"made": "x"}, {"decision": "made"}, "'made == VALUE'"),
        (
            {"made": 1, "repaid": lambda f: f.index % 2},
            {"decision": "made", "favourable": 0},
            "'made == VALUE'",
        ),
        ({"sex": "male"}, {}, "^group: every row is in the one group"),
        ({"sex": lambda f: f["sex"].mask(f.index == 0, "x")}, {}, "'x' has too few rows"),
        (
            {"p": lambda f: 1 * (compute_probabilities(f) > 0.5)},
            {"score": "p", "tolerance": 0.01},
            "smallest useful",
        ),
        ({}, {"constraint": "eopp"}, "Did you mean 'eop'"),
        ({}, {"lable": "x"}, "^lable: unknown key. Did you mean 'label'"),
        ({}, {"threshold": 600}, "give 0 to 1"),
        ({}, {"drop": ["income", "savings", "age", "test"]}, "no features"),
    ],
)
def test_invalid_input_is_rejected(frame, changes, options, message):
    with pytest.raises(InputError, match=message):
        fairveil.audit(frame.assign(**changes), **ROLES | options)


def test_audit_is_deterministic_by_seed_and_does_not_mutate_the_frame(frame):
    original = frame.copy()
    first, repeated, reseeded = (fairveil.audit(frame, **ROLES, seed=seed) for seed in (0, 0, 1))
    assert first.metrics.equals(repeated.metrics) and first.record == repeated.record
    assert not first.metrics.equals(reseeded.metrics)
    assert frame.equals(original)


def test_saved_audit_round_trips_and_escapes_group_names(frame, tmp_path):
    names = {"male": "<script>alert(1)</script>", "female": "=1+1"}
    audit = fairveil.audit(frame.replace(names), **ROLES | {"folds": 2})
    audit.save(tmp_path)
    loaded = fairveil.load(tmp_path)
    assert loaded.metrics.equals(audit.metrics) and loaded.groups.equals(audit.groups)
    assert loaded.record == audit.record and repr(loaded) == repr(audit)
    assert "<script>alert" not in (tmp_path / "report.html").read_text("utf-8")
    assert ",'=1+1," in (tmp_path / "group_metrics.csv").read_text()


def test_audit_format_1_loads(tmp_path):
    audit = fairveil.load(DATA / "audit-format-1")
    assert audit.summary().loc["baseline", "accuracy"] == 0.75
    audit.save(tmp_path)
    assert all(audit.plot(name).data for name in figures.get_available_plotters(audit))


def test_audit_command(command, german, tmp_path):
    status, output, _ = command("audit", "german")
    assert status == 0 and "300 held-out rows" in output
    assert fairveil.load("results/german-audit").metrics.equals(german.metrics)
    value, low, high = german.estimate("thresholds", "dp_gap")
    assert f"{value:.3f}" in output and f"{low:.3f}–{high:.3f}" in output

    make_loans().to_csv("loans.csv")
    roles = "--label", "repaid", "--favourable", "yes", "--group"
    status, _, error = command("audit", "loans.csv", *roles, "sx")
    assert (status, error) == (2, "Error: --group: there is no column 'sx'. Did you mean 'sex'?\n")
    status, output, _ = command("audit", "loans.csv", *roles, "age", "--set", "bands.age=30,50")
    assert status == 0 and "30 to under 50" in output
