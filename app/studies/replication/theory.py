"""Comparisons of the PFA paper's closed forms and bounds with simulation."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr, rel_entr

from fairveil.api import run
from fairveil.reporting.charts import Panel, build_figure, build_line_trace, get_series_style
from fairveil.reporting.document import Block, Chart, Heading, Paragraph, TextTable
from fairveil.reporting.formatting import format_number, format_range
from fairveil.simulation.model import StrategicModel
from fairveil.simulation.results.results import Results
from fairveil.studies.replication.hypotheses import AS_GIVEN, ClaimExperiment

# Appendix A.4's limit: all agents start below the thresholds, moves cost nothing, and decisions
# have no noise.
SCORER_WEIGHTS, TRUE_WEIGHTS, NOISE = np.array([0.2, 1.0]), np.array([1.0, 0.1]), 0.5
MEANS = np.array([[0.25, 0.25], [-0.25, -0.25]])
COMMON_THRESHOLD, GROUP_THRESHOLDS = 5.5, np.array([6.0, 5.0])
FEATURES, GROUPS = ("skill", "test"), ("A", "B")
LIMIT_AGENTS = 1_000_000


class _FixedScorer:
    """A linear scorer with the weights `SCORER_WEIGHTS`.

    A fitted scorer would be proportional to `TRUE_WEIGHTS`, so every mover would qualify.
    """

    feature_names_in_, classes_ = FEATURES, (False, True)

    def decision_function(self, features: pd.DataFrame) -> Any:
        """Return the score of each row of `features`."""
        return features.to_numpy() @ SCORER_WEIGHTS


def build_limit_scenario() -> dict[str, Any]:
    """Return the scenario of Appendix A.4's limit."""
    groups = {name: {"mean": mean.tolist()} for name, mean in zip(GROUPS, MEANS, strict=True)}
    gaussian = {
        "weights": dict(zip(FEATURES, TRUE_WEIGHTS, strict=True)),
        "noise": NOISE,
        "threshold": 1.5,
    }
    thresholds = {"none": COMMON_THRESHOLD, "dp": dict(zip(GROUPS, GROUP_THRESHOLDS, strict=True))}
    return {
        "rounds": 1,
        "replicates": 1,
        "regimes": ["public", "private"],
        "population": {"size": LIMIT_AGENTS, "gaussian": gaussian | {"groups": groups}},
        "decision_maker": {"scorer": _FixedScorer(), "noise": 0, "thresholds": thresholds},
        "agents": {"improvement": 1, "cost": {"weight": 1e-6, "covariance": np.eye(2).tolist()}},
    }


def compute_qualified_probability(target_scores: Any) -> Any:
    """Return Eq. 24: each group's probability of qualifying after a move to `target_scores`."""
    alpha = TRUE_WEIGHTS @ SCORER_WEIGHTS / (SCORER_WEIGHTS @ SCORER_WEIGHTS)
    mean = MEANS @ TRUE_WEIGHTS + alpha * (target_scores - MEANS @ SCORER_WEIGHTS)
    residual_weights = TRUE_WEIGHTS - alpha * SCORER_WEIGHTS
    return ndtr(
        (mean - build_limit_scenario()["population"]["gaussian"]["threshold"])
        / np.sqrt(residual_weights @ residual_weights + NOISE**2)
    )


def compare_closed_forms() -> Iterator[Block]:
    """Yield tables of Eqs. 25, 30, 31 and 21 against one simulation of the limit scenario."""
    groups = run(build_limit_scenario()).groups.query("round == 1").set_index("regime")
    public, private = (
        groups.loc[name, ["tp", "fn"]].to_numpy() / LIMIT_AGENTS for name in ("public", "private")
    )
    at_group_thresholds, at_common = (
        compute_qualified_probability(GROUP_THRESHOLDS) / 2,
        compute_qualified_probability(COMMON_THRESHOLD) / 2,
    )
    shortfall_probability = ndtr(
        (GROUP_THRESHOLDS - COMMON_THRESHOLD) / np.linalg.norm(SCORER_WEIGHTS)
    )
    welfare = public[:, 0].sum(), private[:, 0].sum()
    rows = {
        "Public welfare (Eq. 25)": (
            at_group_thresholds.sum(),
            at_group_thresholds.sum(),
            welfare[0],
        ),
        "Private welfare (Eq. 30)": (
            at_group_thresholds @ (1 - shortfall_probability),
            at_common[1],
            welfare[1],
        ),
        "Their difference (Eq. 31)": (
            at_group_thresholds @ shortfall_probability,
            at_group_thresholds.sum() - at_common[1],
            welfare[0] - welfare[1],
        ),
    }
    yield TextTable(
        "Appendix A.4, in its own limit",
        ["", "The paper", "Exact", "Simulated"],
        [[name, *(f"{value:.4f}" for value in values)] for name, values in rows.items()],
        f"{LIMIT_AGENTS:,} agents, so a standard error is at most 0.0005. Under private everyone "
        "lands on the common threshold, so group A is rejected whole and group B accepted whole. "
        "Eq. 30 treats their scores as still spread out.",
    )
    qualified_loss = public.sum(axis=1) - private.sum(axis=1)
    published, simulated = (
        [*at_common, *(at_group_thresholds - at_common)],
        [*(private - public)[:, 1], *qualified_loss],
    )
    names = [
        f"{kind}, group {group}"
        for kind in ("Qualified but rejected", "Fewer qualified")
        for group in GROUPS
    ]
    term_rows = zip(
        [*names, "Sum"], [*published, sum(published)], [*simulated, sum(simulated)], strict=True
    )
    yield TextTable(
        "Eq. 21's split of the welfare lost under private",
        ["", "The paper", "Simulated"],
        [
            [name, format_number(published_value), format_number(simulated_value)]
            for name, published_value, simulated_value in term_rows
        ],
        "The simulated terms add up to the loss. The paper's also counts group B's qualified "
        "agents as rejected, though they overshoot their threshold and are accepted.",
    )


