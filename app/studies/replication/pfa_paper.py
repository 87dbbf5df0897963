"""The PFA paper's figures and tables, rebuilt from simulation."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fairveil.reporting.charts import (
    REGIME_STYLES,
    Panel,
    build_figure,
    build_line_trace,
    get_series_style,
)
from fairveil.reporting.document import Block, Chart, Heading, Paragraph, TableGroup, TextTable
from fairveil.reporting.formatting import format_number
from fairveil.reporting.run.figures import build_round_panel
from fairveil.reporting.run.summary import LABELS
from fairveil.studies.replication.hypotheses import AS_GIVEN, ClaimExperiment

DATA_SETS = ("credit", "adult", "diabetes", "paysim")
PAPER_UPDATE_RATE = 0.002
RATES, ROUNDS = (0.01, 0.05, 0.1, 0.5), (5, 10, 15, 20, 30, 40)
PRIORS = {
    "uniform": "uniform",
    "0.51 on eo": {"none": 0.49, "dp": 0.49, "eo": 1.53, "pp": 0.49},
    "random": "random",
}
# One row for each of `RATES` and one column for each of `ROUNDS`, in thousandths. The paper names
# no data set.
PUBLISHED_TABLES = {
    ("Table 1", "dp_gap"): (
        (170, 172, 175, 182, 186, 188), (173, 178, 182, 189, 192, 192),
        (181, 183, 186, 190, 193, 193), (182, 185, 189, 193, 195, 196),
    ),
    ("Table 2", "welfare"): (
        (545, 552, 562, 568, 573, 573), (550, 561, 568, 573, 580, 581),
        (553, 566, 572, 581, 588, 590), (561, 578, 585, 589, 596, 597),
    ),
    ("Table 4", "eo_gap"): (
        (170, 173, 177, 181, 190, 194), (173, 179, 183, 191, 198, 201),
        (182, 187, 192, 198, 202, 205), (190, 196, 202, 208, 214, 217),
    ),
}  # fmt: skip
MAIN_FIGURES = {
    ("Figure 5", "dp_gap"): "pfa's gap is markedly below public's on all four sets.",
    ("Figure 6", "welfare"): "pfa matches and often surpasses public.",
    ("Figure 9", "eo_gap"): "pfa's gap is the lowest, and public's the highest.",
}


def build_ablations() -> dict[str, dict[str, Any]]:
    """Return the scenario changes of the ablations of the update rate and of the prior."""
    beliefs: dict[str, dict[str, Any]] = {f"ablate {rate}": {"rate": rate} for rate in RATES}
    for name, prior in PRIORS.items():
        beliefs[f"prior {name}"] = {"prior": prior}
        beliefs[f"shared {name}"] = {"prior": prior, "rate": PAPER_UPDATE_RATE, "shared": True}
    return {name: {"regimes": ["pfa"], "agents.belief": belief} for name, belief in beliefs.items()}


def build_sections(experiments: dict[str, ClaimExperiment]) -> Iterator[Block]:
    """Yield Figures 5 to 9 and Tables 1, 2 and 4, for `experiments` by data set."""

    def compute_mean_curve(experiment: ClaimExperiment, variant: str, measure: str) -> Any:
        """Return `measure` under ``pfa`` by round, as a mean over `variant`'s replicates."""
        return experiment.runs[variant].get_trajectories("pfa", measure).mean(axis=0)

    for (title, measure), published_claim in MAIN_FIGURES.items():
        panels = []
        for name, experiment in experiments.items():
            run = experiment.runs[AS_GIVEN]
            means = {
                regime: (run.get_trajectories(regime, measure).mean(axis=0), None)
                for regime in run.regimes
            }
            panels.append(build_round_panel(LABELS[measure], means, name))
            at_paper_rate = compute_mean_curve(experiment, f"rate {PAPER_UPDATE_RATE}", measure)
            line_style = REGIME_STYLES["pfa"][0], "dot"
            panels[-1].traces.append(
                build_line_trace(
                    f"pfa at rate {PAPER_UPDATE_RATE}",
                    np.arange(len(at_paper_rate)),
                    at_paper_rate,
                    line_style,
                )
            )
        yield Heading(f"PFA {title}: {LABELS[measure]}")
        yield Chart(
            build_figure(panels),
            f"The paper reports that {published_claim} Ours are means over the bootstrap.",
        )

    yield Heading("PFA Figure 7: the prior")
    panels = []
    for name, experiment in experiments.items():
        for measure in ("dp_gap", "welfare"):
            curves = {
                prior: compute_mean_curve(experiment, f"prior {prior}", measure) for prior in PRIORS
            }
            panels.append(Panel("Round", LABELS[measure], _create_lines(curves), name))
    yield Chart(
        build_figure(panels, height=240),
        "The paper reports that the prior matters only in early rounds.",
    )

    yield Heading("PFA Figure 8: beliefs")
    panels = []
    for name, experiment in experiments.items():
        for kind, title in (
            ("shared", f"shared, rate {PAPER_UPDATE_RATE}"),
            ("prior", "alone, default rate"),
        ):
            curves = {
                prior: compute_mean_curve(experiment, f"{kind} {prior}", "belief_true")
                for prior in PRIORS
            }
            axis = {"range": [0, 1.02]}
            panels.append(
                Panel(
                    "Round", "Belief in dp", _create_lines(curves), f"{name}: {title}", y_axis=axis
                )
            )
    yield Chart(
        build_figure(panels, height=240),
        "The paper reports quick convergence to dp from every prior.",
    )

    yield Heading("PFA Tables 1, 2 and 4: the update rate")
    yield Paragraph("The paper does not say which data set its tables are of.", minor=True)
    header = ["", *(f"t = {round_number}" for round_number in ROUNDS)]
    for (title, measure), published in PUBLISHED_TABLES.items():
        values = {"the paper": np.array(published) / 1000} | {
            name: [
                compute_mean_curve(experiment, f"ablate {rate}", measure).take(ROUNDS, mode="clip")
                for rate in RATES
            ]
            for name, experiment in experiments.items()
        }
        yield TableGroup([
            TextTable(
                f"{title}, {LABELS[measure]}: {name}",
                header,
                [
                    [f"η = {rate}", *map(format_number, row)]
                    for rate, row in zip(RATES, rows, strict=True)
                ],
            )
            for name, rows in values.items()
        ])  # fmt: skip


def _create_lines(curves: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a line trace over the rounds for each of `curves`."""
    return [
        build_line_trace(name, np.arange(len(y)), y, get_series_style(index))
        for index, (name, y) in enumerate(curves.items())
    ]
