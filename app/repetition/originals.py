"""A saved run or audit as the source of the settings that repeat it."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, ClassVar, Self

import pandas as pd

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.thresholds.selection_rate import FREE
from fairveil.repetition.comparison import compare_numbers, describe_changes
from fairveil.scenarios.datasets import DATASETS
from fairveil.scenarios.loader import (
    BUNDLED_DIRECTORY,
    BUNDLED_SCENARIOS,
    load_scenario,
    merge_settings,
)
from fairveil.scenarios.schema.decision_maker import LEARNERS, SCORER_KEY
from fairveil.scenarios.schema.population import PopulationSettings
from fairveil.scenarios.schema.scenario import Scenario
from fairveil.simulation.results.io import RECORD_FILES
from fairveil.simulation.results.run_tables import KEY_COLUMNS, TABLE_NAMES

PLACEHOLDER_PATTERN = re.compile("<.+>")
FILE_FIELDS = ("file", "scorer", "edges")
COST_KEYS = ("false_positive_cost", "false_negative_cost")
# What a release did before it had these keys. Its records lack them.
IMPLIED_TABLE_SETTINGS: dict[str, Any] = {"derived": {}, "unknown_groups": [], "smallest_group": 0}


@dataclass(frozen=True)
class OriginalResult:
    """The saved `result` in `directory`, which is to be repeated."""

    RECORD_FILE: ClassVar[str]
    KEY_COLUMNS: ClassVar[Collection[str]]
    TABLE_NAMES: ClassVar[Collection[str]]

    directory: Path
    result: Any

    @classmethod
    def from_source(cls, source: Any, load: Callable[[Path], Any]) -> Self | None:
        """Load the result whose directory or record file is `source`, or return None if it is not.

        A bundled name takes precedence over a directory, which can be given as `./name`.
        """
        if not isinstance(source, str | os.PathLike):
            return None
        if isinstance(source, str) and source.lower() in {*BUNDLED_SCENARIOS, *DATASETS}:
            return None
        path = Path(source).expanduser()
        directory = path.parent if path.name in RECORD_FILES and path.is_file() else path
        if not directory.is_dir():
            return None
        if (directory / cls.RECORD_FILE).exists():
            return cls(directory, load(directory))
        kinds = [kind for name, kind in RECORD_FILES.items() if (directory / name).exists()]
        raise InputError(
            f"{directory} holds {kinds[0] if kinds else 'no result'}, and only "
            f"{RECORD_FILES[cls.RECORD_FILE]} can be repeated here.",
            hint="'fairveil run' repeats a directory with run.json, and 'fairveil audit' one with "
            "audit.json.",
        )

    def add_comparison(self, repeated: Any, overrides: Mapping[str, Any]) -> None:
        """Add the entry `repetition` to the record of `repeated`, which ran with `overrides`."""
        key_columns = [*self.KEY_COLUMNS, *self.result.record.get("swept", ())]
        repeated.record["repetition"] = {
            "original_date": self.result.record.get("date"),
            "overrides": [key for key, value in overrides.items() if value is not None],
            **describe_changes(self.result.record, repeated.record),
            **compare_numbers(
                self._get_tables(self.result), self._get_tables(repeated), key_columns
            ),
        }

    def _get_tables(self, result: Any) -> dict[str, pd.DataFrame]:
        """Return the tables of `result` that have rows, by attribute name."""
        tables = {name: getattr(result, name) for name in self.TABLE_NAMES}
        return {name: table for name, table in tables.items() if table is not None and len(table)}

    def _raise_problems(self, problems: list[str]) -> None:
        """Raise one `InputError` that lists `problems`, if there are any."""
        if problems:
            raise InputError(f"{self.directory} cannot be repeated as it is. {' '.join(problems)}")


class OriginalRun(OriginalResult):
    """A saved run or sweep."""

    RECORD_FILE = "run.json"
    KEY_COLUMNS = (*KEY_COLUMNS, "group", "agent")
    TABLE_NAMES = TABLE_NAMES

    def build_scenario(self, changes: Mapping[str, Any], has_subclass: bool = False) -> Scenario:
        """Return the stored scenario with `changes`. An input that is gone is an `InputError`."""
        record = self.result.record
        stored = dict(record["scenario"])
        stored["decision_maker"] = _relocate_model(_upgrade_objective(stored["decision_maker"]))
        stored["agents"] = {"moves": "free"} | stored["agents"]
        if not stored["population"].get("gaussian"):
            stored["population"] = IMPLIED_TABLE_SETTINGS | stored["population"]
        settings = merge_settings(stored, changes)
        problems = []
        population = settings.get("population")
        if isinstance(population, dict) and all(
            population.get(key) is None for key in PopulationSettings.SOURCE_KEYS
        ):
            problems.append(
                "Its table was a DataFrame or an upload: give it as a file with "
                "--set population.file=PATH, or in Python as data=frame."
            )
        for key, value in _iter_lost_inputs(settings):
            setting = key.removeprefix("sweep.")
            is_file = setting.rpartition(".")[2] in FILE_FIELDS
            in_python = f"fairveil.run(directory, **{{{key!r}: ...}})"
            syntax = f"--set {key}=PATH, or in Python with {in_python}" if is_file else in_python
            problems.append(f"{_describe_loss(value)}: give it again with {syntax}.")
        if "model" in record and not has_subclass:
            problems.append(
                f"It simulated the subclass {record['model']}: give that again with "
                "fairveil.run(directory, model=...)."
            )
        self._raise_problems(problems)
        return load_scenario(settings)


class OriginalAudit(OriginalResult):
    """A saved audit."""

    RECORD_FILE = "audit.json"
    KEY_COLUMNS = ("method", "by", "class", "group", "metric", "measure", "kind", "driver")
    TABLE_NAMES = ("metrics", "groups", "classes", "drivers")

    def build_options(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Return the stored options under `overrides`. An input that is gone is an `InputError`."""
        stored = _relocate_model(_upgrade_objective(self.result.record["settings"]))
        stored = IMPLIED_TABLE_SETTINGS | stored
        source_keys = {"file", "dataset", "data"}
        if source_keys & overrides.keys():
            stored = {key: value for key, value in stored.items() if key not in source_keys}
        options = {
            key: value for key, value in (stored | dict(overrides)).items() if value is not None
        }
        problems = [
            f"{_describe_loss(value)}: give it again with "
            f"{SCORER_KEY if key == 'scorer' else f'population.{key}'}."
            for key, value in _iter_lost_inputs({key: options.get(key) for key in FILE_FIELDS})
        ]
        if source_keys.isdisjoint(options):
            problems.append(
                "Its table was a DataFrame or an upload: give its path as population.file, or in "
                "Python the table as data=frame."
            )
        self._raise_problems(problems)
        return options


