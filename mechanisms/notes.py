"""Notes about a job, and warnings: the notes that can invalidate its result."""

from collections.abc import Iterable, Mapping
from typing import Any


class WarningNote(str):
    """A note that is listed before ordinary notes, and is never cut from the terminal."""


def sort_notes(notes: Iterable[str]) -> list[str]:
    """Return the distinct notes, with warnings first and otherwise in their given order."""
    return sorted(dict.fromkeys(notes), key=lambda note: not isinstance(note, WarningNote))


def serialize_notes(notes: Iterable[str]) -> dict[str, list[str]]:
    """Return the keys `notes` and `warnings` of a stored record. `notes` includes the warnings."""
    ordered = sort_notes(notes)
    return {
        "notes": [str(note) for note in ordered],
        "warnings": [str(note) for note in ordered if isinstance(note, WarningNote)],
    }


def deserialize_notes(record: Mapping[str, Any]) -> list[str]:
    """Return the notes of a stored record. One without the key `warnings` has only plain notes."""
    warnings = record.get("warnings", ())
    return [WarningNote(note) if note in warnings else note for note in record["notes"]]
