import json
import re
import shutil

import pandas as pd
import pytest
from builders import DATA, make_loan_scenario, make_loans

import fairveil
from fairveil import InputError


def test_saved_run_round_trips(tmp_path):
    frame = make_loans().replace({"female": "007", "male": "NA"})
    result = fairveil.run(make_loan_scenario(frame), decision_maker={"thresholds": {"eo": "inf"}})
    result.save(tmp_path)
    loaded = fairveil.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.rounds, result.rounds, check_exact=True)
    pd.testing.assert_frame_equal(loaded.groups, result.groups, check_exact=True)
    strict_json = json.loads((tmp_path / "run.json").read_text(), parse_constant=pytest.fail)
    assert loaded.record == result.record == strict_json
    assert fairveil.run(loaded.record["scenario"], data=frame).rounds.equals(result.rounds)


@pytest.mark.parametrize("name", ["german", "gaussian"])
def test_recorded_scenario_reproduces_the_run(name):
    result = fairveil.run(name, rounds=2, replicates=1)
    assert fairveil.run(result.record["scenario"]).rounds.equals(result.rounds)


def test_format_1_loads(tmp_path):
    result = fairveil.load(DATA / "format-1")
    assert result.summary()["welfare"].tolist() == pytest.approx([1 / 2, 2 / 3, 1 / 3, 2 / 3])
    assert result.groups["group"].tolist() == ["a", "b"] * 16
    result.save(tmp_path)
    assert fairveil.load(tmp_path).record == result.record


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        (
            "run.json",
            lambda text: text.replace('"format_version": 1', '"format_version": 99'),
            "later fairveil",
        ),
        ("run.json", lambda text: text[:50], "not hold a readable run"),
        ("rounds.csv", lambda text: "".join(text.splitlines(True)[:5]), "do not match"),
        ("rounds.csv", lambda text: text.replace(",", ";"), "do not match"),
        ("groups.csv", lambda text: text.replace("0.0", "nought"), "do not match"),
    ],
)
def test_corrupt_run_is_rejected(tmp_path, name, corrupt, message):
    directory = shutil.copytree(DATA / "format-1", tmp_path / "run")
    (directory / name).write_text(corrupt((directory / name).read_text()))
    with pytest.raises(InputError, match=message):
        fairveil.load(directory)


def test_the_plot_draws_the_means():
    result = fairveil.run(make_loan_scenario())
    lines = {trace.name: trace.y for trace in result.plot("welfare").data if trace.name}
    means = result.rounds.groupby(["regime", "round"])["welfare"].mean()
    assert list(lines) == result.regimes
    assert lines["pfa"] == pytest.approx(means["pfa"].to_numpy())
    with pytest.raises(InputError, match="Did you mean 'welfare'"):
        result.plot("welfar")


def test_report_is_self_contained_and_contains_no_local_path(tmp_path):
    fairveil.run(DATA / "six.yaml").save(tmp_path)
    report = (tmp_path / "report.html").read_text("utf-8")
    markup = re.sub(r"(<script[^>]*>).*?</script>", r"\1", report, flags=re.S)
    assert re.findall(r'(?:src|href)="([^"]*)"', markup) == ["data:,"]
    assert report.count('class="plot"') >= 2 and str(DATA) not in report
