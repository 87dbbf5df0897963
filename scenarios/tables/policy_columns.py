"""Resolution of a policy's formulas, decline rules and exposure against a table's features."""

from dataclasses import replace

import pandas as pd

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.formulas.decline_rules import (
    CategoryCondition,
    Condition,
    DeclineRule,
    DeclineRules,
    NumericCondition,
)
from fairveil.mechanisms.formulas.derived import DerivedFeatures
from fairveil.mechanisms.formulas.formula import CONSTANT, Formula
from fairveil.mechanisms.identifiers import is_identifier
from fairveil.mechanisms.notes import WarningNote
from fairveil.mechanisms.scorers.linear import is_categorical
from fairveil.mechanisms.scorers.serialization import RARE_CATEGORY
from fairveil.scenarios.names import casefold_name, resolve_name, resolve_value
from fairveil.scenarios.schema.data_source import DataSourceSettings
from fairveil.scenarios.schema.decision_maker import ObjectiveSettings
from fairveil.scenarios.schema.fields import is_number
from fairveil.scenarios.schema.policy import (
    DERIVED_KEY,
    EXPOSURE_KEY,
    RULES_KEY,
    ConditionText,
    split_conditions,
)
from fairveil.scenarios.tables.column_reader import ColumnReader
from fairveil.scenarios.tables.derived_columns import resolve_formulas, verify_derived_column
from fairveil.scenarios.tables.expressions import ColumnExpression
from fairveil.scenarios.tables.feature_roles import AS_GIVEN_SUFFIX, RULE_SUFFIX, get_source_column
from fairveil.scenarios.tables.parsing import is_numeric_column, match_precision, parse_categories
from fairveil.scenarios.tables.table import Table


