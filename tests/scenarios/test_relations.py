"""The search for undeclared formulas, on tables whose formulas are known by construction."""

import numpy as np
import pandas as pd
import pytest
from builders import SHARED_DATA
from lending import FORMULAS, ROLES, add_ratios, make_applications

import fairveil
from fairveil.scenarios.datasets import DATASETS
from fairveil.scenarios.tables.builder import load_table
from fairveil.scenarios.tables.quality.relation_search import RelationSearch
from fairveil.scenarios.tables.quality.relations import find_undeclared_relations

TABLE = make_applications(600)
MUTABLE = ["loan", "income", "debt"]
RNG = np.random.default_rng(0)
SHORT_RUN = {"rounds": 1, "replicates": 1, "regimes": ["unconstrained"]}


def build_source(table, **keys):
    population = ROLES | {"data": table, "mutable": MUTABLE, "missing": []} | keys
    return fairveil.load_scenario({"population": population}).population


def find_relations(table, **keys):
    source = build_source(table, **keys)
    return find_undeclared_relations(load_table(source), source, list(source.mutable))


def mask_randomly(names, share, replacement=np.nan):
    masks = {name: RNG.random(len(TABLE)) < share for name in names}
    return TABLE.assign(**{name: TABLE[name].mask(masks[name], replacement) for name in names})


VARIANTS = {
    "exact": (TABLE, FORMULAS),
    "rounded": (TABLE.round(dict.fromkeys(FORMULAS, 2)), FORMULAS),
    "single precision": (TABLE.astype(dict.fromkeys(FORMULAS, "f4")), FORMULAS),
    "truncated percent": (
        TABLE.assign(ltv=np.floor(100 * TABLE["ltv"])),
        FORMULAS | {"ltv": "100 * loan / value"},
    ),
    "monthly": (TABLE.assign(debt=TABLE["debt"] / 12), FORMULAS | {"dti": "12 * debt / income"}),
    "missing": (mask_randomly(["debt", "value", *FORMULAS], 0.3), FORMULAS),
    "mostly zero": (add_ratios(mask_randomly(["debt"], 0.7, 0)), FORMULAS),
    "difference": (
        TABLE.drop(columns=list(FORMULAS)).eval("equity = value - loan"),
        {"equity": "value - loan"},
    ),
    "no formula": (TABLE.drop(columns=list(FORMULAS)), {}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_formulas_are_found_and_can_be_declared(variant):
    table, expected = VARIANTS[variant]
    undeclared = find_relations(table)
    assert undeclared.formulas == expected and len(undeclared.relations) == len(expected)
    assert find_relations(table, derived=expected).relations == ()


def test_a_dropped_column_can_be_an_input():
    assert find_relations(TABLE, drop=["value"]).formulas == FORMULAS


@pytest.mark.parametrize("decimals", [-3, -4])
def test_an_input_rounded_after_the_ratio_is_not_taken_for_the_derived_column(decimals):
    exact = add_ratios(TABLE.assign(income=TABLE["income"] + RNG.integers(1000, size=len(TABLE))))
    table = exact.round({"income": decimals})
    undeclared = find_relations(table)
    assert undeclared.formulas == {"ltv": "loan / value"}
    assert {item.target: item.formula for item in undeclared.relations} == FORMULAS
    assert "'dti' is typically within" in " ".join(undeclared.list_warnings(build_source(table)))


def test_a_capped_ratio_is_reported_with_its_share_of_rows():
    table = TABLE.assign(ltv=TABLE["ltv"].clip(upper=1))
    share = int(100 * (TABLE["ltv"] <= 1).mean())
    with pytest.raises(fairveil.InputError, match=rf"\(in {share}% of rows\).*add any cap"):
        find_relations(table).check_declared(build_source(table))


def test_a_run_asks_once_and_accepts_either_answer():
    population = ROLES | {"mutable": {"debt": {"step": 1000, "most": 4000}}}
    with pytest.raises(fairveil.InputError, match="dti = debt / income") as error:
        fairveil.run(TABLE, population=population, **SHORT_RUN)
    assert error.value.key == "population.derived"

    frozen = fairveil.run(TABLE, population=population | {"derived": {}}, **SHORT_RUN)
    assert any("dti = debt / income" in warning for warning in frozen.record["warnings"])

    population["derived"] = {"dti": "debt / income"}
    result = fairveil.run(TABLE, population=population, trace={"features": True}, **SHORT_RUN)
    assert result.rounds["moved"].max() > 0
    agents = result.agents
    np.testing.assert_allclose(agents["x_dti"], agents["x_debt"] / agents["x_income"], atol=1e-6)


def list_triples(table):
    columns = {str(name): table[name].to_numpy("f8") for name in table.select_dtypes("number")}
    search = RelationSearch(columns)
    return [triple for name in columns for triple in search.find_triples(name, lambda _: False)]


@pytest.mark.parametrize("seed", range(5))
def test_correlated_columns_have_no_relation(seed):
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(300, 2)) @ rng.normal(size=(2, 20))
    values = np.exp(0.3 * factors + rng.normal(5, 0.2, (300, 20))).round(seed % 3)
    assert list_triples(pd.DataFrame(values)) == []


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="the data sets are not available")
def test_public_data_sets_have_no_relation():
    tables = [DATASETS["german"].read(), pd.read_csv(SHARED_DATA / "bank.csv", sep=";")]
    for name in ("credit-card-clients", "hmda-2024-one-lender", "paysim-sample-20k"):
        tables.append(pd.read_csv(SHARED_DATA / f"{name}.csv.xz", nrows=2000, na_values="Exempt"))
    assert [list_triples(table) for table in tables] == [[]] * len(tables)
