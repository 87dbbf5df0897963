"""The Rawls paper's experiments, under its own protocol and with a held-out evaluation."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from fairveil.auditing import figures, pareto_frontier
from fairveil.auditing.api import Audit, audit
from fairveil.auditing.mitigations import MitigationFitter, compute_decisions
from fairveil.auditing.settings import build_settings
from fairveil.reporting.document import Block, Chart, Heading, Paragraph, TableGroup, TextTable
from fairveil.reporting.formatting import format_number, format_range
from fairveil.reporting.run.summary import LABELS
from fairveil.scenarios.tables.builder import load_table
from fairveil.simulation.random_streams import RandomStream

SPLITS = 100
ENTROPY_OF_SEX = 0.893  # bits, with 310 women in 1,000
# The paper tunes on the test set, and drops the features with over 0.3 bits.
PAPER_PROTOCOL = {
    "tune_on": "test",
    "drop_above": 0.3 / ENTROPY_OF_SEX,
    "residualise_above": 1,
    "coarsen_above": 1,
}
FREE_SELECTION_RATE = {"acceptance": "free"}  # as in the paper
PROTOCOLS: dict[str, dict[str, Any]] = {
    "its protocol": PAPER_PROTOCOL | FREE_SELECTION_RATE,
    "held out": FREE_SELECTION_RATE,
}

TABLE_2 = {"female": (0.628, 0.628, 0.704, 0.500), "male": (0.757, 0.785, 0.872, 0.552)}
TABLE_3 = {"baseline": (0.5, 0.5, 0.720, 0.157), "thresholds": (0.27, 0.4, 0.740, 0.001)}
TABLE_4 = {
    "baseline": (0.720, 0.784, 0.829, 0.157, 0.800),
    "blind": (0.720, 0.789, 0.819, 0.171, 0.779),
    "blind_proxies": (0.720, 0.789, 0.819, 0.106, 0.860),
    "thresholds": (0.740, 0.770, 0.895, 0.001, 1.001),
}
PUBLISHED_MUTUAL_INFORMATION = {
    "personal_status": 0.42,
    "checking_account": 0.38,
    "credit_amount": 0.35,
}
FIGURES = {
    "Figure 2: the groups": figures.plot_groups,
    "Figure 3: the threshold landscape": figures.plot_landscape,
    "Figure 4: the methods": figures.plot_methods,
    "Figure 5: the frontier": figures.plot_frontier,
    "Figure 6: the bootstrap": figures.plot_bootstrap,
}


def build_repeated_splits_table() -> TextTable:
    """Return each method's mean test metrics over `SPLITS` splits, under each protocol."""
    rows = []
    for protocol, options in PROTOCOLS.items():
        settings = build_settings("german", options)
        table = load_table(settings)
        for split in range(SPLITS):
            held_out = table.draw_held_out_mask(
                RandomStream.SPLIT.create_generator(settings.seed, split)
            )
            training, test = table.select_rows(~held_out), table.select_rows(held_out)
            fitter = MitigationFitter(
                settings, training, test if settings.tune_on == "test" else training
            )
            decisions, _ = compute_decisions(
                fitter.methods, test, RandomStream.LOTTERY.create_generator(0, 0)
            )
            for name in TABLE_4:
                rows.append(
                    {"method": name, "protocol": protocol}
                    | pareto_frontier.measure_decisions(fitter, test, decisions[name])
                )
    means = pd.DataFrame(rows).groupby(["method", "protocol"]).mean()
    measures = ["accuracy", "acceptance", "dp_gap"]
    table_rows = [
        [
            name,
            *(
                format_number(value)
                for label in PROTOCOLS
                for value in means.loc[(name, label), measures]
            ),
        ]
        for name in TABLE_4
    ]
    header = ["", *(f"{LABELS[measure]}, {label}" for label in PROTOCOLS for measure in measures)]
    caption = (
        "The paper reports 0.720 and 0.157 for the baseline, and 0.740 and 0.001 for thresholds."
    )
    return TextTable(
        f"Rawls on German Credit, means over {SPLITS} splits", header, table_rows, caption
    )


