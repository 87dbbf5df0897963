"""The table of incompatible settings, and the page that is rendered from it."""

import pandas as pd
import pytest
from builders import ROOT

from fairveil import InputError, load_scenario
from fairveil.scenarios.schema.compatibility import (
    INCOMPATIBILITIES,
    Incompatibility,
    render_markdown,
)

ROWS = [row for section_rows in INCOMPATIBILITIES.values() for row in section_rows]
GAUSSIAN = {
    "population.dataset": None,
    "population.gaussian": {
        "weights": {"x": 1},
        "groups": {"a": {"mean": [0]}, "b": {"mean": [1]}},
    },
}
SCORE_TABLE = {
    "data": pd.DataFrame(),
    "population": {"label": "y", "favourable": 1, "group": "sex", "score": "risk"},
}
ENFORCE_SCORER = {"decision_maker.enforce": "scorer"}

# For each row in order: the overrides that trigger it, and the key of the error.
EXAMPLES = [
    ({"population.columns": "a,b"}, "population.columns"),
    (GAUSSIAN | {"population.drop": "x"}, "population.drop"),
    ({"decision_maker.scorer_columns": "age"}, "decision_maker.scorer_columns"),
    ({"decision_maker.scorer_categories": {"job": ["a"]}}, "decision_maker.scorer_categories"),
    (
        {"decision_maker": {"economics": {"gain": 1, "loss": 2}, "false_positive_cost": 2}},
        "decision_maker.false_positive_cost",
    ),
    ({"decision_maker.scorers": {"dp": {"higher_is": "worse"}}}, "decision_maker.scorers"),
    ({"decision_maker": {"capacity": 0.3, "acceptance": 0.4}}, "decision_maker.acceptance"),
    (
        {"decision_maker": {"capacity": 0.3, "random_acceptance": 0.3}},
        "decision_maker.random_acceptance",
    ),
    ({"decision_maker.observes": "accepted"}, "decision_maker.observes"),
    ({"decision_maker.scorers": {"dp": "boosting"}}, "decision_maker.scorers"),
    (
        ENFORCE_SCORER | {"decision_maker.thresholds": {"eo": {"male": 0}}},
        "decision_maker.thresholds.eo",
    ),
    (ENFORCE_SCORER | {"decision_maker.training": "strategic"}, "decision_maker.training"),
    ({"decision_maker": {"mechanism": "dp@0", "tolerance": 0.1}}, "decision_maker.tolerance"),
    ({"agents.cost.p": 3}, "agents.cost.p"),
    ({"agents.network.directed": False}, "agents.network.directed"),
    ({"agents.network": {"edges": "edges.csv", "homophily": 0}}, "agents.network.homophily"),
    ({"agents.network": 3, "agents.belief.shared": True}, "agents.network"),
    (
        {"decision_maker": {"postprocess": True, "mechanism": "a", "thresholds": {"a": 0}}},
        "decision_maker.postprocess",
    ),
    (ENFORCE_SCORER | SCORE_TABLE, "population.score"),
    (ENFORCE_SCORER | {"agents.moves": "free"}, "agents.moves"),
    (ENFORCE_SCORER | {"agents.policy": lambda *arguments: 0}, "agents.policy"),
    (ENFORCE_SCORER | {"decision_maker.mechanism": "pp"}, "decision_maker.mechanism"),
    (ENFORCE_SCORER | {"events": [{"round": 2, "mechanism": "pp"}]}, "events"),
    (ENFORCE_SCORER | {"agents.belief.candidates": "dp,pp"}, "agents.belief.candidates"),
    (
        {"agents.belief.likelihood": "gaussian", "decision_maker.noise": 0},
        "agents.belief.likelihood",
    ),
    (GAUSSIAN | {"agents.belief.rate": {"column": "x"}}, "agents.belief.rate"),
    (GAUSSIAN | {"decision_maker.decline_if": ["x > 1"]}, "decision_maker.decline_if"),
    (GAUSSIAN | {"agents.network": "edges.csv"}, "agents.network.edges"),
    (SCORE_TABLE | {"decision_maker.scorer": "boosting"}, "decision_maker.scorer"),
    (SCORE_TABLE | {"decision_maker.scorer": "model.skops"}, "population.mutable"),
    ({"population.decision": "approved"}, "population.decision"),
    ({"population.higher_is": "worse"}, "population.score"),
    ({"decision_maker.fit_weights": True}, "decision_maker.fit_weights"),
]


@pytest.mark.parametrize(
    ("row", "example"), list(zip(ROWS, EXAMPLES, strict=True)), ids=[key for _, key in EXAMPLES]
)
def test_each_row_is_triggered_by_its_example(row, example, monkeypatch):
    overrides, expected_key = example
    triggered_rows, create_error = [], Incompatibility.create_error
    monkeypatch.setattr(
        Incompatibility,
        "create_error",
        lambda self, value: triggered_rows.append(self) or create_error(self, value),
    )
    with pytest.raises(InputError) as raised:
        load_scenario({"population": {"dataset": "german"}}, **overrides)
    assert triggered_rows == [row] and raised.value.key == expected_key
    assert "{" not in str(raised.value)


def test_the_page_equals_the_rendered_table():
    assert (ROOT / "docs/compatibility.md").read_text("utf-8") == render_markdown()
