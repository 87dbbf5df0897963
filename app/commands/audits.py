"""The `audit` command, and the conversion of its flags to the options of an audit."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from fairveil.commands.options import (
    FullOption,
    OutOption,
    OverwriteOption,
    PersonOption,
    SetOption,
    WhereOption,
    create_column_option,
    may_be_saved_result,
    name_repetition,
)
from fairveil.mechanisms.errors import InputError

CLI_ONLY_PARAMETERS = ("data", "assignments", "out", "overwrite", "full")
ECONOMICS_FLAGS = ("exposure", "gain", "loss")
# By option of an audit: its flag, and an example of one entry.
MAPPING_FLAGS = {
    "classes": ("--class", "race=White, or 'age >= 62=false'"),
    "derived": ("--derived", "'dti=debt / income'"),
    "monotone": ("--monotone", "income=up"),
}


def _convert_policy_flags(flag_values: dict[str, Any]) -> dict[str, Any]:
    """Return the flags of `audit` as its options, with the mappings and economics assembled."""
    options = {key: value for key, value in flag_values.items() if key not in ECONOMICS_FLAGS}
    economics = {key: flag_values[key] for key in ECONOMICS_FLAGS if flag_values[key] is not None}
    if economics and not economics.keys() >= {"gain", "loss"}:
        raise InputError("give both --gain and --loss.", key=f"--{next(iter(economics))}")
    for key, (flag, example) in MAPPING_FLAGS.items():
        mapping = {}
        for entry in flag_values[key] or ():
            # The separator is the last "=" that is not part of a comparison.
            match = re.fullmatch(r"(.*[^<>!=])=([^=].*)", entry)
            if not (match and match[1].strip() and match[2].strip()):
                raise InputError(f"write it as in {example}.", key=f"{flag} {entry}")
            if match[1].strip() in mapping:
                raise InputError(f"give {match[1].strip()!r} once.", key=flag)
            mapping[match[1].strip()] = match[2].strip()
        options[key] = mapping or None
    return options | {"economics": economics or None}


def audit(
    data: Annotated[
        str,
        typer.Argument(help="A table, a scenario, a bundled data set, or a saved audit to repeat."),
    ],
    label: Annotated[
        str | None, create_column_option("The outcome, or a comparison: 'grade >= 10'.")
    ] = None,
    favourable: Annotated[str | None, typer.Option(help="The label's good value.")] = None,
    group: Annotated[
        list[str] | None, create_column_option("The groups. Repeat it for intersections.")
    ] = None,
    classes: Annotated[
        list[str] | None,
        typer.Option(
            "--class",
            "--classes",
            help="A protected class and its reference group. Repeatable.",
            metavar="COLUMN=GROUP",
        ),
    ] = None,
    person: PersonOption = None,
    where: WhereOption = None,
    score: Annotated[str | None, create_column_option("Your model's scores.")] = None,
    scorer: Annotated[
        str | None,
        typer.Option(
            help="logistic (the default), boosting, or your model's file.", metavar="MODEL"
        ),
    ] = None,
    decision: Annotated[
        str | None, create_column_option("Your decisions. They need no label.")
    ] = None,
    threshold: Annotated[float | None, typer.Option(help="The threshold in use today.")] = None,
    decline_if: Annotated[
        list[str] | None,
        typer.Option(
            help="A rule that overrides the score: 'dti > 0.5'. Repeatable.", metavar="RULE"
        ),
    ] = None,
    derived: Annotated[
        list[str] | None,
        typer.Option(help="A feature's formula. Repeatable.", metavar="NAME=FORMULA"),
    ] = None,
    monotone: Annotated[
        list[str] | None,
        typer.Option(
            help="A direction that alternatives keep. Repeatable.", metavar="COLUMN=up|down"
        ),
    ] = None,
    exposure: Annotated[str | None, create_column_option("The amount at risk.")] = None,
    gain: Annotated[
        float | None, typer.Option(help="What a good loan earns, per unit of any exposure.")
    ] = None,
    loss: Annotated[
        float | None, typer.Option(help="What a bad loan loses, per unit of any exposure.")
    ] = None,
    acceptance: Annotated[
        str | None,
        typer.Option(
            help="What every method accepts. By default, the baseline's share.",
            metavar="SHARE|free",
        ),
    ] = None,
    constraint: Annotated[str | None, typer.Option(help="dp (the default), eop, pp or eo.")] = None,
    tolerance: Annotated[float | None, typer.Option(help="The largest gap to allow.")] = None,
    protected: Annotated[str | None, typer.Option(help="The group to compare.")] = None,
    reference: Annotated[str | None, typer.Option(help="The group to compare it with.")] = None,
    sensitive: Annotated[
        list[str] | None, create_column_option("Also for blinding to remove.")
    ] = None,
    drop: Annotated[list[str] | None, create_column_option("To ignore. Repeatable.")] = None,
    weight: Annotated[str | None, create_column_option("Sample weights.")] = None,
    seed: Annotated[int | None, typer.Option(help="Fixes the split and every draw.")] = None,
    assignments: SetOption = None,
    out: OutOption = None,
    overwrite: OverwriteOption = False,
    full: FullOption = False,
) -> None:
    """Detect bias in a table, try each mitigation, and measure them on held-out rows."""
    flag_values = {key: value for key, value in locals().items() if key not in CLI_ONLY_PARAMETERS}

    from fairveil.auditing import api, report
    from fairveil.output_directory import OutputDirectory
    from fairveil.scenarios.loader import expand_dotted_keys, parse_assignments
    from fairveil.scenarios.schema.error_messages import rewrite_error_keys

    overrides = _convert_policy_flags(flag_values)
    overrides |= parse_assignments(assignments or [])
    options = expand_dotted_keys(overrides)
    name = name_repetition(data) if may_be_saved_result(data) else f"{Path(data).stem}-audit"
    output_directory = OutputDirectory(out, name, api.FILES, overwrite).check_writable()
    with rewrite_error_keys(flag_values):
        result = api.run_audit(data, options)
    output_directory.save_and_print(
        result, (report.build_full_report if full else report.build_brief_report)(result), full
    )
