"""Repeated rows per person, identifier columns and small groups."""

import re

import numpy as np
import pandas as pd
import pytest
from builders import LOAN_ROLES, extract_text, make_applications
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fairveil
from fairveil.auditing import report
from fairveil.mechanisms.training.split import assign_folds
from fairveil.reporting.run import summary
from fairveil.scenarios.tables.builder import load_table

ROLES = {"label": "repaid", "favourable": "yes", "group": "sex", "folds": 0}
TABLE = make_applications(300)
WITH_IDENTIFIERS = TABLE.assign(
    name=[f"Secret{n}" for n in range(300)],
    contact=[f"secret{n}@example.org" for n in range(300)],
    Kunde=[f"Secret {n}" for n in range(300)],
    customer_id=31_415_000 + np.random.default_rng(0).permutation(999)[:300],
    town=[f"Secretville{n}" if n < 30 else f"town {n % 9}" for n in range(300)],
)


def read_table(frame, **keys):
    return load_table(fairveil.load_scenario(frame, population=LOAN_ROLES | keys).population)


def make_null_table(kind, seed):
    """Return a table whose group is independent of every other column, and its population keys."""
    rng = np.random.default_rng([seed, 1])
    frame = make_applications(3000 if kind == "weights" else 250, seed)
    frame["sex"] = rng.choice(["female", "male"], len(frame))
    if kind == "weights":
        return frame.assign(w=rng.lognormal(0, 1.5, 3000)), {"weight": "w"}
    frame = pd.concat([frame.assign(client=range(250))] * 12, ignore_index=True)
    frame["income"] += rng.integers(-1, 2, 3000) * 12_000 * (kind == "rows that differ")
    return frame, {}


parametrize_table_kinds = pytest.mark.parametrize(
    "kind", ["equal rows", "rows that differ", "weights"]
)


@parametrize_table_kinds
def test_gap_test_has_nominal_size_under_the_null(kind):
    significant_count = 0
    for seed in range(200):
        frame, keys = make_null_table(kind, seed)
        options = {"sample_weight": frame["w"]} if keys else {"person": frame["client"]}
        measurement = fairveil.measure(
            None, frame["income"] > 48_000, frame["sex"], resamples=200, **options
        )
        significant_count += measurement["dp_gap_p"] < 0.05
    assert 2 <= significant_count <= 16
    audit = fairveil.audit(frame, group="sex", decision="income > 48000", **keys)
    assert audit.estimate("baseline", "dp_gap") == pytest.approx(
        measurement.metrics.loc["dp_gap"].tolist()
    )


@pytest.mark.usefixtures("no_audit_diagnostics")
def test_fitted_baseline_gap_test_has_nominal_size_under_the_null():
    rows = [
        fairveil.audit(
            make_null_table("rows that differ", seed)[0],
            **ROLES,
            missing=[],
            resamples=100,
            acceptance="free",
            constraint="maximin",
        )
        .summary()
        .loc["baseline", ["dp_gap", "dp_gap_chance", "dp_gap_p"]]
        for seed in range(100)
    ]
    gap, chance_gap, p = np.transpose(rows)
    assert (p < 0.05).mean() <= 0.08 and gap.mean() == pytest.approx(chance_gap.mean(), rel=0.2)


@parametrize_table_kinds
def test_run_gap_under_the_null_equals_the_chance_gap(kind):
    gaps = []
    for seed in range(40):
        frame, keys = make_null_table(kind, seed)
        result = fairveil.run(
            frame, population=LOAN_ROLES | keys, regimes="unconstrained", rounds=1, replicates=3
        )
        gaps.append([result.summary()["dp_gap"].item(), result.chance_gaps()["dp_gap"].item()])
    actual, expected = np.mean(gaps, axis=0)
    assert actual == pytest.approx(expected, rel=0.2)


@pytest.mark.usefixtures("no_alternative_search", "no_audit_diagnostics")
def test_repeating_rows_does_not_narrow_audit_intervals():
    original, repeated = (
        fairveil.audit(pd.concat([WITH_IDENTIFIERS] * n), **ROLES, drop="town") for n in (1, 3)
    )
    for metric in ("accuracy", "dp_gap"):
        assert repeated.estimate("baseline", metric) == pytest.approx(
            original.estimate("baseline", metric), abs=0.03
        )


def test_splits_folds_and_resamples_keep_a_persons_rows_together():
    frame = pd.concat([WITH_IDENTIFIERS] * 3, ignore_index=True).sample(frac=0.8, random_state=0)
    table, rng = read_table(frame), np.random.default_rng(0)
    for partition in (
        table.draw_held_out_mask(rng),
        assign_folds(table.groups, table.labels, 5, rng, table.person_ids),
    ):
        assert pd.Series(partition).groupby(frame["name"].to_numpy()).nunique().max() == 1
    model = fairveil.StrategicModel(frame, rng=0, population=LOAN_ROLES | {"bootstrap": True})
    copies = (
        pd.Series([agent.row for agent in model.agents]).value_counts().reindex(range(len(frame)))
    )
    assert (
        copies.max() > 1
        and copies.groupby(frame["name"].to_numpy()).nunique(dropna=False).max() == 1
    )


@pytest.mark.parametrize("column", ["name", "contact", "client", "customer_id", "idcode", "nr"])
def test_repeated_identifier_column_is_detected_as_the_person(column):
    table = read_table(
        pd.concat(
            [
                TABLE.assign(
                    **{column: WITH_IDENTIFIERS.get(column, WITH_IDENTIFIERS["customer_id"])}
                )
            ]
            * 3
        )
    )
    assert (
        table.person == column and table.person_counts.sum() == 300 and column not in table.features
    )


