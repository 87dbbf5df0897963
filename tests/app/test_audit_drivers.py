"""The drivers of an audit's gaps, against closed forms and brute-force Shapley values."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from builders import extract_text
from lending import FORMULAS, RULES, find_declined, make_applications
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler

import fairveil
from fairveil.auditing import driver_report, drivers

THRESHOLD = 0.75
CLASSES = {"race": "White", "sex": "Male"}


@pytest.fixture(scope="module")
def table():
    rng, table = np.random.default_rng(0), make_applications(500)
    is_south = rng.random(len(table)) < np.where(table["race"] == "Black", 0.7, 0.3)
    return table.assign(
        region=np.where(is_south, "south", "north"), weight=rng.uniform(0.2, 3, len(table))
    )


def run_audit(table, model, **options):
    """Return the weighted audit of `model` without a label, which fits nothing."""
    defaults = {"threshold": THRESHOLD, "classes": CLASSES, "weight": "weight", "resamples": 100}
    return fairveil.audit(table.drop(columns="repaid"), scorer=model, **defaults | options)


def select_terms(audit, measure, group="Black"):
    rows = audit.drivers
    return rows[(rows["measure"] == measure) & (rows["group"] == group)].set_index("driver")


def compute_gap(table, values, column="race", groups=("Black", "White")):
    """Return the weighted mean of `values` in the first of `groups`, minus that in the second."""
    masks = [(table[column] == group).to_numpy() for group in groups]
    first, second = (np.average(np.asarray(values)[m], 0, table["weight"][m]) for m in masks)
    return first - second


def compute_shapley_values(players, compute_value):
    """Return each player's mean marginal contribution over all orders."""
    orders = list(permutations(players))
    return {
        player: np.mean(
            [
                compute_value({*order[: order.index(player) + 1]})
                - compute_value({*order[: order.index(player)]})
                for order in orders
            ]
        )
        for player in players
    }


@pytest.fixture(scope="module")
def linear(table):
    """Return a logistic pipeline with a categorical input, and its audit with decline rules."""
    encoder = make_column_transformer(
        (OneHotEncoder(), ["region"]), (StandardScaler(), ["ltv", "history", "dti"])
    )
    model = make_pipeline(encoder, LogisticRegression())
    model.fit(table[["region", "ltv", "history", "dti"]], table["repaid"])
    return model, run_audit(table, model, derived=FORMULAS, decline_if=RULES)


@pytest.mark.parametrize(
    ("column", "groups"), [("race", ("Black", "White")), ("sex", ("Female", "Male"))]
)
def test_linear_drivers_equal_the_closed_form(table, linear, column, groups):
    model, audit = linear
    north, south, *numeric_terms = compute_gap(
        table, model[0].transform(table) * model[1].coef_, column, groups
    )
    expected = dict(zip(model.feature_names_in_, [north + south, *numeric_terms], strict=True))
    terms = select_terms(audit, "score", groups[0])
    assert terms["contribution"].to_dict() == pytest.approx(expected)
    gap = compute_gap(table, model.decision_function(table), column, groups)
    assert [terms["contribution"].sum(), *terms["gap"]] == pytest.approx([gap] * 5)
    assert set(terms["estimator"]) == {"closed form"} and not terms["margin"].any()


def test_acceptance_drivers_equal_brute_force(table, linear):
    model, audit = linear
    rejections = pd.DataFrame({rule: table.eval(rule) for rule in RULES})
    rejections["cut-off"] = model.predict_proba(table)[:, 1] < THRESHOLD
    assert rejections.all(axis=1).any()

    def compute_value(reasons):
        return compute_gap(table, ~rejections[list(reasons)].any(axis=1))

    terms = select_terms(audit, "acceptance")["contribution"]
    assert terms.to_dict() == pytest.approx(compute_shapley_values(list(rejections), compute_value))
    rates = audit.classes.set_index("group")["acceptance"]
    assert terms.sum() == pytest.approx(rates["Black"] - rates["White"])


def test_recorded_rejections_without_a_rule_are_other_declines(table):
    is_declined, is_low = find_declined(table), table["history"] < 680
    recorded = table.assign(approved=~is_declined & ~is_low)
    audit = run_audit(recorded, None, threshold=None, decision="approved", decline_if=RULES)
    terms = select_terms(audit, "acceptance")["contribution"]
    assert terms["other declines"] == pytest.approx(-compute_gap(table, is_low & ~is_declined))
    assert terms[RULES].sum() == pytest.approx(-compute_gap(table, is_declined))
    assert select_terms(audit, "score").empty


