"""The audit's alternative keeps the lender's policy, and its files give the audit's decisions."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
from builders import extract_text
from lending import (
    ECONOMICS,
    FORMULAS,
    INPUTS,
    ROLES,
    RULES,
    add_ratios,
    find_declined,
    fit_boosted_model,
    make_applications,
)
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fairveil
from fairveil.auditing import alternatives, comparisons
from fairveil.auditing.api import Audit
from fairveil.auditing.auditor import Auditor
from fairveil.auditing.judgement import Candidate, Outcome
from fairveil.auditing.safeguards import ClassHarm
from fairveil.auditing.settings import build_settings
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.metrics.verdicts import Effect
from fairveil.mechanisms.scorers.linear import LinearScorer
from fairveil.mechanisms.scorers.trees import TreeScorer
from fairveil.mechanisms.training import boosting, constrained

MONOTONE = {"income": "up", "dti": "down", "lti": "down", "history": "up"}
SIGNS = {"up": 1, "down": -1}


class RecordingAuditor(Auditor):
    """An auditor that keeps its held-out rows and methods, and omits the slow diagnostics."""

    def _fit_mitigations(self):
        _, self.held_out, _, self.methods = fitted = super()._fit_mitigations()
        self.decisions, _ = self._predict_methods(self.methods, self.held_out, 0)
        return fitted

    def _record_diagnostics(self, *arguments):
        pass


@pytest.fixture(scope="module", autouse=True)
def short_search():
    """Limit the number of models in the search, and of trees in each."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(alternatives, "MAX_DROPPED_FEATURES", 1)
        patch.setattr(alternatives, "GAP_FRACTIONS", ())
        patch.setattr(boosting, "MAX_TREES", 20)
        patch.setattr(constrained.IncrementalBoostedLearner, "default_steps", 20)
        yield


def run_audit(data, **options):
    """Return the audit without its diagnostics, and its auditor."""
    auditor = RecordingAuditor(build_settings(data, {"folds": 0, "resamples": 100} | options))
    return Audit(**auditor.run()), auditor


def select_held_out(table, auditor):
    return table.iloc[auditor.held_out.features.index - 1]


def save_model_files(audit, directory):
    for name, text in audit._model_files.items():
        (directory / name).write_text(text)


@pytest.fixture(scope="module", params=[LinearScorer, TreeScorer])
def lender(request):
    """Return a table with a predictive column that the model lacks, its audit and its auditor."""
    table = make_applications(1500)
    table["tip"] = table["repaid"] + np.random.default_rng(0).normal(0, 1, len(table))
    if request.param is TreeScorer:
        table.loc[::9, "history"] = np.nan
        signs = [SIGNS.get(MONOTONE.get(name), 0) for name in INPUTS]
        options = {"scorer": fit_boosted_model(table, monotone_constraints=signs)}
    else:
        model = make_pipeline(StandardScaler(), LogisticRegression())
        options = {"scorer": model.fit(table[INPUTS], table["repaid"]), "monotone": MONOTONE}
    policy = {"derived": FORMULAS, "decline_if": RULES, "economics": ECONOMICS, "threshold": 0.75}
    options["classes"] = {"race": "White", "sex": "Male"}
    audit, auditor = run_audit(table, **ROLES, **policy, **options, tolerance=0.15)
    assert isinstance(auditor.methods["alternative"].rule.scorer, request.param)
    return table, audit, auditor


def test_every_method_applies_the_rules_at_one_selection_rate(lender):
    table, audit, auditor = lender
    is_declined = find_declined(select_held_out(table, auditor)).to_numpy()
    assert is_declined.sum() > 30 and len(auditor.decisions) == 8
    for method, accepted in auditor.decisions.items():
        assert not accepted[is_declined].any(), method
        assert accepted.mean() == pytest.approx(auditor.decisions["baseline"].mean(), abs=0.03)
    assert audit.record["alternative"]["decline_if"] == RULES


