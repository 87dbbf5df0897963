"""The controls of the scenario form, by section. Some depend on the data set."""

from collections.abc import Iterable
from typing import NamedTuple

from fairveil.agents.stages.policy import POLICIES
from fairveil.dashboard.controls import DEFAULT_CHOICE, Control
from fairveil.mechanisms.thresholds.constraints import CONSTRAINTS
from fairveil.scenarios.regimes import REGIMES
from fairveil.scenarios.schema.decision_maker import LEARNERS
from fairveil.scenarios.schema.feature_constraints import MUTABLE_KEY, infer_limits
from fairveil.simulation.context import ScenarioContext

GROUP_COSTS_KEY, GAMEABLE_KEY = "agents.cost.by_group", "population.gameable"
NETWORK_KEY, OUTCOMES_KEY = "agents.network", "agents.outcomes"
ECONOMICS_KEY = "decision_maker.economics"
BOOLEAN_CHOICES = "no", "yes"


class ControlGroup(NamedTuple):
    """The controls of one section: those without a heading, then further rows by heading."""

    controls: list[Control]
    rows: dict[str, list[Control]] = {}  # noqa: RUF012


def build_control_groups(
    base: ScenarioContext, mutable_features: Iterable[str]
) -> dict[str, ControlGroup]:
    """Return the controls for `base` by section title, with limits for `mutable_features`."""
    limit_controls = {
        name: _build_limit_controls(base, name)
        for name in mutable_features
        if name in base.roles.non_sensitive
    }
    cost_controls = [
        Control(f"{GROUP_COSTS_KEY}.{group}", f"Cost factor: {group}", placeholder="1")
        for group in base.groups
    ]
    return {
        "The constraint": ControlGroup(_build_constraint_controls(base)),
        "The run": ControlGroup(RUN_CONTROLS),
        "Costs": ControlGroup([*COST_CONTROLS, *cost_controls]),
        "Moves and their limits": ControlGroup(_build_action_controls(base), limit_controls),
        "Beliefs": ControlGroup(BELIEF_CONTROLS),
        "The scorer": ControlGroup(_build_scorer_controls(base)),
        "Formulas, rules and money": ControlGroup(POLICY_CONTROLS),
        "Word of mouth": ControlGroup(_build_network_controls(base)),
        "Newcomers, places and outcomes": ControlGroup(DYNAMICS_CONTROLS),
    }


def _deduplicate_names(*names: str) -> tuple[str, ...]:
    """Return `names` without duplicates, in order."""
    return tuple(dict.fromkeys(names))


# fmt: off
def _build_constraint_controls(base: ScenarioContext) -> list[Control]:
    """Return the controls for the regimes and the fairness constraint."""
    mechanisms = _deduplicate_names(
        *base.scenario.candidates, *CONSTRAINTS, *base.scenario.true_mechanisms
    )
    return [
        Control("regimes", "Regimes", "They share the same agents and draws.",
                "multiselect", _deduplicate_names(*base.regimes, *REGIMES)),
        Control("decision_maker.mechanism", "True mechanism", "The constraint that really applies.",
                "select", mechanisms),
        Control("agents.belief.candidates", "Candidates", "What pfa publishes.",
                "multiselect", mechanisms),
        Control("decision_maker.enforce", "Enforced by",
                "A threshold for each group, or a scorer that never sees the group.",
                "select", ("thresholds", "scorer")),
        Control("decision_maker.tolerance", "Tolerance", "The largest gap to allow.",
                placeholder="the default"),
        Control("decision_maker.acceptance", "Volume", "The share to accept, or free.",
                placeholder="the default"),
    ]


RUN_CONTROLS = [
    Control("population.size", "Population size", "Agents are resampled to so many, as in 100000.",
            placeholder="the held-out rows"),
    Control("rounds", "Rounds"),
    Control("seed", "Seed", "It fixes the split and every draw."),
]
COST_CONTROLS = [
    Control("agents.cost.weight", "Cost weight",
            "The price of moving, where acceptance is worth 1. Each group's factor multiplies it."),
    Control("agents.cost.shape", "Cost shape", "", "select", ("quadratic", "distance", "lp")),
]
BELIEF_CONTROLS = [
    Control("agents.belief.prior", "Prior", "uniform, random, or weights, as in [1, 1, 3, 1]."),
    Control("agents.belief.rate", "Update rate", "How strongly a decision moves a belief."),
    Control("agents.belief.forgetting", "Forgetting", "The share of belief lost in each round."),
    Control("agents.belief.leak", "Leak", "The share who are told the truth anyway."),
    Control("agents.belief.shared", "Shared beliefs", "Each learns from its whole group.",
            "select", BOOLEAN_CHOICES),
    Control("agents.policy", "Policy", f"How agents act on beliefs: {', '.join(POLICIES)}."),
]
DERIVED_CONTROL = Control(
    "population.derived", "Derived features",
    "They follow their inputs, as in {dti: debt / income}. {} says that there is none.")
