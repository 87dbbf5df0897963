"""Terminal output: documents, prompts and progress bars."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from fairveil.reporting.document import (
    Block,
    Chart,
    Glossary,
    Heading,
    Notes,
    Paragraph,
    TableGroup,
    TextTable,
)
from fairveil.reporting.formatting import format_count

RESERVED_NOTE_LINES = 5
HYPHENATED_VERDICTS = {"inconclusive": "incon-\nclusive", "no verdict": "no\nverdict"}


def sanitise_text(text: str) -> str:
    """Replace non-printable characters in `text` by spaces, so data cannot inject escape codes."""
    return "".join(character if character.isprintable() else " " for character in text)


def _create_console(stderr: bool = False) -> Console:
    """Return a console that prints text literally, to standard error if `stderr` is set."""
    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)


@contextmanager
def show_progress_bar(is_enabled: bool) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback `(completed, total)` that updates a progress bar.

    The callback does nothing unless `is_enabled` and standard error is a terminal or a notebook.
    """
    console = _create_console(stderr=True)
    if not (is_enabled and (console.is_terminal or console.is_jupyter)):
        yield lambda completed, total: None
        return
    # Lazy import: loads Numba.
    from fairveil.agents.recourse.batching import SEARCH_PROGRESS

    with Progress(console=console, transient=True) as bar:
        task = bar.add_task("Simulating", total=None)
        search = bar.add_task("Searching for moves", visible=False)
        token = SEARCH_PROGRESS.set(
            lambda completed, total: bar.update(
                search, completed=completed, total=total, visible=completed < total
            )
        )
        try:
            yield lambda completed, total: bar.update(task, completed=completed, total=total)
        finally:
            SEARCH_PROGRESS.reset(token)


def prompt_for_value(key: str, description: str, choices: list[str]) -> str:
    """Prompt for the setting `key`, showing its `description` and up to 20 `choices`."""
    options = f" ({', '.join(choices[:20])})" * bool(choices)
    return typer.prompt(sanitise_text(f"Name {description}{options}")).strip()


def print_blocks(blocks: Iterable[Block], max_lines: float = math.inf, footer: str = "") -> None:
    """Print as many of `blocks` as fit in `max_lines`, and then `footer`.

    Warnings are always printed. Next in priority are headlines, the first table and other
    paragraphs. Ordinary notes get the remaining lines, and `footer` says how many were omitted.
    """
    console, blocks = _create_console(), list(blocks)
    note_blocks = [block for block in blocks if isinstance(block, Notes)]
    warning_lines = [
        line
        for block in note_blocks
        for warning in block.warnings
        for line in _render_block(console, Paragraph(f"Warning: {warning}", strong=True))
    ]
    notes = [
        _render_block(console, Paragraph(f"Note: {remark}"))
        for block in note_blocks
        for remark in block.remarks
    ]
    note_line_count = max(
        len(warning_lines) + 1, min(sum(map(len, notes)) + 1, RESERVED_NOTE_LINES)
    )
    line_budget = max_lines - note_line_count * bool(notes or warning_lines) - 1
    line_budget = max(line_budget, max_lines / 2)  # warnings must not displace the conclusion
    visible_blocks = [block for block in blocks if not isinstance(block, Notes | Chart)]
    visible_blocks = [
        block
        for block, next_block in pairwise([*visible_blocks, Heading("")])
        # Omit a heading whose section holds only a chart.
        if not (isinstance(block, Heading) and isinstance(next_block, Heading))
    ]
    # Without a line limit, a wide table overflows the terminal instead of wrapping its numbers.
    rendered = [
        _render_block(
            console, block, isinstance(block, TextTable | TableGroup) and math.isinf(max_lines)
        )
        for block in visible_blocks
    ]
    first_table = next((block for block in visible_blocks if isinstance(block, TextTable)), None)
    priorities = [
        0
        if getattr(block, "strong", False)
        else 1
        if block is first_table
        else 2
        if isinstance(block, Paragraph)
        else 3
        for block in visible_blocks
    ]
    # Paragraphs and the first table may also use the lines reserved for notes.
    priority_budget = max(line_budget, max_lines - len(warning_lines) - 2)
    line_count = 0
    for index in sorted(range(len(visible_blocks)), key=priorities.__getitem__):
        if line_count + len(rendered[index]) > (
            line_budget if priorities[index] == 3 else priority_budget
        ):
            rendered[index] = []
        line_count += len(rendered[index])
    lines = [line for block_lines in rendered for line in block_lines]
    lines += [""] * bool(notes or warning_lines) + warning_lines
    while notes and len(lines) + len(notes[0]) < max_lines:
        lines += notes.pop(0)
    if footer:
        lines.append(
            f"{format_count(len(notes), 'more note')}, and {footer}"
            if notes
            else footer.capitalize()
        )
    print("\n".join(lines))


def _render_block(console: Console, block: Block, is_wide: bool = False) -> list[str]:
    """Return `block` as lines of text. If `is_wide`, tables may exceed the console's width."""
    with console.capture() as capture:
        match block:
            case Heading(text):
                console.print(f"\n{sanitise_text(text)}", style="bold")
            case Paragraph(text, minor, strong):
                console.print(
                    sanitise_text(text), style="dim" if minor else "bold" if strong else None
                )
            case Glossary(meanings):
                for term, meaning in meanings.items():
                    console.print(f"{term}: {meaning}")
            case TextTable():
                _print_tables(console, [block], is_wide)
            case TableGroup(tables):
                _print_tables(console, tables, is_wide)
    return [line.rstrip() for line in capture.get().splitlines()]


def _print_tables(console: Console, tables: Sequence[TextTable], is_wide: bool) -> None:
    """Print `tables`, followed by the caption of the last one."""
    for text_table in tables:
        rows = _format_rows(text_table, math.inf if is_wide else console.width)
        table = Table(
            box=box.SIMPLE_HEAD,
            show_edge=False,
            pad_edge=False,
            collapse_padding=True,
            padding=(0, 1, 0, 0),
        )
        for index, heading in enumerate(text_table.header):
            alignment: Any = "left" if index < text_table.labels else "right"
            table.add_column(sanitise_text(heading), justify=alignment, overflow="fold")
        for row in rows:
            table.add_row(*row, style="dim" if row[0].startswith(" ") else None)
        console.print(
            f"\n{sanitise_text(text_table.title)}" if text_table.title else "", style="bold"
        )
        original_width, console.width = console.width, 1000 if is_wide else console.width
        console.print(table)
        console.width = original_width
    if tables[-1].caption:
        console.print(sanitise_text(tables[-1].caption), style="dim")


def _format_rows(table: TextTable, max_width: float) -> list[list[str]]:
    """Return printable cells, with long verdicts hyphenated if the table exceeds `max_width`."""
    rows = [list(map(sanitise_text, row)) for row in table.rows]
    width = sum(max(map(len, column)) + 2 for column in zip(table.header, *rows, strict=True)) - 2
    if width <= max_width:
        return rows
    return [[HYPHENATED_VERDICTS.get(cell, cell) for cell in row] for row in rows]


def print_catalogue(title: str, entries: Mapping[str, str]) -> None:
    """Print `title`, and then each name in `entries` beside its description."""
    table = Table.grid(padding=(0, 2))
    for name, description in entries.items():
        table.add_row(f"  {name}", description)
    console = _create_console()
    console.print(title, style="bold")
    console.print(table)
