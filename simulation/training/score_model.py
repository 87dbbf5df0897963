"""A fitted scorer, with its scale and the actions that applicants can take on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fairveil.agents.actions.cost_coefficients import CostCoefficients
from fairveil.agents.actions.unconstrained.action_space import UnconstrainedActionSpace
from fairveil.agents.parameters import RoundParameters
from fairveil.agents.precision import cast_scores
from fairveil.agents.qualification import QualificationModel
from fairveil.agents.recourse.multi_scorer import StandardisedScorer
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.scorers.base import (
    SCORER_TYPE_NAMES,
    FittedScorer,
    Scorer,
    deserialize_scorer,
    serialize_scorer,
)
from fairveil.mechanisms.scorers.linear import LinearScorer, fit_scorer
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.tables.table import Table
from fairveil.simulation.action_builder import ActionSpace
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.populations.base import Batch, Sample
from fairveil.simulation.populations.tabular import winsorise_columns


@dataclass(frozen=True, eq=False)
class ScoreModel:
    """An immutable scorer with everything that a round needs besides its thresholds."""

    context: ScenarioContext
    scorer: Scorer
    action_space: ActionSpace
    mean: float  # of the winsorised training scores
    sd: float  # likewise
    is_blind: bool
    qualification_model: QualificationModel  # `w*`, which says what an action really gains
    out_of_fold_scores: Floats | None = None  # of the training rows, if the scorer can overfit
    qualification_slope: float = 0.0  # qualification per sd of score, if there are outcomes
    candidate_sds: dict[str, float] = field(default_factory=dict)  # if their scorers differ

    @classmethod
    def from_sample(
        cls, context: ScenarioContext, sample: Sample, fitted: FittedScorer, is_blind: bool
    ) -> Self:
        """Return the model of `fitted`, scaled by its scores on the training rows of `sample`."""
        scorer, rows, scores = fitted.scorer, sample.training, get_training_scores(sample, fitted)
        mean, sd = sample.cache.get_or_compute(
            ("moments", scorer), lambda: _compute_moments(scores, rows)
        )
        if not sd > 1e-12 * abs(mean):
            raise InputError(
                f"the {'blinded ' * is_blind}scorer gives everyone the same score.",
                key="population",
                hint="Add features that vary.",
            )
        model = context.get_qualification_model(sample, is_blind)
        action_space = _build_action_space(context, sample, scorer, sd, is_blind)
        slope = sd * _estimate_qualification_slope(context, model, scorer, scores, rows)
        optional = fitted.out_of_fold_scores, slope
        return cls(context, scorer, action_space, mean, sd, is_blind, model, *optional)

    @classmethod
    def from_state(
        cls, state: dict[str, Any], context: ScenarioContext, sample: Sample, user_scorer: Scorer
    ) -> Self:
        """Restore a stored model. `user_scorer` stands in for a scorer that could not be stored."""
        scorer = deserialize_scorer(state["scorer"]) if state["scorer"] else user_scorer
        is_blind, sd = state["proxies"] is not None, state["sd"]
        model = context.get_qualification_model(sample, is_blind)
        action_space = (
            UnconstrainedActionSpace(**state["moves"])
            if state["moves"]
            else context.action_builder.build_action_space(scorer, sd, model, sample)
        )
        optional = state.get("unseen"), state.get("honest_worth", 0.0)
        return cls(context, scorer, action_space, state["mean"], sd, is_blind, model, *optional)

    @property
    def standardised_scorer(self) -> StandardisedScorer:
        return StandardisedScorer(self.scorer, self.mean, self.sd)

    @property
    def cost_coefficients(self) -> CostCoefficients:
        """Each group's coefficients, before any event changes costs."""
        shape = self.context.scenario.agents.cost.shape
        return self.action_space.compute_cost_coefficients(
            shape, self.context.cost_weights, self.sd
        )

    def standardise_scores(self, scores: Floats) -> Floats:
        """Convert `scores` from the scorer's units to `sd` about the training mean."""
        return (scores - self.mean) / self.sd

    def score_batch(self, batch: Batch, thresholds: Floats) -> NDArray[np.float32]:
        """Return the kernel's scores for the rows of `batch`. `thresholds` is by group, in `sd`."""
        scores = self.standardise_scores(batch.get_scores(self.scorer))
        return cast_scores(scores, thresholds[batch.group])

    def add_candidates(self, candidates: Mapping[str, ScoreModel]) -> ScoreModel:
        """Return this model, with actions for applicants who consider any of `candidates`."""
        scorers = tuple(model.standardised_scorer for model in candidates.values())
        action_space = self.action_space.add_candidates(self.standardised_scorer, scorers)
        if action_space is self.action_space:
            return self
        candidate_sds = {name: model.sd for name, model in candidates.items()}
        return replace(self, action_space=action_space, candidate_sds=candidate_sds)

    def build_parameters(self, believed: Floats, true: Floats, **fields: Any) -> RoundParameters:
        """Return a round's parameters, from thresholds in the `sd` of their own scorers."""
        scenario = self.context.scenario
        believed.flags.writeable = true.flags.writeable = False  # the kernel reads a copy
        return RoundParameters(
            believed=believed,
            true=true,
            cost_coefficients=self.cost_coefficients,
            noise=scenario.decision_maker.noise,
            improvement=self.action_space.get_improvement_rate() * self.sd,
            carryover=scenario.agents.carryover,
            policy=scenario.agents.user_policy,
            **fields,
        )

    def describe_scorer(self) -> dict[str, Any]:
        """Return the scorer's entries in a run's record, without the weights of rare categories."""
        scorer, table = self.scorer, self.context.table
        entries: dict[str, Any] = {"kind": SCORER_TYPE_NAMES[type(scorer)], "inputs": scorer.inputs}
        if isinstance(scorer, LinearScorer):
            rare = table.rare_categories if table else {}
            category_weights = {
                name: {
                    key: value for key, value in weights.items() if key not in rare.get(name, ())
                }
                for name, weights in scorer.category_weights.items()
            }
            entries["intercept"] = scorer.intercept
            entries["weights"] = {**scorer.weights, **category_weights}
        return entries | {"mean": self.mean, "sd": self.sd}

    def get_state(self) -> dict[str, Any]:
        """Return this model's entries in a saved model."""
        return {
            "scorer": serialize_scorer(self.scorer),
            "moves": self.action_space.get_state(),
            "mean": self.mean,
            "sd": self.sd,
            "unseen": self.out_of_fold_scores,
            "honest_worth": self.qualification_slope,
        }


