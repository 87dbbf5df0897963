"""The `population.mutable` setting: the features that applicants can change, and their limits."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from fairveil.mechanisms.errors import InputError
from fairveil.scenarios.schema.fields import (
    CaseInsensitive,
    CommaSeparated,
    Distinct,
    ListTag,
    MappingTag,
    Names,
    NonNegative,
    Positive,
    ScalarTag,
    SettingsModel,
    ShapeDiscriminator,
    Text,
)

MUTABLE_KEY = "population.mutable"
MAX_STEP_DIGITS = 10  # a column with more significant digits is continuous
NUMERIC_KEYS, CATEGORICAL_KEYS = ("min", "max", "step", "most"), ("order", "cost", "moves")


class FeatureConstraints(SettingsModel):
    """The limits on changes to one numeric or categorical feature."""

    min: float | None = None
    max: float | None = None
    step: NonNegative | None = None
    most: Positive | None = None
    direction: Annotated[Literal["up", "down", "both"], CaseInsensitive] | None = None
    order: Annotated[Names, Distinct, CommaSeparated] | None = Field(default=None, min_length=2)
    cost: Positive | None = None
    moves: tuple[tuple[Text, Text, Positive], ...] | None = Field(default=None, min_length=1)

    @property
    def explicit_values(self) -> dict[str, Any]:
        """The keys that are set, with their values."""
        return self.model_dump(exclude_none=True)

    def check_consistency(self, name: str) -> None:
        """Raise `InputError` if the limits of the feature `name` contradict each other."""
        key, values = f"{MUTABLE_KEY}.{name}", self.explicit_values
        if self.min is not None and self.max is not None and self.min > self.max:
            raise InputError(
                f"min ({self.min:g}) is above max ({self.max:g}).", key=key, hint="Swap them."
            )
        if self.most and self.step and self.most < self.step:
            raise InputError("most is less than one step, so it could never move.", key=key)
        if values.keys() & NUMERIC_KEYS and values.keys() & CATEGORICAL_KEYS:
            raise InputError(
                "min, max, step and most are for a number, and order, cost and moves for a "
                "category.",
                key=key,
                hint="Keep one kind.",
            )
        if self.moves and len(values) > 1:
            raise InputError(
                "moves lists every way and its cost.", key=key, hint="Leave the other keys out."
            )


def normalise_features(value: Any) -> dict[str, Any]:
    """Map each feature to its limits. `value` is a name, a mapping, or a list that mixes both."""
    entries = value if isinstance(value, list | tuple) else [value]
    mappings = [entry if isinstance(entry, Mapping) else {entry: None} for entry in entries]
    return {name: limits or {} for entry in mappings for name, limits in entry.items()}


def _parse_mutable(value: Any) -> Any:
    """Convert `value` to a mapping if any feature in it has limits."""
    entries = value if isinstance(value, list | tuple) else [value]
    is_well_formed = all(isinstance(entry, Mapping | str) for entry in entries)
    return (
        normalise_features(value)
        if is_well_formed and any(isinstance(entry, Mapping) for entry in entries)
        else value
    )


Mutable = Annotated[
    Annotated[Names, ScalarTag]
    | Annotated[Names, Distinct, ListTag]
    | Annotated[dict[Text, FeatureConstraints], MappingTag],
    ShapeDiscriminator,
    BeforeValidator(_parse_mutable),
]


def infer_limits(column: Any) -> tuple[float, float, float]:
    """Return a numeric column's minimum, maximum and default step."""
    values = column.dropna().unique().astype("f8")
    if not len(values):
        return 0.0, 0.0, 0.0
    return float(values.min()), float(values.max()), find_step(values)


def find_step(values: NDArray[np.float64]) -> float:
    """Return the largest power of ten that divides all `values`, or 0 if they are continuous.

    Values that were stored in single precision are compared in single precision.
    """
    if not (magnitude := np.abs(values).max()):
        return 1.0
    with np.errstate(over="ignore"):
        is_single_precision = (values.astype("f4") == values).all()
    tolerance = 2.0**-24 if is_single_precision else 1e-14
    largest_exponent = int(np.floor(np.log10(magnitude)))
    for exponent in range(largest_exponent, min(largest_exponent - MAX_STEP_DIGITS, -1), -1):
        # Integers are exact in either precision.
        relative_error = tolerance if exponent < 0 else 1e-14
        if np.allclose(values.round(-exponent), values, rtol=relative_error, atol=0):
            return float(f"1e{exponent}")
    return 0.0
