"""An interactive run: a scenario's first replicate in every regime, simulated on demand."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import replace

from fairveil.agents.engine.backend import BackendName
from fairveil.dashboard.agent_history import AgentHistory
from fairveil.dashboard.recorder import RoundRecorder, sample_agents
from fairveil.mechanisms.errors import InputError
from fairveil.simulation.backend_selection import select_backend
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.execution.regime_result import (
    RegimeResult,
    build_job_result,
    describe_fits,
    list_mechanisms,
)
from fairveil.simulation.execution.runner import build_results
from fairveil.simulation.replicate import Replicate
from fairveil.simulation.results.results import Results

MAX_AGENTS, MAX_ROUNDS = 2_000_000, 1000
# After this long a request returns its progress, so that the page stays responsive.
MAX_STEP_SECONDS = 0.3


class InteractiveRun:
    """A recorder for each regime, whose rounds equal those of `fairveil run` in replicate 0."""

    def __init__(self, context: ScenarioContext, backend: BackendName) -> None:
        scenario, regimes = context.scenario, context.regimes
        for key, value, limit in (
            ("population.size", scenario.population.size or 0, MAX_AGENTS),
            ("rounds", scenario.rounds, MAX_ROUNDS),
        ):
            if value > limit:
                raise InputError(
                    f"the dashboard takes {limit:,}. For more, use fairveil run.", key=key
                )
        self.context, self.replicate = context, Replicate(context, 0)
        self._backend = selection = select_backend(
            backend, context, self.replicate.size, context.max_candidate_count
        )
        identity = scenario.model_dump_json() + str(context.population.fingerprint)
        self.name = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self.main_regime = max(
            regimes, key=lambda name: (regimes[name].learns, regimes[name].constrained)
        )
        main_recorder = RoundRecorder(self.replicate, self.main_regime, selection, sample_agents)
        self.sample = sample = main_recorder.sample
        self.recorders = {
            name: main_recorder
            if name == main_recorder.model.regime
            else RoundRecorder(self.replicate, name, selection, lambda _: sample)
            for name in regimes
        }
        self.mechanisms = list(
            dict.fromkeys(
                [
                    *main_recorder.model.candidates,
                    *(name for regime in regimes.values() for name in regime.candidates),
                ]
            )
        )
        self._agent_history: AgentHistory | None = None

    def run_until(self, target_round: int, extra_recorders: Sequence[RoundRecorder] = ()) -> int:
        """Advance all recorders towards `target_round`, for about `MAX_STEP_SECONDS` at most.

        Return the latest round, up to `target_round`, that all of them have completed.
        """
        recorders, start = [*self.recorders.values(), *extra_recorders], time.monotonic()
        target_round = min(target_round, self.context.scenario.rounds)
        while (round_index := min(item.model.round_index for item in recorders)) < target_round:
            if time.monotonic() - start > MAX_STEP_SECONDS:
                return round_index
            for recorder in recorders:
                if recorder.model.round_index == round_index:
                    recorder.run_round()
        return target_round

    def get_agent_history(self, regime: str, agent: int) -> AgentHistory:
        """Return the history of `agent` in `regime`. Only the latest one requested is cached."""
        history = self._agent_history
        if not history or (history.model.regime, history.agent) != (regime, agent):
            self._release_agent_history()
            self._agent_history = history = AgentHistory(
                self.replicate, regime, self._backend, agent
            )
        return history

    def collect_results(self, last_round: int) -> Results:
        """Return the results that a run ending at `last_round` would have."""
        models = [recorder.model for recorder in self.recorders.values()]
        mechanisms = list_mechanisms(models)
        by_regime = {model.regime: RegimeResult.from_model(model, mechanisms) for model in models}
        fits = describe_fits(
            self.replicate, {model.decision_maker.initial_rule_set: {} for model in models}
        )
        job_result = build_job_result(self.replicate, self._backend, by_regime, fits)
        results = build_results(self.context, [job_result.truncate_rounds(last_round)])
        scenario = results.record["scenario"] | {"rounds": last_round}
        return replace(results, record=results.record | {"scenario": scenario})

    def close(self) -> None:
        """Release the memory of every model."""
        self._release_agent_history()
        for recorder in self.recorders.values():
            recorder.model.release_memory()

    def _release_agent_history(self) -> None:
        """Discard any cached agent history, and release its model's memory."""
        if self._agent_history:
            self._agent_history.model.release_memory()
        self._agent_history = None
