"""Single runs: reference values, shared draws, user scores and summaries."""

import io

import numpy as np
import pandas as pd
import pytest
from builders import DATA, make_loan_scenario, make_loans
from scipy import stats
from scipy.special import expit, logit

import fairveil
from fairveil import InputError, StrategicModel
from fairveil.simulation.populations.tabular import draw_qualification
from fairveil.simulation.results.io import write_table


def split_by_regime(result):
    """Return each regime's rows of `result.rounds`, without the `regime` column."""
    return {
        name: rows.drop(columns="regime").reset_index(drop=True)
        for name, rows in result.rounds.groupby("regime")
    }


def make_scored_loans(rows=600):
    """Return the loans table with a score column, `risk`."""
    frame = make_loans(rows)
    return frame.assign(risk=(frame["income"] - 47_000) / 9_000 + (frame["age"] - 45) / 30)


def make_score_scenario(frame, **population):
    """Return a scenario on the scores in `frame`, without any feature."""
    return make_loan_scenario(
        frame[["risk", "sex", "repaid"]], score="risk", mutable=None, **population
    )


def test_the_six_agent_example():
    expected = pd.read_csv(DATA / "six-rounds.csv")
    actual = fairveil.run(DATA / "six.yaml").rounds.query("round > 0").reset_index(drop=True)
    pd.testing.assert_frame_equal(actual[expected.columns], expected, rtol=0, atol=1e-5)


def test_regimes_share_agents_and_draws():
    """Without a constraint there is nothing to disclose, so four regimes are one."""
    changes = {"decision_maker.mechanism": "none", "agents.belief.prior": [1, 0, 0, 0]}
    tables = split_by_regime(fairveil.run(make_loan_scenario(), replicates=1, **changes))
    for regime in ("public", "private", "pfa"):
        pd.testing.assert_frame_equal(tables[regime], tables["unconstrained"], atol=1e-7)


def test_a_regime_does_not_depend_on_the_others_or_on_later_replicates():
    alone = fairveil.run(make_loan_scenario(), regimes="pfa", replicates=1).rounds
    with_others = fairveil.run(make_loan_scenario()).rounds.query(
        "regime == 'pfa' and replicate == 0"
    )
    pd.testing.assert_frame_equal(alone, with_others.reset_index(drop=True), check_exact=True)


@pytest.mark.parametrize("name", ["german", "gaussian"])
def test_replicates_and_seeds_differ(name):
    runs = [fairveil.run(name, rounds=1, replicates=2, regimes="pfa", seed=seed) for seed in (0, 1)]
    assert len({cost for run in runs for cost in run.get_trajectories("pfa", "cost")[:, 1]}) == 4


def test_agents_are_held_out_and_start_qualified_as_labelled():
    model, frame = StrategicModel(make_loan_scenario()), make_loans()
    rows = model.agents.get("row")
    assert sorted([*rows, *(model.replicate.sample.training.features.index - 1)]) == list(
        range(600)
    )
    assert model.agents.get("qualified") == frame["repaid"].iloc[rows].eq("yes").tolist()
    assert model.agents.get("group") == frame["sex"].iloc[rows].tolist()


@pytest.mark.parametrize("label", [True, False])
def test_qualification_is_logistic_given_the_label(label):
    rng = np.random.default_rng(0)
    drawn = draw_qualification(np.full(20_000, 0.8), np.full(20_000, label), rng)
    unconditional = rng.logistic(0.8, size=60_000)
    assert stats.ks_2samp(drawn, unconditional[(unconditional >= 0) == label]).pvalue > 0.001


def test_welfare_matches_the_closed_form_when_everyone_lands_on_the_threshold():
    """PFA Eq. 25, with one feature: all end at the same point, so only the noise is left."""
    groups = {"a": {"mean": [0.5]}, "b": {"mean": [-0.5], "sd": 0.5}}
    model = StrategicModel(
        {
            "population": {
                "size": 200_000,
                "gaussian": {"weights": {"x": 1}, "noise": 4, "threshold": 5, "groups": groups},
            }
        },
        "public",
        decision_maker={"noise": 0, "thresholds": {"dp": {"a": 0.8, "b": 0.2}}},
        agents={"improvement": 1, "cost": {"weight": 1e-3}},
    )
    model.step()
    scorer = model.decision_maker.scorer
    final_features = (np.array([0.8, 0.2]) - scorer.intercept) / scorer.weights["x"]
    assert model.measures["acceptance"] == 1
    assert model.measures["welfare"] == pytest.approx(
        stats.norm.cdf((final_features - 5) / 4).mean(), abs=0.004
    )


