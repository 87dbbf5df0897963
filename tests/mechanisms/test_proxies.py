import numpy as np
import pandas as pd
import pytest
from scipy.stats import entropy
from sklearn.metrics import mutual_info_score

from fairveil.mechanisms.training.proxies import compute_proxy_strengths


def test_strength_is_information_above_that_of_shuffled_columns():
    rng = np.random.default_rng(0)
    groups = rng.integers(3, size=150)
    values = np.where(rng.random(150) < 0.5, groups, rng.integers(20, size=150))
    shuffled = np.mean([mutual_info_score(rng.permutation(values), groups) for _ in range(600)])
    expected = (mutual_info_score(values, groups) - shuffled) / entropy(np.bincount(groups))
    strengths = compute_proxy_strengths(pd.DataFrame({"x": pd.Categorical(values)}), groups)
    assert strengths["x"] == pytest.approx(expected, abs=0.004)


def test_only_columns_that_predict_the_group_are_proxies():
    rng = np.random.default_rng(0)
    groups = (rng.random(2000) < 0.05).astype(int)
    features = pd.DataFrame({
        "identifier": pd.Categorical(np.arange(2000)),
        "noise": rng.normal(size=2000),
        "constant": 1.0,
        "mostly_ones": 1.0 - groups,
        "mostly_zeros": groups * rng.uniform(1, 9, 2000),
        "missing_for_some": np.where(groups, np.nan, rng.normal(size=2000)),
    })  # fmt: skip
    strengths = list(compute_proxy_strengths(features, groups).values())
    assert strengths == pytest.approx([0, 0, 0, 1, 1, 1], abs=0.02)
