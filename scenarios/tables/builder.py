"""Construction of a `Table` from a `RawTable` and the settings that assign its columns' roles."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.identifiers import has_serial_numbers, is_identifier
from fairveil.mechanisms.metrics.confusion import compute_auc
from fairveil.mechanisms.notes import WarningNote
from fairveil.mechanisms.thresholds.constraints import MAX_GROUPS
from fairveil.mechanisms.typing import Bools, Floats, Indexes
from fairveil.scenarios.datasets import DATASETS
from fairveil.scenarios.names import casefold_name, resolve_name, resolve_names
from fairveil.scenarios.schema.data_source import (
    NO_PERSON_COLUMN,
    DataSourceSettings,
    find_class_reference,
)
from fairveil.scenarios.schema.decision_maker import ObjectiveSettings
from fairveil.scenarios.tables.classes import fill_missing_groups, read_classes
from fairveil.scenarios.tables.column_reader import ColumnReader
from fairveil.scenarios.tables.derived_columns import add_derived_columns
from fairveil.scenarios.tables.expressions import COMPARISON, ColumnExpression
from fairveil.scenarios.tables.feature_roles import AS_GIVEN_SUFFIX
from fairveil.scenarios.tables.features import (
    check_category_counts,
    find_rare_categories,
    pool_rare_categories,
    read_features,
)
from fairveil.scenarios.tables.io import DEFAULT_DIALECT, Dialect, check_memory, read_raw_table
from fairveil.scenarios.tables.model_cells import (
    ModelInputs,
    build_raw_features,
    collect_model_cells,
)
from fairveil.scenarios.tables.parsing import MISSING_GROUP_VALUES, count_non_blank_cells
from fairveil.scenarios.tables.policy_columns import PolicyResolver
from fairveil.scenarios.tables.quality.diagnostics import describe_features
from fairveil.scenarios.tables.quality.heuristics import SERIAL_NUMBERS, suggest_role
from fairveil.scenarios.tables.quality.identifiers import (
    ScreeningResult,
    check_not_identifier,
    encode_persons,
    screen_columns,
)
from fairveil.scenarios.tables.raw_table import RawTable
from fairveil.scenarios.tables.score_column import add_score
from fairveil.scenarios.tables.table import Table, hash_frame
from fairveil.scenarios.tables.targets import (
    find_accepted_rows,
    find_held_out_rows,
    resolve_favourable_label,
)

IDENTIFIER_REASON = "it looks like an identifier, which is never a feature"


type FindModelInputs = Callable[[RawTable], ModelInputs]


def load_table(
    source: DataSourceSettings,
    *,
    objective: ObjectiveSettings | None = None,
    traits: Mapping[str, str] | None = None,
    find_model_inputs: FindModelInputs | None = None,
) -> Table:
    """Load the table that the settings `source` of a scenario or an audit describe.

    `objective` has any decline rules and exposure, which are resolved against the table.
    `traits` maps further columns to the scenario keys that name them. `find_model_inputs` is given
    if the scorer is a fitted model. That model distinguishes rare categories, so they are then
    pooled only for display.
    """
    raw_table = add_derived_columns(load_raw_table(source), source)
    model_inputs = find_model_inputs(raw_table) if find_model_inputs else None
    builder = TableBuilder(raw_table, source, traits or {}, model_inputs)
    table = builder.build_table()
    roles = {role.column: key for key, role in builder.roles.items() if key != "held_out"}
    if source.classes:
        builder.reader.rows = table.features.index
        classes = read_classes(builder.reader, source, roles, table.group_names)
        table = replace(table, classes=classes)
    if source.derived or (objective and any(objective.table_key)):
        table = PolicyResolver(table, builder.reader, roles).add_policy(source, objective)
    pa.default_memory_pool().release_unused()  # the text cells are larger than the table
    return table


def load_raw_table(source: DataSourceSettings, dialect: Dialect = DEFAULT_DIALECT) -> RawTable:
    """Load the bundled data set, file or DataFrame of `source`. A file is parsed with `dialect`."""
    if source.dataset:
        return RawTable.from_typed(DATASETS[source.dataset].read())
    if source.file:
        references = [
            source.label,
            source.decision,
            source.score,
            *source.group,
            *source.explicit_features,
        ]
        expected_names = [
            match[1] if (match := COMPARISON.fullmatch(text)) else text
            for text in references
            if text
        ]
        return read_raw_table(
            source.file,
            expected_names,
            source.encoding,
            source.sheet,
            source.columns,
            dialect=dialect,
        )
    if isinstance(source.data, RawTable):
        return source.data
    if not isinstance(source.data, pd.DataFrame):
        raise InputError(
            "give a pandas DataFrame, or a path as population.file.", key="population.data"
        )
    return RawTable.from_typed(source.data)


class TableBuilder:
    """A builder that parses each column as its role requires, and selects the usable rows."""

    column_reader_type = ColumnReader

    def __init__(
        self,
        raw_table: RawTable,
        source: DataSourceSettings,
        traits: Mapping[str, str],
        model_inputs: ModelInputs | None,
    ) -> None:
        """Resolve the roles in `source`, and raise `InputError` if a column has two."""
        if model_inputs:
            categorical_names = [
                name
                for name in model_inputs.categorical
                if not is_identifier(raw_table.cells[name])
            ]
            source = source.model_copy(
                update={"categorical": (*source.categorical, *categorical_names)}
            )
        self.raw_table, self.source, self.model_inputs = raw_table, source, model_inputs
        self.reader = reader = self.column_reader_type(raw_table, source)
        self.notes = reader.notes
        self.person: str | None = None
        self.group_roles = [
            reader.parse_expression("classes" if name in (source.classes or ()) else "group", name)
            for name in source.group
        ]
        role_settings = {
            key: getattr(source, key)
            for key in ("label", "score", "weight", "held_out", "decision")
        }
        if source.person and (
            casefold_name(source.person) != NO_PERSON_COLUMN or source.person in reader.names
        ):
            role_settings["person"] = source.person
        self.roles = {
            key: reader.parse_expression(key, name) for key, name in role_settings.items() if name
        }
        # With a fitted model, the score column only verifies that model.
        score_role = None if model_inputs else self.roles.get("score")
        self.score = score_role.column if score_role else None
        self.numeric_roles = [role for role in (score_role, self.roles.get("weight")) if role]
        self.traits = {
            resolve_name(trait, reader.names, key, "column"): trait for trait, key in traits.items()
        }
        all_roles = [*self.group_roles, *self.roles.values()]
        # Different comparisons can give one column two roles, such as a decision and a label.
        role_counts = Counter(map(str, all_roles)) + Counter(
            role.column for role in self.group_roles if role.operator
        )
        if conflicts := [name for name, count in role_counts.items() if count > 1]:
            raise InputError(
                f"{conflicts[0]!r} has two of the roles label, group, score, decision, person, "
                "weight and held_out.",
                key="population",
                hint="Give it one.",
            )
        self.unassigned_names = [
            name for name in reader.names if name not in {role.column for role in all_roles}
        ]
        listed_names = {
            casefold_name(name) for name in (*source.explicit_features, *reader.bands, *self.traits)
        }
        self.requested_names = [
            name for name in self.unassigned_names if casefold_name(name) in listed_names
        ]

    def build_table(self) -> Table:
        """Parse and validate the columns, drop the unusable rows, and return the table."""
        source, reader, roles = self.source, self.reader, self.roles
        targets, group_cells = self._read_targets_and_groups()
        feature_names = self._list_candidate_features()
        person_ids, identifiers = self._identify_persons(group_cells, feature_names)
        feature_names = self._exclude_identifiers(feature_names, identifiers)
        recorded_scores = self._read_recorded_scores()
        parsed, exclusions = read_features(
            reader, source, feature_names, self.numeric_roles, bool(self.score)
        )
        traits, unbinned_inputs = self._read_traits(), self._read_unbinned_inputs()
        if set(reader.errors) - set(feature_names):  # row selection needs the other columns
            reader.raise_errors()

        is_usable = self._find_usable_rows(parsed, group_cells)
        targets, group_cells, parsed = targets[is_usable], group_cells[is_usable], parsed[is_usable]
        check_memory(*parsed.shape)
        person_ids = None if person_ids is None else person_ids[is_usable]
        parsed_names = [name for name in feature_names if name in parsed]
        parsed, rare_by_column = self._pool_categories(parsed, parsed_names, person_ids)
        check_category_counts(reader, parsed[parsed_names])
        required_names = set(map(casefold_name, source.explicit_features))
        reader.raise_errors(
            [name for name in feature_names if casefold_name(name) not in required_names]
        )

        groups, group_names = _encode_groups(group_cells)
        table = Table(
            self._assemble_features(parsed, parsed_names, group_cells).join(unbinned_inputs),
            np.zeros(len(groups), bool),
            groups,
            group_names,
            tuple(group_cells),
            weights=parsed[roles["weight"].column].to_numpy() if "weight" in roles else None,
            traits=None if traits is None else traits[is_usable],
            person=self.person,
            person_ids=person_ids,
            rare_categories=rare_by_column,
            recorded_scores=None if recorded_scores is None else recorded_scores[is_usable],
        )
        if self.model_inputs:
            exclusions |= dict.fromkeys(identifiers, IDENTIFIER_REASON)
            table = self._add_model_cells(table, self.model_inputs, exclusions)
        table = self._add_targets(table, targets)
        self.notes += describe_features(source, table, parsed_names)
        table = replace(table, notes=tuple(self.notes))
        return add_score(table, self.score, source) if self.score else table

    def _list_candidate_features(self) -> list[str]:
        """Return the columns without a role that are neither traits nor in `population.drop`."""
        roles = self.roles
        skipped_names = {*self.traits, *self.reader.resolve_names("drop", self.source.drop)}
        # An audit of decisions alone uses no features.
        uses_features = self.model_inputs or (
            "label" in roles and ("decision" not in roles or "score" in roles)
        )
        return [
            name for name in self.unassigned_names if uses_features and name not in skipped_names
        ]

    def _exclude_identifiers(self, feature_names: list[str], identifiers: set[str]) -> list[str]:
        """Return `feature_names` without the `identifiers`, and add a note for each of those."""
        self.notes += [
            f"Column {name!r} was left out: it identifies people or records."
            for name in feature_names
            if name in identifiers
        ]
        return [name for name in feature_names if name not in identifiers]

    def _read_recorded_scores(self) -> Floats | None:
        """Return the score column if there is a fitted model to verify against it."""
        if "score" in self.roles and self.model_inputs:
            return self.reader.read_numeric_column(self.roles["score"], allow_sentinels=True)
        return None

    def _pool_categories(
        self, parsed: pd.DataFrame, feature_names: list[str], person_ids: Indexes | None
    ) -> tuple[pd.DataFrame, dict[str, list[str]]]:
        """Return `parsed` with its rare categories pooled, and the rare categories that remain.

        A fitted model distinguishes the rare categories, so with one they all remain.
        """
        unbanded = parsed[[name for name in feature_names if name not in self.reader.bands]]
        rare_by_column = find_rare_categories(unbanded, person_ids, self.source.pool_below)
        if self.model_inputs:
            return parsed, rare_by_column
        return pool_rare_categories(parsed, rare_by_column), {}

    def _assemble_features(
        self, parsed: pd.DataFrame, feature_names: list[str], group_cells: pd.DataFrame
    ) -> pd.DataFrame:
        """Return the features, the score and the group columns, in the source's column order."""
        names = [*feature_names, self.score] if self.score else feature_names
        features = pd.concat([parsed[names], group_cells], axis="columns")
        return features[[name for name in self.reader.names if name in features]]

    def _add_model_cells(
        self, table: Table, model_inputs: ModelInputs, exclusions: dict[str, str]
    ) -> Table:
        """Return `table` with the uncleaned cells of `model_inputs`, and any raw features."""
        source = self.source
        cells = collect_model_cells(
            self.raw_table, self.reader, table.features, model_inputs, source.decimal, exclusions
        )
        raw_features = build_raw_features(table.features, cells)
        return replace(
            table,
            features=table.features.join(raw_features),
            rare_categories=table.rare_categories
            | find_rare_categories(raw_features, table.person_ids, source.pool_below),
            model_cells=cells,
            raw_digest=hashlib.sha256(hash_frame(raw_features)).digest()
            if len(raw_features.columns)
            else b"",
        )

    def _read_targets_and_groups(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the label, decision and held-out columns by role, and the group columns.

        Rows that lack any of these but the label are dropped, from `reader.rows` too. So is an
        unlabelled row that is alone in its group. A class's column drops only the blank rows.
        """
        reader, rows = self.reader, self.reader.rows
        keys = [key for key in ("label", "decision", "held_out") if key in self.roles]
        targets = pd.DataFrame({key: reader.read_categories(self.roles[key]) for key in keys}, rows)
        group_cells = pd.DataFrame(
            {
                role.column: self._read_group_column(role, text, targets.notna().any(axis=1))
                for role, text in zip(self.group_roles, self.source.group, strict=True)
            },
            rows,
        )
        required_keys = [key for key in keys if key != "label"]
        is_complete = group_cells.notna().all(axis=1) & targets[required_keys].notna().all(axis=1)
        if "label" in keys and targets["label"].hasnans:  # drop totals and footnotes
            is_complete &= targets["label"].notna() | group_cells.duplicated(keep=False)
        dropped_cells = self.raw_table.cells.loc[rows[~is_complete]]
        if dropped_count := np.count_nonzero(count_non_blank_cells(dropped_cells)):
            self.notes.append(
                f"Rows left out for lack of a {' or '.join(['group', *required_keys])}: "
                f"{dropped_count:,}."
            )
        if not is_complete.any():
            raise InputError(
                f"no row has a {' and a '.join(['group', *required_keys])}.", key="population"
            )
        reader.rows = rows[is_complete]
        return targets[is_complete], group_cells[is_complete]

    def _read_group_column(
        self, role: ColumnExpression, text: str, has_target: pd.Series
    ) -> pd.Categorical:
        """Return the groups of `role`, which `text` spells.

        In a class, a missing value is a group, unless the row has no target and under two cells.
        """
        cells = self.reader.read_categories(role, MISSING_GROUP_VALUES)
        if find_class_reference(self.source.classes, text) is None:
            return cells
        missing_indexes = np.flatnonzero(cells.isna() & ~has_target)
        cell_counts = count_non_blank_cells(
            self.raw_table.cells.loc[self.reader.rows[missing_indexes]]
        )
        cells = fill_missing_groups(cells)
        cells[missing_indexes[cell_counts < 2]] = np.nan  # a blank row or a footnote
        return cells.remove_unused_categories()

    def screen_columns(self, groups: Indexes, feature_names: list[str]) -> ScreeningResult:
        """Return the person column and the identifiers. `groups` has each row's group index."""
        source, reader = self.source, self.reader
        for role in self.group_roles:
            if not (role.operator or role.column in reader.bands):
                check_not_identifier(reader.get_cells(role.column), "population.group")
        person = self.roles["person"].column if "person" in self.roles else None
        result = screen_columns(
            pd.DataFrame(
                {name: reader.get_cells(name) for name in self.unassigned_names}, reader.rows
            ),
            groups,
            reader.get_cells(person) if person else None,
            bool(source.person),
            self.requested_names,
            feature_names,
            source.categorical,
        )
        self._check_serial_numbers(
            [
                name
                for name in feature_names
                if name not in self.requested_names and name not in result.identifiers
            ]
        )
        return result._replace(person=person or result.person)

    def _check_serial_numbers(self, names: list[str]) -> None:
        """Raise `InputError` if the values of any of the columns `names` resemble identifiers."""
        reader = self.reader
        serial_names = [
            name
            for name in names
            if has_serial_numbers(cells := reader.get_cells(name))
            and suggest_role(cells, True) is SERIAL_NUMBERS
            and not reader.has_missing_setting(name)
        ]
        if serial_names:
            drop_setting = json.dumps([*self.source.drop, *serial_names], ensure_ascii=False)
            raise InputError(
                f"{format_list(serial_names)} may hold identifiers: long whole numbers of one "
                "width.",
                hint=f"If so, give `population.drop: {drop_setting}`. If they are amounts, give "
                f"{reader.format_missing_setting({name: [] for name in serial_names}, True)}.",
            )

    def _identify_persons(
        self, group_cells: pd.DataFrame, feature_names: list[str]
    ) -> tuple[Indexes | None, set[str]]:
        """Return each row's person ID (None if all are distinct), and the identifier columns."""
        reader = self.reader
        groups = group_cells.groupby(list(group_cells), observed=True).ngroup().to_numpy()
        person, identifiers = self.screen_columns(groups, feature_names)
        if person is None:
            return None, identifiers
        person_ids = encode_persons(reader.get_cells(person))
        if (person_count := len(np.unique(person_ids))) == len(person_ids):
            return None, identifiers
        self.notes.append(
            f"By {person!r}, the {len(person_ids):,} rows belong to {person_count:,} people. Each "
            "person's rows stay together, and count as one person in every interval."
        )
        self.person = person
        return person_ids, identifiers

    def _read_unbinned_inputs(self) -> pd.DataFrame:
        """Return the numeric model inputs whose features are bands or comparison results."""
        binned_names = [
            *self.reader.bands,
            *(role.column for role in self.group_roles if role.operator),
        ]
        input_names = self.model_inputs.names if self.model_inputs else ()
        numbers = self.reader.read_numeric_columns(
            [name for name in dict.fromkeys(binned_names) if name in input_names]
        )
        return pd.DataFrame(
            {name + AS_GIVEN_SUFFIX: values for name, values in numbers.items()}, self.reader.rows
        )

    def _read_traits(self) -> pd.DataFrame | None:
        """Return the trait columns under their names in the scenario, or None if there are none."""
        if not self.traits:
            return None
        reader = self.reader
        numbers = reader.read_numeric_columns(list(self.traits), allow_sentinels=True)
        parsed = {
            requested_name: numbers[name]
            if name in numbers
            else reader.read_categories(ColumnExpression("agents", name))
            for name, requested_name in self.traits.items()
        }
        return pd.DataFrame(parsed, reader.rows)

    def _find_usable_rows(self, parsed: pd.DataFrame, group_cells: pd.DataFrame) -> Bools:
        """Return the mask of the rows to use, and note how many lack a score or a weight.

        A usable row has a value for all `numeric_roles`, a positive weight, and a group in
        `only_groups`.
        """
        is_usable = np.ones(len(parsed), bool)
        for role in self.numeric_roles:
            if dropped_count := int(
                (is_missing := is_usable & parsed[role.column].isna().to_numpy()).sum()
            ):
                role_name = role.key.removeprefix("population.")
                self.notes.append(f"Rows left out for lack of a {role_name}: {dropped_count:,}.")
            is_usable &= ~is_missing
        if weight := self.roles.get("weight"):
            if (parsed[weight.column] < 0).any():
                raise InputError(
                    f"{weight.column!r} holds a negative number.", key="population.weight"
                )
            is_usable &= parsed[weight.column].to_numpy() > 0
        if not is_usable.any():
            raise InputError(
                "no row has a group, and any score or weight that you named.", key="population"
            )
        if self.source.only_groups:
            codes, names = _encode_groups(group_cells[is_usable])
            selected_groups = resolve_names(
                self.source.only_groups, names, "population.only_groups", "group"
            )
            is_usable[is_usable] = np.isin(codes, [names.index(name) for name in selected_groups])
        return is_usable

    def _add_targets(self, table: Table, targets: pd.DataFrame) -> Table:
        """Return `table` with the labels, held-out mask and decisions in `targets`."""
        roles, favourable, labels = self.roles, self.source.favourable, targets.get("label")
        if labels is None:
            table = replace(table, labelled=np.zeros(len(targets), bool))
        else:
            favourable = resolve_favourable_label(
                labels.rename(roles["label"].column), roles["label"], favourable
            )
            table = replace(
                table,
                labels=(labels == favourable).to_numpy(),
                labelled=labels.notna().to_numpy() if labels.hasnans else None,
                favourable=favourable,
            )
        if held_out_role := roles.get("held_out"):
            held_out = find_held_out_rows(targets["held_out"], held_out_role, labels)
            table = replace(table, held_out=held_out)
            if table.person_ids is not None and (
                overlap_count := len(
                    np.intersect1d(table.person_ids[held_out], table.person_ids[~held_out])
                )
            ):
                self.notes.append(
                    WarningNote(
                        f"{overlap_count:,} people have rows on both sides of "
                        f"{str(held_out_role)!r}, so accuracy "
                        "is flattered for people who are new."
                    )
                )
        if decision_role := roles.get("decision"):
            is_accepted, note = find_accepted_rows(
                targets["decision"], decision_role, labels, favourable
            )
            table = replace(table, decisions=is_accepted)
            labelled_table = table.drop_unlabelled()
            self.notes.append(note)
            if compute_auc(np.asarray(labelled_table.decisions), labelled_table.labels) < 0.5:
                self.notes.append(
                    WarningNote(
                        "These decisions favour those with the unfavourable label. Are they "
                        "reversed?"
                    )
                )
        return table


def _encode_groups(group_cells: pd.DataFrame) -> tuple[Indexes, tuple[str, ...]]:
    """Return each row's group index and a name for each distinct row of `group_cells`."""
    grouped = group_cells.groupby(list(group_cells), observed=True)
    if grouped.ngroups > MAX_GROUPS:
        raise InputError(
            f"{format_list(group_cells)} makes {grouped.ngroups:,} groups, and the limit is "
            f"{MAX_GROUPS:,}.",
            key="population.group",
            hint="Put the values into bands.",
        )
    codes = grouped.ngroup().to_numpy(np.intp)
    first_rows = group_cells.iloc[np.unique(codes, return_index=True)[1]]
    names = tuple(" & ".join(row) for row in first_rows.itertuples(index=False))
    if len(names) < 2:
        raise InputError(
            f"every row is in the one group {names[0]!r}.",
            key="population.group",
            hint="Name a column with two or more values.",
        )
    return codes, names
