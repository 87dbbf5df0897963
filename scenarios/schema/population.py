"""The `population` section of a scenario: the applicants' data, and what they can change."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from fairveil.agents.engine.rng import MAX_AGENTS
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.thresholds.constraints import MAX_GROUPS
from fairveil.scenarios.schema.compatibility import check_compatibility
from fairveil.scenarios.schema.data_source import DataSourceSettings
from fairveil.scenarios.schema.feature_constraints import FeatureConstraints, Mutable
from fairveil.scenarios.schema.fields import (
    Integer,
    Matrix,
    Names,
    NonNegative,
    SettingsModel,
    Text,
)


class GaussianGroup(SettingsModel):
    """One synthetic group's share, and the distribution of its features."""

    share: float = Field(default=1, gt=0)
    mean: tuple[float, ...]
    sd: float | None = Field(default=None, gt=0)
    covariance: Matrix | None = None


class GaussianSettings(SettingsModel):
    """A synthetic population, whose groups have Gaussian features."""

    weights: dict[Text, float] = Field(min_length=1, max_length=200)
    noise: NonNegative = 0.5
    threshold: float = 0
    groups: dict[Text, GaussianGroup] = Field(min_length=2, max_length=MAX_GROUPS)
    training_size: Integer = Field(default=20_000, ge=10, le=2_000_000)


class PopulationSettings(DataSourceSettings):
    """The applicants' data, and the features that they can change."""

    SOURCE_KEYS: ClassVar = (*DataSourceSettings.SOURCE_KEYS, "gaussian")

    gaussian: GaussianSettings | None = None
    size: Integer | None = Field(default=None, ge=2, le=MAX_AGENTS)
    mutable: Mutable | None = None
    gameable: Names = ()
    bootstrap: bool = False

    @property
    def explicit_features(self) -> tuple[str, ...]:
        """The features that the settings name, including the mutable ones."""
        return (*super().explicit_features, *(self.mutable or ()))

    @property
    def is_immutable(self) -> bool:
        """Whether `mutable` is given and empty, so that not even a `score` column can change."""
        return self.mutable is not None and not self.mutable

    @property
    def feature_constraints(self) -> dict[str, FeatureConstraints]:
        """The constraints on each feature under `mutable`, which are empty for a bare name."""
        mutable = self.mutable or ()
        return (
            mutable if isinstance(mutable, dict) else dict.fromkeys(mutable, FeatureConstraints())
        )

    @model_validator(mode="after")
    def _check_population(self) -> Self:
        """Reject incompatible settings and contradictory constraints, and require `mutable`."""
        check_compatibility("population", self)
        for name, constraints in self.feature_constraints.items():
            constraints.check_consistency(name)
        if self.is_table and self.score is None and self.mutable is None:
            raise InputError(
                "missing.",
                key="population.mutable",
                hint="List the features that applicants can change, or name a 'score' column. "
                "This decides the result, so it is never guessed.",
            )
        return self
