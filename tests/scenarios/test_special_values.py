import re
import shlex

import numpy as np
import pandas as pd
import pytest
from builders import LOAN_ROLES, SHARED_DATA, make_applications

import fairveil
from fairveil import InputError
from fairveil.scenarios.datasets import DATASETS
from fairveil.scenarios.tables.builder import load_table
from fairveil.scenarios.tables.quality.sentinels import find_suspect_values

TABLE = make_applications()
ROWS = TABLE.index


def read_table(frame, **keys):
    return load_table(fairveil.load_scenario(frame, population=LOAN_ROLES | keys).population)


def replace_cells(column, rows, value):
    return TABLE.assign(**{column: TABLE[column].astype(object).mask(rows, value)})


@pytest.mark.parametrize(
    ("column", "rows", "value"),
    [
        ("income", ROWS == 7, 9_999_999),
        ("income", ROWS == 7, 5_230_000),
        ("income", ROWS == 7, -4_000_000),
        ("savings", ROWS % 10 == 0, -9),
        ("savings", ROWS % 10 == 0, "$9,999,999"),
        ("age", ROWS % 500 == 0, -1),
        ("age", ROWS % 9 == 0, 999),
        ("savings", ROWS % 50 == 0, "Exempt"),
        ("savings", ROWS % 10 < 6, "None"),
        ("age", ROWS % 50 == 0, "5'9"),
    ],
    ids=lambda value: "" if isinstance(value, np.ndarray) else str(value),
)
def test_suspect_value_is_quoted_and_missing_setting_blanks_it(column, rows, value):
    frame = replace_cells(column, rows, value)
    with pytest.raises(InputError, match=f"'{column}'.* {re.escape(repr(str(value)))}"):
        read_table(frame)
    expected = read_table(replace_cells(column, rows, None)).compute_fingerprint()
    for missing in (value, [value], {column.upper(): [value]}):
        assert read_table(frame, missing=missing).compute_fingerprint() == expected
    assert read_table(frame.infer_objects(), missing=value).compute_fingerprint() == expected


def test_repeated_sentinel_is_detected_in_a_heavy_tail():
    assets = np.random.default_rng(0).lognormal(3.6, 1.8, 2000)
    assert find_suspect_values(np.append(assets, [1e6] * 9)) == [1e6]


def test_sentinel_never_assigns_a_group():
    frame = replace_cells("age", ROWS % 10 == 0, -9)
    for keys in ({"group": "age < 40"}, {"group": "age", "bands": {"age": [40]}}):
        with pytest.raises(InputError, match="'age' holds '-9' in 300 rows"):
            read_table(frame, **keys)
        assert len(read_table(frame, **keys, missing=[-9]).labels) == 2700
    assert len(read_table(frame, where="age > 0").labels) == 2700


def test_heavy_tails_and_short_scales_are_not_sentinels():
    rng, gains = np.random.default_rng(0), DATASETS["adult"].read()["capital_gain"].to_numpy("f8")
    for size in (300, 3000, 30_000):
        for _ in range(10):
            for column in (
                rng.choice(gains, size),
                rng.lognormal(0, 1.5, size),
                rng.pareto(1.5, size),
                rng.choice([-2, -1, 0, 2, 3, 8], size, p=[0.15, 0.2, 0.5, 0.1, 0.04, 0.01]),
                rng.normal(8, 3, size).round(),
                np.where(rng.random(size) < 0.8, -1, rng.integers(1, 800, size)),
                rng.beta(0.1, 200, size) + (rng.random(size) < 0.002) * 0.9,
            ):
                assert find_suspect_values(column.astype("f8")) == []


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="the data sets are not available")
def test_credit_columns_have_no_sentinels():
    credit = pd.read_csv(SHARED_DATA / "credit-card-clients.csv.xz")
    assert not any(find_suspect_values(column.to_numpy("f8")) for _, column in credit.items())


@pytest.mark.usefixtures("no_alternative_search")
def test_one_error_lists_every_invalid_column_and_each_hint_works(command):
    frame = replace_cells("savings", ROWS % 50 == 0, "Exempt").assign(
        debt=np.where(ROWS % 9, ROWS % 400, -9)
    )
    frame.loc[7, "income"], frame.loc[9, "repaid"] = 9_999_999, "pending"
    frame.to_csv("bad.csv", index=False)
    audit = "audit", "bad.csv", "--label", "repaid", "--favourable", "yes", "--group", "sex"
    options = "--set", "folds=0", "--set", "missing=[pending]"
    status, _, error = command(*audit, *options)
    assert status == 2 and all(
        f"Column '{name}'" in error for name in ("income", "savings", "debt")
    )
    hints = re.findall(r"--set '.+?'", error)
    assert len(hints) == 3
    assert [command(*audit, *options, *shlex.split(hint))[0] for hint in hints] == [0, 0, 0]


def test_invalid_unused_column_raises_no_error():
    frame = replace_cells("savings", ROWS % 50 == 0, "Exempt")
    roles = {"label": "repaid", "favourable": "yes", "group": "sex", "folds": 0}
    assert fairveil.audit(frame, **roles, decision="income > 48000").methods == ["baseline"]
    notes = fairveil.audit(frame, **roles, score="income").notes
    assert any("'Exempt'" in note and note.endswith("left out.") for note in notes)
    assert "savings" not in read_table(frame, mutable="income", drop="savings").features


def test_where_keeps_the_rows_that_meet_every_comparison():
    frame = replace_cells("savings", TABLE["age"] < 30, "too young")
    table = read_table(frame, where=["age >= 30", "Age != 41", "age != 99", "sex != X"])
    assert (
        table.compute_fingerprint()
        == read_table(TABLE.query("age >= 30 and age != 41")).compute_fingerprint()
    )
    for where, message in (
        ("age > 99", "no row is left"),
        ("age", "give a comparison"),
        ("sex != mail", "Did you mean 'male'"),
    ):
        with pytest.raises(InputError, match=message):
            read_table(frame, where=where)


def test_total_row_is_not_a_group():
    total = pd.DataFrame({"sex": ["Total"], "income": [TABLE["income"].sum()]})
    assert (
        read_table(pd.concat([TABLE, total])).compute_fingerprint()
        == read_table(TABLE).compute_fingerprint()
    )


def test_held_out_outlier_does_not_affect_the_cost_scale():
    def compute_reach(frame):
        population = LOAN_ROLES | {"held_out": "test", "missing": []}
        result = fairveil.run(
            frame.assign(test=ROWS < 900),
            population=population,
            rounds=1,
            replicates=1,
            agents={"moves": "free"},
        )
        return result.record["fits"][0]["reach_in_sd"]

    assert compute_reach(replace_cells("income", ROWS == 7, 9_999_999)) == compute_reach(TABLE)
