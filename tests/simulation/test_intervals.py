"""Confidence intervals of runs, against their formulas and against independent samples."""

import numpy as np
import pandas as pd
import pytest
from builders import make_applications, make_loan_scenario
from scipy import stats

import fairveil
from fairveil.mechanisms.metrics.verdicts import Effect, Verdict
from fairveil.reporting.standings import Standing, judge_standing

TWO_REGIMES = {"regimes": ["unconstrained", "public"], "rounds": 1, "agents": {"moves": "free"}}


def create_fixed_split(row_count=600, seed=0):
    """Return a scenario whose held-out rows are the same in every replicate."""
    table = make_applications(row_count, seed).assign(is_test=lambda rows: rows.index % 2 == 0)
    return make_loan_scenario(table, held_out="is_test") | TWO_REGIMES | {"replicates": 10}


def get_margin(result, measure):
    """Return the half-width of the interval for the difference in `measure`."""
    row = result.differences("mean").set_index("measure").loc[measure]
    return row["high"] - row["difference"]


def compute_scaled_deviation(rounds, measure):
    """Return the t quantile times the standard deviation of the differences in `measure`."""
    values = rounds.query("round == 1").pivot(index="replicate", columns="regime", values=measure)
    return stats.t.ppf(0.975, len(values) - 1) * (values["public"] - values["unconstrained"]).std()


def test_interval_of_repeated_splits_uses_corrected_variance():
    result = fairveil.run(make_loan_scenario() | TWO_REGIMES, replicates=8)
    assert get_margin(result, "cost") == pytest.approx(
        compute_scaled_deviation(result.rounds, "cost") * np.sqrt(1 / 8 + 1)
    )
    person_count = result.people()["effective"].min() * (1 - 0.7**8) / 0.3
    expected = np.hypot(
        compute_scaled_deviation(result.rounds, "dp_gap") * np.sqrt(1 / 8 + 3 / 7), 3 / person_count
    )
    assert get_margin(result, "dp_gap") == pytest.approx(expected)


def test_fixed_split_intervals_use_stored_resamples(tmp_path):
    result = fairveil.run(create_fixed_split(), out=tmp_path)
    assert result.rounds.query("round == 0").groupby("regime")["acceptance"].nunique().max() == 1
    assert get_margin(result, "cost") == pytest.approx(
        compute_scaled_deviation(result.resampled_rounds, "cost")
    )
    loaded = fairveil.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.differences(), result.differences())
    pd.testing.assert_frame_equal(loaded.group_differences(), result.group_differences())
    fairveil.run(make_loan_scenario() | TWO_REGIMES, out=tmp_path, overwrite=True)
    assert not list(tmp_path.glob("resampled*"))


@pytest.mark.parametrize("is_fixed", [False, True])
def test_intervals_cover_the_mean_of_independent_samples(is_fixed):
    def create_scenario(seed):
        if is_fixed:
            return create_fixed_split(seed=seed)
        return make_loan_scenario(make_applications(600, seed)) | TWO_REGIMES | {"replicates": 10}

    tables = [fairveil.run(create_scenario(seed)).differences("mean") for seed in range(20)]
    rows = pd.concat(tables).query("measure in ['dp_gap', 'dp_signed', 'welfare', 'acceptance']")
    means = rows.groupby("measure")["difference"].transform("mean")
    assert means.between(rows["low"], rows["high"]).mean() >= 0.9


def test_identical_replicates_give_a_nonzero_margin():
    scenario = create_fixed_split() | {"replicates": 2, "decision_maker": {"noise": 0}}
    result = fairveil.run(scenario)
    assert result.by_replicate().groupby("regime")["acceptance"].nunique().max() == 1
    assert get_margin(result, "acceptance") >= 3 / 300


def test_sweep_cell_intervals_match_a_separate_run(tmp_path):
    scenario = create_fixed_split() | {"replicates": 3}
    fairveil.run(scenario, sweep={"population.bootstrap": [False, True]}, out=tmp_path)
    for values, cell in fairveil.load(tmp_path).cells():
        expected = fairveil.run(scenario, **values).differences()
        pd.testing.assert_frame_equal(cell.differences(), expected)


def test_stored_fixed_split_without_resamples_has_no_interval():
    result = fairveil.run(make_loan_scenario() | TWO_REGIMES)
    del result.record["sampling"]
    assert result.differences()["low"].notna().any()
    result.record["scenario"]["population"]["held_out"] = "is_test"
    assert result.differences()["low"].isna().all()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({}, 20), ({"decision_maker.training": "retrain"}, 10), ({"population.size": 20_000}, 5)],
)
def test_default_replicate_count_depends_on_run_cost(changes, expected):
    result = fairveil.run(make_loan_scenario() | TWO_REGIMES, replicates=None, **changes)
    assert (
        result.record["scenario"]["replicates"] == result.rounds["replicate"].nunique() == expected
    )


@pytest.mark.parametrize(
    ("effect", "expected"),
    [
        ((0.03, 0.001, 0.06), Verdict.HIGHER),
        ((-0.03, -0.06, -0.001), Verdict.LOWER),
        ((0.004, 0.001, 0.007), Verdict.NEGLIGIBLE),
        ((0.008, 0.001, 0.015), Verdict.INCONCLUSIVE),
        ((-0.008, -0.052, 0.036), Verdict.INCONCLUSIVE),
        ((0.0, np.nan, np.nan), Verdict.INCONCLUSIVE),
        ((0.0, 0.0, 0.0), Verdict.SAME),
        ((np.nan, np.nan, np.nan), Verdict.UNDEFINED),
    ],
)
def test_effect_verdict(effect, expected):
    assert Effect(*effect).judge(0.01) is expected


def test_negligible_standing_requires_two_narrow_intervals():
    narrow, wide = Effect(0, -0.001, 0.001), Effect(-0.008, -0.052, 0.036)
    assert judge_standing(narrow, narrow) is Standing.NEGLIGIBLE
    assert judge_standing(wide, narrow) is judge_standing(narrow, wide) is Standing.INCONCLUSIVE
