"""The variance that fitting a model with the group as an input adds to its gaps.

Even an uninformative group gets a nonzero weight from sampling error in the training rows, and that
weight shifts its rates. A permutation test that refitted the model would account for this. Adding
noise of the same size to each permutation does so at a fraction of the cost.
"""

import numpy as np
from scipy.special import expit

from fairveil.auditing.mitigations import MitigationFitter
from fairveil.auditing.pareto_frontier import count_confusion
from fairveil.mechanisms.metrics.confusion import GAPS, Metrics, compute_rates
from fairveil.mechanisms.training.split import factorise_people


def estimate_fitting_noise(fitter: MitigationFitter) -> Metrics | None:
    """Return each rate's standard deviation by group that is due to fitting the baseline.

    Return None unless the baseline is fitted here with the group as an input.
    """
    baseline = fitter.methods["baseline"]
    if not (baseline.uses_group and baseline.rule) or fitter.training.score:
        return None
    rows, group_count = fitter.training, len(fitter.training.group_names)
    probabilities = expit(fitter.scorer.score(rows.features))
    weights = (
        np.ones(len(probabilities)) if rows.weights is None else rows.weights / rows.weights.mean()
    )
    units, unit_groups = factorise_people(
        rows.groups, np.arange(len(probabilities)) if rows.person_ids is None else rows.person_ids
    )
    # The sandwich estimate for a group's intercept. The ridge penalty adds 1 to the curvature.
    gradient_variance = np.bincount(
        unit_groups, np.bincount(units, weights * (rows.labels - probabilities)) ** 2, group_count
    )
    curvature = (
        np.bincount(rows.groups, weights * probabilities * (1 - probabilities), group_count) + 1
    )

    scores, threshold = fitter.tuning_scores, np.asarray(baseline.rule.thresholds)[0]
    step = scores.std() / 3 or 1.0
    scores = fitter.tuning.decline_rules.override_scores(fitter.tuning.features, scores)
    lower, upper = (
        compute_rates(
            count_confusion(fitter.tuning, scores >= threshold + shift).sum(axis=0), GAPS.values()
        )
        for shift in (-step, step)
    )
    slopes = {name: np.nan_to_num(abs(lower[name] - upper[name]) / (2 * step)) for name in lower}
    return {name: slope * np.sqrt(gradient_variance) / curvature for name, slope in slopes.items()}
