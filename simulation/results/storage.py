"""Saving and loading of a run's files."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

import pandas as pd

from fairveil.mechanisms.errors import InputError
from fairveil.simulation.results.io import (
    FileContent,
    read_record,
    read_table,
    translate_read_errors,
    write_directory,
)
from fairveil.simulation.results.record import BaseRecord, RunRecord
from fairveil.simulation.results.results import Results
from fairveil.simulation.results.run_tables import FORMAT_VERSION

RUN_FILES = ("rounds.csv", "groups.csv", "report.html", "run.json")
TRAJECTORIES_FILE = "trajectories.parquet"
RESAMPLED_FILES = ("resampled_rounds.csv", "resampled_groups.csv")


def list_run_files(is_traced: bool) -> tuple[str, ...]:
    """Return the names of a run's output files, with the record last."""
    return (TRAJECTORIES_FILE,) * is_traced + RUN_FILES


def save_results(
    results: Results, render_report: Callable[[], str], output_directory: Path, overwrite: bool
) -> None:
    """Write `results`, and the HTML from `render_report`, to `output_directory` atomically."""
    files: dict[str, FileContent] = {}
    with suppress(InputError), translate_read_errors(output_directory, "run"):
        # A content of None deletes an optional file of the run that is being replaced.
        previous_record = _read_run_record(output_directory)
        if previous_record["scenario"].get("trace"):
            files[TRAJECTORIES_FILE] = None
        if any(_count_resamples(cell) for cell in previous_record.get("cells", [previous_record])):
            files |= dict.fromkeys(RESAMPLED_FILES)
    if results.resampled_rounds is not None:
        files |= zip(
            RESAMPLED_FILES, (results.resampled_rounds, results.resampled_groups), strict=True
        )
    if results.agents is not None:
        files[TRAJECTORIES_FILE] = results.agents.to_parquet
    contents = (
        results.rounds,
        results.groups,
        lambda path: path.write_text(render_report(), "utf-8"),
        results.record,
    )
    write_directory(
        output_directory, files | dict(zip(RUN_FILES, contents, strict=True)), overwrite
    )


def load_results(directory: Path) -> Results:
    """Load the run in `directory`. Each format only adds keys, so none needs a migration."""
    with translate_read_errors(directory, "run"):
        record = _read_run_record(directory)
        cells = record.get("cells", [record])
        rounds, groups = _read_tables(
            directory, RUN_FILES[:2], record, [cell["scenario"]["replicates"] for cell in cells]
        )
        resample_counts = list(map(_count_resamples, cells))
        resampled_tables = (
            _read_tables(directory, RESAMPLED_FILES, record, resample_counts)
            if any(resample_counts)
            else ()
        )
        agents = (
            pd.read_parquet(directory / TRAJECTORIES_FILE)
            if record["scenario"].get("trace")
            else None
        )
        return Results(rounds, groups, record, agents, *resampled_tables)


def _read_run_record(directory: Path) -> RunRecord:
    """Read `run.json` in `directory`."""
    return cast(RunRecord, read_record(directory / "run.json", FORMAT_VERSION))


def _count_resamples(cell: BaseRecord) -> int:
    """Return the number of bootstrap resamples in the record of a run or a `cell`."""
    return len(cell["resamples"]["switches"]) if "resamples" in cell else 0


def _read_tables(
    directory: Path, file_names: Sequence[str], record: RunRecord, replicate_counts: list[int]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Read a table of rounds and one of groups, and check their sizes against `record`.

    `replicate_counts` has the number of replicates that the files should hold for each cell.
    """
    swept = record.get("swept", {})
    text_columns = ["regime", "group", *(key for key in swept if isinstance(swept[key][0], str))]
    rounds, groups = (read_table(directory / name, text_columns) for name in file_names)
    sizes = [
        (
            count * len(cell["scenario"]["regimes"]) * (cell["scenario"]["rounds"] + 1),
            cell["groups"],
        )
        for cell, count in zip(record.get("cells", [record]), replicate_counts, strict=True)
        if count
    ]
    if (
        len(rounds) != sum(row_count for row_count, _ in sizes)
        or len(groups) != sum(row_count * len(cell_groups) for row_count, cell_groups in sizes)
        or set(groups["group"].unique())
        != {name for _, cell_groups in sizes for name in cell_groups}
        or any(
            set(table.select_dtypes(exclude="number")) - set(text_columns)
            for table in (rounds, groups)
        )
    ):
        raise InputError("the tables do not match run.json. Were they edited?", key=f"{directory}")
    return rounds, groups
