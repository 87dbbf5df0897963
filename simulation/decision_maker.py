"""The decision-maker: the lender or employer whose rule is in force."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import mesa
import numpy as np
import pandas as pd

from fairveil.agents.engine.layout import MAX_CANDIDATES
from fairveil.agents.parameters import RoundParameters
from fairveil.mechanisms.attributes import check_attribute
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.scorers.base import Scorer
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.names import resolve_group_values
from fairveil.scenarios.schema.compatibility import GROUP_THRESHOLDS_REASON
from fairveil.simulation.disclosure import Disclosure
from fairveil.simulation.replicate import Replicate
from fairveil.simulation.training.rule_set import RuleSet
from fairveil.simulation.training.score_model import ScoreModel


class DecisionMaker(mesa.Agent):
    """The Mesa agent that holds the decision rule. This is ``model.decision_maker``.

    The rule changes at events and refits, and whenever `mechanism` or `thresholds` is set.

    Examples
    --------
    >>> import fairveil
    >>> model = fairveil.StrategicModel("german", rng=0)
    >>> model.decision_maker.mechanism = "eo"
    >>> model.decision_maker.thresholds = {"eo": {"female": -0.5}}
    >>> float(model.decision_maker.thresholds.loc["eo", "female"])
    -0.5
    """

    _is_initialised = False

    def __init__(self, model: mesa.Model, rule_set: RuleSet, disclosure: Disclosure) -> None:
        super().__init__(model)
        self.rule_set = self.initial_rule_set = rule_set
        self.disclosure, self.candidates = disclosure, disclosure.candidates
        self.is_revealed = not disclosure.published  # whether all applicants know the mechanism
        self.refits: list[dict[str, Any]] = []
        self._context, self._mechanism = rule_set.context, disclosure.mechanisms[0]
        self._cost_factors = np.ones(len(self._context.groups))
        self._threshold_overrides: dict[str, Floats] = {}
        for name in disclosure.mechanisms:
            rule_set.get_rule(name)  # a later mechanism that cannot be trained fails now
        self.score_model = self._get_active_model()
        self._is_initialised = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_initialised:
            check_attribute(self, name, allows_new=False)
        super().__setattr__(name, value)

    @property
    def scorer(self) -> Scorer:
        """The scorer of the mechanism in force. Its ``score`` method takes a DataFrame."""
        return self.score_model.scorer

    @property
    def mechanism(self) -> str:
        """The name of the mechanism in force. It can be set, with effect from the next step.

        Applicants who are told the true mechanism are told of the new one.
        """
        return self._mechanism

    @mechanism.setter
    def mechanism(self, value: str) -> None:
        rule_set, settings = self.rule_set, self._context.scenario.decision_maker
        user_names = [*rule_set.user_thresholds, *self._threshold_overrides, *rule_set.user_scorers]
        name = settings.resolve_mechanism_name(value, user_names)
        rule_set.get_rule(name)  # a mechanism that cannot be trained changes nothing
        if self.disclosure.can_reveal and name not in self.candidates:
            if len(self.candidates) == MAX_CANDIDATES:
                raise InputError(
                    f"applicants can know of at most {MAX_CANDIDATES}.", key="mechanism"
                )
            self.candidates = (*self.candidates, name)
        self._mechanism = name
        self.publish_rule(reveal=True)

    @property
    def thresholds(self) -> pd.DataFrame:
        """The thresholds of the true mechanism and each candidate by group, as a read-only copy.

        Set some as ``{"dp": {"female": -0.5}}`` or ``{"none": 0}``. They hold until the next refit.
        """
        names = list(dict.fromkeys([self.mechanism, *self.candidates]))
        values = np.array(list(map(self._get_thresholds, names)))
        values.flags.writeable = False
        return pd.DataFrame(values, names, self._context.groups, copy=False)

    @thresholds.setter
    def thresholds(self, value: Any) -> None:
        value = value.to_dict("index") if isinstance(value, pd.DataFrame) else value
        if not isinstance(value, Mapping):
            raise InputError(
                "give them by mechanism, as in {'dp': {'female': -0.5}}.", key="thresholds"
            )
        settings, current, overrides = self._context.scenario.decision_maker, self.thresholds, {}
        for key, entry in value.items():
            name = settings.resolve_mechanism_name(key, current.index)
            values = resolve_group_values(entry, current.loc[name].to_dict(), "thresholds")
            overrides[name] = pd.to_numeric(values, "coerce").astype("f8")
            if np.isnan(overrides[name]).any():
                raise InputError(
                    f"those of {name!r} must be numbers, inf or -inf.", key="thresholds"
                )
            if settings.has_mechanism_scorers and len(set(overrides[name])) > 1:
                raise InputError(GROUP_THRESHOLDS_REASON, key="thresholds")
        self._threshold_overrides |= overrides
        self.publish_rule(reveal=False)

    @property
    def threshold_shift(self) -> float:
        """The shift, in ``sd``, that a capacity has added to all of `thresholds`."""
        return self.model.applicants.runner.threshold_shift

    def step(self) -> None:
        """Raise `NotImplementedError`, since `StrategicModel.step` makes all decisions at once."""
        raise NotImplementedError("Call model.step(), which decides on everyone at once.")

    def build_parameters(self) -> RoundParameters:
        """Return the parameters of the next round."""
        agents, settings = self._context.scenario.agents, self._context.scenario.decision_maker
        belief, outcomes = agents.belief, agents.outcomes
        replicate = self.model.replicate if self.rule_set is self.initial_rule_set else None
        true, *believed = (
            self.rule_set.get_rule(name).score_model.standardise_scores(self._get_thresholds(name))
            for name in (self._mechanism, *self.candidates)
        )
        parameters = self.score_model.build_parameters(
            np.array(believed),
            true,
            random_acceptance=settings.random_acceptance,
            capacity=settings.capacity,
            turnover=agents.turnover_rates,
            outcomes=outcomes and (outcomes.success, outcomes.failure),
            qualification_slope=self.score_model.qualification_slope,
            learning_rate=self._context.agent_parameters.typical_rate,
            shared=belief.shared,
            likelihood=belief.likelihood,
            forgetting=belief.forgetting,
            list_all_thresholds=partial(_list_thresholds, self.rule_set, replicate),
            trust=agents.network.trust if agents.network else 0,
            update=belief.update,
            has_fixed_beliefs=self.is_revealed or not self.disclosure.learns,
        )
        coefficients = parameters.cost_coefficients.scale_by(self._cost_factors)
        return replace(parameters, cost_coefficients=coefficients)

    def publish_rule(self, reveal: bool) -> None:
        """Put the current rule in force. With `reveal`, tell those who are told the truth."""
        self.score_model = self._get_active_model()
        self.model.update_applicants(reveal)

    def apply_events(self, round_index: int, has_new_rules: bool) -> None:
        """Apply the events of round `round_index`, and publish the rule if anything changed."""
        previous = self._mechanism, self.is_revealed
        events = [event for event in self._context.scenario.events if event.round == round_index]
        for event in events:
            if event.mechanism and self.disclosure.constrained:
                self._mechanism = event.mechanism
            self.is_revealed |= event.reveal
        if events or has_new_rules:
            self._cost_factors = self._context.cost_changes.get(round_index, self._cost_factors)
            self.publish_rule(reveal=(self._mechanism, self.is_revealed) != previous)

    def replace_rules(self, rule_set: RuleSet) -> None:
        """Adopt a refitted `rule_set`, unless training a mechanism in use raises an error."""
        for name in [*self.disclosure.mechanisms, *self.candidates, self._mechanism]:
            rule_set.get_rule(name)
        self.rule_set, self._threshold_overrides = rule_set, {}

    def get_state(self) -> dict[str, Any]:
        """Return the decision-maker's entries in a saved model."""
        return {
            "mechanism": self._mechanism,
            "told": self.is_revealed,
            "cost_factors": self._cost_factors,
            "set_by_hand": self._threshold_overrides,
            "candidates": self.candidates,
            "refits": self.refits,
        }

    def set_state(self, state: dict[str, Any], rule_set: RuleSet) -> None:
        """Restore the result of `get_state`, which was reached under `rule_set`."""
        self._mechanism, self.is_revealed = state["mechanism"], state["told"]
        self._cost_factors, self._threshold_overrides = state["cost_factors"], state["set_by_hand"]
        self.candidates, self.refits = tuple(state["candidates"]), state["refits"]
        self.rule_set = rule_set
        self.score_model = self._get_active_model()

    def release_memory(self) -> None:
        """Drop any refitted rules, which hold their training rows."""
        self.rule_set, self.score_model = self.initial_rule_set, self.initial_rule_set.score_model

    def _get_thresholds(self, mechanism: str) -> Floats:
        """Return the thresholds of `mechanism` in its scorer's units, with any override."""
        override = self._threshold_overrides.get(mechanism)
        return self.rule_set.get_rule(mechanism).thresholds if override is None else override

    def _get_active_model(self) -> ScoreModel:
        """Return the score model of the mechanism in force."""
        return self.rule_set.get_active_model(self._mechanism, self.candidates)


def _list_thresholds(rule_set: RuleSet, replicate: Replicate | None) -> list[Floats]:
    """Return the thresholds, in `sd`, that any regime applies or publishes on the base scorer.

    If blinding kept the full scorer, they include those of the full rule set of `replicate`, so
    that equal rules give equal actions even where the search is incomplete.
    """
    model, thresholds = rule_set.score_model, list[Floats]()
    if rule_set.context.scenario.decision_maker.has_mechanism_scorers:
        return thresholds
    if rule_set.was_blind and replicate:
        thresholds = _list_thresholds(replicate.get_rule_set(blind=False), None)
    for disclosure in rule_set.context.regimes.values():
        is_same_scorer = disclosure.regime.blind == model.is_blind
        for name in (*disclosure.mechanisms, *disclosure.candidates) if is_same_scorer else ():
            with suppress(InputError):  # the regime that needs this rule reports the error
                thresholds.append(model.standardise_scores(rule_set.get_rule(name).thresholds))
    return thresholds
