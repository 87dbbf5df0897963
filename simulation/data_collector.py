"""The model's `datacollector`, from which Mesa's tools read its measures."""

from typing import Any

import mesa

from fairveil.simulation.results.history import History


class HistoryCollector(mesa.DataCollector):
    """A Mesa collector with the measures of every round, from round 0 on.

    They are computed from `history` when they are read, so collecting adds nothing to a step.
    """

    def __init__(self, history: History) -> None:
        self._history, self._round_count, self._columns = history, 0, dict[str, list[Any]]()
        super().__init__()

    def collect(self, model: mesa.Model) -> None:
        """Do nothing, since the collector is always up to date."""

    def _get_columns(self) -> dict[str, list[Any]]:
        """Return each measure by round, recomputing them if the history has grown."""
        if self._round_count != len(self._history):
            measures = {
                name: values.tolist() for name, values in self._history.compute_measures().items()
            }
            self._round_count = len(self._history)
            self._columns = {"round": list(range(self._round_count))} | measures
        return self._columns

    # Mesa's constructor assigns to these attributes, so they have setters that do nothing.
    model_vars = model_reporters = property(_get_columns, lambda self, _: None)
    _collection_steps = property(lambda self: self._get_columns()["round"], lambda self, _: None)