def _upgrade_objective(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored `settings` with the selection rate and costs that their release implied."""
    if "acceptance" in settings:
        return dict(settings)
    default_costs = {key: None for key in COST_KEYS if settings.get(key) == 1}
    return {**settings, **default_costs, "acceptance": FREE}


def _relocate_model(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with a bundled scenario's model at its path in this installation."""
    path = PureWindowsPath(settings.get("scorer") or "")  # which splits at either separator
    if path.parts[-3:-1] != BUNDLED_DIRECTORY.parts[-2:]:
        return settings
    return settings | {"scorer": str(BUNDLED_DIRECTORY / path.name)}


def _iter_lost_inputs(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the value of each placeholder and missing file in `settings`."""
    for name, setting in settings.items():
        key = f"{prefix}{name}"
        if isinstance(setting, Mapping):
            yield from _iter_lost_inputs(setting, f"{key}.")
            continue
        is_file = key.rpartition(".")[2] in FILE_FIELDS
        may_be_object = not key.startswith(("population.", "description"))
        for value in setting if prefix == "sweep." and isinstance(setting, list) else [setting]:
            if not isinstance(value, str) or value.strip().lower() in LEARNERS:
                continue
            if (may_be_object and PLACEHOLDER_PATTERN.fullmatch(value)) or (
                is_file and not Path(value).expanduser().is_file()
            ):
                yield key, value


def _describe_loss(value: str) -> str:
    """Return why the stored `value`, a placeholder or a path, cannot be used."""
    if PLACEHOLDER_PATTERN.fullmatch(value):
        return f"{value} was given from Python"
    return f"There is no file {value!r}"
