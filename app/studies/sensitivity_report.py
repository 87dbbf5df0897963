"""The report of `explore`: its sentences, tables and figures."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import join_with_and
from fairveil.mechanisms.notes import deserialize_notes
from fairveil.reporting.charts import (
    COLOURS,
    REGIME_STYLES,
    Panel,
    build_figure,
    build_heat_map_trace,
    build_scatter_trace,
    escape_text,
)
from fairveil.reporting.criteria import LENDER_MEASURES, Criterion
from fairveil.reporting.document import Block, Chart, Heading, Notes, Paragraph, TextTable
from fairveil.reporting.formatting import (
    format_count,
    format_money,
    format_percent,
    format_significant,
)
from fairveil.reporting.header import describe_scenario
from fairveil.reporting.panels import GLYPHS
from fairveil.reporting.run.conclusion import describe_no_movement
from fairveil.reporting.run.summary import LABELS, format_inline_label
from fairveil.reporting.standings import WITHHOLDING_REGIMES, Standing
from fairveil.reporting.today import describe_today
from fairveil.scenarios.regimes import REGIMES
from fairveil.simulation.results.io import to_json_compatible
from fairveil.studies.record import ExplorationRecord
from fairveil.studies.sampling import describe_key
from fairveil.studies.scenario_discovery import MIN_POINTS_TO_RANK
from fairveil.studies.study import build_criteria, compute_regrets

MIN_VARIANCE_SHARE = 0.1  # For a parameter to be named as worth measuring.
MAX_RULES = 3
# The phrase for publishing, by the standing of the withholding regime against `public`.
PUBLISHING_PHRASES = {
    "better": [Standing.WORSE],
    "worse": [Standing.BETTER],
    "a trade-off": [Standing.TRADE_OFF],
    "a possible trade-off": [Standing.POSSIBLE_TRADE_OFF],
    "inconclusive": [Standing.INCONCLUSIVE],
    "negligibly different": [Standing.NEGLIGIBLE],
    "the same": [Standing.SAME],
}


class SensitivityReport:
    """The builder of the report's blocks from the tables and the record of `explore`."""

    def __init__(
        self, tables: dict[str, pd.DataFrame], record: ExplorationRecord, ranges: TextTable
    ) -> None:
        """Rank the regions: those against `public` first, then those of the gap, by share."""
        self._tables, self._record, self._ranges = tables, record, ranges
        self._gap, self._objective = record["gap"], record["objective"]
        self._criteria = build_criteria(self._gap, self._objective, record.get("today"))
        self._standings = tables["regimes"].set_index("regime")
        regions = tables["regions"]
        is_against_public = regions["regime"].isin(WITHHOLDING_REGIMES) & (
            regions["baseline"] == "public"
        )
        order = np.lexsort((-regions["share"], regions["measure"] != self._gap, ~is_against_public))
        self._rules = regions.iloc[order].query("rule != ''")
        self._by_point = tables["points"].set_index(["point", "regime"]).unstack()

    def build_brief_report(self) -> Iterator[Block]:
        """Yield the blocks of the terminal report."""
        yield from self._describe_conclusion(1)
        yield self._build_standings_table(is_full=False)
        yield self._ranges
        yield Notes(deserialize_notes(self._record))

    def build_full_report(self) -> Iterator[Block]:
        """Yield the blocks of ``report.html``."""
        yield from self._describe_conclusion(MAX_RULES)
        yield self._plot_region(self._rules.iloc[0]) if len(self._rules) else self._plot_points()
        yield self._build_standings_table(is_full=True)
        yield self._ranges
        yield Notes(deserialize_notes(self._record))
        if len(self._tables["regions"]):
            yield Heading("Where the answer flips")
            yield self._build_regions_table()
        if self._record["points"] >= MIN_POINTS_TO_RANK:
            yield from (Heading("Which assumptions matter"), self._plot_sensitivities())
        if len(self._rules):
            yield from (Heading("Every point"), self._plot_points())

    def _describe_conclusion(self, max_rules: int) -> Iterator[Block]:
        """Yield the opening paragraphs, with at most `max_rules` regions."""
        record, costs = self._record, self._tables["points"]["cost"]
        no_move_notice = describe_no_movement(costs, record)
        yield from describe_today(
            record["today"], to_json_compatible(record["settings"])["population"]
        )
        yield from no_move_notice or [
            Paragraph(self._describe_publishing() or self._describe_best_regimes(), strong=True)
        ]
        if record["points"] < MIN_POINTS_TO_RANK:
            yield Paragraph(
                f"It takes {MIN_POINTS_TO_RANK} points to say where that flips, and why."
            )
        elif not no_move_notice:
            rules = [
                self._describe_region(row) for _, row in self._rules.head(max_rules).iterrows()
            ]
            yield from map(
                Paragraph,
                [*(rules or self._describe_missing_regions()), self._describe_main_parameters()],
            )
        if len(self._standings) > 1:
            yield Paragraph(self._describe_minimax_regret())
        replicates = format_count(record["replicates"], "replicate")
        caveat = (
            f"Verdicts are at 95% for another sample of people, from {replicates} at each point. "
            "The other figures are estimates without an interval."
        )
        yield describe_scenario(to_json_compatible(record["settings"]), caveat)

    def _describe_publishing(self) -> str:
        """Describe how often `public` is better or worse than each withholding regime."""
        names = [
            name for name in WITHHOLDING_REGIMES if {name, "public"} <= set(self._standings.index)
        ]
        parts = []
        for name in names:
            shares = self._by_point["against_public", name].value_counts(normalize=True)
            outcomes = [
                f"{phrase} at {format_percent(share)}"
                for phrase, standings in PUBLISHING_PHRASES.items()
                if (share := shares.reindex(standings).sum())
            ]
            parts.append(f"against {name}, {join_with_and(outcomes)}")
        points = format_count(self._record["points"], "point")
        return (
            f"Over {points} in the assumptions' ranges, publishing is, {'; '.join(parts)}."
            * bool(parts)
        )

    def _describe_best_regimes(self) -> str:
        """Name the regimes that are most often best in the gap and in the objective."""
        return (
            f"Over {format_count(self._record['points'], 'point')} in the assumptions' ranges, "
            f"{self._describe_best_regime('gap')}, and {self._describe_best_regime('objective')}."
        )

    def _describe_minimax_regret(self) -> str:
        """Name the regimes with the lowest maximum regret, overall and for the worst-off group."""
        regrets, objective = self._standings, self._criteria["objective"]
        overall, worst_off = (
            _format_lowest_regret(regrets[f"regret_{name}"], self._criteria[name])
            for name in ("objective", "worst_off")
        )
        constrained = [name for name in regrets.index if REGIMES[name].constraint != "none"]
        lowest = regrets["regret_objective"].dropna().nsmallest(1).index
        if len(constrained) > 1 and not lowest.isin(constrained).all():
            objectives = objective.sign * self._by_point[self._objective][constrained]
            best = _format_lowest_regret(compute_regrets(objectives).max(), objective)
            overall += f", or comparing only the regimes with the constraint, under {best}"
        label = format_inline_label(self._objective)
        subject = (
            f"{label} that you can lose"
            if objective.sign > 0
            else f"that you can add to the {label}"
        )
        group = "group's welfare" if self._objective in LENDER_MEASURES else "group"
        return (
            f"The most {subject} is least under {overall}; for the worst-off {group}, under "
            f"{worst_off}."
        )

    def _get_criterion(self, measure: str) -> Criterion:
        """Return the criterion of `measure`, which is the study's gap or its objective."""
        return self._criteria["gap" if measure == self._gap else "objective"]

    def _describe_best_regime(self, criterion: str) -> str:
        """Name the regimes that are most often best in `criterion`, "gap" or "objective"."""
        entry = self._criteria[criterion]
        phrase = f"the {entry.superlative} {format_inline_label(entry.measure)}"
        shares = self._standings[f"best_{criterion}"].dropna()
        if not len(shares):
            return f"{phrase} is undefined"
        best_regimes = list(shares.index[shares == shares.max()])
        verb = "has" if len(best_regimes) == 1 else "have"
        return (
            f"{join_with_and(best_regimes)} {verb} {phrase}, ties included, at "
            f"{format_percent(shares.max())}"
        )

    def _describe_contrast(self, row: pd.Series) -> str:
        """Return the comparison of two regimes that a `row` of the regions table is about."""
        is_lower = (row["is"] == "better") == (self._get_criterion(row["measure"]).sign < 0)
        comparative = f"{'lower' if is_lower else 'higher'} {format_inline_label(row['measure'])}"
        return f"{row['regime']} has a {comparative} than {row['baseline']}"

    def _describe_region(self, row: pd.Series) -> str:
        """Return the sentence on a `row` of the regions table that has a rule."""
        pair = self._tables["regions"].merge(row[["regime", "baseline", "measure"]].to_frame().T)
        reverse = pair["share"][pair["is"] != row["is"]].item()
        return (
            f"{self._describe_contrast(row)} at {format_percent(row['share'])} (the reverse at "
            f"{format_percent(reverse)}), "
            f"{row['rule']}: there at {format_percent(row['inside'])} and elsewhere at "
            f"{format_percent(row['outside'])}, on points kept to check that."
        )

    def _describe_missing_regions(self) -> list[str]:
        """Return the sentence on why no region was found, if there is any comparison."""
        shares = self._tables["regions"]["share"]
        if shares.between(0.05, 0.95).any():
            return ["Some comparisons differ from point to point, but no simple rule says where."]
        return ["Each comparison of two regimes comes out the same at nearly every point."] * bool(
            len(shares)
        )

    def _describe_main_parameters(self) -> str:
        """Name up to three keys with the largest mean total effect.

        Only comparisons whose standard deviation exceeds half a material difference count.
        """
        table = self._tables["sensitivity"]
        material_differences = np.array(
            [self._get_criterion(measure).material_size for measure in table["measure"]]
        )
        varied = table[table["sd"] > material_differences / 2]
        if not len(varied):
            return "None of these assumptions changes a comparison by enough to count."
        shares = varied.groupby("key")["share"].mean().sort_values(ascending=False, kind="stable")
        if not len(main_keys := shares.index[shares >= MIN_VARIANCE_SHARE][:3]):
            return "No assumption explains much of how the comparisons vary. That may be chance."
        return f"Most worth measuring: {', then '.join(map(describe_key, main_keys))}."

    def _build_standings_table(self, is_full: bool) -> TextTable:
        """Return each regime's shares and regrets. `is_full` adds the shares without ties."""
        criteria = self._criteria
        gap, objective = map(format_inline_label, (self._gap, self._objective))
        shares = {
            f"{criteria['gap'].superlative.capitalize()} {gap}": "best_gap",
            "  and alone in that": "alone_gap",
            f"{criteria['objective'].superlative.capitalize()} {objective}": "best_objective",
            "  and alone in that ": "alone_objective",
            "Passes four-fifths": "passes",
            "Fails four-fifths": "fails",
        }
        regrets = {
            f"Worst regret: {gap}": "gap",
            f"Worst regret: {objective}": "objective",
            "  the worst-off group's"
            + " welfare" * (self._objective in LENDER_MEASURES): "worst_off",
        }
        rows = [
            [label, *map(format_percent, self._standings[name])] for label, name in shares.items()
        ]
        rows += [
            [
                label,
                *(
                    _format_size(value, criteria[name])
                    for value in self._standings[f"regret_{name}"]
                ),
            ]
            for label, name in regrets.items()
        ]
        rows = [row for row in rows if is_full or not row[0].startswith("  and")]
        gap_size, objective_size = (
            format_money(size) if measure == "profit" else size
            for measure, _, size in (criteria["gap"], criteria["objective"])
        )
        caption = (
            f"Within {gap_size} of {gap if self._gap in LENDER_MEASURES else 'gap'} or "
            f"{objective_size} "
            f"of {objective} counts as a tie. "
            "Each point is a mean over the rounds and "
            f"{format_count(self._record['replicates'], 'replicate')}."
        )
        return TextTable("", ["Share of the points", *self._standings.index], rows, caption)

    def _build_regions_table(self) -> TextTable:
        """Return every comparison, with its rule and the shares inside and outside that."""
        rows = [
            [
                self._describe_contrast(row),
                row["rule"] or ("no rule found" if 0.05 < row["share"] < 0.95 else ""),
                format_percent(row["share"]),
                *(
                    format_percent(row[side]) if row["rule"] else ""
                    for side in ("inside", "outside")
                ),
            ]
            for _, row in self._tables["regions"].iterrows()
        ]
        caption = (
            "A rule is fitted to the first half of the points. The last two columns are from the "
            "second half: how often the claim holds where the conditions are met, and where not."
        )
        header = ["Claim", "Where", "Of all points", "If met", "If not"]
        return TextTable("Each regime against another", header, rows, caption, labels=2)

    def _plot_region(self, row: pd.Series) -> Chart:
        """Plot the comparison in `row` over the two keys with the largest total effects on it."""
        table = self._tables["points"].set_index(["regime", "point"])
        regime_rows = table.loc[row["regime"]]
        _, sign, material_size = self._get_criterion(row["measure"])
        advantage = sign * (
            regime_rows[row["measure"]] - table.loc[row["baseline"], row["measure"]]
        )
        indices = self._tables["sensitivity"].merge(
            row[["regime", "baseline", "measure"]].to_frame().T
        )
        keys = indices.sort_values("share", ascending=False, kind="stable")["key"].tolist()[:2]
        x, y = regime_rows[keys[0]], regime_rows[keys[1]] if keys[1:] else advantage
        categories = {
            f"{row['regime']} is better": (
                advantage > material_size,
                COLOURS[0],
                "circle",
            ),
            "a tie": (advantage.abs() <= material_size, "#AAAAAA", "circle-open"),
            f"{row['baseline']} is better": (
                advantage < -material_size,
                COLOURS[1],
                "diamond",
            ),
        }
        traces = [
            _create_scatter(name, x[mask], y[mask], *marker_style)
            for name, (mask, *marker_style) in categories.items()
        ]
        axes = [
            {"type": "log", "dtick": "D2", "minorloglabels": "complete"}
            if "loguniform" in self._record["ranges"][key]
            else {}
            for key in keys
        ]
        names = [
            *(describe_key(key).removeprefix("the ") for key in keys),
            f"lead of {row['regime']}",
        ]
        caption = (
            f"{row['regime']} against {row['baseline']} in {format_inline_label(row['measure'])}, "
            "at "
            "each point, over the assumptions that matter most to that."
        )
        return Chart(
            build_figure([Panel(names[0], names[1], traces, "", *axes)], height=380), caption
        )

    def _plot_sensitivities(self) -> Chart:
        """Plot the total effects as a heat map of comparison × key."""
        table = self._tables["sensitivity"]
        keys = list(self._record["ranges"])
        names = [
            escape_text(
                f"{' − '.join(filter(None, [row.regime, row.baseline]))}: "
                f"{format_inline_label(row.measure)}"
            )
            for row in table[:: len(keys)].itertuples()
        ]
        columns = [escape_text(describe_key(key).removeprefix("the ")) for key in keys]
        shares = table["share"].to_numpy().reshape(-1, len(keys))
        cells = build_heat_map_trace(
            columns,
            names,
            shares,
            colorscale="Blues",
            reversescale=True,
            zmin=0,
            zmax=1,
            showscale=False,
            texttemplate="%{z:.0%}",
        )
        axes = {"showgrid": False}, {"autorange": "reversed", "showgrid": False}
        caption = (
            "The share of each difference's variance that turns on each assumption, alone or with "
            "others. What no assumption explains is chance, or too intricate for so few points."
        )
        return Chart(
            build_figure([Panel("", "", [cells], "", *axes)], height=140 + 30 * len(names)), caption
        )

    def _plot_points(self) -> Chart:
        """Plot the objective against the gap, for each regime at each point."""
        traces = [
            _create_scatter(
                regime, rows[self._gap], rows[self._objective], REGIME_STYLES[regime][0], symbol
            )
            for symbol, (regime, rows) in zip(
                GLYPHS, self._tables["points"].groupby("regime", sort=False), strict=False
            )
        ]
        panel = Panel(
            f"{LABELS[self._gap]} ({self._criteria['gap'].comparative} is better)",
            f"{LABELS[self._objective]} ({self._criteria['objective'].comparative} is better)",
            traces,
        )
        return Chart(build_figure([panel], height=400), "Each regime at each point.")


def _format_size(value: float, criterion: Criterion) -> str:
    """Format `value`, a difference in the measure of `criterion`."""
    return format_money(value) if criterion.measure == "profit" else format_significant(value)


def _format_lowest_regret(regrets: pd.Series, criterion: Criterion) -> str:
    """Name the regime with the lowest of `regrets`, and any within a material difference of it."""
    regrets = regrets.sort_values(kind="stable")
    tied = list(regrets.index[1:][regrets[1:] <= regrets.iloc[0] + criterion.material_size])
    suffix = f"; {join_with_and(tied)} as good" if tied else ""
    return f"{regrets.index[0]} ({_format_size(regrets.iloc[0], criterion)}{suffix})"


def _create_scatter(
    name: str, x: pd.Series, y: pd.Series, colour: str, symbol: Any
) -> dict[str, Any]:
    """Return a scatter trace of `x` and `y`, with any text values escaped."""
    x_values, y_values = (
        values.to_numpy() if values.dtype.kind in "if" else list(map(escape_text, values))
        for values in (x, y)
    )
    trace = build_scatter_trace(name, x_values, y_values, colour, symbol)
    trace["marker"] |= {"size": 7, "opacity": 0.8}
    return trace
