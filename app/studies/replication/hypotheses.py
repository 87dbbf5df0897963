"""The PFA paper's claims as hypotheses, each with an effect, an interval and a verdict."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairveil.api import ExecutionOptions
from fairveil.mechanisms.metrics.verdicts import INCONCLUSIVE
from fairveil.scenarios.schema.scenario import Scenario
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.population_cache import PopulationCache
from fairveil.simulation.results.record import TodayRecord
from fairveil.simulation.results.results import Results
from fairveil.simulation.results.today import estimate_today
from fairveil.studies.sampling import ParameterSpace
from fairveil.studies.scenario_discovery import find_region
from fairveil.studies.study import run_variants

RESAMPLES = 20
POINT_BATCH_SIZE = 256  # Every round of a batch is held in memory.
MIN_CONVERGED_BELIEF = 0.9
AS_GIVEN, NO_NOISE, WITH_REVEAL = "as given", "noise 0", ", revealed"
HOLDS, FAILS, DEPENDS = "holds", "fails", "depends on noise"

COMPARED_REGIMES = ["unconstrained", "public", "private", "pfa"]

# Appendix B: agents target the common threshold, learn their group's, and move again from their new
# position.
SECOND_MOVE = {
    "rounds": 2,
    "regimes": ["public", "private"],
    "agents.carryover": 1,
    "events": [{"round": 2, "reveal": True}],
}


class Claim(NamedTuple):
    """A claim, with the function that measures its effect and the size that it must exceed."""

    statement: str
    min_effect: float
    effect: Callable[[Results], Any]  # returns one value for each replicate
    variant: str = ""  # the suffix of the variant that measures it


def _compute_mean_difference(
    measure: str, larger: str, smaller: str, start: int, results: Results
) -> Any:
    """Return each replicate's mean of `larger` less `smaller` in `measure`, from round `start`."""
    minuend, subtrahend = (
        results.get_trajectories(regime, measure) for regime in (larger, smaller)
    )
    return (minuend - subtrahend)[:, start:].mean(axis=1)


def _compute_mover_belief(results: Results) -> Any:
    """Return the movers' final mean belief in the true mechanism, for replicates with any mover."""
    scenario = results.record["scenario"]
    events = sorted(scenario["events"], key=lambda event: event["round"])
    changes = [
        entry["mechanism"]
        for entry in events
        if entry["mechanism"] and entry["round"] <= scenario["rounds"]
    ]
    true_mechanism = [scenario["decision_maker"]["mechanism"], *changes][-1]
    last_round = results.groups.query("regime == 'pfa' and round == round.max()")
    mover_counts = last_round["moved"] * last_round["size"]
    belief_sums = (
        (mover_counts * last_round[f"mover_belief_{true_mechanism}"])
        .groupby(last_round["replicate"])
        .sum()
    )
    return (belief_sums / mover_counts.groupby(last_round["replicate"]).sum()).dropna().to_numpy()


CLAIMS = {
    "Lemma 1": Claim(
        "The mean DP gap is larger under public than unconstrained.",
        0.01,
        partial(_compute_mean_difference, "dp_gap", "public", "unconstrained", 1),
    ),
    "Theorem 1": Claim(
        "Mean welfare is higher under public than private.",
        0.002,
        partial(_compute_mean_difference, "welfare", "public", "private", 1),
    ),
    "Theorem 2": Claim(
        "By the last round, those who move believe in the true mechanism.",
        MIN_CONVERGED_BELIEF,
        _compute_mover_belief,
    ),
    "Theorem 3": Claim(
        "The mean DP gap is smaller under pfa than public.",
        0.01,
        partial(_compute_mean_difference, "dp_gap", "public", "pfa", 1),
    ),
    "Theorem 4": Claim(
        "Mean net welfare is higher under pfa than private.",
        0.002,
        partial(_compute_mean_difference, "net_welfare", "pfa", "private", 1),
    ),
    "Proposition 1": Claim(
        "Two moves, with a reveal between them, cost more under private than public.",
        0.002,
        partial(_compute_mean_difference, "cumulative_cost", "private", "public", -1),
        WITH_REVEAL,
    ),
}


def _compute_mean_effect(claim: Claim, results: Results | None) -> float:
    """Return `claim`'s mean effect over the replicates, or NaN if there is none."""
    return float(np.mean(effects)) if results and len(effects := claim.effect(results)) else np.nan


def build_map_variants(context: ScenarioContext) -> dict[str, dict[str, Any]]:
    """Return the scenario changes of each row of the verdict map, which vary one setting each.

    The cost ratio is the protected group's cost over that of the other groups.
    """
    protected = context.groups[context.protected]
    ranges: dict[str, tuple[str, tuple[float, ...]]] = {
        "cost weight": ("agents.cost.weight", (0.5, 2, 8, 32)),
        "noise": ("decision_maker.noise", (0, 0.03, 0.1, 0.3)),
        "improvement": ("agents.improvement", (0, 0.5, 1)),
        "rate": ("agents.belief.rate", (0.002, 0.05, 0.5, 2)),
        "rounds": ("rounds", (5, 40, 160)),
    }
    return (
        {
            f"cost ratio {ratio:g}": {"agents.cost.by_group": {protected: ratio}}
            for ratio in (0.25, 1, 4)
        }
        | {
            f"{name} {value:g}": {key: value}
            for name, (key, values) in ranges.items()
            for value in values
        }
        | {
            "shared, rate 0.002": {"agents.belief": {"shared": True, "rate": 0.002}},
            "distance cost": {"agents.cost": {"shape": "distance", "p": None}},
        }
    )


