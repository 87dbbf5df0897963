"""The `uncertain` section: a range or a list of values for each key whose value is assumed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from fairveil.scenarios.schema.fields import Positive, SettingsModel

VALID_FORMS = "a list, {uniform: [LOW, HIGH]} or {loguniform: [LOW, HIGH]}"


class ParameterRange(SettingsModel):
    """The values that one key may have. A bare list stands for `values`."""

    uniform: tuple[float, float] | None = None
    loguniform: tuple[Positive, Positive] | None = None
    values: tuple[Any, ...] | None = Field(default=None, min_length=2)

    @property
    def extremes(self) -> tuple[Any, ...]:
        """The two bounds of a range, or all of `values`."""
        return self.uniform or self.loguniform or self.values or ()

    def compute_quantiles(self, probabilities: NDArray[np.float64]) -> list[Any]:
        """Return the quantiles at `probabilities` in [0, 1), rounded to 4 or more digits."""
        if self.values:
            return [
                self.values[int(probability * len(self.values))] for probability in probabilities
            ]
        low, high = self.extremes
        quantiles = (
            low * (high / low) ** probabilities
            if self.loguniform
            else low + (high - low) * probabilities
        )
        digits = 4 + int(np.log10(max(abs(low), abs(high)) / (high - low)).clip(0))
        return [min(max(float(f"{value:.{digits}g}"), low), high) for value in quantiles]

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        """Read a list, or comma-separated text, as `values`."""
        return {"values": value.split(",") if isinstance(value, str) else value}

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, settings: Any) -> Any:
        """Reject unknown keys, which usually come from nesting a dotted key."""
        if isinstance(settings, Mapping) and settings.keys() - cls.model_fields.keys():
            raise ValueError(
                f"Input should be {VALID_FORMS}, under a key written whole with its dots"
            )
        return settings

    @model_validator(mode="after")
    def _check_range(self) -> ParameterRange:
        """Require exactly one form, and increasing bounds."""
        if sum(form is not None for form in (self.uniform, self.loguniform, self.values)) != 1:
            raise ValueError(f"Input should be {VALID_FORMS}")
        if not self.values and self.extremes[0] >= self.extremes[1]:
            raise ValueError("Input should have a lowest value first, and then a higher one")
        return self


def is_key_set(settings: Any, key: str) -> bool:
    """Return whether the nested `settings` set the dotted `key`, or its section in a short form."""
    for part in key.split("."):
        if not isinstance(settings, Mapping):
            return True
        if not settings.get(part) and settings.get(part) != 0:
            return False
        settings = settings[part]
    return True
