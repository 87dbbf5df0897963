"""Comparison of each regime with the baseline regime, in each cell of a sweep."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from fairveil.mechanisms.errors import join_with_and
from fairveil.mechanisms.metrics.verdicts import Effect, Verdict
from fairveil.reporting.criteria import LENDER_MEASURES, Criterion
from fairveil.reporting.document import Chart, Paragraph, TextTable
from fairveil.reporting.effects import format_effect
from fairveil.reporting.formatting import format_count, format_measure, format_money
from fairveil.reporting.run.conclusion import (
    describe_protected_advantage,
    get_gap,
    has_constraint,
    is_protected_favoured,
)
from fairveil.reporting.run.summary import LABELS, format_inline_label
from fairveil.reporting.standings import (
    WITHHOLDING_REGIMES,
    Standing,
    combine_standings,
    judge_standing,
)
from fairveil.reporting.sweep.figures import (
    abbreviate_keys,
    format_swept_value,
    plot_difference_lines,
    plot_difference_maps,
)
from fairveil.scenarios.regimes import TODAY
from fairveil.simulation.results.results import Results

CellKey = tuple[Any, ...]

MAX_LISTED_VALUES = 4
SIGNIFICANCE_CAPTION = (
    "* marks a difference whose 95% interval leaves out 0, and that is over {smallest}."
)
GAP = "gap"  # placeholder for the gap of each cell's mechanism
JUDGED_MEASURES = (GAP, "welfare")  # those that the headline weighs
STANDING_PHRASES = {
    Standing.BETTER: "holding it back does better",
    Standing.TRADE_OFF: "it is a trade-off",
    Standing.POSSIBLE_TRADE_OFF: "it matters and may be a trade-off",
    Standing.WORSE: "publishing does better",
    Standing.INCONCLUSIVE: "this run cannot tell",
    Standing.NEGLIGIBLE: "it hardly matters",
    Standing.SAME: "the regimes are the same by construction",
    None: "there is no constraint to hide",
}


class SweepComparison:
    """The difference of each regime from `baseline`, in each cell of a sweep.

    Each cell is judged by the gap of its mechanism, with the intervals of its sampling scheme.
    """

    def __init__(self, results: Results) -> None:
        self.results, self.keys = results, list(results.swept)
        self.cells = {tuple(values.values()): cell for values, cell in results.cells()}
        self.gaps = list(dict.fromkeys(map(get_gap, self.cells.values())))
        self.baseline = "public" if "public" in results.regimes else results.regimes[0]
        trailing_regimes = ("rawlsian", "unconstrained")
        self.other_regimes = sorted(
            (name for name in results.regimes if name != self.baseline),
            key=lambda name: name in trailing_regimes,
        )
        self.measures = [
            *JUDGED_MEASURES,
            *(name for name in LENDER_MEASURES if name in results.measures),
        ]
        # The sentences and the terminal have the bad rate only beside a profit.
        self.main_measures = self.measures if "profit" in self.measures else list(JUDGED_MEASURES)

    def get_criterion(self, measure: str, key: CellKey) -> Criterion:
        """Return the criterion of `measure` in the cell `key`."""
        return Criterion.from_measure(measure, self.cells[key].record.get("today"))

    def format_material_size(self, measure: str) -> str:
        """Format the size over which a difference in `measure` counts, or its range over cells."""
        sizes = [
            self.get_criterion(measure, key).material_size
            for key, cell in self.cells.items()
            if _resolve_measure(cell, measure) in cell.measures
        ]
        ends = dict.fromkeys([min(sizes), max(sizes)])
        return " to ".join(map(format_money if measure == "profit" else str, ends))

    def get_label(self, measure: str) -> str:
        """Return the label of `measure`, which is one of `measures`."""
        if measure != GAP:
            return LABELS[measure]
        return "Gap of the cell's mechanism" if self.gaps[1:] else LABELS[self.gaps[0]]

    def get_inline_label(self, measure: str) -> str:
        """Return the label of `measure` for use within a sentence."""
        return format_inline_label(self.get_label(measure))

    @cached_property
    def effects(self) -> dict[tuple[str, str], dict[CellKey, Effect]]:
        """The differences from `baseline`, keyed by (measure, regime) and then by cell."""
        return {
            (measure, regime): {
                key: cell.compare_regimes(regime, self.baseline, _resolve_measure(cell, measure))
                if {regime, self.baseline} <= set(cell.record["scenario"]["regimes"])
                and _resolve_measure(cell, measure) in cell.measures
                else Effect(math.nan)
                for key, cell in self.cells.items()
            }
            for measure in self.measures
            for regime in self.other_regimes
        }

    def build_headline(self) -> list[Paragraph]:
        """Return a headline on the cells in which withholding the constraint is better or worse.

        The list is empty unless `public` and one of `WITHHOLDING_REGIMES` were run.
        """
        names = [
            name
            for name in WITHHOLDING_REGIMES
            if name in self.other_regimes and self.baseline == "public"
        ]
        if not names:
            return []
        standings = {
            key: combine_standings(
                judge_standing(self.effects[GAP, name][key], self.effects["welfare", name][key])
                for name in names
            )
            if has_constraint(cell)
            else None
            for key, cell in self.cells.items()
        }
        distinct_standings = set(standings.values())
        if len(distinct_standings) == 1:
            summary = "Whether to publish the constraint has one answer in all cells"
            return [
                Paragraph(f"{summary}: {STANDING_PHRASES[distinct_standings.pop()]}.", strong=True)
            ]
        all_cells = list(standings)
        parts = [
            f"{text} "
            + self._describe_cells(
                [key for key in standings if standings[key] == standing], all_cells
            )
            for standing, text in STANDING_PHRASES.items()
            if standing in distinct_standings
        ]
        summary = (
            "No cell shows that publishing the constraint matters"
            if distinct_standings
            <= {Standing.INCONCLUSIVE, Standing.NEGLIGIBLE, Standing.SAME, None}
            else "Whether to publish the constraint depends on the cell"
        )
        irrelevant_keys = [
            name
            for index, name in enumerate(abbreviate_keys(self.keys))
            if _is_irrelevant_key(standings, index)
        ]
        suffix = f" That does not change with {' or '.join(irrelevant_keys)}." * bool(
            irrelevant_keys
        )
        return [Paragraph(f"{summary}: {join_with_and(parts)}.{suffix}", strong=True)]

    def describe_differences(self) -> Iterator[str]:
        """Yield a sentence for each regime on the cells in which its difference is material."""
        for regime in self.other_regimes:
            parts, verdicts = [], set[Verdict]()
            for measure in self.main_measures:
                by_cell = {
                    key: effect.judge(self.get_criterion(measure, key).material_size)
                    for key, effect in self.effects[measure, regime].items()
                }
                verdicts.update(by_cell.values())
                for verdict in (Verdict.LOWER, Verdict.HIGHER):
                    if keys := [key for key in by_cell if by_cell[key] is verdict]:
                        label = self.get_inline_label(measure)
                        parts.append(
                            f"{verdict} {label} {self._describe_cells(keys, list(by_cell))}"
                        )
            if parts:
                predicate = f"has a {'; a '.join(parts)}"
            elif verdicts == {Verdict.SAME}:
                predicate = "is the same by construction"
            elif verdicts <= {Verdict.SAME, Verdict.NEGLIGIBLE}:
                predicate = "has a negligible effect"
            else:
                predicate = "has an inconclusive effect"
            yield f"Against {self.baseline}, {regime} {predicate}."

    def describe_protected_advantages(self) -> Iterator[str]:
        """Yield sentences on the cells where the baseline's DP gap favours the protected group."""
        keys_by_sentence = dict[str, list[CellKey]]()
        for key, cell in self.cells.items() if self.other_regimes else ():
            if self.baseline in cell.record["scenario"]["regimes"] and is_protected_favoured(
                cell, self.baseline
            ):
                keys_by_sentence.setdefault(
                    describe_protected_advantage(cell.record, self.baseline), []
                ).append(key)
        for keys in keys_by_sentence.values():
            location = f" {self._describe_cells(keys, list(self.cells))}"
            yield describe_protected_advantage(self.cells[keys[0]].record, self.baseline, location)

    def build_table(self, measure: str, max_cells: int) -> TextTable:
        """Return a table of `measure` in up to `max_cells` cells: levels, and then differences."""
        rows = []
        has_today = all("today" in cell.record for cell in self.cells.values())
        reference_regimes = [*[TODAY] * has_today, self.baseline]
        for key, cell in list(self.cells.items())[:max_cells]:
            name, effects = (
                _resolve_measure(cell, measure),
                [self.effects[measure, regime][key] for regime in self.other_regimes],
            )
            min_size = self.get_criterion(measure, key).material_size
            rows.append(
                [
                    *map(format_swept_value, key),
                    *(
                        format_measure(name, cell.get_means(reference_regime, name).mean())
                        if _has_measure(cell, reference_regime, name)
                        else ""
                        for reference_regime in reference_regimes
                    ),
                    *(
                        format_effect(effect, name).partition("±")[0]
                        + ("*" if effect.get_sign(min_size) else " ")
                        for effect in effects
                    ),
                ]
            )
        caption = SIGNIFICANCE_CAPTION.format(smallest=self.format_material_size(measure)) * bool(
            self.other_regimes
        )
        caption += f" These are the first {max_cells} cells." * (len(self.cells) > max_cells)
        caption += " Each is a mean of single rounds' gaps." * (measure == GAP)
        if measure == GAP and self.gaps[1:]:
            caption += f" The gaps are {join_with_and([LABELS[gap] for gap in self.gaps])}."
        title = f"{self.get_label(measure)} under {self.baseline}"
        title += ", and each regime's less that" * bool(self.other_regimes)
        header = [*abbreviate_keys(self.keys), *reference_regimes, *self.other_regimes]
        return TextTable(title, header, rows, caption.strip(), len(self.keys))

    def build_chart(self, measure: str) -> Chart:
        """Return a chart of the differences in `measure`: lines for one swept key, maps for two."""
        effects = {regime: self.effects[measure, regime] for regime in self.other_regimes}
        criterion, label = (
            Criterion.from_measure(measure),
            f"{self.get_label(measure)} less {self.baseline}'s",
        )
        if len(self.keys) == 1:
            figure = plot_difference_lines(self.results, effects, label)
            return Chart(
                figure,
                f"{label}, with 95% intervals. {criterion.comparative.capitalize()} is better.",
            )
        figure = plot_difference_maps(
            self.results, effects, {key: self.get_criterion(measure, key) for key in self.cells}
        )
        return Chart(
            figure,
            f"{label}. Blue is better, orange worse, and grey inconclusive or negligible.",
        )

    def _describe_cells(self, cells: Sequence[CellKey], all_cells: Sequence[CellKey]) -> str:
        """Return a clause that counts `cells`, with the values that select them in `all_cells`."""
        if len(cells) == len(all_cells):
            return "in every cell"
        conditions = []
        for name, selected_values, all_values in zip(
            abbreviate_keys(self.keys),
            zip(*cells, strict=True),
            zip(*all_cells, strict=True),
            strict=True,
        ):
            values = [value for value in dict.fromkeys(all_values) if value in selected_values]
            if len(values) < len(set(all_values)):
                if len(values) <= MAX_LISTED_VALUES or isinstance(values[0], str):
                    conditions.append(f"{name} {' or '.join(map(format_swept_value, values))}")
                else:
                    conditions.append(
                        f"{name} from {format_swept_value(min(values))} to "
                        f"{format_swept_value(max(values))}"
                    )
        condition_clause = (
            f" ({'all ' * (len(cells) > 1)}with {join_with_and(conditions)})" if conditions else ""
        )
        return f"in {format_count(len(cells), 'cell')}{condition_clause}"


def _resolve_measure(cell: Results, measure: str) -> str:
    """Return `measure`, or the gap of the mechanism of `cell` if it is `GAP`."""
    return get_gap(cell) if measure == GAP else measure


def _has_measure(cell: Results, regime: str, measure: str) -> bool:
    """Return whether `cell` has values of `measure` for `regime`, which may be `TODAY`."""
    if regime == TODAY:
        return measure in cell.record["today"]["replicates"]
    return regime in cell.regimes and measure in cell.measures


def _is_irrelevant_key(verdicts: dict[CellKey, Standing | None], key_index: int) -> bool:
    """Return whether some cells differ only at `key_index`, and all such cells agree."""
    other_values = {cell: cell[:key_index] + cell[key_index + 1 :] for cell in verdicts}
    pairs = {(other_values[cell], verdict) for cell, verdict in verdicts.items()}
    return len(pairs) == len(set(other_values.values())) < len(verdicts)
