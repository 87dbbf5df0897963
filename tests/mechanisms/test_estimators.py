import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from builders import make_loans
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, TimeSeriesSplit, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import check_estimator

from fairveil import (
    Blinder,
    FairClassifier,
    InputError,
    ThresholdClassifier,
    fit_thresholds,
    measure,
)


@pytest.fixture(scope="module")
def data():
    frame = make_loans(3000)
    male, rng = frame["sex"].eq("male"), np.random.default_rng(0)
    frame["title"] = np.where(male, "mr", rng.choice(["ms", "mrs"], 3000))
    frame["height"] = rng.normal(0.7 * male)
    frame["ticket"] = [f"t{row}" for row in range(3000)]
    return frame.drop(columns="repaid"), frame["repaid"]


def make_encoding_pipeline(classifier=None):
    columns = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector("region|sex")),
    )
    return make_pipeline(columns, LogisticRegression() if classifier is None else classifier)


def test_the_blinder_treats_each_tier(data):
    X, y = data
    before = X.copy()
    blinder = Blinder("sex", sensitive="age", residualise=0.045, coarsen=0.02).fit(X, y)
    treatments = blinder.proxies_["treatment"]
    assert treatments[["title", "height", "income", "ticket"]].tolist() == [
        "drop", "residualise", "coarsen", "keep",
    ]  # fmt: skip
    assert blinder.proxies_.loc["title", "bits"] == pytest.approx(0.97, abs=0.01)
    blinded = blinder.transform(X)
    assert list(blinded) == ["income", "savings", "region", "height", "ticket"]
    assert list(blinder.get_feature_names_out()) == list(blinded)
    assert blinded["height"].groupby(X["sex"]).mean().abs().max() < 1e-12
    assert blinded["income"].value_counts().tolist() == [1000] * 3
    assert X.equals(before)
    with pytest.raises(InputError, match="'other' did not occur in fitting"):
        blinder.transform(X.assign(sex="other"))


def test_by_default_the_blinder_needs_no_group_to_decide(data):
    X, y = data
    blinder = Blinder("sex").fit(X, y)
    assert blinder.transform(X.drop(columns="sex")).equals(blinder.transform(X))
    on_array = Blinder(4).fit(X.to_numpy(), y.to_frame()).transform(X.to_numpy())
    assert (on_array == blinder.transform(X).to_numpy()).all()


def test_blinder_and_classifier_work_in_a_pipeline_and_a_grid_search(data):
    X, y = data
    model = ThresholdClassifier(
        make_pipeline(Blinder("sex"), make_encoding_pipeline()), "sex", favourable="yes", cv=2
    )
    grid = {"tolerance": [0.01, 0.5], "estimator__blinder__coarsen": [None, 0.01]}
    search = GridSearchCV(
        make_pipeline("passthrough", model),
        {f"thresholdclassifier__{k}": v for k, v in grid.items()},
        cv=2,
        error_score="raise",
    )
    assert search.fit(X, y).best_params_["thresholdclassifier__tolerance"] == 0.5
    constrained = pickle.loads(pickle.dumps(clone(model).fit(X, y)))
    gaps = [
        measure(y, m.predict(X), X["sex"], favourable="yes")["dp_gap"]
        for m in (constrained, search)
    ]
    assert gaps[0] < 0.04 < 0.1 < gaps[1]


@pytest.mark.parametrize("favourable", ["yes", "no"])
@pytest.mark.parametrize("classifier", [LogisticRegression(), LinearSVC()], ids=str)
def test_frozen_classifier_is_not_refitted(data, classifier, favourable):
    X, y = data
    inputs = ["income", "savings"]
    fitted = make_pipeline(StandardScaler(), classifier).fit(X[inputs][:99], y[:99])
    model = ThresholdClassifier(FrozenEstimator(fitted), "sex", favourable=favourable).fit(X, y)
    scores = fitted.decision_function(X[inputs]) * (1 if favourable == "yes" else -1)
    rule = fit_thresholds(scores, y, X["sex"], favourable=favourable)
    assert ((model.predict(X) == favourable) == rule.predict(scores, X["sex"])).all()


def test_thresholds_are_fitted_on_out_of_fold_scores(data):
    X, y = data
    forest = RandomForestClassifier(30, random_state=0)
    model = ThresholdClassifier(
        make_encoding_pipeline(forest), "sex", favourable="yes", randomised=True, cv=3
    )
    assert model.fit(X, y).rule_.accuracy < 0.85


def test_groups_can_be_passed_and_routed(data):
    X, y = data
    inputs, model = X[["age"]], ThresholdClassifier(LogisticRegression(), favourable="yes")
    with pytest.raises(InputError, match="pass sensitive_features"):
        model.fit(inputs, y)
    with pytest.raises(InputError, match="different indexes"):
        model.fit(inputs, y, sensitive_features=pd.Series(X["sex"][::-1]))
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(model, {"constraint": ["dp", "eop"]}, cv=2, error_score="raise")
        assert search.fit(inputs, y, sensitive_features=X["sex"]).best_score_ > 0.5


