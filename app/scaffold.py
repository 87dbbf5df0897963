"""The `fairveil init` command, which writes a commented scenario for a table."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.scorers.linear import is_categorical
from fairveil.mechanisms.thresholds.constraints import NONE
from fairveil.policy_inference import (
    DEFAULT_POLICY,
    build_source,
    complete_policy,
    propose_formulas,
)
from fairveil.reporting.document import Block, Notes, Paragraph, TextTable
from fairveil.reporting.terminal import sanitise_text
from fairveil.role_inference import (
    ColumnProfile,
    Prompt,
    get_names,
    profile_columns,
    propose_roles,
    read_source_table,
)
from fairveil.scenarios.loader import load_scenario
from fairveil.scenarios.names import resolve_name
from fairveil.scenarios.schema.decision_maker import LEARNERS, LOGISTIC, DecisionMakerSettings
from fairveil.scenarios.schema.error_messages import rewrite_error_keys
from fairveil.scenarios.schema.feature_constraints import (
    MUTABLE_KEY,
    infer_limits,
    normalise_features,
)
from fairveil.scenarios.tables.builder import load_table
from fairveil.scenarios.tables.expressions import ColumnExpression
from fairveil.scenarios.tables.quality.identifiers import AmbiguousColumnError
from fairveil.scenarios.tables.raw_table import RawTable
from fairveil.scenarios.tables.table import Table

ROLE_FLAGS = ("label", "favourable", "group", "person", "where", "scorer", "threshold")
POLICY_KEYS = {"threshold", *DecisionMakerSettings.model_fields}


def write_scenario(
    data: Path, out: Path | None, overwrite: bool, settings: dict[str, Any], prompt: Prompt | None
) -> list[Block]:
    """Write a scenario for the table `data` to `out`, and return the summary to print.

    `settings` are keys of `population` and `POLICY_KEYS`. Without a `prompt`, an ambiguous role is
    an `InputError`.
    """
    out = out or Path(data.name.partition(".")[0] or "scenario").with_suffix(".yaml")
    if out.exists() and (not overwrite or out.samefile(data)):
        raise InputError(f"{out} exists.", hint="Choose another with --out, or pass --overwrite.")
    decision_maker = {key: value for key, value in settings.items() if key in POLICY_KEYS}
    settings = {key: value for key, value in settings.items() if key not in POLICY_KEYS}
    errors: list[InputError] = []

    def record_missing_role(key: str, description: str, choices: list[str]) -> None:
        """Stand in for a prompt, by recording an error that asks for `key`."""
        hint = f"It could be {format_list(choices)}." * bool(choices)
        errors.append(InputError(f"name {description}.", key=f"population.{key}", hint=hint))

    with rewrite_error_keys(ROLE_FLAGS):
        raw_table = read_source_table(settings, data)
        columns = profile_columns(raw_table, settings)
        population = propose_roles(columns, settings, prompt or record_missing_role)
        if errors:
            reason = " ".join([errors[0].detail, *map(str, errors[1:])])
            raise InputError(reason, key=errors[0].key)
        table = _load_table_interactively(population, raw_table, prompt)
        if table.person:
            population["person"] = table.person
            population["drop"] = [name for name in population["drop"] if name != table.person]
        proposals, warnings = propose_formulas(
            population, columns, table, raw_table, has_user_mutable="mutable" in settings
        )
        population |= proposals
        has_threshold_units = "thresholds" in decision_maker or "score_kind" in population
        decision_maker = complete_policy(decision_maker, population, prompt)
        if {"thresholds", "scorer"} <= decision_maker.keys() and not has_threshold_units:
            population["score_kind"] = "probability"
        limits = _infer_mutable_limits(population, table)
        _check_policy(population | limits | {"data": raw_table}, decision_maker)

    if (scorer := str(decision_maker.get("scorer", LOGISTIC))).lower() not in LEARNERS:
        decision_maker["scorer"] = _format_relative_path(Path(scorer), out)
    roles = _describe_roles(columns, population, table)
    descriptions = {
        name: f"{len(column.value_counts):,} values"
        if roles[name].startswith(("person", "left out"))
        else column.describe_values()
        for name, column in columns.items()
    }
    text = _render_scenario(
        {"file": _format_relative_path(data, out)} | population | limits,
        decision_maker,
        descriptions,
        roles,
    )
    with out.open("w" if overwrite else "x", encoding="utf-8") as stream:
        stream.write(text)
    rows = [[name, descriptions[name], roles[name]] for name in columns]
    return [
        TextTable(
            f"{data.name}: {len(table.labels):,} rows",
            ["Column", "Holds", "Proposed as"],
            rows,
            labels=3,
        ),
        Notes([*warnings, *table.notes]),
        Paragraph(f"Wrote {out}. {_describe_next_step(population, table)}"),
        Paragraph(
            f"Then: fairveil run {shlex.quote(str(out))}, or fairveil audit {shlex.quote(str(out))}"
        ),
    ]


def _format_relative_path(path: Path, scenario_path: Path) -> str:
    """Return `path` relative to the directory of `scenario_path`."""
    start = scenario_path.absolute().parent
    return Path(os.path.relpath(path.expanduser().absolute(), start)).as_posix()


def _check_policy(population: dict[str, Any], decision_maker: dict[str, Any]) -> None:
    """Raise the `InputError` that a run would raise for a non-default `decision_maker`."""
    has_model_keys = population.keys() & {"decision", "higher_is"}
    if decision_maker.items() <= DEFAULT_POLICY.items() and not has_model_keys:
        return
    from fairveil.simulation.context import ScenarioContext  # which is slow to import

    scenario = load_scenario({"population": population, "decision_maker": decision_maker})
    context = ScenarioContext(scenario)
    context.get_sample(0)
    if context.user_model:
        context.extract_scorer(scenario.decision_maker, NONE)


def _load_table_interactively(
    population: dict[str, Any], raw_table: RawTable, prompt: Prompt | None
) -> Table:
    """Load the table, and add to `population` the user's answer about each ambiguous column."""
    while True:
        try:
            return load_table(build_source(population, raw_table))
        except AmbiguousColumnError as error:
            if not prompt:
                raise
            name, choices = error.column, ["person", "categorical"]
            description = f"the role of {name!r}, whose values repeat and may tell people apart"
            if (
                resolve_name(prompt("person", description, choices), choices, name, "role")
                == "person"
            ):
                population["person"] = name
            else:
                population["categorical"] = [*get_names(population, "categorical"), name]
            population["drop"] = [column for column in population["drop"] if column != name]


