"""The trajectories of individual agents."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.typing import Indexes
from fairveil.scenarios.schema.scenario import Scenario
from fairveil.scenarios.tables.feature_roles import is_model_only
from fairveil.scenarios.tables.features import pool_rare_categories
from fairveil.simulation.applicants import Applicants
from fairveil.simulation.random_streams import RandomStream

MAX_TRACED_VALUES = 300_000_000
BASE_COLUMN_COUNT = 14  # of a trace without features


def check_trace(scenario: Scenario, agent_count: int, feature_count: int, model_count: int) -> None:
    """Raise an `InputError` if the traces of `model_count` models would be too large to keep."""
    if trace := scenario.trace:
        width = BASE_COLUMN_COUNT + feature_count * trace.features
        max_agents = MAX_TRACED_VALUES // (width * (scenario.rounds + 1) * model_count)
        if min(trace.agents or agent_count, agent_count) > max_agents:
            raise InputError(
                "too many to keep for every round.",
                key="trace.agents",
                hint=f"Give at most {max_agents:,}.",
            )


def create_tracer(applicants: Applicants, replicate: int, watch: int | None) -> Tracer | None:
    """Return the tracer that the scenario asks for, or else one for the agent `watch`."""
    context, size = applicants.context, applicants.size
    if trace := context.scenario.trace:
        check_trace(context.scenario, size, len(context.population.features), 1)
        rng = RandomStream.TRACE.create_generator(
            context.scenario.seed, replicate
        )  # for every regime
        agents = np.sort(rng.choice(size, min(trace.agents or size, size), replace=False))
        return Tracer(applicants, agents, trace.features)
    if watch is not None and not 0 <= watch < size:
        raise InputError(f"give an agent from 0 to {size - 1:,}.", key="watch")
    return None if watch is None else Tracer(applicants, np.array([watch]), has_features=True)


class Tracer:
    """An observer that adds a frame to `frames` in each round, with a row for each of `agents`."""

    def __init__(self, applicants: Applicants, agents: Indexes, has_features: bool) -> None:
        context, self._agents, self._has_features = applicants.context, agents, has_features
        codes = applicants.scheduler.state.get_groups(agents)
        self._keys = {"agent": agents, "group": pd.Categorical.from_codes(codes, context.groups)}
        self._rare_categories = context.table.rare_categories if context.table else {}
        self._identifiers = context.table.identifiers if context.table else ()
        if context.table:
            features = applicants.cohort_index.get_initial_features(agents)
            self._keys["row"] = features.index.to_numpy() - 1
        self.frames: list[pd.DataFrame] = []

    def __call__(self, model: Any) -> None:
        """Record the round that `model` has just played."""
        applicants: Applicants = model.applicants
        score_model, read = (
            applicants.score_model,
            partial(applicants.read_column, agents=self._agents),
        )
        position, move = read("position").astype("f8"), score_model.sd * read("move").astype("f8")
        beliefs = zip(model.candidates, read("beliefs"), strict=True)
        columns = {"round": model.round_index, **self._keys} | {
            "score": score_model.mean + score_model.sd * position - move,
            "move": move,
            "accepted": read("accepted"),
            "qualified": read("qualified"),
            **{f"belief_{name}": values for name, values in beliefs},
        }
        if applicants.context.decline_rules:
            columns["declined"] = read("declined")
        if any(applicants.terms.turnover):
            columns["newcomer"] = read("newcomer")
        if self._has_features:
            features = applicants.action_model.get_submitted_features(self._agents)
            columns |= {
                f"x_{name}": column.array
                for name, column in pool_rare_categories(features, self._rare_categories).items()
                if not is_model_only(name) and name not in self._identifiers
            }
        self.frames.append(pd.DataFrame(columns))
