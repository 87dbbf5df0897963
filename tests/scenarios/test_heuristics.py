"""Identifiers, people, sentinels, leaks and suggested roles, through each interface."""

import io
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from builders import LOAN_ROLES, make_applications
from lightgbm import LGBMClassifier

import fairveil
from fairveil import InputError
from fairveil.dashboard.uploads import UploadForm
from fairveil.mechanisms.identifiers import is_identifier
from fairveil.mechanisms.notes import WarningNote
from fairveil.scenarios.tables.builder import load_table
from fairveil.scenarios.tables.quality.sentinels import find_suspect_values

TABLE = make_applications(600)
IS_BAD = TABLE["repaid"].eq("no").to_numpy()
ROLES = {
    "label": "repaid",
    "favourable": "yes",
    "group": "sex",
    "folds": 0,
    "constraint": "maximin",
}
FLAGS = "--label", "repaid", "--favourable", "yes", "--group", "sex"
SERIALS = 731_415_000 + np.random.default_rng(0).permutation(999)[:600]


def read_table(frame, **keys):
    return load_table(fairveil.load_scenario(frame, population=LOAN_ROLES | keys).population)


def get_warnings(table):
    return [note for note in table.notes if isinstance(note, WarningNote)]


def make_segregated_table():
    rng = np.random.default_rng(0)
    area, income = rng.integers(100, size=2000), rng.normal(size=2000)
    is_repaid = income + np.where(area < 40, -1.5, 0.8) + rng.logistic(size=2000) > 0
    return pd.DataFrame({
        "income": 50 + 10 * income,
        "district": [f"D{index}" for index in area],
        "sex": np.where((area < 40) ^ (rng.random(2000) < 0.01), "female", "male"),
        "repaid": np.where(is_repaid, "yes", "no"),
    })  # fmt: skip


def test_segregated_location_is_ambiguous_and_each_hint_works(command):
    make_segregated_table().to_csv("table.csv", index=False)
    arguments = (
        "audit",
        "table.csv",
        *FLAGS,
        "--set",
        "folds=0",
        "--set",
        "use_sensitive=false",
        "--constraint",
        "maximin",
    )
    status, _, error = command(*arguments)
    assert status == 2 and "'district' has 100 values" in error
    as_person, as_feature = (shlex.split(advice) for advice in re.findall("--set '.+?'", error))
    assert command(*arguments, *as_person, "--out", "person")[0] == 0
    assert command(*arguments, *as_feature, "--out", "feature")[0] == 0
    assert "belong to 100 people" in str(fairveil.load("person").notes)
    assert fairveil.load("feature").four_fifths["baseline"] == "fail"


def test_segregated_location_is_a_feature_once_the_person_is_known():
    table = make_segregated_table()
    for keys in ({"person": "none"}, {}):
        repeated = pd.concat(
            [table.assign(customer_id=table.index, alias="A" + table.index.astype(str))] * 2
        )
        features = read_table(repeated if not keys else table, mutable="income", **keys).features
        assert list(features) == ["income", "district", "sex"]


def test_init_and_uploads_report_the_same_ambiguity(command, monkeypatch):
    text = make_segregated_table().to_csv(index=False)
    make_segregated_table().to_csv("table.csv", index=False)
    assert "'district' has 100 values" in command("init", "table.csv", *FLAGS)[2]
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})
    monkeypatch.setattr(sys, "stdin", terminal("categorical\nlogistic\nnone\n"))
    assert command("init", "table.csv", *FLAGS)[0] == 0
    assert fairveil.load_scenario("table.yaml").population.categorical == ("district",)
    form = UploadForm("table.csv", text.encode())
    form.apply_entries({"favourable": "yes"})
    assert form.build_preset() is None and "“Categories”" in form.field_errors[""]
    form.apply_entries({"categorical": ["district"]})
    assert "district" in form.build_preset().scenario_context.table.features


