"""The scheduler, which queues stages and runs them in as few passes over the agents as it can.

All queued stages run as one launch when statistics are needed, or as soon as anyone accesses a
column. So code that replaces one step of a round sees the earlier steps done, and the stages on
either side of it are still fused.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairveil.agents.engine import layout
from fairveil.agents.engine.backend import Backend, Launch
from fairveil.agents.engine.callbacks import UserCallbacks
from fairveil.agents.engine.dtypes import TILE, Column
from fairveil.agents.engine.rng import RoundKey
from fairveil.agents.engine.stage import (
    PARAMETER_NAMES,
    Argument,
    ArgumentKind,
    Stage,
    list_arguments,
)
from fairveil.agents.parameters import RoundParameters
from fairveil.agents.state import FIELDS, AgentState
from fairveil.agents.statistics import Statistics, compute_layout
from fairveil.agents.versions import Versions, cache_on

TABLE_KINDS = (ArgumentKind.TABLE, ArgumentKind.GROUP_ROW, ArgumentKind.CONSTANT)


class StageScheduler:
    """The agents' state and the round's parameters, with the queue of stages to run on them.

    `versions` has an entry for each column, for "parameters", for "buffers" (which changes when an
    array is replaced), and for "COLUMN on host" (which only writes outside the kernel change).
    """

    def __init__(
        self, backend: Backend, group_sizes: NDArray[np.int64], parameters: RoundParameters
    ) -> None:
        self.backend, self.versions, self._parameters = backend, Versions(), parameters
        self.state = AgentState(backend, group_sizes, len(parameters.believed))
        self.callbacks = UserCallbacks.from_functions(parameters.policy, parameters.update)
        self.callbacks.validate_calls(parameters.believed[:, 0])
        self.key: RoundKey = (0, 0)
        self.fallback_stages: tuple[Stage, ...] = ()  # enqueued before any other work, if still set
        self.after_launch: Callable[[], None] | None = None  # called once, after the next launch
        self._queue: tuple[Stage, ...] = ()
        self._tiles = _build_tiles(group_sizes)
        group_bounds = self._tiles[:, layout.GROUP].searchsorted(np.arange(len(group_sizes) + 1))
        self._statistic_bounds = backend.parts_per_tile * group_bounds
        self._parameter_names = list(PARAMETER_NAMES)
        self._parameter_table = backend.xp.zeros((len(PARAMETER_NAMES), len(group_sizes)), "f4")
        self._table_inputs: tuple[str, ...] = ("parameters", "buffers")
        self._tables: dict[str, Callable[[], Any]] = {
            "tiles": self._get_device_tiles,
            "agent_count": partial(np.int64, self.state.size),  # it scales indices past 2**31
            "candidate_count": self._get_candidate_count,
            "candidate_thresholds": self._get_candidate_thresholds,
        }

    @property
    def parameters(self) -> RoundParameters:
        """The parameters of stages that are enqueued now. New candidates start with no belief."""
        return self._parameters

    @parameters.setter
    def parameters(self, parameters: RoundParameters) -> None:
        self.flush()
        if new_count := len(parameters.believed) - self.state.candidate_count:
            self.state.add_candidates(new_count)
            self.versions.mark_changed("buffers", "candidates")
        self._parameters = parameters
        self.versions.mark_changed("parameters")

    def register_tables(self, inputs: tuple[str, ...], **getters: Callable[[], Any]) -> None:
        """Register the sources of stages' `Table`, `GroupRow` and `Constant` arguments.

        A getter is called only if a stage needs it, and again after any of `inputs` has changed.
        """
        self._tables |= getters
        self._table_inputs += inputs

    def enqueue(self, *stages: Stage) -> None:
        """Append `stages` to the queue, and invalidate whatever depends on their outputs."""
        stages, self.fallback_stages = self.fallback_stages + stages, ()
        self._queue += stages
        outputs = _describe_stages(stages).outputs
        self._allocate_columns(*outputs)
        self.versions.mark_changed(*outputs)

    def enqueue_if_stale(self, *stages: Stage) -> None:
        """Enqueue `stages`, unless none of their columns and tables has changed since they were."""
        summary = _describe_stages(stages)
        self.versions.get_cached(
            summary.key, summary.columns + self._table_inputs, self.enqueue, *stages
        )

    def flush(self) -> None:
        """Run the queued stages."""
        if self.fallback_stages:
            self.enqueue()
        if stages := self._queue:
            self._queue = ()
            self.launch_stages(stages)
        if callback := self.after_launch:
            self.after_launch = None
            callback()

    def launch_stages(self, stages: tuple[Stage, ...], tiles: range | None = None) -> None:
        """Run `stages` now on `tiles`, or on all, bypassing the queue and the versions."""
        self._update_parameter_table()
        launches = self.versions.get_cached("launches", ("buffers",), _LaunchCache)
        snapshot = self.versions.get_snapshot(*self._table_inputs)
        if (entry := launches.get(stages)) is None or entry[0] != snapshot:
            entry = launches[stages] = snapshot, self._prepare_launch(stages, entry and entry[1])
        entry[1](tiles or range(len(self._tiles)), self.key)

    def evaluate_stages(self, stages: tuple[Stage, ...], agent: int) -> dict[str, Any]:
        """Return what `stages` would write for `agent`. Only its tile runs, and is restored."""
        self.flush()
        tile = int(self._tiles[:, layout.FIRST_AGENT].searchsorted(agent, "right")) - 1
        agents = slice(start := self._tiles[tile, layout.FIRST_AGENT], start + TILE)
        arrays = self.state.arrays
        saved = {name: arrays[name][agents].copy() for stage in stages for name in stage.outputs}
        self.launch_stages(stages, range(tile, tile + 1))
        results = {name: arrays[name][agent].copy() for name in saved}
        for name, values in saved.items():
            arrays[name][agents] = values
        return results

    def collect_statistics(self) -> Statistics:
        """Run the queued stages, and return each group's sums."""
        self.flush()
        table, fields = self._get_statistics_table()
        return Statistics(self.backend.sum_by_group(table, self._statistic_bounds), fields)

    def read_column(self, name: str, agents: Any = slice(None)) -> NDArray[Any]:
        """Return the current values of `agents` on the host. The caller must not modify them."""
        self.flush()
        return self.state.read_column(name, agents)

    def get_array(self, name: str) -> Column:
        """Return a current, allocated column on the device. The caller must not modify it."""
        self.flush()
        return self.state.arrays[name]

    def get_writable(self, name: str) -> Column:
        """Return a current column on the device, and invalidate whatever depends on it."""
        self.flush()
        self._allocate_columns(name)
        self.versions.mark_changed(name, f"{name} on host")
        return self.state.arrays[name].view(FIELDS[name].dtype)

    def replace_column(self, name: str, array: Column) -> None:
        """Make `array` the column `name`, and leave the previous array unchanged."""
        self.flush()
        self.state.arrays[name] = array
        self.versions.mark_changed(name, "buffers")

    @cache_on("cost")
    def get_cost_range(self) -> tuple[float, float]:
        """Return the lowest and the highest factor that any agent has on its group's cost."""
        costs = self.state.arrays.get("cost")
        return (1.0, 1.0) if costs is None else (float(costs.min()), float(costs.max()))

    def _allocate_columns(self, *names: str) -> None:
        """Allocate those of the columns `names` that still hold only their default."""
        for name in names:
            if name not in self.state.arrays:
                self.state.allocate_column(name)
                self.versions.mark_changed("buffers")

    def _prepare_launch(self, stages: tuple[Stage, ...], previous: Launch | None) -> Launch:
        """Return `stages`, compiled and bound to the current arrays.

        `previous` is bound to the same columns. If it can be updated, only its tables are replaced.
        """
        if previous and (update_values := getattr(previous, "update_values", None)):
            update_values(self._resolve_arguments(_describe_stages(stages).tables))
            return previous
        values = self._resolve_arguments(list_arguments(stages))
        callbacks = self.callbacks.select_for_stages(stages)
        try:
            return self.backend.prepare_launch(stages, values, callbacks)
        except Exception as error:  # the two compilers raise many types
            if callbacks.replacements:
                raise callbacks.create_compile_error(error) from error
            raise

    def _resolve_arguments(self, arguments: tuple[Argument, ...]) -> dict[str, Any]:
        """Return the values of `arguments` and of their strides, by kernel parameter."""
        values = {}
        for argument in arguments:
            values[argument.name], stride = self._resolve_argument(argument)
            if argument.has_stride:
                values[f"{argument.name}_stride"] = stride
        return values

    def _resolve_argument(self, argument: Argument) -> tuple[Any, int]:
        """Return the array or integer that `argument` names, and its stride if it has one."""
        kind, name = argument.kind, argument.source
        if kind is ArgumentKind.COLUMN:
            return self.state.get_kernel_column(name)
        if kind is ArgumentKind.PARAMETER:
            return self._parameter_table[self._parameter_names.index(name)], 0
        if kind is ArgumentKind.SUM:
            table, fields = self._get_statistics_table()
            return table.ravel()[getattr(fields[name], "start", fields[name]) :], table.shape[1]
        value = self._tables[name]()
        return value, value.size // len(value) if kind is ArgumentKind.GROUP_ROW else 0

    @cache_on("parameters")
    def _update_parameter_table(self) -> None:
        """Write each parameter that any stage declares to its row, which has an entry per group."""
        table = np.empty(self._parameter_table.shape, "f4")
        for index, name in enumerate(self._parameter_names):
            table[index] = getattr(self._parameters, name)
        self._parameter_table[...] = self.backend.xp.asarray(table)

    @cache_on("candidates")
    def _get_statistics_table(self) -> tuple[Column, dict[str, int | slice]]:
        """Return the table of part × statistic that stages write to, and its layout."""
        fields, width = compute_layout(self.state.candidate_count)
        return self.backend.xp.zeros((self._statistic_bounds[-1], width), "f4"), fields

    @cache_on()
    def _get_device_tiles(self) -> Column:
        """Return the table of tiles on the device."""
        return self.backend.xp.asarray(self._tiles)

    def _get_candidate_count(self) -> int:
        """Return the number of mechanisms that agents have beliefs about."""
        return self.state.candidate_count

    @cache_on("parameters")
    def _get_candidate_thresholds(self) -> Column:
        """Return the thresholds on the device, as group × candidate."""
        return self.backend.xp.asarray(self._parameters.candidate_thresholds)


