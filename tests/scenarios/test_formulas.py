"""Formulas and decline rules: their values against pandas, and the input that they refuse."""

import numpy as np
import pandas as pd
import pytest
import yaml
from lending import FORMULAS, ROLES, make_applications

from fairveil import InputError, load_scenario
from fairveil.mechanisms.formulas.formula import Formula
from fairveil.simulation.context import ScenarioContext

TABLE = make_applications(300)


def load_policy_table(table=TABLE, derived=FORMULAS, rules=(), **population):
    settings = ROLES | {"data": table, "derived": derived, "mutable": ["income"]} | population
    scenario = load_scenario({"population": settings, "decision_maker": {"decline_if": rules}})
    return ScenarioContext(scenario).table


def draw_formula(rng, depth):
    """Return a random formula, and the same expression in NumPy."""
    if not depth:
        text = str(rng.choice(["a", "b", "c", "2", "0.5", "1e-1"]))
        return text, text if text.isalpha() else f"np.float64({text})"
    templates = [
        *((f"{{0}} {symbol} {{1}}",) * 2 for symbol in ("+", "-", "*", "/", "**")),
        ("-({0})", "-({0})"),
        ("log({0})", "np.log({0})"),
        ("ABS({0})", "np.abs({0})"),
        ("min({0}, {1}, {2})", "np.minimum(np.minimum({0}, {1}), {2})"),
        ("max({0}, {1})", "np.maximum({0}, {1})"),
        ("clip({0}, {1}, {2})", "np.clip({0}, {1}, {2})"),
    ]
    operands = zip(*(draw_formula(rng, rng.integers(depth)) for _ in range(3)), strict=True)
    pair = templates[rng.integers(len(templates))]
    return tuple(template.format(*texts) for template, texts in zip(pair, operands, strict=True))


def test_random_formulas_equal_numpy():
    rng = np.random.default_rng(0)
    columns = {name: rng.choice([-2, 0, 0.3, 1, 7, np.nan], 50) for name in "abc"}
    for _ in range(300):
        text, expression = draw_formula(rng, 4)
        with np.errstate(all="ignore"):
            expected = eval(expression, {"np": np, **columns})
        np.testing.assert_allclose(Formula.from_text(text, "key").evaluate(columns), expected)


@pytest.mark.parametrize(
    ("derived", "message"),
    [
        ({"ratio": "loan / valu"}, "'valu'"),
        ({"a": "b + loan", "b": "a * 2"}, "cycle"),
        ({"ltv": "ltv + loan"}, "cycle"),
        ({"ratio": "sqrt(loan)"}, "'sqrt', which is not a listed function"),
        ({"ratio": "log(loan, 10)"}, "wrong number of arguments"),
        ({"ltv": "loan / income"}, "differs from 'loan / income' in"),
        ({"ratio": "loan / (income - income)"}, "undefined in 300 of 300 rows"),
        ({"ratio": "loan / repaid"}, "ratio"),
        ({"ratio": "loan / race"}, "ratio"),
        ({"ratio": "2 * 3"}, "reads no column"),
        ({"ratio": "loan" + " + loan" * 100_000}, "characters"),
        ({"ratio": "-" * 900 + "loan"}, "deep"),
        ({"ratio": "(" * 450 + "loan" + ")" * 450}, "not a formula"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_formula_exits_with_one_message(command, tmp_path, derived, message):
    TABLE.to_csv(tmp_path / "loans.csv", index=False)
    population = ROLES | {"file": "loans.csv", "mutable": ["income"], "derived": FORMULAS | derived}
    (tmp_path / "loans.yaml").write_text(yaml.dump({"population": population}))
    status, output, error = command("run", "loans.yaml")
    assert (status, output) == (2, "")
    assert "population.derived" in error and message in " ".join(error.split())
    assert len(error) < 600 and not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    "text",
    [
        "open('marker', 'w')",
        "__import__('pathlib').Path('marker').touch()",
        "loan.to_csv(marker)",
        "log(loan)(loan)",
        "[loan for loan in value]",
        "lambda: loan",
        "loan if value else income",
        "min(*loan)",
        "min(loan, **value)",
        "min(loan, value, **income)",
        "loan // value",
        "1e999 * loan",
        "1j * loan",
    ],
)
def test_other_python_is_refused(text):
    with pytest.raises(InputError):
        Formula.from_text(text, "key")


def test_an_absent_column_is_added_and_a_rounded_one_is_kept():
    table = TABLE.drop(columns="dti").assign(ltv=TABLE["ltv"].round(2))
    table = table.rename(columns={"value": "House value"})
    derived = {"share": "DTI * ltv", "ltv": "loan / `house value`", "dti": "debt / income"}
    loaded = load_policy_table(table, derived)
    before = loaded.features
    assert before["ltv"].tolist() == table["ltv"].tolist()
    assert before["share"].tolist() == pytest.approx((TABLE["dti"] * table["ltv"]).tolist())
    after = loaded.derived.update_features(before, before.assign(loan=before["loan"] - 5000))
    expected = (table["ltv"] - 5000 / table["House value"]).to_numpy()
    assert after["ltv"].to_numpy() == pytest.approx(expected)
    assert after["share"].to_numpy() == pytest.approx(expected * TABLE["dti"].to_numpy())


def test_a_percentage_is_named_as_the_cause():
    with pytest.raises(InputError, match="multiply the formula by 100"):
        load_policy_table(TABLE.assign(ltv=(100 * TABLE["ltv"]).round(1)))


@pytest.mark.parametrize(
    ("rule", "query"),
    [
        ("LTV >= 0.8", "ltv >= 0.8"),
        ("loan > 3.5 * income", "loan > 3.5 * income"),
        ("(dti > 0.3) AND history < 700", "dti > 0.3 and history < 700"),
        ("bankrupt = YES", "bankrupt == 'yes'"),
        ("bankrupt != 'no' & age <= 40", "bankrupt != 'no' and age <= 40"),
        ("bankrupt == ''", "bankrupt.isna()"),
        ("arrears > 1", "arrears > 1"),
        ("arrears != 0", "arrears != 0"),
    ],
)
@pytest.mark.parametrize("drop", [[], ["bankrupt", "arrears"]])
def test_rules_decline_the_rows_that_pandas_selects(rule, query, drop):
    rng = np.random.default_rng(0)
    table = TABLE.assign(
        bankrupt=pd.Series(rng.choice(["yes", "no", "no", None], 300), dtype=object),
        arrears=rng.choice([0, 0, 0, 1, 2, 3, np.nan], 300),
    )
    declined = load_policy_table(table, rules=[rule], drop=drop).declined
    assert declined.tolist() == table.eval(query).tolist()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("dti > 0.5 or ltv > 1", "has an 'or'"),
        ("0.2 < dti < 0.5", "not one comparison"),
        ("dtii > 0.5", "'dtii'"),
        ("repaid == 0", "not a feature"),
        ("sex == Other", "'Other'"),
        ("income > 0", "decline every row"),
        ("dti > 0.5" + " and dti > 0.5" * 100, "characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_rule_is_refused(rule, message):
    with pytest.raises(InputError, match=message):
        load_policy_table(rules=[rule])


def test_a_derived_feature_cannot_be_mutable():
    with pytest.raises(InputError, match="List its inputs instead: 'debt', 'income'"):
        load_policy_table(mutable=["dti"])
