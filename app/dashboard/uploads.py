"""Uploaded tables and the roles of their columns. Nothing is written to disk."""

import re
import uuid
from copy import copy
from pathlib import Path
from typing import Any

from fairveil.dashboard.controller import ScenarioPreset
from fairveil.dashboard.controls import (
    DEFAULT_CHOICE,
    Control,
    Entries,
    FormField,
    FormSection,
    format_error,
    get_error_key,
)
from fairveil.dashboard.form_schema import DERIVED_CONTROL
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.runtime.cache import LruCache
from fairveil.role_inference import (
    READER_KEYS,
    ColumnProfile,
    profile_columns,
    propose_roles,
    read_source_table,
)
from fairveil.scenarios.loader import load_scenario
from fairveil.scenarios.tables.raw_table import RawTable

MAX_BYTES = 50 * 10**6
MAX_UNPACKED_BYTES = 10 * MAX_BYTES
MAX_LABEL_CHOICES = 20
TOO_LARGE_MESSAGE = (
    f"That file is over {MAX_BYTES // 10**6} MB. Use a sample of its rows, or fairveil run."
)
KEY_PREFIX = "population."

# No control may accept a file path.
# fmt: off
OPTION_CONTROLS = {
    "Reading the file": [
        Control("sheet", "Sheet", "Of a workbook.", "text"),
        Control("encoding", "Encoding", "", "text", ("cp1252", "latin-1", "utf-16"), "UTF-8"),
        Control("decimal", "Decimal mark", "", "select", (DEFAULT_CHOICE, ".", ","),
                "as in the file"),
        Control("missing", "Unknown values", "As in [Exempt, -9], or {age: [99]}."),
        Control("columns", "Column names", "For a file without a header, as in [age, sex]."),
    ],
    "Rows and groups": [
        Control("where", "Keep rows where", "As in year > 2020, or several in [brackets]."),
        Control("bands", "Bands", "They turn numbers into groups, as in {age: [25, 45]}."),
        Control("only_groups", "Only these groups", "As in [north, south]."),
        Control("unknown_groups", "Unknown groups", "They enter no gap. [] compares all.",
                placeholder="by their names"),
        Control("smallest_group", "Smallest group", "A smaller one enters no gap.",
                placeholder="30"),
        Control("protected", "Protected group", "", "text", placeholder="the least favoured"),
        Control("reference", "Reference group", "", "text", placeholder="the most favoured"),
        Control("person", "Person", "The column that tells people apart, or none.", "text"),
        Control("weight", "Weight", "A column of sample weights.", "text"),
        Control("held_out", "Held out", "The agents, as in year >= 2024.", "text"),
    ],
    "Formulas": [DERIVED_CONTROL._replace(key="derived")],
    "Your own scores": [
        Control("score", "Score", "The column with your model's scores.", "text"),
        Control("score_kind", "Kind of score", "", "select",
                (DEFAULT_CHOICE, "probability", "logit", "raw")),
        Control("higher_is", "A higher score is", "", "select", (DEFAULT_CHOICE, "worse"),
                "better"),
    ],
}
# fmt: on
COMPARISON_KEY = "compared"


