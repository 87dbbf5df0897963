"""`explore`: regions and rankings on known answers, and sampled points against single runs."""

import numpy as np
import pandas as pd
import pytest
from builders import make_applications, make_loan_scenario
from scipy.stats import qmc

import fairveil
from fairveil import InputError, StrategicModel
from fairveil.reporting.run.conclusion import judge_withholding
from fairveil.simulation.execution.plan import ExecutionPlan
from fairveil.studies.scenario_discovery import estimate_total_effects, find_region

SMALL_SCENARIO = make_loan_scenario() | {"replicates": 1}


def sample_points(count, seed=0):
    return pd.DataFrame(qmc.Sobol(6, seed=seed).random(count), columns=list("abcdef"))


@pytest.mark.parametrize("seed", range(3))
def test_known_region_is_found_despite_label_noise(seed):
    points = sample_points(256, seed).assign(kind=np.resize(["x", "y", "z"], 256))
    is_inside = (points["b"] < 0.6) & (points["e"] > 0.3) & (points["kind"] != "y")
    noisy_labels = is_inside.to_numpy() ^ (np.random.default_rng(seed).random(256) < 0.04)
    for labels in (noisy_labels, ~noisy_labels):
        region = find_region(points, labels)
        bounds = {
            (condition.key, condition.operator): condition.value for condition in region.conditions
        }
        assert bounds.pop(("kind", "!=")) == "y" and region.is_exception == (
            labels is not noisy_labels
        )
        assert bounds == pytest.approx({("b", "<"): 0.6, ("e", ">"): 0.3}, abs=0.05)
        assert abs(region.inside - region.outside) > 0.75 and region.test_count == 128


def test_pure_noise_gives_no_region_and_no_sensitivity():
    rng = np.random.default_rng(0)
    for count, share in [(16, 0.5), (64, 0.2), (256, 0.5), (256, 0.05), (256, 0), (256, 1)] * 10:
        assert find_region(sample_points(count), rng.random(count) < share) is None
    assert estimate_total_effects(sample_points(256), rng.normal(size=256)).max() < 0.05


def test_sensitivities_match_ishigami_total_effects():
    points = sample_points(1024)
    a, b, c = (2 * np.pi * (points[key].to_numpy() - 0.5) for key in "abc")
    actual = estimate_total_effects(points, np.sin(a) + 7 * np.sin(b) ** 2 + 0.1 * c**4 * np.sin(a))
    assert actual.sort_values(ascending=False).index[:3].tolist() == ["a", "b", "c"]
    assert actual.tolist() == pytest.approx([0.558, 0.442, 0.244, 0, 0, 0], abs=0.13)


@pytest.fixture(scope="module")
def study():
    return fairveil.explore(SMALL_SCENARIO, points=16)


def test_point_metrics_equal_those_of_a_single_run(study):
    keys, points = list(study.record["ranges"]), study.tables["points"]
    assert list(points)[:9] == ["point", "regime", *keys] and "agents.cost.by_group.female" in keys
    for _, rows in list(points.groupby("point"))[::5]:
        result = fairveil.run(SMALL_SCENARIO, **rows[keys].to_dict("records")[0])
        np.testing.assert_allclose(rows[result.measures], result.summary("mean"), atol=1e-12)
        assert rows["four_fifths"].tolist() == result.four_fifths("mean").tolist()
        groups = result.groups.query("round > 0").groupby(["regime", "group"], sort=False)
        worst = groups["welfare"].mean().groupby("regime", sort=False).min()
        np.testing.assert_allclose(rows["worst_off"], worst)


def test_shares_and_regrets_follow_from_the_points(study):
    by_point = [rows.set_index("regime") for _, rows in study.tables["points"].groupby("point")]
    for row in study.tables["regimes"].itertuples():
        regrets = [point["welfare"].max() - point["welfare"][row.regime] for point in by_point]
        excess_gaps = [point["dp_gap"][row.regime] - point["dp_gap"].min() for point in by_point]
        assert (row.regret_objective, row.best_gap) == (
            max(regrets),
            np.mean(np.array(excess_gaps) <= 0.01),
        )
    minimax_regime = study.tables["regimes"].set_index("regime")["regret_worst_off"].idxmin()
    assert f"worst-off group, under {minimax_regime} " in " ".join(
        getattr(b, "text", "") for b in study.brief
    )


def test_serial_parallel_and_resumed_give_the_same_files(study, tmp_path, monkeypatch):
    study.save(tmp_path / "serial")
    fairveil.explore(SMALL_SCENARIO, points=16, workers=2, out=tmp_path / "parallel")
    run_job, jobs = ExecutionPlan.run_job, []

    def run_until_interrupted(self, job, tick):
        if len(jobs) == 5:
            jobs.append(None)
            raise KeyboardInterrupt
        jobs.append(job)
        return run_job(self, job, tick)

    monkeypatch.setattr(ExecutionPlan, "run_job", run_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        fairveil.explore(SMALL_SCENARIO, points=16, out=tmp_path / "resumed")
    fairveil.explore(SMALL_SCENARIO, points=16, out=tmp_path / "resumed")
    serial, *other_modes = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("serial", "parallel", "resumed")
    )
    assert other_modes == [serial] * 2 and len(jobs) == 17
    for name, table in fairveil.load(tmp_path / "resumed").tables.items():
        pd.testing.assert_frame_equal(table, study.tables[name], check_dtype=False)


