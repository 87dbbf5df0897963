"""The blocks of a document, which the terminal, HTML reports and the dashboard can render.

Jinja templates read the names of these classes and of their attributes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fairveil.mechanisms.notes import WarningNote

# Plotly's JSON form, which is much faster to build than its objects.
Figure = dict[str, Any]


@dataclass(frozen=True)
class Heading:
    """The title of a section."""

    text: str


@dataclass(frozen=True)
class Paragraph:
    """Running text, which is dimmed if `minor` and is a headline if `strong`."""

    text: str
    minor: bool = False
    strong: bool = False


@dataclass(frozen=True)
class Notes:
    """A list of notes, of which the `WarningNote` instances are shown first."""

    lines: Sequence[str]

    @property
    def warnings(self) -> list[str]:
        return [line for line in dict.fromkeys(self.lines) if isinstance(line, WarningNote)]

    @property
    def remarks(self) -> list[str]:
        """The lines that are not warnings."""
        return [line for line in self.lines if not isinstance(line, WarningNote)]


@dataclass(frozen=True)
class TextTable:
    """A table of formatted cells.

    A row whose first cell starts with a space is dimmed. The first `labels` columns are
    left-aligned.
    """

    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str = ""
    labels: int = 1


@dataclass(frozen=True)
class TableGroup:
    """Several tables that share the caption of the last one."""

    tables: Sequence[TextTable]


@dataclass(frozen=True)
class Chart:
    """A figure with its caption."""

    figure: Figure
    caption: str = ""


@dataclass(frozen=True)
class Glossary:
    """A list of terms with their definitions."""

    meanings: Mapping[str, str]


@dataclass(frozen=True)
class CollapsibleSection:
    """Preformatted `text` that is hidden until the reader expands its `summary`."""

    summary: str
    text: str


Block = Heading | Paragraph | Notes | TextTable | TableGroup | Chart | Glossary | CollapsibleSection