class ClaimExperiment:
    """The runs of one scenario that the verdicts need, and the tables of those verdicts."""

    def __init__(
        self,
        name: str,
        scenario: Scenario,
        points: int,
        execution: ExecutionOptions,
        extra: Mapping[str, dict[str, Any]] = {},
    ) -> None:
        """Run the map's settings, any `extra` variants on the same fits, and `points` samples."""
        self.name, self.scenario, cache = name, scenario, PopulationCache()
        context = ScenarioContext(scenario, cache)
        settings: dict[str, dict[str, Any]] = {AS_GIVEN: {}} | build_map_variants(context)
        common_changes = {
            "replicates": RESAMPLES,
            "regimes": COMPARED_REGIMES,
            "population.bootstrap": scenario.population.is_table,
        }
        variants = {
            key: common_changes | changes for key, changes in (settings | dict(extra)).items()
        }
        variants |= {key + WITH_REVEAL: variants[key] | SECOND_MOVE for key in settings}
        self.runs, self.failures = run_variants(scenario, variants, execution, cache)
        if AS_GIVEN in self.failures:
            raise self.failures[AS_GIVEN]
        self.model_name = self.runs[AS_GIVEN].record.get("model")

        rows = [
            (name, title, setting, *self._test_claim(claim, setting), claim.min_effect)
            for title, claim in CLAIMS.items()
            for setting in settings
        ]
        columns = ["scenario", "claim", "setting", "verdict", "effect", "low", "high", "smallest"]
        self.verdict_map = pd.DataFrame(rows, columns=columns)
        as_given, noiseless = (
            self.verdict_map[self.verdict_map["setting"] == label]
            .drop(columns="setting")
            .reset_index(drop=True)
            for label in (AS_GIVEN, NO_NOISE)
        )
        differs = (as_given["verdict"] == HOLDS) != (noiseless["verdict"] == HOLDS)
        differs &= (as_given["effect"] + noiseless["effect"]).notna()
        self.verdicts = as_given.assign(
            verdict=as_given["verdict"].mask(differs, DEPENDS),
            as_given=as_given["verdict"],
            at_noise_0=noiseless["verdict"],
            effect_at_noise_0=noiseless["effect"],
        )
        self._context, self.parameter_space = context, ParameterSpace(context)
        self.points = self._evaluate_points(scenario, points, execution, cache)
        self.verdicts = self.verdicts.join(pd.DataFrame(map(self._summarise_region, CLAIMS)))

    @cached_property
    def today(self) -> TodayRecord:
        """The measures of the unconstrained rule before any agent moves."""
        return estimate_today(self._context)

    def _evaluate_points(
        self, scenario: Scenario, count: int, execution: ExecutionOptions, cache: PopulationCache
    ) -> pd.DataFrame:
        """Return the values of `count` sampled points, and each claim's mean effect at each."""
        points, effects = self.parameter_space.sample_points(count), []
        common_changes = {
            "replicates": self.parameter_space.replicates,
            "regimes": COMPARED_REGIMES,
        }
        for start in range(0, count, POINT_BATCH_SIZE):
            batch = {
                str(index): common_changes | changes
                for index, changes in enumerate(points[start : start + POINT_BATCH_SIZE])
            }
            variants = batch | {
                key + WITH_REVEAL: changes | SECOND_MOVE for key, changes in batch.items()
            }
            runs, _ = run_variants(scenario, variants, execution, cache, needs_intervals=False)
            effects += [
                {
                    title: _compute_mean_effect(claim, runs.get(key + claim.variant))
                    for title, claim in CLAIMS.items()
                }
                for key in batch
            ]
        return self.parameter_space.tabulate_points(points).join(pd.DataFrame(effects))

    def _summarise_region(self, title: str) -> dict[str, Any]:
        """Return the share of points at which the claim `title` holds, and any region of them."""
        defined_points = self.points.dropna(subset=title)
        labels = (defined_points[title] > CLAIMS[title].min_effect).to_numpy()
        region = (
            find_region(defined_points[list(self.parameter_space.ranges)], labels)
            if len(defined_points)
            else None
        )
        region_values = region[2:5] if region else ("", np.nan, np.nan)
        share = labels.mean() if len(defined_points) else np.nan
        return dict(
            zip(
                ("share_of_points", "region", "inside", "outside"),
                (share, *region_values),
                strict=True,
            )
        )

    def _test_claim(self, claim: Claim, setting: str) -> tuple[str, float, float, float]:
        """Return the verdict on `claim` in `setting`, its effect, and the effect's interval."""
        results = self.runs.get(setting + claim.variant)
        if not results or len(claim.effect(results)) < 2:
            return INCONCLUSIVE, np.nan, np.nan, np.nan
        effect = results.estimate_effect(claim.effect)
        return {1: HOLDS, -1: FAILS}.get(
            effect.compare_with(claim.min_effect), INCONCLUSIVE
        ), *effect


def concatenate_tables(experiments: list[ClaimExperiment]) -> dict[str, pd.DataFrame]:
    """Return the tables ``claims``, ``map`` and ``points`` of all `experiments`."""
    return {
        "claims": pd.concat([experiment.verdicts for experiment in experiments], ignore_index=True),
        "map": pd.concat([experiment.verdict_map for experiment in experiments], ignore_index=True),
        "points": pd.concat(
            {
                experiment.verdict_map["scenario"].iloc[0]: experiment.points
                for experiment in experiments
            },
            names=["scenario", "point"],
        ).reset_index(),
    }
