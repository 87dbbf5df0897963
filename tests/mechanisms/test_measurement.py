import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics as peer
from scipy import stats
from sklearn import metrics

from fairveil import InputError, measure
from fairveil.mechanisms.metrics import intervals
from fairveil.mechanisms.metrics.confusion import compute_auc
from fairveil.mechanisms.metrics.measurement import measure_calibration

# Chen's Table 2: TP, FN, FP and TN of the women, then of the men.
REPEATS = [38, 16, 16, 16, 136, 20, 32, 26]
TABLE_2 = tuple(
    np.repeat(values, REPEATS)
    for values in ([1, 1, 0, 0] * 2, [1, 0, 1, 0] * 2, ["women"] * 4 + ["men"] * 4)
)


def make_sample(rows=900, groups=3, seed=0):
    rng = np.random.default_rng(seed)
    group = rng.integers(groups, size=rows)
    labels = rng.random(rows) < 0.4 + 0.1 * group
    return 1 * labels, 1 * (rng.random(rows) < 0.1 + 0.6 * labels + 0.1 * group), group


def test_table_2_of_the_rawls_paper():
    measurement = measure(*TABLE_2)
    names = "accuracy", "precision", "recall", "dp_gap", "eo_max", "impact_ratio"
    assert [round(measurement[name], 3) for name in names] == [
        0.72,
        0.784,
        0.829,
        0.157,
        0.168,
        0.8,
    ]
    assert measurement["impact_ratio"] < 0.8 and measurement.four_fifths == "inconclusive"
    assert (measurement.protected, measurement.reference) == ("women", "men")
    assert measurement["disparate_impact"] == measurement["impact_ratio"]
    assert measure(*TABLE_2, protected="men")["dp_signed"] == measurement["dp_gap"]


@pytest.mark.parametrize("weighted", [False, True])
def test_measures_agree_with_fairlearn(weighted):
    labels, decisions, groups = make_sample()
    weights = np.random.default_rng(1).lognormal(size=len(labels)) if weighted else None
    measurement = measure(labels, decisions, groups, sample_weight=weights)
    options = {"sensitive_features": groups, "sample_weight": weights}
    for name, reference_metric in {
        "dp_gap": peer.demographic_parity_difference,
        "impact_ratio": peer.demographic_parity_ratio,
        "eo_max": peer.equalized_odds_difference,
        "tpr_gap": peer.true_positive_rate_difference,
        "fpr_gap": peer.false_positive_rate_difference,
        "accuracy_gap": peer.accuracy_score_difference,
    }.items():
        assert measurement[name] == pytest.approx(
            reference_metric(labels, decisions, **options), abs=1e-12
        )
    for name, reference_metric in {
        "acceptance": peer.selection_rate,
        "fnr": peer.false_negative_rate,
        "precision": metrics.precision_score,
    }.items():
        frame = peer.MetricFrame(
            metrics=reference_metric, y_true=labels, y_pred=decisions, sensitive_features=groups,
            sample_params={"sample_weight": weights},
        )  # fmt: skip
        actual = measurement.groups.xs(name, level="metric")["value"]
        np.testing.assert_allclose(actual, frame.by_group, atol=1e-12)


@pytest.mark.parametrize("weighted", [False, True])
def test_bca_agrees_with_scipy(weighted):
    labels, decisions, groups = TABLE_2
    weights = np.random.default_rng(0).lognormal(0, 0.6 * weighted, len(labels))
    measurement = measure(*TABLE_2, sample_weight=weights if weighted else None, resamples=40_000)

    def compute_statistics(women, men, axis):
        def compute_mean(values, rows, mask=1):
            row_weights = (weights * mask)[rows]
            return (row_weights * values[rows]).sum(axis) / row_weights.sum(axis)

        first, second = compute_mean(decisions, women), compute_mean(decisions, men)
        shape = np.broadcast_shapes(women.shape[:-1], men.shape[:-1])
        all_rows = np.concatenate(
            [np.broadcast_to(r, (*shape, r.shape[-1])) for r in (women, men)], -1
        )
        return np.array([first - second, first / second, compute_mean(labels, all_rows, decisions)])

    rows = [np.flatnonzero(groups == name) for name in ("women", "men")]
    expected = stats.bootstrap(
        rows, compute_statistics, n_resamples=40_000, batch=2000, random_state=0
    )
    actual = measurement.metrics.loc[
        ["dp_signed", "disparate_impact", "precision"], ["low", "high"]
    ]
    np.testing.assert_allclose(actual, np.transpose(expected.confidence_interval), atol=0.004)


def test_bca_equals_scipy_on_the_same_resamples():
    values = np.random.default_rng(0).lognormal(size=40)
    expected = stats.bootstrap((values,), np.mean, n_resamples=999, random_state=0)
    centred = values - values.mean()
    acceleration = (centred**3).sum() / (6 * (centred**2).sum() ** 1.5)
    actual = intervals.compute_bca_interval(
        values.mean(), expected.bootstrap_distribution, acceleration
    )
    assert actual == pytest.approx(tuple(expected.confidence_interval), rel=1e-9)