@pytest.mark.parametrize("method", ["blind", "blind_proxies", "fair_scorer", "alternative"])
def test_fitted_methods_keep_inputs_and_directions(lender, method):
    _, audit, auditor = lender
    scorer, rows = auditor.methods[method].rule.scorer, auditor.table
    assert set(getattr(scorer, "scorer", scorer).inputs) <= set(INPUTS)
    features = rows.features
    scores = scorer.score(features, rows.groups)
    directions = MONOTONE | audit.record["alternative"]["monotone"]
    for name, direction in directions.items():
        for factor in (1.01, 1.2, 2):
            changed = scorer.score(features.assign(**{name: features[name] * factor}), rows.groups)
            assert (SIGNS[direction] * (changed - scores) >= 0).all(), name
    doubled = add_ratios(features.assign(income=2 * features["income"]))
    assert (scorer.score(doubled, rows.groups) >= scores).all()


def test_cost_is_measured_and_stated_in_money(lender):
    table, audit, auditor = lender
    rows = select_held_out(table, auditor)
    returns = rows["loan"] * np.where(rows["repaid"], ECONOMICS["gain"], -ECONOMICS["loss"])
    profits = {name: (returns * mask).mean() for name, mask in auditor.decisions.items()}
    text = extract_text(comparisons.describe_alternatives(audit))
    change = profits["alternative"] - profits["baseline"]
    assert audit.estimate("alternative", "profit_change").value == pytest.approx(change)
    assert "Profit per applicant changes by" in text and "accuracy" not in text
    assert f"is a loss of {0.01 * profits['baseline']:.0f}"[:-1] in text
    frontier = audit.table("penalty_frontier")
    assert {"profit", "training_profit"} <= set(frontier)


def test_class_changes_equal_pandas(lender):
    table, audit, auditor = lender
    groups = select_held_out(table, auditor)["sex"].array
    rates = pd.DataFrame(auditor.decisions).groupby(groups).mean()
    ratios = rates.loc["Female"] / rates.loc["Male"]
    rows = audit.get_paired_results().classes.query("group == 'Female'").set_index("method")
    assert rows["ratio"].to_dict() == pytest.approx(ratios.to_dict())
    changes = ratios.drop("baseline") - ratios["baseline"]
    assert rows["ratio_change"].dropna().to_dict() == pytest.approx(changes.to_dict())


def test_saved_audit_loads_whole(lender, tmp_path):
    _, audit, _ = lender
    audit.save(tmp_path)
    loaded = fairveil.load(tmp_path)
    assert (loaded.record, loaded._model_files) == (audit.record, audit._model_files)
    for name in ("metrics", "groups", "classes", "drivers"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(audit, name))


def test_search_does_not_refit_tolerances_that_cannot_be_met(monkeypatch):
    # A monotone model of one input has only one ranking, and so only one gap.
    table = make_applications(1500)[["race", "history", "repaid"]]
    tolerances, fit_once = [], constrained._fit_once

    def record_fit(scorer_type, features, targets, spec, *arguments, **options):
        tolerances.append(spec.tolerance)
        return fit_once(scorer_type, features, targets, spec, *arguments, **options)

    monkeypatch.setattr(constrained, "_fit_once", record_fit)
    monkeypatch.setattr(alternatives, "GAP_FRACTIONS", (0.5, 0.2))
    table.loc[table["race"] == "Black", "history"] -= 60
    options = {"label": "repaid", "favourable": 1, "group": "race", "acceptance": 0.5}
    audit, _ = run_audit(table, **options, monotone={"history": "up"}, scorer="boosting")
    assert tolerances == [0.01]
    assert any("fair_scorer does not meet the tolerance" in note for note in audit.notes)


@pytest.mark.parametrize(
    ("profit_change", "harms", "expected"),
    [
        (Effect(-5, -9, -1), (), Outcome.FOUND),
        (Effect(-30, -45, -15), (), Outcome.RULED_OUT),
        (Effect(5, 1, 9), [ClassHarm("sex", "F", "M", 0.7, Effect(-0.1))], Outcome.RULED_OUT),
    ],
)
def test_verdict_uses_the_allowance_and_the_classes(profit_change, harms, expected):
    candidate = Candidate("blind", Effect(-0.1, -0.15, -0.05), profit_change, True, 10.0, harms)
    assert candidate.outcome is expected