@pytest.mark.parametrize(
    "name",
    ["ssn", "SSN_Last4", "phone", "Mobile Number", "customer_no", "CustomerID", "acct_num", "id",
     "national_id", "passport_number", "loan number", "co_borrower_ssn", "socialSecurityNumber"],
)  # fmt: skip
def test_identifiers_are_recognised_as_numbers_and_as_text(name):
    for values in (SERIALS, np.repeat(SERIALS[:12], 50), SERIALS.astype(str), SERIALS * 1.0):
        assert is_identifier(pd.Series(values, name=name))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("phone", ["yes", "no", "unknown"]),
        ("phone", range(10, 300)),
        ("telephone", [0, 1]),
        ("DAYS_LAST_PHONE_CHANGE", range(4000)),
        ("DAYS_ID_PUBLISH", range(4000)),
        ("num_accounts", range(40)),
        ("loan_number", range(6)),
        ("address", range(35)),
        ("bank_name", [f"Bank {index}" for index in range(30)]),
        ("bank_id", range(4)),
        ("paid", range(100_000, 100_600)),
        ("account", range(100_000, 100_600)),
    ],
)
def test_amounts_counts_and_flags_are_not_identifiers(name, values):
    assert not is_identifier(pd.Series(np.resize(list(values), 600), name=name))


@pytest.mark.parametrize("rows_per_person", [1, 8])
def test_no_output_file_contains_an_identifier(command, tmp_path, rows_per_person):
    serials = np.repeat(SERIALS, rows_per_person)[:600]
    table = TABLE.assign(ssn=serials, phone=serials, customer_no=[f"C{n}" for n in serials])
    table.to_csv("table.csv", index=False)
    assert command("init", "table.csv", *FLAGS)[0] == 0
    assert command("audit", "table.csv", *FLAGS, "--set", "folds=0")[0] == 0
    scenario = {"population": LOAN_ROLES | {"file": "table.csv", "person": "none"}, "rounds": 1}
    fairveil.run(scenario, replicates=1, trace={"features": True}, out="run")
    model = fairveil.StrategicModel(scenario, decision_maker={"scorer": "boosting"})
    model.applicant(0).features = {"income": 50_000}
    model.save("model.npz")
    with pytest.warns(UserWarning, match="identifiers.*'ssn', 'phone', 'customer_no'"):
        classifier = fairveil.FairClassifier(group="sex", favourable="yes", tolerance=0.1)
        classifier.fit(table.drop(columns="repaid"), table["repaid"]).save("fair.scorer")
    paths = [path for path in tmp_path.rglob("*.*") if path.name != "table.csv"]
    assert len(paths) == 14
    for path in paths:
        if path.suffix == ".npz":
            arrays = dict(np.load(path))
            text = arrays.pop("header").tobytes().decode() + str(
                [a.tolist() for a in arrays.values()]
            )
        else:
            text = pd.read_parquet(path).to_csv() if path.suffix == ".parquet" else path.read_text()
        assert not re.search(r"(?<![\d.])731415\d{3}(?!\d)|7\.31415\d*e\+?0?8", text), path


def test_an_identifier_cannot_be_requested_as_a_feature_a_group_or_an_input():
    table = TABLE.assign(ssn=SERIALS)
    for key in ("categorical", "mutable", "sensitive", "group"):
        with pytest.raises(InputError, match="'ssn' looks like an identifier"):
            read_table(table, **{key: "ssn"})
    scorer = LGBMClassifier(n_estimators=3, verbose=-1).fit(table[["income", "ssn"]], ~IS_BAD)
    with pytest.raises(InputError, match="'ssn', which was left out: it looks like an identifier"):
        fairveil.audit(table, scorer=scorer, **ROLES)


@pytest.mark.parametrize("share", [0.02, 0.21, 0.5, 0.9])
@pytest.mark.parametrize(
    ("name", "sentinel"), [("income", 9_999_999), ("savings", -999), ("age", 999), ("age", 8888)]
)
def test_sentinel_is_detected_at_any_share(name, sentinel, share):
    table = TABLE.assign(**{name: TABLE[name].mask(TABLE.index < 600 * share, sentinel)})
    assert find_suspect_values(table[name].to_numpy("f8")) == [sentinel]
    with pytest.raises(InputError, match=f"'{name}' holds '{sentinel}'"):
        fairveil.audit(table.assign(p=TABLE["income"]), score="p", **ROLES)


@pytest.mark.parametrize(
    "encode",
    [
        lambda is_marked: is_marked * 1,
        lambda is_marked: np.where(is_marked, "collections", np.resize(["open", "closed"], 600)),
        lambda is_marked: is_marked * TABLE["age"],
        lambda is_marked: TABLE["age"].where(is_marked),
        lambda is_marked: is_marked * 100 + TABLE["age"],
    ],
    ids=["flag", "category", "amount", "present", "tail"],
)
def test_a_leak_that_marks_most_bad_loans_gets_a_warning(encode):
    is_marked = IS_BAD & (np.random.default_rng(0).random(600) < 0.7)
    (warning,) = get_warnings(read_table(TABLE.assign(recovery=encode(is_marked))))
    share = int(re.search(r"'recovery' mark (\d+)% of the rows with the unfavourable", warning)[1])
    assert share == pytest.approx(100 * is_marked.sum() / IS_BAD.sum(), abs=2)
    assert not get_warnings(read_table(TABLE))


