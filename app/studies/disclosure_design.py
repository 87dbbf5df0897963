"""The search for the best disclosure: nothing, everything, or a set of candidate mechanisms."""

from __future__ import annotations  # or inspect.signature would look for `StrategicModel`

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations, product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fairveil.agents.engine.backend import BackendName
from fairveil.api import ExecutionOptions, run_cells
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.metrics.verdicts import Effect
from fairveil.mechanisms.notes import serialize_notes
from fairveil.mechanisms.thresholds.constraints import NONE
from fairveil.mechanisms.thresholds.randomised import LINEAR_CONSTRAINTS
from fairveil.mechanisms.typing import Floats
from fairveil.reporting import small_groups
from fairveil.reporting.criteria import LENDER_MEASURES, Criterion
from fairveil.reporting.header import describe_subclass
from fairveil.reporting.standings import Standing
from fairveil.scenarios.loader import load_scenario, to_yaml
from fairveil.scenarios.schema.scenario import Scenario
from fairveil.scenarios.sweep import GridPoint
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.population_cache import PopulationCache
from fairveil.simulation.populations.tabular import TablePopulation
from fairveil.simulation.random_streams import RandomStream
from fairveil.simulation.results.run_tables import average_by
from fairveil.simulation.results.today import estimate_today
from fairveil.simulation.results.unused_settings import replace_unused_settings
from fairveil.studies import disclosure_report
from fairveil.studies.disclosure_report import EVERYTHING, NOTHING
from fairveil.studies.record import DesignRecord
from fairveil.studies.sampling import MAX_REPLICATES, ParameterSpace
from fairveil.studies.study import (
    Study,
    build_criteria,
    collect_input_errors,
    compute_regrets,
    load_study_scenario,
    resolve_criteria,
)

if TYPE_CHECKING:
    from fairveil.simulation.model import StrategicModel

FILES = ("options.csv", "confirmation.csv", "scenario.yaml", "report.html", "study.json")
OTHER_TOLERANCES = (0.03, 0.1)
INDEX_COLUMNS = ["publish", "point", "replicate"]
MAX_DECOYS = 10  # Every subset of the decoys is simulated.
CONFIRMATION_REPLICATES, MAX_CONFIRMATION_POINTS = 20, 16