def test_search_spends_the_allowance_in_profit():
    # `district` is a proxy that matters only to the few large loans, which accuracy hardly sees.
    rng = np.random.default_rng(0)
    is_white, is_large = rng.random((2, 4000)) < [[0.5], [0.04]]
    income, district = rng.normal(size=4000), rng.normal(2 * is_white - 1, 1)
    logits = np.where(is_large, 4 * district, 2 * income + 0.1 * district)
    table = pd.DataFrame({
        "race": np.where(is_white, "White", "Black"), "income": income, "district": district,
        "loan": np.where(is_large, 200.0, 1.0), "repaid": 1 * (rng.random(4000) < expit(logits)),
    })  # fmt: skip
    options = {"label": "repaid", "favourable": 1, "group": "race", "drop": ["loan"]}
    by_accuracy, _ = run_audit(table, **options)
    economics = {"exposure": "loan", "gain": 1, "loss": 1}
    by_profit, _ = run_audit(table, **options, economics=economics)
    assert by_accuracy.estimate("alternative", "dp_gap").value < 0.05
    assert by_profit.record["alternative"]["left_out"] == []
    assert by_profit.estimate("alternative", "profit_change").value >= 0


def compute_sex_ratios(auditor):
    """Return each method's ratio of the women's selection rate to the men's."""
    rates = pd.DataFrame(auditor.decisions).groupby(auditor.held_out.features["sex"].array).mean()
    return rates.loc["Female"] / rates.loc["Male"]


def test_alternative_harms_no_class():
    # Less weight on `district`, which favours White applicants and women, harms women.
    rng = np.random.default_rng(0)
    is_white, is_man = rng.random((2, 6000)) < 0.5
    income, district = rng.normal(0.8 * is_man, 1), rng.normal(2 * is_white - 1.5 * is_man, 1)
    table = pd.DataFrame({
        "race": np.where(is_white, "White", "Black"), "sex": np.where(is_man, "Male", "Female"),
        "income": income, "district": district,
        "repaid": 1 * (rng.random(6000) < expit(1.5 * income + 0.18 * district - 0.6)),
    })  # fmt: skip
    options = {"label": "repaid", "favourable": 1, "use_sensitive": False}
    _, unaware = run_audit(table, **options, group="race", sensitive=["sex"])
    audit, auditor = run_audit(table, **options, classes={"race": "White", "sex": "Male"})
    assert audit.alternative_verdict == "ruled out"
    assert "harms the class sex: the impact ratio of Female to Male" in extract_text(
        comparisons.describe_alternatives(audit)
    )
    unaware_ratios, ratios = map(compute_sex_ratios, (unaware, auditor))
    assert unaware_ratios["alternative"] < unaware_ratios["baseline"] - 0.05
    assert ratios["alternative"] > ratios["baseline"] - 0.02


