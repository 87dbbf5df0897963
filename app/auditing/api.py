"""The public functions that run, save and load an audit."""

import os
from pathlib import Path
from typing import Any, cast

import pandas as pd

from fairveil.auditing import figures, report, summary
from fairveil.auditing.auditor import Auditor
from fairveil.auditing.deployment import MODEL_FILES
from fairveil.auditing.judgement import Outcome, judge_candidates, list_candidates
from fairveil.auditing.record import FORMAT_VERSION, AuditRecord
from fairveil.auditing.results import AuditResults
from fairveil.auditing.settings import build_settings
from fairveil.mechanisms.notes import WarningNote, serialize_notes
from fairveil.repetition.comparison import log_comparison
from fairveil.repetition.originals import OriginalAudit
from fairveil.reporting.charts import to_plotly
from fairveil.scenarios.names import resolve_name
from fairveil.scenarios.schema.error_messages import rewrite_error_keys
from fairveil.simulation.results.io import (
    read_record,
    read_table,
    translate_read_errors,
    write_directory,
)

# By the field of `AuditResults`. A table without rows is not written.
TABLE_FILES = {
    "metrics": "metrics.csv",
    "groups": "group_metrics.csv",
    "classes": "classes.csv",
    "drivers": "drivers.csv",
}
TEXT_COLUMNS = (
    "method", "metric", "by", "group", "class", "reference", "role", "verdict",
    "measure", "kind", "driver", "estimator",
)  # fmt: skip
FILES = (*TABLE_FILES.values(), *MODEL_FILES, "report.html", "audit.json")