def plot_convergence() -> Chart:
    """Plot simulated beliefs against Eqs. 36 and 37.

    By those, a wrong candidate's log odds fall in each round by the rate times the KL divergence.
    """
    model = StrategicModel("gaussian", rng=0, trace={}, population={"size": 5000})
    decision_maker, belief = model.decision_maker, model.settings.agents.belief
    thresholds, width = (
        decision_maker.thresholds,
        model.settings.decision_maker.noise * decision_maker.score_model.sd,
    )
    while model.running:
        model.step()
    rows = model.trajectories.query("round > 0")
    true_probability, wrong_probability = (
        expit(
            (rows["score"] + rows["move"] - thresholds.loc[name, rows["group"]].to_numpy()) / width
        )
        for name in ("dp", "none")
    )
    divergence = rel_entr(true_probability, wrong_probability.clip(1e-6)) + rel_entr(
        1 - true_probability, (1 - wrong_probability).clip(1e-6)
    )
    by_round = (belief.rate * divergence).groupby(rows["round"]).mean()
    curves = {
        "simulated": np.log(rows["belief_none"] / rows["belief_dp"]).groupby(rows["round"]).mean(),
        "summed divergence where agents are": -by_round.cumsum(),
        "the first round's divergence, for ever": -by_round.iloc[0] * by_round.index.to_series(),
    }
    traces = [
        build_line_trace(name, y.index.to_numpy(), y.to_numpy(), get_series_style(index))
        for index, (name, y) in enumerate(curves.items())
    ]
    return Chart(
        build_figure([Panel("Round", "Mean log odds of none against dp", traces)], height=320),
        "Theorem 2's rate, on the gaussian scenario. Eq. 37 takes the divergence as a constant, "
        "but it depends on where an agent stands, and agents move as they learn.",
    )


def build_reversal_bound_table() -> TextTable:
    """Return the simulated risk of reversal, and the constant C that Eq. 39's bound needs."""
    rows, horizons = [], (10, 40, 160)
    for likelihood in ("gaussian", "feedback"):
        belief = {"likelihood": likelihood}
        result = run(
            "reversal",
            rounds=max(horizons),
            replicates=40,
            regimes="pfa",
            population={"size": 2000},
            agents={"belief": belief},
        )
        scenario, fit = result.record["scenario"], result.record["fits"][0]
        threshold_gap = np.ptp(list(fit["mechanisms"]["dp"]["thresholds"].values()))
        width, rate = (
            scenario["decision_maker"]["noise"] * fit["sd"],
            scenario["agents"]["belief"]["rate"],
        )
        for horizon in horizons:
            risk = float(np.mean(result.get_trajectories("pfa", "dp_signed")[:, horizon] > 0))
            first_term = np.exp(-horizon * threshold_gap**2 / (8 * width**2))
            min_constant = max(risk - first_term, 0) * rate * horizon
            rows.append(
                [
                    likelihood,
                    str(horizon),
                    format_number(risk),
                    f"{first_term:.1e}",
                    f"{min_constant:.1f}",
                ]
            )
    return TextTable(
        "Eq. 39's bound on the risk of reversal under pfa",
        ["Likelihood", "T", "Share of 40 runs reversed", "The bound's first term", "C needed"],
        rows,
        "On the reversal scenario, which was built so that public reverses. The paper gives no "
        "value for C. The bound holds only if the last column stops growing with T.",
    )


def build_discounted_welfare_table(
    experiments: dict[str, ClaimExperiment], discount: float = 0.9
) -> TextTable:
    """Return Eq. 41: the discounted net welfare of ``pfa`` less ``private``, by data set."""

    def subtract_regimes(results: Results, measure: str) -> Any:
        """Return pfa less private, as replicate × round."""
        return (
            results.get_trajectories("pfa", measure) - results.get_trajectories("private", measure)
        )[:, 1:]

    def compute_discounted_sum(results: Results) -> Any:
        """Return each replicate's discounted sum of the differences in net welfare."""
        changes = subtract_regimes(results, "net_welfare")
        return changes @ discount ** np.arange(changes.shape[1])

    rows = []
    for name, experiment in experiments.items():
        results = experiment.runs[AS_GIVEN]
        welfare, cost = subtract_regimes(results, "welfare"), subtract_regimes(results, "cost")
        weights = discount ** np.arange(welfare.shape[1])
        total, low, high = results.estimate_effect(compute_discounted_sum)
        components = (welfare @ weights).mean(), -(cost @ weights).mean(), total
        rows.append(
            [
                name,
                *map(format_number, components),
                format_range(low, high),
                str((welfare.mean(axis=0) < 0).sum()),
            ]
        )
    return TextTable(
        f"Eq. 41: pfa less private, discounted at {discount}",
        ["", "Welfare", "Cost saved", "Sum", "Its interval", "Rounds with a loss"],
        rows,
        "The paper holds that no term is negative, and that the sum is above 0.",
    )


def build_sections(experiments: dict[str, ClaimExperiment], is_built_in: bool) -> Iterator[Block]:
    """Yield the comparisons with theory. The closed forms apply only if the model `is_built_in`."""
    yield Heading("Theory against simulation")
    if is_built_in:
        yield from compare_closed_forms()
        yield plot_convergence()
        yield build_reversal_bound_table()
    else:
        yield Paragraph(
            "The paper's closed forms and bounds are left out: they are derived for the built-in "
            "model.",
            minor=True,
        )
    yield build_discounted_welfare_table(experiments)