def test_black_box_drivers_are_within_their_margin_of_brute_force(table):
    inputs, rows = ["ltv", "history", "dti"], table[:150]
    model = make_pipeline(StandardScaler(), PolynomialFeatures(3), LogisticRegression())
    model.fit(rows[inputs], rows["repaid"])
    black, white = (rows[rows["race"] == race] for race in ("Black", "White"))
    pairs = black.merge(white, how="cross", suffixes=("_black", "_white"))

    def compute_value(names):
        mixed = {name: pairs[name + ("_black" if name in names else "_white")] for name in inputs}
        weights = pairs["weight_black"] * pairs["weight_white"]
        return np.average(model.decision_function(pd.DataFrame(mixed)), weights=weights)

    expected = pd.Series(compute_shapley_values(inputs, compute_value))
    terms = select_terms(run_audit(rows, model), "score").loc[inputs]
    assert set(terms["estimator"]) == {"permutation"} and (terms["margin"] < 0.1).all()
    assert ((terms["contribution"] - expected).abs() <= terms["margin"]).all()
    assert terms["contribution"].sum() == pytest.approx(expected.sum())


def compute_tree_expectation(node, rows, known):
    """Return a tree's output given only the columns `known`, weighting other splits by count."""
    if "leaf_value" in node:
        return np.full(len(rows), node["leaf_value"])
    children = node["left_child"], node["right_child"]
    left, right = (compute_tree_expectation(child, rows, known) for child in children)
    if (name := rows.columns[node["split_feature"]]) in known:
        return np.where(rows[name] <= node["threshold"], left, right)
    counts = [child.get("leaf_count", child.get("internal_count")) for child in children]
    return np.average([left, right], 0, counts)


@pytest.mark.parametrize("higher_is", ["better", "worse"])
def test_tree_drivers_equal_brute_force(table, higher_is):
    # The inputs are not in the table's order, and a model of risk reverses every sign.
    rows, sign = table[["ltv", "history", "income"]], 1 if higher_is == "better" else -1
    model = LGBMClassifier(n_estimators=6, num_leaves=6, verbose=-1, n_jobs=1)
    model.fit(rows, 1 * (table["repaid"] == (sign > 0)))
    trees = [tree["tree_structure"] for tree in model.booster_.dump_model()["tree_info"]]

    def compute_value(known):
        outputs = sum(compute_tree_expectation(tree, rows, known) for tree in trees)
        return sign * compute_gap(table, outputs)

    terms = select_terms(run_audit(table, model, higher_is=higher_is), "score")
    expected = compute_shapley_values(list(rows), compute_value)
    assert terms["contribution"].to_dict() == pytest.approx(expected)
    assert set(terms["estimator"]) == {"TreeSHAP"} and terms["gap"].iloc[0] < 0


def test_sampled_tree_drivers_are_near_those_of_all_rows(monkeypatch):
    table = make_applications(3000).assign(weight=1.0)
    rows = table[["dti", "ltv", "history"]].assign(sex=table["sex"].astype("category"))
    model = LGBMClassifier(n_estimators=10, num_leaves=8, verbose=-1, n_jobs=1)
    model.fit(rows, table["repaid"])
    monkeypatch.setattr(drivers, "MAX_TREE_SHAP_NODE_VISITS", 1)
    terms = select_terms(run_audit(table, model), "score").loc[list(rows)]
    expected = compute_gap(table, model.predict(rows, pred_contrib=True)[:, :-1])
    assert set(terms["estimator"]) == {"sampled TreeSHAP"} and terms["margin"].max() < 0.03
    assert (np.abs(terms["contribution"] - expected) <= 1.5 * terms["margin"]).all()
    assert terms["contribution"].sum() == pytest.approx(expected.sum())


def test_summary_and_figure_show_the_terms_that_offset_a_gap():
    # Of 200 rows in each group, the cut-off rejects 120 and 20, and the rule 0 and 30.
    index = np.arange(200)
    table = pd.concat([
        pd.DataFrame({"race": "Black", "points": 5 + 10 * (index >= 120), "debt": 0}),
        pd.DataFrame({"race": "White", "points": 5 + 10 * (index >= 20), "debt": index // 170}),
    ])  # fmt: skip
    options = {"score": "points", "threshold": 10, "decline_if": ["debt > 0"]}
    audit = fairveil.audit(table, classes={"race": "White"}, **options)
    assert (
        "For race = Black, acceptance is 35.0 points lower than for race = White, with 50.0 from "
        "the cut-off, offset by 15.0 from the rule debt > 0."
    ) in extract_text(driver_report.build_section(audit))
    (bars,) = audit.plot("drivers").data
    expected = {"the cut-off": -50, "the rule debt &gt; 0": 15}
    assert dict(zip(bars.y, bars.x, strict=True)) == pytest.approx(expected)