def design(
    scenario: Any,
    /,
    *,
    limit: float | None = None,
    gap: str | None = None,
    objective: str = "welfare",
    pool: Sequence[str] | None = None,
    points: int | None = None,
    model: Callable[..., StrategicModel] | None = None,
    backend: BackendName = "auto",
    workers: int = 1,
    progress: bool = False,
    **changes: Any,
) -> Study:
    """Find what to publish for the best objective within a limit on the gap.

    The options are to publish the true mechanism, nothing, or the true mechanism among any subset
    of other candidates. The best option is then confirmed on applicants outside the search.

    Parameters
    ----------
    scenario : str, path-like, dict, Scenario or pandas.DataFrame
        As for :func:`run`, but without a sweep.
    limit : float, optional
        The largest allowed mean `gap` over the rounds, as a share, or for profit the smallest. The
        default is the value that publishing everything gives.
    gap : {"dp_gap", "eo_gap", "eo_max", "pp_gap", "accuracy_gap", "bad_rate", "profit"}, optional
        The measure to weigh against `objective`. The default is the true mechanism's gap.
    objective : {"welfare", "net_welfare", "profit", "bad_rate"}, default "welfare"
        The measure to maximise, or for the bad rate to minimise. Net welfare subtracts the cost of
        moving.
    pool : sequence of str, optional
        Up to 10 mechanisms that may be published beside the true one. The default is the scenario's
        candidates, the usual constraints, and the true constraint at looser tolerances.
    points : int, optional
        If given, every figure is a mean over this many points of the uncertain keys' ranges.
    model : type or functools.partial, optional
        A subclass of :class:`StrategicModel` to simulate, as for :func:`run`.
    backend : {"auto", "cpu", "gpu"}, default "auto"
        The device that simulates the rounds.
    workers : int, default 1
        The maximum number of local processes. It does not change the results.
    progress : bool, default False
        Whether to show a progress bar.
    **changes
        Scenario keys to override, as for :func:`load_scenario`.

    Returns
    -------
    Study
        Its tables are ``options`` (the search) and ``confirmation`` (the finalists, with 95%
        intervals). ``record["winner"]`` names the best option, and ``texts["scenario.yaml"]`` is
        the scenario that publishes it.

    Raises
    ------
    InputError
        If the scenario or an argument is invalid, or `gap` is undefined for some group.

    Examples
    --------
    >>> import fairveil
    >>> study = fairveil.design("german", pool=["eo"], rounds=2, replicates=1)
    >>> study.tables["options"]["publish"].tolist()
    ['everything', 'nothing', 'dp, eo']
    """
    validated = load_study_scenario(scenario, changes)
    gap, objective = resolve_criteria(validated, gap, objective)
    if limit is not None and gap == "profit":
        if not np.isfinite(limit):
            raise InputError(f"give the least profit per applicant, not {limit:g}.", key="limit")
    elif limit is not None and not 0 <= limit <= (1 if gap == "bad_rate" else 2):
        raise InputError(
            f"give a share of 0 or more, as in 0.05 for 5 points, not {limit:g}.", key="limit"
        )
    options = _build_options(validated, pool)
    full_cache = PopulationCache()
    search_cache, confirmation_cache, confirmation_changes = _split_population(
        validated, full_cache
    )

    space = None if points is None else ParameterSpace(ScenarioContext(validated, search_cache))
    scenarios = [load_scenario(validated, replicates=validated.replicates or MAX_REPLICATES)]
    if space and points is not None:
        scenarios = list(map(space.build_scenario, space.sample_points(points)))

    execution = ExecutionOptions(backend, workers, progress=progress, model=model)
    search = _DesignEvaluation(scenarios, options, objective, search_cache, execution)
    if EVERYTHING in search.failures:
        raise search.failures[EVERYTHING]
    today = estimate_today(ScenarioContext(validated, full_cache))
    criteria = build_criteria(gap, objective, today)
    table = search.summarise_options(criteria["gap"], limit)
    if table[gap].isna().all():
        raise InputError(f"{gap} is undefined for some group.", key="gap", hint="Choose another.")
    if table[objective].isna().all():
        raise InputError(f"{objective} is undefined: nobody is accepted.", key="objective")
    bound = table.set_index("publish").loc[EVERYTHING, gap] if limit is None else limit
    table["within_limit"] = criteria["gap"].is_within_limit(table[gap], bound)
    table["on_frontier"], (winner, *runners_up) = _rank_options(table, criteria)
    rival = runners_up[0] if winner == EVERYTHING and runners_up else EVERYTHING
    maximin_row = table.loc[table["worst_off"].idxmax()]

    finalists = {
        name: options[name] for name in (winner, rival, maximin_row["publish"], EVERYTHING, NOTHING)
    }
    confirmation_scenarios = [
        load_scenario(variant, **confirmation_changes)
        for variant in scenarios[:MAX_CONFIRMATION_POINTS]
    ]
    final_evaluation = _DesignEvaluation(
        confirmation_scenarios, finalists, objective, confirmation_cache, execution
    )
    if final_evaluation.failures:
        raise next(iter(final_evaluation.failures.values()))
    confirmation = final_evaluation.compare_with_public(gap, maximin_row["worst_off_group"])

    standings = disclosure_report.judge_options(
        confirmation, {winner, rival} - {EVERYTHING}, gap, objective, today
    )
    regimes = list(dict.fromkeys(["public", *options[winner]["regimes"]]))
    winning_scenario = load_scenario(validated, **options[winner] | {"regimes": regimes})
    notes = serialize_notes(
        search.collect_notes(ScenarioContext(load_scenario(validated, regimes=None), full_cache))
    )
    record: DesignRecord = {
        "settings": validated.model_dump(),
        "gap": gap,
        "objective": objective,
        "limit": limit,
        "bound": bound,
        "winner": winner,
        "rival": rival,
        "today": today,
        "standings": standings,
        "measurable": not set(standings.values())
        <= {Standing.INCONCLUSIVE, Standing.NEGLIGIBLE, Standing.SAME},
        "behind_the_veil": maximin_row["publish"],
        "points": points,
        "not_tried": {name: str(error) for name, error in search.failures.items()},
        "notes": notes["notes"],
        "warnings": notes["warnings"],
    }
    if search.model_name:
        record["model"] = search.model_name
    brief_report, full_report = disclosure_report.build_reports(table, confirmation, record)
    ranges = [space.describe_ranges()] if space else []
    return Study.from_report(
        "What to publish",
        {"options": table, "confirmation": confirmation},
        record,
        brief_report + ranges,
        full_report + ranges,
        {"scenario.yaml": to_yaml(winning_scenario)},
    )


