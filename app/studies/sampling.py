"""Quasi-random sampling of the ranges of a scenario's uncertain parameters."""

from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import qmc

from fairveil.mechanisms.errors import InputError
from fairveil.reporting.document import TextTable
from fairveil.scenarios.loader import load_scenario
from fairveil.scenarios.schema.scenario import MAX_SWEEP_CELLS, UNSWEEPABLE_KEYS, Scenario
from fairveil.scenarios.schema.uncertainty import ParameterRange, is_key_set
from fairveil.scenarios.sweep import format_cell, format_label, label_overrides
from fairveil.simulation.context import ScenarioContext

COST_FACTOR_KEY = "agents.cost.by_group"
DEFAULT_RANGES = {
    "agents.cost.weight": ParameterRange(loguniform=(0.5, 32)),
    COST_FACTOR_KEY: ParameterRange(loguniform=(0.25, 4)),
    "decision_maker.noise": ParameterRange(loguniform=(0.01, 0.3)),
    "agents.belief.rate": ParameterRange(loguniform=(0.01, 1)),
    "agents.improvement": ParameterRange(uniform=(0, 1)),
    "agents.turnover": ParameterRange(uniform=(0, 0.5)),
    "agents.network.neighbours": ParameterRange(values=(0, 2, 8)),
}
KEY_DESCRIPTIONS = {
    "agents.cost.weight": "the cost weight",
    "agents.cost.weight.crossing": "the share who cross the threshold",
    "decision_maker.noise": "noise",
    "agents.belief.rate": "the update rate",
    "agents.improvement": "improvement",
    "agents.turnover": "turnover",
    "agents.network.neighbours": "the number of neighbours",
}
DEFAULT_POINT_COUNT, MIN_POINTS = 256, 2
MAX_REPLICATES = 5  # unless the scenario sets `replicates`
# Summed over a point's replicates, to limit the variance that one small split contributes.
TARGET_AGENTS_PER_POINT = 10_000


class ParameterSpace:
    """The `ranges` of a scenario's uncertain keys.

    A scenario without any gets `DEFAULT_RANGES`, except for the `fixed_keys` that it sets itself.
    """

    def __init__(self, context: ScenarioContext, min_replicates: int = 1) -> None:
        """Validate the ranges. `min_replicates` bounds the default number of replicates."""
        self._min_replicates = min_replicates
        self._context, self._scenario = context, context.scenario
        self.ranges, self.fixed_keys = dict(self._scenario.uncertain), list[str]()
        if not self.ranges:
            self._add_default_ranges()
        self._integer_keys = {key for key in self.ranges if self._validate_range(key)}

    @property
    def replicates(self) -> int:
        """The replicates at each point: the scenario's, or enough for `TARGET_AGENTS_PER_POINT`."""
        scenario = self._scenario
        if scenario.replicates:
            return scenario.replicates
        agent_count = min(self._context.person_counts.sum(), scenario.population.size or np.inf)
        return int(
            np.clip(
                np.ceil(TARGET_AGENTS_PER_POINT / agent_count), self._min_replicates, MAX_REPLICATES
            )
        )

    def sample_points(self, count: int) -> list[dict[str, Any]]:
        """Return the first `count` points of a scrambled Sobol sequence, as scenario changes."""
        if not MIN_POINTS <= count <= MAX_SWEEP_CELLS:
            raise InputError(
                f"give from {MIN_POINTS} to {MAX_SWEEP_CELLS:,}, not {count}.", key="points"
            )
        sequence = qmc.Sobol(len(self.ranges), seed=self._scenario.seed)
        quantiles = sequence.random_base2((count - 1).bit_length())[:count]
        columns = []
        for (key, parameter_range), key_quantiles in zip(
            self.ranges.items(), quantiles.T, strict=True
        ):
            values = parameter_range.compute_quantiles(key_quantiles)
            columns.append(list(map(round, values)) if key in self._integer_keys else values)
        return [dict(zip(self.ranges, row, strict=True)) for row in zip(*columns, strict=True)]

    def build_scenario(self, point: dict[str, Any]) -> Scenario:
        """Return the scenario with the values of `point`."""
        try:
            return load_scenario(
                self._scenario, uncertain={}, **{"replicates": self.replicates} | point
            )
        except InputError as error:
            raise InputError(f"with {format_cell(point)}: {error}", key="uncertain") from None

    def tabulate_points(self, points: list[dict[str, Any]]) -> pd.DataFrame:
        """Return `points` as a table, with a key's values as text unless all are numbers."""
        labels = pd.DataFrame(
            [label_overrides(self.build_scenario(point), point) for point in points]
        )
        return labels.astype(dict.fromkeys(labels.select_dtypes(exclude="number"), str))

    def describe_ranges(self) -> TextTable:
        """Return the report's table of the ranges."""
        rows = [
            [key, _describe_range(parameter_range)] for key, parameter_range in self.ranges.items()
        ]
        caption = "A share of the points is no probability: it depends on these ranges."
        if self.fixed_keys:
            caption += f" Held as the scenario sets them: {', '.join(self.fixed_keys)}."
        return TextTable("", ["Assumption", "Range"], rows, caption, labels=2)

    def _add_default_ranges(self) -> None:
        """Add each of `DEFAULT_RANGES` to `ranges`, or else its key to `fixed_keys`."""
        explicit_settings = self._scenario.model_dump(exclude_unset=True)
        for key, parameter_range in DEFAULT_RANGES.items():
            is_network = key.startswith("agents.network")
            if (
                is_key_set(explicit_settings, "agents.network" if is_network else key)
                or (is_network and self._scenario.agents.belief.shared)
                or (key == "decision_maker.noise" and self._scenario.decision_maker.thresholds)
            ):
                self.fixed_keys.append(key)
            else:
                protected = self._context.groups[self._context.protected]
                self.ranges[f"{key}.{protected}" if key == COST_FACTOR_KEY else key] = (
                    parameter_range
                )
        if not self.ranges:
            raise InputError(
                "missing, and the scenario sets every key that would vary.",
                key="uncertain",
                hint="Give some ranges, as in `uncertain: {agents.cost.weight: {loguniform: [1, "
                "16]}}`.",
            )

    def _validate_range(self, key: str) -> bool:
        """Validate the extremes of `key`'s range, and return whether samples must be rounded."""
        if any(
            f"{key}.".startswith(f"{prefix}.")
            for prefix in (*UNSWEEPABLE_KEYS, "regimes", "replicates")
        ):
            raise InputError(f"{key!r} cannot vary.", key="uncertain")
        scenarios = [self.build_scenario({key: value}) for value in self.ranges[key].extremes]
        validated_value = reduce(_get_child, key.split("."), scenarios[0].model_dump())
        return not self.ranges[key].values and type(validated_value) is int


def describe_key(key: str) -> str:
    """Return the phrase for a scenario key in a report, or else `key` itself."""
    if key.startswith(f"{COST_FACTOR_KEY}."):
        return f"the cost factor for group {key.removeprefix(f'{COST_FACTOR_KEY}.')!r}"
    return KEY_DESCRIPTIONS.get(key, key)


def _get_child(section: Any, part: str) -> Any:
    """Return the entry `part` of `section`, or None if it has none."""
    return section.get(part) if isinstance(section, dict) else None


def _describe_range(parameter_range: ParameterRange) -> str:
    """Return the values or the bounds of `parameter_range` as text."""
    if parameter_range.values:
        return ", ".join(str(format_label(value)) for value in parameter_range.values)
    return "{:g} to {:g}".format(*parameter_range.extremes) + ", evenly on a log scale" * bool(
        parameter_range.loguniform
    )
