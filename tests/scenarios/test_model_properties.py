"""Drawn tables and models, whose scores must equal the model's own before and after moves.

Set MODEL_EXAMPLES to draw more tables for each kind of model.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from scipy.special import expit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    VotingClassifier,
)
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from xgboost import XGBClassifier

import fairveil

ROW_COUNT = 240
NUMBERS, CATEGORIES = ["income", "open debts", "score_1"], ["region", "branch", "job"]
SPELLINGS = [
    "north", "North", "NORTH", " north", "north.", "?", "-", "NA", "None", "n/a", "#DIV/0!",
    "a, b", 'say "x"', "1", "01", "1.0", "true", "< 5", "> 5",
]  # fmt: skip
JOBS = ["casual", "permanent"]
TABLES = st.fixed_dictionaries({
    "random_seed": st.integers(0, 2**16),
    "regions": st.lists(st.sampled_from(SPELLINGS), min_size=3, max_size=6, unique=True),
    "incomplete": st.sets(st.sampled_from(["income", "score_1", "region"])),
    "sentinels": st.sampled_from([(), (-9,), (-9, -8)]),
    "has_mixed_case": st.booleans(),
    "is_single_precision": st.booleans(),
    "is_ordered": st.booleans(),
    "source": st.sampled_from(["csv", "frame", "parquet"]),
})  # fmt: skip


def make_table(random_seed, regions, incomplete, sentinels, has_mixed_case, **_):
    rng = np.random.default_rng(random_seed)
    regions = ["south", *regions]
    region, branch, job = (rng.integers(count, size=ROW_COUNT) for count in (len(regions), 3, 2))
    table = pd.DataFrame({
        "income": rng.normal(40, 10, ROW_COUNT).round(2).clip(1),
        "open debts": rng.integers(0, 8, ROW_COUNT),
        "score_1": rng.integers(0, 100, ROW_COUNT),
        "region": np.array(regions)[region],
        "branch": 10 * (1 + branch),
        "job": np.array(JOBS)[job],
        "sex": rng.choice(["female", "male"], ROW_COUNT),
    })  # fmt: skip
    log_odds = (table["income"] - 40) / 5 - (table["open debts"] - 3.5) / 3 + (branch == 1) - 0.8
    log_odds += rng.normal(size=len(regions))[region] + job + (table["score_1"] - 50) / 50
    table["repaid"] = (rng.random(ROW_COUNT) < expit(log_odds)).astype(int)
    for name in ("income", "score_1"):
        for sentinel in sentinels:
            table[name] = table[name].mask(rng.random(ROW_COUNT) < 0.06, sentinel)
    for name in sorted(incomplete):
        table[name] = table[name].mask(rng.random(ROW_COUNT) < 0.08)
    if has_mixed_case:
        table["job"] = table["job"].mask(rng.random(ROW_COUNT) < 0.2, table["job"].str.upper())
    return table[rng.permutation(list(table))]


def make_encoding_pipeline(classifier, encoder=None):
    encoder = encoder or OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    scaler = make_pipeline(SimpleImputer(), StandardScaler())
    return make_pipeline(
        make_column_transformer((scaler, NUMBERS), (encoder, CATEGORIES)), classifier
    )


def make_lightgbm():
    return LGBMClassifier(
        n_estimators=12, min_child_samples=5, min_data_per_group=5, verbose=-1, n_jobs=1
    )


def make_xgboost(**options):
    return XGBClassifier(n_estimators=12, max_depth=3, enable_categorical=True, n_jobs=1, **options)


def make_catboost():
    from catboost import CatBoostClassifier

    options = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return CatBoostClassifier(iterations=12, depth=3, cat_features=CATEGORIES, **options)


def make_scorecard():
    from optbinning import BinningProcess, Scorecard

    binning = BinningProcess(
        [*NUMBERS, *CATEGORIES], max_n_prebins=6, categorical_variables=CATEGORIES
    )
    return Scorecard(binning, LogisticRegression())


def make_linear():
    return make_encoding_pipeline(LogisticRegression())


def make_passthrough_pipeline():
    columns = make_column_transformer((StandardScaler(), NUMBERS), remainder="passthrough")
    return make_pipeline(columns.set_output(transform="pandas"), make_lightgbm())


def save_onnx(model, path):
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType

    types = {"region": StringTensorType, "job": StringTensorType, "branch": Int64TensorType}
    inputs = [(n, types.get(n, FloatTensorType)([None, 1])) for n in model.feature_names_in_]
    path.write_bytes(convert_sklearn(model, initial_types=inputs).SerializeToString())


def save_skops(model, path):
    import skops.io

    skops.io.dump(model, path)


SAVERS = {
    "txt": lambda model, path: model.booster_.save_model(path),
    "json": lambda model, path: model.save_model(path),
    "ubj": lambda model, path: model.save_model(path),
    "skops": save_skops,
    "onnx": save_onnx,
    "scorer": lambda model, path: model.save(path),
}
# By name: a factory, how it takes categories, and any file that it is saved to.
MODELS = {
    "lightgbm": (make_lightgbm, "category", None),
    "lightgbm file": (make_lightgbm, "category", "txt"),
    "xgboost": (lambda: make_xgboost(missing=-9), "category", None),
    "xgboost json": (make_xgboost, "category", "json"),
    "xgboost ubj": (make_xgboost, "category", "ubj"),
    "histogram": (lambda: HistGradientBoostingClassifier(max_iter=8), "category", None),
    "calibrated": (lambda: CalibratedClassifierCV(make_lightgbm(), cv=2), "category", None),
    "searched": (lambda: GridSearchCV(make_xgboost(), {"max_depth": [2]}, cv=2), "category", None),
    "passthrough": (make_passthrough_pipeline, "category", None),
    "catboost": (make_catboost, "text", None),
    "scorecard": (make_scorecard, "raw", None),
    "linear": (make_linear, "raw", None),
    "frozen": (make_linear, "raw", None),
    "scaled lightgbm": (lambda: make_encoding_pipeline(make_lightgbm()), "raw", None),
    "forest file": (
        lambda: make_encoding_pipeline(
            RandomForestClassifier(4, max_depth=5, random_state=0), OrdinalEncoder()
        ),
        "raw",
        "skops",
    ),
    "search file": (
        lambda: GridSearchCV(
            make_linear(), {"logisticregression__tol": [1e-3]}, scoring="roc_auc", cv=2
        ),
        "raw",
        "skops",
    ),
    "voting": (
        lambda: VotingClassifier(
            [("a", make_linear()), ("b", make_encoding_pipeline(make_lightgbm()))], voting="soft"
        ),
        "raw",
        None,
    ),
    "onnx": (make_linear, "text", "onnx"),
    "fair classifier": (
        lambda: fairveil.FairClassifier(group="sex", constraint="dp", tolerance=2),
        "raw",
        "scorer",
    ),
}
BLACK_BOXES = {"calibrated", "catboost", "scorecard", "voting", "onnx"}


def write_table(table, options, directory):
    """Return the keys of `population` that name the table, and the table as pandas reads it."""
    if options["source"] == "csv":
        table.to_csv(path := directory / "table.csv", index=False)
        return {"file": path}, pd.read_csv(path)
    if options["is_single_precision"]:
        table = table.astype({"income": "f4"})
    if options["source"] == "parquet":
        table.to_parquet(path := directory / "table.parquet")
        return {"file": path}, pd.read_parquet(path)
    return {"data": table}, table


def compute_probabilities(model, inputs):
    if hasattr(model, "predict_proba"):
        return model.predict_proba(inputs)[:, 1]
    return expit(model.decision_function(inputs))


def check_scores(name, options, directory):
    make_model, category_type, suffix = MODELS[name]
    table = make_table(**options)
    if category_type == "text":  # such a model cannot take NaN, so its user has filled those cells
        table["region"] = table["region"].replace(["NA", "None", "n/a"], "other").fillna("blank")
    source, table = write_table(table, options, directory)
    columns = [c for c in table if c in NUMBERS + CATEGORIES or (c, suffix) == ("sex", "scorer")]
    dtypes = {
        column: pd.CategoricalDtype(table[column].dropna().unique(), options["is_ordered"])
        for column in CATEGORIES * (category_type == "category")
    }
    scorer = model = make_model().fit(table[columns].astype(dtypes), table["repaid"])
    if name == "frozen":
        scorer = FrozenEstimator(model)
    if suffix:
        SAVERS[suffix](model, scorer := directory / f"model.{suffix}")
    step = 4 if name in BLACK_BOXES else 0  # so that every move can be listed, which is faster
    mutable = {
        "income": {"most": 8, "step": step},
        "open debts": {},
        "job": {"order": JOBS, "cost": 0.02},
    }
    roles = {"label": "repaid", "favourable": 1, "group": "sex", "mutable": mutable}
    result = fairveil.run(
        {"population": source | roles | {"missing": list(options["sentinels"])}},
        decision_maker={"scorer": scorer},
        regimes="unconstrained",
        rounds=1,
        replicates=1,
        trace={"features": True},
    )
    before, after = (result.agents.query(f"round == {number}") for number in (0, 1))
    rows = table.iloc[before["row"]][columns].reset_index(drop=True)
    if name not in BLACK_BOXES and not options["has_mixed_case"] and not options["sentinels"]:
        assert result.record["fits"][0]["kind"] != "opaque"
    expected = compute_probabilities(model, rows.astype(dtypes))
    np.testing.assert_allclose(expit(before["score"]), expected, atol=1e-4)

    for column in mutable:
        old, new = (trace[f"x_{column}"].astype(object).to_numpy() for trace in (before, after))
        has_moved = (old != new) & pd.notna(new)
        rows[column] = rows[column].astype(object).mask(has_moved, new).astype(rows[column].dtype)
    assert (after["move"] > 0).any()
    expected = compute_probabilities(model, rows.astype(dtypes))
    np.testing.assert_allclose(expit(after["score"] + after["move"]), expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", MODELS)
def test_scores_equal_the_models_predictions_before_and_after_moves(name):
    @seed(list(MODELS).index(name))
    @settings(
        max_examples=int(os.environ.get("MODEL_EXAMPLES", 3)),
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(TABLES)
    def check_example(options):
        with tempfile.TemporaryDirectory() as directory:
            check_scores(name, options, Path(directory))

    check_example()
