"""The trained rule of each mechanism."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol, Self

import numpy as np

from fairveil.mechanisms.decision_policy import DecisionPolicy
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.mechanism import Mechanism
from fairveil.mechanisms.scorers.base import Scorer
from fairveil.mechanisms.thresholds.constraints import NONE, Constraint
from fairveil.mechanisms.thresholds.optimizer import ThresholdSolution
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.schema.decision_maker import SCORERS_KEY
from fairveil.scenarios.tables.score_scale import ScoreScale
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.populations.base import Sample
from fairveil.simulation.training.score_model import ScoreModel

Fitter = Callable[[Constraint, float], ThresholdSolution]  # takes a constraint and its tolerance


@dataclass(frozen=True, eq=False)
class TrainedRule:
    """One mechanism's scorer and thresholds. `solution` is None if the user gave the thresholds."""

    score_model: ScoreModel
    thresholds: Floats  # by group, in the scorer's units
    solution: ThresholdSolution | None = None

    @classmethod
    def from_solution(cls, score_model: ScoreModel, solution: ThresholdSolution) -> Self:
        """Return the rule that applies the thresholds of `solution` to `score_model`."""
        return cls(score_model, solution.thresholds, solution)

    @property
    def policy(self) -> DecisionPolicy:
        """The decisions that this rule makes without noise."""
        model = self.score_model
        return DecisionPolicy(model.scorer, self.thresholds, model.context.decline_rules)


class Trainer(Protocol):
    """A way to enforce mechanisms. `fitter` fits thresholds on the rule set's base scorer."""

    @property
    def fitter(self) -> Fitter: ...

    def train_rule(self, rule_set: RuleSet, mechanism: Mechanism) -> TrainedRule:
        """Return the rule that enforces `mechanism` within `rule_set`."""


