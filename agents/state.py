"""Per-agent state, stored as one array for each declared column.

The module of a stage or an action model declares the columns that only it needs. Kernel arguments,
the memory estimate and saved models all follow from the declarations.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fairveil.agents.engine.backend import Backend
from fairveil.agents.engine.dtypes import TILE, Column
from fairveil.mechanisms.typing import Indexes


@dataclass(frozen=True)
class StateField:
    """The declaration of one column.

    A column with a `default` takes no memory until it is first written. `stored_as` is its key in
    saved models, if that is not its name. `initial_of` names the column that turnover resets to it.
    """

    dtype: str
    default: float | None = None
    per_candidate: bool = False
    stored_as: str | None = None
    initial_of: str | None = None

    def allocate_array(self, xp: Any, agent_count: int, candidate_count: int) -> Column:
        """Return an array of `xp` that is filled with the default, or with zeros."""
        shape = (candidate_count, agent_count) if self.per_candidate else agent_count
        dtype = "u1" if self.dtype == "bool" else self.dtype  # which both compilers can store
        return xp.full(shape, self.default, dtype) if self.default else xp.zeros(shape, dtype)


FIELDS: dict[str, StateField] = {}


def declare_columns(**fields: StateField) -> tuple[str, ...]:
    """Register `fields` as columns of every `AgentState`, and return their names."""
    FIELDS.update(fields)
    return tuple(fields)


# Scores are in standard deviations about the training mean.
declare_columns(
    score=StateField("f4"),  # at the start of the round
    qualification=StateField("f4"),  # at the start of the round; 0 or more means qualified
    position=StateField("f4"),  # the submitted score
    move=StateField("f4"),  # position less score
    accepted=StateField("bool"),
    qualified=StateField("bool"),  # after the move
    beliefs=StateField("f4", per_candidate=True),
    cost=StateField("f4", default=1),  # a factor on the group's cost weight
)


class AgentState:
    """The columns of agents that are ordered by group, as arrays on `backend`'s device."""

    def __init__(self, backend: Backend, group_sizes: NDArray[np.int64], candidate_count: int):
        self.backend, self.group_sizes, self.size = backend, group_sizes, int(group_sizes.sum())
        self.candidate_count = candidate_count
        self.arrays = {
            name: field.allocate_array(backend.xp, self.size, candidate_count)
            for name, field in FIELDS.items()
            if field.default is None
        }

    def allocate_column(self, name: str) -> None:
        """Give every agent an entry in the column `name`, filled with its default."""
        self.arrays[name] = FIELDS[name].allocate_array(
            self.backend.xp, self.size, self.candidate_count
        )

    def add_candidates(self, count: int) -> None:
        """Append `count` rows of zeros to every per-candidate column."""
        xp = self.backend.xp
        self.candidate_count += count
        for name, array in self.arrays.items():
            if FIELDS[name].per_candidate:
                new_rows = FIELDS[name].allocate_array(xp, self.size, count)
                self.arrays[name] = xp.vstack([array, new_rows])

    def get_kernel_column(self, name: str) -> tuple[Column, int]:
        """Return a column and its stride: 0 if all tiles read one short array of the default."""
        if name in self.arrays:
            return self.arrays[name], 1
        return FIELDS[name].allocate_array(self.backend.xp, TILE, self.candidate_count), 0

    def read_column(self, name: str, agents: Any) -> NDArray[Any]:
        """Return the values of `agents` on the host. The caller must not modify them."""
        xp, field, array = self.backend.xp, FIELDS[name], self.arrays.get(name)
        if array is None:
            array = xp.broadcast_to(field.allocate_array(xp, 1, 1)[0], self.size)
        agents = xp.asarray(agents) if isinstance(agents, np.ndarray) else agents
        return self.backend.to_host(array[..., agents]).view(field.dtype)

    def get_groups(self, agents: Indexes) -> Indexes:
        """Return the group index of each of `agents`."""
        return np.cumsum(self.group_sizes).searchsorted(agents, "right")


def count_bytes_per_agent(candidate_count: int, optional_columns: Collection[str]) -> int:
    """Return the bytes that one agent takes, with `optional_columns` allocated."""
    return sum(
        np.dtype(field.dtype).itemsize * (candidate_count if field.per_candidate else 1)
        for name, field in FIELDS.items()
        if field.default is None or name in optional_columns
    )