def test_search_without_groups_for_scoring_is_rejected(data):
    X, y = data
    model = ThresholdClassifier(LogisticRegression(), favourable="yes", cv=2)
    fit_params = {"sensitive_features": X["sex"]}
    with pytest.raises(ValueError, match="would not pass them on"):
        GridSearchCV(model, {"constraint": ["dp"]}, cv=2).fit(X[["age"]], y, **fit_params)
    with sklearn.config_context(enable_metadata_routing=True):
        assert cross_val_score(model, X[["age"]], y, cv=2, params=fit_params).min() > 0.5
        with pytest.raises(ValueError, match="would not pass them on"):
            cross_val_score(model, X[["age"]], y, cv=2, params=fit_params, scoring="accuracy")


def test_weights_reach_the_last_step_of_a_pipeline(data):
    X, y = data
    weights = np.where(y == "yes", 4.0, 1.0)
    model = ThresholdClassifier(make_encoding_pipeline(), "sex", favourable="yes", cv=2)
    fitted = make_pipeline(model).fit(X, y, thresholdclassifier__sample_weight=weights)
    direct = make_encoding_pipeline().fit(X, y, logisticregression__sample_weight=weights)
    np.testing.assert_allclose(fitted[-1].estimator_[-1].coef_, direct[-1].coef_)
    with pytest.raises(InputError, match="KNeighborsClassifier does not take any"):
        model.set_params(estimator=make_encoding_pipeline(KNeighborsClassifier())).fit(
            X, y, weights
        )


@pytest.mark.parametrize("cv", [3, GroupKFold(3)], ids=["a number", "a splitter"])
def test_folds_keep_a_persons_rows_together(data, cv):
    X, y = (pd.concat([part[:500]] * 4, ignore_index=True) for part in data)
    model = ThresholdClassifier(
        make_encoding_pipeline(KNeighborsClassifier(1)), "sex", favourable="yes", tolerance=1
    )
    assert model.set_params(cv=3).fit(X, y).rule_.accuracy > 0.99
    assert model.set_params(cv=cv).fit(X, y, groups=X.index % 500).rule_.accuracy < 0.8


def test_time_series_folds_score_only_later_rows(data):
    X, y = data
    model = ThresholdClassifier(
        make_encoding_pipeline(), "sex", favourable="yes", cv=TimeSeriesSplit(2)
    ).fit(X, y)
    scores = [
        make_encoding_pipeline()
        .fit(X[:start], y[:start])
        .predict_proba(X[start : start + 1000])[:, 1]
        for start in (1000, 2000)
    ]
    rule = fit_thresholds(np.concatenate(scores), y[1000:], X["sex"][1000:], favourable="yes")
    assert model.rule_ == rule


def test_seeded_randomised_classifier_is_deterministic_per_row(data):
    X, y = data
    stump = make_encoding_pipeline(
        RandomForestClassifier(1, max_depth=1, max_features=None, random_state=0)
    )
    model = ThresholdClassifier(
        FrozenEstimator(stump.fit(X, y)), "sex", favourable="yes", randomised=True
    )
    decisions = model.fit(X, y).predict(X)
    assert "%" in str(model.rule_) and (decisions == model.predict(X)).all()
    assert (decisions[::-5] == model.predict(X[::-5])).all()
    assert measure(y, decisions, X["sex"], favourable="yes")["dp_gap"] < 0.04
    assert (decisions != model.set_params(random_state=1).fit(X, y).predict(X)).any()


def derive_two_groups(X):
    """Return a group for each row from the hash of its first column, for `check_estimator`."""
    return pd.util.hash_pandas_object(X[X.columns[0]].astype("f4"), index=False) % 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("estimator", "exceptions"),
    [
        (Blinder(derive_two_groups), {}),
        (
            ThresholdClassifier(LogisticRegression(), derive_two_groups, cv=2),
            {"check_classifiers_classes": "Which of two words is favourable is never guessed."},
        ),
        (
            FairClassifier(group=derive_two_groups),
            {
                "check_classifiers_classes": "Which of two words is favourable is never guessed.",
                "check_sample_weight_equivalence_on_dense_data": "Weights are rescaled.",
            },
        ),
    ],
    ids=["Blinder", "ThresholdClassifier", "FairClassifier"],
)
def test_scikit_learn_estimator_checks(estimator, exceptions):
    results = check_estimator(estimator, expected_failed_checks=exceptions)
    assert {check["check_name"] for check in results if check["status"] == "xfail"} == set(
        exceptions
    )
