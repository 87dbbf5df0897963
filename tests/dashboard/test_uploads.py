"""End-to-end tests of table uploads in Chromium."""

import gzip
import os
import re

import numpy as np
import pandas as pd
from builders import make_loans

import fairveil
from fairveil.dashboard import uploads

SCRIPT = "<script>alert(1)</script>"
FORM = "#upload"
# The page before an upload: the smallest data set, which loads fastest.
INITIAL_QUERY = "data=german"


def submit_upload(tab, path):
    """Upload the loans table at `path` and start a run on it."""
    return tab.upload_file(path).set_field("Favourable", "yes").click_button("Use this table")


def test_upload_containing_html(open_page, command, tmp_path):
    frame = make_loans().replace({"female": SCRIPT}).astype({"age": object})
    frame.loc[300, "age"], frame.loc[:99, "sex"], frame.loc[::2, "savings"] = "Exempt", None, None
    frame.to_csv(tmp_path / "mine.csv", index=False, sep=";")
    tab = submit_upload(open_page(INITIAL_QUERY), tmp_path / "mine.csv")
    (message,) = tab.get_errors().values()
    assert "population." not in message
    tab.set_field("Unknown values", re.search(r"(\[.*?]) in “Unknown values”", message)[1])
    assert f"150 agents ({SCRIPT}: " in tab.click_button("Use this table").get_text("below")
    assert "100" in tab.get_text("notes") and not tab.get_text("upload")
    tab.set_field(f"Cost factor: {SCRIPT}", "0.5").click_button("Run to the end")
    assert command("run", tab.download_file("scenario.yaml", tmp_path), "--out", "out")[0] == 0
    assert (
        tab.download_file("rounds.csv", tmp_path).read_bytes()
        == (tmp_path / "out/rounds.csv").read_bytes()
    )
    assert (
        f"pfa: sex = {SCRIPT}" in tab.click_button("Scores").page.locator("#chart").text_content()
    )
    assert f"sex = {SCRIPT}" in tab.click_button("Audit").get_text("above")
    tab.click_button("Agent")
    features = [tab.set_field("Agent", str(n)).get_text("below") for n in range(8)]
    assert any("savings\tmissing" in table for table in features) and "nan" not in str(features)

    tab.page.reload()
    assert tab.round == 40
    linked_tab = open_page(tab.query)
    assert "A link does not carry it" in linked_tab.get_text(
        "run-errors"
    ) and not linked_tab.get_text("below")
    linked_tab.upload_file(tmp_path / "mine.csv").set_field("Unknown values", "Exempt").set_field(
        "Favourable", "yes"
    )
    assert linked_tab.click_button("Use this table").get_text("below") == tab.get_text("below")


def test_rejected_upload_leaves_current_run_unchanged(open_page, tmp_path):
    make_loans().to_csv(tmp_path / "good.csv", index=False)
    (tmp_path / "bad.csv").write_bytes(b"\xff\xfe\x00")
    (tmp_path / "big.csv").write_bytes(b"a,b\n")
    os.truncate(tmp_path / "big.csv", uploads.MAX_BYTES + 36)
    tab = submit_upload(open_page(INITIAL_QUERY), tmp_path / "good.csv").click_button("Step")
    tab.upload_file(tmp_path / "bad.csv").click_button("Use this table")
    assert tab.get_text("upload").startswith("bad.csv") and list(tab.get_errors()) == ["Encoding"]
    assert (tab.round, tab.get_text("description")) == (1, "good.csv")
    assert uploads.TOO_LARGE_MESSAGE in tab.upload_file(tmp_path / "big.csv").get_text(
        "request-error"
    )
    assert not tab.get_text("upload")
    assert (
        tab.click_button("Step").round == 2
        and not tab.get_text("request-error")
        and not tab.get_errors()
    )
    assert (
        tab.click_button("Change the columns of your table")
        .get_text("upload")
        .startswith("good.csv")
    )


