"""The public functions that run a scenario and load saved results."""

from __future__ import annotations  # or inspect.signature would look for `BackendName`

import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fairveil.output_directory import OutputDirectory
from fairveil.repetition.comparison import log_comparison
from fairveil.repetition.originals import OriginalRun
from fairveil.reporting import terminal
from fairveil.reporting.charts import to_plotly
from fairveil.reporting.run import figures, report
from fairveil.reporting.sweep import figures as sweep_figures
from fairveil.scenarios.loader import load_scenario
from fairveil.scenarios.schema.scenario import Scenario
from fairveil.scenarios.sweep import GridPoint
from fairveil.simulation.results import storage
from fairveil.simulation.results.results import Results

if TYPE_CHECKING:
    from fairveil.agents.engine.backend import BackendName
    from fairveil.simulation.model import StrategicModel


@dataclass(frozen=True)
class ExecutionOptions:
    """The arguments of `run` that control execution. Only `model` changes what is simulated."""

    backend: BackendName = "auto"
    workers: int = 1
    scheduler: str | None = None
    progress: bool = False
    model: Callable[..., StrategicModel] | None = None


class Result(Results):
    """The results of a run or a sweep, as returned by :func:`run` and :func:`load`.

    In a sweep, each table has a further column for each swept key.

    Attributes
    ----------
    rounds : pandas.DataFrame
        The measures for each regime, replicate and round, as in ``rounds.csv``.
    groups : pandas.DataFrame
        The measures for each regime, replicate, round and group, as in ``groups.csv``.
    record : dict
        The scenario, the fitted rules, the package versions and the notes, as in ``run.json``.
    agents : pandas.DataFrame or None
        The trajectories of single agents, if the scenario has ``trace``.

    Examples
    --------
    >>> result = run("german", rounds=2, replicates=1, regimes="public,pfa")
    >>> result.regimes
    ['public', 'pfa']
    >>> len(result.rounds)
    6
    """

    def plot(self, *measures: str) -> Any:
        """Plot measures by round, or against the swept keys.

        Parameters
        ----------
        *measures : str
            Column names of ``rounds``. The default is the main measures.

        Returns
        -------
        plotly.graph_objects.Figure
            The figure, which a notebook displays.
        """
        if self.swept:
            return to_plotly(sweep_figures.plot_sweep(self, measures))
        return to_plotly(figures.plot_trajectories(self, measures or figures.MAIN_MEASURES))

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write ``rounds.csv``, ``groups.csv``, ``run.json``, ``report.html`` and any trajectories.

        Parameters
        ----------
        folder : str or path-like
            The output directory, which is created if necessary.
        overwrite : bool, default False
            Whether to replace an earlier run in that directory.

        Raises
        ------
        InputError
            If the directory holds another kind of result, or a run while ``overwrite`` is false.
        """
        storage.save_results(
            self, lambda: report.render_report(self), Path(folder).expanduser(), overwrite
        )

    def _build_summary_table(self) -> Any:
        """Return the table that represents this result in a terminal or a notebook."""
        return (
            self.summary("mean")[["acceptance", *figures.MAIN_MEASURES]]
            if self.swept
            else self.summary().T
        )

    def __repr__(self) -> str:
        return self._build_summary_table().to_string(float_format="{:.4f}".format, max_rows=60)

    def _repr_html_(self) -> str:
        """Return the summary table as HTML, for notebooks."""
        return self._build_summary_table().to_html(float_format="{:.4f}".format, max_rows=60)


def run(
    scenario: Any,
    /,
    *,
    model: Callable[..., StrategicModel] | None = None,
    backend: BackendName = "auto",
    progress: bool = False,
    workers: int = 1,
    scheduler: str | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **changes: Any,
) -> Result:
    """Simulate a scenario under each disclosure regime.

    Parameters
    ----------
    scenario : str, path-like, dict, Scenario or pandas.DataFrame
        The name of a bundled scenario, a YAML file, a scenario's keys, or a table of applicants.
        The directory of a saved run is repeated: what has changed since is logged, and stored in
        the new record as ``repetition``.
    model : type or functools.partial, optional
        A subclass of :class:`StrategicModel` to simulate, or a ``partial`` that binds the
        parameters which it adds. It is called as ``model(scenario, regime=..., backend=...)``.
        Today's decisions, training and the calibration of the cost weight stay built in.
    backend : {"auto", "cpu", "gpu"}, default "auto"
        The device that simulates the rounds.
    progress : bool, default False
        Whether to show a progress bar.
    workers : int, default 1
        The maximum number of local processes. It does not change the results.
    scheduler : str, optional
        The address of a Dask scheduler to run on, instead of ``workers``.
    out : str or path-like, optional
        The directory to save the results in. By default nothing is written. A sweep stores each
        job there as it finishes, and the same call resumes it, unless it has a ``model``, a
        function or an estimator from Python.
    overwrite : bool, default False
        Whether to replace an earlier run in ``out``.
    **changes
        Scenario keys to override, as for :func:`load_scenario`. ``data`` is a DataFrame to use as
        the population.

    Returns
    -------
    Result
        The measures by round and by group. A sweep lists its failed cells in ``failures``.

    Raises
    ------
    InputError
        If the scenario, its data or an argument is invalid, or ``out`` already holds results.

    Examples
    --------
    >>> result = run("german", rounds=3, replicates=2, agents={"cost": {"weight": 4}})
    >>> result.summary().index.tolist()
    ['unconstrained', 'public', 'private', 'pfa', 'rawlsian']

    Replace a stage of each round:

    >>> import fairveil
    >>> class Stubborn(fairveil.StrategicModel):
    ...     def learn(self):
    ...         pass
    >>> result = run("german", model=Stubborn, rounds=3, replicates=1, regimes="pfa")
    >>> result.summary()["belief_true"].item()
    0.25
    """
    original = OriginalRun.from_source(scenario, load)
    validated_scenario = (
        original.build_scenario(changes, has_subclass=model is not None)
        if original
        else load_scenario(scenario, **changes)
    )
    original_directory = original.directory if original else None
    file_names = storage.list_run_files(bool(validated_scenario.trace))
    output_directory = (
        OutputDirectory(Path(out).expanduser(), "", file_names, overwrite, original_directory)
        if out
        else None
    )
    options = ExecutionOptions(backend, workers, scheduler, progress, model)
    result = run_cells(validated_scenario, options, output_directory=output_directory)
    if original:
        original.add_comparison(result, changes)
        log_comparison(result.record)
    if output_directory:
        output_directory.save_result(result)
    return result


def run_cells(
    scenario: Scenario,
    options: ExecutionOptions,
    cells: list[GridPoint] | None = None,
    *,
    cache: Any = None,
    condensed: bool = False,
    needs_intervals: bool = True,
    output_directory: OutputDirectory | None = None,
) -> Result:
    """Run `cells`, or else `scenario` or its sweep. Cells resume from any `output_directory`.

    `cache`, `condensed` and `needs_intervals` are as for `ExecutionPlan`.
    """
    # Imported here, since `load` needs neither Mesa nor Numba.
    from fairveil.simulation.backend_selection import check_backend
    from fairveil.simulation.execution.plan import ExecutionPlan
    from fairveil.simulation.execution.runner import run_plan

    can_resume = bool(cells or scenario.sweep)
    if output_directory and not can_resume:
        output_directory.check_writable()
    if not options.scheduler:
        check_backend(options.backend)  # a missing GPU is refused before any data are read
    plan = ExecutionPlan(
        scenario, options.backend, cache, cells, condensed, needs_intervals, options.model
    )
    job_store = (
        output_directory.open_job_store(plan.fingerprint)
        if output_directory and can_resume
        else None
    )
    with terminal.show_progress_bar(options.progress) as report_progress:
        return Result(
            **vars(run_plan(plan, report_progress, options.workers, options.scheduler, job_store))
        )


def load(folder: str | os.PathLike[str]) -> Any:
    """Load the saved results of a run, a sweep, an audit or a study.

    Parameters
    ----------
    folder : str or path-like
        The directory that a command, ``out`` or ``save`` wrote.

    Returns
    -------
    Result, Audit or Study
        For a directory with ``run.json``, ``audit.json`` or ``study.json`` respectively.

    Raises
    ------
    InputError
        If the directory holds no results that this version can read.
    """
    path = Path(folder).expanduser()
    for record_name, module_name in (
        ("audit.json", "auditing.api"),
        ("study.json", "studies.study"),
    ):
        if (path / record_name).exists() and not (path / "run.json").exists():
            return import_module(f"fairveil.{module_name}").load(path)
    return Result(**vars(storage.load_results(path)))