def _infer_mutable_limits(population: dict[str, Any], table: Table) -> dict[str, Any]:
    """Return the `mutable` key, with the observed limits wherever the user gave none."""
    limits_by_feature = {}
    for name, user_limits in normalise_features(population["mutable"]).items():
        column = table.features[resolve_name(name, table.features, MUTABLE_KEY, "feature")]
        observed_limits = (
            () if is_categorical(column) or column.name == table.score else infer_limits(column)
        )
        numbers = [int(value) if value.is_integer() else value for value in observed_limits]
        limits_by_feature[name] = dict(zip(("min", "max", "step"), numbers, strict=False)) | dict(
            user_limits
        )
    # An empty list would stop a score from moving.
    return {"mutable": limits_by_feature or ([table.score] if table.score else [])}


def _describe_next_step(population: dict[str, Any], table: Table) -> str:
    """Return the advice on reviewing the proposed `mutable` features."""
    if population["mutable"] or table.score:
        return (
            "These are proposals from names and values, and they decide the result: check that "
            "applicants can really change what is listed as mutable, within the limits written "
            "there, and add what else they can."
        )
    numeric_columns = list(table.features.select_dtypes("number"))
    return (
        "Nobody can move yet, since no column is clearly one that applicants can change, so "
        "disclosure would make no difference in a run. List any such columns under 'mutable'. "
        f"The numeric ones are {format_list(numeric_columns) or 'none'}."
    )


def _describe_roles(
    columns: dict[str, ColumnProfile], population: dict[str, Any], table: Table
) -> dict[str, str]:
    """Return each column's role, or the reason that it is left out, by name."""
    roles = {
        name: "feature"
        if name in table.features
        else f"left out: {column.exclusion_reason}"
        if column.exclusion_reason
        else "left out" + f": it seems to hold {column.contents}" * bool(column.contents)
        for name, column in columns.items()
    }
    formulas = population.get("derived", {})
    roles |= {name: f"derived: {text}" for name, text in formulas.items() if name in columns}
    for key in (
        "categorical",
        "mutable",
        "sensitive",
        "score",
        "weight",
        "held_out",
        "person",
        "group",
        "label",
    ):
        for name in get_names(population, key) if key != "person" or table.person else ():
            roles[ColumnExpression.from_text(name, columns, key).column] = key
    return roles


