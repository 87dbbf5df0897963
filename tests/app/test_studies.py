from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from builders import DATA, make_loan_scenario, make_loans
from scipy import integrate, stats

import fairveil
from fairveil import InputError
from fairveil.simulation.population_cache import PopulationCache
from fairveil.studies import disclosure_design
from fairveil.studies.replication import hypotheses, rawls_paper, theory

SMALL = {"population": {"size": 2000, "gaussian": {"training_size": 2000}}, "rounds": 10}


@pytest.fixture(autouse=True)
def reduced_resampling(monkeypatch):
    monkeypatch.setattr(hypotheses, "RESAMPLES", 4)
    monkeypatch.setattr(rawls_paper, "SPLITS", 2)


def test_welfare_matches_equation_25_in_its_limit():
    simulated = fairveil.run(theory.build_limit_scenario()).summary()["welfare"]
    expected = theory.compute_qualified_probability(theory.GROUP_THRESHOLDS).mean()
    error = np.sqrt(expected * (1 - expected) / theory.LIMIT_AGENTS)
    assert 0.2 < expected < 0.8 and abs(simulated["public"] - expected) < 3 * error
    assert (
        abs(
            simulated["private"]
            - theory.compute_qualified_probability(theory.COMMON_THRESHOLD)[1] / 2
        )
        < 3 * error
    )


def test_equation_24_is_the_integral_over_the_features():
    def compute_density(skill, test):
        x = np.array([skill, test])
        moved = x + (6 - theory.SCORER_WEIGHTS @ x) * theory.SCORER_WEIGHTS / (
            theory.SCORER_WEIGHTS @ theory.SCORER_WEIGHTS
        )
        return (
            np.exp(-((x - 0.25) @ (x - 0.25)) / 2)
            / (2 * np.pi)
            * stats.norm._cdf((theory.TRUE_WEIGHTS @ moved - 1.5) / 0.5)
        )

    expected = integrate.dblquad(compute_density, -7, 7, -7, 7, epsabs=1e-6)[0]
    assert theory.compute_qualified_probability(theory.GROUP_THRESHOLDS)[0] == pytest.approx(
        expected, abs=1e-5
    )


def test_beliefs_converge_at_the_rate_of_the_divergence():
    simulated, predicted, _ = (trace["y"] for trace in theory.plot_convergence().figure["data"])
    assert simulated[-1] < -1
    np.testing.assert_allclose(simulated[5:], predicted[5:], rtol=0.05)


def test_bootstrap_margin_matches_the_variation_between_fresh_tables():
    changes = {
        "rounds": 1,
        "regimes": "unconstrained",
        "decision_maker.thresholds": {"none": 47_000},
    }
    roles = {"score": "income", "mutable": None}
    fresh = [
        fairveil.run(make_loan_scenario(make_loans(seed=seed), **roles), replicates=1, **changes)
        .summary()["welfare"]
        .item()
        for seed in range(60)
    ]
    resampled = fairveil.run(make_loan_scenario(**roles, bootstrap=True), replicates=60, **changes)
    _, margin = resampled.estimate_statistic(lambda results: results.by_replicate()["welfare"])
    assert margin == pytest.approx(2 * np.std(fresh), rel=0.3)


def test_verdicts_follow_from_the_runs(command):
    assignments = "--set", "population.size=4000", "--set", "population.gaussian.training_size=4000"
    status, output, _ = command("reproduce", "reversal", "--points", "8", *assignments)
    study = fairveil.load("results/reversal-claims")
    verdicts, verdict_map = study.tables["claims"].set_index("claim"), study.tables["map"]
    assert status == 0 and list(verdicts.index) == list(hypotheses.CLAIMS) and "Theorem 3" in output

    population = {"size": 4000, "gaussian": {"training_size": 4000}}
    paired = fairveil.run("reversal", replicates=4, population=population).differences("mean")
    row = paired.query("regime == 'public' and measure == 'dp_gap'").iloc[0]
    assert verdicts.loc["Lemma 1", ["effect", "low", "high"]].tolist() == pytest.approx(
        row[3:].tolist()
    )
    assert (
        verdict_map["verdict"].eq("holds") == (verdict_map["low"] > verdict_map["smallest"])
    ).all()
    assert (
        verdict_map["verdict"].eq("fails") == (verdict_map["high"] < verdict_map["smallest"])
    ).all()
    assert set(verdict_map["verdict"]) == {"holds", "fails", "inconclusive"}
    points = study.tables["points"]
    first_point = points.filter(like=".").to_dict("records")[0]
    gaps = fairveil.run("reversal", replicates=3, population=population, **first_point).summary(
        "mean"
    )["dp_gap"]
    assert points["Theorem 3"][0] == pytest.approx(gaps["public"] - gaps["pfa"])
    assert verdicts["share_of_points"]["Lemma 1"] == (points["Lemma 1"] > 0.01).mean()
    differs = verdicts["as_given"].eq("holds") != verdicts["at_noise_0"].eq("holds")
    assert (verdicts["verdict"].eq("depends on noise") == differs).all()


def test_reproduce_runs_available_data_sets_and_lists_skipped_ones(command, tmp_path):
    status, output, _ = command("reproduce", "--points", "4", "--set", "population.size=1000")
    assert status == 0 and all(
        f"{name} was skipped" in output for name in ("credit", "diabetes", "paysim")
    )
    page = (tmp_path / "results/reproduce/report.html").read_text("utf-8")
    titles = [f"PFA Figure {n}" for n in range(5, 10)] + [f"Rawls Figure {n}" for n in range(2, 7)]
    assert all(
        title in page for title in [*titles, "Table 4: the paper", "Eq. 39", "Eq. 41", "Eq. 21"]
    )


