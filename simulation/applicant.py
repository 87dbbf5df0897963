"""The Mesa agent that is a view of one entry of the model's columns."""

from collections.abc import Mapping
from typing import Any

import mesa
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from fairveil.agents.actions.unconstrained.splines import MAX_ABS_SCORE
from fairveil.agents.precision import cast_beliefs
from fairveil.agents.stages.policy import POLICIES
from fairveil.mechanisms.attributes import check_attribute
from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.scorers.linear import is_categorical
from fairveil.scenarios.names import resolve_name
from fairveil.scenarios.schema.agents import WEIGHT_LIMITS
from fairveil.scenarios.tables.feature_roles import get_source_column, is_model_only
from fairveil.simulation.training.score_model import ScoreModel


class Applicant(mesa.Agent):
    """One applicant, as a Mesa agent that is a view of the model's columns.

    Get instances from ``model.agents`` or ``model.applicant(index)``. ``score``, ``features``,
    ``beliefs``, ``cost_weight`` and ``best_response`` can be set. Arrays and Series are read-only
    copies, so assign to the attribute to change the applicant.

    Scores and gains are in the scorer's own units, whereas the columns of ``model.applicants`` are
    standardised. Probabilities appear as logits, and ``higher_is: worse`` reverses the sign.

    ``model.step()`` simulates all applicants at once, so an applicant's ``step`` and ``remove``
    raise ``NotImplementedError``.

    Attributes
    ----------
    model : StrategicModel
        The model that the applicant belongs to.

    Examples
    --------
    >>> import fairveil
    >>> model = fairveil.StrategicModel("german", regime="pfa", rng=0)
    >>> applicant = model.applicant(0)
    >>> applicant.beliefs = {"dp": 1}
    >>> model.candidates[applicant.beliefs.argmax()]
    'dp'
    >>> applicant.features = {"duration": 6}
    >>> float(applicant.features["duration"])
    6.0
    """

    def __init__(self, model: mesa.Model, index: int, group: str) -> None:
        super().__init__(model)
        self._index, self._group = index, group

    def __setattr__(self, name: str, value: Any) -> None:
        check_attribute(self, name, allows_new=True)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Applicant(index={self._index}, group={self._group!r}, score={self.score:.4g})"

    @property
    def index(self) -> int:
        """The index among the agents, which is the same in every regime of a replicate."""
        return self._index

    @property
    def group(self) -> str:
        """The name of the applicant's group, one of ``model.groups``."""
        return self._group

    @property
    def row(self) -> int | None:
        """The index among the table's data rows, from 0, or None in a synthetic population."""
        cohort_index = self.model.applicants.cohort_index
        row_number = int(cohort_index.get_initial_features(np.array([self._index])).index[0])
        return row_number - 1 if row_number else None

    @property
    def score(self) -> float:
        """The score at the start of the next round.

        It can be set to a number. Under free moves, the mutable features change to match.
        Qualification does not change.

        Raises
        ------
        InputError
            If it is set to a value that is not finite, or is too far from the training mean.
        """
        return self._score_model.mean + self._score_model.sd * self._read_value("score")

    @score.setter
    def score(self, score: float) -> None:
        self.model.applicants.action_model.set_score(
            self._index, _validate_score(self._score_model.standardise_scores(np.asarray(score)))
        )

    @property
    def qualification(self) -> float:
        """The latent qualification ``q`` at the start of the next round."""
        return self._read_value("qualification")

    @property
    def move(self) -> float:
        """The score gained in the latest round. A move that passes a decline rule can lose some."""
        return self._score_model.sd * self._read_value("move")

    @property
    def cost(self) -> float:
        """The cost of the latest round's move, in units in which acceptance has a utility of 1."""
        return self.model.applicants.action_model.get_action_cost(self._index)

    @property
    def accepted(self) -> bool:
        """Whether the applicant was accepted in the latest round."""
        return self._read_value("accepted")

    @property
    def declined(self) -> bool:
        """Whether a rule of ``decision_maker.decline_if`` rejected the latest application."""
        return self._read_value("declined")

    @property
    def failed_rules(self) -> tuple[str, ...]:
        """The rules of ``decision_maker.decline_if`` that decline ``features``, before any move."""
        features = self._get_feature_frame()
        rules = self._score_model.context.decline_rules
        return tuple(rule.text for rule in rules if rule.evaluate(features).item())

    @property
    def qualified(self) -> bool:
        """Whether the applicant was qualified after the latest round's move."""
        return self._read_value("qualified")

    @property
    def beliefs(self) -> NDArray[np.float64]:
        """The probability of each of ``model.candidates``, as a read-only array.

        It can be set to relative weights: a sequence in that order, or a mapping by name, in which
        an omitted candidate has weight 0. The weights are normalised to sum to 1.

        Raises
        ------
        InputError
            If a name is unknown, the number of weights is wrong, a weight is negative or not
            finite, or all weights are 0.
        """
        beliefs = np.array(self._read_value("beliefs"))
        beliefs.flags.writeable = False
        return beliefs

    @beliefs.setter
    def beliefs(self, values: Mapping[str, float] | ArrayLike) -> None:
        candidates = self.model.candidates
        if isinstance(values, Mapping | pd.Series):
            by_name = {
                resolve_name(key, candidates, "beliefs", "candidate"): weight
                for key, weight in values.items()
            }
            values = [by_name.get(name, 0) for name in candidates]
        weights = np.asarray(values, "f8")
        if (
            weights.shape != (len(candidates),)
            or weights.min() < 0
            or not 0 < weights.sum() < np.inf
        ):
            raise InputError(
                f"give a weight of 0 or more for each of {format_list(candidates, 16)}, not all "
                "zero.",
                key="beliefs",
            )
        applicants = self.model.applicants
        applicants.beliefs[:, self._index] = applicants.xp.asarray(
            cast_beliefs(weights / weights.sum())
        )

    @property
    def cost_weight(self) -> float:
        """The applicant's own cost weight ``λ``, before any event's factor.

        It can be set to a number from 1e-6 to 1e6.

        Raises
        ------
        InputError
            If it is set to a value outside that range.
        """
        context = self._score_model.context
        return float(context.cost_weights[context.groups.index(self._group)]) * self._read_value(
            "cost"
        )

    @cost_weight.setter
    def cost_weight(self, weight: float) -> None:
        if not WEIGHT_LIMITS[0] <= weight <= WEIGHT_LIMITS[1]:
            raise InputError(f"give from 1e-6 to 1e6, not {weight}.", key="cost_weight")
        self.model.applicants.action_model.set_cost_factor(
            self._index, self._read_value("cost") * weight / self.cost_weight
        )

    @property
    def rate(self) -> float:
        """The applicant's own belief update rate."""
        return self._score_model.context.agent_parameters.typical_rate * self._read_value("rate")

    @property
    def policy(self) -> str:
        """The name of the applicant's policy, or ``"own"`` if that is the user's function."""
        return (*POLICIES, "own")[self._read_value("policy")]

    @property
    def neighbours(self) -> mesa.agent.AgentSet:
        """The applicants whose decisions this one observes, as a Mesa ``AgentSet``."""
        indices = self.model.applicants.network.get_neighbours(self._index).tolist()
        return mesa.agent.AgentSet(map(self.model.applicant, indices), self.model.random)

    @property
    def cell(self) -> Any:
        """The applicant's cell in ``model.grid``."""
        return self.model.grid[self._index]

    @property
    def newcomer(self) -> bool:
        """Whether the applicant has just replaced another through turnover, and has yet to apply.

        Until it applies, ``move`` and ``accepted`` are those of the applicant that it replaced.
        """
        return self._read_value("newcomer")

    @property
    def score_change(self) -> float:
        """The permanent change in score from the outcomes of past acceptances."""
        return self._score_model.sd * self._read_value("score_change")

    @property
    def best_response(self) -> float:
        """The score that the applicant will gain in the next round.

        It can be set to a gain, which applies to that round only. Under feasible moves, this
        selects the first action in ``menu`` that gains at least as much, or else the last. A gain
        of 0 is no move. With ``failed_rules``, any other gain selects a move that passes them, and
        can be negative.

        Raises
        ------
        InputError
            If it is set to a gain that is negative or too large, or to a positive gain when no
            applicant can move.
        """
        return self._score_model.sd * self.model.applicants.get_next_gain(self._index)

    @best_response.setter
    def best_response(self, gain: float) -> None:
        max_gain = MAX_ABS_SCORE * self._score_model.cost_coefficients.can_act
        action_model = self.model.applicants.action_model
        can_lose_score = action_model.kernel.is_bounded() and self.failed_rules
        min_gain = -max_gain if can_lose_score else 0
        if not min_gain <= gain / self._score_model.sd <= max_gain:
            raise InputError(
                f"give a gain from {min_gain:g} to {max_gain:g} sd, not {gain}.",
                key="best_response",
            )
        self.model.applicants.force_gain(self._index, gain / self._score_model.sd)

    @property
    def best_response_features(self) -> pd.Series:
        """The features that the applicant will submit in the next round, as a read-only Series.

        These are ``x'`` in PFA Eq. 17.
        """
        return _extract_row(self.model.applicants.get_next_features(self._index))

    @property
    def menu(self) -> pd.DataFrame:
        """The Pareto frontier of the applicant's feasible moves that cost at most 1.

        This DataFrame has a row per move. Its columns are ``gain``, ``cost``, ``improvement``, and
        ``x_NAME`` for each mutable feature. With decline rules it also has ``declined``, which can
        be true only for the first row, in which nothing changes.

        Raises
        ------
        InputError
            If moves are free, since any gain is then possible.
        """
        return self.model.applicants.action_model.tabulate_actions(self._index)

    @property
    def features(self) -> pd.Series:
        """The features at the start of the next round, as a read-only Series.

        It can be set to a mapping of the features that change. Derived features and the score are
        updated, and qualification takes the full effect of the change.

        Raises
        ------
        InputError
            If a feature or category is unknown, a number is not finite, or the change would alter
            the applicant's group, set a derived feature or make one undefined.
        """
        return _extract_row(self._get_feature_frame())

    @features.setter
    def features(self, changes: Mapping[str, Any]) -> None:
        before = self.features
        after = before.copy()
        for name, value in changes.items():
            name = resolve_name(name, before.index, "features", "feature")
            after[name] = self._validate_feature(name, value, before[name])
            if not after[[name]].equals(before[[name]]):
                for hidden_name in filter(is_model_only, before.index.drop(name)):
                    if get_source_column(hidden_name) == get_source_column(name):
                        after[hidden_name] = self._get_hidden_value(hidden_name, name, after[name])
        after = self._update_derived_features(before, after)

        rows = pd.DataFrame([before, after])
        gain = np.diff(self._score_model.scorer.score(rows)).item() / self._score_model.sd
        improvement = np.diff(self._score_model.qualification_model.score(rows)).item()
        score = _validate_score(self._read_value("score") + gain)
        self.model.applicants.qualification[self._index] = self.qualification + improvement
        self.model.applicants.action_model.set_features(self._index, after, score)

    def step(self) -> None:
        """Raise ``NotImplementedError``, since ``model.step()`` simulates all applicants."""
        raise NotImplementedError(
            "Applicants act all at once, in model.step(). To change what they do, replace a stage "
            "of StrategicModel in a subclass: respond, decide, learn or carry_over."
        )

    advance = step

    def remove(self) -> None:
        """Raise ``NotImplementedError``, since applicants leave only through turnover."""
        raise NotImplementedError("Applicants leave only through agents.turnover.")

    @property
    def _score_model(self) -> ScoreModel:
        return self.model.decision_maker.score_model

    def _read_value(self, column: str) -> Any:
        """Return this applicant's entry in `column`, as a Python scalar or list."""
        return self.model.applicants.read_column(column, self._index).tolist()

    def _get_feature_frame(self) -> pd.DataFrame:
        """Return the features at the start of the next round, as one row."""
        agents, positions = np.array([self._index]), np.array([self._read_value("score")])
        return self.model.applicants.action_model.get_features_at(agents, positions)

    def _get_hidden_value(self, hidden_name: str, name: str, value: Any) -> Any:
        """Return the value of `hidden_name`, another form of the feature `name`, for `value`."""
        features = self.model.replicate.context.table.features
        cells = features[hidden_name]
        if not (is_categorical(cells) or is_categorical(features[name])):
            return value
        return cells[features[name] == value].mode().get(0, "" if is_categorical(cells) else np.nan)

    def _update_derived_features(self, before: pd.Series, after: pd.Series) -> pd.Series:
        """Return `after`, with each derived feature changed as its formula does from `before`."""
        if not ((table := self.model.replicate.context.table) and table.derived):
            return after
        initial, edited = pd.DataFrame([before]), pd.DataFrame([after])
        updated = table.derived.update_features(initial, edited)
        if table.derived.find_undefined(initial, updated).any():
            raise InputError("this change makes a derived feature undefined.", key="features")
        return updated.astype(object).iloc[0]

    def _validate_feature(self, name: str, value: Any, current: Any) -> Any:
        """Return `value` as a valid number or category for the feature `name`, now `current`."""
        context = self.model.replicate.context
        if value == current or (pd.isna(value) and pd.isna(current)):
            return current
        if name in context.population.group_columns:
            raise InputError(
                f"{name!r} sets the agent's group, which cannot change.", key="features"
            )
        formulas = context.table.derived.formulas if context.table else {}
        if get_source_column(name) in map(get_source_column, formulas):
            raise InputError(
                f"{name!r} is derived, so it follows its formula.",
                key="features",
                hint="Set its inputs instead.",
            )
        if name not in context.population.numeric:
            assert context.table
            return resolve_name(
                value, context.table.features[name].cat.categories, "features", name
            )
        if not np.isfinite(number := float(value)):
            raise InputError(f"{name!r} should be a finite number, not {value}.", key="features")
        return number


def _extract_row(features: pd.DataFrame) -> pd.Series:
    """Return the first row of `features` as a read-only Series of objects."""
    values = features.to_numpy(object, copy=True)[0]
    values.flags.writeable = False
    return pd.Series(values, features.columns, dtype=object, copy=False)


def _validate_score(score: Any) -> float:
    """Return the standardised `score` as a float, if it is within `MAX_ABS_SCORE` of 0."""
    if not abs(score) <= MAX_ABS_SCORE:
        raise InputError(f"this puts it over {MAX_ABS_SCORE:g} sd from the mean.", key="score")
    return float(score)
