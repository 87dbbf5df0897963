"""The settings that describe a table, which runs and audits share."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fairveil.mechanisms.errors import InputError, format_list, suggest_choice
from fairveil.mechanisms.metrics.groups import MIN_GROUP_SIZE
from fairveil.scenarios.datasets import DATASETS
from fairveil.scenarios.names import casefold_name
from fairveil.scenarios.schema.compatibility import check_compatibility
from fairveil.scenarios.schema.fields import (
    CaseInsensitive,
    CommaSeparated,
    Distinct,
    Integer,
    ListTag,
    MappingTag,
    Names,
    ScalarTag,
    SettingsModel,
    ShapeDiscriminator,
    Text,
)
from fairveil.scenarios.schema.policy import Formulas


def _validate_increasing(edges: tuple[float, ...]) -> tuple[float, ...]:
    """Return `edges`, which must be non-empty and strictly increasing."""
    if not edges or list(edges) != sorted(set(edges)):
        raise ValueError("Input should be one or more rising numbers")
    return edges


def _normalise_key(expression: str) -> str:
    """Return `expression` case-folded, and without spaces around its operator."""
    return re.sub(r"\s*([<>=!]+)\s*", r"\1", casefold_name(expression)).replace("==", "=")


def find_class_reference(classes: Mapping[str, str] | None, expression: str) -> str | None:
    """Return the value of `classes` for the key `expression`, ignoring case and spaces."""
    references = {_normalise_key(key): value for key, value in (classes or {}).items()}
    return references.get(_normalise_key(expression))


ALL_COLUMNS = "*"  # as a key of `missing`
MAX_CLASSES = 50
NO_PERSON_COLUMN = "none"  # As the value of `person`: each row is a different person.

BandEdges = Annotated[tuple[float, ...], AfterValidator(_validate_increasing), CommaSeparated]


class DataSourceSettings(SettingsModel):
    """The source of a table, and the roles of its columns."""

    SOURCE_KEYS: ClassVar[tuple[str, ...]] = ("file", "dataset", "data")
    # The default `score_kind` for scores that all lie in [0, 1].
    UNIT_INTERVAL_SCORE_KIND: ClassVar[str | None] = None
    MISSING_LABEL_HINT: ClassVar[str] = ""  # Appended to the hint for a missing `label`.

    dataset: Annotated[str, CaseInsensitive] | None = None
    file: Path | None = None
    data: Any = Field(default=None, exclude=True, repr=False)

    label: Text | None = None
    favourable: Text | None = None
    group: Names = ()
    classes: dict[Text, Text] | None = Field(default=None, max_length=MAX_CLASSES)
    person: Text | None = None
    where: Names = ()
    missing: (
        Annotated[
            Annotated[Names, ScalarTag]
            | Annotated[Names, ListTag]
            | Annotated[dict[Text, Names], MappingTag],
            ShapeDiscriminator,
        ]
        | None
    ) = None
    only_groups: Names = ()
    unknown_groups: Names | None = None
    bands: dict[Text, BandEdges] = Field(default_factory=dict)
    protected: Text | None = None
    reference: Text | None = None
    sensitive: Names = ()
    drop: Names = ()
    categorical: Names = ()
    derived: Formulas | None = None
    pool_below: Integer = Field(default=5, ge=0)
    smallest_group: Integer = Field(default=MIN_GROUP_SIZE, ge=0)
    weight: Text | None = None
    held_out: Text | None = None

    decision: Text | None = None
    score: Text | None = None
    score_kind: Annotated[Literal["probability", "logit", "raw"], CaseInsensitive] | None = None
    higher_is: Annotated[Literal["better", "worse"], CaseInsensitive] = "better"

    columns: Annotated[Names, Distinct, CommaSeparated] = ()
    sheet: Text | None = None
    encoding: str = "utf-8-sig"
    decimal: Literal[".", ","] | None = None

    @property
    def is_table(self) -> bool:
        return any(getattr(self, kind) is not None for kind in DataSourceSettings.SOURCE_KEYS)

    @property
    def table_settings(self) -> dict[str, Any]:
        """The values of this class's fields, without those that a subclass adds."""
        return {key: getattr(self, key) for key in DataSourceSettings.model_fields}

    @property
    def comparison_key(self) -> tuple[Any, ...]:
        """The settings that select the groups which enter a gap or a constraint."""
        pair = self.protected, self.reference or self.class_reference
        return self.smallest_group, self.unknown_groups, *pair

    @property
    def class_reference(self) -> str | None:
        """The reference that `classes` gives for `group`, or None unless that is one class."""
        return find_class_reference(self.classes, self.group[0]) if len(self.group) == 1 else None

    @property
    def class_columns(self) -> tuple[str, ...]:
        """The names that the columns of `classes` can have: each key, and its left operand."""
        keys = self.classes or ()
        return (*keys, *(re.split("[<>=]|!=", key)[0].strip() for key in keys))

    @property
    def missing_by_column(self) -> dict[str, tuple[str, ...]]:
        """`missing` as a mapping from a column, or `ALL_COLUMNS`, to its missing-value markers."""
        if self.missing is None:
            return {}
        return self.missing if isinstance(self.missing, dict) else {ALL_COLUMNS: self.missing}

    @property
    def describes_a_model(self) -> bool:
        """Whether `score_kind` and `higher_is` may be about a model, where there is no score."""
        return True

    @property
    def needs_label(self) -> bool:
        return True

    @property
    def explicit_features(self) -> tuple[str, ...]:
        """The features that the settings name, which are never dropped automatically."""
        return (*self.sensitive, *self.class_columns, *self.categorical, *(self.derived or ()))

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults(cls, settings: Any) -> Any:
        """Fill in `group` from `classes`, then the keys that the named data set supplies."""
        if not isinstance(settings, dict):
            return settings
        classes = settings.get("classes")
        if isinstance(classes, Mapping) and classes and not settings.get("group"):
            settings = settings | {"group": next(iter(classes))}
        if not isinstance(name := settings.get("dataset"), str):
            return settings
        if not (dataset := DATASETS.get(name.strip().lower())):
            raise InputError(
                f"{name!r} is unknown.",
                key="population.dataset",
                hint=suggest_choice(name, DATASETS),
            )
        defaults = {
            key: default for key, default in dataset.defaults.items() if key in cls.model_fields
        }
        if settings.get("label") not in (None, defaults["label"]):
            del defaults["favourable"]
        return defaults | {key: value for key, value in settings.items() if value is not None}

    @model_validator(mode="after")
    def _check_data_source(self) -> Self:
        """Require exactly one source of data, and the roles that a table needs."""
        if (
            len(
                sources := [
                    source_key
                    for source_key in self.SOURCE_KEYS
                    if getattr(self, source_key) is not None
                ]
            )
            != 1
        ):
            raise InputError(
                "give exactly one of 'file', 'dataset' and 'gaussian', or a DataFrame as 'data'. "
                f"It has {format_list(sources) or 'none'}.",
                key="population",
            )
        required_keys = {
            "label": f"the column with the outcome{self.MISSING_LABEL_HINT}",
            "favourable": "the label's good value",
            "group": "the column, or columns, with the groups",
        }
        if set(self.label or "") & set("<>="):  # a comparison says what is favourable
            del required_keys["favourable"]
        if not (self.label or self.needs_label):
            del required_keys["label"], required_keys["favourable"]
        for key, meaning in required_keys.items():
            if self.is_table and not getattr(self, key):
                raise InputError("missing.", key=f"population.{key}", hint=f"Name {meaning}.")
        check_compatibility("data_source", self)
        if (
            self.score is None
            and (self.score_kind or self.higher_is == "worse")
            and not self.describes_a_model
        ):
            raise InputError(
                "missing, though the score is described.", key="population.score", hint="Name it."
            )
        return self
