"""Submitted exposures under constrained actions, which can change the amount at risk."""

from fairveil.agents.actions.constrained.best_response import FRONTIER_FIELDS, START
from fairveil.agents.actions.constrained.state_index import FeatureStateIndex
from fairveil.agents.engine.dtypes import ROW, Column, i64
from fairveil.agents.engine.primitives import lanes
from fairveil.agents.engine.stage import Input, Table, declare_stage
from fairveil.agents.stages.economics import EXPOSURE_ROW
from fairveil.agents.versions import cache_on


@declare_stage
def fill_submitted_exposures(
    count: int,
    scratch: Column,
    state_index: Input,
    action_index: Input,
    frontiers: Table,
    state_exposures: Table,
    exposure_changes: Table,
) -> None:
    """Fill `EXPOSURE_ROW` with each agent's exposure after its action."""
    for i in lanes(count):
        state = i64(state_index[i])
        action = i64(frontiers[FRONTIER_FIELDS * state + START]) + action_index[i]
        scratch[EXPOSURE_ROW * ROW + i] = state_exposures[state] + exposure_changes[action]


class ExposureTables:
    """The tables that `fill_submitted_exposures` reads, for the current states of `index`."""

    def __init__(self, index: FeatureStateIndex) -> None:
        self._index, self.versions = index, index.versions

    def register_tables(self) -> None:
        """Make the tables available to the stages of the index's scheduler."""
        self._index.scheduler.register_tables(
            ("states",),
            state_exposures=self._get_state_exposures,
            exposure_changes=self._get_exposure_changes,
        )

    @cache_on("states")
    def _get_state_exposures(self) -> Column:
        """Return each state's exposure on the device."""
        return self._index.scheduler.backend.xp.asarray(self._index.states.exposures)

    @cache_on("states")
    def _get_exposure_changes(self) -> Column:
        """Return each action's change in exposure on the device."""
        return self._index.scheduler.backend.xp.asarray(self._index.states.exposure_changes)