def test_resampling_rows_and_resampling_counts_agree():
    """Distinct weights force row resampling, and these differ too little to affect the result."""
    data = make_sample(6000)
    weights = 1 + 1e-9 * np.arange(6000)
    by_count, by_row = (measure(*data, sample_weight=w, resamples=2000) for w in (None, weights))
    pd.testing.assert_frame_equal(by_count.groups, by_row.groups, atol=0.004, rtol=0)


@pytest.mark.parametrize("size", [40, 400])
@pytest.mark.parametrize("gap", [0, 0.1])
@pytest.mark.parametrize("groups", [2, 5])
def test_gap_intervals_have_nominal_coverage(groups, gap, size):
    rng = np.random.default_rng(0)
    shift = np.linspace(0, gap, groups)[:, None]
    accepted = np.array([0.25, 0.7]) + shift  # of the unqualified and of the qualified
    shares = np.stack([1 - accepted, accepted], axis=-1).reshape(groups, 4) / 2
    truth = {"dp_gap": gap, "tpr_gap": gap, "eo_max": gap, "eo_gap": 2 * gap}
    truth["impact_ratio"] = 0.475 / (0.475 + gap)
    sizes = size * np.arange(1, groups + 1)
    tables = rng.multinomial(sizes, shares, (1500, groups)).reshape(-1, groups, 2, 2)
    bounds = [intervals.compute_gap_intervals(t, t.reshape(-1, 4, 1) * np.eye(4)) for t in tables]
    for interval, table in zip(bounds, tables, strict=True):
        acceptance = table[..., 1].sum(axis=1) / sizes
        interval["impact_ratio"] = intervals.estimate_impact_ratio(acceptance, sizes)[1:]
    for name, value in truth.items():
        covered = np.mean([interval[name][0] <= value <= interval[name][1] for interval in bounds])
        assert covered >= 0.93, name
    width = np.mean([interval["dp_gap"][1] - interval["dp_gap"][0] for interval in bounds])
    assert width < 3 / np.sqrt(size)


@pytest.mark.parametrize("groups", [2, 5, 100])
def test_the_critical_value_is_tukeys(groups):
    expected = stats.studentized_range.ppf(0.95, groups, np.inf) / np.sqrt(2)
    assert intervals.compute_tukey_critical_value(groups) == pytest.approx(expected, abs=1e-4)


def test_permutation_test_matches_shuffling_rows():
    _, decisions, groups = data = make_sample(60, seed=1)
    rng = np.random.default_rng(0)
    shuffled = [
        np.ptp(np.bincount(order := rng.permutation(groups), decisions) / np.bincount(order))
        for _ in range(10_000)
    ]
    measurement = measure(*data, resamples=20_000)
    assert 0.01 < measurement["dp_gap_p"] < 0.9
    expected_p = np.mean(np.array(shuffled) >= measurement["dp_gap"] - 1e-12)
    assert measurement["dp_gap_p"] == pytest.approx(expected_p, abs=0.015)
    assert measurement["dp_gap_chance"] == pytest.approx(np.mean(shuffled), abs=0.003)


@pytest.mark.parametrize(
    ("times", "rate", "verdict"), [(1, 0.3, "fail"), (9, 0.5, "pass"), (1, 0.5, "inconclusive")]
)
def test_the_four_fifths_verdict(times, rate, verdict):
    decisions = np.tile(np.r_[np.arange(100) < 100 * rate, np.arange(100) < 55], times)
    groups = np.tile(np.repeat([0, 1], 100), times)
    assert measure(np.arange(len(groups)) % 2, decisions, groups).four_fifths == verdict


def test_a_group_with_no_positives_has_no_true_positive_rate():
    labels, decisions, groups = make_sample()
    measurement = measure(labels * (groups > 0), decisions, groups)
    assert measurement.groups.loc[(0, "tpr")].isna().all()
    assert (
        measurement.metrics.loc[["tpr_gap", "eo_max", "eo_gap", "tpr_gap_p"]].isna().all(axis=None)
    )
    assert measurement.metrics.loc[["dp_gap", "fpr_gap"]].notna().all(axis=None)


def test_a_rare_group_gets_a_wide_interval():
    labels, decisions, groups = make_sample(groups=2)
    labels[:2], decisions[:2], groups[:2] = [0, 1], 1, 2
    measurement = measure(labels, decisions, groups, protected=2)
    wilson = stats.binomtest(2, 2).proportion_ci(method="wilson")
    assert measurement.groups.loc[(2, "acceptance")].tolist() == pytest.approx(
        [1, *wilson], abs=1e-4
    )
    assert measurement["dp_gap"] == measure(labels[2:], decisions[2:], groups[2:])["dp_gap"]
    assert measurement.small_groups == [2] and not measurement.clearly_behind
    assert (
        measurement.metrics.loc["dp_signed", "low"]
        < 0
        < measurement.metrics.loc["dp_signed", "high"]
    )


