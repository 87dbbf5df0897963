"""Stage declarations, cache invalidation and the compile cache."""

import numpy as np
import pytest
from builders import THRESHOLDS, make_round_runner

from fairveil import InputError
from fairveil.agents import state
from fairveil.agents.engine import cpu, stage
from fairveil.agents.engine.dtypes import TILE, ZERO
from fairveil.agents.engine.primitives import accumulate, lanes, reduce_sum
from fairveil.agents.engine.stage import Input, Output, Parameter, Sum
from fairveil.agents.stages.policy import USER_DEFINED
from fairveil.agents.versions import Versions
from fairveil.mechanisms.runtime.jit import hash_code

SIZES = [TILE + 5, 40]


def make_runner(**parameters):
    scores = np.linspace(-1, 1, sum(SIZES))
    return make_round_runner(
        scores, np.full(4, 0.25), THRESHOLDS, sizes=SIZES, true=1, **parameters
    )


def record_launches(monkeypatch, runner):
    """Return a list that receives the names of the stages of each launch."""
    launches, launch_stages = [], runner.scheduler.launch_stages

    def record_launch(stages, tiles=None):
        launches.append([entry.function.__name__ for entry in stages])
        launch_stages(stages, tiles)

    monkeypatch.setattr(runner.scheduler, "launch_stages", record_launch)
    return launches


def test_a_new_stage_needs_only_its_declarations(monkeypatch):
    monkeypatch.setitem(state.FIELDS, "margin", state.StateField("f4", default=0))
    monkeypatch.setitem(stage.STATISTICS, "margin_sum", False)  # removed again after the test

    @stage.declare_stage
    def compute_margins(
        count: int, score: Input, margin: Output, true_threshold: Parameter, margin_sum: Sum
    ):
        total = ZERO
        for i in lanes(count):
            margin[i] = score[i] - true_threshold
            total = accumulate(total, margin[i])
        margin_sum[0] = reduce_sum(total)

    scheduler = make_runner().scheduler
    scheduler.enqueue(compute_margins)
    groups = np.repeat([0, 1], SIZES)
    expected = np.linspace(-1, 1, sum(SIZES)) - THRESHOLDS[1, groups]
    np.testing.assert_allclose(scheduler.read_column("margin"), expected, atol=1e-6)
    sums = scheduler.collect_statistics()["margin_sum"]
    np.testing.assert_allclose(sums, np.bincount(groups, expected), rtol=1e-5)


def test_a_cached_value_is_recomputed_only_after_one_of_its_inputs_changes():
    versions, values = Versions(), iter(range(10))
    results = []
    for changed in ("other", "other", "first", "other", "second"):
        versions.mark_changed(changed)
        results.append(versions.get_cached("key", ("first", "second"), lambda: next(values)))
    assert results == [0, 0, 1, 1, 2]


@pytest.mark.parametrize(
    ("parameters", "is_reused"),
    [
        ({}, True),
        ({"turnover": (0.5, 0.5)}, True),
        ({"learning_rate": 0.5}, False),
        ({"carryover": 0.5}, False),
        ({"outcomes": (0.1, -0.1)}, False),
    ],
    ids=str,
)
def test_best_responses_are_reused_while_their_inputs_are_unchanged(
    monkeypatch, parameters, is_reused
):
    runner = make_runner(**parameters)
    runner.save_initial_state()
    launches = record_launches(monkeypatch, runner)
    for round_index in range(3):
        runner.run_round((0, round_index))
        runner.apply_dynamics()
    assert sum("maximise_utility" in names for names in launches) == (1 if is_reused else 3)
    assert sum("count_results" in names for names in launches) == 3


def test_a_user_function_compiles_only_its_own_stage():
    def halve_move(score, best, reach, beliefs, thresholds, count):
        return best / 2

    def stay_put(score, best, reach, beliefs, thresholds, count):
        return 0.0

    miss_counts = []
    for policy in (halve_move, stay_put):
        runner = make_runner(policy=policy, learning_rate=0.5)
        runner.scheduler.get_writable("policy")[:] = USER_DEFINED
        runner.run_round((0, 0))
        miss_counts.append(cpu._compile_stage.cache_info().misses)
    assert miss_counts[1] - miss_counts[0] == 1
    assert not runner.scheduler.read_column("move").any()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_exception_in_a_user_function_stops_the_round():
    def reject_likelihood(belief, likelihood, rate):
        if likelihood != 0.5:  # the trial call passes 0.5
            raise ValueError("unexpected likelihood")
        return belief

    with pytest.raises(InputError, match="raised an exception") as raised:
        make_runner(update=reject_likelihood).run_round((0, 0))
    assert raised.value.key == "agents.belief.update"


SOURCE = '''
SCALE = 2.0

def scale_value(value):
    """Scale."""
    return SCALE * value + 1

def run_entry(x):
    """Entry."""
    return scale_value(x)
'''


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("SCALE = 2.0", "# A comment.\n\nSCALE = 2.0", True),
        ('"""Scale."""', '"""Multiply by `SCALE`."""', True),
        ("SCALE = 2.0", "SCALE = 3.0", False),
        ("value + 1", "value + 2", False),
        ("value + 1", "value + 1.0", False),
        ("SCALE * value", "SCALE / value", False),
    ],
)
def test_the_compile_cache_key_follows_code_and_not_comments(old, new, is_same):
    digests = []
    for source in (SOURCE, SOURCE.replace(old, new)):
        exec(source, namespace := {"__name__": "fairveil.example"})
        digests.append(hash_code(namespace["run_entry"]))
    assert (digests[0] == digests[1]) == is_same
