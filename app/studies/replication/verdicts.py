"""The report of the verdicts on the claims, and `judge_claims` for a user's scenario."""

from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd

from fairveil.agents.engine.backend import BackendName
from fairveil.api import ExecutionOptions
from fairveil.mechanisms.errors import join_with_and
from fairveil.mechanisms.metrics.verdicts import INCONCLUSIVE, Effect
from fairveil.reporting.charts import Panel, build_figure, build_heat_map_trace, escape_text
from fairveil.reporting.document import (
    Block,
    Chart,
    Figure,
    Glossary,
    Heading,
    Notes,
    Paragraph,
    TextTable,
)
from fairveil.reporting.effects import format_effect
from fairveil.reporting.formatting import format_percent
from fairveil.reporting.header import describe_scenario, describe_subclass
from fairveil.reporting.sweep.figures import VERDICT_SCALE
from fairveil.reporting.today import describe_today
from fairveil.simulation.model import StrategicModel
from fairveil.simulation.results.io import to_json_compatible
from fairveil.studies.record import ClaimsRecord
from fairveil.studies.replication.hypotheses import (
    AS_GIVEN,
    CLAIMS,
    DEPENDS,
    FAILS,
    HOLDS,
    RESAMPLES,
    ClaimExperiment,
    concatenate_tables,
)
from fairveil.studies.sampling import DEFAULT_POINT_COUNT
from fairveil.studies.study import Study, load_study_scenario

FILES = ("claims.csv", "map.csv", "points.csv", "report.html", "study.json")
USER_SCENARIO_NAME = "Your scenario"
VERDICT_STYLES = {FAILS: (0, "✗"), INCONCLUSIVE: (1, "?"), HOLDS: (2, "✓")}
PAPER = "Lv et al.'s Partial Fairness Awareness (PFA)"
METHOD_DESCRIPTION = (
    f"Each effect is a mean over {RESAMPLES} replicates, with a 95% interval. For a table, they "
    "resample the training and the held-out rows of one split; for Gaussian groups they are fresh "
    "samples. A claim holds if the whole interval is above its smallest effect, fails if it is all "
    "below, and is inconclusive otherwise. It depends on noise if it holds only as given, or only "
    "at noise 0. Points is the share of points over the ranges at which the effect is above its "
    "smallest. A region is fitted to half of them, and its shares are from the other half."
)


def build_summary(experiments: list[ClaimExperiment]) -> Iterator[Block]:
    """Yield how many claims hold, and each one's verdict and share of the points."""
    if not experiments[1:]:
        record = experiments[0].runs[AS_GIVEN].record
        yield from describe_today(experiments[0].today, record["scenario"]["population"])
    verdicts = pd.concat([experiment.verdicts for experiment in experiments])
    counts = verdicts["as_given"].value_counts()
    supported = list(verdicts["claim"][verdicts["as_given"] == HOLDS].unique())
    scenario_names = (
        " or ".join(experiment.name for experiment in experiments)
        if experiments[1:] or experiments[0].name != USER_SCENARIO_NAME
        else "this scenario"
    )
    yield Paragraph(
        f"Of the {len(CLAIMS)} claims of {PAPER}, "
        + (
            f"{join_with_and(supported)} {'hold' if supported[1:] else 'holds'}"
            if supported
            else "none clearly holds"
        )
        + f" as given on {scenario_names}. Of the {len(verdicts)} verdicts, "
        f"{counts.get(FAILS, 0)} are failures and {counts.get(INCONCLUSIVE, 0)} inconclusive.",
        strong=True,
    )
    shares = verdicts.groupby("claim", sort=False)["share_of_points"].mean().dropna()
    if len(shares):
        yield Paragraph(
            f"That turns on the assumptions. Over their ranges, {shares.idxmax()} holds most "
            f"often, at {format_percent(shares.max())} of {len(experiments[0].points):,} points, "
            "and "
            f"{shares.idxmin()} least, at {format_percent(shares.min())}."
        )
    yield from map(Paragraph, describe_subclass(experiments[0].model_name))
    if not experiments[1:]:
        yield describe_scenario(to_json_compatible(experiments[0].scenario.model_dump()))
    rows = [
        [
            title,
            *(
                f"{row.as_given}{'*' * (row.verdict == DEPENDS)}; "
                f"{format_percent(row.share_of_points)}"
                for row in claim_rows.itertuples()
            ),
        ]
        for title, claim_rows in verdicts.groupby("claim", sort=False)
    ]
    caption = (
        "The verdict as given, and the share of the points at which it holds. * It depends on "
        "noise: it holds only as given, or only at noise 0."
    )
    yield TextTable("", ["", *(experiment.name for experiment in experiments)], rows, caption)
    yield Glossary({title: claim.statement for title, claim in CLAIMS.items()})


