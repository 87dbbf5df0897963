"""Form controls, each bound to one scenario key, and the formatting of their errors."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from fairveil.mechanisms.errors import InputError
from fairveil.scenarios.sweep import format_label
from fairveil.scenarios.yaml_loader import parse_yaml

Entry = str | list[str]  # The text of an input, or the values of the checked boxes.
Entries = dict[str, Entry]  # By key, in order of editing.
DEFAULT_CHOICE = ""  # The choice that selects the key's default.
# Keys that refer to the whole table. Messages omit them, because no field has such a key.
TABLE_KEYS = "population", "population.file", "population.data"


class Control(NamedTuple):
    """The definition of one input. The kind `yaml` accepts what its key accepts in a file."""

    key: str
    label: str
    help: str = ""
    kind: Literal["yaml", "text", "select", "multiselect"] = "yaml"
    choices: tuple[str, ...] = ()  # For the kind `text`, these are only suggestions.
    placeholder: str = ""  # The meaning of an empty entry.

    def parse_entry(self, entry: Entry) -> Any:
        """Return the scenario value of `entry`.

        Selections must be in `choices`, so that a page cannot supply a file path.
        """
        if self.kind == "multiselect":
            if isinstance(entry, str) or set(entry) - set(self.choices):
                raise InputError("choose among those on offer.", key=self.key)
            # Keep the order of `choices`, which the weights of a prior follow.
            return [choice for choice in self.choices if choice in entry]
        if not isinstance(entry, str) or (self.kind == "select" and entry not in self.choices):
            raise InputError("choose one of those on offer.", key=self.key)
        return parse_yaml(entry, self.key) if self.kind == "yaml" else entry.strip() or None

    def format_value(self, value: Any) -> Entry:
        """Return the entry that represents the scenario value `value`."""
        if self.kind == "multiselect":
            return [value] if isinstance(value, str) else list(value or ())
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, float):
            return f"{value:.12g}"
        return "" if value in (None, (), {}) else str(format_label(value))


class FormField(NamedTuple):
    """A control with its current entry and error message."""

    control: Control
    entry: Entry
    error_message: str = ""


class FormSection(NamedTuple):
    """A collapsible section. Each row is a heading, which may be empty, and its fields."""

    title: str
    rows: list[tuple[str, list[FormField]]]


def get_error_key(error: InputError) -> str:
    """Return `error.key` without the line number that the YAML parser appends."""
    return error.key.partition(", line ")[0]


def find_matching_keys(error: InputError, keys: Iterable[str]) -> list[str]:
    """Return the `keys` that equal, contain or are nested in the key of `error`."""
    error_prefix = f"{get_error_key(error)}."
    return [
        key for key in keys if error_prefix.startswith(f"{key}.") or key.startswith(error_prefix)
    ]


def format_error(error: InputError, controls: Mapping[str, Control], field_key: str = "") -> str:
    """Return the message of `error` with the keys of `controls` replaced by their labels.

    `field_key` is the key of the field that displays the message, and is omitted as a prefix.
    """
    is_key_omitted = error.key in (field_key, *TABLE_KEYS)
    prefix = "" if is_key_omitted else error.key.removeprefix("population.mutable.")
    text = str(error.with_key(prefix))
    labels = {key: f"“{control.label}”" for key, control in controls.items()}
    # A key without a dot is also an English word, so it is replaced only at the start.
    pattern = "|".join(
        "^" * ("." not in key) + re.escape(key) for key in sorted(labels, key=len, reverse=True)
    )
    setting = rf"`({pattern}): (\{{.*?\}}|.+?)`"  # a mapping of formulas can hold backticks
    text = re.sub(setting, lambda match: f"{match[2]} in {labels[match[1]]}", text)
    text = re.sub(rf"({pattern})\b(?!\.\w)", lambda match: labels[match[1]], text)
    return text[:1].upper() + text[1:] if field_key and ": " not in text[:40] else text