def _rank_options(
    options: pd.DataFrame, criteria: dict[str, Criterion]
) -> tuple[pd.Series, list[str]]:
    """Return the mask of the Pareto frontier of `options`, and their names from the best on.

    Those within the limit come first, by objective. The others follow, by the limited measure.
    """
    scores = pd.DataFrame(
        {name: sign * options[measure] for name, (measure, sign, _) in criteria.items()}
    )
    # Round before sorting, since equal gaps can differ by floating-point error.
    by_gap = scores.round(12).sort_values(["gap", "objective"], ascending=False, kind="stable")
    best_so_far = by_gap["objective"].fillna(-np.inf).cummax().shift(fill_value=-np.inf)
    is_on_frontier = (by_gap["objective"] > best_so_far) & scores["gap"].notna()
    # The stable sort breaks ties in favour of the fewest candidates.
    is_within_limit = options["within_limit"]
    rank_scores = scores["objective"].where(is_within_limit, scores["gap"]).fillna(-np.inf)
    order = np.lexsort((-rank_scores, ~is_within_limit))
    return is_on_frontier, options["publish"].iloc[order].tolist()


def _build_options(scenario: Scenario, pool: Sequence[str] | None) -> dict[str, dict[str, Any]]:
    """Return the scenario changes of each option, by name, in ascending order of candidate count.

    The options are `EVERYTHING`, `NOTHING`, and the true mechanisms with each subset of `pool`.
    """
    decision_maker, true_mechanisms = scenario.decision_maker, scenario.true_mechanisms
    if pool is None:
        constraint = decision_maker.true_mechanism.constraint_name
        is_fitted = bool(decision_maker.true_mechanism.constraint) and constraint not in (
            NONE,
            *decision_maker.thresholds,
        )
        looser = [f"{constraint}@{tolerance}" for tolerance in OTHER_TOLERANCES] * is_fitted
        pool = [
            *scenario.candidates,
            NONE,
            *LINEAR_CONSTRAINTS,
            *["pp"] * (not decision_maker.has_mechanism_scorers),
            *looser,
        ]
        pool = (
            [*scenario.candidates, NONE, *decision_maker.scorers]
            if decision_maker.scorers
            else pool
        )
    decoys = [
        name
        for name in dict.fromkeys(entry.strip().lower() for entry in pool)
        if name not in true_mechanisms
    ]
    if len(decoys) > MAX_DECOYS:
        raise InputError(f"name at most {MAX_DECOYS} beside the true mechanism.", key="candidate")
    prior = scenario.agents.belief.prior
    common_changes = {"agents.belief.prior": prior if isinstance(prior, str) else "uniform"}
    load_scenario(
        scenario, **common_changes, **{"agents.belief.candidates": [*true_mechanisms, *decoys]}
    )
    options: dict[str, dict[str, Any]] = {
        EVERYTHING: {"regimes": ["public"]},
        NOTHING: {"regimes": ["private"]},
    }
    for count in range(1, len(decoys) + 1):
        for subset in combinations(decoys, count):
            # Sorted, so that the order does not reveal the true mechanism.
            published = sorted([*true_mechanisms, *subset])
            retained_thresholds = {
                name: thresholds
                for name, thresholds in decision_maker.thresholds.items()
                if name in published
                or decision_maker.get_mechanism(name).constraint
                or name in decision_maker.scorers
            }
            options[", ".join(published)] = common_changes | {
                "regimes": ["pfa"],
                "agents.belief.candidates": published,
                "decision_maker.thresholds": retained_thresholds,
            }
    return options


def _split_population(
    scenario: Scenario, cache: PopulationCache
) -> tuple[PopulationCache, PopulationCache, dict[str, Any]]:
    """Return the search's and the confirmation's populations, and the confirmation's changes.

    A table is split by rows. Gaussian groups are sampled again with another seed.
    """
    changes: dict[str, Any] = {"replicates": CONFIRMATION_REPLICATES}
    table, key = cache.get_population(scenario).table, PopulationCache.compute_key(scenario)
    if table is None:
        return PopulationCache(), PopulationCache(), changes | {"seed": scenario.seed + 1}
    is_held_out = table.draw_held_out_mask(
        RandomStream.SET_ASIDE.create_generator(scenario.seed, 0)
    )
    search_rows = replace(table.select_rows(~is_held_out), held_out=None)
    search_rows.check_groups("search on")
    search_cache, confirmation_cache = (
        PopulationCache({key: TablePopulation(rows)})
        for rows in (search_rows, replace(table, held_out=is_held_out))
    )
    return search_cache, confirmation_cache, changes | {"population.bootstrap": True}


