"""Global sensitivity analysis: a scenario's regimes, compared over its uncertain parameters."""

from __future__ import annotations  # or inspect.signature would look for `BackendName`

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fairveil.agents.engine.backend import BackendName
from fairveil.api import ExecutionOptions, run_cells
from fairveil.mechanisms.notes import serialize_notes
from fairveil.output_directory import OutputDirectory
from fairveil.reporting.criteria import Criterion
from fairveil.reporting.formatting import format_count
from fairveil.reporting.header import describe_subclass
from fairveil.reporting.run.conclusion import judge_withholding
from fairveil.reporting.run.summary import CONTRASTS
from fairveil.scenarios.schema.scenario import Scenario
from fairveil.scenarios.sweep import GridPoint, format_cell
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.population_cache import PopulationCache
from fairveil.simulation.results.record import FailureRecord
from fairveil.simulation.results.results import Results
from fairveil.simulation.results.today import estimate_today
from fairveil.simulation.results.unused_settings import replace_unused_settings
from fairveil.studies import sensitivity_report
from fairveil.studies.record import ExplorationRecord
from fairveil.studies.sampling import DEFAULT_POINT_COUNT, ParameterSpace
from fairveil.studies.scenario_discovery import estimate_total_effects, find_region
from fairveil.studies.study import (
    Study,
    build_criteria,
    compute_regrets,
    load_study_scenario,
    resolve_criteria,
)

if TYPE_CHECKING:
    from fairveil.simulation.model import StrategicModel

FILES = ("points.csv", "regimes.csv", "regions.csv", "sensitivity.csv", "report.html", "study.json")
MIN_REPLICATES = 3  # unless the scenario sets `replicates`; fewer give no useful interval
REGION_COLUMNS = [
    "regime", "baseline", "measure", "is", "share", "rule", "inside", "outside", "checked",
]  # fmt: skip


def explore(
    scenario: Any,
    /,
    *,
    points: int = DEFAULT_POINT_COUNT,
    gap: str | None = None,
    objective: str = "welfare",
    model: Callable[..., StrategicModel] | None = None,
    backend: BackendName = "auto",
    workers: int = 1,
    scheduler: str | None = None,
    progress: bool = False,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **changes: Any,
) -> Study:
    """Compare the regimes over the ranges of a scenario's uncertain parameters.

    The ranges are the scenario's ``uncertain`` keys, or else a default set. The study reports how
    often each regime is best, where that changes, and which parameters matter most.

    Parameters
    ----------
    scenario : str, path-like, dict, Scenario or pandas.DataFrame
        As for :func:`run`, but without a sweep.
    points : int, default 256
        The number of Sobol points over the ranges. Ranking the parameters needs at least 64.
    gap : {"dp_gap", "eo_gap", "eo_max", "pp_gap", "accuracy_gap", "bad_rate", "profit"}, optional
        The measure to weigh against `objective`. The default is the true mechanism's gap.
    objective : {"welfare", "net_welfare", "profit", "bad_rate"}, default "welfare"
        The measure to maximise, or for the bad rate to minimise. Net welfare subtracts the cost of
        moving.
    model : type or functools.partial, optional
        A subclass of :class:`StrategicModel` to simulate, as for :func:`run`.
    backend : {"auto", "cpu", "gpu"}, default "auto"
        The device that simulates the rounds.
    workers : int, default 1
        The maximum number of local processes. It does not change the results.
    scheduler : str, optional
        The address of a Dask scheduler to run on, instead of `workers`.
    progress : bool, default False
        Whether to show a progress bar.
    out : str or path-like, optional
        The directory to save the study in. Each finished job is stored there, and the same call
        resumes, unless it has a `model` or other Python objects. By default nothing is written.
    overwrite : bool, default False
        Whether to replace an earlier study in `out`.
    **changes
        Scenario keys to override, as for :func:`load_scenario`. Those keys do not vary.

    Returns
    -------
    Study
        Its tables are ``points`` (the measures by point and regime), ``regimes`` (how often each is
        best, and its maximum regret), ``regions`` (rules for where one regime beats another) and
        ``sensitivity`` (each parameter's share of the variance). ``failures`` lists failed points.

    Raises
    ------
    InputError
        If the scenario, a range or an argument is invalid, or `out` already holds results.

    Examples
    --------
    >>> import fairveil
    >>> study = fairveil.explore("german", points=2, rounds=2, replicates=2)
    >>> list(study.tables)
    ['points', 'regimes', 'regions', 'sensitivity']
    """
    validated = load_study_scenario(scenario, changes)
    output_directory = (
        OutputDirectory(Path(out).expanduser(), "", FILES, overwrite) if out else None
    )
    criteria = resolve_criteria(validated, gap, objective)
    execution = ExecutionOptions(backend, workers, scheduler, progress, model)
    study = run_exploration(validated, points, *criteria, output_directory, execution)
    if output_directory:
        output_directory.save_result(study)
    return study