def get_training_scores(sample: Sample, fitted: FittedScorer) -> Floats:
    """Return the cached scores of the training rows, out of fold if `fitted` has those."""
    if fitted.out_of_fold_scores is not None:
        return fitted.out_of_fold_scores
    scorer = fitted.scorer
    return sample.cache.get_or_compute(
        ("scores", scorer), lambda: scorer.score(sample.training.features)
    )


def _compute_moments(scores: Floats, rows: Table) -> tuple[float, float]:
    """Return the weighted mean and standard deviation of the winsorised `scores`."""
    scores = winsorise_columns(scores)
    mean = np.average(scores, weights=rows.weights)
    return float(mean), float(np.sqrt(np.average((scores - mean) ** 2, weights=rows.weights)))


def _estimate_qualification_slope(
    context: ScenarioContext, model: QualificationModel, scorer: Scorer, scores: Floats, rows: Table
) -> float:
    """Return the slope of qualification on `scores` within groups, as if no feature were gamed.

    `scores` are those of `scorer` for `rows`. Only outcomes need the slope, so it is otherwise 0.
    """
    if not context.scenario.agents.outcomes:
        return 0.0
    if model.is_based_on(scorer):
        return model.slope
    centred = scores - rows.compute_group_means(scores)[rows.groups]
    covariance, variance = (
        np.average(centred * values, weights=rows.weights)
        for values in (model.score(rows.features), centred)
    )
    return float(covariance / variance) if variance else 0.0


def _build_action_space(
    context: ScenarioContext, sample: Sample, scorer: Scorer, sd: float, is_blind: bool
) -> ActionSpace:
    """Return the actions on `scorer`. Beside a score column, only that column is known to move."""
    column, model = context.score_column, context.get_qualification_model(sample, is_blind)
    if not column or (is_blind and context.action_builder.mutable):
        return context.action_builder.build_action_space(scorer, sd, model, sample)
    if context.scenario.population.is_immutable:
        return UnconstrainedActionSpace(0.0, {}, 0.0)
    if is_blind:
        weight = sample.cache.get_or_compute(
            ("weight", scorer), lambda: _fit_score_weight(context, scorer)
        )
    else:
        weight = model.get_weight(column)
    honest_share = context.scenario.agents.improvement * (
        column not in context.action_builder.gameable
    )
    return UnconstrainedActionSpace(sd**2, {} if is_blind else {column: 1.0}, honest_share * weight)


def _fit_score_weight(context: ScenarioContext, scorer: Scorer) -> float:
    """Return the weight that `w*` would give to the scores of `scorer`, in place of the user's."""
    assert context.table and context.score_column
    table = context.table.drop_unlabelled()
    features = table.features[list(table.group_columns)].copy()
    features[context.score_column] = scorer.score(table.features)
    return fit_scorer(features, table.labels, table.weights).weights[context.score_column]
