import numpy as np
import pandas as pd
import pytest
from builders import LOAN_ROLES, SHARED_DATA, make_loans

import fairveil
from fairveil import InputError
from fairveil.scenarios.tables import io as reader
from fairveil.scenarios.tables.builder import load_table

FRAME = make_loans(200)


def read_table(source, **roles):
    source_keys = {"data": source} if isinstance(source, pd.DataFrame) else {"file": source}
    return load_table(
        fairveil.load_scenario({"population": LOAN_ROLES | source_keys | roles}).population
    )


def write_workbook(path, **sheets):
    with pd.ExcelWriter(path) as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, index=False, startrow=3, startcol=1)
            writer.sheets[name]["B1"] = "Loans, last year"
    return path


def test_a_workbook_gives_the_clean_table(tmp_path):
    messy = FRAME.assign(day=pd.date_range("2024-01-01", periods=200), age=FRAME["age"].astype(str))
    messy = messy.reindex([*range(50), -1, *range(50, 200)])
    notes = pd.DataFrame({"term": ["a"], "meaning": ["b"]})
    path = write_workbook(tmp_path / "loans.xlsx", notes=notes, rows=messy)
    assert read_table(path).compute_fingerprint() == read_table(FRAME).compute_fingerprint()

    write_workbook(path, north=FRAME[:99], south=FRAME)
    with pytest.raises(InputError, match=r"population.sheet: .*'north', 'south'"):
        read_table(path)
    assert len(read_table(path, sheet="North").labels) == 99
    path.write_text("no workbook")
    with pytest.raises(InputError, match="cannot read"):
        read_table(path)


def test_labels_groups_and_subsets_from_numbers():
    frame = FRAME.assign(grade=np.arange(200) % 20 + 0.0).drop(columns="repaid")
    frame.loc[0, "grade"] = np.nan
    table = read_table(
        frame, label="Grade>=10", favourable=None, group="age", bands={"age": [30, 50]}
    )
    assert (table.labels == (frame["grade"] >= 10)).all() and "grade" not in table.features
    assert np.flatnonzero(~table.labelled).tolist() == [0]
    assert table.group_names == ("under 30", "30 to under 50", "50 and over")
    assert (table.groups == np.digitize(frame["age"], [30, 50])).all()
    assert (read_table(frame, label="grade >= 10", favourable="no").labels != table.labels)[
        1:
    ].all()
    assert read_table(FRAME, group="age < 40").group_names == ("age >= 40", "age < 40")
    subset = read_table(FRAME, group="region", only_groups=["NORTH", "south"])
    assert len(subset.labels) == FRAME["region"].ne("Île").sum()


@pytest.mark.parametrize(
    "date_format", ["%Y-%m-%d", "%d.%m.%Y %H:%M", "%m/%d/%y", "%d-%b-%Y", "%B %d, %Y", None]
)
def test_time_split_accepts_any_date_format(date_format):
    days = pd.date_range("2024-01-01 09:00", periods=200)
    frame = FRAME.assign(day=days.strftime(date_format) if date_format else days)
    assert (read_table(frame, held_out="day > 2024-05-03").held_out == (days >= "2024-05-04")).all()


@pytest.mark.parametrize(
    ("changes", "roles", "message"),
    [
        ({"day": "01/02/2024"}, {"held_out": "day > 2024-01-15"}, "day or the month first"),
        ({}, {"held_out": "age > 200"}, "should hold out some rows"),
        ({}, {"held_out": "region"}, "Give yes and no"),
        ({}, {"label": "age >= __import__('os').getpid()"}, "is neither"),
        ({}, {"label": "region > 3"}, "does not hold numbers"),
        ({}, {"label": "age"}, "give a comparison"),
        ({}, {"bands": {"age": [50, 30]}}, "rising numbers"),
        ({"w": -1.0}, {"weight": "w"}, "negative"),
        ({}, {"only_groups": ["male"]}, "the one group"),
    ],
)
def test_invalid_roles_are_rejected(changes, roles, message):
    with pytest.raises(InputError, match=message):
        read_table(FRAME.assign(**changes), **roles)


