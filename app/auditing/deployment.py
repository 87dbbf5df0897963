"""The files and the record with which a lender can deploy the audit's alternative."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from fairveil.auditing.mitigations import MitigationFitter
from fairveil.auditing.record import DeploymentRecord
from fairveil.auditing.settings import AuditSettings
from fairveil.mechanisms.decision_policy import DecisionPolicy
from fairveil.mechanisms.errors import format_list
from fairveil.mechanisms.notes import WarningNote
from fairveil.mechanisms.scorers import serialization
from fairveil.mechanisms.scorers.lightgbm_export import UNLISTED_CATEGORIES, encode_lightgbm_file
from fairveil.mechanisms.scorers.trees import TreeScorer
from fairveil.mechanisms.training.monotone import DIRECTION_NAMES
from fairveil.scenarios.models.inputs import PANDAS_NA_VALUES
from fairveil.scenarios.names import casefold_name
from fairveil.scenarios.tables.builder import load_raw_table
from fairveil.scenarios.tables.raw_table import RawTable
from fairveil.scenarios.tables.table import Table

SCORER_FILE, LIGHTGBM_FILE = MODEL_FILES = "alternative.scorer", "alternative.txt"
MAX_THRESHOLD = 1000.0  # in log-odds, in place of an infinite one


class Deployment(NamedTuple):
    """The alternative's file contents by name, its entries in the record, and any notes."""

    files: dict[str, str]
    record: DeploymentRecord
    notes: list[str]


def build_deployment(fitter: MitigationFitter, rule: DecisionPolicy, table: Table) -> Deployment:
    """Return the deployment of `rule`, which `fitter` fitted to some rows of `table`."""
    scorer, settings = rule.scorer, fitter.settings
    assert isinstance(scorer, serialization.NativeScorer)
    threshold = float(np.clip(np.asarray(rule.thresholds)[0], -MAX_THRESHOLD, MAX_THRESHOLD))
    centred = serialization.centre_on_threshold(scorer, threshold)
    files, notes = {SCORER_FILE: serialization.encode_scorer_file(centred, None)}, []
    directions, categories = fitter.requirements.directions, serialization.get_categories(scorer)
    if isinstance(scorer, TreeScorer):
        banded_keys = set(map(casefold_name, settings.bands))
        if banded := [name for name in categories if casefold_name(name) in banded_keys]:
            notes.append(
                f"{LIGHTGBM_FILE} is not written: it cannot put {format_list(banded)} into bands."
            )
        else:
            files[LIGHTGBM_FILE], notes = _export_trees(scorer, fitter, table, settings)
    record: DeploymentRecord = {
        "cutoff": float(expit(threshold)),
        "inputs": scorer.inputs,
        "categorical": list(categories),
        "monotone": {
            name: DIRECTION_NAMES[directions[name]] for name in scorer.inputs if name in directions
        },
        "derived": {name: formula.text for name, formula in table.derived.formulas.items()},
        "decline_if": [decline_rule.text for decline_rule in rule.decline_rules],
        "files": list(files),
    }
    return Deployment(files, record, notes)


def _export_trees(
    scorer: TreeScorer, fitter: MitigationFitter, table: Table, settings: AuditSettings
) -> tuple[str, list[str]]:
    """Return the LightGBM file of `scorer` for the source's uncleaned cells, and any notes."""
    features = table.features[scorer.inputs]
    cleaned_names = [
        name for name in features if name in scorer.categories or features[name].hasnans
    ]
    raw_table = load_raw_table(settings) if cleaned_names else None
    category_values, coded_names = {}, []
    for name in cleaned_names:
        if raw_table is None or name not in raw_table.cells:  # a derived column
            continue
        cells = _read_cells(raw_table, name).loc[features.index]
        if name in scorer.categories:
            category_values[name] = _list_category_values(cells, features[name])
        elif cells[features[name].isna()].notna().any():
            coded_names.append(name)
    text = encode_lightgbm_file(
        scorer, fitter.training.features, category_values, fitter.requirements.directions
    )
    note = WarningNote(
        f"In {format_list(coded_names)}, replace the codes for a missing value by NaN before you "
        f"apply {LIGHTGBM_FILE}."
    )
    return text, [note] if coded_names else []


def _read_cells(raw_table: RawTable, name: str) -> pd.Series:
    """Return the column `name` as the user's DataFrame has it, or as `pandas.read_csv` would."""
    cells = raw_table.source_cells[name].astype(object)
    if raw_table.typed_cells is not None:
        return cells
    cells = cells.where(cells.notna() & ~cells.isin(PANDAS_NA_VALUES), np.nan)
    booleans = cells.map(lambda cell: {"true": True, "false": False}.get(str(cell).lower()))
    candidates = pd.to_numeric(cells, errors="coerce"), booleans, cells
    return next(column for column in candidates if column.count() == cells.count())


def _list_category_values(cells: pd.Series, feature: pd.Series) -> list[tuple[Any, str]]:
    """Return each distinct one of `cells` with its category in `feature`, unless that is unlisted.

    The name of the pooled category is listed too, so that a reader expects values that are not.
    """
    pairs = pd.DataFrame({"value": cells, "category": feature}).dropna().drop_duplicates("value")
    values = [
        (_convert_to_json_value(value), category)
        for value, category in pairs.sort_values("category").itertuples(index=False)
        if category not in UNLISTED_CATEGORIES
    ]
    pooled = serialization.RARE_CATEGORY
    return values + [(pooled, pooled)] * (pooled in feature.cat.categories)


def _convert_to_json_value(value: Any) -> Any:
    """Return `value` as a Python number, Boolean or string."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, int | float) else str(value)