def test_the_designer_finds_the_best_set_by_enumeration(tmp_path):
    pool, measures = ["none", "eo", "dp@0.1"], ["welfare", "dp_gap"]
    metrics = {
        name: fairveil.run("reversal", **SMALL, regimes=regime).summary("mean")[measures].iloc[0]
        for name, regime in (("everything", "public"), ("nothing", "private"))
    }
    for decoys in (subset for count in (1, 2, 3) for subset in combinations(pool, count)):
        belief = {"candidates": sorted(["dp", *decoys])}
        result = fairveil.run("reversal", **SMALL, regimes="pfa", agents={"belief": belief})
        metrics[", ".join(belief["candidates"])] = result.summary("mean")[measures].iloc[0]
    metrics = pd.DataFrame(metrics).T
    limit = metrics.loc[metrics["welfare"].idxmax(), "dp_gap"] - 1e-9
    study = fairveil.design("reversal", **SMALL, pool=pool, limit=limit)
    winner = study.record["winner"]
    assert (
        winner
        == metrics.query("dp_gap <= @limit")["welfare"].idxmax()
        != metrics["welfare"].idxmax()
    )
    undominated = [
        not ((metrics["welfare"] > row.welfare) & (metrics["dp_gap"] <= row.dp_gap)).any()
        for row in metrics.itertuples()
    ]
    assert study.tables["options"]["on_frontier"].tolist() == undominated

    study.save(tmp_path)
    saved_metrics = fairveil.run(tmp_path / "scenario.yaml").summary("mean")[measures].iloc[-1]
    assert saved_metrics.tolist() == metrics.loc[winner].tolist()
    loaded = fairveil.load(tmp_path)
    assert loaded.tables["options"].equals(study.tables["options"]) and loaded.texts == study.texts


def test_design_recommends_nothing_when_the_winner_depends_on_the_seed():
    studies = [
        fairveil.design("german", seed=seed, rounds=10, pool=["none", "eo", "pp"])
        for seed in range(3)
    ]
    assert len({study.record["winner"] for study in studies}) > 1
    for study in studies:
        assert study.brief[1].text.startswith(("This study cannot tell", "It hardly matters"))
    low_cost = {"agents.cost.weight": 2, "agents.cost.by_group.female": 0.25}
    assert fairveil.design("adult", limit=0.03, rounds=5, replicates=1, pool=[], **low_cost).record[
        "measurable"
    ]


def test_design_over_ranges_uses_the_mean_of_single_runs():
    uncertain = {"agents.cost.weight": [1, 16]}
    study = fairveil.design(
        "reversal", **SMALL, replicates=1, pool=["none"], points=2, uncertain=uncertain
    )
    welfare = pd.DataFrame([
        fairveil.run(
            "reversal", **SMALL, replicates=1, regimes="public,private,pfa",
            agents={"cost": {"weight": weight}, "belief": {"candidates": "dp,none"}},
        ).summary("mean")["welfare"]
        for weight in (1, 16)
    ])  # fmt: skip
    options = study.tables["options"]
    assert options["welfare"].tolist() == pytest.approx(welfare.mean().tolist())
    regrets = [max(row.max() - row[name] for _, row in welfare.iterrows()) for name in welfare]
    assert options["worst_regret"].tolist() == pytest.approx(regrets)


def test_search_and_confirmation_rows_are_disjoint():
    scenario = fairveil.load_scenario(make_loan_scenario())
    search_cache, confirmation_cache, _ = disclosure_design._split_population(
        scenario, PopulationCache()
    )
    search_table, table = (
        cache.get_population(scenario).table for cache in (search_cache, confirmation_cache)
    )
    assert sorted([*search_table.features.index, *table.features.index[table.held_out]]) == list(
        range(1, 601)
    )


def test_design_reports_an_infeasible_limit_and_rejects_a_large_pool(command):
    overrides = "--set", "rounds=2", "--set", "replicates=2"
    status, output, _ = command(
        "design",
        "german",
        "--candidate",
        "eo",
        "--set",
        "population.mutable=[]",
        "--limit",
        "0",
        *overrides,
    )
    assert status == 0 and "No option keeps the mean DP gap within 0" in " ".join(output.split())
    _, output, _ = command(
        "design",
        "german",
        "--candidate",
        "dp@0.011",
        *overrides,
        "--objective",
        "net_welfare",
        "--limit",
        "1",
    )
    assert "Behind the veil" in output
    with pytest.raises(InputError, match="at most 10"):
        fairveil.design("german", pool=[f"dp@0.{n}1" for n in range(1, 12)])


def test_study_format_1_and_run_format_2_load(tmp_path):
    study = fairveil.load(DATA / "study-format-1")
    assert study.record["winner"] in set(study.tables["options"]["publish"])
    sweep = fairveil.load(DATA / "format-2")
    assert sweep.at({"agents.belief.rate": 1}).agents["accepted"].dtype == bool
    sweep.save(tmp_path)
    assert (tmp_path / "rounds.csv").read_bytes() == (DATA / "format-2/rounds.csv").read_bytes()