def run_exploration(
    scenario: Scenario,
    point_count: int,
    gap: str,
    objective: str,
    destination: OutputDirectory | None,
    execution: ExecutionOptions,
) -> Study:
    """Run `explore` on a validated `scenario`. This stores jobs, but does not save the study."""
    cache = PopulationCache()
    space = ParameterSpace(context := ScenarioContext(scenario, cache), MIN_REPLICATES)
    points = space.sample_points(point_count)
    cells = [
        GridPoint({"point": index}, space.build_scenario(point))
        for index, point in enumerate(points)
    ]
    results = run_cells(
        scenario, execution, cells, cache=cache, condensed=True, output_directory=destination
    )

    today = estimate_today(context)
    criteria = build_criteria(gap, objective, today)
    means = _summarise_points(results, gap, objective)
    inputs = space.tabulate_points(points).loc[means.index.unique("point")].rename_axis("point")
    by_point = means.unstack("regime").reindex(columns=results.regimes, level="regime")
    regions, sensitivity = zip(*_analyse_contrasts(inputs, by_point, criteria), strict=True)
    tables = {
        "points": means[[]].join(inputs).join(means).reset_index(),
        "regimes": _rank_regimes(by_point, criteria),
        "regions": pd.DataFrame([row for rows in regions for row in rows], columns=REGION_COLUMNS),
        "sensitivity": pd.concat(sensitivity, ignore_index=True),
    }
    failures: list[FailureRecord] = [
        {**failure, "values": points[failure["values"]["point"]]} for failure in results.failures
    ]
    first_cell, model_name = results.record["cells"][0], results.record.get("model")
    shared_notes = [note for note in results.notes if note in first_cell["notes"]]
    notes = serialize_notes(
        describe_subclass(model_name)
        + replace_unused_settings(shared_notes, first_cell, context)
        + [
            f"Left out for failing: {format_count(len(failures), 'point')}. With "
            f"{format_cell(failure['values'])}: {failure['message']}"
            for failure in failures[:1]
        ]
    )
    record: ExplorationRecord = {
        "settings": scenario.model_dump(),
        "data_sha256": first_cell["data_sha256"],
        "today": today,
        "ranges": {
            key: parameter_range.model_dump(exclude_none=True)
            for key, parameter_range in space.ranges.items()
        },
        "fixed": space.fixed_keys,
        "points": len(inputs),
        "replicates": space.replicates,
        "gap": gap,
        "objective": objective,
        "failures": failures,
        "notes": notes["notes"],
        "warnings": notes["warnings"],
    }
    if model_name:
        record["model"] = model_name
    report = sensitivity_report.SensitivityReport(tables, record, space.describe_ranges())
    return Study.from_report(
        "What survives the assumptions",
        tables,
        record,
        report.build_brief_report(),
        report.build_full_report(),
    )


def _summarise_points(results: Results, gap: str, objective: str) -> pd.DataFrame:
    """Return the mean measures, the worst-off group's objective and the verdicts.

    The table is indexed by point and regime.
    """
    rows = {}
    for values, cell in results.cells():
        group_objectives = cell.get_group_means("welfare", "mean")
        if objective == "net_welfare":
            group_objectives -= cell.get_group_means("cost", "mean")
        worst_off = group_objectives.loc[:, cell.get_comparison().compared].min(axis=1)
        verdicts, standings = cell.four_fifths("mean"), judge_withholding(cell, gap, objective)
        for regime in cell.regimes:
            rows[values["point"], regime] = (
                worst_off[regime],
                verdicts[regime],
                str(standings.get(regime, "")),
            )
    means = results.summary("mean").rename_axis(columns=None)
    columns = ["worst_off", "four_fifths", "against_public"]
    return means.join(pd.DataFrame([rows[key] for key in means.index], means.index, columns))


def _rank_regimes(by_point: pd.DataFrame, criteria: dict[str, Criterion]) -> pd.DataFrame:
    """Return how often each regime is best or passes the four-fifths rule, and its maximum regret.

    `by_point` has a row for each point, and a column for each measure and regime.
    """
    columns = {}
    for name, (measure, sign, material_size) in criteria.items():
        values = (sign * by_point[measure]).dropna()
        regrets = compute_regrets(values)
        is_near_best = regrets <= material_size
        columns[f"best_{name}"] = is_near_best.mean()
        columns[f"alone_{name}"] = is_near_best.mul(is_near_best.sum(axis=1) == 1, axis=0).mean()
        columns[f"regret_{name}"] = regrets.max()
    verdicts = by_point["four_fifths"]
    columns |= {"passes": (verdicts == "pass").mean(), "fails": (verdicts == "fail").mean()}
    return pd.DataFrame(columns).reset_index()


def _analyse_contrasts(
    inputs: pd.DataFrame, by_point: pd.DataFrame, criteria: dict[str, Criterion]
) -> Iterator[tuple[list[tuple[Any, ...]], pd.DataFrame]]:
    """Yield the region rows and the sensitivity table for each pair of regimes and each measure.

    A regime that is in no pair has no regions, and the sensitivities are those of its level.
    """
    regimes = list(by_point["welfare"])
    pairs = [pair for pair in CONTRASTS if set(pair) <= set(regimes)]
    unpaired = [(name, "") for name in regimes if not any(name in pair for pair in pairs)]
    for regime, baseline in pairs + unpaired:
        for measure, sign, material_size in (criteria["gap"], criteria["objective"]):
            advantage = (
                sign * (by_point[measure][regime] - by_point[measure].get(baseline, 0))
            ).to_numpy("f8")
            is_finite, rows = np.isfinite(advantage), []
            for direction, signed_advantage in (
                (("better", advantage), ("worse", -advantage))
                if baseline and is_finite.any()
                else ()
            ):
                is_material = signed_advantage[is_finite] > material_size
                region = find_region(inputs[is_finite], is_material)
                rule = region[2:] if region else ("", np.nan, np.nan, 0)
                rows.append((regime, baseline, measure, direction, is_material.mean(), *rule))
            shares = (
                estimate_total_effects(inputs, advantage)
                .rename_axis("key")
                .reset_index(name="share")
            )
            labels = {
                "regime": regime,
                "baseline": baseline,
                "measure": measure,
                "sd": pd.Series(advantage).std(),
            }
            yield rows, shares.assign(**labels)[[*labels, "key", "share"]]