class UploadForm:
    """An uploaded file and the form that assigns roles to its columns."""

    def __init__(self, name: str, content: bytes) -> None:
        """Parse `content` and infer its roles. Any directory in `name` is discarded."""
        self.name, self._content = re.split(r"[/\\]", name)[-1], content
        # The page replaces the form's element when this changes.
        self.token = uuid.uuid4().hex
        self.entries: Entries = {}
        self.field_errors: dict[str, str] = {}  # By key; "" is the key of the whole form.
        self._table_cache = LruCache(1)
        self._role_controls: list[Control] = []
        self._raw_table: RawTable | None = None
        self.apply_entries({})

    def apply_entries(self, entries: Entries) -> None:
        """Merge `entries` into the form, and infer the remaining roles again."""
        if "label" in entries:
            self.entries.pop("favourable", None)
        self.entries |= entries
        self.field_errors, self._population = {}, {}
        try:
            self._population = self._infer_population()
        except InputError as error:
            self._record_error(error)

    def copy_form(self) -> UploadForm:
        """Return a form for the same file with an independent copy of the entries."""
        duplicate = copy(self)
        duplicate.entries = dict(self.entries)
        return duplicate

    def build_preset(self) -> ScenarioPreset | None:
        """Return a preset for the table, or None if `field_errors` holds an error afterwards."""
        try:
            if not self.field_errors:
                scenario = load_scenario(
                    {"population": self._population | {"data": self._raw_table}}
                )
                preset = ScenarioPreset(scenario, self.name)
                # Raises any error in the rows, so that this form shows it.
                preset.scenario_context.check_derived_features().get_sample(0)
                return preset
        except InputError as error:
            self._record_error(error)
        return None

    def build_sections(self) -> list[FormSection]:
        """Return the form's sections with the entered or inferred values and their errors."""
        controls_by_title = {"Columns": self._role_controls} | OPTION_CONTROLS
        return [
            FormSection(title, [("", list(map(self._build_field, controls)))])
            for title, controls in controls_by_title.items()
        ]

    def _build_field(self, control: Control) -> FormField:
        """Return the field of `control`. Checkboxes show the resolved roles, not the entry."""
        entry = control.format_value(self._population.get(control.key))
        if control.kind != "multiselect" or control.key not in self._population:
            entry = self.entries.get(control.key, entry)
        return FormField(control, entry, self.field_errors.get(control.key, ""))

    def _parse_entries(self, controls: list[Control]) -> dict[str, Any]:
        """Return the parsed entries of `controls` by key, without the blank ones."""
        values = {}
        for control in (control for control in controls if control.key in self.entries):
            entry = self.entries[control.key]
            if control.kind == "multiselect":  # The columns may have changed with the sheet.
                entry = [choice for choice in entry if choice in control.choices]
            values[control.key] = control._replace(key=KEY_PREFIX + control.key).parse_entry(entry)
        return {key: value for key, value in values.items() if value is not None}

    def _infer_population(self) -> dict[str, Any]:
        """Read the table and return its population keys: those entered, and the others inferred."""
        user_values = self._parse_entries(
            [control for section in OPTION_CONTROLS.values() for control in section]
        )
        read_options = {key: user_values[key] for key in READER_KEYS if key in user_values}
        self._raw_table, columns = self._table_cache.get_or_compute(
            repr(read_options), lambda: self._read_table(read_options)
        )
        self._role_controls = _build_role_controls(columns, ())
        user_values |= self._parse_entries(
            [control for control in self._role_controls if control.key != "favourable"]
        )
        # A cleared field overrides the inferred weight column.
        if "weight" in self.entries:
            user_values.setdefault("weight", None)
        comparisons = [user_values.pop(COMPARISON_KEY)] if COMPARISON_KEY in user_values else []
        if comparisons:
            user_values["group"] = [*user_values.get("group", ()), *comparisons]
        label_values: list[str] = []

        def collect_label_values(key: str, meaning: str, choices: list[str]) -> None:
            label_values.extend(choices[:MAX_LABEL_CHOICES] if key == "favourable" else ())

        population = propose_roles(columns, user_values, collect_label_values) | user_values
        self._role_controls = _build_role_controls(columns, tuple(label_values))
        if self.entries.get("favourable") in label_values:
            population["favourable"] = self.entries["favourable"]
        return _resolve_role_conflicts(population)

    def _read_table(
        self, read_options: dict[str, Any]
    ) -> tuple[RawTable, dict[str, ColumnProfile]]:
        """Return the table read with `read_options`, and the profiles of its columns."""
        upload_options = {"content": self._content, "max_bytes": MAX_UNPACKED_BYTES}
        raw_table = read_source_table(read_options, Path(self.name), **upload_options)
        return raw_table, profile_columns(raw_table, read_options)

    def _record_error(self, error: InputError) -> None:
        """Record `error` under the field that its key names, or else under the whole form."""
        controls = {
            KEY_PREFIX + control.key: control
            for section in (self._role_controls, *OPTION_CONTROLS.values())
            for control in section
        }
        key = get_error_key(error).removeprefix(KEY_PREFIX).partition(".")[0]
        key = key if KEY_PREFIX + key in controls else ""
        self.field_errors = {key: format_error(error, controls, key and KEY_PREFIX + key)}


def _build_role_controls(
    columns: dict[str, ColumnProfile], label_values: tuple[str, ...]
) -> list[Control]:
    """Return the controls that assign roles to `columns`. `label_values` can be favourable."""
    names = tuple(columns)
    numeric_names = tuple(name for name in names if columns[name].is_numeric)
    # fmt: off
    return [
        Control("label", "Label", "A column with two values, or a comparison: grade >= 10.",
                "text", names),
        Control("favourable", "Favourable", "The label's value that is good for the applicant.",
                "select", (DEFAULT_CHOICE, *label_values),
                "choose" if label_values else "as the label says"),
        Control(COMPARISON_KEY, "Group by a comparison", "As in age < 40.", "text"),
        Control("group", "Group", "Several make intersections.", "multiselect", names),
        Control("mutable", "Mutable", "Check these: only the numbers that applicants can change.",
                "multiselect", numeric_names),
        Control("drop", "Left out", "Every other column is a feature.", "multiselect", names),
        Control("sensitive", "Also sensitive", "Hidden from the scorer.", "multiselect", names),
        Control("categorical", "Categories", "Codes or places to keep as categories.",
                "multiselect", names),
    ]
    # fmt: on


def _resolve_role_conflicts(population: dict[str, Any]) -> dict[str, Any]:
    """Return `population` with each column in only its highest-priority role.

    For example, a dropped column cannot be mutable. Empty values are removed, unless they differ
    in meaning from an absent key.
    """
    group_columns = (
        [population["group"]] if isinstance(population["group"], str) else population["group"]
    )
    assigned_columns = {
        population["label"],
        *group_columns,
        *(population.get(key) for key in ("score", "weight", "person")),
    }
    for role in ("drop", "sensitive", "categorical", "mutable"):
        population[role] = [
            name for name in population.get(role, ()) if name not in assigned_columns
        ]
        assigned_columns |= set(population[role])
    # With a score column, an empty `mutable` would make the score immutable.
    empty_allowed_keys = [
        "missing",
        "unknown_groups",
        "derived",
        *["mutable"] * (not population.get("score")),
    ]
    return {key: value for key, value in population.items() if value or key in empty_allowed_keys}
