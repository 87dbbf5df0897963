"""The commands that run a study: `explore`, `reproduce` and `design`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from fairveil.commands.options import (
    EXIT_CELLS_FAILED,
    BackendChoice,
    BackendOption,
    FullOption,
    GapOption,
    ObjectiveOption,
    OutOption,
    OverwriteOption,
    SchedulerOption,
    SetOption,
    WorkersOption,
)


def explore(
    scenario: Annotated[str, typer.Argument(help="A YAML file, or a name from 'fairveil list'.")],
    points: Annotated[int, typer.Option(help="How many sets of assumptions to try.")] = 256,
    gap: GapOption = None,
    objective: ObjectiveOption = "welfare",
    out: OutOption = None,
    assignments: SetOption = None,
    backend: BackendOption = BackendChoice.auto,
    workers: WorkersOption = 1,
    scheduler: SchedulerOption = None,
    overwrite: OverwriteOption = False,
    full: FullOption = False,
) -> None:
    """Compare the regimes over the ranges of the assumptions, and say where the answer flips."""
    from fairveil.api import ExecutionOptions
    from fairveil.output_directory import OutputDirectory
    from fairveil.scenarios.loader import parse_assignments
    from fairveil.studies import sensitivity
    from fairveil.studies.study import load_study_scenario, resolve_criteria

    validated_scenario = load_study_scenario(scenario, parse_assignments(assignments or []))
    output_directory = OutputDirectory(
        out, f"{Path(scenario).stem}-explore", sensitivity.FILES, overwrite
    )
    options = ExecutionOptions(backend.value, workers, scheduler, progress=True)
    study = sensitivity.run_exploration(
        validated_scenario,
        points,
        *resolve_criteria(validated_scenario, gap, objective),
        output_directory,
        options,
    )
    output_directory.save_and_print(study, study.in_full if full else study.brief, full)
    if study.failures:
        raise typer.Exit(EXIT_CELLS_FAILED)


def reproduce(
    scenario: Annotated[
        str | None, typer.Argument(help="Judge the claims on this scenario instead.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(help="A folder with the data sets that are not bundled.")
    ] = None,
    download: Annotated[
        bool,
        typer.Option("--download", help="Fetch those that are missing, where that is possible."),
    ] = False,
    points: Annotated[int, typer.Option(help="How many sets of assumptions to try.")] = 256,
    assignments: SetOption = None,
    backend: BackendOption = BackendChoice.auto,
    workers: WorkersOption = 1,
    out: OutOption = None,
    overwrite: OverwriteOption = False,
    full: FullOption = False,
) -> None:
    """Repeat both papers' experiments, and give each claim a verdict."""
    from fairveil.output_directory import OutputDirectory
    from fairveil.scenarios.download import DATA_DIRECTORY_VARIABLE
    from fairveil.scenarios.loader import parse_assignments
    from fairveil.studies.replication import api, verdicts

    if data:
        os.environ[DATA_DIRECTORY_VARIABLE] = str(data)
    name = f"{Path(scenario).stem}-claims" if scenario else "reproduce"
    output_directory = OutputDirectory(out, name, verdicts.FILES, overwrite).check_writable()
    options: dict[str, Any] = {"points": points, "workers": workers, "progress": True}
    options |= {"backend": backend.value} | parse_assignments(assignments or [])
    study = (
        verdicts.judge_claims(scenario, **options)
        if scenario
        else api.reproduce(download=download, **options)
    )
    output_directory.save_and_print(study, study.in_full if full else study.brief, full)


def design(
    scenario: Annotated[str, typer.Argument(help="A YAML file, or a name from 'fairveil list'.")],
    limit: Annotated[
        float | None,
        typer.Option(help="On the mean gap over the rounds. By default, public's own."),
    ] = None,
    gap: GapOption = None,
    objective: ObjectiveOption = "welfare",
    points: Annotated[
        int | None, typer.Option(help="Choose across so many points of the uncertain keys' ranges.")
    ] = None,
    candidate: Annotated[
        list[str] | None, typer.Option(help="A mechanism that may be published. Repeatable.")
    ] = None,
    assignments: SetOption = None,
    backend: BackendOption = BackendChoice.auto,
    workers: WorkersOption = 1,
    out: OutOption = None,
    overwrite: OverwriteOption = False,
    full: FullOption = False,
) -> None:
    """Search what to publish, for the best welfare within a limit on the gap."""
    from fairveil.output_directory import OutputDirectory
    from fairveil.scenarios.loader import load_scenario, parse_assignments
    from fairveil.studies import disclosure_design

    validated_scenario = load_scenario(scenario, **parse_assignments(assignments or []))
    output_directory = OutputDirectory(
        out, f"{Path(scenario).stem}-design", disclosure_design.FILES, overwrite
    ).check_writable()
    study = disclosure_design.design(
        validated_scenario,
        limit=limit,
        gap=gap,
        objective=objective,
        pool=candidate,
        points=points,
        backend=backend.value,
        workers=workers,
        progress=True,
    )
    output_directory.save_and_print(study, study.in_full if full else study.brief, full)
