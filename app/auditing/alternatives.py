"""The search for a less discriminatory alternative: a model that never uses the group.

The model is selected on the training rows, so that the held-out rows can test it without bias.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from fairveil.auditing.mitigations import MitigationFitter, MitigationMethod, decide_rows
from fairveil.auditing.pareto_frontier import measure_decisions
from fairveil.auditing.record import MitigationRecord
from fairveil.auditing.safeguards import (
    ACCURACY,
    PROFIT,
    compute_allowance,
    find_class_harms,
    is_same_rate,
)
from fairveil.mechanisms.decision_policy import DecisionPolicy
from fairveil.mechanisms.metrics.verdicts import EPSILON
from fairveil.mechanisms.scorers.lightgbm_export import merge_unlisted_categories
from fairveil.mechanisms.scorers.trees import TreeScorer
from fairveil.mechanisms.training.constrained import ConstrainedFit
from fairveil.mechanisms.typing import Bools, Floats
from fairveil.mechanisms.validation import assign_column
from fairveil.reporting.run.summary import GAP_BY_CONSTRAINT
from fairveil.scenarios.tables.table import Table
from fairveil.simulation.random_streams import RandomStream
from fairveil.simulation.results.classes import measure_classes

MAX_DROPPED_FEATURES = 6
# Tolerances to try besides the requested one, as fractions of the unconstrained gap.
GAP_FRACTIONS = (0.8, 0.6, 0.4, 0.2)
# Added to the loss from removing a feature, as a fraction of the allowance, so that it is positive.
MIN_LOSS = 0.2


class ModelSpec(NamedTuple):
    """A model specification: features to drop, or else a tolerance to train under."""

    dropped_features: tuple[str, ...] = ()
    tolerance: float | None = None


class AlternativeSearch:
    """A search that fits specifications to a training sample, and measures them when held out."""

    def __init__(
        self, fitter: MitigationFitter, training: Table, sample: Table, held_out: Table
    ) -> None:
        """Evaluate greedy backward elimination of features, then a sequence of tolerances.

        `sample` is a subset of `training`, to which `fitter.fair_fit` was fitted.
        """
        assert isinstance(fitter.fair_fit, ConstrainedFit)
        self._fitter, self._fair_fit = fitter, fitter.fair_fit
        self._training, self._sample, self._held_out = training, sample, held_out
        self._gap = GAP_BY_CONSTRAINT.get(fitter.constraint.name, "dp_gap")
        self._objective = PROFIT if fitter.settings.economics else ACCURACY
        self._metrics_by_spec: dict[ModelSpec, dict[str, float]] = {}
        self._decisions_by_spec: dict[ModelSpec, Bools] = {}  # on `sample`
        dropped: tuple[str, ...] = ()
        while feature := self._select_feature_to_drop(
            self._evaluate_spec(ModelSpec(dropped)), dropped
        ):
            dropped += (feature,)
        max_gap = self._metrics_by_spec[ModelSpec()]["training_" + self._gap]
        # A fit is slowest if it cannot meet its tolerance, so skip those that `fair_fit` missed.
        tolerances = [fraction * max_gap for fraction in GAP_FRACTIONS]
        tolerances = [value for value in tolerances if value >= self._fair_fit.solution.tolerance]
        for tolerance in (*tolerances, fitter.requested_tolerance):
            if tolerance < max_gap:
                self._evaluate_spec(ModelSpec(tolerance=tolerance))

    def get_frontiers(self) -> MitigationRecord:
        """Return the record's curves over the dropped features and over the tolerance."""
        points, unconstrained = self._metrics_by_spec.items(), self._metrics_by_spec[ModelSpec()]
        return {
            "feature_frontier": [
                {"dropped": len(names), "last_dropped": "".join(names[-1:]), **point}
                for (names, tolerance), point in points
                if tolerance is None
            ],
            "penalty_frontier": [
                {"tolerance": unconstrained["training_" + self._gap], **unconstrained}
            ]
            + [{"tolerance": bound, **point} for (_, bound), point in points if bound is not None],
        }

    def select_best_spec(self) -> ModelSpec:
        """Return the specification with the smallest gap that harms no class, within the allowance.

        If there is none, one that harms no class is preferred to one within the allowance. One
        whose scores tie too much to meet a fixed selection rate comes last, since its gap is not
        comparable.
        """
        fitter, rows, rule = self._fitter, self._sample, self._fitter.methods["baseline"].rule
        accepted = decide_rows(rule, rows) if rule else np.asarray(rows.decisions)
        metrics, objective = self._metrics_by_spec, "training_" + self._objective
        # An overfitted baseline has an inflated training value, so cap it at the refit's.
        reference = min(
            measure_decisions(fitter, rows, accepted)[self._objective],
            metrics[ModelSpec()][objective],
        )
        min_value = reference - compute_allowance(self._objective, reference)
        settings = fitter.settings
        decisions = {str(spec): mask for spec, mask in self._decisions_by_spec.items()}
        classes = measure_classes(
            rows,
            {"baseline": accepted} | decisions,
            settings,
            settings.resamples,
            RandomStream.TRAINING.create_generator(settings.seed, 1),
        )
        target_rate = fitter.optimizer.acceptance
        return min(
            metrics,
            key=lambda spec: (
                target_rate is not None
                and not is_same_rate(
                    rows.compute_share(self._decisions_by_spec[spec]), target_rate, len(accepted)
                ),
                bool(find_class_harms(classes, str(spec))),
                metrics[spec][objective] < min_value,
                metrics[spec]["training_" + self._gap],
            ),
        )

    def build_method(self, spec: ModelSpec) -> MitigationMethod:
        """Return the method that is `spec`, fitted to all training rows."""
        fitter, training = self._fitter, self._training
        if spec == ModelSpec(tolerance=fitter.requested_tolerance):
            method = fitter.methods["fair_scorer"]
        else:
            method = fitter.create_blind_method(self.fit(spec, training)[0])
        if not (method.rule and isinstance(trees := method.rule.scorer, TreeScorer)):
            return method
        # The audit must measure the model that a LightGBM file can hold.
        scorer = merge_unlisted_categories(trees, training.features)
        return replace(method, rule=replace(method.rule, scorer=scorer))

    def fit(self, spec: ModelSpec, rows: Table) -> tuple[DecisionPolicy, Floats]:
        """Fit `spec` to `rows`. Return the rule, and the scores of `rows` (out of fold if any)."""
        fitter = self._fitter
        if spec.tolerance is None:
            inputs = [name for name in fitter.non_sensitive if name not in spec.dropped_features]
            trained, threshold = fitter.train_scorer(fitter.builtin_learner, rows, inputs), None
        else:
            trained, fit = fitter.fit_fair_scorer(rows, spec.tolerance)
            threshold = fit.thresholds[0]
        scores = trained.get_training_scores(rows.features)
        threshold = (
            fitter.compute_common_threshold(scores, rows) if threshold is None else threshold
        )
        return fitter.create_policy(trained.scorer, threshold), scores

    def _fit_sample(self, spec: ModelSpec) -> tuple[DecisionPolicy, Floats]:
        """Return `fit` for the sample, from `fair_fit` if a refit would repeat it or fail too."""
        fitter, (trained, solution) = self._fitter, self._fair_fit
        features, index = self._training.features, self._sample.features.index
        is_unmet = solution.tolerance > fitter.requested_tolerance
        if spec.tolerance == fitter.requested_tolerance and (
            is_unmet or len(index) == len(features)
        ):
            scores = trained.get_training_scores(features)[features.index.get_indexer(index)]
            return fitter.create_policy(trained.scorer, solution.thresholds[0]), scores
        return self.fit(spec, self._sample)

    def _evaluate_spec(self, spec: ModelSpec) -> DecisionPolicy:
        """Fit `spec`, store its training and held-out metrics, and return its rule."""
        rule, scores = self._fit_sample(spec)
        sample, test_rows = self._sample, self._held_out
        accepted = decide_rows(rule, test_rows)
        self._decisions_by_spec[spec] = decide_rows(rule, sample, scores)
        self._metrics_by_spec[spec] = measure_decisions(
            self._fitter, sample, self._decisions_by_spec[spec], "training_"
        ) | measure_decisions(self._fitter, test_rows, accepted)
        return rule

    def _select_feature_to_drop(self, rule: DecisionPolicy, dropped: tuple[str, ...]) -> str | None:
        """Return the feature whose removal narrows the gap most per unit of the objective, if any.

        Removal is approximated by fixing the feature at its median, which needs no refit.
        """
        fitter, rows = self._fitter, self._sample
        inputs = [name for name in fitter.non_sensitive if name not in dropped]
        if len(dropped) == MAX_DROPPED_FEATURES or len(inputs) == 1:
            return None

        def compute_gap_and_objective(features: pd.DataFrame) -> tuple[float, float]:
            """Return the gap and the accuracy or profit of `rule`'s scorer on `features`."""
            scores = rule.scorer.score(features)
            policy = fitter.create_policy(
                rule.scorer, fitter.compute_common_threshold(scores, rows)
            )
            metrics = measure_decisions(fitter, rows, decide_rows(policy, rows, scores))
            return metrics[self._gap], metrics[self._objective]

        gap, value = compute_gap_and_objective(rows.features)
        min_loss = MIN_LOSS * compute_allowance(self._objective, value) or EPSILON
        ratios = {}
        for name in inputs:
            column = rows.features[name]
            median = column.sort_values().array[np.full(len(column), column.count() // 2)]
            new_gap, new_value = compute_gap_and_objective(
                assign_column(rows.features, name, median)
            )
            ratios[name] = (gap - new_gap) / (max(value - new_value, 0) + min_loss)
        best = max(ratios, key=ratios.__getitem__)
        return best if ratios[best] > 0 else None
