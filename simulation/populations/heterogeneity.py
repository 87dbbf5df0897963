"""Per-agent cost weights, update rates, priors and policies."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fairveil.agents.stages.policy import EXPECTED, POLICIES, USER_DEFINED
from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.names import resolve_name
from fairveil.scenarios.schema.agents import (
    RATE_LIMITS,
    WEIGHT_LIMITS,
    Distribution,
    FromColumn,
    PriorSettings,
)
from fairveil.scenarios.schema.scenario import Scenario
from fairveil.scenarios.tables.table import Table
from fairveil.simulation.populations.base import Cohort

AGENTS_PER_CHUNK = 2**18

DrawFunction = Callable[[np.random.Generator, int], NDArray[Any]]
ReadFunction = Callable[[pd.DataFrame], NDArray[Any]]


class AgentParameters:
    """The samplers of the parameters that vary between agents.

    `samplers` maps state column names to samplers. Those of "cost" and "rate" yield factors on
    `typical_cost` and `typical_rate`. `prior_sampler` is None if all agents have `common_prior`.
    `weight` overrides the scenario's cost weight.
    """

    def __init__(
        self, scenario: Scenario, table: Table | None, weight: float | None = None
    ) -> None:
        agents, self._init_arguments = scenario.agents, (scenario, table, weight)
        self._table = table.traits if table else None
        self.typical_cost, cost = self._build_factor_sampler(
            weight or agents.cost.weight, WEIGHT_LIMITS, "cost.weight"
        )
        self.typical_rate, rate = self._build_factor_sampler(
            agents.belief.rate, RATE_LIMITS, "belief.rate"
        )
        samplers = {"cost": cost, "rate": rate, "policy": self._build_policy_sampler(agents.policy)}
        self.samplers = {name: sampler for name, sampler in samplers.items() if sampler}
        self.common_prior, self.prior_sampler = self._build_prior(
            agents.belief.prior, scenario.candidates
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the constructor's arguments, because the samplers hold lambdas."""
        return AgentParameters, self._init_arguments

    def _build_factor_sampler(
        self, setting: float | Distribution, bounds: tuple[float, float], key: str
    ) -> tuple[float, ParameterSampler | None]:
        """Return the typical value of `setting`, and a sampler of factors on it if it varies."""
        if not isinstance(setting, Distribution):
            return setting, None
        if getattr(setting, "crossing", None):  # the weight is not calibrated yet
            return np.nan, None
        if name := setting.column:
            values = self._read_column(name, bounds, f"agents.{key}")
            typical = float(np.median(values)) or 1.0
            return typical, ParameterSampler(
                read=lambda columns: columns[name].to_numpy() / typical
            )
        if setting.uniform:
            typical, method, arguments = sum(setting.uniform) / 2, "uniform", setting.uniform
        elif setting.gamma:
            typical, sd = setting.gamma
            method, arguments = "gamma", ((typical / sd) ** 2, sd**2 / typical)
        else:
            assert setting.lognormal
            typical, sigma = setting.lognormal
            method, arguments = "lognormal", (np.log(typical), sigma)
        typical = float(np.clip(typical, *bounds))
        return typical, ParameterSampler(
            lambda rng, n: getattr(rng, method)(*arguments, n).clip(*bounds) / typical
        )

    def _build_policy_sampler(self, setting: Any) -> ParameterSampler | None:
        """Return a sampler of policy codes, or None if all agents maximise expected utility."""
        if isinstance(setting, FromColumn):
            assert self._table is not None
            name, key = str(setting.column), "agents.policy"
            codes = {
                value: POLICIES.index(resolve_name(value, POLICIES, key, "policy"))
                for value in self._table[name].unique()
            }
            return ParameterSampler(read=lambda columns: columns[name].map(codes).to_numpy("u1"))
        shares = setting if isinstance(setting, dict) else {setting: 1}
        policy_codes = [
            USER_DEFINED if callable(policy) else POLICIES.index(policy) for policy in shares
        ]
        probabilities = np.array(list(shares.values())) / sum(shares.values())
        return (
            None
            if policy_codes == [EXPECTED]
            else ParameterSampler(lambda rng, n: rng.choice(policy_codes, n, p=probabilities))
        )

    def _build_prior(
        self, setting: Any, candidates: tuple[str, ...]
    ) -> tuple[Floats, ParameterSampler | None]:
        """Return the common prior over `candidates`, and a sampler if agents have their own."""
        uniform = np.full(len(candidates), 1 / len(candidates))
        if isinstance(setting, PriorSettings) and (names := list(setting.columns or ())):
            key = "agents.belief.prior"
            if not np.sum(
                [self._read_column(name, (0, np.inf), key) for name in names], axis=0
            ).all():
                raise InputError(f"in some row, {format_list(names)} are all zero.", key=key)
            return uniform, ParameterSampler(
                read=lambda columns: _normalise_weights(columns[names].to_numpy())
            )
        if isinstance(setting, PriorSettings) or setting == "random":
            concentration = getattr(setting, "dirichlet", np.ones(len(candidates)))
            return uniform, ParameterSampler(lambda rng, n: rng.dirichlet(concentration, n))
        if setting == "uniform":
            return uniform, None
        return _normalise_weights(
            np.array([setting[n] for n in candidates] if isinstance(setting, dict) else setting)
        ), None

    def _read_column(self, name: str, bounds: tuple[float, float], key: str) -> Floats:
        """Return column `name`, or raise `InputError` for `key` if a value is outside `bounds`."""
        assert self._table is not None
        column = self._table[name]
        is_valid = column.between(*bounds) if column.dtype == "f8" else column.isin([])
        if not is_valid.all():
            raise InputError(
                f"column {name!r} should hold numbers from {bounds[0]:g} to {bounds[1]:g}, but "
                f"data row {is_valid.idxmin()} holds {column[is_valid.idxmin()]}.",
                key=key,
            )
        return column.to_numpy()


class ParameterSampler:
    """A source of one value per agent: either `draw(rng, count)`, or `read` from table columns."""

    def __init__(self, draw: DrawFunction | None = None, read: ReadFunction | None = None) -> None:
        self._draw, self._read = draw, read

    def iter_chunks(self, cohort: Cohort, rng: np.random.Generator) -> Iterator[NDArray[Any]]:
        """Yield the values of all agents in `cohort`, in order, in chunks."""
        if self._draw:
            size = int(cohort.group_sizes.sum())
            for start in range(0, size, AGENTS_PER_CHUNK):
                yield self._draw(rng, min(AGENTS_PER_CHUNK, size - start))
            return
        assert self._read
        for batch in cohort.iter_batches():
            values = self._read(batch.parameter_columns)
            yield values if batch.copies is None else np.repeat(values, batch.copies, axis=0)


def _normalise_weights(weights: Floats) -> Floats:
    """Return `weights` scaled to sum to 1 along the last axis."""
    return weights / weights.sum(axis=-1, keepdims=True)