def build_sections() -> Iterator[Block]:
    """Yield Tables 2 to 4, the values quoted in the paper's text, and Figures 2 to 6."""
    audits = {name: audit("german", **options) for name, options in PROTOCOLS.items()}
    yield Heading("Rawls Tables 2 to 4")
    yield Paragraph(
        "Its protocol tunes the thresholds on the test set, and drops features with over 0.3 bits. "
        "Held out, they are tuned on the training set, and proxies are treated by tier. Its split "
        "is not published, so ours is another.",
        minor=True,
    )
    for title, header, published, get_row in (
        ("Table 2", ["Accuracy", "Acceptance", "TPR", "FPR"], TABLE_2, _get_table_2_row),
        (
            "Table 3",
            ["Women's threshold", "Men's", "Accuracy", "DP gap"],
            TABLE_3,
            _get_table_3_row,
        ),
        (
            "Table 4",
            ["Accuracy", "Precision", "Recall", "DP gap", "Disparate impact"],
            TABLE_4,
            _get_table_4_row,
        ),
    ):
        sources: dict[str, Any] = {"the paper": published}
        sources |= {
            name: {key: get_row(result, key) for key in published}
            for name, result in audits.items()
        }
        yield TableGroup([
            TextTable(
                f"{title}: {name}",
                ["", *header],
                [[key, *map(format_number, row)] for key, row in rows.items()],
            )
            for name, rows in sources.items()
        ])  # fmt: skip
    yield _build_quoted_values_table(audits)
    for title, plotter in FIGURES.items():
        yield Heading(f"Rawls {title}")
        # The baseline is the same under both protocols.
        is_per_protocol = plotter is not figures.plot_groups
        for name, result in list(audits.items())[: 1 + is_per_protocol]:
            yield Chart(plotter(result), f"{name.capitalize()}." * is_per_protocol)


def _get_table_2_row(result: Audit, group: str) -> list[float]:
    """Return `group`'s accuracy, acceptance, TPR and FPR under the baseline."""
    return (
        result.get_group_metrics("baseline")
        .loc[group, "value"][["accuracy", "acceptance", "tpr", "fpr"]]
        .tolist()
    )


def _get_table_3_row(result: Audit, method: str) -> list[float]:
    """Return `method`'s group thresholds, accuracy and DP gap."""
    return [*result.thresholds.loc[method], *result.summary().loc[method, ["accuracy", "dp_gap"]]]


def _get_table_4_row(result: Audit, method: str) -> list[float]:
    """Return `method`'s accuracy, precision, recall, DP gap and disparate impact."""
    metrics = ["accuracy", "precision", "recall", "dp_gap", "disparate_impact"]
    return result.summary().loc[method, metrics].tolist()


def _build_quoted_values_table(audits: dict[str, Audit]) -> TextTable:
    """Return the values that the paper's text quotes, beside those of each of `audits`."""

    def format_values(result: Audit) -> list[str]:
        """Return `result`'s values in the order of `published`."""
        folds = pd.DataFrame(
            result.table("folds").query("method == 'thresholds'")["thresholds"].tolist()
        ).astype(float)
        bits = result.table("proxies").set_index("feature")["bits"]
        return [
            format_range(*result.estimate("baseline", "dp_gap")[1:]),
            format_range(*result.estimate("thresholds", "dp_gap")[1:]),
            format_range(*result.estimate("thresholds", "accuracy")[1:]),
            *(
                format_number(result.estimate("baseline", f"{gap}_p")[0])
                for gap in ("dp_gap", "accuracy_gap")
            ),
            *(f"{folds[group].mean():.3f} ± {folds[group].std():.3f}" for group in TABLE_2),
            *(format_number(bits[feature]) for feature in PUBLISHED_MUTUAL_INFORMATION),
        ]

    published = {
        "Interval of the baseline's DP gap": "0.142 to 0.173",
        "Interval of the thresholds' DP gap": "0.0006 to 0.0013",
        "Interval of the thresholds' accuracy": "0.732 to 0.748",
        "p of the baseline's DP gap": "under 0.001",
        "p of the baseline's accuracy gap": "under 0.001",
        "Women's threshold over five folds": "0.273 ± 0.015",
        "Men's threshold over five folds": "0.398 ± 0.021",
    } | {
        f"Bits in {feature}": format_number(bits)
        for feature, bits in PUBLISHED_MUTUAL_INFORMATION.items()
    }
    rows = zip(published, published.values(), *map(format_values, audits.values()), strict=True)
    return TextTable(
        "Values quoted in its text",
        ["", "The paper", *map(str.capitalize, audits)],
        list(map(list, rows)),
    )
