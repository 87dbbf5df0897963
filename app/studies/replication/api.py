"""The replication of both papers' experiments in one report."""

from collections.abc import Callable
from typing import Any

from fairveil.agents.engine.backend import BackendName
from fairveil.api import ExecutionOptions
from fairveil.reporting.document import Block, Heading, Notes, Paragraph
from fairveil.scenarios.datasets import DATASETS
from fairveil.scenarios.download import DATA_DIRECTORY_VARIABLE
from fairveil.scenarios.loader import BUNDLED_SCENARIOS
from fairveil.simulation.model import StrategicModel
from fairveil.studies.record import ReproductionRecord
from fairveil.studies.replication import hypotheses, pfa_paper, rawls_paper, theory, verdicts
from fairveil.studies.sampling import DEFAULT_POINT_COUNT
from fairveil.studies.study import Study, load_study_scenario

SOURCES = (
    "PFA is Lv et al., Partial Fairness Awareness: Belief-Guided Strategic Mechanism for Strategic "
    "Agents. Rawls is Chen, Fairness-Aware Classification Based on Rawlsian Veil of Ignorance. The "
    "PFA paper gives no costs, mutable features or chance of acceptance, so its experiments run on "
    "the bundled scenarios, with the free moves that its theory assumes."
)


def reproduce(
    *,
    download: bool = False,
    points: int = DEFAULT_POINT_COUNT,
    model: Callable[..., StrategicModel] | None = None,
    backend: BackendName = "auto",
    workers: int = 1,
    progress: bool = False,
    **changes: Any,
) -> Study:
    """Repeat every experiment of both papers, on the data sets that are available.

    The papers are Lv et al.'s *Partial Fairness Awareness* (PFA) and Chen's *Fairness-Aware
    Classification Based on Rawlsian Veil of Ignorance*.

    Parameters
    ----------
    download : bool, default False
        Whether to download missing data sets where that is possible. Missing ones are skipped.
    points : int, default 256
        The number of points, over the uncertain keys' ranges, at which each claim is evaluated.
    model : type or functools.partial, optional
        A subclass of :class:`StrategicModel` to simulate, as for :func:`run`.
        It applies to the PFA paper's experiments. The comparisons with that paper's closed forms
        and bounds are then omitted, since those are derived for the built-in model.
    backend : {"auto", "cpu", "gpu"}, default "auto"
        The device that simulates the rounds.
    workers : int, default 1
        The maximum number of local processes. It does not change the results.
    progress : bool, default False
        Whether to show a progress bar.
    **changes
        Scenario keys to override in the PFA paper's experiments, as for :func:`load_scenario`.

    Returns
    -------
    Study
        Its tables are those of :func:`judge_claims`, for each data set. ``record["skipped"]`` names
        the missing data sets, and ``texts["report.html"]`` has the papers' figures and tables.

    Raises
    ------
    InputError
        If an argument or a change is invalid.
    """
    by_data_set, skipped, settings = {}, [], {}
    execution = ExecutionOptions(backend, workers, progress=progress, model=model)
    for name in pfa_paper.DATA_SETS:
        remote = DATASETS[name].remote
        if remote and not remote.find_local_file() and not (download and remote.url):
            instruction = "Pass --download, or put" if remote.url else "Put"
            skipped.append(
                f"{name} was skipped. {instruction} it in the folder of --data or "
                f"{DATA_DIRECTORY_VARIABLE}."
            )
            continue
        scenario = load_study_scenario(BUNDLED_SCENARIOS[name], {"agents.moves": "free"} | changes)
        settings[name] = scenario.model_dump()
        by_data_set[name] = hypotheses.ClaimExperiment(
            name, scenario, points, execution, pfa_paper.build_ablations()
        )

    experiments = list(by_data_set.values())
    model_name = experiments[0].model_name
    brief_report: list[Block] = [*verdicts.build_summary(experiments), Notes(skipped)]
    full_report = [
        *brief_report,
        Paragraph(SOURCES, minor=True),
        *verdicts.build_map_section(experiments),
        Heading("Verdicts"),
        *verdicts.build_verdict_section(experiments),
        rawls_paper.build_repeated_splits_table(),
        *pfa_paper.build_sections(by_data_set),
        *theory.build_sections(by_data_set, is_built_in=not model_name),
        *rawls_paper.build_sections(),
    ]
    record: ReproductionRecord = {"settings": settings, "skipped": skipped}
    if model_name:
        record["model"] = model_name
    tables = hypotheses.concatenate_tables(experiments)
    return Study.from_report("Two papers, reproduced", tables, record, brief_report, full_report)
