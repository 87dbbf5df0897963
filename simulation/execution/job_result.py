"""The result or the failure of a job."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fairveil.mechanisms.errors import InputError

Job = tuple[int, int]  # the cell index and the replicate index
Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class JobResult:
    """The measurements of one replicate of one cell."""

    rounds: Arrays  # regime × round
    groups: Arrays  # regime × round × group
    facts: dict[str, Any]  # JSON values from which run.json is built
    agents: pd.DataFrame | None = None  # trajectories, if the scenario has `trace`
    resample: JobResult | None = None  # the same job on a bootstrap resample of the population

    def truncate_rounds(self, last_round: int) -> JobResult:
        """Return the result up to `last_round`, without what only the final round measures."""
        if last_round == self.rounds["cost"].shape[1] - 1:
            return self
        rounds, groups = (
            {name: values[:, : last_round + 1] for name, values in table.items()}
            for table in (self.rounds, self.groups)
        )
        refits = [refit for refit in self.facts["refits"] if refit["round"] <= last_round]
        return JobResult(
            rounds, groups, self.facts | {"refits": refits, "switches": {}, "moves": []}
        )

    def average_rounds(self) -> JobResult:
        """Return the result with two rounds: round 0, and the mean of all later rounds."""
        rounds, groups = (
            {
                name: np.stack([values[:, 0], values[:, 1:].mean(axis=1)], 1)
                for name, values in table.items()
            }
            for table in (self.rounds, self.groups)
        )
        refits = self.facts.get("refits", ())  # a resample does not record them
        return JobResult(
            rounds,
            groups,
            self.facts | {"refits": [refit for refit in refits if "failed" in refit]},
            resample=self.resample and self.resample.average_rounds(),
        )


@dataclass(frozen=True)
class JobFailure:
    """The exception that stopped a job, without its traceback, so that it can be pickled."""

    message: str
    input_error: InputError | None = None  # None unless the cause is invalid input
    is_out_of_memory: bool = False

    @classmethod
    def from_error(cls, error: BaseException) -> JobFailure:
        """Describe `error`. The message names its type unless it is an `InputError`."""
        if isinstance(error, InputError):
            return cls(str(error), InputError(error.reason, key=error.key, hint=error.hint))
        return cls(f"{type(error).__name__}: {error}", None, isinstance(error, MemoryError))

    def to_record(self) -> dict[str, Any]:
        """Return this failure's entry under `failures` in run.json, without the cell's values."""
        return {"message": self.message, "bad_input": self.input_error is not None}
