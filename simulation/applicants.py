"""All applicants of one model, as named arrays."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fairveil.agents.engine.backend import Backend
from fairveil.agents.engine.callbacks import check_callback_results
from fairveil.agents.engine.dtypes import Column
from fairveil.agents.engine.rng import RoundKey
from fairveil.agents.network import Network
from fairveil.agents.parameters import RoundParameters
from fairveil.agents.precision import cast_scores
from fairveil.agents.round import RoundRunner
from fairveil.agents.scheduler import StageScheduler
from fairveil.agents.state import FIELDS
from fairveil.agents.statistics import Statistics
from fairveil.mechanisms.attributes import check_attribute
from fairveil.mechanisms.errors import InputError, suggest_choice
from fairveil.mechanisms.typing import Floats
from fairveil.simulation.actions.registry import build_action_model
from fairveil.simulation.cohort_index import CohortIndex
from fairveil.simulation.memory_estimate import check_memory
from fairveil.simulation.populations.heterogeneity import AGENTS_PER_CHUNK
from fairveil.simulation.random_streams import RandomStream
from fairveil.simulation.training.score_model import ScoreModel


def _create_column_property(name: str, description: str, is_derived: bool = False) -> Any:
    """Return a property for the column `name`. One that `is_derived` cannot be assigned to."""

    def get_column(applicants: Applicants) -> Column:
        applicants._exposed_columns.add(name)
        if name == "declined":
            applicants._refresh_declined()
        return applicants.scheduler.get_writable(name)

    def set_column(applicants: Applicants, values: Any) -> None:
        if is_derived:
            raise InputError("it follows from `position`, so set that.", key=name)
        values = applicants.xp.asarray(values)
        if FIELDS[name].dtype == "bool" and (values != values.astype(bool)).any():
            raise InputError("give True or False for each applicant.", key=name)
        get_column(applicants)[...] = values

    return property(get_column, set_column, doc=description)


class Applicants:
    """The applicants of one model, as arrays with an entry for each. This is ``model.applicants``.

    Entries are in the order of ``Applicant.index``, which is by group. Scores are in standard
    deviations (``sd``) about the training mean. A column can be read, assigned to, or modified in
    place. Fetch it again each time that you need it, since that brings it up to date.

    Examples
    --------
    >>> import fairveil
    >>> model = fairveil.StrategicModel("german", rng=0)
    >>> model.applicants.beliefs.shape
    (4, 300)
    """

    score = _create_column_property("score", "The score at the start of the round.")
    qualification = _create_column_property(
        "qualification", "The qualification at the start of the round; qualified from 0 up."
    )
    position = _create_column_property("position", "The submitted score.")
    move = _create_column_property("move", "The score gained in the latest round.", True)
    accepted = _create_column_property("accepted", "Whether the latest decision was to accept.")
    declined = _create_column_property(
        "declined", "Whether a decline rule rejects the submitted application.", True
    )
    qualified = _create_column_property("qualified", "Whether qualified after the move.", True)
    beliefs = _create_column_property("beliefs", "Probabilities, as candidate × applicant.")
    cost = _create_column_property("cost", "The factor on the group's cost weight.")
    rate = _create_column_property("rate", "The factor on the rate of the belief update.")

    def __init__(
        self,
        backend: Backend,
        cohort_index: CohortIndex,
        score_model: ScoreModel,
        parameters: RoundParameters,
    ) -> None:
        self.cohort_index, self.context = cohort_index, cohort_index.context
        self.group_sizes = cohort_index.cohort.group_sizes
        self.size = int(self.group_sizes.sum())
        check_memory(backend, self.context, self.size, len(parameters.believed))
        self.scheduler = StageScheduler(backend, self.group_sizes, parameters)
        cohort_index.initialise_columns(self.scheduler, score_model)
        self.action_model = build_action_model(self.scheduler, cohort_index, score_model)
        self.runner = RoundRunner(self.action_model.kernel, cohort_index.build_network)
        self._forced_gains: dict[int, float] = {}  # by agent, for the next round only
        self._exposed_columns: set[str] = set()  # those that user code fetched in this round
        self._is_responding = False  # from the start of a round until applications are submitted
        self._decision_version = self.scheduler.versions.get_snapshot("accepted")

    def __setattr__(self, name: str, value: Any) -> None:
        check_attribute(self, name, allows_new=True)
        super().__setattr__(name, value)

    @property
    def xp(self) -> Any:
        """The array module of the columns: NumPy, or CuPy on a GPU."""
        return self.scheduler.backend.xp

    @property
    def group(self) -> Column:
        """Each applicant's group, as an index into ``model.groups``."""
        return self.xp.asarray(self.read_column("group"))

    @property
    def terms(self) -> RoundParameters:
        """The round's parameters, with thresholds in ``sd``.

        ``terms.true`` has each group's threshold, and ``terms.believed`` is candidate × group.
        """
        return self.scheduler.parameters

    @property
    def network(self) -> Network:
        """Each applicant's neighbours, in compressed sparse rows."""
        return self.runner.network

    @property
    def score_model(self) -> ScoreModel:
        """The scorer on which the applicants' scores are measured."""
        return self.action_model.score_model

    def chances(self) -> Column:
        """Return the probability of acceptance that each candidate gives to each ``position``.

        Returns
        -------
        array of shape (candidates, applicants)
            The probabilities, in the order of ``model.candidates``. They are 0 where ``declined``.
        """
        thresholds = self.xp.asarray(self.terms.candidate_thresholds)[self.group].T
        return self._compute_probabilities(self.runner.kernel.get_candidate_positions(), thresholds)

    def true_chances(self) -> Column:
        """Return each applicant's true probability of acceptance at its ``position``.

        Returns
        -------
        array of shape (applicants,)
            The probabilities, after any capacity's shift and random acceptance. They are 0 where
            ``declined``.
        """
        thresholds = self.xp.asarray(self.terms.true_threshold)[self.group]
        return self._compute_probabilities(self.scheduler.get_array("position"), thresholds)

    def read_column(self, name: str, agents: Any = slice(None)) -> NDArray[Any]:
        """Return a column as NumPy, without marking it as changed. This suits observers.

        Parameters
        ----------
        name : str
            The column, such as ``"position"``.
        agents : int, slice or array of int, optional
            The applicants to read. By default, all.

        Returns
        -------
        numpy.ndarray
            The values. They can share the column's memory, so copy them to keep or modify them.
        """
        if name == "group":
            return np.repeat(np.arange(len(self.group_sizes)), self.group_sizes)[agents]
        if name not in FIELDS:
            hint = suggest_choice(name, ["group", *self.scheduler.state.arrays])
            raise InputError(f"{name!r} is not a column.", key="name", hint=hint)
        if name == "declined":
            self._refresh_declined()
        return self.scheduler.read_column(name, agents)

    def start_round(self, key: RoundKey) -> None:
        """Start a round whose draws use `key`."""
        self.runner.start_round(key)
        self._exposed_columns.clear()
        self._is_responding = True
        self._decision_version = self.scheduler.versions.get_snapshot("accepted")

    def submit_applications(self) -> None:
        """Apply any forced gains, make all positions feasible, and apply rules and capacity."""
        for agent, gain in self._forced_gains.items():
            self.position[agent] = self.scheduler.get_array("score")[agent] + np.float32(gain)
        self.runner.finalise_applications()
        self._is_responding = False
        self.runner.apply_capacity()

    def count_results(self) -> None:
        """Derive `move` and `qualified`, and count them with the decisions."""
        if self.scheduler.versions.get_snapshot("accepted") == self._decision_version:
            raise InputError("it must set `applicants.accepted`.", key="decide")
        self.runner.count_results()

    def finish_round(self) -> Statistics:
        """Complete the round, validate what user code has written, and return the statistics."""
        statistics, self._forced_gains = self.runner.finish_round(), {}
        self.action_model.record_round()
        if self.scheduler.callbacks.captured_values:
            totals = statistics.sum_groups()
            check_callback_results(
                float(totals["invalid_gain_sum"]), float(totals["invalid_weight_sum"])
            )
        if self._exposed_columns:
            # User code can have written to an array at any time since it fetched it.
            self.scheduler.versions.mark_changed(*self._exposed_columns)
            self._validate_columns()
        return statistics

    def run_round(self, key: RoundKey) -> Statistics:
        """Run one round with the built-in stages, and return its statistics."""
        self.start_round(key)
        self.runner.respond()
        self.submit_applications()
        self.runner.decide()
        self.runner.learn()
        self.runner.carry_over()
        return self.finish_round()

    def apply_dynamics(self) -> None:
        """Apply the outcomes, turnover and threshold shift that follow a recorded round."""
        self.runner.apply_dynamics()
        if any(self.terms.turnover):
            self.action_model.reset_newcomers()

    def set_rule(self, score_model: ScoreModel, parameters: RoundParameters) -> None:
        """Use `parameters` from now on, and rescore everyone if `score_model` is a new one."""
        previous = self.score_model
        if (
            score_model.scorer is not previous.scorer
            or score_model.action_space is not previous.action_space
        ):
            self.action_model.rescore_agents(score_model, parameters)
            self.scheduler.get_writable("move")[:] *= previous.sd / score_model.sd
        self.action_model.score_model = score_model
        self.runner.set_parameters(parameters)

    def reveal_mechanism(self, candidate: int, shares: Floats) -> None:
        """Make a share of each group certain of `candidate`. Equal `shares` select equal sets."""
        scheduler, state = self.scheduler, self.scheduler.state
        if not shares.any():
            return
        certain = self.xp.asarray(np.arange(state.candidate_count) == candidate, "f4")[:, None]
        columns = [
            scheduler.get_writable(name) for name in ("beliefs", "prior") if name in state.arrays
        ]
        if shares.min() == 1:
            for beliefs in columns:
                beliefs[...] = certain
            return
        rng = self.cohort_index.create_generator(RandomStream.LEAK)
        for start in range(0, self.size, AGENTS_PER_CHUNK):
            agents = np.arange(start, min(start + AGENTS_PER_CHUNK, self.size))
            is_informed = rng.random(len(agents)) < shares[state.get_groups(agents)]
            for beliefs in columns:
                beliefs[:, self.xp.asarray(agents[is_informed])] = certain

    def replace_scores(self, scores: Floats) -> None:
        """Give everyone `scores`, in the scorer's units, without changing their features."""
        scheduler = self.scheduler
        thresholds = np.repeat(self.terms.true, self.group_sizes)
        values = self.xp.asarray(
            cast_scores(self.score_model.standardise_scores(scores), thresholds)
        )
        if "initial_score" in scheduler.state.arrays:
            scheduler.get_writable("initial_score")[:] += values - scheduler.get_array("score")
        scheduler.get_writable("score")[:] = values

    def force_gain(self, agent: int, gain: float) -> None:
        """Make `agent` gain `gain`, or the nearest feasible amount, in the next round."""
        self._forced_gains[agent] = self.action_model.project_gain(agent, gain)

    def get_next_gain(self, agent: int) -> float:
        """Return the score that `agent` will gain in the next round."""
        if agent in self._forced_gains:
            return self._forced_gains[agent]
        position = self.runner.preview_response(agent)["position"]
        return float(position - self.scheduler.get_array("score")[agent])

    def get_next_features(self, agent: int) -> pd.DataFrame:
        """Return the features that `agent` will submit in the next round, as one row."""
        if agent in self._forced_gains:
            position = self.read_column("score", agent).item() + self._forced_gains[agent]
            return self.action_model.get_features_at(np.array([agent]), np.array([position]))
        return self.action_model.get_response_features(agent, self.runner.preview_response(agent))

    def get_state(self) -> dict[str, Any]:
        """Return the applicants' entry in a saved model."""
        return self.action_model.get_state() | {
            "columns": {
                FIELDS[name].stored_as or name: self.read_column(name)
                for name in self.scheduler.state.arrays
            },
            "shift": self.runner.threshold_shift,
            "chosen_gains": list(self._forced_gains.items()),
        }

    def set_state(
        self, state: dict[str, Any], score_model: ScoreModel, parameters: RoundParameters
    ) -> None:
        """Restore the result of `get_state`, whose scores are on `score_model`."""
        if state["columns"]["score"].shape != (self.size,):
            raise InputError("The model was saved with other data or agents than these.")
        self.action_model.score_model, self.runner.threshold_shift = score_model, state["shift"]
        self.runner.set_parameters(parameters)
        for name, field in FIELDS.items():
            if (values := state["columns"].get(field.stored_as or name)) is not None:
                self.scheduler.get_writable(name)[...] = self.xp.asarray(values)
        self._forced_gains = dict(state["chosen_gains"])
        self.action_model.set_state(state)

    def release_memory(self) -> None:
        """Free the arrays now. The parts refer to each other, so they would outlive this object."""
        for part in (self.scheduler, self.runner.kernel, self.runner, self.action_model):
            vars(part).clear()

    def _compute_probabilities(self, positions: Column, thresholds: Column) -> Column:
        """Return the probability of acceptance at `positions`, given the unshifted `thresholds`."""
        parameters = self.terms
        margins = positions - thresholds - np.float32(parameters.capacity_shift)
        if parameters.noise:
            passes = 0.5 + 0.5 * self.xp.tanh(margins / (2 * parameters.noise))
        else:
            passes = (margins > 0) + np.float32(parameters.tie_probability) * (margins == 0)
        probabilities = passes + parameters.random_acceptance * (1 - passes)
        if not self.runner.kernel.has_decline_rules():
            return probabilities
        self._refresh_declined()
        return probabilities * (self.scheduler.get_array("declined") == 0)

    def _refresh_declined(self) -> None:
        """Update `declined` while positions can change. Later it describes the submission."""
        if self._is_responding:
            self.runner.mark_declined()

    def _validate_columns(self) -> None:
        """Raise an `InputError` for invalid values, which the statistics would not reveal."""
        moves = self.action_model.get_moves_to_validate()
        beliefs, score = map(self.scheduler.get_array, ("beliefs", "score"))
        if not 0 <= moves.min() <= moves.max() < np.inf or not self.xp.isfinite(score).all():
            raise InputError(
                "each must be a finite number, and at least the `score`.", key="position"
            )
        if not (beliefs.min() >= 0 and abs(beliefs.sum(axis=0) - 1).max() < 1e-3):
            raise InputError("each applicant's must be 0 or more, and add up to 1.", key="beliefs")