KEY_COMMENTS = {
    "label": "The outcome. A comparison such as 'grade >= 10' will do too.",
    "favourable": "The outcome that is good for the applicant.",
    "person": "Tells people apart, so that each one's rows stay together.",
    "weight": "CHECK: sample weights, which weigh every fit and rate. Or list it under 'drop'.",
    "sensitive": "A run's scorer does not see these, and blinding removes them.",
    "group": "Or a list, for intersections. For a number, add 'bands: {age: [25, 45]}'.",
    "mutable": "CHECK: only what applicants can change. This decides the result.\n"
    "  # These limits are the range in the table; a step of 0 is continuous. You can add\n"
    "  # 'direction: up' or 'down', and 'most' for the largest change in one move.",
    "drop": "Every other column is a feature. Add any that is known only after the outcome.",
    "derived": "CHECK: these follow their inputs in every move. Add any that is missing.",
    "mechanism": "The constraint to study: dp, eop, pp, eo or maximin.",
    "scorer": "CHECK: your model's file, or else logistic or boosting to fit one.\n"
    "  # With a file, population.score can name a column that checks it.",
    "thresholds": "Your cut-off.",
}
# By key of `decision_maker`: the commented line that stands in for it, if it is not set.
POLICY_EXAMPLES = {
    "thresholds": "{none: 0.8}  # FILL IN your cut-off. If it is a probability, also add\n"
    "  #   'score_kind: probability' to population. Without it, a cut-off is fitted.",
    "acceptance": "0.6  # or else the share that you accept; every rule is then held to it",
    "decline_if": "[dti > 0.5]  # FILL IN any rules that override the score",
    "economics": "{exposure: loan_amount, gain: 0.02, loss: 0.35}  # FILL IN to measure profit",
    "noise": "0.1  # the part of an assessment that applicants cannot see",
}
TEMPLATE_FOOTER = """
# Like the noise, these are guesses. A run takes the values shown, and prints the moves that they
# lead to. `fairveil explore` varies each one, unless you set it.
agents:
  # improvement: 0.5  # the share of a move that is real; 0 is pure gaming
  cost:
    # weight: 8  # or {crossing: 0.15}, the share of the rejected who come back over your threshold
    by_group: {}  # factors on the weight, by group
  belief:
    # rate: 0.5

rounds: 40
"""


def _render_scenario(
    population: dict[str, Any],
    decision_maker: dict[str, Any],
    descriptions: dict[str, str],
    roles: dict[str, str],
) -> str:
    """Return the scenario file, headed by a comment that lists the columns."""
    lines = ["# The table's columns:"]
    lines += [
        sanitise_text(f"#   {name}: {description} ({roles[name]})")
        for name, description in descriptions.items()
    ]
    lines += ["", "population:", *_render_section(population)]
    lines += ["", "decision_maker:", *_render_section(decision_maker)]
    lines += [
        f"  # {key}: {example}"
        for key, example in POLICY_EXAMPLES.items()
        if key not in decision_maker
    ]
    return "\n".join(lines) + "\n" + TEMPLATE_FOOTER


def _render_section(section: dict[str, Any]) -> Iterator[str]:
    """Yield the indented lines of `section`, with each key's comment before it."""
    for key, value in section.items():
        if key in KEY_COMMENTS:
            yield f"  # {KEY_COMMENTS[key]}"
        if key in ("mutable", "derived") and value and isinstance(value, dict):
            yield f"  {key}:"
            yield from (f"    {_format_yaml_line(*entry)}" for entry in value.items())
        else:
            yield f"  {_format_yaml_line(key, value)}"


def _format_yaml_line(key: str, value: Any) -> str:
    """Return `key: value` as one line of flow-style YAML."""
    options: dict[str, Any] = {"allow_unicode": True, "width": 10**6, "sort_keys": False}
    return yaml.safe_dump({key: value}, default_flow_style=True, **options).strip()[1:-1]
