"""Retraining: the rules are refitted every few rounds, on what applicants have submitted."""

from dataclasses import replace
from typing import Any

import numpy as np

from fairveil.mechanisms.metrics.confusion import safe_divide
from fairveil.scenarios.models.fitting import train_scorer
from fairveil.scenarios.tables.table import Table
from fairveil.simulation.applicants import Applicants
from fairveil.simulation.populations.base import Sample
from fairveil.simulation.populations.tabular import TableCohort
from fairveil.simulation.replicate import Replicate
from fairveil.simulation.training.postprocessing import ThresholdFitter
from fairveil.simulation.training.rule_set import RuleSet
from fairveil.simulation.training.score_model import ScoreModel, get_training_scores

MIN_WEIGHT_SHARE = 1e-6  # of a row's weight, so that the row keeps its rank among the scores


class Retrainer:
    """The refits of one model, which learn only from `applicants`: the training rows.

    Those apply in every round too, so the model's own applicants stay held out.
    """

    def __init__(
        self, applicants: Applicants, cohort: TableCohort, replicate: Replicate, initial: RuleSet
    ) -> None:
        self.applicants, self._replicate, self._initial_rule_set = applicants, replicate, initial
        indices = applicants.cohort_index.get_cohort_indices(np.arange(applicants.size))
        self._rows = cohort.table.select_rows(indices)
        if (scores := applicants.score_model.out_of_fold_scores) is not None:
            applicants.replace_scores(scores[cohort.order[indices]])
        context, model = initial.context, initial.score_model
        is_full = not model.is_blind or replicate.is_full_scorer(model.scorer)
        self._keeps_scorer = bool(
            ((context.user_model or context.score_column) and is_full)
            or (context.score_column and not context.action_builder.mutable)
        )
        self._refits_mechanism_scorers = context.scenario.decision_maker.has_mechanism_scorers
        # Whether fitting a mechanism reads the submitted features, besides their scores.
        self._reads_features = bool(
            self._refits_mechanism_scorers or self._rows.decline_rules or self._rows.exposure
        )

    def refit_rules(self, previous: RuleSet) -> RuleSet:
        """Return rules for the latest submissions, labelled by qualification after the move."""
        context, applicants, model = previous.context, self.applicants, previous.score_model
        rows = replace(self._rows, labels=applicants.read_column("qualified").copy())
        if context.scenario.decision_maker.observes == "accepted":
            rows = _hide_rejected_labels(rows, applicants)
        if self._reads_features or not self._keeps_scorer:
            features = applicants.action_model.get_submitted_features(np.arange(applicants.size))
            rows = replace(rows, features=features)
        # No feature shows the score changes from outcomes, but the thresholds apply to them.
        sample, score_changes = self._build_sample(rows), applicants.read_column("score_change")
        if not self._keeps_scorer:
            inputs = [name for name in rows.features if name in model.scorer.inputs]
            fitted = train_scorer(
                self._replicate.learner, rows, inputs, model.scorer, context.directions
            )
            model = ScoreModel.from_sample(context, sample, fitted, model.is_blind)
            scores = get_training_scores(sample, fitted) + model.sd * score_changes
        elif self._refits_mechanism_scorers:
            scores = model.scorer.score(rows.features) + model.sd * score_changes
        else:
            scores = model.mean + model.sd * applicants.read_column("position").astype("f8")
        fitter = ThresholdFitter(context, rows, scores, previous.acceptance)
        trainer = self._replicate.build_trainer(fitter, sample)
        return replace(previous, score_model=model, trainer=trainer, is_strict=False)

    def use_out_of_fold_scores(self, refitted: RuleSet) -> None:
        """Shift the training rows' scores to those of fits that did not see them."""
        applicants, model = self.applicants, self.applicants.score_model
        if model.out_of_fold_scores is not None:
            in_sample = model.scorer.score(_get_fitter(refitted).rows.features)
            scores = model.mean + model.sd * applicants.read_column("score").astype("f8")
            applicants.replace_scores(scores + (model.out_of_fold_scores - in_sample))

    def get_rule_state(self, refitted: RuleSet) -> dict[str, Any]:
        """Return the stored form of `refitted`, with the data that it was fitted to."""
        fitter = _get_fitter(refitted)
        state = refitted.get_state() | {"scores": fitter.scores, "labels": fitter.rows.labels}
        if fitter.rows.labelled is not None:
            state["observed"] = {"labelled": fitter.rows.labelled, "weights": fitter.rows.weights}
        if self._reads_features:
            state["submitted"] = refitted.context.action_builder.action_set.encode_features(
                fitter.rows.features
            )
        return state

    def restore_rules(self, state: dict[str, Any]) -> RuleSet:
        """Return the rule set that `get_rule_state` stored."""
        initial, replicate, context = (
            self._initial_rule_set,
            self._replicate,
            self._replicate.context,
        )
        rows = replace(self._rows, labels=state["labels"], **state.get("observed", {}))
        if "submitted" in state:
            features = context.action_builder.action_set.assign_values(
                rows.features, state["submitted"]
            )
            rows = replace(rows, features=features)
        fitter = ThresholdFitter(context, rows, state["scores"], state["acceptance"])
        trainer = replicate.build_trainer(fitter, self._build_sample(rows))
        user_scorer = initial.score_model.scorer
        return RuleSet.from_state(state, context, replicate.sample, trainer, user_scorer)

    def _build_sample(self, rows: Table) -> Sample:
        """Return `rows` as a sample that keeps the initial covariance, and so the same costs."""
        return self._replicate.sample.replace_rows(rows)


def _hide_rejected_labels(rows: Table, applicants: Applicants) -> Table:
    """Return `rows` with labels for the accepted only.

    With random acceptance, each accepted row is weighted by its inverse probability. The weight
    that this adds is taken from the group's rejected rows, so that every group keeps its size. A
    declined row keeps its weight, since no accepted row stands for it.
    """
    is_accepted, weights = applicants.read_column("accepted").copy(), rows.weights
    if applicants.terms.random_acceptance:
        base = np.ones(len(is_accepted)) if weights is None else weights
        is_declined = applicants.read_column("declined")
        probabilities = np.where(is_declined, 1, applicants.true_chances().astype("f8"))
        extra = base * is_accepted * (1 / probabilities - 1)
        extra_totals = np.bincount(rows.groups, extra)
        rejected_totals = np.bincount(rows.groups, base * ~(is_accepted | is_declined))
        transferred = np.minimum(extra_totals, rejected_totals)
        added_share, removed_share = (
            np.nan_to_num(safe_divide(transferred, totals))[rows.groups]
            for totals in (extra_totals, rejected_totals)
        )
        rejected_weights = base * np.maximum(1 - removed_share * ~is_declined, MIN_WEIGHT_SHARE)
        weights = np.where(is_accepted, base + added_share * extra, rejected_weights)
    return replace(rows, labels=rows.labels & is_accepted, labelled=is_accepted, weights=weights)


def _get_fitter(refitted: RuleSet) -> ThresholdFitter:
    """Return the fitter of `refitted`, which holds the rows that it was fitted to."""
    assert isinstance(refitted.trainer.fitter, ThresholdFitter)
    return refitted.trainer.fitter