def build_verdict_section(experiments: list[ClaimExperiment]) -> Iterator[Block]:
    """Yield each experiment's verdict table and regions, then the ranges and the method."""
    for experiment in experiments:
        yield _build_verdict_table(experiment)
        yield from (
            [describe_scenario(to_json_compatible(experiment.scenario.model_dump()))]
            if experiments[1:]
            else ()
        )
        yield from describe_regions(experiment)
    yield experiments[0].parameter_space.describe_ranges()
    yield Paragraph(METHOD_DESCRIPTION, minor=True)


def build_map_section(experiments: list[ClaimExperiment]) -> Iterator[Block]:
    """Yield each experiment's verdict map, and the settings that could not be run."""
    yield Heading("Where each claim holds")
    yield Paragraph(
        "One setting is changed at a time: ✓ holds, ✗ fails, ? inconclusive or undefined.",
        minor=True,
    )
    yield from (Chart(_plot_verdict_map(experiment)) for experiment in experiments)
    yield Notes(
        [
            f"{key} could not be run: {error}"
            for experiment in experiments
            for key, error in experiment.failures.items()
        ]
    )


def describe_regions(experiment: ClaimExperiment) -> Iterator[Block]:
    """Yield a sentence for each claim that has a confirmed region."""
    for row in experiment.verdicts.query("region != ''").itertuples():
        yield Paragraph(
            f"{row.claim} holds {row.region}: at {format_percent(row.inside)} of the points "
            f"that meet the conditions, and {format_percent(row.outside)} of the rest."
        )


def _build_verdict_table(experiment: ClaimExperiment) -> TextTable:
    """Return each claim's verdict and effect in `experiment`."""
    rows = [
        [
            row.claim,
            row.verdict,
            format_effect(Effect(row.effect, row.low, row.high)).lstrip("+"),
            f"{row.smallest:g}",
            row.as_given,
            row.at_noise_0,
            format_percent(row.share_of_points),
        ]
        for row in experiment.verdicts.itertuples()
    ]
    header = ["", "Verdict", "Effect", "Needs", "As given", "Noise 0", "Points"]
    return TextTable(experiment.verdict_map["scenario"].iloc[0], header, rows, labels=2)


def _plot_verdict_map(experiment: ClaimExperiment) -> Figure:
    """Plot the verdicts as a heat map of setting × claim."""
    settings = experiment.verdict_map["setting"].unique()
    verdicts, effects = (
        experiment.verdict_map[name].to_numpy().reshape(len(CLAIMS), -1).T
        for name in ("verdict", "effect")
    )
    colour_indexes, symbols = (
        [[VERDICT_STYLES[cell][part] for cell in row] for row in verdicts] for part in (0, 1)
    )
    cells = build_heat_map_trace(
        list(CLAIMS), list(map(escape_text, settings)), colour_indexes, colorscale=VERDICT_SCALE,
        zmin=0, zmax=2, showscale=False, text=symbols, texttemplate="%{text}", xgap=2, ygap=2,
        customdata=effects.astype(float),
        hovertemplate="%{x}, %{y}: %{customdata:.4f}<extra></extra>",
    )  # fmt: skip
    axes = (
        {"side": "top", "showgrid": False},
        {"autorange": "reversed", "dtick": 1, "showgrid": False},
    )
    return build_figure(
        [Panel("", "", [cells], experiment.name, *axes)], height=110 + 17 * len(settings)
    )


def judge_claims(
    scenario: Any,
    /,
    *,
    points: int = DEFAULT_POINT_COUNT,
    model: Callable[..., StrategicModel] | None = None,
    backend: BackendName = "auto",
    workers: int = 1,
    progress: bool = False,
    **changes: Any,
) -> Study:
    """Test the PFA paper's six claims on a scenario, and find the settings under which each holds.

    Parameters
    ----------
    scenario : str, path-like, dict, Scenario or pandas.DataFrame
        As for :func:`run`, but without a sweep.
    points : int, default 256
        The number of points, over the uncertain keys' ranges, at which each claim is evaluated.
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
        Its tables are ``claims`` (each claim's verdict and effect, with a 95% interval), ``map``
        (the same with one setting changed at a time) and ``points`` (the effects at each point).

    Raises
    ------
    InputError
        If the scenario or an argument is invalid.
    """
    validated = load_study_scenario(scenario, changes)
    execution = ExecutionOptions(backend, workers, progress=progress, model=model)
    experiment = ClaimExperiment(USER_SCENARIO_NAME, validated, points, execution)
    experiments = [experiment]
    record: ClaimsRecord = {
        "settings": validated.model_dump(),
        "data_sha256": experiment.runs[AS_GIVEN].record["data_sha256"],
    }
    if experiment.model_name:
        record["model"] = experiment.model_name
    summary = list(build_summary(experiments))
    return Study.from_report(
        "The claims, on this scenario",
        concatenate_tables(experiments),
        record,
        [*summary, *describe_regions(experiment)],
        [
            *summary,
            *build_map_section(experiments),
            Heading("Verdicts"),
            *build_verdict_section(experiments),
        ],
    )