def test_upload_errors_are_fixable_in_the_form(open_page, tmp_path):
    frame, tab = make_loans(), open_page(INITIAL_QUERY)
    with pd.ExcelWriter(tmp_path / "two.xlsx") as workbook:
        frame.to_excel(workbook, sheet_name="2020", index=False)
        frame[:300].to_excel(workbook, sheet_name="2021", index=False)
    assert list(tab.upload_file(tmp_path / "two.xlsx").get_errors()) == ["Sheet"]
    tab.set_field("Sheet", "2021").set_field("Favourable", "yes")
    assert re.search(r"\b(89|9[01]) agents", tab.click_button("Use this table").get_text("below"))

    irregular_frame = frame.assign(
        savings=[f"{n % 9 + 1},{n + 100}" for n in range(600)], café=frame["age"] % 7
    )
    irregular_frame.loc[0, "sex"] = "x"
    irregular_frame.drop(columns="income").to_csv(
        tmp_path / "odd.csv", index=False, sep="\t", encoding="cp1252"
    )
    assert list(tab.upload_file(tmp_path / "odd.csv").get_errors()) == ["Encoding"]
    tab.set_field("Encoding", "cp1252").set_field("Favourable", "yes").click_button(
        "Use this table"
    )
    assert "Decimal mark" in str(tab.get_errors())
    tab.set_field("Decimal mark", ".").click_button("Use this table")
    names = re.search(r"(\[.*]) in “Only these groups”", tab.get_errors()["Group"])[1]
    tab.set_field("Only these groups", names).click_button("Use this table")
    assert tab.get_text("description") == "odd.csv" and "DP gap" in tab.get_text("below")

    frame.assign(age=np.arange(600) / 10 + 20).to_csv(tmp_path / "ages.csv", index=False)
    tab.upload_file(tmp_path / "ages.csv").set_field("Favourable", "yes").set_checked(
        "Group", "sex", False
    )
    assert tab.set_checked("Group", "age").click_button("Use this table").get_errors()
    tab.set_field("Bands", "{age: [40]}").click_button("Use this table")
    assert "under 40: " in tab.get_text("below")


def test_dropped_column_is_not_mutable(open_page, tmp_path):
    make_loans().to_csv(tmp_path / "mine.csv", index=False)
    tab = open_page(INITIAL_QUERY).upload_file(tmp_path / "mine.csv").set_field("Favourable", "yes")
    assert tab.get_checked("Mutable", FORM) == ["income", "savings"]
    assert tab.set_checked("Left out", "savings").get_checked("Mutable", FORM) == ["income"]
    population = fairveil.load_scenario(
        tab.click_button("Use this table").download_file("scenario.yaml", tmp_path)
    ).population
    assert (list(population.feature_constraints), population.drop) == (["income"], ("savings",))


def test_ten_groups_are_selectable_and_have_cost_factors(open_page, tmp_path):
    make_loans(2000).assign(sex=[f"g{n % 10}" for n in range(2000)]).to_csv(
        tmp_path / "ten.csv", index=False
    )
    tab = (
        submit_upload(open_page(INITIAL_QUERY), tmp_path / "ten.csv")
        .set_field("Cost factor: g9", "3")
        .click_button("Step")
    )
    for view, part in (("Scores", "above"), ("Beliefs", "above"), ("Population", "below")):
        assert "leaves out 6 other groups" in tab.click_button(view).get_text(part)
    unselected_group = next(f"g{n}" for n in range(10) if f"g{n}" not in tab.get_checked("Groups"))
    assert (
        f"sex = {unselected_group}"
        in tab.set_checked("Groups", unselected_group).page.locator("#chart").text_content()
    )
    assert f"For sex = {unselected_group}, it" in tab.click_button("Answer").get_text("above")
    assert (
        fairveil.load_scenario(tab.download_file("scenario.yaml", tmp_path)).agents.cost.by_group[
            "g9"
        ]
        == 3
    )


def test_upload_name_is_not_a_path_and_unpacked_size_is_limited(tmp_path, monkeypatch):
    (tmp_path / "secret.csv").write_text("secret,column\n1,2\n")
    upload = uploads.UploadForm(str(tmp_path / "secret.csv"), b"a,b\n1,2\n")
    assert upload.name == "secret.csv" and "'secret'" not in repr(upload.build_sections())
    upload.apply_entries({"file": str(tmp_path / "secret.csv")})
    assert "'secret'" not in repr(upload.build_sections())
    assert "no header" in str(uploads.UploadForm(str(tmp_path / "secret.csv"), b"").field_errors)
    monkeypatch.setattr(uploads, "MAX_UNPACKED_BYTES", 10**6)
    assert (
        "once unpacked"
        in uploads.UploadForm("a.csv.gz", gzip.compress(b"a,b\n" * 10**6)).field_errors[""]
    )
