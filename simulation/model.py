"""The Mesa model: one decision-maker and its applicants, under one regime."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import mesa
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fairveil.agents.engine.backend import Backend, BackendName
from fairveil.agents.engine.cpu import CpuBackend
from fairveil.agents.engine.rng import compute_round_key
from fairveil.agents.statistics import Statistics
from fairveil.mechanisms.errors import InputError
from fairveil.scenarios.loader import load_scenario
from fairveil.scenarios.names import resolve_name
from fairveil.scenarios.regimes import REGIMES
from fairveil.scenarios.schema.decision_maker import DecisionMakerSettings
from fairveil.simulation.applicant import Applicant
from fairveil.simulation.applicants import Applicants
from fairveil.simulation.backend_selection import BackendSelection, select_backend
from fairveil.simulation.calibration import build_context
from fairveil.simulation.checkpoint import (
    describe_replicate,
    read_checkpoint,
    restore_replicate,
    write_checkpoint,
)
from fairveil.simulation.cohort_index import CohortIndex
from fairveil.simulation.data_collector import HistoryCollector
from fairveil.simulation.decision_maker import DecisionMaker
from fairveil.simulation.disclosure import Disclosure
from fairveil.simulation.migration import upgrade_state
from fairveil.simulation.populations.base import Cohort
from fairveil.simulation.populations.tabular import TableCohort
from fairveil.simulation.replicate import Replicate
from fairveil.simulation.results.feature_changes import FeatureChange, summarise_feature_changes
from fairveil.simulation.results.history import History
from fairveil.simulation.results.trace import create_tracer
from fairveil.simulation.training.retraining import Retrainer
from fairveil.simulation.training.strategic import TRAINING_STREAM

MAX_AGENT_OBJECTS = 5_000_000
SETTING_NAMES = {"rounds", "replicates", "events", *DecisionMakerSettings.model_fields}
STAGE_NAMES = ("respond", "decide", "learn", "carry_over")

Observer = Callable[[Any], object]  # called with the model


class StrategicModel(mesa.Model):
    """A Mesa model in which applicants adapt to what they know of a fairness constraint.

    It plays the same rounds as that regime and replicate of a run with the same seed. A subclass
    can replace `respond`, `decide`, `learn` or `carry_over` with array code on `applicants`.

    Parameters
    ----------
    scenario : str, path, dict, Scenario or pandas.DataFrame
        The scenario, as for `fairveil.run`.
    regime : str, default "pfa"
        The disclosure regime.
    rng : int or numpy.random.Generator, optional
        The seed. By default it is the scenario's, or a fresh one if the scenario states none.
    replicate : int, default 0
        The index of the replicate, which selects the split and the random draws.
    backend : {"auto", "cpu", "gpu"}, default "auto"
        Where the rounds run.
    watch : int, optional
        The index of one agent to trace in `trajectories`, with its features.
    observers : iterable of callable, optional
        Functions to call with the model after each round, from round 0 on. They see the round as it
        was played, before outcomes, turnover, events or a refit prepare the next one.
    **changes
        Scenario keys to override, nested or dotted.

    Attributes
    ----------
    applicants : Applicants
        The applicants as named arrays.
    decision_maker : DecisionMaker
        The agent that holds the decision rule.
    datacollector : mesa.DataCollector
        Every round's measures, always up to date.
    observers : list of callable
        The observers, to which more can be appended between steps.
    settings : Scenario
        The validated scenario.
    groups : tuple of str
        The names of the groups.

    Examples
    --------
    >>> import fairveil
    >>> rounds = []
    >>> model = fairveil.StrategicModel(
    ...     "german", rng=0, observers=[lambda model: rounds.append(model.round_index)]
    ... )
    >>> model.step()
    >>> len(model.agents), model.candidates, rounds
    (300, ('none', 'dp', 'eo', 'pp'), [0, 1])
    """

    # SolaraViz would pass Mesa's own `Scenario` to the constructor on Reset, if the model had one.
    scenario = None

    def __init__(
        self,
        scenario: Any,
        regime: str = "pfa",
        *,
        rng: int | np.random.Generator | None = None,
        replicate: int = 0,
        backend: BackendName | BackendSelection = "auto",
        watch: int | None = None,
        observers: Iterable[Observer] = (),
        **changes: Any,
    ) -> None:
        if not isinstance(scenario, Replicate):
            scenario = _create_replicate(scenario, rng, replicate, changes)
        self.replicate: Replicate = scenario
        context = self.replicate.context
        self._restored_round_count = 0
        self.step = self._step_unless_restored  # type: ignore[method-assign]  # Mesa schedules it
        # The seed of a subclass's own draws, which must differ between replicates too.
        super().__init__(rng=context.scenario.seed + (self.replicate.number << 64))
        self.scenario, self.settings = None, context.scenario
        self.groups, self._regime = (
            context.groups,
            resolve_name(regime, REGIMES, "regime", "regime"),
        )

        self.agent_id_counter = 0  # the decision-maker's, so that applicants count from 1
        disclosure = Disclosure(REGIMES[self.regime], self.settings)
        rule_set = self.replicate.get_rule_set(disclosure.regime.blind)
        self.decision_maker = DecisionMaker(self, rule_set, disclosure)
        # `agents` holds only applicants, so that it can be selected and grouped by any attribute.
        super().agents.remove(self.decision_maker)
        self._retrainer = self._create_retrainer()
        if not isinstance(backend, BackendSelection):
            backend = select_backend(backend, context, self.replicate.size, len(self.candidates))
            if backend.fallback_warning:
                warnings.warn(backend.fallback_warning, stacklevel=2)
        self.applicants = self._create_applicants(backend.backend, self.replicate.cohort)

        self.history = History(self.applicants.group_sizes, self.candidates, context)
        self.datacollector = HistoryCollector(self.history)
        self._tracer = create_tracer(self.applicants, self.replicate.number, watch)
        self.observers: list[Observer] = [*filter(None, [self._tracer]), *observers]
        if (
            names := self._list_replaced_stages()
        ) and self.settings.decision_maker.training != "naive":
            warnings.warn(
                f"The training rows play the built-in stages, not your {', '.join(names)}.",
                stacklevel=2,
            )
        # Both are set after the last round. The decisions are packed into bits.
        self.feature_changes: list[FeatureChange] = []
        self.last_decisions: NDArray[np.uint8] | None = None
        self._record_round(self.applicants.runner.run_initial_round())

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may keep parameters of its own under these names.
        if name in SETTING_NAMES and type(self) is StrategicModel:
            raise AttributeError(
                f"{name} is a setting, which a model does not read again. Pass it to the "
                "constructor, or set model.decision_maker.mechanism or .thresholds."
            )
        super().__setattr__(name, value)

    def step(self) -> None:
        """Play one round: `respond`, `decide`, `learn` and `carry_over` (PFA Algorithm 1)."""
        applicants = self.applicants
        applicants.start_round(
            compute_round_key(self.settings.seed, self.replicate.number, len(self.history))
        )
        self.respond()
        applicants.submit_applications()
        self.decide()
        applicants.count_results()
        self.learn()
        self.carry_over()
        self._record_round(applicants.finish_round())

    def respond(self) -> None:
        """Set each applicant's ``position`` to the score with the highest expected utility."""
        self.applicants.runner.respond()

    def decide(self) -> None:
        """Draw ``accepted`` with the probability that the true mechanism gives each position."""
        self.applicants.runner.decide()

    def learn(self) -> None:
        """Shift each applicant's ``beliefs`` towards the candidates that predicted its decision."""
        self.applicants.runner.learn()

    def carry_over(self) -> None:
        """Add the share ``agents.carryover`` of each move to ``score`` and ``qualification``."""
        self.applicants.runner.carry_over()

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model's current state, from which `load` continues.

        Parameters
        ----------
        path : str or path
            The file to write, in NumPy's ``.npz`` format.
        overwrite : bool, default False
            Whether to replace an existing file.
        """
        state = describe_replicate(self.replicate) | {
            "regime": self.regime,
            "decision_maker": self.get_agent_state(),
            "history": self.history.get_state(),
            "generators": [self.rng.bit_generator.state, self.random.getstate()],
            "replaced": self._list_replaced_stages(),
        }
        write_checkpoint(state, Path(path).expanduser(), overwrite)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        backend: BackendName = "auto",
        watch: int | None = None,
        observers: Iterable[Observer] = (),
        **changes: Any,
    ) -> Self:
        """Open a saved model. This runs no stored code and fits no rule again.

        Parameters
        ----------
        path : str or path
            A file that `save` wrote, in this or an earlier release.
        backend, watch, observers
            As for the constructor. Traces and observers start with the next round.
        **changes
            Scenario keys to override. Give any DataFrame, estimator or function again, and any
            parameter that a subclass adds.

        Returns
        -------
        StrategicModel
            An instance of the class on which `load` was called.

        Raises
        ------
        InputError
            If the data have changed, or `changes` has a key that the rules were fitted under.
        """
        state = read_checkpoint(Path(path).expanduser())
        replaced = cls._list_replaced_stages()
        if missing := [name for name in state.get("replaced", []) if name not in replaced]:
            raise InputError(
                f"{path} had its own {missing[0]}.", hint="Open it with that subclass's `load`."
            )
        if missing := [name for name in cls._list_added_parameters() if name not in changes]:
            raise InputError(
                "a subclass's parameters are not saved.", key=missing[0], hint="Give it again."
            )
        added = {name: changes.pop(name) for name in cls._list_added_parameters()}
        replicate = restore_replicate(state, changes, path)
        model = cls(replicate, regime=state["regime"], backend=backend, watch=watch, **added)
        model._set_state(upgrade_state(state, model))
        model.observers += observers
        return model

    @property
    def regime(self) -> str:
        """The name of the disclosure regime."""
        return self._regime

    @property
    def round_index(self) -> int:
        """The latest round that was played. In round 0 nobody has moved."""
        return len(self.history) - 1

    @property
    def candidates(self) -> tuple[str, ...]:
        """The mechanisms that applicants can believe in, in the order of their beliefs."""
        return self.decision_maker.candidates

    @property
    def trajectories(self) -> pd.DataFrame:
        """A row for each traced agent and each round so far. It needs ``trace`` or ``watch``."""
        if not self._tracer:
            raise InputError(
                "missing.", key="trace", hint="Ask for it, as in trace={'agents': 100}."
            )
        return pd.concat(self._tracer.frames or [pd.DataFrame()], ignore_index=True)

    @property
    def measures(self) -> dict[str, float]:
        """The latest round's measures, named as in ``rounds.csv``."""
        latest = self.history.compute_measures(slice(-1, None))
        return {name: values.item() for name, values in latest.items()}

    @cached_property
    def graph(self) -> Any:
        """The network as a ``networkx.DiGraph``, from each agent's index to its neighbours'."""
        import networkx

        network, graph = self.applicants.network, networkx.DiGraph()
        if len(network.neighbours) + self.replicate.size > MAX_AGENT_OBJECTS:
            raise InputError(
                f"a graph is made for at most {MAX_AGENT_OBJECTS:,} agents and edges.",
                key="agents.network",
                hint="Use a smaller population, or read model.applicants.network.",
            )
        groups = np.repeat(np.array(self.groups, object), self.applicants.group_sizes)
        graph.add_nodes_from((index, {"group": group}) for index, group in enumerate(groups))
        graph.add_edges_from(
            zip(network.observers.tolist(), network.neighbours.tolist(), strict=True)
        )
        return graph

    @cached_property
    def grid(self) -> Any:
        """The network as Mesa's network space, with each applicant in its own cell."""
        from mesa.discrete_space import Network

        space = Network(self.graph, random=self.random)
        for agent in self.agents:
            space[agent.index].add_agent(agent)
        return space

    def applicant(self, index: int) -> Applicant:
        """Return one applicant as a Mesa agent.

        Parameters
        ----------
        index : int
            The applicant's index, which is the same in every regime of a replicate.

        Returns
        -------
        Applicant
            A view of that entry of `applicants`.
        """
        self._create_views()
        return self._views[index]

    @property
    def agents(self) -> Any:
        """The applicants as a Mesa ``AgentSet``. These views are created on first use."""
        self._create_views()
        return super().agents

    @property
    def agents_by_type(self) -> Any:
        """Mesa's agents by class, which include the decision-maker."""
        self._create_views()
        return super().agents_by_type

    @property
    def agent_types(self) -> list[type]:
        """The classes in `agents_by_type`."""
        return list(self.agents_by_type)

    def update_applicants(self, reveal: bool) -> None:
        """Give all applicants the decision-maker's current rule, and with `reveal` tell them."""
        decision_maker = self.decision_maker
        for applicants in self._applicant_sets:
            applicants.set_rule(decision_maker.score_model, decision_maker.build_parameters())
            if reveal:
                self._reveal_mechanism(applicants)

    def prepare_round(self, round_index: int) -> None:
        """Apply the refit, dynamics and events that precede round `round_index`."""
        retrainer, is_refitted = self._retrainer, False
        if retrainer and round_index > 1:
            key = compute_round_key(self.settings.seed, self.replicate.number, 1 - round_index)
            retrainer.applicants.run_round(key)
            if (round_index - 1) % self.settings.decision_maker.retrain_every == 0:
                is_refitted = self._refit_rules(retrainer, round_index)
        for applicants in self._applicant_sets if round_index > 1 else ():
            applicants.apply_dynamics()
            applicants.runner.threshold_shift *= not is_refitted  # a refit meets the capacity
        self.decision_maker.apply_events(round_index, is_refitted)
        if retrainer and is_refitted:
            retrainer.use_out_of_fold_scores(self.decision_maker.rule_set)

    def get_agent_state(self) -> dict[str, Any]:
        """Return the stored form of the decision-maker and all applicants."""
        decision_maker, state = self.decision_maker, self.decision_maker.get_state()
        if self._retrainer and decision_maker.rule_set is not decision_maker.initial_rule_set:
            state["refitted"] = self._retrainer.get_rule_state(decision_maker.rule_set)
        return state | {
            "applicants": [applicants.get_state() for applicants in self._applicant_sets]
        }

    def release_memory(self) -> None:
        """Free all but the history. A Mesa model refers to itself, so it outlives its last use."""
        for applicants in self._applicant_sets:
            applicants.release_memory()
        del self.applicants
        self._retrainer = None
        self.decision_maker.release_memory()

    @property
    def _applicant_sets(self) -> list[Applicants]:
        """The training rows if they apply too, and then the model's own applicants."""
        return (
            [self._retrainer.applicants, self.applicants] if self._retrainer else [self.applicants]
        )

    def _step_unless_restored(self) -> None:
        """Call `step`, except while Mesa's clock catches up with a loaded model's rounds."""
        if self.time > self._restored_round_count:
            type(self).step(self)

    def _create_applicants(self, backend: Backend, cohort: Cohort, *stream: int) -> Applicants:
        """Return `cohort` as applicants, who believe what the regime lets them know."""
        decision_maker, disclosure = self.decision_maker, self.decision_maker.disclosure
        index = CohortIndex(self.replicate.context, cohort, (self.replicate.number, *stream))
        parameters = decision_maker.build_parameters()
        applicants = Applicants(backend, index, decision_maker.score_model, parameters)
        if published_count := len(disclosure.published):
            index.initialise_beliefs(applicants.scheduler, published_count, disclosure.learns)
        self._reveal_mechanism(applicants)
        applicants.runner.save_initial_state()
        return applicants

    def _create_retrainer(self) -> Retrainer | None:
        """Return the retrainer with its training applicants, under `training: retrain`."""
        if self.settings.decision_maker.training != "retrain":
            return None
        sample, rule_set = self.replicate.sample, self.decision_maker.rule_set
        scorer = rule_set.score_model.scorer
        cohort = sample.cache.get_or_compute(
            ("rows", scorer), lambda: TableCohort(sample.training, scorer, None)
        )
        applicants = self._create_applicants(CpuBackend(), cohort, TRAINING_STREAM)
        return Retrainer(applicants, cohort, self.replicate, rule_set)

    def _reveal_mechanism(self, applicants: Applicants) -> None:
        """Tell the true mechanism to those of `applicants` whom the regime or a leak informs."""
        decision_maker = self.decision_maker
        if decision_maker.disclosure.can_reveal:
            shares = np.maximum(self.replicate.context.leak, decision_maker.is_revealed)
            applicants.reveal_mechanism(self.candidates.index(decision_maker.mechanism), shares)

    def _refit_rules(self, retrainer: Retrainer, round_index: int) -> bool:
        """Refit the rules and return True, or else keep the old ones. Either is recorded."""
        decision_maker = self.decision_maker
        try:
            decision_maker.replace_rules(retrainer.refit_rules(decision_maker.rule_set))
        except ValueError as error:  # for example, everyone has become qualified
            decision_maker.refits.append({"round": round_index, "failed": str(error)})
            return False
        description = decision_maker.rule_set.describe_rules()
        decision_maker.refits.append({"round": round_index} | description)
        return True

    def _record_round(self, statistics: Statistics) -> None:
        """Record the round that has just been played, call the observers, and prepare the next."""
        applicants, round_index = self.applicants, len(self.history)
        self.history.record_round(
            statistics, self.decision_maker.mechanism, self.candidates, applicants.runner
        )
        for observer in self.observers:
            observer(self)
        if round_index >= self.settings.rounds:
            self.running = False
        if round_index == self.settings.rounds:
            self.feature_changes = summarise_feature_changes(applicants)
            self.last_decisions = np.packbits(applicants.read_column("accepted"))
        # Now rather than in the next step, so that agents show what they will face.
        self.prepare_round(round_index + 1)

    def _set_state(self, state: dict[str, Any]) -> None:
        """Restore everything in `state` that the replicate does not hold."""
        decision_maker, agent_state = self.decision_maker, state["decision_maker"]
        rule_set = decision_maker.rule_set
        if self._retrainer and "refitted" in agent_state:
            rule_set = self._retrainer.restore_rules(agent_state["refitted"])
        decision_maker.set_state(agent_state, rule_set)
        for applicants, entry in zip(self._applicant_sets, agent_state["applicants"], strict=True):
            applicants.set_state(
                entry, decision_maker.score_model, decision_maker.build_parameters()
            )
        self.history.set_state(state["history"])
        self._restored_round_count = self.round_index
        self.run_for(self.round_index)
        self.running = self.round_index < self.settings.rounds
        if "generators" in state:
            self.rng.bit_generator.state, (version, words, next_gaussian) = state["generators"]
            self.random.setstate((version, tuple(words), next_gaussian))
        if self._tracer:
            self._tracer.frames.clear()

    @classmethod
    def _list_replaced_stages(cls) -> list[str]:
        """Return the names of the stages that this class overrides."""
        return [
            name for name in STAGE_NAMES if getattr(cls, name) is not getattr(StrategicModel, name)
        ]

    @classmethod
    def _list_added_parameters(cls) -> list[str]:
        """Return the constructor parameters that this class adds to `StrategicModel`'s."""
        derived, base = (inspect.getfullargspec(kind.__init__) for kind in (cls, StrategicModel))
        names = derived.args[2:] + derived.kwonlyargs
        return [name for name in names if name not in base.args + base.kwonlyargs]

    def _create_views(self) -> None:
        """Create a Mesa agent for each applicant, unless they exist."""
        if Applicant in super().agents_by_type:
            return
        if self.replicate.size > MAX_AGENT_OBJECTS:
            raise InputError(
                f"Mesa agents are made for at most {MAX_AGENT_OBJECTS:,} applicants.",
                key="population.size",
                hint="Use a smaller population, or read model.applicants.",
            )
        groups = np.repeat(np.array(self.groups, object), self.applicants.group_sizes)
        self._views = [Applicant(self, index, group) for index, group in enumerate(groups)]


def _create_replicate(scenario: Any, rng: Any, number: int, changes: dict[str, Any]) -> Replicate:
    """Return replicate `number` of `scenario` with `changes`, under the seed that `rng` gives."""
    if number < 0:
        raise InputError(f"give 0 or more, not {number}.", key="replicate")
    settings = load_scenario(scenario, **changes)
    if settings.sweep:
        raise InputError(
            "a model plays one setting.", key="sweep", hint="Pass sweep={}, and set its keys."
        )
    if rng is not None or "seed" not in settings.model_fields_set:
        is_seed = isinstance(rng, int | np.integer)
        seed = int(rng if is_seed else np.random.default_rng(rng).integers(2**63))
        settings = load_scenario(settings, seed=seed)
    return Replicate(build_context(settings).check_derived_features(), number)
