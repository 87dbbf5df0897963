import re

import numpy as np
import pytest
from builders import LOAN_ROLES, make_loan_scenario, make_loans

import fairveil
from fairveil import InputError, load_scenario
from fairveil.agents.engine.cpu import CpuBackend
from fairveil.scenarios.loader import BUNDLED_SCENARIOS, parse_assignments


def write_scenario(tmp_path, text):
    path = tmp_path / "scenario.yaml"
    path.write_bytes(text.encode())
    return path


def test_default_values():
    scenario = load_scenario({"population": {"dataset": "german"}})
    decision_maker, agents = scenario.decision_maker, scenario.agents
    assert (
        scenario.rounds,
        scenario.replicates,
        decision_maker.mechanism,
        decision_maker.noise,
    ) == (
        40,
        None,
        "dp",
        0.1,
    )
    assert (agents.cost.weight, agents.improvement, agents.carryover) == (8, 0.5, 0)
    assert (agents.belief.rate, agents.belief.prior, agents.belief.shared) == (
        0.5,
        "uniform",
        False,
    )
    assert scenario.candidates == ("none", "dp", "eo", "pp") and not decision_maker.use_sensitive


def test_the_bundled_scenarios():
    assert set(BUNDLED_SCENARIOS) > {
        "adult",
        "credit",
        "diabetes",
        "gaussian",
        "german",
        "paysim",
        "reversal",
    }
    assert "Built to illustrate Lemma 1" in load_scenario("reversal").description
    gaps = fairveil.run("reversal", rounds=1).summary()["dp_gap"]
    assert gaps["public"] > gaps["unconstrained"]


def test_yaml_scalars_are_parsed_by_field_type(tmp_path):
    text = (
        "\ufeffpopulation: {file: a.csv, label: 2024, favourable: yes, group: no, mutable: x,\r\n"
        "  size: 1e6, score: null}\r\nregimes: [Public, PFA]\r\ndecision_maker:\r\n"
        "agents: {cost: {by_group: {010: 2, no: 3}}, belief: {rate: 1e-2, shared: yes}}\r\n"
    )
    scenario = load_scenario(write_scenario(tmp_path, text))
    population = scenario.population
    assert (population.label, population.favourable, population.group) == ("2024", "yes", ("no",))
    assert (population.size, population.file) == (1_000_000, tmp_path / "a.csv")
    assert scenario.agents.cost.by_group == {"010": 2, "no": 3}
    assert (scenario.agents.belief.rate, scenario.agents.belief.shared) == (0.01, True)
    assert scenario.regimes == ("public", "pfa")


def test_set_option_equals_python_overrides():
    assignments = ["rounds=1", "agents.cost.by_group.female=4", "regimes=public,pfa", "rounds=7",
             "agents.belief={rate: 0.1}", "population.favourable=>50K"]  # fmt: skip
    agents = {"cost": {"by_group": {"female": 4}}, "belief": {"rate": 0.1}}
    expected = load_scenario("adult", rounds=np.int64(7), regimes=["public", "pfa"], agents=agents)
    assert load_scenario("adult", **parse_assignments(assignments)) == expected
    assert load_scenario(expected, seed=3).agents == expected.agents


def test_dataframe_can_be_passed_in_three_ways():
    frame, options = make_loans(), {"rounds": 3, "replicates": 2}
    expected = fairveil.run(make_loan_scenario()).rounds
    assert fairveil.run(frame, population=LOAN_ROLES, **options).rounds.equals(expected)
    replaced = {"population": LOAN_ROLES | {"file": "absent.csv"}}
    assert fairveil.run(replaced, data=frame, **options).rounds.equals(expected)


