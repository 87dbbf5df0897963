"""Monotone directions are read from a user's model, as those of the chance of acceptance."""

import numpy as np
import pytest
from lending import ROLES, make_applications
from lightgbm import LGBMClassifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from fairveil.auditing.requirements import build_requirements
from fairveil.auditing.settings import build_settings
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.notes import WarningNote
from fairveil.scenarios.models.fitting import choose_learner
from fairveil.scenarios.models.user_model import UserModel
from fairveil.scenarios.tables.builder import load_table

TABLE = make_applications(600)
TABLE["region"] = np.resize(["north", "south", "west"], len(TABLE))
NUMBERS, SIGNS = ["ltv", "dti", "history"], [0, -1, 1]
EXPECTED = {"dti": -1, "history": 1}


def read_requirements(model, table=TABLE, **options):
    """Return the requirements of an audit of `model`, and the kind of its alternative."""
    settings = build_settings(table, ROLES | {"scorer": model} | options)
    user_model = UserModel(settings)
    rows = load_table(settings, objective=settings, find_model_inputs=user_model.find_inputs)
    extracted = user_model.extract_scorer(rows, settings, False, {})
    return build_requirements(settings, rows, extracted), choose_learner(settings, extracted.scorer)


def create_lightgbm(signs):
    return LGBMClassifier(n_estimators=8, monotone_constraints=signs, verbose=-1, n_jobs=1)


def create_xgboost(signs):
    xgboost = pytest.importorskip("xgboost")
    constraints = dict(zip(NUMBERS, signs, strict=True))
    return xgboost.XGBClassifier(n_estimators=8, monotone_constraints=constraints, n_jobs=1)


def create_catboost(signs):
    catboost = pytest.importorskip("catboost")
    return catboost.CatBoostClassifier(
        8,
        monotone_constraints=dict(zip(NUMBERS, signs, strict=True)),
        cat_features=["region"],
        verbose=0,
        allow_writing_files=False,
        thread_count=1,
    )


def create_histogram_boosting(signs):
    constraints = dict(zip(NUMBERS, signs, strict=True))
    return HistGradientBoostingClassifier(max_iter=8, monotonic_cst=constraints)


def create_forest(signs):
    return RandomForestClassifier(4, max_depth=4, monotonic_cst=signs, random_state=0)


def create_calibrated(signs):
    return CalibratedClassifierCV(create_lightgbm(signs), cv=2)


def create_pipeline(signs):
    """Return a pipeline that reorders its columns, and negates `dti`."""
    columns = make_column_transformer(
        (OneHotEncoder(), ["region"]),
        (StandardScaler(), ["history", "ltv"]),
        (FunctionTransformer(np.negative), ["dti"]),
    )
    return make_pipeline(columns, create_lightgbm([0, 0, 0, signs[2], signs[0], -signs[1]]))


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("is_risk", [False, True])
@pytest.mark.parametrize(
    "create_model",
    [
        create_lightgbm, create_xgboost, create_catboost, create_histogram_boosting, create_forest,
        create_calibrated, create_pipeline,
    ],
)  # fmt: skip
def test_constraints_are_read_as_directions_of_acceptance(create_model, is_risk):
    inputs = ["region"] * (create_model in (create_catboost, create_pipeline)) + NUMBERS
    model = create_model([-sign if is_risk else sign for sign in SIGNS])
    model.fit(TABLE[inputs], TABLE["repaid"] ^ is_risk)
    requirements, kind = read_requirements(model, higher_is="worse" if is_risk else "better")
    assert (requirements.directions, kind) == (EXPECTED, "boosting")
    assert set(NUMBERS) <= set(requirements.inputs) <= set(inputs)


@pytest.mark.parametrize("is_risk", [False, True])
@pytest.mark.parametrize("transform", [None, np.log])
def test_directions_of_a_linear_model_are_its_signs(transform, is_risk):
    model = make_pipeline(FunctionTransformer(transform), StandardScaler(), LogisticRegression())
    model.fit(TABLE[NUMBERS], TABLE["repaid"] ^ is_risk)
    requirements, kind = read_requirements(model, higher_is="worse" if is_risk else "better")
    assert (requirements.directions, kind) == (EXPECTED | {"ltv": -1}, "logistic")


def test_directions_are_read_from_model_files(tmp_path):
    data = TABLE[NUMBERS], TABLE["repaid"]
    create_lightgbm(SIGNS).fit(*data).booster_.save_model(tmp_path / "model.txt")
    assert read_requirements(tmp_path / "model.txt")[0][1:] == (EXPECTED, [])
    create_xgboost(SIGNS).fit(*data).save_model(tmp_path / "model.json")
    assert read_requirements(tmp_path / "model.json")[0][1:] == (EXPECTED, [])
    create_xgboost([-sign for sign in SIGNS]).fit(data[0], 1 - data[1]).save_model(
        tmp_path / "risk.json"
    )
    assert read_requirements(tmp_path / "risk.json", higher_is="worse")[0][1:] == (EXPECTED, [])
    create_xgboost([0, 0, 0]).fit(*data).save_model(tmp_path / "unconstrained.json")
    _, directions, notes = read_requirements(tmp_path / "unconstrained.json")[0]
    assert directions == {} and "No monotone direction was read" in notes[0]


def test_setting_overrides_the_model_and_is_validated():
    model = create_lightgbm(SIGNS).fit(TABLE[NUMBERS], TABLE["repaid"])
    requirements, _ = read_requirements(model, monotone={"DTI": "up", "ltv": "down"})
    assert requirements.directions == {"dti": 1, "history": 1, "ltv": -1}
    assert "reverses your model's direction in 'dti'." in requirements.notes[0]
    for name, message in (("incme", "no feature 'incme'"), ("region", "holds categories")):
        with pytest.raises(InputError, match=message):
            read_requirements(model, monotone={name: "up"})


def test_direction_on_category_codes_is_reported_as_lost():
    table = TABLE.assign(grade=np.array(["c", "b", "a"])[np.digitize(TABLE["history"], [660, 720])])
    codes = table[["dti"]].assign(grade=table["grade"].map({"a": 0, "b": 1, "c": 2}))
    model = create_lightgbm([-1, -1]).fit(codes, table["repaid"])
    requirements, _ = read_requirements(model, table, scorer_categories={"grade": ["a", "b", "c"]})
    (note,) = requirements.notes
    assert requirements.directions == {"dti": -1}
    assert isinstance(note, WarningNote) and "'grade'" in note


@pytest.mark.parametrize(("dti_sign", "has_conflict"), [(-1, False), (0, True), (1, True)])
def test_derived_feature_that_can_reverse_a_direction_is_noted(dti_sign, has_conflict):
    model = create_lightgbm([1, min(dti_sign, 0), 0])
    model.fit(TABLE[["income", "dti", "history"]], TABLE["repaid"])
    monotone = {"dti": "up"} if dti_sign > 0 else None
    requirements, _ = read_requirements(model, derived={"dti": "debt / income"}, monotone=monotone)
    assert any("'income' (through 'dti')" in note for note in requirements.notes) == has_conflict
