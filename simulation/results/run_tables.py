"""A run's tables and record, with access to sweep cells and means over rounds."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.notes import deserialize_notes
from fairveil.scenarios.names import resolve_name
from fairveil.scenarios.sweep import format_label
from fairveil.simulation.results.record import FailureRecord, RunRecord

Period = Literal["last", "mean"]

FORMAT_VERSION = 4
TABLE_NAMES = ("rounds", "groups", "agents", "resampled_rounds", "resampled_groups")
KEY_COLUMNS = ["regime", "replicate", "round"]
OPTIONAL_COLUMN_PATTERN = "^(belief_.*|threshold_shift|score_change|profit|newcomer)$"


@dataclass(frozen=True, repr=False, eq=False)
class RunTables:
    """The tables and the record of a run. `Results` documents the attributes."""

    rounds: pd.DataFrame
    groups: pd.DataFrame
    record: RunRecord
    agents: pd.DataFrame | None = None
    resampled_rounds: pd.DataFrame | None = None
    resampled_groups: pd.DataFrame | None = None

    @property
    def regimes(self) -> list[str]:
        """The names of the regimes that were run, in the order of the tables."""
        return self.rounds["regime"].unique().tolist()

    @property
    def swept(self) -> dict[str, list[Any]]:
        """The values of each swept key, as they appear in the tables. Empty without a sweep."""
        return self.record.get("swept", {})

    @property
    def measures(self) -> list[str]:
        """The names of the columns of ``rounds`` that hold measures."""
        return [name for name in self.rounds if name not in KEY_COLUMNS and name not in self.swept]

    @property
    def notes(self) -> list[str]:
        """The notes on what the run excluded, assumed or relaxed, with warnings first."""
        return deserialize_notes(self.record)

    @property
    def failures(self) -> list[FailureRecord]:
        """The failed cells of a sweep, as dicts of ``values``, ``message`` and ``bad_input``."""
        return self.record.get("failures", [])

    def cells(self) -> Iterator[tuple[dict[str, Any], Self]]:
        """Iterate over the finished cells of a sweep.

        Yields
        ------
        values : dict
            The cell's value for each swept key.
        result : Result
            The cell's results, as those of a run without a sweep.
        """
        keys = list(self.swept)
        tables = {name: getattr(self, name) for name in TABLE_NAMES}
        row_indices = {
            name: table.groupby(keys).indices
            for name, table in tables.items()
            if table is not None and keys
        }
        for cell in self.record.get("cells", []):
            values = tuple(cell["values"].values())
            cell_key = values if keys[1:] else values[0]
            cell_tables: dict[str, Any] = {
                name: _drop_sweep_columns(tables[name].take(indices[cell_key]), keys)
                if cell_key in indices
                else None
                for name, indices in row_indices.items()
            }
            record = {
                "format_version": self.record["format_version"],
                "versions": self.record["versions"],
                **{key: value for key, value in cell.items() if key != "values"},
            }
            yield cell["values"], replace(self, record=cast(RunRecord, record), **cell_tables)

    def at(self, values: Mapping[str, Any]) -> Self:
        """Select one cell of a sweep.

        Parameters
        ----------
        values : mapping
            A value for each swept key.

        Returns
        -------
        Result
            The cell's results, as those of a run without a sweep.

        Raises
        ------
        InputError
            If a key is missing or is not swept, or if no finished cell has these values.
        """
        requested = {
            resolve_name(key, self.swept, "at", "swept key"): format_label(value)
            for key, value in values.items()
        }
        if missing_keys := [key for key in self.swept if key not in requested]:
            raise InputError(f"give a value for {format_list(missing_keys)} too.", key="at")
        for cell in self.record.get("cells", []):
            if all(
                requested.get(key) == label or str(requested.get(key)) == label
                for key, label in cell["values"].items()
            ):
                return next(replace(self, record=self.record | {"cells": [cell]}).cells())[1]
        raise InputError(
            f"no finished cell has these values of {format_list(self.swept)}.", key="at"
        )

    def summary(self, over: Period = "last") -> pd.DataFrame:
        """Return the mean of each measure over the replicates.

        Parameters
        ----------
        over : {"last", "mean"}, default "last"
            Use the last round, or the mean over rounds 1 on.

        Returns
        -------
        pandas.DataFrame
            Indexed by any swept keys and ``regime``, with a column for each of ``measures``. A
            measure that is undefined in any of the selected rounds is NaN.
        """
        means = average_by(self.by_replicate(over), [*self.swept, "regime"])
        return means.rename_axis(columns="last round" if over == "last" else "mean over rounds")

    def by_replicate(self, over: Period = "last") -> pd.DataFrame:
        """Return each measure in each replicate.

        Parameters
        ----------
        over : {"last", "mean"}, default "last"
            Use the last round, or the mean over rounds 1 on.

        Returns
        -------
        pandas.DataFrame
            Indexed by any swept keys, ``regime`` and ``replicate``, with a column for each of
            ``measures``.
        """
        keys = [*self.swept, "regime", "replicate"]
        return average_by(
            self._select_rounds(self.rounds, over).set_index(keys)[self.measures], keys
        )

    def moves(self) -> pd.DataFrame:
        """Return how the features that agents submitted in the last round differ from their rows.

        Returns
        -------
        pandas.DataFrame
            Indexed by any swept keys, ``regime``, ``group`` and ``feature``, where the feature
            ``""`` stands for any. ``share`` is the share of the group that changed the feature.
            ``low``, ``median`` and ``high`` are the quartiles of the changes in a numeric feature,
            and ``commonest`` is the most frequent change in a categorical one.
        """
        if self.swept:
            return self._map_cells(lambda cell: cell.moves())
        columns = ["regime", "group", "feature", "share", "low", "median", "high", "commonest"]
        return pd.DataFrame(self.record.get("moves", []), columns=columns).set_index(columns[:3])

    def people(self) -> pd.DataFrame:
        """Return the size of each group, and whether it enters the gaps.

        Returns
        -------
        pandas.DataFrame
            Indexed by any swept keys and the group's name. ``people`` is its number of individuals
            and ``effective`` its effective sample size. ``compared`` is whether it enters the gaps,
            and ``unknown`` is whether it stands for individuals whose group is not known.
        """
        if self.swept:
            return self._map_cells(lambda cell: cell.people())
        groups = self.record["groups"].values()
        # Older formats lack these keys: they compared every group, and counted distinct rows.
        columns = {
            "people": [group.get("people", group["distinct"]) for group in groups],
            "effective": [group.get("effective", group["distinct"]) for group in groups],
            "compared": [group.get("compared", True) for group in groups],
            "unknown": [group.get("unknown", False) for group in groups],
        }
        return pd.DataFrame(columns, list(self.record["groups"]))

    def get_trajectories(
        self, regime: str, measure: str, group: str | None = None
    ) -> NDArray[np.float64]:
        """Return one measure in each replicate and round.

        Parameters
        ----------
        regime : str
            The name of the regime.
        measure : str
            A column of ``rounds``, or of ``groups`` if `group` is given.
        group : str, optional
            The name of a group. By default, the measure is that of all agents.

        Returns
        -------
        numpy.ndarray of shape (replicates, rounds + 1)
            The values from round 0 on.
        """
        table = self.rounds if group is None else self.groups
        mask = table["regime"].array == regime
        if group is not None:
            mask = mask & (table["group"].array == group)
        replicates, rounds, values = (
            table[name].to_numpy()[mask] for name in (*KEY_COLUMNS[1:], measure)
        )
        return values[np.lexsort((rounds, replicates))].reshape(replicates.max() + 1, -1)

    def _map_cells(self, compute_table: Callable[[Self], Any]) -> Any:
        """Concatenate `compute_table` of each cell, with the swept keys as outer index levels."""
        tables = {tuple(values.values()): compute_table(cell) for values, cell in self.cells()}
        return pd.concat(tables, names=list(self.swept))

    def _select_rounds(self, table: pd.DataFrame, over: Period) -> pd.DataFrame:
        """Return the rows of `table` in the last round, or in rounds 1 on if `over` is "mean"."""
        if over not in ("last", "mean"):
            raise InputError(f"give 'last' or 'mean', not {over!r}.", key="over")
        rounds = table["round"]
        if over == "mean":
            return table[rounds >= 1]
        if self.swept:
            return table[rounds == table.groupby(list(self.swept))["round"].transform("max")]
        return table[rounds == rounds.max()]


def average_by(table: pd.DataFrame, levels: list[str]) -> pd.DataFrame:
    """Return the means of `table` by index `levels`. A mean is NaN if any of its values is."""
    return table.groupby(levels, sort=False).mean(skipna=False)


def _drop_sweep_columns(rows: pd.DataFrame, swept_keys: list[str]) -> pd.DataFrame:
    """Drop `swept_keys` from one cell's `rows`, and the columns that only other cells fill."""
    empty_columns = [
        name for name in rows.filter(regex=OPTIONAL_COLUMN_PATTERN) if rows[name].isna().all()
    ]
    unused_columns = [*swept_keys, *empty_columns, *(f"mover_{name}" for name in empty_columns)]
    return rows.drop(columns=unused_columns, errors="ignore").reset_index(drop=True)