class Audit(AuditResults):
    """The result of :func:`fairveil.audit`, or of :func:`fairveil.load` on a saved audit.

    Attributes
    ----------
    metrics : pandas.DataFrame
        The contents of ``metrics.csv``: the columns ``method``, ``metric`` and ``value``, and the
        95% interval in ``low`` and ``high``.
    groups : pandas.DataFrame
        The contents of ``group_metrics.csv``: the same columns, with ``by`` for the grouping
        column and ``group`` for its value.
    classes : pandas.DataFrame
        The contents of ``classes.csv``: for each ``method``, ``class`` and ``group``, its
        ``acceptance``, its ``ratio`` to the ``reference`` group with an interval, ``p_value`` and
        ``verdict``, and the changes from the baseline. It is empty without the option ``classes``.
    drivers : pandas.DataFrame
        The contents of ``drivers.csv``: for each protected ``group``, the ``contribution`` of each
        ``driver`` to the baseline's ``gap`` in a ``measure``. The measures are ``"score"``, which
        is split among the model's inputs, and ``"acceptance"``, among the cut-off and the rules.
    record : dict
        The contents of ``audit.json``: the settings, the fitted rules, the notes and the data of
        each figure.
    """

    @property
    def alternative_verdict(self) -> str:
        """The verdict on whether a method without the group is less discriminatory.

        It is ``"found"``, ``"ruled out"`` or ``"inconclusive"``.
        """
        return judge_candidates(list_candidates(self)).value

    @property
    def better_methods(self) -> list[str]:
        """The methods without the group that have a clearly smaller gap at an acceptable cost."""
        return [entry.method for entry in list_candidates(self) if entry.outcome is Outcome.FOUND]

    @property
    def alternative_is_better(self) -> bool:
        """Whether the method ``alternative``, whose model is saved, is in `better_methods`."""
        return "alternative" in self.better_methods

    def plot(self, name: str = "methods") -> Any:
        """Return one of the report's figures.

        Parameters
        ----------
        name : str, default "methods"
            One of ``"groups"``, ``"landscape"``, ``"methods"``, ``"frontier"``, ``"bootstrap"``,
            ``"drivers"``, ``"calibration"``, ``"proxies"``, ``"sensitivity"`` and ``"loss"``.

        Returns
        -------
        plotly.graph_objects.Figure
            The figure.

        Raises
        ------
        InputError
            If `name` is unknown, or this audit has no data for that figure.
        """
        plotters = figures.get_available_plotters(self)
        return to_plotly(plotters[resolve_name(name, plotters, "plot", "figure")](self))

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the tables, ``audit.json``, ``report.html`` and the alternative's model files.

        Parameters
        ----------
        folder : str or path-like
            The output directory, which is created if necessary.
        overwrite : bool, default False
            Whether to replace an earlier audit in `folder`.

        Raises
        ------
        InputError
            If `folder` is not writable, holds a run or a study, or holds an audit and
            `overwrite` is false.
        """
        contents = (
            *(table if len(table := getattr(self, name)) else None for name in TABLE_FILES),
            *map(self._model_files.get, MODEL_FILES),
            report.render_html(self),
            self.record,
        )
        write_directory(
            Path(folder).expanduser(), dict(zip(FILES, contents, strict=True)), overwrite
        )

    def _build_overview(self) -> Any:
        """Return the main metrics and the four-fifths verdict, with one row for each method."""
        columns = self.filter_available_metrics(report.MAIN_METRICS)
        return pd.concat(
            results.summary()[columns]
            .assign(four_fifths=results.four_fifths)
            .loc[[method]]
            .set_axis([label])
            for label, results, method in report.list_rows(self)
        )

    def __repr__(self) -> str:
        return self._build_overview().to_string(float_format="{:.3f}".format)

    def _repr_html_(self) -> str:
        return self._build_overview().to_html(float_format="{:.3f}".format)


def audit(data: Any, /, **options: Any) -> Audit:
    """Detect bias in a table, fit each mitigation, and measure all of them on held-out rows.

    No file is written until :meth:`Audit.save`.

    Parameters
    ----------
    data : pandas.DataFrame, str, path-like or Scenario
        A table, the path of a table, the name of a bundled data set, or a scenario whose
        population is a table. The directory of a saved audit is repeated: what has changed since
        is logged, and stored in the new record as ``repetition``.
    **options
        Any scenario key that describes a table, and any audit option. A value of None selects the
        default. The main options are:

        ``label``, ``favourable``
            The outcome column, and its favourable value.
        ``group``
            The group column, or several columns for their intersections.
        ``classes``
            The reference group of each protected class, as in ``{"race": "White", "age >= 62":
            False}``. ``group`` defaults to the first class.
        ``score``, ``decision``, ``scorer``
            The baseline: a column of scores, a column of decisions (which needs no label), or a
            model. By default a logistic regression is fitted.
        ``threshold``
            The baseline's threshold, in the units of the score.
        ``decline_if``, ``derived``, ``economics``
            The rules that override the score, the formulas of derived features, and the ``gain``,
            ``loss`` and ``exposure`` of an accepted loan.
        ``constraint``, ``tolerance``
            The fairness constraint of the mitigations (default ``"dp"``), and its largest gap.
        ``acceptance``
            The selection rate of every method, or ``"free"``. The default is the baseline's.
        ``resamples``, ``folds``, ``seed``
            The numbers of bootstrap resamples (default 1,000) and of cross-validation folds
            (default 5; 0 for none), and the random seed (default 0).

    Returns
    -------
    Audit
        The metrics of the baseline and of each mitigation, with 95% intervals.

    Raises
    ------
    InputError
        If the data or an option is invalid, or an option has no effect in this audit.

    Examples
    --------
    >>> import fairveil
    >>> fairveil.audit("german", folds=0).methods[:5]
    ['baseline', 'blind', 'blind_proxies', 'fair_scorer', 'thresholds']
    """
    with rewrite_error_keys():
        result = run_audit(data, options)
    log_comparison(result.record)
    return result


def run_audit(data: Any, options: dict[str, Any]) -> Audit:
    """Run `audit` without converting the keys in error messages to keyword arguments."""
    original = OriginalAudit.from_source(data, load)
    result = Audit(**Auditor(build_settings(original or data, options)).run())
    warnings = [note for note in summary.describe_caveats(result) if isinstance(note, WarningNote)]
    notes = serialize_notes([*warnings, *result.notes])
    result.record["notes"], result.record["warnings"] = notes["notes"], notes["warnings"]
    if original:
        original.add_comparison(result, options)
    return result


def load(directory: Path) -> Audit:
    """Read the audit that `Audit.save` wrote to `directory`."""
    with translate_read_errors(directory, "audit"):
        record = cast("AuditRecord", read_record(directory / "audit.json", FORMAT_VERSION))
        tables = {
            name: read_table(directory / file_name, TEXT_COLUMNS)
            for name, file_name in TABLE_FILES.items()
            if name in ("metrics", "groups") or name in record.get("tables", ())
        }
        paths = [directory / name for name in MODEL_FILES]  # which the user may have moved away
        model_files = {path.name: path.read_text("utf-8") for path in paths if path.exists()}
        return Audit(record=record, _model_files=model_files, **tables)