@pytest.mark.parametrize(
    ("key", "value", "fix"),
    [
        ("agents.belief.rat", 1, "Did you mean 'rate'"),
        ("agents.noise", 1, "Did you mean 'decision_maker.noise'"),
        ("agents.belief.rate", -1, "greater than or equal to 0"),
        ("agents.belief.rate", "0,5", "a number, as in 0.5"),
        ("agents.belief.rate", "nan", "finite"),
        ("agents.improvement", 1.5, "less than or equal to 1"),
        ("agents.belief.prior", {"eo": 0.51}, "one weight for each"),
        ("agents.belief.prior", "flat", "'uniform' or 'random'"),
        ("agents.belief.candidates", ["dp", "eoo@0.1"], "not a mechanism"),
        ("agents.policy", "worst", "Did you mean 'worst_case'"),
        ("agents.cost.weight", {"normal": [1, 2]}, "one key, of"),
        ("agents.belief.prior", {"dirichlet": [1, 2]}, "one weight for each"),
        ("agents.belief.update", "<mine>", "a function, given from Python"),
        ("decision_maker.fit_weights", True, "training: strategic"),
        ("events", [{"round": 3}], "give each a"),
        ("sweep", {"trace.agents": [1, 2]}, "cannot be swept"),
        ("agents.belief.candidates", ["dp", "dp"], "once"),
        ("agents.cost.by_group", {"femal": 2}, "Did you mean 'female'"),
        ("agents.cost.covariance", [[1, 2], [2, 1]], "positive definite"),
        ("agents.cost.actions", [[1]], "2 rows"),
        ("decision_maker.mechanism", "parity", "Use one of"),
        ("decision_maker.noise", 1e-9, "give 0, or at least"),
        ("decision_maker.thresholds", {"dpx": 0}, "Did you mean 'dp'"),
        ("decision_maker.thresholds.dp", {"male": 0}, "add a threshold for 'female'"),
        ("population.label", "repayd", "Did you mean 'repaid'"),
        ("population.label", "region", "two values"),
        ("population.favourable", "good", "Use one of 'no', 'yes'"),
        ("population.mutable", None, "never guessed"),
        ("population.mutable", ["sex"], "'income', 'savings', 'age'"),
        ("population.mutable", ["region"], "Give its 'order'"),
        ("population.gameable", ["age"], "no mutable feature 'age'"),
        ("population.drop", ["idd"], "no column 'idd'"),
        ("population.protected", "x", "no group 'x'"),
        ("population.size", 5_000_000_000, "less than or equal to 4294967296"),
        ("population.size", "1e999999999", "whole number"),
        ("regimes", ["pubic"], "'public'"),
        ("rounds", 2.5, "whole number"),
        ("agents", 3, "section"),
    ],
)
def test_invalid_value_names_the_key_and_the_fix(key, value, fix):
    with pytest.raises(InputError, match=f"^{re.escape(key)}.*{re.escape(fix)}"):
        fairveil.run(make_loan_scenario(), backend="cpu", **{key: value})


def test_a_population_too_large_for_memory_is_refused(monkeypatch):
    monkeypatch.setattr(CpuBackend, "get_free_bytes", lambda engine: 53 * 10**5)
    with pytest.raises(InputError, match=r"population.size.*Use at most 90000\."):
        fairveil.run(make_loan_scenario(size=10**6), backend="cpu")


ALIASES = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{b}: &{b} [{', '.join(['*' + a] * 9)}]\n"
    for a, b in zip("abcdefghi", "bcdefghij", strict=True)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rounds: 1\nrounds: 2", "line 2: give 'rounds' once"),
        ("agents:\n\tcarryover: 1", "line 2.*not tabs"),
        ("a,b\n1,2", "name it there as 'file'"),
        ("", "keys such as 'population'"),
        ("rounds: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("rounds: !!int x", "not valid YAML"),
        (ALIASES, "too large"),
        ("a: &a [*a]", "too deep"),
        ("rounds: 3", "population: missing"),
        ("population: {dataset: adult, file: a.csv}", "exactly one"),
        ("population: {gaussian: {weights: {x: 1}, groups: {a: {mean: [0]}}}}", "at least 2"),
        ("population: {gaussian: {weights: {x: 1}, groups: {a: {men: [0]}}}}", "mean 'mean'"),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_file_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_scenario(write_scenario(tmp_path, text))
