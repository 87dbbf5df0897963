"""The selection of a scorer's input features, shared by runs and audits."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from fairveil.scenarios.names import casefold_name, resolve_name
from fairveil.scenarios.schema.data_source import DataSourceSettings
from fairveil.scenarios.schema.policy import parse_formulas

# The suffixes of the features that only the user's model or policy reads: a numeric column that was
# dropped or converted to categories, a column in which cleaning merged distinct cells, and the
# categories that decline rules test in a column that has no feature with them.
AS_GIVEN_SUFFIX, RAW_SUFFIX, RULE_SUFFIX = " (as given)", " (raw)", " (for rules)"


def is_model_only(feature: str) -> bool:
    """Return whether only the user's fitted model or policy reads `feature`."""
    return feature.endswith((AS_GIVEN_SUFFIX, RAW_SUFFIX, RULE_SUFFIX))


def get_source_column(feature: str) -> str:
    """Return the name of the table's column that `feature` comes from."""
    return feature.removesuffix(AS_GIVEN_SUFFIX).removesuffix(RAW_SUFFIX).removesuffix(RULE_SUFFIX)


class FeatureRoles(NamedTuple):
    """The names of a population's features, partitioned by sensitivity."""

    all_features: list[str]
    sensitive: list[str]  # group and class columns, `population.sensitive`, and their derivatives
    non_sensitive: list[str]  # all other features except the score column

    @classmethod
    def from_features(
        cls,
        features: Iterable[str],
        group_columns: Iterable[str],
        score: str | None,
        source: DataSourceSettings,
    ) -> Self:
        """Partition `features`, given `group_columns`, `score` and `source`."""
        all_features = [name for name in features if not is_model_only(name)]
        listed_names = [
            resolve_name(name, all_features, "population.sensitive", "feature")
            for name in source.sensitive
        ]
        sensitive = list(dict.fromkeys([*group_columns, *listed_names]))
        sensitive_keys = set(map(casefold_name, (*sensitive, *source.class_columns)))
        for name, formula in parse_formulas(source.derived or {}).items():
            if not sensitive_keys.isdisjoint(map(casefold_name, formula.columns)):
                sensitive_keys.add(casefold_name(name))
        if source.derived or source.classes:
            sensitive += [
                name
                for name in all_features
                if name not in sensitive and casefold_name(name) in sensitive_keys
            ]
        return cls(
            all_features,
            sensitive,
            [name for name in all_features if name not in (*sensitive, score)],
        )

    def get_inputs(self, use_sensitive: bool) -> list[str]:
        """Return the features that a scorer may use: all of them if `use_sensitive` is true."""
        return self.all_features if use_sensitive else self.non_sensitive
