"""The result type of all studies, and their shared functions for running scenario variants."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import pandas as pd

from fairveil.api import ExecutionOptions, run_cells
from fairveil.mechanisms.errors import InputError
from fairveil.reporting import html
from fairveil.reporting.criteria import LENDER_MEASURES, Criterion
from fairveil.reporting.document import Block
from fairveil.reporting.run.summary import get_mechanism_gap
from fairveil.scenarios.loader import load_scenario
from fairveil.scenarios.names import resolve_name
from fairveil.scenarios.schema.scenario import Scenario
from fairveil.scenarios.sweep import GridPoint
from fairveil.simulation.results.economics import has_profit
from fairveil.simulation.results.io import (
    FileContent,
    get_versions,
    read_record,
    read_table,
    to_json_compatible,
    translate_read_errors,
    write_directory,
)
from fairveil.simulation.results.record import TodayRecord
from fairveil.simulation.results.results import Results
from fairveil.studies.record import FORMAT_VERSION, StudyMetadata, StudyRecord

GAPS = ("dp_gap", "eo_gap", "eo_max", "pp_gap", "accuracy_gap")
OBJECTIVES = ("welfare", "net_welfare", *LENDER_MEASURES)


@dataclass(frozen=True, repr=False, eq=False)
class Study:
    """The result of :func:`explore`, :func:`design`, :func:`reproduce` or :func:`judge_claims`.

    :func:`load` also returns one for a saved study. It is displayed as its first table.

    Attributes
    ----------
    tables : dict of str to pandas.DataFrame
        The contents of each CSV file, by its name without the extension.
    texts : dict of str to str
        The contents of each text file, such as ``"report.html"``, by its name.
    record : dict
        The contents of ``study.json``: the settings, the package versions and the study's own keys.
    brief, in_full : sequence
        The blocks of the terminal report and of ``report.html``. Both are empty after :func:`load`.
    """

    tables: dict[str, pd.DataFrame]
    texts: dict[str, str]
    record: dict[str, Any]
    brief: Sequence[Block] = ()
    in_full: Sequence[Block] = ()

    @classmethod
    def from_report(
        cls,
        title: str,
        tables: dict[str, pd.DataFrame],
        record: StudyRecord,
        brief_report: Iterable[Block],
        full_report: Iterable[Block],
        texts: Mapping[str, str] = {},
    ) -> Self:
        """Render ``report.html``, and add the versions and the list of files to the record.

        Parameters
        ----------
        title : str
            The title of ``report.html``.
        tables : dict of str to pandas.DataFrame
            The tables, by name.
        record : dict
            The study's own keys, including ``settings``.
        brief_report, full_report : iterable
            The blocks of the terminal report and of ``report.html``.
        texts : mapping of str to str, optional
            The contents of further text files, by name.

        Returns
        -------
        Study
            The complete study.
        """
        blocks = list(full_report)
        page = html.render_page(
            title, blocks, to_json_compatible(record["settings"]), get_versions()
        )
        texts = {**texts, "report.html": page}
        metadata: StudyMetadata = {
            "format_version": FORMAT_VERSION,
            "versions": get_versions(),
            "tables": {
                name: list(table.select_dtypes(exclude=["number", "bool"]))
                for name, table in tables.items()
            },
            "texts": list(texts),
        }
        return cls(
            tables, texts, to_json_compatible({**metadata, **record}), list(brief_report), blocks
        )

    @property
    def failures(self) -> list[dict[str, Any]]:
        """The points of :func:`explore` that failed, each with its ``values`` and ``message``."""
        return self.record.get("failures", [])

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write each table as a CSV file, each text file, and ``study.json``.

        Parameters
        ----------
        folder : str or path-like
            The output directory, which is created if necessary.
        overwrite : bool, default False
            Whether to replace an earlier study in `folder`, and delete that study's other files.

        Raises
        ------
        InputError
            If `folder` is not writable, holds a run or an audit, or holds a study and `overwrite`
            is false.
        """
        files: dict[str, FileContent] = {
            f"{name}.csv": table for name, table in self.tables.items()
        }
        path, stale_files = Path(folder).expanduser(), dict[str, FileContent]()
        # An earlier study of another kind has files that must be deleted.
        with suppress(InputError):
            previous = load(path)
            stale_files = dict.fromkeys(
                [*(f"{name}.csv" for name in previous.tables), *previous.texts]
            )
        write_directory(
            path, stale_files | files | self.texts | {"study.json": self.record}, overwrite
        )

    def __repr__(self) -> str:
        return repr(next(iter(self.tables.values())))

    def _repr_html_(self) -> str:
        return next(iter(self.tables.values())).to_html(float_format="{:.4f}".format, max_rows=60)