def test_locations_and_first_names_are_not_detected_as_the_person():
    frame, rng = make_applications(), np.random.default_rng(1)
    frame["branch_id"], frame["town"] = rng.integers(200, size=3000), rng.integers(200, size=3000)
    frame["town"] = frame["town"].map("town {}".format)
    frame["first_name"] = frame["sex"] + frame["town"]
    table = read_table(frame, categorical="branch_id")
    assert table.person_ids is None and set(frame) - set(table.features) == {"repaid", "first_name"}
    assert read_table(frame, person="Town", drop="branch_id").person_counts.max() == 200


@pytest.mark.parametrize("rows_per_person", [1, 3, 12])
def test_no_output_file_contains_a_personal_identifier(command, tmp_path, rows_per_person):
    pd.concat([WITH_IDENTIFIERS] * rows_per_person).to_csv("people.csv", index=False)
    status, output, _ = command("init", "people.csv", "--favourable", "yes")
    overrides = "--set", "rounds=1", "--set", "replicates=1"
    assert (
        status == command("run", "people.yaml", *overrides, "--set", "trace.features=true")[0] == 0
    )
    assert (
        command(
            "audit", "people.csv", "--label", "repaid", "--favourable", "yes", "--group", "sex"
        )[0]
        == 0
    )
    traced = fairveil.run(
        pd.read_csv("people.csv"), population=LOAN_ROLES, rounds=1, trace={"features": True}
    )
    traced.save("traced")
    assert "(rare)" in set(traced.agents["x_town"])
    paths = [path for path in tmp_path.rglob("*.*") if path.name != "people.csv"]
    assert len(paths) == 17
    for path in paths:
        text = (
            pd.read_parquet(path).to_csv() if path.suffix == ".parquet" else path.read_text("utf-8")
        )
        assert not re.search(r"[Ss]ecret(ville| )?\d|(?<![\d.])31415\d{3}\b", text + output), path


def test_rare_categories_of_a_user_scorer_appear_in_no_output():
    frame = WITH_IDENTIFIERS[[*TABLE, "town"]]
    columns = make_column_transformer((StandardScaler(), ["income"]), (OneHotEncoder(), ["town"]))
    scorer = make_pipeline(columns, LogisticRegression()).fit(
        frame[["income", "town"]], frame["repaid"]
    )
    result = fairveil.run(
        frame,
        population=LOAN_ROLES,
        decision_maker={"scorer": scorer},
        rounds=1,
        trace={"features": True},
    )
    assert (
        "town 3" in str(result.record)
        and "Secret" not in str(result.record) + result.agents.to_csv()
    )


def make_table_with_small_groups():
    frame = make_applications()
    frame.loc[:24, ["sex", "income", "repaid"]] = "few", 20_000, "no"
    frame.loc[25:34, ["sex", "income", "repaid"]] = "fewer", 80_000, "yes"
    return frame


@pytest.mark.usefixtures("no_alternative_search", "no_audit_diagnostics")
def test_small_groups_are_reported_but_excluded_from_audit_gaps():
    frame, options = make_table_with_small_groups(), {"decision": "income > 48000"}
    audit, filtered_audit = (
        fairveil.audit(rows, **ROLES, **options) for rows in (frame, frame[35:])
    )
    assert (audit.record["protected"], audit.record["reference"]) == ("female", "male")
    assert audit.estimate("baseline", "impact_ratio") == filtered_audit.estimate(
        "baseline", "impact_ratio"
    )
    text = extract_text(report.build_full_report(audit))
    assert "fewer (100% of 10; 72% to 100%)" in text
    assert "clearly fails the four-fifths rule for sex = few (0% of 25; 0% to 13%), against" in text
    assert fairveil.audit(frame, **ROLES).estimate("thresholds", "dp_gap")[0] < 0.08
    assert (
        fairveil.audit(frame, **ROLES, **options, smallest_group=0).summary()["dp_gap"].item() == 1
    )


def test_small_groups_are_reported_but_excluded_from_run_gaps():
    result = fairveil.run(
        make_table_with_small_groups(), population=LOAN_ROLES, rounds=1, replicates=1
    )
    rates = result.groups.query("group in ['female', 'male']").groupby(
        ["regime", "round"], sort=False
    )
    np.testing.assert_allclose(rates["acceptance"].agg(np.ptp), result.rounds["dp_gap"])
    assert result.record["protected"] == "female" and result.chance_gaps()["dp_gap"].max() < 0.04
    assert "unconstrained in the last round clearly fails" in " ".join(
        summary.collect_small_group_notes(result)
    )


def test_group_of_two_is_accepted_and_group_of_one_gets_a_working_hint(tmp_path):
    frame = make_applications(400)
    frame.loc[:2, ["sex", "repaid"]] = [["two", "yes"], ["two", "no"], ["one", "no"]]
    frame.to_csv(tmp_path / "few.csv")
    path = tmp_path / "few.yaml"
    path.write_text(f"rounds: 1\npopulation: { {'file': 'few.csv'} | LOAN_ROLES }\n")
    with pytest.raises(fairveil.InputError, match="'one' has too few rows") as error:
        fairveil.run(path)
    path.write_text(path.read_text() + str(error.value).split("`")[1])
    assert fairveil.run(path).people()["people"]["two"] == 1
    assert fairveil.audit(path).get_sample_record()["small_groups"] == ["two"]
