import numpy as np
import pandas as pd
import pytest
from builders import make_loans
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from fairveil.mechanisms.scorers.linear import fit_scorer
from fairveil.mechanisms.training.split import select_held_out


@pytest.mark.parametrize("towns", [2, 100, 1100], ids=["dense", "sparse", "wide"])
def test_scores_match_a_scikit_learn_pipeline(towns):
    frame = make_loans(1800).assign(town=np.arange(1800) % towns, constant=0.1)
    frame.loc[::7, "savings"] = np.nan
    labels = frame.pop("repaid").eq("yes").to_numpy()
    categorical, numeric = ["region", "sex", "town"], ["income", "savings", "age", "constant"]
    frame = frame.astype(dict.fromkeys(categorical, "category"))
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), numeric),
        (OneHotEncoder(), categorical),
    )
    reference = make_pipeline(columns, LogisticRegression(tol=1e-10, max_iter=5000))
    expected = reference.fit(frame[:1200], labels[:1200]).decision_function(frame[1200:])
    scores = fit_scorer(frame[:1200], labels[:1200]).score(frame[1200:])
    np.testing.assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.parametrize("weighted", [False, True])
def test_warm_starts_reach_the_same_optimum(monkeypatch, weighted):
    frame, rng = make_loans(50_000), np.random.default_rng(0)
    frame["town"] = np.minimum(rng.zipf(2, 50_000), 200)  # most are absent from the sample
    labels = frame.pop("repaid").eq("yes").to_numpy()
    frame = frame.astype(dict.fromkeys(["region", "sex", "town"], "category"))
    weights = rng.lognormal(size=50_000) if weighted else None
    nearby_scorer = fit_scorer(frame.assign(income=frame["income"] * 1.2), labels)
    warm_scores = [
        fit_scorer(frame, labels, weights, start).score(frame) for start in (None, nearby_scorer)
    ]
    monkeypatch.setattr("fairveil.mechanisms.scorers.linear.MIN_WARM_START_ROWS", 10**6)
    np.testing.assert_allclose(
        warm_scores, [fit_scorer(frame, labels, weights).score(frame)] * 2, atol=1e-4
    )


@pytest.mark.parametrize("seed", range(20))
def test_ill_conditioned_tables_reach_scikit_learns_optimum(seed):
    """Tables are separable, with duplicate columns, outliers, rare labels and uneven weights."""
    rng = np.random.default_rng(seed)
    rows = int(rng.choice([6, 40, 900]))
    frame = pd.DataFrame(rng.standard_t(1 + seed % 4, (rows, 3)), columns=[*"abc"])
    frame["twin"] = frame["a"]
    labels = (frame["a"] >= frame["a"].quantile(rng.choice([0.5, 0.999]))).to_numpy()
    weights = rng.lognormal(0, 3 * (seed % 2), rows)
    scaled = StandardScaler().fit_transform(frame, sample_weight=weights)
    reference = LogisticRegression(solver="newton-cholesky", tol=1e-12, max_iter=500)
    expected = reference.fit(scaled, labels, weights / weights.mean()).decision_function(scaled)
    np.testing.assert_allclose(
        fit_scorer(frame, labels, weights).score(frame), expected, 1e-5, 1e-5
    )


def test_the_split_holds_out_three_tenths_of_each_group_and_label():
    groups, labels = (
        np.repeat([0, 0, 1, 1], [100, 50, 10, 1]),
        np.repeat([0, 1, 0, 1], [100, 50, 10, 1]),
    )
    first, second = (
        select_held_out(groups, labels > 0, np.random.default_rng(seed)) for seed in (0, 1)
    )
    assert pd.Series(first).groupby([groups, labels]).sum().tolist() == [30, 15, 3, 0]
    assert (first != second).any()
