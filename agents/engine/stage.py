"""Stage declarations, and the kernel source that is generated from them.

A stage is a portable function (see `primitives.py`) that processes one tile of agents. Each of its
parameters is either named in `TILE_ARGUMENTS`, or has one of the annotations below and receives
the column, round parameter, table or statistic of the same name.
"""

import inspect
import linecache
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import cache, cached_property
from typing import Annotated, Any, Self

from fairveil.agents.engine import layout, primitives
from fairveil.agents.engine.dtypes import ROW


class ArgumentKind(StrEnum):
    """Where an argument's value comes from."""

    COLUMN = auto()
    PARAMETER = auto()
    GROUP_ROW = auto()
    TABLE = auto()
    CONSTANT = auto()
    SUM = auto()


Input = Annotated[Any, ArgumentKind.COLUMN]  # the tile's entries of a column, read only
Output = Annotated[Any, ArgumentKind.COLUMN, "written"]  # the same, but the stage may write them
Parameter = Annotated[Any, ArgumentKind.PARAMETER]  # a float32 of `RoundParameters`
GroupRow = Annotated[Any, ArgumentKind.GROUP_ROW]  # the group's row of a registered table
Table = Annotated[Any, ArgumentKind.TABLE]  # a registered array or integer
Constant = Annotated[int, ArgumentKind.CONSTANT]  # a registered integer that a GPU compiles in
Sum = Annotated[Any, ArgumentKind.SUM]  # a statistic: write the tile's total at index 0
CandidateSums = Annotated[Any, ArgumentKind.SUM, "per candidate"]  # one total per candidate

# The tile's number of agents, the index of its first, the round's random key, and temporary memory:
# `layout.SCRATCH_ROWS` rows that are `ROW` apart, and another row for each candidate. A stage can
# read what an earlier one of the same `enqueue` call left there.
TILE_ARGUMENTS = ("count", "first_agent", "low_key", "high_key", "scratch", "candidate_rows")
EXPRESSIONS = {
    ArgumentKind.COLUMN: "at({0}, first_agent * {0}_stride)",
    ArgumentKind.PARAMETER: "{0}[group]",
    ArgumentKind.GROUP_ROW: "at({0}, group * {0}_stride)",
    ArgumentKind.TABLE: "{0}",
    ArgumentKind.CONSTANT: "{0}",
    ArgumentKind.SUM: "at({0}, part * {0}_stride)",
}
TEMPLATE = """def {name}(tile, part, first_lane, count, scratch, low_key, high_key, {parameters}):
    entry = at(table_tiles, tile * layout.TILE_FIELDS)
    first_agent = entry[layout.FIRST_AGENT] + first_lane
    group = entry[layout.GROUP]
    candidate_rows = at(scratch, layout.SCRATCH_ROWS * ROW)
"""

PARAMETER_NAMES: dict[str, None] = {}  # an ordered set, over all stages
STATISTICS: dict[str, bool] = {}  # by name: whether it has a total for each candidate


@dataclass(frozen=True)
class Argument:
    """A value that a kernel takes from the scheduler."""

    kind: ArgumentKind
    source: str

    @cached_property
    def name(self) -> str:
        """Its name in the generated source."""
        return f"{self.kind}_{self.source}"

    @cached_property
    def has_stride(self) -> bool:
        """Whether the generated source also takes `NAME_stride`, in elements."""
        return "_stride" in EXPRESSIONS[self.kind]


@dataclass(frozen=True, eq=False)
class Stage:
    """A portable function, with the source of each argument. `declare_stage` creates one."""

    function: Callable[..., None]
    arguments: dict[str, Argument]  # by parameter name, without the `TILE_ARGUMENTS`
    written_parameters: tuple[str, ...]

    def bind_sources(self, **sources: str) -> Self:
        """Return this stage with some parameters bound to sources of other names."""
        changed = {name: replace(self.arguments[name], source=sources[name]) for name in sources}
        return replace(self, arguments=self.arguments | changed)

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The columns that it reads or writes."""
        arguments = self.arguments.values()
        return tuple(entry.source for entry in arguments if entry.kind is ArgumentKind.COLUMN)

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        """The columns that it writes."""
        return tuple(self.arguments[name].source for name in self.written_parameters)


def declare_stage(function: Callable[..., None]) -> Stage:
    """Return `function` as a stage, and register its round parameters and statistics."""
    arguments, written = {}, []
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if name in TILE_ARGUMENTS:
            continue
        kind, *options = parameter.annotation.__metadata__
        arguments[name] = Argument(kind, name)
        if kind is ArgumentKind.PARAMETER:
            PARAMETER_NAMES[name] = None
        elif kind is ArgumentKind.SUM:
            STATISTICS[name] = bool(options)
        elif options:
            written.append(name)
    return Stage(function, arguments, tuple(written))


@cache
def list_arguments(stages: tuple[Stage, ...]) -> tuple[Argument, ...]:
    """Return the distinct arguments of `stages`, after the table of tiles."""
    arguments = (argument for stage in stages for argument in stage.arguments.values())
    return tuple(dict.fromkeys([Argument(ArgumentKind.TABLE, "tiles"), *arguments]))


@cache
def list_kernel_parameters(stages: tuple[Stage, ...]) -> tuple[str, ...]:
    """Return the names of the values that the kernel of `stages` takes after `high_key`."""
    return tuple(
        argument.name + suffix
        for argument in list_arguments(stages)
        for suffix in ("", "_stride")[: 1 + argument.has_stride]
    )


def generate_kernel(stages: tuple[Stage, ...], name: str) -> Any:
    """Return a portable function called `name` that runs `stages` in order on one tile.

    The backend supplies its first arguments: the tile, the row of the statistics to write, the
    thread's first lane, the number of lanes from there on, the thread's scratch and the key.
    """
    source = TEMPLATE.format(name=name, parameters=", ".join(list_kernel_parameters(stages)))
    namespace: dict[str, Any] = {"at": primitives.at, "layout": layout, "ROW": ROW}
    for index, stage in enumerate(stages):
        namespace[f"stage_{index}"] = stage.function
        expressions = {
            parameter: EXPRESSIONS[argument.kind].format(argument.name)
            for parameter, argument in stage.arguments.items()
        }
        values = (expressions.get(key, key) for key in inspect.signature(stage.function).parameters)
        source += f"    stage_{index}({', '.join(values)})\n"
    # CuPy and debuggers read a function's source through `linecache`.
    filename = f"generated-kernel-{hash(source):x}"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    exec(compile(source, filename, "exec"), namespace := namespace | {"__name__": __name__})
    return namespace[name]
