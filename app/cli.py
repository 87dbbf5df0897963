"""The `fairveil` and `mesa` commands. Their subcommands are in `commands`."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer

from fairveil.commands import audits, inputs, runs, studies
from fairveil.mechanisms.errors import InputError

EXIT_BAD_INPUT = 2

app = typer.Typer(
    help="Compare public, private and partly revealed fairness constraints, and blinding.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # a pretty traceback can print the user's data
)
# Mesa has had no command of its own since 3.1.4.
mesa = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
mesa.callback(help="fairveil's Mesa model in the browser.")(lambda: None)

for command in (
    inputs.init, runs.run, studies.explore, audits.audit, studies.design, studies.reproduce,
    runs.runserver, inputs.export, inputs.schema,
):  # fmt: skip
    app.command()(command)
app.command("list")(inputs.list_bundled)
mesa.command()(runs.runserver)


def _print_version(is_requested: bool) -> None:
    """Print the version and exit, if `--version` was passed."""
    if is_requested:
        from importlib.metadata import version

        typer.echo(version("fairveil"))
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Declare `--version`. The help text of `app` takes precedence over this docstring."""


def mesa_main() -> None:
    """Run the `mesa` command."""
    main(mesa, "mesa")


def main(commands: typer.Typer = app, name: str = "fairveil") -> None:
    """Run `commands` as the program `name`, and report an expected error without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal can show every name
    # The libraries create half a million long-lived objects. Scanning them for garbage, during the
    # imports and again at exit, would take a fifth of a small run.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    try:
        commands(prog_name=name)
    except MemoryError:
        typer.echo("Error: memory ran out. Use fewer rows, agents, rounds or replicates.", err=True)
        raise SystemExit(1) from None
    except (InputError, OSError) as error:
        from fairveil.reporting.terminal import sanitise_text

        typer.echo(f"Error: {sanitise_text(str(error))}", err=True)
        raise SystemExit(EXIT_BAD_INPUT if isinstance(error, InputError) else 1) from None