def test_identifiers_and_serial_dates_are_dropped_unless_specified():
    rng = np.random.default_rng(0)
    frame = FRAME.assign(
        n=np.arange(200) + 7,
        customerId=rng.choice(10**6, 200, replace=False),
        start_date=rng.integers(44_000, 45_000, 200),
        paid=rng.choice(10**6, 200, replace=False),
    )
    table = read_table(frame)
    assert set(frame) - set(table.features) == {"repaid", "n", "customerId", "start_date"}
    assert sum("left out" in note for note in table.notes) == 3
    assert "n" in read_table(frame, mutable=["n"]).features


def test_label_leaks_and_small_groups_get_notes():
    is_unfavourable, rng = FRAME["repaid"].eq("no"), np.random.default_rng(0)
    frame = FRAME.assign(
        recovered=np.where(is_unfavourable, rng.random(200), np.nan),
        late_days=is_unfavourable * 90 + rng.random(200),
        status=np.where(is_unfavourable, "closed", "open"),
        sex=FRAME["sex"].mask(FRAME.index < 9, "other"),
    )
    notes = " ".join(read_table(frame).notes)
    assert (
        "read off 'recovered', 'late_days', 'status' almost" in notes and "label: 'other'." in notes
    )
    assert read_table(FRAME, sensitive="age").notes == ()


def test_file_too_large_for_memory_is_rejected_before_reading(tmp_path, monkeypatch):
    FRAME.to_csv(tmp_path / "loans.csv")
    monkeypatch.setattr(reader, "MEMORY_PER_BYTE", 10**15)
    with pytest.raises(InputError, match="too much to read"):
        read_table(tmp_path / "loans.csv")


def test_init_writes_a_runnable_scenario_and_overwrites_nothing(command, tmp_path):
    frame = FRAME.assign(id=range(200), remark=[f"text {n}" for n in range(200)])
    frame = frame.rename(columns={"savings": "sav: [in]\ngs #", "repaid": "Defaulted"})
    (tmp_path / "data").mkdir()
    frame.to_csv("data/my loans.csv", index=False, sep=";", decimal=",")
    status, output, _ = command("init", "data/my loans.csv", "--favourable", "no")
    population = fairveil.load_scenario("my loans.yaml").population
    assert status == 0 and "text 1" not in output
    assert (population.label, population.favourable, population.group) == (
        "Defaulted",
        "no",
        ("sex",),
    )
    assert tuple(population.mutable) == ("income", "sav: [in] gs #") and population.drop == (
        "id",
        "remark",
    )
    assert command("run", "my loans.yaml", "--set", "rounds=1", "--set", "replicates=2")[0] == 0
    assert "exists" in command("init", "data/my loans.csv")[2]

    FRAME.drop(columns="sex").to_csv("other.csv", index=False)
    status, _, error = command("init", "other.csv", "--favourable", "yes")
    assert status == 2 and error.startswith("Error: --group:") and "'region'" in error
    assert (
        command(
            "init",
            "other.csv",
            "--favourable",
            "yes",
            "--group",
            "age",
            "--set",
            "bands.age=40",
            "--out",
            "data/o.yaml",
        )[0]
        == 0
    )
    assert list(fairveil.run("data/o.yaml", rounds=1, replicates=1).record["groups"]) == [
        "under 40",
        "40 and over",
    ]


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="the data sets are not available")
@pytest.mark.parametrize(
    ("name", "roles"),
    [
        ("bank", ("y", "yes", ("marital",))),
        ("credit-title-row", ("default payment next month", "0", ("SEX",))),
    ],
)
def test_real_exports_go_through_init_run_and_audit(command, name, roles):
    answers = "--favourable", roles[1], "--group", *roles[2]
    assert command("init", SHARED_DATA / f"{name}.csv", *answers)[0] == 0
    population = fairveil.load_scenario(f"{name}.yaml").population
    assert (population.label, population.favourable, population.group) == roles
    assert command("run", f"{name}.yaml", "--set", "rounds=3", "--set", "replicates=2")[0] == 0
    assert command("audit", f"{name}.yaml", "--set", "folds=2", "--set", "resamples=100")[0] == 0
