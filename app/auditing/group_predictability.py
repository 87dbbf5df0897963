"""The predictability of the group after blinding, and the cost of dropping more proxies."""

import numpy as np
import pandas as pd

from fairveil.auditing.mitigations import MitigationFitter, decide_rows
from fairveil.auditing.pareto_frontier import measure_decisions
from fairveil.auditing.record import Records
from fairveil.mechanisms.metrics.confusion import compute_auc
from fairveil.mechanisms.scorers.linear import fit_scorer, is_categorical, limit_to_one_thread
from fairveil.scenarios.tables.table import Table

MAX_DROPPED_PROXIES = 8


class GroupPredictabilityTest:
    """Classifiers of the protected against the reference group, scored on held-out rows."""

    def __init__(
        self, fitter: MitigationFitter, training: Table, held_out: Table, pair: tuple[int, int]
    ) -> None:
        """Select the training and the held-out rows of the two groups that `pair` indexes."""
        self._fitter, self._training, self._held_out = fitter, training, held_out
        self._pair_tables = [
            rows.select_rows(np.isin(rows.groups, pair)) for rows in (training, held_out)
        ]
        self._is_protected = [rows.groups == pair[0] for rows in self._pair_tables]

    def compute_predictability(self) -> dict[str, dict[str, float]]:
        """Return the group's AUC from each blinded method's features, by classifier.

        Trees are included because they detect dependence that a linear classifier cannot.
        """
        blinding = self._fitter.blinding
        frames_by_method = {
            "blind": [rows.features[self._fitter.non_sensitive] for rows in self._pair_tables]
        }
        if blinding.retained_features:
            frames_by_method["blind_proxies"] = [
                blinding.transform(rows.features, rows.groups) for rows in self._pair_tables
            ]
        return {
            method: {
                "linear": self._compute_linear_auc(*frames),
                "trees": self._compute_tree_auc(*frames),
            }
            for method, frames in frames_by_method.items()
        }

    def compute_sensitivity(self) -> Records:
        """Return the held-out metrics as the strongest proxies are dropped one at a time.

        The column ``cut`` is the lowest cutoff on proxy strength that retains the other features.
        """
        strengths, training = self._fitter.blinding.ranking["strength"], self._training
        points = []
        for dropped_count in range(
            min(MAX_DROPPED_PROXIES, int((strengths > 0).sum()), len(strengths) - 1) + 1
        ):
            retained = list(strengths.index[dropped_count:])
            trained = self._fitter.train_scorer(self._fitter.learner, training, retained)
            scores = trained.get_training_scores(training.features)
            threshold = self._fitter.compute_common_threshold(scores, training)
            accepted = decide_rows(
                self._fitter.create_policy(trained.scorer, threshold), self._held_out
            )
            points.append({
                "cut": strengths.iloc[dropped_count],
                "dropped": dropped_count,
                "last_dropped": strengths.index[dropped_count - 1] if dropped_count else "",
                "group_auc": self._compute_linear_auc(
                    *(rows.features[retained] for rows in self._pair_tables)
                ),
                **measure_decisions(self._fitter, self._held_out, accepted),
            })  # fmt: skip
        return points

    def _compute_linear_auc(self, training: pd.DataFrame, held_out: pd.DataFrame) -> float:
        """Return the held-out AUC of a logistic regression that predicts the group."""
        return compute_auc(
            fit_scorer(training, self._is_protected[0]).score(held_out), self._is_protected[1]
        )

    def _compute_tree_auc(self, *frames: pd.DataFrame) -> float:
        """Return the AUC of boosted trees, given the training and the held-out features."""
        from sklearn.ensemble import HistGradientBoostingClassifier

        training, held_out = (
            np.column_stack(
                [
                    column.cat.codes if is_categorical(column) else column.fillna(-1e30)
                    for _, column in frame.items()
                ]
            )
            for frame in frames
        )
        trees = HistGradientBoostingClassifier(max_iter=30, learning_rate=0.2, early_stopping=False)
        with limit_to_one_thread():
            scores = trees.fit(training, self._is_protected[0]).decision_function(held_out)
        return compute_auc(scores, self._is_protected[1])
