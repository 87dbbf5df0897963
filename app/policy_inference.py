"""The lender's policy in a new scenario: the formulas that its table follows, and the model."""

from collections.abc import Collection
from typing import Any

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.scorers.linear import is_categorical
from fairveil.role_inference import MAX_PROPOSED_MUTABLE, ColumnProfile, Prompt, get_names
from fairveil.scenarios.loader import load_scenario
from fairveil.scenarios.names import casefold_name
from fairveil.scenarios.schema.data_source import DataSourceSettings
from fairveil.scenarios.schema.decision_maker import LEARNERS, LOGISTIC
from fairveil.scenarios.schema.fields import is_number
from fairveil.scenarios.tables.builder import load_table
from fairveil.scenarios.tables.expressions import ColumnExpression
from fairveil.scenarios.tables.quality.relations import (
    UndeclaredRelations,
    find_undeclared_relations,
)
from fairveil.scenarios.tables.raw_table import RawTable
from fairveil.scenarios.tables.table import Table

NO_THRESHOLD = "none"
DEFAULT_POLICY = {"mechanism": "dp", "scorer": LOGISTIC}


def build_source(population: dict[str, Any], raw_table: RawTable) -> DataSourceSettings:
    """Validate `population` on `raw_table`, without the keys that need a model."""
    model_keys = {"decision"} if population.get("score") else {"decision", "higher_is"}
    keys = {key: value for key, value in population.items() if key not in model_keys}
    if decision := population.get("decision"):
        expression = ColumnExpression.from_text(decision, raw_table.cells, "population.decision")
        keys["drop"] = list(dict.fromkeys([*keys["drop"], expression.column]))
    return load_scenario({"population": keys | {"data": raw_table}}).population


def propose_formulas(
    population: dict[str, Any],
    columns: dict[str, ColumnProfile],
    table: Table,
    raw_table: RawTable,
    has_user_mutable: bool,
) -> tuple[dict[str, Any], list[str]]:
    """Return the keys `derived` and `mutable`, and a warning on each relation that is left out.

    A formula is left out if it fails in some rows, or if the user made its feature mutable.
    """
    source = build_source(population, raw_table)
    mutable = _select_features(table.features, get_names(population, "mutable"))
    if not has_user_mutable:  # all the likely ones, since some may turn out to be derived
        excluded = {*source.sensitive, *table.group_columns, *table.derived.formulas, table.score}
        mutable = [
            name
            for name, column in columns.items()
            if column.is_likely_mutable
            and name in table.features
            and not (name in excluded or is_categorical(table.features[name]))
        ]
    undeclared = find_undeclared_relations(table, source, mutable)
    derived = dict(source.derived or {})
    for name, formula in undeclared.formulas.items():
        if population.get("derived") == {} or (has_user_mutable and name in mutable):
            continue
        try:
            load_table(source.model_copy(update={"derived": derived | {name: formula}}))
        except InputError:
            continue
        derived[name] = formula
    keys: dict[str, Any] = {"derived": derived} if derived or undeclared.formulas else {}
    if not has_user_mutable:
        mutable = [name for name in mutable if name not in undeclared.formulas][
            :MAX_PROPOSED_MUTABLE
        ]
        keys["mutable"] = mutable
    remaining = tuple(item for item in undeclared.relations if item.target not in derived)
    return keys, UndeclaredRelations(remaining, mutable).list_warnings(
        source.model_copy(update={"derived": derived})
    )


def _select_features(features: Collection[str], names: list[str]) -> list[str]:
    """Return those of `features` that `names` spell, in any letter case."""
    return [name for name in features if casefold_name(name) in map(casefold_name, names)]


def complete_policy(
    decision_maker: dict[str, Any], population: dict[str, Any], prompt: Prompt | None
) -> dict[str, Any]:
    """Return the keys of `decision_maker`, after any `prompt` for the model and the cut-off.

    The input's `threshold` becomes `thresholds.none`.
    """
    keys, has_score_column = dict(decision_maker), bool(population.get("score"))
    if prompt and "scorer" not in keys and not has_score_column:
        keys["scorer"] = prompt("scorer", "your model's file, or a model to fit", list(LEARNERS))
    threshold = keys.pop("threshold", None)
    if prompt and threshold is None and keys.keys().isdisjoint(("thresholds", "acceptance")):
        units = "a score" if has_score_column else "a probability such as 0.8"
        answer = prompt("threshold", f"your cut-off as {units}, or {NO_THRESHOLD}", []) or ""
        threshold = None if answer.lower() == NO_THRESHOLD else answer
    if threshold is not None:
        is_probability = not has_score_column or "scorer" in keys
        if not is_number(str(threshold)) or (is_probability and not 0 < float(threshold) < 1):
            raise InputError(
                f"{threshold!r} is not a {'probability' if is_probability else 'number'}.",
                key="population.threshold",
                hint="Give the model's output at which you accept, such as 0.8.",
            )
        keys["thresholds"] = keys.get("thresholds", {}) | {"none": float(threshold)}
    return (
        {"mechanism": DEFAULT_POLICY["mechanism"]} if has_score_column else DEFAULT_POLICY
    ) | keys