def test_explicit_settings_are_fixed_but_init_defaults_are_not(command):
    study = fairveil.explore(
        SMALL_SCENARIO, points=2, agents={"improvement": 0, "belief": {"shared": True}}
    )
    assert study.record["fixed"] == ["agents.improvement", "agents.network.neighbours"]
    make_applications(300).to_csv("loans.csv", index=False)
    assert command("init", "loans.csv", "--favourable", "yes")[0] == 0
    overrides = "--set", "rounds=2", "--set", "replicates=2"
    status, output, _ = command("explore", "loans.yaml", "--points", "2", *overrides)
    assert status == 0 and fairveil.load("results/loans-explore").record["fixed"] == []
    assert "\nOver 2 points" in output and "It takes 64 points" in output
    assert "fairveil explore" in command("run", "loans.yaml", *overrides)[1]


def test_uncertain_keys_accept_lists_strings_and_integers(tmp_path):
    (path := tmp_path / "scenario.yaml").write_text(
        "population: {dataset: german}\nreplicates: 1\nregimes: [pfa]\nuncertain:\n"
        "  rounds: {uniform: [2, 9]}\n  decision_maker.mechanism: [dp, EO]\n  agents.network: "
        "[0, 4]"
    )
    points = fairveil.explore(path, points=8).tables["points"]
    assert points["rounds"].between(2, 9).all() and points["rounds"].dtype.kind == "i"
    assert set(points["decision_maker.mechanism"]) == {"dp", "eo"}
    assert set(points["agents.network"]) == {0, 4}


def test_failed_point_is_reported_and_excluded():
    study = fairveil.explore(
        SMALL_SCENARIO,
        points=4,
        uncertain={
            "decision_maker.proxy_cut": [0, 0.5],
            "population.drop": [["age", "region"], []],
        },
    )
    assert 0 < len(study.failures) == 4 - study.record["points"]
    assert "decision_maker.proxy_cut = 0" in study.record["notes"][-1]


@pytest.mark.parametrize(
    ("uncertain", "message"),
    [
        (
            {"agents.improvement": {"uniform": [0.5, 0.5]}},
            "uncertain.agents.improvement: .* lowest",
        ),
        ({"agents.improvement": []}, "uncertain.agents.improvement.*at least 2"),
        ({"agents.improvement": {"uniform": [0, 2]}}, "uncertain: with agents.improvement = 2"),
        ({"agents.improvment": [0, 1]}, "unknown key.*'improvement'"),
        ({"agents.cost.weight": {"loguniform": [0, 2]}}, "greater than 0"),
        ({"agents.cost.by_group.women": [1, 2]}, "no group 'women'"),
        ({"agents.cost.weight": {"min": 1, "max": 2}}, "weight: .*It should be a list, {uniform"),
        ({"regimes": ["pfa", "public"]}, "'regimes' cannot vary"),
    ],
)
def test_invalid_range_is_rejected_before_any_job_runs(uncertain, message, monkeypatch):
    monkeypatch.setattr(ExecutionPlan, "run_job", None)
    with pytest.raises(InputError, match=message):
        fairveil.explore(SMALL_SCENARIO, uncertain=uncertain)


@pytest.mark.parametrize("share", [0.05, 0.3])
@pytest.mark.parametrize(
    "overrides", [{}, {"agents.moves": "free"}, {"decision_maker.noise": 0}], ids=str
)
def test_calibrated_cost_weight_gives_the_requested_crossing_share(share, overrides):
    """The agents here are copies of the training rows, so their round shows the share."""
    frame = make_applications(1500)
    scenario = make_loan_scenario(
        pd.concat([frame.assign(test="no"), frame.assign(test="yes")]), held_out="test"
    )
    changes = overrides | {
        "agents.cost": {"weight": {"crossing": share}, "by_group": {"female": 2}}
    }
    model = StrategicModel(scenario, "unconstrained", **changes)
    threshold = model.decision_maker.thresholds.iloc[0, 0]
    rejected = model.agents.select(lambda agent: agent.score < threshold)
    model.step()
    crossing_share = np.mean([agent.score + agent.move >= threshold - 1e-6 for agent in rejected])
    assert crossing_share == pytest.approx(share, abs=0.01)
    weight = fairveil.run(scenario, rounds=1, **changes).record["cost_weight"]
    assert {agent.cost_weight for agent in rejected} == {weight, 2 * weight}


def test_unreachable_crossing_share_is_rejected_with_the_maximum():
    scenario = make_loan_scenario(make_applications(3000)) | {
        "agents": {"policy": {"never": 3, "expected": 1}}
    }
    with pytest.raises(InputError, match=r"crossing: at most 0\.2[3-7]\d of those"):
        fairveil.run(scenario, **{"agents.cost.weight": {"crossing": 0.5}})


def test_a_fixed_split_is_explored_with_the_verdicts_of_single_runs():
    scenario = make_loan_scenario(held_out="age >= 40") | {"regimes": "public,private"}
    points = fairveil.explore(scenario, points=2).tables["points"].query("regime == 'private'")
    changes = points.filter(like=".").to_dict("records")[0]
    result = fairveil.run(scenario, **changes)
    assert points["dp_gap"].iloc[0] == pytest.approx(result.summary("mean")["dp_gap"]["private"])
    assert judge_withholding(result, "dp_gap") == {"private": points["against_public"].iloc[0]}