def test_pure_gaming_qualifies_nobody():
    def count_qualified(**changes):
        groups = fairveil.run(
            make_loan_scenario(), regimes="public", replicates=1, **changes
        ).groups
        return (groups["tp"] + groups["fn"]).groupby(groups["round"]).sum()

    assert count_qualified(agents={"improvement": 0}).nunique() == 1
    assert count_qualified(population={"gameable": ["income", "savings"]}).nunique() == 1
    assert count_qualified(agents={"improvement": 1}).diff()[1] > 0


def test_nobody_moves_without_mutable_features():
    result = fairveil.run(make_loan_scenario(mutable=[]), replicates=1)
    assert (result.rounds[["cost", "moved"]] == 0).all(axis=None)
    assert result.groups["social_burden"].isna().all()


def test_shared_beliefs_learn_at_a_rate_at_which_individual_ones_do_not():
    def compute_belief(shared):
        agents = {"belief": {"rate": 0.002, "shared": shared}}
        return (
            fairveil.run("gaussian", regimes="pfa", replicates=1, agents=agents)
            .summary()["belief_true"]
            .item()
        )

    assert compute_belief(False) < 0.27 and compute_belief(True) > 0.99


def test_explicit_and_random_priors():
    explicit = StrategicModel(
        make_loan_scenario(), agents={"belief": {"prior": {"pp": 1, "eo": 5, "dp": 2, "none": 0}}}
    )
    assert explicit.agents[3].beliefs.tolist() == [0, 0.25, 0.625, 0.125]
    random = StrategicModel(make_loan_scenario(size=5000), agents={"belief": {"prior": "random"}})
    assert stats.kstest(random.applicants.beliefs[2], stats.beta(1, 3).cdf).pvalue > 0.001


def test_the_scorer_uses_the_group_only_when_told_to_and_the_blinded_one_never():
    frame = make_loans().assign(title=lambda rows: rows["sex"].map({"female": "Ms", "male": "Mr"}))

    def get_inputs(regime, **settings):
        model = StrategicModel(
            make_loan_scenario(frame, sensitive="age"), regime, decision_maker=settings
        )
        return set(model.decision_maker.scorer.inputs) - {"income", "savings", "region"}

    assert get_inputs("public") == {"title"}
    assert get_inputs("public", use_sensitive=True) == {"title", "sex", "age"}
    assert get_inputs("rawlsian", use_sensitive=True) == set()


def test_a_users_thresholds_never_apply_to_the_blinded_scorer():
    settings = {
        "thresholds": {"none": 9, "dp": 9},
        "postprocess": True,
        "acceptance": "free",
    }
    blinded = StrategicModel(
        make_loan_scenario(), "rawlsian", decision_maker=settings
    ).decision_maker
    assert blinded.mechanism == "dp" and (blinded.thresholds.abs() < 3).all(axis=None)


def test_intersections_make_more_groups():
    result = fairveil.run(
        make_loan_scenario(make_loans(3000), group=["sex", "region"], size=6000),
        regimes="pfa",
        replicates=1,
    )
    last = result.groups.query("regime == 'pfa' and replicate == 0 and round == 3")
    assert len(last) == 6 and "female & north" in set(last["group"]) and last["size"].sum() == 6000
    assert result.get_trajectories("pfa", "dp_gap")[0, 3] == np.ptp(last["acceptance"])


def test_round_zero_is_the_users_own_decisions_even_within_1e_12_of_the_threshold():
    frame = make_scored_loans()
    frame.loc[:3, "risk"] = [0.3, 0.3 - 1e-12, 0.3, 0.3 - 1e-12]
    model = StrategicModel(
        make_score_scenario(frame), "unconstrained", decision_maker={"thresholds": {"none": 0.3}}
    )
    decisions = dict(zip(model.agents.get("row"), model.agents.get("accepted"), strict=True))
    assert decisions == (frame["risk"] >= 0.3).to_dict()


def test_probabilities_and_reversed_scores_give_the_run_of_their_logits():
    frame = make_scored_loans()

    def run_on_scores(risk, threshold, **population):
        scenario = make_score_scenario(frame.assign(risk=risk), **population)
        return fairveil.run(scenario, decision_maker={"thresholds": {"none": threshold}})

    expected = run_on_scores(frame["risk"], logit(0.7))
    default_risk = run_on_scores(
        expit(-frame["risk"]), 0.3, score_kind="probability", higher_is="worse"
    )
    pd.testing.assert_frame_equal(expected.rounds, default_risk.rounds, atol=1e-6)
    fitted = [
        result.record["fits"][0]["mechanisms"]["dp"]["thresholds"]["male"]
        for result in (expected, default_risk)
    ]
    assert expit(-fitted[0]) == pytest.approx(fitted[1])
    assert any("fitted on the agents themselves: dp, eo and pp" in note for note in expected.notes)


