"""The commands that write or describe a run's inputs: `init`, `export`, `schema` and `list`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fairveil.commands.options import PersonOption, SetOption, WhereOption, create_column_option


def init(
    data: Annotated[
        Path, typer.Argument(help="A table: CSV, Parquet, Excel, Stata, SAS, SPSS or ARFF.")
    ],
    label: Annotated[
        str | None, create_column_option("The outcome, if not the one proposed.")
    ] = None,
    favourable: Annotated[str | None, typer.Option(help="The label's good value.")] = None,
    group: Annotated[list[str] | None, create_column_option("The groups. Repeatable.")] = None,
    person: PersonOption = None,
    where: WhereOption = None,
    scorer: Annotated[
        str | None,
        typer.Option(help="Your model's file, or logistic or boosting.", metavar="MODEL"),
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(help="Your cut-off, as the model's probability.")
    ] = None,
    assignments: SetOption = None,
    out: Annotated[
        Path | None,
        typer.Option(help="The file to write. By default, the table's name with .yaml."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
) -> None:
    """Look at a table, and write a commented scenario for it."""
    from fairveil import scaffold
    from fairveil.reporting import terminal
    from fairveil.scenarios.loader import expand_dotted_keys, parse_assignments

    overrides = expand_dotted_keys(parse_assignments(assignments or []))
    options = overrides.pop("population", {}) | overrides.pop("decision_maker", {}) | overrides
    flag_values = {
        "label": label,
        "favourable": favourable,
        "group": group,
        "person": person,
        "where": where,
        "scorer": scorer,
        "threshold": threshold,
    }
    options |= {key: value for key, value in flag_values.items() if value not in (None, "", [])}
    prompt = terminal.prompt_for_value if sys.stdin and sys.stdin.isatty() else None
    terminal.print_blocks(scaffold.write_scenario(data, out, overwrite, options, prompt))


def export(
    scenario: Annotated[str, typer.Argument(help="A name from 'fairveil list'.")],
    out: Annotated[Path, typer.Option(help="The directory to write to.")] = Path(),
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace those files.")] = False,
) -> None:
    """Write a bundled scenario's table as CSV, and any model file that it uses."""
    from fairveil.export import export_inputs

    paths = export_inputs(scenario, out.expanduser(), overwrite)
    typer.echo(f"Wrote {' and '.join(map(str, paths))}.")


def schema() -> None:
    """Print the JSON Schema of scenario files, for editors."""
    from fairveil.scenarios.schema.json_schema import render_json_schema

    typer.echo(render_json_schema(), nl=False)


def list_bundled() -> None:
    """Show the bundled scenarios and data sets."""
    from fairveil.reporting.terminal import print_catalogue
    from fairveil.scenarios.datasets import DATASETS
    from fairveil.scenarios.loader import BUNDLED_SCENARIOS, load_scenario

    print_catalogue(
        "Scenarios",
        {name: load_scenario(BUNDLED_SCENARIOS[name]).description for name in BUNDLED_SCENARIOS},
    )
    print_catalogue("Data sets", {name: dataset.description for name, dataset in DATASETS.items()})
