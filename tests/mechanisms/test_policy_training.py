"""Training keeps monotone directions, counts rates after decline rules, and weighs exposures."""

import numpy as np
import pytest
from lending import INPUTS, find_declined, make_applications
from scipy import linalg, optimize
from sklearn.linear_model import LogisticRegression

from fairveil.mechanisms.scorers.linear import fit_scorer
from fairveil.mechanisms.thresholds.constraints import CONSTRAINTS
from fairveil.mechanisms.training.boosting import fit_boosting
from fairveil.mechanisms.training.constrained import fit_constrained
from fairveil.mechanisms.training.lagrangian import ConstraintSpec, TrainingTargets
from fairveil.mechanisms.training.monotone import SignProjection

TABLE = make_applications(800)
LABELS, GROUPS = TABLE["repaid"].to_numpy(bool), (TABLE["race"] == "White").to_numpy(np.intp)
TARGETS = TrainingTargets(LABELS, GROUPS, np.ones(2, bool))
SPEC = ConstraintSpec(CONSTRAINTS["dp"], 0.12, 0.6)


def count_violations(scorer, features, name, direction):
    """Return the number of rows whose score opposes `direction` along a grid of `name`."""
    grid = np.nanquantile(features[name], np.linspace(0, 1, 12))
    scores = [scorer.score(features.assign(**{name: value})) for value in grid]
    return (direction * np.diff(scores, axis=0) < 0).any(axis=0).sum()


@pytest.mark.parametrize("kind", ["logistic", "boosting"])
@pytest.mark.parametrize("is_constrained", [False, True])
def test_no_row_breaks_a_direction(kind, is_constrained):
    rng = np.random.default_rng(0)
    features = TABLE[INPUTS].mask(rng.random((len(TABLE), len(INPUTS))) < 0.1)
    features.insert(0, "sex", TABLE["sex"].astype("category"))
    directions = {"income": 1, "dti": -1, "ltv": 1}  # the data oppose that of `ltv`

    def fit_model(directions):
        if is_constrained:
            return fit_constrained(kind, features, TARGETS, SPEC, directions).fitted_scorer.scorer
        if kind == "logistic":
            return fit_scorer(features, LABELS, directions=directions)
        return fit_boosting(features, LABELS, None, np.arange(len(TABLE)) % 2, directions).scorer

    assert count_violations(fit_model({}), features, "ltv", 1) > 200
    scorer = fit_model(directions)
    assert not any(count_violations(scorer, features, *item) for item in directions.items())
    assert count_violations(scorer, features, "dti", 1) > 200


def test_active_sign_constraint_equals_dropping_the_feature():
    features = TABLE[["ltv", "dti", "history"]]
    features = (features - features.mean()) / features.std(ddof=0)
    weights = fit_scorer(features, LABELS, directions={"ltv": 1, "dti": -1}).weights
    expected = LogisticRegression(tol=1e-10).fit(features[["dti", "history"]], LABELS).coef_[0]
    assert list(weights.values()) == pytest.approx([0, *expected], abs=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_projection_equals_bounded_least_squares(seed):
    rng = np.random.default_rng(seed)
    matrix, theta, signs = rng.normal(size=(9, 7)), rng.normal(size=7), rng.integers(-1, 2, 7)
    bounds = np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf)
    expected = optimize.lsq_linear(matrix, matrix @ theta, bounds, "bvls").x
    actual = SignProjection(linalg.cho_factor(matrix.T @ matrix), signs)(theta)
    assert actual == pytest.approx(expected, abs=1e-8) and (signs * actual >= 0).all()


@pytest.mark.parametrize("kind", ["logistic", "boosting"])
def test_rates_are_counted_after_decline_rules(kind):
    features, is_declined = TABLE[INPUTS], find_declined(TABLE).to_numpy()
    fitted, solution = fit_constrained(kind, features, TARGETS._replace(declined=is_declined), SPEC)
    accepted = (fitted.get_training_scores(features) >= solution.thresholds[0]) & ~is_declined
    assert accepted.mean() == pytest.approx(0.6, abs=0.002)
    gap = abs(accepted[GROUPS == 0].mean() - accepted[GROUPS == 1].mean())
    assert gap == pytest.approx(solution.gap) and gap <= SPEC.tolerance + 1e-9


def test_selection_rate_above_the_eligible_share_accepts_every_eligible_row():
    is_declined = (TABLE["dti"] > 0.3).to_numpy()
    targets, spec = TARGETS._replace(declined=is_declined), SPEC._replace(tolerance=1)
    solution = fit_constrained("logistic", TABLE[INPUTS], targets, spec).solution
    assert solution.acceptance == pytest.approx(1 - is_declined.mean())
    assert np.isfinite(solution.thresholds).all()


@pytest.mark.parametrize("kind", ["logistic", "boosting"])
def test_errors_are_weighted_by_exposure(kind):
    # `history` predicts repayment of the few large loans, and default on the many small ones.
    is_large = np.arange(len(TABLE)) % 4 == 0
    labels = (TABLE["history"] > 690).to_numpy() == is_large
    features, spec = TABLE[["history"]], ConstraintSpec(CONSTRAINTS["dp"], 1.0)
    for exposures, expected in ((None, 0), (np.where(is_large, 20.0, 1.0), 1)):
        targets = TARGETS._replace(labels=labels, exposures=exposures)
        fitted, solution = fit_constrained(kind, features, targets, spec)
        accepted = fitted.scorer.score(features) >= solution.thresholds[0]
        assert (accepted == labels)[is_large].mean() == pytest.approx(expected, abs=0.1)
