import csv
import gzip
import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from builders import DATA, LOAN_ROLES, make_loans

from fairveil import InputError, load_scenario
from fairveil.scenarios.tables.builder import load_table

FRAME = make_loans(120)
CSV_TEXT = FRAME.to_csv(index=False)
DAYS = pd.date_range("2024-01-01", periods=4, freq="9D").repeat(30)


def read_table(source, **population):
    kind = "data" if isinstance(source, pd.DataFrame) else "file"
    return load_table(
        load_scenario({"population": LOAN_ROLES | {kind: source} | population}).population
    )


@pytest.fixture
def read_file(tmp_path):
    def read_file(content, name="loans.csv", **population):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **population)

    return read_file


def assert_same_table(table, expected=None):
    expected = expected or read_table(FRAME)
    numbers = ["income", "savings", "age"]
    np.testing.assert_allclose(table.features.iloc[:, :3], expected.features[numbers], rtol=1e-15)
    assert (
        table.features.iloc[:, 3].cat.codes.tolist()
        == expected.features["region"].cat.codes.tolist()
    )
    assert (table.labels == expected.labels).all() and (table.groups == expected.groups).all()
    assert table.features.shape == expected.features.shape


def mix_case(column):
    return column.mask(column.index % 3 == 0, column.str.upper())


