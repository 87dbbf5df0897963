"""The options, arguments and exit status that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

EXIT_CELLS_FAILED = 3


class BackendChoice(StrEnum):
    """The values of `--backend`."""

    auto = "auto"
    cpu = "cpu"
    gpu = "gpu"


OutOption = Annotated[
    Path | None, typer.Option(help="Folder for the results. By default a new one in results/.")
]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set any key. Repeatable.")
]
WorkersOption = Annotated[int, typer.Option(help="Processes to use on this machine.", min=1)]
BackendOption = Annotated[
    BackendChoice, typer.Option(help="Where the rounds run.", case_sensitive=False)
]
SchedulerOption = Annotated[
    str | None, typer.Option(help="A Dask scheduler to run on.", metavar="ADDRESS")
]
GapOption = Annotated[
    str | None, typer.Option(help="The gap to judge by. By default, the true mechanism's.")
]
ObjectiveOption = Annotated[str, typer.Option(help="welfare or net_welfare.")]
FullOption = Annotated[bool, typer.Option("--full", help="Print every table and note.")]
OverwriteOption = Annotated[
    bool, typer.Option("--overwrite", help="Replace an earlier result in the --out folder.")
]


def create_column_option(help_text: str) -> Any:
    """Return an option whose value is a column name."""
    return typer.Option(help=help_text, metavar="COLUMN")


PersonOption = Annotated[
    str | None, create_column_option("Tells people apart, where one can have several rows.")
]
WhereOption = Annotated[
    list[str] | None,
    typer.Option(help="Keep only these rows: 'year >= 2020'. Repeatable.", metavar="CONDITION"),
]


def may_be_saved_result(source: str) -> bool:
    """Return whether `source` is a directory or a JSON file, without importing pandas."""
    return Path(source).expanduser().is_dir() or source.endswith(".json")


def name_repetition(source: str) -> str:
    """Return the name of the default output directory for repeating the result at `source`."""
    path = Path(source).expanduser().resolve()
    return f"{(path if path.is_dir() else path.parent).name}-repeated"