POLICY_CONTROLS = [
    DERIVED_CONTROL,
    Control("decision_maker.decline_if", "Decline if", "As in [dti > 0.5, ltv > 1].",
            placeholder="no rule"),
    Control(ECONOMICS_KEY, "Economics",
            "As in {exposure: loan_amount, gain: 0.02, loss: 0.35}.", placeholder="none"),
]
DYNAMICS_CONTROLS = [
    Control("agents.turnover", "Turnover",
            "The share replaced after each round: 0.2, or {accepted: 1, rejected: 0.2}."),
    Control("decision_maker.capacity", "Capacity", "The share for whom there are places.",
            placeholder="no limit"),
    Control(f"{OUTCOMES_KEY}.success", "Outcome of success",
            "The lasting change, in sd, in the score of one who is accepted and qualified.",
            placeholder="none"),
    Control(f"{OUTCOMES_KEY}.failure", "Outcome of failure", "The same, if not qualified.",
            placeholder="none"),
]


def _build_action_controls(base: ScenarioContext) -> list[Control]:
    """Return the controls for the action model and the choice of mutable features."""
    features = tuple(base.roles.non_sensitive)
    return [
        Control("agents.moves", "Moves", "Within each feature's limits, or free of them.",
                "select", (DEFAULT_CHOICE, "feasible", "free"), "the default"),
        Control("agents.improvement", "Improvement", "The share of a move that is real."),
        Control("agents.carryover", "Carry-over", "The share of a move that is kept."),
        Control(MUTABLE_KEY, "Mutable", "What applicants can change.", "multiselect", features),
        Control(GAMEABLE_KEY, "Gameable", "Mutable features whose change is never real.",
                "multiselect", _deduplicate_names(*features, *base.action_builder.gameable)),
    ]


def _build_limit_controls(base: ScenarioContext, feature: str) -> list[Control]:
    """Return the controls for the limits of `feature`, which is numeric or categorical."""
    key, table = f"{MUTABLE_KEY}.{feature}", base.table
    direction = Control(f"{key}.direction", "Direction", "", "select",
                        (DEFAULT_CHOICE, "up", "down"), "both")
    if feature not in base.population.numeric:
        return [
            Control(f"{key}.order", "Order", placeholder="low, middle, high"),
            Control(f"{key}.cost", "Cost of a step", placeholder="the default"),
            Control(f"{key}.moves", "Or its moves", placeholder="[[from, to, cost]]"),
            direction,
        ]
    observed_limits = (
        [f"{limit:g}" for limit in infer_limits(table.features[feature])] if table else ["none"] * 3
    )
    return [
        Control(f"{key}.min", "Lowest", placeholder=observed_limits[0]),
        Control(f"{key}.max", "Highest", placeholder=observed_limits[1]),
        Control(f"{key}.step", "Step", placeholder=observed_limits[2]),
        Control(f"{key}.most", "Most in a move", placeholder="no limit"),
        direction,
    ]


def _build_scorer_controls(base: ScenarioContext) -> list[Control]:
    """Return the controls for the scorer and its training."""
    base_scorer = base.scenario.decision_maker.model_dump(include={"scorer"})["scorer"]
    return [
        Control("decision_maker.scorer", "Scorer", "The model that gives the scores.",
                "select", _deduplicate_names(*LEARNERS, base_scorer)),
        Control("decision_maker.noise", "Noise",
                "The unseen part of an assessment, in sd. 0 is a hard rule."),
        Control("decision_maker.use_sensitive", "Scorer sees the group", "", "select",
                BOOLEAN_CHOICES),
        Control("decision_maker.proxy_cut", "Proxy cut", "rawlsian drops any stronger proxy."),
        Control("decision_maker.training", "Training",
                "Fit once, anticipate the response, or keep refitting.",
                "select", ("naive", "strategic", "retrain")),
        Control("decision_maker.retrain_every", "Rounds between refits"),
        Control("decision_maker.observes", "Refits see", "Whose labels.",
                "select", ("all", "accepted")),
        Control("decision_maker.random_acceptance", "Random acceptance",
                "The share of the others who are accepted anyway."),
    ]


def _build_network_controls(base: ScenarioContext) -> list[Control]:
    """Return the network's controls. A network with explicit edges has only `trust`."""
    trust = Control(f"{NETWORK_KEY}.trust", "Trust", "The weight of a neighbour's decision.",
                    placeholder="1")
    return [trust] if base.network_builder.edges else [
        Control(f"{NETWORK_KEY}.neighbours", "Neighbours", "How many others each hears, under pfa.",
                placeholder="no network"),
        Control(f"{NETWORK_KEY}.homophily", "Homophily",
                "The chance that one is sought in its group.", placeholder="0.9"),
        trust,
    ]
# fmt: on