class PolicyResolver:
    """A resolver that maps each column that a policy reads to a feature of `table`.

    A column that is no feature, or that was converted for the scorers, is added as a hidden
    feature. `roles` maps the columns that a policy must not read to their role.
    """

    def __init__(self, table: Table, reader: ColumnReader, roles: dict[str, str]) -> None:
        self._table, self._reader, self._roles = table, reader, roles
        self._features = table.features.copy(deep=False)
        reader.rows = table.features.index

    def add_policy(self, source: DataSourceSettings, objective: ObjectiveSettings | None) -> Table:
        """Return the table with the formulas of `source`, and the rules and exposure."""
        derived = self._resolve_derived(source)
        texts = objective.decline_if if objective else ()
        rules = DeclineRules(map(self._resolve_rule, texts))
        column = objective and objective.economics and objective.economics.exposure
        exposure = self._resolve_exposure(column) if column else None
        return replace(
            self._table,
            features=self._features,
            derived=derived,
            decline_rules=rules,
            exposure=exposure,
            notes=(*self._table.notes, *self._describe_rules(rules)),
        )

    def _resolve_derived(self, source: DataSourceSettings) -> DerivedFeatures:
        """Return the formulas over features, each verified against its column."""
        formulas = {}
        for name, formula in resolve_formulas(source, self._reader.names).items():
            key = f"{DERIVED_KEY}.{name}"
            feature = self._resolve_number(name, key)
            formulas[feature] = resolved = self._resolve_formula(formula, key)
            exact = resolved.evaluate(self._features)
            verify_derived_column(name, self._features[feature], formula, exact)
        return DerivedFeatures(formulas)

    def _resolve_formula(self, formula: Formula, key: str) -> Formula:
        """Return `formula` over features instead of columns."""
        return formula.rename_columns(lambda name: self._resolve_number(name, key))

    def _resolve_column(self, name: str, key: str) -> str:
        """Return the column that `name` spells, which must be known at the time of a decision."""
        column = resolve_name(name, self._reader.names, key, "column")
        if role := self._roles.get(column):
            raise InputError(f"{column!r} is population.{role}, and not a feature.", key=key)
        if column not in self._features and is_identifier(self._reader.get_cells(column)):
            raise InputError(f"{column!r} identifies people or records.", key=key)
        return column

    def _resolve_number(self, name: str, key: str) -> str:
        """Return the numeric feature that holds the column `name`, and add it if there is none."""
        column, features = self._resolve_column(name, key), self._features
        if column in features and not is_categorical(features[column]):
            return column
        if (feature := column + AS_GIVEN_SUFFIX) not in features:
            features[feature] = self._reader.read_numeric_column(ColumnExpression(key, column))
            self._reader.raise_errors()
        return feature

    def _resolve_exposure(self, name: str) -> str:
        """Return the feature that holds the exposure, which no row may lack."""
        feature = self._resolve_number(name, EXPOSURE_KEY)
        values = self._features[feature]
        if (is_invalid := ~(values >= 0)).any() or not values.any():
            raise InputError(
                f"{name!r} is blank or negative in {is_invalid.sum():,} of {len(values):,} rows, "
                f"such as data row {is_invalid.idxmax()}."
                if is_invalid.any()
                else f"{name!r} is 0 in every row.",
                key=EXPOSURE_KEY,
                hint="Name the amount at risk, and exclude rows without one by population.where.",
            )
        return feature

    def _resolve_rule(self, text: str) -> DeclineRule:
        """Return the decline rule that `text` spells."""
        return DeclineRule(text, tuple(map(self._resolve_condition, split_conditions(text))))

    def _resolve_condition(self, text: ConditionText) -> Condition:
        """Return a test of a category if `text` compares a column with a word, else of numbers."""
        left = self._parse_side(text.left)
        if text.symbol in ("==", "!=") and len(left.program) == len(left.columns) == 1:
            column = self._resolve_column(left.columns[0], RULES_KEY)
            feature = self._features.get(column)
            is_numeric = is_numeric_column(self._reader.get_cells(column))
            is_coded = feature is not None and is_categorical(feature) and is_number(text.right)
            is_word = not (is_number(text.right) or self._reads_columns(text.right))
            if not is_numeric or is_word or (is_coded and not self._is_converted(column)):
                return self._resolve_category(column, text.right.strip("'\""), text.symbol == "!=")
        left = self._resolve_formula(left, RULES_KEY)
        right = self._resolve_formula(self._parse_side(text.right), RULES_KEY)
        if not (left.columns or right.columns):
            raise InputError(f"{' '.join(text)!r} reads no column.", key=RULES_KEY)
        if not right.columns:
            bound = match_precision(left.evaluate(self._features), right.evaluate({}))
            right = Formula(right.text, ((CONSTANT, float(bound)),))
        return NumericCondition(left, text.symbol, right)

    def _parse_side(self, text: str) -> Formula:
        """Parse one side of a comparison. A column's name needs no backticks if it stands alone."""
        if casefold_name(text) in map(casefold_name, self._reader.names) and not is_number(text):
            return Formula.from_column(text)
        return Formula.from_text(text, RULES_KEY)

    def _reads_columns(self, text: str) -> bool:
        """Return whether `text` is a formula over the table's columns."""
        try:
            columns = self._parse_side(text).columns
        except InputError:
            return False
        return set(map(casefold_name, columns)) <= set(map(casefold_name, self._reader.names))

    def _is_converted(self, column: str) -> bool:
        """Return whether the categorical feature `column` holds bands or comparison results."""
        categories = parse_categories(self._reader.get_cells(column)).categories
        return not set(self._features[column].cat.categories) <= {*categories, "", RARE_CATEGORY}

    def _resolve_category(self, column: str, value: str, is_negated: bool) -> CategoryCondition:
        """Return the test of whether `column` equals `value`. An empty `value` is a missing one."""
        cells = pd.Series(parse_categories(self._reader.get_cells(column)), self._features.index)
        category = value and resolve_value(value, cells.cat.categories, RULES_KEY, "value")
        is_equal = (cells == category) if value else cells.isna()
        feature = self._features.get(column)
        is_displayed = category not in self._table.rare_categories.get(column, ())
        if feature is not None and is_displayed and (feature == category).equals(is_equal):
            return CategoryCondition(column, category, is_negated)
        if feature is not None and not is_categorical(feature) and value:
            raise InputError(f"compare {column!r} with a number, as in {category}.", key=RULES_KEY)
        name = f"{column}{RULE_SUFFIX}"
        previous = self._features.get(name, pd.Series("other", cells.index)).astype(str)
        self._features[name] = previous.mask(is_equal, f"={category}").astype("category")
        return CategoryCondition(name, f"={category}", is_negated)

    def _describe_rules(self, rules: DeclineRules) -> list[str]:
        """Return a note of what each rule declines, or raise `InputError` if no row is left."""
        features, notes, row_count = self._features, list[str](), len(self._features)
        for rule in rules:
            declined_count = int(rule.evaluate(features).sum())
            note = f"The rule {rule.text!r} declines {declined_count:,} of {row_count:,} rows."
            if blank_count := features[rule.columns].isna().any(axis=1).sum():
                note += f" {blank_count:,} rows lack a number that it reads."
            if group_inputs := [
                name
                for name in rule.columns
                if get_source_column(name) in self._table.group_columns
            ]:
                note += (
                    f" It reads the group, {get_source_column(group_inputs[0])!r}, in every method."
                )
            is_suspect = not 0 < declined_count < row_count / 2
            notes.append(WarningNote(f"{note} Check its units.") if is_suspect else note)
        if rules and rules.find_declined(features).all():
            raise InputError(
                f"the rules decline every row. {' '.join(notes)}",
                key=RULES_KEY,
                hint="Give the conditions under which an application is declined.",
            )
        return notes
