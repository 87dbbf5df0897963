"""The description of a report's subject: the data, the label, the groups and the model."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fairveil.reporting.document import Paragraph
from fairveil.scenarios.groups import MISSING_GROUP
from fairveil.scenarios.schema.decision_maker import UNFITTED_PREFIX
from fairveil.simulation.results.record import ScenarioRecord

LEARNER_DESCRIPTIONS = {"logistic": "a logistic regression", "boosting": "a model of boosted trees"}
Settings = Mapping[str, Any]


def describe_subject(population: Settings, decision_maker: Settings, suffix: str = "") -> Paragraph:
    """Return a paragraph on the data and the model, followed by `suffix`.

    An audit passes its settings as both `population` and `decision_maker`.
    """
    if population.get("gaussian"):
        data_description = "Data: synthetic Gaussian groups, whose qualification is known."
    else:
        data_description = (
            f"Data: {get_data_name(population)}, by {' and '.join(population['group'])}. "
            f"{_describe_label(population)}"
        )
    model_description = _describe_model(population, decision_maker)
    return Paragraph(f"{data_description} Model: {model_description}. {suffix}".strip(), minor=True)


def describe_scenario(scenario: ScenarioRecord, suffix: str = "") -> Paragraph:
    """Return a paragraph on the data, model and constraint of `scenario`, followed by `suffix`."""
    decision_maker = scenario["decision_maker"]
    if scenario["regimes"] == ["unconstrained"]:
        return describe_subject(scenario["population"], decision_maker, f"No constraint. {suffix}")
    enforcement = ", trained into a scorer" * (decision_maker.get("enforce") == "scorer")
    return describe_subject(
        scenario["population"],
        decision_maker,
        f"Constraint: {decision_maker['mechanism']}{enforcement}. {suffix}",
    )


def describe_subclass(model_name: str | None) -> list[str]:
    """Return the sentence that names the user's subclass, or none for the built-in model."""
    return [f"Simulated with {model_name}, a subclass of StrategicModel."] if model_name else []


def get_data_name(population: Settings) -> str:
    """Return the name of the data set or file of `population`."""
    file = population.get("file")
    return population.get("dataset") or (Path(file).name if file else "your table")


def format_group_name(population: Settings, group: str) -> str:
    """Return `group` with its column, as in `afam = yes`, unless that column is a comparison."""
    columns = population.get("group") or ()
    parts = group.split(" & ", max(len(columns) - 1, 0))
    if population.get("gaussian") or len(parts) != len(columns):
        return group
    return " & ".join(
        part if re.search("[<>=]", column) else f"{column} = {part}"
        for column, part in zip(columns, parts, strict=True)
    )


def format_class_group(class_name: str, group: str) -> str:
    """Return `group` with its class, as in `race = Black`."""
    if group == MISSING_GROUP:
        return f"{class_name}: missing"
    return format_group_name({"group": [class_name]}, group)


def is_fitted_by_fairveil(population: Settings, decision_maker: Settings) -> bool:
    """Return whether the scores come from a model that fairveil fits, rather than the user's."""
    return _is_learner(decision_maker) and not (
        population.get("score") or population.get("decision")
    )


def _is_learner(decision_maker: Settings) -> bool:
    """Return whether the scorer of `decision_maker` is a model that has yet to be fitted."""
    scorer = str(decision_maker.get("scorer") or "logistic")
    return scorer in LEARNER_DESCRIPTIONS or scorer.startswith(UNFITTED_PREFIX)


def _describe_label(population: Settings) -> str:
    """Return a sentence on the label of `population` and its favourable value."""
    if not (label := population.get("label")):
        return "There is no label."
    favourable = population.get("favourable")
    return f"Favourable: {label}." if favourable is None else f"Favourable: {label} = {favourable}."


def _describe_model(population: Settings, decision_maker: Settings) -> str:
    """Return a noun phrase for the source of the scores or decisions."""
    scorer = str(decision_maker.get("scorer") or "logistic")
    for role, noun in (("decision", "decisions"), ("score", "scores")):
        if (column := population.get(role)) and (
            _is_learner(decision_maker) or (population is decision_maker and role == "decision")
        ):
            return f"your {noun} in {column}"
    if _is_learner(decision_maker):
        return f"{LEARNER_DESCRIPTIONS.get(scorer, 'your kind of model')}, fitted here"
    return f"your {Path(scorer).name.strip('<>')}"