@pytest.mark.parametrize("is_file", [False, True])
def test_lightgbm_file_gives_the_decisions_on_the_users_frame(tmp_path, is_file):
    rng, table = np.random.default_rng(0), make_applications(1500)
    table["job title"] = rng.choice(["Clerk", "clerk ", "Nurse", "Driver", None], len(table))
    table.loc[:99, "job title"] = [f"secret {index // 2}" for index in range(100)]
    table["branch"] = rng.choice([30, 10, 20], len(table))
    table["owner"] = rng.random(len(table)) < 0.5
    is_risky = table["job title"].isna() | (table["branch"] == 20) & table["owner"]
    is_risky |= table["job title"].isin(["Clerk", "clerk "]) & (table["history"] < 700)
    table["repaid"] = table["repaid"].mask(is_risky & (rng.random(len(table)) < 0.7), 0)
    table.loc[::7, "history"] = np.nan
    table.to_csv(tmp_path / "loans.csv", index=False)
    data = tmp_path / "loans.csv" if is_file else table
    options = ROLES | {"categorical": ["branch"], "decline_if": RULES, "tolerance": 0.3}
    audit, auditor = run_audit(data, **options, scorer="boosting", monotone={"history": "up"})
    save_model_files(audit, tmp_path)
    record, path = audit.record["alternative"], tmp_path / "alternative.txt"
    assert {"job title", "branch", "history"} <= set(record["inputs"])
    assert "secret" not in path.read_text()

    rows = select_held_out(pd.read_csv(data) if is_file else table, auditor)
    inputs = rows[record["inputs"]].astype(dict.fromkeys(record["categorical"], "category"))
    booster = lightgbm.Booster(model_file=path)
    accepted = (booster.predict(inputs) >= record["cutoff"]) & ~find_declined(rows)
    assert np.array_equal(accepted, auditor.decisions["alternative"])
    expected = auditor.methods["alternative"].rule.scorer.score(auditor.held_out.features)
    assert booster.predict(inputs, raw_score=True) == pytest.approx(expected, abs=1e-12)
    assert booster.predict(inputs, pred_contrib=True).sum(axis=1) == pytest.approx(expected)

    settings = build_settings(data, options | {"scorer": path, "threshold": record["cutoff"]})
    repeated = Auditor(settings)
    scores = repeated.table.features[repeated.table.score].loc[auditor.held_out.features.index]
    assert scores.to_numpy() == pytest.approx(expected, abs=1e-9)
    assert repeated._input.requirements.directions == {"history": 1}


def test_missing_codes_and_bands_are_reported():
    table = make_applications(500)
    table.loc[::7, "history"] = -1
    options = ROLES | {"scorer": "boosting", "tolerance": 0.9, "missing": {"history": [-1]}}
    options["drop"] = ["loan", "value", "debt", "lti"]
    audit, _ = run_audit(table, **options, bands={"income": [50000, 80000]})
    assert audit.record["alternative"]["files"] == ["alternative.scorer"]
    assert any("cannot put 'income' into bands" in note for note in audit.notes)
    audit, _ = run_audit(table, **options)
    assert any("In 'history', replace the codes" in note for note in audit.notes)


def test_frontiers_and_folds_apply_the_rules(tmp_path):
    # The rule leaves under half of the rows, nearly all of which every model accepts.
    table = make_applications(600)
    audit = fairveil.audit(table, **ROLES, decline_if=["dti > 0.3"], folds=2, resamples=100)
    for name in ("frontier", "feature_frontier", "penalty_frontier", "sensitivity", "folds"):
        assert audit.table(name)["acceptance"].max() < (table["dti"] <= 0.3).mean() + 0.08, name
    audit.save(tmp_path)
    fairveil.load(tmp_path).save(tmp_path / "copy")
    assert not (tmp_path / "alternative.txt").exists()
    assert (tmp_path / "copy" / "alternative.scorer").exists()


def test_directions_that_cannot_be_imposed_are_refused():
    with pytest.raises(InputError, match=r"monotone.*solver"):
        fairveil.audit(make_applications(300), **ROLES, monotone=MONOTONE, solver="momentum")


def test_a_model_whose_ties_change_the_selection_rate_is_not_selected():
    rng = np.random.default_rng(0)
    is_female, has_job = rng.random((2, 1000)) < [[0.5], [0.7]]
    savings = rng.normal(-1.0 * is_female)
    table = pd.DataFrame({
        "sex": np.where(is_female, "female", "male"),
        "has_job": 1 * has_job,
        "savings": savings,
        "repaid": 1 * (4 * has_job - 2 + 0.5 * savings + rng.logistic(size=1000) > 0),
    })  # fmt: skip
    audit = fairveil.audit(
        table, label="repaid", favourable=1, group="sex", acceptance=0.45, tolerance=0.1, folds=0
    )
    without_savings = audit.table("feature_frontier").set_index("last_dropped").loc["savings"]
    assert (
        without_savings["training_acceptance"] > 0.6 and without_savings["training_dp_gap"] < 0.05
    )
    assert audit.record["alternative"]["left_out"] == []
    assert audit.estimate("alternative", "acceptance").value == pytest.approx(0.45, abs=0.05)