def test_a_score_alone_leaves_nothing_to_blind():
    assert (
        "rawlsian"
        not in fairveil.run(
            make_score_scenario(make_scored_loans()), rounds=1, replicates=1
        ).regimes
    )
    with pytest.raises(InputError, match="regimes: 'rawlsian'"):
        fairveil.run(make_score_scenario(make_scored_loans()), regimes="rawlsian")


@pytest.mark.parametrize("mutable", [None, ["income"]])
def test_features_beside_a_score_serve_only_the_rawlsian_regime(mutable):
    result = fairveil.run(make_loan_scenario(make_scored_loans(), score="risk", mutable=mutable))
    alone = split_by_regime(fairveil.run(make_score_scenario(make_scored_loans())))
    pd.testing.assert_frame_equal(split_by_regime(result)["pfa"], alone["pfa"])
    assert result.summary().loc["rawlsian", "cost"] > 0
    assert any("not comparable" in note for note in result.notes)


def test_sixteen_candidates_of_the_users_own():
    thresholds = {f"cut{k}": {"female": k / 10 - 1, "male": 0} for k in range(16)}
    result = fairveil.run(
        make_score_scenario(make_scored_loans()),
        regimes="pfa",
        decision_maker={"mechanism": "cut3", "thresholds": thresholds},
        agents={"belief": {"candidates": list(thresholds), "shared": True}},
    )
    women = result.groups.query("group == 'female' and round == 3")
    assert women.filter(regex="^belief_").mean().idxmax() == "belief_cut3"


def test_a_tolerance_too_tight_is_an_error_only_for_the_true_mechanism():
    # Training groups of 58 and 85 share no acceptance rate but 0 and 1.
    frame = make_scored_loans(203).sort_values("risk").assign(repaid=["no"] * 101 + ["yes"] * 102)
    scenario = make_score_scenario(
        frame.assign(sex=np.resize(["female", "male", "female", "male", "male"], 203))
    )
    with pytest.raises(InputError, match=r"decision_maker.tolerance.*smallest useful"):
        fairveil.run(scenario, decision_maker={"mechanism": "dp", "tolerance": 0})
    result = fairveil.run(scenario, decision_maker={"mechanism": "none", "tolerance": {"dp": 0}})
    assert any("'dp' was relaxed" in note for note in result.notes)


def test_summaries_and_paired_differences():
    result = fairveil.run(make_loan_scenario(), replicates=4)
    pfa, public = (
        result.get_trajectories(name, "welfare")[:, 1:].mean(axis=1) for name in ("pfa", "public")
    )
    row = result.differences("mean").query(
        "regime == 'pfa' and baseline == 'public' and measure == 'welfare'"
    )
    expected = stats.ttest_rel(pfa, public).confidence_interval()
    assert row["difference"].item() == pytest.approx(np.mean(expected))
    assert row["low"].item() < expected.low < expected.high < row["high"].item()
    assert result.summary("mean").loc["pfa", "welfare"] == pytest.approx(pfa.mean())
    assert result.summary().loc["pfa", "welfare"] == pytest.approx(
        result.get_trajectories("pfa", "welfare")[:, -1].mean()
    )


def test_an_undefined_gap_stays_undefined_in_the_summary():
    thresholds = {"dp": {"female": "inf", "male": 0}}
    result = fairveil.run(
        make_score_scenario(make_scored_loans()),
        regimes="public",
        decision_maker={"thresholds": thresholds},
    )
    assert np.isnan(result.summary("mean").loc["public", "pp_gap"])
    assert result.summary().loc["public", "impact_ratio"] == 0


def test_the_callers_objects_are_not_changed():
    scenario = make_loan_scenario()
    fairveil.run(scenario, replicates=1, population={"size": 100}, **{"agents.belief.rate": 1})
    pd.testing.assert_frame_equal(scenario["population"].pop("data"), make_loans())
    assert "size" not in scenario["population"] and "agents" not in scenario


def test_tables_are_written_as_pandas_would():
    rng = np.random.default_rng(0)
    edges = np.nextafter(10.0 ** np.arange(-8, 18), [[0], [np.inf]]).ravel()
    numbers = np.r_[-0.0, 0, np.nan, np.inf, -3, 10.0 ** np.arange(-8, 18), edges]
    numbers = np.r_[numbers, rng.normal(size=2000) * 10.0 ** rng.integers(-20, 20, 2000)]
    texts = rng.choice(np.array(["", None, 'a, "b"', "two\nlines", "é"], object), len(numbers))
    table = pd.DataFrame({"double": numbers, "single": numbers.astype("f4"), "a, b": texts})
    table = table.assign(kind=pd.Categorical(texts), flag=numbers > 0, count=table.index - 50)
    write_table(table, written := io.BytesIO())
    table.loc[0, ["double", "single"]] = 0
    assert written.getvalue().decode() == table.to_csv(
        index=False, na_rep="NaN", lineterminator="\n"
    )
