"""Each round's statistics, and the measures that follow from them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fairveil.agents.round import RoundRunner
from fairveil.agents.statistics import Statistics, compute_layout
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.metrics.confusion import (
    Metrics,
    build_counts,
    compute_gaps,
    compute_rates,
    safe_divide,
    split_cells,
)
from fairveil.mechanisms.typing import Bools, Floats
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.results.economics import compute_profit, has_profit

# Each statistic's key in a saved model. The two sums of beliefs share the key "tally_beliefs".
STORED_KEYS = {
    "accepted_sum": "tally_accepted",
    "qualified_sum": "tally_qualified",
    "qualified_accepted_sum": "tally_qualified_accepted",
    "moved_sum": "tally_moved",
    "cost_sum": "tally_cost",
    "burden_sum": "tally_burden",
    "burdened_sum": "tally_burdened",
    "no_recourse_sum": "tally_no_recourse",
    "score_change_sum": "tally_lasting",
    "good_exposure_sum": "tally_good_exposure",
    "bad_exposure_sum": "tally_bad_exposure",
}
BELIEF_SUMS = ("belief_sum", "mover_belief_sum")


class History:
    """The statistics of every round from 0 on. Measures are computed only when they are read."""

    def __init__(
        self, group_sizes: NDArray[np.int64], candidates: tuple[str, ...], context: ScenarioContext
    ) -> None:
        self._sizes, self._candidates = group_sizes, candidates
        self._comparison, self._scenario = context.comparison, context.scenario
        self._has_exposure = bool(context.exposure)
        self.mechanisms: list[str] = []  # the true one in each round
        self._statistics: list[Statistics] = []
        self._is_reachable: list[Bools] = []
        self._cumulative_costs: list[float] = []
        self._threshold_shifts: list[float] = []

    def __len__(self) -> int:
        return len(self._statistics)

    def record_round(
        self,
        statistics: Statistics,
        mechanism: str,
        candidates: tuple[str, ...],
        runner: RoundRunner,
    ) -> None:
        """Append the round that `runner` has just played under `mechanism`."""
        if len(candidates) > len(self._candidates):  # nobody believed in the new ones until now
            earlier, self._candidates = self._stack_statistics(slice(None)), candidates
            self._set_statistics({name: earlier[name] for name in (*STORED_KEYS, *BELIEF_SUMS)})
        previous_cost = self._cumulative_costs[-1] if self._statistics else 0.0
        self._cumulative_costs.append(previous_cost + sum(statistics["cost_sum"].tolist()))
        parameters = runner.scheduler.parameters
        self._statistics.append(statistics)
        self._is_reachable.append(parameters.is_reachable)
        self._threshold_shifts.append(runner.threshold_shift + parameters.capacity_shift)
        self.mechanisms.append(mechanism)

    def get_state(self) -> dict[str, Any]:
        """Return the history's entry in a saved model, which does not depend on the layout."""
        statistics = self._stack_statistics(slice(None))
        return {key: statistics[name] for name, key in STORED_KEYS.items()} | {
            "tally_beliefs": np.concatenate([statistics[name] for name in BELIEF_SUMS], axis=-1),
            "mechanisms": self.mechanisms,
            "candidates": self._candidates,
            "reachable": np.array(self._is_reachable),
            "cumulative_costs": np.array(self._cumulative_costs),
            "shifts": np.array(self._threshold_shifts),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restore the result of `get_state`."""
        self.mechanisms, self._candidates = state["mechanisms"], tuple(state["candidates"])
        belief_sums = zip(BELIEF_SUMS, np.split(state["tally_beliefs"], 2, axis=-1), strict=True)
        self._set_statistics(
            {name: state[key] for name, key in STORED_KEYS.items()} | dict(belief_sums)
        )
        self._is_reachable = list(state["reachable"])
        self._cumulative_costs = state["cumulative_costs"].tolist()
        self._threshold_shifts = state["shifts"].tolist()

    def compute_measures(self, rounds: slice = slice(None)) -> Metrics:
        """Return the columns of `rounds.csv`, each with a value for each of `rounds`."""
        statistics, size = self._stack_statistics(rounds), self._sizes.sum()
        counts, totals = self._tabulate_counts(statistics), statistics.sum_groups()
        pooled = compute_rates(
            counts.sum(axis=1), ("welfare", "accuracy", "acceptance", "bad_rate")
        )
        is_true = np.array(self.mechanisms[rounds])[:, None] == self._candidates
        mean_cost = totals["cost_sum"] / size
        measures = compute_gaps(counts, self._comparison) | {
            "welfare": pooled["welfare"],
            "net_welfare": pooled["welfare"] - mean_cost,
            "cost": mean_cost,
            "cumulative_cost": np.array(self._cumulative_costs[rounds]) / size,
            "accuracy": pooled["accuracy"],
            "acceptance": pooled["acceptance"],
            "moved": totals["moved_sum"] / size,
            "belief_true": (is_true * (totals["belief_sum"] / size)).sum(axis=1),
            "bad_rate": pooled["bad_rate"],
        }
        if self._scenario.decision_maker.capacity:
            measures["threshold_shift"] = np.array(self._threshold_shifts[rounds])
        measures |= self._compute_optional_measures(totals, size)
        user_measures = self._scenario.measures
        columns = self.compute_group_measures(self._candidates, rounds) if user_measures else {}
        for name, function in user_measures.items():
            if name in (*measures, "regime", "replicate", "round"):
                raise InputError(f"{name!r} is taken.", key="measures", hint="Rename it.")
            measures[name] = np.array([
                float(function({key: values[row] for key, values in columns.items()}))
                for row in range(len(is_true))
            ])  # fmt: skip
        return measures

    def compute_group_measures(
        self, mechanisms: Sequence[str], rounds: slice = slice(None)
    ) -> dict[str, NDArray[np.number]]:
        """Return the columns of `groups.csv` as round × group, with beliefs in `mechanisms`."""
        statistics, sizes = self._stack_statistics(rounds), self._sizes
        counts, mover_counts = self._tabulate_counts(statistics), statistics["moved_sum"]
        beliefs, mover_beliefs = (
            self._split_by_mechanism(statistics[name], mechanisms) for name in BELIEF_SUMS
        )
        burden = safe_divide(statistics["burden_sum"], statistics["burdened_sum"])
        return {
            "size": np.broadcast_to(sizes, mover_counts.shape),
            **split_cells(counts),
            **compute_rates(counts),
            "cost": statistics["cost_sum"] / sizes,
            "moved": mover_counts / sizes,
            "social_burden": np.where(self._is_reachable[rounds], burden, np.nan),
            "no_recourse": safe_divide(
                statistics["no_recourse_sum"], sizes - statistics["accepted_sum"]
            ),
            **compute_rates(counts, ["bad_rate"]),
            **self._compute_optional_measures(statistics, sizes),
            **{f"belief_{name}": total / sizes for name, total in beliefs.items()},
            **{
                f"mover_belief_{name}": safe_divide(total, mover_counts)
                for name, total in mover_beliefs.items()
            },
        }

    def _stack_statistics(self, rounds: slice) -> Statistics:
        """Return the statistics of `rounds`, as round × group."""
        values = np.array([statistics.values for statistics in self._statistics[rounds]])
        return Statistics(values, self._statistics[-1].fields)

    def _set_statistics(self, sums: dict[str, Floats]) -> None:
        """Replace all statistics by `sums`, which are round × group and may lack candidates."""
        fields, width = compute_layout(len(self._candidates))
        stacked = Statistics(np.zeros((*sums["cost_sum"].shape, width)), fields)
        for name, values in sums.items():
            stacked[name][..., : values.shape[-1]] = values
        self._statistics = [Statistics(values, fields) for values in stacked.values]

    def _compute_optional_measures(self, statistics: Statistics, sizes: Any) -> Metrics:
        """Return the mean score change and the mean profit, if the scenario has them."""
        measures = {}
        if self._scenario.agents.outcomes:
            measures["score_change"] = statistics["score_change_sum"] / sizes
        if has_profit(self._scenario):
            if self._has_exposure:
                good, bad = statistics["good_exposure_sum"], statistics["bad_exposure_sum"]
            else:
                good = statistics["qualified_accepted_sum"]
                bad = statistics["accepted_sum"] - good
            measures["profit"] = compute_profit(self._scenario, good, bad) / sizes
        return measures

    def _tabulate_counts(self, statistics: Statistics) -> NDArray[np.int64]:
        """Return the confusion counts, as round × group × qualified × accepted."""
        names = "qualified_sum", "accepted_sum", "qualified_accepted_sum"
        return build_counts(self._sizes, *(statistics[name].astype(np.int64) for name in names))

    def _split_by_mechanism(self, sums: Floats, mechanisms: Sequence[str]) -> Metrics:
        """Return the slice of `sums` for each of `mechanisms`: zeros if it is not a candidate."""
        by_candidate = {name: sums[..., index] for index, name in enumerate(self._candidates)}
        return {name: by_candidate.get(name, np.zeros(sums.shape[:-1])) for name in mechanisms}