def load(directory: Path) -> Study:
    """Read the study that `Study.save` wrote to `directory`."""
    with translate_read_errors(directory, "study"):
        record = read_record(directory / "study.json", FORMAT_VERSION)
        metadata = cast("StudyMetadata", record)
        if any(Path(name).name != name for name in (*metadata["tables"], *metadata["texts"])):
            raise ValueError("its record names a file outside the folder")
        tables = {
            name: read_table(directory / f"{name}.csv", text_columns)
            for name, text_columns in metadata["tables"].items()
        }
        texts = {name: (directory / name).read_text("utf-8") for name in metadata["texts"]}
        return Study(tables, texts, record)


def load_study_scenario(source: Any, changes: dict[str, Any]) -> Scenario:
    """Load `source` without its trace, and without the `uncertain` keys that `changes` fix.

    Raise `InputError` if it has a sweep, or if `changes` fix every uncertain key.
    """
    scenario = load_scenario(source, **changes)
    if scenario.sweep:
        raise InputError(
            "a study varies the scenario itself.", key="sweep", hint="Remove the sweep."
        )
    ranges = {
        key: parameter_range
        for key, parameter_range in scenario.uncertain.items()
        if key not in changes
    }
    if scenario.uncertain and not ranges:
        raise InputError(
            "your changes fix every key in it.", key="uncertain", hint="Leave one to vary."
        )
    return load_scenario(scenario, trace=None, **{"uncertain": ranges} if ranges else {})


def resolve_criteria(scenario: Scenario, gap: str | None, objective: str) -> tuple[str, str]:
    """Return the validated `gap` and `objective`. The default gap is the true mechanism's."""
    default_gap = get_mechanism_gap(scenario.decision_maker.mechanism)
    gap = resolve_name(gap or default_gap, (*GAPS, *LENDER_MEASURES), "gap", "gap")
    objective = resolve_name(objective, OBJECTIVES, "objective", "objective")
    if gap == objective:
        raise InputError(f"{gap} is the objective too.", key="gap", hint="Choose another measure.")
    if "profit" in (gap, objective) and not has_profit(scenario):
        raise InputError(
            "this scenario has no profit.",
            key="gap" if gap == "profit" else "objective",
            hint="Set decision_maker.economics, as in {gain: 200, loss: 900}.",
        )
    return gap, objective


def build_criteria(gap: str, objective: str, today: TodayRecord | None) -> dict[str, Criterion]:
    """Return a study's criteria under the names "gap", "objective" and "worst_off"."""
    measures = {"gap": gap, "objective": objective, "worst_off": "worst_off"}
    return {name: Criterion.from_measure(measure, today) for name, measure in measures.items()}


def run_variants(
    scenario: Scenario,
    variants: Mapping[str, dict[str, Any]],
    execution: ExecutionOptions,
    cache: Any = None,
    needs_intervals: bool = True,
) -> tuple[dict[str, Results], dict[str, InputError]]:
    """Run `scenario` with the changes of each of `variants`, sharing fits between them.

    Return the results of the valid variants and the errors of the others, both by name.
    """
    cells, errors = [], {}
    for name, changes in variants.items():
        try:
            cells.append(GridPoint({"variant": name}, load_scenario(scenario, **changes)))
        except InputError as error:
            errors[name] = error
    if not cells:
        raise next(iter(errors.values()))
    results = run_cells(scenario, execution, cells, cache=cache, needs_intervals=needs_intervals)
    runs: dict[str, Results] = {values["variant"]: cell for values, cell in results.cells()}
    return runs, errors | collect_input_errors(results, "variant")


def collect_input_errors(results: Results, swept_key: str) -> dict[str, InputError]:
    """Return the errors of the failed cells, by their value of `swept_key`.

    Raise `RuntimeError` for a failure that invalid input did not cause.
    """
    for failure in results.failures:
        if not failure["bad_input"]:
            raise RuntimeError(failure["message"])
    # A failure record holds only the message, so these errors have no `key`.
    return {
        failure["values"][swept_key]: InputError(failure["message"]) for failure in results.failures
    }


def compute_regrets(values: pd.DataFrame) -> pd.DataFrame:
    """Return each of `values` (point × choice) as its shortfall from the maximum of its row."""
    return values.rsub(values.max(axis=1), axis=0)