class _LaunchCache(dict[tuple[Stage, ...], tuple[tuple[int, ...], Launch]]):
    """Launches by their stages, each with the versions of the tables that it is bound to."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Make a copy start empty, since a launch holds the addresses of the original's arrays."""
        return type(self), ()


class _StageSummary(NamedTuple):
    """A picklable key for a sequence of stages, with the columns and tables that they use."""

    key: str
    columns: tuple[str, ...]
    outputs: tuple[str, ...]
    tables: tuple[Argument, ...]  # the arguments that come from `register_tables`


@cache
def _describe_stages(stages: tuple[Stage, ...]) -> _StageSummary:
    """Return the summary of `stages`."""
    return _StageSummary(
        " ".join(stage.function.__name__ for stage in stages),
        tuple(dict.fromkeys(name for stage in stages for name in stage.columns)),
        tuple(dict.fromkeys(name for stage in stages for name in stage.outputs)),
        tuple(argument for argument in list_arguments(stages) if argument.kind in TABLE_KINDS),
    )


def _build_tiles(group_sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return each tile's first agent, agent count and group. No tile spans two groups."""
    ends = np.cumsum(group_sizes)
    starts = np.concatenate(
        [np.arange(end - size, end, TILE) for size, end in zip(group_sizes, ends, strict=True)]
    )
    groups = ends.searchsorted(starts, "right")
    return np.stack([starts, np.minimum(TILE, ends[groups] - starts), groups], 1, dtype=np.int64)
