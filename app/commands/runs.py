"""The commands that simulate one scenario: `run` and `runserver`."""

from pathlib import Path
from typing import Annotated

import typer

from fairveil.commands.options import (
    EXIT_CELLS_FAILED,
    BackendChoice,
    BackendOption,
    FullOption,
    OutOption,
    OverwriteOption,
    SchedulerOption,
    SetOption,
    WorkersOption,
    may_be_saved_result,
    name_repetition,
)


def run(
    scenario: Annotated[
        str,
        typer.Argument(help="A YAML file, a name from 'fairveil list', or a saved run to repeat."),
    ],
    out: OutOption = None,
    assignments: SetOption = None,
    backend: BackendOption = BackendChoice.auto,
    workers: WorkersOption = 1,
    scheduler: SchedulerOption = None,
    overwrite: OverwriteOption = False,
    full: FullOption = False,
) -> None:
    """Compare the regimes on a scenario, and write the tables and a report."""
    from fairveil.scenarios.loader import load_scenario, parse_assignments

    changes, original = parse_assignments(assignments or []), None
    if may_be_saved_result(scenario):
        from fairveil.api import load
        from fairveil.repetition.originals import OriginalRun

        original = OriginalRun.from_source(scenario, load)
    validated_scenario = (
        original.build_scenario(changes) if original else load_scenario(scenario, **changes)
    )

    from fairveil import api
    from fairveil.output_directory import OutputDirectory
    from fairveil.reporting.run import report
    from fairveil.simulation.results.storage import list_run_files

    output_directory = OutputDirectory(
        out,
        name_repetition(scenario) if original else Path(scenario).stem,
        list_run_files(bool(validated_scenario.trace)),
        overwrite,
        original.directory if original else None,
    )
    options = api.ExecutionOptions(backend.value, workers, scheduler, progress=True)
    result = api.run_cells(validated_scenario, options, output_directory=output_directory)
    if original:
        original.add_comparison(result, changes)
    output_directory.save_and_print(
        result, (report.build_full_report if full else report.build_brief_report)(result), full
    )
    if result.failures:
        raise typer.Exit(EXIT_CELLS_FAILED)


def runserver(
    scenario: Annotated[str, typer.Argument(help="A YAML file, or a bundled name.")] = "adult",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8521,
    host: Annotated[
        str, typer.Option(help="The address to listen on. There is no login.")
    ] = "127.0.0.1",
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Do not open one.")] = False,
    backend: BackendOption = BackendChoice.auto,
) -> None:
    """Watch the agents learn, in the browser."""
    from fairveil.dashboard.server import serve_dashboard

    serve_dashboard(scenario, host, port, not no_browser, backend.value)