@dataclass(frozen=True, eq=False)
class RuleSet:
    """The rule of each mechanism on one sample, which `trainer` trains on first use."""

    score_model: ScoreModel  # the base scorer, which the unconstrained mechanism applies
    trainer: Trainer
    acceptance: float | None  # the share of the training rows that a rule accepts, if it is fixed
    proxies: dict[str, float] | None = None  # the dropped proxies' strengths, if blinded
    was_blind: bool = False  # whether blinding left the full scorer unchanged
    is_strict: bool = True  # whether a true mechanism must meet a tolerance that the user set
    rules: dict[str, TrainedRule] = field(default_factory=dict, init=False)

    @property
    def context(self) -> ScenarioContext:
        return self.score_model.context

    @property
    def is_substitute(self) -> bool:
        """Whether blinding replaced the full scorer by another."""
        return self.score_model.is_blind and not self.was_blind

    @property
    def user_thresholds(self) -> dict[str, Floats]:
        """The user's thresholds. Under blinding only the cut-off applies, if the scorer does."""
        thresholds = self.context.user_thresholds
        if not self.score_model.is_blind:
            return thresholds
        return {NONE: thresholds[NONE]} if self.was_blind and NONE in thresholds else {}

    @property
    def user_scorers(self) -> dict[str, Any]:
        """The settings of the user's scorers by mechanism, none of which apply under blinding."""
        return {} if self.score_model.is_blind else self.context.scenario.decision_maker.scorers

    @property
    def mechanism_models(self) -> dict[str, ScoreModel]:
        """The score model of each trained mechanism that does not apply the base one."""
        models = {name: rule.score_model for name, rule in self.rules.items()}
        return {name: model for name, model in models.items() if model is not self.score_model}

    def get_rule(self, name: str) -> TrainedRule:
        """Return the rule of the mechanism `name`, and train it if this is its first use."""
        if name not in self.rules:
            mechanism = self.context.scenario.decision_maker.get_mechanism(name)
            self.rules[name] = self.trainer.train_rule(self, mechanism)
        return self.rules[name]

    def get_active_model(self, mechanism: str, candidates: Sequence[str]) -> ScoreModel:
        """Return the score model of `mechanism`, for applicants who consider `candidates`."""
        return self.get_rule(mechanism).score_model.add_candidates(
            {name: self.get_rule(name).score_model for name in candidates}
        )

    def describe_rules(self) -> dict[str, Any]:
        """Return an entry of a record's `fits`, with thresholds as a scenario would give them."""
        model, mechanism_models = self.score_model, self.mechanism_models
        base_names = [name for name in self.rules if name not in mechanism_models]
        names = dict.fromkeys([*self.user_thresholds, *base_names, *mechanism_models])
        max_gains = dict(
            zip(self.context.groups, model.cost_coefficients.max_gain.tolist(), strict=True)
        )
        return {
            "scorer": "blinded" if model.is_blind else "full",
            **model.describe_scorer(),
            "is_substitute": self.is_substitute,
            "proxies": self.proxies or {},
            "acceptance": self.acceptance,
            **model.action_space.describe_actions(model.sd, max_gains),
            "mechanisms": {name: self._describe_rule(name) for name in names},
        }

    def get_state(self) -> dict[str, Any]:
        """Return this rule set's entry in a saved model."""
        mechanism_states = {
            name: self._get_model_state(model) for name, model in self.mechanism_models.items()
        }
        return self._get_model_state(self.score_model) | {"own": mechanism_states}

    @classmethod
    def from_state(
        cls,
        state: dict[str, Any],
        context: ScenarioContext,
        sample: Sample,
        trainer: Trainer,
        user_scorer: Scorer,
    ) -> Self:
        """Restore a rule set. `trainer` serves only mechanisms that had not been trained by then.

        `user_scorer` stands in for a base scorer that could not be stored.
        """
        base_model = ScoreModel.from_state(state, context, sample, user_scorer)
        flags = state.get("was_blind", False), state.get("insists", True)
        rule_set = cls(base_model, trainer, state["acceptance"], state["proxies"], *flags)
        for name, fields in state["fits"].items():
            rule_set.rules[name] = TrainedRule.from_solution(
                base_model, ThresholdSolution(**fields)
            )
        for name, entry in state.get("own", {}).items():
            current = base_model if entry["scorer"] else rule_set.get_rule(name).score_model
            moments = [current.mean, current.sd], [entry["mean"], entry["sd"]]
            if not entry["scorer"] and not np.allclose(*moments):
                raise InputError(
                    "the model was saved with another scorer than this.",
                    key=f"{SCORERS_KEY}.{name}",
                )
            model = ScoreModel.from_state(entry, context, sample, current.scorer)
            if fields := entry["fits"].get(name):
                rule_set.rules[name] = TrainedRule.from_solution(model, ThresholdSolution(**fields))
            elif name in rule_set.user_thresholds:
                rule_set.rules[name] = TrainedRule(model, rule_set.user_thresholds[name])
        return rule_set

    def _get_model_state(self, model: ScoreModel) -> dict[str, Any]:
        """Return the stored form of `model`, with the solutions of the rules that apply it."""
        return model.get_state() | {
            "acceptance": self.acceptance,
            "proxies": self.proxies,
            "insists": self.is_strict,
            "was_blind": self.was_blind,
            "fits": {
                name: asdict(rule.solution)
                for name, rule in self.rules.items()
                if rule.solution and rule.score_model is model
            },
        }

    def _describe_rule(self, name: str) -> dict[str, Any]:
        """Return the record's entry for a mechanism that is trained, or has user thresholds."""
        context = self.context
        rule = self.rules.get(name) or TrainedRule(self.score_model, self.user_thresholds[name])
        scale = ScoreScale() if self.is_substitute else context.get_threshold_scale(name)
        thresholds = scale.to_user(rule.thresholds).tolist()
        entry: dict[str, Any] = {"thresholds": dict(zip(context.groups, thresholds, strict=True))}
        if rule.score_model is not self.score_model:
            entry["scorer"] = rule.score_model.describe_scorer()
        if (solution := rule.solution) and name != NONE and name not in self.user_scorers:
            mechanism = context.scenario.decision_maker.get_mechanism(name)
            entry |= {
                "tolerance": solution.tolerance,
                "relaxed": solution.tolerance > mechanism.tolerance,
                "training_gap": solution.gap,
                "training_accuracy": solution.accuracy,
                "training_acceptance": solution.acceptance,
            }
        return entry
