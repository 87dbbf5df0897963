"""Users' own models, from Python and from files, against their own predictions."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
import skops.io
import yaml
from lattices import (
    CATEGORICAL_FEATURES,
    INPUTS,
    NUMERIC_FEATURES,
    make_lattice_pipeline,
    make_lattice_scenario,
    make_lattice_table,
    predict_log_odds,
)
from lightgbm import LGBMClassifier, LGBMRegressor
from skl2onnx import to_onnx
from sklearn.base import clone
from sklearn.ensemble import (
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

import fairveil
from fairveil import InputError, StrategicModel
from fairveil.mechanisms.scorers.base import SCORER_TYPE_NAMES

FRAME = make_lattice_table()
TYPED = FRAME.astype(dict.fromkeys([*CATEGORICAL_FEATURES, "region"], "category"))
REPAID = FRAME["repaid"] == "yes"
ROLES = {"label": "repaid", "favourable": "yes", "group": "sex", "folds": 0}
LIGHTGBM_OPTIONS = {"n_estimators": 20, "verbose": -1, "n_jobs": 1}
XGBOOST_OPTIONS = {"n_estimators": 20, "max_depth": 4, "n_jobs": 1}
MODELS = {
    "lightgbm": LGBMClassifier(**LIGHTGBM_OPTIONS),
    "xgboost": XGBClassifier(**XGBOOST_OPTIONS, enable_categorical=True),
    "histogram": HistGradientBoostingClassifier(max_iter=20),
    "piped xgboost": make_lattice_pipeline(XGBClassifier(**XGBOOST_OPTIONS)),
    "boosting": make_lattice_pipeline(GradientBoostingClassifier(n_estimators=20, random_state=0)),
    "extra": make_lattice_pipeline(ExtraTreesClassifier(10, min_samples_leaf=5, random_state=0)),
    "tree": make_lattice_pipeline(DecisionTreeClassifier(min_samples_leaf=20, random_state=0)),
    "bayes": make_lattice_pipeline(GaussianNB()),
}


@cache
def fit_model(name):
    return MODELS[name].fit(TYPED[INPUTS], REPAID.astype(int))


def assert_submission_scores(scenario, predict, **decision_maker):
    result = fairveil.run(
        scenario, regimes="public", trace={"features": True}, decision_maker=decision_maker
    )
    last = result.agents.query("round == 3")
    submitted = last.filter(like="x_").rename(columns=lambda name: name[2:])
    submitted = submitted.astype({n: TYPED[n].dtype for n in [*CATEGORICAL_FEATURES, "region"]})
    assert (last["move"] > 0).mean() > 0.1
    np.testing.assert_allclose(last["score"] + last["move"], predict(submitted), atol=2e-3)
    return result


@pytest.mark.parametrize("name", MODELS)
def test_scores_after_moves_equal_the_models_predictions(name):
    result = assert_submission_scores(
        make_lattice_scenario(TYPED),
        lambda frame: predict_log_odds(fit_model(name), frame),
        scorer=fit_model(name),
    )
    assert result.record["fits"][0]["kind"] == ("opaque" if name == "bayes" else "trees")


def save_model(kind, directory):
    path = directory / f"model.{kind}"
    if kind == "txt":
        fit_model("lightgbm").booster_.save_model(path)
    elif kind == "skops":
        skops.io.dump(fit_model("extra"), path)
    else:
        fit_model("xgboost").save_model(path)
    return path, fit_model({"txt": "lightgbm", "skops": "extra"}.get(kind, "xgboost"))


@pytest.mark.parametrize("kind", ["txt", "json", "ubj", "skops"])
def test_model_path_is_relative_to_the_scenario_file(kind, tmp_path):
    path, model = save_model(kind, tmp_path)
    recased = FRAME.assign(job=FRAME["job"].str.upper()) if kind != "skops" else FRAME
    recased.iloc[:, ::-1].to_csv(tmp_path / "people.csv", index=False)
    scenario = make_lattice_scenario("people.csv") | {"decision_maker": {"scorer": path.name}}
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(scenario))
    result = fairveil.run(tmp_path / "own.yaml", trace={}, out=tmp_path / "out")
    first_round = result.agents.query("round == 0 and regime == 'pfa'")
    np.testing.assert_allclose(
        first_round["score"], predict_log_odds(model, TYPED.iloc[first_round["row"]]), atol=1e-4
    )
    assert [fit["kind"] for fit in result.record["fits"]] == ["trees", "trees"]
    assert str(tmp_path) not in (tmp_path / "out/report.html").read_text("utf-8")


@pytest.mark.parametrize("has_names", [False, True])
def test_onnx_file_scores_the_moves(has_names, tmp_path):
    frame, columns = FRAME.fillna(0), INPUTS if has_names else ["age", *NUMERIC_FEATURES]
    inputs = frame[columns].astype(dict.fromkeys(["age", *NUMERIC_FEATURES], "f4"))
    classifier = GradientBoostingClassifier(n_estimators=10, random_state=0)
    model = (make_lattice_pipeline(classifier) if has_names else classifier).fit(
        inputs, REPAID.astype(int)
    )
    graph = to_onnx(
        model,
        inputs.astype(dict.fromkeys(inputs.columns[3:], object))
        if has_names
        else inputs.to_numpy(),
    )
    (path := tmp_path / "model.onnx").write_bytes(graph.SerializeToString())
    scenario = make_lattice_scenario(frame, {"hours": {}, "debt": {"step": 500}})
    if not has_names:
        with pytest.raises(InputError, match="scorer_columns: missing"):
            fairveil.run(scenario, decision_maker={"scorer": path})
    assert_submission_scores(
        scenario,
        lambda submitted: model.decision_function(submitted[columns]),
        scorer=path,
        scorer_columns=[] if has_names else columns,
    )


@pytest.mark.usefixtures("no_alternative_search", "no_audit_diagnostics")
def test_risk_model_takes_thresholds_on_its_output_scale():
    risk = LGBMClassifier(**LIGHTGBM_OPTIONS).fit(TYPED[INPUTS], ~REPAID).booster_
    decision_maker, keys = {"scorer": risk, "thresholds": {"none": 0.3}}, {}
    for key, value in (("higher_is", "worse"), ("score_kind", "probability")):
        with pytest.raises(InputError, match=f"population.{key}: .*Set it to '{value}'"):
            fairveil.run(make_lattice_scenario(TYPED, **keys), decision_maker=decision_maker)
        keys[key] = value
    model = StrategicModel(
        make_lattice_scenario(TYPED, **keys), "unconstrained", decision_maker=decision_maker
    )
    accepted = risk.predict(TYPED[INPUTS]) <= 0.3
    assert all(agent.accepted == accepted[agent.row] for agent in model.agents)
    with pytest.raises(InputError, match="higher_is"):
        fairveil.audit(TYPED, scorer=risk, threshold=0.3, **ROLES)
    audit = fairveil.audit(TYPED, scorer=risk, threshold=0.3, higher_is="worse", **ROLES)
    assert audit.estimate("baseline", "acceptance")[0] == pytest.approx(accepted.mean())


@pytest.mark.usefixtures("no_alternative_search", "no_audit_diagnostics")
def test_probability_comes_from_predict_proba_when_the_margin_is_not_log_odds():
    huber = make_lattice_pipeline(SGDClassifier("modified_huber", alpha=0.05, random_state=0)).fit(
        FRAME, REPAID
    )
    audit = fairveil.audit(FRAME, scorer=huber, threshold=0.7, **ROLES)
    expected = np.mean(huber.predict_proba(FRAME)[:, 1] >= 0.7)
    assert audit.estimate("baseline", "acceptance")[0] == pytest.approx(expected)
    with pytest.raises(InputError, match="no probabilities"):
        fairveil.audit(FRAME, scorer=LinearSVC(), threshold=0.7, **ROLES)
    with pytest.raises(InputError, match="no probabilities"):
        fairveil.run(
            make_lattice_scenario(FRAME, score_kind="probability"),
            decision_maker={"scorer": LinearSVC()},
        )


def test_pipeline_that_drops_the_group_is_not_reported_as_using_it():
    # `FRAME` includes the label column.
    model = make_lattice_pipeline(LGBMClassifier(**LIGHTGBM_OPTIONS)).fit(FRAME, REPAID)
    result = fairveil.run(make_lattice_scenario(FRAME), decision_maker={"scorer": model})
    assert "takes 'sex'" not in str(result.notes) and "rawlsian keeps it" in str(result.notes)
    summary = result.summary()
    assert summary.loc["rawlsian"].equals(summary.loc["unconstrained"])
    assert not fairveil.audit(FRAME, scorer=model, **ROLES).record["methods"]["baseline"][
        "uses_group"
    ]
    group_aware = LGBMClassifier(**LIGHTGBM_OPTIONS).fit(
        TYPED.astype({"sex": "category"})[["hours", "sex"]], REPAID
    )
    result = fairveil.run(make_lattice_scenario(FRAME), decision_maker={"scorer": group_aware})
    assert "takes 'sex'" in str(result.notes) and result.record["fits"][1]["inputs"] == ["hours"]
    assert "Nobody changed 'debt', 'degree', 'job'" in " ".join(result.notes)


@pytest.mark.parametrize("name", ["extra", "histogram", "lightgbm"])
@pytest.mark.usefixtures("no_audit_diagnostics")
def test_categories_match_in_any_case_and_unseen_ones_are_reported(name):
    model = fit_model(name)
    if name == "extra":
        model = clone(model).set_params(columntransformer__onehotencoder__handle_unknown="ignore")
        model.fit(TYPED[INPUTS], REPAID)

    def audit_jobs(jobs):
        # Under maximin no alternative is searched for, and only the baseline is read here.
        return fairveil.audit(FRAME.assign(job=jobs), scorer=model, constraint="maximin", **ROLES)

    expected, actual = (
        audit_jobs(column).summary().loc["baseline"]
        for column in (FRAME["job"], FRAME["job"].str.upper())
    )
    assert expected.equals(actual)
    assert "2.0% of the rows hold a category" in str(
        audit_jobs(FRAME["job"].mask(FRAME.index < 30, "gig")).notes
    )
    with pytest.raises(InputError, match="many rows hold 'gig'"):
        audit_jobs(FRAME["job"].replace("casual", "gig"))


def test_model_receives_the_numeric_column_that_defines_the_groups():
    scenario = make_lattice_scenario(TYPED, group="age < 40", drop=["sex"])
    model = StrategicModel(scenario, decision_maker={"scorer": fit_model("lightgbm")})
    rows = TYPED.iloc[[agent.row for agent in model.agents]]
    expected = predict_log_odds(fit_model("lightgbm"), rows)
    np.testing.assert_allclose([agent.score for agent in model.agents], expected, atol=1e-5)


def test_trees_that_cannot_be_extracted_become_a_black_box():
    nonlinear = FunctionTransformer(lambda frame: np.sqrt(frame.fillna(0)))
    model = make_pipeline(nonlinear, LGBMClassifier(**LIGHTGBM_OPTIONS)).fit(
        FRAME[NUMERIC_FEATURES], REPAID
    )
    decision_maker = {"scorer": model}
    assert (
        SCORER_TYPE_NAMES[
            type(
                StrategicModel(
                    make_lattice_scenario(FRAME), decision_maker=decision_maker
                ).decision_maker.scorer
            )
        ]
        == "opaque"
    )


@pytest.mark.parametrize(
    ("learner", "kind"),
    [
        ("boosting", "trees"),
        (RandomForestClassifier(15), "trees"),
        (make_lattice_pipeline(RandomForestClassifier(15)), "trees"),
        (make_pipeline(StandardScaler(), LogisticRegression()), "linear"),
    ],
    ids=["boosting", "bare", "piped", "text"],
)
def test_fitted_scorer_is_blinded_and_its_thresholds_hold_on_new_rows(learner, kind):
    frame = make_lattice_table(4000)
    frame["region"] = frame["region"].mask(frame["sex"] == "female", "north")
    decision_maker = {"scorer": learner, "acceptance": 0.3}
    result, repeated = (
        fairveil.run(make_lattice_scenario(frame), decision_maker=decision_maker) for _ in range(2)
    )
    full, blinded = result.record["fits"]
    assert (full["kind"], blinded["kind"]) == (kind, kind)
    assert (
        set(full["inputs"]) - set(blinded["inputs"]) == {"region"} and "sex" not in full["inputs"]
    )
    first_round = result.rounds.query("round == 0").set_index("regime")
    # A fully grown forest overfits: thresholds from in-sample scores would accept 15% of new rows.
    assert (
        first_round["acceptance"].between(0.25, 0.35).all()
        and first_round.loc["public", "dp_gap"] < 0.06
    )
    assert result.rounds.equals(repeated.rounds)


@pytest.mark.usefixtures("no_alternative_search", "no_audit_diagnostics")
def test_audit_of_a_model_equals_the_audit_of_its_scores(tmp_path):
    path, model = save_model("txt", tmp_path)
    roles = {"label": "repaid", "favourable": "yes", "group": "sex", "threshold": 0.6, "folds": 0}
    file_audit = fairveil.audit(FRAME, scorer=path, **roles)
    score_audit = fairveil.audit(
        FRAME.assign(p=model.predict_proba(TYPED[INPUTS])[:, 1]), score="p", **roles
    )
    methods = ["baseline", "thresholds", "maximin"]
    pd.testing.assert_frame_equal(
        *(a.summary().loc[methods, ["accuracy", "dp_gap"]] for a in (file_audit, score_audit))
    )


def test_boosting_audit_beats_logistic_on_a_nonlinear_label(command):
    frame = make_lattice_table(3000).assign(
        repaid=lambda f: np.where(f["age"].between(35, 55), "yes", f["repaid"])
    )
    frame.to_csv("people.csv", index=False)
    roles = "--label", "repaid", "--favourable", "yes", "--group", "sex", "--set", "folds=2"
    accuracies = {}
    for scorer in ("logistic", "boosting"):
        status, output, _ = command(
            "audit", "people.csv", *roles, "--scorer", scorer, "--out", scorer
        )
        accuracies[scorer] = fairveil.load(scorer).summary()["accuracy"]
    assert status == 0 and "boosted trees" in " ".join(output.split())
    assert (accuracies["boosting"] > accuracies["logistic"] + 0.03).all()


class PicklePayload:
    def __reduce__(self):
        return open, ("executed", "w")


def make_invalid_files(directory):
    """Return the content and the expected error message of invalid model files, by file name."""
    content = save_model("txt", directory)[0].read_bytes()
    with_extra_column = LGBMClassifier(**LIGHTGBM_OPTIONS).fit(
        FRAME[NUMERIC_FEATURES].assign(bureau=FRAME["age"]), REPAID
    )
    return {
        "model.pkl": (pickle.dumps(PicklePayload()), "a pickle, which can run code"),
        "pickle.txt": (pickle.dumps(PicklePayload()), "it is a pickle"),
        "pickle.json": (pickle.dumps(PicklePayload()), "it is a pickle"),
        "pickle.skops": (pickle.dumps(PicklePayload()), "it is a pickle"),
        "pickle.onnx": (pickle.dumps(PicklePayload()), "it is a pickle"),
        "code.skops": (skops.io.dumps(FunctionTransformer(open)), "could run code"),
        "short.txt": (content[: len(content) // 2], "not a whole LightGBM model"),
        "empty.json": (b"", "not an XGBoost model"),
        "wanting.txt": (
            with_extra_column.booster_.model_to_string().encode(),
            "takes the column 'bureau'",
        ),
        "amount.txt": (
            LGBMRegressor(**LIGHTGBM_OPTIONS)
            .fit(FRAME[NUMERIC_FEATURES], FRAME["age"])
            .booster_.model_to_string()
            .encode(),
            "objective is 'regression'",
        ),
        "bosting": (b"", "Give 'logistic', 'boosting', or a model file"),
    }


def test_invalid_model_file_gives_one_error_and_executes_no_code(command, tmp_path):
    FRAME.to_csv("people.csv", index=False)
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(make_lattice_scenario("people.csv")))
    for name, (content, message) in make_invalid_files(tmp_path).items():
        (tmp_path / name).write_bytes(content)
        status, _, error = command("run", "own.yaml", "--set", f"decision_maker.scorer={name}")
        assert (status, error.count("\n")) == (2, 1) and message in error, name
    assert not (tmp_path / "executed").exists()


def test_parallel_design_equals_serial_with_an_in_memory_model():
    options = {"pool": ["none"], "decision_maker": {"scorer": fit_model("lightgbm")}}
    serial, parallel = (
        fairveil.design(make_lattice_scenario(TYPED), workers=n, **options) for n in (1, 2)
    )
    assert all(serial.tables[name].equals(parallel.tables[name]) for name in serial.tables)
