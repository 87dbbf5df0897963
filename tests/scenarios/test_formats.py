"""Statistical packages' files, durations and awkward CSV files, against the frame they hold."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from builders import DATA, LOAN_ROLES, make_loans

from fairveil import InputError, load_scenario
from fairveil.scenarios.tables.builder import load_table
from fairveil.scenarios.tables.io import read_raw_table

TABLE = make_loans(120).replace("Île", "west")
SEX_LABELS = {1: "female", 2: "male"}
CODED = TABLE.assign(sex=np.where(TABLE["sex"] == "female", 1, 2))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_table(source, **keys):
    kind = "data" if isinstance(source, pd.DataFrame) else "file"
    return load_table(load_scenario({"population": LOAN_ROLES | {kind: source} | keys}).population)


def assert_same_table(source, expected, **keys):
    assert (
        read_table(source, **keys).compute_fingerprint()
        == read_table(expected).compute_fingerprint()
    )


def write_labelled(table, suffix, labels):
    if suffix == "dta":
        table.to_stata("table.dta", write_index=False, value_labels=labels)
    else:
        options = {"variable_value_labels": labels, "compress": suffix == "zsav"}
        pyreadstat.write_sav(table, f"table.{suffix}", **options)
    return f"table.{suffix}"


@pytest.mark.parametrize("suffix", ["dta", "sav", "zsav"])
def test_only_a_fully_labelled_column_becomes_categories(suffix):
    coded = CODED.assign(channel=np.resize([1, 2, 3], 120))
    labels = {
        "sex": SEX_LABELS,
        "age": {69: "69 or over"},
        "channel": {1: "web", 2: "other", 3: "other"},
    }
    expected = TABLE.assign(channel=np.resize(["web", "other", "other"], 120))
    assert_same_table(write_labelled(coded, suffix, labels), expected)


@pytest.mark.parametrize("suffix", ["dta", "sav"])
def test_number_labelled_as_no_answer_requires_a_missing_setting(suffix):
    is_refused = TABLE.index % 10 == 0
    coded = CODED.assign(age=TABLE["age"].mask(is_refused, 98))
    path = write_labelled(coded, suffix, {"sex": SEX_LABELS, "age": {98: "Don't know"}})
    with pytest.raises(InputError, match="'age' holds '98' in 12 rows"):
        read_table(path)
    assert_same_table(path, TABLE.assign(age=TABLE["age"].mask(is_refused)), missing={"age": [98]})


@pytest.mark.parametrize("version", [5, 8])
def test_transport_file_keeps_a_last_row_that_ends_in_blanks(version):
    table = TABLE.assign(remark=np.resize(["a longer remark", ""], 120))
    pyreadstat.write_xport(table, "table.xpt", file_format_version=version)
    features, expected = read_table("table.xpt").features, read_table(table).features
    pd.testing.assert_frame_equal(features, expected, rtol=1e-14)


def test_durations_are_days_in_every_format():
    days = (TABLE["age"] * 30.5).mask(TABLE.index == 3)
    table = TABLE.assign(tenure=pd.to_timedelta(days, "D"))
    table.to_parquet("table.parquet")
    table.to_csv("table.csv", index=False)
    for source in (table, "table.parquet", "table.csv"):
        assert_same_table(source, TABLE.assign(tenure=days))
    loan_terms = read_table(TABLE.assign(terms=np.resize(["30 days", "60 days"], 120))).features[
        "terms"
    ]
    assert list(loan_terms.cat.categories) == ["30 days", "60 days"]


@pytest.mark.parametrize("separator", [", ", " ; ", "\t "])
def test_spaces_around_quotes(separator, tmp_path):
    table = TABLE.assign(region=TABLE["region"] + ', "inner"; x')
    cells = table.astype(str).assign(region='"' + table["region"].str.replace('"', '""') + '"')
    lines = map(separator.join, [list(table), *cells.to_numpy()])
    (tmp_path / "table.csv").write_text("\n".join(lines))
    assert_same_table("table.csv", table)


def test_a_spreadsheets_errors_are_missing_values():
    errors = {"income": "#DIV/0!", "age": "#VALUE!", "region": "#REF!", "sex": "#N/A"}
    table, expected = TABLE.astype(object), TABLE.copy()
    for row, (name, error) in enumerate(errors.items()):
        table.loc[row, name], expected[name] = error, expected[name].mask(TABLE.index == row)
    table.to_csv("table.csv", index=False)
    assert_same_table("table.csv", expected)


@pytest.mark.parametrize(
    ("compression", "suffix"), [("zip", ".zip"), ("gzip", ".gz"), ("bz2", ".bz2"), ("xz", ".xz")]
)
def test_archive_named_csv_is_rejected_with_the_correct_suffix(compression, suffix, tmp_path):
    TABLE.to_csv("table.csv", index=False, compression=compression)
    with pytest.raises(InputError, match=rf"not text, but an? \w+ archive.*{suffix}"):
        read_table("table.csv")
    assert_same_table((tmp_path / "table.csv").rename(f"table.csv{suffix}"), TABLE)


def test_rows_that_sas_marks_as_deleted_are_excluded():
    """ReadStat wrote the incomes 1,000 to 12,000. Rows 3 and 8 were then flagged as deleted."""
    incomes = read_raw_table(DATA / "deleted-rows.sas7bdat.xz").cells["income"]
    assert incomes.tolist() == [1000 * row for row in range(1, 13) if row not in (3, 8)]
