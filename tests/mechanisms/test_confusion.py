import numpy as np
import pytest
from scipy import stats

from fairveil.mechanisms.metrics.confusion import compute_gaps, compute_rates, simulate_null_gaps
from fairveil.mechanisms.metrics.intervals import compute_margin

# Chen's Table 2, women then men, as [[TN, FP], [FN, TP]].
TABLE_2 = np.array([[[16, 16], [16, 38]], [[26, 32], [20, 136]]])


def test_rates_and_gaps_match_the_rawls_paper():
    actual = compute_gaps(TABLE_2) | compute_rates(TABLE_2.sum(axis=0))
    expected = {
        "accuracy": 0.720, "precision": 0.784, "tpr": 0.829, "welfare": 174 / 300,
        "dp_gap": 0.157, "dp_signed": -0.157, "eo_max": 0.168, "impact_ratio": 0.800,
        "eo_gap": 136 / 156 - 38 / 54 + 32 / 58 - 16 / 32,
        "pp_gap": 136 / 168 - 38 / 54, "accuracy_gap": 162 / 214 - 54 / 86,
    }  # fmt: skip
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=5e-4)


def test_an_undefined_rate_makes_its_gaps_undefined():
    nobody_qualified_or_accepted = np.array([[[9, 0], [0, 0]], TABLE_2[1]])
    actual = compute_gaps(nobody_qualified_or_accepted)
    assert [name for name, gap in actual.items() if np.isnan(gap)] == ["pp_gap", "eo_gap", "eo_max"]


def test_the_gap_by_chance_is_the_expected_range_of_binomial_rates():
    cdf = stats.binom.cdf(np.arange(30), 30, 0.5)
    expected = (1 - cdf**10 - (1 - cdf) ** 10).sum() / 30
    assert simulate_null_gaps(np.ones((2, 2)), [30] * 10)["dp_gap"] == pytest.approx(
        expected, abs=0.005
    )


def test_margin_matches_students_t_interval():
    sample = np.random.default_rng(0).normal(size=5)
    assert sample.mean() + compute_margin(np.append(sample, np.nan), 1 / 5) == pytest.approx(
        stats.ttest_1samp(sample, 0).confidence_interval().high
    )
