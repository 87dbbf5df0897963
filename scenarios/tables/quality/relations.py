"""Features that follow from other columns, and that a move would leave out of date."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from fairveil.mechanisms.errors import InputError, format_list, join_with_and
from fairveil.mechanisms.identifiers import is_identifier, split_words
from fairveil.mechanisms.notes import WarningNote
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.schema.data_source import DataSourceSettings
from fairveil.scenarios.schema.policy import DERIVED_KEY
from fairveil.scenarios.tables.builder import load_raw_table
from fairveil.scenarios.tables.column_reader import ColumnReader
from fairveil.scenarios.tables.feature_roles import get_source_column
from fairveil.scenarios.tables.quality.relation_search import (
    MIN_ROW_COUNT,
    Relation,
    RelationSearch,
)
from fairveil.scenarios.tables.table import Table

# A quotient with such a name is the derived column, even if a rounded input fits more exactly.
RATIO_WORDS = {"ratio", "ltv", "cltv", "dti", "lti", "pti", "utilisation", "utilization"}
# Where the values cannot tell which of three columns is derived, one named like these is.
DERIVED_WORDS = RATIO_WORDS | {"pct", "percent", "share", "per", "to", "total", "net"}


@dataclass(frozen=True)
class UndeclaredRelations:
    """The `relations` that `population.derived` lacks, given the `mutable` features."""

    relations: tuple[Relation, ...] = ()
    mutable: Collection[str] = ()

    @property
    def formulas(self) -> dict[str, str]:
        """The formulas that could be declared, by feature."""
        return {item.target: item.formula for item in self.relations if item.is_exact}

    def check_declared(self, source: DataSourceSettings) -> None:
        """Raise `InputError` if there are `formulas`, and `source` does not give `derived`."""
        if source.derived is None and self.formulas:
            raise InputError(
                f"missing. {self._describe_formulas()}",
                key=DERIVED_KEY,
                hint=f"To recompute after each move, give `{_format_setting(self.formulas)}`."
                f"{self._describe_mutable_targets()} If no feature is derived, give "
                f"`{DERIVED_KEY}: {{}}`.",
            )

    def list_warnings(self, source: DataSourceSettings) -> list[str]:
        """Return a warning on the `formulas`, and one on each relation that is only approximate."""
        warnings = [
            f"{item.target!r} is typically within {item.error:.1%} of {item.formula}, but a move "
            "changes one without the other, so applicants can submit values that contradict each "
            "other. It is too inexact to declare: drop it and derive a feature of another name, "
            "or keep these columns fixed."
            for item in self.relations
            if not item.is_exact
        ]
        if self.formulas:
            setting = _format_setting((source.derived or {}) | self.formulas)
            warnings.insert(
                0,
                f"{self._describe_formulas()} To recompute after each move, give `{setting}`."
                f"{self._describe_mutable_targets()}",
            )
        return list(map(WarningNote, warnings))

    def _describe_formulas(self) -> str:
        """Return the sentence that states the `formulas`, and what a move would do to them."""
        equations = [
            f"{item.target} = {item.formula}"
            + f" (in {int(100 * item.exact_share)}% of rows)" * (item.exact_share < 1)
            for item in self.relations
            if item.is_exact
        ]
        has_exceptions = any(item.is_exact and item.exact_share < 1 for item in self.relations)
        advice = " A declared formula must hold in every row, so add any cap, as in min(a / b, 1)."
        return (
            f"In this table {join_with_and(equations)}, which a move would no longer satisfy."
            + advice * has_exceptions
        )

    def _describe_mutable_targets(self) -> str:
        """Return the advice on derived features that are listed as mutable, if any are."""
        listed = [item for item in self.relations if item.is_exact and item.target in self.mutable]
        if not listed:
            return ""
        inputs = dict.fromkeys(name for item in listed for name in item.inputs)
        return (
            f" Then replace {format_list(item.target for item in listed)} in population.mutable by "
            f"those of {format_list(inputs)} that applicants can change."
        )


def _format_setting(formulas: dict[str, str]) -> str:
    """Return the `derived` key with `formulas`, as one line that is both YAML and JSON."""
    return f"{DERIVED_KEY}: {json.dumps(formulas, ensure_ascii=False)}"


def find_undeclared_relations(
    table: Table, source: DataSourceSettings, mutable: Collection[str], reads_dropped: bool = True
) -> UndeclaredRelations:
    """Return the relations of features that a change in a `mutable` one would break.

    With `reads_dropped`, the source is read again for any dropped columns, which can be inputs.
    """
    features = {
        get_source_column(name): column.to_numpy()
        for name, column in table.features.items()
        if column.dtype.kind == "f" and name != table.score
    }
    pending = [name for name in mutable if name in features]
    if not pending or len(table.labels) < MIN_ROW_COUNT:
        return UndeclaredRelations()
    columns = features | (_read_dropped_numbers(table, source) if reads_dropped else {})
    pending += map(get_source_column, table.derived.select_dependents(mutable).formulas)
    # The mutable columns come first, since the search ignores those beyond its limit.
    search = RelationSearch({name: columns[name] for name in (*pending, *columns)})
    chooser = _DirectionChooser(table, list(columns), features, mutable)
    moving, relations = set(pending), list[Relation]()
    while pending:
        triples = [
            triple for name in pending for triple in search.find_triples(name, chooser.is_covered)
        ]
        pending = []
        for relation in chooser.choose_directions(triples):
            relations.append(relation)
            # The user may make the inputs of a mutable ratio mutable instead.
            names = [relation.target, *relation.inputs * (relation.target in mutable)]
            pending += [name for name in names if name not in moving and relation.is_exact]
            moving.update(pending)
    order = list(columns)
    relations.sort(key=lambda relation: order.index(relation.target))
    return UndeclaredRelations(tuple(relations), tuple(mutable))


def _read_dropped_numbers(table: Table, source: DataSourceSettings) -> dict[str, Floats]:
    """Return the numeric columns under `population.drop`, for the rows of `table`."""
    if not source.drop or (source.file and not source.file.expanduser().is_file()):
        return {}
    reader = ColumnReader(
        load_raw_table(source), source.model_copy(update={"where": (), "bands": {}})
    )
    reader.rows = table.features.index
    names = [
        name
        for name in reader.resolve_names("drop", source.drop)
        if not is_identifier(reader.get_cells(name))
    ]
    return reader.read_numeric_columns(names, allow_sentinels=True)


class _DirectionChooser:
    """The choice of the derived column in each triple, given the formulas so far."""

    def __init__(
        self, table: Table, names: list[str], features: Collection[str], mutable: Collection[str]
    ) -> None:
        self._names, self._features, self._mutable = names, features, mutable
        self._inputs: dict[str, Collection[str]] = {
            get_source_column(name): list(map(get_source_column, formula.columns))
            for name, formula in table.derived.formulas.items()
        }

    def choose_directions(self, triples: Iterable[list[Relation]]) -> list[Relation]:
        """Return a relation for each triple that no formula covers, if it derives a feature."""
        ranked = [sorted(triple, key=self._rank_direction, reverse=True) for triple in triples]
        targets = {triple[0].target for triple in ranked}
        ranked.sort(
            key=lambda triple: (not triple[0].is_exact, len(targets & set(triple[0].inputs)))
        )
        selected = []
        for triple in ranked:
            best = triple[0]
            if best.target in self._inputs or self.is_covered({best.target, *best.inputs}):
                continue
            has_cycle = best.target in self._list_dependencies(best.inputs)
            involved = {best.target, *best.inputs} & set(self._features)
            if best.target in involved and len(involved) > 1 and not has_cycle:
                self._inputs[best.target] = best.inputs
                selected.append(best)
        return selected

    def _rank_direction(self, relation: Relation) -> tuple[object, ...]:
        """Return a key that is largest for the direction that was most likely computed."""
        target = relation.target
        ratio_names = [
            name for name in (target, *relation.inputs) if RATIO_WORDS & set(split_words(name))
        ]
        return (
            ratio_names == [target] and " / " in relation.formula,
            relation.is_exact,
            relation.is_exact and relation.looks_computed,
            target not in self._features,
            target not in self._inputs,
            not DERIVED_WORDS.isdisjoint(split_words(target)),
            target not in self._mutable,
            self._names.index(target),
        )

    def _list_dependencies(self, names: Iterable[str]) -> set[str]:
        """Return `names` and every column that their formulas read, directly or not."""
        visited, pending = set[str](), list(names)
        while pending:
            if (name := pending.pop()) not in visited:
                visited.add(name)
                pending += self._inputs.get(name, ())
        return visited

    def is_covered(self, triple: set[str]) -> bool:
        """Return whether the formula of one of `triple` reads all that the others depend on."""
        sources = self._list_dependencies(triple) - self._inputs.keys()
        return any(
            sources <= self._list_dependencies([name]) for name in triple & self._inputs.keys()
        )