class _DesignEvaluation:
    """The results of each option in each scenario. An option that fails in any is excluded."""

    def __init__(
        self,
        scenarios: list[Scenario],
        options: dict[str, dict[str, Any]],
        objective: str,
        cache: PopulationCache,
        execution: ExecutionOptions,
    ) -> None:
        """Simulate `options` in all `scenarios`, and store the errors by option in `failures`."""
        cells, self.failures, self._objective = [], dict[str, InputError](), objective
        for (point, scenario), name in product(enumerate(scenarios), options):
            try:
                cells.append(
                    GridPoint(
                        {"publish": name, "point": point}, load_scenario(scenario, **options[name])
                    )
                )
            except InputError as error:
                self.failures[name] = error
        results = run_cells(
            scenarios[0], execution, cells, cache=cache, condensed=True, needs_intervals=False
        )
        self.failures |= collect_input_errors(results, "publish")
        self.model_name = results.record.get("model")
        self._first_cell = next(results.cells())[1]
        rounds, groups = (
            table[(table["round"] > 0) & ~table["publish"].isin(self.failures)].set_index(
                INDEX_COLUMNS
            )
            for table in (results.rounds, results.groups)
        )
        groups = groups[groups["group"].map(self._first_cell.people()["compared"])].set_index(
            "group", append=True
        )
        self._means = rounds[results.measures]
        self._lender_measures = LENDER_MEASURES * ("profit" in results.measures)
        # The options whose decisions equal those of `EVERYTHING` by construction. A subclass can
        # depend on the regime in any stage, so no other option is known to.
        self._same_options = {EVERYTHING}
        if not self.model_name:
            if not ScenarioContext(scenarios[0], cache).can_move:
                self._same_options = set(options)
            elif scenarios[0].true_mechanisms == (NONE,):
                self._same_options.add(NOTHING)
        self._group_objectives = groups["welfare"] - groups["cost"] * (objective == "net_welfare")

    def collect_notes(self, context: ScenarioContext) -> list[str]:
        """Return the first cell's notes, with the unused settings of the user's `context`."""
        acceptance = self._first_cell.estimate_acceptance_given_rules("last").loc["public"]
        acceptance["judged"] = acceptance["compared"]
        return [
            *describe_subclass(self.model_name),
            *replace_unused_settings(self._first_cell.notes, self._first_cell.record, context),
            *small_groups.describe_small_groups(acceptance, "public"),
        ]

    def summarise_options(self, gap: Criterion, limit: float | None) -> pd.DataFrame:
        """Return each option's means, and over several points its regret and share in `limit`."""
        measures = self._objective, gap.measure, "cost", "acceptance", *self._lender_measures
        table = average_by(self._means[list(dict.fromkeys(measures))], ["publish"])
        groups = self._group_objectives.groupby(["publish", "group"]).mean().unstack()
        table = table.assign(worst_off=groups.min(axis=1), worst_off_group=groups.idxmin(axis=1))
        by_point = average_by(self._means, ["point", "publish"]).unstack()
        if len(by_point) > 1:
            objectives, gaps = by_point[self._objective], by_point[gap.measure]
            sign = Criterion.from_measure(self._objective).sign
            table["worst_regret"] = compute_regrets(sign * objectives).max()
            bounds = gaps[EVERYTHING] if limit is None else limit
            table["share_within_limit"] = gap.is_within_limit(gaps.sub(bounds, axis=0), 0).mean()
        return table.reset_index()

    def compare_with_public(self, gap: str, worst_off: str) -> pd.DataFrame:
        """Return each option's measures and their differences from `EVERYTHING`, with intervals.

        `worst_off` names the group whose objective is reported as the measure ``worst_off``.
        """
        means = average_by(self._means, ["publish", "replicate"])
        by_group = self._group_objectives.groupby(["group", "publish", "replicate"]).mean()
        # The group is absent if it is too small to be compared in this population.
        means["worst_off"] = by_group.get(worst_off, np.nan)
        rows = []
        measures = self._objective, gap, "worst_off", "acceptance", *self._lender_measures
        for name, measure in product(means.index.unique("publish"), dict.fromkeys(measures)):
            values, public_values = (
                means.loc[option, measure].to_numpy() for option in (name, EVERYTHING)
            )
            # The worst-off group's welfare has the same resolution as a gap.
            counts = self._first_cell.count_decisions(
                [measure.replace("worst_off", "dp_gap")], "mean"
            )
            decision_count = np.inf if name in self._same_options else counts[0]
            difference = self._estimate_mean(values - public_values, decision_count)
            rows.append((name, measure, *self._estimate_mean(values), *difference))
        columns = ["value", "low", "high", "less_public", "less_public_low", "less_public_high"]
        return pd.DataFrame(rows, columns=["publish", "measure", *columns])

    def _estimate_mean(self, samples: Floats, decision_count: float = np.inf) -> Effect:
        """Return the mean of `samples`, one for each replicate, with its 95% interval."""
        # The confirmation's replicates are never `Sampling.FIXED`, so only `samples` is needed.
        value, margin = map(
            float, self._first_cell.estimate_statistic(lambda _: samples, decision_count)
        )
        return Effect(value, value - margin, value + margin)
