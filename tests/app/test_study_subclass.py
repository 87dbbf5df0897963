"""Studies that simulate a subclass of `StrategicModel`."""

import pytest

import fairveil
from fairveil.studies.replication import hypotheses, pfa_paper, rawls_paper

SMALL = {"rounds": 2, "population": {"size": 200, "gaussian": {"training_size": 400}}}
NOTE = "Simulated with FixedBeliefs, a subclass of StrategicModel."


class FixedBeliefs(fairveil.StrategicModel):
    """A model in which agents never update their beliefs."""

    def learn(self):
        pass


def test_explore_simulates_and_records_the_subclass():
    options = SMALL | {"points": 2, "replicates": 2, "regimes": ["public", "pfa"]}
    built_in, subclassed = (
        fairveil.explore("gaussian", model=model, **options) for model in (None, FixedBeliefs)
    )
    built_in_beliefs, fixed_beliefs = (
        study.tables["points"].query("regime == 'pfa'")["belief_true"].tolist()
        for study in (built_in, subclassed)
    )
    assert fixed_beliefs == pytest.approx([0.25, 0.25])
    assert built_in_beliefs != pytest.approx(fixed_beliefs)
    assert subclassed.record["model"] == "FixedBeliefs" and NOTE in subclassed.record["notes"]
    assert "model" not in built_in.record


@pytest.mark.parametrize("model", [None, FixedBeliefs])
def test_design_treats_options_as_identical_only_in_the_built_in_model(model):
    study = fairveil.design(
        "gaussian", model=model, pool=[], replicates=1, agents={"policy": "never"}, **SMALL
    )
    report = study.texts["report.html"]
    assert ("is the same by construction" in report) == (model is None)
    assert ("cannot matter" in report) == (model is None)
    assert (NOTE in study.record["notes"]) == (model is not None)


def test_reproduce_omits_the_closed_forms_for_a_subclass(monkeypatch):
    monkeypatch.setattr(hypotheses, "RESAMPLES", 2)
    monkeypatch.setattr(rawls_paper, "SPLITS", 1)
    monkeypatch.setattr(pfa_paper, "DATA_SETS", ["german"])
    # Restrict the verdict map to the two settings that the report requires.
    variants = {"noise 0": {"decision_maker.noise": 0}, "rate 0.002": {"agents.belief.rate": 0.002}}
    monkeypatch.setattr(
        hypotheses, hypotheses.build_map_variants.__name__, lambda context: variants
    )
    study = fairveil.reproduce(model=FixedBeliefs, points=2, rounds=2)
    claims, report = study.tables["claims"].set_index("claim"), study.texts["report.html"]
    assert claims.loc["Theorem 2", "effect"] == pytest.approx(0.25)
    assert study.record["model"] == "FixedBeliefs" and NOTE in report
    assert "Appendix A.4" not in report and "Eq. 41" in report
