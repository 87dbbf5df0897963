"""Tables that compare today's rule and the regimes, with a column for each."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fairveil.reporting.criteria import LENDER_MEASURES
from fairveil.reporting.document import TextTable
from fairveil.reporting.effects import format_effect
from fairveil.reporting.formatting import format_measure
from fairveil.reporting.header import format_group_name
from fairveil.reporting.run import summary
from fairveil.scenarios.regimes import TODAY
from fairveil.simulation.results.results import Results
from fairveil.simulation.results.run_tables import Period

Row = list[str]
ROUND_GAP_LABEL, CHANGE_LABEL = "  in one round", "  less today"
ROW_CAPTIONS = {
    ROUND_GAP_LABEL: " In one round: each round's own gap, as the sentences use it.",
    CHANGE_LABEL: " Less today: on each replicate's own agents, so not exactly the difference of "
    "the columns.",
}
MAX_LISTED_GROUPS = 5  # with more, a brief table has only the groups that set a gap
ROUNDING_ERROR = 0.0005  # half a unit in the last displayed decimal


class Overview:
    """A builder of tables for the period `over`, with columns for today and for each regime."""

    def __init__(self, results: Results, over: Period) -> None:
        self._results, self._over = results, over
        self._today = results.record.get("today")
        self._summary, self._chance_gaps = results.summary(over), results.chance_gaps(over)
        self._acceptance = results.get_group_means("acceptance", over)
        self._comparison = results.get_comparison()

    def create_brief_table(self, gap: str, groups: Sequence[str] = ()) -> TextTable:
        """Return a table of the main measures and `gap`, with rows for each of `groups`.

        By default, `groups` are the protected and the reference group.
        """
        record = self._results.record
        selected_groups = groups or self._get_group_pair()
        visible_groups = list(dict.fromkeys([*selected_groups, *self._find_extreme_groups()]))
        if not groups and len(record["groups"]) <= MAX_LISTED_GROUPS:
            visible_groups = list(dict.fromkeys([*visible_groups, *record["groups"]]))
        rows = [
            *self._create_acceptance_rows(visible_groups, has_chance=gap == "dp_gap"),
            *(self._create_rows(gap) if gap != "dp_gap" else ()),
            *self._create_rows("welfare", selected_groups),
        ]
        rows += self._create_rows("cost")
        for measure in LENDER_MEASURES:
            rows += self._create_rows(measure)
            rows += self._create_change_rows(measure) if "profit" in self._summary else ()
        for measure in (*record["scenario"].get("measures", ()), "score_change"):
            rows += self._create_rows(measure, selected_groups if measure == "score_change" else ())
        caption = "Welfare is the share both qualified and accepted. Being accepted is worth 1."
        caption += " Profit is per applicant." * ("profit" in self._summary)
        return self._create_table(
            "",
            rows,
            caption
            + summary.describe_omitted_groups(len(record["groups"]) - len(visible_groups), "other"),
        )

    def create_full_table(self) -> TextTable:
        """Return a table of all measures."""
        record, pair = self._results.record, self._get_group_pair()
        rows = list(
            self._create_acceptance_rows(list(dict.fromkeys([*pair, *self._find_extreme_groups()])))
        )
        measures = [
            *summary.MAIN_LABELS,
            *summary.OPTIONAL_LABELS,
            *record["scenario"].get("measures", ()),
        ]
        for measure in measures:
            if measure not in ("acceptance", "dp_gap", "impact_ratio"):
                is_by_group = measure in ("score_change", *LENDER_MEASURES)
                rows += self._create_rows(measure, pair if is_by_group else ())
                rows += self._create_change_rows(measure) if measure in LENDER_MEASURES else ()
        difference_label = " less that of ".join(map(self._format_group_name, pair))
        title = summary.describe_period(self._results, self._over).capitalize()
        return self._create_table(title, rows, f"Signed: the acceptance of {difference_label}.")

    def _create_table(self, title: str, rows: list[Row], caption: str) -> TextTable:
        """Return a table of `rows`, with the header and the captions of those rows."""
        caption += "".join(ROW_CAPTIONS.get(label, "") for label in {row[0]: None for row in rows})
        header = ["", *[TODAY] * bool(self._today), *self._results.regimes]
        return TextTable(title, header, rows, caption)

    def _create_acceptance_rows(
        self, groups: Sequence[str], has_chance: bool = True
    ) -> Iterator[Row]:
        """Yield the acceptance rates, and the gap, ratio and verdict computed from those rates."""
        today, results = self._today, self._results
        yield from self._create_rows("acceptance", groups)
        today_gap = today["dp_gap"] if today else None
        gaps = np.ptp(self._acceptance.to_numpy()[:, self._comparison.compared], axis=1)
        yield self._format_row(summary.LABELS["dp_gap"], today_gap, gaps)
        round_gaps = [self._get_today_value("dp_gap"), *self._summary["dp_gap"]]
        errors = np.abs(np.array(round_gaps, "f8") - np.array([today_gap, *gaps], "f8"))
        if (errors > ROUNDING_ERROR).any():
            yield self._format_row(ROUND_GAP_LABEL, round_gaps[0], round_gaps[1:])
        if has_chance:
            yield self._format_row("  by chance", None, self._chance_gaps["dp_gap"])
        ratios = [ratio.value for ratio in results.estimate_impact_ratios(self._over).values()]
        today_ratio = today["impact_ratio"][0] if today else None
        yield self._format_row(summary.LABELS["impact_ratio"], today_ratio, ratios)
        today_verdict = [today["four_fifths"]] if today else []
        yield ["Four-fifths rule", *today_verdict, *results.four_fifths(self._over)]

    def _create_rows(self, measure: str, groups: Sequence[str] = ()) -> Iterator[Row]:
        """Yield the rows of `measure`, if the run has it: overall, by chance, and for `groups`."""
        if measure not in self._summary:
            return
        label = summary.LABELS.get(measure, measure)
        yield self._format_row(
            label, self._get_today_value(measure), self._summary[measure], measure
        )
        if measure in self._chance_gaps:
            yield self._format_row("  by chance", None, self._chance_gaps[measure])
        if not groups:
            return
        means = self._results.get_group_means(measure, self._over)
        for group in groups:
            today = self._today["groups"].get(measure, {}).get(group) if self._today else None
            yield self._format_row(
                f"  {self._format_group_name(group)}", today, means[group], measure
            )

    def _create_change_rows(self, measure: str) -> Iterator[Row]:
        """Yield each regime's paired difference from today in `measure`, and any margins."""
        if not self._today or measure not in self._today["replicates"]:
            return
        effects = (
            self._results.compare_regimes(regime, TODAY, measure, self._over)
            for regime in self._results.regimes
        )
        cells = [format_effect(effect, measure).partition("±") for effect in effects]
        yield [CHANGE_LABEL, "", *(value for value, _, _ in cells)]
        if any(sign for _, sign, _ in cells):
            yield ["  95% interval", "", *(sign + margin for _, sign, margin in cells)]

    def _get_today_value(self, measure: str) -> float | None:
        """Return today's value of `measure`, or None if the record has none."""
        if measure in ("cost", "moved"):
            return 0.0
        name = "welfare" if measure == "net_welfare" else measure
        return self._today["measures"].get(name) if self._today else None

    def _format_row(
        self, label: str, today: float | None, values: Iterable[float | None], measure: str = ""
    ) -> Row:
        """Return a row of `label`, `today` if the table has that column, and `values`."""
        today_cells = (
            ["" if today is None else format_measure(measure, today)] if self._today else []
        )
        return [label, *today_cells, *(format_measure(measure, value) for value in values)]

    def _get_group_pair(self) -> list[str]:
        """Return the names of the protected and the reference group."""
        return [self._results.record["protected"], self._results.record["reference"]]

    def _find_extreme_groups(self) -> list[str]:
        """Return the groups that set a DP gap or an impact ratio in any column."""
        names, compared_rates = (
            self._acceptance.columns,
            self._acceptance.loc[:, self._comparison.compared],
        )
        ratio_groups = [
            names[index]
            for rates in self._acceptance.to_numpy()
            for index in self._comparison.find_ratio_groups(rates)
        ]
        return [
            *(self._today["ratio_groups"] if self._today else ()),
            *compared_rates.idxmin(axis=1),
            *compared_rates.idxmax(axis=1),
            *ratio_groups,
        ]

    def _format_group_name(self, group: str) -> str:
        """Return `group` with the name of its column."""
        return format_group_name(self._results.record["scenario"]["population"], group)