CSV_VARIANTS = {
    "semicolons and decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "a mark and Windows line ends": "\ufeff" + CSV_TEXT.replace("\n", "\r\n"),
    "a title": "Loans, by sex and age\n\n" + CSV_TEXT,
    "empty rows": CSV_TEXT.replace("\n", "\n\n,,,,,\n  \n", 3),
    "spaces": CSV_TEXT.replace(",", " , "),
    "quotes": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "an index": FRAME.to_csv(),
    "a total": CSV_TEXT + "Total,,,,,\n",
    "capitals in the header": FRAME.rename(columns=str.title).to_csv(index=False),
    "mixed case": FRAME.assign(
        **{name: mix_case(FRAME[name]) for name in ("sex", "repaid", "region")}
    ).to_csv(index=False),
    "money": FRAME.assign(income=FRAME["income"].map("${:,.2f}".format)).to_csv(index=False),
    "a full stop": CSV_TEXT.replace(",male,", ",male.,", 1),
    **{
        f"dates as {form}": FRAME.assign(applied=DAYS.strftime(form)).to_csv(index=False)
        for form in ("%Y-%m-%d", "%d.%m.%Y %H:%M", "%m/%d/%y", "%d-%b-%Y", "%B %d, %Y")
    },
    "true and false": FRAME.assign(repaid=FRAME["repaid"] == "yes").to_csv(index=False),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_gives_the_same_table(read_file, variant):
    assert_same_table(read_file(CSV_VARIANTS[variant]))


def test_gzip_parquet_and_other_encodings(read_file):
    assert_same_table(read_file(gzip.compress(CSV_TEXT.encode()), "loans.csv.gz"))
    assert_same_table(read_file(FRAME.to_parquet(), "loans.parquet"))
    assert_same_table(read_file(CSV_TEXT.encode("cp1252"), encoding="cp1252"))
    assert (
        read_file(CSV_VARIANTS["tabs"]).compute_fingerprint()
        == read_table(FRAME).compute_fingerprint()
    )
    assert (
        read_table(FRAME.assign(age=FRAME["age"] + 1)).compute_fingerprint()
        != read_table(FRAME).compute_fingerprint()
    )


def test_dataframe_of_any_dtypes():
    assert_same_table(read_table(FRAME.astype(object).set_axis([7] * 120)))
    assert_same_table(read_table(FRAME.convert_dtypes(dtype_backend="pyarrow")))
    assert_same_table(read_table(FRAME.assign(region=[[name] for name in FRAME["region"]])))


def test_ambiguous_decimal_separator_requires_the_option(read_file):
    text = FRAME.assign(income="1.250", savings=1).to_csv(index=False, sep=";")
    with pytest.raises(InputError, match=r"population.decimal: in column 'income', '1.250'"):
        read_file(text)
    assert [
        read_file(text, decimal=separator).features["income"].iloc[0] for separator in ".,"
    ] == [
        1.25,
        1250,
    ]


def test_missing_cells_are_counted_and_numeric_columns_stay_numeric(read_file):
    frame = FRAME.astype(object)
    frame.loc[0, "age"], frame.loc[1, "repaid"], frame.loc[2, "sex"] = "?", "", None
    frame.loc[3, "region"] = ""
    table = read_file(frame.assign(name=[f"n{row}" for row in range(120)]).to_csv(index=False))
    assert (len(table.labels), table.labelled.sum()) == (119, 118) and np.isnan(
        table.features["age"].iloc[0]
    )
    assert table.notes == (
        "Rows left out for lack of a group: 1.",
        "Column 'name' was left out: it identifies people or records.",
        "Missing numbers count as the training median in 'age', in a logistic regression. Boosted "
        "trees, and a model of your own, take them as missing.",
        "'age' is an ordinary feature, but seems to hold a protected attribute. If so, use "
        "population.sensitive.",
    )


def test_codes_can_be_groups_and_categories(read_file):
    frame = FRAME.assign(sex=np.where(FRAME["sex"] == "male", 1.0, 2.0), age=FRAME["age"] // 10)
    table = read_file(frame.to_csv(index=False), categorical="age")
    assert table.group_names == ("1", "2")
    assert table.features["age"].cat.categories.tolist() == list("23456")
    assert read_table(FRAME.replace({"male": "NA", "female": "EU"})).group_names == ("EU", "NA")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV_TEXT.encode("cp1252"), "population.encoding.*Save it as UTF-8"),
        (CSV_TEXT.encode("utf-16"), "population.encoding"),
        (CSV_TEXT + "1,2,3,north,male,yes,extra\n", "does not match its header"),
        (
            CSV_TEXT + "1,2,old,north,male,yes\n",
            "'age' is mostly numbers, but data row 121 holds 'old'",
        ),
        (CSV_TEXT + "1,2,1e999,north,male,yes\n", "'age' holds an infinite"),
        (CSV_TEXT + "1,2,3,north,male,y\n", "two values, but has 'no', 'y', 'yes'"),
        (CSV_TEXT.replace("region", "age", 1), "columns are named 'age'"),
        (CSV_TEXT.replace("female", "male"), "population.group: every row is in the one group"),
        (CSV_TEXT.splitlines()[0], "no row"),
        ("", "no header"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_unreadable_file_error_gives_the_cause(read_file, content, message):
    with pytest.raises(InputError, match=message):
        read_file(content)


@pytest.mark.parametrize(
    ("score", "options", "message"),
    [
        (FRAME["income"] / 1e6, {}, "population.score_kind: every score"),
        (FRAME["income"], {"score_kind": "probability"}, "not probabilities"),
        (-FRAME["income"], {}, "population.higher_is.*backwards"),
        (3, {}, "constant"),
        (FRAME["region"], {}, "does not hold numbers"),
    ],
)
def test_ambiguous_or_invalid_score_is_rejected(score, options, message):
    with pytest.raises(InputError, match=message):
        read_table(FRAME.assign(risk=score), score="risk", **options)


def test_probabilities_of_zero_and_one_keep_their_order():
    risk = np.where(FRAME["repaid"] == "yes", 1.0, np.resize([0, 1e-9, 0.5], 120))
    logits = read_table(FRAME.assign(risk=risk), score="risk", score_kind="probability").features[
        "risk"
    ]
    assert np.isfinite(logits).all() and logits.rank().tolist() == pd.Series(risk).rank().tolist()


@pytest.mark.parametrize(
    ("name", "sizes", "rates"),
    [("german", [310, 690], [0.648, 0.723]), ("adult", [16_192, 32_650], [0.109, 0.304])],
)
def test_the_bundled_sets_have_their_published_counts(name, sizes, rates):
    table = load_table(load_scenario(name).population)
    assert table.group_names == ("female", "male") and np.bincount(table.groups).tolist() == sizes
    assert np.bincount(table.groups, table.labels) / sizes == pytest.approx(rates, abs=5e-4)
    assert "fnlwgt" not in table.features and not table.notes


def make_zip(**members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def test_zip_stata_parquet_arff_and_sas_files(read_file, tmp_path):
    assert_same_table(
        read_file(make_zip(**{"in/loans.csv": CSV_TEXT, "__MACOSX/._loans.csv": "x"}), "loans.zip")
    )
    FRAME.to_stata(tmp_path / "loans.dta", write_index=False)
    assert_same_table(read_table(tmp_path / "loans.dta"))
    assert_same_table(read_file(FRAME.set_index("income").to_parquet(), "loans.parquet"))
    types = ["real"] * 3 + ["{north,south,west}", "{female,male}", "{yes,no}"]
    heading = "".join(
        f"@attribute {n} {type_name}\n" for n, type_name in zip(FRAME, types, strict=True)
    )
    ascii_frame = FRAME.replace("Île", "west")
    rows = ascii_frame.to_csv(index=False, header=False)
    assert_same_table(
        read_file(f"@relation loans\n{heading}@data\n{rows}", "loans.arff"), read_table(ascii_frame)
    )
    assert_same_table(
        read_table(DATA / "loans.xpt"), read_table(ascii_frame)
    )  # its label is 0 or 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("loans.rds", b"X\n\xff\0", r"ends in \.rds, a kind of file that is not read"),
        ("loans.json", FRAME.to_json(), r"ends in \.json"),
        ("loans.zip", make_zip(a=CSV_TEXT, b=CSV_TEXT), "holds 'a', 'b'"),
        *(
            (f"loans.{end}", "no table", "cannot read")
            for end in ("dta", "xpt", "sas7bdat", "sav", "arff")
        ),
    ],
    ids=lambda value: str(value)[:15],
)
def test_unsupported_or_corrupt_file_is_rejected(read_file, name, content, message):
    with pytest.raises(InputError, match=message):
        read_file(content, name)


def test_a_file_without_a_header(read_file):
    headerless = FRAME.to_csv(index=False, header=False)
    with pytest.raises(InputError, match=r"no header.*population\.columns"):
        read_file(headerless)
    for text in (headerless, "Loans\n" + headerless, headerless.replace(",", " "), CSV_TEXT):
        assert_same_table(read_file(text, columns=list(FRAME)))
    with pytest.raises(InputError, match="no row of 2 columns"):
        read_file(headerless, columns="sex,repaid")


@pytest.mark.parametrize("strays", [{40: '"urgent'}, {40: '"a', 41: '"b'}, {40: '"a', 90: '5"'}])
@pytest.mark.parametrize("column_index", [0, 6])
def test_no_row_is_lost_to_a_stray_quote(read_file, strays, column_index):
    rows = [line.split(",") for line in CSV_TEXT.splitlines()]
    for line, row in enumerate(rows, 1):
        row.insert(column_index, strays.get(line, "note" if line == 1 else "ok"))
    with pytest.raises(InputError, match=r"line 40 of loans\.csv has a stray quote"):
        read_file("\n".join(map(",".join, rows)))


def test_multiline_cell_is_one_cell(read_file):
    notes = np.where(FRAME.index == 5, 'Rang, said "soon".\nRang again, twice', '5" wide')
    assert_same_table(read_file(FRAME.assign(note=notes).to_csv(index=False), drop="note"))


def test_a_repeated_name_matters_only_if_the_columns_differ_and_are_used(read_file):
    assert_same_table(read_file(pd.concat([FRAME, FRAME["age"]], axis=1).to_csv(index=False)))
    duplicated = FRAME.assign(a=1, b=2).rename(columns={"b": "a"})
    assert_same_table(read_file(duplicated.to_csv(index=False), drop="a"))


def test_spaces_and_apostrophes_separate_only_thousands(read_file):
    for separator in " '’\u202f":
        spaced = FRAME["income"].map("€ {:,.2f}".format).str.replace(",", separator)
        assert_same_table(read_file(FRAME.assign(income=spaced).to_csv(index=False)))
    heights = read_table(FRAME.assign(height=np.resize(["5'9", "5'11", "6'0"], 120)))
    assert heights.features["height"].cat.categories.tolist() == ["5'11", "5'9", "6'0"]


@pytest.mark.parametrize("separator", ",\t")
def test_points_among_integers_may_separate_thousands(read_file, separator):
    text = FRAME.assign(income=np.resize(["2.600", "561"], 120), savings=1)
    with pytest.raises(InputError, match=r"population.decimal: in column 'income', '2.600'"):
        read_file(text.to_csv(index=False, sep=separator))
