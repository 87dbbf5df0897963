"""What a fitted model is given, and its check against the user's own scores and decisions."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost
from builders import LOAN_ROLES, make_loans
from lightgbm import LGBMClassifier, early_stopping
from scipy.special import expit, logit
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

import fairveil
from fairveil import InputError, StrategicModel
from fairveil.mechanisms.notes import WarningNote
from fairveil.mechanisms.scorers.base import SCORER_TYPE_NAMES

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TABLE = make_loans(400)
LABELS = (TABLE["repaid"] == "yes").astype(int)
NUMBERS, REGIONS = ["income", "savings", "age"], ["south", "Île", "north"]
ROLES = {
    "label": "repaid",
    "favourable": "yes",
    "group": "sex",
    "folds": 0,
    "constraint": "maximin",
}
LINEAR = make_pipeline(StandardScaler(), LogisticRegression()).fit(TABLE[NUMBERS], LABELS)
PROBABILITIES = LINEAR.predict_proba(TABLE[NUMBERS])[:, 1]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_booster():
    return LGBMClassifier(n_estimators=15, verbose=-1, n_jobs=1)


def make_model(table, scorer, population=None, **decision_maker):
    """Return the Mesa model of `table`, after a round trip through a CSV file."""
    table.to_csv("table.csv", index=False)
    population = LOAN_ROLES | {"file": "table.csv"} | (population or {})
    scenario = {"population": population, "decision_maker": {"scorer": scorer, **decision_maker}}
    return StrategicModel(scenario, "unconstrained", rng=0)


def assert_probabilities(model, expected, kind=None):
    actual = expit(model.agents.get("score"))
    np.testing.assert_allclose(actual, np.asarray(expected)[model.agents.get("row")], atol=1e-5)
    assert kind in (None, SCORER_TYPE_NAMES[type(model.decision_maker.scorer)])


def get_notes(model):
    return model.replicate.context.extracted_scorer.notes


@pytest.mark.parametrize(
    ("classifier", "as_category"),
    [(xgboost.XGBClassifier(n_estimators=9), False), (LINEAR, False), (make_booster(), True)],
    ids=["xgboost", "linear", "categorical codes"],
)
def test_strings_for_coded_categories_require_scorer_categories(classifier, as_category):
    codes = pd.Series(pd.Categorical(TABLE["region"], REGIONS).codes)
    inputs = TABLE[NUMBERS].assign(region=codes.astype("category") if as_category else codes)
    scorer = clone(classifier).fit(inputs, LABELS)
    with pytest.raises(InputError, match=r"(?s)(?=.*scorer_categories).*'region'"):
        make_model(TABLE, scorer)
    with pytest.raises(InputError, match="also holds 'north'"):
        make_model(TABLE, scorer, scorer_categories={"region": REGIONS[:2]})
    model = make_model(TABLE, scorer, scorer_categories={"REGION": ["SOUTH", "Île", "north"]})
    assert_probabilities(model, scorer.predict_proba(inputs)[:, 1])


@pytest.mark.parametrize("blank_code", [-1, np.nan])
def test_a_blank_cell_needs_its_own_code(blank_code, tmp_path):
    table = TABLE.assign(region=TABLE["region"].mask(LABELS.eq(0) & (TABLE.index % 3 == 0)))
    codes = {"south": 1, "Île": 2, "north": 5}
    inputs = TABLE[NUMBERS].assign(region=table["region"].map(codes).fillna(blank_code))
    scorer = xgboost.XGBClassifier(n_estimators=9).fit(inputs, LABELS)
    scorer.save_model("model.json")
    with pytest.raises(InputError, match="also holds ''"):
        make_model(table, "model.json", scorer_categories={"region": codes})
    model = make_model(table, "model.json", scorer_categories={"region": codes | {"": blank_code}})
    model.save("saved.npz")
    for candidate in (model, StrategicModel.load("saved.npz")):
        assert_probabilities(candidate, scorer.predict_proba(inputs)[:, 1], "trees")


def test_merged_spellings_stay_distinct_for_the_model_and_edits_reach_it():
    grades = np.where(LABELS, np.resize(["A", "A", "?"], 400), np.resize(["a", "", "A", "B"], 400))
    table = TABLE.assign(grade=pd.Series(grades).replace("", np.nan))
    inputs = table[[*NUMBERS, "grade"]].astype({"grade": "category"})
    scorer = make_booster().fit(inputs, LABELS)
    model = make_model(table, scorer)
    assert_probabilities(model, scorer.predict_proba(inputs)[:, 1], "trees")
    agent = next(agent for agent in model.agents if grades[agent.row] == "B")
    agent.features = {"grade": "A"}
    inputs.loc[agent.row, "grade"] = "A"
    assert_probabilities(model, scorer.predict_proba(inputs)[:, 1])


@pytest.mark.parametrize("sentinels", [[-9], [-9, -8]])
def test_user_model_receives_sentinels_that_built_in_scorers_treat_as_missing(sentinels):
    table = TABLE.assign(age=TABLE["age"].mask(TABLE.index % 5 == 0, np.resize(sentinels, 400)))
    scorer = make_booster().fit(table[NUMBERS], LABELS)
    model = make_model(table, scorer, {"missing": {"age": sentinels, "savings": []}})
    assert_probabilities(model, scorer.predict_proba(table[NUMBERS])[:, 1], "trees")
    assert any(isinstance(note, WarningNote) and "'age'" in note for note in get_notes(model))
    assert model.replicate.context.table.features["age"].isna().sum() == 80


def test_names_resolve_one_to_one():
    table = TABLE.assign(**{"x < 0": TABLE["age"] < 30, "x > 0": TABLE["age"] > 50, "Age": 1})
    inputs = table[["income", "x < 0", "x > 0", "age"]]
    scorer = make_booster().fit(inputs, LABELS)
    assert_probabilities(make_model(table, scorer), scorer.predict_proba(inputs)[:, 1])
    ambiguous = make_booster().fit(inputs.rename(columns={"age": "AGE"}), LABELS)
    with pytest.raises(InputError, match="'AGE' could be any of the columns 'age', 'Age'"):
        make_model(table, ambiguous)
    duplicated = make_booster().fit(
        inputs.assign(**{"INCOME": 1, "Income": 2}).iloc[:, -2:], LABELS
    )
    with pytest.raises(InputError, match="both match the column 'income'"):
        make_model(table, duplicated)


def test_a_pipeline_that_parses_text_gets_the_text():
    table = TABLE.assign(rate=TABLE["age"].astype(str) + "%")
    parse = FunctionTransformer(
        lambda X: X.astype(str).apply(lambda c: c.str.strip("%")).astype(float)
    )
    scorer = make_pipeline(parse, StandardScaler(), LogisticRegression())
    scorer.fit(table[["income", "rate"]], LABELS)
    assert_probabilities(
        make_model(table, scorer), scorer.predict_proba(table[["income", "rate"]])[:, 1]
    )
    with pytest.raises(InputError, match="takes 'rate' as text"):
        make_model(table, scorer, {"mutable": ["rate"]})
    fitted_on_numbers = make_booster().fit(
        TABLE[["income"]].assign(rate=TABLE["age"] / 100), LABELS
    )
    expected = fitted_on_numbers.predict_proba(TABLE[["income"]].assign(rate=TABLE["age"] / 100))
    assert_probabilities(make_model(table, fitted_on_numbers), expected[:, 1], "trees")


def test_a_comparison_of_text_does_not_hide_the_categories_from_the_model():
    columns = make_column_transformer((StandardScaler(), NUMBERS), (OneHotEncoder(), ["region"]))
    scorer = make_pipeline(columns, LogisticRegression()).fit(TABLE, LABELS)
    model = make_model(TABLE, scorer, {"group": "region == north"})
    assert_probabilities(model, scorer.predict_proba(TABLE)[:, 1], "linear")


def test_a_model_that_is_linear_only_within_the_table_is_not_extrapolated():
    clip = FunctionTransformer(lambda X: X.clip(upper=TABLE[NUMBERS].max(), axis=1))
    scorer = make_pipeline(clip, StandardScaler(), LogisticRegression()).fit(TABLE[NUMBERS], LABELS)
    expected = scorer.predict_proba(TABLE[NUMBERS])[:, 1]
    assert_probabilities(make_model(TABLE, scorer), expected, "linear")
    wider = {"mutable": {"income": {"max": 2e5, "step": 5000}}}
    assert_probabilities(make_model(TABLE, scorer, wider), expected, "opaque")


def test_a_pipeline_that_fills_in_a_dropped_column_is_refused():
    fill = FunctionTransformer(lambda X: X.reindex(columns=NUMBERS, fill_value=0))
    scorer = make_pipeline(fill, StandardScaler(), LogisticRegression()).fit(TABLE, LABELS)
    assert_probabilities(make_model(TABLE, scorer), PROBABILITIES, "linear")
    with pytest.raises(InputError, match="takes the column"):
        make_model(TABLE, scorer, {"drop": "age"})


def test_an_empty_string_and_a_missing_value_can_be_different_categories():
    grades = np.where(LABELS, np.resize(["", "", "A"], 400), np.resize([None, "A"], 400))
    table = TABLE.assign(grade=pd.Categorical(grades))
    scorer = make_booster().fit(table[[*NUMBERS, "grade"]], LABELS)
    model = make_model(table, scorer, {"file": None, "data": table})
    assert_probabilities(model, scorer.predict_proba(table[[*NUMBERS, "grade"]])[:, 1], "trees")


def test_a_move_crosses_a_split_after_rounding_to_the_columns_single_precision():
    table = TABLE.astype({"income": "f4"})
    scorer = make_booster().fit(table[NUMBERS], LABELS)
    model = make_model(table, scorer, {"file": None, "data": table, "mutable": ["income"]})
    movers = [agent for agent in model.agents if agent.best_response > 0]
    rows = pd.DataFrame([agent.best_response_features[NUMBERS] for agent in movers])
    expected = scorer.predict_proba(rows.astype(table[NUMBERS].dtypes))[:, 1]
    actual = expit([agent.score + agent.best_response for agent in movers])
    assert len(movers) > 10 and actual == pytest.approx(expected, abs=1e-4)


def test_a_score_that_depends_on_other_rows_is_refused():
    noise = FunctionTransformer(lambda X: X + np.random.default_rng().normal(0, 999, X.shape))
    scorer = make_pipeline(noise, StandardScaler(), LogisticRegression()).fit(
        TABLE[NUMBERS], LABELS
    )
    with pytest.raises(InputError, match="cannot be reproduced"):
        make_model(TABLE, scorer)


def test_early_stopping_follows_each_models_predict_and_gets_a_note():
    inputs, validation = TABLE[NUMBERS], [(TABLE[NUMBERS][300:], LABELS[300:])]
    wrapper = xgboost.XGBClassifier(n_estimators=99, early_stopping_rounds=5)
    wrapper.fit(inputs[:300], LABELS[:300], eval_set=validation, verbose=False)
    booster, best_count = wrapper.get_booster(), wrapper.best_iteration + 1
    wrapper.save_model("wrapper.json")
    booster.save_model("booster.json")
    best_probabilities, all_tree_probabilities = (
        wrapper.predict_proba(inputs)[:, 1],
        booster.predict(xgboost.DMatrix(inputs)),
    )
    lightgbm = LGBMClassifier(verbose=-1, n_jobs=1)
    lightgbm.fit(
        inputs[:300],
        LABELS[:300],
        eval_set=validation,
        callbacks=[early_stopping(5, verbose=False)],
    )
    for scorer, expected, message in (
        (wrapper, best_probabilities, f"first {best_count} of its {best_count + 5} trees"),
        ("wrapper.json", best_probabilities, f"first {best_count} of its"),
        (booster, all_tree_probabilities, f"all {best_count + 5} of its trees"),
        ("booster.json", all_tree_probabilities, f"booster[:{best_count}]"),
        (lightgbm, lightgbm.predict_proba(inputs)[:, 1], f"first {lightgbm.best_iteration_} trees"),
    ):
        model = make_model(TABLE, scorer)
        assert_probabilities(model, expected, "trees")
        assert message in " ".join(get_notes(model))


def save_onnx(classifier, batch_size=None, options=None):
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType

    inputs = [("X", FloatTensorType([batch_size, 3]))]
    graph = convert_sklearn(
        classifier, initial_types=inputs, options={id(classifier): options} if options else None
    )
    Path("model.onnx").write_bytes(graph.SerializeToString())
    return "model.onnx"


@pytest.mark.parametrize(
    ("batch_size", "options"),
    [(1, None), (7, {"zipmap": False, "output_class_labels": True}), (None, {"zipmap": "columns"})],
)
def test_onnx_batches_and_outputs(batch_size, options):
    model = make_model(TABLE, save_onnx(LINEAR, batch_size, options), scorer_columns=NUMBERS)
    assert_probabilities(model, PROBABILITIES)


def test_onnx_without_probabilities_or_with_other_columns_is_refused():
    margins = LinearSVC().fit(TABLE[NUMBERS], LABELS)
    with pytest.raises(InputError, match="should be the probabilities"):
        make_model(TABLE, save_onnx(margins), scorer_columns=NUMBERS)
    with pytest.raises(InputError, match="takes 3 columns, not 2"):
        make_model(TABLE, save_onnx(LINEAR), scorer_columns=NUMBERS[:2])


def make_unfitted(library):
    if library == "catboost":
        from catboost import CatBoostClassifier

        options = {"allow_writing_files": False, "verbose": 0, "thread_count": 1}
        return CatBoostClassifier(iterations=15, depth=3, cat_features=["region", "age"], **options)
    from optbinning import BinningProcess, Scorecard

    return Scorecard(BinningProcess([*NUMBERS, "region"], max_n_prebins=5), LogisticRegression())


@pytest.mark.parametrize("library", ["catboost", "optbinning"])
def test_catboost_and_scorecards_work_unfitted_and_in_the_estimators(library):
    population = {"held_out": "test", "mutable": {"income": {"step": 3000}}}
    table = TABLE.assign(test=TABLE.index >= 300)
    model = make_model(table, make_unfitted(library), population)
    inputs = TABLE[[*NUMBERS, "region"]]
    fitted = make_unfitted(library).fit(inputs[:300], LABELS[:300])
    actual, expected = (
        model.agents.get("score"),
        fitted.predict_proba(inputs)[model.agents.get("row"), 1],
    )
    assert np.corrcoef(actual, logit(expected))[0, 1] > 0.9
    for estimator in (make_unfitted(library), FrozenEstimator(fitted)):
        classifier = fairveil.ThresholdClassifier(estimator, cv=2, tolerance=0.1)
        classifier.fit(inputs, LABELS, sensitive_features=TABLE["sex"])
        assert classifier.score(inputs, LABELS, sensitive_features=TABLE["sex"]) > 0.65


def test_a_librarys_error_is_one_line_without_a_stack_trace():
    unfitted = xgboost.XGBClassifier(objective="no such objective")
    with pytest.raises(InputError, match="cannot be fitted") as error:
        make_model(TABLE, unfitted)
    assert "\n" not in str(error.value) and "Stack trace" not in str(error.value)


@pytest.mark.parametrize(
    "recorded",
    [
        PROBABILITIES,
        PROBABILITIES.round(2),
        logit(PROBABILITIES).round(3),
        np.where(TABLE.index % 9, PROBABILITIES, np.nan),
    ],
    ids=["exact", "rounded", "log-odds", "with blanks"],
)
def test_a_score_column_checks_the_model_and_changes_nothing(recorded):
    unchecked = make_model(TABLE, LINEAR)
    checked = make_model(TABLE.assign(p=recorded), LINEAR, {"score": "p"})
    unchecked.step()
    checked.step()
    assert checked.measures == pytest.approx(unchecked.measures, nan_ok=True)
    assert f"reproduces 'p' in all {np.isfinite(recorded).sum()} rows" in get_notes(checked)[0]


def test_a_score_that_differs_is_refused_with_the_count_and_a_row():
    mismatched = PROBABILITIES.copy()
    mismatched[[10, 20]] += np.sign(0.5 - mismatched[[10, 20]]) * [0.001, 0.2]
    for recorded, message in (
        (mismatched, rf"in 2 of 400 rows\. In data row 21 it is {mismatched[20]:.6g}"),
        (1 - PROBABILITIES, "other class"),
        (PROBABILITIES.round(), "differs"),
    ):
        with pytest.raises(InputError, match=message):
            make_model(TABLE.assign(p=recorded), LINEAR, {"score": "p"})
        with pytest.raises(InputError, match=message):
            fairveil.audit(TABLE.assign(p=recorded), scorer=LINEAR, score="p", **ROLES)


def test_threshold_with_ambiguous_units_is_rejected():
    with pytest.raises(InputError, match="score_kind: every threshold"):
        make_model(TABLE, LINEAR, thresholds={"none": 0.8})
    with pytest.raises(InputError, match="520 is out of range"):
        make_model(TABLE, LINEAR, thresholds={"none": 520})
    table = TABLE.assign(p=logit(PROBABILITIES))
    with pytest.raises(InputError, match="threshold is a probability"):
        fairveil.audit(table, scorer=LINEAR, score="p", score_kind="logit", threshold=0.5, **ROLES)


@pytest.mark.usefixtures("no_audit_diagnostics")
def test_a_decision_may_decline_more_than_the_model_but_never_accept_more():
    approved = (PROBABILITIES >= 0.6) & (TABLE["age"] > 25)
    table = TABLE.assign(approved=approved, p=PROBABILITIES)
    declined_count = (PROBABILITIES >= 0.6).sum() - approved.sum()
    population = {"decision": "approved", "score": "p", "score_kind": "probability"}
    model = make_model(table, LINEAR, population, thresholds={"none": 0.6})
    assert f"declines {declined_count} of 400 rows" in get_notes(model)[0]
    assert "approved" not in model.applicant(0).features
    options = {"scorer": LINEAR, "decision": "approved", "threshold": 0.6}
    for roles in (ROLES | {"score": "p"}, {"group": "sex"}):
        audit = fairveil.audit(table, **options, **roles)
        assert audit.estimate("baseline", "acceptance")[0] == pytest.approx(approved.mean())
        assert f"declines {declined_count} of" in audit.record["warnings"][0]
    message = (
        f"accepts {(approved & (PROBABILITIES < 0.7)).sum()} of 400 rows that the model rejects"
    )
    with pytest.raises(InputError, match=message):
        make_model(table, LINEAR, population, thresholds={"none": 0.7})
    with pytest.raises(InputError, match=message):
        fairveil.audit(table, **options | {"threshold": 0.7}, **ROLES)
    with pytest.raises(InputError, match="only to check a fitted model"):
        make_model(table, "logistic", {"decision": "approved"})