@pytest.mark.parametrize("subcommand", ["run", "audit"])
def test_a_warning_is_printed_before_any_number_of_notes(command, subcommand):
    dates = {f"date {index}": pd.Timestamp("2024-01-01") for index in range(30)}
    TABLE.assign(**dates, status=IS_BAD * 1).to_csv("table.csv", index=False)
    Path("table.yaml").write_text(
        f"rounds: 1\nreplicates: 2\npopulation: {LOAN_ROLES | {'file': 'table.csv'}}"
    )
    status, output, _ = command(subcommand, "table.yaml", "--out", "out")
    assert status == 0 and len(output.splitlines()) <= 45 and "more notes" in output
    assert "Warning: The label can be read off 'status'" in output
    result = fairveil.load("out")
    assert isinstance(result.notes[0], WarningNote) and result.notes[0] in result.record["warnings"]


def test_init_proposes_the_roles_that_a_run_suggests(command):
    rng = np.random.default_rng(0)
    table = TABLE.assign(
        age62=(TABLE["age"] >= 62) * 1,
        PWGTP=rng.integers(5, 300, 600),
        PWGTP1=rng.integers(5, 300, 600),
        zip=rng.integers(10_000, 10_030, 600),
        account_age=rng.integers(100, size=600),
    )
    table.to_csv("table.csv", index=False)
    assert command("init", "table.csv", "--favourable", "yes")[0] == 0
    population = fairveil.load_scenario("table.yaml").population
    assert (population.group, population.sensitive) == (("sex",), ("age", "age62"))
    assert (population.weight, population.drop, population.categorical) == (
        "PWGTP",
        ("PWGTP1",),
        ("zip",),
    )
    assert load_table(population).notes == ()
    notes = " ".join(read_table(table).notes)
    for names, key in (
        ("'age', 'age62'", "sensitive"),
        ("'PWGTP'", "weight"),
        ("'zip'", "categorical"),
    ):
        assert re.search(rf"{names} [^.]*\. If so, use population\.{key}", notes)


def test_serial_numbers_under_an_unknown_name_require_a_setting(command):
    table = TABLE.assign(kundennummer=SERIALS, price=TABLE["income"] * 1000)
    with pytest.raises(InputError, match=r"^'kundennummer' may hold identifiers") as error:
        read_table(table, missing=[])
    assert "731415" not in str(error.value)
    assert "kundennummer" in read_table(table, missing={"kundennummer": []}).features
    table.to_csv("table.csv", index=False)
    status, output, _ = command("init", "table.csv", *FLAGS)
    assert status == 0 and "731415" not in output + Path("table.yaml").read_text()
    assert fairveil.load_scenario("table.yaml").population.drop == ("kundennummer",)


def test_model_output_is_not_proposed_as_a_feature(command):
    table = TABLE.assign(pd=1 / TABLE["age"], approved=TABLE["age"] > 30)
    warnings = get_warnings(read_table(table))
    assert [warning.split()[0] for warning in warnings] == ["'pd'", "'approved'"]
    table.to_csv("table.csv", index=False)
    assert command("init", "table.csv", *FLAGS)[0] == 0
    assert fairveil.load_scenario("table.yaml").population.drop == ("pd", "approved")


def test_unlabelled_risk_score_requires_higher_is():
    table, options = (
        TABLE.assign(pd=1 / TABLE["age"]),
        {"group": "sex", "score": "pd", "threshold": 0.03},
    )
    with pytest.raises(InputError, match="'pd' is named like a risk"):
        fairveil.audit(table, **options)
    audit = fairveil.audit(table, **options, higher_is="worse")
    assert audit.estimate("baseline", "acceptance")[0] == pytest.approx(
        (table["pd"] <= 0.03).mean()
    )


def test_ranges_among_numbers_get_a_hint_that_keeps_them():
    table = TABLE.assign(units=np.resize(["1", "2", "1", "5-24"], 600))
    with pytest.raises(InputError, match=r'`population\.categorical: \["units"\]`'):
        read_table(table)
    assert read_table(table, categorical="units").features["units"].nunique() == 3