def test_any_encoding_or_shape_gives_the_same_metrics_without_mutating_inputs():
    labels, decisions, groups = data = make_sample()
    for values in data:
        values.flags.writeable = False
    expected = measure(*data, seed=0)
    strings = [pd.Series(np.where(values, "yes", "no")) for values in (labels, decisions)]
    for measurement in (
        measure(*strings, groups, favourable="yes"),
        measure(strings[0], decisions > 0, list(groups), favourable="yes"),
        measure(labels[:, None], 1.0 * decisions, groups),
        measure(1 - labels, 1 - decisions, groups, favourable=0),
    ):
        assert measurement.metrics.equals(expected.metrics)
    assert not measure(*data, seed=1).metrics.equals(expected.metrics)


def test_several_columns_make_intersections():
    labels, decisions, groups = make_sample()
    measurement = measure(labels, decisions, pd.DataFrame({"a": groups % 2, "b": groups // 2}))
    assert measurement.groups.index.unique("group").tolist() == ["0 & 0", "0 & 1", "1 & 0"]
    assert measurement["dp_gap"] == measure(labels, decisions, groups)["dp_gap"]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([0, 1], [0.2, 0.9], "ab"), {}, "Apply a threshold"),
        (([0, 1], ["no", "yes"], "ab"), {}, "labels' own values"),
        ((["no", "yes"], ["no", "yes"], "ab"), {}, "favourable=1"),
        (([0, 1], [True, False], "ab"), {"favourable": 0}, "could mean"),
        (([0, 1], [0, 1], ["a", None]), {}, "groups: 1 missing"),
        (([0, 1], [0, 1], "aa"), {}, "two or more"),
        ((pd.Series([0, 1]), pd.Series([0, 1], [1, 0]), "ab"), {}, "different indexes"),
        (([0, 1], [0, 1], "ab"), {"sample_weight": [1, -1]}, "0 or more"),
        (([0, 1, 1], [0, 1, 1], "aab"), {"sample_weight": [1, 1, 0]}, "'b' has no weight"),
        (([0, 0, 1], [0, 1, 1], "aba"), {"sample_weight": [1, 1, 0]}, "only one class"),
        (([0, 1], [0, 1], "ab"), {"protected": "c"}, "no group 'c'"),
    ],
)
def test_invalid_input_is_rejected(arguments, options, message):
    with pytest.raises(InputError, match=message):
        measure(*arguments[:2], list(arguments[2]), **options)


def test_calibration_and_auc():
    rows, curve = measure_calibration(
        np.repeat([0.25, 0.85], 4), np.array([1, 1, 0, 0] + [1] * 4) > 0, None
    )
    assert [row[1] for row in rows] == pytest.approx([-0.2, 0.2])
    assert curve["observed"] == [0.5, 1]
    labels, _, groups = make_sample()
    assert compute_auc(groups, labels > 0) == pytest.approx(metrics.roc_auc_score(labels, groups))


def test_a_small_group_enters_no_gap_but_a_clear_failure_is_named():
    labels, decisions, groups = make_sample(groups=2)
    labels[:25], decisions[:25], groups[:25] = 0, 0, 2
    measurement = measure(labels, decisions, groups)
    assert (measurement.protected, measurement.reference, measurement.clearly_behind) == (0, 1, [2])
    assert measurement["impact_ratio"] > 0.5
    # At least two groups are always compared.
    assert measure(labels, decisions, groups > 1)["impact_ratio"] == 0


def test_acceptance_counts_every_row_and_errors_the_labelled_ones():
    labels, decisions, groups = make_sample()
    is_labelled = np.random.default_rng(1).random(900) < 0.3 + 0.6 * decisions
    measurement = measure(np.where(is_labelled, labels, np.nan), decisions, groups)
    complete, labelled = (
        measure(labels, decisions, groups),
        measure(*(v[is_labelled] for v in make_sample())),
    )
    for actual in (measurement, measure(None, decisions, groups)):
        for name in ("dp_gap", "impact_ratio"):
            np.testing.assert_allclose(actual.metrics.loc[name], complete.metrics.loc[name])
    for name in ("accuracy", "recall", "eo_max", "pp_gap"):
        assert measurement[name] == pytest.approx(labelled[name])


@pytest.mark.parametrize("share", [0.005, 0.995])
def test_near_constant_decisions_get_no_verdict(share):
    labels, _, groups = make_sample(2000)
    assert measure(labels, np.arange(2000) < 2000 * share, groups).four_fifths == "no verdict"


def test_repeating_each_persons_row_changes_no_interval():
    original = measure(*make_sample(), resamples=5000)
    repeated = measure(
        *np.tile(make_sample(), 3), person=np.tile(np.arange(900), 3), resamples=5000
    )
    estimates = [name for name in original.metrics.index if not name.endswith("_p")]
    for actual, expected in (
        (repeated.groups, original.groups),
        (repeated.metrics.loc[estimates], original.metrics.loc[estimates]),
    ):
        pd.testing.assert_frame_equal(actual, expected, atol=0.008, rtol=0)
