"""The base class of a scenario's sections, and field types that accept what users type."""

from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from numbers import Number
from types import FunctionType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PlainSerializer,
    Tag,
    WithJsonSchema,
    model_validator,
)


class SettingsModel(BaseModel):
    """A frozen section of a scenario, which rejects unknown keys and reads null as the default."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        validate_default=True,
        allow_inf_nan=False,
        ser_json_inf_nan="strings",
        defer_build=True,  # most sections are only validated as part of a scenario
    )

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        """Return the mapping that a single `value` stands for, if this section has a short form."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _normalise_input(cls, settings: Any) -> Any:
        """Expand the short form, and remove null fields so that their defaults apply."""
        if not isinstance(settings, Mapping | cls):
            settings = cls.expand_shorthand(settings)
        if not isinstance(settings, Mapping):
            return settings
        fields = cls.model_fields
        return {
            key: value for key, value in settings.items() if value is not None or key not in fields
        }


def _parse_decimal(value: Any) -> Any:
    """Convert numeric text to a `Decimal`, so that "1e6" validates as an integer."""
    try:
        number = Decimal(value) if isinstance(value, str) else None
    except InvalidOperation:
        return value
    return number if number is not None and number.is_finite() and number.adjusted() < 40 else value


def is_number(value: Any) -> bool:
    """Return whether `value` is a number or numeric text, which is how YAML numbers are loaded."""
    return isinstance(_parse_decimal(value), Number)


def _convert_number_to_text(value: Any) -> Any:
    """Convert a number to a string, and leave any other `value` as it is."""
    return str(value) if isinstance(value, Number) else value


def _normalise_case(value: Any) -> Any:
    """Strip and lower-case a string, and leave any other `value` as it is."""
    return value.strip().lower() if isinstance(value, str) else value


def _wrap_scalar(value: Any) -> Any:
    """Wrap a string or a number in a list, and leave any other `value` as it is."""
    return [value] if isinstance(value, str | Number) else value


def _split_on_commas(value: Any) -> Any:
    """Split a string into a list, and leave any other `value` as it is."""
    return value.split(",") if isinstance(value, str) else value


def _reject_duplicates(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return `names`, which must all differ."""
    if len(set(names)) < len(names):
        raise ValueError("Each name should appear once")
    return names


def parse_share(value: Any) -> float | None:
    """Return the share that `0.8` or `80%` spells, or None unless it is strictly inside (0, 1)."""
    text = str(value).strip()
    with suppress(ValueError):
        if 0 < (share := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) < 1:
            return share
    return None


def _parse_acceptance(value: Any) -> Any:
    """Return the share that `value` spells, or "free"."""
    if share := parse_share(value):
        return share
    text = str(value).strip().lower()
    if text != "free":
        raise ValueError("Input should be a share between 0 and 1, as in 0.8, or 'free'")
    return text


def _unwrap_function(value: Any) -> Any:
    """Return the Python function that `value` is, or that `numba.njit` wrapped to make it."""
    function = getattr(value, "py_func", value)
    if not isinstance(function, FunctionType):
        raise ValueError("Input should be a function, given from Python")
    return function


def format_placeholder(value: Any) -> str:
    """Return `<name>`, which is stored in files in place of the Python object `value`."""
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def classify_shape(value: Any) -> str:
    """Return the tag of the union branch for `value`: a mapping, a single value or a list."""
    if isinstance(value, Mapping | BaseModel):
        return "<mapping>"
    return "<single>" if isinstance(value, str | Number) or callable(value) else "<list>"


# Choosing a union's branch by the value's shape gives one error, not one per branch.
ShapeDiscriminator = Discriminator(
    classify_shape, custom_error_type="shape", custom_error_message="This value has the wrong form"
)
ScalarTag, MappingTag, ListTag = Tag("<single>"), Tag("<mapping>"), Tag("<list>")

ScalarType = TypeVar("ScalarType")
MappingType = TypeVar("MappingType")
ScalarOrMapping = Annotated[
    Annotated[ScalarType, ScalarTag] | Annotated[MappingType, MappingTag], ShapeDiscriminator
]
CaseInsensitive = BeforeValidator(_normalise_case)
CommaSeparated = BeforeValidator(_split_on_commas)

Integer = Annotated[int, BeforeValidator(_parse_decimal)]
Share = Annotated[float, Field(ge=0, le=1)]
Acceptance = Annotated[float | Literal["free"], BeforeValidator(_parse_acceptance)]
ErrorCost = Annotated[float, Field(ge=1e-6, le=1e6)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Text = Annotated[str, BeforeValidator(_convert_number_to_text)]
Names = Annotated[tuple[Text, ...], BeforeValidator(_wrap_scalar)]
Matrix = tuple[tuple[float, ...], ...]
# The pattern of user-defined names, which become parts of column names.
NAME_PATTERN = "[a-z][a-z0-9_.-]{0,39}"
UserDefinedName = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$"), CaseInsensitive]
MECHANISM_PATTERN = rf"^{NAME_PATTERN}(@[01]?\.?[0-9]{{1,9}})?$"
MechanismName = Annotated[str, Field(pattern=MECHANISM_PATTERN), CaseInsensitive]

Distinct = AfterValidator(_reject_duplicates)
PythonOnlySchema = WithJsonSchema({"not": {}, "description": "Given from Python."})
Function = Annotated[
    Any, AfterValidator(_unwrap_function), PlainSerializer(format_placeholder), PythonOnlySchema
]


def find_section_class(annotation: Any) -> type[SettingsModel] | None:
    """Return the `SettingsModel` subclass in a field's `annotation`, or None."""
    union_members = (
        get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    )
    classes = [
        option
        for option in union_members
        if isinstance(option, type) and get_origin(option) is None
    ]
    return next((option for option in classes if issubclass(option, SettingsModel)), None)
