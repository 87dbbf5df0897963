"""`FairClassifier` meets its constraint on new rows and never takes the group as an input."""

import json

import numpy as np
import pandas as pd
import pytest
from builders import DATA
from scipy.special import expit
from sklearn.metrics import recall_score
from sklearn.model_selection import GridSearchCV

import fairveil
from fairveil import FairClassifier, InputError

SCORERS = ["logistic", "boosting"]


def make_data(rows, seed=0, groups="ab"):
    """Return `X`, `y` and groups. `hours` is a weakly predictive proxy; `skill` is no proxy."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(len(groups), size=rows)
    skill, hours = rng.normal(size=rows), rng.normal(1.5 * codes / codes.max(), 1)
    trade = rng.choice(["farm", "mill", "shop"], rows)
    is_favourable = rng.random(rows) < expit(1.5 * skill + 0.6 * hours + (trade == "mill") - 1)
    X = pd.DataFrame({"skill": skill, "hours": hours, "trade": trade})
    return X, 1 * is_favourable, pd.Series(np.array(list(groups))[codes], name="sex")


def compute_gap(constraint, decisions, y, groups):
    def compute_range(rows):
        return np.ptp(pd.Series(decisions[rows]).groupby(groups[rows].to_numpy()).mean())

    masks = {"dp": [y >= 0], "eop": [y == 1], "eo": [y == 1, y == 0]}[constraint]
    return sum(map(compute_range, masks))


@pytest.mark.parametrize("scorer", SCORERS)
@pytest.mark.parametrize(
    ("constraint", "groups"), [("dp", "ab"), ("eop", "ab"), ("eo", "ab"), ("dp", "abcd")]
)
def test_the_gap_holds_on_new_rows(scorer, constraint, groups):
    X, y, sex = make_data(20_000, 0, groups)
    new_X, new_y, new_sex = make_data(60_000, 1, groups)
    fair, unconstrained = (
        FairClassifier(scorer, constraint=constraint, tolerance=tolerance).fit(
            X, y, sensitive_features=sex
        )
        for tolerance in (0.03, 2)
    )
    assert fair.gap_ <= 0.03 + 1e-9
    assert compute_gap(constraint, fair.predict(new_X), new_y, new_sex) < 0.06
    assert compute_gap(constraint, unconstrained.predict(new_X), new_y, new_sex) > 0.1
    assert fair.score(new_X, new_y) > unconstrained.score(new_X, new_y) - 0.045


def test_logistic_accuracy_matches_the_best_line_by_brute_force():
    X, y, sex = make_data(6000)
    X = X[["skill", "hours"]]
    best, is_a = 0.0, (sex == "a").to_numpy()
    for angle in np.linspace(-np.pi / 2, np.pi / 2, 361):
        order = np.argsort(-(X.to_numpy() @ [np.cos(angle), np.sin(angle)]))
        gaps = is_a[order].cumsum() / is_a.sum() - (~is_a)[order].cumsum() / (~is_a).sum()
        correct_counts = (y == 0).sum() + (2 * y[order] - 1).cumsum()
        best = max(best, correct_counts[np.abs(gaps) <= 0.05].max() / len(y))
    fair = FairClassifier(tolerance=0.05).fit(X, y, sensitive_features=sex)
    assert compute_gap("dp", fair.predict(X), y, sex) == pytest.approx(fair.gap_)
    assert best - 0.006 < fair.score(X, y) == pytest.approx(fair.accuracy_)


@pytest.mark.parametrize("scorer", SCORERS)
def test_no_encoding_of_the_group_changes_a_decision(scorer):
    X, y, sex = make_data(2000)
    with_group = X.assign(sex=sex, is_a=sex == "a")
    fair = FairClassifier(scorer, "sex", tolerance=0.05).fit(with_group, y)
    assert fair.inputs_ == list(X)
    swapped = with_group.assign(sex=sex.map({"a": "b", "b": "a"}), is_a=sex != "a")
    array_fitted = FairClassifier(scorer, tolerance=0.05).fit(
        with_group, y, sensitive_features=sex.to_numpy()
    )
    for decisions in (fair.predict(swapped), fair.predict(X), array_fitted.predict(swapped)):
        assert (decisions == fair.predict(with_group)).all()


@pytest.mark.parametrize("scorer", SCORERS)
def test_weighted_selection_rate_and_gap_are_met(scorer):
    X, y, sex = make_data(8000)
    weights = np.where((sex == "a") & (X["skill"] > 0), 2.0, 1.0)
    fair = FairClassifier(scorer, tolerance=0.02, acceptance=0.3)
    accepted = fair.fit(X, y, weights, sex).predict(X)
    assert np.average(accepted, weights=weights) == pytest.approx(0.3, abs=0.02)
    a, b = (np.average(accepted[sex == group], weights=weights[sex == group]) for group in "ab")
    assert abs(a - b) < 0.045 < compute_gap("dp", accepted, y, sex)


def test_rare_unfavourable_labels_do_not_lead_to_accepting_everyone():
    X, y, sex = make_data(5000)
    y = y | (np.random.default_rng(1).random(len(y)) < 0.85)
    fair, free = (FairClassifier(acceptance=share) for share in (None, "free"))
    assert fair.fit(X, y, None, sex).predict(X).mean() == pytest.approx(y.mean(), abs=0.001)
    assert free.set_params(tolerance=0.01).fit(X, y, None, sex).predict(X).mean() > 0.97


def test_string_labels_in_a_grid_search():
    X, y, sex = make_data(1500)
    labels = np.where(y, "good", "poor")
    fair = FairClassifier(group="sex", favourable="good", constraint="eop")
    search = GridSearchCV(fair, {"tolerance": [0.05, 0.2]}, cv=2, scoring="roc_auc")
    search.fit(X.assign(sex=sex), labels)
    assert search.best_score_ > 0.7
    assert recall_score(labels, search.predict(X), pos_label="good") > 0.6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scorer": "forest"}, "scorer: 'forest' is unknown"),
        ({"constraint": "pp"}, "but not under 'pp'"),
        ({"acceptance": 2}, "acceptance: give a share"),
        ({"tolerance": 0, "constraint": "eo"}, "found leaves a gap"),
        ({"group": "trade"}, "or else pass sensitive_features"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    X, y, sex = make_data(501)
    with pytest.raises(InputError, match=message):
        FairClassifier(**options).fit(X, y, sensitive_features=sex)


@pytest.mark.parametrize("scorer", SCORERS)
@pytest.mark.usefixtures("no_alternative_search", "no_audit_diagnostics")
def test_saved_classifier_decides_identically_in_an_audit_and_a_run(scorer, tmp_path):
    X, y, sex = make_data(1500)
    X.loc[::7, "hours"] = X.loc[::11, "trade"] = None
    fair = FairClassifier(scorer, tolerance=0.05).fit(X, y, sensitive_features=sex)
    fair.save(path := tmp_path / "fair.scorer")
    assert (FairClassifier.load(path).predict(X) == fair.predict(X)).all()
    X.assign(sex=sex, y=y, trade=X["trade"].str.upper()).to_csv(tmp_path / "t.csv", index=False)
    roles = {"label": "y", "favourable": 1, "group": "sex"}
    for source in (path, fair):
        audit = fairveil.audit(tmp_path / "t.csv", **roles, scorer=source, threshold=0.5, folds=0)
        assert audit.estimate("baseline", "accuracy")[0] == pytest.approx(fair.score(X, y))
        assert audit.estimate("baseline", "acceptance")[0] == pytest.approx(fair.predict(X).mean())
    population = roles | {"file": tmp_path / "t.csv", "mutable": ["skill"]}
    scenario = {"population": population, "decision_maker": {"scorer": path}, "replicates": 1}
    loaded_scorer = fairveil.StrategicModel(scenario, "public", rng=0).decision_maker.scorer
    assert type(loaded_scorer) is type(fair.scorer_)


@pytest.mark.parametrize("scorer", SCORERS)
def test_scorer_format_1_reproduces_its_scores(scorer):
    stored = pd.read_csv(DATA / "scorer-format-1/scores.csv")
    model = FairClassifier.load(DATA / f"scorer-format-1/{scorer}.scorer")
    np.testing.assert_allclose(model.decision_function(stored), stored[scorer], atol=1e-12)


def test_a_recoded_column_is_refused_but_a_new_category_is_not():
    X, y, sex = make_data(500)
    fair = FairClassifier(tolerance=0.2).fit(X, y, None, sex)
    assert len(fair.predict(X[:1].assign(trade="forge"))) == 1
    with pytest.raises(InputError, match="in 'trade' the model knows"):
        fair.predict(X.assign(trade=X["trade"] == "mill"))


def test_corrupt_file_is_rejected(tmp_path):
    X, y, sex = make_data(500)
    path = tmp_path / "fair.scorer"
    FairClassifier("boosting", tolerance=0.2).fit(X, y, sensitive_features=sex).save(path)
    original = path.read_text()
    for field, value in ((1, 0), (2, 10**6), (0, 99), (4, 10**6)):
        corrupted = json.loads(original)
        corrupted["scorer"]["nodes"][0][field] = value
        path.write_text(json.dumps(corrupted))
        with pytest.raises(InputError, match="Cannot read"):
            FairClassifier.load(path)
        with pytest.raises(InputError, match="cannot read"):
            fairveil.audit(
                X.assign(y=y, sex=sex), label="y", favourable=1, group="sex", scorer=path
            )
